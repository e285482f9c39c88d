"""MLA on SM90: one persistent block of four warpgroups on each SM, for 64 query rows and 64 keys a step.

- The scorer computes Q K^T and the softmax, and leaves the weights in the stage (see `stages`).
- Two accumulators each hold 256 columns of the output: together, half of the SM's registers.
- The producer fills the stages (see `feeds`).

The scorer keeps as much of Q in registers as fits, which spares shared-memory bandwidth. It works one
block ahead of the accumulators, so the tensor cores are on the values while it runs the softmax.
Shared memory is Q and two stages of 72 KiB, or for FP8 Q and four stages of 40 KiB.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, GridConstant, Int32

from ..common import hopper, memory, mma, ptx, wgmma
from ..common.pipeline import Cursor
from ..common.softmax import Softmax, row_values
from .accumulators import Direct, Transposed
from .feeds import Feed
from .rows import Queries, Results
from .schedule import BLOCK, Balanced, Piece
from .stages import PANEL_BYTES, ROWS

_LAUNCH_REGISTERS = 128
_SCORER_BARRIER = 1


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
            grid=(queries.tiles(ROWS), parts, 1),
            block=(512, 1, 1),
            smem=self.stages.bytes,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self, panels: GridConstant[hopper.TensorMap], source: Any, queries: Queries, results: Results
    ) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        warp = ptx.uniform(cute.arch.thread_idx()[0] >> 5)
        if cutlass.const_expr(panels is not None):
            if warp == 12:
                hopper.prefetch_map(panels)
        schedule = self.schedule.start(source, queries.requests)
        self.stages.initialise()
        if warp < 4:
            _set_registers(self.feed.registers[0])
            self.score(schedule, source, queries, results, warp)
        elif warp < 12:
            _set_registers(self.feed.registers[1])
            self.accumulate(schedule, source, queries, results, warp - 4)
        else:
            _set_registers(self.feed.registers[2])
            cursor = Cursor.start()
            while schedule.has_more():
                piece = schedule.take(source)
                self.feed.send(
                    cursor, panels, source.keys(piece.request, queries.tile(ROWS)[0]), piece, queries
                )

    def _take_queries(self, cursor: Cursor, warp: Int32) -> list[Int32]:
        """Wait for a piece's Q, and return the fragments that stay in registers."""
        hopper.wait(self.stages.barriers("queries_full"), cursor.next_piece())
        hopper.fence_async()
        return mma.load_a(self.stages.queries() + warp * 16 * 128, PANEL_BYTES, self.feed.register_steps)

    @cute.jit
    def score(self, schedule: Any, source: Any, queries: Queries, results: Results, warp: Int32) -> None:
        cursor = Cursor.start()
        rS = ptx.registers(BLOCK // 2, Float32)
        if cutlass.const_expr(self.schedule is Balanced):
            results.record_cut(None)
        while schedule.has_more():
            piece = schedule.take(source)
            if cutlass.const_expr(self.schedule is Balanced):
                results.record_cut(piece)
            keys = source.keys(piece.request, queries.tile(ROWS)[0])
            scale = ptx.uniform(source.scales(piece.request)[0])
            q = wgmma.in_registers(self._take_queries(cursor, warp))
            softmax, rTop = Softmax.start(), ptx.registers(2, Float32, -ptx.INF)

            for block in cutlass.range(piece.first, piece.stop, unroll=1):
                stage = cursor.stage()
                self._start_scores(rS, q, cursor)
                wgmma.finish(rS)
                hopper.sync_group(_SCORER_BARRIER, 128)  # all have read the panel that the weights replace
                hopper.release(self.stages.barriers("queries_empty"), block == piece.stop - 1)

                self.feed.mask(rS, scale, stage, keys, block, queries)
                if cutlass.const_expr(results.gMaxLogits is not None):
                    ptx.write(
                        rTop, [ptx.fmax(rTop[half], ptx.fmax(*row_values(rS, half))) for half in (0, 1)]
                    )
                factors = softmax.step_apart(rS, Float32(1))
                mma.store_a(
                    self.stages.weights(stage) + warp * 16 * 128,
                    ptx.pack(ptx.read(rS), self.accumulator.dtype),
                )
                self._note("rescale", stage, factors, warp)
                if block == piece.stop - 1:
                    self._note(
                        "normalise", stage, _settle(softmax, rTop, source, queries, results, piece), warp
                    )
                hopper.fence_async()
                hopper.sync_and_release(cursor.barrier(self.stages.barriers("scored")))
                cursor.advance(self.stages.count)

    def _start_scores(self, rS: cute.Tensor, q: list[Any], cursor: Cursor) -> None:
        steps = self.feed.row_bytes // 32
        q = q + wgmma.along_rows(self.stages.queries(), PANEL_BYTES, steps)[len(q) :]
        k = wgmma.along_rows(self.stages.tile(cursor.stage()), PANEL_BYTES, steps)
        for half, panels in enumerate(self.stages.halves):
            cursor.wait(self.stages.barriers(f"full{half}"))
            if half in self.feed.fenced_halves:
                hopper.fence_async()
            part = slice(4 * panels.start, 4 * panels.stop)
            wgmma.start(rS, q[part], k[part], self.feed.dtype, fresh=half == 0)

    def _note(self, name: str, stage: Int32, factors: list[Float32], warp: Int32) -> None:
        lane = cute.arch.lane_idx()
        at = self.stages.note(name, stage) + (warp * 16 + (lane >> 2) + (lane & 1) * 8) * 4
        memory.store(at, [ptx.select((lane & 1) == 0, *factors)], when=(lane & 2) == 0)

    @cute.jit
    def accumulate(self, schedule: Any, source: Any, queries: Queries, results: Results, warp: Int32) -> None:
        cursor = Cursor.start()
        while schedule.has_more():
            piece = schedule.take(source)
            acc = self.accumulator.zeros()
            for left in cutlass.range(piece.stop - piece.first, 0, -1, unroll=1):
                stage = cursor.stage()
                cursor.wait(self.stages.barriers("scored"))
                self.accumulator.scale(acc, self.stages.note("rescale", stage), warp)
                first_half = cursor.barrier(self.stages.barriers("empty0"))
                self.accumulator.add(
                    acc, self.stages.weights(stage), self.stages.tile(stage), warp, first_half
                )
                if left == 1:
                    self.accumulator.scale(acc, self.stages.note("normalise", stage), warp)
                hopper.sync_and_release(cursor.barrier(self.stages.barriers("empty1")))
                cursor.advance(self.stages.count)
            self.accumulator.store(acc, queries, results, piece, warp)


def _settle(
    softmax: Softmax, rTop: cute.Tensor, source: Any, queries: Queries, results: Results, piece: Piece
) -> list[Float32]:
    """Store the statistics of this thread's two rows, and return what multiplies their outputs."""
    thread = cute.arch.thread_idx()[0]
    kv_head, first_row = queries.tile(ROWS)
    rFactors = ptx.registers(4, Float32, source.scales(piece.request)[1])
    factors = []
    for half, lse in enumerate(softmax.finish(rFactors)):
        row = queries.row(
            piece.request, kv_head, first_row + (thread >> 5) * 16 + ((thread & 31) >> 2) + 8 * half
        )
        slot = piece.slot(cute.arch.block_idx()[1])
        factors.append(
            rFactors[2 * half] * results.settle(row, lse, piece.is_whole(), slot, writes=(thread & 3) == 0)
        )
        results.store_max_logit(row, rTop[half])
    return factors
