"""Online softmax on accumulator fragments, in base 2."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, sub

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32

from ..common import ptx
from ..mma import fragments
from ..mma.fragments import row_of, row_values

# `row_max` moves only once a score exceeds it by this much, so most steps skip the shuffles and the
# rescaling of the output. Probabilities then reach 2^8, well inside fp16.
_RESCALE_THRESHOLD = 8.0
# Finite, so that a row with every key masked computes exp2(-inf - lowest) = 0 and not NaN.
LOWEST = -3.0e38
# `row_max` is a rounded product, and the fused scale * score - row_max is not rounded, so the best key's
# exponent is off by up to half an ulp: 64 at a score of 1e9. From this size on, the scores near the
# maximum are scaled and rounded first.
_HUGE = 2.0**16
# The most that a thread's probabilities of one row may sum to, by the type that they are rounded to.
_LARGEST_SUM = {"fp16": 2.0**15, "bf16": 2.0**30}


@cute.jit
def rescale(accumulators: list[cute.Tensor], factors: list[Float32]) -> None:
    """Multiply two rows by factors that are nearly always 1."""
    if cute.arch.vote_any_sync((factors[0] != 1.0) | (factors[1] != 1.0)):
        for i in cutlass.range_constexpr(len(accumulators)):
            ptx.write(accumulators[i], fragments.scaled(accumulators[i], factors))


@dataclass(frozen=True)
class Softmax:
    """The running state of a thread's rows. A `scale` must be positive wherever a score is -inf."""

    row_max: cute.Tensor  # the scaled score that the probabilities are relative to; it may lag
    row_sum: cute.Tensor  # this thread's share of the sum of the probabilities

    @classmethod
    def start(cls, rows: int = 2) -> "Softmax":
        return cls(ptx.registers(rows, Float32, LOWEST), ptx.registers(rows, Float32, 0.0))

    def rows(self) -> int:
        return int(cute.size(self.row_max))

    def step(self, rS: cute.Tensor, scale: Float32, rO: cute.Tensor) -> None:
        """Turn scores into the probabilities exp2(scale * score - row_max), keeping rO relative to it."""
        self.add_sums(self.exponentiate(rS, self.update_max(rS, scale, rO)))

    def step_apart(self, rS: cute.Tensor, scale: Float32) -> list[Float32]:
        """`step` for an output that is empty or elsewhere. Returns the factors to `rescale` it by."""
        rOnes = ptx.registers(4, Float32, 1.0)
        self.step(rS, scale, rOnes)
        return [rOnes[0], rOnes[2]]

    @cute.jit
    def update_max(self, rS: cute.Tensor, scale: Float32, rO: cute.Tensor) -> Float32:
        """Raise `row_max` if these scores are far above it. Returns the scale that they still need."""
        tops = self.tops(rS)
        if cute.arch.vote_any_sync(self._excess(tops, scale) > _RESCALE_THRESHOLD):
            self.raise_max([fragments.row_max(top * scale) for top in tops], rO)
            ptx.write(rS, [score * scale for score in ptx.read(rS)])
            # 1, in a form that does not look uniform: the assembler would move it between register files.
            scale = ptx.fmax(Float32(1), -cute.math.abs(tops[0]))
        return scale

    def tops(self, rS: cute.Tensor) -> list[Float32]:
        """This thread's largest score of each row."""
        return [ptx.fmax(*row_values(rS, row, self.rows())) for row in range(self.rows())]

    def _excess(self, tops: list[Float32], scale: Float32) -> Float32:
        """How far the scores are above `row_max`, with a margin that catches all near a _HUGE one."""
        pairs = zip(tops, ptx.read(self.row_max), strict=True)
        margin = Float32(_RESCALE_THRESHOLD / _HUGE)
        fma = cute.math.fma
        return ptx.fmax(*(fma(top, scale, fma(cute.math.abs(old), margin, -old)) for top, old in pairs))

    def raise_max(self, tops: list[Float32], rO: cute.Tensor) -> None:
        raised = [ptx.fmax(self.row_max[row], top) for row, top in enumerate(tops)]
        factors = [ptx.exp2(self.row_max[row] - top) for row, top in enumerate(raised)]
        ptx.write(self.row_max, raised)
        ptx.write(self.row_sum, [self.row_sum[row] * factor for row, factor in enumerate(factors)])
        ptx.write(rO, fragments.scaled(rO, factors))

    def exponentiate(self, rS: cute.Tensor, scale: Float32) -> list[Float32]:
        """Turn scores into probabilities relative to `row_max` as it stands, and return their sums."""
        ptx.write(rS, self._probabilities(rS, scale))
        return [ptx.fsum(*row_values(rS, row, self.rows())) for row in range(self.rows())]

    def exponentiate_into(
        self,
        rP: cute.Tensor,
        rS: cute.Tensor,
        scale: Float32,
        dtype: str,
        part: tuple[int, int] = (0, 1),
        sums: Sequence[Float32] = (),
    ) -> list[Float32]:
        """As `exponentiate`, but the probabilities are packed into rP, and the scores stay.

        It may take one `part` of so many, and go on from the `sums` of those before.
        """
        count = cute.size(rS) // part[1]
        values = self._probabilities(rS, scale)[part[0] * count :][:count]
        # Packing on the spot and summing in a chain free each value's register at once.
        ptx.write(rP, ptx.emit("", updates=ptx.pack(values, dtype)), part[0] * count // 2)
        return [reduce(add, [*sums[row : row + 1], *row_values(values, row)]) for row in (0, 1)]

    def _probabilities(self, rS: cute.Tensor, scale: Float32) -> list[Float32]:
        shifts = [-self.row_max[row_of(i, self.rows())] for i in range(cute.size(rS))]
        return [ptx.exp2(cute.math.fma(rS[i], scale, shift)) for i, shift in enumerate(shifts)]

    def needed_update(self, sums: list[Float32], dtype: str) -> Boolean:
        """Whether the probabilities with these sums needed `update_max` first.

        That search is a fifth of a step, and seldom changes anything. A loop may thus skip it, and take
        the step again when this says that it should not have.
        """
        return (ptx.fmax(*sums) > _LARGEST_SUM[dtype]) | (ptx.magnitude(*ptx.read(self.row_max)) > _HUGE)

    def add_sums(self, sums: list[Float32]) -> None:
        ptx.write(self.row_sum, [self.row_sum[row] + value for row, value in enumerate(sums)])

    def finish(
        self, rO: cute.Tensor, sinks: list[Float32] | None = None, gain: Float32 | None = None
    ) -> list[Float32]:
        """Normalise rO, times `gain`, and return the rows' natural-log LSE.

        A row's sink is one more logit, which has no value. A row with neither gives 0 and -inf.
        """
        factors, lses = [], []
        for row, top in enumerate(ptx.read(self.row_max)):
            total, kept = fragments.row_sum(self.row_sum[row]), Float32(1)
            if sinks:
                sink = ptx.pure(
                    "mul.rn.f32 $0, $1, $2;", Float32, sinks[row], ptx.LOG2_E
                )  # unfused: see _HUGE
                top = ptx.fmax(top, sink)
                kept = ptx.exp2(self.row_max[row] - top)
                total = total * kept + ptx.exp2(sink - top)
            factor = ptx.select(total == 0.0, 0.0, kept * cute.arch.rcp_approx(total))
            factors.append(factor if gain is None else factor * gain)
            lses.append((top + ptx.log2(total)) * ptx.LN_2)
        ptx.write(rO, fragments.scaled(rO, factors))
        return lses


@dataclass(frozen=True)
class RowSoftmax(Softmax):
    """A softmax in which a row's bits follow from its own scores alone, whatever shares its warp.

    The scores come scaled already. A tile that a row does not see changes nothing of it.
    """

    @cute.jit
    def update_max(self, rS: cute.Tensor, scale: Float32, rO: cute.Tensor) -> Float32:
        tops, olds = self.tops(rS), ptx.read(self.row_max)
        if cute.arch.vote_any_sync(ptx.fmax(*map(sub, tops, olds)) > _RESCALE_THRESHOLD):
            self.raise_max(list(map(self._raised, tops, olds)), rO)
        return Float32(1)

    @staticmethod
    def _raised(top: Float32, old: Float32) -> Float32:
        top = fragments.row_max(top)
        return ptx.select(top - old > _RESCALE_THRESHOLD, top, old)
