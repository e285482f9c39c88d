"""MLA, one request at a time."""

import math
from itertools import product

import torch
from torch import Tensor

from jitattn.ops.mla.caches import Layout
from jitattn.ops.mla.call import Decode, SparseDecode, SparsePrefill
from jitattn.ops.mla.checks import format_of, row_entries
from jitattn.ops.mla.config import VALUE_DIM


def serve_decode(call: Decode) -> tuple[Tensor, Tensor]:
    assert call.softmax_scale is not None
    keys = (call.k_cache, call.block_table, call.cache_seqlens)
    return dense_decode(call.q, *keys, call.softmax_scale, call.causal, call.descale_q, call.descale_k)


def serve_sparse_decode(call: SparseDecode) -> tuple[Tensor, Tensor]:
    assert call.softmax_scale is not None
    return sparse_decode(
        call.q, call.pools(), call.softmax_scale, call.attn_sink, call.kv_format, call.interleaved
    )


def serve_sparse_prefill(call: SparsePrefill) -> tuple[Tensor, Tensor, Tensor]:
    out, top, lse = sparse_prefill(
        call.q, call.kv, call.indices, call.sm_scale, call.attn_sink, call.topk_length, call.batch_invariant
    )
    return out, top * math.log2(math.e), lse * math.log2(math.e)


def attend(q: Tensor, keys: Tensor, visible: Tensor, scale: float, sink: Tensor | None) -> tuple[Tensor, ...]:
    """q [..., rows, d] on keys [..., n, d], in fp32: the output, the LSE and the largest logit.

    `visible` broadcasts to [..., rows, n]. Keys that no row sees may hold NaN.
    """
    keys = keys.float().masked_fill(~visible.any(-2)[..., None], 0)
    with torch.autocast(q.device.type, enabled=False):
        logits = (q.float() @ keys.mT * scale).masked_fill(~visible, -torch.inf)
        out = logits.softmax(-1) @ keys[..., :VALUE_DIM]
    lse = logits.logsumexp(-1)
    if sink is not None:
        out *= torch.sigmoid(lse - sink)[..., None]
    empty = lse == -torch.inf
    return out.masked_fill(empty[..., None], 0), lse.masked_fill(empty, torch.inf), logits.amax(-1)


def dense_decode(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    scale: float,
    causal: bool,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The fp32 output [b, s_q, h_q, 512] and LSE [b, h_q, s_q]."""
    batch, tokens, heads, _ = q.shape
    _, page_size, kv_heads, _ = k_cache.shape
    out = q.new_zeros((batch, tokens, heads, VALUE_DIM), dtype=torch.float32)
    lse = out.new_full((batch, heads, tokens), torch.inf)
    ones = out.new_ones(batch)
    descale_q, descale_k = (ones if x is None else x.flatten().expand(batch) for x in (descale_q, descale_k))
    for b, length in enumerate(cache_seqlens.tolist()):
        if length <= 0:
            continue
        if length > page_size * row_entries(block_table):
            out[b] = lse[b] = torch.nan
            continue
        # The table may be a narrow view of a wider one.
        pages = block_table[b].as_strided((-(-length // page_size),), block_table.stride()[1:])
        keys = k_cache[pages.long()].flatten(0, 1)[:length].float().transpose(0, 1) * descale_k[b]
        queries = q[b].float().unflatten(1, (kv_heads, -1)) * descale_q[b]
        for token in range(tokens):
            seen = length - causal * (tokens - 1 - token)
            if seen <= 0:
                continue
            # Only its own keys, since the sizes of a product decide its bits.
            visible = q.new_ones((1, seen), dtype=torch.bool)
            result, total, _ = attend(queries[token], keys[:, :seen].contiguous(), visible, scale, None)
            out[b, token], lse[b, :, token] = result.flatten(0, 1), total.flatten()
    return out, lse


def _selection(indices: Tensor, count: int, length: Tensor | None) -> tuple[Tensor, Tensor]:
    """Indices that are safe to follow, and which of them count."""
    valid = (indices >= 0) & (indices < count)
    if length is not None:
        valid &= torch.arange(indices.shape[-1], device=indices.device) < length
    return indices.masked_fill(~valid, 0).long(), valid


def sparse_decode(
    q: Tensor,
    pools: list[tuple[Tensor, Tensor, Tensor | None]],
    scale: float,
    sink: Tensor | None,
    kv_format: str | None = None,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """As `dense_decode`. Each pool is a quantised cache, its indices and its top-k lengths."""
    batch, tokens, heads, _ = q.shape
    out = q.new_empty((batch, tokens, heads, VALUE_DIM), dtype=torch.float32)
    lse = out.new_empty((batch, heads, tokens))
    for b, token in product(range(batch), range(tokens)):
        keys, visible = [], []
        for cache, indices, lengths in pools:
            safe, valid = _selection(
                indices[b, token], len(cache) * cache.shape[1], None if lengths is None else lengths[b]
            )
            keys.append(Layout(format_of(cache, kv_format), interleaved).read(cache, safe))
            visible.append(valid)
        out[b, token], lse[b, :, token], _ = attend(
            q[b, token], torch.cat(keys), torch.cat(visible)[None], scale, sink
        )
    return out, lse


def sparse_prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    sink: Tensor | None,
    lengths: Tensor | None,
    singly: bool = False,
) -> tuple[Tensor, ...]:
    """The fp32 output, and the largest logits and the LSE in natural units."""
    safe, valid = _selection(indices[:, 0], len(kv), None if lengths is None else lengths[:, None])
    step = 1 if singly else max(1, 2**16 // indices.shape[-1])
    chunks = [
        attend(queries, kv[rows, 0], visible[:, None], scale, sink)
        for queries, rows, visible in zip(q.split(step), safe.split(step), valid.split(step), strict=True)
    ]
    out, lse, top = (torch.cat(parts) for parts in zip(*chunks, strict=True))
    return out, top, lse
