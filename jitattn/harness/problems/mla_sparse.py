"""Sparse MLA over a quantised cache and over bf16 keys, beside FlashMLA. Indices are random and distinct."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jitattn import KernelKey, mla
from jitattn.harness import peers
from jitattn.harness.measures import TOLERANCE, Limits, against, spread
from jitattn.harness.problem import MAX_TUNED_BYTES, Benchmark, Call, Cases, Check, Problem, Sizes, Tunable
from jitattn.harness.problems.keys import ints, rising
from jitattn.harness.problems.mla_decode import HEAD_DIM, SAMPLED, STRICT_LSE, VALUE_DIM
from jitattn.ops.mla import reference
from jitattn.ops.mla.formats import DEFAULTS, FORMATS

CONTEXT = 32768
_PAGE_SIZE = 64
_NEWER = [name for name in FORMATS if name not in DEFAULTS.values()]
_PEER_HEADS = 64  # FlashMLA takes no fewer
_DRAWN_AT_ONCE = 2**27
_LOOSE = Limits(l2=TOLERANCE), Limits(TOLERANCE)  # of the output and the LSE; the strict are FlashMLA's
_STRICT_DECODE = Limits(1e-3, 2.01 / 128, 5e-6), STRICT_LSE
_STRICT_PREFILL = Limits(8e-4, 3.01 / 128, 7e-6), Limits(1e-6, 2.01 / 65536, 1e-7)


def _strays(count: int, *shape: int, device: str) -> Tensor:
    """Indices of which a few are out of range on either side."""
    return torch.randint(-count // 20, count + count // 20, shape, dtype=torch.int32, device=device)


def _at_rows(lengths: Tensor | None, rows: Any) -> Tensor | None:
    return None if lengths is None else lengths[rows]


def _quantised(keys: Tensor, kv_format: str) -> Tensor:
    return mla.quantize_k_cache(keys, kv_format, use_legacy=False)


@dataclass(frozen=True)
class Sparse(Sizes):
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
    batch_invariant: bool = False
    kv_format: str = "auto"
    extra_topk: int = 0  # of a second pool with as many keys

    def keys(self, device: str) -> Iterator[Tensor]:
        """Each request's, [context, 1, D]."""
        factor = rising(self.context, device)[:, None, None] if self.late else 0.1
        for _ in range(self.batch):
            yield (factor * torch.randn(self.context, 1, self.head_dim, device=device)).bfloat16()

    def indices(self, device: str) -> Tensor:
        """[batch, tokens, topk], into all requests' keys."""
        if self.strict:
            return _strays(self.batch * self.context, self.batch, self.tokens, self.topk, device=device)
        pieces = torch.arange(self.batch * self.tokens).split(max(1, _DRAWN_AT_ONCE // self.context))
        drawn = [torch.rand(len(x), self.context, device=device).topk(self.topk).indices for x in pieces]
        indices = torch.cat(drawn).int().view(self.batch, self.tokens, -1)
        if self.late or self.fresh:
            indices = indices.sort().values
        indices += ints(range(0, self.batch * self.context, self.context), device)[:, None, None]
        if self.fresh:
            indices.masked_fill_(indices > torch.arange(self.tokens, device=device)[:, None], -1)
        indices[..., self.valid or self.topk :] = -1
        return indices

    def sink(self, device: str) -> Tensor | None:
        return torch.randn(self.heads, device=device) + 5 * self.strict if self.sinks else None

    def problem(
        self, bind: Callable[..., Any], q: Tensor, sink: Any, check: Check, pools: list[tuple[Tensor, Tensor]]
    ) -> Problem:
        """`bind` takes a module with FlashMLA's interface, q and the sinks. Pools are keys and indices."""
        counts = [(int((x >= 0).sum()), keys.shape[-1] * keys.element_size()) for keys, x in pools]
        pairs, more = sum(count for count, _ in counts), max(0, _PEER_HEADS - self.heads)
        are_distinct = self.tokens * self.topk <= self.context
        moved = sum(count * size for count, size in counts) if are_distinct else 0

        def padded(module: Any) -> Call:
            return bind(module, F.pad(q, (0, 0, 0, more)), sink if sink is None else F.pad(sink, (0, more)))

        flops = 2 * pairs * self.heads * (self.head_dim + VALUE_DIM)
        ours = partial(bind(mla, q, sink), batch_invariant=self.batch_invariant)
        return Problem(ours, check, flops, moved, partial(peers.peer, "FlashMLA", padded))


class Decode(Sparse):
    op = "mla_sparse_decode"

    def _pool(self, kv_format: str, device: str) -> tuple[Tensor, Tensor]:
        pages = (x.unflatten(0, (-1, _PAGE_SIZE)) for x in self.keys(device))
        return torch.cat([_quantised(x, kv_format) for x in pages]), self.indices(device)

    def _in_turn(self, lengths: list[int], device: str) -> Tensor:
        return ints(list(islice(cycle(lengths), self.batch)), device)

    def make(self, device: str) -> Problem:
        q = torch.randn(self.batch, self.tokens, self.heads, self.head_dim, device=device)
        q, scale, rows = q.clamp(-1, 1).bfloat16(), self.head_dim**-0.55, spread(self.batch, SAMPLED)
        extra_format = DEFAULTS[self.head_dim] if self.kv_format == "auto" else self.kv_format
        main_format = extra_format.removesuffix("_FP4")
        lengths = self._in_turn([self.topk, 0, min(70, self.topk)], device) if self.lengths else None
        pools, sink = [(*self._pool(main_format, device), lengths)], self.sink(device)
        if self.lengths:
            extra = _quantised(0.1 * torch.randn(50, 6, 1, self.head_dim, device=device), extra_format)
            strays = _strays(300, self.batch, self.tokens, 100, device=device)
            pools.append((extra, strays, self._in_turn([37, 0, 100], device)))
        elif self.extra_topk:
            pools.append((*replace(self, topk=self.extra_topk)._pool(extra_format, device), None))
        names = ("indices", "topk_length", "extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")
        cache, *given = (x for pool in pools for x in pool)
        options = {"softmax_scale": scale, "is_fp8_kvcache": True, **dict(zip(names, given, strict=False))}
        if self.kv_format != "auto":
            options |= {"kv_format": main_format, "use_legacy": False}

        def bind(module: Any, q: Tensor, sink: Tensor | None) -> Call:
            call = (q, cache, None, None, VALUE_DIM, *module.get_mla_metadata())
            return partial(module.flash_mla_with_kvcache, *call, attn_sink=sink, **options)

        def answer() -> tuple[Tensor, Tensor]:
            sampled = [(keys, indices[rows], _at_rows(counts, rows)) for keys, indices, counts in pools]
            return reference.sparse_decode(q[rows], sampled, scale, sink, main_format, interleaved=True)

        out, lse = _STRICT_DECODE if self.strict else _LOOSE
        made = self.problem(bind, q, sink, against(answer, rows, out=out, lse=lse), [x[:2] for x in pools])
        return made if self.kv_format == "auto" else made._replace(peers=dict)  # the peer lacks the others


class Prefill(Sparse):
    """With many requests of one token, this is how engines decode over a bf16 cache."""

    op = "mla_sparse_prefill"

    def entry(self) -> dict[str, Any]:
        return super().entry() | {"tokens": self.batch * self.tokens}

    def make(self, device: str) -> Problem:
        count, scale, kv = self.batch * self.tokens, 0.5, torch.cat([*self.keys(device)])
        q = kv.new_empty(count, self.heads, self.head_dim).normal_(std=0.1)
        indices, sink = self.indices(device).view(count, 1, -1), self.sink(device)
        lengths = torch.linspace(0, self.topk, count, device=device).int() if self.lengths else None
        rows = spread(count, count if self.strict else SAMPLED)

        def bind(module: Any, q: Tensor, sink: Tensor | None) -> Call:
            return partial(module.flash_mla_sparse_fwd, q, kv, indices, scale, VALUE_DIM, sink, lengths)

        def answer() -> list[Tensor]:
            sample = (q[rows], kv, indices[rows], scale, sink, _at_rows(lengths, rows))
            out, *logs = reference.sparse_prefill(*sample)
            return [out, *(x * math.log2(math.e) for x in logs)]

        def as_pages_of_one(fa3: Any) -> Call:
            (v, k), (q_v, query) = kv[:, None].split(VALUE_DIM, -1), q.split(VALUE_DIM, -1)
            keys = {"block_table": indices[:, 0], "seqused_k": ints([self.topk] * count, device)}
            call = partial(
                fa3.flash_attn_varlen_func, query, k, v, 1, ints(range(count + 1), device), self.topk
            )
            call = partial(call, q_v=q_v, softmax_scale=scale, fa_version=3, **keys)
            # Some builds ignore `q_v`, and then take an eighth of the work for all of it.
            if any(x.share > 1 for x in _LOOSE[0].measure("out", call()[rows], answer()[0])):
                raise ValueError("its result is wrong")
            return call

        out, lse = _STRICT_PREFILL if self.strict else _LOOSE
        check = against(answer, rows, out=out, max_logits=lse, lse=lse)
        made = self.problem(bind, q, sink, check, [(kv, indices)])
        if self.tokens > 1:
            return made
        return made._replace(
            peers=lambda: made.peers() | peers.peer("vLLM's FlashAttention-3", as_pages_of_one)
        )


def selftest() -> dict[str, Cases]:
    decode, prefill = dict[str, Sizes](), dict[str, Sizes]()
    for head_dim, heads in product(DEFAULTS, (9, 24, 128)):
        name, extras = f"d={head_dim} h_q={heads}", heads == 128
        small = Decode(3, 2, heads, 333, head_dim, 448), Prefill(1, 141, heads, 211, head_dim, 1000)
        for cases, sizes in zip((decode, prefill), small, strict=True):
            cases[name + " sink, lengths" * extras] = replace(
                sizes, sinks=extras, lengths=extras, strict=True
            )
            cases[f"{name} late, 150 valid"] = replace(sizes, context=384, valid=150, late=True)
        prefill[f"{name} two decodes, late"] = Prefill(2, 1, heads, 2048, head_dim, 2048, late=True)
    for name in _NEWER:
        for heads in (9, 24, 128):
            sizes = Decode(3, 2, heads, 211, FORMATS[name].head_dim, 256, kv_format=name)
            decode[f"{name} h_q={heads} sink, lengths"] = replace(sizes, lengths=True, strict=True)
        decode[f"{name} h_q=9 b=12, late"] = replace(
            sizes, batch=12, tokens=1, heads=9, extra_topk=70, late=True
        )
    decode["d=512 h_q=9 b=40, late, 700 valid"] = Decode(40, 1, 9, 1024, 512, 1024, valid=700, late=True)
    return {"mla_sparse_decode": decode, "mla_sparse_prefill": prefill}


def bench(seed: int) -> dict[str, Benchmark]:
    sizes = [(64, 1, 64), (64, 1, 16), (2, 2, 128), (128, 2, 128), (1, 1, 16), (16, 1, 16), (16, 4, 16)]
    decode: dict[str, Sizes] = {"b={} s_q={} h_q={}".format(*each): Decode(*each) for each in sizes}
    decode["b=64 s_q=1 h_q=128, 512 valid"] = Decode(64, 1, 128, valid=512)
    for batch in (2, 128):
        decode[f"b={batch} s_q=2 h_q=128, batch-invariant"] = Decode(batch, 2, 128, batch_invariant=True)
    for name, heads in product(("auto", *_NEWER), (16, 64)):
        head_dim = 576 if name == "NVFP4" else 512
        case = Decode(64, 1, heads, head_dim=head_dim, kv_format=name)
        if name not in ("NVFP4", "V32_NO_ROPE"):  # as V4 calls it: a window, and compressed keys
            case = replace(case, topk=128, extra_topk=1024, context=8192)
        decode[f"b=64 s_q=1 h_q={heads} {name.replace('auto', 'V4')}"] = case
    decode |= {f"b={b} s_q=1 h_q=16 bf16 cache": Prefill(b, 1, 16, sinks=False) for b in (1, 16)}
    prefill = {
        "d=512 h_q=64 topk=512": Prefill(1, 4096, 64, 512, 512),
        "d=576 h_q=128 topk=2048": Prefill(1, 4096, 128),
        "d=576 h_q=128 topk=2048, a fresh prompt of 2048": Prefill(1, 2048, 128, context=2048, fresh=True),
    }
    return {"mla_sparse_decode": Benchmark(decode), "mla_sparse_prefill": Benchmark(prefill)}


def _tunable(kind: type[Sparse], varied: str, sizes: tuple[int, ...]) -> Tunable:
    def at(key: KernelKey, ranged: Collection[str]) -> Cases:
        batch, topk, head_dim = key.fields.get("batch", 1), key["topk"], key["head_dim"]
        most = MAX_TUNED_BYTES // (
            2 * batch * FORMATS[DEFAULTS[head_dim]].token_bytes
        )  # it exists twice while it is joined
        context = -(-max(min(CONTEXT, most), topk) // _PAGE_SIZE) * _PAGE_SIZE
        name = f"b={batch} s_q={key.tokens} h_q={key.heads} topk={topk}"
        kv_format = key.fields.get("kv_format", "auto")
        sizes = kind(batch, key.tokens, key.heads, topk, head_dim, context, kv_format=kv_format)
        return {name: replace(sizes, extra_topk=topk) if kv_format == "V41_FP4" else sizes}

    usual = product(sizes, (16, 64, 128), (512, 2048))
    return Tunable([{"tokens": 1, varied: n, "heads": heads, "topk": topk} for n, heads, topk in usual], at)


TUNE = {
    Decode.op: _tunable(Decode, "batch", (1, 4, 32, 128)),
    Prefill.op: _tunable(Prefill, "tokens", (512, 4096)),
}
