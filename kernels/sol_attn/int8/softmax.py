"""The online softmax over sums that are too large by `records.ZERO`.

A step raises the running maxima by as much, which spares it a subtraction for each score.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Float32

from ...attention.softmax import Softmax
from ...common import ptx
from ...common.typing import Word
from .records import ZERO

_RESCALE_THRESHOLD = 8.0  # as in `attention.softmax`


@dataclass(frozen=True)
class Step:
    """One step's scores, and the state that turns them into weights."""

    running: Softmax
    softmax: Softmax  # with the totals of `running`, and maxima that suit rS
    rS: cute.Tensor
    rScale: cute.Tensor

    @staticmethod
    def of(running: Softmax, sums: list[Word], scale: Float32) -> "Step":
        rS, row_max = ptx.registers(len(sums), Float32), ptx.registers(running.rows(), Float32)
        ptx.write(rS, ptx.unpack(sums, "fp32"))
        ptx.write(row_max, [top + ZERO * scale for top in ptx.read(running.row_max)])
        return Step(running, Softmax(row_max, running.row_sum), rS, ptx.registers(1, Float32, scale))

    def exceeds_max(self) -> Boolean:
        """Whether some score of the warp is far above its row's maximum."""
        pairs = zip(self.softmax.tops(self.rS), ptx.read(self.softmax.row_max), strict=True)
        excess = ptx.fmax(*(cute.math.fma(top, self.rScale[0], -old) for top, old in pairs))
        return cute.arch.vote_any_sync(excess > _RESCALE_THRESHOLD)

    def update_max(self, rO: cute.Tensor) -> None:
        """This is rare, and so takes ZERO out of the scores themselves."""
        ptx.write(self.rS, [x - ZERO for x in ptx.read(self.rS)])
        self.rScale[0] = self.running.update_max(self.rS, self.rScale[0], rO)
        ptx.write(self.softmax.row_max, ptx.read(self.running.row_max))

    def exponentiate(self) -> list[Float32]:
        return self.softmax.exponentiate(self.rS, self.rScale[0])

    def exponentiate_into(self, rP: cute.Tensor, dtype: str) -> list[Float32]:
        return self.softmax.exponentiate_into(rP, self.rS, self.rScale[0], dtype)
