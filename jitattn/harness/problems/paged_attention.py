"""Paged attention over shuffled pages, beside FlashAttention-3 with its plan made beforehand."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, product
from random import Random
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

import jitattn
from jitattn.core.keys import KernelKey
from jitattn.harness import peers
from jitattn.harness.measures import DTYPES, Limits
from jitattn.harness.problem import MAX_TUNED_BYTES, Benchmark, Call, Cases, Problem, Tunable
from jitattn.harness.problems import traffic
from jitattn.harness.problems.attention import DEAD, Attention, evenly, features_of, kv_heads_of, strict
from jitattn.harness.problems.keys import RAGGED, Pages, ints, rising

DRAWN_STEPS = 60
_FP8_STD = 8  # of the codes, which leaves room for keys that rise
_BLOCK, _PREFIX, _DEAD_ROWS = 4, 40, 5


@dataclass(frozen=True)
class Step(Attention):
    op = "paged_attention"
    page_size: int = 16
    fp8: bool = False
    splits: int = 0
    width: int = 1  # the least tokens that a row of the table has room for
    shared: int = 0  # leading tokens whose pages all requests share
    blocks: bool = False  # block-causal, with new keys; request 1 has dead rows and a prefix

    def entry(self) -> dict[str, Any]:
        return super().entry() | {"kv_dtype": "fp8" if self.fp8 else "auto"}

    def _live(self, request: int) -> int:
        return self.queries[request] - _DEAD_ROWS * (request == 1)

    def stops(self, request: int, row: Tensor, keys: int) -> tuple[Tensor, Tensor]:
        if not self.blocks:
            return super().stops(request, row, keys)
        position, prefix = self.lengths[request] + row, _PREFIX * (request == 1)
        stop = torch.where(position < prefix, prefix, _BLOCK * (position // _BLOCK + 1))
        return position, stop.masked_fill(row >= self._live(request), DEAD)

    def cache_bytes(self) -> int:
        """Of the keys and values that some query sees."""
        reach = max(self.lengths) if self.window[0] < 0 else self.window[0]
        keys = sum(min(length, reach + n) for n, length in zip(self.queries, self.lengths, strict=True))
        keys -= self.shared * (len(self.lengths) - 1)
        return (
            keys
            * self.kv_heads
            * (self.head_dim + (self.value_dim or self.head_dim))
            * (1 if self.fp8 else 2)
        )

    def make(self, device: str) -> Problem:
        requests, starts, head = (
            len(self.queries),
            [0, *accumulate(self.queries)],
            (self.kv_heads, self.head_dim),
        )
        q = torch.randn(starts[-1], self.heads, self.head_dim, dtype=DTYPES[self.dtype], device=device)
        pages = Pages(self.lengths, self.page_size, device, self.width, self.shared)
        kind: dict[str, Any] = {"dtype": DTYPES["fp8"], "std": _FP8_STD} if self.fp8 else {"dtype": q.dtype}
        caches = [pages.cache(*head, **kind, nan=self.strict, late=late) for late in (self.late, False)]
        columns = self.value_dim or self.head_dim
        caches[1], options = caches[1][..., :columns], self.options(q)
        options |= {"num_splits": self.splits, "page_table": pages.table}
        options |= {"cu_seqlens_q": ints(starts, device), "max_seqlen_q": max(self.queries)}
        options["cache_seqlens"] = ints(self.lengths, device)
        descales, rows = torch.ones(2, requests, self.kv_heads, device=device), len(q) * self.blocks
        new = [q.new_empty(rows, self.kv_heads, x).normal_() for x in (self.head_dim, columns)]
        if self.fp8:
            descales = (0.5 + torch.rand_like(descales)) / _FP8_STD
            options["k_descale"], options["v_descale"] = descales
        if self.blocks:
            if self.late and not self.strict:
                new[0] *= torch.cat([rising(n, device) for n in self.queries])[:, None, None]
            options["k_new"], options["v_new"] = new
            options["seqused_q"] = ints([self._live(r) for r in range(requests)], device)
            options["prefix_lens"] = ints([_PREFIX * (r == 1) for r in range(requests)], device)
            options["causal_block_size"] = _BLOCK

        def keys_of(r: int) -> Any:
            slots, rows = pages.slots(r), slice(starts[r], starts[r] + self._live(r))
            # As bytes, since not every build of torch can index FP8.
            codes = (x.flatten(0, 1).view(torch.uint8)[slots].view(x.dtype).float() for x in caches)
            return [torch.cat([x * descales[i, r, :, None], new[i][rows]]) for i, x in enumerate(codes)]

        return Problem(
            partial(jitattn.paged_attention, q, *caches, **options),
            self.checker(q, keys_of, options.get("sinks")),
            2 * self.pairs() * self.heads * (self.head_dim + columns),
            self.cache_bytes() + 2 * q.nbytes,
            lambda: self._peers(q, caches, dict(options)),
        )

    def _peers(self, q: Tensor, caches: list[Tensor], options: dict[str, Any]) -> dict[str, Call]:
        def planned(fa3: Any) -> Call:
            """Over an FP8 cache it needs an FP8 query, and so has FP8 products."""
            query, theirs = q.to(caches[0].dtype), dict(options)
            if self.fp8:
                theirs["q_descale"] = torch.ones_like(options["k_descale"])
            if self.sinks:
                theirs["sinks"] = options["sinks"].to(q.dtype)
            sizes = (len(self.queries), max(self.queries), options["page_table"].shape[1] * self.page_size)
            theirs["scheduler_metadata"] = fa3.get_scheduler_metadata(
                *(*sizes, self.heads, self.kv_heads, self.head_dim, options["cache_seqlens"], query.dtype),
                **{name: options[name] for name in ("cu_seqlens_q", "causal", "window_size", "num_splits")},
                page_size=self.page_size,
                has_softcap=self.softcap > 0,
            )
            return partial(fa3.flash_attn_with_kvcache, query, *caches, **theirs)

        if options.pop("batch_invariant"):
            return {"the default": partial(jitattn.paged_attention, q, *caches, **options)}
        if self.image or self.trees:
            options |= {"spans": None, "tree_mask": None}
            return {"plain causal": partial(jitattn.paged_attention, q, *caches, **options)}
        found, tokens, length = peers.peer("FlashAttention-3", planned), self.queries[0], self.lengths[0]
        plain = Step((tokens,) * len(self.queries), (length,) * len(self.queries), page_size=self.page_size)
        if self == plain and peers.served_by_mma_sync():  # it has no pages, and gets a contiguous copy
            k, v = (cache[options["page_table"]].flatten(1, 2)[:, :length] for cache in caches)
            mask = causal_lower_right(tokens, length) if tokens > 1 else None
            found |= peers.sdpa("FlashAttention-2", q.unflatten(0, (-1, tokens)), k, v, mask)
        return found


@dataclass(frozen=True)
class LayerStep(Step):
    """The masks that only `nn.Attention` has: a page left out, holes, and padded or token-causal prefixes."""

    def make(self, device: str) -> Problem:
        step = Step.make(replace(self, blocks=True), device).call
        given, holes = step.keywords, ints([700, 40, 0, 250], device)
        given["page_table"][0, 1] = -1
        metadata = {
            "cu_seqlens_q": given["cu_seqlens_q"],
            "valid_slices": given["cu_seqlens_q"][1:],
            "context_lens": given["cache_seqlens"],
            "page_tables": given["page_table"],
            "status_table": ints([1, 0, 0, 1], device),
            "prefix_lens": holes,
            "padded_prefix_lens": holes + 6,
        }
        call = partial(self._through_the_layer, *step.args, given["k_new"], given["v_new"], **metadata)
        return Problem(call, lambda out: Limits(l2=0.005).measure("out", out, call()))

    def _through_the_layer(self, q: Tensor, *keys: Tensor, **tensors: Tensor) -> Tensor:
        """On CPU tensors this is the reference."""
        switches = dict.fromkeys(("is_block_causal", "is_prefix_full", "mask_prefix_hole"), True)
        switches |= {"need_kv_cache_store": False, "prefix_causal": self.page_size > 16}
        metadata = SimpleNamespace(**tensors, **switches, block_size=_BLOCK, max_seqlen_q=max(self.queries))
        sizes = (self.heads, self.head_dim, self.head_dim**-0.5, self.kv_heads)
        layer = jitattn.nn.Attention(*sizes, fetch_metadata=lambda: metadata)
        layer.k_cache, layer.v_cache, k, v = keys
        return layer(q, k, v)


def selftest() -> dict[str, Cases]:
    """Every plain variant, and each feature at some width and dtype."""
    lengths, chunks = (1501, 0, 17, 256), (150, 71, 0, 9)
    even = {
        "decode page=16": partial(Step, (1, 1, 1, 1), lengths, splits=5),
        "prefill page=4": partial(Step, chunks, lengths, page_size=4, splits=1, blocks=True),
        "prefill page=256": partial(Step, chunks, lengths, page_size=256, splits=1, blocks=True),
    }
    ragged = {
        "one long decode": partial(Step, (1,) * 8, RAGGED, width=traffic.MAX_CONTEXT),
        "one long with drafts": partial(Step, (4, 0, 7, 8, 1, 2, 3, 5), RAGGED, page_size=1),
        "decodes beside a chunk": partial(Step, (211, 0, 1, 1, 1, 1, 1, 1), RAGGED, page_size=64),
    }
    features = [
        *product(("bf16", "fp16"), (64, 128, 256), [""]),
        *[("bf16", 64, "window sinks"), ("bf16", 40, ""), ("bf16", 96, "window"), ("fp16", 136, "sinks")],
        *[("bf16", 72, ""), ("bf16", 80, ""), ("bf16", 512, "")],
        *[("bf16", 128, "softcap"), ("bf16", 256, "softcap window")],
        *[("fp16", 64, "softcap sinks"), ("bf16", 128, "fp8"), ("fp16", 64, "fp8 window sinks")],
        *[("bf16", 72, "fp8"), ("fp16", 160, "fp8"), ("bf16", 256, "fp8 window")],
        *[("bf16", 128, "fp8 softcap"), ("bf16", 256, "fp8 softcap"), ("fp16", 512, "fp8 softcap")],
        *[("bf16", 128, "late"), ("fp16", 64, "late"), ("bf16", 128, "fp8 late")],
        *[("bf16", 128, "images window"), ("bf16", 128, "trees"), ("bf16", 128, "fp8 images")],
        *[("bf16", 192, "narrow window sinks"), ("bf16", 192, "narrow fp8")],
    ]
    few = [("bf16", 128, ""), ("bf16", 128, "fp8 late"), ("fp16", 64, "window sinks"), ("bf16", 256, "late")]
    cases = {
        " ".join([dtype, f"D={head_dim}", *words.split(), kind]): step(**strict(dtype, head_dim, words))
        for kinds, chosen in ((even, features), (ragged, few))
        for (dtype, head_dim, words), (kind, step) in product(chosen, kinds.items())
    }
    for queries, page_size in product(((1, 1, 1, 1), chunks), (4, 256)):
        name = f"bf16 D=128 layer masks s_q={queries[0]} page={page_size}"
        cases[name] = LayerStep(queries, lengths, page_size=page_size, **strict("bf16", 128, ""))
    for dtype, head_dim, words in [
        ("bf16", 128, "late"),
        ("bf16", 128, "images"),
        ("bf16", 128, "fp8 window"),
        ("fp16", 64, "softcap"),
    ]:
        fields = strict(dtype, head_dim, f"invariant {words}")
        cases[f"{dtype} D={head_dim} invariant {words}"] = ragged["decodes beside a chunk"](**fields)
    cases["bf16 D=128 trees of drafts"] = ragged["one long with drafts"](**strict("bf16", 128, "trees"))
    shared = tuple(1024 + length for length in lengths) * 17  # so many that sharing pays
    cases["bf16 D=128 shared prefix"] = Step(
        (1, 1, 3, 1) * 17, shared, shared=1024, **strict("bf16", 128, "")
    )
    return {"paged_attention": cases}


def _even(requests: int, tokens: int, length: int, *heads: Any, **more: Any) -> Step:
    return Step((tokens,) * requests, (length,) * requests, *heads, **more)


def _with_features(step: Step) -> str:
    sizes = f"R={len(step.queries)} s_q={step.queries[0]} L={step.lengths[0]} H={step.heads}/{step.kv_heads}"
    words = {f"window={step.window[0] + 1}": step.window[0] >= 0, "sinks": step.sinks, "fp8": step.fp8}
    words |= {f"softcap={step.softcap:g}": step.softcap > 0, "images": step.image > 0, "trees": step.trees}
    return " ".join([sizes, f"D={step.head_dim}", *filter(words.get, words)])


def _ragged(step: Step) -> str:
    sizes = (
        f"R={len(step.queries)} T={sum(step.queries)} keys={sum(step.lengths)} longest={max(step.lengths)}"
    )
    return (
        f"{sizes} H={step.heads}/{step.kv_heads} D={step.head_dim}{' fp8' * step.fp8} page={step.page_size}"
    )


def bench(seed: int) -> dict[str, Benchmark]:
    even = [(64, 1, 4096, 16), (1, 1, 32768, 16), (32, 32, 2048, 32), (1, 400, 16384, 16)]
    even += [(2, 2048, 8192, 16), (2, 2048, 8192, 256)]
    plain = {f"R={r} s_q={n} L={t} page={size}": _even(r, n, t, page_size=size) for r, n, t, size in even}
    features = [
        _even(128, 1, 8192, 64, 8, 64, window=(127, -1), sinks=True),  # gpt-oss
        _even(2, 4096, 8192, 64, 8, 64, sinks=True),
        _even(2, 4096, 8192, 32, 16, window=(1023, -1)),  # Gemma 3
        _even(32, 1, 32768, 32, 16, window=(1023, -1)),
        _even(64, 1, 8192, fp8=True),
        _even(2, 2048, 8192, fp8=True),
        _even(2, 2048, 8192, 32, 16, softcap=50.0),  # Gemma 2
    ]

    masked = [
        _even(2, 4096, 8192, 32, 16, image=256),  # Gemma 3
        _even(2, 4096, 8192, 32, 16, image=256, window=(1023, -1)),
        _even(64, 8, 4096, trees=True),  # EAGLE
        _even(8, 64, 1024, trees=True),
    ]

    def log_normal(median: int) -> tuple[int, ...]:
        return tuple(traffic.log_normal(Random(0), 64, median, 1))

    named = {
        "64 x 4,096": _even(64, 1, 4096),
        "64 log-normal, median 1,500": Step((1,) * 64, log_normal(1500)),
        "64 log-normal, median 3,000, H=8/1": Step((1,) * 64, log_normal(3000), 8, 1),
        "63 x 500 and one of 64K": Step((1,) * 64, (500,) * 63 + (65536,)),
        "127 x 2,000 and one of 128K, H=8/1": Step((1,) * 128, (2000,) * 127 + (131072,), 8, 1),
        "4 x 64K decoding, and a prompt of 512": Step((1,) * 4 + (512,), (65536,) * 4 + (512,)),
        "64 with 4 drafts each, H=64/8 fp8": Step((4,) * 64, log_normal(2000), 64, fp8=True),
        "64 x 256 after a shared prefix of 8K": _even(64, 1, 8192 + 256, shared=8192),
    }
    named = {name: replace(step, width=traffic.MAX_CONTEXT) for name, step in named.items()}
    invariant = {**named, "2 chunks of 2,048 after 6K": _even(2, 2048, 8192), "1 x 32K": _even(1, 1, 32768)}
    draw, drawn = Random(seed), {}
    for index in range(DRAWN_STEPS):
        kind, fields = traffic.step(draw)
        drawn[f"{seed}.{index:02} {kind}: {_ragged(Step(**fields))}"] = Step(**fields)
    return {
        "paged_attention": Benchmark(plain, host=True),
        "paged_features": Benchmark({_with_features(step): step for step in features}),
        "query_masks": Benchmark({_with_features(step): step for step in masked}),
        "named_steps": Benchmark(named),
        "batch_invariance": Benchmark(
            {name: replace(x, batch_invariant=True) for name, x in invariant.items()}
        ),
        "drawn_steps": Benchmark(drawn, slice(10)),
    }


def _drawn_at(key: KernelKey, ranged: Collection[str]) -> Cases:
    """A step for each kind of context. Its seed is a string, so it is never one that `bench` is given."""
    cases = {}
    for kind, group in zip(traffic.CONTEXTS, (8, 4, 4), strict=True):
        queries = evenly(key.tokens, key.batch)
        if kind != "equal" and max(queries) > traffic.MAX_DRAFTS:  # decodes, and one or two prefill chunks
            chunks = min(key.batch, 1 + (key.tokens > 2048))
            queries = (1,) * (key.batch - chunks) + evenly(key.tokens - key.batch + chunks, chunks)
        kv_heads, draw = kv_heads_of(key, group), Random(f"{kind} {key.batch} {key.tokens}")
        before = traffic.contexts(draw, key.batch, kind)
        share = min(1, MAX_TUNED_BYTES / (4 * sum(before) * kv_heads * key["head_dim"]))
        lengths = traffic.with_queries([int(share * length) for length in before], queries)
        step = Step(queries, lengths, key.heads, kv_heads, key["head_dim"], key.dtype, splits=key.splits)
        step = replace(step, fp8=key["kv_dtype"] == "fp8", **features_of(key))
        step = replace(step, page_size=key["page_size"], width=traffic.MAX_CONTEXT)
        cases[f"{kind}: {_ragged(step)} splits={key.splits or 'auto'}"] = step
    return cases


_CALLS = [(1, 1), (8, 1), (32, 1), (128, 1), (2, 64), (1, 512), (2, 2048), (16, 16), (32, 32), (16, 256)]
_TYPICAL = [{"batch": batch, "each": n, "heads": 32, "splits": 0, "page_size": 16} for batch, n in _CALLS]
TUNE = {"paged_attention": Tunable(_TYPICAL, _drawn_at)}
