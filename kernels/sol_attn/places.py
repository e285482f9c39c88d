"""The caller's order of the tokens. Blocks are cut from places, and the order names each place's token.

TMA cannot gather, so the pass that takes the means also writes the rows that it reads to a copy, in order and
head by head. The attention kernels read the copies, and their epilogue takes each row back to its token.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from ..common import memory, ptx
from ..common.hardware import WORD_BYTES
from ..common.typing import GlobalAddress


@dataclass(frozen=True)
class Order:
    at: GlobalAddress  # of int32 [batch, KV head, key], or 0 if the tokens stay as they are
    kv_heads: Int32
    keys: Int32

    def tokens(self, batch: Int32, kv_head: Int32, places: list[Int32], length: Int32) -> list[Int32]:
        """Of the queries or the keys, which are the last `length`. No order leads outside them."""
        earlier = self.keys - length
        row = self.at + (Int64(batch * self.kv_heads + kv_head) * self.keys + earlier) * WORD_BYTES
        found = [
            memory.load(
                row + Int64(x) * WORD_BYTES, when=(self.at != 0) & (x < length), otherwise=x + earlier
            )[0]
            for x in places
        ]
        return [cutlass.min(cutlass.max(x, earlier), self.keys - 1) - earlier for x in found]


@dataclass(frozen=True)
class Gather:
    """An input's order, and its copy [batch, head, place, channel]."""

    order: Order
    copy: GlobalAddress

    def tokens(self, gX: cute.Tensor, batch: Int32, head: Int32, places: list[Int32]) -> list[Int32]:
        return self.order.tokens(
            batch, kv_head_of(head, gX.shape[2], self.order.kv_heads), places, gX.shape[1]
        )

    def row(self, gX: cute.Tensor, batch: Int32, head: Int32, place: Int32) -> GlobalAddress:
        _, length, heads, head_dim = gX.shape
        return self.copy + (Int64(batch * heads + head) * length + place) * (head_dim * 2)


def gathers(order: GlobalAddress, k: cute.Tensor, *copies: GlobalAddress) -> tuple[Gather, ...]:
    return tuple(Gather(Order(order, k.shape[2], k.shape[1]), copy) for copy in copies)


def kv_head_of(head: Int32, heads: Int32, kv_heads: Int32) -> Int32:
    return ptx.divide(head, ptx.divide(heads, kv_heads)[0])[0]
