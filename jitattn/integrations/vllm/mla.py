"""vLLM's backends JITATTN_MLA and JITATTN_MLA_SPARSE, whose queries read the latent cache itself."""

from __future__ import annotations

from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention import mla_attention as dense
from vllm.model_executor.layers.attention import sparse_mla_attention as sparse
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view

import jitattn
from jitattn.integrations._shared.mla import attend_dense, attend_ragged, attend_sparse, in_order
from jitattn.integrations._shared.preload import AttentionKind, preload_kinds
from jitattn.integrations.vllm.common import FP8_CACHES, LOG, Backend
from jitattn.integrations.vllm.prefill import ExpandingPrefill
from jitattn.ops.mla.config import PAGE_SIZES

# Expanding a cached token takes as many operations as about 170 queries take to read its latent.
_LONGEST_DECODE = 128


def _preload(builder: Any, layer_names: list[str], index_topk: int | None = None) -> None:
    config = builder.vllm_config
    kinds = []
    for x in map(config.compilation_config.static_forward_context.get, layer_names):
        sizes = (x.kv_lora_rank, x.qk_nope_head_dim, x.qk_rope_head_dim, index_topk)
        for ranks in (1, builder.dcp_world_size):  # a rank decodes for all the heads of its DCP group
            kinds.append(AttentionKind(x.num_heads * ranks, None, x.v_head_dim, None, *sizes))
    preload_kinds(
        kinds, config.model_config.dtype, x.kv_cache_dtype, builder.device, envs.VLLM_BATCH_INVARIANT
    )


def _joined(q: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    return torch.cat(q, dim=2) if isinstance(q, tuple) else q


class DenseBuilder(dense.MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = dense.QueryLenSupport.UNIFORM
    reorder_batch_threshold = _LONGEST_DECODE

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        self.invariant = envs.VLLM_BATCH_INVARIANT
        if self.invariant:  # an expanded prompt would round by its chunks, so every request is a decode
            self.query_len_support = dense.QueryLenSupport.VARLEN
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        _preload(self, layer_names)

    def _build_decode(self, **step: Any) -> Any:
        decode = super()._build_decode(**step)
        decode.query_lens = step["query_start_loc_cpu"].diff().tolist() if self.invariant else None
        return decode


class DenseImpl(ExpandingPrefill, dense.MLACommonImpl):
    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if not kv_cache.numel():  # while vLLM profiles its memory
            return
        scale, slots = None, slot_mapping.flatten()[: len(k_pe)]
        if kv_cache_dtype in FP8_CACHES:
            kv_cache, scale = kv_cache.view(torch.float8_e4m3fn), k_scale
        latents = torch.cat((kv_c_normed[:, None], k_pe.view(-1, 1, 64)), dim=2)[: len(slots)]
        # The store writes a K and a V of one width: here, the halves of a latent.
        (k, v), (k_cache, v_cache) = latents.chunk(2, dim=2), kv_cache[:, :, None].chunk(2, dim=3)
        jitattn.store_kv_cache(k, v, k_cache, v_cache, slots, k_scale=scale, v_scale=scale)

    def forward_mqa(self, q: Any, cache: Tensor, batch: Any, layer: Any) -> tuple[Tensor, Any]:
        """With an FP8 cache, the layer has quantised q."""
        call = (_joined(q), cache[:, :, None], batch.decode.block_table, batch.decode.seq_lens, self.scale)
        descales = (layer._q_scale, layer._k_scale)
        if batch.decode.query_lens is not None:
            return attend_ragged(batch.decode.query_lens, *call, descales, True), None
        out, lse = attend_dense(*call, descales, False)
        return out, lse.transpose(1, 2).flatten(0, 1) if self.need_to_return_lse_for_decode else None


class DenseBackend(Backend):
    parts = ("JITATTN_MLA", DenseImpl, DenseBuilder)
    is_mla = supports_batch_invariance = staticmethod(lambda: True)
    get_supported_head_sizes = staticmethod(lambda: [576])
    get_supported_kernel_block_sizes = staticmethod(lambda spec=None: list(PAGE_SIZES))
    get_preferred_block_size = staticmethod(lambda default: 64)
    # The host's lengths divide a batch into decodes and prefills.
    supports_device_cpu_query_lens_mismatch = staticmethod(lambda: False)


class SparseBuilder(sparse.SparseMLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    metadata_cls = sparse.SparseMLACommonMetadata

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(_LONGEST_DECODE, supports_spec_as_decode=True)
        _preload(self, layer_names, self.topk_tokens)


class SparseImpl(ExpandingPrefill, sparse.SparseMLACommonImpl):
    """vLLM selects the tokens and finds their slots. It expands a prompt only if all are selected."""

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        self.masked_mha_available = False  # it runs FlashAttention
        self.invariant = envs.VLLM_BATCH_INVARIANT
        self.supports_dense_mha_prefill = not self.invariant
        if self.invariant:  # vLLM would refuse its own indexer, whose order `forward_mqa` removes
            DeepseekV32IndexerBackend.supports_batch_invariance = staticmethod(lambda: True)
            LOG.warning_once(
                "Sparse MLA is batch invariant as long as vLLM's indexer selects the same tokens"
            )

    def forward_mqa(self, q: Any, cache: Tensor, batch: Any, layer: Any) -> Any:
        if not self.invariant:
            return super().forward_mqa(q, cache, batch, layer)
        q, size = _joined(q), batch.block_size
        chosen = in_order(self.topk_indices_buffer[batch.topk_start :][: len(q)])
        blocks = batch.block_table[batch.req_id_per_token[: len(q), None], chosen.clamp(min=0) // size]
        slots = (blocks * flat_kv_row_view(cache, size)[1] + chosen % size).where(chosen >= 0, -1)
        return self._forward_mqa_kernel(q, cache, slots, (chosen >= 0).sum(1, dtype=torch.int32))

    def _forward_mqa_kernel(self, q: Any, cache: Tensor, slots: Tensor, counts: Tensor, **_: Any) -> Any:
        rows, _stride = flat_kv_row_view(cache, cache.shape[1])
        out, lse = attend_sparse(_joined(q), rows, slots, counts, self.scale, invariant=self.invariant)
        if not self.need_to_return_lse_for_decode:
            return out, None
        return out, lse.masked_fill(counts[:, None] == 0, -torch.inf)  # other ranks have all of its keys


class SparseBackend(DenseBackend):
    parts = ("JITATTN_MLA_SPARSE", SparseImpl, SparseBuilder)
    supported_dtypes: ClassVar = [torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "fp8_ds_mla", "nvfp4_ds_mla", *FP8_CACHES]
    is_sparse = staticmethod(lambda: True)
    get_supported_kernel_block_sizes = staticmethod(lambda spec=None: [MultipleOf(64)])  # as the indexer
    customize_spec = staticmethod(align_blocks_to_rows)


@wraps(_usual_format := dense._canonicalize_sparse_mla_kv_cache_dtype)
def _cache_format(backend: type, dtype: str) -> str:
    ours = issubclass(backend, SparseBackend) and dtype in FP8_CACHES
    return "fp8_ds_mla" if ours else _usual_format(backend, dtype)


# vLLM turns an FP8 cache into the sparse kernels' format only for backends that it knows by name.
dense._canonicalize_sparse_mla_kv_cache_dtype = _cache_format
