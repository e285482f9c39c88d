"""`calibrate_sol_attn`: Sol-Attn's definition on sampled queries, at every threshold at once."""

from __future__ import annotations

import math
from itertools import product

import torch
from torch import Tensor

from jitattn.ops._shared import arguments
from jitattn.ops.sol_attn import checks, reference
from jitattn.ops.sol_attn.calibration import ORDERS, Calibration
from jitattn.ops.sol_attn.call import Call
from jitattn.ops.sol_attn.config import BLOCK
from jitattn.ops.sol_attn.curves import TAUS, Curves, check_budget, choose
from jitattn.ops.sol_attn_order.api import sol_attn_order

ROWS = 256
_SCORES_AT_ONCE = 2**25


def calibrate_sol_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    error: float | None = None,
    density: float | None = None,
    scale: float | None = None,
    thresh_type: str = "diag",
    sink_tokens: int = 0,
    sink_start: int | None = None,
    dense_sink_queries: bool = False,
    rows: int = ROWS,
) -> Calibration:
    """Choose a threshold and an order of the tokens for each head, for `sol_attn(..., calibration=)`.

    error: take the fewest exact blocks that keep within this. It is each head's relative L2 distance from
        dense attention, as a root mean square over the heads.
    density: in its place, take the least error that this share of exact blocks allows.
    rows: how many queries of each head to try.
    The rest are as `sol_attn` takes them. Give it the same ones.
    """
    check_budget(error, density)
    curves = measure(
        q,
        k,
        v,
        scale=scale,
        thresh_type=thresh_type,
        sink_tokens=sink_tokens,
        sink_start=sink_start,
        dense_sink_queries=dense_sink_queries,
        rows=rows,
    )
    return choose([curves], error=error, density=density)[0]


@torch.compiler.disable
@torch.no_grad()
def measure(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    thresh_type: str = "diag",
    sink_tokens: int = 0,
    sink_start: int | None = None,
    dense_sink_queries: bool = False,
    rows: int = ROWS,
) -> Curves:
    """The curves of one call's heads, for `curves.choose`. It waits for the device once, at its end."""
    sink = (sink_tokens, sink_start, dense_sink_queries)
    call = checks.checked(Call(q, k, v, scale, 1.0, thresh_type, 1, *sink, False, "16bit", False, None, None))
    (batch, queries, heads, _), (_, keys, kv_heads, _), device = q.shape, k.shape, q.device
    if not q.numel():
        raise ValueError(f"q must not be empty, got shape {list(q.shape)}")
    sample = _spread(min(arguments.at_least("rows", rows, 1), queries), queries).to(device)
    content = sol_attn_order(q, k, sink_tokens=sink_tokens, sink_start=sink_start)
    orders = (torch.arange(keys, device=device, dtype=torch.int32).expand_as(content), content)
    trial = _Trial(call, sample)
    sums = torch.zeros(4, heads, len(ORDERS), len(TAUS), device=device, dtype=torch.float64)
    step = max(1, _SCORES_AT_ONCE // (len(sample) * keys))
    with torch.autocast(device.type, enabled=False):
        for b, first, which in product(range(batch), range(0, heads, step), range(len(ORDERS))):
            head = torch.arange(first, min(first + step, heads), device=device)
            sums[:, first : first + step, which] += trial.sums(b, head, orders[which][b])
    distance, norm, exact_share, weight = sums.cpu()
    squared_error = distance / norm.clamp(min=torch.finfo(torch.float32).tiny)
    if not squared_error.isfinite().all():
        head = squared_error.isfinite().logical_not().nonzero()[0, 0]
        raise ValueError(f"q, k and v must be finite, but the attention of head {head} is not")
    return Curves(squared_error, exact_share / weight, kv_heads)


def _spread(count: int, tokens: int) -> Tensor:
    """A token from each of `count` equal runs, at offsets that no frame's width is in step with."""
    edges = torch.arange(count + 1, device="cpu") * tokens // count
    offsets = torch.arange(1, count + 1, device="cpu", dtype=torch.float64) * (math.sqrt(5) - 1) / 2 % 1
    return edges[:-1] + (offsets * edges.diff()).long()


class _Trial:
    """A tensor's axes are some of: heads, sampled rows, thresholds, blocks, a block's tokens, channels."""

    def __init__(self, call: Call, sample: Tensor) -> None:
        assert call.scale is not None
        self.call, self.sample, self.scale = call, sample, call.scale
        self.forced = reference.forced_blocks(call.layout(), sample.device)
        self.taus = torch.tensor(TAUS, device=sample.device)
        self.query_lengths = reference.block_lengths(call.q[0])
        self.key_lengths = reference.block_lengths(call.k[0])
        self.dtype = torch.bfloat16 if sample.is_cuda else torch.float32  # whichever multiplies fast

    def sums(self, batch: int, head: Tensor, order: Tensor) -> Tensor:
        """Over the rows: the squares of the error and of the dense output, weighted density, and weight."""
        q, k, v = (x[batch] for x in self.call[:3])
        kv_head = head // (q.shape[1] // k.shape[1])
        order, earlier = order[kv_head].long(), len(k) - len(q)
        query_order = order[:, earlier:] - earlier
        places = torch.arange(len(q), device=q.device).expand_as(query_order)
        block = torch.empty_like(query_order).scatter_(1, query_order, places)[:, self.sample] // BLOCK
        q_mean = _means(_gathered(q, query_order, head), self.query_lengths)
        keys = _gathered(k, order, kv_head)
        k_mean = _means(keys, self.key_lengths).to(k.dtype).float()
        centre = k_mean.mean(1, keepdim=True)  # which the softmax ignores, and bf16 scores have no bits for
        keys, k_mean = (keys.to(self.dtype) - centre[:, None].to(self.dtype)), k_mean - centre
        margins = self._margins(q_mean.take_along_dim(block[..., None], 1), k_mean)
        exact = margins.masked_fill_(self.forced[block], torch.inf)[:, :, None] > self.taus[:, None]

        rows = q[self.sample, head[:, None]].float() * self.scale
        k_mean += centre - centre.to(self.dtype)
        out = self._outputs(rows, keys, k_mean, _gathered(v, order, kv_head).to(self.dtype), exact)
        dense = out[:, :, :1]
        squares = (
            torch.linalg.vector_norm(x, dim=(1, 3), dtype=torch.float64) ** 2 for x in (out - dense, dense)
        )
        weight = 1 / self.query_lengths[block, None]  # so that a short block counts as much as any
        density = exact.sum(3, dtype=torch.float32) / exact.shape[3]
        return torch.stack(torch.broadcast_tensors(*squares, (density * weight).sum(1), weight.sum(1)))

    def _margins(self, q_mean: Tensor, k_mean: Tensor) -> Tensor:
        """Each block's score, in standard deviations. The keys' means are centred."""
        q_mean = q_mean * (self.scale * math.log2(math.e))
        scores = q_mean @ k_mean.mT
        if self.call.thresh_type == "exact":
            variance = scores.square().mean(2, keepdim=True)
        else:
            variance = q_mean.square() @ k_mean.square().mean(1)[..., None]
        return scores * (variance + 1e-6).rsqrt()

    def _outputs(self, rows: Tensor, keys: Tensor, k_mean: Tensor, values: Tensor, exact: Tensor) -> Tensor:
        scores = keys.flatten(1, 2) @ rows.mT.to(self.dtype)
        scores[:, self.call.k.shape[1] :] = -torch.inf
        top = scores.amax(1, keepdim=True)
        weights = scores.sub_(top).exp_().unflatten(1, (-1, BLOCK))
        masses = weights.sum(2, dtype=torch.float32).mT.to(self.dtype)
        parts = weights.mT @ values
        del scores, weights
        parts, taken = parts.transpose(1, 2).contiguous(), exact.to(self.dtype)
        numerator, denominator = (taken @ parts).float(), (taken @ masses[..., None]).float()
        del parts, taken
        # A block's mean scores no more than its best key, but for rounding.
        stand_ins = (rows @ k_mean.mT - top.mT).clamp_(max=0).exp_() * self.key_lengths
        stand_ins = stand_ins.to(self.dtype)[:, :, None].where(~exact, 0)
        v_mean = _means(values, self.key_lengths).to(self.dtype)
        numerator += (stand_ins.flatten(1, 2) @ v_mean).view_as(numerator)
        denominator += stand_ins.sum(3, keepdim=True, dtype=torch.float32)
        return numerator.div_(denominator.clamp_(min=torch.finfo(torch.float32).tiny))


def _gathered(x: Tensor, order: Tensor, head: Tensor) -> Tensor:
    """Some heads of [T, H, D], each in its order, as [heads, N, 64, D] that zeros pad."""
    x = x[order, head[:, None]]
    if padding := -x.shape[1] % BLOCK:
        x = torch.nn.functional.pad(x, (0, 0, 0, padding))
    return x.unflatten(1, (-1, BLOCK))


def _means(blocks: Tensor, lengths: Tensor) -> Tensor:
    return blocks.sum(2, dtype=torch.float32) / lengths[:, None]
