"""Finding a request's keys in a paged cache, and gathering scattered rows with cp.async."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32

from ..common import memory, ptx
from ..common.ptx import Divisor


@dataclass(frozen=True)
class PageTable:
    """int32 [request, entry]. It may be a narrow view of a wider table, so its own width is no bound."""

    at: Int64
    request_step: Int64
    entry_step: Int64
    page_size: Divisor

    def row(self, request: Int32) -> Int64:
        return self.at + Int64(request) * self.request_step

    def page(self, request: Int32, position: Int32, when: Any, otherwise: Any = -1) -> Int32:
        """Start reading the page of a position. Loops do so well before they need it."""
        return read_index(
            self.row(request), self.entry_step, self.page_size.divide(position)[0], when, otherwise
        )

    def offset(self, position: Int32) -> Int32:
        """The row of a position within its page."""
        return self.page_size.divide(position)[1]


def read_index(indices: Int64, step: Int64, number: Int32, when: Any, otherwise: Any = -1) -> Int32:
    return memory.load(indices + Int64(number) * step, when=when, otherwise=otherwise)[0]


def is_below(index: Int32, count: Int32) -> Boolean:
    """Whether a page or a token exists. One that does not is never followed."""
    return (index >= 0) & (index < count)


def lookup_row(tile_keys: int, warps: int) -> Int32:
    """The row of a tile that this lane looks up. Where a warp has under 32, later lanes repeat them."""
    thread, rows = cute.arch.thread_idx()[0], tile_keys // warps
    return ((thread >> 5) & (warps - 1)) * rows + Int32(Uint32(thread & 31) % rows)


def gather(
    tile: Int32,
    panel_bytes: int,
    at: Int64,
    tile_keys: int,
    warps: int,
    *row_format: Any,
    first_lane: int = 0,
) -> None:
    """Start copying a tile, whose `row_format` is that of `memory.copy_row`.

    The lanes from `first_lane` on hold the addresses of their `lookup_row`, or 0 for a row of zeros.
    """
    rows = tile_keys // warps
    assert rows % 4 == 0 and first_lane + rows <= 32
    first = ((cute.arch.thread_idx()[0] >> 5) & (warps - 1)) * rows
    for step in range(0, rows, 4):
        row = step + ((cute.arch.thread_idx()[0] >> 3) & 3)
        source = ptx.shuffle(at, first_lane + row)
        memory.copy_row(tile, first + row, panel_bytes, source, source != 0, *row_format)
