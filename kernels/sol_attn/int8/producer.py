"""The warp that sends one warpgroup its records on SM90. It takes query blocks from a global counter.

A stage holds a record, and behind it a note of four words:

    the queries                  the block's index, its number of steps, and how many of them are masked
    each group of means          the group, and two words of its live columns
    a last block that is short   -1, and the same
    the other exact blocks       no note
    nothing, at the end          -1
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from ...common import barriers, memory, ptx, tma
from ...common.pipeline import PipelineState
from ..blocks import BLOCK, Problem, word_in_range
from .records import RECORD_BYTES, USED_BYTES

NOTE = USED_BYTES
STAGE_BYTES = -(-(NOTE + 16) // 1024) * 1024


@dataclass(frozen=True)
class Producer:
    ring: Any  # a `PinnedRing`
    state: PipelineState
    problem: Problem

    @cute.jit
    def _send(self, record: Int64, note: Any = None) -> None:
        tile, full = self.ring.acquire(self.state)
        barriers.fence_async()  # the consumer read the record's scales with plain loads
        with cute.arch.elect_one():
            if cutlass.const_expr(note is not None):
                memory.store(tile + NOTE, note)
            barriers.expect_bytes(full, USED_BYTES, arrives=True)
            tma.load_bytes(tile, record, USED_BYTES, full)

    @cute.jit
    def run(
        self, index: Int32, gRecords: cute.Tensor, gRoute: cute.Tensor, counter: Int64, warps: Int32
    ) -> None:
        """`warps` is the number of such warps in the grid."""
        while index < self.problem.total_tiles:
            batch, head, split, block = self.problem.locate(index)
            records, route = memory.address(gRecords, batch, head), memory.address(gRoute, batch, head, block)
            self._send_item(index, block, records, route, *self.problem.key_range(split))
            index = warps + memory.take_ticket(counter)
        tile, full = self.ring.acquire(self.state)
        with cute.arch.elect_one():
            memory.store(tile + NOTE, [-1])
            barriers.arrive(full)

    @cute.jit
    def _send_item(
        self, index: Int32, block: Int32, records: Int64, route: Int64, start: Int32, stop: Int32
    ) -> None:
        blocks, tail, lane = self.problem.blocks, self.problem.tail(), cute.arch.lane_idx()
        keys, means = (records + Int64(run * blocks) * RECORD_BYTES for run in (1, 2))
        groups, whole = (start >> 6, (stop + 63) >> 6), cutlass.min(stop, self.problem.tokens // BLOCK)
        exact, short = Int32(0), Int32(0)
        for word in cutlass.range((start >> 5) + lane, (stop + 31) >> 5, 32, unroll=1):
            (bits,) = memory.load(route + word * 4)
            exact += cute.arch.popc(bits & word_in_range(word, start, whole))
            short |= bits & word_in_range(word, cutlass.max(start, whole), stop)
        has_short = cute.arch.vote_any_sync(short != 0)
        masked = groups[1] - groups[0] + Int32(has_short)
        steps = masked + cute.arch.warp_redux_sync(exact, "add")

        self._send(records + Int64(block) * RECORD_BYTES, [index, steps, masked, 0])
        for group in cutlass.range(groups[0], groups[1], unroll=1):
            words = memory.load(route + group * 8, 2)
            live = [~words[i] & word_in_range(2 * group + i, start, stop) for i in (0, 1)]
            self._send(means + Int64(group) * RECORD_BYTES, [group, *live, 0])
        if has_short:
            self._send(
                keys + Int64(whole) * RECORD_BYTES, [-1, ptx.bits_below(tail), ptx.bits_below(tail - 32), 0]
            )
        for word in cutlass.range(start >> 5, (whole + 31) >> 5, unroll=1):
            bits = ptx.uniform(memory.load(route + word * 4)[0] & word_in_range(word, start, whole))
            while bits != 0:
                self._send(keys + Int64(word * 32 + ptx.lowest_bit(bits)) * RECORD_BYTES)
                bits &= bits - 1
