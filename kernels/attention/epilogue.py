"""Writing an accumulator's rows straight from registers to global memory."""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common import memory, ptx


def _trade(left: list[Any], right: list[Any], distance: int) -> list[Any]:
    """Between two lanes `distance` apart, the lower ends with both `left` and the upper with both `right`."""
    upper = (cute.arch.lane_idx() & distance) != 0
    given = [ptx.select(upper, a, b) for a, b in zip(left, right, strict=True)]
    got = [cute.arch.shuffle_sync_bfly(value, distance) for value in given]
    return [ptx.select(upper, a, b) for a, b in zip(got + right, left + got, strict=True)]


def store_row(
    values: list[Float32], at: Int64, dtype: str, *, when: Boolean, columns: Int32 | None = None
) -> None:
    """Store this thread's values of an accumulator's row in the row that starts at `at`, of `columns` values.

    The whole warp calls this. A row's four lanes first trade columns, so that each stores 16 adjacent
    bytes: L2 takes one request for each row of a store, however short.
    """
    if dtype != "fp32":
        store_packed(ptx.pack_results(values, dtype), at, when=when, columns=columns)
        return
    lane = cute.arch.lane_idx()
    mine = (lane & 1) * 8 + (lane & 2) * 2
    for i in range(0, len(values), 4):
        words, inside = (
            _trade(values[i : i + 2], values[i + 2 : i + 4], 1),
            _inside(when, mine + 4 * i, columns),
        )
        memory.store(at + Int64(mine * 4) + 16 * i, words, when=inside)


def store_packed(words: list[Int32], at: Int64, *, when: Boolean, columns: Int32 | None = None) -> None:
    """`store_row` for a row of 16-bit values that is packed already."""
    mine = (cute.arch.lane_idx() & 3) * 8
    for i in range(0, len(words), 4):
        a, b, c, d = words[i : i + 4]
        traded = _trade(_trade([a], [b], 1), _trade([c], [d], 1), 2)
        memory.store(at + Int64(mine * 2) + 16 * i, traded, when=_inside(when, mine + 8 * i, columns))


def _inside(when: Boolean, column: Int32, columns: Int32 | None) -> Boolean:
    return when if columns is None else when & (column < columns)
