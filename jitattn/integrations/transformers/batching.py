"""Continuous batching, behind `generate_batch`, which admits only transformers' own implementations.

A step that only decodes brings the cache and its block table, so paged attention reads the cache in place.
Any other step brings packed keys. Tensors here are [1, heads, tokens, D], as transformers has them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization

import jitattn
from jitattn.integrations.transformers.masks import Layout, Rule, Sequences, sliding

# transformers has both from 5.27. An earlier release keeps its own refusal.
_switch: Any = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
_vet_block_table: Any = getattr(initialization, "ensure_block_table_is_available", None)


def admit() -> None:
    if _switch and _vet_block_table:
        ContinuousBatchingManager.switch_to_cb_friendly_attn = _keep_jitattn
        initialization.ensure_block_table_is_available = _keep_block_table


def _keep_jitattn(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    if model.config._attn_implementation != "jitattn":
        _switch(manager, model, *args, **kwargs)


def _keep_block_table(config: Any, *args: Any, **kwargs: Any) -> None:
    """A sliding layer's cache is a ring, for which transformers makes no table."""
    kinds = set(initialization.group_layers_by_attn_type(config))
    if config._attn_implementation != "jitattn" or kinds != {"full_attention"}:
        _vet_block_table(config, *args, **kwargs)


def layout_of(module: Any, options: dict[str, Any]) -> Layout:
    """Of a step, which has no mask. Its window is the one by which transformers keeps the layer's keys."""
    if not isinstance(options["cu_seq_lens_k"], Tensor):
        raise NotImplementedError(f"{type(module).__name__} does not update the cache of continuous batching")
    window, kinds = getattr(module.config, "sliding_window", 0), getattr(module.config, "layer_types", None)
    slides = bool(window) if kinds is None else kinds[module.layer_idx] == "sliding_attention"
    names = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
    sequences = Sequences(*(options[name] for name in names))
    return Layout(sliding(True, window) if slides else Rule(True), sequences=sequences, plain=not slides)


def _slots(options: dict[str, Any]) -> Tensor:
    """Where each request's new token goes. A row that only pads the step has -1 for its pages."""
    size, last = options["k_cache"].shape[1], (options["cu_seq_lens_k"].diff() - 1).clamp(min=0).long()
    return options["block_table"].gather(1, last[:, None] // size)[:, 0] * size + last % size


def decode(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], **scoring: Any) -> Tensor:
    """Store each request's one new token, and return [1, requests, Hq, D]."""
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    caches = options["k_cache"], options["v_cache"]
    jitattn.store_kv_cache(k, v, *caches, _slots(options))
    return jitattn.paged_attention(
        q,
        *caches,
        cu_seqlens_q=options["cu_seq_lens_q"],
        max_seqlen_q=1,
        cache_seqlens=options["cu_seq_lens_k"].diff(),
        page_table=options["block_table"],
        **scoring,
    )[None]


def unpaged(key: Tensor, value: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """For SDPA: store the new tokens, and return the keys, values and mask with a row for each request."""
    table, size = options["block_table"].long(), options["k_cache"].shape[1]
    slots = _slots(options).clamp(min=0)  # the cache starts with pages that no request owns
    real = torch.arange(table.shape[1] * size, device=table.device) < options["cu_seq_lens_k"].diff()[:, None]

    def rows(cache: Tensor, new: Tensor) -> Tensor:
        cache[slots // size, slots % size] = new[0].transpose(0, 1).to(cache.dtype)
        return cache[table].flatten(1, 2).where(real[..., None, None], 0).transpose(1, 2).to(new.dtype)

    return rows(options["k_cache"], key), rows(options["v_cache"], value), real[:, None, None]
