"""Paged attention on SM90: one persistent block on each SM, for tiles of 128 or 192 rows.

- Two or three warpgroups own 64 rows each, against 128 keys a step, or fewer of wide heads. Each issues the
  next scores together with the previous values, and runs its softmax under the others'. A step trusts the
  running maximum, and a warp takes it again if it should not have. One with no rows idles.
- One more warpgroup loads, with the registers that they leave: see `producer`. For an FP8 cache, it shares
  those with a last one: see `Specialised.widen`.
- Shared memory: Q, and a ring that K and V tiles take in turn, in up to 224 KiB.
"""

from dataclasses import dataclass, fields
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..attention import fp8
from ..attention.softmax import RowSoftmax, Softmax
from ..common import barriers, ptx
from ..common.hardware import (
    MMA_ROWS,
    PANEL_ROW_BYTES,
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    warp_index,
    warpgroup_of,
)
from ..common.pipeline import PinnedRing, PipelineState
from ..common.typing import Condition
from ..mma import sm80 as mma
from ..mma import sm90 as wgmma
from ..mma.panels import along_rows, down_columns
from . import launch
from .heads import Heads
from .keys import Keys
from .producer import Barrier, Producer, TensorMaps
from .results import Results
from .scores import Scores, WarpScores
from .specialised import Specialised
from .turns import GROUP_ROWS, Turns
from .work import Batch, Work

_SCALAR_REGISTERS = 32  # that a warpgroup needs beside its operands


@dataclass(frozen=True)
class Tiling:
    warpgroups: int  # that compute
    registers: int  # of their threads
    tile_keys: int
    stages: int


class AttentionSm90(Specialised):
    widener_warps, gathers_queries = WARPGROUP_WARPS, True

    def __init__(self, heads: Heads, tiling: Tiling) -> None:
        self.dtype, self.tiling = heads.product_dtype, tiling
        self.producer_warp = tiling.warpgroups * WARPGROUP_WARPS
        self.consumers = tiling.warpgroups * WARPGROUP_THREADS
        self.threads = self.consumers + WARPGROUP_THREADS * (1 + heads.fp8)
        super().__init__(heads, tiling.warpgroups * GROUP_ROWS, tiling.tile_keys, tiling.stages)
        at_launch = 2**16 // self.threads // 8 * 8
        spare = at_launch * self.threads // WARPGROUP_THREADS - tiling.warpgroups * tiling.registers
        self.widener_registers = spare // 2 * heads.fp8
        self.producer_registers = spare - self.widener_registers
        self.value_parts = 1 + (heads.columns // 2 >= at_launch)
        self.q_panel_bytes, self.panel_bytes = (x * PANEL_ROW_BYTES for x in (self.tile_rows, self.tile_keys))
        # With only two warpgroups, the tensor cores would wait for a long softmax. Half of it starts early.
        self.groups = 2 if (tiling.warpgroups, tiling.tile_keys) == (2, 128) and not heads.invariant else 1
        # Q is an operand in registers, where O, S and P leave room for it. Else two warpgroups of a plain
        # kernel hold what fits, since reading all of Q in each step would fill shared memory's bandwidth.
        room = tiling.registers - _SCALAR_REGISTERS - heads.columns // 2 - 3 * self.tile_keys // 4
        self.shares_queries = room < heads.width // 4
        is_plain = not (heads.fp8 or heads.softcap or heads.invariant or heads.query_masks)
        part = max(room, 0) // 4 if is_plain and tiling.warpgroups == 2 else 0
        self.held_steps = part if self.shares_queries else heads.width // 16

    @cute.jit
    def run(
        self, maps: TensorMaps | None, batch: Batch, keys: Keys, scores: Scores, results: Results, box: Int32
    ) -> None:
        warp = ptx.uniform(warp_index())
        self.start(batch, releasers=self.consumers, readers=self.consumers)
        barriers.publish()
        if self.heads.fp8 and warp >= self.producer_warp + WARPGROUP_WARPS:
            if cutlass.const_expr(self.heads.fp8):
                cute.arch.setmaxregister_decrease(self.widener_registers)
                self.widen()
        elif warp >= self.producer_warp:
            cute.arch.setmaxregister_decrease(self.producer_registers)
            Producer(self, batch, keys, box, PipelineState.start()).run(maps)
        else:
            cute.arch.setmaxregister_increase(self.tiling.registers)
            self.consume(batch, keys, scores, results, warp)

    @cute.jit
    def consume(self, batch: Batch, keys: Keys, scores: Scores, results: Results, own: Int32) -> None:
        state = PipelineState.start()
        work = self.receive(state)
        while work.exists != 0:
            rows = ptx.uniform(cutlass.min(work.rows(batch), self.tile_rows))
            warp = self._role(own, state, rows)
            rO = ptx.registers(self.heads.columns // 2, Float32, 0.0)
            softmax = (RowSoftmax if cutlass.const_expr(self.heads.invariant) else Softmax).start()
            if (work.first < work.stop) & (warpgroup_of(warp) * GROUP_ROWS < rows):
                part = ((warp * MMA_ROWS, Int32(0)), (MMA_ROWS, self.tile_keys))
                self.attend(
                    rO, softmax, state, WarpScores.start(batch, keys, work, scores, *part), work, warp, rows
                )
            else:
                # No keys, or no rows for this warpgroup: only hand the stages back.
                barriers.arrive(self.smem["queries_empty"])
                for _ in cutlass.range(2 * (work.stop - work.first), unroll=1):
                    barriers.arrive(self.ring.wait(state)[1])
            if warp * MMA_ROWS < rows:
                results.store(rO, softmax, batch, work, warp * MMA_ROWS)
            work = self.receive(state)

    def _role(self, warp: Int32, state: PipelineState, rows: Int32) -> Int32:
        """With FP8, the warpgroups take small items in turn: one converts Q while the other stores."""
        if not self.heads.fp8 or self.heads.query_masks:  # which leave no register for it
            return warp
        swaps = (rows <= GROUP_ROWS) & (state.registers[2] == 0)
        return ptx.uniform(warp ^ ptx.select(swaps, WARPGROUP_WARPS, 0))

    def _take_queries(self, scores: WarpScores, warp: Int32) -> list[Any]:
        """Q as an operand."""
        heads, group, steps = self.heads, warpgroup_of(warp), self.heads.width // 16
        sQ = self.smem["queries"] + warp * (MMA_ROWS * PANEL_ROW_BYTES)
        if heads.fp8:
            factors = fp8.convert_queries(sQ, self.q_panel_bytes, heads.width, heads.dtype)
            scores.descale(factors, 1.0)
        held = wgmma.in_registers(mma.load_a(sQ, self.q_panel_bytes, range(self.held_steps)))
        if not self.shares_queries:
            barriers.arrive(self.smem["queries_empty"])
            return held
        if heads.fp8:
            barriers.fence_async()
            barriers.sync_named(Barrier.QUERIES_0 + group, WARPGROUP_THREADS)
        sGroup = self.smem["queries"] + group * (GROUP_ROWS * PANEL_ROW_BYTES)
        return [*held, *along_rows(sGroup, self.q_panel_bytes, steps)[len(held) :]]

    def _release_keys(self, barrier: Int32, last: Condition) -> None:
        barriers.arrive(barrier)
        if self.shares_queries:
            barriers.arrive(self.smem["queries_empty"], last)

    def _start_scores(self, rS: cute.Tensor, q: list[Any], sK: Int32) -> None:
        wgmma.start(rS, q, along_rows(sK, self.panel_bytes, len(q)), self.dtype, fresh=True)

    def _start_values(self, rO: cute.Tensor, rP: cute.Tensor, sV: Int32, groups: int = 1) -> None:
        weights, values = wgmma.in_registers(rP), down_columns(sV, self.panel_bytes, self.tile_keys // 16)
        for first in range(0, len(values), steps := len(values) // groups):
            operands = weights[first:][:steps], values[first:][:steps]
            wgmma.start(rO, *operands, self.dtype, follows=first > 0, parts=self.value_parts)

    @cute.jit
    def attend(
        self,
        rO: cute.Tensor,
        softmax: Softmax,
        state: PipelineState,
        scores: WarpScores,
        work: Work,
        warp: Int32,
        rows: Int32,
    ) -> None:
        rS, rP = ptx.registers(self.tile_keys // 2, Float32), ptx.registers(self.tile_keys // 4, Int32)
        q, ring = self._take_queries(scores, warp), PinnedRing.of(self.ring)
        turns = Turns.of(warpgroup_of(warp), rows)

        # Prologue: the first tile's scores and probabilities.
        sK, k_empty = ring.wait(state)
        self._start_scores(rS, q, sK)
        wgmma.finish(rS)
        self._release_keys(k_empty, work.first + 1 == work.stop)
        softmax.step_apart(rS, scores.finish(rS, work.first))
        ptx.write(rP, ptx.pack(ptx.read(rS), self.dtype))
        turns.open(more=work.first + 1 < work.stop)

        for tile in cutlass.range(work.first + 1, work.stop, unroll=1):
            # In our turn, issue S = Q K^T for this tile and O += P V for the one before.
            values = state.copy()
            state.advance(self.ring.stages)
            sK, k_empty = ring.wait(state)
            turns.take()
            self._start_scores(rS, q, sK)
            sV, v_empty = ring.wait(values)
            self._start_values(rO, rP, sV, self.groups)
            turns.pass_on(more=tile + 1 < work.stop)

            # As each product ends, free its stage. The mask runs under the second.
            wgmma.finish(rS, pending=self.groups)
            self._release_keys(k_empty, tile + 1 == work.stop)
            scale = scores.finish(rS, tile)
            self._weigh(rP, rS, scale, softmax, rO, v_empty)

        # Epilogue: the last tile's values.
        sV, v_empty = ring.wait(state)
        self._start_values(rO, rP, sV)
        wgmma.finish(rO)
        barriers.arrive(v_empty)

    def _exponentiate(
        self,
        rP: cute.Tensor,
        rS: cute.Tensor,
        scale: Float32,
        softmax: Softmax,
        rO: cute.Tensor,
        v_empty: Int32,
    ) -> list[Float32]:
        """Replace each group of probabilities as soon as its product with the values has ended."""
        sums: list[Float32] = []
        for group in range(self.groups):
            if group:  # a loop that never runs; without it, the assembler would wait for all groups at once
                ptx.emit(
                    "{ .reg .pred p; setp.eq.b32 p, $0, 0; again: @p nanosleep.u32 0; @p bra again; }",
                    v_empty,
                )
            if pending := self.groups - 1 - group:
                ptx.emit(f"wgmma.wait_group.sync.aligned {pending};")
            else:
                wgmma.finish(rO)
                barriers.arrive(v_empty)
            sums = softmax.exponentiate_into(rP, rS, scale, self.dtype, (group, self.groups), sums)
        return sums

    @cute.jit
    def _weigh(
        self,
        rP: cute.Tensor,
        rS: cute.Tensor,
        scale: Float32,
        softmax: Softmax,
        rO: cute.Tensor,
        v_empty: Int32,
    ) -> None:
        """Softmax on the maximum as it stands, and again on a new one if that was too low."""
        if cutlass.const_expr(self.heads.invariant):  # exactly as the prologue
            wgmma.finish(rO)
            barriers.arrive(v_empty)
            softmax.step(rS, scale, rO)
            ptx.write(rP, ptx.pack(ptx.read(rS), self.dtype))
        else:
            rSums = ptx.registers(2, Float32)
            ptx.write(rSums, self._exponentiate(rP, rS, scale, softmax, rO, v_empty))
            if cute.arch.vote_any_sync(softmax.needed_update(ptx.read(rSums), self.dtype)):
                ptx.write(
                    rSums, softmax.exponentiate_into(rP, rS, softmax.update_max(rS, scale, rO), self.dtype)
                )
            softmax.add_sums(ptx.read(rSums))


def build(**params: Any) -> tuple[launch.PagedAttention, tuple[Any, ...]]:
    """`params` are those of `Tiling` and of `Heads`."""
    tiling = Tiling(**{x.name: params.pop(x.name) for x in fields(Tiling)})
    heads = Heads(**params)
    of_new_keys = AttentionSm90(heads.of_new_keys(), tiling) if heads.has_second_pass else None
    return launch.build(AttentionSm90(heads, tiling), of_new_keys, pdl=True)
