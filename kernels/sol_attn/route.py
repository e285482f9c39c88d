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
from . import short_route, summaries
from .blocks import HEAD_DIM, SHORT_BLOCKS, word_of
from .rule import Rule, shrink

_WARPS = 4
_ROWS = MMA_ROWS * _WARPS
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
    rMoments: cute.Tensor, means: list[list[Float32]], mean: list[Float32], var: list[Float32]
) -> None:
    for row, q in enumerate(means):
        rMoments[row] = fragments.row_sum(ptx.fsum(*(x * m for x, m in zip(q, mean, strict=True))))
        rMoments[2 + row] = fragments.row_sum(ptx.fsum(*(x * x * v for x, v in zip(q, var, strict=True))))


@cute.jit
def _score_moments(
    rMoments: cute.Tensor, queries: list[list[Word]], keys: GlobalAddress, blocks: Int32, dtype: str
) -> None:
    lane = cute.arch.lane_idx()
    # Sums are taken about each row's first score, so that a common offset does not cancel the variance.
    first = _scores(queries, keys, blocks, 0, dtype)
    pivots = [ptx.shuffle(first[2 * row], lane & 28) for row in (0, 1)]
    rSums = ptx.registers(4, Float32, 0.0)
    for word in cutlass.range(word_of(blocks + WORD_BITS - 1), unroll=1):
        scores = _scores(queries, keys, blocks, word, dtype)
        for i in cutlass.range_constexpr(16):
            inside = word * WORD_BITS + (lane & 3) * 2 + column_of(i) < blocks
            deviation = ptx.select(inside, scores[i] - pivots[row_of(i)], 0.0)
            rSums[row_of(i)] += deviation
            rSums[2 + row_of(i)] += deviation * deviation
    for row in cutlass.range_constexpr(2):
        shift = fragments.row_sum(rSums[row]) / Float32(blocks)
        rMoments[row] = pivots[row] + shift
        rMoments[2 + row] = ptx.fmax(
            fragments.row_sum(rSums[2 + row]) / Float32(blocks) - shift * shift, Float32(0)
        )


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
        scale: Float32,
        tau: Float32,
        exact_threshold: Boolean,
        sink_start: Int32,
        sink_stop: Int32,
        dense_sink_queries: Boolean,
        stream: CUstream,
    ) -> None:
        """counters[0] is left 0, for the attention kernel; the rest count each head's exact blocks."""
        batches, heads, blocks, _ = route.shape
        grid, block = summaries.grid_and_block(batches * heads * blocks, q.shape[3], self.pdl)
        summaries.summarize(q, k, v, q_mean, k_mean, v_mean, counters, self.dtype, self.pdl).launch(
            grid=grid,
            block=block,
            max_number_threads=(5 * summaries.SUMMARY_THREADS, 1, 1),  # registers for five narrow blocks
            min_blocks_per_mp=1,
            preferred_smem_carveout=0,
            stream=stream,
        )
        rule = Rule(scale * ptx.LOG2_E, tau, exact_threshold, sink_start, sink_stop, dense_sink_queries)
        self.launch(q_mean, k_mean, moments, route, counters, rule, stream)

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
        if blocks <= SHORT_BLOCKS:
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
                grid=(batches * heads, 1, 1),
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
        _, heads, blocks, words = gRoute.shape
        warp, lane = warp_index(), cute.arch.lane_idx()
        tile, part, _ = cute.arch.block_idx()
        sequence, tile = ptx.divide(tile, cute.ceil_div(blocks, _ROWS))
        batch, head = ptx.divide(sequence, heads)
        rows = [tile * _ROWS + warp * MMA_ROWS + (lane >> 2) + 8 * row for row in (0, 1)]
        means = [_floats(gQMean, batch, head, cutlass.min(block, blocks - 1)) for block in rows]
        shrunk = [shrink(fragments.row_max(ptx.magnitude(*row))) for row in means]
        means = [[x * factor for x in row] for row, factor in zip(means, shrunk, strict=True)]
        queries = _query_fragments(means, self.dtype)
        keys = memory.address(gKMean, batch, head)

        # The mean and the variance of each row's unscaled scores.
        rMoments = ptx.registers(4, Float32)
        if rule.exact_threshold:
            _score_moments(rMoments, queries, keys, blocks, self.dtype)
        else:
            _diagonal_moments(
                rMoments, means, _floats(gMoments, batch, head, 0), _floats(gMoments, batch, head, 1)
            )
        thresholds = [rule.threshold(rMoments[row], rMoments[2 + row], shrunk[row]) for row in (0, 1)]

        exact = Int32(0)
        for word in cutlass.range(part * span, cutlass.min(part * span + span, words), unroll=1):
            scores = _scores(queries, keys, blocks, word, self.dtype)
            for row in cutlass.range_constexpr(2):
                bits = _route_word(scores, row, thresholds[row], rows[row], word, rule)
                bits &= ptx.bits_below(blocks - word * WORD_BITS)
                writes = (rows[row] < blocks) & ((lane & 3) == 0)
                memory.store(memory.address(gRoute, batch, head, rows[row], word), [bits], when=writes)
                exact += ptx.select(writes, cute.arch.popc(bits), 0)
        exact = cute.arch.warp_redux_sync(exact, "add")
        if lane == 0:
            cute.arch.atomic_add(gCounters.iterator + 1 + sequence, Int64(exact))


def build(dtype: str, pdl: bool, head_dim: int = HEAD_DIM) -> signature.Build:
    batches, tokens, heads, blocks, words, counters = signature.sizes(6)
    return Router(dtype, pdl), (
        *(signature.rows(dtype, batches, tokens, heads, head_dim) for _ in "qkv"),
        *(signature.compact(kind, batches, heads, blocks, head_dim) for kind in ("fp32", dtype, dtype)),
        signature.compact("fp32", batches, heads, 2, head_dim),
        signature.compact("int32", batches, heads, blocks, words),
        signature.compact("int64", counters),
        Float32(0),
        Float32(0),
        Boolean(False),
        Int32(0),
        Int32(0),
        Boolean(False),
        signature.stream(),
    )
