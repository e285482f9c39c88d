"""`combine_splits`: merge the partial results of split-KV attention."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jitattn.ops._shared import lazy
from jitattn.ops.combine.call import Call

if TYPE_CHECKING:
    import torch
    from torch import Tensor

lazy.expect("combine")


def combine_splits(
    out_partial: Tensor,
    lse_partial: Tensor,
    num_splits: int | Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Merge normalised partial results by their log-sum-exp. Returns `(out [T, H, D], lse [H, T])`.

    out_partial: [S, T, H, D], fp16, bf16 or fp32. S is 1 to 256; D is a multiple of 8, up to 1024.
    lse_partial: [S, H, T], fp32, natural log. A split at -inf or +inf is empty: its partial is ignored.
    num_splits: how many splits are live: None for all, an int, or an int32 tensor of shape [1] or [T]
        on the same device. It is clamped to [0, S]. A row with no weight gives 0 and -inf.
    out_dtype: defaults to that of `out` if it is given, or else of `out_partial`.
    out, lse: tensors to write in place of new ones.
    """
    live: Any = num_splits
    if live is not None and isinstance(live, lazy.torch.Tensor):
        return lazy.combine.run(Call(out_partial, lse_partial, None, live, out_dtype, out, lse))
    return lazy.combine.run(Call(out_partial, lse_partial, live, None, out_dtype, out, lse))
