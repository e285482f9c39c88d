"""Comparing whole results on the device, where a workload's own check looks only at a sample of rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_CHUNK_ROWS = 1 << 16  # converted to fp32 at once


def tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [x for x in result if isinstance(x, Tensor)]


def worst_row_gap(result: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest L2 error of a row, as a share of its norm, which counts as at least 1/32 of the mean."""
    gaps = []
    for pair in zip(result, expected, strict=True):
        errors, norms = [], []
        for x, y in zip(*(each.reshape(-1, each.shape[-1]).split(_CHUNK_ROWS) for each in pair), strict=True):
            shared = y.isinf() & (x == y)  # the LSE of a row that sees no key
            x, y = (each.float().masked_fill(shared, 0) for each in (x, y))
            errors.append((x - y).norm(dim=1))
            norms.append(y.norm(dim=1))
        norm = torch.cat(norms)
        gaps.append((torch.cat(errors) / norm.clamp(min=norm.mean() / 32 + 1e-30)).max())
    return torch.stack(gaps).nan_to_num(torch.inf, torch.inf).max().item()


def take_difference(result: Sequence[Tensor], first: Sequence[Tensor]) -> Tensor:
    """Whether any value differs, without a sync. It leaves NaN behind for the call that gets this memory."""
    differs = torch.stack([(x != y).any() for x, y in zip(result, first, strict=True)]).any()
    for x in result:
        x.fill_(torch.nan)
    return differs
