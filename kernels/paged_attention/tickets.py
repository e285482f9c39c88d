"""How persistent blocks take a schedule's items. A block's current item waits in shared memory.

The first follows from the block's number, and later ones from a counter. That lies in memory that nothing has
cleared, since a kernel to clear it would cost a launch. So block 0, which is the first to run, writes the
schedule and then sets a mark. Each block checks in once it has seen the mark, and the last removes it again.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from ..common import memory, ptx
from ..common.hardware import VECTOR_BYTES, WORD_BYTES, thread_index
from ..common.parking import Parked, size_of
from ..common.typing import Condition, SharedAddress
from .schedule import Count, Entry, Schedule

SHARED_BYTES = size_of(Entry) + VECTOR_BYTES
# After the entry. The count of entries is 0 until the block has checked in.
_NUMBER, _ITEMS, _ENTRIES = (size_of(Entry) + i * WORD_BYTES for i in range(3))


def first_ticket() -> Int32:
    """Block 0 has more to do first, and so takes the last of these, which may be no item at all."""
    return cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0]


@dataclass(frozen=True)
class Tickets:
    """One warp of a block changes the item, between two barriers of those that read it."""

    schedule: Schedule
    at: SharedAddress
    second_pass: cutlass.Constexpr  # an earlier kernel has written the schedule

    def entry(self) -> Entry:
        return Parked(Entry, self.at).get()

    def number(self) -> Int32:
        """Of the item within its entry; -1 once there is none."""
        return ptx.uniform(memory.load(self.at + _NUMBER)[0])

    def put(self, entry: Entry, number: Int32, when: Condition) -> None:
        Parked(Entry, self.at).put(entry, when=when)
        memory.store(self.at + _NUMBER, [number], when=when)

    def reset(self) -> None:
        """No item, and nothing known of the schedule. The whole block calls this."""
        memory.store(self.at + _NUMBER, [-1, 0, 0, 0], when=thread_index() == 0)

    def fetch_first(self) -> None:
        """For a block that has not worked its first item out by itself."""
        if not self.second_pass:
            self.schedule.await_mark()
        items, _, entries = self.schedule.totals()
        if self.second_pass:
            memory.store(self.at + _NUMBER, [-1, items, entries, 0], when=cute.arch.lane_idx() == 0)
        self._fetch(first_ticket(), items, entries)

    def _fetch(self, ticket: Int32, items: Int32, entries: Int32) -> None:
        entry = self.schedule.find(Count.ITEMS, ticket, entries)
        self.put(entry, ptx.select(ticket < items, ticket - entry.first_item, -1), cute.arch.lane_idx() == 0)

    @cute.jit
    def advance(self) -> None:
        items, entries = self.check_in()
        blocks = cute.arch.grid_dim()[0]
        if items > blocks:
            self._fetch(blocks + self.schedule.take_ticket(self.second_pass), items, entries)
        else:
            memory.store(self.at + _NUMBER, [-1], when=cute.arch.lane_idx() == 0)

    @cute.jit
    def check_in(self) -> tuple[Int32, Int32]:
        """Every block must, at the latest before it ends. Returns the totals of items and of entries."""
        if self._known(_ENTRIES) == 0:
            self.schedule.await_mark()
            self._learn_totals()
        return self._known(_ITEMS), self._known(_ENTRIES)

    @cute.jit
    def check_in_early(self) -> None:
        """If that takes no wait for block 0, as a warp may while its keys are on their way."""
        if self._known(_ENTRIES) == 0:
            if self.schedule.has_mark():
                self._learn_totals()

    def _known(self, offset: int) -> Int32:
        return ptx.uniform(memory.load(self.at + offset)[0])

    def _learn_totals(self) -> None:
        items, _, entries = self.schedule.check_in()
        cute.arch.sync_warp()
        memory.store(self.at + _ITEMS, [items], when=cute.arch.lane_idx() == 0)
        memory.store(self.at + _ENTRIES, [entries], when=cute.arch.lane_idx() == 0)
        cute.arch.sync_warp()
