"""Sol-Attn on SM90: wgmma, TMA and warp specialisation.

One persistent block of 512 threads runs on each SM and takes tiles of three adjacent query blocks from
a global counter. The numbers here are those of the operator's `Tiling`.

- Warpgroups 0 to 2 (160 registers) each own one query block, with Q and the output in registers.
  A step is 64 x 64: scores, softmax, values. The three overlap each other's softmax with their wgmma.
  An unmasked step trusts the running maximum, and is taken again if it should not have.
- One warp of warpgroup 3 (32 registers) walks the three routes and loads each key block once, for all
  the warpgroups that want it: an exact block is 32 KiB for 2.1 MFLOP, so L2 bandwidth is scarce.
- Shared memory is a ring of 7 stages of K and V, 225 KiB. Queries pass through it too; see `mailbox`.
- At head dimension 64, a stage is half the size and a consumer needs only 112 registers. A long sequence
  has 14 stages, and a fourth consumer, which hides more of each step's latency.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, GridConstant, Int32

from ..attention.softmax import Softmax
from ..common import barriers, memory, ptx, signature, tma
from ..common.hardware import (
    MMA_ROWS,
    PANEL_ROW_BYTES,
    STEP_BYTES,
    WARP_THREADS,
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    WORD_BITS,
    place_in_warpgroup,
    warp_index,
    warpgroup_of,
)
from ..common.tma import TensorMap
from ..common.typing import Condition, SharedAddress
from ..mma import sm80 as mma
from ..mma import sm90 as wgmma
from ..mma.panels import along_rows, down_columns
from . import blocks, mailbox
from .balance import heaviest_first, shifted
from .blocks import BLOCK, HEAD_DIM, PANEL_BYTES, VALUE_STEPS, Problem
from .messages import MASKED_KEYS, QUERIES, STOP, Source, Tensors, Work, send_block, send_means
from .persistent import Persistent

_CHUNK = WARP_THREADS * WORD_BITS  # key blocks whose route bits the producer warp holds at once


@dataclass(frozen=True, kw_only=True)
class Tiling:
    consumers: int
    stages: int
    consumer_registers: int
    producer_registers: int


class Barrier(barriers.NamedBarriers):
    """Where each consumer's warps agree to take a step again."""

    RETRY_0, RETRY_1, RETRY_2, RETRY_3 = 1, 2, 3, 4


@cute.jit
def _send_neighbours(sender: mailbox.Sender, source: Source, work: Work, problem: Problem) -> None:
    """The blocks that are exact whatever the route. In a short sequence, they are half of the work."""
    first, stop = cutlass.max(work.block - 1, work.start), cutlass.min(work.block + work.count + 1, work.stop)
    for block in cutlass.range(first, stop, unroll=1):
        readers = ptx.bits_between(block - work.block - 1, cutlass.min(block - work.block + 2, work.count))
        is_a_first = block < cutlass.max(work.block + work.count - 1, first + 1)  # which must find a maximum
        send_block(sender, source, work, block, readers, problem, is_a_first | (problem.scale < 0.0))


def _take_block(rWanted: cute.Tensor, consumer: int) -> tuple[Int32, Int32]:
    """Remove `consumer`'s first block from all routes; return its place in the chunk and its readers."""
    lane, mine, consumers = cute.arch.lane_idx(), rWanted[consumer], cute.size(rWanted)
    owner = ptx.lowest_bit(ptx.ballot(mine != 0))
    bit = ptx.select(lane == owner, mine & -mine, 0)
    found = ptx.lowest_bit(mine) << consumers
    for other in range(consumers):
        found |= Int32((rWanted[other] & bit) != 0) << other
        rWanted[other] &= ~bit
    found = ptx.shuffle(found, owner)
    return owner * WORD_BITS + (found >> consumers), found & ((1 << consumers) - 1)


@cute.jit
def _send_chunk(
    sender: mailbox.Sender,
    source: Source,
    gRoute: cute.Tensor,
    work: Work,
    chunk: Int32,
    neighbours_sent: Condition,
    problem: Problem,
) -> None:
    """Send the exact blocks of a chunk, pacing the consumers so that they all finish together.

    In plain key order, a run of blocks for one consumer would fill the ring and starve the others.
    """
    word, consumers = blocks.word_of(chunk) + cute.arch.lane_idx(), sender.boxes.consumers
    allowed = blocks.word_in_range(word, work.start, work.stop)
    rWanted = ptx.registers(consumers, Int32)
    for c in cutlass.range_constexpr(consumers):
        at = memory.address(gRoute, work.batch, work.head, work.block + c, word)
        rWanted[c] = memory.load(at, when=(allowed != 0) & (c < work.count))[0] & allowed
        if neighbours_sent:
            rWanted[c] &= ~blocks.word_in_range(word, work.block + c - 1, work.block + c + 2)
    counts = [cute.arch.warp_redux_sync(cute.arch.popc(bits), "add") for bits in ptx.read(rWanted)]
    rounds = cutlass.max(*counts)

    # A consumer earns its count each round and pays `rounds` for a block, so it is never owed two.
    rCredit = ptx.registers(consumers, Int32, 0)
    for _ in cutlass.range(rounds, unroll=1):
        for c in cutlass.range_constexpr(consumers):
            rCredit[c] += counts[c]
            if rCredit[c] > 0:
                place, readers = _take_block(rWanted, c)
                for other in cutlass.range_constexpr(consumers):
                    rCredit[other] -= ((readers >> other) & 1) * rounds
                send_block(sender, source, work, chunk + place, readers, problem, problem.scale < 0.0)


@cute.jit
def send_queries(sender: mailbox.Sender, source: Source, work: Work, index: Int32) -> None:
    for c in cutlass.range(work.count, unroll=1):
        stage = sender.acquire(1 << c, QUERIES, [index, 0, 0])
        source.load(stage, (work.block + c) * BLOCK, work.batch, work.head)


class AttentionSm90(Persistent):
    early_neighbours = True  # whether a short sequence starts on them before its route is known

    def __init__(self, dtype: str, head_dim: int, tiling: Tiling) -> None:
        assert tiling.consumers <= len(Barrier)
        self.dtype, self.head_dim, self.tiling = dtype, head_dim, tiling
        self.tile_bytes = BLOCK * head_dim * signature.element_bytes(dtype)
        self.query_steps = self.tile_bytes // BLOCK // STEP_BYTES
        self.boxes = mailbox.Mailboxes(tiling.consumers, tiling.stages, 2 * self.tile_bytes)
        self.query_blocks, self.threads = tiling.consumers, WARPGROUP_THREADS * (tiling.consumers + 1)
        self.shared_bytes = self.boxes.storage.bytes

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
        warp, producer = ptx.uniform(warp_index()), WARPGROUP_WARPS * self.tiling.consumers
        self.boxes.initialise()
        if warp >= producer:
            cute.arch.setmaxregister_decrease(self.tiling.producer_registers)
            if warp == producer:
                self.produce((mQ, mK, mV, mKMean, mVMean), routing, gCounters, problem)
        else:
            cute.arch.setmaxregister_increase(self.tiling.consumer_registers)
            self.consume(warp, gOut, gLse, problem)

    @cute.jit
    def produce(
        self,
        maps: tuple[TensorMap, ...],
        routing: tuple[cute.Tensor, ...],
        gCounters: cute.Tensor,
        problem: Problem,
    ) -> None:
        for i in cutlass.range_constexpr(len(maps)):
            tma.prefetch_map(maps[i])
        sender = mailbox.Sender.start(self.boxes)
        problem.wait_for_copies()
        index, shifts = cute.arch.block_idx()[0], heaviest_first(gCounters, problem)
        while index < problem.total_tiles:
            self.send(sender, maps, routing, shifted(index, shifts, problem), problem)
            index = cute.arch.grid_dim()[0] + memory.take_ticket(memory.address(gCounters))
        sender.post(self.boxes.everyone, [STOP])

    def send(
        self,
        sender: mailbox.Sender,
        maps: tuple[TensorMap, ...],
        routing: tuple[cute.Tensor, ...],
        index: Int32,
        problem: Problem,
    ) -> None:
        """All that tile number `index` needs."""
        (gRoute,) = routing
        self.send_16_bits(sender, maps, gRoute, gRoute, Work.of(problem, index), index, problem)

    @cute.jit
    def send_16_bits(
        self,
        sender: mailbox.Sender,
        maps: tuple[TensorMap, ...],
        gRoute: cute.Tensor,
        gExact: cute.Tensor,
        work: Work,
        index: Int32,
        problem: Problem,
    ) -> None:
        """The queries, the means, and those of the exact blocks that are in gExact."""
        queries, exact, means = [Tensors(x, self.tile_bytes) for x in (maps[:1], maps[1:3], maps[3:])]
        send_queries(sender, queries, work, index)
        if self.starts_early(problem):
            _send_neighbours(sender, exact, work, problem)
        barriers.wait_for_prior_grid()  # for the route; the consumers store only after a later message
        send_means(sender, means, gRoute, work)
        self.send_exact(sender, exact, gExact, work, problem)

    def starts_early(self, problem: Problem) -> Condition:
        return self.early_neighbours and problem.starts_early

    @cute.jit
    def send_exact(
        self, sender: mailbox.Sender, source: Source, gExact: cute.Tensor, work: Work, problem: Problem
    ) -> None:
        for chunk in cutlass.range(work.start & -WORD_BITS, work.stop, _CHUNK, unroll=1):
            _send_chunk(sender, source, gExact, work, chunk, self.starts_early(problem), problem)

    @cute.jit
    def consume(self, warp: Int32, gOut: cute.Tensor, gLse: cute.Tensor | None, problem: Problem) -> None:
        receiver = mailbox.Receiver.start(self.boxes, warpgroup_of(warp))
        header = receiver.receive()
        while header < STOP:
            index = ptx.uniform(receiver.payload()[0])
            rO, softmax = ptx.registers(self.head_dim // 2, Float32, 0.0), Softmax.start()
            header = self.attend(receiver, header, place_in_warpgroup(warp) * MMA_ROWS, rO, softmax, problem)
            batch, head, split, block = problem.locate(index)
            place = (batch, head, split, block * BLOCK + warp * MMA_ROWS)
            blocks.store_result(rO, softmax, gOut, gLse, place, problem, self.dtype)

    @cute.jit
    def attend(
        self,
        receiver: mailbox.Receiver,
        header: Int32,
        first_row: Int32,
        rO: cute.Tensor,
        softmax: Softmax,
        problem: Problem,
    ) -> Int32:
        """Take the queries of `header` through the keys that follow. Returns the next other header."""
        rQ, rP = ptx.registers(self.head_dim // 4, Int32), ptx.registers(BLOCK // 4, Int32)
        rS = ptx.registers(BLOCK // 2, Float32)
        # Move Q to registers.
        sQ = receiver.wait_for(header) + first_row * PANEL_ROW_BYTES
        ptx.write(rQ, mma.load_a(sQ, PANEL_BYTES, range(self.query_steps)))
        barriers.fence_async()
        receiver.release(header)

        header, again = receiver.receive(), Boolean(False)
        while header < QUERIES:
            # S = Q K^T.
            sK = receiver.wait_for(header)
            keys = along_rows(sK, PANEL_BYTES, self.query_steps)
            wgmma.start(rS, wgmma.in_registers(rQ), keys, self.dtype, fresh=True)
            wgmma.finish(rS)
            # Only a masked step, or a second try, looks for a new maximum.
            scale = problem.scale
            if (header >= MASKED_KEYS) | again:
                if header >= MASKED_KEYS:
                    group, *live = receiver.payload()
                    scale = blocks.mask_scores(rS, live, group, problem)
                scale = softmax.update_max(rS, scale, rO)
            sums = softmax.exponentiate(rS, scale)
            failed = barriers.any_in_warpgroup(
                Barrier.RETRY_0 + receiver.consumer, softmax.needed_update(sums, self.dtype)
            )
            again = cute.arch.vote_any_sync(failed > Int32(again))
            if not again:
                # O += P V.
                softmax.add_sums(sums)
                ptx.write(rP, ptx.pack(ptx.read(rS), self.dtype))
                header = self.add_values(receiver, header, sK, rP, rO)
        return header

    def add_values(
        self,
        receiver: mailbox.Receiver,
        header: Int32,
        stage: SharedAddress,
        rP: cute.Tensor,
        rO: cute.Tensor,
    ) -> Int32:
        """End a step, while looking for the next message. Returns that."""
        values = down_columns(stage + self.tile_bytes, PANEL_BYTES, VALUE_STEPS)
        wgmma.start(rO, wgmma.in_registers(rP), values, self.dtype)
        peeked = receiver.peek()  # waiting here could deadlock, as a stage is still held
        wgmma.finish(rO)
        receiver.release(header)
        return receiver.receive(peeked)


def build(dtype: str, split: bool, head_dim: int = HEAD_DIM, **tiling: int) -> signature.Build:
    return blocks.build(AttentionSm90(dtype, head_dim, Tiling(**tiling)), dtype, split, head_dim)
