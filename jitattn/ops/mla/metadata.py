"""FlashMLA's scheduler metadata. No kernel here reads it, but engines copy it into their own buffers."""

from typing import NamedTuple

import torch
from torch import Tensor

from jitattn.core import arch
from jitattn.ops._shared.fields import Written
from jitattn.ops._shared.plans import Outputs
from jitattn.ops._shared.torch_private import run_while_tracing

COLUMNS = 8


class Call(NamedTuple):
    like: Tensor
    parts: int
    metadata: Written | None = None
    splits: Written | None = None


def outputs(call: Call) -> Outputs:
    return {
        "metadata": ((call.parts, COLUMNS), torch.int32),
        "splits": ((call.like.shape[0] + 1,), torch.int32),
    }


def splits_of(like: Tensor) -> Tensor:
    return torch.arange(like.shape[0] + 1, dtype=torch.int32, device=like.device)


@run_while_tracing
def _sm_count(device: int) -> int:
    return arch.sm_count(device)


def parts(like: Tensor, tiles: int) -> int:
    return max(1, _sm_count(like.get_device()) // max(1, tiles)) if like.is_cuda else 1
