"""The one pass over q, k and v: it takes their block means, and writes the `records` of q and k.

A block of four warps takes 64 tokens of q or k. A thread holds 16 channels of four tokens, all in flight at
once. It rotates them by a Hadamard matrix, which keeps the rows' products and spreads a large channel over
the 16. The means meet in 8 KiB of shared memory. V needs only `summaries`.
"""

from functools import reduce
from operator import add

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ...common import barriers, memory, ptx
from ...common.hardware import MMA_ROWS, VECTOR_BYTES, WARP_THREADS, WORD_BYTES, thread_index, warp_index
from ...common.typing import Condition, GlobalAddress, Word
from ...mma.sm80 import pack_codes
from .. import summaries
from ..blocks import BLOCK, HEAD_DIM
from ..places import Gather
from . import channels, records
from .channels import CENTRE, FACTOR
from .records import KEYS, QUERIES

THREADS = summaries.SUMMARY_THREADS
_ROW_LANES = 8  # hold a row between them
_QUADS = THREADS // _ROW_LANES
_HALF = HEAD_DIM // 2
STORAGE = memory.SharedStorage(
    sums=_QUADS * HEAD_DIM * WORD_BYTES, sizes=THREADS // WARP_THREADS * VECTOR_BYTES
)
_LARGEST_CODE = 127.0

Row = list[Float32]  # a thread's 16 channels


def _quad() -> Int32:
    return thread_index() >> 3


def _row_lane() -> Int32:
    return thread_index() & (_ROW_LANES - 1)


def _tokens() -> list[Int32]:
    """This thread's four, whose offsets are adjacent in a record."""
    return [warp_index() * MMA_ROWS + (_quad() & 3) * 2 + i for i in summaries.QUAD]


def _load_row(at: GlobalAddress, element_bytes: int, when: Condition | None = None) -> list[Word]:
    """This thread's channels: eight from each half."""
    at += _row_lane() * 8 * element_bytes
    pieces = [
        half * element_bytes + i for half in (0, _HALF) for i in range(0, 8 * element_bytes, VECTOR_BYTES)
    ]
    return [x for piece in pieces for x in memory.load(at + piece, 4, when=when)]


def _dot(a: Row, b: Row) -> Float32:
    total = reduce(lambda total, pair: cute.math.fma(*pair, total), zip(a, b, strict=True), Float32(0))
    return cute.arch.warp_reduction_sum(total, threads_in_group=_ROW_LANES)


def _even_out(tile: list[Row], at: GlobalAddress, run: int) -> tuple[list[Row], list[Float32]]:
    """The rows under their `channels`, and their offsets. The queries' include the centres' product."""
    factors, centre, other = (
        ptx.unpack(_load_row(channels.row(at, *which), WORD_BYTES), "fp32")
        for which in ((run, FACTOR), (run, CENTRE), (KEYS if run == QUERIES else QUERIES, CENTRE))
    )
    rows = [[cute.math.fma(x, f, -c) for x, f, c in zip(row, factors, centre, strict=True)] for row in tile]
    common = _dot(centre, other) if run == QUERIES else 0.0
    return rows, [(_dot(row, other) + common) * channels.ROTATED for row in rows]


def _rotate(row: Row) -> Row:
    """The fast Walsh-Hadamard transform."""
    for bit in (1, 2, 4, 8):
        row = [row[i ^ bit] - x if i & bit else x + row[i ^ bit] for i, x in enumerate(row)]
    return row


def _block_magnitudes(*groups: list[Float32]) -> list[Float32]:
    """The largest magnitude in the thread block of each of three groups of values, or NaN if it has one."""
    # As integers, NaN's bits are above all others.
    bits = [reduce(cutlass.max, (cute.math.abs(x).bitcast(Int32) for x in group)) for group in groups]
    of_warp = [cute.arch.warp_redux_sync(x, "max") for x in bits]
    memory.store(
        STORAGE["sizes"] + warp_index() * VECTOR_BYTES, [*of_warp, 0], when=cute.arch.lane_idx() == 0
    )
    cute.arch.sync_threads()
    warps = [memory.load(STORAGE["sizes"] + i * VECTOR_BYTES, 4)[:3] for i in range(THREADS // WARP_THREADS)]
    return [reduce(cutlass.max, column).bitcast(Float32) for column in zip(*warps, strict=True)]


def _store_record(rows: list[Row], offsets: list[Float32], record: GlobalAddress) -> None:
    """A block that is not finite gets such a norm, so that `pairs` leaves its codes unused."""
    rows = [_rotate(row) for row in rows]
    tops, squares = [ptx.magnitude(*row) for row in rows], [_dot(row, row) for row in rows]
    top, square, offset = _block_magnitudes(tops, squares, offsets)
    step = ptx.fmax(top, Float32(channels.TINY)) * (1 / _LARGEST_CODE)
    per_step = cute.arch.rcp_approx(step)
    for token, row in zip(_tokens(), rows, strict=True):
        memory.store(record + memory.swizzled(token, _row_lane()), pack_codes([x * per_step for x in row]))
    # Queries apply their offsets even if they then take no rounded step.
    offsets = [ptx.select(offset <= records.LARGEST_OFFSET, x, 0.0) for x in offsets]
    memory.store(record + records.OFFSETS + _quad() * VECTOR_BYTES, offsets, when=_row_lane() == 0)
    memory.store(record + records.SIZES, [step, per_step, ptx.sqrt(square), offset], when=thread_index() == 0)


def _share_sums(tile: list[list[Word]], dtype: str) -> None:
    sums, mine = summaries.quad_sums(tile, dtype), _quad() * HEAD_DIM + _row_lane() * 8
    memory.store(STORAGE["sums"] + mine * WORD_BYTES, sums[:8])
    memory.store(STORAGE["sums"] + (mine + _HALF) * WORD_BYTES, sums[8:])


@cute.jit
def _store_mean(at: GlobalAddress, count: Int32, when: Condition, dtype: cutlass.Constexpr) -> None:
    """Once the block has met. A thread takes two channels."""
    thread = thread_index()
    if (thread < _HALF) & when:
        mine = STORAGE["sums"] + thread * 2 * WORD_BYTES
        quads = [memory.load(mine + i * HEAD_DIM * WORD_BYTES, 2, Float32) for i in range(_QUADS)]
        sums = [ptx.fsum(*[reduce(add, x[i::4]) for i in range(4)]) for x in zip(*quads, strict=True)]
        words = ptx.pack([x / Float32(count) for x in sums], dtype)
        memory.store(at + thread * WORD_BYTES * len(words), words)


def _load_tile(
    gX: cute.Tensor, gather: Gather | None, batch: Int32, head: Int32, block: Int32, copies: Condition
) -> list[list[Word]]:
    length, places = gX.shape[1], [block * BLOCK + token for token in _tokens()]
    if gather is None:
        return [_load_row(memory.address(gX, batch, x, head), 2, x < length) for x in places]
    tokens = gather.tokens(gX, batch, head, places)
    pairs = zip(tokens, places, strict=True)
    tile = [_load_row(memory.address(gX, batch, token, head), 2, x < length) for token, x in pairs]
    for place, words in zip(places, tile, strict=True):
        to = gather.row(gX, batch, head, place) + _row_lane() * VECTOR_BYTES
        memory.store(to, words[:4], when=copies & (place < length))
        memory.store(to + _HALF * 2, words[4:], when=copies & (place < length))
    return tile


def _quantize(
    run: int,
    gX: cute.Tensor,
    gMean: cute.Tensor,
    gRecords: cute.Tensor,
    gather: Gather | None,
    dtype: str,
    pdl: bool,
) -> None:
    """Keys are rounded for each query head, by its channels. A group's first head writes what they share."""
    rest, head = ptx.divide(cute.arch.block_idx()[0], gRecords.shape[1])
    batch, block = ptx.divide(rest, gMean.shape[2])
    own, member = (
        (head, 0) if run == QUERIES else ptx.divide(head, ptx.divide(gRecords.shape[1], gX.shape[2])[0])
    )
    tile = _load_tile(gX, gather, batch, own, block, member == 0)
    barriers.wait_for_prior_grid(pdl)
    at = records.locate(gRecords, batch, head, records.CHANNELS)
    _share_sums(tile, dtype)
    rows, offsets = _even_out([ptx.unpack(words, dtype) for words in tile], at, run)
    _store_record(rows, offsets, records.locate(gRecords, batch, head, run, block))
    count, mean = cutlass.min(gX.shape[1] - block * BLOCK, BLOCK), memory.address(gMean, batch, own, block)
    _store_mean(mean, count, member == 0, "fp32" if run == QUERIES else dtype)


@cute.kernel
def quantize(
    inputs: tuple[cute.Tensor, ...],
    means: tuple[cute.Tensor, ...],
    gRecords: cute.Tensor,
    gCounters: cute.Tensor,
    gathers: tuple[Gather | None, ...],
    dtype: cutlass.Constexpr,
    pdl: cutlass.Constexpr,
) -> None:
    """Grid dimension y picks the tensor. V is first, since it need not wait for the channels."""
    barriers.launch_dependents(pdl)
    (gQ, gK, gV), (gQMean, gKMean, gVMean), which = inputs, means, cute.arch.block_idx()[1]
    if which == 0:
        if 2 * cute.arch.block_idx()[0] < cute.arch.grid_dim()[0]:  # these take two blocks each
            summaries.block_mean(gV, gVMean, gathers[2], dtype, dtype)
    elif which == 1:
        if cute.arch.block_idx()[0] < gQMean.shape[0] * gQMean.shape[1] * gQMean.shape[2]:
            _quantize(QUERIES, gQ, gQMean, gRecords, gathers[0], dtype, pdl)
            summaries.clear(gCounters)
    else:
        _quantize(KEYS, gK, gKMean, gRecords, gathers[1], dtype, pdl)
