"""Content order in PyTorch, which never waits for the device.

It draws the samples that the kernels draw. Their rounding differs, so the orders are alike, and not equal.
"""

from itertools import product

import torch
from torch import Tensor

from jitattn.ops.sol_attn_order.call import Call, levels
from jitattn.ops.sol_attn_order.config import BLOCK, FEATURES

_BASIS_SAMPLES, _LEAST_RESIDUES = 1024, (0, 1e-4)
_SAMPLES, _SQUARINGS = 128, 4


def serve(call: Call) -> tuple[Tensor]:
    (batch, tokens, heads, _), spans = call.k.shape, call.spans()
    raster = torch.arange(tokens, device=call.k.device)
    order = raster.repeat(batch, heads, 1)
    if not order.numel():
        return (order,)
    with torch.autocast(call.k.device.type, enabled=False):
        for b in range(batch):
            features = _features(call.q[b], call.k[b], *spans[0])
            for (start, stop), level in product(spans, range(levels(spans))):
                order[b, :, start:stop] = _halved(features, order[b, :, start:stop], start, level)
    return (order if call.content is None else order.where(call.content[:, None] != 0, raster),)


def _golden(index: Tensor, count: int) -> Tensor:
    """Numbers below `count`, which a run of indices spreads evenly."""
    return index * 0x9E3779B9 % 2**32 * count >> 32


def _features(q: Tensor, k: Tensor, start: int, stop: int) -> Tensor:
    """[heads, T, 16], whose distances are about those between the keys' scores."""
    heads, group, draw = k.shape[1], q.shape[1] // k.shape[1], torch.arange(_BASIS_SAMPLES, device=k.device)
    queries = (
        q.unflatten(1, (heads, group))[_golden(draw + 1, len(q)), :, draw % group].transpose(0, 1).float()
    )
    keys = k[start + _golden(draw * draw, stop - start)].transpose(0, 1).float()
    differences = keys[:, ::2] - keys[:, 1::2]
    basis, origin = queries[:, :FEATURES], keys.mean(1)
    for least in _LEAST_RESIDUES:
        vectors = basis @ differences.mT @ differences
        vectors /= vectors.abs().amax(2, keepdim=True)
        basis = _orthonormal(vectors @ queries.mT, least) @ queries
    return torch.stack([(k[:, h] - origin[h]) @ basis[h].T for h in range(heads)])


def _orthonormal(rows: Tensor, least_residue: float) -> Tensor:
    """A row that adds nothing to the earlier ones becomes zero."""
    rows, least = rows.clone(), rows.square().sum(2, keepdim=True) * least_residue
    for i in range(FEATURES):
        row, later = rows[:, i : i + 1], rows[:, i + 1 :]
        square = row.square().sum(2, keepdim=True)
        row.copy_((row * square.rsqrt()).where(square > least[:, i : i + 1], 0))
        later -= later @ row.mT * row
    return rows


def _halved(features: Tensor, order: Tensor, start: int, level: int) -> Tensor:
    """A span's order [heads, places], once each node of a level is sorted along its main axis."""
    device, count = order.device, order.shape[1]
    first, nodes = start // BLOCK, 1 << level
    blocks = (start + count - 1) // BLOCK + 1 - first
    edges = (first + torch.arange(nodes + 1, device=device) * blocks // nodes) * BLOCK - start
    edges = edges.clamp(0, count)
    node = torch.bucketize(torch.arange(count, device=device), edges, right=True) - 1
    draw = torch.arange(_SAMPLES, device=device)
    places = edges[:-1, None] + ((draw << 25) + _golden(draw, 2**25)) * edges.diff()[:, None] // 2**32
    features = features[torch.arange(len(order), device=device)[:, None], order]
    sample = features[:, places.clamp(max=count - 1)]
    sample = sample - sample.mean(2, keepdim=True)
    power = sample.mT @ sample
    power /= power.diagonal(0, 2, 3).sum(2)[..., None, None]
    for _ in range(_SQUARINGS):
        power = power @ power
    sides = sample @ power.sum(2)[..., None] > 0
    by_score = (features * (sample * sides).sum(2)[:, node]).sum(2).nan_to_num(0).argsort(stable=True)
    by_node = by_score.gather(1, node[by_score].argsort(stable=True))
    # Each half keeps the order that it had, so that its samples are spread over time and space.
    middles = (first + (2 * torch.arange(nodes, device=device) + 1) * blocks // (2 * nodes)) * BLOCK - start
    half = 2 * node + (torch.arange(count, device=device) >= middles[node])
    return order.gather(
        1, torch.empty_like(order).scatter_(1, by_node, half.expand_as(order)).argsort(stable=True)
    )
