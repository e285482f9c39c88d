"""Warp-level products on mma.sync, for every GPU from SM80 on.

Tiles in shared memory are the swizzled panels of `memory.swizzled`: 64 16-bit columns each.
"""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Float32, Int32

from .memory import load_matrices, store_matrices, swizzled
from .ptx import emit, read, type_name, write


def mma(acc: Sequence[Float32], a: Sequence[Int32], b: Sequence[Int32], dtype: str) -> list[Float32]:
    """acc[16 x 8] + a[16 x 16] b[16 x 8]."""
    name = type_name(dtype)
    text = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32"
        " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$0, $1, $2, $3};"
    )
    return emit(text, *a, *b, updates=acc)


def _square(tile: Int32, panel_bytes: int, row: Int32, chunk: Int32, down: int, across: int) -> Int32:
    """This lane's ldmatrix address in the 16 x 16 square at (`down`, `across`) of a tile."""
    return tile + (swizzled(row, chunk) ^ (across % 4 * 32)) + (across // 4 * panel_bytes + down * 16 * 128)


def load_a(tile: Int32, panel_bytes: int, steps: int) -> list[Int32]:
    """The A fragments of the 16 rows at `tile`, `steps` times 16 columns wide."""
    lane = cute.arch.lane_idx()
    squares = (_square(tile, panel_bytes, lane & 15, lane >> 4, 0, step) for step in range(steps))
    return [word for at in squares for word in load_matrices(at)]


def store_a(tile: Int32, words: Sequence[Int32]) -> None:
    """The inverse of `load_a`, within one panel."""
    lane = cute.arch.lane_idx()
    for step in range(len(words) // 4):
        store_matrices(_square(tile, 0, lane & 15, lane >> 4, 0, step), words[4 * step : 4 * step + 4])


def scores(rS: cute.Tensor, rQ: cute.Tensor, sK: Int32, panel_bytes: int, dtype: str) -> None:
    """rS = Q K^T for one warp's 16 rows."""
    lane = cute.arch.lane_idx()
    row, chunk = (lane & 7) + (lane >> 4 << 3), (lane >> 3) & 1
    q, acc = read(rQ), [Float32(0)] * cute.size(rS)
    for step in range(len(q) // 4):
        a = q[4 * step : 4 * step + 4]
        for keys in range(len(acc) // 8):
            b = load_matrices(_square(sK, panel_bytes, row, chunk, keys, step))
            _accumulate(acc, keys, a, b, dtype)
    write(rS, acc)


def values(rO: cute.Tensor, rP: cute.Tensor, sV: Int32, panel_bytes: int, dtype: str) -> None:
    """rO += P V for one warp's 16 rows."""
    lane = cute.arch.lane_idx()
    p, acc = read(rP), read(rO)
    for step in range(len(p) // 4):
        a = p[4 * step : 4 * step + 4]
        for columns in range(len(acc) // 8):
            b = load_matrices(_square(sV, panel_bytes, lane & 15, lane >> 4, step, columns), transposed=True)
            _accumulate(acc, columns, a, b, dtype)
    write(rO, acc)


def _accumulate(acc: list[Float32], square: int, a: list[Int32], b: list[Int32], dtype: str) -> None:
    for half in range(2):
        first = 8 * square + 4 * half
        acc[first : first + 4] = mma(acc[first : first + 4], a, b[2 * half : 2 * half + 2], dtype)
