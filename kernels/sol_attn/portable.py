"""Sol-Attn on mma.sync and cp.async, for every GPU from SM80 on.

A block of four warps owns one query block, 16 rows a warp, with Q and the output in registers. All
threads walk the route together: the means of a group of 64 key blocks, then that group's exact blocks.

With two stages (64 KiB) the next K and V load during the whole step. With one (32 KiB), V loads during
the scores and the next K during the values. Either way three blocks share an SM, in 227 or 99 KiB.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from ..common import memory, mma, ptx
from ..common.softmax import Softmax
from . import blocks
from .blocks import BLOCK, HEAD_DIM, PANEL_BYTES, TILE_BYTES, Problem

_THREADS = 128
_DONE, _MEANS = -2, -1


@dataclass(frozen=True)
class Walk:
    """A cursor over the tiles of one query block's route, between two key blocks."""

    route: Int64
    start: Int32
    stop: Int32
    state: cute.Tensor  # the group, and two words of its exact blocks that are still to come

    @staticmethod
    def begin(route: Int64, start: Int32, stop: Int32) -> "Walk":
        state = ptx.registers(3, Int32, 0)
        state[0] = (start >> 6) - 1
        return Walk(route, start, stop, state)

    @cute.jit
    def advance(self) -> Int32:
        """The next tile: an exact block's index, _MEANS for those of the current group, or _DONE."""
        group, low, high = ptx.read(self.state)
        tile = Int32(_DONE)
        if (low | high) != 0:
            tile = group * BLOCK + ptx.select(low != 0, ptx.lowest_bit(low), 32 + ptx.lowest_bit(high))
            ptx.write(self.state, [low & (low - 1), ptx.select(low != 0, high, high & (high - 1))], 1)
        elif (group + 1) * BLOCK < self.stop:
            tile = Int32(_MEANS)
            self.state[0] = group + 1
            exact = memory.load(self.route + (group + 1) * 8, 2)
            ptx.write(self.state, [exact[i] & self._in_range(i) for i in (0, 1)], 1)
        return tile

    def _in_range(self, half: int) -> Int32:
        return blocks.word_in_range(2 * self.state[0] + half, self.start, self.stop)

    def live_means(self) -> list[Int32]:
        """The blocks that are not exact; valid while the latest tile is _MEANS."""
        return [~self.state[1 + half] & self._in_range(half) for half in (0, 1)]


@cute.jit
def _copy_rows(sTile: Int32, gX: cute.Tensor, row_dim: int, first: Int32, start: Int64) -> None:
    """Start copying 64 rows from `first` of the head at `start`; zeros stand in past the last row."""
    thread = cute.arch.thread_idx()[0]
    row, chunk = thread >> 4, thread & 15
    to = sTile + (chunk >> 3) * PANEL_BYTES + memory.swizzled(row, chunk & 7)
    step = memory.stride_bytes(gX, row_dim)
    source = start + Int64(first + row) * step + Int64(chunk * 16)
    count = gX.shape[row_dim] - first
    if count >= BLOCK:
        for i in cutlass.range_constexpr(0, BLOCK, 8):
            memory.copy_async(to + i * 128, source + i * step)
    else:
        for i in cutlass.range(0, BLOCK, 8, unroll=1):
            memory.copy_async(to + i * 128, source + i * step, when=row + i < count)


@cute.jit
def _copy_tile(sTile: Int32, tile: Int32, walk: Walk, gX: cute.Tensor, gMean: cute.Tensor, at: Any) -> None:
    if tile >= 0:
        _copy_rows(sTile, gX, 1, tile * BLOCK, memory.address(gX, at[0], 0, at[1]))
    elif tile == _MEANS:
        _copy_rows(sTile, gMean, 2, walk.state[0] * BLOCK, memory.address(gMean, *at))
    memory.commit_copies()


class Attention:
    def __init__(self, dtype: str, stages: int) -> None:
        self.dtype = dtype
        self.stages = stages

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        k_mean: cute.Tensor,
        v_mean: cute.Tensor,
        route: cute.Tensor,
        counters: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor | None,
        scale: Float32,
        first_block: Int32,
        sm_count: Int32,
        stream: CUstream,
    ) -> None:
        problem = Problem.of(q, out, scale, first_block, 1)
        self.kernel(q, k, v, k_mean, v_mean, route, out, lse, problem).launch(
            grid=(problem.total_tiles, 1, 1),
            block=(_THREADS, 1, 1),
            smem=self.stages * 2 * TILE_BYTES,
            min_blocks_per_mp=3,
            preferred_smem_carveout=100,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self,
        gQ: cute.Tensor,
        gK: cute.Tensor,
        gV: cute.Tensor,
        gKMean: cute.Tensor,
        gVMean: cute.Tensor,
        gRoute: cute.Tensor,
        gOut: cute.Tensor,
        gLse: cute.Tensor | None,
        problem: Problem,
    ) -> None:
        warp = cute.arch.thread_idx()[0] >> 5
        batch, head, split, block = problem.locate(cute.arch.block_idx()[0])
        at = (batch, head)
        walk = Walk.begin(memory.address(gRoute, batch, head, block), *problem.key_range(split))
        rQ, rP = ptx.registers(HEAD_DIM // 4, Int32), ptx.registers(BLOCK // 4, Int32)
        rS, rO = ptx.registers(BLOCK // 2, Float32), ptx.registers(HEAD_DIM // 2, Float32, 0.0)
        softmax = Softmax.start()

        # Q passes through the last tile of shared memory while the first keys load.
        sBase = memory.shared_base()
        sQ = sBase + (2 * self.stages - 1) * TILE_BYTES
        _copy_rows(sQ, gQ, 1, block * BLOCK, memory.address(gQ, batch, 0, head))
        tile = walk.advance()
        _copy_tile(sBase, tile, walk, gK, gKMean, at)
        if cutlass.const_expr(self.stages == 2):
            _copy_tile(sBase + TILE_BYTES, tile, walk, gV, gVMean, at)
        memory.await_copies()
        blocks.load_queries(rQ, sQ, warp, problem)

        stage = Int32(0)
        while tile != _DONE:
            sK = sBase + stage
            stage ^= (self.stages - 1) * 2 * TILE_BYTES
            memory.await_copies()
            if cutlass.const_expr(self.stages == 1):
                _copy_tile(sK + TILE_BYTES, tile, walk, gV, gVMean, at)
            group, live = walk.state[0], walk.live_means()
            following = walk.advance()
            if cutlass.const_expr(self.stages == 2):
                _copy_tile(sBase + stage, following, walk, gK, gKMean, at)
                _copy_tile(sBase + stage + TILE_BYTES, following, walk, gV, gVMean, at)

            mma.scores(rS, rQ, sK, PANEL_BYTES, self.dtype)
            if cutlass.const_expr(self.stages == 1):
                memory.await_copies()
                _copy_tile(sK, following, walk, gK, gKMean, at)

            scale = problem.scale
            length = problem.tokens - tile * BLOCK
            if (tile == _MEANS) | (length < BLOCK):
                columns = [
                    ptx.select(tile == _MEANS, live[i], ptx.bits_below(length - 32 * i)) for i in (0, 1)
                ]
                blocks.weigh(rS, columns, ptx.select(tile == _MEANS, group, -1), problem)
                scale = Float32(1)
            softmax.step(rS, scale, rO)
            ptx.write(rP, ptx.pack(ptx.read(rS), self.dtype))
            mma.values(rO, rP, sK + TILE_BYTES, PANEL_BYTES, self.dtype)
            tile = following

        blocks.store_result(
            rO, softmax, gOut, gLse, (batch, head, split, block * BLOCK + warp * 16), self.dtype
        )


def build(dtype: str, split: bool, stages: int) -> tuple[Attention, tuple[Any, ...]]:
    return Attention(dtype, stages), blocks.arguments(dtype, split)
