"""An e4m3 cache under 16-bit queries. Both products run in fp16, which holds every code exactly.

The queries move to fp16 too, and a row that would not fit is scaled by a power of two. mma.sync widens its
fragments in registers, straight from the cache's bytes. For wgmma, other warps widen each tile in place.
"""

from collections.abc import Callable
from functools import cache, reduce
from itertools import product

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
from ..common.typing import Index
from ..mma import fragments
from ..mma import sm80 as mma
from .formats import to_fp16

# bf16 exponents, biased. A row whose largest is in this range keeps 19 bits below it in fp16.
_FITTING, _SCALED_TO = (121, 142), 135


def _power_of_two(exponent: Int32) -> Float32:
    return ((exponent + 127) << 23).bitcast(Float32)


def _query_address(sQ: Int32, panel_bytes: int, row: Int32, first: Index, column: Int32) -> Int32:
    """Of a `column` among the 16 of a row from `first` on."""
    in_first_step = sQ + memory.swizzled(row, column >> 3) + (column & 7) * 2
    return (in_first_step ^ (first & PANEL_COLUMNS - 1) * 2) + (first >> 6) * panel_bytes


def _words_at(sQ: Int32, panel_bytes: int, row: Int32, first: Index) -> Int32:
    """Of this thread's four adjacent columns of those 16."""
    return _query_address(sQ, panel_bytes, row, first, 2 * fragments.lane_column())


def _larger(a: Int32, b: Int32) -> Int32:
    """Magnitudes of bf16, in pairs."""
    text = "{ .reg .b32 a, b; abs.bf16x2 a, $1; abs.bf16x2 b, $2; max.bf16x2 $0, a, b; }"
    return ptx.pure(text, Int32, a, b)


def _shift(tops: Int32) -> Int32:
    """The power of two to take out of a row, from this thread's `_larger`. It is 0 for any usual query."""
    exponent = fragments.row_max(ptx.magnitude(*ptx.unpack([tops], "bf16"))).bitcast(Int32) >> 23
    fits = (exponent == 0) | ((exponent >= _FITTING[0]) & (exponent <= _FITTING[1]))
    return ptx.select(fits, 0, cutlass.max(exponent - _SCALED_TO, -126))


def _shifted(words: list[Int32], shift: Int32) -> list[Int32]:
    return ptx.pack([x * _power_of_two(-shift) for x in ptx.unpack(words, "bf16")], "fp16")


@cute.jit
def _convert_row(sQ: Int32, panel_bytes: int, row: Int32, width: int) -> Float32:
    tops = Int32(0)
    for first in cutlass.range(0, width, 16, unroll=4):
        tops = reduce(_larger, memory.load(_words_at(sQ, panel_bytes, row, first), 2), tops)
    shift = _shift(tops)
    for first in cutlass.range(0, width, 16, unroll=4):
        at = _words_at(sQ, panel_bytes, row, first)
        memory.store(at, _shifted(memory.load(at, 2), shift))
    return _power_of_two(shift)


def convert_queries(sQ: Int32, panel_bytes: int, width: int, dtype: str) -> list[Float32]:
    """Turn a warp's 16 rows into fp16, in place. Returns the factors that this thread's two rows lost."""
    if dtype == "fp16":
        return [Float32(1)] * 2
    factors = [_convert_row(sQ, panel_bytes, row, width) for row in fragments.thread_rows(Int32(0))]
    cute.arch.sync_warp()
    return factors


def load_queries(
    sQ: Int32, panel_bytes: int, width: int, dtype: str
) -> tuple[list[list[Int32]], list[Float32]]:
    """Each step's fragment of a warp's 16 rows, in fp16 and in the order of `Fp8Tiles.keys`.

    Also returns the factors that this thread's two rows lost.
    """
    rows, factors = [], []
    for row in fragments.thread_rows(Int32(0)):
        places = [_words_at(sQ, panel_bytes, row, first) for first in range(0, width, 16)]
        words = [word for at in places for word in memory.load(at, 2)]
        shift = _shift(reduce(_larger, words)) if dtype == "bf16" else Int32(0)
        rows.append(_shifted(words, shift) if dtype == "bf16" else words)
        factors.append(_power_of_two(shift))
    return [[row[i + half] for half in (0, 1) for row in rows] for i in range(0, width // 8, 2)], factors


def store_queries(words: list[Int32], sQ: Int32, panel_bytes: int, step: int, *, when: Boolean) -> None:
    """Put one step's fragment where `mma.load_a` finds it."""
    places = product((0, 8), fragments.thread_rows(Int32(0)))
    for word, (half, row) in zip(words, places, strict=True):
        at = _query_address(sQ, panel_bytes, row, 16 * step, half + fragments.lane_column())
        memory.store(at, [word], when=when)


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
