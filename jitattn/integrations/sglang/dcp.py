"""Decode context parallelism. Slot `s` of a batch is row `s // ranks` on rank `s % ranks`."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.layers.dcp.comm import cp_lse_ag_out_rs_mha
from sglang.srt.layers.dcp.layout import get_dcp_lens
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

import jitattn


def ranks() -> int:
    return int(get_parallel().attn_dcp_size)


def splits_heads(config: Any, layers: list[Any]) -> bool:
    """Whether a group's ranks compute different KV heads, so that none has the others' share of its own."""
    shared = ranks() > 1 and config.attention_arch.name != "MLA"
    heads = shared and config.get_num_kv_heads(get_parallel().attn_tp_size, ranks())
    return shared and any(x.tp_k_head_num != heads for x in layers)


def share(lengths: Tensor) -> Any:
    return get_dcp_lens(lengths, ranks(), get_parallel().attn_dcp_rank)


def rows(slots: Tensor) -> Tensor:
    """Other ranks' tokens go to row 0, which SGLang keeps for padding."""
    return slots.where(slots % ranks() == get_parallel().attn_dcp_rank, 0) // ranks()


def over_shares(attend: Any, q: Tensor) -> Any:
    """Each rank attends for all the group's heads. This gives the merged result and LSE of its own."""
    group = get_parallel().dcp_group
    out, lse = attend(group.all_gather(q.contiguous(), dim=1), return_lse=True)
    out, lse = cp_lse_ag_out_rs_mha(out.float(), lse.T, group, return_lse=True)
    return out.to(q.dtype), lse.T


def with_new_keys(attend: Any, q: Tensor, k: Tensor, v: Tensor, old: Any) -> Tensor:
    """Merges `old` with the step's own keys, of which every rank has all."""
    heads, rank = k.shape[1], get_parallel().attn_dcp_rank
    own = slice(rank * heads // ranks(), -(-(rank + 1) * heads // ranks()))
    new = attend(q, None, None, k[:, own], v[:, own], causal=True, return_lse=True)
    return jitattn.combine_splits(*map(torch.stack, zip(old, new, strict=True)))[0]
