"""Warp-level products on mma.sync, for every GPU from SM80 on.

Tiles in shared memory are swizzled panels of 64 16-bit columns. A warp owns one or two tiles of 16 rows;
with two, each B fragment that it loads feeds twice the products.
"""

from collections.abc import Callable, Sequence

import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common.hardware import MMA_ROWS, PANEL_ROW_BYTES, PANEL_STEPS, STEP_BYTES
from ..common.memory import load_matrices, store_matrices, swizzled
from ..common.ptx import TYPE_NAMES, emit, pack, pure, read, write
from ..common.typing import Index, Register, SharedAddress, Word

CODES = "s8"  # their products take 32 terms a step, and sum them in Int32


def mma(acc: Sequence[Register], a: Sequence[Word], b: Sequence[Word], dtype: str) -> list[Register]:
    """acc[16 x 8] + a[16 x 32 bytes] b[32 bytes x 8]."""
    terms, total, name = (32, "s32", dtype) if dtype == CODES else (16, "f32", TYPE_NAMES[dtype])
    text = (
        f"mma.sync.aligned.m16n8k{terms}.row.col.{total}.{name}.{name}.{total}"
        " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$0, $1, $2, $3};"
    )
    return emit(text, *a, *b, updates=acc)


def pack_codes(values: Sequence[Float32]) -> list[Word]:
    """Round to CODES, with saturation. The assembler makes one instruction of each pair."""
    rounded = " ".join(f"cvt.rni.s32.f32 {name}, ${i};" for i, name in enumerate("abcd", 1))
    packs = f"cvt.pack.sat.{CODES}.s32.b32"
    text = f"{{ .reg .b32 a, b, c, d; {rounded} {packs} c, d, c, 0; {packs} $0, b, a, c; }}"
    return [pure(text, Int32, *values[i : i + 4]) for i in range(0, len(values), 4)]


def _square(
    tile: SharedAddress, panel_bytes: int, row: Int32, chunk: Int32, down: int, across: int
) -> SharedAddress:
    """This lane's ldmatrix address in the 16 x 16 square at (`down`, `across`) of a tile."""
    panel, step = divmod(across, PANEL_STEPS)
    in_first_square = (tile + swizzled(row, chunk)) ^ (step * STEP_BYTES)
    return in_first_square + (panel * panel_bytes + down * MMA_ROWS * PANEL_ROW_BYTES)


def load_a(tile: SharedAddress, panel_bytes: int, steps: Sequence[int], row_tiles: int = 1) -> list[Word]:
    """The A fragments of the rows from `tile`, for these steps of 16 columns."""
    lane = cute.arch.lane_idx()
    squares = [(down, step) for step in steps for down in range(row_tiles)]
    return [x for at in squares for x in load_matrices(_square(tile, panel_bytes, lane & 15, lane >> 4, *at))]


def store_a(tile: SharedAddress, words: Sequence[Word]) -> None:
    """The inverse of `load_a`, for 16 rows within one panel."""
    lane = cute.arch.lane_idx()
    for step in range(len(words) // 4):
        store_matrices(_square(tile, 0, lane & 15, lane >> 4, 0, step), words[4 * step : 4 * step + 4])


def load_keys(tile: SharedAddress, panel_bytes: int, step: int, keys: int, skip: Index = 0) -> list[Word]:
    """The B fragments of the `keys`-th 16 keys, for a step of 16 columns, or `skip` more in its panel."""
    lane = cute.arch.lane_idx()
    return load_matrices(
        _square(tile, panel_bytes, (lane & 7) + (lane >> 4 << 3), 2 * skip + ((lane >> 3) & 1), keys, step)
    )


def load_values(tile: SharedAddress, panel_bytes: int, step: int, columns: int) -> list[Word]:
    """The B fragments of the `columns`-th 16 columns, for a step of 16 keys."""
    lane = cute.arch.lane_idx()
    return load_matrices(_square(tile, panel_bytes, lane & 15, lane >> 4, step, columns), transposed=True)


def product(
    acc: list[Float32],
    a: Callable[[int], list[Word]],
    b: Callable[[int, int], list[Word]],
    steps: int,
    dtype: str,
    meanwhile: Callable[[], None] = lambda: None,
) -> list[Float32]:
    """acc + A B. `a(step)` gives four words for each tile of rows, and `b(step, n)` for 16 columns of acc.

    What `meanwhile` emits follows the first steps, where it costs issue slots but no latency.
    """
    for step in range(steps):
        if step == min(3, steps - 1):
            meanwhile()
        left = a(step)
        for n in range(len(acc) // (2 * len(left))):
            right = b(step, n)
            for half in (0, 1):
                for row in range(0, len(left), 4):
                    at = slice(start := (2 * n + half) * len(left) + row, start + 4)
                    acc[at] = mma(acc[at], left[row : row + 4], right[2 * half : 2 * half + 2], dtype)
    return acc


def add_values(
    rO: cute.Tensor, rP: cute.Tensor, rows: int, values: Callable[[int, int], list[Word]], dtype: str
) -> None:
    """rO += P V, where rP is the accumulator of the probabilities and a thread holds `rows` rows."""
    words = pack(read(rP), dtype)

    def probabilities(step: int) -> list[Word]:
        return [
            words[(2 * step + i // 2) * rows + row + i % 2] for row in range(0, rows, 2) for i in range(4)
        ]

    write(rO, product(read(rO), probabilities, values, len(words) // (2 * rows), dtype))
