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
from ..common.hardware import WARP_THREADS, thread_index
from ..common.typing import Condition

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

    def prefetch(self, request: Int32, line: Int32, when: Condition) -> None: ...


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
    parts_each: ptx.Divisor  # at least 1
    even: Boolean

    @staticmethod
    def of(first: Int32, stop: Int32, parts: Int32, even: Boolean) -> "Division":
        each = cutlass.max(parts // (stop - first), 1)
        return Division(first, stop, ptx.Divisor.of(parts), ptx.Divisor.of(each), even)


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


def _blocks(source: Lengths, request: Int32, stop: Int32) -> Int32:
    inside = request < stop
    return ptx.select(inside, count_blocks(source.length(request, inside)), 0)


def _room(blocks: Int32, gap: Int32) -> Int32:
    """What a request takes of the line. A negative gap stands for the same room for all."""
    return ptx.select(gap < 0, -gap, blocks + gap)


def _running_sum(value: Int32) -> Int32:
    lane = cute.arch.lane_idx()
    for distance in (1, 2, 4, 8, 16):
        value += ptx.select(lane >= distance, ptx.shuffle(value, lane - distance), 0)
    return value


@cute.jit
def _measure(source: Lengths, division: Division, fixed: Boolean) -> tuple[Int32, Int32]:
    """The length of a part, and the gap."""
    lane, parts, count = cute.arch.lane_idx(), division.parts, division.stop - division.first
    total, longest = Int32(0), Int32(0)
    for chunk in cutlass.range(division.first, division.stop, _SUMMED_AT_ONCE, unroll=1):
        for i in cutlass.range_constexpr(0, _SUMMED_AT_ONCE, WARP_THREADS):
            blocks = _blocks(source, chunk + i + lane, division.stop)
            total, longest = total + blocks, cutlass.max(longest, blocks)
    total, longest = cute.arch.warp_redux_sync(total, "add"), cute.arch.warp_redux_sync(longest, "max")
    # Short parts take a narrower gap: just enough that none of them starts two requests.
    gap = cutlass.min(parts.divide(total - 1)[0], source.overhead())
    quota = parts.divide(total + (count - 1) * gap + parts.value - 1)[0]
    # Requests that are about equally long may do better with the same number of parts each.
    each = division.parts_each
    own_quota = each.divide(longest + each.value - 1)[0]
    apart = (count <= parts.value) & (own_quota <= quota) & (Int32(fixed) == 0)
    return ptx.select(apart, own_quota, quota), ptx.select(apart, -own_quota * each.value, gap)


@cute.jit
def _find_part(rState: cute.Tensor, source: Lengths, division: Division, fixed: Boolean) -> None:
    lane, part = cute.arch.lane_idx(), cute.arch.block_idx()[1]
    quota, gap = _measure(source, division, fixed)
    # Skip, one for each lane at a time, the requests whose last split starts before this part.
    request, position, skipped = division.first, Int32(0), Int32(WARP_THREADS)
    within = Int32(0)  # the mask of a block's place in a fixed split
    while skipped == WARP_THREADS:
        blocks = _blocks(source, request + lane, division.stop)
        room, within = _room(blocks, gap), ptx.select(fixed, (1 << _fixed_size_log2(blocks)) - 1, 0)
        last_start = position + _running_sum(room) - room + ((blocks - 1) & ~within)
        before = (blocks > 0) & (last_start < part * quota)
        skipped = cute.arch.popc(ptx.ballot(before))
        request += skipped
        position += cute.arch.warp_redux_sync(ptx.select(before, room, 0), "add")
    if cutlass.const_expr(source.dense):
        within = ptx.shuffle(within, skipped)
    first = (cutlass.max(part * quota - position, 0) + within) & ~within
    ptx.write(rState, [request, position, ptx.uniform(first), ptx.uniform(quota), ptx.uniform(gap)])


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
        # If the requests are about equally long, this spares the first look-up a trip to memory.
        likely = division.first + division.parts.divide(part * (division.stop - division.first))[0]
        if cutlass.const_expr(not source.dense):
            likely = ptx.select(division.even, likely, division.stop - 1 - part)
        source.prefetch(likely, thread_index(), likely >= 0)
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

    def _is_dealt(self, source: Lengths) -> Boolean:
        return Boolean(False) if source.dense else self.state[1] < 0

    def _next_request(self, source: Lengths) -> Int32:
        return ptx.select(self._is_dealt(source), self.division.stop - 1 - self.state[0], self.state[0])

    def prefetch_next(self, source: Lengths, line: Int32) -> None:
        """A sparse request's indices are read before anything else can start: see `skipping`."""
        if not source.dense:
            source.prefetch(self._next_request(source), line, self.has_more())

    @cute.jit
    def take(self, source: Lengths) -> Split:
        request, first, rEnd = self._next_request(source), self.state[2], ptx.registers(4, Int32)
        blocks = ptx.uniform(count_blocks(source.length(request, True)))
        if self._is_dealt(source):
            ptx.write(rEnd, [blocks, Int32(0), Int32(1), Int32(0)])
            self.state[0] += self.state[4]
            self.state[4] = 2 * self.division.parts.value - self.state[4]
        else:
            ptx.write(rEnd, self._cut(source, blocks))
        return Split(request, pin(first), pin(rEnd[0]), *map(ptx.uniform, ptx.read(rEnd)[1:]))

    def _cut(self, source: Lengths, blocks: Int32) -> list[Int32]:
        """Move along the line. Returns the fields of the split that it passes, from `stop` on."""
        (request, position, first, quota, gap), part = ptx.read(self.state), cute.arch.block_idx()[1]
        first_part, last_part = (ptx.divide(at, quota)[0] for at in (position, position + blocks - 1))
        fields = [
            (part + 1) * quota - position,
            part - first_part,
            last_part - first_part + 1,
            2 * first_part,
        ]
        if source.dense:
            size = _fixed_size_log2(blocks)
            slot = (request - self.division.first) << FIXED_SPLITS_LOG2
            fixed = [first + (1 << size), first >> size, ((blocks - 1) >> size) + 1, slot]
            fields = _choose(self.division.even, fields, fixed)
        stop, following = fields[0], [request + 1, position + _room(blocks, gap), Int32(0)]
        ptx.write(self.state, _choose(stop < blocks, [request, position, stop], following))
        return [cutlass.min(stop, blocks), *fields[1:]]


def _choose(condition: Boolean, yes: list[Int32], no: list[Int32]) -> list[Int32]:
    return [ptx.select(condition, *pair) for pair in zip(yes, no, strict=True)]
