"""Sol-Attn, one head and a bounded number of query blocks at a time, so that real lengths fit."""

import math
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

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
    """For one head, [N, N]: how far each block's score is above its threshold, in standard deviations."""
    queries = block_means(q).double() * (scale * math.log2(math.e))
    keys = block_means(k).to(k.dtype).double()
    centred = keys - keys.mean(0)
    covariance = centred.T @ centred / len(keys)
    if not exact_threshold:
        covariance = covariance.diag().diag()
    deviation = (((queries @ covariance) * queries).sum(1, keepdim=True) + 1e-6).sqrt()
    return queries @ centred.T / deviation - tau


def forced_blocks(blocks: int, sink_start: int, sink_stop: int, dense: bool, device: torch.device) -> Tensor:
    """[N, N]: the blocks that are exact whatever their score."""
    index = torch.arange(blocks, device=device)
    sink = (index >= sink_start) & (index < sink_stop)
    return ((index[:, None] - index).abs() <= 1) | sink | (sink[:, None] & dense)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    exact: Tensor,
    scale: float,
    rescore: Callable[[slice, Tensor], None] = lambda rows, scores: None,
) -> Tensor:
    """One head's fp32 output [T, D], given its route. `rescore` may edit query blocks' scores of tokens."""
    tokens, lengths = len(q), block_lengths(q)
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
    return torch.cat(chunks).flatten(0, 1)[:tokens]


def _rounded_sums(v: Tensor) -> Tensor:
    """Block sums at the precision of v's dtype. The power of two keeps them inside fp16's range."""
    return (in_blocks(v).sum(1) / BLOCK).to(v.dtype).float() * BLOCK


def sol_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    tau: float,
    exact_threshold: bool,
    sink_start: int,
    sink_stop: int,
    dense_sink_queries: bool,
    attend: Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor] = attend,
) -> tuple[Tensor, Tensor]:
    """The fp32 output, and the number of exact blocks [B, H]. The sink is given in blocks."""
    batch, tokens, heads, _ = q.shape
    out = q.new_empty(q.shape, dtype=torch.float32)
    counts = q.new_empty((batch, heads), dtype=torch.int64)
    forced = forced_blocks(-(-tokens // BLOCK), sink_start, sink_stop, dense_sink_queries, q.device)
    with torch.autocast(q.device.type, enabled=False):
        for b, h in product(range(batch), range(heads)):
            exact = (margins(q[b, :, h], k[b, :, h], scale, tau, exact_threshold) > 0) | forced
            out[b, :, h] = attend(q[b, :, h], k[b, :, h], v[b, :, h], exact, scale)
            counts[b, h] = exact.sum()
    return out, counts
