"""The layout of an accumulator, which is the same for mma.sync and wgmma.

A thread holds `rows` rows, 8 apart from lane / 4: two, or four where a warp owns 32 rows. Its register i
is in row `row_of(i, rows)` and in column `column_of(i, rows)` + `lane_column()`.
"""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common import ptx
from ..common.hardware import MMA_ROWS, WARP_THREADS, place_in_warpgroup, thread_index, warpgroup_of


def row_of(register: int, rows: int = 2) -> int:
    return register // 2 % rows


def column_of(register: int, rows: int = 2) -> int:
    return register // (2 * rows) * 8 + register % 2


def lane_column() -> Int32:
    # Where registers are short, the assembler spills one each time that it reads `lane_idx` again.
    return (thread_index() & 3) * 2


def thread_rows(first: Int32, rows: int = 2) -> list[Int32]:
    """This thread's rows, in a warp whose rows start at `first`."""
    return [first + (cute.arch.lane_idx() >> 2) + 8 * row for row in range(rows)]


def tensor_memory_row(warp: Int32) -> Int32:
    """The first of a warp's 16 rows, in a tile of 128. A warp reaches only its own quarter of the lanes."""
    return place_in_warpgroup(warp) * WARP_THREADS + warpgroup_of(warp) * MMA_ROWS


def row_values(acc: cute.Tensor | list[Float32], row: int, rows: int = 2) -> list[Float32]:
    return [value for i, value in enumerate(ptx.read(acc)) if row_of(i, rows) == row]


def scaled(acc: cute.Tensor | list[Float32], factors: Sequence[Float32]) -> list[Float32]:
    """The accumulator with each row times its factor."""
    return [value * factors[row_of(i, len(factors))] for i, value in enumerate(ptx.read(acc))]


def row_sum(value: Float32) -> Float32:
    """The sum over the four lanes that hold a row."""
    return cute.arch.warp_reduction_sum(value, threads_in_group=4)


def row_max(value: Float32) -> Float32:
    return cute.arch.warp_reduction(value, cute.arch.fmax, threads_in_group=4)
