"""The producer warpgroup of the SM90 kernel, with the mask that its tiles need: what all its forms share.

Each starts a piece by copying its Q, once the scorer has finished with the previous one.
"""

from abc import ABC, abstractmethod
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common import hopper, memory, ptx
from ..common.signature import element_bytes
from ..common.softmax import column_of, row_of
from .rows import Queries
from .schedule import Piece
from .stages import PANEL_BYTES, ROWS, Position, Stages

PASSES = 4  # in which a warp moves its 16 rows, eight lanes to a row


def lane_index() -> Int32:
    """Where registers are short, the assembler spills one each time that it reads `lane_idx` again."""
    return cute.arch.thread_idx()[0] & 31


def warp_row() -> Int32:
    return (cute.arch.thread_idx()[0] >> 1) & 48


def row_in_warp(step: Any) -> Int32:
    """Which of its warp's rows this lane moves in a pass."""
    return step * 4 + (lane_index() >> 3)


def hide(rS: cute.Tensor, scale: Float32, live: list[Int32], half: int) -> None:
    """Scale a row's scores, with -inf where their bits are clear. Bit 0 is this lane's first column."""
    for i in range(cute.size(rS)):
        if row_of(i) == half:
            rS[i] = ptx.select(
                (live[column_of(i) // 32] & (1 << column_of(i) % 32)) != 0, rS[i] * scale, -ptx.INF
            )


class Feed(ABC):
    dtype: str  # of Q and the key tiles
    width: int
    stages: Stages
    register_steps: int  # of Q, that the scorer keeps
    registers: tuple[int, int, int]  # of the scorer, each accumulator, and the producer
    # Whether the scorer needs a proxy fence, since threads stored the keys. The fence waits for all of a
    # thread's loads, so in the producer it would expose their latency.
    needs_fence = False
    staggers: bool  # the accumulators

    @property
    def row_bytes(self) -> int:
        return self.width * element_bytes(self.dtype)

    def describe(self, source: Any) -> Any:
        """The tensor map, if the feed uses one."""
        return None

    @abstractmethod
    def send(self, position: Position, panels: Any, keys: Any, piece: Piece, queries: Queries) -> None:
        """Load a piece's Q and all its blocks."""

    @abstractmethod
    def mask(
        self, rS: cute.Tensor, scale: Float32, stage: Int32, keys: Any, block: Int32, queries: Queries
    ) -> Float32:
        """Set the scores that do not count to -inf. Returns the scale, not negative, that they still need."""

    @cute.jit
    def send_queries(self, position: Position, queries: Queries, request: Int32) -> None:
        kv_head, first_row = queries.tile(ROWS)
        passing = self.stages.passing_panels * 128
        slot, full = self.claim(position)
        hopper.wait(self.stages.at("queries_empty"), position.slot.next_piece() ^ 1)
        for step in cutlass.range(PASSES, unroll=1):
            index = warp_row() + row_in_warp(step)
            row = queries.row(request, kv_head, first_row + index)
            at = queries.address(row)
            memory.copy_row(slot, index, PANEL_BYTES, at, row.inside, passing)
            staying = self.stages.at("queries")
            memory.copy_row(staying, index, PANEL_BYTES, at + passing, row.inside, self.row_bytes - passing)
        hopper.arrive_after_copies(full)

    def claim(self, position: Position) -> tuple[Int32, Int32]:
        """Wait until the next slot is free. Returns it, and its `full` barrier."""
        position.slot.wait_free(self.stages.at("empty"))
        claimed = self.stages.slot(position.slot), position.slot.barrier(self.stages.at("full"))
        position.slot.advance(self.stages.slots)
        return claimed

    def claim_half(self, position: Position, half: int) -> tuple[dict[int, Int32], Int32]:
        """As `claim`, but returns where the panels of half a block go, by their numbers."""
        count, (slot, full) = self.stages.slot_panels, self.claim(position)
        places = {half * count + i: slot + i * PANEL_BYTES for i in range(count)}
        if half and self.row_bytes > 2 * count * 128:
            places[2 * count] = self.stages.weights(position.stage.stage())
        return places, full
