"""The producer of dense decode on SM90."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common import hopper, memory, ptx
from ..common.signature import element_bytes
from .feed import Feed, hide
from .rows import Queries
from .schedule import BLOCK, Piece
from .sources import Paged, PagedKeys
from .stages import ROWS, Position, Stages


class PagedFeed(Feed):
    """Dense pages by TMA. Warp w loads the w-th page of a tile, where pages are smaller than tiles.

    A request's last page is loaded from a negative row, so that it ends at the last key and TMA writes
    zeros before its first: what follows the request in the page is never read.
    """

    width = 576

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.staggers = dtype != "fp8"  # where the accumulators are what binds
        if dtype == "fp8":
            self.stages, self.register_steps, self.registers = Stages(9, 2, 2), 18, (136, 176, 24)
        else:
            self.stages, self.register_steps, self.registers = Stages(5, 4, 4), 24, (168, 160, 24)

    def describe(self, source: Paged) -> Any:
        return hopper.panel_map(source.gCache, cutlass.min(source.gCache.shape[1], BLOCK))

    @cute.jit
    def send(self, position: Position, panels: Any, keys: PagedKeys, piece: Piece, queries: Queries) -> None:
        page_size = keys.source.gCache.shape[1]
        rows = cutlass.min(page_size, BLOCK)
        offset = ptx.uniform((cute.arch.thread_idx()[0] >> 5) & 3) * rows
        # Keys stream by once, unless the blocks of other rows are about to read them too.
        policy = memory.l2_policy(streams=queries.rows.value <= ROWS)
        entry = keys.entry(piece.first * BLOCK + offset, offset < BLOCK)
        self.send_queries(position, queries, piece.request)
        for block in cutlass.range(piece.first, piece.stop, unroll=1):
            first = block * BLOCK + offset
            page = ptx.uniform(entry)
            entry = keys.entry(first + BLOCK, offset < BLOCK)
            row = (first & (page_size - 1)) + cutlass.min(keys.length - first - rows, 0)
            for half in cutlass.range_constexpr(2):
                places, full = self.claim_half(position, half)
                how = (hopper.map_address(panels), full, policy)
                with cute.arch.elect_one():
                    if offset < BLOCK:
                        self._load_half(places, offset, rows, how, (row, keys.kv_head, page))
                    hopper.arrive(full, count=hopper.FILL_ARRIVALS // 4)
            position.stage.advance(self.stages.count)

    def _load_half(
        self,
        places: dict[int, Int32],
        offset: Int32,
        rows: Int32,
        how: tuple[Any, ...],
        at: tuple[Int32, ...],
    ) -> None:
        hopper.add_bytes(how[1], rows * 128 * len(places))
        for panel, to in places.items():
            hopper.load_panel(to + offset * 128, *how, panel * 128 // element_bytes(self.dtype), *at)

    @cute.jit
    def mask(
        self, rS: cute.Tensor, scale: Float32, stage: Int32, keys: Any, block: Int32, queries: Queries
    ) -> Float32:
        if (block * BLOCK + BLOCK > keys.length - keys.source.last_token) | (scale < 0.0):
            _mask_tail(rS, scale, keys, block * BLOCK, queries)
            scale = Float32(1)
        return scale


def _mask_tail(rS: cute.Tensor, scale: Float32, keys: PagedKeys, first: Int32, queries: Queries) -> None:
    thread = cute.arch.thread_idx()[0]
    rows = cutlass.min(keys.source.gCache.shape[1], BLOCK)
    count = keys.length - first
    gap_start, gap = count & -rows, -count & (rows - 1)  # the zeros before the last page's keys
    kv_head, first_row = queries.tile(ROWS)
    for half in (0, 1):
        row = queries.row(
            keys.request, kv_head, first_row + (thread >> 5) * 16 + ((thread & 31) >> 2) + 8 * half
        )
        limit = keys.limit(row) - first
        live = [
            ptx.bits_below(cutlass.min(limit, gap_start) - at)
            | ptx.bits_between(gap_start + gap - at, limit + gap - at)
            for at in ((thread & 3) * 2, (thread & 3) * 2 + 32)
        ]
        hide(rS, scale, live, half)
