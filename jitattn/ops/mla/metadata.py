"""FlashMLA's scheduler metadata. No kernel here reads it, but engines copy it into their own buffers."""

from typing import NamedTuple

import torch
from torch import Tensor

from jitattn.core import arch
from jitattn.ops._shared import dispatch
from jitattn.ops._shared.fields import Written
from jitattn.ops._shared.plans import Outputs
from jitattn.ops._shared.torch_private import run_while_tracing

COLUMNS = 8


class _Call(NamedTuple):
    like: Tensor
    parts: int
    metadata: Written | None = None
    splits: Written | None = None


def _outputs(call: _Call) -> Outputs:
    return {
        "metadata": ((call.parts, COLUMNS), torch.int32),
        "splits": ((call.like.shape[0] + 1,), torch.int32),
    }


def _splits(like: Tensor) -> Tensor:
    return torch.arange(like.shape[0] + 1, dtype=torch.int32, device=like.device)


# An op of its own spares Inductor a kernel to compile.
_DISPATCHER = dispatch.Dispatcher(
    "mla_metadata",
    _Call,
    outputs=_outputs,
    check=lambda call: call,
    plan=lambda call, plan: None,
    reference=lambda call: (call.like.new_zeros(()), _splits(call.like)),
)


@run_while_tracing
def _sm_count(device: int) -> int:
    return arch.sm_count(device)


def mla_metadata(like: Tensor, tiles: int) -> tuple[Tensor, Tensor]:
    """Tensors of the shapes that FlashMLA gives, for the batch and the device of `like`."""
    parts = max(1, _sm_count(like.get_device()) // max(1, tiles)) if like.is_cuda else 1
    if dispatch.is_compiling():
        metadata, splits = _DISPATCHER.run(_Call(like, parts))
        return metadata, splits
    splits = _splits(like)
    return splits.new_empty((parts, COLUMNS)), splits
