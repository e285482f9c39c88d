"""Multi-head latent attention with the interface of DeepSeek's FlashMLA, and what vLLM's fork adds to it.

It differs from `jitattn.mla` in the order of decode's arguments, in V4.1's interleaved caches, and in
prefill's natural logarithms.
"""

from __future__ import annotations

from torch import Tensor

from jitattn.ops.mla import api
from jitattn.ops.mla.api import FlashMLASchedMeta, flash_mla_with_kvcache_fp8, get_mla_metadata_dense_fp8

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
]


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """An empty `FlashMLASchedMeta` and None. As in FlashMLA, older callers' arguments have no effect."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Decode, as `jitattn.mla.flash_mla_with_kvcache`. An FP8 q goes to `flash_mla_with_kvcache_fp8`."""
    if isinstance(q, Tensor) and q.element_size() == 1:
        raise TypeError(f"q has dtype {q.dtype}: dense FP8 decode is flash_mla_with_kvcache_fp8")
    return api.flash_mla_with_kvcache(
        q,
        k_cache,
        block_table,
        cache_seqlens,
        head_dim_v,
        tile_scheduler_metadata,
        num_splits,
        softmax_scale,
        causal,
        is_fp8_kvcache=is_fp8_kvcache,
        indices=indices,
        attn_sink=attn_sink,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        topk_length=topk_length,
        extra_topk_length=extra_topk_length,
        use_legacy=False,
        out=out,
        batch_invariant=enable_batch_invariant,
    )


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill: `(out [s_q, h_q, 512], max_logits, lse)`, the last two [s_q, h_q] in natural units."""
    return api.flash_mla_sparse_fwd(
        q,
        kv,
        indices,
        sm_scale,
        d_v,
        attn_sink,
        topk_length,
        use_legacy=False,
        out=out,
        batch_invariant=batch_invariant,
    )
