"""jitattn as an attention implementation of Hugging Face transformers.

Each call goes to the kernels if its mask has a `Layout` and they take its tensors, and otherwise to
transformers' SDPA, with a warning.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from jitattn.integrations.transformers import batching, kernels, masks, models, sdpa
from jitattn.integrations.transformers.masks import Layout, Rule, Sequences
from jitattn.ops.paged_attention import fallback
from jitattn.ops.paged_attention.config import USUAL_HEAD_DIMS

__all__ = ["register"]

# transformers' SDPA ignores these arguments, so it cannot stand in either.
_REFUSED = {
    "sinks": "attention sinks that differ by token",
    "indices": "sparse key selection",
    "block_indices": "sparse key selection",
}
# Served where the layer itself sets or reads them. Elsewhere eager attention would ignore them.
_OF_THE_LAYER = {"softcap", "s_aux"}
# Keywords that are read here, and those that add nothing to the mask.
_KNOWN = {
    "output_attentions",
    "position_bias",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
    "cache_position",
    "position_ids",
    "sliding_window",
    "deterministic",
    "use_cache",
    "return_dict",
    "output_hidden_states",
    "output_router_logits",
    "num_items_in_batch",
}
_transformers_choice = PreTrainedModel.get_correct_attn_implementation


def register() -> None:
    """Make `attn_implementation="jitattn"` available to every model in this process."""
    AttentionInterface.register("jitattn", _forward)
    AttentionMaskInterface.register("jitattn", masks.create)
    # The two registries never see the model, and this is where transformers vets a model's implementation.
    PreTrainedModel.get_correct_attn_implementation = _choose
    batching.admit()


def _choose(self: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
    """Leave a model that would never call `_forward` with its default implementation, and say so."""
    if requested_attention == "jitattn" and models.has_own_attention(type(self)):
        fallback.warn_once("its default implementation", f"the attention layers of {type(self).__name__}")
        requested_attention = None
    return _transformers_choice(self, requested_attention, *args, **kwargs)


def _check_options(module: torch.nn.Module, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is None:
            continue
        if name in _REFUSED:
            raise _refusal(f"{_REFUSED[name]} ({name})")
        if name == "output_attentions" and value:
            raise _refusal(name)
        if name in _KNOWN:
            continue
        passed_on = models.only_passes_on(type(module), name)
        if passed_on if name in _OF_THE_LAYER else not passed_on:
            raise _refusal(f"meaning for the keyword {name} of {type(module).__name__}")


def _refusal(feature: str) -> NotImplementedError:
    return NotImplementedError(f"jitattn has no {feature}: use attn_implementation='eager'")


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
    """The output [b, s, Hq, Dv] of query [b, Hq, s, D] over key [b, Hkv, t, D] and value [b, Hkv, t, Dv]."""
    _check_options(module, options)
    options["dropout"] = dropout
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling

    layout: Layout | None
    if by_keywords := "write_index" in options:
        layout = batching.layout_of(module, options)
    else:
        layout = _find_layout(query, key, attention_mask, causal)
        # With no word of them in the mask, sequences may still be marked as FlashAttention takes them.
        bounds = options.get("cu_seq_lens_q")
        marked = bounds is not None and len(bounds) > len(query) + 1
        if marked and layout is not None and layout.sequences is None:
            layout, by_keywords = _with_sequences(layout, query, key, options), True
    paged = by_keywords and options.get("k_cache") is not None

    causes = _causes(query, key, value, layout, options)
    if not causes and layout is not None:
        sinks = options.get("s_aux")
        if sinks is not None and sinks.dtype != torch.bfloat16:
            sinks = sinks.float()
        scoring = {"softmax_scale": scale, "softcap": options.get("softcap") or 0.0, "sinks": sinks}
        if paged:
            return batching.decode(query, key, value, options, **scoring), None
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        return kernels.attend(q, k, v, layout, **scoring), None

    shape = len(query), query.shape[2], query.shape[1], value.shape[3]
    if paged:
        query, (key, value, attention_mask) = query.transpose(0, 2), batching.unpaged(key, value, options)
    elif by_keywords:
        if layout is None or layout.sequences is None or options.get("position_bias") is not None:
            raise NotImplementedError(
                "jitattn cannot separate these sequences by cu_seq_lens_q alone: pass their position_ids and "
                "use_cache=False, and no attention_mask"
            )
        query, key, value = (x.transpose(0, 1).flatten(1, 2)[None] for x in (query, key, value))
        attention_mask = masks.of_sequences(layout.rule, layout.sequences, query.shape[2], key.shape[2])
    elif layout is None:
        causes.append("a causal mask aligned top-left" if attention_mask is None else "a custom mask")
    out = sdpa.attend(causes, module, query, key, value, attention_mask, causal, scale, options)
    return out.view(shape) if by_keywords else out, None


def _find_layout(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> Layout | None:
    (batch, _, rows, _), length = query.shape, key.shape[2]
    if mask is None:
        return Layout(Rule(causal), plain=True) if not causal or rows <= length else None
    return masks.layout_of(mask) if mask.shape == (batch, 1, rows, length) else None


def _with_sequences(layout: Layout, query: Tensor, key: Tensor, options: dict[str, Any]) -> Layout | None:
    """The layout with the keywords' sequences in place of the batch's rows."""
    if layout.padding is not None or options.get("cu_seq_lens_k") is None or query.shape[2] != key.shape[2]:
        return None
    for_queries, for_keys = (options[f"cu_seq_lens_{x}"].to(query.device, torch.int32) for x in "qk")
    # Like FlashAttention's, these sequences may run on from one row of the batch into the next.
    stated = options.get("max_length_q"), options.get("max_length_k")
    most_queries, most_keys = (x if isinstance(x, int) else len(query) * query.shape[2] for x in stated)
    return Layout(layout.rule, sequences=Sequences(for_queries, for_keys, most_queries, most_keys))


def _causes(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout | None, options: dict[str, Any]
) -> list[str]:
    """What keeps the kernels from serving a call, other than a mask with no layout."""
    widths = operator.index(query.shape[3]), operator.index(value.shape[3])
    causes = list(kernels.missing(query.device, query.dtype, widths))
    if widths[0] != widths[1] and layout is not None and layout.padding and layout.padding.in_place:
        causes.append("narrower values with padding inside a sliding window")
    tracked = (query, key, value, options.get("s_aux"))
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tracked):
        causes.append("gradients, which torch.no_grad() turns off")
    if options["dropout"]:
        causes.append("dropout, which model.eval() turns off")
    if options.get("position_bias") is not None:
        causes.append("a position bias")
    if not query.dtype == key.dtype == value.dtype == options.get("k_cache", key).dtype:
        causes.append("keys or values of another dtype than the queries")
    if key.shape[:3] != value.shape[:3] or len(key) != len(query):
        causes.append("queries, keys and values whose batches or heads do not match")
    if causes or layout is None or options.get("softcap") is not None or options.get("s_aux") is not None:
        return causes
    # A host may have been set up for the usual kernels alone, or for none if its model needed none.
    usual = layout.plain and widths[0] in USUAL_HEAD_DIMS
    if not usual and not fallback.can_load(query.device, query.dtype, widths):
        causes.append(f"head dimension {widths[0]} that it can load or compile")
    return causes
