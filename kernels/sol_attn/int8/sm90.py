"""INT8 Sol-Attn on wgmma, with the roles, the ring and the mailboxes of `sol_attn.sm90`.

After a tile's 16-bit steps, the producer sends each warpgroup its queries again, as a record, and then the
rounded blocks: a stage holds the keys' record where K would lie, and V. The codes of Q take half of the
registers, so a step keeps its sums, and a warp whose maximum must move repeats only its exponentials.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ...attention.softmax import Softmax
from ...common import barriers, ptx, signature, tma
from ...common.hardware import PANEL_ROW_BYTES
from ...common.pipeline import Stage
from ...common.tma import TensorMap
from ...mma import sm80 as mma
from ...mma import sm90 as wgmma
from ...mma.panels import along_rows
from .. import mailbox, sm90
from ..blocks import BLOCK, BLOCK_LOG2, HEAD_DIM, TILE_BYTES, Problem
from ..messages import QUERIES, Work
from . import records
from .records import PRODUCT_STEPS, USED_BYTES, Sizes
from .softmax import Step


@dataclass(frozen=True)
class Records:
    """A source of tiles, as `messages.Tensors`: the queries' records, or the keys' with V."""

    gRecords: cute.Tensor
    run: cutlass.Constexpr
    head: Int32  # of the queries, which has its own records of the keys
    values: TensorMap | None = None

    @cute.jit
    def load(self, stage: Stage, row: Int32, batch: Int32, head: Int32) -> None:
        (tile, full), values = stage, self.values
        record = records.locate(self.gRecords, batch, self.head, self.run, row >> BLOCK_LOG2)
        with cute.arch.elect_one():
            barriers.expect_bytes(full, USED_BYTES + TILE_BYTES * (values is not None), arrives=True)
            tma.load_bytes(tile, record, USED_BYTES, full)
            if cutlass.const_expr(values is not None):
                tma.load_tile(tile + TILE_BYTES, tma.map_address(values), full, row, 0, batch, head)


class Attention(sm90.AttentionSm90):
    early_neighbours = False

    def send(
        self,
        sender: mailbox.Sender,
        maps: tuple[TensorMap, ...],
        routing: tuple[cute.Tensor, ...],
        index: Int32,
        problem: Problem,
    ) -> None:
        (gRoute, gRecords, gUnrounded, gRounded), work = routing, Work.of(problem, index)
        self.send_16_bits(sender, maps, gRoute, gUnrounded, work, index, problem)
        sm90.send_queries(sender, Records(gRecords, records.QUERIES, work.head), work, index)
        self.send_exact(sender, Records(gRecords, records.KEYS, work.head, maps[2]), gRounded, work, problem)

    def attend(
        self,
        receiver: mailbox.Receiver,
        header: Int32,
        first_row: Int32,
        rO: cute.Tensor,
        softmax: Softmax,
        problem: Problem,
    ) -> Int32:
        header = super().attend(receiver, header, first_row, rO, softmax, problem)
        return self.attend_rounded(receiver, header, first_row, rO, softmax)

    @cute.jit
    def attend_rounded(
        self, receiver: mailbox.Receiver, header: Int32, first_row: Int32, rO: cute.Tensor, softmax: Softmax
    ) -> Int32:
        # Move the codes of Q to registers.
        sQ = receiver.wait_for(header)
        rQ, queries = ptx.registers(4 * PRODUCT_STEPS, Int32), Sizes.of(sQ)
        ptx.write(rQ, mma.load_a(sQ + first_row * PANEL_ROW_BYTES, 0, range(PRODUCT_STEPS)))
        records.apply_query_offsets(softmax, sQ, first_row)
        barriers.fence_async()
        receiver.release(header)

        rSums, rP = ptx.registers(BLOCK // 2, Int32), ptx.registers(BLOCK // 4, Int32)
        rTotals, header = ptx.registers(softmax.rows(), Float32), receiver.receive()
        while header < QUERIES:
            # S = ZERO + the keys' offsets + Q K^T, in steps.
            sK = receiver.wait_for(header)
            keys = Sizes.of(sK)
            ptx.write(rSums, records.first_sums(sK, queries.per_step * keys.per_step, 0, BLOCK))
            wgmma.start(rSums, wgmma.in_registers(rQ), along_rows(sK, 0, PRODUCT_STEPS), mma.CODES)
            wgmma.finish(rSums)
            # P = exp2(S - row_max), on trust in the running maximum at first.
            step = Step.of(softmax, ptx.read(rSums), queries.step * keys.step)
            ptx.write(rTotals, step.exponentiate_into(rP, self.dtype))
            if cute.arch.vote_any_sync(softmax.needed_update(ptx.read(rTotals), self.dtype)):
                step.update_max(rO)
                ptx.write(rTotals, step.exponentiate_into(rP, self.dtype))
            softmax.add_sums(ptx.read(rTotals))
            # O += P V.
            header = self.add_values(receiver, header, sK, rP, rO)
        return header


def build(dtype: str, split: bool, **tiling: int) -> signature.Build:
    return records.build(Attention(dtype, HEAD_DIM, sm90.Tiling(**tiling)), dtype, split)
