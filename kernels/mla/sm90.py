"""MLA on SM90: one persistent block of four warpgroups on each SM, for 64 query rows and 64 keys a step.

- The scorer computes Q K^T and the softmax, and leaves the weights in the stage (see `stages`).
- Two accumulators each hold 256 columns of the output: together, half of the SM's registers. They learn
  all they need from the scorer's notes.
- The producer fills the slots (see `feed`).

The scorer keeps as much of Q in registers as fits, which spares shared-memory bandwidth. Left alone, both
accumulators would share the tensor cores with the next block's scores, and leave them idle during its
softmax. So where the ring is long enough, the second accumulator waits until those scores are issued.
Shared memory is five slots of 32 KiB, or nine of 16 KiB for FP8, with their stages and Q: up to 227 KiB.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, GridConstant, Int32

from ..common import hopper, memory, mma, ptx, wgmma
from ..common.pipeline import Cursor
from ..common.softmax import Softmax, row_values
from .accumulators import Direct, Exit, Transposed
from .feed import Feed
from .rows import Queries, Results
from .schedule import BLOCK, Balanced, Piece
from .stages import ENDS_PIECE, IS_WHOLE, MORE_PIECES, PANEL_BYTES, ROWS, Position

_LAUNCH_REGISTERS = 128
_SCORER_BARRIER = 1
_ACCUMULATOR_BARRIER = 2  # and 3
_READY_BARRIER = 4  # the mbarriers are initialised
_WORK_BARRIER = 5  # it is known whether the block has work


def _set_registers(count: int) -> None:
    grow = count > _LAUNCH_REGISTERS
    (cute.arch.setmaxregister_increase if grow else cute.arch.setmaxregister_decrease)(count)


class Hopper:
    def __init__(self, feed: Feed, schedule: Any, out_dtype: str) -> None:
        self.feed = feed
        self.stages = feed.stages
        self.schedule = schedule
        self.accumulator: Any = Transposed() if feed.dtype == "fp8" else Direct(out_dtype)

    @cute.jit
    def launch(self, source: Any, queries: Queries, results: Results, parts: Int32, stream: CUstream) -> None:
        self.kernel(self.feed.describe(source), source, queries, results).launch(
            grid=queries.grid(ROWS, parts),
            block=(512, 1, 1),
            smem=self.stages.bytes,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self, panels: GridConstant[hopper.TensorMap], source: Any, queries: Queries, results: Results
    ) -> None:
        warp = ptx.uniform(cute.arch.thread_idx()[0] >> 5)
        if (warp >= 4) & (warp < 12):
            if warp == 4:
                self.stages.initialise()
                hopper.fence_async()
                if cutlass.const_expr(panels is not None):
                    hopper.prefetch_map(panels)
                hopper.signal_group(_READY_BARRIER, 256 + 32)
            hopper.sync_group(_WORK_BARRIER, 256 + 32)
            _set_registers(self.feed.registers[1])
            self.accumulate(results, warp - 4)
        else:
            self.lead(panels, source, queries, results, warp)

    @cute.jit
    def lead(self, panels: Any, source: Any, queries: Queries, results: Results, warp: Int32) -> None:
        """The two roles that follow the schedule."""
        schedule = self.schedule.start(source, queries.requests, results.parts)
        if warp == 0:
            leads = cute.arch.lane_idx() == 0
            memory.store(self.stages.at("has_work"), [Int32(schedule.has_more())], when=leads)
            hopper.signal_group(_WORK_BARRIER, 256 + 32)
        hopper.sync_group(_READY_BARRIER, 256 + 32)
        if warp < 4:
            _set_registers(self.feed.registers[0])
            self.score(schedule, source, queries, results, warp)
        else:
            _set_registers(self.feed.registers[2])
            position = Position.start()
            while schedule.has_more():
                piece = schedule.take(source)
                keys = source.keys(piece.request, queries.tile(ROWS)[0])
                self.feed.send(position, panels, keys, piece, queries)
            memory.admit_next_kernel()  # the merge; any sooner, its launch slows this kernel

    def _take_slot(self, position: Position) -> Int32:
        position.slot.wait(self.stages.at("full"))
        slot = self.stages.slot(position.slot)
        position.slot.advance(self.stages.slots)
        return slot

    def _take_queries(self, position: Position, warp: Int32) -> list[Any]:
        """Wait for a piece's Q, and return it as an operand."""
        passing, kept = 4 * self.stages.passing_panels, self.feed.register_steps
        empty = position.slot.barrier(self.stages.at("empty"))
        words = mma.load_a(self._take_slot(position) + warp * 16 * 128, PANEL_BYTES, passing)
        words += mma.load_a(self.stages.at("queries") + warp * 16 * 128, PANEL_BYTES, kept - passing)
        hopper.fence_async()
        hopper.arrive(empty)
        staying = wgmma.along_rows(
            self.stages.at("queries"), PANEL_BYTES, self.feed.row_bytes // 32 - passing
        )
        return wgmma.in_registers(words) + staying[kept - passing :]

    def _start_scores(self, rS: cute.Tensor, q: list[Any], position: Position) -> None:
        steps = 4 * self.stages.slot_panels
        for half in (0, 1):
            k = wgmma.along_rows(self._take_slot(position), PANEL_BYTES, steps)
            if half:
                k += wgmma.along_rows(self.stages.weights(position.stage.stage()), 0, len(q) - 2 * steps)
            if self.feed.needs_fence and half == 0:
                hopper.fence_async()
            wgmma.start(rS, q[half * steps :][: len(k)], k, self.feed.dtype, fresh=half == 0)

    @cute.jit
    def score(self, schedule: Any, source: Any, queries: Queries, results: Results, warp: Int32) -> None:
        position = Position.start()
        rS = ptx.registers(BLOCK // 2, Float32)
        if cutlass.const_expr(self.schedule is Balanced):
            results.record_cut(None)
        while schedule.has_more():
            piece = schedule.take(source)
            if cutlass.const_expr(self.schedule is Balanced):
                results.record_cut(piece)
            ending = (
                ENDS_PIECE | Int32(piece.is_whole()) * IS_WHOLE | Int32(schedule.has_more()) * MORE_PIECES
            )
            keys = source.keys(piece.request, queries.tile(ROWS)[0])
            scale = ptx.uniform(source.scales(piece.request)[0])
            q = self._take_queries(position, warp)
            softmax, rTop = Softmax.start(), ptx.registers(2, Float32, -ptx.INF)

            stage = Int32(0)
            for block in cutlass.range(piece.first, piece.stop, unroll=1):
                last = block == piece.stop - 1
                self._start_scores(rS, q, position)
                if cutlass.const_expr(self.feed.staggers):
                    hopper.arrive(self._resume(stage), block > piece.first)
                wgmma.finish(rS)
                stage = position.stage.stage()
                hopper.sync_group(_SCORER_BARRIER, 128)  # all have read the panel that the weights replace
                hopper.arrive(self.stages.at("queries_empty"), last)

                pending = self.feed.mask(rS, scale, stage, keys, block, queries)
                if cutlass.const_expr(results.gMaxLogits is not None):
                    ptx.write(
                        rTop, [ptx.fmax(rTop[i], ptx.fmax(*row_values(rS, i)) * pending) for i in (0, 1)]
                    )
                factors = softmax.step_apart(rS, pending)
                weights = ptx.pack(ptx.read(rS), self.accumulator.dtype)
                mma.store_a(self.stages.weights(stage) + warp * 16 * 128, weights)
                self._note("rescale", stage, factors, warp)
                leads = cute.arch.thread_idx()[0] == 0
                memory.store(self.stages.note("ending", stage), [ptx.select(last, ending, 0)], when=leads)
                hopper.arrive(position.stage.barrier(self.stages.at("scored")))
                if cutlass.const_expr(not self.feed.staggers):
                    hopper.arrive(self._resume(stage), block < piece.stop - 1)
                position.stage.advance(self.stages.count)

            self._settle(softmax, rTop, source, queries, results, piece, stage, warp)
            hopper.arrive(self._resume(stage))

    def _resume(self, stage: Int32) -> Int32:
        """The barrier that lets the second accumulator add a block, or both store a finished piece."""
        return self.stages.at("resume") + stage * hopper.BARRIER_BYTES

    def _note(self, name: str, stage: Int32, values: list[Any], warp: Int32) -> None:
        lane = cute.arch.lane_idx()
        at = self.stages.note(name, stage) + (warp * 16 + (lane >> 2) + (lane & 1) * 8) * 4
        memory.store(at, [ptx.select((lane & 1) == 0, *values)], when=(lane & 2) == 0)

    def _settle(
        self,
        softmax: Softmax,
        rTop: cute.Tensor,
        source: Any,
        queries: Queries,
        results: Results,
        piece: Piece,
        stage: Int32,
        warp: Int32,
    ) -> None:
        """Store the statistics of this thread's two rows, and note what becomes of their outputs."""
        lane, slot, whole = cute.arch.lane_idx(), piece.slot(cute.arch.block_idx()[1]), piece.is_whole()
        kv_head, first_row = queries.tile(ROWS)
        out_scale = source.scales(piece.request)[1]
        # A partial that is bounded needs no gain but the descale.
        rFactors = ptx.registers(
            4, Float32, ptx.select(whole | (not self.accumulator.bounded), out_scale, 1.0)
        )
        factors, targets = [], []
        for half, lse in enumerate(softmax.finish(rFactors)):
            row = queries.row(piece.request, kv_head, first_row + warp * 16 + (lane >> 2) + 8 * half)
            factors.append(rFactors[2 * half] * results.settle(row, lse, whole, slot, writes=(lane & 3) == 0))
            targets.append(results.target(row, piece))
            results.store_max_logit(row, rTop[half])
            if self.accumulator.bounded:
                memory.store(
                    results.gain(targets[half], lane & 3), [out_scale], when=row.inside & (piece.parts > 1)
                )
        self._note("normalise", stage, factors, warp)
        self._note("targets", stage, targets, warp)

    @cute.jit
    def accumulate(self, results: Results, warp: Int32) -> None:
        group = warp >> 2
        slot, stage = Cursor.start(2 - group), Cursor.start(1)
        ending = ptx.uniform(memory.load(self.stages.at("has_work"))[0]) * MORE_PIECES
        while (ending & MORE_PIECES) != 0:
            slot.advance(self.stages.slots)  # past Q
            acc = self.accumulator.zeros()
            ending = Int32(0)
            while ending == 0:
                for _ in cutlass.range_constexpr(2):
                    slot.advance(self.stages.slots)
                stage.advance(self.stages.count)
                stage.wait(self.stages.at("scored"))
                (ending,) = memory.load(self.stages.note("ending", stage.stage()))
                self.accumulator.scale(acc, self.stages.note("rescale", stage.stage()), warp)
                ending = ptx.uniform(ending)
                hopper.fence_async()  # for the weights: here, since the scorer is what binds
                if (group == 1) & (ending == 0):
                    stage.wait(self.stages.at("resume"))
                self.accumulator.add(acc, self.stages.weights(stage.stage()), self.stages.slot(slot), warp)
                hopper.arrive(slot.barrier(self.stages.at("empty")), ending == 0)
            self._store(acc, results, slot, stage, ending, warp)

    def _store(
        self,
        acc: list[cute.Tensor],
        results: Results,
        slot: Cursor,
        stage: Cursor,
        ending: Int32,
        warp: Int32,
    ) -> None:
        def release() -> None:
            hopper.fence_async()
            hopper.arrive(slot.barrier(self.stages.at("empty")))

        stage.wait(self.stages.at("resume"))
        hopper.sync_group(_ACCUMULATOR_BARRIER + (warp >> 2), 128)  # all have read the values
        normalise, targets = (self.stages.note(name, stage.stage()) for name in ("normalise", "targets"))
        way = Exit(self.stages.slot(slot), normalise, targets, release)
        self.accumulator.store(acc, results, way, (ending & IS_WHOLE) != 0, warp)
