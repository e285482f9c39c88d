"""The route of a sequence of up to SHORT_BLOCKS, in one small kernel with no shared memory.

A warp takes a query block, two or four channels a lane, and works in fp32. Lane j keeps key block j's score.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..common import barriers, memory, ptx
from ..common.hardware import WARP_THREADS, warp_index
from ..common.typing import Condition, GlobalAddress
from .rule import Rule, shrink

WARPS = 8  # few thread blocks, which leave the other SMs to the attention kernel
_BATCH = 16  # key means in flight


def _dot(a: list[Float32], b: list[Float32]) -> Float32:
    return cute.arch.warp_reduction_sum(ptx.fsum(*(x * y for x, y in zip(a, b, strict=True))))


def _scatter_sums(values: list[Float32]) -> Float32:
    """Lanes j and j + 16 get the warp's sum of value j. Each exchange halves the values that a lane holds."""
    while half := len(values) // 2:
        upper = (cute.arch.lane_idx() & half) != 0
        values = [
            ptx.select(upper, b, a) + cute.arch.shuffle_sync_bfly(ptx.select(upper, a, b), half)
            for a, b in zip(values[:half], values[half:], strict=True)
        ]
    return values[0] + cute.arch.shuffle_sync_bfly(values[0], _BATCH)


def _add_keys(
    rSums: cute.Tensor,
    q: list[Float32],
    pivot: list[Float32],
    keys: GlobalAddress,
    first: Int32,
    blocks: Int32,
    live: Condition,
    dtype: str,
) -> None:
    """rSums is this lane's score, then its channels' sums and sums of squares, all taken about `pivot`."""
    head_dim = WARP_THREADS * len(q)
    rows = [
        memory.load(
            keys + ptx.select(first + i < blocks, first + i, 0) * head_dim * 2, len(q) // 2, when=live
        )
        for i in range(_BATCH)
    ]
    score, *sums = ptx.read(rSums)
    products = []
    for words in rows:
        key = [x - origin for x, origin in zip(ptx.unpack(words, dtype), pivot, strict=True)]
        products.append(ptx.fsum(*(x * y for x, y in zip(q, key, strict=True))))
        sums = [total + x for total, x in zip(sums, key + [x * x for x in key], strict=True)]
    score = ptx.select((cute.arch.lane_idx() & -_BATCH) == first, _scatter_sums(products), score)
    ptx.write(rSums, [score, *sums])


@cute.kernel
def route_short(
    gQMean: cute.Tensor,
    gKMean: cute.Tensor,
    gRoute: cute.Tensor,
    gCounters: cute.Tensor,
    rule: Rule,
    dtype: cutlass.Constexpr,
    pdl: cutlass.Constexpr,
) -> None:
    barriers.launch_dependents(pdl)
    (_, heads, blocks, _), lane = gRoute.shape, cute.arch.lane_idx()
    channels = gQMean.shape[3] // WARP_THREADS
    sequence, tile, _ = cute.arch.block_idx()
    batch, head = ptx.divide(sequence, heads)
    block = tile * WARPS + warp_index()
    # Under PDL, a first pass that touches no memory brings the code into the cache while the means are made.
    for real in cutlass.range(1 - pdl, 2, unroll=1):
        if real != 0:
            barriers.wait_for_prior_grid(pdl)
        live = (real != 0) & (block < blocks)
        q = memory.load(
            memory.address(gQMean, batch, head, block, lane * channels), channels, Float32, when=live
        )
        keys = memory.address(gKMean, batch, head, 0, lane * channels)
        # Without a pivot, a common offset would cancel the variance.
        pivot = ptx.unpack(memory.load(keys, channels // 2, when=live), dtype)
        factor = shrink(cute.arch.warp_reduction_max(ptx.magnitude(*q)))
        q = [x * factor for x in q]
        rSums = ptx.registers(1 + 2 * channels, Float32, 0.0)
        for first in cutlass.range(0, blocks, _BATCH, unroll=1):
            _add_keys(rSums, q, pivot, keys, first, blocks, live, dtype)

        share = cute.arch.rcp_approx(Float32(blocks))
        score, moments = rSums[0], [total * share for total in ptx.read(rSums)[1:]]
        mean = _dot(q, moments[:channels])
        diagonal = _dot(
            [x * x for x in q], [moments[channels + i] - moments[i] * moments[i] for i in range(channels)]
        )
        deviation = ptx.select(lane < blocks, score - mean, 0.0)
        variance = ptx.select(rule.exact_threshold, _dot([deviation], [deviation]) * share, diagonal)
        above = score * rule.scale > rule.threshold(mean, ptx.fmax(variance, Float32(0)), factor)
        bits = (ptx.ballot(above) | rule.forced(block, 0)) & ptx.bits_below(blocks)
        if live & (lane == 0):
            memory.store(memory.address(gRoute, batch, head, block), [bits, Int32(0)])
            cute.arch.atomic_add(gCounters.iterator + 1 + sequence, Int64(cute.arch.popc(bits)))
