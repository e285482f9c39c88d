"""Online softmax on accumulator fragments, in base 2.

mma.sync and wgmma lay an accumulator out alike. A thread holds two rows, lane / 4 and 8 below it, and
its register i is in row `row_of(i)` and column `column_of(i)` + 2 (lane % 4).
"""

from dataclasses import dataclass
from functools import reduce
from operator import add

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32

from . import ptx

# A row's reference exponent moves only once a score exceeds it by this much, so most steps skip the
# shuffles and the rescaling of the output. Weights then reach 2^8, well inside fp16.
_SLACK = 8.0
# Finite, so that a row with every key masked computes exp2(-inf - floor) = 0 and not NaN.
_FLOOR = -1.0e38
# The most that a thread's weights of one row may sum to, by the type that they are rounded to.
_LARGEST_SUM = {"fp16": 2.0**15, "bf16": 2.0**30}


def row_of(register: int) -> int:
    return register // 2 % 2


def column_of(register: int) -> int:
    return register // 4 * 8 + register % 2


def row_values(tensor: cute.Tensor, row: int) -> list[Float32]:
    return [tensor[i] for i in range(cute.size(tensor)) if row_of(i) == row]


def scale_rows(tensor: cute.Tensor, factors: list[Float32]) -> None:
    ptx.write(tensor, [value * factors[row_of(i)] for i, value in enumerate(ptx.read(tensor))])


@cute.jit
def rescale(accumulators: list[cute.Tensor], factors: list[Float32]) -> None:
    """`scale_rows` for factors that are nearly always 1."""
    if cute.arch.vote_any_sync((factors[0] != 1.0) | (factors[1] != 1.0)):
        for i in cutlass.range_constexpr(len(accumulators)):
            scale_rows(accumulators[i], factors)


def overflow(sums: list[Float32], dtype: str) -> Boolean:
    """Whether weights needed a `cover` first.

    That search for a maximum is a fifth of a step, and seldom changes anything. A loop may thus skip it,
    and weigh the scores again when the sums show that it should not have.
    """
    return ptx.fmax(*sums) > _LARGEST_SUM[dtype]


@dataclass(frozen=True)
class Softmax:
    """The running state of a thread's two rows."""

    reference: cute.Tensor  # the exponent that the weights are relative to
    total: cute.Tensor  # this thread's share of the sum of the weights

    @staticmethod
    def start() -> "Softmax":
        return Softmax(ptx.registers(2, Float32, _FLOOR), ptx.registers(2, Float32, 0.0))

    def step(self, rS: cute.Tensor, scale: Float32, rO: cute.Tensor) -> None:
        """Turn scores into the weights exp2(scale * score - reference), keeping rO on that reference.

        `scale` must be positive wherever a score is -inf, and never negative.
        """
        self.cover(rS, scale, rO)
        self.count(self.weigh(rS, scale))

    @cute.jit
    def cover(self, rS: cute.Tensor, scale: Float32, rO: cute.Tensor) -> None:
        """Raise the reference, if these scores are far above it."""
        tops = [ptx.fmax(*row_values(rS, row)) * scale for row in (0, 1)]
        excess = ptx.fmax(tops[0] - self.reference[0], tops[1] - self.reference[1])
        if cute.arch.vote_any_sync(excess > _SLACK):
            self._raise_reference(tops, rO)

    def weigh(self, rS: cute.Tensor, scale: Float32) -> list[Float32]:
        """Turn scores into weights on the reference as it stands, and return their sums."""
        ptx.write(rS, self._weights(rS, scale))
        return [ptx.fsum(*row_values(rS, row)) for row in (0, 1)]

    def weigh_into(self, rP: cute.Tensor, rS: cute.Tensor, scale: Float32, dtype: str) -> list[Float32]:
        """As `weigh`, but the weights are packed into rP, and the scores stay in case of `overflow`."""
        weights = self._weights(rS, scale)
        # Packing on the spot and summing in a chain free each weight's register at once.
        ptx.write(rP, ptx.emit("", updates=ptx.pack(weights, dtype)))
        return [reduce(add, (x for i, x in enumerate(weights) if row_of(i) == row)) for row in (0, 1)]

    def _weights(self, rS: cute.Tensor, scale: Float32) -> list[Float32]:
        exponents = [ptx.fma(x, scale, -self.reference[row_of(i)]) for i, x in enumerate(ptx.read(rS))]
        return [ptx.exp2(x) for x in exponents]

    def count(self, sums: list[Float32]) -> None:
        ptx.write(self.total, [self.total[row] + sums[row] for row in (0, 1)])

    def step_apart(self, rS: cute.Tensor, scale: Float32) -> list[Float32]:
        """`step` for an output that is empty or elsewhere. Returns the factors to `rescale` it by."""
        rOnes = ptx.registers(4, Float32, 1.0)
        self.step(rS, scale, rOnes)
        return [rOnes[0], rOnes[2]]

    def _raise_reference(self, tops: list[Float32], rO: cute.Tensor) -> None:
        raised = [ptx.fmax(self.reference[row], ptx.quad_max(tops[row])) for row in (0, 1)]
        factors = [ptx.exp2(self.reference[row] - raised[row]) for row in (0, 1)]
        ptx.write(self.reference, raised)
        ptx.write(self.total, [self.total[row] * factors[row] for row in (0, 1)])
        scale_rows(rO, factors)

    def finish(self, rO: cute.Tensor) -> list[Float32]:
        """Normalise rO and return the rows' natural-log LSE. A row with no weight gives 0 and -inf."""
        totals = [ptx.quad_sum(self.total[row]) for row in (0, 1)]
        scale_rows(rO, [ptx.select(total == 0.0, 0.0, ptx.reciprocal(total)) for total in totals])
        return [(self.reference[row] + ptx.log2(totals[row])) * ptx.LN_2 for row in (0, 1)]
