"""The producers of a pair. Each thread block loads one half of the head dimension, of all 64 keys.

Such a half is one stage and its buffer, which has half of what follows the values in a key. So it lies as the
second half of a block does in a lone thread block. Q takes two such stages: one for each half.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from ...common import barriers, memory
from ...common.hardware import PANEL_ROW_BYTES, warp_index
from ...common.typing import Index, SharedAddress
from ..dense_producer import PagedProducer
from ..producer import PASSES, KeysT, Producer, row_in_warp, warp_row
from ..rows import Queries
from ..scheduler import Split
from ..sources import Keys, PagedKeys
from ..sparse_producers import GatherProducer, QuantisedProducer
from ..storage import ROWS, Position
from .steps import PAIR, rank, rows_of


class HalfProducer(Producer[KeysT]):
    halves = (1,)

    @property
    def value_bytes(self) -> int:
        """Of half a key."""
        return self.smem.stage_panels * PANEL_ROW_BYTES

    @property
    def rest_bytes(self) -> int:
        """Of half a key, in the buffer."""
        return self.row_bytes // PAIR - self.value_bytes

    def scorer_row(self, queries: Queries) -> Int32:
        return queries.first_row(ROWS) + rows_of(warp_index())[0]

    def piece(self, panel: int) -> tuple[Index, int]:
        return self._piece(panel, rank())

    def _piece(self, panel: int, half: Index) -> tuple[Index, int]:
        start = panel * PANEL_ROW_BYTES
        if start < PAIR * self.value_bytes:
            return half * self.value_bytes + (start - self.value_bytes), PANEL_ROW_BYTES
        return half * self.rest_bytes + start, self.rest_bytes

    @cute.jit
    def send_queries(self, position: Position, queries: Queries, split: Split) -> None:
        barriers.wait(self.smem["queries_empty"], position.stage.next_query_phase() ^ 1)
        self.announce(split)
        for half in cutlass.range(PAIR, unroll=1):
            places, full = self.acquire_half(position, 1)
            for step in cutlass.range_constexpr(PASSES):
                self._copy_query(places, queries, split, warp_row() + row_in_warp(step), half)
            barriers.arrive_after_copies(full)
            position.buffer.advance(self.smem.buffers)

    def _copy_query(
        self, places: dict[int, SharedAddress], queries: Queries, split: Split, index: Int32, half: Int32
    ) -> None:
        row = queries.row(split.request, queries.kv_head, queries.first_row(ROWS) + index)
        for panel, to in places.items():
            start, size = self._piece(panel, half)
            memory.copy_row(to, index, 0, queries.address(row) + start, row.inside, size)


class HalfPaged(HalfProducer[PagedKeys], PagedProducer):
    def row_tiles(self) -> Int32:
        return super().row_tiles() // PAIR


class HalfGather(HalfProducer[Keys], GatherProducer):
    """Selected 16-bit rows, of which it copies half."""


class HalfQuantised(HalfProducer[Keys], QuantisedProducer):
    """With one of `formats`. Its registers hold a whole block, which is loaded a step ahead."""

    batch = PASSES
