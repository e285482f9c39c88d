"""Sparse MLA over an FP8 cache and over bf16 keys, beside FlashMLA. Indices are random and distinct."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jitattn import mla
from jitattn.core.keys import KernelKey
from jitattn.harness import peers
from jitattn.harness.measures import finite
from jitattn.harness.problem import (
    MAX_TUNED_BYTES,
    TOLERANCE,
    Benchmark,
    Call,
    Cases,
    Fit,
    Measure,
    Problem,
    Tunable,
    spread,
)
from jitattn.harness.problems.keys import ints, rising
from jitattn.harness.problems.mla_decode import HEAD_DIM, LSE_LIMITS, SAMPLED, VALUE_DIM, compare
from jitattn.ops.mla import reference
from jitattn.ops.mla.config import TOKEN_BYTES

CONTEXT = 32768
_PAGE_SIZE = 64
_PEER_HEADS = 64  # FlashMLA takes no fewer
_DRAWN_AT_ONCE = 2**27


def _strays(count: int, *shape: int, device: str) -> Tensor:
    """Indices of which a few are out of range on either side."""
    return torch.randint(-count // 20, count + count // 20, shape, dtype=torch.int32, device=device)


@dataclass(frozen=True)
class Sparse:
    """Each of a request's `tokens` chooses `topk` of its `context` keys."""

    batch: int
    tokens: int
    heads: int
    topk: int = 2048
    head_dim: int = HEAD_DIM
    context: int = CONTEXT
    sinks: bool = True
    valid: int = 0  # where it is not `topk`: the indices after as many are -1
    fresh: bool = False  # a token has only those up to itself to choose from, and the other indices are -1
    lengths: bool = False  # `topk_length` is given; and in decode, a second pool
    strict: bool = False
    late: bool = False

    def keys(self, device: str) -> Iterator[Tensor]:
        """Each request's, [context, 1, D]."""
        factor = rising(self.context, device)[:, None, None] if self.late else 0.1
        for _ in range(self.batch):
            yield (factor * torch.randn(self.context, 1, self.head_dim, device=device)).bfloat16()

    def indices(self, device: str) -> Tensor:
        """[batch, tokens, topk], into all requests' keys."""
        shape = (self.batch, self.tokens, self.topk)
        if self.strict:
            return _strays(self.batch * self.context, *shape, device=device)
        rows, step = self.batch * self.tokens, max(1, _DRAWN_AT_ONCE // self.context)
        drawn = (
            torch.rand(min(step, rows - row), self.context, device=device) for row in range(0, rows, step)
        )
        indices = torch.cat([x.topk(self.topk).indices.int() for x in drawn]).view(shape)
        if self.late or self.fresh:
            indices = indices.sort().values
        if self.fresh:
            indices.masked_fill_(indices > torch.arange(self.tokens, device=device)[:, None], -1)
        else:
            indices += ints(range(0, self.batch * self.context, self.context), device)[:, None, None]
        indices[..., self.valid or self.topk :] = -1
        return indices

    def sink(self, device: str) -> Tensor | None:
        return torch.randn(self.heads, device=device) + 5 * self.strict if self.sinks else None

    def padded(self, q: Tensor, sink: Tensor | None) -> tuple[Tensor, Tensor | None]:
        more = max(0, _PEER_HEADS - self.heads)
        return F.pad(q, (0, 0, 0, more)), sink if sink is None else F.pad(sink, (0, more))

    def work(self, indices: Tensor, token_bytes: int) -> tuple[int, int]:
        """The FLOPs; and the bytes in decode, where tokens rarely choose the same keys."""
        pairs = int((indices >= 0).sum())
        return 2 * pairs * self.heads * (self.head_dim + VALUE_DIM), pairs * token_bytes * (self.tokens <= 8)


class Decode(Sparse):
    def entry(self) -> dict[str, Any]:
        sizes = {"batch": self.batch, "tokens": self.tokens, "heads": self.heads}
        return {"op": "mla_sparse_decode", **sizes, "topk": self.topk, "head_dim": self.head_dim}

    def make(self, device: str) -> Problem:
        q = (
            torch.randn(self.batch, self.tokens, self.heads, self.head_dim, device=device)
            .clamp(-1, 1)
            .bfloat16()
        )
        keys = torch.cat([mla.quantize_k_cache(x.unflatten(0, (-1, _PAGE_SIZE))) for x in self.keys(device)])
        indices, sink, scale = self.indices(device), self.sink(device), self.head_dim**-0.55
        options: dict[str, Any] = {"softmax_scale": scale, "is_fp8_kvcache": True, "indices": indices}
        rows = spread(self.batch, SAMPLED)
        pools: Any = [(keys, indices[rows], None)]
        if self.lengths:
            extra = mla.quantize_k_cache(0.1 * torch.randn(50, 6, 1, self.head_dim, device=device))
            chosen = _strays(300, self.batch, self.tokens, 100, device=device)
            pools = [
                (keys, indices, ints([self.topk, 0, 70], device)),
                (extra, chosen, ints([37, 0, 100], device)),
            ]
            names = ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")
            options.update(zip(names, pools[1], strict=True), topk_length=pools[0][2])
        expected = cache(lambda: reference.sparse_decode(q[rows], pools, scale, sink))

        def bind(module: Any, q: Tensor, sink: Tensor | None) -> partial[Any]:
            call = (q, keys, None, None, VALUE_DIM, *module.get_mla_metadata())
            return partial(module.flash_mla_with_kvcache, *call, attn_sink=sink, **options)

        def check(result: Any) -> Iterator[Measure]:
            (out, lse), (wanted, wanted_lse) = result, expected()
            yield from compare(
                "out", out[rows], wanted, (1e-3, 2.01 / 128, 5e-6) if self.strict else TOLERANCE
            )
            yield from compare("lse", lse[rows], wanted_lse, LSE_LIMITS if self.strict else TOLERANCE)
            yield finite(out)

        theirs = partial(peers.peer, "FlashMLA", lambda module: bind(module, *self.padded(q, sink)))
        return Problem(bind(mla, q, sink), check, *self.work(indices, TOKEN_BYTES[self.head_dim]), theirs)


class Prefill(Sparse):
    """With many requests of one token, this is how engines decode over a bf16 cache."""

    def entry(self) -> dict[str, Any]:
        sizes = {"tokens": self.batch * self.tokens, "heads": self.heads}
        return {"op": "mla_sparse_prefill", **sizes, "topk": self.topk, "head_dim": self.head_dim}

    def make(self, device: str) -> Problem:
        count, scale = self.batch * self.tokens, 0.5
        q = torch.empty(count, self.heads, self.head_dim, dtype=torch.bfloat16, device=device).normal_(
            std=0.1
        )
        kv, indices, sink = (
            torch.cat([*self.keys(device)]),
            self.indices(device).view(count, 1, -1),
            self.sink(device),
        )
        lengths = torch.linspace(0, self.topk, count, device=device).int() if self.lengths else None
        rows = spread(count, count if self.strict else SAMPLED)
        expected = cache(lambda: reference.sparse_prefill(q[rows], kv, indices[rows], scale, sink, lengths))

        def bind(module: Any, q: Tensor, sink: Tensor | None) -> partial[Any]:
            return partial(
                module.flash_mla_sparse_fwd, q, kv, indices, scale, attn_sink=sink, topk_length=lengths
            )

        def check(result: Any) -> Iterator[Measure]:
            (out, *logs), (wanted, *natural) = result, expected()
            yield from compare(
                "out", out[rows], wanted, (8e-4, 3.01 / 128, 7e-6) if self.strict else TOLERANCE
            )
            for name, x, y in zip(("max_logits", "lse"), logs, natural, strict=True):
                limits = (1e-6, 2.01 / 65536, 1e-7) if self.strict else TOLERANCE
                yield from compare(name, x[rows], y * math.log2(math.e), limits)
            yield finite(out)

        def as_pages_of_one(fa3: Any) -> Call:
            keys, query = kv[:, None].split(VALUE_DIM, -1), q[:, None].split(VALUE_DIM, -1)
            table = {"page_table": indices[:, 0], "cache_seqlens": ints([self.topk] * count, device)}
            return partial(
                fa3.flash_attn_with_kvcache, query[1], *keys[::-1], qv=query[0], softmax_scale=scale, **table
            )

        def theirs() -> dict[str, Call]:
            found = peers.peer("FlashMLA", lambda module: bind(module, *self.padded(q, sink)))
            return found if self.tokens > 1 else found | peers.peer("FlashAttention-3", as_pages_of_one)

        return Problem(bind(mla, q, sink), check, *self.work(indices, 2 * self.head_dim), theirs)


def selftest() -> dict[str, Cases]:
    lists: dict[str, Any] = {"mla_sparse_decode": {}, "mla_sparse_prefill": {}}
    for head_dim, heads in product(TOKEN_BYTES, (9, 24, 128)):
        name, extras = f"d={head_dim} h_q={heads}", heads == 128
        kinds: dict[str, dict[str, Any]] = {
            f"{name}{' sink, lengths' * extras}": {"strict": True, "sinks": extras, "lengths": extras},
            f"{name} late, 150 valid": {"late": True, "valid": 150, "context": 384},
        }
        for case, kind in kinds.items():
            lists["mla_sparse_decode"][case] = Decode(3, 2, heads, 333, head_dim, **{"context": 448, **kind})
            lists["mla_sparse_prefill"][case] = Prefill(
                1, 141, heads, 211, head_dim, **{"context": 1000, **kind}
            )
        lists["mla_sparse_prefill"][f"{name} two decodes, late"] = Prefill(
            2, 1, heads, 2048, head_dim, 2048, late=True
        )
    return lists


def bench(seed: int) -> dict[str, Benchmark]:
    sizes = [(64, 1, 64), (64, 1, 16), (2, 2, 128), (128, 2, 128), (1, 1, 16), (16, 1, 16), (16, 4, 16)]
    decode: dict[str, Any] = {
        f"b={b} s_q={tokens} h_q={heads}": Decode(b, tokens, heads) for b, tokens, heads in sizes
    }
    decode["b=64 s_q=1 h_q=128, 512 valid"] = Decode(64, 1, 128, valid=512)
    decode |= {f"b={b} s_q=1 h_q=16 bf16 cache": Prefill(b, 1, 16, sinks=False) for b in (1, 16)}
    prefill = {
        "d=512 h_q=64 topk=512": Prefill(1, 4096, 64, 512, 512),
        "d=576 h_q=128 topk=2048": Prefill(1, 4096, 128),
        "d=576 h_q=128 topk=2048, a fresh prompt of 2048": Prefill(1, 2048, 128, context=2048, fresh=True),
    }
    return {"mla_sparse_decode": Benchmark(decode), "mla_sparse_prefill": Benchmark(prefill)}


def _typical(name: str, sizes: tuple[int, ...], fit: Fit) -> Iterator[dict[str, Any]]:
    for size, heads, topk in product(sizes, (16, 64, 128), (512, 2048)):
        yield {"tokens": 1, name: size, "heads": heads, "topk": topk}


def _at(kind: type[Decode | Prefill], key: KernelKey, ranged: Collection[str]) -> Cases:
    batch, topk = key.fields.get("batch", 1), key["topk"]
    most = MAX_TUNED_BYTES // (2 * batch * TOKEN_BYTES[key["head_dim"]])  # it exists twice while it is joined
    context = -(-max(min(CONTEXT, most), topk) // _PAGE_SIZE) * _PAGE_SIZE
    sizes = kind(batch, key.tokens, key.heads, topk, key["head_dim"], context)
    return {f"b={batch} s_q={key.tokens} h_q={key.heads} topk={topk}": sizes}


TUNE = {
    "mla_sparse_decode": Tunable(partial(_typical, "batch", (1, 4, 32, 128)), partial(_at, Decode)),
    "mla_sparse_prefill": Tunable(partial(_typical, "tokens", (512, 4096)), partial(_at, Prefill)),
}
