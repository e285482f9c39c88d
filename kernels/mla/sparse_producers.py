"""The producers of sparse prefill and sparse decode on SM90 and SM100."""

from collections.abc import Callable
from dataclasses import replace

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..attention import mask
from ..attention.formats import Fp8, Token
from ..common import barriers, memory, ptx
from ..common.hardware import (
    MMA_ROWS,
    WARP_THREADS,
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    thread_index,
)
from ..common.tma import TensorMap
from ..common.typing import GlobalAddress, SharedAddress, Word
from .formats import Sparse
from .producer import PASSES, Producer, lane_index, row_in_warp, warp_row
from .rows import Queries
from .scheduler import BLOCK, Division, Split
from .skipping import Surveyors
from .sources import Keys, Source
from .storage import Barrier, Position, Storage

_SURVEYED_AT_ONCE = 8  # blocks of each warp: all of a top-k of 2,048


class SparseProducer(Producer[Keys]):
    """Rows by index. Lanes l and l + 16 look up a warp's row l, and pass it to the lanes that move it."""

    dtype = "bf16"
    notes_validity = True

    def narrow(self, keys: Keys, split: Split) -> tuple[Keys, Split]:
        return Surveyors(WARPGROUP_WARPS, _SURVEYED_AT_ONCE, Barrier.SURVEY, self.smem["survey"]).skip_empty(
            keys, split
        )

    def announce(self, split: Split) -> None:
        memory.store(
            self.smem["blocks"],
            [split.stop - split.first],
            when=(thread_index() & (WARPGROUP_THREADS - 1)) == 0,
        )

    def announced(self, split: Split) -> Split:
        return replace(split, first=Int32(0), stop=ptx.uniform(memory.load(self.smem["blocks"])[0]))

    def entry(self, keys: Keys, block: Int32, split: Split) -> Int32:
        return keys.entry(block * BLOCK, block < split.stop, warp_row() + (lane_index() & (MMA_ROWS - 1)))

    def note_validity(self, position: Position, valid: Boolean) -> None:
        at = self.smem.note("valid", position.buffer.stage()) + (warp_row() >> 2)  # a word for 16 rows
        memory.store(at, [ptx.ballot(valid)], when=lane_index() == 0)

    @cute.jit
    def mask(
        self, rS: cute.Tensor, scale: Float32, buffer: Int32, keys: Keys, block: Int32, queries: Queries
    ) -> Float32:
        words = memory.load(self.smem.note("valid", buffer), WARPGROUP_WARPS)
        if ((words[0] & words[1] & words[2] & words[3]) != -1) | (scale < 0.0):
            live = [ptx.permute(words[i], words[i + 1], 0x5410) for i in (0, 2)]
            scale = mask.apply(rS, scale, mask.in_bits([live, live]))
        return scale


class GatherProducer(SparseProducer):
    """Selected 16-bit rows by cp.async."""

    def __init__(self, head_dim: int, smem: Storage) -> None:
        self.head_dim, self.smem = head_dim, smem

    @cute.jit
    def send(
        self, position: Position, panels: TensorMap | None, keys: Keys, split: Split, queries: Queries
    ) -> None:
        following = self.entry(keys, split.first, split)
        self.send_queries(position, queries, split)
        for block in cutlass.range(split.first, split.stop, unroll=1):
            # Addresses go through the shuffles, or the assembler works them out after the wait for a stage.
            token = keys.token(block * BLOCK, following)
            found = ptx.select(token.valid, token.data, Int64(0))
            rows = [ptx.shuffle(found, row_in_warp(step)) for step in range(PASSES)]
            following = self.entry(keys, block + 1, split)
            self._send_block(position, rows, token.valid)

    def _send_block(self, position: Position, rows: list[GlobalAddress], valid: Boolean) -> None:
        for half in self.halves:
            places, full = self.acquire_half(position, half)
            for step, at in enumerate(rows):
                row = warp_row() + row_in_warp(step)
                for panel, to in places.items():
                    start, size = self.piece(panel)
                    memory.copy_row(to, row, 0, at + start, at != 0, size)
            if half:
                self.note_validity(position, valid)
            barriers.arrive_after_copies(full)
        position.buffer.advance(self.smem.buffers)


class QuantisedProducer(SparseProducer):
    """Selected quantised rows, through registers. This producer is what binds.

    L2 prefetches run two blocks ahead. Neighbouring tiles of rows take the blocks in turn, and even a lone
    tile is fastest when it prefetches every other one. The assembler gives all the loads one counter, so that
    a wait for any is a wait for all: they go in batches of two passes, each started as the last is needed.
    """

    needs_fence = True
    batch = 2  # passes

    def __init__(self, fp8: Sparse, smem: Storage) -> None:
        self.fp8, self.head_dim, self.smem = fp8, fp8.head_dim, smem

    def give_head_start(self, source: Source, division: Division, thread: Int32, threads: int) -> None:
        """Where the grid has a thread for each key, bring them all into L2, whichever block takes them."""
        (tile, part, _), each = cute.arch.block_idx(), division.parts_each
        request, place = each.divide(part)
        wanted = (request < division.stop) & (division.stop <= division.parts.value) & (tile == 0)
        keys = source.keys(ptx.select(wanted, request, 0), Int32(0))
        position = (thread // WARP_THREADS * each.value + place) * WARP_THREADS + lane_index()
        token = keys.token(position, keys.entry(position, wanted & (keys.length <= each.value * threads)))
        for half in (0, 1):
            self.fp8.at(keys, position).prefetch(token, Int32(half))

    def _format(self, keys: Keys, block: Int32) -> Fp8:
        return self.fp8.at(keys, block * BLOCK)

    def _find(self, keys: Keys, block: Int32, entry: Int32) -> list[GlobalAddress]:
        """The addresses of the row that this lane looks up, the first 0 if it is invalid; and prefetch it."""
        token = keys.token(block * BLOCK, entry)
        my_turn = ((block ^ cute.arch.block_idx()[0]) & 1) == 0
        self._format(keys, block).prefetch(token.only_if(my_turn), lane_index() >> 4)
        return [ptx.select(token.valid, token.data, Int64(0)), token.trailer]

    def _fetch(
        self, fp8: Fp8, found: list[GlobalAddress], first_step: int, after: Word | int = 0
    ) -> list[Word]:
        """Start a batch once the word `after` has landed. It rides in bits that a shuffle ignores."""
        words = []
        for lane in (row_in_warp(first_step + i) + after * WARP_THREADS for i in range(self.batch)):
            data = ptx.shuffle(found[0], lane)
            trailer = ptx.shuffle(found[1], lane) if self.fp8.trailer_bytes else data
            words += fp8.fetch(Token(data != 0, data, trailer))
        return words

    def _write(
        self,
        write: Callable[[list[Word], list[SharedAddress], Int32], None],
        words: list[Word],
        panels: list[SharedAddress],
        first_step: int,
    ) -> None:
        for i in range(self.batch):
            write(words[i * self.fp8.words :], panels, warp_row() + row_in_warp(first_step + i))

    @cute.jit
    def send(
        self, position: Position, panels: TensorMap | None, keys: Keys, split: Split, queries: Queries
    ) -> None:
        entries = [self.entry(keys, split.first + i, split) for i in range(3)]
        self.send_queries(position, queries, split)
        rFound = ptx.registers(4, Int64)  # for this block and the next
        ptx.write(rFound, [x for i in (0, 1) for x in self._find(keys, split.first + i, entries[i])])
        rWords = ptx.registers(self.batch * self.fp8.words, Int32)
        ptx.write(rWords, self._fetch(self._format(keys, split.first), ptx.read(rFound), 0))

        entry = entries[2]
        for block in cutlass.range(split.first, split.stop, unroll=1):
            found = ptx.read(rFound)
            ptx.write(rFound, found[2:] + self._find(keys, block + 2, entry))
            entry = self.entry(keys, block + 3, split)
            self._send_block(position, rWords, found, [self._format(keys, block + i) for i in (0, 1)])

    def _send_block(
        self, position: Position, rWords: cute.Tensor, found: list[GlobalAddress], formats: list[Fp8]
    ) -> None:
        halves = [self.acquire_half(position, half) for half in self.halves]
        panels = [panel for places, _ in halves for panel in places.values()]
        self.note_validity(position, found[0] != 0)
        for step in range(0, PASSES, self.batch):
            words, (ahead, following) = ptx.read(rWords), divmod(step + self.batch, PASSES)
            # First, to free registers for the next batch.
            self._write(self.fp8.store_plain, words, panels, step)
            ptx.write(rWords, self._fetch(formats[ahead], found[2 * ahead :], following, after=words[0]))
            self._write(formats[0].expand, words, panels, step)
        for _, full in halves:
            barriers.arrive(full, count=2)
        position.buffer.advance(self.smem.buffers)
