"""The producer warpgroup of the SM90 and SM100 kernels, with the mask that its tiles need: their common part.

Each starts a split by copying its Q, once the scorer has finished with the previous one.
"""

from abc import ABC, abstractmethod
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common import barriers, memory
from ..common.signature import element_bytes
from ..mma import fragments
from .rows import Queries
from .scheduler import Split
from .storage import PANEL_BYTES, ROWS, Position, Storage

PASSES = 4  # in which a warp moves its 16 rows, eight lanes to a row


def lane_index() -> Int32:
    """Where registers are short, the assembler spills one each time that it reads `lane_idx` again."""
    return cute.arch.thread_idx()[0] & 31


def warp_row() -> Int32:
    return (cute.arch.thread_idx()[0] >> 1) & 48


def row_in_warp(step: Any) -> Int32:
    """Which of its warp's rows this lane moves in a pass."""
    return step * 4 + (lane_index() >> 3)


class Producer(ABC):
    dtype: str  # of Q and the key tiles
    head_dim: int
    smem: Storage
    # Whether the scorer needs a proxy fence, since threads stored the keys. The fence waits for all of a
    # thread's loads, so in the producer it would expose their latency.
    needs_fence = False
    notes_validity = False  # of the keys, in a block's buffer

    @property
    def row_bytes(self) -> int:
        return self.head_dim * element_bytes(self.dtype)

    def describe(self, source: Any) -> Any:
        """The tensor map, if there is one."""
        return None

    def narrow(self, keys: Any, split: Split) -> tuple[Any, Split]:
        """The keys and the blocks that are worth sending."""
        return keys, split

    def announce(self, split: Split) -> None:
        """Tell the other roles what `narrow` has left, along with Q."""

    def announced(self, split: Split) -> Split:
        """The split as they are to take it. They ask while they hold its Q's stage."""
        return split

    @abstractmethod
    def send(self, position: Position, panels: Any, keys: Any, split: Split, queries: Queries) -> None:
        """Load a split's Q and all its blocks."""

    @cute.jit
    def run(self, scheduler: Any, panels: Any, source: Any, queries: Queries) -> None:
        position = Position.start()
        while scheduler.has_more():
            split = scheduler.take(source)
            keys, split = self.narrow(source.keys(split.request, queries.kv_head), split)
            self.send(position, panels, keys, split, queries)
        barriers.launch_dependents()  # the merge; any sooner, its launch slows this kernel

    def first_row(self, queries: Queries) -> Int32:
        """A tile of 128 rows belongs to two thread blocks, each with half of the values."""
        return queries.first_row(ROWS) & -self.smem.rows

    def scorer_row(self, queries: Queries) -> Int32:
        """The first of a scoring warp's 16 rows."""
        if self.smem.rows == ROWS:
            return self.first_row(queries) + warp_row()
        return self.first_row(queries) + fragments.tensor_memory_row(cute.arch.thread_idx()[0] >> 5)

    def for_masks(self, keys: Any) -> Any:
        """A request's keys as `mask` wants them."""
        return keys

    @abstractmethod
    def mask(
        self, rS: cute.Tensor, scale: Float32, buffer: Int32, keys: Any, block: Int32, queries: Queries
    ) -> Float32:
        """Mask a block's scores. Returns the scale, not negative, that they still need."""

    @cute.jit
    def send_queries(self, position: Position, queries: Queries, split: Split) -> None:
        passing = self.smem.passing_panels * 128
        rows, count = self.smem.rows, self.smem.passing_rows
        for first in cutlass.range_constexpr(0, rows, count):
            stage, full = self.smem.ring.acquire(position.stage)
            if cutlass.const_expr(first == 0):
                barriers.wait(self.smem["queries_empty"], position.stage.next_query_phase() ^ 1)
                self.announce(split)
            for step in cutlass.range(PASSES * count // ROWS, unroll=1):
                index = warp_row() // (ROWS // count) + row_in_warp(step)
                row = queries.row(split.request, queries.kv_head, self.first_row(queries) + first + index)
                at, staying = queries.address(row), self.smem["queries"] + first * 128
                memory.copy_row(stage, index, count * 128, at, row.inside, passing)
                memory.copy_row(
                    staying, index, rows * 128, at + passing, row.inside, self.row_bytes - passing
                )
            barriers.arrive_after_copies(full)

    def acquire_half(self, position: Position, half: int) -> tuple[dict[int, Int32], Int32]:
        """Wait for a free stage. Returns where the panels of half a block go, and its `full` barrier."""
        count, (stage, full) = self.smem.stage_panels, self.smem.ring.acquire(position.stage)
        places = {half * count + i: stage + i * PANEL_BYTES for i in range(count)}
        if half and self.row_bytes > 2 * count * 128:
            places[2 * count] = self.smem.probabilities(position.buffer.stage())
        return places, full
