"""Small calls that reach every launcher, and the value that each of its parameters must get.

Each function yields `(call, values)`. `values` goes by the launcher's own parameter names. A tensor stands
for its address, a range for any of its members, and a function takes the call's result. Within a call the
numbers differ wherever they can, so that two arguments which change places show.
"""

from functools import partial

import torch

import jitattn
from jitattn import mla
from jitattn.ops.paged_attention.api import attend
from jitattn.ops.paged_attention.call import Call

SM_COUNT = 1009  # what the launch code is told, where there is no GPU
MANY = range(100, 10 * SM_COUNT)  # a count that fills such a GPU
SCRATCH = range(2**16, 2**63)  # the address of memory that the call allocates
FP8 = torch.float8_e4m3fn


def randn(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def spaced(device, values, step, dtype=torch.int32):
    """A vector whose elements lie `step` apart."""
    return torch.tensor(values, dtype=dtype, device=device).repeat_interleave(step)[::step]


def sol_attn(device):
    for splits, exact, head_dim, precision, ordered in (
        (1, False, 128, "16bit", False),
        (3, True, 64, "16bit", True),
        (3, True, 128, "int8", False),
        (3, False, 128, "int8", True),
    ):
        q, (k, v) = randn(device, 2, 700, 4, head_dim), randn(device, 2, 2, 1084, 2, head_dim)
        order = torch.arange(1084, dtype=torch.int32, device=device).repeat(2, 2, 1) if ordered else None
        tau = spaced(device, [1, 2, 3, 4], 5, torch.float32) if ordered else 1.5
        options = {
            "precision": precision,
            "scale": 0.25,
            "tau": tau,
            "thresh_type": "exact" if exact else "diag",
            "kv_splits": splits,
            "order": order,
        }
        sink = {"sink_start": 514, "sink_tokens": 150, "dense_sink_queries": not exact}
        yield (
            partial(jitattn.sol_attn, q, k, v, **options, **sink),
            {
                "q": q,
                "k": k,
                "v": v,
                "order": order if ordered else 0,
                **dict.fromkeys(("q_copy", "k_copy", "v_copy"), SCRATCH if ordered else 0),
                "scale": 0.25,
                "tau": 1.0 if ordered else 1.5,
                "head_tau": tau if ordered else 0,
                "head_tau_step": 20 * ordered,
                "exact_threshold": exact,
                "diagonal": 6,
                "sink_start": 8,
                "sink_stop": 11,
                "dense_start": 0 if exact else 2,
                "dense_stop": 0 if exact else 5,
                "first_block": 0 if exact else 2,
                "sm_count": SM_COUNT,
                "limit": splits,
                "counts": 0,
                "count_step": 0,
            },
        )


def sol_attn_order(device):
    k, calibration = randn(device, 2, 700, 2, 64), jitattn.Calibration([1] * 4, ["raster", "content"])
    for queries, options, bounds, levels in (
        (
            650,
            {"calibration": calibration, "sink_start": 130, "sink_tokens": 150},
            (320, 700, 50, 128, 0, 50),
            3,
        ),
        (300, {"sink_start": 64, "sink_tokens": 1}, (400, 700, 128, 400, 0, 64), 3),
        (700, {}, (0, 700, 0, 0, 0, 0), 4),
    ):
        q, content = randn(device, 2, queries, 4, 64), "calibration" in options
        yield (
            partial(jitattn.sol_attn_order, q, k, **options),
            {
                "q": q,
                "k": k,
                "order": lambda r: r,
                "content": calibration.on(device).content if content else 0,
                "content_step": 4 * content,
                "span_count": 3 if options else 1,
                **dict(zip([f"{x}_{i}" for i in range(3) for x in ("start", "stop")], bounds, strict=True)),
                "levels": levels,
            },
        )


def combine(device):
    partials, lses = randn(device, 5, 3, 2, 16), randn(device, 5, 2, 3, dtype=torch.float32)
    counts, out, lse = spaced(device, [1, 5, 2], 3), randn(device, 3, 2, 16), torch.empty_like(lses[0])
    call = partial(jitattn.combine_splits, partials, lses)
    given = {"out_partial": partials, "lse_partial": lses, "out": lambda r: r[0], "lse": lambda r: r[1]}
    yield partial(call, counts), {**given, "limit": 5, "counts": counts, "count_step": 12}
    yield partial(call, 4), {**given, "limit": 4, "counts": 0, "count_step": 0}
    yield partial(call, out=out, lse=lse), {**given, "limit": 5, "counts": 0, "count_step": 0}


def _decode(*arguments, **options):
    """With metadata made beforehand, so that the call is the operator's alone."""
    plan = mla.get_mla_metadata(arguments[0].new_zeros(1, dtype=torch.int32), 1, 1)
    return partial(mla.flash_mla_with_kvcache, *arguments, 512, *plan, softmax_scale=0.25, **options)


_DIVIDED = {
    "parts": range(SM_COUNT // 5, 2 * SM_COUNT + 1),
    "slots": range(SM_COUNT // 5 * 2, 4 * SM_COUNT + 1, 2),
    "workspace": range(2**20, 2**63),  # an address
}
_DECODED = {"out": lambda r: r[0], "lse": lambda r: r[1], "scale": 0.25, **_DIVIDED}


def mla_decode(device):
    table, lengths = spaced(device, range(6), 1).view(2, 3), spaced(device, [70, 9], 1)
    descale_q, descale_k = (spaced(device, [0.5, 2], step, torch.float32) for step in (2, 3))
    for dtype, heads in ((torch.bfloat16, 72), (FP8, 4)):
        q, cache = randn(device, 2, 2, heads, 576, dtype=dtype), randn(device, 6, 32, 1, 576, dtype=dtype)
        descales = {"descale_q": descale_q, "descale_q_step": 8, "descale_k": descale_k, "descale_k_step": 12}
        yield (
            _decode(q, cache, table, lengths, causal=dtype == FP8, descale_q=descale_q, descale_k=descale_k),
            {
                "q": q,
                "k_cache": cache,
                "block_table": table,
                "cache_seqlens": lengths,
                **_DECODED,
                "causal": dtype == FP8,
                "batch_invariant": False,
                "row_entries": 3,
                **(descales if dtype == FP8 else dict.fromkeys(descales, 0)),
            },
        )


def mla_sparse_decode(device):
    for head_dim, heads in ((576, 72), (512, 4)):
        q, sink = randn(device, 2, 1, heads, head_dim), randn(device, heads, dtype=torch.float32)
        cache, extra = (mla.quantize_k_cache(randn(device, 3, size, 1, head_dim)) for size in (16, 8))
        indices, extra_indices = (spaced(device, range(2 * topk), 1).view(2, 1, topk) for topk in (200, 11))
        lengths, extra_lengths = spaced(device, [19, 3], 2), spaced(device, [5, 11], 3)
        main = {"indices": indices, "topk_length": lengths, "attn_sink": sink, "is_fp8_kvcache": True}
        more = {
            "extra_k_cache": extra,
            "extra_indices_in_kvcache": extra_indices,
            "extra_topk_length": extra_lengths,
        }
        yield (
            _decode(q, cache, None, None, **main, **more),
            {
                "q": q,
                "k_cache": cache,
                "indices": indices,
                "sinks": sink,
                **_DECODED,
                "extra_k_cache": extra,
                "extra_indices": extra_indices,
                "parts": 10,  # five blocks of keys for each request
                "slots": 20,
                "interleaved": False,
                "extra_topk": 11,
                "lengths": lengths,
                "length_step": 8,
                "extra_lengths": extra_lengths,
                "extra_length_step": 12,
            },
        )


def mla_sparse_prefill(device):
    for head_dim, heads in ((576, 72), (512, 4)):
        q, kv = randn(device, 3, heads, head_dim), randn(device, 40, 1, head_dim)
        indices, lengths = spaced(device, range(210), 1).view(3, 1, 70), spaced(device, [13, 2, 7], 2)
        sink = randn(device, heads, dtype=torch.float32)
        yield (
            partial(mla.flash_mla_sparse_fwd, q, kv, indices, 0.25, 512, sink, lengths),
            {
                "q": q,
                "kv": kv,
                "indices": indices,
                "sinks": sink,
                "lengths": lengths,
                "length_step": 8,
                "out": lambda r: r[0],
                "max_logits": lambda r: r[1],
                "lse": lambda r: r[2],
                **_DIVIDED,
                "parts": 6,
                "slots": 12,
                "scale": 0.25,
            },
        )


_ABSENT = {
    **dict.fromkeys(("table", "request_step", "entry_step", "used", "used_step", "cached", "cached_step"), 0),
    **dict.fromkeys(("prefixes", "prefix_step", "key_starts", "key_start_step"), 0),
    **dict.fromkeys(("padded_prefixes", "padded_prefix_step", "token_causal", "token_causal_step"), 0),
    **dict.fromkeys(("hole_starts", "hole_start_step", "hole_stops", "hole_stop_step"), 0),
    **dict.fromkeys(("sinks", "sink_step", "sink_dtype"), 0),
    **dict.fromkeys(("k_descale", "k_request_step", "k_head_step"), 0),
    **dict.fromkeys(("v_descale", "v_request_step", "v_head_step"), 0),
    **dict.fromkeys(("spans", "span_step", "span_end_step", "tree_mask", "tree_mask_step"), 0),
    "masks_pages": False,
    "window_left": -1,
    "window_right": -1,
    "softcap": 0.0,
}
_ATTENDED = {"out": lambda r: r[0], "lse": lambda r: r[1], "scale": 0.25, "sm_count": SM_COUNT}
# These depend on the tiles. test_attention_room.py has their rules.
_ATTENDED |= {"fewest_tokens": range(12), "most_tokens": range(2, 2**30 + 1), "is_mixed": range(2)}
_ATTENDED |= {"blocks": range(2, 2 * SM_COUNT + 1), "spare_rows": 0, "least_shared": 0, "sharing_tokens": 0}


def paged_attention(device):
    q, (k_new, v_new) = randn(device, 9, 6, 128), randn(device, 2, 9, 2, 128)
    k_cache, v_cache = randn(device, 2, 6, 16, 2, 128)
    starts, table = spaced(device, [0, 4, 9], 1), spaced(device, range(6), 2).view(2, 3)
    used, cached, prefixes = (spaced(device, x, n) for x, n in (([4, 3], 3), ([40, 7], 4), ([2, 9], 5)))
    options = {"cu_seqlens_q": starts, "max_seqlen_q": 5, "cache_seqlens": cached, "page_table": table}
    options |= {"seqused_q": used, "prefix_lens": prefixes, "causal": True, "causal_block_size": 7}
    options |= {"softmax_scale": 0.25, "return_lse": True}
    plain = {
        **_ABSENT,
        **_ATTENDED,
        "q": q,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "k_new": k_new,
        "v_new": v_new,
        "cu_seqlens_q": starts,
        "table": table,
        "request_step": 24,
        "entry_step": 8,
        "used": used,
        "used_step": 12,
        "cached": cached,
        "cached_step": 16,
        "prefixes": prefixes,
        "prefix_step": 20,
        "capacity": 48,
        "has_new": True,
        "causal_block": 7,
        "kv_heads": 2,
        "partial_rows": 0,
    }
    for splits in (1, 3):
        yield (
            partial(jitattn.paged_attention, q, k_cache, v_cache, k_new, v_new, num_splits=splits, **options),
            {**plain, "splits": splits, "partial_rows": {1: 0, 3: 164}[splits]},
        )

    padded, by_token, hole_starts, hole_stops = (
        spaced(device, x, n) for x, n in (([7, 14], 7), ([0, 1], 8), ([3, 1], 9), ([8, 2], 10))
    )
    masks = {"token_causal": by_token, "hole_starts": hole_starts, "hole_stops": hole_stops}
    steps = {"padded_prefix_step": 28, "token_causal_step": 32, "hole_start_step": 36, "hole_stop_step": 40}
    call = Call(
        q, k_cache, v_cache, k_new, v_new, num_splits=1, **options, **masks, padded_prefix_lens=padded
    )
    yield (
        partial(attend, call),
        {**plain, **masks, **steps, "padded_prefixes": padded, "masks_pages": True, "splits": 1},
    )

    spans = spaced(device, [-1] * 10 + [8, 9] * 2 + [-1] * 4, 11).view(9, 2)
    masks = {"spans": spans, "tree_mask": spaced(device, [1, 3, 5, 9, 1, 3, 7, 0, 0], 13, torch.int64)}
    yield (
        partial(jitattn.paged_attention, q, k_cache, v_cache, k_new, v_new, num_splits=1, **options, **masks),
        {**plain, **masks, "span_step": 88, "span_end_step": 44, "tree_mask_step": 104, "splits": 1},
    )

    # Many rows, and then few: each kernel of a config.
    codes, sinks = (k_cache.to(FP8), v_cache.to(FP8)), spaced(device, range(6), 11, torch.bfloat16)
    k_descale, v_descale = (spaced(device, [1, 2, 0.5, 3], n, torch.float32).view(2, 2) for n in (13, 14))
    factors = {"sinks": sinks, "k_descale": k_descale, "v_descale": v_descale, "softcap": 30.0}
    for longest in (9, 5):
        more = {"max_seqlen_q": longest, "window_size": (17, 4), "num_splits": 3, **factors}
        yield (
            partial(jitattn.paged_attention, q, *codes, k_new, v_new, **options | more),
            {
                **plain,
                **factors,
                "k_cache": codes[0],
                "v_cache": codes[1],
                "sink_step": 22,
                "sink_dtype": 1,
                "k_request_step": 104,
                "k_head_step": 52,
                "v_request_step": 112,
                "v_head_step": 56,
                "window_left": 17,
                "window_right": 4,
                "splits": 3,
                "partial_rows": 216,
            },
        )

    # With a wide table, requests may be cut, and may share a prefix.
    wide = spaced(device, [page % 6 for page in range(2**14)], 2).view(2, -1)
    room = {
        "partial_rows": range(1000, 2**20),
        "spare_rows": range(1000, 2**20),
        "sharing_tokens": range(2, 9),
    }
    room |= {"splits": 0, "least_shared": 2**15, "table": wide, "request_step": 2**16, "capacity": 2**17}
    yield (
        partial(jitattn.paged_attention, q, k_cache, v_cache, k_new, v_new, **options | {"page_table": wide}),
        {**plain, **room},
    )


def varlen_attention(device):
    q, k, v = randn(device, 9, 6, 192), randn(device, 20, 3, 192), randn(device, 20, 3, 128)
    starts, key_starts = spaced(device, [0, 4, 9], 1), spaced(device, [0, 13, 20], 3)
    sinks = spaced(device, range(6), 2, torch.float32)
    options = {"softmax_scale": 0.25, "causal": True, "window_size": (5, 2**40), "return_lse": True}
    for longest in (9, 5):
        yield (
            partial(
                jitattn.varlen_attention, q, k, v, starts, key_starts, longest, 13, sinks=sinks, **options
            ),
            {
                **_ABSENT,
                **_ATTENDED,
                "q": q,
                "k_cache": q,
                "v_cache": lambda r: r[0],
                "k_new": k,
                "v_new": v,
                "cu_seqlens_q": starts,
                "key_starts": key_starts,
                "key_start_step": 12,
                "sinks": sinks,
                "sink_step": 8,
                "sink_dtype": 0,
                "capacity": 0,
                "has_new": True,
                "causal_block": 1,
                "window_left": 5,
                "window_right": 2**30,
                "kv_heads": 3,
                "splits": 1,
                "partial_rows": 0,
            },
        )


def store_kv_cache(device):
    k, v = randn(device, 2, 3, 2, 16)
    unified, distinct = [(5, 4, 2, 16)] * 2, [(5, 2, 2, 4, 8), (5, 2, 16, 4)]
    per_head = spaced(device, [0.5, 2], 5, torch.float32)
    for shapes, dtype in ((unified, torch.int64), (distinct, torch.int32)):
        slots = spaced(device, [7, 0, 19], 3, dtype)
        given = {"k": k, "v": v, "mapping": slots, "step": 3 * dtype.itemsize, "vectors": 1}
        given["wide"] = int(dtype == torch.int64)
        for scales in ({}, {"k_scale": per_head, "v_scale": 0.25}, {"k_scale": 3, "v_scale": per_head}):
            k_cache, v_cache = (randn(device, *shape, dtype=FP8 if scales else k.dtype) for shape in shapes)
            values = {**given, "k_cache": k_cache, "v_cache": v_cache}
            for name, scale in scales.items():
                vector, step, number = (scale, 20, 1.0) if scale is per_head else (0, 0, scale)
                values |= {f"{name}s": vector, f"{name}_step": step, name: number}
            yield partial(jitattn.store_kv_cache, k, v, k_cache, v_cache, slots, **scales), values
