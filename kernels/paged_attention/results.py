"""Finishing a warp's rows, and writing them to the output or to their split's partial result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..attention import epilogue
from ..attention.softmax import Softmax
from ..common import memory, ptx
from ..common.memory import Matrix, Vector
from ..mma import fragments
from .work import Batch, Work


@dataclass(frozen=True)
class Results:
    gOut: cute.Tensor
    gLse: cute.Tensor  # [head, token]
    gPartial: cute.Tensor  # fp32 [split, token, head, column]
    gPartialLse: cute.Tensor  # [split, head, token]
    first_split: Int32  # of this pass, or -1 if it is the only one
    sinks: Vector
    sink_dtype: Int32  # 0 for fp32, 1 for bf16 and 2 for fp16
    descales: Matrix  # of an FP8 cache's values: [request, KV head]

    def _sink(self, work: Work, head: Int32) -> Float32:
        """It counts in the first split alone."""
        counts = (self.sinks.at != 0) & (work.split == 0) & (self.first_split <= 0)
        at = self.sinks.at + Int64(head) * self.sinks.step
        (wide,) = memory.load(at, kind=Float32, when=counts & (self.sink_dtype == 0))
        half = memory.load_half(at, when=counts & (self.sink_dtype != 0))
        narrow = ptx.select(self.sink_dtype == 1, *(ptx.unpack([half], x)[0] for x in ("bf16", "fp16")))
        return ptx.select(counts, ptx.select(self.sink_dtype == 0, wide, narrow), -ptx.INF)

    def store(
        self,
        rO: cute.Tensor,
        softmax: Softmax,
        batch: Batch,
        work: Work,
        first_row: Int32,
        gain: float = 1.0,
        store_row: Callable[..., None] = epilogue.store_row,
    ) -> None:
        """Dead rows give 0 and -inf. The values of an FP8 cache still need their `gain` and their descale."""
        rows = [work.row(batch, row) for row in fragments.thread_rows(first_row, softmax.rows())]
        factor = work.descale(batch, self.descales) * gain if batch.heads.fp8 else None
        lses = softmax.finish(rO, [self._sink(work, head) for _, head in rows], factor)
        for i, (token, head) in enumerate(rows):
            live = token < work.live
            values = [ptx.select(live, x, 0.0) for x in fragments.row_values(rO, i, len(rows))]
            self._store_row(store_row, values, ptx.select(live, lses[i], -ptx.INF), token, head, batch, work)

    @cute.jit
    def _store_row(
        self, store_row: Any, values: Any, lse: Float32, token: Int32, head: Int32, batch: Batch, work: Work
    ) -> None:
        inside, token = token < work.tokens, work.start + token
        column, columns = work.first_column(batch), self.gOut.shape[2]
        leads = inside & (fragments.lane_column() + column == 0)
        if (batch.splits == 1) & (self.first_split < 0):
            at = memory.address(self.gOut, token, head, column)
            store_row(values, at, batch.heads.dtype, when=inside, columns=columns)
            memory.store(memory.address(self.gLse, head, token), [lse], when=leads)
        else:
            split = max(self.first_split, 0) + work.split
            at = memory.address(self.gPartial, split, token, head, column)
            store_row(values, at, "fp32", when=inside & (lse != -ptx.INF), columns=columns)
            memory.store(memory.address(self.gPartialLse, split, head, token), [lse], when=leads)
