"""The functions of `jitattn.mla`, with FlashMLA's interface as SGLang has it.

The kernels divide their work on the device, from the lengths that they find there, at every call. The
scheduler metadata is kept for callers' sake and is never read, so a stale plan cannot give a wrong result.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from jitattn.ops._shared import arguments
from jitattn.ops.mla import checks, formats, metadata
from jitattn.ops.mla.caches import Layout
from jitattn.ops.mla.call import Decode, SparseDecode, SparsePrefill
from jitattn.ops.mla.dispatcher import DECODE, METADATA, SPARSE_DECODE, SPARSE_PREFILL


@dataclass
class FlashMLASchedMeta:
    """Records the configuration of the first call that it serves, and refuses any other afterwards."""

    @dataclass
    class Config:
        b: int
        s_q: int
        h_q: int
        page_block_size: int
        h_k: int
        causal: bool
        is_fp8_kvcache: bool
        topk: int | None
        extra_page_block_size: int | None
        extra_topk: int | None

    have_initialized: bool = False
    config: Config | None = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(
    cache_seqlens: Tensor | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int | None = None,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
) -> tuple[Tensor, Tensor] | tuple[FlashMLASchedMeta, None]:
    """`(tile_scheduler_metadata, num_splits)` for `flash_mla_with_kvcache`.

    With no arguments, these are an empty `FlashMLASchedMeta` and None.
    """
    if cache_seqlens is None:
        return FlashMLASchedMeta(), None
    return get_mla_metadata_dense_fp8(cache_seqlens, num_q_tokens_per_head_k, num_heads_k)


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int | None, num_heads_k: int | None
) -> tuple[Tensor, Tensor]:
    """`(tile_scheduler_metadata, num_splits)` as tensors. Their form is the same for every dtype."""
    arguments.check_tensors(cache_seqlens=cache_seqlens)
    if cache_seqlens.dtype != torch.int32 or cache_seqlens.dim() != 1:
        arguments.check_dtype("cache_seqlens", cache_seqlens.dtype, ("int32",))
        arguments.check_rank("cache_seqlens", cache_seqlens, "[b]")
    rows = num_q_tokens_per_head_k
    if not isinstance(rows, int):  # under torch.compile, converting would make a constant of a length
        rows = arguments.integer("num_q_tokens_per_head_k", rows)
    return _metadata(cache_seqlens, arguments.integer("num_heads_k", num_heads_k) * -(-rows // 64))


def _metadata(like: Tensor, tiles: int) -> tuple[Tensor, Tensor]:
    """Tensors of the shapes that FlashMLA gives, for the batch and the device of `like`."""
    parts = metadata.parts(like, tiles)
    if torch.compiler.is_compiling():
        schedule, splits = METADATA.run(metadata.Call(like, parts))
        return schedule, splits
    splits = metadata.splits_of(like)
    return splits.new_empty((parts, metadata.COLUMNS)), splits


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Tensor | FlashMLASchedMeta,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    kv_format: str | None = None,
    *,
    use_legacy: bool = True,
    out: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Decode: `(out [b, s_q, h_q, 512], lse [b, h_q, s_q])` for q [b, s_q, h_q, d].

    Dense, over the pages that `block_table` and `cache_seqlens` give, unless `indices` [b, s_q, topk]
    selects tokens of a quantised cache. The LSE is a natural log; a row with no keys gives 0 and +inf.
    V4.1's scales trail each page, or with `use_legacy=False` follow each token.
    With `batch_invariant`, a token's bits depend neither on the batch nor on how its prompt was chunked.
    """
    checks.check_value_dim("head_dim_v", head_dim_v)
    if indices is None:
        if not (
            attn_sink is extra_k_cache is extra_indices_in_kvcache is topk_length is extra_topk_length is None
        ):
            values = (attn_sink, extra_k_cache, extra_indices_in_kvcache, topk_length, extra_topk_length)
            given = [name for name, x in zip(_SPARSE_ONLY, values, strict=True) if x is not None]
            raise ValueError(f"{given[0]} is for sparse attention, and needs indices")
        if kv_format is not None:
            raise ValueError("kv_format is for sparse attention, and needs indices")
        if block_table is None or cache_seqlens is None:
            raise ValueError("block_table and cache_seqlens are required without indices")
        out, lse = DECODE.run(
            Decode(
                q,
                k_cache,
                block_table,
                cache_seqlens,
                softmax_scale,
                causal,
                descale_q,
                descale_k,
                batch_invariant,
                out,
            )
        )
    else:
        if causal or not is_fp8_kvcache:
            raise ValueError("indices needs causal=False and is_fp8_kvcache=True")
        if kv_format is not None:
            checks.named_format(kv_format)
        elif use_legacy and isinstance(tile_scheduler_metadata, Tensor) and _may_lack_rope(k_cache):
            kv_format = "V32_NO_ROPE"  # as in SGLang, where this form of metadata is older than V4.1
        call = SparseDecode(
            q,
            k_cache,
            indices,
            topk_length,
            extra_k_cache,
            extra_indices_in_kvcache,
            extra_topk_length,
            kv_format,
            not use_legacy,
            softmax_scale,
            attn_sink,
            batch_invariant,
            out,
        )
        out, lse = SPARSE_DECODE.run(call)

    # Last, so that a call that was refused leaves an unused FlashMLASchedMeta as it was.
    if type(tile_scheduler_metadata) is type(num_splits) is Tensor:
        return out, lse
    if isinstance(tile_scheduler_metadata, FlashMLASchedMeta):
        if num_splits is not None:
            raise ValueError("num_splits must be None with a FlashMLASchedMeta")
        (batch, tokens, heads, _), (_, page_size, kv_heads, _) = q.shape, k_cache.shape
        config = FlashMLASchedMeta.Config(
            batch,
            tokens,
            heads,
            page_size,
            kv_heads,
            bool(causal),
            is_fp8_kvcache,
            None if indices is None else indices.shape[-1],
            None if extra_k_cache is None else extra_k_cache.shape[1],
            None if extra_indices_in_kvcache is None else extra_indices_in_kvcache.shape[-1],
        )
        _hold_to(tile_scheduler_metadata, config, q)
    elif not isinstance(tile_scheduler_metadata, Tensor) or not (
        num_splits is None or isinstance(num_splits, Tensor)
    ):
        # vLLM keeps only the first of the two.
        raise TypeError("tile_scheduler_metadata and num_splits must be what get_mla_metadata returns")
    return out, lse


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Tensor,
    num_splits: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """vLLM's name for dense decode with an FP8 q and cache."""
    arguments.check_tensors(q=q)
    if q.dtype != torch.float8_e4m3fn:
        raise TypeError(f"q must have dtype fp8, got {q.dtype}")
    call = (q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits)
    return flash_mla_with_kvcache(
        *call, softmax_scale, causal, descale_q, descale_k, batch_invariant=batch_invariant
    )


_SPARSE_ONLY = ("attn_sink", "extra_k_cache", "extra_indices_in_kvcache", "topk_length", "extra_topk_length")


def _may_lack_rope(k_cache: object) -> bool:
    return isinstance(k_cache, Tensor) and k_cache.shape[-1:] == (formats.FORMATS["V32_NO_ROPE"].token_bytes,)


def _hold_to(meta: FlashMLASchedMeta, config: FlashMLASchedMeta.Config, q: Tensor) -> None:
    if not meta.have_initialized:
        tiles = config.h_k * -(-config.s_q * config.h_q // (64 * config.h_k))
        meta.tile_scheduler_metadata, meta.num_splits = _metadata(q, tiles)
        meta.have_initialized, meta.config = True, config
    if meta.config is config or meta.config == config:  # Dynamo cannot trace != on symbolic sizes
        return
    for name, value in vars(config).items():
        if (first := getattr(meta.config, name, None)) != value:
            raise ValueError(
                f"tile_scheduler_metadata was first used with {name}={first}, and this call has {value}: "
                "get a new FlashMLASchedMeta from get_mla_metadata()"
            )


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    use_legacy: bool = True,
    out: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill: `(out [s_q, h_q, 512], max_logits, lse)`, the last two [s_q, h_q] and in base 2.

    q is [s_q, h_q, d] and kv [s_kv, 1, d], in bf16. `indices` [s_q, 1, topk] outside kv are masked.
    With `use_legacy=False`, `max_logits` and `lse` are in natural units. With `batch_invariant`, a token's
    bits do not depend on the other tokens.
    """
    checks.check_value_dim("d_v", d_v)
    out, top, lse = SPARSE_PREFILL.run(
        SparsePrefill(q, kv, indices, sm_scale, attn_sink, topk_length, batch_invariant, out)
    )
    return (out, top, lse) if use_legacy else (out, top.mul_(math.log(2)), lse.mul_(math.log(2)))


def quantize_k_cache(keys: Tensor, kv_format: str | None = None, *, use_legacy: bool = True) -> Tensor:
    """Keys [pages, P, 1, d] as a cache of sparse decode: V32 or V4, by d, unless `kv_format` is given."""
    arguments.check_tensors(keys=keys)
    arguments.check_dtype("keys", keys.dtype, arguments.FLOATS)
    dims = tuple(formats.DEFAULTS) if kv_format is None else (checks.named_format(kv_format).head_dim,)
    if keys.dim() != 4 or keys.shape[2] != 1 or keys.shape[3] not in dims:
        sizes = " or ".join(map(str, dims))
        raise ValueError(f"keys must have shape [pages, P, 1, {sizes}], got {list(keys.shape)}")
    return Layout(kv_format or formats.DEFAULTS[keys.shape[3]], not use_legacy).quantize(keys)


def dequantize_k_cache(k_cache: Tensor, kv_format: str | None = None, *, use_legacy: bool = True) -> Tensor:
    """The keys of a cache of sparse decode, in bf16."""
    arguments.check_tensors(k_cache=k_cache)
    allowed = list(formats.FORMATS.values()) if kv_format is None else [checks.named_format(kv_format)]
    return Layout(checks.check_cache("k_cache", k_cache, allowed).name, not use_legacy).dequantize(k_cache)
