"""DeepSeek V4 and V4.1, whose layers never ask vLLM's selector. Their FlashMLA layer gets our two calls."""

from __future__ import annotations

from functools import cache, partial, wraps
from importlib import import_module
from typing import Any

import torch
from vllm.platforms import current_platform

from jitattn.integrations._shared.preload import AttentionKind, preload_kinds
from jitattn.integrations.vllm import release
from jitattn.integrations.vllm.common import leave
from jitattn.ops.mla import api as mla

MODEL_TYPES = ("deepseek_v4", "deepseek_v41")
_QUERY_HEADS = (8, 16, 32, 64, 128)  # to which vLLM's kernel can pad the queries as it rotates them


def adopt(config: Any) -> None:
    unserved = {
        # Elsewhere vLLM does not build the metadata of its FlashMLA layer.
        "this card": current_platform.get_device_capability().major not in (9, 10),
        "prefill context parallelism": config.parallel_config.prefill_context_parallel_size > 1,
    }
    if reasons := [f"DeepSeek V4 with {name} not supported" for name, present in unserved.items() if present]:
        config.attention_config.backend = None
        leave("default", reasons)
    else:
        _replace_calls(config.model_config.hf_config.model_type)


@cache
def _replace_calls(model_type: str) -> None:
    release.check_deepseek_v4(package := f"vllm.models.{model_type}.nvidia")
    model, calls = (import_module(f"{package}.{name}") for name in ("model", "flashmla"))
    layer_class = calls.DeepseekV4FlashMLAAttention

    def decode(tile_scheduler_metadata: object, **call: Any) -> Any:
        unread = mla.FlashMLASchedMeta()
        return mla.flash_mla_with_kvcache(tile_scheduler_metadata=unread, use_legacy=False, **call)

    @wraps(usual_init := layer_class.__init__)
    def init(layer: Any, *arguments: Any, **options: Any) -> None:
        usual_init(layer, *arguments, **options)
        kind = AttentionKind(layer.n_local_heads, layer.head_dim, compress_rates=(), model_type=model_type)
        device = torch.device(current_platform.device_type)
        preload_kinds([kind], torch.get_default_dtype(), layer.kv_cache_dtype, device, invariant=False)

    vars(model).update(_select_dsv4_attn_cls=lambda vllm_config: layer_class)
    vars(calls).update(
        flash_mla_with_kvcache=decode,
        flash_mla_sparse_fwd=partial(mla.flash_mla_sparse_fwd, use_legacy=False),
    )
    usual_heads = layer_class.get_padded_num_q_heads
    layer_class.get_padded_num_q_heads = staticmethod(lambda n: n if n in _QUERY_HEADS else usual_heads(n))
    layer_class.__init__ = init
