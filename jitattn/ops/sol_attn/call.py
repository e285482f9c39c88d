"""The arguments of one call of `sol_attn`, and what they say of its route."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from jitattn.ops.sol_attn.config import BLOCK

if TYPE_CHECKING:
    from torch import Tensor

    from jitattn.ops._shared.fields import Rows, Written


def blocks(tokens: int) -> int:
    return -(-tokens // BLOCK)


class Layout(NamedTuple):
    """Which blocks are exact whatever their scores, under the names that the router gives these terms."""

    query_blocks: int
    key_blocks: int
    diagonal: int  # the key block that lies nearest to the first query block
    sink_start: int  # key blocks
    sink_stop: int
    dense_start: int  # query blocks that attend to every block exactly
    dense_stop: int

    @staticmethod
    def of(
        queries: int, keys: int, sink_start: int = 0, sink_tokens: int = 0, dense_sink_queries: bool = False
    ) -> Layout:
        """From counts of tokens. The queries are those of the last keys."""
        earlier, sink_stop = keys - queries, sink_start + sink_tokens
        dense = _overlapping(max(sink_start - earlier, 0), sink_stop - earlier if dense_sink_queries else 0)
        diagonal = (earlier + BLOCK // 2) // BLOCK
        return Layout(blocks(queries), blocks(keys), diagonal, *_overlapping(sink_start, sink_stop), *dense)


def _overlapping(start: int, stop: int) -> tuple[int, int]:
    """The range of blocks that a range of tokens touches."""
    return (start // BLOCK, blocks(stop)) if start < stop else (0, 0)


class Call(NamedTuple):
    q: Rows
    k: Rows
    v: Rows
    scale: float | None
    tau: float
    thresh_type: str
    kv_splits: int
    sink_tokens: int
    sink_start: int | None
    dense_sink_queries: bool
    return_density: bool
    precision: str
    auto_splits: bool  # in place of `kv_splits`
    head_tau: Tensor | None  # in place of `tau`
    order: Tensor | None
    out: Written | None = None  # only a traced graph gives these two
    density: Written | None = None

    def layout(self) -> Layout:
        """Of a checked call."""
        assert self.sink_start is not None
        sink = (self.sink_start, self.sink_tokens, self.dense_sink_queries)
        return Layout.of(self.q.shape[1], self.k.shape[1], *sink)
