"""Tells checkpoints of one shape apart, by a few of their biases and norms.

Programs name and fuse parameters differently, but leave those vectors' first values as they are, and so do
quantization and most LoRAs. So a sample is looked for among all of a model's vectors, by correlation.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SAMPLES, LENGTH = 8, 32
ALIKE = 0.9  # rounding to FP8 stays above this, and chance reaches it once in 10^11

Samples = tuple[tuple[float, ...], ...]


def _directions(model: nn.Module) -> Tensor:
    """[N, LENGTH], centred and of norm 1. There are none while any vector is offloaded or sharded."""
    vectors = [x for x in model.parameters() if x.dim() == 1 and len(x) >= LENGTH]
    if not vectors or any(x.is_meta or type(x) is not nn.Parameter for x in vectors):
        return torch.empty(0, LENGTH, device="cpu")
    starts = torch.stack([x.detach()[:LENGTH].to("cpu", torch.float32) for x in vectors])
    # Weights that are offloaded to a disk leave anything in their place.
    starts = starts[(starts.std(1) > 1e-6) & (starts.abs().amax(1) < 1e6)]
    return F.normalize(starts - starts.mean(1, keepdim=True))


def samples_of(model: nn.Module) -> Samples:
    rows = _directions(model).tolist()
    spread = rows[:: max(1, len(rows) // SAMPLES)][:SAMPLES]
    return tuple(tuple(round(x, 3) for x in row) for row in spread)


def likeness(samples: Samples, model: nn.Module) -> list[float]:
    """Each sample's best correlation with a vector of the model. It is empty if that cannot be told."""
    directions = _directions(model)
    if not samples or not len(directions):
        return []
    return (directions.new_tensor(samples) @ directions.T).amax(1).tolist()
