"""The producer warpgroup of the SM90 kernel, in three forms, each with the mask that its tiles need.

Each starts a piece by copying its Q, once the scorer has finished with the previous one.
"""

from abc import ABC, abstractmethod
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common import hopper, memory, ptx
from ..common.pipeline import Cursor
from ..common.signature import element_bytes
from ..common.softmax import column_of, row_of
from .formats import Fp8
from .rows import Queries
from .schedule import BLOCK, Piece
from .sources import Paged, PagedKeys
from .stages import PANEL_BYTES, ROWS, Stages

_PASS = 16  # rows that the warpgroup moves at once, eight lanes to a row
_PASSES = BLOCK // _PASS
_LEAD = 2  # passes of FP8 rows that wait in registers


def _row_in_pass() -> Int32:
    return (cute.arch.thread_idx()[0] & 127) >> 3


class Feed(ABC):
    dtype: str  # of Q and the key tiles
    width: int
    stages: Stages
    register_steps: int  # of Q, that the scorer keeps
    registers: tuple[int, int, int]  # of the scorer, each accumulator, and the producer
    # The halves after which the scorer needs a proxy fence, since threads wrote them. The fence waits for
    # all of a thread's loads, so in the producer it would expose their latency.
    fenced_halves: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return self.width * element_bytes(self.dtype)

    def describe(self, source: Any) -> Any:
        """The tensor map, if the feed uses one."""
        return None

    @abstractmethod
    def send(self, cursor: Cursor, panels: Any, keys: Any, piece: Piece, queries: Queries) -> None:
        """Load a piece's Q and all its blocks."""

    @cute.jit
    def send_queries(self, cursor: Cursor, queries: Queries, request: Int32) -> None:
        kv_head, first_row = queries.tile(ROWS)
        hopper.wait(self.stages.barriers("queries_empty"), cursor.next_piece() ^ 1)
        for index in cutlass.range(_row_in_pass(), ROWS, _PASS, unroll=1):
            row = queries.row(request, kv_head, first_row + index)
            memory.copy_row(
                self.stages.queries(), index, PANEL_BYTES, queries.address(row), row.inside, self.row_bytes
            )
        hopper.arrive_after_copies(self.stages.barriers("queries_full"))

    def claim(self, cursor: Cursor, half: int) -> tuple[Int32, Int32]:
        """Wait until half of the next stage is free. Returns the stage's tile and that half's barrier."""
        cursor.wait_free(self.stages.barriers(f"empty{half}"))
        return self.stages.tile(cursor.stage()), cursor.barrier(self.stages.barriers(f"full{half}"))

    def note_validity(self, stage: Int32, row: Int32, valid: Any) -> None:
        bias = ptx.select(valid, 0.0, -ptx.INF)
        memory.store(self.stages.note("bias", stage) + row * 4, [bias], when=(cute.arch.lane_idx() & 7) == 0)

    def mask(
        self, rS: cute.Tensor, scale: Float32, stage: Int32, keys: Any, block: Int32, queries: Queries
    ) -> None:
        """Scale the scores, and set those that do not count to -inf."""
        at = self.stages.note("bias", stage) + (cute.arch.lane_idx() & 3) * 8
        for first in range(0, cute.size(rS), 4):
            bias = memory.load(at + column_of(first) * 4, 2, Float32)
            ptx.write(rS, [ptx.fma(rS[first + i], scale, bias[i % 2]) for i in range(4)], first)


class PagedFeed(Feed):
    """Dense pages by TMA. Warp w loads the w-th page of a tile, where pages are smaller than tiles.

    A request's last page is loaded from a negative row, so that it ends at the last key and TMA writes
    zeros before its first: what follows the request in the page is never read.
    """

    width = 576
    fenced_halves = ()

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        if dtype == "fp8":
            self.stages, self.register_steps, self.registers = Stages(4, 5), 18, (136, 176, 24)
        else:
            self.stages, self.register_steps, self.registers = Stages(2, 9), 24, (168, 160, 24)

    def describe(self, source: Paged) -> Any:
        return hopper.panel_map(source.gCache, cutlass.min(source.gCache.shape[1], BLOCK))

    @cute.jit
    def send(self, cursor: Cursor, panels: Any, keys: PagedKeys, piece: Piece, queries: Queries) -> None:
        page_size = keys.source.gCache.shape[1]
        rows = cutlass.min(page_size, BLOCK)
        offset = ptx.uniform((cute.arch.thread_idx()[0] >> 5) & 3) * rows
        # Keys stream by once, unless the blocks of other rows are about to read them too.
        policy = memory.l2_policy(streams=queries.rows <= ROWS)
        entry = keys.entry(piece.first * BLOCK + offset, offset < BLOCK)
        self.send_queries(cursor, queries, piece.request)
        for block in cutlass.range(piece.first, piece.stop, unroll=1):
            position = block * BLOCK + offset
            page = ptx.uniform(entry)
            entry = keys.entry(position + BLOCK, offset < BLOCK)
            row = (position & (page_size - 1)) + cutlass.min(keys.length - position - rows, 0)
            for half in cutlass.range_constexpr(2):
                tile, full = self.claim(cursor, half)
                if offset < BLOCK:
                    with cute.arch.elect_one():
                        self._load_half(
                            half,
                            tile + offset * 128,
                            rows,
                            (hopper.map_address(panels), full, policy),
                            (row, keys.kv_head, page),
                        )
                hopper.arrive(full)
            cursor.advance(self.stages.count)

    def _load_half(
        self, half: int, to: Int32, rows: Int32, how: tuple[Any, ...], at: tuple[Int32, ...]
    ) -> None:
        hopper.add_bytes(how[1], rows * 128 * len(self.stages.halves[half]))
        for panel in self.stages.halves[half]:
            hopper.load_panel(to + panel * PANEL_BYTES, *how, panel * 128 // element_bytes(self.dtype), *at)

    @cute.jit
    def mask(
        self, rS: cute.Tensor, scale: Float32, stage: Int32, keys: Any, block: Int32, queries: Queries
    ) -> None:
        ptx.write(rS, [score * scale for score in ptx.read(rS)])
        if block * BLOCK + BLOCK > keys.length - keys.source.last_token:
            _mask_tail(rS, keys, block * BLOCK, queries)


def _mask_tail(rS: cute.Tensor, keys: PagedKeys, first: Int32, queries: Queries) -> None:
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
        for i in range(cute.size(rS)):
            if row_of(i) == half:
                rS[i] = ptx.select(
                    (live[column_of(i) // 32] & (1 << column_of(i) % 32)) != 0, rS[i], -ptx.INF
                )


def _entries(keys: Any, block: Int32, piece: Piece) -> list[Int32]:
    return [
        keys.entry(block * BLOCK + i * _PASS + _row_in_pass(), block < piece.stop) for i in range(_PASSES)
    ]


class GatherFeed(Feed):
    """Selected 16-bit rows by cp.async."""

    dtype = "bf16"
    fenced_halves = (0, 1)
    register_steps = 20
    registers = (152, 160, 40)

    def __init__(self, width: int) -> None:
        self.width = width
        self.stages = Stages(2, 9)

    @cute.jit
    def send(self, cursor: Cursor, panels: Any, keys: Any, piece: Piece, queries: Queries) -> None:
        self.send_queries(cursor, queries, piece.request)
        for block in cutlass.range(piece.first, piece.stop, unroll=1):
            self._send_block(cursor, keys, block, _entries(keys, block, piece))

    def _send_block(self, cursor: Cursor, keys: Any, block: Int32, entries: list[Int32]) -> None:
        tokens = [keys.token(block * BLOCK, entry) for entry in entries]
        for half, panels in enumerate(self.stages.halves):
            tile, full = self.claim(cursor, half)
            skip, count = panels.start * 128, min(panels.stop * 128, self.row_bytes)
            for i, token in enumerate(tokens):
                row = i * _PASS + _row_in_pass()
                to = tile + panels.start * PANEL_BYTES
                memory.copy_row(to, row, PANEL_BYTES, token.data + skip, token.valid, count - skip)
                if half:
                    self.note_validity(cursor.stage(), row, token.valid)
            hopper.arrive_after_copies(full)
        cursor.advance(self.stages.count)


class QuantisedFeed(Feed):
    """Selected FP8 rows, through registers. Loads run two passes ahead, and L2 prefetches two blocks."""

    dtype = "bf16"
    fenced_halves = (0,)  # the second is written by then
    register_steps = 0
    registers = (72, 160, 120)

    def __init__(self, layout: Fp8) -> None:
        self.layout = layout
        self.width = layout.panels * 64
        self.stages = Stages(2, 9)

    def _fetch(self, rWords: cute.Tensor, keys: Any, position: Int32, entry: Int32) -> None:
        token = keys.token(position, entry)
        ptx.write(rWords, [*self.layout.fetch(token), Int32(token.valid)])

    @cute.jit
    def send(self, cursor: Cursor, panels: Any, keys: Any, piece: Piece, queries: Queries) -> None:
        thread = cute.arch.thread_idx()[0] & 127
        rEntries = ptx.registers(_PASSES, Int32)
        ptx.write(rEntries, _entries(keys, piece.first, piece))
        ahead = piece.first * BLOCK + (thread >> 1)
        early = [keys.entry(ahead + i * BLOCK, piece.first + i < piece.stop) for i in (0, 1)]

        self.send_queries(cursor, queries, piece.request)
        for i in cutlass.range_constexpr(2):
            self.layout.prefetch(keys.token(ahead + i * BLOCK, early[i]), thread & 1)
        buffers = [ptx.registers(self.layout.words + 1, Int32) for _ in range(_LEAD)]
        for i in cutlass.range_constexpr(_LEAD):
            self._fetch(buffers[i], keys, piece.first * BLOCK, rEntries[i])

        for block in cutlass.range(piece.first, piece.stop, unroll=1):
            entries = ptx.read(rEntries) + _entries(keys, block + 1, piece)
            position = (block + 2) * BLOCK + (thread >> 1)
            entry = keys.entry(position, block + 2 < piece.stop)
            (tile, first), (_, second) = self.claim(cursor, 0), self.claim(cursor, 1)
            for i in cutlass.range_constexpr(_PASSES):
                row = i * _PASS + _row_in_pass()
                *words, valid = ptx.read(buffers[i % _LEAD])
                self.layout.expand(words, tile, row, PANEL_BYTES)
                self.note_validity(cursor.stage(), row, valid != 0)
                self._fetch(
                    buffers[i % _LEAD], keys, (block + (i + _LEAD) // _PASSES) * BLOCK, entries[i + _LEAD]
                )
            hopper.arrive(first)
            hopper.arrive(second)
            cursor.advance(self.stages.count)
            self.layout.prefetch(keys.token(position, entry), thread & 1)
            ptx.write(rEntries, entries[_PASSES:])
