"""transformers' attention for the calls that no kernel serves. Tensors here are [b, heads, tokens, D]."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from jitattn.ops.paged_attention.fallback import warn_once


def attend(
    causes: Sequence[str],
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    options: dict[str, Any],
) -> Tensor:
    """Warn of each cause, and return [b, s, Hq, D] from SDPA, which has neither soft caps nor sinks."""
    by_sdpa = options.get("softcap") is None and options.get("s_aux") is None
    for cause in causes:
        warn_once("transformers' SDPA" if by_sdpa else "plain PyTorch", cause)
    rows, length = query.shape[2], key.shape[2]
    if mask is None and causal and rows > 1 and (rows < length or not by_sdpa):
        # The queries are the last positions, as where a model drops those whose logits nobody wants.
        # SDPA would take them for the first.
        mask = query.new_ones((1, 1, rows, length), dtype=torch.bool).tril(max(length - rows, 0))
    if not by_sdpa:
        return _in_full(query, key, value, mask, scale, options)
    call = (module, query, key, value, mask)
    return sdpa_attention_forward(*call, scaling=scale, is_causal=causal, **options)[0]


def _in_full(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, options: dict[str, Any]
) -> Tensor:
    """With all scores in memory, as eager attention has them."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32)) * scale
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    if (bias := options.get("position_bias")) is not None:
        scores = scores + bias
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    elif mask is not None:
        scores = scores + mask
    if (sinks := options.get("s_aux")) is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    weights = torch.nn.functional.dropout(scores.softmax(-1)[..., : key.shape[2]], options["dropout"])
    return (weights.to(value.dtype) @ value).transpose(1, 2).contiguous()
