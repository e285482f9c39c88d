"""Problems that take the paths which typical calls miss: `tune` tries unproven configs on them.

In each, a row's maximum rises up to its last keys, so outputs are rescaled. Between them they have masks,
splits, skipped steps, and requests with no keys or no queries. They keep a key's sizes, and so its binaries.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from jitattn import KernelKey
from jitattn.harness import problems
from jitattn.harness.problem import Cases
from jitattn.harness.problems.attention import evenly
from jitattn.harness.problems.paged_attention import Step
from jitattn.ops.mla.config import BLOCK_KEYS, PAGE_SIZES
from jitattn.ops.sol_attn.config import BLOCK
from jitattn.runtime import registry

_LONG = 6001  # keys, which are cut into splits when there is little else to do
_CONTEXTS = (701, 0, 64, 17, 333)
_WINDOW = (200, 2)
_SMALL_PAGE, _LARGE_PAGE = 4, 128  # the one is gathered, and the other loaded by TMA
_IMAGE = 29
_FEW_VALID = 150
_SECOND_POOL = 70
_SHORT_CONTEXT = 1024
_SINK_END = 230
_EARLIER = 77
_DEAD_ROWS = 5

Kinds = Iterator[tuple[str, Any]]


def _contexts(requests: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Keys for each request, as many times as it takes to use every length."""
    lengths = iter((_LONG, *islice(cycle(_CONTEXTS), requests + len(_CONTEXTS))))
    for _ in range(0, 1 + len(_CONTEXTS), requests):
        drawn = tuple(islice(lengths, requests))
        yield f"contexts from {drawn[0]}", drawn


def _other_pages(usual: Any, small: int, tile_keys: int) -> tuple[Any, str]:
    """A class of shape has every size of page, and a kernel loads small and large ones differently."""
    size = _LARGE_PAGE if usual.page_size < tile_keys else small
    return replace(usual, page_size=size), f", pages of {size}"


def _attention(usual: Any) -> Kinds:
    """One request has half of the tokens, and the last of three or more has none."""
    count, tokens = len(usual.queries), sum(usual.queries)
    others = max(1, count - 2) if count > 1 else 0
    queries = (tokens - tokens // 2, *evenly(tokens // 2, others)) if others else (tokens,)
    usual = replace(usual, queries=queries + (0,) * (count - len(queries)), late=True)
    for name, contexts in _contexts(count):
        yield name, replace(usual, lengths=tuple(map(sum, zip(contexts, usual.queries, strict=True))))
    few = replace(usual, lengths=tuple(islice(cycle(_CONTEXTS), count)))
    other, pages = _other_pages(few, _SMALL_PAGE, _LARGE_PAGE) if isinstance(usual, Step) else (few, "")
    if usual.image:  # which needs a key for each query
        whole = tuple(map(max, few.lengths, usual.queries))
        yield "window, sinks", replace(few, lengths=whole, window=(_WINDOW[0], -1), sinks=True)
        yield f"trees{pages}", replace(other, lengths=whole, image=0, trees=True)
        return
    yield "fewer keys than queries, window, sinks", replace(few, window=_WINDOW, sinks=True)
    yield f"not causal{pages}", replace(other, causal=False)
    if isinstance(usual, Step) and (count == 1 or queries[1] >= _DEAD_ROWS):
        yield "new keys, blocks, dead rows", replace(few, blocks=True)


def _dense_mla(usual: Any) -> Kinds:
    for name, contexts in _contexts(usual.batch):
        usual = replace(usual, lengths=tuple(n and max(n, usual.tokens) for n in contexts), late=True)
        yield name, usual
    other, pages = _other_pages(usual, min(PAGE_SIZES), BLOCK_KEYS)
    yield name + pages, other


def _sparse_mla(usual: Any) -> Kinds:
    usual = replace(usual, context=min(usual.context, max(_SHORT_CONTEXT, usual.topk // 64 * 128)), late=True)
    yield "all valid", usual
    few = replace(usual, valid=min(_FEW_VALID, usual.topk), sinks=False)
    yield "few valid, no sinks, in decode two pools", replace(few, extra_topk=min(_SECOND_POOL, usual.topk))
    yield "hardly any valid", replace(usual, fresh=True)
    yield "lengths, in decode indices out of range", replace(usual, lengths=True)


def _sol_attn(usual: Any) -> Kinds:
    usual = replace(usual, tokens=usual.tokens - 3 * (usual.tokens % BLOCK == 0), late=True)
    yield "smooth", usual
    yield "scattered, sink", replace(usual, smooth=0, sink=usual.tokens >= _SINK_END)
    yield "an order, more keys than queries", replace(usual, calibrated=True, earlier=_EARLIER)


_KINDS: dict[str, Callable[[Any], Kinds]] = {
    "mla_decode": _dense_mla,
    "mla_sparse_decode": _sparse_mla,
    "mla_sparse_prefill": _sparse_mla,
    "paged_attention": _attention,
    "sol_attn": _sol_attn,
    "varlen_attention": _attention,
}

# The keys of `selftest`. Each has more work than a card has SMs, so that a persistent block goes on to more.
_STEP = {"batch": 24, "tokens": 1100, "heads": 32, "head_dim": 128}
_ROWS = [{"batch": 150, "tokens": 1, "heads": 64}, {"batch": 80, "tokens": 1, "heads": 128}]
_SPARSE = {"topk": 448, "head_dim": 576}
_SELFTEST_KEYS: dict[str, list[dict[str, Any]]] = {
    "mla_decode": [{**x, "dtype": dtype, "page_size": 64} for x in _ROWS for dtype in ("bf16", "fp8")],
    "mla_sparse_decode": [{**x, **_SPARSE} for x in _ROWS],
    "mla_sparse_prefill": [{**x, "tokens": x["batch"], **_SPARSE} for x in _ROWS],
    "paged_attention": [
        {**_STEP, "splits": 0, "page_size": 16, "kv_dtype": "auto"},
        {**_STEP, "splits": 0, "page_size": 256, "kv_dtype": "fp8"},
    ],
    "sol_attn": [{"batch": 1, "tokens": 1100, "heads": 32, "head_dim": x, "splits": 1} for x in (128, 64)],
    "varlen_attention": [_STEP],
}


def cases(key: KernelKey) -> Cases:
    """None for an operator with no kinds here."""
    if key.op not in _KINDS:
        return {}
    usual, *_ = problems.module_of(key.op).TUNE[key.op].cases(key, ()).values()
    if key.fields.get("batch_invariant"):
        usual = replace(usual, batch_invariant=True)
    if key.fields.get("query_masks"):
        usual = replace(usual, image=_IMAGE)
    sizes = " ".join(f"{field}={value}" for field, value in key.fields.items() if value and value != "auto")
    return {f"late, {kind}: {sizes}": each for kind, each in _KINDS[key.op](usual)}


def selftest(op: str) -> Cases:
    keys = []
    for given in _SELFTEST_KEYS.get(op, ()):
        fields = registry.find(op).fields.items()
        keys.append(
            KernelKey(op, "sm100", **{x: given[x] if x in given else y.omitted()[0] for x, y in fields})
        )
    return {name: sizes for key in keys for name, sizes in cases(key).items()}
