"""Sol-Attn on SM100: tcgen05, TMA and tensor memory, with one persistent block of 320 threads on each SM.

A tile of rows is two adjacent query blocks, side by side in each quarter of the lanes, and a thread block
holds one or two such tiles. It walks the union of their routes, so that one load serves up to four query
blocks. A tile takes a step of 64 keys if either of its blocks wants them; the other block's probabilities
are zeros.

- Warps 0 to 3 run the softmax of each tile's first query block, and warps 4 to 7 that of its second.
- Warp 8 takes query blocks from a global counter, reads their routes and loads. Warp 9 issues the products.
- Shared memory is a ring of 7 stages of K and V, 225 KiB, or 14 with heads of 64. Each has a message for
  every query block. Q passes through the ring to tensor memory: from shared memory, it would bind the
  products.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import GridConstant, Int32

from ..attention import sm100 as steps
from ..attention.paired import PairedSoftmax
from ..attention.sm100 import Issuer, Plan, SoftmaxWarp
from ..common import barriers, memory, ptx, signature, tma
from ..common.barriers import BARRIER_BYTES
from ..common.hardware import (
    MMA_ROWS,
    PANEL_COLUMNS,
    PANEL_ROW_BYTES,
    STEP_BYTES,
    WARP_THREADS,
    WORD_BITS,
    WORD_BYTES,
    place_in_warpgroup,
    thread_index,
    warp_index,
    warpgroup_of,
)
from ..common.pipeline import PipelineState, Ring, Stage
from ..common.tma import TensorMap
from ..common.typing import Index, SharedAddress
from ..mma import sm80 as mma
from ..mma.panels import along_rows
from . import blocks
from .balance import heaviest_first, shifted
from .blocks import BLOCK, HEAD_DIM, PANEL_BYTES, Problem
from .messages import MASKED_KEYS, MESSAGE_BYTES, QUERIES, STOP, Tensors, Work, send_block, send_means
from .persistent import Persistent

_PRODUCER, _ISSUER = 8, 9
_MOST_BLOCKS = 4
_READERS = (1 << _MOST_BLOCKS) - 1  # in a message's first word
_PAIR = 0b11  # the readers that are one tile of rows


def _message(ring: Ring, stage: Int32, block: Index) -> SharedAddress:
    return ring.storage["messages"] + stage * (_MOST_BLOCKS * MESSAGE_BYTES) + block * MESSAGE_BYTES


@dataclass(frozen=True)
class Sender:
    """Lane c writes the message for query block c. Its first word is kind | readers."""

    ring: cutlass.Constexpr[Ring]
    state: PipelineState

    def acquire(self, readers: Index, kind: Index, payload: list[Index]) -> Stage:
        lane = cute.arch.lane_idx()
        at = _message(self.ring, self.state.stage(), lane)
        stage = self.ring.acquire(self.state)
        memory.store(at, [kind | readers, *payload], when=lane < _MOST_BLOCKS)
        cute.arch.sync_warp()
        return stage


@cute.jit
def _send_exact(sender: Sender, source: Tensors, gRoute: cute.Tensor, work: Work, problem: Problem) -> None:
    """Lane c reads the route of query block c, a word ahead."""
    lane, start, stop = cute.arch.lane_idx(), work.start, work.stop
    route, reads = memory.address(gRoute, work.batch, work.head, work.block + lane), lane < work.count
    following = memory.load(route + blocks.word_of(start) * WORD_BYTES, when=reads & (start < stop))[0]
    first_word, stop_word = blocks.words_of(start, stop)
    for word in cutlass.range(first_word, stop_word, unroll=1):
        mine = following & blocks.word_in_range(word, start, stop)
        following = memory.load(
            route + word * WORD_BYTES + WORD_BYTES, when=reads & (word * WORD_BITS + WORD_BITS < stop)
        )[0]
        wanted = cute.arch.warp_redux_sync(mine, "or")
        while wanted != 0:
            bit = ptx.lowest_bit(wanted)
            wanted &= wanted - 1
            readers = ptx.ballot(((mine >> bit) & 1) != 0)
            send_block(sender, source, work, word * WORD_BITS + bit, readers, problem, problem.scale < 0.0)


@cute.jit
def _produce(
    ring: cutlass.Constexpr[Ring],
    maps: tuple[TensorMap, ...],
    gRoute: cute.Tensor,
    gCounters: cute.Tensor,
    problem: Problem,
    row_tiles: int,
) -> None:
    sender, index = Sender(ring, PipelineState.start()), cute.arch.block_idx()[0]
    tile_bytes = ring.stage_bytes // 2
    problem.wait_for_copies()
    shifts = heaviest_first(gCounters, problem)
    while index < problem.total_tiles:
        index = shifted(index, shifts, problem)
        work = Work.of(problem, index)
        for tile in cutlass.range_constexpr(row_tiles):
            stage, row = sender.acquire(0, QUERIES, [index, 0, 0]), (work.block + 2 * tile) * BLOCK
            Tensors(maps[:1], ring.stage_bytes).load(stage, row, work.batch, work.head)
        barriers.wait_for_prior_grid()  # for the route; results are stored only after a later message
        send_means(sender, Tensors(maps[3:], tile_bytes), gRoute, work)
        _send_exact(sender, Tensors(maps[1:3], tile_bytes), gRoute, work, problem)
        index = cute.arch.grid_dim()[0] + memory.take_ticket(memory.address(gCounters))
    barriers.arrive(sender.acquire(0, STOP, [0, 0, 0])[1], cute.arch.lane_idx() == 0)


def _receive(ring: Ring, state: PipelineState) -> tuple[Int32, Int32]:
    """Wait for the next stage. Returns it, and the first word of its messages."""
    stage = state.stage()
    ring.wait(state)
    return stage, ptx.uniform(memory.load(_message(ring, stage, 0))[0])


class AttentionSm100(Persistent):
    threads = WARP_THREADS * (_ISSUER + 1)

    def __init__(self, dtype: str, row_tiles: int, stages: int, polynomial: bool, head_dim: int) -> None:
        self.plan = Plan(dtype, 2 * BLOCK, BLOCK, head_dim, row_tiles, head_dim * 2 // STEP_BYTES)
        self.panels = head_dim // PANEL_COLUMNS
        self.tile_bytes = self.panels * PANEL_BYTES
        self.query_blocks, self.polynomial = 2 * row_tiles, polynomial
        self.storage = memory.SharedStorage(
            ring=stages * 2 * self.tile_bytes,
            messages=stages * _MOST_BLOCKS * MESSAGE_BYTES,
            steps=steps.STEP_BYTES,
            full=stages * BARRIER_BYTES,
            empty=stages * BARRIER_BYTES,
        )
        self.ring = Ring(self.storage, stages, 2 * self.tile_bytes)
        self.shared_bytes, self.tmem_columns = self.storage.bytes, self.plan.used_columns

    def describe(self, inputs: tuple[cute.Tensor, ...]) -> list[TensorMap]:
        """Q comes two blocks at a time."""
        return [tma.tile_map(inputs[0], 1, 2 * BLOCK, self.panels), *blocks.tensor_maps(inputs)[1:]]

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
        thread = thread_index()
        warp = ptx.uniform(warp_index(thread))
        self.ring.init(thread, full=1, empty=1)
        base = steps.set_up(self.plan, self.storage["steps"], warp == _ISSUER)
        if warp == _PRODUCER:
            _produce(
                self.ring, (mQ, mK, mV, mKMean, mVMean), routing[0], gCounters, problem, self.plan.row_tiles
            )
        elif warp == _ISSUER:
            self.issue(Issuer.start(self.plan, self.storage["steps"], base))
        else:
            self.attend(
                SoftmaxWarp.start(self.plan, self.storage["steps"], base, warp), warp, gOut, gLse, problem
            )

    @cute.jit
    def issue(self, issuer: Issuer) -> None:
        state = PipelineState.start()
        stage, header = _receive(self.ring, state)
        while header < STOP:
            for _ in cutlass.range_constexpr(self.plan.row_tiles):
                issuer.take_queries(self.ring.barrier("empty", stage))
                stage, header = _receive(self.ring, state)
            # The open step: its tile of rows or -1, its stage, and whether it is that stage's last.
            open_tile, open_stage, open_frees = Int32(-1), Int32(0), Int32(0)
            while header < QUERIES:
                for tile in cutlass.range_constexpr(self.plan.row_tiles):
                    if ((header >> 2 * tile) & _PAIR) != 0:
                        keys = along_rows(self.ring.tile(stage), PANEL_BYTES, self.plan.query_steps)
                        issuer.score(issuer.queries(tile), keys)
                        issuer.post_scores()
                        self._add_values(issuer, open_tile, open_stage, open_frees)
                        open_tile, open_stage = Int32(tile), stage
                        open_frees = Int32(((header & _READERS) >> 2 * tile + 2) == 0)
                stage, header = _receive(self.ring, state)
            self._add_values(issuer, open_tile, open_stage, open_frees)
        issuer.finish()

    @cute.jit
    def _add_values(self, issuer: Issuer, tile: Int32, stage: Int32, frees: Int32) -> None:
        if tile >= 0:
            sV = self.ring.tile(stage) + self.tile_bytes
            issuer.add_values(tile, [(sV, self.ring.barrier("empty", stage), frees)])

    @cute.jit
    def attend(
        self, mine: SoftmaxWarp, warp: Int32, gOut: cute.Tensor, gLse: cute.Tensor | None, problem: Problem
    ) -> None:
        state, side, first_row = (
            PipelineState.start(),
            warpgroup_of(warp),
            place_in_warpgroup(warp) * MMA_ROWS,
        )
        stage, header = _receive(self.ring, state)
        while header < STOP:
            # New query blocks: move Q to tensor memory.
            index = ptx.uniform(memory.load(_message(self.ring, stage, 0), 2)[1])
            for tile in cutlass.range_constexpr(self.plan.row_tiles):
                sQ = self.ring.tile(stage) + (side * BLOCK + first_row) * PANEL_ROW_BYTES
                words = mma.load_a(sQ, 2 * PANEL_BYTES, range(self.plan.query_steps))
                barriers.fence_async()
                mine.store_queries(words, tile)
                stage, header = _receive(self.ring, state)

            # A stage's steps. Its messages are read before the last of them ends, which may free it.
            softmaxes = [PairedSoftmax.of(self.polynomial) for _ in range(self.plan.row_tiles)]
            while header < QUERIES:
                for tile in cutlass.range_constexpr(self.plan.row_tiles):
                    readers = (header >> 2 * tile) & _PAIR
                    if ((readers >> side) & 1) != 0:
                        rS, scale = mine.scores(), problem.scale
                        if header >= MASKED_KEYS:
                            _, group, *live = memory.load(_message(self.ring, stage, 2 * tile + side), 4)
                            scale = blocks.mask_scores(rS, live, group, problem)
                        mine.weigh(softmaxes[tile], rS, scale, tile)
                    elif readers != 0:
                        mine.skip()
                stage, header = _receive(self.ring, state)

            batch, head, split, first = problem.locate(index)
            for tile in cutlass.range_constexpr(self.plan.row_tiles):
                rO, block = mine.take_output(tile, 0, self.plan.columns), 2 * tile + side
                if block < problem.tile_blocks:
                    place = (batch, head, split, (first + block) * BLOCK + first_row)
                    blocks.store_result(rO, softmaxes[tile], gOut, gLse, place, problem, self.plan.dtype)
        mine.finish()


def build(
    dtype: str, split: bool, row_tiles: int, stages: int, polynomial: bool, head_dim: int = HEAD_DIM
) -> signature.Build:
    attention = AttentionSm100(dtype, row_tiles, stages, polynomial, head_dim)
    return blocks.build(attention, dtype, split, head_dim)
