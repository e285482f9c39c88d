"""The arguments of one call of `combine_splits`."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from jitattn.ops._shared.fields import Rows, Written, WrittenRows


class Call(NamedTuple):
    out_partial: Rows
    lse_partial: Tensor
    num_splits: int | None
    counts: Tensor | None  # `num_splits`, where that is a tensor
    out_dtype: torch.dtype | None
    out: WrittenRows | None
    lse: Written | None
