"""The cases of paged attention and of the KV store."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch

from jitattn.ops._arguments import HALVES
from jitattn.ops.paged_attention import HEAD_DIMS, paged_attention
from jitattn.ops.store_kv_cache import store_kv_cache
from jitattn.reference import paged as reference
from jitattn.selftest.measures import DTYPES, Case, Measure, call_on, elementwise, ints, relative_l2

_HEADS, _KV_HEADS = 6, 2
_TOLERANCE = {"bf16": 0.004, "fp16": 0.001}  # relative L2
_LSE_TOLERANCE = 5e-4


def _attend(dtype: str, width: int, prefill: bool, page_size: int, device: str) -> Iterator[Measure]:
    """Decode splits its keys. Prefill is block-causal, with new keys, dead rows and a prefix."""
    cached = ints(1501, 0, 17, 256)
    starts = ints(0, 150, 221, 221, 230) if prefill else ints(0, 1, 2, 3, 4)
    tokens, pages = int(starts[-1]), -(-int(cached.max()) // page_size)
    table = torch.randperm(len(cached) * pages).int().view(-1, pages)
    caches = torch.full((2, table.numel(), page_size, _KV_HEADS, width), torch.nan)
    for row, length in zip(table, cached.tolist(), strict=True):
        position = torch.arange(length)
        caches[:, row[position // page_size], position % page_size] = torch.randn(2, length, _KV_HEADS, width)
    q = torch.randn(tokens, _HEADS, width).to(DTYPES[dtype])
    k_cache, v_cache = caches.to(q.dtype)
    k_new, v_new = torch.randn(2, tokens, _KV_HEADS, width).to(q.dtype) if prefill else (None, None)
    keys = (k_cache, v_cache, k_new, v_new)
    live, prefixes, block = (ints(150, 66, 0, 9), ints(0, 40, 0, 0), 4) if prefill else (None, None, 1)

    out, lse = call_on(
        device,
        paged_attention,
        q,
        *keys,
        cu_seqlens_q=starts,
        max_seqlen_q=int(starts.diff().max()),
        cache_seqlens=cached,
        page_table=table,
        seqused_q=live,
        causal=True,
        causal_block_size=block,
        prefix_lens=prefixes,
        num_splits=1 if prefill else 5,
        return_lse=True,
    )
    expected, expected_lse = reference.paged_attention(
        q, *keys, starts, cached, table, live, width**-0.5, True, block, prefixes
    )
    yield relative_l2("out", out, expected, _TOLERANCE[dtype])
    yield elementwise("lse", lse, expected_lse, _LSE_TOLERANCE, 0)


def attention_cases() -> dict[str, Case]:
    kinds = {"decode page=16": (False, 16), "prefill page=4": (True, 4), "prefill page=256": (True, 256)}
    return {
        f"{dtype} D={width} {name}": partial(_attend, dtype, width, *kinds[name])
        for dtype, width, name in product(HALVES, HEAD_DIMS, kinds)
    }


def _store(dtype: str, distinct: bool, device: str) -> Iterator[Measure]:
    tokens, pages, page_size = 77, 9, 16
    for width, index_dtype in ((128, torch.int32), (72, torch.int64)):
        shapes: list[tuple[int, ...]] = [(pages, page_size, _KV_HEADS, width)] * 2
        if distinct:
            shapes = [(pages, _KV_HEADS, width // 8, page_size, 8), (pages, _KV_HEADS, width, page_size)]
        k, v = torch.randn(2, tokens, _KV_HEADS, width).to(DTYPES[dtype])
        expected = [torch.randn(shape).to(k.dtype) for shape in shapes]
        caches = [cache.to(device, copy=True) for cache in expected]
        slots = (torch.randperm(pages * page_size + 20)[:tokens] - 10).to(index_dtype)  # some lie outside
        call_on(device, store_kv_cache, k, v, *caches, slots)
        reference.store_kv_cache(k, v, expected[0], expected[1], slots)
        for cache, wanted in zip(caches, expected, strict=True):
            yield Measure("values that differ", (cache.cpu() != wanted).sum().item(), 0)


def store_cases() -> dict[str, Case]:
    return {
        f"{dtype} {layout}": partial(_store, dtype, layout == "distinct")
        for dtype, layout in product(HALVES, ("unified", "distinct"))
    }
