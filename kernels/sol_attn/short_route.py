"""The route of a sequence of up to SHORT_BLOCKS, in one small kernel with no shared memory.

A warp takes a query block, two or four channels a lane, and works in fp32. Lane j keeps key block j's score.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..common import barriers, memory, ptx
from ..common.hardware import WARP_THREADS, warp_index
from ..common.typing import Condition, GlobalAddress
from . import spread
from .places import kv_head_of
from .rule import Rule

WARPS = 8  # few thread blocks, which leave the other SMs to the attention kernel
_BATCH = 16  # key means in flight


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
    """rSums is this lane's score, then its channels' terms' length and sums, all taken about `pivot`."""
    head_dim = WARP_THREADS * len(q)
    rows = [
        memory.load(
            keys + ptx.select(first + i < blocks, first + i, 0) * head_dim * 2, len(q) // 2, when=live
        )
        for i in range(_BATCH)
    ]
    score, size, *sums = ptx.read(rSums)
    terms = [
        [(x - origin) * y for x, origin, y in zip(ptx.unpack(words, dtype), pivot, q, strict=True)]
        for words in rows
    ]
    scores = _scatter_sums([ptx.fsum(*row) for row in terms])
    score = ptx.select((cute.arch.lane_idx() & -_BATCH) == first, scores, score)
    sums = [ptx.fsum(*column) for column in zip(sums, *terms, strict=True)]
    ptx.write(rSums, [score, spread.length([size, *(x for row in terms for x in row)]), *sums])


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
    (_, heads, query_blocks, _), (_, kv_heads, blocks, _) = gRoute.shape, gKMean.shape
    lane = cute.arch.lane_idx()
    channels = gQMean.shape[3] // WARP_THREADS
    sequence, tile, _ = cute.arch.block_idx()
    batch, head = ptx.divide(sequence, heads)
    block, kv_head, tau = tile * WARPS + warp_index(), kv_head_of(head, heads, kv_heads), rule.tau_of(head)
    # Under PDL, a first pass that touches no memory brings the code into the cache while the means are made.
    for real in cutlass.range(1 - pdl, 2, unroll=1):
        if real != 0:
            barriers.wait_for_prior_grid(pdl)
        live = (real != 0) & (block < query_blocks)
        q = memory.load(
            memory.address(gQMean, batch, head, block, lane * channels), channels, Float32, when=live
        )
        keys = memory.address(gKMean, batch, kv_head, 0, lane * channels)
        pivot = ptx.unpack(memory.load(keys, channels // 2, when=live), dtype)
        rSums = ptx.registers(2 + channels, Float32, 0.0)
        for first in cutlass.range(0, blocks, _BATCH, unroll=1):
            _add_keys(rSums, q, pivot, keys, first, blocks, live, dtype)

        (score, size, *sums), (share, root) = ptx.read(rSums), spread.weights(blocks)
        mean, exact = cute.arch.warp_reduction_sum(ptx.fsum(*sums)) * share, rule.exact_threshold
        size = ptx.select(exact, ptx.select(lane < blocks, score - mean, 0.0), size)
        centre = ptx.select(exact, 0.0, spread.length(sums, WARP_THREADS) * share)
        deviation = spread.deviation(spread.length([size], WARP_THREADS) * root, centre)
        above = score * rule.scale > rule.threshold(tau, mean, deviation)
        bits = (ptx.ballot(above) | rule.forced(block, 0)) & ptx.bits_below(blocks)
        if live & (lane == 0):
            memory.store(memory.address(gRoute, batch, head, block), [bits, Int32(0)])
            cute.arch.atomic_add(gCounters.iterator + 1 + sequence, Int64(cute.arch.popc(bits)))
