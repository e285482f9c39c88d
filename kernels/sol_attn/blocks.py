"""What both attention kernels know about blocks: sizes, masks, splits, the result and the signature.

A step multiplies 64 queries by a tile of 64 keys. The tile is either one exact block, or the means of
a group of 64 blocks, of which the exact ones are masked and the rest weigh as much as their length.
"""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common import epilogue, memory, mma, ptx, signature
from ..common.ptx import Divisor
from ..common.softmax import Softmax, column_of

BLOCK = 64
BLOCK_LOG2 = 6
HEAD_DIM = 128
PANEL_BYTES = BLOCK * 128
TILE_BYTES = 2 * PANEL_BYTES


@dataclass(frozen=True)
class Problem:
    """The sizes and scalars of a call, and the order in which tiles of query blocks are taken."""

    tokens: Int32
    heads: Divisor
    blocks: Int32
    splits: Divisor
    tiles: Divisor  # for one head and split
    first_tile: Int32  # dense sink queries are the longest work, so they go first
    total_tiles: Int32
    scale: Float32  # |softmax scale| log2(e)
    sign: Int32  # what to xor into a pair of queries, as the softmax needs a scale that is not negative

    @staticmethod
    def of(
        q: cute.Tensor, out: cute.Tensor, scale: Float32, first_block: Int32, tile_blocks: int
    ) -> "Problem":
        batches, tokens, heads, _ = q.shape
        blocks = cute.ceil_div(tokens, BLOCK)
        tiles, splits = cute.ceil_div(blocks, tile_blocks), out.shape[0]
        return Problem(
            tokens,
            Divisor.of(heads),
            blocks,
            Divisor.of(splits),
            Divisor.of(tiles),
            first_block // tile_blocks,
            batches * heads * splits * tiles,
            ptx.select(scale < 0.0, -scale, scale) * ptx.LOG2_E,
            ptx.select(scale < 0.0, -0x7FFF8000, 0),
        )

    def locate(self, index: Int32) -> tuple[Int32, Int32, Int32, Int32]:
        """Batch, head, split and tile. Tiles in flight share a head, so its keys stay in L2."""
        rest, tile = self.tiles.divide(index)
        rest, split = self.splits.divide(rest)
        batch, head = self.heads.divide(rest)
        tile += self.first_tile
        return batch, head, split, ptx.select(tile < self.tiles.value, tile, tile - self.tiles.value)

    def key_range(self, split: Int32) -> tuple[Int32, Int32]:
        """The key blocks of a split."""
        return self.splits.divide(self.blocks * split)[0], self.splits.divide(self.blocks * (split + 1))[0]

    def tail(self) -> Int32:
        """The length of the last block."""
        return self.tokens - (self.blocks - 1) * BLOCK


def word_in_range(word: Int32, start: Int32, stop: Int32) -> Int32:
    """The bits of route word number `word` that stand for the key blocks from `start` to `stop`."""
    return ptx.bits_between(start - word * 32, stop - word * 32)


def load_queries(rQ: cute.Tensor, sQ: Int32, warp: Int32, problem: Problem) -> None:
    words = mma.load_a(sQ + warp * 16 * 128, PANEL_BYTES, HEAD_DIM // 16)
    ptx.write(rQ, [word ^ problem.sign for word in words])


def weigh(rS: cute.Tensor, live: list[Int32], group: Int32, problem: Problem) -> None:
    """Scale the scores, set to -inf the columns not in the two words `live`, and add their log weights.

    `group` is the index of a tile of means, or -1 for an exact block.
    """
    shift = (cute.arch.lane_idx() & 3) * 2
    weight = ptx.select(group < 0, 0.0, float(BLOCK_LOG2))
    tail_weight = ptx.log2(Float32(problem.tail()))
    tail_column = problem.blocks - 1 - group * BLOCK - shift  # past the tile for an exact block
    for i in range(cute.size(rS)):
        column = column_of(i)
        bias = ptx.select(tail_column == column, tail_weight, weight)
        bias = ptx.select(((live[column // 32] >> shift) & (1 << column % 32)) != 0, bias, -ptx.INF)
        rS[i] = ptx.fma(rS[i], problem.scale, bias)


def store_result(
    rO: cute.Tensor,
    softmax: Softmax,
    gOut: cute.Tensor,
    gLse: cute.Tensor | None,
    place: tuple[Int32, Int32, Int32, Int32],
    dtype: str,
) -> None:
    """Write a warp's 16 rows, at `place`: batch, head, split and first token. Splits write fp32."""
    batch, head, split, first = place
    lane = cute.arch.lane_idx()
    for row, lse in enumerate(softmax.finish(rO)):
        token = first + (lane >> 2) + 8 * row
        inside = token < gOut.shape[2]
        at = memory.address(gOut, split, batch, token, head)
        epilogue.store_row(rO, row, at, dtype if gLse is None else "fp32", when=inside)
        if gLse is not None:
            memory.store(
                memory.address(gLse, split, head, batch, token), [lse], when=inside & ((lane & 3) == 0)
            )


def arguments(dtype: str, split: bool) -> tuple[Any, ...]:
    """q, k, v, k_mean, v_mean, route, counters, out, lse, scale, first_block, sm_count."""
    batches, tokens, heads, blocks, words, counters, splits = signature.sizes(7)
    return (
        *(signature.rows(dtype, batches, tokens, heads, HEAD_DIM) for _ in "qkv"),
        *(signature.compact(dtype, batches, heads, blocks, HEAD_DIM) for _ in "kv"),
        signature.compact("int32", batches, heads, blocks, words),
        signature.compact("int64", counters),
        signature.rows("fp32" if split else dtype, splits, batches, tokens, heads, HEAD_DIM),
        signature.strided("fp32", splits, heads, batches, tokens) if split else None,
        Float32(0),
        Int32(0),
        Int32(0),
        signature.stream(),
    )
