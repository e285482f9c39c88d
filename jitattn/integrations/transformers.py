"""jitattn as an attention implementation of Hugging Face transformers.

Models get the same masks as under SDPA, so one that reads or changes its mask still works. A mask that
is causal or bidirectional apart from padding also carries a `_Padding`, which is all that the kernels
need. Any other mask, and any mask derived from one, has none and goes to SDPA with a warning.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from jitattn.ops import _arguments as arguments
from jitattn.ops import _fallback
from jitattn.ops.attention import one_page_each
from jitattn.ops.paged_attention import paged_attention

__all__ = ["register"]

_PADDING = "_jitattn_padding"  # the attribute that carries a `_Padding` on its mask
# transformers' SDPA ignores these arguments, so it cannot stand in either.
_REFUSED = {
    "softcap": "soft caps",
    "s_aux": "attention sinks",
    "indices": "sparse key selection",
    "block_indices": "sparse key selection",
}


def register() -> None:
    """Make `attn_implementation="jitattn"` available to every model in this process."""
    AttentionInterface.register("jitattn", _forward)
    AttentionMaskInterface.register("jitattn", _mask)


@dataclass(frozen=True)
class _Padding:
    """Each sequence's real tokens, in order and ahead of its padding. Padding may lie anywhere."""

    causal: bool
    keys: Tensor  # [b, t] positions
    key_counts: Tensor  # [b]
    queries: Tensor | None  # [b * s] packed rows; None if none has to move
    query_counts: Tensor | None  # [b]; None if all are real


def _real_first(real: Tensor) -> Tensor:
    return real.to(torch.uint8).argsort(dim=1, descending=True, stable=True)


def _mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    if attention_mask is not None or isinstance(q_offset, Tensor):
        # Finding that the mask can be left out would read these on the host.
        options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    elif q_offset + q_length != kv_offset + kv_length:
        # With no mask, a static cache's unused slots would count as keys.
        options["allow_is_causal_skip"] = False
    mask = masking_utils.sdpa_mask(
        batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask, **options
    )
    causal = mask_function is masking_utils.causal_mask_function
    if mask is None or not (causal or mask_function is masking_utils.bidirectional_mask_function):
        return mask
    if causal and (kv_offset or q_length > kv_length):
        return mask

    # The last query sees every real key, and a real query is one that sees itself.
    real = mask[:, 0, -1]
    queries = query_counts = None
    if causal and attention_mask is not None:
        rows = torch.arange(q_length, device=mask.device)
        real_queries = real[:, rows + q_offset]
        query_counts = real_queries.sum(1, dtype=torch.int32)
        if q_length > 1:
            starts = q_length * torch.arange(batch_size, device=mask.device)
            queries = (_real_first(real_queries) + starts[:, None]).flatten()
    padding = _Padding(causal, _real_first(real).int(), real.sum(1, dtype=torch.int32), queries, query_counts)
    setattr(mask, _PADDING, padding)
    return mask


def _forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The output [b, s, Hq, D] of query [b, Hq, s, D] over key and value [b, Hkv, t, D]."""
    for name, feature in _REFUSED.items():
        if options.get(name) is not None:
            raise NotImplementedError(f"jitattn has no {feature} ({name}): use attn_implementation='eager'")
    if options.get("output_attentions"):
        raise NotImplementedError("jitattn has no output_attentions: use attn_implementation='eager'")
    if dropout:
        raise NotImplementedError(f"jitattn has no dropout, got {dropout}: call model.eval()")
    arguments.check_tensors(query=query, key=key, value=value)

    _, _, rows, width = query.shape
    padding = getattr(attention_mask, _PADDING, None)
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    # CPU tensors go on to paged_attention's reference, as they do for the operators.
    causes = _fallback.missing_kernel(query.device, query.dtype, operator.index(width))
    causes = [cause for cause in causes if cause != "device cpu"]
    if attention_mask is not None and (padding is None or attention_mask.shape[2:] != (rows, key.shape[2])):
        causes.append("a sliding-window, packed or custom mask")
    if attention_mask is None and causal and rows > 1 and rows != key.shape[2]:
        causes.append("a causal mask aligned top-left")
    if options.get("position_bias") is not None:
        causes.append("a position bias")
    if key.shape != value.shape or not query.dtype == key.dtype == value.dtype:
        causes.append("values or keys of another width or dtype than the queries")
    if causes:
        for cause in causes:
            _fallback.warn_once("transformers' SDPA", cause)
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, scaling=scaling, is_causal=is_causal, **options
        )

    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    scale = width**-0.5 if scaling is None else scaling
    if padding is None:
        return one_page_each(q, k, v, causal, scale), None
    return _padded(q, k, v, padding, scale), None


def _padded(q: Tensor, k: Tensor, v: Tensor, padding: _Padding, scale: float) -> Tensor:
    """Leave the padding out through a table of one-token pages. A padding query gives 0."""
    batch, rows, _, _ = q.shape
    k, v, first_pages = _token_pages(k, v)
    packed = q.flatten(0, 1)
    out = paged_attention(
        packed if padding.queries is None else packed.index_select(0, padding.queries),
        k,
        v,
        cu_seqlens_q=torch.arange(0, (batch + 1) * rows, rows, dtype=torch.int32, device=q.device),
        max_seqlen_q=rows,
        cache_seqlens=padding.key_counts,
        page_table=padding.keys + first_pages[:, None],
        seqused_q=padding.query_counts,
        softmax_scale=scale,
        causal=padding.causal,
    )
    if padding.queries is not None:
        out = torch.empty_like(out).index_copy_(0, padding.queries, out)
    return out.view(q.shape)


def _token_pages(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[b, t, Hkv, D] as pages of one token, and each sequence's first page. A KV cache is not copied."""
    batch, length, heads, width = k.shape
    head_major = all(x.transpose(1, 2).is_contiguous() for x in (k, v))
    step = heads * length if head_major else length
    if head_major:
        # Page p starts at row p of the cache seen as [b * Hkv * t, D], and its heads are t rows apart.
        shape = ((batch - 1) * step + length, 1, heads, width)
        k, v = (x.as_strided(shape, (width, width, length * width, 1)) for x in (k, v))
    else:
        k, v = (x.contiguous().view(-1, 1, heads, width) for x in (k, v))
    return k, v, torch.arange(0, batch * step, step, dtype=torch.int32, device=k.device)
