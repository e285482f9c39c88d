"""transformers' attention as calls of paged and varlen attention. Tensors here are [b, tokens, heads, D]."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from jitattn.integrations.transformers.masks import Layout, Padding, Sequences, real_first
from jitattn.ops._shared import arguments
from jitattn.ops.paged_attention import api, fallback
from jitattn.ops.paged_attention.call import Call
from jitattn.ops.paged_attention.config import HEAD_DIMS, MLA_DIMS, USUAL_HEAD_DIMS


@torch.compiler.assume_constant_result
def missing(device: torch.device, dtype: torch.dtype, widths: tuple[int, int]) -> tuple[str, ...]:
    """What keeps the kernels from serving keys and values of these widths; nothing, if they can."""
    # CPU tensors go on to the operators' reference.
    causes = [x for x in fallback.missing_kernel(device, dtype, USUAL_HEAD_DIMS[0]) if x != "device cpu"]
    if widths[0] not in HEAD_DIMS:
        causes.append(f"head dimension {widths[0]}")
    elif widths[0] != widths[1] and widths != MLA_DIMS:
        causes.append(f"keys of {widths[0]} with values of {widths[1]}")
    return tuple(causes)


def attend(q: Tensor, k: Tensor, v: Tensor, layout: Layout, **options: Any) -> Tensor:
    """`options` are the operators' `softmax_scale`, `softcap` and `sinks`."""
    options.update(causal=layout.rule.causal, window_size=layout.rule.window)
    narrow = k.shape[3] != v.shape[3]  # only varlen attention takes those
    if layout.padding is not None:
        out = (_gathered if narrow else _paged)(q, k, v, layout.padding, options)
    elif narrow or layout.sequences is not None:
        sequences = layout.sequences or Sequences(_starts(q), _starts(k), q.shape[1], k.shape[1])
        out = api.varlen_attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *sequences, **options)
    else:
        out = _one_page_each(q, k, v, options)
    return out.view(*q.shape[:3], v.shape[3])


def _starts(x: Tensor) -> Tensor:
    batch, tokens, _, _ = x.shape
    return tokens * torch.arange(batch + 1, dtype=torch.int32, device=x.device)


def _one_page_each(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    # A traced tensor has no address whose alignment could be checked.
    k, v = (x.contiguous() if torch.compiler.is_compiling() else arguments.aligned_rows(x) for x in (k, v))
    lengths = q.new_full((len(q),), k.shape[1], dtype=torch.int32)
    return api.attend(Call(q.flatten(0, 1), k, v, None, None, _starts(q), q.shape[1], lengths, **options))


def _paged(q: Tensor, k: Tensor, v: Tensor, padding: Padding, options: dict[str, Any]) -> Tensor:
    """Leave the padding out through a table of one-token pages."""
    k, v, first_pages = _token_pages(k, v)
    table = padding.keys + first_pages[:, None]
    if padding.in_place:
        table = table.masked_fill(padding.keys < 0, -1)
    packed = q.flatten(0, 1)
    if padding.queries is not None:
        packed = packed.index_select(0, padding.queries)
    lengths = _starts(q), q.shape[1], padding.key_counts, table, padding.query_counts
    out = api.attend(Call(packed, k, v, None, None, *lengths, masks_pages=padding.in_place, **options))
    return out if padding.queries is None else torch.empty_like(out).index_copy_(0, padding.queries, out)


def _token_pages(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[b, t, Hkv, D] as pages of one token, and each sequence's first page. A KV cache is not copied."""
    batch, length, heads, width = k.shape
    head_major = all(x.transpose(1, 2).is_contiguous() for x in (k, v))
    step = heads * length if head_major else length
    if head_major:
        # Page p starts at row p of the cache seen as [b * Hkv * t, D], and its heads are t rows apart.
        shape = ((batch - 1) * step + length, 1, heads, width)
        k, v = (x.as_strided(shape, (width, width, length * width, 1)) for x in (k, v))
    else:
        k, v = (x.contiguous().view(-1, 1, heads, width) for x in (k, v))
    return k, v, torch.arange(0, batch * step, step, dtype=torch.int32, device=k.device)


def _gathered(q: Tensor, k: Tensor, v: Tensor, padding: Padding, options: dict[str, Any]) -> Tensor:
    """Copy the real tokens end to end, with all padding after them."""
    rows, length = q.shape[1], k.shape[1]
    order, key_starts = _end_to_end(padding.key_counts, length)
    keys = order // length, padding.keys.flatten()[order]
    packed, queries, starts = q.flatten(0, 1), None, _starts(q)
    if padding.query_counts is not None:
        queries, starts = _end_to_end(padding.query_counts, rows)
        queries = queries if padding.queries is None else padding.queries[queries]
        packed = packed.index_select(0, queries)
    out = api.varlen_attention(packed, k[keys], v[keys], starts, key_starts, rows, length, **options)
    return out if queries is None else torch.empty_like(out).index_copy_(0, queries, out)


def _end_to_end(counts: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """An order of [b * length] that starts with each row's first `counts`, and where those then start."""
    order = real_first((torch.arange(length, device=counts.device) < counts[:, None]).flatten())
    return order, torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
