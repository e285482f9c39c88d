"""Query rows.

A request has `rows` rows for each KV head: its query tokens times the heads that share that KV head.
Sparse modes give every query token its own keys, so there a request is one token. So it is in a
batch-invariant call, where a token's arithmetic must not depend on those that come with it.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ..common import memory, ptx
from ..common.ptx import Divisor
from ..common.typing import Condition, GlobalAddress, Index

VALUE_DIM = 512
DENSE_DIM = 576


@dataclass(frozen=True)
class Array:
    """A tensor's first three axes, with strides that the launcher has turned into bytes.

    Worked out in the kernel, they would each hold a pair of registers through the main loop.
    """

    at: GlobalAddress
    outer_step: Int64
    middle_step: Int64
    inner_step: Int64

    @staticmethod
    def of(tensor: cute.Tensor) -> "Array":
        return Array(memory.address(tensor), *(memory.stride_bytes(tensor, dim) for dim in range(3)))

    def address(self, outer: Int32, middle: Int32, inner: Int32) -> GlobalAddress:
        plane = self.at + Int64(outer) * self.outer_step
        return plane + Int64(middle) * self.middle_step + Int64(inner) * self.inner_step


@dataclass(frozen=True)
class Row:
    inside: Boolean
    batch: Int32
    token: Int32
    token_in_request: Int32
    head: Int32
    index: Int32  # among the request's rows, over all KV heads


@dataclass(frozen=True)
class Queries:
    gQ: Array  # [batch, token, head, column]
    requests: Int32
    per_batch: Divisor  # requests
    kv_heads: Int32
    group: Divisor
    rows: Divisor

    @staticmethod
    def of(q: cute.Tensor, kv_heads: Index, by_token: Condition) -> "Queries":
        batch, tokens, heads, _ = q.shape
        per_batch, group = ptx.select(by_token, Int32(tokens), 1), heads // kv_heads
        rows = Divisor.of(group * ptx.select(by_token, 1, Int32(tokens)))
        return Queries(
            Array.of(q), batch * per_batch, Divisor.of(per_batch), Int32(kv_heads), Divisor.of(group), rows
        )

    def grid(self, tile_rows: int, parts: Int32) -> tuple[Int32, Int32, Int32]:
        """Neighbours in it read the same keys."""
        return cute.ceil_div(self.rows.value, tile_rows), parts, self.kv_heads

    @property
    def kv_head(self) -> Int32:
        """This thread block's."""
        return cute.arch.block_idx()[2]

    def first_row(self, tile_rows: int) -> Int32:
        return cute.arch.block_idx()[0] * tile_rows

    def row(self, request: Int32, kv_head: Int32, row: Int32) -> Row:
        batch, first_token = self.per_batch.divide(request)
        token, head = self.group.divide(row)
        return Row(
            row < self.rows.value,
            batch,
            first_token + token,
            token,
            kv_head * self.group.value + head,
            kv_head * self.rows.value + row,
        )

    def address(self, row: Row) -> GlobalAddress:
        return self.gQ.address(row.batch, row.token, row.head)
