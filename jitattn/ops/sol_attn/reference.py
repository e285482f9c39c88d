"""Sol-Attn, one head and a bounded number of query blocks at a time, so that real lengths fit."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor

from jitattn.ops.sol_attn.call import Call, Layout
from jitattn.ops.sol_attn.config import BLOCK

SCORES_PER_CHUNK = 2**26  # 256 MiB of fp32


def in_blocks(x: Tensor) -> Tensor:
    """[T, D] as fp32 [N, 64, D], padded with zeros."""
    return torch.nn.functional.pad(x.float(), (0, 0, 0, -len(x) % BLOCK)).unflatten(0, (-1, BLOCK))


def block_lengths(x: Tensor) -> Tensor:
    return (len(x) - torch.arange(0, len(x), BLOCK, device=x.device)).clamp(max=BLOCK)


def block_means(x: Tensor) -> Tensor:
    return in_blocks(x).sum(1) / block_lengths(x)[:, None]


def margins(q: Tensor, k: Tensor, scale: float, tau: float, exact_threshold: bool) -> Tensor:
    """For one head's query and key blocks: how far each score is above its threshold, in deviations."""
    queries = block_means(q).double() * (scale * math.log2(math.e))
    keys = block_means(k).to(k.dtype).double()
    centred = keys - keys.mean(0)
    covariance = centred.T @ centred / len(keys)
    if not exact_threshold:
        covariance = covariance.diag().diag()
    deviation = (((queries @ covariance) * queries).sum(1, keepdim=True) + 1e-6).sqrt()
    return queries @ centred.T / deviation - tau


def forced_blocks(layout: Layout, device: torch.device) -> Tensor:
    """[query blocks, key blocks]: those that are exact whatever their score."""
    row = torch.arange(layout.query_blocks, device=device)[:, None]
    column = torch.arange(layout.key_blocks, device=device)
    sink = (column >= layout.sink_start) & (column < layout.sink_stop)
    dense = (row >= layout.dense_start) & (row < layout.dense_stop)
    return ((row + layout.diagonal - column).abs() <= 1) | sink | dense


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    exact: Tensor,
    scale: float,
    rescore: Callable[[slice, Tensor], None] = lambda rows, scores: None,
) -> Tensor:
    """One head's fp32 output [T, D], given its route. `rescore` may edit query blocks' scores of tokens."""
    tokens, lengths = len(k), block_lengths(k)
    # A block's mean is one more key, whose value is the block's sum and which counts once per token.
    keys = torch.cat([k.float(), block_means(k).to(k.dtype).float()])
    values = torch.cat([v.float(), _rounded_sums(v)])
    counts = torch.cat([lengths.new_ones(tokens), lengths]).float()
    step = max(1, SCORES_PER_CHUNK // (BLOCK * len(keys)))
    queries, chunks = in_blocks(q), []
    for rows in (slice(first, first + step) for first in range(0, len(exact), step)):
        visible = torch.cat([exact[rows].repeat_interleave(BLOCK, 1)[:, :tokens], ~exact[rows]], 1)
        scores = (queries[rows] @ keys.T).mul_(scale)
        rescore(rows, scores[..., :tokens])
        weights = scores.masked_fill_(~visible[:, None], -torch.inf).softmax(-1)
        chunks.append(weights @ values / (weights @ counts[:, None]))
    return torch.cat(chunks).flatten(0, 1)[: len(q)]


def _rounded_sums(v: Tensor) -> Tensor:
    """Block sums at the precision of v's dtype. The power of two keeps them inside fp16's range."""
    return (in_blocks(v).sum(1) / BLOCK).to(v.dtype).float() * BLOCK


def sol_attn(
    call: Call, attend: Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor] = attend
) -> tuple[Tensor, Tensor]:
    """The fp32 output of a checked call, and the share of exact blocks [B, H]."""
    assert call.scale is not None
    (batch, queries, heads, _), (_, keys, kv_heads, _), device = call.q.shape, call.k.shape, call.q.device
    out = call.q.new_zeros(call.q.shape, dtype=torch.float32)
    density = out.new_empty((batch, heads))
    forced = forced_blocks(call.layout(), device)
    taus: Any = [call.tau] * heads if call.head_tau is None else call.head_tau.expand(heads)
    with torch.autocast(device.type, enabled=False):
        for b, h in product(range(batch), range(heads)):
            kv_head = h // (heads // kv_heads)
            rows, columns = _tokens(None if call.order is None else call.order[b, kv_head], queries, keys)
            q, k, v = call.q[b, rows, h], call.k[b, columns, kv_head], call.v[b, columns, kv_head]
            exact = (margins(q, k, call.scale, taus[h], call.thresh_type == "exact") > 0) | forced
            out[b, rows, h] = attend(q, k, v, exact, call.scale)
            density[b, h] = exact.sum() / exact.numel()
    return out, density


def _tokens(order: Tensor | None, queries: int, keys: int) -> tuple[Tensor | slice, Tensor | slice]:
    """The query and the key at each place. As in the kernels, a wrong order stays inside the tensors."""
    if order is None:
        return slice(None), slice(None)
    earlier = keys - queries
    return order[earlier:].long().clamp(earlier, keys - 1) - earlier, order.long().clamp(0, keys - 1)
