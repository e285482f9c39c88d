"""The arguments of one call, in the form that `paged_attention`, `varlen_attention` and the layer share."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from jitattn.ops._shared.fields import Rows, Written, WrittenRows


UNBOUNDED = 2**30  # a position, or a distance, past every key
SINK_DTYPES = ("fp32", "bf16", "fp16")  # as the kernels number them


class Call(NamedTuple):
    """Down to `tree_mask`, these are `paged_attention`'s."""

    q: Rows
    k_cache: Rows | None
    v_cache: Rows | None
    k_new: Rows | None
    v_new: Rows | None
    cu_seqlens_q: Tensor
    max_seqlen_q: int
    cache_seqlens: Tensor | None = None
    page_table: Tensor | None = None
    seqused_q: Tensor | None = None
    softmax_scale: float | None = None
    causal: bool = False
    causal_block_size: int = 1
    prefix_lens: Tensor | None = None
    num_splits: int = 0
    out: WrittenRows | None = None
    return_lse: bool = False
    window_size: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    sinks: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    batch_invariant: bool = False
    spans: Tensor | None = None
    tree_mask: Tensor | None = None

    # `varlen_attention`: request r's keys are rows cu_seqlens_k[r] to [r + 1] of `k_new`.
    varlen: bool = False
    cu_seqlens_k: Tensor | None = None
    max_seqlen_k: int = 0

    # The layer's masks. Each tensor is int32 [R], and positions are absolute.
    padded_prefix_lens: Tensor | None = None  # a causal query from the prefix's end up to this sees below it
    token_causal: Tensor | None = None  # not 0: the request's causal block size is 1
    hole_starts: Tensor | None = None  # the cached keys from here up to `hole_stops` are hidden
    hole_stops: Tensor | None = None
    masks_pages: bool = False  # a table entry outside the cache hides its page

    lse: Written | None = None  # contiguous; only a traced graph gives it
