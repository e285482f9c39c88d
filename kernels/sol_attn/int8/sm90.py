"""INT8 Sol-Attn on wgmma. Scalar work binds it, so no warp may idle while the tensor cores run.

- Warpgroups 0 and 1 (240 registers) each take query blocks of their own. A step is 64 x 64. It issues the
  previous tile's P V before its softmax, and the next tile's Q K^T in the middle of it.
- Two warps of warpgroup 2 are their `producer`s. Records are small, so the two share no load.
- Shared memory, 204 KiB: for each, a ring of 5 records, Q's second tile, and a tile of 255s for the BIAS.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Int32

from ...common import barriers, memory, ptx
from ...common.barriers import BARRIER_BYTES
from ...common.pipeline import PinnedRing, PipelineState, Ring
from ..blocks import BLOCK, PANEL_BYTES, Problem
from ..persistent import Persistent
from . import records
from .consumer import Consumer
from .producer import NOTE, STAGE_BYTES, Producer
from .records import SECOND

_CONSUMERS, _STAGES = 2, 5
_OWN = memory.SharedStorage(
    ring=_STAGES * STAGE_BYTES, residual=PANEL_BYTES, ones=PANEL_BYTES, full=256, empty=256, indices=512
)
_RING = Ring(_OWN, _STAGES, STAGE_BYTES)


def _fill(tile: Int32, source: Any = None) -> None:
    """A warpgroup copies a tile, or fills it with ones."""
    mine = (cute.arch.thread_idx()[0] & 127) * 16
    for at in (mine + first for first in range(0, PANEL_BYTES, 128 * 16)):
        memory.store(tile + at, [-1] * 4 if source is None else memory.load(source + at, 4))
    barriers.fence_async()


class Attention(Persistent):
    query_blocks, threads, shared_bytes = 1, 128 * (_CONSUMERS + 1), _CONSUMERS * _OWN.bytes

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def describe(self, inputs: Any) -> list[Any]:
        return list(inputs)

    @cute.kernel
    def kernel(
        self,
        gRecords: cute.Tensor,
        gChannels: cute.Tensor,
        gRoute: cute.Tensor,
        gCounters: cute.Tensor,
        gOut: cute.Tensor,
        gLse: cute.Tensor | None,
        problem: Problem,
    ) -> None:
        thread = cute.arch.thread_idx()[0]
        warp = ptx.uniform(thread >> 5)
        mine = ptx.select(warp < 4 * _CONSUMERS, warp >> 2, warp & 1)
        ring = PinnedRing(_RING, ptx.uniform(memory.shared_base() + mine * _OWN.bytes))
        if warp < 4 * _CONSUMERS:
            _fill(ring["ones"])
            stage = thread & 127
            barriers.init(ring["full"] + stage * BARRIER_BYTES, 1, when=stage < _STAGES)
            barriers.init(ring["empty"] + stage * BARRIER_BYTES, 128, when=stage < _STAGES)
        barriers.publish()
        barriers.wait_for_prior_grid()
        if warp >= 4 * _CONSUMERS:
            cute.arch.setmaxregister_decrease(24)
            if warp < 5 * _CONSUMERS:
                blocks = cute.arch.grid_dim()[0]
                first, counter = mine * blocks + cute.arch.block_idx()[0], memory.address(gCounters)
                Producer(ring, PipelineState.start(), problem).run(
                    first, gRecords, gRoute, counter, _CONSUMERS * blocks
                )
        else:
            cute.arch.setmaxregister_increase(240)
            self.attend(ring, warp, gChannels, gOut, gLse, problem)

    @cute.jit
    def attend(
        self,
        ring: PinnedRing,
        warp: Int32,
        gChannels: cute.Tensor,
        gOut: cute.Tensor,
        gLse: Any,
        problem: Problem,
    ) -> None:
        position, rStages, first_row = PipelineState.start(), ptx.registers(4, Int32, 0), (warp & 3) * 16
        ptx.write(rStages, ring.wait(position), 2)
        while ptx.uniform(memory.load(rStages[2] + NOTE)[0]) >= 0:
            record = rStages[2]
            index, steps, masked, _ = map(ptx.uniform, memory.load(record + NOTE, 4))
            # For want of a register, each warp keeps the index in shared memory.
            memory.store(ring["indices"] + (warp & 3) * 4, [index], when=cute.arch.lane_idx() == 0)
            consumer, sharp = (
                Consumer.start(ring, position, problem, rStages, first_row),
                records.is_sharp(record),
            )
            if sharp:
                # Copy Q's second tile out of the ring, once the warpgroup has finished with the previous one.
                barriers.sync_named(1 + (warp >> 2), 128)
                _fill(ring["residual"], record + SECOND)
                barriers.sync_named(1 + (warp >> 2), 128)
            consumer.run(steps, masked, sharp)

            cute.arch.sync_warp()
            batch, head, split, block = problem.locate(
                ptx.uniform(memory.load(ring["indices"] + (warp & 3) * 4)[0])
            )
            place = (batch, head, split, block * BLOCK + first_row)
            consumer.state.store(consumer.rO, gChannels, gOut, gLse, place, self.dtype)


def build(dtype: str, split: bool) -> tuple[Any, tuple[Any, ...]]:
    return records.build(Attention(dtype), dtype, split)
