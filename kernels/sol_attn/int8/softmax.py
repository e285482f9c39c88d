"""Online softmax with 8-bit weights.

A row's weights fill 0 to 255 in every tile anew: on one scale for the whole row, most of a long row would
round to 0. Each tile's P V thus starts from zero, and joins the fp32 output times a factor for its row.
P and V are unsigned, so that product is below 2^23, and its bits are those of a subnormal float. One FMA
then converts, scales and adds it. The sums are of the rounded weights, which takes V's zero out exactly.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ...attention import mask as masks
from ...attention.softmax import LOWEST
from ...common import memory, ptx
from ...mma import fragments
from ...mma.fragments import row_of
from ..blocks import BLOCK_LOG2, HEAD_DIM, Problem, mask_scores, store_rows
from .channels import TINY
from .records import CENTRE, SPREAD, VALUE_ZERO

_LOG2_255 = 7.994353436858858
_LIFT = 64.0  # every factor is this many powers of two too large, which brings subnormals into range
_RESCALE_THRESHOLD = 16.0


def set_scales(rScales: cute.Tensor, of_queries: list[Float32], of_keys: Float32) -> None:
    """For each row, what turns its levels into scores; and again, twice what that adds to them. None is 0."""
    ptx.write(rScales, [cute.math.fma(x, of_keys, Float32(TINY)) for x in of_queries] * 2)


@cute.jit
def mask(rS: cute.Tensor, rScales: cute.Tensor, live: list[Int32], group: Int32, problem: Problem) -> None:
    """`mask_scores` for levels. Only the last group has means of different weights."""
    if group == (problem.blocks - 1) >> BLOCK_LOG2:
        ptx.write(rS, fragments.scaled(rS, ptx.read(rScales)[:2]))
        ptx.write(rScales, [mask_scores(rS, live, group, replace(problem, scale=Float32(1)))] * 2)
    else:
        masks.apply(rS, Float32(1), masks.in_bits([live] * 2))
        ptx.write(
            rScales, [x - ptx.select(group < 0, 0.0, 2.0 * BLOCK_LOG2) for x in ptx.read(rScales)[2:]], 2
        )


def _largest(values: list[Int32]) -> Int32:
    """In threes, which SM90 compares in one instruction."""
    return _largest([*values[3:], reduce(cutlass.max, values[:3])]) if len(values) > 1 else values[0]


def shifts_of(rS: cute.Tensor, rScales: cute.Tensor) -> list[Float32]:
    """What each row's scaled levels need added, for its best weight in this tile to be 255."""
    bits = [_largest([x.bitcast(Int32) for x in fragments.row_values(rS, row)]) for row in (0, 1)]
    for distance in (1, 2):  # shuffles keep their order, so the rows take turns
        bits = [cutlass.max(top, cute.arch.shuffle_sync_bfly(top, distance)) for top in bits]
    # Rounded up: where scores are so huge that it matters, the best weights saturate rather than vanish.
    text = "fma.rp.f32 $0, $1, $2, $3;"
    shifts = [
        ptx.pure(text, Float32, -top.bitcast(Float32), rScales[i], _LOG2_255) for i, top in enumerate(bits)
    ]
    return [cute.arch.fmin(shift, Float32(-LOWEST)) for shift in shifts]  # a row may be all hidden


def of_scores(shifts: list[Float32], rScales: cute.Tensor) -> list[Float32]:
    """The shifts that do the same to the scores themselves, as `Softmax` takes them."""
    return [cute.math.fma(rScales[2 + row], Float32(0.5), shift) for row, shift in enumerate(shifts)]


def weights(rS: cute.Tensor, rScales: cute.Tensor, shifts: list[Float32]) -> list[Float32]:
    """In the order that packs into the A fragments of P."""
    order = [first + i for first in range(0, 32, 8) for i in (0, 1, 4, 5, 2, 3, 6, 7)]
    return [ptx.exp2(cute.math.fma(rS[i], rScales[row_of(i)], shifts[row_of(i)])) for i in order]


def totals(words: list[Int32]) -> list[Int32]:
    """Of this thread's packed weights, by row."""
    add = partial(ptx.pure, "dp4a.u32.u32 $0, $2, 0x01010101, $1;", Int32)
    return [reduce(add, words[row::2], Int32(0)) for row in (0, 1)]


def accumulate(rO: cute.Tensor, first: int, products: list[Int32], factors: list[Float32]) -> None:
    """Add a part of a tile's P V to the output, from register `first` on."""
    for i, product in enumerate(products, first):
        rO[i] = cute.math.fma(product.bitcast(Float32), factors[row_of(i)], rO[i])


@dataclass(frozen=True)
class Softmax:
    """The running state of a thread's two rows, as in `attention.softmax`."""

    row_max: cute.Tensor
    sums: cute.Tensor  # this thread's share of the rows' weights, and of those times V's scales

    @staticmethod
    def start() -> "Softmax":
        return Softmax(ptx.registers(2, Float32, LOWEST), ptx.registers(4, Float32, 0.0))

    def is_low(self, shifts: list[Float32]) -> Boolean:
        excess = ptx.fmax(-shifts[0] - self.row_max[0], -shifts[1] - self.row_max[1])
        return cute.arch.vote_any_sync(excess > _RESCALE_THRESHOLD)

    @cute.jit
    def update_max(self, shifts: list[Float32], rO: cute.Tensor) -> None:
        if self.is_low(shifts):
            self._raise_max(shifts, rO)

    def _raise_max(self, shifts: list[Float32], rO: cute.Tensor) -> None:
        raised = [ptx.fmax(self.row_max[row], -shift) for row, shift in enumerate(shifts)]
        factors = [ptx.exp2(self.row_max[row] - top) for row, top in enumerate(raised)]
        ptx.write(self.row_max, raised)
        ptx.write(self.sums, [x * factors[i % 2] for i, x in enumerate(ptx.read(self.sums))])
        ptx.write(rO, fragments.scaled(rO, factors))

    def add(self, totals: list[Int32], shifts: list[Float32], value_scale: Float32) -> list[Float32]:
        """Count a tile's weights, and return the factors for `accumulate`."""
        factors = []
        for row, (total, shift) in enumerate(zip(totals, shifts, strict=True)):
            weight = ptx.exp2(_LIFT - (shift + self.row_max[row]))
            factors.append(weight * value_scale)
            for i, factor in ((row, weight), (2 + row, factors[row])):
                self.sums[i] = cute.math.fma(total.bitcast(Float32), factor, self.sums[i])
        return factors

    def finish(self, rO: cute.Tensor, channels: Int64) -> list[Float32]:
        """Normalise rO and give V back its channels. The LSEs are off by a term that a row's splits share."""
        sums = [fragments.row_sum(x) for x in ptx.read(self.sums)]
        shares = [ptx.select(total == 0.0, 0.0, cute.arch.rcp_approx(total)) for total in sums[:2]]
        for first in range(0, HEAD_DIM // 2, 4):
            at = channels + (2 * first + fragments.lane_column()) * 4
            centres, spreads = (memory.load(at + i * HEAD_DIM * 4, 2, Float32) for i in (CENTRE, SPREAD))
            for i in range(first, first + 4):
                mean = cute.math.fma(sums[2 + row_of(i)], Float32(-VALUE_ZERO), rO[i]) * shares[row_of(i)]
                rO[i] = cute.math.fma(mean, spreads[i % 2], centres[i % 2])
        return [(self.row_max[row] + ptx.log2(sums[row])) * ptx.LN_2 for row in (0, 1)]

    def store(
        self,
        rO: cute.Tensor,
        gChannels: cute.Tensor,
        gOut: cute.Tensor,
        gLse: cute.Tensor | None,
        place: tuple[Int32, ...],
        dtype: str,
    ) -> None:
        """As `blocks.store_result`."""
        store_rows(rO, self.finish(rO, memory.address(gChannels, *place[:2], 2)), gOut, gLse, place, dtype)
