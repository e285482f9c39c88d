"""`attention`: contiguous sequences of one length, as a front end of `paged_attention`."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from jitattn.ops._shared import arguments
from jitattn.ops.paged_attention.api import paged_attention

if TYPE_CHECKING:
    from torch import Tensor


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = True, attn_score_scaling_factor: float = 1.0
) -> Tensor:
    """Attention of q [b, s, Hq, D] over k and v, [t, Hkv, D] or [b, t, Hkv, D]. Returns [b, s, Hq * D].

    The scale is `attn_score_scaling_factor / sqrt(D)`. With `causal`, query i sees key j <= i + t - s, and
    gives 0 if there is none. Where the dtype, D or the device has no kernel, PyTorch computes the same
    function, with one RuntimeWarning for each cause.
    """
    import jitattn.ops.paged_attention.fallback as fallback

    _check(q, k, v)
    batch, rows, heads, head_dim = q.shape
    scale = arguments.real("attn_score_scaling_factor", attn_score_scaling_factor) * head_dim**-0.5
    if not q.numel() or not k.numel():
        return q.new_zeros((batch, rows, heads * head_dim))
    causes = fallback.missing_kernel(q.device, q.dtype, operator.index(head_dim))
    if not causes:
        return one_page_each(q, k, v, causal, scale).flatten(2)

    from jitattn.ops.paged_attention import reference

    for cause in causes:
        fallback.warn_once("plain PyTorch", cause)
    k, v = (x.expand(batch, -1, -1, -1) for x in (k, v))
    return reference.attention(q, k, v, causal, scale).flatten(2)


def one_page_each(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    """[b, s, Hq, D] from `paged_attention`, where each request's keys are one page."""
    import torch

    batch, rows, _, _ = q.shape
    table = None
    if k.dim() == 3:
        k, v, table = k[None], v[None], q.new_zeros((batch, 1), dtype=torch.int32)
    # A traced tensor has no address whose alignment could be checked.
    k, v = (x.contiguous() if torch.compiler.is_compiling() else arguments.aligned_rows(x) for x in (k, v))
    out = paged_attention(
        q.flatten(0, 1),
        k,
        v,
        cu_seqlens_q=torch.arange(0, (batch + 1) * rows, rows, dtype=torch.int32, device=q.device),
        max_seqlen_q=rows,
        cache_seqlens=q.new_full((batch,), k.shape[1], dtype=torch.int32),
        page_table=table,
        softmax_scale=scale,
        causal=causal,
    )
    return out.view(q.shape)


def _check(q: Tensor, k: Tensor, v: Tensor) -> None:
    arguments.check_tensors(q=q, k=k, v=v)
    arguments.check_rank("q", q, "[b, s, Hq, D]")
    batch, _, heads, head_dim = q.shape
    if not q.is_floating_point():
        raise TypeError(f"q must have a floating-point dtype, got {q.dtype}")
    if not head_dim:
        raise ValueError(f"q must have a head dimension of 1 or more, got {list(q.shape)}")
    if k.dim() not in (3, 4) or k.shape[-1] != head_dim or (k.dim() == 4 and k.shape[0] != batch):
        raise ValueError(
            f"k must have shape [t, Hkv, D] or [b, t, Hkv, D] with b = {batch} and D = {head_dim}, "
            f"got {list(k.shape)}"
        )
    if not k.shape[-2] or heads % k.shape[-2]:
        raise ValueError(f"q's {heads} heads are not a multiple of k's {k.shape[-2]}")
    if v.shape != k.shape:
        raise ValueError(f"v must have k's shape {list(k.shape)}, got {list(v.shape)}")
    for name, tensor in (("k", k), ("v", v)):
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} must have q's dtype {q.dtype}, got {tensor.dtype}")
