"""The arguments of one call of `sol_attn_order`, and the spans of tokens that it may move."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from jitattn.ops.sol_attn_order.config import BLOCK

if TYPE_CHECKING:
    from torch import Tensor

    from jitattn.ops._shared.fields import Rows, Written


class Call(NamedTuple):
    q: Rows
    k: Rows
    content: Tensor | None  # for each KV head, whether it takes content order; None for all
    sink_tokens: int
    sink_start: int | None
    order: Written | None = None  # only a traced graph gives this

    def spans(self) -> list[tuple[int, int]]:
        """Of a checked call: at most three. No token leaves its span, and those outside all stay put."""
        assert self.sink_start is not None
        tokens, start, count = self.k.shape[1], self.sink_start, self.sink_tokens
        low, high = (start // BLOCK * BLOCK, -(-(start + count) // BLOCK) * BLOCK) if count else (0, 0)
        cuts = sorted({0, low, min(high, tokens), tokens - self.q.shape[1], tokens})
        return [(a, b) for a, b in pairwise(cuts) if not low <= a < high]
