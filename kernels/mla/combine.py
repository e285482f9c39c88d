"""The second launch of a decode: combining the partial results of the requests that were split.

Every cut between two parts brings one thread block for each 16 rows to the request that crosses it.
A request in n splits thus has n - 1 times the blocks for n times the bytes, however skewed the batch,
and the whole grid is resident at once. A request in fixed splits has one cut, which grid dimension z repeats.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..combine import merge
from ..common import barriers, memory, ptx
from ..common.hardware import VECTOR_BYTES, VECTOR_VALUES, WORD_BYTES, thread_index
from .results import CUT_BYTES, CUT_WORDS, GROUP_BYTES, ROW_BYTES, Results
from .rows import Queries, Row
from .scheduler import Split

ROWS_PER_CUT = 16
_ROW_VECTORS = ROW_BYTES // VECTOR_BYTES
_GROUP_VECTORS = GROUP_BYTES // VECTOR_BYTES
_GROUP_VECTORS_LOG2 = _GROUP_VECTORS.bit_length() - 1
_SPLITS_PER_WAY = 2 * merge.BATCH  # with fewer, a request would need more blocks than its cuts bring


def _locate(
    queries: Queries, results: Results, request: Int32, item: Int32, vectors: int
) -> tuple[Row, Int32, Int64]:
    """An item's row, its first group of columns, and its offset in the row."""
    index, thread = ptx.divide(item, _ROW_VECTORS // vectors)
    kv_head, within = queries.rows.divide(index)
    row = queries.row(request, kv_head, ptx.select(index < results.rows, within, queries.rows.value))
    group = (thread >> _GROUP_VECTORS_LOG2) * vectors
    return row, group, Int64(group * merge.VECTOR_STEP + (thread & (_GROUP_VECTORS - 1)) * VECTOR_BYTES)


@cute.jit
def _merge_rows(
    queries: Queries, results: Results, split: Split, first: Int32, ways_log2: Int32, vectors: int, dtype: str
) -> None:
    row_threads = _ROW_VECTORS // vectors
    needed = (results.rows * row_threads - 1) // (merge.THREADS >> ways_log2) + 1
    helpers = ptx.select(results.division.even, split.count - 1, cute.arch.grid_dim()[2])
    for block in cutlass.range(first, needed, helpers * cute.arch.grid_dim()[0], unroll=1):
        item, way = merge.locate(block, ways_log2)
        row, group, offset = _locate(queries, results, split.request, item, vectors)
        partial = results.partial_row(split.first_slot, row)
        splits = merge.Splits(
            results.row_address(partial, whole=False) + offset,
            Int64(results.rows) * ROW_BYTES,
            results.partial_lse(partial),
            Int64(results.rows) * WORD_BYTES,
            ptx.select(row.inside, split.count, 0),
            results.gain(partial, group),
        )
        values, lse = merge.merge(splits, way, ways_log2, "fp16", vectors)
        # Worked out again, behind a shuffle that the compiler cannot see through, or it would be spilled.
        row, _, offset = _locate(
            queries, results, split.request, ptx.shuffle(item, cute.arch.lane_idx()), vectors
        )
        factor = results.store_lse(row, lse, None, writes=(way == 0) & (offset == 0))
        at = results.row_address(results.out_row(row), whole=True) + offset
        for v in cutlass.range_constexpr(vectors):
            vector = values[v * VECTOR_VALUES :][:VECTOR_VALUES]
            words = ptx.pack_results([value * factor for value in vector], dtype)
            memory.store(at + v * merge.VECTOR_STEP, words, when=row.inside & (way == 0))


@cute.jit
def _merge_max_logits(queries: Queries, results: Results, split: Split) -> None:
    """Of this block's rows, whose threads share their splits."""
    ways = merge.THREADS // ROWS_PER_CUT
    index, way = ptx.divide(thread_index(), ways)
    row = queries.row(split.request, Int32(0), cute.arch.block_idx()[0] * ROWS_PER_CUT + index)
    top = Float32(-ptx.INF)
    for first in cutlass.range(way, split.count, ways * merge.BATCH, unroll=1):
        for i in cutlass.range_constexpr(0, ways * merge.BATCH, ways):
            partial = results.partial_row(split.first_slot + first + i, row)
            at, live = results.partial_max_logit(partial), row.inside & (first + i < split.count)
            top = ptx.fmax(top, *memory.load(at, kind=Float32, when=live, otherwise=-ptx.INF))
    top = cute.arch.warp_reduction(top, cute.arch.fmax, threads_in_group=ways)
    memory.store(results.max_logit(row), [top], when=row.inside & (way == 0))


@cute.kernel
def combine_splits(
    queries: Queries, results: Results, dtype: cutlass.Constexpr, pdl: cutlass.Constexpr
) -> None:
    # The sinks are needed last, and no other kernel has read them. This covers 128 heads.
    has_sink = (results.sinks != 0) & (thread_index() < queries.group.value)
    memory.prefetch(results.sinks + Int64(thread_index() * WORD_BYTES), when=has_sink)
    barriers.wait_for_prior_grid(pdl)
    block, cut, repeat = cute.arch.block_idx()
    request, place, count, first_slot = memory.load(results.cuts + Int64(cut * CUT_BYTES), CUT_WORDS)
    split = Split(request, Int32(0), Int32(0), place, count, first_slot)
    block += (place + repeat) * cute.arch.grid_dim()[0]
    if cutlass.const_expr(results.gMaxLogits is not None):
        if place == count - 2:  # the request's last cut has the least else to do
            _merge_max_logits(queries, results, split)
    if count > 4:
        ways_log2 = Int32(0)
        for step in cutlass.range_constexpr(merge.MAX_WAYS_LOG2):
            ways_log2 += Int32(count > _SPLITS_PER_WAY << step)
        _merge_rows(queries, results, split, block, ways_log2, 1, dtype)
    elif count > 2:
        _merge_rows(queries, results, split, block, Int32(0), 2, dtype)
    elif count == 2:
        _merge_rows(queries, results, split, block, Int32(0), 4, dtype)
