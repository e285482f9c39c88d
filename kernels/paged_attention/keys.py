"""Where a key and its value are: in the run of cached ones, or in that of the call's new tokens."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32

from ..attention import paging
from ..attention.paging import PageTable
from ..common import memory, ptx
from ..common.typing import Condition, Register
from .heads import Heads
from .work import Batch, Work


@dataclass(frozen=True)
class Run:
    """One item's cached keys, or its new ones, which lie as in a single page without end."""

    stop: Int32
    low: Int32  # no query of the request sees a key before this one, and their pages may be gone
    page: Int32  # of all keys, unless there are `entries`
    hole_start: Int32
    hole_length: Int32
    entries: Int64  # the request's row of the page table, or 0
    key_at: Int64  # of this head in row 0 of page 0
    key_step: Int64
    value_at: Int64
    value_step: Int64
    page_size: Int32  # or 0

    def may_read(self, position: Int32) -> Boolean:
        in_hole = Uint32(position - self.hole_start) < Uint32(self.hole_length)
        return (position >= self.low) & (position < self.stop) & ~in_hole

    def whole_tiles(self, start: Int32, tile_keys: int) -> Int32:
        """How many tiles in a row, from `start` on, have only keys that may be read. It may be negative."""
        meets_hole = (self.hole_length > 0) & (start < self.hole_start + self.hole_length)
        stop = ptx.select(meets_hole, cutlass.min(self.hole_start, self.stop), self.stop)
        return ptx.select(start >= self.low, ptx.floor_divide(stop - start, tile_keys), 0)


@dataclass(frozen=True)
class Keys:
    """All four tensors are [page, row, KV head, column]; the new ones are a single page."""

    gCachedK: cute.Tensor
    gCachedV: cute.Tensor
    gNewK: cute.Tensor
    gNewV: cute.Tensor
    table: PageTable  # at 0 where request r owns page r

    def run(self, batch: Batch, work: Work, is_cached: Condition) -> Run:
        def either(cached: Register, new: Register | int) -> Register:
            return cached if batch.heads.fp8 else ptx.select(is_cached, cached, new)

        def rows(cached: cute.Tensor, new: cute.Tensor, column: Int32 | int) -> tuple[Int64, Int64]:
            place = (work.kv_head(batch), column)
            at = either(memory.address(cached, 0, 0, *place), memory.address(new, 0, work.new_row, *place))
            return at, either(memory.stride_bytes(cached, 1), memory.stride_bytes(new, 1))

        entries = ptx.select(self.table.at == 0, Int64(0), self.table.row(work.request))
        return Run(
            either(cutlass.min(work.cached, work.end), work.end),
            batch.rules.lowest(work),
            either(work.request, 0),
            work.hole_start,
            work.hole_length,
            either(entries, Int64(0)),
            *rows(self.gCachedK, self.gNewK, 0),
            *rows(self.gCachedV, self.gNewV, work.first_column(batch)),
            either(self.table.page_size.value, 0),
        )

    def page(self, run: Run, position: Int32) -> Int32:
        """Start looking up a key's page. It is -1 for one that must not be read."""
        live, entry = run.may_read(position), self.table.page_size.divide(position)[0]
        known = ptx.select(live, run.page, -1)
        return paging.read_index(run.entries, self.table.entry_step, entry, live & (run.entries != 0), known)

    def exists(self, page: Int32) -> Boolean:
        return paging.is_below(page, self.gCachedK.shape[0])

    def offset(self, run: Run, position: Int32) -> Int32:
        """The place of a key in its page."""
        return position - self.table.page_size.divide(position)[0] * run.page_size

    @cute.jit
    def first_gap(self, batch: Batch, work: Work) -> Int32:
        """A position before which the item has no gap. The whole warp searches the request's pages."""
        first = work.keys
        if batch.rules.has_gaps != 0:
            run, size = self.run(batch, work, True), self.table.page_size.value
            start = work.tile_start(batch, work.first)
            start += cute.arch.lane_idx() * size - self.table.offset(start)
            for position in cutlass.range(
                start, ptx.select(run.entries == 0, 0, run.stop), 32 * size, unroll=4
            ):
                missing = ~self.exists(self.table.page(work.request, position, True))
                first = ptx.select(missing, cutlass.min(first, position), first)
            first = ptx.select(work.hole_length > 0, cutlass.min(first, work.hole_start), first)
            first = cute.arch.warp_redux_sync(first, "min")
        return first

    def address(self, run: Run, position: Int32, page: Int32, values: Condition) -> Int64:
        """Of a key, or of its `values`, or 0 if its page is missing."""
        at, step = (
            ptx.select(values, run.value_at, run.key_at),
            ptx.select(values, run.value_step, run.key_step),
        )
        page_step = ptx.select(values, *(memory.stride_bytes(x, 0) for x in (self.gCachedV, self.gCachedK)))
        at += Int64(Uint32(page)) * page_step + Int64(Uint32(self.offset(run, position))) * step
        return ptx.select(self.exists(page), at, Int64(0))

    def row_format(self, heads: Heads, values: bool) -> tuple[int, Int32, int]:
        """For `paging.gather`."""
        size, cached = 1 if heads.fp8 else 2, self.gCachedV if values else self.gCachedK
        return (
            size * (heads.columns if values else heads.width),
            size * cached.shape[3],
            heads.fp8_alignment or 16,
        )
