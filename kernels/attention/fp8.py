"""An e4m3 cache under 16-bit queries. Both products run in fp16, which holds every code exactly.

The queries move to fp16 too, and a row that would not fit is scaled by a power of two. mma.sync widens its
fragments in registers, straight from the cache's bytes. For wgmma, other warps widen each tile in place.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common import memory, ptx
from ..common.hardware import (
    PANEL_COLUMNS,
    PANEL_ROW_BYTES,
    SWIZZLE_BYTES,
    SWIZZLE_ROWS,
    WARP_THREADS,
    thread_index,
)
from ..mma import fragments
from ..mma import sm80 as mma
from .formats import to_fp16

# bf16 exponents, biased. A row whose largest is in this range keeps 19 bits below it in fp16.
_FITTING, _SCALED_TO = (121, 142), 135


def _query_address(sQ: Int32, panel_bytes: int, row: Int32, column: Int32) -> Int32:
    return sQ + (column >> 6) * panel_bytes + memory.swizzled(row, (column >> 3) & 7) + (column & 7) * 2


def _power_of_two(exponent: Int32) -> Float32:
    return ((exponent + 127) << 23).bitcast(Float32)


@cute.jit
def _query_shift(sQ: Int32, panel_bytes: int, row: Int32, width: int, dtype: str) -> Int32:
    """The power of two to take out of one of this thread's rows. It is 0 for any usual query."""
    shift = Int32(0)
    if cutlass.const_expr(dtype == "bf16"):
        top = Float32(0)
        for column in cutlass.range(2 * fragments.lane_column(), width, 16, unroll=4):
            words = memory.load(_query_address(sQ, panel_bytes, row, column), 2)
            top = ptx.magnitude(top, *ptx.unpack(words, dtype))
        exponent = fragments.row_max(top).bitcast(Int32) >> 23
        fits = (exponent == 0) | ((exponent >= _FITTING[0]) & (exponent <= _FITTING[1]))
        shift = ptx.select(fits, 0, cutlass.max(exponent - _SCALED_TO, -126))
    return shift


@cute.jit
def _rewrite_query(
    sQ: Int32, panel_bytes: int, row: Int32, width: int, dtype: str, shift: Int32, permute: bool, when: Any
) -> None:
    mine, factor = fragments.lane_column(), _power_of_two(-shift)
    for first in cutlass.range(0, ptx.select(when, width, 0), 16, unroll=2):
        at = _query_address(sQ, panel_bytes, row, first + 2 * mine)
        words = ptx.pack([x * factor for x in ptx.unpack(memory.load(at, 2), dtype)], "fp16")
        if cutlass.const_expr(permute):
            cute.arch.sync_warp()
            memory.store(_query_address(sQ, panel_bytes, row, first + mine), words[:1])
            memory.store(_query_address(sQ, panel_bytes, row, first + mine + 8), words[1:])
        else:
            memory.store(at, words)


def convert_queries(
    sQ: Int32, panel_bytes: int, width: int, dtype: str, *, permute: bool, writes: Any = None
) -> list[Float32]:
    """Turn a warp's 16 rows into fp16, in place. Returns the factors that this thread's two rows lost.

    `permute` puts the columns in the order of `Fp8Tiles.keys`. Where the block's warps share the rows, one
    of them `writes`.
    """
    rows = fragments.thread_rows(Int32(0))
    shifts = [_query_shift(sQ, panel_bytes, row, width, dtype) for row in rows]
    sync = cute.arch.sync_warp if writes is None else cute.arch.sync_threads
    sync()
    for row, shift in zip(rows, shifts, strict=True):
        _rewrite_query(sQ, panel_bytes, row, width, dtype, shift, permute, True if writes is None else writes)
    sync()
    return [_power_of_two(shift) for shift in shifts]


def _shifted_to_fp16(word: Int32, selector: int) -> Int32:
    """Two sign-extended codes over 256, by moving their bits. Only the NaN code overflows times 36,000."""
    text = (
        "{ .reg .b32 t, c, z; mov.b32 c, 0x78657865; mov.b32 z, 0;"
        " mul.rn.f16x2 t, $1, c; fma.rn.f16x2 $0, t, z, $1; }"
    )
    return ptx.pure(text, Int32, (ptx.permute(word, 0, selector) << 7) & -0x407F4080)


class Fp8Tiles:
    """The B fragments of mma.sync from tiles of e4m3, which ldmatrix reads as if two codes were one value.

    A lane thus gets four adjacent columns of a key, and ends with four adjacent columns of the output.
    Without `native` conversions, the fragments are too small by `gain`.
    """

    element_bytes = 1

    def __init__(self, native: bool) -> None:
        self.native, self.gain = native, 1.0 if native else 256.0

    def _widen(self, word: Int32, *, alternate: bool = False) -> list[Int32]:
        """Bytes 0 and 1 and then 2 and 3, or if they `alternate`, 0 and 2 and then 1 and 3."""
        if self.native:
            return to_fp16(ptx.permute(word, 0, 0x3120) if alternate else word)
        return [_shifted_to_fp16(word, x) for x in ((0xA280, 0xB391) if alternate else (0x9180, 0xB3A2))]

    def keys(self, tile: Int32, panel_bytes: int) -> Callable[[int, int], list[Int32]]:
        codes = cache(lambda steps, n: mma.load_keys(tile, panel_bytes, steps, n))
        return lambda step, n: [x for word in codes(step // 2, n)[step % 2 :: 2] for x in self._widen(word)]

    def values(self, tile: Int32, panel_bytes: int) -> Callable[[int, int], list[Int32]]:
        codes = cache(lambda step, ns: mma.load_values(tile, panel_bytes, step, ns))

        def load(step: int, n: int) -> list[Int32]:
            first, second = (self._widen(x, alternate=True) for x in codes(step, n // 2)[2 * (n % 2) :][:2])
            return [first[0], second[0], first[1], second[1]]

        return load

    @staticmethod
    def put_in_order(rO: cute.Tensor) -> None:
        """Give the output of these fragments, for two rows, the usual layout of an accumulator."""
        lane, old = cute.arch.lane_idx() & 3, ptx.read(rO)
        for i in range(len(old)):
            # This register's column is with another lane, in its register `first` or the next.
            first, owner = i // 8 * 8 + i % 2 * 4 + (i & 2), (i & 4) // 2 + (lane >> 1)
            even, odd = (ptx.shuffle(old[first + j], owner, width=4) for j in (0, 1))
            rO[i] = ptx.select((lane & 1) == 0, even, odd)

    @staticmethod
    def store_row(values: list[Float32], at: Int64, dtype: str, *, when: Boolean, columns: Int32) -> None:
        """`epilogue.store_row` for the output of these fragments."""
        mine, size = 2 * fragments.lane_column(), 4 if dtype == "fp32" else 2
        for i in range(0, len(values), 4):
            words = ptx.pack_results([values[i + j] for j in (0, 2, 1, 3)], dtype)
            memory.store(at + Int64(mine * size) + 4 * i * size, words, when=when & (mine + 4 * i < columns))


def _widening_places(warps: int, halves: int, panel_bytes: int) -> list[Int32]:
    """Where a thread reads 16 codes of a panel that has one or both `halves`, and writes each eight of them.

    A warp reads whole rows. Eight lanes take half of two rows, whose swizzles keep them in different banks.
    """
    thread = thread_index() & warps * WARP_THREADS - 1
    pair, half, chunk = thread >> 2 + halves, thread >> 3 & halves - 1, thread & 3
    row = (pair >> 2) * SWIZZLE_ROWS + (pair & 3 ^ 5 * (thread >> 2 & 1))
    to = [half * panel_bytes + memory.swizzled(row, 2 * chunk + i) for i in (0, 1)]
    return [memory.swizzled(row, 4 * half + chunk), *to]


def widen_tile(tile: Int32, tile_keys: int, warps: int, width: int, lead: int) -> None:
    """Widen the bytes in every second panel, so that they fill all. Loads `lead` the stores by so many."""
    panels, panel_bytes, pieces = -(-width // PANEL_COLUMNS), tile_keys * PANEL_ROW_BYTES, []
    for first in range(0, panels, 2):
        halves = min(2, panels - first)
        places = [tile + x for x in _widening_places(warps, halves, panel_bytes)]
        offsets = range(0, panel_bytes, warps * SWIZZLE_BYTES // halves)
        pieces += [[at + (first * panel_bytes + offset) for at in places] for offset in offsets]
    loaded = [memory.load(source, 4) for source, *_ in pieces[:lead]]
    for i, (_, *targets) in enumerate(pieces):
        cute.arch.sync_warp()
        for j, to in enumerate(targets):
            memory.store(to, [x for word in loaded[i][2 * j :][:2] for x in to_fp16(word)])
        loaded += [memory.load(source, 4) for source, *_ in pieces[i + lead :][:1]]
