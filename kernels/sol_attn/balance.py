"""The last 32 heads go in the order of their exact blocks, the most first, so that SMs finish together.

One head may have ten times the exact blocks of another, and a call ends on the last tiles that were begun.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from ..common import barriers, memory, ptx
from ..common.hardware import WARP_THREADS
from .blocks import Problem

_LEAST_BLOCKS = 128  # a shorter sequence has little to gain, and must not wait for its route
_HEAVIEST = 2**25


@cute.jit
def heaviest_first(gCounters: cute.Tensor, problem: Problem) -> Int32:
    """Lane i gets how many heads further on lies the one to take in place of the i-th from the end."""
    lane, shift = cute.arch.lane_idx(), Int32(0)
    if problem.blocks > _LEAST_BLOCKS:
        barriers.wait_for_prior_grid()
        counter = gCounters.shape[0] - 1 - lane
        low, high = memory.load(memory.address(gCounters, counter), 2, when=counter > 0, otherwise=-1)
        # Lanes that have no head come out heaviest. Adding the lane makes each weight unlike the others.
        count = ptx.select((high == 0) & (low >= 0), low >> 6, _HEAVIEST)
        weight = count * WARP_THREADS + lane
        for rank in cutlass.range(cutlass.min(gCounters.shape[0] - 1, WARP_THREADS), unroll=1):
            lightest = cute.arch.warp_redux_sync(weight, "min")
            shift = ptx.select(lane == rank, rank - (lightest & WARP_THREADS - 1), shift)
            weight = ptx.select(weight == lightest, 2**31 - 1, weight)
    return shift


def shifted(index: Int32, shifts: Int32, problem: Problem) -> Int32:
    """The tile to take in place of number `index`, given what `heaviest_first` returned."""
    from_end = problem.splits.divide(problem.tiles.divide(problem.total_tiles - 1 - index)[0])[0]
    shift = ptx.select(from_end < WARP_THREADS, ptx.shuffle(shifts, from_end), 0)
    return ptx.uniform(index + shift * problem.splits.value * problem.tiles.value)
