"""`paged_attention` and `varlen_attention`: variable-length batches, with a paged KV cache and without."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jitattn.ops._shared import lazy
from jitattn.ops.paged_attention.call import Call

if TYPE_CHECKING:
    from torch import Tensor

lazy.expect("paged_attention")


def paged_attention(
    q: Tensor,
    k_cache: Tensor | None,
    v_cache: Tensor | None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    *,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    cache_seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    seqused_q: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    causal_block_size: int = 1,
    prefix_lens: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    spans: Tensor | None = None,
    tree_mask: Tensor | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention of R packed requests: `out` [T, Hq, D], and with `return_lse` the natural-log LSE [Hq, T].

    q: [T, Hq, D], bf16 or fp16; D is a multiple of 8 up to 256, or 512. Request r owns rows
        cu_seqlens_q[r] to [r + 1].
    k_cache, v_cache: [pages, page size, Hkv, D] in q's dtype or float8_e4m3fn, or None. They are only read.
    k_new, v_new: [T, Hkv, D], packed like q; they follow the request's `cache_seqlens` cached keys.
        Where D is 192, the values, and so `out`, may have 128 columns.
    max_seqlen_q: the most query tokens of a request. It only chooses the kernel.
    page_table: int32 [R, pages]; with None, request r owns page r.
    seqused_q: int32 [R], the live rows of each request. Dead rows and rows with no keys give 0 and -inf.
    causal: queries are the last positions of their request, and see up to the end of their own block of
        `causal_block_size` positions; those within `prefix_lens` see all of that prefix.
    window_size: (left, right). The query at p sees only keys from p - left to p + right; -1 is no bound.
    spans: int32 [T, 2], the first and last position of each query's image, or -1 outside one. The query
        sees all of it, whatever `causal` and the window say. A first of -1 keeps the window's left bound.
    tree_mask: int64 [T]. Where bit j is clear, the query does not see the key of its request's j-th query.
    softcap: above 0, a scaled score s becomes softcap * tanh(s / softcap).
    sinks: bf16, fp16 or fp32 [Hq], one more logit in each row's softmax, with no value. The LSE includes it.
    k_descale, v_descale: fp32, broadcastable to [R, Hkv]. They multiply the codes of an FP8 cache.
    num_splits: how many pieces the keys are cut into, at most 256; 0 lets the GPU choose for each request.
    batch_invariant: a row's bits depend neither on the other requests nor on how its prompt was chunked.
    """
    call = Call(
        q,
        k_cache,
        v_cache,
        k_new,
        v_new,
        cu_seqlens_q,
        max_seqlen_q,
        cache_seqlens,
        page_table,
        seqused_q,
        softmax_scale,
        causal,
        causal_block_size,
        prefix_lens,
        num_splits,
        out,
        return_lse,
        window_size,
        softcap,
        sinks,
        k_descale,
        v_descale,
        batch_invariant,
        spans,
        tree_mask,
    )
    return attend(call)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    spans: Tensor | None = None,
    tree_mask: Tensor | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention of R packed sequences: `out` [T, Hq, Dv], and with `return_lse` the LSE [Hq, T].

    q: [T, Hq, D]; k: [Tk, Hkv, D]; v: [Tk, Hkv, Dv]. Dv is D, or 128 where D is 192.
    cu_seqlens_q, cu_seqlens_k: int32 [R + 1], where each sequence's queries and keys start.
    max_seqlen_q, max_seqlen_k: the longest of each. They only choose the kernel and its workspace.

    A sequence's queries are its last positions. The keywords mean what they do for `paged_attention`.
    """
    call = Call(
        q,
        None,
        None,
        k,
        v,
        cu_seqlens_q,
        max_seqlen_q,
        softmax_scale=softmax_scale,
        causal=causal,
        out=out,
        return_lse=return_lse,
        window_size=window_size,
        softcap=softcap,
        sinks=sinks,
        batch_invariant=batch_invariant,
        spans=spans,
        tree_mask=tree_mask,
        varlen=True,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_k=max_seqlen_k,
    )
    return attend(call)


def attend(call: Call) -> Any:
    """Not public: the layer's masks come in here."""
    results = lazy.paged_attention.run(call)
    return results if call.return_lse else results[0]
