"""The producer warpgroup of the SM90 kernel, in three forms, each with the mask that its tiles need.

Each starts a piece by copying its Q, once the scorer has finished with the previous one.
"""

from abc import ABC, abstractmethod
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..common import hopper, memory, ptx
from ..common.signature import element_bytes
from ..common.softmax import column_of, row_of
from .formats import Fp8, Token
from .rows import Queries
from .schedule import BLOCK, Piece
from .sources import Paged, PagedKeys
from .stages import PANEL_BYTES, ROWS, Position, Stages

_PASSES = 4  # in which a warp moves its 16 rows, eight lanes to a row


def _lane() -> Int32:
    """Where registers are short, the assembler spills one each time that it reads `lane_idx` again."""
    return cute.arch.thread_idx()[0] & 31


def _first_row() -> Int32:
    return (cute.arch.thread_idx()[0] >> 1) & 48


def _in_warp(step: Any) -> Int32:
    """Which of its warp's rows this lane moves in a pass."""
    return step * 4 + (_lane() >> 3)


class Feed(ABC):
    dtype: str  # of Q and the key tiles
    width: int
    stages: Stages
    register_steps: int  # of Q, that the scorer keeps
    registers: tuple[int, int, int]  # of the scorer, each accumulator, and the producer
    # Whether the scorer needs a proxy fence, since threads stored the keys. The fence waits for all of a
    # thread's loads, so in the producer it would expose their latency.
    needs_fence = False
    staggers: bool  # the accumulators

    @property
    def row_bytes(self) -> int:
        return self.width * element_bytes(self.dtype)

    def describe(self, source: Any) -> Any:
        """The tensor map, if the feed uses one."""
        return None

    @abstractmethod
    def send(self, position: Position, panels: Any, keys: Any, piece: Piece, queries: Queries) -> None:
        """Load a piece's Q and all its blocks."""

    @abstractmethod
    def mask(
        self, rS: cute.Tensor, scale: Float32, stage: Int32, keys: Any, block: Int32, queries: Queries
    ) -> Float32:
        """Set the scores that do not count to -inf. Returns the scale, not negative, that they still need."""

    @cute.jit
    def send_queries(self, position: Position, queries: Queries, request: Int32) -> None:
        kv_head, first_row = queries.tile(ROWS)
        passing = self.stages.passing_panels * 128
        slot, full = self.claim(position)
        hopper.wait(self.stages.at("queries_empty"), position.slot.next_piece() ^ 1)
        for step in cutlass.range(_PASSES, unroll=1):
            index = _first_row() + _in_warp(step)
            row = queries.row(request, kv_head, first_row + index)
            at = queries.address(row)
            memory.copy_row(slot, index, PANEL_BYTES, at, row.inside, passing)
            staying = self.stages.at("queries")
            memory.copy_row(staying, index, PANEL_BYTES, at + passing, row.inside, self.row_bytes - passing)
        hopper.arrive_after_copies(full)

    def claim(self, position: Position) -> tuple[Int32, Int32]:
        """Wait until the next slot is free. Returns it, and its `full` barrier."""
        position.slot.wait_free(self.stages.at("empty"))
        claimed = self.stages.slot(position.slot), position.slot.barrier(self.stages.at("full"))
        position.slot.advance(self.stages.slots)
        return claimed

    def claim_half(self, position: Position, half: int) -> tuple[dict[int, Int32], Int32]:
        """As `claim`, but returns where the panels of half a block go, by their numbers."""
        count, (slot, full) = self.stages.slot_panels, self.claim(position)
        places = {half * count + i: slot + i * PANEL_BYTES for i in range(count)}
        if half and self.row_bytes > 2 * count * 128:
            places[2 * count] = self.stages.weights(position.stage.stage())
        return places, full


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
        _hide(rS, scale, live, half)


def _hide(rS: cute.Tensor, scale: Float32, live: list[Int32], half: int) -> None:
    """Scale a row's scores, with -inf where their bits are clear. Bit 0 is this lane's first column."""
    for i in range(cute.size(rS)):
        if row_of(i) == half:
            rS[i] = ptx.select(
                (live[column_of(i) // 32] & (1 << column_of(i) % 32)) != 0, rS[i] * scale, -ptx.INF
            )


class SelectingFeed(Feed):
    """Rows by index. Lanes l and l + 16 look up a warp's row l, and pass it to the lanes that move it."""

    dtype = "bf16"

    def entry(self, keys: Any, block: Int32, piece: Piece) -> Int32:
        return keys.entry(block * BLOCK + _first_row() + (_lane() & 15), block < piece.stop)

    def note_validity(self, position: Position, valid: Any) -> None:
        at = self.stages.note("valid", position.stage.stage()) + (_first_row() >> 2)
        memory.store(at, [ptx.ballot(valid)], when=_lane() == 0)

    @cute.jit
    def mask(
        self, rS: cute.Tensor, scale: Float32, stage: Int32, keys: Any, block: Int32, queries: Queries
    ) -> Float32:
        words = memory.load(self.stages.note("valid", stage), 4)
        if ((words[0] & words[1] & words[2] & words[3]) != -1) | (scale < 0.0):
            live = [ptx.permute(*words[i : i + 2], 0x5410) >> (_lane() & 3) * 2 for i in (0, 2)]
            for half in cutlass.range_constexpr(2):
                _hide(rS, scale, live, half)
            scale = Float32(1)
        return scale


class GatherFeed(SelectingFeed):
    """Selected 16-bit rows by cp.async."""

    staggers = True
    register_steps = 20
    registers = (152, 160, 40)

    def __init__(self, width: int) -> None:
        self.width = width
        self.stages = Stages(5, 4, 4)

    @cute.jit
    def send(self, position: Position, panels: Any, keys: Any, piece: Piece, queries: Queries) -> None:
        following = self.entry(keys, piece.first, piece)
        self.send_queries(position, queries, piece.request)
        for block in cutlass.range(piece.first, piece.stop, unroll=1):
            valid = keys.token(block * BLOCK, following).valid
            tokens = [keys.token(block * BLOCK, ptx.shuffle(following, _in_warp(i))) for i in range(_PASSES)]
            following = self.entry(keys, block + 1, piece)
            self._send_block(position, tokens, valid)

    def _send_block(self, position: Position, tokens: list[Token], valid: Any) -> None:
        for half in (0, 1):
            places, full = self.claim_half(position, half)
            for step, token in enumerate(tokens):
                for panel, to in places.items():
                    memory.copy_row(
                        to, _first_row() + _in_warp(step), 0, token.data + panel * 128, token.valid, 128
                    )
            if half:
                self.note_validity(position, valid)
            hopper.arrive_after_copies(full)
        position.stage.advance(self.stages.count)


class QuantisedFeed(SelectingFeed):
    """Selected FP8 rows, through registers. This producer is what binds, and it takes the scorer's registers.

    L2 prefetches run two blocks ahead. The assembler gives all the loads one counter, so that a wait for any
    is a wait for all: they go in batches of two passes, each started just as the previous one is needed.
    """

    needs_fence = True
    staggers = False
    register_steps = 0
    registers = (72, 160, 120)

    def __init__(self, layout: Fp8) -> None:
        self.layout = layout
        self.width = layout.panels * 64
        self.stages = Stages(4, 4, 0)

    def _find(self, keys: Any, block: Int32, entry: Int32) -> list[Int64]:
        """The addresses of the row that this lane looks up, the first 0 if it is invalid; and prefetch it."""
        token = keys.token(block * BLOCK, entry)
        self.layout.prefetch(token, _lane() >> 4)
        return [ptx.select(token.valid, token.data, Int64(0)), token.trailer]

    def _fetch(self, found: list[Int64], first_step: int, after: Any = 0) -> list[Int32]:
        """Start a batch once the word `after` has landed. It rides in bits that a shuffle ignores."""
        words = []
        for lane in (_in_warp(first_step + i) + (after << 5) for i in (0, 1)):
            data = Int64(cute.arch.shuffle_sync(found[0], lane))
            trailer = Int64(cute.arch.shuffle_sync(found[1], lane)) if self.layout.has_trailer else data
            words += self.layout.fetch(Token(data != 0, data, trailer))
        return words

    def _write(self, write: Any, words: list[Int32], panels: list[Int32], first_step: int) -> None:
        for i in (0, 1):
            write(words[i * self.layout.words :], panels, _first_row() + _in_warp(first_step + i))

    @cute.jit
    def send(self, position: Position, panels: Any, keys: Any, piece: Piece, queries: Queries) -> None:
        entries = [self.entry(keys, piece.first + i, piece) for i in range(3)]
        self.send_queries(position, queries, piece.request)
        rFound = ptx.registers(4, Int64)  # for this block and the next
        ptx.write(rFound, [x for i in (0, 1) for x in self._find(keys, piece.first + i, entries[i])])
        rWords = ptx.registers(2 * self.layout.words, Int32)
        ptx.write(rWords, self._fetch(ptx.read(rFound), 0))

        entry = entries[2]
        for block in cutlass.range(piece.first, piece.stop, unroll=1):
            found = ptx.read(rFound)
            ptx.write(rFound, found[2:] + self._find(keys, block + 2, entry))
            entry = self.entry(keys, block + 3, piece)
            self._send_block(position, rWords, found)

    def _send_block(self, position: Position, rWords: cute.Tensor, found: list[Int64]) -> None:
        (first, first_full), (second, second_full) = (self.claim_half(position, half) for half in (0, 1))
        panels = [*first.values(), *second.values()]
        self.note_validity(position, found[0] != 0)
        for step, following in ((0, (found, 2)), (2, (found[2:], 0))):
            words = ptx.read(rWords)
            self._write(
                self.layout.store_plain, words, panels, step
            )  # which frees registers for the next batch
            ptx.write(rWords, self._fetch(*following, after=words[0]))
            self._write(self.layout.expand, words, panels, step)
        for full in (first_full, second_full):
            hopper.arrive(full, count=2)
        position.stage.advance(self.stages.count)
