"""Sol-Attn on SM100: tcgen05, TMA and tensor memory, with one persistent block of 320 threads on each SM.

A tile of rows is two adjacent query blocks, side by side in each quarter of the lanes, and a thread block
holds one or two such tiles. It walks the union of their routes, so that one load serves up to four query
blocks. A tile takes a step of 64 keys if either of its blocks wants them; the other block's probabilities
are zeros.

- Warps 0 to 3 run the softmax of each tile's first query block, and warps 4 to 7 that of its second.
- Warp 8 takes query blocks from a global counter, reads their routes and loads. Warp 9 issues the products.
- Shared memory is a ring of 7 stages of K and V, 225 KiB. Each stage has a message for every query block.
  Q passes through the ring to tensor memory: read from shared memory, it would bind the products.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import GridConstant, Int32

from ..attention import sm100 as steps
from ..attention.paired import PairedSoftmax
from ..attention.sm100 import Issuer, Plan, SoftmaxWarp
from ..common import barriers, memory, ptx, tma
from ..common.barriers import BARRIER_BYTES
from ..common.pipeline import PipelineState, Ring
from ..common.tma import TensorMap
from ..mma import sm80 as mma
from ..mma.panels import along_rows
from . import blocks
from .blocks import BLOCK, HEAD_DIM, PANEL_BYTES, TILE_BYTES, Problem
from .messages import MASKED_KEYS, QUERIES, STOP, Tensors, Work, send_block, send_means
from .persistent import Persistent

_PRODUCER, _ISSUER = 8, 9
_STAGES = 7
_MESSAGE_BYTES = 16
_MOST_BLOCKS = 4
_STAGE_MESSAGES = _MOST_BLOCKS * _MESSAGE_BYTES
_STORAGE = memory.SharedStorage(
    ring=_STAGES * 2 * TILE_BYTES,
    messages=_STAGES * _STAGE_MESSAGES,
    steps=steps.STEP_BYTES,
    full=_STAGES * BARRIER_BYTES,
    empty=_STAGES * BARRIER_BYTES,
)
_RING = Ring(_STORAGE, _STAGES, 2 * TILE_BYTES)


def _message(stage: Int32, block: Any) -> Int32:
    return _STORAGE["messages"] + stage * _STAGE_MESSAGES + block * _MESSAGE_BYTES


@dataclass(frozen=True)
class Sender:
    """Lane c writes the message for query block c. Its first word is kind | readers."""

    state: PipelineState

    def acquire(self, readers: Any, kind: Any, payload: list[Any]) -> tuple[Int32, Int32]:
        lane = cute.arch.lane_idx()
        at = _message(self.state.stage(), lane)
        stage = _RING.acquire(self.state)
        memory.store(at, [kind | readers, *payload], when=lane < _MOST_BLOCKS)
        cute.arch.sync_warp()
        return stage


@cute.jit
def _send_exact(sender: Sender, source: Tensors, gRoute: cute.Tensor, work: Work, problem: Problem) -> None:
    """Lane c reads the route of query block c, a word ahead."""
    lane, start, stop = cute.arch.lane_idx(), work.start, work.stop
    route, reads = memory.address(gRoute, work.batch, work.head, work.block + lane), lane < work.count
    following = memory.load(route + (start >> 5) * 4, when=reads & (start < stop))[0]
    for word in cutlass.range(start >> 5, (stop + 31) >> 5, unroll=1):
        mine = following & blocks.word_in_range(word, start, stop)
        following = memory.load(route + word * 4 + 4, when=reads & (word * 32 + 32 < stop))[0]
        wanted = cute.arch.warp_redux_sync(mine, "or")
        while wanted != 0:
            bit = ptx.lowest_bit(wanted)
            wanted &= wanted - 1
            readers = ptx.ballot(((mine >> bit) & 1) != 0)
            send_block(sender, source, work, word * 32 + bit, readers, problem, problem.scale < 0.0)


@cute.jit
def _produce(
    maps: tuple[TensorMap, ...], gRoute: cute.Tensor, gCounters: cute.Tensor, problem: Problem, row_tiles: int
) -> None:
    sender, index = Sender(PipelineState.start()), cute.arch.block_idx()[0]
    while index < problem.total_tiles:
        work = Work.of(problem, index)
        for tile in cutlass.range_constexpr(row_tiles):
            stage, row = sender.acquire(0, QUERIES, [index, 0, 0]), (work.block + 2 * tile) * BLOCK
            Tensors(maps[:1], 2 * TILE_BYTES).load(stage, row, work.batch, work.head)
        barriers.wait_for_prior_grid()  # for the route; results are stored only after a later message
        send_means(sender, Tensors(maps[3:], TILE_BYTES), gRoute, work)
        _send_exact(sender, Tensors(maps[1:3], TILE_BYTES), gRoute, work, problem)
        index = cute.arch.grid_dim()[0] + memory.take_ticket(memory.address(gCounters))
    barriers.arrive(sender.acquire(0, STOP, [0, 0, 0])[1], cute.arch.lane_idx() == 0)


def _receive(state: PipelineState) -> tuple[Int32, Int32]:
    """Wait for the next stage. Returns it, and the first word of its messages."""
    stage = state.stage()
    _RING.wait(state)
    return stage, ptx.uniform(memory.load(_message(stage, 0))[0])


class AttentionSm100(Persistent):
    threads = 32 * (_ISSUER + 1)

    def __init__(self, dtype: str, row_tiles: int, polynomial: bool) -> None:
        self.plan = Plan(dtype, 2 * BLOCK, BLOCK, HEAD_DIM, row_tiles, HEAD_DIM // 16)
        self.query_blocks, self.polynomial = 2 * row_tiles, polynomial
        self.shared_bytes, self.tmem_columns = _STORAGE.bytes, self.plan.used_columns

    def describe(self, inputs: Any) -> list[Any]:
        """Q comes two blocks at a time."""
        return [tma.tile_map(inputs[0], 1, 2 * BLOCK, 2), *blocks.tensor_maps(inputs)[1:]]

    @cute.kernel
    def kernel(
        self,
        mQ: GridConstant[TensorMap],
        mK: GridConstant[TensorMap],
        mV: GridConstant[TensorMap],
        mKMean: GridConstant[TensorMap],
        mVMean: GridConstant[TensorMap],
        routing: tuple[cute.Tensor, ...],
        gCounters: cute.Tensor,
        gOut: cute.Tensor,
        gLse: cute.Tensor | None,
        problem: Problem,
    ) -> None:
        thread = cute.arch.thread_idx()[0]
        warp = ptx.uniform(thread >> 5)
        _RING.init(thread, full=1, empty=1)
        base = steps.set_up(self.plan, _STORAGE["steps"], warp == _ISSUER)
        if warp == _PRODUCER:
            _produce((mQ, mK, mV, mKMean, mVMean), routing[0], gCounters, problem, self.plan.row_tiles)
        elif warp == _ISSUER:
            self.issue(Issuer.start(self.plan, _STORAGE["steps"], base))
        else:
            self.attend(
                SoftmaxWarp.start(self.plan, _STORAGE["steps"], base, warp), warp, gOut, gLse, problem
            )

    @cute.jit
    def issue(self, issuer: Issuer) -> None:
        state = PipelineState.start()
        stage, header = _receive(state)
        while header < STOP:
            for _ in cutlass.range_constexpr(self.plan.row_tiles):
                issuer.take_queries(_RING.barrier("empty", stage))
                stage, header = _receive(state)
            # The open step: its tile of rows or -1, its stage, and whether it is that stage's last.
            open_tile, open_stage, open_frees = Int32(-1), Int32(0), Int32(0)
            while header < QUERIES:
                for tile in cutlass.range_constexpr(self.plan.row_tiles):
                    if ((header >> 2 * tile) & 3) != 0:
                        keys = along_rows(_RING.tile(stage), PANEL_BYTES, HEAD_DIM // 16)
                        issuer.score(issuer.queries(tile), keys)
                        issuer.post_scores()
                        self._add_values(issuer, open_tile, open_stage, open_frees)
                        open_tile, open_stage = Int32(tile), stage
                        open_frees = Int32(((header & 15) >> 2 * tile + 2) == 0)
                stage, header = _receive(state)
            self._add_values(issuer, open_tile, open_stage, open_frees)
        issuer.finish()

    @cute.jit
    def _add_values(self, issuer: Issuer, tile: Int32, stage: Int32, frees: Int32) -> None:
        if tile >= 0:
            issuer.add_values(tile, [(_RING.tile(stage) + TILE_BYTES, _RING.barrier("empty", stage), frees)])

    @cute.jit
    def attend(
        self, mine: SoftmaxWarp, warp: Int32, gOut: cute.Tensor, gLse: cute.Tensor | None, problem: Problem
    ) -> None:
        state, side, first_row = PipelineState.start(), warp >> 2, (warp & 3) * 16
        stage, header = _receive(state)
        while header < STOP:
            # New query blocks: move Q to tensor memory.
            index = ptx.uniform(memory.load(_message(stage, 0), 2)[1])
            for tile in cutlass.range_constexpr(self.plan.row_tiles):
                sQ = _RING.tile(stage) + (side * BLOCK + first_row) * 128
                words = mma.load_a(sQ, 2 * PANEL_BYTES, range(HEAD_DIM // 16))
                barriers.fence_async()
                mine.store_queries(words, tile)
                stage, header = _receive(state)

            # A stage's steps. Its messages are read before the last of them ends, which may free it.
            softmaxes = [PairedSoftmax.of(self.polynomial) for _ in range(self.plan.row_tiles)]
            while header < QUERIES:
                for tile in cutlass.range_constexpr(self.plan.row_tiles):
                    readers = (header >> 2 * tile) & 3
                    if ((readers >> side) & 1) != 0:
                        rS, scale = mine.scores(), problem.scale
                        if header >= MASKED_KEYS:
                            _, group, *live = memory.load(_message(stage, 2 * tile + side), 4)
                            scale = blocks.mask_scores(rS, live, group, problem)
                        mine.weigh(softmaxes[tile], rS, scale, tile)
                    elif readers != 0:
                        mine.skip()
                stage, header = _receive(state)

            batch, head, split, first = problem.locate(index)
            for tile in cutlass.range_constexpr(self.plan.row_tiles):
                rO, block = mine.take_output(tile, 0, HEAD_DIM), 2 * tile + side
                if block < problem.tile_blocks:
                    place = (batch, head, split, (first + block) * BLOCK + first_row)
                    blocks.store_result(rO, softmaxes[tile], gOut, gLse, place, self.plan.dtype)
        mine.finish()


def build(dtype: str, split: bool, row_tiles: int, polynomial: bool) -> tuple[Any, tuple[Any, ...]]:
    return blocks.build(AttentionSm100(dtype, row_tiles, polynomial), dtype, split)
