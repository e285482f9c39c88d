"""The main loop of INT8 Sol-Attn on wgmma; `sm90` has the roles, and `producer` the order of the tiles."""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ...attention.softmax import LOWEST
from ...common import barriers, memory, ptx
from ...common.pipeline import PinnedRing, PipelineState
from ...mma import sm80 as mma
from ...mma import sm90 as wgmma
from ...mma.panels import along_rows
from ..blocks import HEAD_DIM, Problem
from . import records, softmax
from .producer import NOTE
from .records import OFFSETS, RESIDUAL_BITS, SCALES, SECOND
from .softmax import Softmax


@dataclass(frozen=True)
class Consumer:
    """A warpgroup's work on a query block. Between steps, one tile has its weights and the next its sums."""

    ring: PinnedRing
    position: PipelineState
    problem: Problem
    rStages: cute.Tensor  # of those two: the tile, and its `empty` barrier
    lane_offset: Int32
    rQ: cute.Tensor
    rQueryScales: cute.Tensor
    rO: cute.Tensor
    state: Softmax
    rP: cute.Tensor
    rShifts: cute.Tensor
    rSums: cute.Tensor
    rTerms: cute.Tensor  # the keys' largest scale, their scales, and their offsets

    @staticmethod
    def start(
        ring: PinnedRing, position: PipelineState, problem: Problem, rStages: cute.Tensor, first_row: Int32
    ) -> "Consumer":
        """The queries' stage then stands for an earlier tile, with weights of 0."""
        record, rQ, rScales = rStages[2], ptx.registers(16, Int32), ptx.registers(2, Float32)
        ptx.write(rQ, mma.load_a(record + first_row * 128, 0, range(4)))
        ptx.write(rScales, records.query_scales(record, first_row))
        output = (ptx.registers(HEAD_DIM // 2, Float32, 0.0), Softmax.start())
        weights = (ptx.registers(8, Int32, 0), ptx.registers(2, Float32, -LOWEST))
        sums = (ptx.registers(32, Int32), ptx.registers(33, Float32))
        return Consumer(
            ring, position, problem, rStages, records.lane_offset(), rQ, rScales, *output, *weights, *sums
        )

    def _start_scores(self) -> None:
        """Of the next stage. After the last step, they are of no use."""
        ptx.write(self.rStages, [*ptx.read(self.rStages)[2:], *self.ring.wait(self.position)])
        ones, keys = along_rows(self.ring["ones"], 0, 1), along_rows(self.rStages[2], 0, 4)
        wgmma.start(self.rSums, ones, ones, "u8", fresh=True)
        wgmma.start(self.rSums, wgmma.in_registers(self.rQ), keys, "s8", follows=True)

    def _fetch_terms(self, *, offsets: bool) -> None:
        """A step with branches has no registers for the offsets, and works them out."""
        record = self.rStages[2]
        self.rTerms[0] = records.top_scales(record)[0]
        for i, at in enumerate((SCALES, OFFSETS)[: 1 + offsets]):
            ptx.write(self.rTerms, records.load_terms(record + at + self.lane_offset), 1 + 16 * i)

    def _add_residual(self) -> None:
        rRest, residual = ptx.registers(32, Int32), along_rows(self.ring["residual"], 0, 4)
        wgmma.start(rRest, residual, along_rows(self.rStages[2], 0, 4), "s8", fresh=True)
        wgmma.finish(rRest)
        ptx.write(self.rSums, [self.rSums[i] + (rRest[i] >> RESIDUAL_BITS) for i in range(32)])

    def _start_values(self) -> tuple[list[cute.Tensor], list[Float32]]:
        """Returns the products to come, in two halves of the channels, and their factors."""
        halves, values = (
            [ptx.registers(32, Int32) for _ in (0, 1)],
            along_rows(self.rStages[0] + SECOND, 0, 4),
        )
        for i, half in enumerate(halves):
            wgmma.start(
                half, wgmma.in_registers(self.rP), values[2 * i :][:2], "u8", fresh=True, follows=i > 0
            )
        value_scale = records.top_scales(self.rStages[0])[1]
        return halves, self.state.add(softmax.totals(ptx.read(self.rP)), ptx.read(self.rShifts), value_scale)

    def _finish_values(self, halves: list[cute.Tensor]) -> list[Int32]:
        wgmma.finish(halves[0], pending=1)
        wgmma.finish(halves[1])
        barriers.arrive(self.rStages[1])
        return [x for half in halves for x in ptx.read(half)]

    def _accumulate_among(
        self, products: list[Int32], factors: list[Float32], weights: list[Float32]
    ) -> None:
        """Each half is made to need a weight. The assembler would add all before the exponentials."""
        for first, gate in ((0, 10), (32, 18)):
            gated = [ptx.fmax(factor, -weights[gate + 2 * row]) for row, factor in enumerate(factors)]
            softmax.accumulate(self.rO, first, products[first:][:32], gated)

    @cute.jit
    def _step(self, masked: Any = None) -> None:
        """With no `masked`, it is the usual step, and has no branch."""
        rS, rScales = ptx.registers(32, Float32), ptx.registers(4, Float32)
        # Under the earlier tile's P V: this tile's levels, and their maxima.
        halves, factors = self._start_values()
        top_scale, *terms = ptx.read(self.rTerms)
        offsets = terms[16:] if cutlass.const_expr(masked is None) else None
        ptx.write(rS, records.levels(ptx.read(self.rSums), terms[:16], offsets))
        softmax.set_scales(rScales, ptx.read(self.rQueryScales), top_scale)
        if cutlass.const_expr(masked is not None):
            if masked:
                group, *live, _ = memory.load(self.rStages[2] + NOTE, 4)
                softmax.mask(rS, rScales, live, group, self.problem)
        shifts = softmax.shifts_of(rS, rScales)
        products = self._finish_values(halves)
        # Under the next tile's Q K^T: P, as bytes, and the earlier tile's part of the output.
        self._start_scores()
        weights = softmax.weights(rS, rScales, shifts)
        ptx.write(self.rP, ptx.emit("", updates=mma.pack_bytes(weights, "u8")))
        self._accumulate_among(products, factors, weights)
        self._fetch_terms(offsets=masked is None)
        ptx.write(self.rShifts, softmax.of_scores(shifts, rScales))

    @cute.jit
    def run(self, steps: Int32, masked: Int32, sharp: Boolean) -> None:
        self._start_scores()
        self._fetch_terms(offsets=False)
        wgmma.finish(self.rSums)
        slow = ptx.select(sharp, steps, masked)
        for step in cutlass.range(slow, unroll=1):
            if sharp:
                self._add_residual()
            self._step(step < masked)
            self.state.update_max(ptx.read(self.rShifts), self.rO)
            wgmma.finish(self.rSums)

        # A branch that is taken costs 2% of a step, so this loop ends where the maximum has to move.
        # A warp may leave it alone, so the wgmmas stay aligned only while there is one copy of its body.
        left = steps - slow
        self._fetch_terms(offsets=True)
        while left > 0:
            goes_on = Boolean(True)
            while goes_on:
                self._step()
                wgmma.finish(self.rSums)
                left -= 1
                goes_on = (left > 0) & ~self.state.is_low(ptx.read(self.rShifts))
            self.state.update_max(ptx.read(self.rShifts), self.rO)
        halves, factors = self._start_values()
        softmax.accumulate(self.rO, 0, self._finish_values(halves), factors)
