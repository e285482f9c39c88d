"""Finishing a warp's rows, and writing them to the output or to their split's partial result."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..attention import epilogue
from ..attention.softmax import Softmax
from ..common import memory, ptx
from ..common.hardware import WORD_BYTES
from ..common.memory import Matrix, Vector
from ..common.typing import Index
from ..mma import fragments
from .schedule import Sink
from .work import Batch, Work

StoreRow = Callable[..., None]  # as `epilogue.store_row`


@dataclass(frozen=True)
class Outputs:
    gOut: cute.Tensor
    gLse: cute.Tensor  # [head, token]
    partials: Int64  # fp32 rows as wide as the output's
    partial_lses: Int64

    def partial(self, row: Int32, column: Int32) -> Int64:
        return self.partials + (Int64(row) * Int64(self.gOut.shape[2]) + Int64(column)) * WORD_BYTES

    def partial_lse(self, row: Int32) -> Int64:
        return self.partial_lses + Int64(row) * WORD_BYTES


@dataclass(frozen=True)
class Results:
    outputs: Outputs
    sinks: Vector
    sink_dtype: Int32  # 0 for fp32, 1 for bf16 and 2 for fp16
    descales: Matrix  # of an FP8 cache's values: [request, KV head]

    def _sink(self, work: Work, head: Int32) -> Float32:
        counts = (self.sinks.at != 0) & (work.sink == Sink.OF_HEAD)
        at = self.sinks.at + Int64(head) * self.sinks.step
        (wide,) = memory.load(at, kind=Float32, when=counts & (self.sink_dtype == 0))
        half = memory.load_half(at, when=counts & (self.sink_dtype != 0))
        narrow = ptx.select(self.sink_dtype == 1, *(ptx.unpack([half], x)[0] for x in ("bf16", "fp16")))
        otherwise = ptx.select(work.sink == Sink.NAN, math.nan, -ptx.INF)
        return ptx.select(counts, ptx.select(self.sink_dtype == 0, wide, narrow), otherwise)

    def store(
        self,
        rO: cute.Tensor,
        softmax: Softmax,
        batch: Batch,
        work: Work,
        first_row: Int32,
        first_column: Index = 0,
        gain: float = 1.0,
        store_row: StoreRow = epilogue.store_row,
    ) -> None:
        """Dead rows give 0 and -inf. The values of an FP8 cache still need their `gain` and their descale."""
        rows = [work.row(batch, row) for row in fragments.thread_rows(first_row, softmax.rows())]
        factor = work.descale(batch, self.descales) * gain if batch.heads.fp8 else None
        lses = softmax.finish(rO, [self._sink(work, head) for _, head in rows], factor)
        for i, (token, head) in enumerate(rows):
            live = token < work.live
            values = fragments.row_values(rO, i, len(rows))
            values += [Float32(0)] * (-len(values) % 8)  # stores take 32 columns at a time
            lse, column = ptx.select(live, lses[i], -ptx.INF), work.first_column(batch) + first_column
            self._store_row(store_row, values, lse, token, head, column, batch, work)

    @cute.jit
    def _store_row(
        self,
        store_row: cutlass.Constexpr,
        values: list[Float32],
        lse: Float32,
        token: Int32,
        head: Int32,
        column: Int32,
        batch: Batch,
        work: Work,
    ) -> None:
        outputs, inside = self.outputs, token < work.tokens
        columns = outputs.gOut.shape[2] - column
        leads = inside & (fragments.lane_column() + column == 0)
        if work.partial_row < 0:
            at = memory.address(outputs.gOut, work.start + token, head, column)
            store_row(values, at, batch.heads.dtype, when=token < work.live, columns=columns)
            zeros = ptx.select(inside & (token >= work.live), cutlass.min(columns, 4 * len(values)), 0)
            for pair in cutlass.range(fragments.lane_column(), zeros, 8, unroll=1):
                memory.store(at + Int64(2 * pair), [0])
            memory.store(memory.address(outputs.gLse, head, work.start + token), [lse], when=leads)
        else:
            row = work.partial_row + token * outputs.gOut.shape[1] + head
            has_weight = inside & ~(lse == -ptx.INF)
            store_row(values, outputs.partial(row, column), "fp32", when=has_weight, columns=columns)
            memory.store(outputs.partial_lse(row), [lse], when=leads)
