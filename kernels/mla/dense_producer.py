"""The producer of dense decode on SM90 and SM100."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..attention import mask
from ..common import barriers, memory, ptx, tma
from ..common.hardware import PANEL_ROW_BYTES, WARPGROUP_WARPS, WORD_BITS, place_in_warpgroup, warp_index
from ..common.signature import element_bytes
from ..common.tma import TensorMap
from ..common.typing import GlobalAddress, SharedAddress
from ..mma import fragments
from .producer import Producer
from .rows import DENSE_DIM, Queries
from .scheduler import BLOCK, Split, pin
from .sources import Paged, PagedKeys, Source
from .storage import Position, Storage


class PagedProducer(Producer[PagedKeys]):
    """Dense pages by TMA. Warp w loads the w-th page of a tile, where pages are smaller than tiles.

    A request's last page is loaded from a negative row, so that it ends at the last key and TMA writes
    zeros before its first: what follows the request in the page is never read.
    """

    head_dim = DENSE_DIM

    def __init__(self, dtype: str, smem: Storage) -> None:
        self.dtype, self.smem = dtype, smem

    def row_tiles(self) -> Int32:
        return cute.arch.grid_dim()[0]

    def describe(self, source: Source) -> TensorMap:
        assert isinstance(source, Paged)
        return tma.panel_map(source.gCache, cutlass.min(source.gCache.shape[1], BLOCK))

    @cute.jit
    def send(
        self, position: Position, panels: TensorMap | None, keys: PagedKeys, split: Split, queries: Queries
    ) -> None:
        page_size = keys.source.gCache.shape[1]
        rows = cutlass.min(page_size, BLOCK)
        offset = pin(place_in_warpgroup(warp_index()) * rows)
        # Keys stream by once, unless other blocks are about to read them too.
        policy = memory.l2_policy(streams=(self.row_tiles() | queries.per_batch.value) == 1)
        entry = keys.entry(split.first * BLOCK, offset < BLOCK, offset)
        self.send_queries(position, queries, split)
        for block in cutlass.range(split.first, split.stop, unroll=1):
            first = block * BLOCK + offset
            page = pin(entry)
            entry = keys.entry(first + BLOCK, offset < BLOCK)
            row = (first & (page_size - 1)) + cutlass.min(keys.length - first - rows, 0)
            for half in self.halves:
                places, full = self.acquire_half(position, half)
                how = (tma.map_address(panels), full, policy)
                with cute.arch.elect_one():
                    if offset < BLOCK:
                        self._load_half(places, offset, rows, how, (row, keys.kv_head, page))
                    barriers.arrive(full, count=barriers.FILL_ARRIVALS // WARPGROUP_WARPS)
            position.buffer.advance(self.smem.buffers)

    def _load_half(
        self,
        places: dict[int, SharedAddress],
        offset: Int32,
        rows: Int32,
        how: tuple[GlobalAddress, SharedAddress, Int64],
        at: tuple[Int32, ...],
    ) -> None:
        barriers.expect_bytes(how[1], rows * PANEL_ROW_BYTES * len(places), arrives=False)
        for panel, to in places.items():
            column = self.piece(panel)[0] // element_bytes(self.dtype)
            tma.load_panel(to + offset * PANEL_ROW_BYTES, *how, column, *at)

    def for_masks(self, keys: PagedKeys) -> PagedKeys:
        return keys.pinned()

    @cute.jit
    def mask(
        self, rS: cute.Tensor, scale: Float32, buffer: Int32, keys: PagedKeys, block: Int32, queries: Queries
    ) -> Float32:
        if keys.hides_any(block * BLOCK, block * BLOCK + BLOCK) | (scale < 0.0):
            visible = mask.in_bits(_visible_bits(keys, block * BLOCK, queries, self.scorer_row(queries)))
            scale = mask.apply(rS, scale, visible, branches=False)  # it is long enough, and 3% faster so
        return scale


def _visible_bits(keys: PagedKeys, first: Int32, queries: Queries, first_row: Int32) -> list[list[Int32]]:
    page_size, count = cutlass.min(keys.source.gCache.shape[1], BLOCK), keys.length - first
    gap_start, gap = count & -page_size, -count & (page_size - 1)  # the zeros before the last page's keys

    def word(row: Int32, at: int) -> Int32:
        place = queries.row(Int32(0), queries.kv_head, row)
        before, after = (keys.visible_bits(place, first + at - shift) for shift in (0, gap))
        return before & ptx.bits_below(gap_start - at) | after & ~ptx.bits_below(gap_start + gap - at)

    return [[word(row, 0), word(row, WORD_BITS)] for row in fragments.thread_rows(first_row)]
