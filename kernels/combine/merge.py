"""Merging normalised partial results by their log-sum-exp: the device code of every split-KV operator.

A thread owns 16 bytes of one row and streams them from each split, several loads at a time, with a
running maximum. Weights and partials load together, so a merge is one trip to memory per batch.
Where rows are too few to fill the GPU, `ways` threads share the splits of the same 16 bytes and meet
in shared memory.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..attention.softmax import LOWEST
from ..common import memory, ptx
from ..common.signature import element_bytes

THREADS = 128
BATCH = 8  # 16-byte loads in flight in each thread
VECTOR_STEP = 256  # bytes between the vectors of a thread that owns several
MAX_WAYS_LOG2 = 4  # leaves 8 adjacent threads, a 128-byte line, on each split
_RECORD_BYTES = 48  # a thread's maximum and total, padding, and up to 8 sums
SHARED_BYTES = THREADS * _RECORD_BYTES


def columns_per_thread(dtype: str) -> int:
    return 16 // element_bytes(dtype)


@dataclass(frozen=True)
class Splits:
    """Where one thread's inputs are: byte addresses in split 0, and the steps to the next split."""

    partial: Int64
    partial_step: Int64
    lse: Int64
    lse_step: Int64
    count: Int32
    # Partials may be stored scaled. Each vector's factor is then a float here, 4 lse_step between splits.
    gains: Int64 | None = None


def _fold(state: cute.Tensor, tops: list[Any], terms: list[list[Any]], gains: Any = None) -> None:
    """Add terms, each [weight, sums...] relative to its top, to `state`: [maximum, total weight, sums...].

    A term's `gains`, if any, multiply equal runs of its sums.
    """
    old = ptx.read(state)
    top = ptx.fmax(old[0], *tops)
    keep = ptx.exp2((old[0] - top) * ptx.LOG2_E)
    total, *sums = (value * keep for value in old[1:])
    for i, (term_total, *values) in enumerate(terms):
        weight = ptx.exp2((tops[i] - top) * ptx.LOG2_E)
        weights = [weight * gain for gain in gains[i]] if gains else [weight]
        total = cute.math.fma(weight, term_total, total)
        sums = [
            cute.math.fma(weights[j * len(weights) // len(sums)], x, sums[j]) for j, x in enumerate(values)
        ]
    ptx.write(state, [top, total, *sums])


def _fold_splits(
    state: cute.Tensor, splits: Splits, first: Int32, ways: Int32, dtype: str, vectors: int
) -> None:
    lses, partials, gains = [], [], []
    lse_offset, partial = Int64(first) * splits.lse_step, splits.partial + Int64(first) * splits.partial_step
    for i in range(BATCH // vectors):
        live = first + i * ways < splits.count
        lses += memory.load(splits.lse + lse_offset, kind=Float32, when=live, otherwise=-ptx.INF)
        partials.append(
            [x for v in range(vectors) for x in memory.load_once(partial + v * VECTOR_STEP, when=live)]
        )
        if splits.gains is not None:
            gains.append(memory.load(splits.gains + 4 * lse_offset, vectors, Float32, when=live))
        lse_offset = memory.advance(lse_offset, Int64(ways) * splits.lse_step)
        partial = memory.advance(partial, Int64(ways) * splits.partial_step)
    if not gains:
        # A caller's empty split has an LSE of -inf, or MLA's +inf. A zero weight would not remove its NaNs.
        lses = [ptx.select(lse == ptx.INF, -ptx.INF, lse) for lse in lses]
        partials = [
            [ptx.select(lse == -ptx.INF, 0, word) for word in words]
            for lse, words in zip(lses, partials, strict=True)
        ]
    _fold(state, lses, [[Float32(1), *ptx.unpack(words, dtype)] for words in partials], gains)


def _fold_record(state: cute.Tensor, record: Int32) -> None:
    top, total = memory.load(record, 2, Float32)
    offsets = range(16, 16 + 4 * (cute.size(state) - 2), 16)
    _fold(
        state, [top], [[total, *(x for offset in offsets for x in memory.load(record + offset, 4, Float32))]]
    )


@cute.jit
def _join_ways(state: cute.Tensor, way: Int32, ways_log2: Int32) -> None:
    ways = 1 << ways_log2
    if ways > 1:
        record = memory.shared_base() + cute.arch.thread_idx()[0] * _RECORD_BYTES
        memory.store(record, ptx.read(state)[:2])
        memory.store(record + 16, ptx.read(state)[2:])
        cute.arch.sync_threads()
        if way == 0:
            for other in cutlass.range(1, ways, unroll=4):
                _fold_record(state, record + other * (SHARED_BYTES >> ways_log2))
        cute.arch.sync_threads()  # the block may merge again


def locate(block: Int32, ways_log2: Any) -> tuple[Int32, Int32]:
    """This thread's 16-byte item, counted over the blocks, and its way."""
    thread, items = cute.arch.thread_idx()[0], THREADS >> ways_log2
    return block * items + (thread & (items - 1)), ptx.divide(thread, items)[0]


@cute.jit
def merge(
    splits: Splits,
    way: Int32,
    ways_log2: Any,
    dtype: str,
    vectors: cutlass.Constexpr = 1,
    more: tuple[Splits, ...] = (),
) -> tuple[list[Float32], Float32]:
    """The merged values and LSE, valid in way 0. Every thread of the block calls this.

    With few splits, a thread may own 2 or 4 `vectors` to keep as many loads in flight; it then has one way.
    `more` are further splits of the same row, which lie elsewhere.
    """
    ways = 1 << ways_log2
    state = ptx.registers(2 + vectors * columns_per_thread(dtype), Float32, 0.0)
    state[0] = Float32(LOWEST)
    for i in cutlass.range_constexpr(1 + len(more)):
        some = (splits, *more)[i]
        for first in cutlass.range(way, some.count, ways * (BATCH // vectors), unroll=1):
            _fold_splits(state, some, first, ways, dtype, vectors)

    if cutlass.const_expr(vectors == 1):
        _join_ways(state, way, ways_log2)
    top, total, *sums = ptx.read(state)
    inverse = ptx.select(total == 0.0, 0.0, cute.arch.rcp_approx(total))
    return [value * inverse for value in sums], cute.math.fma(ptx.log2(total), ptx.LN_2, top)


@cute.jit
def choose_ways_log2(items: Int32, splits: Int32) -> Int32:
    """Share splits among threads while that saves a trip to memory and the GPU has idle threads."""
    ways_log2 = Int32(0)
    for step in cutlass.range_constexpr(MAX_WAYS_LOG2):
        ways_log2 += Int32((splits > BATCH << step) & (items < 65536 >> step))
    return ways_log2
