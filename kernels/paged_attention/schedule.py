"""The schedule of one call, in global memory: `scheduler` writes it, and attention and the combine read it.

An entry is a run of query tokens against a span of one request's keys. It is cut into items for attention,
and into merges for the combine. Both are numbered by running sums over the entries.

A request has a place in each of two halves, and takes the second if its rows fit one tile. So prefill starts
first, and decodes fill the gaps. A prefix that several decodes share takes their leader's free place. A call
that is expected to have neither uses only the first half.
"""

from dataclasses import dataclass
from enum import IntEnum

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ..common import memory, ptx
from ..common.hardware import WARP_THREADS, WORD_BYTES
from ..common.parking import Parked, size_of
from ..common.typing import Condition

_PROBES = 4  # of each lane, in one round of a search
_CHECKED_IN, _TICKETS, _MARK_AT, _HEADER_BYTES = 12, 16, 24, 32  # after the three totals
_MARK = 0x7FF7_C3A5_7FB9_1E6D  # no tensor is likely to have left it: both halves are odd NaNs


class Sink(IntEnum):
    """The extra logit of an entry's rows."""

    NONE = 0
    OF_HEAD = 1
    NAN = 2  # the request is longer than its row of the table, so all of its results are NaN


class Count(IntEnum):
    ITEMS = 0
    MERGES = 1


@dataclass(frozen=True)
class Entry:
    request: Int32
    start: Int32  # the first packed token
    tokens: Int32
    live: Int32  # of those tokens
    cached: Int32
    keys: Int32
    new_row: Int32  # the row of the new keys that position 0 would have
    sink: Int32
    low: Int32  # the span of positions that this entry attends to
    high: Int32
    splits: Int32
    partial_row: Int32  # its partial results are [split, token, head] from here; -1 if it writes the output
    prefix: Int32  # the entry that attends to the positions below `low`, or -1
    ways_log2: Int32  # of its merges: see `combine.merge`
    first_item: Int32
    first_merge: Int32
    evicts_first: Int32  # its keys leave L2 before what is there: see `Cutter.evicts_first`


@dataclass(frozen=True)
class Schedule:
    """A header; then the first items, the first merges, the entries, and a word of scratch for each."""

    at: Int64
    half: Int32  # entries

    @staticmethod
    def of(at: Int64, requests: Int32) -> "Schedule":
        """The tokens after the last request count as one more. Each half fills whole warps."""
        return Schedule(at, (requests + WARP_THREADS) & -WARP_THREADS)

    def _word(self, array: int, number: Int32 | int) -> Int64:
        return self.at + _HEADER_BYTES + (Int64(self.half) * (2 * array) + Int64(number)) * WORD_BYTES

    def _place(self, number: Int32) -> Parked:
        return Parked(Entry, self._word(len(Count), 0) + Int64(number) * size_of(Entry))

    def scratch(self, request: Int32) -> Int64:
        return self._word(len(Count) + size_of(Entry) // WORD_BYTES, request)

    def put(self, number: Int32, entry: Entry) -> None:
        memory.store(self._word(Count.ITEMS, number), [entry.first_item])
        memory.store(self._word(Count.MERGES, number), [entry.first_merge])
        self._place(number).put(entry, when=True)

    def put_totals(self, items: Int32, merges: Int32, entries: Int32, when: Condition) -> None:
        """This also clears the counters."""
        memory.store(self.at, [items, merges, entries, 0], when=when)
        memory.store(self.at + _TICKETS, [0, 0], when=when)

    def totals(self) -> list[Int32]:
        """Of items, merges, and entries in use."""
        return [ptx.uniform(x) for x in memory.load(self.at, 4)[:3]]

    def publish(self, when: Condition) -> None:
        """Set the mark, after a sync of the block that wrote the schedule."""
        ptx.emit(ptx.guarded(1, f"st.release.gpu.global.b64 [$0+{_MARK_AT}], {_MARK};"), self.at, when)

    def await_mark(self) -> None:
        """A whole warp calls this, before its block checks in."""
        poll = f"ld.acquire.gpu.global.b64 m, [$0+{_MARK_AT}]; setp.ne.b64 p, m, {_MARK};"
        ptx.emit(f"{{ .reg .pred p; .reg .b64 m; again: {poll} @p bra again; }}", self.at)
        cute.arch.sync_warp()

    def has_mark(self) -> Boolean:
        """`await_mark` with no wait."""
        (mark,) = ptx.emit(f"ld.acquire.gpu.global.b64 $0, [$1+{_MARK_AT}];", self.at, returns=[Int64])
        return cute.arch.vote_all_sync(mark == _MARK)

    def check_in(self) -> list[Int32]:
        """One whole warp of each block calls this once, after it has seen the mark. Returns the `totals`."""
        totals = memory.load(self.at, 4)
        is_last = memory.take_ticket(self.at + _CHECKED_IN) == cute.arch.grid_dim()[0] - 1
        memory.store(self.at + _MARK_AT, [0, 0], when=is_last)
        return [ptx.uniform(x) for x in totals[:3]]

    def take_ticket(self, attention_pass: int) -> Int32:
        """A whole warp calls this."""
        return memory.take_ticket(self.at + (_TICKETS + attention_pass * WORD_BYTES))

    def entry(self, number: Int32) -> Entry:
        return self._place(number).get()

    def find(self, count: Count, number: Int32, entries: Int32) -> Entry:
        """The entry of an item or a merge, or the last entry if there is none. A whole warp calls this."""
        return self.entry(self._search(count, number, Int32(0), entries))

    @cute.jit
    def _search(self, count: cutlass.Constexpr, number: Int32, low: Int32, size: Int32) -> Int32:
        while size > 1:
            low, size = self._narrow(count, number, low, size)
        return low

    def _narrow(self, count: Count, number: Int32, low: Int32, size: Int32) -> tuple[Int32, Int32]:
        """One round of the search."""
        step = cute.ceil_div(size, _PROBES * WARP_THREADS)
        passed = Int32(0)
        for probe in range(_PROBES):
            start = (probe * WARP_THREADS + cute.arch.lane_idx() + 1) * step
            (value,) = memory.load(self._word(count, low + start), when=start < size, otherwise=2**31 - 1)
            passed += Int32(value <= number)
        skip = ptx.uniform(cute.arch.warp_redux_sync(passed, "add") * step)
        return low + skip, cutlass.min(step, size - skip)
