"""Sol-Attn on SM90: wgmma, TMA and warp specialisation.

One persistent block of 512 threads runs on each SM and takes tiles of three adjacent query blocks from
a global counter.

- Warpgroups 0 to 2 (160 registers) each own one query block, with Q and the output in registers.
  A step is 64 x 64: scores, softmax, values. The three overlap each other's softmax with their wgmma.
  An unmasked step trusts the running maximum, and is taken again with care if its weights `overflow`.
- One warp of warpgroup 3 (32 registers) walks the three routes and loads each key block once, for all
  the warpgroups that want it: an exact block is 32 KiB for 2.1 MFLOP, so L2 bandwidth is scarce.
- Shared memory is the `ring`: 7 slots of K and V, 225 KiB. Queries pass through it too.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, GridConstant, Int32

from ..common import hopper, memory, ptx, wgmma
from ..common.hopper import TensorMap
from ..common.softmax import Softmax, overflow
from . import blocks, ring
from .blocks import BLOCK, HEAD_DIM, PANEL_BYTES, TILE_BYTES, Problem
from .ring import CONSUMERS

_THREADS = 128 * (CONSUMERS + 1)
_CHUNK = 32 * 32  # key blocks whose route bits the producer warp holds at once


@cute.jit
def _load(
    slot: tuple[Int32, Int32], maps: tuple[TensorMap, ...], row: Int32, batch: Int32, head: Int32
) -> None:
    """Fill a claimed slot with the 64 rows from `row` of each tensor in `maps`."""
    tile, full = slot
    with cute.arch.elect_one():
        hopper.expect_bytes(full, len(maps) * TILE_BYTES)
        for i in cutlass.range_constexpr(len(maps)):
            hopper.load_tile(tile + i * TILE_BYTES, maps[i], full, row, 0, batch, head)


@dataclass(frozen=True)
class Work:
    """One tile: the query blocks from `block` on, against the key blocks from `start` to `stop`."""

    batch: Int32
    head: Int32
    block: Int32
    start: Int32
    stop: Int32


@cute.jit
def _send_means(
    sender: ring.Sender, maps: tuple[TensorMap, ...], gRoute: cute.Tensor, work: Work, problem: Problem
) -> None:
    """Send each group of means to the consumers for which some block of it is not exact."""
    lane = cute.arch.lane_idx()
    mine = (lane < CONSUMERS) & (work.block + lane < problem.blocks)
    route = memory.address(gRoute, work.batch, work.head, work.block + lane)
    for group in cutlass.range(work.start >> 6, (work.stop + BLOCK - 1) >> 6, unroll=1):
        exact = memory.load(route + group * 8, 2, when=mine, otherwise=-1)
        live = [~exact[i] & blocks.word_in_range(2 * group + i, work.start, work.stop) for i in (0, 1)]
        readers = ptx.ballot((live[0] | live[1]) != 0)
        if readers != 0:
            slot = sender.claim(readers, ring.MASKED_KEYS, [group, *live])
            _load(slot, maps, group * BLOCK, work.batch, work.head)


def _take_block(rWanted: cute.Tensor, consumer: int) -> tuple[Int32, Int32]:
    """Remove `consumer`'s first block from all routes; return its place in the chunk and its readers."""
    lane, mine = cute.arch.lane_idx(), rWanted[consumer]
    owner = ptx.lowest_bit(ptx.ballot(mine != 0))
    bit = ptx.select(lane == owner, mine & -mine, 0)
    found = ptx.lowest_bit(mine) << CONSUMERS
    for other in range(CONSUMERS):
        found |= Int32((rWanted[other] & bit) != 0) << other
        rWanted[other] &= ~bit
    found = ptx.shuffle(found, owner)
    return owner * 32 + (found >> CONSUMERS), found & ((1 << CONSUMERS) - 1)


@cute.jit
def _send_exact(
    sender: ring.Sender,
    maps: tuple[TensorMap, ...],
    gRoute: cute.Tensor,
    work: Work,
    chunk: Int32,
    problem: Problem,
) -> None:
    """Send the exact blocks of a chunk, pacing the consumers so that all three finish together.

    In plain key order, a run of blocks for one consumer would fill the ring and starve the others.
    """
    word = (chunk >> 5) + cute.arch.lane_idx()
    allowed = blocks.word_in_range(word, work.start, work.stop)
    rWanted = ptx.registers(CONSUMERS, Int32)
    for c in cutlass.range_constexpr(CONSUMERS):
        at = memory.address(gRoute, work.batch, work.head, work.block + c, word)
        rWanted[c] = memory.load(at, when=(allowed != 0) & (work.block + c < problem.blocks))[0] & allowed
    counts = [ptx.warp_sum(ptx.count_bits(bits)) for bits in ptx.read(rWanted)]
    rounds = cutlass.max(*counts)

    # A consumer earns its count each round and pays `rounds` for a block, so it is never owed two.
    rCredit = ptx.registers(CONSUMERS, Int32, 0)
    for _ in cutlass.range(rounds, unroll=1):
        for c in cutlass.range_constexpr(CONSUMERS):
            rCredit[c] += counts[c]
            if rCredit[c] > 0:
                place, readers = _take_block(rWanted, c)
                for other in cutlass.range_constexpr(CONSUMERS):
                    rCredit[other] -= ((readers >> other) & 1) * rounds
                first = (chunk + place) * BLOCK
                length = problem.tokens - first
                kind = ptx.select(length < BLOCK, ring.MASKED_KEYS, ring.KEYS)
                slot = sender.claim(readers, kind, [-1, ptx.bits_below(length), ptx.bits_below(length - 32)])
                _load(slot, maps, first, work.batch, work.head)


@cute.jit
def _produce(
    maps: tuple[TensorMap, ...], gRoute: cute.Tensor, gCounters: cute.Tensor, problem: Problem
) -> None:
    for i in cutlass.range_constexpr(len(maps)):
        hopper.prefetch_map(maps[i])
    memory.await_earlier_kernels()  # for the route; the consumers touch memory only after a message
    sender = ring.Sender.start()
    index = cute.arch.block_idx()[0]
    while index < problem.total_tiles:
        batch, head, split, tile = problem.locate(index)
        work = Work(batch, head, tile * CONSUMERS, *problem.key_range(split))
        for c in cutlass.range(cutlass.min(CONSUMERS, problem.blocks - work.block), unroll=1):
            slot = sender.claim(1 << c, ring.QUERIES, [index, 0, 0])
            _load(slot, maps[:1], (work.block + c) * BLOCK, batch, head)
        _send_means(sender, maps[3:], gRoute, work, problem)
        for chunk in cutlass.range(work.start & -32, work.stop, _CHUNK, unroll=1):
            _send_exact(sender, maps[1:3], gRoute, work, chunk, problem)
        index = cute.arch.grid_dim()[0] + memory.take_ticket(memory.address(gCounters))
    sender.post((1 << CONSUMERS) - 1, [ring.STOP])


class Attention:
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        k_mean: cute.Tensor,
        v_mean: cute.Tensor,
        route: cute.Tensor,
        counters: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor | None,
        scale: Float32,
        first_block: Int32,
        sm_count: Int32,
        stream: CUstream,
    ) -> None:
        problem = Problem.of(q, out, scale, first_block, CONSUMERS)
        maps = [hopper.tile_map(x, 1, BLOCK, 2) for x in (q, k, v)]
        maps += [hopper.tile_map(x, 2, BLOCK, 2) for x in (k_mean, v_mean)]
        self.kernel(*maps, route, counters, out, lse, problem).launch(
            grid=(cutlass.min(sm_count, problem.total_tiles), 1, 1),
            block=(_THREADS, 1, 1),
            smem=ring.SHARED_BYTES,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self,
        mQ: GridConstant[TensorMap],
        mK: GridConstant[TensorMap],
        mV: GridConstant[TensorMap],
        mKMean: GridConstant[TensorMap],
        mVMean: GridConstant[TensorMap],
        gRoute: cute.Tensor,
        gCounters: cute.Tensor,
        gOut: cute.Tensor,
        gLse: cute.Tensor | None,
        problem: Problem,
    ) -> None:
        warp = ptx.uniform(cute.arch.thread_idx()[0] >> 5)
        ring.initialise()
        if warp >= 4 * CONSUMERS:
            cute.arch.setmaxregister_decrease(32)
            if warp == 4 * CONSUMERS:
                _produce((mQ, mK, mV, mKMean, mVMean), gRoute, gCounters, problem)
        else:
            cute.arch.setmaxregister_increase(160)
            self.consume(warp, gOut, gLse, problem)

    @cute.jit
    def consume(self, warp: Int32, gOut: cute.Tensor, gLse: cute.Tensor | None, problem: Problem) -> None:
        receiver = ring.Receiver.start(warp >> 2)
        rQ, rP = ptx.registers(HEAD_DIM // 4, Int32), ptx.registers(BLOCK // 4, Int32)
        rS = ptx.registers(BLOCK // 2, Float32)
        header = receiver.receive()
        while header < ring.STOP:
            index = ptx.uniform(receiver.payload()[0])
            blocks.load_queries(rQ, ring.wait_for(header), warp & 3, problem)
            hopper.fence_async()
            ring.release(header)

            rO = ptx.registers(HEAD_DIM // 2, Float32, 0.0)
            softmax = Softmax.start()
            header, again = receiver.receive(), Boolean(False)
            while header < ring.QUERIES:
                sK = ring.wait_for(header)
                keys = wgmma.along_rows(sK, PANEL_BYTES, HEAD_DIM // 16)
                wgmma.start(rS, wgmma.in_registers(rQ), keys, self.dtype, fresh=True)
                wgmma.finish(rS)
                scale = problem.scale
                if (header >= ring.MASKED_KEYS) | again:
                    if header >= ring.MASKED_KEYS:
                        group, *live = receiver.payload()
                        blocks.weigh(rS, live, group, problem)
                        scale = Float32(1)
                    softmax.cover(rS, scale, rO)
                sums = softmax.weigh(rS, scale)
                failed = hopper.any_in_warpgroup(1 + receiver.consumer, overflow(sums, self.dtype))
                again = cute.arch.vote_any_sync(failed > Int32(again))
                if not again:
                    softmax.count(sums)
                    ptx.write(rP, ptx.pack(ptx.read(rS), self.dtype))
                    values = wgmma.down_columns(sK + TILE_BYTES, PANEL_BYTES, BLOCK // 16)
                    wgmma.start(rO, wgmma.in_registers(rP), values, self.dtype)
                    peeked = receiver.peek()  # waiting here could deadlock, as a slot is still held
                    wgmma.finish(rO)
                    ring.release(header)
                    header = receiver.receive(peeked)

            batch, head, split, tile = problem.locate(index)
            place = (batch, head, split, tile * CONSUMERS * BLOCK + warp * 16)
            blocks.store_result(rO, softmax, gOut, gLse, place, self.dtype)


def build(dtype: str, split: bool) -> tuple[Attention, tuple[Any, ...]]:
    return Attention(dtype), blocks.arguments(dtype, split)
