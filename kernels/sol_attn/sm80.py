"""Sol-Attn on mma.sync and cp.async, for every GPU from SM80 on. See `attention.sm80` for the main loop.

A block of four warps owns one query block, and a step is 64 keys. The warps are either two by two, each
with 32 rows and 32 keys, or have 16 rows and all the keys. A stage is 16 KiB, or 8 at head dimension 64.
The steps take the tiles of means first, and then the exact blocks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from ..attention import folding
from ..attention.sm80 import Mainloop, Tiling
from ..attention.softmax import Softmax
from ..common import memory, ptx, signature
from ..common.hardware import (
    PANEL_ROW_BYTES,
    VECTOR_BYTES,
    VECTOR_VALUES,
    WARP_THREADS,
    WORD_BITS,
    WORD_BYTES,
    thread_index,
)
from ..common.typing import GlobalAddress, Register, SharedAddress
from . import blocks
from .blocks import BLOCK, GROUP_WORDS, HEAD_DIM, PANEL_BYTES, Problem, word_of

THREADS = 4 * WARP_THREADS
Inputs: TypeAlias = Sequence[
    cute.Tensor | GlobalAddress
]  # q, k, v and the two means, or the addresses of their tensor maps

# A tile is an exact block's index, or MEANS plus the index of a group of means, or _DONE.
MEANS, _DONE = -(2**20), 2**20
_STATE_WORDS = 6
STEP, LOAD, _NEXT, _CHUNK, _BITS, _LANES = range(_STATE_WORDS)


@dataclass(frozen=True)
class Route:
    """The tiles of one query block. Its loads are at most one step ahead."""

    inputs: Inputs
    problem: Problem
    route: GlobalAddress
    exact: GlobalAddress  # the bits of the blocks to take, of those that the route makes exact
    batch: Int32
    head: Int32
    kv_head: Int32
    block: Int32
    start: Int32  # the split's key blocks
    stop: Int32
    # The tiles of the step, of the loads and after them. Then a chunk of 32 route words, one a lane: its
    # first word, the bits of this lane's that are still to come, and the lanes that have some.
    state: cute.Tensor
    head_dim: cutlass.Constexpr = HEAD_DIM

    @classmethod
    def of(
        cls, inputs: Inputs, problem: Problem, gRoute: cute.Tensor, gExact: cute.Tensor, **more: object
    ) -> "Route":
        """That of this thread block."""
        batch, head, split, block = problem.locate(cute.arch.block_idx()[0])
        bits, exact = [memory.address(gX, batch, head, block) for gX in (gRoute, gExact)]
        (start, stop), state = problem.key_range(split), ptx.registers(_STATE_WORDS, Int32)
        route = cls(
            inputs,
            problem,
            bits,
            exact,
            batch,
            head,
            problem.kv_head(head),
            block,
            start,
            stop,
            state,
            **more,
        )
        first = MEANS + route.groups()[0]
        ptx.write(state, [first, first - 1, _DONE, word_of(start)])
        route._read_chunk()
        return route

    def groups(self) -> tuple[Int32, Int32]:
        """The first group of means to take, and the one after the last."""
        return blocks.groups_of(self.start, self.stop)

    def _word(self, word: Int32) -> Int32:
        """The split's exact blocks in a word of the route."""
        allowed = blocks.word_in_range(word, self.start, self.stop)
        return memory.load(self.exact + word * WORD_BYTES, when=allowed != 0)[0] & allowed

    def _read_chunk(self) -> None:
        self.state[_BITS] = self._word(self.state[_CHUNK] + cute.arch.lane_idx())
        self.state[_LANES] = ptx.ballot(self.state[_BITS] != 0)

    def take_queries(self, sQ: SharedAddress, as_they_are: Callable[[], list[Int32]]) -> list[Int32]:
        return as_they_are()

    @cute.jit
    def look_ahead(self) -> None:
        while (self.state[_LANES] == 0) & ((self.state[_CHUNK] + WARP_THREADS) * WORD_BITS < self.stop):
            self.state[_CHUNK] += WARP_THREADS
            self._read_chunk()
        _, tile, _, chunk, bits, lanes = ptx.read(self.state)
        more_means, owner = tile + 1 < MEANS + self.groups()[1], ptx.lowest_bit(lanes)
        exact = ptx.select(
            lanes == 0, _DONE, (chunk + owner) * WORD_BITS + ptx.shuffle(ptx.lowest_bit(bits), owner)
        )
        bits = ptx.select(cute.arch.lane_idx() == ptx.select(more_means, -1, owner), bits & (bits - 1), bits)
        ptx.write(
            self.state, [ptx.select(more_means, tile + 1, exact), chunk, bits, ptx.ballot(bits != 0)], _NEXT
        )

    def advance_loads(self) -> None:
        self.state[LOAD] = self.state[_NEXT]

    def load_queries(self, sQ: SharedAddress, full: SharedAddress) -> None:
        self.load_block(sQ, self.describe(0), self.block, full)

    def load(self, to: SharedAddress, values: bool, full: SharedAddress) -> None:
        tile = self.state[LOAD]
        pairs = zip(self.describe(3 + values), self.describe(1 + values), strict=True)
        self.load_block(
            to,
            [ptx.select(tile < 0, *pair) for pair in pairs],
            ptx.select(tile < 0, tile - MEANS, tile),
            full,
        )

    def head_of(self, which: int) -> Int32:
        return self.kv_head if which else self.head

    def describe(self, which: int) -> list[Register]:
        """Of input number `which`: where this head starts, the bytes between its rows, and their count."""
        gX, row_dim = self.inputs[which], 1 if which < 3 else 2
        index = (self.batch, 0, self.head_of(which)) if which < 3 else (self.batch, self.head_of(which))
        return [memory.address(gX, *index), memory.stride_bytes(gX, row_dim), Int32(gX.shape[row_dim])]

    def load_block(
        self, to: SharedAddress, tensor: list[Register], block: Int32, full: SharedAddress
    ) -> None:
        """Start copying 64 rows; zeros stand in past the last."""
        (start, step, rows), thread = tensor, thread_index()
        chunks = self.head_dim // VECTOR_VALUES
        shift, together = chunks.bit_length() - 1, THREADS // chunks
        row, chunk = block * BLOCK + (thread >> shift), thread & chunks - 1
        to += (chunk >> 3) * PANEL_BYTES + memory.swizzled(thread >> shift, chunk & 7)
        at = start + Int64(row) * step + chunk * VECTOR_BYTES
        for i in range(0, BLOCK, together):
            memory.copy_async(to + i * PANEL_ROW_BYTES, at, when=i < rows - row)
            at = memory.advance(at, together * step)

    @cute.jit
    def steps(self) -> Int32:
        exact, (first_word, stop_word) = Int32(0), blocks.words_of(self.start, self.stop)
        for word in cutlass.range(first_word + cute.arch.lane_idx(), stop_word, WARP_THREADS, unroll=1):
            exact += cute.arch.popc(self._word(word))
        first, stop = self.groups()
        return stop - first + cute.arch.warp_redux_sync(exact, "add")

    @cute.jit
    def mask(self, rS: cute.Tensor, first_key: Int32, rows: cutlass.Constexpr) -> Float32:
        tile, scale = self.state[STEP], self.problem.scale
        if (tile < 0) | (tile == self.problem.blocks - 1) | (scale < 0.0):
            scale = self._mask(rS, tile, first_key, rows)
        return scale

    def _mask(self, rS: cute.Tensor, tile: Int32, first_key: Int32, rows: int) -> Float32:
        count = 4 * cute.size(rS) // rows
        group, live = ptx.select(tile < 0, tile - MEANS, -1), []
        for key in range(0, count, WORD_BITS):
            word = GROUP_WORDS * group + word_of(first_key + key)
            (exact,) = memory.load(self.route + word * WORD_BYTES, when=tile < 0)
            means = ~exact & blocks.word_in_range(word, self.start, self.stop)
            tokens = ptx.bits_below(self.problem.tokens - tile * BLOCK - first_key - key)
            live.append(ptx.select(tile < 0, means, tokens))
        return blocks.mask_scores(rS, live, group, self.problem, first_key, rows)

    def advance_step(self) -> None:
        self.state[STEP] = self.state[LOAD]


class AttentionSm80:
    query_blocks = 1
    route: type[Route] = Route

    def __init__(self, mainloop: Mainloop) -> None:
        self.mainloop = mainloop
        self.shared_bytes = self.mainloop.ring.storage.bytes
        assert self.mainloop.tile_rows == self.mainloop.tile_keys == BLOCK
        assert self.mainloop.threads == THREADS and self.mainloop.tiles_ahead <= 2

    @cute.jit
    def launch(
        self,
        inputs: tuple[cute.Tensor, ...],
        routing: tuple[cute.Tensor, ...],
        counters: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor | None,
        problem: Problem,
        sm_count: Int32,
        stream: CUstream,
    ) -> None:
        options = self.mainloop.launch_options() | {"smem": self.shared_bytes}
        self.kernel(*self.describe(inputs), routing, out, lse, problem).launch(
            grid=(problem.total_tiles, 1, 1), stream=stream, **options
        )

    def describe(self, inputs: tuple[cute.Tensor, ...]) -> list[object]:
        return [inputs]

    @cute.kernel
    def kernel(
        self,
        inputs: Inputs,
        routing: tuple[cute.Tensor, ...],
        gOut: cute.Tensor,
        gLse: cute.Tensor | None,
        problem: Problem,
    ) -> None:
        self.attend(inputs, routing, gOut, gLse, problem)

    def index_of_result(self) -> Int32:
        return cute.arch.block_idx()[0]

    def add_keys(
        self,
        inputs: Inputs,
        routing: tuple[cute.Tensor, ...],
        problem: Problem,
        rO: cute.Tensor,
        softmax: Softmax,
    ) -> None:
        (gRoute,), loop = routing, self.mainloop
        loop.add_keys(self.route.of(inputs, problem, gRoute, gRoute, head_dim=loop.head_dim), rO, softmax)

    @cute.jit
    def attend(
        self,
        inputs: Inputs,
        routing: tuple[cute.Tensor, ...],
        gOut: cute.Tensor,
        gLse: cute.Tensor | None,
        problem: Problem,
    ) -> None:
        rO, softmax = self.mainloop.start()
        self.add_keys(inputs, routing, problem, rO, softmax)
        folding.into_first(self.mainloop, rO, softmax)
        first_row, first_key = self.mainloop.warp_origin()
        if first_key == 0:
            batch, head, split, block = problem.locate(self.index_of_result())
            place = (batch, head, split, block * BLOCK + first_row)
            blocks.store_result(rO, softmax, gOut, gLse, place, problem, self.mainloop.dtype)


def build(dtype: str, split: bool, head_dim: int = HEAD_DIM, **tiling: int) -> signature.Build:
    return blocks.build(AttentionSm80(Mainloop(dtype, head_dim, Tiling(**tiling))), dtype, split, head_dim)
