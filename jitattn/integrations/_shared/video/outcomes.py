"""When Sol-Attn serves a call, and the count of what happened."""

import logging
from collections import Counter

import torch
from torch import Tensor

from jitattn.ops.sol_attn.config import HEAD_DIMS

SPARSE = "sparse"
# Why a call stays dense when nobody asked for that.
OBSTACLES = {
    "dtype": "Sol-Attn needs bf16 or fp16",
    "head_dim": "Sol-Attn needs heads of 128 or 64 dimensions",
    "gradient": "Sol-Attn is forward only, so call the model under torch.no_grad(), and in no checkpoint",
    "mask": "Sol-Attn cannot apply this call's mask",
    "calibration": "the run that made the calibration did not measure this layer",
}
log = logging.getLogger("jitattn")


def compute_dtype(q: Tensor) -> torch.dtype:
    """The dtype in which PyTorch's own attention would run."""
    device = q.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else q.dtype


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def outcome_of(q: Tensor, k: Tensor, v: Tensor, masked: bool, min_tokens: int) -> str:
    """`SPARSE` if Sol-Attn serves this self-attention over [B, T, H, D], or else why it does not."""
    if q.shape[1] < min_tokens:
        return "min_tokens"
    if compute_dtype(q) not in (torch.bfloat16, torch.float16):
        return "dtype"
    if q.shape[3] not in HEAD_DIMS:
        return "head_dim"
    if needs_gradient(q, k, v):
        return "gradient"
    return "mask" if masked else SPARSE


class Tally:
    """Counts the outcomes of calls. It reports each obstacle once, and each run that had no sparse call."""

    def __init__(self, obstacles: dict[str, str], remedies: dict[str, str]) -> None:
        self.obstacles, self.advice = obstacles, obstacles | remedies
        self.calls: Counter[str] = Counter()
        self.run: Counter[str] = Counter()

    def add(self, outcome: str) -> None:
        if outcome in self.obstacles and outcome not in self.calls:
            log.warning("self-attention stays dense (%s): %s", outcome, self.obstacles[outcome])
        self.calls[outcome] += 1
        self.run[outcome] += 1

    def causes(self, calls: Counter[str]) -> str:
        return "; ".join(f"{count} for {cause} ({self.advice[cause]})" for cause, count in calls.items())

    def end_run(self) -> None:
        if self.run and SPARSE not in self.run:
            log.warning("the run ended with no call of Sol-Attn. Dense calls: %s", self.causes(self.run))
        self.run.clear()
