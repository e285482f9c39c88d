"""Varlen attention over packed sequences, beside FlashAttention-3 and -4."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

import jitattn
from jitattn.core.keys import KernelKey
from jitattn.harness import peers
from jitattn.harness.measures import DTYPES
from jitattn.harness.problem import Benchmark, Call, Cases, Problem, Tunable
from jitattn.harness.problems.attention import Attention, evenly, features_of, kv_heads_of, strict
from jitattn.harness.problems.keys import RAGGED, ints, rising


@dataclass(frozen=True)
class Sequences(Attention):
    op = "varlen_attention"

    def make(self, device: str) -> Problem:
        starts, key_starts = ([0, *accumulate(each)] for each in (self.queries, self.lengths))
        draw = partial(torch.randn, dtype=DTYPES[self.dtype], device=device)
        q, value_dim = draw(starts[-1], self.heads, self.head_dim), self.value_dim or self.head_dim
        k, v = (draw(key_starts[-1], self.kv_heads, columns) for columns in (self.head_dim, value_dim))
        if self.late:
            k *= torch.cat([rising(length, device) for length in self.lengths])[:, None, None]
        bounds = (ints(starts, device), ints(key_starts, device), max(self.queries), max(self.lengths))
        options, keys = self.options(q), list(zip(k.split(self.lengths), v.split(self.lengths), strict=True))
        return Problem(
            partial(jitattn.varlen_attention, q, k, v, *bounds, **options),
            self.checker(q, keys.__getitem__, options.get("sinks")),
            flops=2 * self.pairs() * self.heads * (self.head_dim + value_dim),
            peers=partial(self._peers, (q, k, v), bounds),
        )

    def _peers(self, packed: tuple[Tensor, ...], bounds: tuple[Any, ...]) -> dict[str, Call]:
        """For equal lengths. Only the varlen peer takes the sequences packed, as ours does."""
        q, k, v = (x.unflatten(0, (len(self.queries), -1)) for x in packed)
        found: dict[str, Call] = {}
        for name in ("FlashAttention-3", "FlashAttention-4"):
            found |= peers.peer(name, lambda x: partial(x.flash_attn_func, q, k, v, causal=self.causal))
        mask = causal_lower_right(q.shape[1], k.shape[1]) if self.causal else None
        if len(found) < 2:  # it is behind the faster of those two
            found |= peers.sdpa("cuDNN", q, k, v, mask)
        if peers.served_by_mma_sync() and not self.value_dim:
            found |= peers.sdpa("FlashAttention-2", q, k, v, mask)
        return found | peers.peer(
            "FlashAttention-3 varlen",
            lambda x: partial(x.flash_attn_varlen_func, *packed, *bounds, causal=self.causal),
        )


def selftest() -> dict[str, Cases]:
    """Sequences with more keys than queries, as many, fewer, and none."""
    kinds = [("bf16", 128, 0, ""), ("fp16", 64, 0, "window sinks"), ("bf16", 128, 0, "late")]
    kinds += [("bf16", 192, 128, ""), ("fp16", 192, 128, "softcap"), ("bf16", 192, 128, "late")]
    kinds += [("bf16", 192, 128, "invariant")]
    cases = {
        " ".join([dtype, f"D={head_dim}/{value_dim or head_dim}", *words.split()]): Sequences(
            (150, 71, 9, 3), (777, 71, 4, 0), value_dim=value_dim, **strict(dtype, head_dim, words)
        )
        for dtype, head_dim, value_dim, words in kinds
    }
    ragged, tower = (300, 0, 17, 3, 1, 2, 1, 64), (411, 65)
    cases["bf16 D=128/128 one long sequence"] = Sequences(ragged, RAGGED, **strict("bf16", 128, ""))
    cases["bf16 D=72/72 late, full"] = Sequences(tower, tower, causal=False, **strict("bf16", 72, "late"))
    prompts = tuple(range(1, 130, 4))
    many_heads: dict[str, Any] = {**strict("bf16", 128, "late"), "heads": 64}
    cases["bf16 D=128/128 late, many short prompts"] = Sequences(prompts, prompts, **many_heads)
    return {"varlen_attention": cases}


def bench(seed: int) -> dict[str, Benchmark]:
    sizes = [  # sequences, their tokens, heads, KV heads, the dimensions of keys and of values; causal or not
        (8, 2048, 32, 8, 128, 128, True),
        (16, 1024, 32, 8, 128, 128, True),
        (2, 1024, 32, 8, 128, 128, True),
        (1, 16384, 32, 8, 128, 128, True),
        (2, 8192, 16, 16, 192, 128, True),  # MLA's prefill
        (2, 8192, 16, 8, 192, 192, True),
        (2, 8192, 16, 8, 256, 256, True),
        (1, 4608, 24, 24, 128, 128, False),  # an image model
        (1, 32760, 12, 12, 128, 128, False),  # video models
        (1, 17776, 30, 30, 64, 64, False),
        (16, 1500, 20, 20, 64, 64, False),  # an audio encoder
        (8, 4096, 16, 16, 72, 72, False),  # vision towers
        (4, 5476, 16, 16, 80, 80, False),
    ]
    cases = {}
    for count, n, heads, kv_heads, dim, value_dim, causal in sizes:
        name = f"R={count} L={n} H={heads}/{kv_heads} D={dim}/{value_dim}{' full' * (not causal)}"
        plain = Sequences((n,) * count, (n,) * count, heads, kv_heads, dim, causal=causal)
        cases[name] = plain if value_dim == dim else replace(plain, value_dim=value_dim)
    return {"varlen_attention": Benchmark(cases)}


def _prompts_at(key: KernelKey, ranged: Collection[str]) -> Cases:
    """They attend to themselves, and share the tokens evenly."""
    lengths, features = evenly(key.tokens, key.batch), features_of(key)
    kv_heads = kv_heads_of(key, 1 if features["value_dim"] else 4)  # MLA's prefill shares no keys
    sizes = Sequences(lengths, lengths, key.heads, kv_heads, key["head_dim"], key.dtype, **features)
    return {f"R={key.batch} T={key.tokens} H={key.heads}/{kv_heads}": sizes}


_CALLS = [(1, 128), (1, 1024), (2, 4096), (16, 16), (16, 128), (16, 512)]
TUNE = {"varlen_attention": Tunable([{"batch": r, "each": n, "heads": 32} for r, n in _CALLS], _prompts_at)}
