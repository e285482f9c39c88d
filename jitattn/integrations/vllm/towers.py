"""`--mm-encoder-attn-backend JITATTN`: vision and audio towers, whose layers have no cache.

vLLM's towers prepare their lengths only for backends that they know by name. So they are told FLASH_ATTN,
and each layer's call is replaced.
"""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.models import vision
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import jitattn
from jitattn.integrations._shared.preload import preload_tower
from jitattn.integrations.vllm import is_ours
from jitattn.integrations.vllm.common import Backend, leave
from jitattn.ops.paged_attention.config import HEAD_DIMS


@torch.library.custom_op("jitattn::vllm_tower", mutates_args=())
def _attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, starts: Tensor | None, longest: Tensor | None
) -> Tensor:
    """[B, S, H, D], with `starts` if the tokens are packed. Dynamo could not read `longest`, on the CPU."""
    if starts is None:
        rows = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
        lengths = rows * q.shape[1], rows * k.shape[1], q.shape[1], k.shape[1]
    else:
        most = int(longest or q.shape[1])
        lengths = starts, starts, most, most
    out = q.new_zeros(q.shape)  # a graph pads the tokens, and the next layer reads every row
    call: Any = (*(x.flatten(0, 1) for x in (q, k, v)), *lengths)
    invariant = envs.VLLM_BATCH_INVARIANT
    jitattn.varlen_attention(*call, softmax_scale=scale, batch_invariant=invariant, out=out.flatten(0, 1))
    return out


_attend.register_fake(lambda q, *_: q.new_empty(q.shape))


def _forward(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | None = None,
    sequence_lengths: Tensor | None = None,
) -> Tensor:
    heads = layer.view_qkv_to_4d(query, key, value, *query.shape[:2], key.shape[1])
    return _attend(*heads, layer.scale, cu_seqlens, max_seqlen).view(query.shape)


def _serves(head_size: int, dtype: torch.dtype) -> bool:
    card = current_platform.get_device_capability()
    return (
        head_size in HEAD_DIMS and Backend.supports_dtype(dtype) and Backend.supports_compute_capability(card)
    )


@wraps(_usual_backend := vision._get_vit_attn_backend)
def _backend(head_size: int, dtype: torch.dtype, *, attn_backend_override: Any = None) -> Any:
    if not is_ours(attn_backend_override):
        return _usual_backend(head_size, dtype, attn_backend_override=attn_backend_override)
    if _serves(head_size, dtype):
        return AttentionBackendEnum.FLASH_ATTN
    theirs = _usual_backend(head_size, dtype)
    leave(theirs.name, [f"a tower's heads of {head_size} in {dtype} not supported on this card"])
    return theirs


@wraps(_usual_init := MMEncoderAttention.__init__)
def _init(layer: Any, *arguments: Any, **options: Any) -> None:
    _usual_init(layer, *arguments, **options)
    config = vision.get_multimodal_config()
    if config and is_ours(config.mm_encoder_attn_backend) and _serves(layer.head_size, layer.dtype):
        layer._forward_method = partial(_forward, layer)
        device = torch.device(current_platform.device_type)
        preload_tower(layer.head_size, layer.dtype, device, envs.VLLM_BATCH_INVARIANT)


vision._get_vit_attn_backend, MMEncoderAttention.__init__ = _backend, _init
