"""One head of Sol-Attn with the roundings of the INT8 kernels, which `kernels/sol_attn/int8/` explains."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from jitattn.ops.sol_attn import reference
from jitattn.ops.sol_attn.config import BLOCK, HEAD_DIM
from jitattn.ops.sol_attn.reference import block_lengths, in_blocks

_SAMPLES = 128
_ROTATED = 16  # channels in a group: 8 adjacent ones from each half
_FLOOR = 0.25
_TINY = 1e-30
_LARGEST_CODE = 127
_LARGEST_OFFSET = 2.0**12
_LARGEST_START = 2.0**21
_LARGEST_NOISE = 0.03 * math.log2(math.e)


class _Rounded(NamedTuple):
    """Q or K, by block."""

    rows: Tensor  # the codes times the step
    offsets: Tensor
    step: Tensor
    norm: Tensor  # of the longest row
    offset: Tensor  # the largest in magnitude


def _signs(words: Tensor) -> Tensor:
    """-1 where the number of set bits is odd, or else 1."""
    return 1.0 - 2 * (torch.stack([words >> bit for bit in range(7)]).sum(0) & 1)


def _spreads(sample: Tensor) -> Tensor:
    spreads = (sample - sample.mean(0)).abs().mean(0)
    return spreads + torch.where(spreads.sum() < _TINY, 1.0, spreads.sum()) * (_FLOOR / HEAD_DIM)


def _round(x: Tensor, offsets: Tensor) -> _Rounded:
    channel = torch.arange(HEAD_DIM, device=x.device)
    group, place = channel // 8 % 8, channel & 0b1000111
    x = x @ (_signs(place[:, None] & place) * (group[:, None] == group))
    step = x.abs().amax((1, 2), keepdim=True).clamp(min=_TINY) / _LARGEST_CODE
    norm = x.square().sum(2).amax(1).sqrt()
    return _Rounded((x / step).round() * step, offsets, step.flatten(), norm, offsets.abs().amax(1))


def _quantize(q: Tensor, k: Tensor, scale: float) -> tuple[_Rounded, _Rounded]:
    middles = 2 * torch.arange(_SAMPLES, device=q.device) + 1
    q_sample, k_sample = (x[middles * len(x) // (2 * _SAMPLES)].float() for x in (q, k))
    channel = torch.arange(HEAD_DIM, device=q.device)
    of_keys = _signs(channel & channel >> 1) * _spreads(q_sample).sqrt() / _spreads(k_sample).sqrt()
    of_queries = scale * math.log2(math.e) / _ROTATED / of_keys
    q_centre, k_centre = q_sample.mean(0) * of_queries, k_sample.mean(0) * of_keys
    queries, keys = in_blocks(q) * of_queries, in_blocks(k) * of_keys - k_centre
    return _round(queries - q_centre, queries @ k_centre * _ROTATED), _round(keys, keys @ q_centre * _ROTATED)


def rounded_pairs(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """For each query block, the key blocks whose scores come from the codes, if they are exact."""
    queries, keys = _quantize(q, k, scale)
    noise = torch.hypot(queries.step[:, None] * keys.norm, queries.norm[:, None] * keys.step) / 12**0.5
    starts = keys.offset / (queries.step[:, None] * keys.step)
    offsets = torch.maximum(queries.offset[:, None], keys.offset)
    whole = block_lengths(k) == BLOCK
    return whole & (noise <= _LARGEST_NOISE) & (starts <= _LARGEST_START) & (offsets <= _LARGEST_OFFSET)


def attend(q: Tensor, k: Tensor, v: Tensor, exact: Tensor, scale: float) -> Tensor:
    """As `reference.attend`."""
    (queries, keys), pairs = _quantize(q, k, scale), rounded_pairs(q, k, scale)

    def rescore(rows: slice, scores: Tensor) -> None:
        rounded = (queries.rows[rows] @ keys.rows.flatten(0, 1).T).add_(keys.offsets.flatten())
        rounded = rounded.add_(queries.offsets[rows, :, None]).mul_(math.log(2))[..., : len(k)]
        scores.copy_(torch.where(pairs[rows].repeat_interleave(BLOCK, 1)[:, None, : len(k)], rounded, scores))

    return reference.attend(q, k, v, exact, scale, rescore)
