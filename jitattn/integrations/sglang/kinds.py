"""A model's kinds of attention layer, from SGLang's config of it."""

from __future__ import annotations

from typing import Any

from sglang.srt.configs.model_config import AttentionArch, get_dsa_index_topk, is_deepseek_dsa

from jitattn.integrations._shared.preload import AttentionKind


def image_layers(config: Any) -> str | None:
    """The layers in which an image's tokens see each other: `all`, those with a `window`, or none."""
    if not config.is_multimodal:
        return None
    if config.hf_config.architectures[0] == "Gemma3ForConditionalGeneration":
        return "all"
    return (
        "window" if getattr(config.hf_text_config, "use_bidirectional_attention", None) == "vision" else None
    )


def has_spans(images: str | None, layer: Any) -> bool:
    return images == "all" or (images == "window" and layer.sliding_window_size >= 0)


def kinds_of(config: Any, layers: list[Any] | None = None, trees: bool = False) -> list[AttentionKind]:
    """Before there are layers, the config stands in for them."""
    heads = [x.tp_q_head_num for x in layers] if layers else [config.num_attention_heads]
    if config.attention_arch == AttentionArch.MLA:
        topk = get_dsa_index_topk(config.hf_config) if is_deepseek_dsa(config.hf_config) else None
        nope = getattr(config, "qk_nope_head_dim", None)  # which SGLang leaves out for MiniCPM3
        sizes = (config.kv_lora_rank, nope, config.qk_rope_head_dim, topk)
        return [AttentionKind(n, None, config.v_head_dim, None, *sizes) for n in heads]
    if layers:
        images = image_layers(config)
        return [
            AttentionKind(x.tp_q_head_num, x.head_dim, x.v_head_dim, x.logit_cap)._replace(
                is_mm_prefix_lm=trees or has_spans(images, x)  # one variant of the kernels takes both masks
            )
            for x in layers
        ]
    widths = (config.head_dim, config.v_head_dim), (config.swa_head_dim, config.swa_v_head_dim)
    return [AttentionKind(heads[0], *each) for each in dict.fromkeys(widths)]
