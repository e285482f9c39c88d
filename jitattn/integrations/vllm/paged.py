"""vLLM's backend JITATTN: a layer stores its new keys, and one call attends for the whole batch."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionImpl, AttentionMetadataBuilder

import jitattn
from jitattn.integrations._shared.preload import AttentionKind, preload_kinds
from jitattn.integrations.vllm.common import FP8_CACHES, Backend, refuse
from jitattn.ops.paged_attention.config import HEAD_DIMS


class PagedBuilder(AttentionMetadataBuilder):
    """The common metadata is all that a call needs. It views buffers that are refilled before a replay."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        refuse(diffusion=vllm_config.model_config.is_diffusion)  # whose requests differ in causality
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        kinds = [AttentionKind(x.num_heads, x.head_size, x.head_size_v, x.impl.softcap) for x in layers]
        preload_kinds(kinds, layers[0].dtype, layers[0].impl.fp8, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        refuse(per_request_causality=isinstance(common_attn_metadata.causal, Tensor))
        return copy.copy(common_attn_metadata)

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """The drafter advances `seq_lens` in place, and nothing here derives from it."""


class PagedImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
    ) -> None:
        refuse(alibi_slopes=alibi_slopes is not None)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.softcap, self.sinks = float(scale), float(logits_soft_cap or 0), sinks
        self.left = -1 if sliding_window is None else sliding_window - 1
        self.kv_cache_dtype, self.fp8 = kv_cache_dtype, kv_cache_dtype in FP8_CACHES

    def _caches(self, layer: Any, kv_cache: Tensor) -> tuple[Any, ...]:
        """vLLM's [blocks, Hkv, S, 2D], of any strides, as K and V [blocks, S, Hkv, D], and their scales."""
        scales: tuple[Any, Any] = (None, None)
        if self.fp8:
            kv_cache, scales = kv_cache.view(torch.float8_e4m3fn), (layer._k_scale, layer._v_scale)
        return *kv_cache.transpose(1, 2).chunk(2, dim=3), *scales

    def do_kv_cache_update(self, layer: Any, k: Tensor, v: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        if kv_cache.numel():  # it is empty while vLLM profiles its memory
            n = min(len(k), len(slots))  # either may be padded for a graph
            k_cache, v_cache, k_scale, v_scale = self._caches(layer, kv_cache)
            jitattn.store_kv_cache(
                k[:n], v[:n], k_cache, v_cache, slots[:n], k_scale=k_scale, v_scale=v_scale
            )

    def forward(
        self,
        layer: Any,
        q: Tensor,
        k: Any,
        v: Any,
        kv_cache: Tensor,
        batch: Any,
        output: Tensor,
        **scales: Any,
    ) -> Tensor:
        refuse(quantised_output=any(scale is not None for scale in scales.values()))
        if batch is None:
            return output.zero_()
        k_cache, v_cache, k_scale, v_scale = self._caches(layer, kv_cache)
        jitattn.paged_attention(
            q[: batch.num_actual_tokens],
            k_cache,
            v_cache,
            cu_seqlens_q=batch.query_start_loc,
            max_seqlen_q=int(batch.max_query_len),
            cache_seqlens=batch.seq_lens,
            page_table=batch.block_table_tensor[: batch.num_reqs],
            softmax_scale=self.scale,
            causal=batch.causal,
            window_size=(self.left, -1 if batch.causal else self.left),
            softcap=self.softcap,
            sinks=self.sinks,
            k_descale=k_scale,
            v_descale=v_scale,
            out=output[: batch.num_actual_tokens],
        )
        return output


class PagedBackend(Backend):
    parts = ("JITATTN", PagedImpl, PagedBuilder)
    forward_includes_kv_cache_update = False
    get_supported_head_sizes = staticmethod(lambda: list(HEAD_DIMS))
    supports_sink = supports_sliding_window = staticmethod(lambda: True)
    supports_non_causal = supports_per_head_quant_scales = staticmethod(lambda: True)
