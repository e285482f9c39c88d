"""A model's attention as calls of Sol-Attn, which takes no mask and one run of sinks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitattn.ops.sol_attn.api import sol_attn

_ALL = slice(None)

# Takes a call's q, k and sink, and gives its `order`.
Orderer = Callable[[Tensor, Tensor, dict[str, int]], Tensor | None]


class Piece(NamedTuple):
    """What one call takes of q, k and v, which are [B, T, H, D]."""

    sinks: range  # among the keys that it takes
    samples: slice = _ALL
    queries: slice | Tensor = _ALL
    keys: slice | Tensor = _ALL

    def rows(self, x: Tensor) -> Tensor:
        return x[self.samples, self.queries]

    def inputs(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.rows(q), k[self.samples, self.keys], v[self.samples, self.keys]

    @property
    def sink(self) -> dict[str, Any]:
        return {"sink_start": self.sinks.start, "sink_tokens": len(self.sinks)}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, orderer: Orderer | None = None, **options: Any) -> Any:
        q, k, v = self.inputs(q, k, v)
        order = None if orderer is None else orderer(q, k, self.sink)
        return sol_attn(q, k, v, **self.sink, dense_sink_queries=True, order=order, **options)


def attend(pieces: Sequence[Piece], q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """The queries that no piece takes get zeros."""
    if pieces[0].samples is _ALL and pieces[0].queries is _ALL:
        return pieces[0].attend(q, k, v, **options)
    out = torch.zeros_like(q, memory_format=torch.contiguous_format)
    for piece in pieces:
        out[piece.samples, piece.queries] = piece.attend(q, k, v, **options)
    return out
