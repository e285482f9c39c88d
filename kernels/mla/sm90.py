"""MLA on SM90: one persistent block of four warpgroups on each SM, for 64 query rows and 64 keys a step.

- The scorer computes Q K^T and the softmax, and leaves the probabilities in the buffer (see `storage`).
- Two accumulators each hold 256 columns of the output: together, half of the SM's registers. They learn
  all they need from the scorer's notes.
- The producer fills the stages (see `producer`).

The scorer keeps as much of Q in registers as fits, which spares shared-memory bandwidth. Left alone, both
accumulators would share the tensor cores with the next block's scores, and leave them idle during its
softmax. So where the ring is long enough, the second accumulator waits until those scores are issued.
Shared memory is five stages of 32 KiB, or nine of 16 KiB for FP8, with their buffers and Q: up to 227 KiB.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, GridConstant, Int32

from ..attention.softmax import Softmax
from ..common import barriers, memory, ptx, tma
from ..common.hardware import (
    MMA_ROWS,
    PANEL_STEPS,
    STEP_BYTES,
    WARP_THREADS,
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    WORD_BYTES,
    thread_index,
    warp_index,
    warpgroup_of,
)
from ..common.pipeline import PipelineState
from ..common.signature import Build
from ..common.tma import TensorMap
from ..common.typing import Register, SharedAddress, Word
from ..mma import sm80 as mma
from ..mma import sm90 as wgmma
from ..mma.panels import Shared, along_rows
from . import launch, tilings
from .accumulators import Direct, Handover, Transposed
from .dense_producer import PagedProducer
from .formats import SPARSE_FORMATS
from .producer import Producer
from .results import Results
from .rows import Queries
from .scheduler import BLOCK, Scheduler, Split, pin
from .sources import Source
from .sparse_producers import GatherProducer, QuantisedProducer
from .storage import (
    ENDS_SPLIT,
    IS_WHOLE,
    MORE_SPLITS,
    PANEL_BYTES,
    ROWS,
    WARP_BYTES,
    Barrier,
    Position,
    Storage,
)

Steps = list[list[Word] | Shared]  # an operand of wgmma

_LAUNCH_REGISTERS = 128
# The warpgroups, in order: the scorer, two accumulators, the producer.
_FIRST_ACCUMULATOR, _FIRST_PRODUCER = WARPGROUP_WARPS, 3 * WARPGROUP_WARPS
_THREADS = 4 * WARPGROUP_THREADS
_TOLD_THREADS = 2 * WARPGROUP_THREADS + WARP_THREADS  # one warp tells two warpgroups


def _set_registers(count: int) -> None:
    grow = count > _LAUNCH_REGISTERS
    (cute.arch.setmaxregister_increase if grow else cute.arch.setmaxregister_decrease)(count)


class AttentionSm90:
    def __init__(self, producer: Producer, tiling: tilings.WgmmaTiling) -> None:
        self.producer, self.tiling = producer, tiling
        self.smem, self.shared_bytes = producer.smem, producer.smem.bytes
        self.accumulator: Direct | Transposed = (
            Transposed() if producer.dtype == "fp8" else Direct(producer.dtype)
        )

    @cute.jit
    def launch(self, source: Source, queries: Queries, results: Results, stream: CUstream) -> None:
        self.kernel(self.producer.describe(source), source, queries, results).launch(
            grid=queries.grid(ROWS, results.division.parts.value),
            block=(_THREADS, 1, 1),
            smem=self.smem.bytes,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self, panels: GridConstant[tma.TensorMap], source: Source, queries: Queries, results: Results
    ) -> None:
        warp = ptx.uniform(warp_index())
        if (warp >= _FIRST_ACCUMULATOR) & (warp < _FIRST_PRODUCER):
            if warp == _FIRST_ACCUMULATOR:
                self.smem.initialise()
                barriers.fence_async()
                if cutlass.const_expr(panels is not None):
                    tma.prefetch_map(panels)
                barriers.arrive_named(Barrier.READY, _TOLD_THREADS)
            thread = thread_index() - WARPGROUP_THREADS
            self.producer.give_head_start(source, results.division, thread, 2 * WARPGROUP_THREADS)
            barriers.sync_named(Barrier.WORK, _TOLD_THREADS)
            _set_registers(self.tiling.accumulator_registers)
            self.accumulate(results, warp - _FIRST_ACCUMULATOR)
        else:
            self.lead(panels, source, queries, results, warp)

    @cute.jit
    def lead(
        self, panels: TensorMap | None, source: Source, queries: Queries, results: Results, warp: Int32
    ) -> None:
        """The two roles that follow the scheduler."""
        scheduler = Scheduler.start(source, results.division)
        if warp == 0:
            leads = cute.arch.lane_idx() == 0
            memory.store(self.smem["has_work"], [Int32(scheduler.has_more())], when=leads)
            barriers.arrive_named(Barrier.WORK, _TOLD_THREADS)
        barriers.sync_named(Barrier.READY, _TOLD_THREADS)
        if warp < _FIRST_ACCUMULATOR:
            _set_registers(self.tiling.scorer_registers)
            self.score(scheduler, source, queries, results, warp)
        else:
            _set_registers(self.tiling.producer_registers)
            self.producer.run(scheduler, panels, source, queries)

    def _take_queries(self, position: Position, split: Split, warp: Int32) -> tuple[Steps, Split]:
        """Wait for a split's Q. Returns it as an operand, and the split as the producer sends it."""
        passing, kept = PANEL_STEPS * self.smem.passing_panels, self.tiling.register_steps
        tile, empty = self.smem.ring.wait(position.stage)
        split = self.producer.announced(split)
        words = mma.load_a(tile + warp * WARP_BYTES, PANEL_BYTES, range(passing))
        words += mma.load_a(self.smem["queries"] + warp * WARP_BYTES, PANEL_BYTES, range(kept - passing))
        barriers.fence_async()
        barriers.arrive(empty)
        staying = along_rows(
            self.smem["queries"], PANEL_BYTES, self.producer.row_bytes // STEP_BYTES - passing
        )
        return [*wgmma.in_registers(words), *staying[kept - passing :]], split

    def _start_scores(self, rS: cute.Tensor, q: Steps, position: Position) -> None:
        steps = PANEL_STEPS * self.smem.stage_panels
        for half in (0, 1):
            k = along_rows(self.smem.ring.wait(position.stage)[0], PANEL_BYTES, steps)
            if half:
                k += along_rows(self.smem.probabilities(position.buffer.stage()), 0, len(q) - 2 * steps)
            if self.producer.needs_fence and half == 0:
                barriers.fence_async()
            wgmma.start(rS, q[half * steps :][: len(k)], k, self.producer.dtype, fresh=half == 0)

    @cute.jit
    def score(
        self, scheduler: Scheduler, source: Source, queries: Queries, results: Results, warp: Int32
    ) -> None:
        position = Position.start()
        rS = ptx.registers(BLOCK // 2, Float32)
        results.record_cut(None, source.dense)
        while scheduler.has_more():
            split = scheduler.take(source)
            results.record_cut(split, source.dense)
            # Pinned, or the assembler would work it out in each step, between the softmax and P V.
            ending = pin(
                ENDS_SPLIT | Int32(split.is_whole()) * IS_WHOLE | Int32(scheduler.has_more()) * MORE_SPLITS
            )
            keys = self.producer.for_masks(source.keys(split.request, queries.kv_head))
            scale = ptx.uniform(source.scales(split.request)[0])
            q, split = self._take_queries(position, split, warp)
            softmax, rTop = Softmax.start(), ptx.registers(2, Float32, -ptx.INF)

            buffer = Int32(0)
            for block in cutlass.range(split.first, split.stop, unroll=1):
                # S = Q K^T, a stage at a time. Once it is issued, the second accumulator may go on.
                last = block == split.stop - 1
                self._start_scores(rS, q, position)
                if cutlass.const_expr(self.tiling.staggers):
                    barriers.arrive(self._resume(buffer), block > split.first)
                wgmma.finish(rS)
                buffer = position.buffer.stage()
                barriers.sync_named(Barrier.SCORER, WARPGROUP_THREADS)
                barriers.arrive(self.smem["queries_empty"], last)

                # The softmax; then P, and the factors that rescale O, go to the accumulators.
                pending = self.producer.mask(rS, scale, buffer, keys, block, queries)
                results.track_max_logit(rTop, rS, pending)
                factors = softmax.step_apart(rS, pending)
                probabilities = ptx.pack(ptx.read(rS), self.accumulator.dtype)
                mma.store_a(self.smem.probabilities(buffer) + warp * WARP_BYTES, probabilities)
                self._note("rescale", buffer, factors, warp)
                leads = thread_index() == 0
                memory.store(self.smem.note("ending", buffer), [ptx.select(last, ending, 0)], when=leads)
                barriers.arrive(position.buffer.barrier(self.smem["scored"]))
                if cutlass.const_expr(not self.tiling.staggers):
                    barriers.arrive(self._resume(buffer), block < split.stop - 1)
                position.buffer.advance(self.smem.buffers)

            self._finish_split(softmax, rTop, source, queries, results, split, buffer, warp)
            barriers.arrive(self._resume(buffer))

    def _resume(self, buffer: Int32) -> SharedAddress:
        """The barrier that lets the second accumulator add a block, or both store a finished split."""
        return self.smem["resume"] + buffer * barriers.BARRIER_BYTES

    def _note(self, name: str, buffer: Int32, values: list[Register], warp: Int32) -> None:
        lane = cute.arch.lane_idx()
        at = (
            self.smem.note(name, buffer)
            + (warp * MMA_ROWS + (lane >> 2) + (lane & 1) * (MMA_ROWS // 2)) * WORD_BYTES
        )
        memory.store(at, [ptx.select((lane & 1) == 0, *values)], when=(lane & 2) == 0)

    def _finish_split(
        self,
        softmax: Softmax,
        rTop: cute.Tensor,
        source: Source,
        queries: Queries,
        results: Results,
        split: Split,
        buffer: Int32,
        warp: Int32,
    ) -> None:
        """Store the statistics of this thread's two rows, and note what becomes of their outputs."""
        out_scale, first_row = source.scales(split.request)[1], queries.first_row(ROWS) + warp * MMA_ROWS
        factors, targets = results.finish_split(
            softmax, rTop, queries, split, first_row, out_scale, bounded=self.accumulator.bounded
        )
        self._note("normalise", buffer, factors, warp)
        self._note("targets", buffer, targets, warp)

    @cute.jit
    def accumulate(self, results: Results, warp: Int32) -> None:
        group = warpgroup_of(warp)
        stage, buffer = PipelineState.start(2 - group), PipelineState.start(1)
        ending = ptx.uniform(memory.load(self.smem["has_work"])[0]) * MORE_SPLITS
        while (ending & MORE_SPLITS) != 0:
            stage.advance(self.smem.stages)  # past Q
            acc = self.accumulator.zeros()
            ending = Int32(0)
            while ending == 0:
                # Wait for a block's P, and rescale O.
                for _ in cutlass.range_constexpr(2):
                    stage.advance(self.smem.stages)
                buffer.advance(self.smem.buffers)
                buffer.wait(self.smem["scored"])
                (ending,) = memory.load(self.smem.note("ending", buffer.stage()))
                self.accumulator.scale(acc, self.smem.note("rescale", buffer.stage()), warp)
                ending = ptx.uniform(ending)
                barriers.fence_async()  # for the probabilities: here, since the scorer is what binds
                # O += P V. A split's last stage is kept, for its result to leave through.
                if (group == 1) & (ending == 0):
                    buffer.wait(self.smem["resume"])
                self.accumulator.add(
                    acc, self.smem.probabilities(buffer.stage()), self.smem.ring.tile(stage.stage()), warp
                )
                barriers.arrive(stage.barrier(self.smem["empty"]), ending == 0)
            self._store(acc, results, stage, buffer, ending, warp)

    def _store(
        self,
        acc: list[cute.Tensor],
        results: Results,
        stage: PipelineState,
        buffer: PipelineState,
        ending: Int32,
        warp: Int32,
    ) -> None:
        def release() -> None:
            barriers.fence_async()
            barriers.arrive(stage.barrier(self.smem["empty"]))

        buffer.wait(self.smem["resume"])
        barriers.sync_named(Barrier.ACCUMULATOR_0 + warpgroup_of(warp), WARPGROUP_THREADS)
        normalise, targets = (self.smem.note(name, buffer.stage()) for name in ("normalise", "targets"))
        handover = Handover(self.smem.ring.tile(stage.stage()), normalise, targets, release)
        self.accumulator.store(acc, results, handover, (ending & IS_WHOLE) != 0, warp)


def decode(dtype: str) -> Build:
    tiling = tilings.WGMMA_DENSE_FP8 if dtype == "fp8" else tilings.WGMMA_DENSE
    return launch.decode(AttentionSm90(PagedProducer(dtype, Storage(tiling.stages)), tiling), dtype, pdl=True)


def sparse_decode(kv_format: str) -> Build:
    tiling = tilings.WGMMA_SPARSE_DECODE
    producer = QuantisedProducer(SPARSE_FORMATS[kv_format](), Storage(tiling.stages))
    return launch.sparse_decode(AttentionSm90(producer, tiling), producer.fp8, pdl=True)


def sparse_prefill(head_dim: int) -> Build:
    tiling = tilings.WGMMA_SPARSE_PREFILL
    producer = GatherProducer(head_dim, Storage(tiling.stages))
    return launch.sparse_prefill(AttentionSm90(producer, tiling), head_dim, pdl=True)
