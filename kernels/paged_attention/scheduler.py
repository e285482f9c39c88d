"""Dividing a call's work from its live lengths, as attention's blocks begin. A thread takes an entry.

A sweep sums the entries' work, cuts each by what follows it, and sums what that makes of them. Every block
sweeps for itself as far as its first item, and so starts without a word from another. Block 0 goes on to the
end, and writes the `Schedule`. Only where requests may share a prefix do the others wait for that.
"""

from dataclasses import dataclass, fields, replace
from operator import add
from typing import TypeVar

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ..combine import merge
from ..common import barriers, memory, ptx
from ..common.hardware import VECTOR_BYTES, WARP_THREADS, thread_index, warp_index
from . import tickets
from .cutting import Cutter, Load, Totals, add_terms
from .prefixes import Prefixes, Shared
from .requests import Requests
from .schedule import Entry, Schedule
from .tickets import Tickets

_ATTEMPTS = 4  # to fit the workspace, each with pieces twice as long; after them, nothing is cut
_MAY_SHARE = 2**30  # in place of an entry's steps, which are fewer
_ITEMS, _PARTIAL_ROWS, _MERGES, _SPARE_ROWS = range(4)

Record = TypeVar("Record", Entry, Load)


def shared_bytes(threads: int) -> int:
    """The block's item, and two sets of each warp's sums."""
    return tickets.SHARED_BYTES + 2 * VECTOR_BYTES * threads // WARP_THREADS


def _writes() -> Boolean:
    return cute.arch.block_idx()[0] == 0


def _add_earlier(value: Int32, distance: int) -> Int32:
    """Plus the value of the lane `distance` before, if any. A test of the lane would hold a predicate."""
    shuffle = f"shfl.sync.up.b32 t|p, $0, {distance}, 0, -1;"
    return ptx.emit(f"{{ .reg .pred p; .reg .b32 t; {shuffle} @p add.s32 $0, $0, t; }}", updates=[value])[0]


def _zeros(kind: type[Record]) -> Record:
    return kind(*(field.type(0) for field in fields(kind)))  # type: ignore[operator]


def _either(condition: Boolean, yes: Entry, no: Entry) -> Entry:
    return Entry(*(ptx.select(condition, getattr(yes, x.name), getattr(no, x.name)) for x in fields(Entry)))


@dataclass(frozen=True)
class Sweep:
    """The whole block, which takes the entries in rounds."""

    threads: cutlass.Constexpr
    tickets: Tickets
    entries: Int32
    compared: Boolean  # the schedule's scratch says what requests share

    def has_entries(self, number: Int32) -> Boolean:
        """Whether this warp has any in a round. The others leave their issue slots to those that do."""
        return ptx.uniform(number) < self.entries

    def sums(self, turn: int, terms: list[Int32], running: int, last: str) -> tuple[list[Int32], list[Int32]]:
        """Of four terms: the sums of the first `running` before this thread, and the totals of all.

        The fourth total is by the operation `last`. Two calls of one `turn` need a sync between them.
        """
        lane, warp, reduce = cute.arch.lane_idx(), warp_index(), cute.arch.warp_redux_sync
        operations, scans = ("add", "add", "add", last), terms[:running]
        for distance in (1, 2, 4, 8, 16):
            scans = [_add_earlier(x, distance) for x in scans]
        at = self.tickets.at + tickets.SHARED_BYTES + turn * VECTOR_BYTES
        of_warp = scans + list(map(reduce, terms[running:], operations[running:]))
        memory.store(at + 2 * VECTOR_BYTES * warp, of_warp, when=lane == WARP_THREADS - 1)
        cute.arch.sync_threads()
        of_warps = memory.load(at + 2 * VECTOR_BYTES * lane, 4, when=lane < self.threads // WARP_THREADS)
        before = [
            scan - term + reduce(ptx.select(lane < warp, other, 0), "add")
            for scan, term, other in zip(scans, terms, of_warps, strict=False)
        ]
        return before, list(map(reduce, of_warps, operations))


@dataclass(frozen=True)
class Scheduler:
    requests: Requests
    prefixes: Prefixes
    cutter: Cutter
    schedule: Schedule
    heads: Int32
    vectors: Int32  # of a row of a partial result
    is_mixed: Int32  # some requests are expected to have several tiles of rows
    splits: Int32  # for every request that has the keys, or 0 to choose
    more_passes: Int32  # each of which adds a partial result to every request
    partial_rows: Int32  # in the workspace
    spare_rows: Int32  # those of them that cutting may take; the rest are for more passes and for prefixes

    @cute.jit
    def start(self, mine: Tickets, threads: cutlass.Constexpr, pdl: cutlass.Constexpr) -> None:
        """The whole block calls this before it touches global memory. Its next sync gives it an item."""
        waits = Boolean(True)
        if cutlass.const_expr(not mine.second_pass):
            self.requests.prefetch()
            self.prefixes.prefetch_table(self.requests)
        barriers.wait_for_prior_grid(pdl)
        if cutlass.const_expr(not mine.second_pass):
            waits = self._settle(mine, threads)
        if ptx.uniform(warp_index()) == 0:
            if cutlass.const_expr(not mine.second_pass):
                self.schedule.publish(_writes() & (cute.arch.lane_idx() == 0))
                cute.arch.sync_warp()
            barriers.launch_dependents(pdl)  # the combine, which reads the schedule at once
            if waits:
                mine.fetch_first()

    @cute.jit
    def _settle(self, mine: Tickets, threads: cutlass.Constexpr) -> Boolean:
        """Returns whether this block must wait for block 0 to learn its first item."""
        mine.reset()
        compared, again, may_share = Boolean(False), Boolean(True), Boolean(False)
        while again:
            entries = self.schedule.half << (self.is_mixed | Int32(compared))
            may_share = self._sweep(Sweep(threads, mine, entries, compared))
            cute.arch.sync_threads()
            again = may_share & _writes()
            if again:
                self.prefixes.compare(self.requests, self.schedule, threads)
                compared = Boolean(True)
                cute.arch.sync_threads()
        return may_share

    @cute.jit
    def _sweep(self, sweep: Sweep) -> Boolean:
        """Returns true, with nothing placed, if requests may share a prefix."""
        rTotals, rCounts = ptx.registers(4, Int32, 0), ptx.registers(4, Int32, 0)
        if (sweep.entries > sweep.threads) & (self.splits == 0):
            self._survey(sweep, rTotals)
        first, earlier = Int32(0), Float32(0)
        while (first < sweep.entries) & (rTotals[3] != _MAY_SHARE):
            number = first + thread_index()
            entry, load, terms = self._weigh(sweep, number)
            (before,), sums = sweep.sums(0, terms, 1, "max")
            ptx.write(rTotals, list(map(cutlass.max, sums, ptx.read(rTotals))))
            if rTotals[3] != _MAY_SHARE:
                totals = Totals(*map(Float32, ptx.read(rTotals)))
                remaining = ptx.fmax(totals.work - earlier - Float32(before), Float32(terms[0]))
                self._cut(sweep, number, entry, load, remaining, totals, rCounts)
            goes_on = _writes() | (rCounts[_ITEMS] <= tickets.first_ticket())
            first, earlier = (
                ptx.select(goes_on, first + sweep.threads, sweep.entries),
                earlier + Float32(sums[0]),
            )
        leads = _writes() & (thread_index() == 0)
        self.schedule.put_totals(rCounts[_ITEMS], rCounts[_MERGES], sweep.entries, leads)
        return rTotals[3] == _MAY_SHARE

    @cute.jit
    def _survey(self, sweep: Sweep, rTotals: cute.Tensor) -> None:
        """The call's totals, where its entries take several rounds."""
        for first in cutlass.range(0, sweep.entries, sweep.threads, unroll=1):
            ptx.write(rTotals, add_terms(ptx.read(rTotals), self._weigh(sweep, first + thread_index())[2]))
        ptx.write(rTotals, sweep.sums(1, ptx.read(rTotals), 0, "max")[1])

    @cute.jit
    def _weigh(self, sweep: Sweep, number: Int32) -> tuple[Entry, Load, list[Int32]]:
        """An entry, uncut, and its terms of the totals."""
        entry, load, terms = _zeros(Entry), _zeros(Load), [Int32(0)] * 4
        if sweep.has_entries(number):
            entry, load, terms = self._read(sweep, number)
        return entry, load, terms

    def _read(self, sweep: Sweep, number: Int32) -> tuple[Entry, Load, list[Int32]]:
        half = self.schedule.half
        request = ptx.select(number < half, number, number - half)
        asks = ~sweep.compared & (number < half)
        page = self.prefixes.probe(self.requests, request, asks)
        whole = self.requests.entry(request)
        may_share = self.prefixes.may_follow(whole, page, self.schedule, asks)

        shared = self._shared(sweep, whole)
        is_early = (whole.tokens * self.cutter.group > self.cutter.tile_rows) | (sweep.entries == half)
        own = replace(shared.rest(whole), tokens=ptx.select(is_early == (number < half), whole.tokens, 0))
        entry = _either(shared.leads(whole) & (number < half), shared.prefix(whole), own)
        load = self.cutter.load(entry)
        *sums, top = self.cutter.terms(load)
        return entry, load, [*sums, ptx.select(may_share, _MAY_SHARE, top)]

    @cute.jit
    def _shared(self, sweep: Sweep, entry: Entry) -> Shared:
        shared = Shared(Int32(0), Int32(0), Int32(0))
        if sweep.compared:
            shared = self.prefixes.run_of(entry, self.requests, self.schedule)
        return shared

    @cute.jit
    def _cut(
        self,
        sweep: Sweep,
        number: Int32,
        entry: Entry,
        load: Load,
        remaining: Float32,
        totals: Totals,
        rCounts: cute.Tensor,
    ) -> None:
        """Cut a round's entries as finely as the workspace allows, and place them after `rCounts`."""
        attempt = ptx.select(self.splits == 0, 0, _ATTEMPTS)
        while attempt <= _ATTEMPTS:
            splits, ways_log2, counts = Int32(1), Int32(0), [Int32(0)] * 4
            if cute.arch.vote_any_sync(load.items > 0):
                splits = self._splits(load, remaining, totals, attempt)
                ways_log2, counts = self._counts(entry, load, splits)
            before, sums = sweep.sums(1, counts, 3, "add")
            if (attempt == _ATTEMPTS) | (sums[_SPARE_ROWS] <= self.spare_rows - rCounts[_SPARE_ROWS]):
                evicts_first = Int32(self.cutter.evicts_first(load, totals))
                cut = replace(entry, splits=splits, ways_log2=ways_log2, evicts_first=evicts_first)
                if sweep.has_entries(number):
                    self._place(sweep, number, cut, list(map(add, before, ptx.read(rCounts))), counts)
                ptx.write(rCounts, list(map(add, sums, ptx.read(rCounts))))
                attempt = Int32(_ATTEMPTS)
            else:
                cute.arch.sync_threads()
            attempt += 1

    @cute.jit
    def _splits(self, load: Load, remaining: Float32, totals: Totals, attempt: Int32) -> Int32:
        splits = cutlass.max(cutlass.min(self.splits, load.longest), 1)
        if attempt < _ATTEMPTS:
            is_even, spare = self.cutter.waves(totals)
            if is_even & (attempt == 0):
                splits = self.cutter.even_splits(load, spare)
            else:
                splits = self.cutter.guided_splits(load, remaining, totals.work, Float32(1 << attempt))
        return splits

    def _counts(self, entry: Entry, load: Load, splits: Int32) -> tuple[Int32, list[Int32]]:
        """The ways of an entry's merges; and its items, partial rows, merges and spare partial rows."""
        rows, is_prefix, has_prefix = entry.tokens * self.heads, entry.high != entry.keys, entry.prefix >= 0
        more = ptx.select(is_prefix, 0, self.more_passes)
        is_partial = is_prefix | has_prefix | (more > 0)  # even if it is not cut
        partial_rows = ptx.select(is_partial | (splits > 1), rows * (splits + more), 0)
        vectors = rows * self.vectors
        ways_log2 = merge.choose_ways_log2(vectors, splits + more + merge.BATCH * Int32(has_prefix))
        merges = ((vectors - 1) >> merge.THREADS.bit_length() - 1 - ways_log2) + 1
        return ways_log2, [
            load.items * splits,
            partial_rows,
            ptx.select(~is_prefix & (partial_rows > 0), merges, 0),
            ptx.select(is_partial, rows * (splits - 1), partial_rows),
        ]

    @cute.jit
    def _place(
        self, sweep: Sweep, number: Int32, entry: Entry, firsts: list[Int32], counts: list[Int32]
    ) -> None:
        first_item, partial_row, first_merge = firsts
        # Uncut rows may not fit either, if `cu_seqlens_q` falls somewhere and requests overlap.
        fits = (partial_row >= 0) & (counts[_PARTIAL_ROWS] <= self.partial_rows - partial_row)
        partial_row = ptx.select(fits & (counts[_PARTIAL_ROWS] > 0), partial_row, -1)
        placed = replace(entry, partial_row=partial_row, first_item=first_item, first_merge=first_merge)
        mine = tickets.first_ticket() - first_item
        sweep.tickets.put(placed, mine, (mine >= 0) & (mine < counts[_ITEMS]))
        if _writes():
            self.schedule.put(number, placed)
