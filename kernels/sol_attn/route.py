"""Thresholds and routing, and the launcher of everything that precedes the attention kernel.

The route is a bit mask: bit j of row i says that query block i attends to key block j exactly.
A warp scores 16 query means against 32 key means a step on mma.sync, from registers alone. The fp32
query means are split into a high and a low part in the input dtype, so the scores keep 16 bits or more.
A dot product does not care for the order of its terms: each lane takes whole 16-byte pieces of a row.

The "exact" threshold needs no covariance matrix, since the mean and variance of a query's scores are
the two terms of its definition. It costs one more pass over the scores.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from ..common import barriers, memory, ptx, signature
from ..common.hardware import (
    MMA_ROWS,
    STEP_BYTES,
    VECTOR_BYTES,
    VECTOR_VALUES,
    WARP_THREADS,
    WORD_BITS,
    WORD_BYTES,
    warp_index,
)
from ..common.typing import GlobalAddress, Index, Word
from ..mma import fragments
from ..mma import sm80 as mma
from ..mma.fragments import column_of, row_of
from . import short_route, spread, summaries
from .blocks import HEAD_DIM, SHORT_BLOCKS, word_of
from .places import Gather, gathers, kv_head_of
from .rule import Rule

_WARPS = 4
_ROWS = MMA_ROWS * _WARPS
_ROW_LANES = 4
_DIAGONAL_WORDS = 4  # route words for each warp, where no warp needs all of a row's scores


def _floats(gX: cute.Tensor, *index: Index) -> list[Float32]:
    """This lane's quarter of an fp32 row."""
    at = memory.address(gX, *index, (cute.arch.lane_idx() & 3) * VECTOR_VALUES)
    pieces = range(0, gX.shape[3] * WORD_BYTES, 4 * VECTOR_VALUES * WORD_BYTES)
    return [
        x
        for piece in pieces
        for half in (0, VECTOR_BYTES)
        for x in memory.load(at + piece + half, 4, Float32)
    ]


def _query_fragments(means: list[list[Float32]], dtype: str) -> list[list[Word]]:
    """A fragments of the low parts, then of the high parts: a step for every 16 channels."""
    high = [ptx.pack(row, dtype) for row in means]
    low = [
        ptx.pack([x - rounded for x, rounded in zip(row, ptx.unpack(words, dtype), strict=True)], dtype)
        for row, words in zip(means, high, strict=True)
    ]
    return [[a[i], b[i], a[i + 1], b[i + 1]] for a, b in (low, high) for i in range(0, len(a), 2)]


def _scores(
    queries: list[list[Word]], keys: GlobalAddress, blocks: Int32, word: Index, dtype: str
) -> list[Float32]:
    """A 16 x 32 accumulator of scores for one route word. Columns past the end repeat the last block."""
    lane, steps = cute.arch.lane_idx(), len(queries) // 2
    words = []
    for tile in range(4):
        block = cutlass.min(word * WORD_BITS + tile * 8 + (lane >> 2), blocks - 1)
        at = keys + Int64(block * (steps * STEP_BYTES) + (lane & 3) * VECTOR_BYTES)
        words.append(
            [x for piece in range(steps // 2) for x in memory.load(at + piece * 4 * VECTOR_BYTES, 4)]
        )
    tiles = [[Float32(0)] * 4] * 4
    for step, a in enumerate(queries):
        first = step % steps * 2
        tiles = [mma.mma(acc, a, b[first : first + 2], dtype) for acc, b in zip(tiles, words, strict=True)]
    return [score for acc in tiles for score in acc]


def _diagonal_moments(
    rMoments: cute.Tensor, means: list[list[Float32]], mean: list[Float32], deviations: list[Float32]
) -> None:
    for row, q in enumerate(means):
        rMoments[row] = fragments.row_sum(ptx.fsum(*(x * m for x, m in zip(q, mean, strict=True))))
        rMoments[2 + row] = spread.length([x * s for x, s in zip(q, deviations, strict=True)], _ROW_LANES)


@cute.jit
def _score_moments(
    rMoments: cute.Tensor, queries: list[list[Word]], keys: GlobalAddress, blocks: Int32, dtype: str
) -> None:
    lane = cute.arch.lane_idx()
    first = _scores(queries, keys, blocks, 0, dtype)
    pivots = [ptx.shuffle(first[2 * row], lane & 28) for row in (0, 1)]
    rSums, (share, root) = ptx.registers(4, Float32, 0.0), spread.weights(blocks)
    for word in cutlass.range(word_of(blocks + WORD_BITS - 1), unroll=1):
        scores, left = _scores(queries, keys, blocks, word, dtype), blocks - word * WORD_BITS - (lane & 3) * 2
        terms = [ptx.select(column_of(i) < left, x - pivots[row_of(i)], 0.0) for i, x in enumerate(scores)]
        for row in cutlass.range_constexpr(2):
            mine = fragments.row_values(terms, row)
            rSums[row] += ptx.fsum(*mine) * share
            rSums[2 + row] = spread.length([rSums[2 + row], spread.length(mine) * root])
    for row in cutlass.range_constexpr(2):
        shift = fragments.row_sum(rSums[row])
        rMoments[row] = pivots[row] + shift
        rMoments[2 + row] = spread.deviation(spread.length([rSums[2 + row]], _ROW_LANES), shift)


def _route_word(
    scores: list[Float32], row: int, threshold: Float32, block: Int32, word: Int32, rule: Rule
) -> Int32:
    """The route bits of query `block` in `word`, the same in the four lanes of its row."""
    bits = Int32(0)
    for i, score in enumerate(scores):
        if row_of(i) == row:
            bits |= ptx.select(score * rule.scale > threshold, 1 << column_of(i), 0)
    bits <<= (cute.arch.lane_idx() & 3) * 2
    bits |= cute.arch.shuffle_sync_bfly(bits, 1)
    bits |= cute.arch.shuffle_sync_bfly(bits, 2)
    return bits | rule.forced(block, word)


class Router:
    def __init__(self, dtype: str, pdl: bool) -> None:
        self.dtype = dtype
        self.pdl = pdl

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        q_mean: cute.Tensor,
        k_mean: cute.Tensor,
        v_mean: cute.Tensor,
        moments: cute.Tensor,
        route: cute.Tensor,
        counters: cute.Tensor,
        order: Int64,
        q_copy: Int64,
        k_copy: Int64,
        v_copy: Int64,
        head_tau: Int64,
        head_tau_step: Int64,
        scale: Float32,
        tau: Float32,
        exact_threshold: Boolean,
        diagonal: Int32,
        sink_start: Int32,
        sink_stop: Int32,
        dense_start: Int32,
        dense_stop: Int32,
        stream: CUstream,
    ) -> None:
        """counters[0] is left 0, for the attention kernel; the rest count each head's exact blocks."""
        inputs, means = (q, k, v), (q_mean, k_mean, v_mean)
        if order == 0:
            self.summarize(inputs, means, counters, (None,) * 3, stream)
        else:
            self.summarize(inputs, means, counters, gathers(order, k, q_copy, k_copy, v_copy), stream)
        taus, forced = (
            memory.Vector(head_tau, head_tau_step),
            (diagonal, sink_start, sink_stop, dense_start, dense_stop),
        )
        rule = Rule(scale * ptx.LOG2_E, tau, taus, exact_threshold, *forced)
        self.launch(q_mean, k_mean, moments, route, counters, rule, stream)

    @cute.jit
    def summarize(
        self,
        inputs: tuple[cute.Tensor, ...],
        means: tuple[cute.Tensor, ...],
        counters: cute.Tensor,
        gathers: tuple[Gather | None, ...],
        stream: CUstream,
    ) -> None:
        (batches, heads, blocks, head_dim), (_, kv_heads, key_blocks, _) = means[0].shape, means[1].shape
        most = batches * max(heads * blocks, kv_heads * key_blocks)
        grid, block = summaries.grid_and_block(most, head_dim, self.pdl)
        summaries.summarize(*inputs, *means, counters, gathers, self.dtype, self.pdl).launch(
            grid=grid,
            block=block,
            # Registers for five narrow blocks, or four if they gather.
            max_number_threads=((5 if gathers[0] is None else 4) * summaries.SUMMARY_THREADS, 1, 1),
            min_blocks_per_mp=1,
            preferred_smem_carveout=0,
            stream=stream,
        )

    @cute.jit
    def launch(
        self,
        q_mean: cute.Tensor,
        k_mean: cute.Tensor,
        moments: cute.Tensor,
        route: cute.Tensor,
        counters: cute.Tensor,
        rule: Rule,
        stream: CUstream,
    ) -> None:
        """What follows the means."""
        batches, heads, blocks, _ = route.shape
        if k_mean.shape[2] <= SHORT_BLOCKS:
            short_route.route_short(q_mean, k_mean, route, counters, rule, self.dtype, self.pdl).launch(
                grid=(batches * heads, cute.ceil_div(blocks, short_route.WARPS), 1),
                block=(WARP_THREADS * short_route.WARPS, 1, 1),
                min_blocks_per_mp=1,
                use_pdl=self.pdl,
                stream=stream,
            )
        else:
            self._launch_long(q_mean, k_mean, moments, route, counters, rule, stream)

    @cute.jit
    def _launch_long(
        self,
        q_mean: cute.Tensor,
        k_mean: cute.Tensor,
        moments: cute.Tensor,
        route: cute.Tensor,
        counters: cute.Tensor,
        rule: Rule,
        stream: CUstream,
    ) -> None:
        batches, heads, blocks, words = route.shape
        if not rule.exact_threshold:
            summaries.key_moments(k_mean, moments, self.dtype, self.pdl).launch(
                grid=(batches * k_mean.shape[1], 1, 1),
                block=(summaries.MOMENT_THREADS, 1, 1),
                smem=summaries.MOMENT_SHARED_BYTES,
                use_pdl=self.pdl,
                stream=stream,
            )
        span = ptx.select(rule.exact_threshold, words, _DIAGONAL_WORDS)
        self.kernel(q_mean, k_mean, moments, route, counters, rule, span).launch(
            grid=(batches * heads * cute.ceil_div(blocks, _ROWS), (words + span - 1) // span, 1),
            block=(WARP_THREADS * _WARPS, 1, 1),
            use_pdl=self.pdl,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self,
        gQMean: cute.Tensor,
        gKMean: cute.Tensor,
        gMoments: cute.Tensor,
        gRoute: cute.Tensor,
        gCounters: cute.Tensor,
        rule: Rule,
        span: Int32,
    ) -> None:
        barriers.launch_dependents(self.pdl)
        barriers.wait_for_prior_grid(self.pdl)
        (_, heads, query_blocks, words), (_, kv_heads, blocks, _) = gRoute.shape, gKMean.shape
        warp, lane = warp_index(), cute.arch.lane_idx()
        tile, part, _ = cute.arch.block_idx()
        sequence, tile = ptx.divide(tile, cute.ceil_div(query_blocks, _ROWS))
        batch, head = ptx.divide(sequence, heads)
        kv_head, tau = kv_head_of(head, heads, kv_heads), rule.tau_of(head)
        rows = [tile * _ROWS + warp * MMA_ROWS + (lane >> 2) + 8 * row for row in (0, 1)]
        means = [_floats(gQMean, batch, head, cutlass.min(block, query_blocks - 1)) for block in rows]
        queries = _query_fragments(means, self.dtype)
        keys = memory.address(gKMean, batch, kv_head)

        # The mean and the standard deviation of each row's unscaled scores.
        rMoments = ptx.registers(4, Float32)
        if rule.exact_threshold:
            _score_moments(rMoments, queries, keys, blocks, self.dtype)
        else:
            _diagonal_moments(
                rMoments, means, _floats(gMoments, batch, kv_head, 0), _floats(gMoments, batch, kv_head, 1)
            )
        thresholds = [rule.threshold(tau, rMoments[row], rMoments[2 + row]) for row in (0, 1)]

        exact = Int32(0)
        for word in cutlass.range(part * span, cutlass.min(part * span + span, words), unroll=1):
            scores = _scores(queries, keys, blocks, word, self.dtype)
            for row in cutlass.range_constexpr(2):
                bits = _route_word(scores, row, thresholds[row], rows[row], word, rule)
                bits &= ptx.bits_below(blocks - word * WORD_BITS)
                writes = (rows[row] < query_blocks) & ((lane & 3) == 0)
                memory.store(memory.address(gRoute, batch, head, rows[row], word), [bits], when=writes)
                exact += ptx.select(writes, cute.arch.popc(bits), 0)
        exact = cute.arch.warp_redux_sync(exact, "add")
        if lane == 0:
            cute.arch.atomic_add(gCounters.iterator + 1 + sequence, Int64(exact))


def build(dtype: str, pdl: bool, head_dim: int = HEAD_DIM) -> signature.Build:
    batches, tokens, heads, blocks, words, counters = signature.sizes(6)
    keys, kv_heads, key_blocks = signature.sizes(3)
    router = Router(dtype, pdl)
    return router, (
        signature.rows(dtype, batches, tokens, heads, head_dim),
        *(signature.rows(dtype, batches, keys, kv_heads, head_dim) for _ in "kv"),
        signature.compact("fp32", batches, heads, blocks, head_dim),
        *(signature.compact(dtype, batches, kv_heads, key_blocks, head_dim) for _ in "kv"),
        signature.compact("fp32", batches, kv_heads, 2, head_dim),
        signature.compact("int32", batches, heads, blocks, words),
        signature.compact("int64", counters),
        *signature.scalars(router),
        signature.stream(),
    )
