"""The arguments of one call of `sol_attn`, and what they say of its route."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from jitattn.ops.sol_attn.config import BLOCK

if TYPE_CHECKING:
    from jitattn.ops._shared.fields import Rows, Written


def blocks(tokens: int) -> int:
    return -(-tokens // BLOCK)


class Routing(NamedTuple):
    """What decides the route, under the names that the router and the reference give it."""

    scale: float
    tau: float
    exact_threshold: bool
    sink_start: int  # in blocks
    sink_stop: int
    dense_sink_queries: bool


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
    out: Written | None = None  # only a traced graph gives these two
    density: Written | None = None

    def routing(self) -> Routing:
        """Of a checked call."""
        assert self.scale is not None and self.sink_start is not None
        start, count = self.sink_start, self.sink_tokens
        sink = (start // BLOCK, blocks(start + count)) if count else (0, 0)
        return Routing(self.scale, self.tau, self.thresh_type == "exact", *sink, self.dense_sink_queries)
