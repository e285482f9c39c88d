"""Finding neighbouring requests whose tables start with the same pages, so that those are read once.

Such requests' tokens are adjacent in q, so together they are one more entry of the schedule, against the
keys that they share. A run lies within one warp's 32 requests. Where nothing is shared, the search costs
one load for each request, which travels with its lengths.
"""

from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ..attention.paging import PageTable
from ..common import memory, ptx
from ..common.hardware import WARP_THREADS, thread_index, warp_index
from .requests import Requests
from .schedule import Entry, Schedule, Sink

_ALIGNMENT = 128  # of a prefix's length: whole tiles of any kernel
_PREFETCHED_LINES, _LINE_ENTRIES = 16, 32
_ROUNDS_AHEAD = 2  # of a comparison, that its rows are brought into L2
_ENDLESS = 2**30


@dataclass(frozen=True)
class Shared:
    """A request's run of requests."""

    keys: Int32  # 0 for a request that is alone
    leader: Int32  # the first request
    stop: Int32  # the packed token at which the last one ends

    def rest(self, entry: Entry) -> Entry:
        """What remains of a request."""
        return replace(entry, low=self.keys, prefix=ptx.select(self.keys > 0, self.leader, -1))

    def leads(self, entry: Entry) -> Boolean:
        return (self.keys > 0) & (self.leader == entry.request)

    def prefix(self, entry: Entry) -> Entry:
        """The leader's other entry. Its queries follow all of its keys, so no mask hides any."""
        tokens = self.stop - entry.start
        return replace(
            entry,
            tokens=tokens,
            live=tokens,
            cached=self.keys,
            keys=self.keys + tokens,
            sink=Int32(Sink.NONE),
            high=self.keys,
        )


@dataclass(frozen=True)
class Prefixes:
    table: PageTable
    least: Int32  # keys that are worth sharing, or 0 to share none
    most_tokens: Int32  # of a request that may share

    def _limit(self, entry: Entry) -> Int32:
        """How many cached keys lie before all of a request's queries, if it may share them."""
        may = (entry.tokens > 0) & (entry.tokens <= self.most_tokens) & (entry.live == entry.tokens)
        return ptx.select(may, cutlass.min(entry.cached, entry.keys - entry.live), 0)

    def prefetch_table(self, requests: Requests) -> None:
        """Bring the start of each row into L2 while the lengths are on their way."""
        thread = cute.arch.block_idx()[0] * cute.arch.block_dim()[0] + thread_index()
        request, entry = (
            thread >> _PREFETCHED_LINES.bit_length() - 1,
            (thread & _PREFETCHED_LINES - 1) * _LINE_ENTRIES,
        )
        inside = (request < requests.count) & (entry < self.table.page_size.divide(requests.capacity)[0])
        at = self.table.row(request) + Int64(entry) * self.table.entry_step
        memory.prefetch(at, when=inside & (self.table.at != 0))

    def probe(self, requests: Requests, request: Int32, when: Boolean) -> Int32:
        """Start reading the page at which a prefix becomes worth sharing."""
        return self.table.page(request, self.least - 1, when & (self.least > 0) & (request < requests.count))

    def may_follow(self, entry: Entry, page: Int32, schedule: Schedule, when: Boolean) -> Boolean:
        """Whether a request may share keys with the one before. Block 0 notes in the scratch how many.

        A whole warp calls this, with consecutive requests and their probed pages.
        """
        lane, limit = cute.arch.lane_idx(), self._limit(entry)
        limit = cutlass.min(limit, ptx.shuffle(limit, lane - 1))
        follows = (lane > 0) & (limit >= self.least) & (page >= 0) & (page == ptx.shuffle(page, lane - 1))
        notes = when & (cute.arch.block_idx()[0] == 0)
        memory.store(schedule.scratch(entry.request), [ptx.select(follows, limit, 0)], when=notes)
        return follows

    @cute.jit
    def compare(self, requests: Requests, schedule: Schedule, threads: cutlass.Constexpr) -> None:
        """Lower each note to the keys that are in fact shared. The whole block calls this.

        A warp takes some entries of 32 rows at a time. Each lane reads one entry, and keeps one row's note.
        """
        lane, size = cute.arch.lane_idx(), self.table.page_size
        for first in cutlass.range(0, requests.count, WARP_THREADS, unroll=1):
            note, is_real = schedule.scratch(first + lane), first + lane < requests.count
            stop = size.divide(memory.load(note, when=is_real)[0] + size.value - 1)[0]
            entry = warp_index() * WARP_THREADS
            while cute.arch.vote_any_sync(entry < stop):
                ahead = entry + _ROUNDS_AHEAD * threads
                memory.prefetch(self._address(first + lane, ahead), when=ahead < stop)
                rows = self._differing(first, entry + lane, stop)
                if cute.arch.vote_any_sync(rows != 0):
                    for row in cutlass.range(1, WARP_THREADS, unroll=4):
                        entries = ptx.ballot((rows >> row & 1) != 0)
                        found = cutlass.min(stop, entry + ptx.lowest_bit(entries))
                        stop = ptx.select((lane == row) & (entries != 0), found, stop)
                entry += threads
            memory.lower(note, Int32(cutlass.min(Int64(stop) * size.value, _ENDLESS)), when=is_real)

    def _address(self, request: Int32, entry: Int32) -> Int64:
        return self.table.row(request) + Int64(entry) * self.table.entry_step

    def _differing(self, first: Int32, entry: Int32, stop: Int32) -> Int32:
        """A bit for each row that differs from the one before in this lane's entry, up to its `stop`."""
        asking = ptx.ballot(entry - cute.arch.lane_idx() < stop)
        asking = ptx.select(entry < cute.arch.warp_redux_sync(stop, "max"), asking, 0)
        needed, at, pages = asking | asking >> 1, self._address(first, entry), []
        for row in range(WARP_THREADS):
            pages += memory.load(at, when=needed << 31 - row < 0)
            at = memory.advance(at, self.table.request_step)
        rows = Int32(0)
        for row in reversed(range(1, WARP_THREADS)):
            rows = (rows | Int32(pages[row] != pages[row - 1])) << 1
        return rows & asking

    def run_of(self, entry: Entry, requests: Requests, schedule: Schedule) -> Shared:
        """After `compare`. A whole warp calls this, with consecutive requests."""
        lane = cute.arch.lane_idx()
        (common,) = memory.load(schedule.scratch(entry.request), when=entry.request < requests.count)
        common = ptx.select(common >= self.least, common & -_ALIGNMENT, 0)
        leaders = ptx.ballot(common == 0)
        leader = ptx.pure("bfind.u32 $0, $1;", Int32, leaders & ptx.bits_below(lane + 1))
        last = ptx.lowest_bit(leaders & ~ptx.bits_below(lane + 1)) - 1
        keys = ptx.select(common == 0, _ENDLESS, common)
        for distance in (1, 2, 4, 8, 16):
            later = ptx.shuffle(keys, lane + distance)
            keys = cutlass.min(keys, ptx.select(lane + distance <= last, later, _ENDLESS))
        return Shared(
            keys=ptx.select(leader == last, 0, ptx.shuffle(keys, leader)),
            leader=entry.request - lane + leader,
            stop=ptx.shuffle(entry.start + entry.tokens, last),
        )
