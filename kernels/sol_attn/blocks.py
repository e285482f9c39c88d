"""What both attention kernels know about blocks: sizes, masks, splits, the result and the signature.

A step multiplies 64 queries by a tile of 64 keys. The tile is either one exact block, or the means of
a group of 64 blocks, of which the exact ones are masked and the rest weigh as much as their length.
"""

from dataclasses import dataclass
from functools import cache
from typing import Protocol

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from ..attention import epilogue, mask
from ..attention.softmax import Softmax
from ..common import barriers, memory, ptx, signature, tma
from ..common.hardware import PANEL_COLUMNS, PANEL_ROW_BYTES, STEP_BYTES, WORD_BITS
from ..common.ptx import Divisor
from ..common.tma import TensorMap
from ..common.typing import Index
from ..mma import fragments
from .places import Order

BLOCK = 64
BLOCK_LOG2 = 6
HEAD_DIM = 128  # unless a builder is given 64
SHORT_BLOCKS = 32  # up to here, latency is what a call costs
PANEL_BYTES = BLOCK * PANEL_ROW_BYTES
TILE_BYTES = 2 * PANEL_BYTES  # at HEAD_DIM
VALUE_STEPS = BLOCK * 2 // STEP_BYTES  # of a product of 16-bit weights and values
GROUP_WORDS = BLOCK // WORD_BITS  # of the route, for a group of means
_WORD_LOG2 = 5


@dataclass(frozen=True)
class Problem:
    """The sizes and scalars of a call, and the order in which tiles of query blocks are taken."""

    tokens: Int32  # of the keys
    heads: Divisor
    group: Divisor  # query heads that share a KV head
    blocks: Int32  # of the keys
    query_blocks: Int32
    splits: Divisor
    tile_blocks: Int32
    tiles: Divisor  # for one head and split
    first_tile: Int32  # dense sink queries are the longest work, so they go first
    total_tiles: Int32
    scale: Float32  # in base 2; where it is negative, every step takes the masked path
    order: Order
    starts_early: Boolean  # whether a kernel may take the neighbours before the router has ended

    @staticmethod
    def of(
        k: cute.Tensor, out: cute.Tensor, order: Int64, scale: Float32, first_block: Int32, tile_blocks: Index
    ) -> "Problem":
        (splits, batches, queries, heads, _), (_, tokens, kv_heads, _) = out.shape, k.shape
        query_blocks = cute.ceil_div(queries, BLOCK)
        tiles = (query_blocks + tile_blocks - 1) // tile_blocks
        return Problem(
            tokens,
            Divisor.of(heads),
            Divisor.of(heads // kv_heads),
            cute.ceil_div(tokens, BLOCK),
            query_blocks,
            Divisor.of(splits),
            Int32(tile_blocks),
            Divisor.of(tiles),
            first_block // tile_blocks,
            batches * heads * splits * tiles,
            scale * ptx.LOG2_E,
            Order(order, kv_heads, tokens),
            (queries == tokens) & (query_blocks <= SHORT_BLOCKS),
        )

    def locate(self, index: Int32) -> tuple[Int32, Int32, Int32, Int32]:
        """Batch, head, split and first query block. Tiles in flight share a head, so its keys stay in L2."""
        rest, tile = self.tiles.divide(index)
        rest, split = self.splits.divide(rest)
        batch, head = self.heads.divide(rest)
        tile += self.first_tile
        tile = ptx.select(tile < self.tiles.value, tile, tile - self.tiles.value)
        return batch, head, split, tile * self.tile_blocks

    @cute.jit
    def wait_for_copies(self) -> None:
        """Before a kernel that starts under the router reads q, k or v: with an order, those are its work."""
        if self.order.at != 0:
            barriers.wait_for_prior_grid()

    def kv_head(self, head: Int32) -> Int32:
        return self.group.divide(head)[0]

    def key_range(self, split: Int32) -> tuple[Int32, Int32]:
        """The key blocks of a split."""
        return self.splits.divide(self.blocks * split)[0], self.splits.divide(self.blocks * (split + 1))[0]

    def tail(self) -> Int32:
        """The length of the last block."""
        return self.tokens - (self.blocks - 1) * BLOCK


def word_of(block: Index) -> Index:
    """The word of a route that has this key block's bit."""
    return block >> _WORD_LOG2


def words_of(start: Int32, stop: Int32) -> tuple[Int32, Int32]:
    """The range of route words that holds this range of key blocks."""
    return word_of(start), word_of(stop + WORD_BITS - 1)


def groups_of(start: Int32, stop: Int32) -> tuple[Int32, Int32]:
    """The same for groups of means."""
    return start >> BLOCK_LOG2, stop + BLOCK - 1 >> BLOCK_LOG2


def word_in_range(word: Int32, start: Int32, stop: Int32) -> Int32:
    """The bits of route word number `word` that stand for the key blocks from `start` to `stop`."""
    return ptx.bits_between(start - word * WORD_BITS, stop - word * WORD_BITS)


def mask_scores(
    rS: cute.Tensor, live: list[Int32], group: Int32, problem: Problem, first_key: Index = 0, rows: int = 2
) -> Float32:
    """Hide the columns that are not in the words `live`, and add the log of a mean's length to its score.

    `group` is the index of a tile of means, or -1 for an exact block. rS starts at column `first_key`.
    """
    full, tail = ptx.select(group < 0, 0.0, float(BLOCK_LOG2)), ptx.log2(Float32(problem.tail()))
    # Past the tile for an exact block.
    tail_column = problem.blocks - 1 - group * BLOCK - first_key - fragments.lane_column()
    is_live = mask.in_bits([live])

    @cache
    def bias(column: int) -> Float32:
        """-inf hides any score but NaN and +inf, and the block's own keys would give those too."""
        return ptx.select(is_live(0, column), ptx.select(column == tail_column, tail, full), -ptx.INF)

    return mask.apply(rS, problem.scale, lambda row, column: True, rows, bias)


def store_result(
    rO: cute.Tensor,
    softmax: Softmax,
    gOut: cute.Tensor,
    gLse: cute.Tensor | None,
    place: tuple[Int32, Int32, Int32, Int32],
    problem: Problem,
    dtype: str,
) -> None:
    """Write a warp's rows, at `place`: batch, head, split and first row. Splits write fp32."""
    batch, head, split, first = place
    rows = fragments.thread_rows(first, softmax.rows())
    tokens, lses = problem.order.tokens(batch, problem.kv_head(head), rows, gOut.shape[2]), softmax.finish(rO)
    for row, token in enumerate(tokens):
        inside, values = rows[row] < gOut.shape[2], fragments.row_values(rO, row, len(lses))
        at = memory.address(gOut, split, batch, token, head)
        epilogue.store_row(values, at, dtype if gLse is None else "fp32", when=inside)
        if gLse is not None:
            leads = inside & (fragments.lane_column() == 0)
            memory.store(memory.address(gLse, split, head, batch, token), [lses[row]], when=leads)


class Attention(Protocol):
    query_blocks: int  # the most of a tile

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
        """`inputs` are q, k, v and the two means. `routing` is the route, and then any INT8 buffers."""


class Launcher:
    """The attention kernels' signature."""

    def __init__(self, attention: Attention) -> None:
        self.attention = attention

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
        order: Int64,
        scale: Float32,
        first_block: Int32,
        sm_count: Int32,
        stream: CUstream,
    ) -> None:
        problem = self.problem(k, out, order, scale, first_block, sm_count)
        self.attention.launch(
            (q, k, v, k_mean, v_mean), (route,), counters, out, lse, problem, sm_count, stream
        )

    @cute.jit
    def problem(
        self,
        k: cute.Tensor,
        out: cute.Tensor,
        order: Int64,
        scale: Float32,
        first_block: Int32,
        sm_count: Int32,
    ) -> Problem:
        # The smallest tiles that take no more rounds of the SMs than full ones would.
        splits, batches, queries, heads, _ = out.shape
        blocks, runs = cute.ceil_div(queries, BLOCK), splits * batches * heads
        full = runs * cute.ceil_div(blocks, self.attention.query_blocks)
        share = (full + sm_count - 1) // sm_count * sm_count // runs
        tile_blocks = (blocks + share - 1) // share
        return Problem.of(k, out, order, scale, first_block, tile_blocks)


def tensor_maps(inputs: tuple[cute.Tensor, ...]) -> list[TensorMap]:
    """Of q, k, v and the two means, for tiles of one block."""
    return [
        tma.tile_map(x, 1 if i < 3 else 2, BLOCK, x.shape[3] // PANEL_COLUMNS) for i, x in enumerate(inputs)
    ]


def build(attention: Attention, dtype: str, split: bool, head_dim: int = HEAD_DIM) -> signature.Build:
    batches, tokens, heads, blocks, words, counters, splits = signature.sizes(7)
    keys, kv_heads, key_blocks = signature.sizes(3)
    return Launcher(attention), (
        signature.rows(dtype, batches, tokens, heads, head_dim),
        *(signature.rows(dtype, batches, keys, kv_heads, head_dim) for _ in "kv"),
        *(signature.compact(dtype, batches, kv_heads, key_blocks, head_dim) for _ in "kv"),
        signature.compact("int32", batches, heads, blocks, words),
        signature.compact("int64", counters),
        signature.rows("fp32" if split else dtype, splits, batches, tokens, heads, head_dim),
        signature.strided("fp32", splits, heads, batches, tokens) if split else None,
        Int64(0),
        Float32(0),
        Int32(0),
        Int32(0),
        signature.stream(),
    )
