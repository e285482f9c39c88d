"""From a checked call to its plan: the kernels, the buffers and the launcher's arguments."""

from operator import getitem, neg
from typing import Any, TypeGuard

import torch

from jitattn.core.arch import MMA_SYNC
from jitattn.ops._shared import arguments
from jitattn.ops._shared.plans import Plan
from jitattn.ops._shared.tiling import Tiling
from jitattn.ops.paged_attention.call import SINK_DTYPES, UNBOUNDED, Call
from jitattn.ops.paged_attention.candidates import Config
from jitattn.ops.paged_attention.checks import has_fp8_cache, value_dim
from jitattn.ops.paged_attention.config import PAGED_ATTENTION, VARLEN_ATTENTION
from jitattn.ops.paged_attention.room import capacity, room, workspace_words
from jitattn.ops.paged_attention.tilings import FOLDED_ROWS, AnyTiling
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

    launches = _launches(call, config, heads // kv_heads)
    rooms = [room(call, tiling, most, kv_heads, plan.sm_count) for tiling, _, most in launches]
    words = max(workspace_words(call, x) for x in rooms)
    workspace = plan.new((words if call.return_lse else words + heads * tokens,), torch.float32)
    lse = plan.output("lse") if call.return_lse else plan.address(workspace, 4 * words)
    common = {**_tensors(call, plan), **_settings(call, plan), "workspace": workspace, "lse": lse}
    for (tiling, fewest, most), given in zip(launches, rooms, strict=True):
        own = {**given._asdict(), "fewest_tokens": fewest, "most_tokens": most}
        plan.launch(kernels[config.tilings().index(tiling)], _LAUNCHER, **common, **own, kv_heads=kv_heads)


def _launches(call: Call, config: Config, group: int) -> list[tuple[AnyTiling, int, int]]:
    """The tilings to launch, each with the fewest and the most query tokens of the requests that it takes."""
    tokens, requests = len(call.q), len(call.cu_seqlens_q) - 1
    longest = min(call.max_seqlen_q, tokens)
    others = _tiling_of_longest(call, config, longest * group, group)
    if config.decode and config.decode != others and (most := _decode_rows(call, config) // group):
        if longest <= most:
            return [(config.decode, 0, UNBOUNDED)]
        may_have_decodes = tokens - (requests - 1) * longest <= most
        if config.apart and may_have_decodes and not _fits(config.drafts, longest * group):
            return [(config.decode, 0, most), (others, most + 1, UNBOUNDED)]
    return [(others, 0, UNBOUNDED)]


def _fits(tiling: Tiling | None, rows: int) -> TypeGuard[Tiling]:
    return tiling is not None and rows <= tiling.tile_rows


def _tiling_of_longest(call: Call, config: Config, rows: int, group: int) -> AnyTiling:
    """For a call whose longest request has these rows, unless `decode` takes it."""
    if config.prompts and _are_short_prompts(call, group):
        return config.prompts
    return config.drafts if _fits(config.drafts, rows) else config.prefill


def _decode_rows(call: Call, config: Config) -> int:
    """The most rows of a request that `decode` takes."""
    if config.family != MMA_SYNC or not config.decode:
        return FOLDED_ROWS
    tiles = 2 if has_fp8_cache(call) else 1  # two tiles of FP8 still beat one of a prefill's
    return max(config.decode.tile_rows, tiles * FOLDED_ROWS)


def _are_short_prompts(call: Call, group: int) -> bool:
    """Causal, of up to 4,096 keys, with a few tiles for each request and a few waves of them in all."""
    (tokens, heads, _), requests = call.q.shape, len(call.cu_seqlens_q) - 1
    keys = capacity(call) + (
        call.max_seqlen_k if call.varlen else call.max_seqlen_q * (call.k_new is not None)
    )
    is_short = call.causal and call.window_size[0] < 0 and keys <= 4096
    fewest_rows = 2**16 if group > 1 else 2**17  # ungrouped rows waste more of a taller tile's diagonal
    return is_short and tokens * group >= 1024 * requests and tokens * heads >= fewest_rows


def _settings(call: Call, plan: Plan) -> dict[str, Any]:
    assert call.softmax_scale is not None
    return {
        **plan.strided(call.page_table, "table", "request_step", "entry_step"),
        **plan.strided(call.seqused_q, "used", "used_step"),
        **plan.strided(call.cache_seqlens, "cached", "cached_step"),
        **plan.strided(call.prefix_lens, "prefixes", "prefix_step"),
        **plan.strided(call.cu_seqlens_k, "key_starts", "key_start_step"),
        **plan.strided(call.padded_prefix_lens, "padded_prefixes", "padded_prefix_step"),
        **plan.strided(call.hole_starts, "hole_starts", "hole_start_step"),
        **plan.strided(call.hole_stops, "hole_stops", "hole_stop_step"),
        **plan.strided(call.spans, "spans", "span_step", "span_end_step"),
        **plan.strided(call.sinks, "sinks", "sink_step"),
        **plan.strided(call.k_descale, "k_descale", "k_request_step", "k_head_step"),
        **plan.strided(call.v_descale, "v_descale", "v_request_step", "v_head_step"),
        "sink_dtype": 0 if call.sinks is None else SINK_DTYPES.index(arguments.short_name(call.sinks.dtype)),
        "capacity": capacity(call),
        "has_new": call.k_new is not None,
        "masks_pages": call.masks_pages or call.hole_starts is not None,
        "causal_block": call.causal_block_size if call.causal else 0,
        "window_left": call.window_size[0],
        "window_right": call.window_size[1],
        "scale": abs(call.softmax_scale),
    }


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
    sizes, flags = (
        (max(len(call.cu_seqlens_q) - 1, 1), tokens, heads),
        (call.softcap > 0, call.batch_invariant, call.spans is not None or call.tree_mask is not None),
    )
    values = "auto" if value_dim(call) == head_dim else value_dim(call)
    if call.varlen:
        return VARLEN_ATTENTION, (*sizes, dtype, head_dim, values, *flags)
    page_size = 1 if call.k_cache is None else call.k_cache.shape[1]
    kv_dtype = "fp8" if has_fp8_cache(call) else "auto"
    return PAGED_ATTENTION, (*sizes, call.num_splits, dtype, head_dim, values, page_size, kv_dtype, *flags)
