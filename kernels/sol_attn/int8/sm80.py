"""INT8 Sol-Attn on mma.sync: the kernels of `sol_attn.sm80` and `sol_attn.sm120`, with a second main loop.

That loop fills the same ring anew. The queries' record comes in place of Q, and the keys' in place of K. It
has barriers of its own under TMA, and needs no mask.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ...attention.sm80 import KEYS, VALUES, Mainloop, Tiling
from ...attention.softmax import Softmax
from ...common import barriers, memory, ptx, signature, tma
from ...common.hardware import PANEL_ROW_BYTES, VECTOR_BYTES, thread_index
from ...common.pipeline import PipelineState
from ...common.typing import Condition, GlobalAddress, SharedAddress, Word
from ...mma import sm80 as mma
from .. import sm80, sm120
from ..blocks import HEAD_DIM, Problem
from . import records
from .records import PRODUCT_STEPS, RECORD_BYTES, USED_BYTES, Sizes
from .softmax import Step


@dataclass(frozen=True, kw_only=True)
class RoundedRoute(sm80.Route):
    query_record: GlobalAddress
    key_records: GlobalAddress

    def groups(self) -> tuple[Int32, Int32]:
        return Int32(0), Int32(0)

    def load_queries(self, sQ: SharedAddress, full: SharedAddress) -> None:
        self.load_record(sQ, self.query_record, full, self.block)

    def load(self, to: SharedAddress, values: bool, full: SharedAddress) -> None:
        block = self.state[sm80.LOAD]
        if values:
            self.load_block(to, self.describe(2), block, full)
        else:
            self.load_record(to, self.key_records + Int64(block) * RECORD_BYTES, full, block)

    def load_record(
        self, to: SharedAddress, record: GlobalAddress, full: SharedAddress, block: Int32
    ) -> None:
        mine, stride = thread_index() * VECTOR_BYTES, sm80.THREADS * VECTOR_BYTES
        for first in range(0, USED_BYTES, stride):
            wanted: Condition = block < self.problem.blocks
            if first + stride > USED_BYTES:
                wanted &= mine < USED_BYTES - first
            memory.copy_async(to + mine + first, record + mine + first, when=wanted)


@dataclass(frozen=True, kw_only=True)
class RoundedTmaRoute(RoundedRoute, sm120.TmaRoute):
    @cute.jit
    def load_record(
        self, to: SharedAddress, record: GlobalAddress, full: SharedAddress, block: Int32
    ) -> None:
        if self.issues(block, full):
            with cute.arch.elect_one():
                barriers.expect_bytes(full, USED_BYTES, arrives=True)
                tma.load_bytes(to, record, USED_BYTES, full)


class RoundedMainloop(Mainloop):
    def __init__(self, first: Mainloop) -> None:
        first_barriers = (first.tiling.stages + 1) * barriers.BARRIER_BYTES * first.tma
        super().__init__(first.dtype, HEAD_DIM, first.tiling, tma=first.tma, state_bytes=first_barriers)
        self.register_steps = PRODUCT_STEPS
        assert not first.tiling.shared_q_panels

    @cute.jit
    def add_keys(self, source: RoundedRoute, rO: cute.Tensor, softmax: Softmax) -> None:
        first_row, first_key = self.warp_origin()
        queries = Sizes.of(source.query_record)
        records.apply_query_offsets(softmax, source.query_record, first_row)
        rQ = self._prologue(source, self.ring.tile(0) + self.q_offset + first_row * PANEL_ROW_BYTES)
        state = PipelineState.start()

        for _ in cutlass.range(source.steps(), unroll=1):
            # S = ZERO + the keys' offsets + Q K^T, in steps.
            sK, refill = self._wait(source, state, KEYS)
            keys = Sizes.of(sK)
            sums = self._sums(rQ, sK, first_key, queries.per_step * keys.per_step, refill)
            sV, refill = self._wait(source, state, VALUES)
            refill()
            # P = exp2(S - row_max), and O += P V.
            step = Step.of(softmax, sums, queries.step * keys.step)
            if step.exceeds_max():
                step.update_max(rO)
            source.look_ahead()
            softmax.add_sums(step.exponentiate())
            values = self.tiles.values(sV + first_key * PANEL_ROW_BYTES, self.panel_bytes)
            mma.add_values(rO, step.rS, self.rows, values, self.dtype)
        cute.arch.cp_async_wait_group(0)

    def _sums(
        self,
        rQ: list[Word],
        sK: SharedAddress,
        first_key: Int32,
        per_step: Float32,
        refill: Callable[[], None],
    ) -> list[Int32]:
        first, words = (
            records.first_sums(sK, per_step, first_key, self.tiling.warp_keys, self.rows),
            2 * self.rows,
        )
        keys = self.tiles.keys(sK + first_key * PANEL_ROW_BYTES, self.panel_bytes)
        return mma.product(
            first, lambda step: rQ[step * words :][:words], keys, PRODUCT_STEPS, mma.CODES, refill
        )


class Attention(sm80.AttentionSm80):
    rounded_route: type[RoundedRoute] = RoundedRoute

    def __init__(self, mainloop: Mainloop) -> None:
        super().__init__(mainloop)
        self.rounded_loop = RoundedMainloop(mainloop)
        self.shared_bytes = self.rounded_loop.ring.storage.bytes

    def index_of_result(self) -> Int32:
        """In a form that the assembler does not work out early, which would spill at 32 rows a warp."""
        return ptx.uniform(super().index_of_result())

    def add_keys(
        self,
        inputs: sm80.Inputs,
        routing: tuple[cute.Tensor, ...],
        problem: Problem,
        rO: cute.Tensor,
        softmax: Softmax,
    ) -> None:
        gRoute, gRecords, gUnrounded, gRounded = routing
        self.mainloop.add_keys(self.route.of(inputs, problem, gRoute, gUnrounded), rO, softmax)
        cute.arch.sync_threads()  # the ring is free

        batch, head, _, block = problem.locate(cute.arch.block_idx()[0])
        route = self.rounded_route.of(
            inputs,
            problem,
            gRoute,
            gRounded,
            query_record=records.locate(gRecords, batch, head, records.QUERIES, block),
            # Pinned, or the kernel spills at 32 rows a warp.
            key_records=records.locate(gRecords, batch, ptx.uniform(head), records.KEYS),
        )
        self.rounded_loop.add_keys(route, rO, softmax)


class TmaAttention(Attention, sm120.AttentionSm120):
    rounded_route = RoundedTmaRoute


def build(dtype: str, split: bool, tma: bool, **tiling: int) -> signature.Build:
    mainloop = Mainloop(dtype, HEAD_DIM, Tiling(**tiling), tma=tma)
    return records.build((TmaAttention if tma else Attention)(mainloop), dtype, split)
