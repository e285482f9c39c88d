"""INT8 Sol-Attn on mma.sync, with the route of `sol_attn.sm80` and the ring of `attention.sm80`.

A block of four warps owns one query block, each warp 16 rows of it, and a step is 64 keys. A stage is 8 KiB
of K or V, loaded by cp.async or by one thread's bulk copy. Q stays in registers, and its second tile in 8 KiB
more. The keys' scales go straight from global memory to registers, during Q K^T.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ...attention import sm80 as core
from ...common import barriers, memory, ptx, tma
from ...common.pipeline import PipelineState
from ...mma import fragments
from ...mma import sm80 as mma
from .. import sm80
from ..blocks import BLOCK, HEAD_DIM, PANEL_BYTES, Problem
from . import records, softmax
from .records import BIAS, RECORD_BYTES, RESIDUAL_BITS, SCALES, SECOND
from .softmax import Softmax


@dataclass(frozen=True)
class Route(sm80.Route):
    """Its `inputs` are the address of the head's records."""

    def query_record(self) -> Int64:
        return self.inputs + Int64(self.block) * RECORD_BYTES

    def next_record(self) -> tuple[Int64, Boolean]:
        """That of the loads, and whether there is one. Past the last, it is the first."""
        tile, count = self.state[sm80.LOAD], self.problem.blocks
        index = ptx.select(tile < 0, tile - sm80.MEANS + count, ptx.select(tile < count, tile, 0))
        return self.inputs + Int64(count + index) * RECORD_BYTES, tile < count

    def load_queries(self, sQ: Int32, full: Int32) -> None:
        self.copy(sQ, self.query_record(), 2 * PANEL_BYTES, full, Boolean(True))

    def load(self, to: Int32, values: bool, full: Int32) -> None:
        record, exists = self.next_record()
        self.copy(to, record + values * SECOND, PANEL_BYTES, full, exists)

    def copy(self, to: Int32, source: Int64, size: int, full: Int32, wanted: Boolean) -> None:
        mine = cute.arch.thread_idx()[0] * 16
        for first in range(0, size, 128 * 16):
            memory.copy_async(to + mine + first, source + mine + first)

    @cute.jit
    def mask_rows(self, rS: cute.Tensor, rScales: cute.Tensor) -> None:
        tile = self.state[sm80.STEP]
        if (tile < 0) | (tile == self.problem.blocks - 1):
            softmax.mask(rS, rScales, *self.live_keys(tile, Int32(0), BLOCK), self.problem)


@dataclass(frozen=True)
class BulkRoute(Route):
    @cute.jit
    def copy(self, to: Int32, source: Int64, size: cutlass.Constexpr, full: Int32, wanted: Boolean) -> None:
        if (ptx.uniform(cute.arch.thread_idx()[0] >> 5) == (full >> 3) & 3) & wanted:
            with cute.arch.elect_one():
                barriers.expect_bytes(full, size, arrives=True)
                tma.load_bytes(to, source, size, full)


class ByteTiles(core.HalfTiles):
    """A step of 32 codes has the fragments of one of 16 halves."""

    element_bytes = 1


class Mainloop(core.Mainloop):
    @cute.jit
    def run_rows(self, route: Route, state: Softmax) -> cute.Tensor:
        first_row, _ = self.warp_origin()
        sQ = self.ring.tile(0) + self.q_offset + first_row * 128
        query_scales = records.query_scales(route.query_record(), first_row)
        sharp = records.is_sharp(route.query_record())
        rQ = self._prologue(route, sQ)
        rS, rScales = ptx.registers(32, Float32), ptx.registers(4, Float32)
        rO, position = ptx.registers(HEAD_DIM // 2, Float32, 0.0), PipelineState.start()

        for _ in cutlass.range(route.steps(), unroll=1):
            # S = Q K^T.
            record, _ = route.next_record()
            key_scales = records.load_terms(record + SCALES + fragments.lane_column() * 8)
            top_scale, value_scale = records.top_scales(record)
            sK, refill = self._wait(route, position, core.KEYS)
            refill()
            if sharp:
                ptx.write(rS, self._add_scores(self._residual_scores(sQ, sK), rQ, sK, key_scales))
            else:
                ptx.write(rS, self._add_scores([Int32(BIAS)] * 32, rQ, sK, key_scales))
            sV, refill = self._wait(route, position, core.VALUES)
            refill()
            # P, as bytes.
            softmax.set_scales(rScales, query_scales, top_scale)
            route.mask_rows(rS, rScales)
            shifts = softmax.shifts_of(rS, rScales)
            score_shifts = softmax.of_scores(shifts, rScales)
            state.update_max(score_shifts, rO)
            route.advance_step()
            route.look_ahead()
            words = mma.pack_bytes(softmax.weights(rS, rScales, shifts), "u8")
            factors = state.add(softmax.totals(words), score_shifts, value_scale)
            # O += P V.
            self._add_values(rO, words, sV, factors)
        cute.arch.cp_async_wait_group(0)
        return rO

    def _residual_scores(self, sQ: Int32, sK: Int32) -> list[Int32]:
        def queries(step: int) -> list[Int32]:
            return mma.load_a(sQ + SECOND, 0, [step])

        scores = mma.product([Int32(0)] * 32, queries, self.tiles.keys(sK, 0), 4, "s8")
        return [(x >> RESIDUAL_BITS) + BIAS for x in scores]

    def _add_scores(
        self, start: list[Int32], rQ: list[Int32], sK: Int32, scales: list[Float32]
    ) -> list[Float32]:
        codes = mma.product(start, lambda step: rQ[4 * step :][:4], self.tiles.keys(sK, 0), 4, "s8")
        return records.levels(codes, scales)

    def _add_values(self, rO: cute.Tensor, words: list[Int32], sV: Int32, factors: list[Float32]) -> None:
        def values(columns: int, step: int, _: int) -> list[Int32]:
            return mma.load_keys(sV, 0, columns // 4 * 2 + step, columns % 4)

        for n in range(HEAD_DIM // 16):
            products = mma.product(
                [Int32(0)] * 8, lambda step: words[4 * step :][:4], partial(values, n), 2, "u8"
            )
            softmax.accumulate(rO, 8 * n, products, factors)


class Attention(sm80.AttentionSm80):
    mainloop: Mainloop

    @cute.kernel
    def kernel(
        self, inputs: Any, gRoute: cute.Tensor, gOut: cute.Tensor, gLse: Any, problem: Problem
    ) -> None:
        (gRecords, gChannels), loop = inputs, self.mainloop
        batch, head, split, block = problem.locate(cute.arch.block_idx()[0])
        start, bits = memory.address(gRecords, batch, head), memory.address(gRoute, batch, head, block)
        kind = BulkRoute if cutlass.const_expr(loop.tma) else Route
        route = kind(
            start, problem, bits, batch, head, block, *problem.key_range(split), ptx.registers(6, Int32)
        )
        route.begin()
        state = Softmax.start()
        rO = loop.run_rows(route, state)
        place = (batch, head, split, block * BLOCK + loop.warp_origin()[0])
        state.store(rO, gChannels, gOut, gLse, place, loop.dtype)


def build(dtype: str, split: bool, tma: bool, **tiling: int) -> tuple[Any, tuple[Any, ...]]:
    loop = Mainloop(dtype, HEAD_DIM, core.Tiling(**tiling), tma=tma, tiles=ByteTiles())
    assert loop.rows == 2 and loop.tiling.shared_q_panels == 1
    return records.build(Attention(loop), dtype, split)
