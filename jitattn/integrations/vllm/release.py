"""The parts of vLLM that the backends override or call."""

from __future__ import annotations

from functools import cache

from jitattn.integrations._shared import hooks

RELEASE = "0.36.0"
_BASE, _MLA = "vllm.v1.attention.backend:", "vllm.model_executor.layers.attention.mla_attention:"
_SPARSE = "vllm.model_executor.layers.attention.sparse_mla_attention:"
_PREFILL = "vllm.v1.attention.backends.mla.prefill.base:MLAPrefillBackend."
_TOWER = "vllm.model_executor.layers.attention:MMEncoderAttention."
HOOKS = {
    "vllm.model_executor.layers.attention:Attention.get_kv_cache_config": "vllm_config",
    "vllm.platforms.interface:Platform.get_attn_backend_cls": "selected_backend attn_selector_config ...",
    "vllm.model_executor.models.vision:_get_vit_attn_backend": "head_size dtype attn_backend_override",
    _TOWER + "forward_cuda": "query key value cu_seqlens max_seqlen sequence_lengths",
    _TOWER + "view_qkv_to_4d": "query key value bsz q_len kv_len",
    _BASE + "AttentionBackend.full_cls_name": "",
    _BASE + "AttentionBackend.supports_head_size_v": "head_size head_size_v",
    _BASE + "AttentionMetadataBuilder.__init__": "kv_cache_spec layer_names vllm_config device",
    _BASE + "AttentionMetadataBuilder.build": "common_prefix_len common_attn_metadata fast_build",
    _BASE + "CommonAttentionMetadata": "query_start_loc seq_lens block_table_tensor max_query_len causal ...",
    _BASE + "AttentionImpl.forward": "layer query key value kv_cache attn_metadata output output_scale "
    "output_block_scale",
    _BASE + "MLAAttentionImpl.do_kv_cache_update": "kv_c_normed k_pe kv_cache slot_mapping kv_cache_dtype "
    "k_scale skip_scale",
    _MLA + "MLACommonImpl.forward_mqa": "q kv_c_and_k_pe_cache attn_metadata layer",
    _MLA + "MLACommonImpl.forward_mha": "q kv_c_normed k_pe kv_c_and_k_pe_cache attn_metadata k_scale output "
    "output_scale",
    _MLA + "MLACommonMetadataBuilder._build_decode": "query_start_loc_cpu ...",
    _MLA + "_canonicalize_sparse_mla_kv_cache_dtype": "attn_backend kv_cache_dtype",
    _MLA + "_get_kv_b_proj_input_dtype": "kv_b_proj use_fp8_prefill",
    _SPARSE + "SparseMLACommonImpl._forward_mqa_kernel": "q kv_cache topk_indices valid_counts ...",
    _PREFILL + "run_prefill_new_tokens": "q k v return_softmax_lse out output_scale",
    _PREFILL + "run_prefill_context_chunk": "chunk q k v out",
    "vllm.v1.attention.backends.mla.sparse_utils:flat_kv_row_view": "block_size ...",
    "vllm.v1.attention.backends.utils:fill_mm_prefix_query_ranges": "out mm_prefix_range query_start_loc_cpu "
    "seq_lens_cpu",
    "vllm.v1.attention.ops.dcp:cp_lse_ag_out_rs": "cp_group return_lse ...",
}


@cache
def check() -> None:
    hooks.require("vllm", RELEASE, HOOKS)


def check_deepseek_v4(package: str) -> None:
    """Apart from the rest, since a model's modules are slow to import."""
    own = {
        "model:_select_dsv4_attn_cls": "vllm_config",
        "flashmla:DeepseekV4FlashMLAAttention.get_padded_num_q_heads": "num_heads",
        "flashmla:flash_mla_with_kvcache": "...",
        "flashmla:flash_mla_sparse_fwd": "...",
    }
    hooks.require("vllm", RELEASE, {f"{package}.{path}": names for path, names in own.items()})
