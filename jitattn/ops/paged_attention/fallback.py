"""For the front ends that take any input: whether a kernel serves it, and a warning where none does."""

from __future__ import annotations

import warnings

import torch

from jitattn.core import arch
from jitattn.core.errors import JitAttnError
from jitattn.ops._shared.arguments import HALVES, short_name
from jitattn.ops._shared.torch_private import run_while_tracing
from jitattn.ops.paged_attention.config import HEAD_DIMS, PAGED_ATTENTION, USUAL_HEAD_DIMS, VARLEN_ATTENTION
from jitattn.runtime.manager import CallMemo

_warned: set[tuple[str, str]] = set()
_trials = CallMemo()


@run_while_tracing
def warn_once(substitute: str, cause: str) -> None:
    if (substitute, cause) not in _warned:
        _warned.add((substitute, cause))
        warnings.warn(f"jitattn has no kernel for {cause}: using {substitute}", RuntimeWarning, stacklevel=3)


@run_while_tracing
def missing_kernel(device: torch.device, dtype: torch.dtype, head_dim: int) -> tuple[str, ...]:
    """What keeps paged attention's kernels from serving such a call; nothing, if they can."""
    causes = []
    if short_name(dtype) not in HALVES:
        causes.append(f"dtype {dtype}")
    if head_dim not in HEAD_DIMS:
        causes.append(f"head dimension {head_dim}")
    if device.type != "cuda":
        causes.append(f"device {device.type}")
    else:
        try:
            arch.device_arch(device.index)
        except JitAttnError:
            causes.append(f"the architecture of device {device}")
    if not causes and head_dim not in USUAL_HEAD_DIMS and not can_load(device, dtype, (head_dim, head_dim)):
        causes.append(f"head dimension {head_dim} that it can load or compile")
    return tuple(causes)


@run_while_tracing
def can_load(device: torch.device, dtype: torch.dtype, widths: tuple[int, int]) -> bool:
    """Whether this host has the kernels for keys and values of these widths, or may compile them.

    A shapes file builds some only if it names them. The answer is kept, so one miss is paid for and logged.
    """
    if device.type != "cuda":
        return True
    # Packed sequences of equal widths need no trial of their own: they run on paged attention's variants.
    operator = PAGED_ATTENTION if widths[0] == widths[1] else VARLEN_ATTENTION
    fields = (0, dtype, widths[0], "auto", 1, "auto") if operator is PAGED_ATTENTION else (dtype, *widths)
    call = (device.index, 1, 1, 1, *fields, False, False, False)
    if (verdict := _trials.get(call)) is None:
        try:
            operator.select(*call)
            verdict = (True,)
        except JitAttnError:
            verdict = (False,)
        _trials.remember(call, verdict)
    return verdict[0]
