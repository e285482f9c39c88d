"""Block means of q, k and v, and the moments of the key means.

`summarize` is one pass over the inputs, with no shared memory. A warp owns 64 channels of a block of
one head, and a thread 16 bytes of 16 rows, all in flight at once. Under an order it also copies them:
see `places`. `key_moments` gives each head one block
of 512 threads and 32 KiB.

The value summary is the mean, where the definition has the sum: the attention kernels add the log of
the block's length to its score, which weighs numerator and denominator at once and cannot overflow fp16.
"""

from functools import reduce
from operator import add

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..common import barriers, memory, ptx
from ..common.hardware import VECTOR_VALUES, WARP_THREADS, WORD_BYTES, thread_index
from ..common.typing import Index, SharedAddress, Word
from . import spread
from .blocks import BLOCK
from .places import Gather

SUMMARY_THREADS, WIDE_THREADS = 128, 512
# A mean adds these rows first, then the four such quads that lie 16 rows apart, and then those sums as a
# tree. The INT8 quantiser keeps that order, and so gets the same bits.
QUAD = (0, 1, 8, 9)
MOMENT_THREADS = 512
_MOMENT_BATCH = 8  # key means that a thread has in flight
MOMENT_SHARED_BYTES = (
    MOMENT_THREADS * 2 * VECTOR_VALUES * WORD_BYTES
)  # two sums of each of a thread's 8 channels
Dimensions = tuple[Index, int, int]


@cute.jit
def grid_and_block(
    blocks: Int32, head_dim: cutlass.Constexpr, pdl: cutlass.Constexpr
) -> tuple[Dimensions, Dimensions]:
    """Of `summarize`, for this many blocks of each tensor.

    Under PDL, the attention kernel starts early on any SM that is free. So a small call takes wide thread
    blocks, if they leave some SMs free and keep enough busy to draw the memory's bandwidth.
    """
    wide = cute.ceil_div(blocks, WIDE_THREADS // (head_dim // 2))
    count, threads = cute.ceil_div(blocks, SUMMARY_THREADS // (head_dim // 2)), SUMMARY_THREADS
    if (wide >= 12) & (wide <= 36) & pdl:
        count, threads = wide, WIDE_THREADS
    return (count, 3, 1), (threads, 1, 1)


def quad_sums(rows: list[list[Word]], dtype: str) -> list[Float32]:
    return [ptx.fsum(*column) for column in zip(*(ptx.unpack(row, dtype) for row in rows), strict=True)]


def block_mean(
    gX: cute.Tensor, gMean: cute.Tensor, gather: Gather | None, dtype: str, mean_dtype: str
) -> None:
    (batches, tokens, heads, head_dim), thread = gX.shape, thread_index()
    shift = head_dim.bit_length() - 2  # a block has a thread for every two channels
    index = cute.arch.block_idx()[0] * (cute.arch.block_dim()[0] >> shift) + (thread >> shift)
    rest, head = ptx.divide(index, heads)
    batch, block = ptx.divide(rest, gMean.shape[2])
    first, column = (thread >> 2) & 6, (thread & head_dim // 2 - WARP_THREADS) * 2 + (thread & 7) * 8
    count = ptx.select(batch < batches, cutlass.min(tokens - block * BLOCK, BLOCK), 0)
    place, step = block * BLOCK + first, memory.stride_bytes(gX, 1)
    rows = [start + i for start in range(0, BLOCK, 16) for i in QUAD]
    if gather is None:
        at = memory.address(gX, batch, place, head, column)
        words = [memory.load_once(at + i * step, when=first + i < count) for i in rows]
    else:
        found = gather.tokens(gX, cutlass.min(batch, batches - 1), head, [place + i for i in rows])
        at, to = memory.address(gX, batch, 0, head, column), gather.row(gX, batch, head, place) + column * 2
        words = [
            memory.load_once(at + Int64(token) * step, when=first + i < count)
            for i, token in zip(rows, found, strict=True)
        ]
        for i, row in zip(rows, words, strict=True):
            memory.store(to + i * head_dim * 2, row, when=first + i < count)
    quads = [words[i : i + len(QUAD)] for i in range(0, len(words), len(QUAD))]
    sums = [reduce(add, x) for x in zip(*(quad_sums(quad, dtype) for quad in quads), strict=True)]
    for distance in (8, 16):
        sums = [x + cute.arch.shuffle_sync_bfly(x, distance) for x in sums]
    mean = ptx.pack([value / Float32(count) for value in sums], mean_dtype)
    memory.store(memory.address(gMean, batch, head, block, column), mean, when=(first == 0) & (count > 0))


@cute.jit
def clear(gCounters: cute.Tensor) -> None:
    """The counters that later kernels add to."""
    counter = cute.arch.block_idx()[0] * cute.arch.block_dim()[0] + thread_index()
    if counter < gCounters.shape[0]:
        gCounters[counter] = Int64(0)


@cute.kernel
def summarize(
    gQ: cute.Tensor,
    gK: cute.Tensor,
    gV: cute.Tensor,
    gQMean: cute.Tensor,
    gKMean: cute.Tensor,
    gVMean: cute.Tensor,
    gCounters: cute.Tensor,
    gathers: tuple[Gather | None, ...],
    dtype: cutlass.Constexpr,
    pdl: cutlass.Constexpr,
) -> None:
    """Grid dimension y picks the tensor."""
    barriers.launch_dependents(pdl)
    which = cute.arch.block_idx()[1]
    if which == 0:
        block_mean(gV, gVMean, gathers[2], dtype, dtype)
    elif which == 1:
        block_mean(gK, gKMean, gathers[1], dtype, dtype)
    else:
        block_mean(gQ, gQMean, gathers[0], dtype, "fp32")
        clear(gCounters)


def _add_keys(
    rSum: cute.Tensor, keys: list[list[Word]], pivot: list[Float32], blocks: Int32, dtype: str
) -> None:
    """rSum has each channel's part of the mean, and then of the root mean square, about `pivot`."""
    _, root = spread.weights(blocks)
    for i, column in enumerate(zip(*(ptx.unpack(words, dtype) for words in keys), strict=True)):
        terms = [(x - pivot[i]) * root for x in column]
        rSum[i] += ptx.fsum(*terms) * root
        rSum[VECTOR_VALUES + i] = spread.length([rSum[VECTOR_VALUES + i], *terms])


@cute.kernel
def key_moments(
    gKMean: cute.Tensor, gMoments: cute.Tensor, dtype: cutlass.Constexpr, pdl: cutlass.Constexpr
) -> None:
    """gMoments[batch, head, 0 and 1] = the mean and the population standard deviation of the key means."""
    barriers.launch_dependents(pdl)
    barriers.wait_for_prior_grid(pdl)
    _, heads, blocks, head_dim = gKMean.shape
    rows, row_bytes = MOMENT_THREADS // (head_dim // VECTOR_VALUES), 2 * head_dim * WORD_BYTES
    thread = thread_index()
    batch, head = ptx.divide(cute.arch.block_idx()[0], heads)
    first, chunk = ptx.divide(thread, head_dim // VECTOR_VALUES)
    sSums = memory.shared_base()

    keys = memory.address(gKMean, batch, head, 0, chunk * VECTOR_VALUES)
    pivot, rSum = ptx.unpack(memory.load(keys, 4), dtype), ptx.registers(2 * VECTOR_VALUES, Float32, 0.0)
    for start in cutlass.range(first, blocks, rows * _MOMENT_BATCH, unroll=1):
        # Past the end, the pivot adds nothing.
        batch_of = [ptx.select(start + i * rows < blocks, start + i * rows, 0) for i in range(_MOMENT_BATCH)]
        _add_keys(rSum, [memory.load(keys + x * head_dim * 2, 4) for x in batch_of], pivot, blocks, dtype)
    sRow = sSums + first * row_bytes + chunk * (VECTOR_VALUES * WORD_BYTES)
    memory.store(sRow, ptx.read(rSum)[:VECTOR_VALUES])
    memory.store(sRow + head_dim * WORD_BYTES, ptx.read(rSum)[VECTOR_VALUES:])
    cute.arch.sync_threads()

    if thread < head_dim:
        shift = ptx.fsum(*_column(sSums + thread * WORD_BYTES, row_bytes))
        size = spread.length(_column(sSums + (head_dim + thread) * WORD_BYTES, row_bytes))
        gMoments[batch, head, 0, thread] = Float32(gKMean[batch, head, 0, thread]) + shift
        gMoments[batch, head, 1, thread] = spread.deviation(size, shift)


def _column(at: SharedAddress, row_bytes: int) -> list[Float32]:
    return [memory.load(at + x, kind=Float32)[0] for x in range(0, MOMENT_SHARED_BYTES, row_bytes)]
