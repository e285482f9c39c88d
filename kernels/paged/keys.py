"""Finding a tile's keys and values, and gathering them with cp.async.

Four warps load a tile, a quarter of its rows each. One lane looks up each row; the lanes then pass
the results among themselves, eight lanes to a row.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from ..common import memory, ptx
from .work import Work


@dataclass(frozen=True)
class Place:
    """Where this lane's row is. The page is -1 past the end of the keys."""

    page: Int32
    slot: Int32


@dataclass(frozen=True)
class Keys:
    """All four tensors are [page, slot, KV head, column]; the new ones are a single page."""

    gCachedK: cute.Tensor
    gCachedV: cute.Tensor
    gNewK: cute.Tensor
    gNewV: cute.Tensor
    table: Int64  # 0 where request r owns page r
    request_step: Int64
    entry_step: Int64

    def locate(self, work: Work, tile: Int32, tile_keys: int) -> Place:
        position, stop = work.span(tile, tile_keys)
        position += tile_row(tile_keys)
        live = (position < stop) & (tile < work.stop)
        is_cached = tile < work.cached_tiles
        entry, slot = ptx.divide(position, self.gCachedK.shape[1])
        at = self.table + Int64(work.request) * self.request_step + Int64(entry) * self.entry_step
        known = ptx.select(live, ptx.select(is_cached, work.request, 0), -1)
        (page,) = memory.load(at, when=live & is_cached & (self.table != 0), otherwise=known)
        return Place(page, ptx.select(is_cached, slot, work.start + position - work.cached))

    @cute.jit
    def gather(self, to: Int32, values: bool, work: Work, tile: Int32, place: Place, tile_keys: int) -> None:
        """Start copying a tile of keys, or of `values`, with zeros past the end."""
        cached, new = (self.gCachedV, self.gNewV) if values else (self.gCachedK, self.gNewK)
        is_cached = tile < work.cached_tiles
        mine = ptx.select(
            is_cached, *(memory.address(x, place.page, place.slot, work.kv_head) for x in (cached, new))
        )
        mine = ptx.select((place.page >= 0) & (place.page < cached.shape[0]), mine, Int64(0))
        first = ((cute.arch.thread_idx()[0] >> 5) & 3) * (tile_keys // 4)
        for rows in cutlass.range_constexpr(0, tile_keys // 4, 4):
            row = rows + (cute.arch.lane_idx() >> 3)
            at = Int64(cute.arch.shuffle_sync(mine, row))
            memory.copy_row(to, first + row, tile_keys * 128, at, at != 0, 2 * cached.shape[3])


def tile_row(tile_keys: int) -> Int32:
    """The row that this lane looks up. In tiles below 128 rows, later lanes repeat the earlier ones."""
    thread, quarter = cute.arch.thread_idx()[0], tile_keys // 4
    return ((thread >> 5) & 3) * quarter + (thread & (quarter - 1))
