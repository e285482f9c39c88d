"""The producers of sparse prefill and sparse decode on SM90."""

from dataclasses import replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..common import hopper, memory, ptx
from .feed import PASSES, Feed, hide, lane_index, row_in_warp, warp_row
from .formats import Fp8, Token
from .rows import Queries
from .schedule import BLOCK, Piece
from .stages import Position, Stages


class SelectingFeed(Feed):
    """Rows by index. Lanes l and l + 16 look up a warp's row l, and pass it to the lanes that move it."""

    dtype = "bf16"

    def entry(self, keys: Any, block: Int32, piece: Piece) -> Int32:
        return keys.entry(block * BLOCK + warp_row() + (lane_index() & 15), block < piece.stop)

    def note_validity(self, position: Position, valid: Any) -> None:
        at = self.stages.note("valid", position.stage.stage()) + (warp_row() >> 2)
        memory.store(at, [ptx.ballot(valid)], when=lane_index() == 0)

    @cute.jit
    def mask(
        self, rS: cute.Tensor, scale: Float32, stage: Int32, keys: Any, block: Int32, queries: Queries
    ) -> Float32:
        words = memory.load(self.stages.note("valid", stage), 4)
        if ((words[0] & words[1] & words[2] & words[3]) != -1) | (scale < 0.0):
            live = [ptx.permute(words[i], words[i + 1], 0x5410) >> (lane_index() & 3) * 2 for i in (0, 2)]
            for half in cutlass.range_constexpr(2):
                hide(rS, scale, live, half)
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
            tokens = [
                keys.token(block * BLOCK, ptx.shuffle(following, row_in_warp(i))) for i in range(PASSES)
            ]
            following = self.entry(keys, block + 1, piece)
            self._send_block(position, tokens, valid)

    def _send_block(self, position: Position, tokens: list[Token], valid: Any) -> None:
        for half in (0, 1):
            places, full = self.claim_half(position, half)
            for step, token in enumerate(tokens):
                for panel, to in places.items():
                    memory.copy_row(
                        to, warp_row() + row_in_warp(step), 0, token.data + panel * 128, token.valid, 128
                    )
            if half:
                self.note_validity(position, valid)
            hopper.arrive_after_copies(full)
        position.stage.advance(self.stages.count)


class QuantisedFeed(SelectingFeed):
    """Selected FP8 rows, through registers. This producer is what binds, and it takes the scorer's registers.

    L2 prefetches run two blocks ahead. Neighbouring tiles of rows take the blocks in turn, and even a lone
    tile is fastest when it prefetches every other one. The assembler gives all the loads one counter, so that
    a wait for any is a wait for all: they go in batches of two passes, each started as the last is needed.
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
        my_turn = ((block ^ cute.arch.block_idx()[0]) & 1) == 0
        self.layout.prefetch(replace(token, valid=token.valid & my_turn), lane_index() >> 4)
        return [ptx.select(token.valid, token.data, Int64(0)), token.trailer]

    def _fetch(self, found: list[Int64], first_step: int, after: Any = 0) -> list[Int32]:
        """Start a batch once the word `after` has landed. It rides in bits that a shuffle ignores."""
        words = []
        for lane in (row_in_warp(first_step + i) + (after << 5) for i in (0, 1)):
            data = Int64(cute.arch.shuffle_sync(found[0], lane))
            trailer = Int64(cute.arch.shuffle_sync(found[1], lane)) if self.layout.has_trailer else data
            words += self.layout.fetch(Token(data != 0, data, trailer))
        return words

    def _write(self, write: Any, words: list[Int32], panels: list[Int32], first_step: int) -> None:
        for i in (0, 1):
            write(words[i * self.layout.words :], panels, warp_row() + row_in_warp(first_step + i))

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
            # First, to free registers for the next batch.
            self._write(self.layout.store_plain, words, panels, step)
            ptx.write(rWords, self._fetch(*following, after=words[0]))
            self._write(self.layout.expand, words, panels, step)
        for full in (first_full, second_full):
            hopper.arrive(full, count=2)
        position.stage.advance(self.stages.count)
