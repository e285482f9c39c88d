"""Which blocks of keys a thread block works on. Every warp works this out for itself, from live lengths.

Grid dimension y is the part. The requests' blocks are laid end to end, with a gap between requests for the
source's `overhead`, and the line is cut into equal parts. A request that crosses a cut is split, and combined
afterwards. There is no plan to store, so none can be stale. A call that is not `even` has another rule:

- Dense requests are split where their own lengths say, so that their bits do not depend on the batch. A split
  belongs to the part in which it starts.
- Sparse requests stay whole, and are dealt to the parts from the last one, to and fro. That is fair for a
  fresh prompt, whose tokens have ever more keys. Tokens that run together are neighbours, and share keys.
"""

from dataclasses import dataclass
from typing import Protocol

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from ..common import ptx
from ..common.hardware import WARP_THREADS
from ..common.typing import Condition, Index

BLOCK_LOG2 = 6
BLOCK = 1 << BLOCK_LOG2
FIXED_SPLITS_LOG2 = 4  # the most that a dense request has by its own length
_SHORTEST_FIXED_LOG2 = 3  # blocks
_SUMMED_AT_ONCE = 4 * WARP_THREADS  # lengths
STATE_WORDS = 5


class Lengths(Protocol):
    """What the scheduler needs of a source of keys."""

    @property
    def dense(self) -> bool: ...

    def length(self, request: Int32, when: Condition) -> Int32: ...

    def overhead(self) -> int: ...


def pin(value: Int32) -> Int32:
    """`value` in a uniform register. The assembler drops a `ptx.uniform` where it knows that lanes agree."""
    return cute.arch.warp_redux_sync(value, "or")


def bit_length(value: Int32) -> Int32:
    return ptx.pure("bfind.u32 $0, $1;", Int32, value) + 1


def count_blocks(length: Int32) -> Int32:
    """An empty request gets one block, all masked, so that it needs no path of its own."""
    return (cutlass.max(length, 1) + BLOCK - 1) >> BLOCK_LOG2


def _fixed_size_log2(blocks: Int32) -> Int32:
    """Fixed splits grow in size as in count: more would slow a large batch, and fewer a small one."""
    bits = bit_length(blocks - 1)
    return cutlass.max(cutlass.max((bits >> 1) + 1, bits - FIXED_SPLITS_LOG2), _SHORTEST_FIXED_LOG2)


@dataclass(frozen=True)
class Division:
    """The requests of one launch, and how its parts share them."""

    first: Int32
    stop: Int32
    parts: ptx.Divisor
    even: Boolean


@dataclass(frozen=True)
class Split:
    """A request's blocks from `first` to `stop`. It is the `place`-th of the request's `count` splits."""

    request: Int32
    first: Int32
    stop: Int32
    place: Int32
    count: Int32
    first_slot: Int32  # of the request's partial results, which follow each other

    def is_whole(self) -> Boolean:
        return self.count == 1


def _cost(source: Lengths, request: Int32, stop: Int32, gap: Index) -> Int32:
    inside = request < stop
    return ptx.select(inside, count_blocks(source.length(request, inside)) + gap, 0)


def _running_sum(value: Int32) -> Int32:
    lane = cute.arch.lane_idx()
    for distance in (1, 2, 4, 8, 16):
        value += ptx.select(lane >= distance, ptx.shuffle(value, lane - distance), 0)
    return value


@cute.jit
def _find_part(rState: cute.Tensor, source: Lengths, division: Division, fixed: Boolean) -> None:
    lane, part, parts = cute.arch.lane_idx(), cute.arch.block_idx()[1], division.parts
    total = Int32(0)
    for chunk in cutlass.range(division.first, division.stop, _SUMMED_AT_ONCE, unroll=1):
        for i in cutlass.range_constexpr(0, _SUMMED_AT_ONCE, WARP_THREADS):
            total += _cost(source, chunk + i + lane, division.stop, 0)
    total = cute.arch.warp_redux_sync(total, "add")
    # Short parts take a narrower gap: just enough that none of them starts two requests.
    gap = ptx.uniform(cutlass.min(parts.divide(total - 1)[0], source.overhead()))
    quota = parts.divide(total + (division.stop - division.first - 1) * gap + parts.value - 1)[0]

    # Skip, one for each lane at a time, the requests whose last split starts before this part.
    request, position, skipped, within = division.first, Int32(0), Int32(WARP_THREADS), Int32(0)
    while skipped == WARP_THREADS:
        cost = _cost(source, request + lane, division.stop, gap)
        within = ptx.select(
            fixed, (1 << _fixed_size_log2(cost - gap)) - 1, 0
        )  # the mask of a block in its split
        last_start = position + _running_sum(cost) - cost + ((cost - gap - 1) & ~within)
        before = (cost > 0) & (last_start < part * quota)
        skipped = cute.arch.popc(ptx.ballot(before))
        request += skipped
        position += cute.arch.warp_redux_sync(ptx.select(before, cost, 0), "add")
    if cutlass.const_expr(source.dense):
        within = ptx.shuffle(within, skipped)
    first = (cutlass.max(part * quota - position, 0) + within) & ~within
    ptx.write(rState, [request, position, ptx.uniform(first), ptx.uniform(quota), gap])


@dataclass(frozen=True)
class Scheduler:
    division: Division
    # The next split's request, where that starts on the line, the split's first block, a part's length, and
    # the gap. For whole requests: how many follow the next one, -1, 0, 1, and the step to the one after.
    state: cute.Tensor

    @staticmethod
    @cute.jit
    def start(source: Lengths, division: Division) -> "Scheduler":
        part, rState = cute.arch.block_idx()[1], ptx.registers(STATE_WORDS, Int32)
        if cutlass.const_expr(source.dense):
            _find_part(rState, source, division, Int32(division.even) == 0)
        elif division.even:
            _find_part(rState, source, division, Boolean(False))
        else:
            ptx.write(rState, [part, Int32(-1), Int32(0), Int32(1), 2 * (division.parts.value - part) - 1])
        return Scheduler(division, rState)

    def has_more(self) -> Boolean:
        request, position, first, quota, _ = ptx.read(self.state)
        return (request < self.division.stop) & (position + first < (cute.arch.block_idx()[1] + 1) * quota)

    def take(self, source: Lengths) -> Split:
        number, position, first, quota, gap = ptx.read(self.state)
        part, whole = cute.arch.block_idx()[1], Boolean(False) if source.dense else position < 0
        request = ptx.select(whole, self.division.stop - 1 - number, number)
        blocks = ptx.uniform(count_blocks(source.length(request, True)))

        first_part, last_part = (ptx.divide(at, quota)[0] for at in (position, position + blocks - 1))
        even = [(part + 1) * quota - position, part - first_part, last_part - first_part + 1, 2 * first_part]
        if source.dense:
            size = _fixed_size_log2(blocks)
            slot = (request - self.division.first) << FIXED_SPLITS_LOG2
            fixed = [first + (1 << size), first >> size, ((blocks - 1) >> size) + 1, slot]
            stop, *slots = _choose(self.division.even, even, fixed)
        else:
            stop, *slots = _choose(whole, [blocks, Int32(0), Int32(1), Int32(0)], even)

        following = _choose(
            stop < blocks, [number, position, stop], [number + 1, position + blocks + gap, Int32(0)]
        )
        dealt = [number + gap, position, first, quota, 2 * self.division.parts.value - gap]
        ptx.write(self.state, _choose(whole, dealt, [*following, quota, gap]))
        return Split(request, first, cutlass.min(stop, blocks), *map(ptx.uniform, slots))


def _choose(condition: Boolean, yes: list[Int32], no: list[Int32]) -> list[Int32]:
    return [ptx.select(condition, *pair) for pair in zip(yes, no, strict=True)]
