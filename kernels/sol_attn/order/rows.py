"""What the kernels of content order share: samples, and products of rows that are held in quarters.

Four lanes hold a row. A dot product does not care for the order of its terms, so each takes whole 16-byte
pieces of it.
"""

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ...common import memory, ptx
from ...common.hardware import VECTOR_BYTES
from ...common.typing import Address, Index, Word
from ...mma.sm80 import mma

FEATURES = 16  # of each key
PIECE_BYTES = 4 * VECTOR_BYTES  # of a row, that its four lanes load at once
_GOLDEN = 0x9E3779B9 - 2**32  # the fraction of the golden ratio, in 32 bits


def part_of(fraction: Int32, count: Index) -> Int32:
    return ptx.pure("mul.hi.u32 $0, $1, $2;", Int32, fraction, count)


def golden(index: Index, count: Index) -> Int32:
    """A number below `count`. Any run of indices spreads them evenly, in step with no frame's width."""
    return part_of(ptx.pure("mul.lo.u32 $0, $1, $2;", Int32, index, _GOLDEN), count)


def has_content_order(content: Int64, content_step: Int64, head: Int32) -> Boolean:
    return memory.Vector(content, content_step).get(head, Int32(1)) != 0


def zeros(count: int = 4) -> list[Float32]:
    return [Float32(0)] * count


def quarter(row: Address, head_dim: int) -> list[Word]:
    at = row + type(row)((cute.arch.lane_idx() & 3) * VECTOR_BYTES)
    return [x for piece in range(0, 2 * head_dim, PIECE_BYTES) for x in memory.load(at + piece, 4)]


def dots(
    acc: list[Float32], upper: list[Word], lower: list[Word], b: list[Word], dtype: str
) -> list[Float32]:
    """acc[16 x 8] + the dot products of 8 upper and 8 lower rows with the 8 rows of `b`."""
    for i in range(0, len(b), 2):
        acc = mma(acc, [upper[i], lower[i], upper[i + 1], lower[i + 1]], b[i : i + 2], dtype)
    return acc
