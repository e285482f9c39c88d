"""From a checked call to its plan: the kernel, the splits, the buffers and the launcher's arguments."""

from operator import getitem, neg
from typing import Any

import torch

from jitattn.ops._shared import arguments
from jitattn.ops._shared.plans import Plan
from jitattn.ops._shared.tiling import Tiling
from jitattn.ops.combine.config import MAX_ELEMENTS, MAX_SPLITS
from jitattn.ops.paged_attention.call import SINK_DTYPES, UNBOUNDED, Call
from jitattn.ops.paged_attention.candidates import Config, TensorTiling, width_of
from jitattn.ops.paged_attention.checks import has_fp8_cache, value_dim
from jitattn.ops.paged_attention.config import PAGED_ATTENTION, VARLEN_ATTENTION
from jitattn.ops.paged_attention.splits import choose_splits
from jitattn.runtime.operator import Operator

_LAUNCHER = "jitattn.kernels.paged_attention.launch:PagedAttention"


def make(call: Call, plan: Plan) -> None:
    tokens, heads, _ = call.q.shape
    operator, fields = operator_of(call)
    config, kernels = plan.select(operator, *fields)
    if kernels is None:
        return
    if call.k_new is not None and not call.k_new.numel():
        call = call._replace(k_new=None, cu_seqlens_k=None)
    keys = call.k_new if call.k_cache is None else call.k_cache
    kv_heads = heads if keys is None else keys.shape[-2]

    kernel, tiling = kernels[-1], config.prefill
    if config.decode and min(call.max_seqlen_q, tokens) * heads <= config.decode.tile_rows * kv_heads:
        kernel, tiling = kernels[0], config.decode
    splits, short = _splits(call, config, tiling, plan.sm_count, kv_heads)
    splits = min(splits, _most_splits(call, kv_heads))
    partials = splits if splits > 1 else 0
    if has_fp8_cache(call) and call.k_new is not None:  # the new keys are one more pass, always combined
        splits, short = min(splits, MAX_SPLITS - 1), -1
        partials = splits + 1

    # The workspace holds a counter in 16 bytes, the partial results with their LSE, and an unwanted LSE.
    words = 4 + partials * tokens * heads * (value_dim(call) + 1)
    workspace = plan.new((words if call.return_lse else words + heads * tokens,), torch.float32)
    assert call.softmax_scale is not None
    plan.launch(
        kernel,
        _LAUNCHER,
        **_tensors(call, plan),
        workspace=workspace,
        lse=plan.output("lse") if call.return_lse else plan.address(workspace, 4 * words),
        **plan.strided(call.page_table, "table", "request_step", "entry_step"),
        **plan.strided(call.seqused_q, "used", "used_step"),
        **plan.strided(call.cache_seqlens, "cached", "cached_step"),
        **plan.strided(call.prefix_lens, "prefixes", "prefix_step"),
        **plan.strided(call.cu_seqlens_k, "key_starts", "key_start_step"),
        **plan.strided(call.padded_prefix_lens, "padded_prefixes", "padded_prefix_step"),
        **plan.strided(call.hole_starts, "hole_starts", "hole_start_step"),
        **plan.strided(call.hole_stops, "hole_stops", "hole_stop_step"),
        **plan.strided(call.sinks, "sinks", "sink_step"),
        **plan.strided(call.k_descale, "k_descale", "k_request_step", "k_head_step"),
        **plan.strided(call.v_descale, "v_descale", "v_request_step", "v_head_step"),
        sink_dtype=0 if call.sinks is None else SINK_DTYPES.index(arguments.short_name(call.sinks.dtype)),
        capacity=_capacity(call),
        has_new=call.k_new is not None,
        masks_pages=call.masks_pages or call.hole_starts is not None,
        causal_block=call.causal_block_size if call.causal else 0,
        window_left=call.window_size[0],
        window_right=call.window_size[1],
        kv_heads=kv_heads,
        splits=splits,
        short=short,
        scale=abs(call.softmax_scale),
    )


def _tensors(call: Call, plan: Plan) -> dict[str, Any]:
    """q and `out` stand in for a source of keys that is absent."""
    q, out = plan.rows(call.q), plan.output("out")
    if (call.softmax_scale or 0) < 0:  # the kernels take no negative scale
        q = plan.apply(arguments.aligned_rows, plan.apply(neg, q))
    tensors = {"q": q, "k_new": q, "v_new": out}
    if call.k_new is not None and call.v_new is not None:
        tensors |= {"k_new": plan.rows(call.k_new), "v_new": plan.rows(call.v_new)}
    if call.k_cache is None:
        tensors |= {"k_cache": plan.apply(getitem, q, None), "v_cache": plan.apply(getitem, out, None)}
    return tensors


def operator_of(call: Call) -> tuple[Operator[Config], tuple[Any, ...]]:
    """The operator that serves a call, and the values of its fields."""
    (tokens, heads, head_dim), dtype = call.q.shape, arguments.short_name(call.q.dtype)
    sizes, capped = (max(len(call.cu_seqlens_q) - 1, 1), tokens, heads), call.softcap > 0
    if call.varlen:
        values = "auto" if value_dim(call) == head_dim else value_dim(call)
        return VARLEN_ATTENTION, (*sizes, dtype, head_dim, values, capped)
    page_size = 1 if call.k_cache is None else call.k_cache.shape[1]
    kv_dtype = "fp8" if has_fp8_cache(call) else "auto"
    return PAGED_ATTENTION, (*sizes, call.num_splits, dtype, head_dim, page_size, kv_dtype, capped)


def _capacity(call: Call) -> int:
    """The most cached keys that a request can have."""
    if call.k_cache is None:
        return 0
    return min(
        call.k_cache.shape[1] * (1 if call.page_table is None else call.page_table.shape[1]), UNBOUNDED
    )


def _most_splits(call: Call, kv_heads: int) -> int:
    """The kernels number their items in 31 bits: for each split, up to two for a tile and a KV head."""
    tokens, heads, _ = call.q.shape
    most = 2**30 // (tokens * heads // 16 + len(call.cu_seqlens_q) * kv_heads)
    if not most:
        raise ValueError(
            f"cu_seqlens_q has too many requests for {kv_heads} KV heads: {len(call.cu_seqlens_q) - 1}"
        )
    return most


def _splits(
    call: Call, config: Config, tiling: Tiling | TensorTiling | None, sm_count: int, kv_heads: int
) -> tuple[int, int]:
    """The count, and the most cached keys that the kernels leave whole, or -1."""
    if call.q.numel() > MAX_ELEMENTS:  # the combine's limit; `num_splits` is then an upper bound
        return 1, -1
    if call.num_splits:
        return call.num_splits, -1
    tokens, heads, head_dim = call.q.shape
    longest, left = min(call.max_seqlen_q, tokens), call.window_size[0]
    new = 0 if call.k_new is None else min(call.max_seqlen_k, len(call.k_new)) if call.varlen else longest
    # A power of two, so that requests and tables that grow seldom need a new choice.
    most = 1 << (_capacity(call) + new - 1).bit_length()
    if left >= 0:
        most = min(most, left + longest)
    fewest = most // 2 if call.varlen else longest  # only varlen's host knows its keys
    sizes = (len(call.cu_seqlens_q) - 1, tokens, heads, kv_heads, fewest, most)
    items_per_tile, key_bytes = 2 if width_of(head_dim) == 512 else 1, 1 if has_fp8_cache(call) else 2
    splits, whole = choose_splits(config.split_policy, tiling, sm_count, *sizes, items_per_tile, key_bytes)
    return splits, -1 if call.varlen else max(whole - new, -1)
