"""Which keys a query sees, and how the scores of the others become -inf.

`Mask` is the rule, in the positions of one request. `apply` puts it, or any other choice of keys, on an
accumulator of scores. Main loops call it only for the tiles that are not wholly visible. Paged attention
and dense MLA take their spans from `Mask.visible`, in every family; Sol-Attn and sparse MLA choose by bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint32

from ..common import ptx
from ..mma.fragments import column_of, lane_column, row_of

Visible = Callable[[int, int], Boolean]
"""Takes a thread's row and a column counted from its `lane_column`."""


@dataclass(frozen=True)
class Mask:
    keys: Int32
    causal: Boolean
    block: ptx.Divisor | None = None  # causal queries see to the end of their block of this many positions
    token_causal: Any = 0  # unless this is set
    prefixes: Sequence[Int32] = ()  # and those within a prefix see all of the first such
    window: tuple[Int32, Int32] | None = None  # a query sees at most this many keys before it, and after it
    reach: Callable[[Int32], list[Int32]] | None = None  # but at least to these first and last keys, or -1

    def visible(self, position: Int32) -> tuple[Int32, Int32]:
        """The span `(start, stop)` of the keys that the query at `position` sees.

        Neither may fall as the position rises: kernels bound a run of queries by its first and last.
        """
        stop = position + 1
        if self.block is not None:
            block_end = position - self.block.divide(position)[1] + self.block.value
            stop = ptx.select(self.token_causal != 0, stop, block_end)
        for prefix in reversed(self.prefixes):
            stop = ptx.select(position < prefix, prefix, stop)
        stop = ptx.select(self.causal, cutlass.min(stop, self.keys), self.keys)
        if self.window is None:
            return Int32(0), cutlass.max(stop, 0)
        left, right = self.window
        start, stop = cutlass.max(position - left, 0), position + 1 + cutlass.min(stop - position - 1, right)
        if self.reach is None:
            return start, stop
        first, last = self.reach(position)
        start = ptx.select(Uint32(first) < Uint32(start), first, start)
        return start, cutlass.max(stop, cutlass.min(last, self.keys - 1) + 1)


def in_spans(spans: list[tuple[Int32, Int32]], first_key: Int32) -> Visible:
    """Each row sees its span of positions, in a tile of up to 128 keys that starts at `first_key`."""

    def before(position: Int32) -> Int32:
        """How many of this thread's columns, two in every eight, lie before a position."""
        distance = position - first_key - lane_column()
        return 2 * (distance >> 3) + cutlass.min(distance & 7, 2)

    words = [ptx.bits_between(before(start), before(stop)) for start, stop in spans]
    return lambda row, column: ((words[row] >> column // 8 * 2 + column % 2) & 1) != 0


def in_bits(words: list[list[Int32]]) -> Visible:
    """Each row sees the columns whose bits are set in its words."""
    shifted = [[word >> lane_column() for word in row] for row in words]
    return lambda row, column: (shifted[row][column // 32] & (1 << column % 32)) != 0


def in_trees(trees: list[list[Int32]], first_key: Int32, keys: int) -> Visible:
    """Of keys 0 to 63, each row sees those whose bits are set in its two words. It sees all others."""
    # One of the two shifts is by a huge count, and gives 0, unless both are by none.
    text = (
        "{ .reg .b64 h, a, b; mov.b64 h, {$1, $2}; shr.u64 a, h, $3; shl.b64 b, h, $4; or.b64 a, a, b; "
        "cvt.u32.u64 $0, a; }"
    )
    starts = [first_key + column for column in range(0, keys, 32)]
    return in_bits([[~ptx.pure(text, Int32, ~low, ~high, x, -x) for x in starts] for low, high in trees])


def apply(
    rS: cute.Tensor,
    scale: Float32,
    visible: Visible,
    rows: int = 2,
    bias: Callable[[int], Float32] | None = None,
    branches: bool = True,
) -> Float32:
    """Scale the scores, add each column's `bias`, and hide what is not visible. Returns their new scale."""
    if branches:
        ptx.keep_branch()
    for i, score in enumerate(ptx.read(rS)):
        row, column = row_of(i, rows), column_of(i, rows)
        value = cute.math.fma(score, scale, bias(column)) if bias else score * scale
        rS[i] = ptx.select(visible(row, column), value, -ptx.INF)
    return Float32(1)
