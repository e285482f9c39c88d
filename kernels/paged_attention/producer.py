"""The warpgroup that loads for paged attention on SM90 and SM100. It takes the block's items.

In prefill and for FP8, full tiles come by TMA, a page at a time, if pages hold a multiple of 16 keys. The
rest are gathered, with zeros for keys that must not be read. Tiles of FP8 land in every second panel of
their stage, for `Specialised.widen`.
"""

from dataclasses import dataclass, fields
from enum import auto

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ..attention import paging
from ..common import barriers, memory, ptx, tma
from ..common.hardware import (
    PANEL_COLUMNS,
    PANEL_ROW_BYTES,
    WARP_THREADS,
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    thread_index,
    warp_index,
)
from ..common.parking import Parked
from ..common.pipeline import PipelineState, Stage
from .keys import Keys, Run
from .work import Batch, Work, copy_queries

_SMALLEST_BOX = 16  # rows; below it, a gather costs less than a TMA load for each page
_FEW_ROWS = 64  # up to here memory binds, and a gather draws more from it than TMA does

TensorMaps = list[list[Int64]]  # the addresses of the cached and the new keys' maps, and then of the values'


class Barrier(barriers.NamedBarriers):
    """Of the kernels that have a `Producer`. Only SM90 uses those of a warpgroup."""

    TICKET = auto()
    TURN_OF_TWO_0 = auto()
    TURN_OF_TWO_1 = auto()
    TURN_OF_THREE_0 = auto()
    TURN_OF_THREE_1 = auto()
    TURN_OF_THREE_2 = auto()
    QUERIES_0 = auto()
    QUERIES_1 = auto()
    QUERIES_2 = auto()


@dataclass(frozen=True)
class Producer:
    attention: cutlass.Constexpr
    batch: Batch
    keys: Keys
    box: Int32  # the rows of one TMA load from the cache, or 0 where TMA must load nothing
    state: PipelineState

    @cute.jit
    def run(self, maps: TensorMaps | None) -> None:
        smem, batch = self.attention.smem, self.batch
        tickets = batch.tickets(smem["tickets"])
        aligns = None if cutlass.const_expr(maps is None) else self._may_use_tma
        number = tickets.number()
        while number >= 0:
            # Announce the item with its Q, then send its tiles. Pages are looked up a tile ahead.
            work = batch.work(tickets, number, aligns)
            page = self._page(work, work.first)
            if cutlass.const_expr(self.attention.gathers_queries):
                queries = self._find_queries(work)
                self._announce(work)
                self._gather_queries(queries)
            else:
                self._announce(work)
                copy_queries(smem["queries"], batch, work, WARPGROUP_THREADS)
            barriers.arrive_after_copies(smem["queries_full"])
            if cutlass.const_expr(maps is None):
                self._gather_tiles(work, work.first, work.stop, page)
            else:
                self._send(maps, work, page)

            barriers.sync_named(Barrier.TICKET, WARPGROUP_THREADS)
            if self._leads():
                tickets.advance()
            barriers.sync_named(Barrier.TICKET, WARPGROUP_THREADS)
            number = tickets.number()
        self._announce(Work(*[Int32(0)] * len(fields(Work))))
        barriers.arrive(smem["queries_full"], count=2)
        if self._leads():
            tickets.check_in()

    def _may_use_tma(self, rows: Int32) -> Boolean:
        """For an entry of this many rows. FP8 has twice the rows to a byte, and so always does."""
        return Boolean(True) if self.batch.heads.fp8 else rows > _FEW_ROWS

    def _leads(self) -> Boolean:
        return ptx.uniform(warp_index()) == self.attention.producer_warp

    def _announce(self, work: Work) -> None:
        """The consumers would take microseconds to work it out. One that does not exist ends them."""
        barriers.wait(self.attention.smem["queries_empty"], self.state.next_query_phase() ^ 1)
        leads = thread_index() == self.attention.producer_warp * WARP_THREADS
        Parked(Work, self.attention.smem["work"]).put(work, when=leads)

    def _find_queries(self, work: Work) -> list[Int64]:
        """The address of this lane's row in each equal part of the tile, or 0 for a dead row."""
        rows = self.batch.tile_rows
        part_rows, found = rows // -(-rows // WARPGROUP_THREADS), []
        for first in range(0, rows, part_rows):
            token, head = work.row(self.batch, first + paging.lookup_row(part_rows, WARPGROUP_WARPS))
            at = memory.address(self.batch.gQ, work.start + token, head)
            found.append(ptx.select(token < work.live, at, Int64(0)))
        return found

    def _gather_queries(self, addresses: list[Int64]) -> None:
        """The consumers wait for this between items. A loop over the rows would slow short prompts by 5%."""
        batch, rows = self.batch, self.batch.tile_rows // len(addresses)
        panel_bytes, row_format = batch.tile_rows * PANEL_ROW_BYTES, (batch.heads.width, batch.gQ.shape[2])
        for part, at in enumerate(addresses):
            to = self.attention.smem["queries"] + part * rows * PANEL_ROW_BYTES
            paging.gather(to, panel_bytes, at, rows, WARPGROUP_WARPS, *(2 * x for x in row_format))

    def _position(self, work: Work, tile: Int32) -> Int32:
        """Of this lane's key in a tile."""
        return work.tile_start(self.batch, tile) + paging.lookup_row(self.batch.tile_keys, WARPGROUP_WARPS)

    def _locate(self, work: Work, tile: Int32) -> tuple[Run, Int32]:
        position = self._position(work, tile)
        return self.keys.run(self.batch, work, position < work.cached), position

    def _page(self, work: Work, tile: Int32) -> Int32:
        return self.keys.page(*self._locate(work, tile))

    def _acquire(self) -> Stage:
        """The next stage, once it is free, and the mbarrier that its loads complete."""
        return self.attention.ring.acquire(self.state, "landed" if self.batch.heads.fp8 else "full")

    def _panel_columns(self) -> int:
        """Of the cache. They take the room of as many 16-bit ones."""
        return PANEL_COLUMNS * (2 if self.batch.heads.fp8 else 1)

    def _panel_step(self) -> int:
        return int(2 * self._panel_columns() * self.attention.tile_keys)

    @cute.jit
    def _gather_tiles(self, work: Work, first: Int32, stop: Int32, page: Int32) -> Int32:
        """Returns the page after them."""
        policy = memory.l2_policy(streams=work.evicts_first != 0)
        for tile in cutlass.range(first, stop, unroll=1):
            page = self._gather(work, tile, page, policy)
        return page

    def _gather(self, work: Work, tile: Int32, page: Int32, policy: Int64) -> Int32:
        """A tile's keys and its values. Returns the next tile's page."""
        following, shape = self._page(work, tile + 1), (self.attention.tile_keys, WARPGROUP_WARPS)
        for values in (False, True):
            to, loaded = self._acquire()
            at = self.keys.address(*self._locate(work, tile), page, values)
            row_format = self.keys.row_format(self.batch.heads, values)
            paging.gather(to, self._panel_step(), at, *shape, *row_format, policy)
            barriers.arrive_after_copies(loaded)
        return following

    @cute.jit
    def _send(self, maps: TensorMaps, work: Work, page: Int32) -> None:
        tile = work.first
        while tile < work.stop:
            start, position = work.tile_start(self.batch, tile), self._position(work, tile)
            is_cached = start < work.cached
            run = self.keys.run(self.batch, work, is_cached)
            box = ptx.select(is_cached | (self.box == 0), self.box, self.attention.tile_keys)
            whole = run.whole_tiles(start, self.attention.tile_keys)
            whole = ptx.select(self._may_use_tma(work.tokens * self.batch.group.value), whole, 0)
            stop = tile + cutlass.max(whole, 1)
            if (whole > 0) & (box >= _SMALLEST_BOX):
                sources = [ptx.select(is_cached, *pair) for pair in maps]
                position += ptx.select(is_cached, 0, work.new_row)
                self._load_tiles(sources, box, work, run, position, page, whole)
                page = self._page(work, stop)
            else:
                page = self._gather_tiles(work, tile, stop, page)
            tile = stop

    @cute.jit
    def _load_tiles(
        self, maps: list[Int64], box: Int32, work: Work, run: Run, position: Int32, page: Int32, tiles: Int32
    ) -> None:
        """Whole tiles, by TMA. The consumers lose each issue slot of this loop, so it decides nothing."""
        count, table = self.attention.tile_keys, self.keys.table
        row = paging.lookup_row(count, WARPGROUP_WARPS)
        in_box = ptx.select(box == count, row, row & box - 1)  # any other box is a power of two
        loads = (in_box == 0) & (cute.arch.lane_idx() < count // WARPGROUP_WARPS)
        policy = memory.l2_policy(streams=work.tokens * self.batch.group.value <= self.attention.tile_rows)
        column, head = work.first_column(self.batch), work.kv_head(self.batch)
        widths = self.batch.heads.width, self.batch.heads.columns
        for left in cutlass.range(tiles, 0, -1, unroll=1):
            offset = self.keys.offset(run, position)
            position += count
            entry, looks = table.page_size.divide(position)[0], loads & (left > 1) & (run.entries != 0)
            following = paging.read_index(run.entries, table.entry_step, entry, looks, page)
            for kind in cutlass.range_constexpr(2):
                panels = -(-widths[kind] // self._panel_columns())
                to, full = self._acquire()
                if loads:
                    barriers.expect_bytes(full, box * PANEL_ROW_BYTES * panels, arrives=False)
                    for panel in cutlass.range_constexpr(panels):
                        at, first = (
                            to + row * PANEL_ROW_BYTES + panel * self._panel_step(),
                            column * kind + panel * self._panel_columns(),
                        )
                        tma.load_panel(at, maps[kind], full, policy, first, offset, head, page)
                barriers.arrive(full, count=2)
            page = following
