"""The parts of SGLang that the backends override or call."""

from __future__ import annotations

from jitattn.integrations._shared import hooks

RELEASE = "1.0.1"
_BASE = "sglang.srt.layers.attention.base_attn_backend:AttentionBackend."
_SPARSE = "sglang.srt.layers.attention.dsa_backend:DeepseekSparseAttnBackend."
_CACHE = "sglang.srt.mem_cache."
HOOKS = {
    _CACHE + "kv.alloc.runner_ids:RunnerIds.ids_in": "kind virtual_ids",
    _CACHE + "kv.router:KVLayerRouter.plays": "layer_id role",
    _CACHE + "kv.router:KVLayer.store": "layer loc_info cache_k cache_v ...",
    _CACHE + "memory_pool:KVWriteLoc.for_layer": "forward_batch layer window_locs ...",
    _CACHE + "memory_pool:window_write_locs": "runner_ids ids",
    _CACHE + "kv.router:KVLayer.store_mla": "layer loc_info cache_k_nope cache_k_rope",
    "sglang.srt.layers.dcp.comm:cp_lse_ag_out_rs_mha": "cp_attn_out cp_attn_lse cp_group return_lse",
    "sglang.srt.layers.dcp.layout:get_dcp_lens": "lens dcp_size dcp_rank ...",
    _BASE + "init_forward_metadata_in_graph": "forward_batch",
    _BASE + "init_cuda_graph_state": "max_bs max_num_tokens",
    _BASE + "update_verify_buffers_to_fill_after_draft": "spec_info cuda_graph_bs",
    _BASE + "forward_extend": "q k v layer forward_batch save_kv_cache kwargs",
    "sglang.srt.layers.attention.verify_mask:VerifyMask": "buffer mode max_bs is_read",
    "sglang.srt.arg_groups.speculative_hook:_auto_choose_speculative_params": "server_args model_arch",
    "sglang.srt.speculative.draft_utils:DraftBackendFactory._create_backend": "backend_name backend_map "
    "error_template stamps_children",
}
SPARSE_HOOKS = {
    _SPARSE + "_forward_flashmla_sparse": "q_all kv_cache page_table_1 sm_scale attn_sink ...",
    _SPARSE + "_forward_flashmla_kv": "q_all kv_cache page_table_1 sm_scale ...",
    _SPARSE + "_forward_standard_mha": "q k v layer metadata ...",
    _SPARSE + "_compute_flashmla_metadata": "cache_seqlens seq_len_q num_heads_q",
}


def check(sparse: bool) -> None:
    hooks.require("sglang", RELEASE, HOOKS | SPARSE_HOOKS if sparse else HOOKS)
