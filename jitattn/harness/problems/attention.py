"""What the problems of paged and varlen attention share: their sizes, their work and their check."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from jitattn.core.keys import KernelKey
from jitattn.harness.measures import TOLERANCE, Limits, finite, tensors
from jitattn.harness.problem import Check, Measure, Sizes

_TUNED_SOFTCAP, _TUNED_IMAGE = 50.0, 256
DEAD = -(2**30)  # where the keys of a dead row stop; it has no sink either
_STRICT_TOLERANCE = {"bf16": 0.004, "fp16": 0.001}  # relative L2, of each request
_LSE_TOLERANCE = 5e-4
_TANH_ERROR = 2**-11  # relative, of the hardware's instruction
_TREE_NODES = 64
_SAMPLED_ROWS = 8  # at either end of a sampled request

_FEATURES: dict[str, dict[str, Any]] = {
    "window": {"window": (200, 2)},
    "sinks": {"sinks": True},
    "softcap": {"softcap": 3.0},
    "fp8": {"fp8": True},
    "late": {"late": True},
    "invariant": {"batch_invariant": True},
    "narrow": {"value_dim": 128},
    "images": {"image": 290},
    "trees": {"trees": True},
}


def strict(dtype: str, head_dim: int, features: str) -> dict[str, Any]:
    """The fields of one of selftest's cases, with the features that the words name."""
    named = {name: value for word in features.split() for name, value in _FEATURES[word].items()}
    return {"heads": 6, "kv_heads": 2, "head_dim": head_dim, "dtype": dtype, "strict": True, **named}


def evenly(tokens: int, requests: int) -> tuple[int, ...]:
    return tuple(tokens * (r + 1) // requests - tokens * r // requests for r in range(requests))


def _binary_tree(queries: int) -> Tensor:
    bits = torch.full((queries,), -1)
    for node in range(min(queries, _TREE_NODES)):
        bits[node] = (bits[(node - 1) // 2] if node else 0) | torch.tensor(1) << node
    return bits


def features_of(key: KernelKey) -> dict[str, Any]:
    """The fields that make a problem take the key's kernels."""
    return {
        "value_dim": 0 if key["value_dim"] == "auto" else key["value_dim"],
        "softcap": _TUNED_SOFTCAP * key["softcap"],
        "batch_invariant": key["batch_invariant"],
        "image": _TUNED_IMAGE * key["query_masks"],
    }


def kv_heads_of(key: KernelKey, group: int) -> int:
    """The fewest KV heads of which none serves more than `group` of the key's heads."""
    return key.heads // max(n for n in range(1, group + 1) if key.heads % n == 0)


@dataclass(frozen=True)
class Attention(Sizes):
    """Each request's query tokens are the last of its `lengths` keys."""

    queries: tuple[int, ...]
    lengths: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    dtype: str = "bf16"
    causal: bool = True
    window: tuple[int, int] = (-1, -1)
    sinks: bool = False
    softcap: float = 0.0
    batch_invariant: bool = False
    image: int = 0  # its tokens; text and images of this length take turns
    trees: bool = False  # a request's first 64 queries are a binary tree, level by level
    value_dim: int = 0  # where it differs from `head_dim`
    strict: bool = False
    late: bool = False

    def entry(self) -> dict[str, Any]:
        sizes = {
            "batch": len(self.queries),
            "tokens": sum(self.queries),
            "value_dim": self.value_dim or "auto",
        }
        return super().entry() | sizes | {"query_masks": self.image > 0 or self.trees}

    def options(self, q: Tensor) -> dict[str, Any]:
        """The keywords that both operators take."""
        options = {"causal": self.causal, "window_size": self.window, "softcap": self.softcap}
        options["batch_invariant"] = self.batch_invariant
        if self.sinks:
            options["sinks"] = 4 + torch.randn(self.heads, device=q.device)
        if self.image:
            options["spans"] = self._spans().to(q.device, torch.int32)
        if self.trees:
            options["tree_mask"] = torch.cat([_binary_tree(n) for n in self.queries]).to(q.device)
        return options | {"return_lse": True} if self.strict else options

    def _spans(self) -> Tensor:
        sizes = enumerate(zip(self.queries, self.lengths, strict=True))
        run = torch.cat([self.stops(r, torch.arange(n), keys)[0] for r, (n, keys) in sizes]) // self.image
        return (self.image * run[:, None] + torch.tensor([0, self.image - 1])).where(
            run[:, None] % 2 == 1, -1
        )

    def pairs(self) -> float:
        """Of a query token and a key that it sees, where no request has fewer keys than queries."""
        if not self.causal:
            return sum(n * length for n, length in zip(self.queries, self.lengths, strict=True))

        def of_prompt(length: int) -> float:
            reach = length if self.window[0] < 0 else min(length, self.window[0] + 1)
            return reach * (reach + 1) / 2 + (length - reach) * reach

        return sum(of_prompt(t) - of_prompt(t - n) for n, t in zip(self.queries, self.lengths, strict=True))

    def stops(self, request: int, row: Tensor, keys: int) -> tuple[Tensor, Tensor]:
        """The positions of a request's rows, and the position after the last key that each may see."""
        position = keys - self.queries[request] + row
        return position, position + 1 if self.causal else torch.full_like(row, keys)

    def _answer(
        self, request: int, row: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The output and the LSE of some rows of a request, from the definition, in fp32."""
        (position, stop), (left, right) = self.stops(request, row[:, None], len(k)), self.window
        key = torch.arange(len(k), device=q.device)
        hidden = (key >= stop) | ((key < position - left) & (left >= 0))
        hidden |= (key > position + right) & (right >= 0)
        if self.image:
            run = position // self.image
            hidden &= (key // self.image != run) | (run % 2 == 0) | (stop == DEAD)
        if self.trees:
            node, draft = row[:, None] + 1, key - position + row[:, None] + 1
            is_ancestor = torch.stack([node >> level == draft for level in range(7)]).any(0)
            hidden |= (node <= _TREE_NODES) & (draft > 0) & (draft <= _TREE_NODES) & ~is_ancestor
        scores = torch.einsum("nhgd,thd->hgnt", q.float().unflatten(1, (self.kv_heads, -1)), k.float())
        scores *= self.head_dim**-0.5
        if self.softcap:
            scores = self.softcap * (scores / self.softcap).tanh()
        lse = scores.masked_fill_(hidden, -torch.inf).logsumexp(-1)
        if sinks is not None:
            lse = lse.logaddexp(sinks.view(self.kv_heads, -1, 1)).masked_fill(stop.T == DEAD, -torch.inf)
        weights = (scores - lse[..., None]).exp().masked_fill_(hidden, 0)
        return torch.einsum("hgnt,thd->nhgd", weights, v.float()).flatten(1, 2), lse.flatten(0, 1)

    def checker(
        self, q: Tensor, keys_of: Callable[[int], tuple[Tensor, Tensor]], sinks: Tensor | None
    ) -> Check:
        """Each request is judged alone, or the large outputs of short ones would hide a long one's error."""
        starts, requests = [0, *accumulate(self.queries)], [r for r, n in enumerate(self.queries) if n]
        if not self.strict:
            largest = (max(requests, key=sizes.__getitem__) for sizes in (self.queries, self.lengths))
            requests = sorted({requests[0], requests[-1], *largest})

        @cache
        def expected(request: int) -> tuple[Tensor, Tensor, Tensor]:
            row = torch.arange(self.queries[request], device=q.device)
            if not self.strict and len(row) > 2 * _SAMPLED_ROWS:
                row = torch.cat([row[:_SAMPLED_ROWS], row[-_SAMPLED_ROWS:]])
            rows = starts[request] + row
            return rows, *self._answer(request, row, q[rows], *keys_of(request), sinks)

        def check(result: Any) -> Iterator[Measure]:
            (out, *lses), slack = tensors(result), _TANH_ERROR * self.softcap
            for rows, wanted, wanted_lse in map(expected, requests):
                limit = _STRICT_TOLERANCE[self.dtype] + slack if self.strict else TOLERANCE
                yield from Limits(l2=limit).measure("out", out[rows], wanted)
                for lse in lses:
                    yield from Limits(_LSE_TOLERANCE + slack).measure("lse", lse[:, rows], wanted_lse)
            yield finite(out)

        return check
