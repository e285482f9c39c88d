"""The split combine."""

import torch
from torch import Tensor

from jitattn.ops.combine.call import Call


def serve(call: Call) -> tuple[Tensor, Tensor]:
    live = (call.num_splits or 0) if call.counts is None else call.counts
    return combine_splits(call.out_partial, call.lse_partial, live)


def combine_splits(
    out_partial: Tensor, lse_partial: Tensor, num_splits: int | Tensor
) -> tuple[Tensor, Tensor]:
    """The fp32 output [T, H, D] and LSE [H, T]."""
    index = torch.arange(len(out_partial), device=out_partial.device)
    empty = (index[:, None, None] >= num_splits) | (lse_partial == torch.inf)
    scores = lse_partial.masked_fill(empty, -torch.inf)
    out = torch.zeros_like(out_partial[0], dtype=torch.float32)
    for partial, score, weight in zip(out_partial, scores, scores.softmax(0), strict=True):
        term = weight.T[..., None] * partial.float()
        out += term.masked_fill((score == -torch.inf).T[..., None], 0)
    return out, scores.logsumexp(0)
