"""Dividing the route's exact blocks into those whose scores come from the codes, and the rest.

Rounding moves each channel by a uniform amount within half a step, which has a variance of step^2 / 12. In a
score, that is multiplied by the other token's squared norm. So two blocks' `Sizes` bound the standard
deviation of the error in their scores, and a pair is rounded only if that is small.

A last block that is short stays unrounded, which leaves the rounded steps with no mask. A thread writes one
word of each of the two masks.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from ...common import barriers, memory, ptx
from ...common.hardware import WARP_THREADS, WORD_BITS
from ..blocks import BLOCK_LOG2
from . import records
from .records import Sizes

THREADS = 128
_LARGEST_NOISE = 0.03 * ptx.LOG2_E  # a weight then errs by 3%


def _may_round(queries: Sizes, keys: Sizes) -> Boolean:
    """False if any size is NaN."""
    of_queries, of_keys = queries.step * keys.norm, keys.step * queries.norm
    quiet = of_queries * of_queries + of_keys * of_keys <= 12 * _LARGEST_NOISE**2
    starts = keys.offset * (queries.per_step * keys.per_step) <= records.LARGEST_START
    return (
        quiet & starts & (queries.offset <= records.LARGEST_OFFSET) & (keys.offset <= records.LARGEST_OFFSET)
    )


@cute.jit
def _rounded_bits(queries: Sizes, of_lane: Sizes) -> Int32:
    """Lane j has the sizes of key block j."""
    bits = Int32(0)
    for lane in cutlass.range(WARP_THREADS, unroll=4):
        keys = Sizes(*[ptx.shuffle(size, lane) for size in vars(of_lane).values()])
        bits |= Int32(_may_round(queries, keys)) << lane
    return bits


@cute.kernel
def divide(
    gRecords: cute.Tensor,
    gRoute: cute.Tensor,
    gUnrounded: cute.Tensor,
    gRounded: cute.Tensor,
    tokens: Int32,
    pdl: cutlass.Constexpr,
) -> None:
    """Grid dimension x counts heads and then tiles of query blocks, and y the words of a row."""
    barriers.launch_dependents(pdl)
    barriers.wait_for_prior_grid(pdl)
    (_, heads, blocks, _), (tile, word, _) = gRoute.shape, cute.arch.block_idx()
    sequence, tile = ptx.divide(tile, cute.ceil_div(blocks, THREADS))
    batch, head = ptx.divide(sequence, heads)
    block, first = tile * THREADS + cute.arch.thread_idx()[0], word * WORD_BITS
    place, inside = (batch, head, block, word), block < blocks

    (exact,) = memory.load(memory.address(gRoute, *place), when=inside)
    key_block = cutlass.min(first + cute.arch.lane_idx(), tokens - 1 >> BLOCK_LOG2)
    queries = Sizes.of(records.locate(gRecords, batch, head, records.QUERIES, cutlass.min(block, blocks - 1)))
    keys = Sizes.of(records.locate(gRecords, batch, head, records.KEYS, key_block))
    bits = _rounded_bits(queries, keys) & ptx.bits_below((tokens >> BLOCK_LOG2) - first)
    memory.store(memory.address(gUnrounded, *place), [exact & ~bits], when=inside)
    memory.store(memory.address(gRounded, *place), [exact & bits], when=inside)
