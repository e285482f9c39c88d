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
        """Of a checked call: one to three, the longest first. No token leaves its span, or enters one."""
        assert self.sink_start is not None
        tokens, start, count = self.k.shape[1], self.sink_start, self.sink_tokens
        low, high = (start // BLOCK * BLOCK, -(-(start + count) // BLOCK) * BLOCK) if count else (0, 0)
        cuts = sorted({0, low, min(high, tokens), tokens - self.q.shape[1], tokens})
        spans = [(a, b) for a, b in pairwise(cuts) if not low <= a < high]
        return sorted(spans, key=lambda x: x[0] - x[1]) or [(0, 1)]


def levels(spans: list[tuple[int, int]]) -> int:
    """How many halvings leave no node with more than one block."""
    return max((stop - 1) // BLOCK - start // BLOCK for start, stop in spans).bit_length()
