"""vLLM's backend JITATTN: a layer stores its new keys, and one call attends for the whole batch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.distributed.parallel_state import get_dcp_world_size_and_rank
from vllm.v1.attention.backend import AttentionCGSupport, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.attention.ops import dcp
from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

import jitattn
from jitattn.integrations._shared.preload import AttentionKind, preload_kinds
from jitattn.integrations.vllm import images
from jitattn.integrations.vllm.common import FP8_CACHES, Backend, refuse
from jitattn.ops.paged_attention.config import HEAD_DIMS


@dataclass
class Metadata:
    """It views buffers that are refilled before a replay. The names are those that vLLM reads and sets."""

    num_actual_tokens: int
    query_start_loc: Tensor
    max_query_len: int
    seq_lens: Tensor
    max_seq_len: int
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    share_lens: Tensor | None  # under DCP, how many of the keys before this step's are on this rank
    spans: Tensor | None  # new in each step that has an image, and never in a graph


class PagedBuilder(AttentionMetadataBuilder):
    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        has_images = vllm_config.model_config.is_mm_prefix_lm
        return images.graph_support(vllm_config) if has_images else AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        refuse(doc_range_segments=any(getattr(x, "doc_range_segments", False) for x in layers))
        self.ranks, self.rank = get_dcp_world_size_and_rank(kv_cache_spec.dcp_sharded)
        self.supports_draft_decode_metadata_update = self.ranks == 1
        if self.ranks > 1:
            refuse(shared_keys_under_dcp=any(x.kv_sharing_target_layer_name for x in layers))
            most = vllm_config.scheduler_config.max_num_batched_tokens
            self.share_lens = torch.zeros(most, dtype=torch.int32, device=device)
        masked = [vllm_config.model_config.is_mm_prefix_lm and x.use_mm_prefix for x in layers]
        self.has_images = any(masked)
        refuse(image_tokens_under_dcp=self.has_images and self.ranks > 1)
        kinds = [
            AttentionKind(
                x.num_heads * ranks, x.head_size, x.head_size_v, x.impl.softcap, is_mm_prefix_lm=mask
            )
            for x, mask in zip(layers, masked, strict=True)
            for ranks in (1, self.ranks)
        ]
        preload_kinds(kinds, layers[0].dtype, layers[0].kv_cache_dtype, device, envs.VLLM_BATCH_INVARIANT)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        x, share = common_attn_metadata, None
        refuse(per_request_causality=isinstance(x.causal, Tensor))
        if self.ranks > 1:
            before = (x.seq_lens - x.query_start_loc.diff()).clamp(min=0)
            run = self.vllm_config.parallel_config.cp_kv_cache_interleave_size
            share = self.share_lens[: x.num_reqs]
            share.copy_(get_dcp_local_seq_lens(before, self.ranks, self.rank, run))
        queries = x.num_actual_tokens, x.query_start_loc, int(x.max_query_len)
        keys = x.seq_lens, x.max_seq_len, x.block_table_tensor[: x.num_reqs], x.slot_mapping
        return Metadata(*queries, *keys, x.causal, share, images.spans_of(x) if self.has_images else None)

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """The drafter advances `seq_lens` in place, and nothing here derives from it."""


class PagedImpl(AttentionImpl):
    supports_dcp = can_return_lse_for_decode = True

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
        self.encoder = attn_type in ("encoder", "encoder_only")  # which has no cache
        self.kv_cache_dtype, self.fp8 = kv_cache_dtype, kv_cache_dtype in FP8_CACHES
        self.invariant = envs.VLLM_BATCH_INVARIANT
        all_to_all = get_current_vllm_config().parallel_config.dcp_comm_backend == "a2a"
        self.reduce = dcp.dcp_a2a_lse_reduce if all_to_all else dcp.cp_lse_ag_out_rs

    def _caches(self, layer: Any, kv_cache: Tensor) -> tuple[Any, ...]:
        """vLLM's [blocks, Hkv, S, D + Dv], of any strides, as K and V with S before Hkv, and their scales."""
        scales: tuple[Any, Any] = (None, None)
        if self.fp8:
            kv_cache, scales = kv_cache.view(torch.float8_e4m3fn), (layer._k_scale, layer._v_scale)
        return *kv_cache.transpose(1, 2).split(self.head_size, dim=3), *scales

    def do_kv_cache_update(self, layer: Any, k: Tensor, v: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        if kv_cache.numel():  # it is empty in an encoder, and while vLLM profiles its memory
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
        batch: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        refuse(quantised_output=output_scale is not None or output_block_scale is not None)
        if batch is None:
            return output.zero_()
        n, causal = batch.num_actual_tokens, batch.causal and not self.encoder
        attend = partial(
            jitattn.paged_attention,
            cu_seqlens_q=batch.query_start_loc,
            max_seqlen_q=batch.max_query_len,
            softmax_scale=self.scale,
            softcap=self.softcap,
            batch_invariant=self.invariant,
        )
        q, out, window = q[:n], output[:n], (self.left, -1 if causal else self.left)
        rules: dict[str, Any] = {"causal": causal, "window_size": window, "sinks": self.sinks}
        if self.encoder:
            attend(q, None, None, k[:n], v[:n], **rules, out=out)
            return output
        k_cache, v_cache, k_scale, v_scale = self._caches(layer, kv_cache)
        cached = {"page_table": batch.block_table, "k_descale": k_scale, "v_descale": v_scale}
        if batch.spans is not None and causal and layer.use_mm_prefix:
            rules["spans"] = batch.spans[int(layer.mm_prefix_clamp_sliding_window)]
        if batch.share_lens is None:
            attend(q, k_cache, v_cache, cache_seqlens=batch.seq_lens, **cached, **rules, out=out)
            return output
        # Every rank takes all the group's heads over its share of the old keys, and its own over the new.
        group = get_dcp_group()
        everyone = group.all_gather(q.contiguous(), dim=1)
        old, lse = attend(
            everyone, k_cache, v_cache, cache_seqlens=batch.share_lens, **cached, return_lse=True
        )
        old, lse = self.reduce(old, lse.T, group, return_lse=True)
        new = attend(q, None, None, k[:n], v[:n], **rules, return_lse=True)
        merge_attn_states(out, old.contiguous(), lse.T.contiguous(), *new)
        return output


class PagedBackend(Backend):
    parts = ("JITATTN", PagedImpl, PagedBuilder)
    forward_includes_kv_cache_update = False
    get_supported_head_sizes = staticmethod(lambda: list(HEAD_DIMS))
    supports_attn_type = staticmethod(lambda attn_type: True)
    supports_sink = supports_sliding_window = supports_batch_invariance = staticmethod(lambda: True)
    supports_non_causal = supports_mm_prefix = supports_per_head_quant_scales = staticmethod(lambda: True)
