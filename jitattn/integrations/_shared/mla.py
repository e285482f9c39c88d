"""The calls of MLA over a latent cache, with queries packed by token as both engines have them."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from jitattn.ops.mla.api import flash_mla_sparse_fwd, flash_mla_with_kvcache

_NO_SCHEDULE = (torch.empty(0, device="cpu"),) * 2  # FlashMLA's metadata, which the kernels never read


def attend_dense(
    q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: float, descales: Any, invariant: bool
) -> tuple[Tensor, Tensor]:
    """Causal, for q [T, H, 576] with as many tokens for each request, over a cache [pages, S, 1, 576].

    The LSE is [requests, H, tokens of each].
    """
    call = (q.unflatten(0, (len(lengths), -1)), cache, table, lengths, 512, *_NO_SCHEDULE, scale, True)
    out, lse = flash_mla_with_kvcache(*call, *descales, batch_invariant=invariant)
    return out.flatten(0, 1), lse


def attend_ragged(
    query_lens: list[int], q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, *options: Any
) -> Tensor:
    """`attend_dense` for each run of requests with one length of query. Rows after the last give 0."""
    parts, request, row = [], 0, 0
    for tokens, run in groupby(query_lens):
        requests = slice(request, request := request + len(list(run)))
        rows = slice(row, row := row + tokens * (requests.stop - requests.start))
        if tokens:
            parts.append(attend_dense(q[rows], cache, table[requests], lengths[requests], *options)[0])
    if row < len(q):
        dtype = torch.bfloat16 if q.element_size() == 1 else q.dtype
        parts.append(q.new_zeros(len(q) - row, q.shape[1], 512, dtype=dtype))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def attend_sparse(
    q: Tensor, rows: Tensor, indices: Tensor, lengths: Any, scale: float, sink: Any = None, *, invariant: bool
) -> tuple[Tensor, Tensor]:
    """q [T, H, d] over the `rows` of a bf16 cache [N, d] or a quantised one that `indices` select.

    The LSE is [T, H].
    """
    options = {"attn_sink": sink, "topk_length": lengths, "batch_invariant": invariant}
    if rows.element_size() == 2:
        out, _, lse = flash_mla_sparse_fwd(
            q, rows[:, None], indices[:, None], scale, use_legacy=False, **options
        )
        return out, lse
    call = (q[:, None], rows[:, None, None], None, None, 512, *_NO_SCHEDULE, scale)
    out, lse = flash_mla_with_kvcache(*call, is_fp8_kvcache=True, indices=indices[:, None], **options)
    return out[:, 0], lse[..., 0]


def in_order(positions: Tensor) -> Tensor:
    """An indexer lists its choice in the order that its threads finish. This puts the -1s last."""
    return positions.sort(descending=True).values
