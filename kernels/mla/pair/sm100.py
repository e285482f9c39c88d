"""MLA on SM100 with `cta_group::2`: a persistent pair of blocks, for 128 query rows and 64 keys a step.

Each block has 64 of the rows, and half of the head dimension of every key, which is also its half of the
values. So a pair loads and widens each byte once. The price is that scores come in two terms: see `steps`.

- Warps 0 to 3 run the softmax and store the results. The next four are the producer (see `producers`).
- Warp 8 of the leader issues all products. That of the other block tells it when a stage there is full.
- Shared memory is five stages of 40 KiB, or eight of 24 KiB for FP8, and 16 KiB for the softmax's trades.
- Tensor memory holds the output, the scores, the probabilities and all of Q.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, GridConstant, Int32

from ...attention.paired import PairedSoftmax
from ...attention.sm100 import output_gain
from ...common import barriers, ptx, tma
from ...common.barriers import BARRIER_BYTES
from ...common.hardware import (
    PANEL_ROW_BYTES,
    STEP_BYTES,
    WARP_THREADS,
    WARPGROUP_WARPS,
    warp_index,
)
from ...common.pipeline import PipelineState, Stage
from ...common.signature import Build
from ...common.typing import Condition
from ...mma import sm80 as mma
from ...mma import sm100 as tcgen05
from ...mma.panels import along_rows
from .. import launch, tilings
from ..results import GROUP, Results
from ..rows import Queries
from ..scheduler import Scheduler, Split
from ..sm100 import store_group
from ..sources import Source
from ..storage import PANEL_BYTES, ROWS, Storage
from . import steps
from .formats import HALF_FORMATS
from .producers import HalfGather, HalfPaged, HalfProducer, HalfQuantised
from .steps import PAIR, Issuer, SoftmaxWarp, rank

_FIRST_PRODUCER, _ISSUER = WARPGROUP_WARPS, 2 * WARPGROUP_WARPS
_GROUPS = steps.OUTPUT_COLUMNS // GROUP  # in each half


class AttentionPair:
    def __init__(self, producer: HalfProducer) -> None:
        self.producer, self.smem, self.shared_bytes = producer, producer.smem, producer.smem.bytes
        self.value_steps = producer.value_bytes // STEP_BYTES
        self.rest_steps = producer.rest_bytes // STEP_BYTES
        self.tmem_columns = steps.QUERIES + (self.value_steps + self.rest_steps) * steps.STEP_COLUMNS

    @cute.jit
    def launch(self, source: Source, queries: Queries, results: Results, stream: CUstream) -> None:
        tiles, *others = queries.grid(PAIR * ROWS, results.division.parts.value)
        self.kernel(self.producer.describe(source), source, queries, results).launch(
            grid=(PAIR * tiles, *others),
            block=(WARP_THREADS * (_ISSUER + 1), 1, 1),
            cluster=(PAIR, 1, 1),
            smem=self.smem.bytes,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self, panels: GridConstant[tma.TensorMap], source: Source, queries: Queries, results: Results
    ) -> None:
        warp, dtype, at = ptx.uniform(warp_index()), self.producer.dtype, self.smem["steps"]
        if warp == _FIRST_PRODUCER:
            self.smem.initialise()
            self.smem.ring.init(cute.arch.lane_idx(), relayed=WARP_THREADS)
        base = steps.set_up(at, warp == _ISSUER)
        scheduler = Scheduler.start(source, results.division)
        if warp < _FIRST_PRODUCER:
            mine = SoftmaxWarp.start(dtype, at, self.smem["trades"], base, warp)
            self.attend(mine, warp, scheduler, source, queries, results)
        elif warp < _ISSUER:
            self.producer.run(scheduler, panels, source, queries)
        elif rank() == 0:
            self.issue(Issuer.start(dtype, at, base), scheduler, source)
        else:
            self.relay(scheduler, source)
        tcgen05.sync_pair()  # neither block may end while the other can still reach it
        if warp == _ISSUER:
            tcgen05.free(base, PAIR)

    def _relay_stage(self, state: PipelineState) -> None:
        state.wait(self.smem["full"])
        barriers.fence_async()
        tcgen05.signal_leader(self.smem.ring.take(state, "relayed")[1])

    @cute.jit
    def relay(self, scheduler: Scheduler, source: Source) -> None:
        state = PipelineState.start()
        while scheduler.has_more():
            split = scheduler.take(source)
            self._relay_stage(state)
            split = self.producer.announced(split)
            for _ in cutlass.range(split.first - 1, split.stop, unroll=1):  # from Q's second stage on
                self._relay_stage(state)

    def _wait_for_both(self, state: PipelineState) -> Stage:
        state.wait(self.smem["relayed"])
        return self.smem.ring.wait(state)

    def _score(self, issuer: Issuer, state: PipelineState) -> None:
        rest = along_rows(self.smem.probabilities(state.stage()), 0, self.rest_steps)
        stage, _ = self._wait_for_both(state)
        barriers.fence_async()
        issuer.score(along_rows(stage, PANEL_BYTES, self.value_steps) + rest)

    def _add_values(self, issuer: Issuer, state: PipelineState, fresh: Condition) -> None:
        stage, empty = self.smem.ring.take(state, "empty")
        issuer.add_values(stage, self.smem.ring.stage_bytes, empty, fresh)

    @cute.jit
    def issue(self, issuer: Issuer, scheduler: Scheduler, source: Source) -> None:
        keys = PipelineState.start()
        while scheduler.has_more():
            split = scheduler.take(source)
            empties = [self._wait_for_both(keys)[1] for _ in range(PAIR)]
            split = self.producer.announced(split)
            issuer.wait_until_ready()
            for i in cutlass.range_constexpr(PAIR):
                tcgen05.commit_to_pair(empties[i])
            tcgen05.commit_to_pair(self.smem["queries_empty"])

            # A block's scores run under the softmax of the one before.
            values = keys.copy()
            self._score(issuer, keys)
            for block in cutlass.range(split.first, split.stop, unroll=1):
                if block < split.stop - 1:
                    issuer.wait_until_ready()
                    self._score(issuer, keys)
                self._add_values(issuer, values, block == split.first)

    def _take_queries(self, mine: SoftmaxWarp, warp: Int32, state: PipelineState, split: Split) -> Split:
        """Move this warp's half of 32 rows to tensor memory. Returns the split as it is sent."""
        stages = []
        for _ in range(PAIR):
            stages.append(state.stage())
            self.smem.ring.wait(state)
        split, stage = self.producer.announced(split), ptx.select(steps.half_of(warp) == 0, *stages)
        sQ, sRest = self.smem.ring.tile(stage), self.smem.probabilities(stage)
        for side, row in enumerate(steps.rows_of(warp)):
            at = row * PANEL_ROW_BYTES
            mine.store_queries(side, 0, mma.load_a(sQ + at, PANEL_BYTES, range(self.value_steps)))
            if self.rest_steps:
                mine.store_queries(side, self.value_steps, mma.load_a(sRest + at, 0, range(self.rest_steps)))
        barriers.fence_async()
        mine.post_ready()
        return split

    @cute.jit
    def attend(
        self,
        mine: SoftmaxWarp,
        warp: Int32,
        scheduler: Scheduler,
        source: Source,
        queries: Queries,
        results: Results,
    ) -> None:
        state = PipelineState.start()
        results.record_cut(None, source.dense)
        while scheduler.has_more():
            split = scheduler.take(source)
            results.record_cut(split, source.dense)
            keys = self.producer.for_masks(source.keys(split.request, queries.kv_head))
            scale, out_scale = source.scales(split.request)
            split = self._take_queries(mine, warp, state, split)

            softmax, rTop = PairedSoftmax.of(polynomial=False), ptx.registers(2, Float32, -ptx.INF)
            for block in cutlass.range(split.first, split.stop, unroll=1):
                if cutlass.const_expr(self.producer.notes_validity):
                    state.wait(self.smem["full"])
                rS = mine.scores(more=block < split.stop - 1)
                pending = self.producer.mask(rS, scale, state.stage(), keys, block, queries)
                results.track_max_logit(rTop, rS, pending)
                mine.weigh(softmax, rS, pending)
                state.advance(self.smem.stages)

            row, gain = self.producer.scorer_row(queries), out_scale * output_gain(mine.dtype)
            factors, targets = results.finish_split(softmax, rTop, queries, split, row, gain)
            sides = [(factors, targets), (mine.trade(factors), mine.trade(targets))]
            mine.wait_for_output()
            for side in cutlass.range_constexpr(2):
                for i in cutlass.range(_GROUPS, unroll=1):
                    rO, group = mine.output(side, i * GROUP, GROUP), steps.half_of(warp) * _GROUPS + i
                    store_group(results, split, rO, *sides[side], group, mine.dtype)


def _storage(dtype: str) -> Storage:
    stages = tilings.PAIR_STAGES_FP8 if dtype == "fp8" else tilings.PAIR_STAGES_16_BITS
    return Storage(
        stages,
        readers=1,
        trades=steps.TRADE_BYTES,
        relayed=stages.count * BARRIER_BYTES,
        steps=steps.STEP_BYTES,
    )


def decode(dtype: str) -> Build:
    return launch.decode(AttentionPair(HalfPaged(dtype, _storage(dtype))), dtype, pdl=True)


def sparse_decode(kv_format: str) -> Build:
    producer = HalfQuantised(HALF_FORMATS[kv_format](), _storage("bf16"))
    return launch.sparse_decode(AttentionPair(producer), producer.fp8, pdl=True)


def sparse_prefill(head_dim: int) -> Build:
    return launch.sparse_prefill(AttentionPair(HalfGather(head_dim, _storage("bf16"))), head_dim, pdl=True)
