"""The one pass over q, k and v: it writes their `records`, and takes their block means.

A block of four warps takes 64 tokens of one of them. A thread holds 16 channels of four tokens, all in flight
at once. Rows of Q and K are rotated by a Hadamard matrix, which keeps their products and spreads a large
channel over all the others. V is transposed through 8 KiB of shared memory, and the means meet in 8 KiB more.
"""

from functools import reduce
from operator import add
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ...common import memory, ptx
from ...mma.sm80 import pack_bytes
from .. import summaries
from ..blocks import BLOCK, HEAD_DIM, PANEL_BYTES
from . import records
from .channels import TINY
from .records import CENTRE, OFFSETS, RESIDUAL_BITS, SCALES, SECOND, SPREAD, TOP, VALUE_ZERO

THREADS = summaries.SUMMARY_THREADS
# Every 8 rows of V's tile lie 16 bytes further on, so that a warp's stores meet in no bank.
STORAGE = memory.SharedStorage(sums=16 * HEAD_DIM * 4, values=PANEL_BYTES + 8 * 16, tops=16)
_LIMIT = 127.0
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer
_Q, _K, _V = range(3)


def _tokens() -> list[Int32]:
    """This thread's four, which are adjacent in a record's order."""
    thread = cute.arch.thread_idx()[0]
    return [(thread >> 5) * 16 + (thread >> 2 & 6) + i for i in summaries.QUAD]


def _load_row(at: Int64, element_bytes: int, when: Any = None) -> list[Int32]:
    """This thread's channels: eight from each half."""
    at += (cute.arch.lane_idx() & 7) * 8 * element_bytes
    pieces = [half * 64 * element_bytes + i for half in (0, 1) for i in range(0, 8 * element_bytes, 16)]
    return [x for piece in pieces for x in memory.load(at + piece, 4, when=when)]


def _normalise(tile: list[list[Int32]], channels: Int64, dtype: str, centred: bool) -> list[list[Float32]]:
    centres, spreads = (
        ptx.unpack(_load_row(channels + which * HEAD_DIM * 4, 4), "fp32") for which in (CENTRE, SPREAD)
    )
    terms = list(zip(centres, map(cute.arch.rcp_approx, spreads), strict=True))
    return [
        [(x - c if centred else x) * f for x, (c, f) in zip(ptx.unpack(words, dtype), terms, strict=True)]
        for words in tile
    ]


def _rotate(row: list[Float32]) -> list[Float32]:
    """The fast Walsh-Hadamard transform: four rounds within a lane, and three across a row's eight."""
    for bit in (1, 2, 4, 8):
        row = [row[i ^ bit] - x if i & bit else x + row[i ^ bit] for i, x in enumerate(row)]
    for bit in (1, 2, 4):
        sign = ptx.select((cute.arch.lane_idx() & bit) == 0, 1.0, -1.0)
        row = [cute.math.fma(x, sign, cute.arch.shuffle_sync_bfly(x, bit)) for x in row]
    return row


def _to_codes(top: Float32) -> Float32:
    return _LIMIT * cute.arch.rcp_approx(ptx.fmax(top, Float32(TINY)))


def _store_codes(row: list[Float32], exists: Boolean, at: Int64) -> tuple[Float32, list[Int32]]:
    """Write a row of Q or K. Returns its scale, and the codes of what its rounding left out."""
    row = _rotate(row)
    top = cute.arch.warp_reduction(ptx.magnitude(*row), cute.arch.fmax, threads_in_group=8)
    factor = ptx.select(exists, _to_codes(top), 0.0)
    memory.store(at, pack_bytes(scaled := [x * factor for x in row], "s8"))
    codes = [ptx.pure("add.rn.f32 $0, $1, $2;", Float32, x, _ROUNDER) - _ROUNDER for x in scaled]
    rest = [(x - code) * 2.0**RESIDUAL_BITS for x, code in zip(scaled, codes, strict=True)]
    return ptx.select(exists, top * (1 / _LIMIT), 0.0), pack_bytes(rest, "s8")


def _store_rows(rows: list[list[Float32]], exist: list[Boolean], record: Int64, is_query: bool) -> None:
    """A code cannot be NaN, so the largest scale carries one to the result."""
    thread = cute.arch.thread_idx()[0]
    places = [record + memory.swizzled(token, thread & 7) for token in _tokens()]
    scales, rests = zip(*map(_store_codes, rows, exist, places), strict=True)
    top, terms, leads = _block_magnitude(list(scales)), record + (thread >> 3) * 16, (thread & 7) == 0
    if is_query:
        for at, rest in zip(places, rests, strict=True):
            memory.store(at + SECOND, rest, when=top > records.SHARP)
    else:
        scales = tuple(x * _to_codes(top) * (records.SHARE_GAIN / _LIMIT) for x in scales)
        memory.store(terms + OFFSETS, [records.offset_of(x) for x in scales], when=leads)
    memory.store(terms + SCALES, scales, when=leads)
    memory.store(record + TOP, [top, 0.0] if is_query else [top * records.TOP_GAIN], when=thread == 0)


def _magnitude(values: list[Float32]) -> Float32:
    """The largest absolute value, or NaN if there is one."""
    return reduce(lambda a, b: ptx.pure("max.NaN.f32 $0, $1, $2;", Float32, a, b), map(cute.math.abs, values))


def _block_magnitude(values: list[Float32]) -> Float32:
    """The same for the thread block. As integers, NaN's bits are above all others."""
    warps = cute.arch.warp_redux_sync(_magnitude(values).bitcast(Int32), "max")
    memory.store(
        STORAGE["tops"] + (cute.arch.thread_idx()[0] >> 5) * 4, [warps], when=cute.arch.lane_idx() == 0
    )
    cute.arch.sync_threads()
    return reduce(cutlass.max, memory.load(STORAGE["tops"], 4)).bitcast(Float32)


def _store_values(rows: list[list[Float32]], exist: list[Boolean], record: Int64) -> None:
    thread = cute.arch.thread_idx()[0]
    tops = [ptx.select(exists, _magnitude(row), 0.0) for row, exists in zip(rows, exist, strict=True)]
    top = _block_magnitude(tops)
    factor, mine = _to_codes(top), STORAGE["values"] + (thread & 7) * (1024 + 16) + (thread >> 1 & 12)
    for i, channel in enumerate(zip(*rows, strict=True)):
        word = pack_bytes([cute.math.fma(x, factor, Float32(VALUE_ZERO)) for x in channel], "u8")
        memory.store(mine + memory.swizzled(i % 8, i // 8 * 4 + (thread >> 5)), word)
    cute.arch.sync_threads()
    for at in (first + thread * 16 for first in range(0, PANEL_BYTES, 16 * THREADS)):
        memory.store(record + SECOND + at, memory.load(STORAGE["values"] + at + (at >> 10) * 16, 4))
    memory.store(record + TOP + 4, [top * (1 / _LIMIT)], when=thread == 0)


def _share_sums(tile: list[list[Int32]], dtype: str) -> None:
    thread, sums = cute.arch.thread_idx()[0], summaries.quad_sums(tile, dtype)
    for half in (0, 1):
        at = STORAGE["sums"] + ((thread >> 3) * HEAD_DIM + half * 64 + (thread & 7) * 8) * 4
        memory.store(at, sums[8 * half :][:8])


@cute.jit
def _store_mean(at: Int64, count: Int32, dtype: cutlass.Constexpr) -> None:
    """Once the block has met. A thread takes two channels."""
    thread = cute.arch.thread_idx()[0]
    if thread < HEAD_DIM // 2:
        quads = [memory.load(STORAGE["sums"] + i * HEAD_DIM * 4 + thread * 8, 2, Float32) for i in range(16)]
        sums = [ptx.fsum(*[reduce(add, x[i::4]) for i in range(4)]) for x in zip(*quads, strict=True)]
        words = ptx.pack([x / Float32(count) for x in sums], dtype)
        memory.store(at + thread * 4 * len(words), words)


def _quantize(
    which: int, gX: Any, gMean: Any, gRecords: Any, gChannels: Any, first: Int32, dtype: str
) -> None:
    """A tile of gX, whose records start at number `first`."""
    rest, head = ptx.divide(cute.arch.block_idx()[0], gX.shape[2])
    batch, block = ptx.divide(rest, cute.ceil_div(gX.shape[1], BLOCK))
    tokens = [block * BLOCK + token for token in _tokens()]
    exist = [token < gX.shape[1] for token in tokens]
    tile = [_load_row(memory.address(gX, batch, x, head), 2, on) for x, on in zip(tokens, exist, strict=True)]
    rows = _normalise(tile, memory.address(gChannels, batch, head, which), dtype, centred=which != _Q)
    if gMean is not None:
        _share_sums(tile, dtype)
    record = memory.address(gRecords, batch, head, first + block)
    if which == _V:
        _store_values(rows, exist, record)
    else:
        _store_rows(rows, exist, record, which == _Q)
    if gMean is not None:
        count = cutlass.min(gX.shape[1] - block * BLOCK, BLOCK)
        _store_mean(memory.address(gMean, batch, head, block), count, "fp32" if which == _Q else dtype)


@cute.kernel
def of_tokens(
    inputs: Any, means: Any, gRecords: Any, gChannels: Any, gCounters: Any, dtype: cutlass.Constexpr
) -> None:
    """Grid dimension y picks the tensor."""
    which, blocks = cute.arch.block_idx()[1], means[0].shape[2]
    if which == _Q:
        _quantize(_Q, inputs[_Q], means[_Q], gRecords, gChannels, Int32(0), dtype)
        summaries.clear(gCounters)
    elif which == _K:
        _quantize(_K, inputs[_K], means[_K], gRecords, gChannels, blocks, dtype)
    else:
        _quantize(_V, inputs[_V], means[_V], gRecords, gChannels, blocks, dtype)


@cute.kernel
def of_means(means: Any, gRecords: Any, gChannels: Any, dtype: cutlass.Constexpr) -> None:
    """The same for the means of K and of V."""
    gK, gV = (cute.make_tensor(x.iterator, cute.select(x.layout, mode=[0, 2, 1, 3])) for x in means)
    if cute.arch.block_idx()[1] == 0:
        _quantize(_K, gK, None, gRecords, gChannels, 2 * gK.shape[1], dtype)
    else:
        _quantize(_V, gV, None, gRecords, gChannels, 2 * gK.shape[1], dtype)
