"""Checks and conversions that the operators' arguments share. Nothing here imports torch until called."""

from __future__ import annotations

import operator
from functools import cache
from typing import TYPE_CHECKING, Any

from jitattn.core.fields import dtype_name

if TYPE_CHECKING:
    from torch import Tensor

HALVES = ("bf16", "fp16")
FLOATS = (*HALVES, "fp32")

short_name = cache(dtype_name)
"""`bf16` for torch.bfloat16, and so on: the names that keys use."""


def check_tensors(**tensors: Any) -> None:
    """Each argument is a tensor on the first one's device, and none needs a gradient."""
    import torch

    device = None
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {next(iter(tensors))} is on {device}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"{name} requires a gradient, and jitattn's operators are forward only: "
                "detach it, or call under torch.no_grad() or torch.inference_mode()"
            )


def check_beside(name: str, tensor: Any, q: Tensor) -> None:
    """As `check_tensors`, for a q that has passed it."""
    if type(tensor) is not type(q) or tensor.device != q.device or tensor.requires_grad:
        check_tensors(q=q, **{name: tensor})


def check_dtype(name: str, dtype: Any, allowed: tuple[str, ...]) -> str:
    """The short name of `dtype`, which must be one of `allowed`."""
    short = short_name(dtype)
    if short not in allowed:
        raise TypeError(f"{name} must have dtype {' or '.join(allowed)}, got {dtype}")
    return short


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], axes: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {axes} = {list(shape)}, got {list(tensor.shape)}")


def check_rank(name: str, tensor: Tensor, axes: str) -> None:
    if tensor.dim() != axes.count(",") + 1:
        raise ValueError(f"{name} must have shape {axes}, got {list(tensor.shape)}")


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}") from None


def at_least(name: str, value: Any, low: int) -> int:
    number = integer(name, value)
    if number < low:
        raise ValueError(f"{name} must be {low} or more, got {number}")
    return number


def bounded(name: str, value: Any, low: int, high: int) -> int:
    number = integer(name, value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {number}")
    return number


def real(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}") from None


def pair(name: str, value: Any) -> tuple[Any, Any]:
    try:
        first, second = value
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a pair, got {value!r}") from None
    return first, second


def has_aligned_rows(tensor: Tensor, alignment: int = 16) -> bool:
    """Whether rows are contiguous and start on boundaries of so many bytes, as vector loads and TMA need."""
    if tensor.data_ptr() % alignment:
        return False
    per_vector = alignment // tensor.element_size()
    if tensor.is_contiguous():
        return tensor.shape[-1] % per_vector == 0
    *outer, last = tensor.stride()
    return last == 1 and not any(
        step % per_vector for step, n in zip(outer, tensor.shape, strict=False) if n > 1
    )


def aligned_rows(tensor: Tensor) -> Tensor:
    """The tensor itself if the kernels can read it in place, or else a contiguous copy."""
    return tensor if has_aligned_rows(tensor) else tensor.new_empty(tensor.shape).copy_(tensor)


def check_aligned_rows(name: str, tensor: Tensor, alignment: int = 16) -> None:
    """For a tensor that is written, or too large to copy."""
    if not has_aligned_rows(tensor, alignment):
        raise ValueError(
            f"{name} must have a contiguous last dimension whose rows start on {alignment}-byte boundaries, "
            f"got strides {list(tensor.stride())} and storage offset {tensor.storage_offset()}"
        )


def check_like(
    name: str, tensor: Any, q: Tensor, dtypes: tuple[str, ...], shape: tuple[int, ...], axes: str
) -> None:
    check_beside(name, tensor, q)
    check_dtype(name, tensor.dtype, dtypes)
    check_shape(name, tensor, shape, axes)


def check_vector(name: str, tensor: Tensor | None, q: Tensor, dtype: str, size: int, axis: str) -> None:
    """An optional vector on q's device."""
    if tensor is not None:
        check_like(name, tensor, q, (dtype,), (size,), f"[{axis}]")
