"""Query rows and where their results go.

A request has `rows` rows for each KV head: its query tokens times the heads that share that KV head.
Sparse modes give every query token its own keys, so there a request is one token.
"""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common import epilogue, memory, ptx
from .schedule import Piece

VALUE_DIM = 512
PARTIAL_BYTES = VALUE_DIM * 4
CUT_BYTES = 16  # a cut's record: the request that crosses it, its first part, and its parts


@dataclass(frozen=True)
class Row:
    inside: Boolean
    batch: Int32
    token: Int32
    head: Int32
    index: Int32  # among the request's rows, over all KV heads


@dataclass(frozen=True)
class Queries:
    gQ: cute.Tensor  # [batch, token, head, column]
    requests: Int32
    per_batch: Int32  # requests
    kv_heads: Int32
    group: Int32
    rows: Int32

    @staticmethod
    def of(q: cute.Tensor, kv_heads: Any, by_token: bool) -> "Queries":
        batch, tokens, heads, _ = q.shape
        per_batch, group = Int32(tokens if by_token else 1), heads // kv_heads
        return Queries(
            q, batch * per_batch, per_batch, Int32(kv_heads), group, group * (1 if by_token else tokens)
        )

    def tiles(self, tile_rows: int) -> Int32:
        return self.kv_heads * cute.ceil_div(self.rows, tile_rows)

    def tile(self, tile_rows: int) -> tuple[Int32, Int32]:
        """This thread block's KV head and first row. Neighbours in the grid read the same keys."""
        kv_head, tile = ptx.divide(cute.arch.block_idx()[0], cute.ceil_div(self.rows, tile_rows))
        return ptx.uniform(kv_head), ptx.uniform(tile * tile_rows)

    def row(self, request: Int32, kv_head: Int32, row: Int32) -> Row:
        batch, first_token = ptx.divide(request, self.per_batch)
        token, head = ptx.divide(row, self.group)
        return Row(
            row < self.rows,
            batch,
            first_token + token,
            kv_head * self.group + head,
            kv_head * self.rows + row,
        )

    def address(self, row: Row) -> Int64:
        return memory.address(self.gQ, row.batch, row.token, row.head)


@dataclass(frozen=True)
class Results:
    """The outputs, and the workspace of split pieces: cuts [parts], partials and LSE [2 parts, rows]."""

    gOut: cute.Tensor  # [batch, token, head, column]
    gLse: cute.Tensor  # [batch, head, token]
    gMaxLogits: cute.Tensor | None  # as gLse; where it is given, both are in base 2
    sinks: Int64  # the address of one fp32 value a head, or 0
    cuts: Int64
    partials: Int64
    partial_lses: Int64
    rows: Int32

    @staticmethod
    def of(
        out: cute.Tensor,
        lse: cute.Tensor,
        max_logits: Any,
        sinks: Any,
        workspace: Any,
        queries: Queries,
        parts: Int32,
    ) -> "Results":
        rows = queries.kv_heads * queries.rows
        partials = Int64(0) if workspace is None else memory.address(workspace)
        cuts = partials + Int64(2 * parts) * Int64(rows) * PARTIAL_BYTES
        return Results(
            out, lse, max_logits, Int64(sinks), cuts, partials, cuts + Int64(parts * CUT_BYTES), rows
        )

    def partial(self, slot: Int32, row: Row) -> Int64:
        return self.partials + (Int64(slot) * Int64(self.rows) + Int64(row.index)) * PARTIAL_BYTES

    def partial_lse(self, slot: Int32, row: Row) -> Int64:
        return self.partial_lses + (Int64(slot) * Int64(self.rows) + Int64(row.index)) * 4

    def out(self, row: Row) -> Int64:
        return memory.address(self.gOut, row.batch, row.token, row.head)

    def record_cut(self, piece: Piece | None) -> None:
        """Tell the merge whether a request runs on past this part. The last record stands."""
        tile, part, _ = cute.arch.block_idx()
        record = [Int32(0)] * 4
        if piece is not None:
            runs_on = piece.first_part + piece.parts - 1 > part
            record = [piece.request, piece.first_part, ptx.select(runs_on, piece.parts, 0), Int32(0)]
        writes = (tile == 0) & (cute.arch.thread_idx()[0] == 0) & (part < cute.arch.grid_dim()[1] - 1)
        memory.store(self.cuts + Int64(part * CUT_BYTES), record, when=writes)

    def settle(self, row: Row, lse: Float32, whole: Any, slot: Int32, *, writes: Boolean) -> Float32:
        """Store a row's LSE, and return the factor that the sink puts on its normalised output."""
        has_sink = row.inside & whole & (self.sinks != 0)
        (sink,) = memory.load(
            self.sinks + Int64(row.head * 4), kind=Float32, when=has_sink, otherwise=-ptx.INF
        )
        empty = lse == -ptx.INF
        final = ptx.select(empty, ptx.INF, lse if self.gMaxLogits is None else lse * ptx.LOG2_E)
        at = ptx.select(
            whole, memory.address(self.gLse, row.batch, row.head, row.token), self.partial_lse(slot, row)
        )
        memory.store(at, [ptx.select(whole, final, lse)], when=writes & row.inside)
        return ptx.select(empty, 0.0, ptx.reciprocal(1.0 + ptx.exp2((sink - lse) * ptx.LOG2_E)))

    def store_max_logit(self, row: Row, top: Float32) -> None:
        """`top` is this lane's share of the row."""
        if self.gMaxLogits is not None:
            at = memory.address(self.gMaxLogits, row.batch, row.head, row.token)
            memory.store(at, [ptx.quad_max(top)], when=row.inside & ((cute.arch.lane_idx() & 3) == 0))

    @cute.jit
    def store_row(
        self, rO: cute.Tensor, half: int, row: Row, column: Int32, piece: Piece, dtype: str
    ) -> None:
        """Store row `half` of an accumulator from `column` on: in the output, or as an fp32 partial."""
        if piece.is_whole():
            epilogue.store_row(rO, half, self.out(row) + Int64(column * 2), dtype, when=row.inside)
        else:
            at = self.partial(piece.slot(cute.arch.block_idx()[1]), row) + Int64(column * 4)
            epilogue.store_row(rO, half, at, "fp32", when=row.inside)
