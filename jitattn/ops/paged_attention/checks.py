"""The checks of a call's arguments. Each refusal names the argument as the caller knows it."""

from typing import Any

import torch
from torch import Tensor

from jitattn.ops._shared import arguments
from jitattn.ops._shared.arguments import HALVES, check_like, short_name
from jitattn.ops._shared.plans import Outputs
from jitattn.ops.combine.config import MAX_ELEMENTS, MAX_SPLITS
from jitattn.ops.paged_attention.call import SINK_DTYPES, UNBOUNDED, Call
from jitattn.ops.paged_attention.config import HEAD_DIMS, HEAD_DIMS_IN_WORDS, MLA_DIMS

_INT32_MAX = 2**31 - 1
_MAX_ROWS = 2**30  # tokens times heads, which the kernels count in 32 bits
_VECTORS = (
    "cache_seqlens",
    "seqused_q",
    "prefix_lens",
    "padded_prefix_lens",
    "token_causal",
    "hole_starts",
    "hole_stops",
)


def value_dim(call: Call) -> int:
    values, head_dim = call.v_new if call.v_cache is None else call.v_cache, call.q.shape[2]
    is_narrow = isinstance(values, Tensor) and (head_dim, *values.shape[-1:]) == MLA_DIMS
    return MLA_DIMS[1] if is_narrow else head_dim


def outputs(call: Call) -> Outputs:
    q = call.q
    arguments.check_rank("q", q, "[T, Hq, D]")
    tokens, heads, _ = q.shape
    out: Outputs = {"out": ((tokens, heads, value_dim(call)), q.dtype)}
    return {**out, "lse": ((heads, tokens), torch.float32)} if call.return_lse else out


def checked(call: Call) -> Call:
    """The call with plain numbers and its scale filled in, and without a source of keys that is empty."""
    q = call.q
    arguments.check_tensors(q=q, cu_seqlens_q=call.cu_seqlens_q)
    arguments.check_rank("q", q, "[T, Hq, D]")
    like_q = (arguments.check_dtype("q", q.dtype, HALVES),)
    tokens, heads, head_dim = q.shape
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"q must have a head dimension that is {HEAD_DIMS_IN_WORDS}, got {head_dim}")
    if tokens * heads > _MAX_ROWS:
        raise ValueError(f"q must have at most 2**30 tokens times heads, got {list(q.shape)}")
    kv_heads = _check_packed_keys(call, like_q) if call.varlen else _check_paged_keys(call, like_q)
    requests = _check_metadata(call)
    _check_descales(call, requests, kv_heads)
    if call.sinks is not None:
        check_like("sinks", call.sinks, q, SINK_DTYPES, (heads,), "[Hq]")
    if call.out is not None:
        check_like("out", call.out, q, like_q, (tokens, heads, value_dim(call)), "[T, Hq, D]")
        arguments.check_aligned_rows("out", call.out)

    changes = _numbers(call)
    if call.k_cache is None or not call.k_cache.numel():
        of_the_cache = ("k_cache", "cache_seqlens", "page_table", "k_descale", "v_descale")
        changes |= dict.fromkeys(of_the_cache)  # `v_cache` stays, for its width
    if call.tree_mask is not None and changes["window_size"] != (-1, -1):
        raise ValueError("tree_mask cannot go with window_size, which counts keys and not a draft's depth")
    return call._replace(**changes)


def _numbers(call: Call) -> dict[str, Any]:
    block = arguments.bounded("causal_block_size", call.causal_block_size, 1, UNBOUNDED)
    if not call.causal and (block > 1 or call.prefix_lens is not None):
        raise ValueError(f"{'causal_block_size' if block > 1 else 'prefix_lens'} needs causal=True")
    splits = arguments.bounded("num_splits", call.num_splits, 0, MAX_SPLITS)
    if call.batch_invariant and splits > 1:
        raise ValueError(
            f"batch_invariant=True keeps requests whole, so num_splits must be 0 or 1, got {splits}"
        )
    if call.batch_invariant and has_fp8_cache(call) and call.k_new is not None:
        raise ValueError(
            "batch_invariant=True cannot take k_new with an FP8 cache, which rounds only the cached keys: "
            "store the new keys first"
        )
    softcap = arguments.real("softcap", call.softcap)
    if softcap != 0 and not 1e-30 <= softcap <= 1e30:  # the kernels divide by it in fp32
        raise ValueError(f"softcap must be 0, or a positive number from 1e-30 to 1e30, got {softcap}")
    scale = call.q.shape[2] ** -0.5 if call.softmax_scale is None else call.softmax_scale
    return {
        "max_seqlen_q": arguments.bounded("max_seqlen_q", call.max_seqlen_q, 0, _INT32_MAX),
        "max_seqlen_k": arguments.bounded("max_seqlen_k", call.max_seqlen_k, 0, _INT32_MAX),
        "softmax_scale": arguments.real("softmax_scale", scale),
        "causal": bool(call.causal),
        "causal_block_size": block,
        "num_splits": splits,
        "batch_invariant": bool(call.batch_invariant),
        "window_size": tuple(
            min(arguments.at_least("each bound of window_size", bound, -1), UNBOUNDED)
            for bound in arguments.pair("window_size", call.window_size)
        ),
        "softcap": softcap,
    }


def _shape_of(name: str, tensor: Any, q: Tensor, axes: str) -> tuple[int, ...]:
    arguments.check_beside(name, tensor, q)
    arguments.check_rank(name, tensor, axes)
    return tuple(tensor.shape)


def _check_groups(q: Tensor, name: str, kv_heads: int) -> None:
    if not kv_heads or q.shape[1] % kv_heads:
        raise ValueError(f"q's {q.shape[1]} heads are not a multiple of {name}'s {kv_heads}")


def _check_caches(q: Tensor, k_cache: Any, v_cache: Any, columns: int) -> None:
    axes, head_dim = "[pages, page size, Hkv, D]", q.shape[2]
    *sizes, _ = _shape_of("k_cache", k_cache, q, axes)
    dtype = arguments.check_dtype("k_cache", k_cache.dtype, (short_name(q.dtype), "fp8"))
    for name, cache, width in (("k_cache", k_cache, head_dim), ("v_cache", v_cache, columns)):
        check_like(name, cache, q, (dtype,), (*sizes, width), axes)
        arguments.check_aligned_rows(name, cache, 8 if dtype == "fp8" and head_dim % 16 else 16)


def _check_paged_keys(call: Call, like_q: tuple[str]) -> int:
    """Returns the number of KV heads."""
    q, k_cache = call.q, call.k_cache
    has_new = call.k_new is not None or call.v_new is not None
    if k_cache is not None or call.v_cache is not None:
        _check_caches(q, k_cache, call.v_cache, value_dim(call))
    elif not has_new:
        raise ValueError("there are no keys: pass k_cache and v_cache, k_new and v_new, or both")
    kv_heads = _shape_of("k_new", call.k_new, q, "[T, Hkv, D]")[1] if k_cache is None else k_cache.shape[2]
    if has_new:
        for name, new, width in (("k_new", call.k_new, q.shape[2]), ("v_new", call.v_new, value_dim(call))):
            check_like(name, new, q, like_q, (q.shape[0], kv_heads, width), "[T, Hkv, D]")
        if has_fp8_cache(call) and q.numel() > MAX_ELEMENTS:  # their results meet in the combine
            raise ValueError("with an FP8 cache and k_new, q must have at most 2**32 elements; divide it")
    _check_groups(q, "k_new" if k_cache is None else "k_cache", kv_heads)
    return kv_heads


def _check_packed_keys(call: Call, like_q: tuple[str]) -> int:
    """`varlen_attention`'s k and v. Returns the number of KV heads."""
    q, head_dim = call.q, call.q.shape[2]
    keys, kv_heads, _ = _shape_of("k", call.k_new, q, "[Tk, Hkv, D]")
    check_like("k", call.k_new, q, like_q, (keys, kv_heads, head_dim), "[Tk, Hkv, D]")
    width = _shape_of("v", call.v_new, q, "[Tk, Hkv, D]")[2]
    if width != head_dim and (head_dim, width) != MLA_DIMS:
        raise ValueError(
            f"v must have k's head dimension of {head_dim}, or 128 where that is 192, got {width}"
        )
    check_like("v", call.v_new, q, like_q, (keys, kv_heads, width), "[Tk, Hkv, D]")
    if keys > UNBOUNDED:
        raise ValueError(f"k must have at most 2**30 tokens, got {keys}")
    _check_groups(q, "k", kv_heads)
    return kv_heads


def _check_metadata(call: Call) -> int:
    """Returns the number of requests."""
    q, starts = call.q, call.cu_seqlens_q
    arguments.check_dtype("cu_seqlens_q", starts.dtype, ("int32",))
    if starts.dim() != 1 or not starts.numel():
        raise ValueError(f"cu_seqlens_q must have shape [R + 1], got {list(starts.shape)}")
    requests = starts.numel() - 1
    for name in _VECTORS:
        arguments.check_vector(name, getattr(call, name), q, "int32", requests, "R")
    arguments.check_vector("tree_mask", call.tree_mask, q, "int64", q.shape[0], "T")
    if call.spans is not None:
        check_like("spans", call.spans, q, ("int32",), (len(q), 2), "[T, 2]")
    if call.varlen:
        check_like("cu_seqlens_k", call.cu_seqlens_k, q, ("int32",), (requests + 1,), "[R + 1]")
    if call.page_table is not None:
        _, pages = _shape_of("page_table", call.page_table, q, "[R, pages]")
        check_like("page_table", call.page_table, q, ("int32",), (requests, pages), "[R, pages]")
    if call.k_cache is not None:
        if call.cache_seqlens is None:
            raise ValueError("cache_seqlens is required with a cache")
        if call.page_table is None and len(call.k_cache) < requests:
            raise ValueError(f"with no page_table, k_cache needs a page for each of {requests} requests")
    return requests


def _check_descales(call: Call, requests: int, kv_heads: int) -> None:
    for name, descale in (("k_descale", call.k_descale), ("v_descale", call.v_descale)):
        if descale is None:
            continue
        if not has_fp8_cache(call):
            raise ValueError(f"{name} needs caches of dtype torch.float8_e4m3fn")
        arguments.check_beside(name, descale, call.q)
        arguments.check_dtype(name, descale.dtype, ("fp32",))
        sizes = zip(descale.shape[::-1], (kv_heads, requests), strict=False)
        if descale.dim() > 2 or any(size not in (1, full) for size, full in sizes):
            raise ValueError(
                f"{name} must broadcast to [R, Hkv] = {[requests, kv_heads]}, got {list(descale.shape)}"
            )


def has_fp8_cache(call: Call) -> bool:
    return call.k_cache is not None and short_name(call.k_cache.dtype) == "fp8"
