"""The producer warpgroup of the SM90 and SM100 kernels, with the mask that its tiles need: their common part.

Each starts a split by copying its Q, once the scorer has finished with the previous one.
"""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar, cast

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common import barriers, memory
from ..common.hardware import (
    MMA_ROWS,
    PANEL_ROW_BYTES,
    WARP_THREADS,
    WARPGROUP_THREADS,
    thread_index,
)
from ..common.signature import element_bytes
from ..common.tma import TensorMap
from ..common.typing import Index, SharedAddress
from .rows import Queries
from .scheduler import Division, Scheduler, Split
from .sources import Keys, Source
from .storage import PANEL_BYTES, ROWS, Position, Storage

_ROW_LANES_LOG2 = 3  # eight lanes move a row
PASS_ROWS = WARP_THREADS >> _ROW_LANES_LOG2
PASSES = MMA_ROWS // PASS_ROWS  # in which a warp moves its rows


def lane_index() -> Int32:
    """Where registers are short, the assembler spills one each time that it reads `lane_idx` again."""
    return thread_index() & (WARP_THREADS - 1)


def warp_row() -> Int32:
    """The first of this warp's rows, in its warpgroup's tile."""
    return (thread_index() >> 1) & (ROWS - MMA_ROWS)


def row_in_warp(step: Index) -> Int32:
    """Which of its warp's rows this lane moves in a pass."""
    return step * PASS_ROWS + (lane_index() >> _ROW_LANES_LOG2)


KeysT = TypeVar("KeysT", bound=Keys)


class Producer(ABC, Generic[KeysT]):
    dtype: str  # of Q and the key tiles
    head_dim: int
    smem: Storage
    # Whether the scorer needs a proxy fence, since threads stored the keys. The fence waits for all of a
    # thread's loads, so in the producer it would expose their latency.
    needs_fence = False
    notes_validity = False  # of the keys, in a block's buffer
    halves: tuple[int, ...] = (0, 1)  # those that it fills of a block's, as `acquire_half` lays them out

    @property
    def row_bytes(self) -> int:
        return self.head_dim * element_bytes(self.dtype)

    def describe(self, source: Source) -> TensorMap | None:
        """The tensor map, if there is one."""
        return None

    def give_head_start(self, source: Source, division: Division, thread: Int32, threads: int) -> None:
        """What so many idle threads can do for a call before the scheduler has divided it."""

    def narrow(self, keys: Keys, split: Split) -> tuple[KeysT, Split]:
        """The keys and the blocks that are worth sending."""
        return cast(KeysT, keys), split

    def announce(self, split: Split) -> None:
        """Tell the other roles what `narrow` has left, along with Q."""

    def announced(self, split: Split) -> Split:
        """The split as they are to take it. They ask while they hold its Q's stage."""
        return split

    @abstractmethod
    def send(
        self, position: Position, panels: TensorMap | None, keys: KeysT, split: Split, queries: Queries
    ) -> None:
        """Load a split's Q and all its blocks."""

    @cute.jit
    def run(self, scheduler: Scheduler, panels: TensorMap | None, source: Source, queries: Queries) -> None:
        position = Position.start()
        while scheduler.has_more():
            split = scheduler.take(source)
            scheduler.prefetch_next(source, thread_index() & (WARPGROUP_THREADS - 1))
            keys, split = self.narrow(source.keys(split.request, queries.kv_head), split)
            self.send(position, panels, keys, split, queries)
        barriers.launch_dependents()  # the merge; any sooner, its launch slows this kernel

    def scorer_row(self, queries: Queries) -> Int32:
        """The first of a scoring warp's 16 rows."""
        return queries.first_row(ROWS) + warp_row()

    def for_masks(self, keys: KeysT) -> KeysT:
        """A request's keys as `mask` wants them."""
        return keys

    @abstractmethod
    def mask(
        self, rS: cute.Tensor, scale: Float32, buffer: Int32, keys: KeysT, block: Int32, queries: Queries
    ) -> Float32:
        """Mask a block's scores. Returns the scale, not negative, that they still need."""

    @cute.jit
    def send_queries(self, position: Position, queries: Queries, split: Split) -> None:
        passing = self.smem.passing_panels * PANEL_ROW_BYTES
        stage, full = self.smem.ring.acquire(position.stage)
        barriers.wait(self.smem["queries_empty"], position.stage.next_query_phase() ^ 1)
        self.announce(split)
        for step in cutlass.range(PASSES, unroll=1):
            index = warp_row() + row_in_warp(step)
            row = queries.row(split.request, queries.kv_head, queries.first_row(ROWS) + index)
            at, staying = queries.address(row), self.smem["queries"]
            memory.copy_row(stage, index, PANEL_BYTES, at, row.inside, passing)
            memory.copy_row(staying, index, PANEL_BYTES, at + passing, row.inside, self.row_bytes - passing)
        barriers.arrive_after_copies(full)

    def piece(self, panel: int) -> tuple[Index, int]:
        """Where a panel starts in a key's row, and its bytes."""
        return panel * PANEL_ROW_BYTES, PANEL_ROW_BYTES

    def acquire_half(self, position: Position, half: int) -> tuple[dict[int, SharedAddress], SharedAddress]:
        """Wait for a free stage. Returns where the panels of half a block go, and its `full` barrier."""
        count, (stage, full) = self.smem.stage_panels, self.smem.ring.acquire(position.stage)
        places = {half * count + i: stage + i * PANEL_BYTES for i in range(count)}
        if half and self.row_bytes > 2 * count * PANEL_ROW_BYTES:
            places[2 * count] = self.smem.probabilities(position.buffer.stage())
        return places, full
