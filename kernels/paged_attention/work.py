"""From an item's entry and number to its rows and keys.

An entry's rows for one KV head are its tokens times that head's group of query heads. An item is one tile of
those rows against one split of the keys, for one part of the values' columns. Tiles of keys follow each other
from the window on, through the cached keys and then the new ones.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ..common import memory, ptx
from ..common.hardware import PANEL_ROW_BYTES, VECTOR_BYTES, thread_index
from ..common.memory import Matrix
from ..common.ptx import Divisor
from ..common.typing import SharedAddress
from .cutting import piece
from .rules import Rules
from .schedule import Entry, Sink
from .scheduler import Scheduler
from .tickets import Tickets

_L2_BYTES = 24 * 2**20  # of keys and values that the items in flight can share; an SM is near half of L2
_ROW_LANES = PANEL_ROW_BYTES // VECTOR_BYTES


@dataclass(frozen=True)
class Batch:
    heads: cutlass.Constexpr
    tile_rows: cutlass.Constexpr
    tile_keys: cutlass.Constexpr
    of_new_keys: cutlass.Constexpr  # this is the second pass over an FP8 cache's requests
    gQ: cute.Tensor
    scheduler: Scheduler
    streams: Divisor  # KV heads, times the parts of their values
    group: Divisor  # query heads for each KV head
    rules: Rules

    def tickets(self, at: SharedAddress) -> Tickets:
        return Tickets(self.scheduler.schedule, at, self.of_new_keys)

    def work(
        self, tickets: Tickets, number: Int32, aligns: Callable[[Int32], Boolean] | None = None
    ) -> "Work":
        """The block's current item."""
        return Work(*map(ptx.uniform, vars(self.work_of(tickets.entry(), number, aligns)).values()))

    @cute.jit
    def _order(self, entry: Entry, number: Int32) -> tuple[Int32, Int32]:
        """An item's tile of rows, and its split and stream as one number."""
        tile, rows = Int32(0), entry.tokens * self.group.value
        if rows > self.tile_rows:
            tile, number = self._in_bands(entry, number, cute.ceil_div(rows, self.tile_rows))
        return tile, number

    def _in_bands(self, entry: Entry, number: Int32, tiles: Int32) -> tuple[Int32, Int32]:
        """Streams go in bands whose keys fit in L2 together, and a band takes its last, longest tiles first.

        The odd band leads, so that the call ends with a full one, in which short tiles fill the gaps.
        """
        fitting = Float32(entry.splits) * cute.arch.rcp_approx(
            Float32(entry.keys | 1) * (self.heads.key_bytes / _L2_BYTES)
        )
        shift = ptx.pure("bfind.u32 $0, $1;", Int32, cutlass.min(Int32(fitting), 2**30) | 1)
        odd = self.streams.value * entry.splits & (1 << shift) - 1
        is_odd = number < odd * tiles
        later = number - odd * tiles
        turn, member = ptx.divide(ptx.select(is_odd, number, later), ptx.select(is_odd, odd, 1 << shift))
        band, turn = ptx.divide(turn, tiles)
        return tiles - 1 - turn, ptx.select(is_odd, 0, odd + (band << shift)) + member

    def work_of(self, entry: Entry, number: Int32, aligns: Callable[[Int32], Boolean] | None) -> "Work":
        """Cached tiles start at the window's first key, or where `aligns(rows)` says so, at a whole tile."""
        heads, rows = self.heads, entry.tokens * self.group.value
        real = entry.live > 0

        tile, other = self._order(entry, number)
        first_row = tile * self.tile_rows
        split, stream = self.streams.divide(other)

        # The keys that some row sees, of those that this entry and this pass attend to.
        rule, first_token = self.rules.mask(entry), self.group.divide(first_row)[0]
        last_token = cutlass.min(self.group.divide(first_row + self.tile_rows - 1)[0], entry.live - 1)
        low = rule.visible(entry.keys - entry.live + first_token)[0]
        low = cutlass.max(low, entry.cached if self.of_new_keys else entry.low)
        end = entry.cached if heads.fp8 else entry.high
        high = cutlass.min(rule.visible(entry.keys - entry.live + last_token)[1], end)
        whole = heads.invariant or (aligns is not None and aligns(rows) & (low < entry.cached))
        origin = ptx.select(whole, ptx.floor_divide(low, self.tile_keys) * self.tile_keys, low)
        sees_keys = (first_token < entry.live) & (low < high)
        steps = ptx.select(sees_keys, cute.ceil_div(high - origin, self.tile_keys), 0)

        tokens, sink = entry.tokens, ptx.select(split == 0, entry.sink, Sink.NONE)
        if self.of_new_keys:  # one more part of each request, by the items of its first split
            takes_part = (split == 0) & (entry.high == entry.keys)
            tokens, first, stop = (
                ptx.select(takes_part, tokens, 0),
                Int32(0),
                ptx.select(takes_part, steps, 0),
            )
            split, sink = entry.splits, Int32(Sink.NONE)
        else:
            first, stop = piece(steps, entry.splits, split)
        partial_row = entry.partial_row + split * tokens * self.gQ.shape[1]
        hole_start, hole_length = self.rules.hole(entry.request, entry.cached, real)
        return Work(
            exists=Int32(1),
            request=entry.request,
            start=entry.start,
            tokens=tokens,
            live=entry.live,
            cached=entry.cached,
            keys=entry.keys,
            hole_start=hole_start,
            hole_length=hole_length,
            stream=stream,
            first_row=first_row,
            origin=origin,
            end=cutlass.min(end, origin + stop * self.tile_keys),
            new_row=entry.new_row,
            first=first,
            stop=stop,
            partial_row=ptx.select(entry.partial_row < 0, -1, partial_row),
            sink=sink,
            evicts_first=entry.evicts_first,
        )


@dataclass(frozen=True)
class Work:
    """See `Entry` for the fields that it has too."""

    exists: Int32
    request: Int32
    start: Int32
    tokens: Int32
    live: Int32
    cached: Int32
    keys: Int32
    hole_start: Int32
    hole_length: Int32
    stream: Int32  # the KV head, and the part of its values
    first_row: Int32
    origin: Int32  # the position of tile 0
    end: Int32  # the position after the item's last key
    new_row: Int32
    first: Int32  # tiles of keys
    stop: Int32
    partial_row: Int32  # of this split
    sink: Int32
    evicts_first: Int32

    def kv_head(self, batch: Batch) -> Int32:
        return self.stream >> batch.heads.parts.bit_length() - 1

    def first_column(self, batch: Batch) -> Int32:
        """Of the values and the output."""
        return (self.stream & batch.heads.parts - 1) * batch.heads.columns

    def descale(self, batch: Batch, descales: Matrix) -> Float32:
        return descales.get(self.request, self.kv_head(batch), Float32(1), self.live > 0)

    def rows(self, batch: Batch) -> Int32:
        """From the tile's first to the entry's last."""
        return self.tokens * batch.group.value - self.first_row

    def row(self, batch: Batch, row: Int32) -> tuple[Int32, Int32]:
        """The token, within the entry, and the head of a row of the tile."""
        token, head = batch.group.divide(self.first_row + row)
        return token, self.kv_head(batch) * batch.group.value + head

    def position(self, batch: Batch, row: Int32) -> Int32:
        return self.keys - self.live + self.row(batch, row)[0]

    def tile_start(self, batch: Batch, tile: Int32) -> Int32:
        return self.origin + tile * batch.tile_keys

    def get(self) -> "Work":
        """So that it serves in place of a parked one."""
        return self


@cute.jit
def copy_queries(sQ: Int32, batch: Batch, work: Work, threads: int) -> None:
    """Start copying the tile's Q. Dead rows are zeros."""
    first, step = (thread_index() & threads - 1) >> 3, threads // _ROW_LANES
    panel_bytes, row_bytes = batch.tile_rows * PANEL_ROW_BYTES, 2 * batch.heads.width
    live = cutlass.min(work.live * batch.group.value - work.first_row, batch.tile_rows)
    row = first
    while row < live:
        token, head = work.row(batch, row)
        at = memory.address(batch.gQ, work.start + token, head)
        memory.copy_row(sQ, row, panel_bytes, at, Boolean(True), row_bytes, 2 * batch.gQ.shape[2])
        row += step
    for dead in cutlass.range(row, batch.tile_rows, step, unroll=1):
        memory.copy_row(sQ, dead, panel_bytes, memory.address(batch.gQ), Boolean(False), row_bytes)
