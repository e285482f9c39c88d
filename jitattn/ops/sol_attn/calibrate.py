"""A head's error and density: Sol-Attn's definition on sampled queries, at every threshold at once."""

from __future__ import annotations

import math
from itertools import product

import torch
from torch import Tensor

from jitattn.ops._shared import arguments
from jitattn.ops.sol_attn import checks, reference
from jitattn.ops.sol_attn.calibration import ORDERS
from jitattn.ops.sol_attn.call import Call, blocks
from jitattn.ops.sol_attn.config import BLOCK
from jitattn.ops.sol_attn.curves import TRIED_TAUS, Curves, refined
from jitattn.ops.sol_attn_order.api import sol_attn_order

_TINY = torch.finfo(torch.float32).tiny
_LEAST_ROWS, _LEAST_SCORES = 128, 2**20  # of a head, by default: short inputs can afford more rows
_SCORES_AT_ONCE = 2**25  # or as many as take about the memory of q, so that launches do not bind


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
    rows: int | None = None,
) -> Curves:
    """The curves of one call's heads, for `curves.choose`. It waits for the device once, at its end."""
    sink = (sink_tokens, sink_start, dense_sink_queries)
    call = checks.checked(Call(q, k, v, scale, 1.0, thresh_type, 1, *sink, False, "16bit", False, None, None))
    (batch, queries, heads, _), (_, keys, kv_heads, _), device = q.shape, k.shape, q.device
    if not q.numel():
        raise ValueError(f"q must not be empty, got shape {list(q.shape)}")
    rows = max(_LEAST_ROWS, _LEAST_SCORES // keys) if rows is None else arguments.at_least("rows", rows, 1)
    sample = _spread(min(rows, queries), queries).to(device)
    content = sol_attn_order(q, k, sink_tokens=sink_tokens, sink_start=sink_start)
    orders = (torch.arange(keys, device=device, dtype=torch.int32).expand_as(content), content)
    trial = _Trial(call, sample)
    sums = torch.zeros(4, heads, len(ORDERS), len(TRIED_TAUS), device=device, dtype=torch.float64)
    step = max(1, max(_SCORES_AT_ONCE, q[0].numel() // 6) // (len(sample) * keys))
    with torch.autocast(device.type, enabled=False):
        for b, first, which in product(range(batch), range(0, heads, step), range(len(ORDERS))):
            some = slice(first, first + step)
            sums[:, some, which] += trial.sums(b, some, orders[which][b])
    distance, norm, exact_share, weight = sums.cpu()
    squared_error = distance / norm.clamp(min=_TINY**2)
    if not squared_error.isfinite().all():
        head = squared_error.isfinite().logical_not().nonzero()[0, 0]
        raise ValueError(f"q, k and v must be finite, but the attention of head {head} is not")
    return Curves(refined(squared_error), refined(exact_share / weight), kv_heads)


def _spread(count: int, tokens: int) -> Tensor:
    """A token from each of `count` equal runs, at offsets that no frame's width is in step with."""
    edges = torch.arange(count + 1, device="cpu") * tokens // count
    offsets = torch.arange(1, count + 1, device="cpu", dtype=torch.float64) * (math.sqrt(5) - 1) / 2 % 1
    return edges[:-1] + (offsets * edges.diff()).long()


class _Trial:
    """A tensor's axes are some of: sampled rows, heads, thresholds, blocks, a block's tokens, channels."""

    def __init__(self, call: Call, sample: Tensor) -> None:
        assert call.scale is not None
        self.call, self.sample, self.scale = call, sample, call.scale
        self.q, self.k, self.v = map(_viewable_as_words, call[:3])
        self.forced = reference.forced_blocks(call.layout(), sample.device)
        self.taus = torch.tensor(TRIED_TAUS, device=sample.device)[:, None]
        self.query_lengths, self.key_lengths = (reference.block_lengths(x[0]) for x in call[:2])
        self.dtype = torch.bfloat16 if sample.is_cuda else torch.float32  # whichever multiplies fast

    def sums(self, batch: int, heads: slice, order: Tensor) -> Tensor:
        """Over the rows: the squares of the error and of the dense output, weighted density, and weight."""
        q, k, v, count = self.q[batch], self.k[batch], self.v[batch], len(self.key_lengths)
        head = torch.arange(q.shape[1], device=q.device)[heads]
        kv_head = head // (q.shape[1] // k.shape[1])
        order, earlier = order[kv_head].long(), len(k) - len(q)
        block, q_mean = self._query_blocks(q, order[:, earlier:] - earlier, head)

        # The blocks' means follow the keys, as more blocks, so that one softmax weighs both.
        keys = _gathered(k, order, kv_head, count + blocks(count))
        k_mean = _means(keys, self.key_lengths).to(k.dtype)
        keys[:, count:].flatten(1, 2)[:, :count] = k_mean
        centre = k_mean.mean(1, keepdim=True, dtype=torch.float32)
        margins = self._margins(q_mean, k_mean - centre).masked_fill_(self.forced[block], torch.inf)
        # The softmax ignores the centre, and bf16 scores have no bits to spare for it.
        keys = keys.to(self.dtype).flatten(1, 2).sub_(centre.to(self.dtype))
        weights = self._weights(q[self.sample, heads].to(self.dtype), keys)
        del keys
        values = _gathered(v, order, kv_head, count + blocks(count)).to(self.dtype)
        out, density = self._outputs(weights, values, margins)

        size = out[:, :, :1].abs().amax(3, keepdim=True).clamp_(min=_TINY)  # or squares might leave fp32
        dense = out.div_(size)[:, :, :1].clone()
        norms = (torch.linalg.vector_norm(x, dim=3) for x in (out.sub_(dense), dense))
        squares = ((x.double() * size[..., 0]).square() for x in norms)
        weight = 1 / self.query_lengths[block, None]  # so that a short block counts as much as any
        return torch.stack(torch.broadcast_tensors(*squares, density * weight, weight)).sum(1)

    def _query_blocks(self, q: Tensor, order: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
        """The block that each sampled row falls in, and its mean."""
        places = torch.arange(len(q), device=q.device).expand_as(order)
        block = torch.empty_like(order).scatter_(1, order, places)[:, self.sample] // BLOCK
        means = _means(_gathered(q, order, head, len(self.query_lengths)), self.query_lengths)
        return block.T, means.take_along_dim(block[..., None], 1)

    def _margins(self, q_mean: Tensor, k_mean: Tensor) -> Tensor:
        """Each block's score, in standard deviations. The keys' means are centred."""
        q_mean = q_mean * (self.scale * math.log2(math.e))
        scores = q_mean @ k_mean.mT
        if self.call.thresh_type == "exact":
            variance = scores.square().mean(2, keepdim=True)
        else:
            variance = q_mean.square() @ k_mean.square().mean(1)[..., None]
        return (scores * (variance + 1e-6).rsqrt()).transpose(0, 1).contiguous()

    def _weights(self, rows: Tensor, keys: Tensor) -> Tensor:
        count, scores = len(self.key_lengths), keys.new_empty(len(rows), *keys.shape[:2])
        scores.transpose(0, 1).baddbmm_(rows.transpose(0, 1), keys.mT, beta=0, alpha=self.scale)
        scores[..., self.k.shape[1] : count * BLOCK] = scores[..., count * BLOCK + count :] = -torch.inf
        return scores.softmax(2).unflatten(2, (-1, BLOCK))

    def _outputs(self, weights: Tensor, values: Tensor, margins: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's output and density at each threshold."""
        count, parts = margins.shape[2], values.new_empty(*weights.shape[:3], values.shape[3])
        by_block, parts_by_block = (x.flatten(1, 2).transpose(0, 1) for x in (weights, parts))
        torch.bmm(by_block, values.flatten(0, 1), out=parts_by_block)
        exact = values.new_empty(*margins.shape[:2], len(self.taus), count)
        torch.gt(margins[:, :, None], self.taus, out=exact)
        numerator = (exact @ parts[:, :, :count]).float()
        masses = weights.flatten(0, 2) @ weights.new_ones(BLOCK)  # a sum over so few is far slower
        denominator = (exact @ masses.view(weights.shape[:3])[:, :, :count, None]).float()
        density = exact.sum(3, dtype=torch.float32) / count

        stand_ins = weights[:, :, None, count:].flatten(3)[..., :count] * self.key_lengths
        stand_ins = torch.addcmul(stand_ins, exact, stand_ins, value=-1, out=exact)
        numerator += torch.einsum(
            "rhtb,hbd->rhtd", stand_ins, _means(values, self.key_lengths).to(self.dtype)
        )
        denominator += stand_ins.sum(3, keepdim=True, dtype=torch.float32)
        return numerator.div_(denominator.clamp_(min=_TINY)), density


def _viewable_as_words(x: Tensor) -> Tensor:
    x = arguments.aligned_rows(x)
    return x.as_strided(x.shape, [step * (size > 1) for size, step in zip(x.shape, x.stride(), strict=True)])


def _gathered(x: Tensor, order: Tensor, head: Tensor, count: int) -> Tensor:
    """Some heads of [T, H, D], each in its order, as [heads, count, 64, D] that zeros pad."""
    order = torch.nn.functional.pad(order, (0, count * BLOCK - len(x)))
    rows = x.view(torch.int64)[order, head[:, None]].view(x.dtype)  # indexing costs the same at any width
    rows[:, len(x) :] = 0
    return rows.unflatten(1, (count, BLOCK))


def _means(x: Tensor, lengths: Tensor) -> Tensor:
    return x[:, : len(lengths)].sum(2, dtype=torch.float32) / lengths[:, None]
