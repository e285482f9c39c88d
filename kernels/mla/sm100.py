"""MLA on SM100: one persistent block on each SM, for 64 query rows and 64 keys a step.

- A warp for each 16 rows runs the softmax and stores the results. The next four are the producer of the SM90
  kernel, with its ring of half blocks (see `producer` and `storage`). The one after them issues the products.
- Shared memory is five stages of 32 KiB, or nine of 16 KiB for FP8, with their buffers and Q: up to 227 KiB.
- Tensor memory holds the output, two tiles of scores, and the panels of Q that pass through a stage.

A product of 64 rows runs at half of the peak rate, but an output of 128 rows would fill tensor memory. More
rows take the kernel in `pair`.
"""

from functools import partial

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, GridConstant, Int32

from ..attention import epilogue
from ..attention import sm100 as steps
from ..attention.paired import PairedSoftmax
from ..attention.sm100 import Issuer, Plan, SoftmaxWarp
from ..common import barriers, ptx, tma
from ..common.hardware import (
    PANEL_STEPS,
    STEP_BYTES,
    WARP_THREADS,
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    warp_index,
)
from ..common.signature import Build
from ..mma import fragments
from ..mma import sm80 as mma
from ..mma import sm100 as tcgen05
from ..mma.panels import along_rows
from . import launch, tilings
from .dense_producer import PagedProducer
from .formats import SPARSE_FORMATS
from .producer import Producer
from .results import GROUP, GROUP_BYTES, Results
from .rows import VALUE_DIM, Queries
from .scheduler import BLOCK, Scheduler, Split
from .sources import Source
from .sparse_producers import GatherProducer, QuantisedProducer
from .storage import PANEL_BYTES, ROWS, WARP_BYTES, Position, Storage


class AttentionSm100:
    def __init__(self, producer: Producer, overlaps: bool) -> None:
        """If it `overlaps`, a block's scores run under the softmax of the one before.

        That holds two blocks in a ring of two and a half, so it pays only where the producer is quick.
        """
        self.producer, self.overlaps = producer, overlaps
        self.smem, query_steps = producer.smem, PANEL_STEPS * producer.smem.passing_panels
        self.plan = Plan(producer.dtype, ROWS, BLOCK, VALUE_DIM, query_steps=query_steps)
        self.shared_bytes, self.tmem_columns = self.smem.bytes, self.plan.used_columns

    @cute.jit
    def launch(self, source: Source, queries: Queries, results: Results, stream: CUstream) -> None:
        self.kernel(self.producer.describe(source), source, queries, results).launch(
            grid=queries.grid(ROWS, results.division.parts.value),
            block=(WARP_THREADS * self.plan.softmax_warps + 2 * WARPGROUP_THREADS, 1, 1),
            smem=self.smem.bytes,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self, panels: GridConstant[tma.TensorMap], source: Source, queries: Queries, results: Results
    ) -> None:
        warp, issuer = ptx.uniform(warp_index()), self.plan.softmax_warps + WARPGROUP_WARPS
        if warp == issuer - WARPGROUP_WARPS:
            self.smem.initialise()
        schedule = partial(Scheduler.start, source, results.division)
        base = steps.set_up(self.plan, self.smem["steps"], warp == issuer)
        if warp >= issuer:
            cute.arch.setmaxregister_decrease(tilings.TCGEN05_ISSUER_REGISTERS)
            if warp == issuer:
                self.issue(Issuer.start(self.plan, self.smem["steps"], base), schedule(), source)
        elif warp >= issuer - WARPGROUP_WARPS:
            cute.arch.setmaxregister_increase(tilings.TCGEN05_PRODUCER_REGISTERS)
            self.producer.run(schedule(), panels, source, queries)
        else:
            mine = SoftmaxWarp.start(self.plan, self.smem["steps"], base, warp)
            self.attend(mine, schedule(), source, queries, results)

    def _take_queries(self, mine: SoftmaxWarp, position: Position, split: Split) -> Split:
        """Move the first panels of this warp's rows to tensor memory. Returns the split as it is sent."""
        stage, _ = self.smem.ring.wait(position.stage)
        split = self.producer.announced(split)
        words = mma.load_a(stage + warp_index() * WARP_BYTES, PANEL_BYTES, range(self.plan.query_steps))
        barriers.fence_async()
        mine.store_queries(words)
        return split

    def _score(self, issuer: Issuer, position: Position) -> None:
        """S = Q K^T, a stage at a time. The last panel is in the block's buffer."""
        count = PANEL_STEPS * self.smem.stage_panels
        rest = self.producer.row_bytes // STEP_BYTES - self.plan.query_steps
        q = issuer.queries(0) + along_rows(self.smem["queries"], PANEL_BYTES, rest)
        for half in (0, 1):
            k = along_rows(self.smem.ring.wait(position.stage)[0], PANEL_BYTES, count)
            barriers.fence_async()
            if half:
                k += along_rows(self.smem.probabilities(position.buffer.stage()), 0, len(q) - 2 * count)
            issuer.score(q[half * count :][: len(k)], k, fresh=half == 0)
        issuer.post_scores()
        position.buffer.advance(self.smem.buffers)

    def _add_values(self, issuer: Issuer, position: Position) -> None:
        halves = [(*self.smem.ring.take(position.stage, "empty"), True) for _ in range(2)]
        issuer.add_values(0, halves, self.smem.probabilities(position.buffer.stage()))
        position.buffer.advance(self.smem.buffers)

    @cute.jit
    def issue(self, issuer: Issuer, scheduler: Scheduler, source: Source) -> None:
        position, lag = Position.start(), int(self.overlaps)
        while scheduler.has_more():
            split = scheduler.take(source)
            _, empty = self.smem.ring.wait(position.stage)
            split = self.producer.announced(split)
            issuer.take_queries(empty)
            values = Position(position.stage.copy(), position.buffer.copy())
            for block in cutlass.range(split.first, split.stop + lag, unroll=1):
                if block < split.stop:
                    self._score(issuer, position)
                    tcgen05.commit(self.smem["queries_empty"], block == split.stop - 1)
                if block >= split.first + lag:
                    self._add_values(issuer, values)
        issuer.finish()

    @cute.jit
    def attend(
        self, mine: SoftmaxWarp, scheduler: Scheduler, source: Source, queries: Queries, results: Results
    ) -> None:
        position = Position.start()
        results.record_cut(None, source.dense)
        while scheduler.has_more():
            split = scheduler.take(source)
            results.record_cut(split, source.dense)
            keys = self.producer.for_masks(source.keys(split.request, queries.kv_head))
            scale, out_scale = source.scales(split.request)
            split = self._take_queries(mine, position, split)

            softmax, rTop = PairedSoftmax.of(polynomial=False), ptx.registers(2, Float32, -ptx.INF)
            for block in cutlass.range(split.first, split.stop, unroll=1):
                position.stage.advance(self.smem.stages)
                if cutlass.const_expr(self.producer.notes_validity):  # which comes with the second stage
                    position.stage.wait(self.smem["full"])
                position.stage.advance(self.smem.stages)
                rS = mine.scores()
                pending = self.producer.mask(rS, scale, position.buffer.stage(), keys, block, queries)
                results.track_max_logit(rTop, rS, pending)
                sP = self.smem.probabilities(position.buffer.stage()) + warp_index() * WARP_BYTES
                mine.weigh(softmax, rS, pending, sP=sP)
                position.buffer.advance(self.smem.buffers)

            row, gain = self.producer.scorer_row(queries), out_scale * steps.output_gain(self.plan.dtype)
            factors, targets = results.finish_split(softmax, rTop, queries, split, row, gain)
            for group in cutlass.range(VALUE_DIM // GROUP, unroll=1):
                rO = mine.take_output(0, group * GROUP, GROUP)
                store_group(results, split, rO, factors, targets, group, self.plan.dtype)
        mine.finish()


@cute.jit
def store_group(
    results: Results,
    split: Split,
    rO: cute.Tensor,
    factors: list[Float32],
    targets: list[Int32],
    group: Int32,
    dtype: str,
) -> None:
    """Store a group of the columns of 16 rows, as `finish_split` has said. The inputs are of `dtype`."""
    rWords, whole = ptx.registers(GROUP // 4, Int32), split.is_whole()
    out_dtype = "fp16" if dtype == "fp16" else "bf16"
    if whole:
        ptx.write(rWords, ptx.pack_results(fragments.scaled(rO, factors), out_dtype))
    else:
        ptx.write(rWords, results.pack_partial(rO, factors, targets, group))
    for row in cutlass.range_constexpr(2):
        at = results.row_address(targets[row], whole) + group * GROUP_BYTES
        epilogue.store_packed(ptx.read(rWords)[row::2], at, when=targets[row] >= 0)


def _storage(dtype: str) -> Storage:
    stages = tilings.STAGES_FP8 if dtype == "fp8" else tilings.STAGES_16_BITS
    return Storage(stages, readers=1, steps=steps.STEP_BYTES)


def decode(dtype: str, overlaps: bool) -> Build:
    return launch.decode(AttentionSm100(PagedProducer(dtype, _storage(dtype)), overlaps), dtype, pdl=True)


def sparse_decode(kv_format: str, overlaps: bool) -> Build:
    producer = QuantisedProducer(SPARSE_FORMATS[kv_format](), _storage("bf16"))
    return launch.sparse_decode(AttentionSm100(producer, overlaps), producer.fp8, pdl=True)


def sparse_prefill(head_dim: int, overlaps: bool) -> Build:
    producer = GatherProducer(head_dim, _storage("bf16"))
    return launch.sparse_prefill(AttentionSm100(producer, overlaps), head_dim, pdl=True)
