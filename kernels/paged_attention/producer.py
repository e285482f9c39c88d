"""The warpgroup that loads for paged attention on SM90 and SM100. It takes items from a global counter.

In prefill, full tiles come by TMA, a page at a time, if pages hold a multiple of 16 keys. The rest are
gathered, with zeros for keys that must not be read. Tiles of FP8 are gathered one step ahead, and widened
where they land.
"""

from dataclasses import dataclass, fields
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ..attention import fp8, paging
from ..common import barriers, memory, ptx, tma
from ..common.parking import Parked
from ..common.pipeline import PipelineState
from . import tickets
from .keys import Keys, Run
from .work import Batch, Work, copy_queries

_WARPS = 4
_SMALLEST_BOX = 16  # rows; below it, a gather costs less than a TMA load for each page
_FEW_ROWS = 64  # up to here memory binds, and a gather draws more from it than TMA does
_BARRIER = 3


def _may_use_tma(rows: Int32) -> Boolean:
    """For a request of this many rows."""
    return rows > _FEW_ROWS


@dataclass(frozen=True)
class Producer:
    attention: cutlass.Constexpr
    batch: Batch
    keys: Keys
    box: Int32  # the rows of one TMA load from the cache
    state: PipelineState

    @cute.jit
    def run(self, maps: Any, counter: Int64) -> None:
        """`maps` has the addresses of the cached and the new keys' tensor maps, and then of the values'."""
        smem, batch, rows = self.attention.smem, self.batch, self.attention.tile_rows
        item, aligns = cute.arch.block_idx()[0], None if cutlass.const_expr(batch.heads.fp8) else _may_use_tma
        while item < batch.items(rows):
            work = batch.work(item, batch.find_request(item, rows), rows, self.attention.tile_keys, aligns)
            if work.exists != 0:
                # Announce the item with its Q, then send its tiles. Pages are looked up a tile ahead.
                page = self._page(work, work.first)
                self._announce(work)
                copy_queries(smem["queries"], batch, work, rows, 32 * _WARPS)
                barriers.arrive_after_copies(smem["queries_full"])
                if cutlass.const_expr(batch.heads.fp8):
                    self._send_fp8(work, page)
                else:
                    self._send(maps, work, page)

            # Take the next item.
            barriers.sync_named(_BARRIER, 32 * _WARPS)
            if ptx.uniform(cute.arch.thread_idx()[0] >> 5) == 8:
                ticket = tickets.next_item(counter, item, batch.items(rows))
                memory.store(smem["ticket"], [ticket], when=cute.arch.lane_idx() == 0)
            barriers.sync_named(_BARRIER, 32 * _WARPS)
            item = ptx.uniform(memory.load(smem["ticket"])[0])
        barriers.launch_dependents()  # the combine, if there is one
        self._announce(Work(*[Int32(0)] * len(fields(Work))))
        barriers.arrive(smem["queries_full"], count=2)

    def _announce(self, work: Work) -> None:
        """The consumers would take microseconds to work it out. One that does not exist ends them."""
        barriers.wait(self.attention.smem["queries_empty"], self.state.next_query_phase() ^ 1)
        Parked(Work, self.attention.smem["work"]).put(work, when=cute.arch.thread_idx()[0] == 256)

    def _locate(self, work: Work, tile: Int32) -> tuple[Run, Int32]:
        """A tile's run, and the position of this lane's key in it."""
        count = self.attention.tile_keys
        run = self.keys.run(self.batch, work, tile < work.cached_tiles, count)
        return run, run.start(tile, count) + paging.lookup_row(count, _WARPS)

    def _page(self, work: Work, tile: Int32) -> Int32:
        return self.keys.page(*self._locate(work, tile))

    def _gather(self, to: Int32, values: bool, work: Work, tile: Int32, page: Int32) -> None:
        heads, count = self.batch.heads, self.attention.tile_keys
        panel_step = count * (256 if heads.fp8 else 128)
        at = self.keys.address(*self._locate(work, tile), page, values)
        paging.gather(to, panel_step, at, count, _WARPS, *self.keys.row_format(heads, values))

    def _width(self, values: bool) -> int:
        return int(self.batch.heads.columns if values else self.batch.heads.width)

    @cute.jit
    def _send(self, maps: Any, work: Work, page: Int32) -> None:
        tile = work.first
        while tile < work.stop:
            run, position = self._locate(work, tile)
            is_cached = tile < work.cached_tiles
            box = ptx.select(is_cached, self.box, self.attention.tile_keys)
            whole = run.whole_tiles(tile, self.attention.tile_keys)
            if (whole > 0) & (box >= _SMALLEST_BOX) & _may_use_tma(work.tokens * self.batch.group.value):
                sources = [ptx.select(is_cached, *pair) for pair in maps]
                position += ptx.select(is_cached, 0, work.new_row)
                self._load_tiles(sources, box, work, run, position, page, whole)
                tile += whole
                page = self._page(work, tile)
            else:
                following = self._page(work, tile + 1)
                for kind in cutlass.range_constexpr(2):
                    to, full = self.attention.ring.acquire(self.state)
                    self._gather(to, kind == 1, work, tile, page)
                    barriers.arrive_after_copies(full)
                tile, page = tile + 1, following

    @cute.jit
    def _load_tiles(
        self, maps: Any, box: Int32, work: Work, run: Run, position: Int32, page: Int32, tiles: Int32
    ) -> None:
        """Whole tiles, by TMA. The consumers lose each issue slot of this loop, so it decides nothing."""
        count, table = self.attention.tile_keys, self.keys.table
        row = paging.lookup_row(count, _WARPS)
        loads = ((row & (box - 1)) == 0) & (cute.arch.lane_idx() < count // _WARPS)
        policy = memory.l2_policy(streams=work.tokens * self.batch.group.value <= self.attention.tile_rows)
        column, head = work.first_column(self.batch), work.kv_head(self.batch)
        for left in cutlass.range(tiles, 0, -1, unroll=1):
            offset = self.keys.offset(run, position)
            position += count
            entry, looks = table.page_size.divide(position)[0], loads & (left > 1) & (run.entries != 0)
            following = paging.read_index(run.entries, table.entry_step, entry, looks, page)
            for kind in cutlass.range_constexpr(2):
                panels = -(-self._width(kind == 1) // 64)
                to, full = self.attention.ring.acquire(self.state)
                if loads:
                    barriers.expect_bytes(full, box * 128 * panels, arrives=False)
                    for panel in cutlass.range_constexpr(panels):
                        at, first = to + (panel * count + row) * 128, column * kind + panel * 64
                        tma.load_panel(at, maps[kind], full, policy, first, offset, head, page)
                barriers.arrive(full, count=2)
            page = following

    @cute.jit
    def _send_fp8(self, work: Work, page: Int32) -> None:
        """The consumers fence what this writes: here, a fence would wait for the copies in flight."""
        landed = self.state.copy()
        for tile in cutlass.range(work.first, work.stop + 1, unroll=1):
            following = self._page(work, tile + 1)
            for kind in cutlass.range_constexpr(2):
                if tile > work.first:
                    self._widen(landed, kind == 1)
                if tile < work.stop:
                    self._gather(self.attention.ring.acquire(self.state)[0], kind == 1, work, tile, page)
                cute.arch.cp_async_commit_group()
            page = following

    def _widen(self, landed: PipelineState, values: bool) -> None:
        """Finish the older of the two tiles in flight."""
        ring = self.attention.ring
        cute.arch.cp_async_wait_group(1)
        cute.arch.sync_warp()
        fp8.widen_tile(ring.tile(landed.stage()), self.attention.tile_keys, _WARPS, self._width(values))
        barriers.arrive(ring.barrier("full", landed.stage()), count=2)
        landed.advance(ring.stages)
