"""A model's kinds of attention layer, from SGLang's config of it."""

from __future__ import annotations

from typing import Any

from sglang.srt.configs.model_config import AttentionArch, get_dsa_index_topk, is_deepseek_dsa

from jitattn.integrations._shared.preload import AttentionKind


def kinds_of(config: Any, layers: list[Any] | None = None) -> list[AttentionKind]:
    """Before there are layers, the config stands in for them."""
    heads = [x.tp_q_head_num for x in layers] if layers else [config.num_attention_heads]
    if config.attention_arch == AttentionArch.MLA:
        topk = get_dsa_index_topk(config.hf_config) if is_deepseek_dsa(config.hf_config) else None
        sizes = (config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim, topk)
        return [AttentionKind(n, None, config.v_head_dim, None, *sizes) for n in heads]
    if layers:
        return [AttentionKind(x.tp_q_head_num, x.head_dim, x.v_head_dim, x.logit_cap) for x in layers]
    return [AttentionKind(heads[0], config.head_dim, config.v_head_dim)]
