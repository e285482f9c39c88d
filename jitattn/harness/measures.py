"""How far a result is from its reference."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from jitattn.harness.problem import Measure

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8": torch.float8_e4m3fn}


def tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [x for x in result if isinstance(x, Tensor)]


def finite(out: Tensor) -> Measure:
    """It covers the rows that a check does not sample."""
    return Measure("values not finite", not out.sum(dtype=torch.float32).isfinite().item(), 0)


def _comparable(result: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Both in fp64, with the infinities that they share at 0. Any other makes the error NaN or infinite."""
    if result.shape != expected.shape:
        raise ValueError(f"the result has shape {list(result.shape)}, not {list(expected.shape)}")
    result, expected = result.to(expected.device).double(), expected.double()
    shared = expected.isinf() & (result == expected)
    return result.masked_fill(shared, 0), expected.masked_fill(shared, 0)


def relative_l2(name: str, result: Tensor, expected: Tensor, limit: float) -> Measure:
    x, y = _comparable(result, expected)
    error = (x - y).norm()
    return Measure(f"{name} relative L2", (error / y.norm()).item() if error else 0, limit)


def cosine(name: str, result: Tensor, expected: Tensor, limit: float) -> Measure:
    """FlashMLA's 1 - 2 Σxy / Σ(x² + y²)."""
    x, y = _comparable(result, expected)
    return Measure(f"{name} cosine gap", ((x - y).square().sum() / (x * x + y * y).sum()).item(), limit)


def elementwise(name: str, result: Tensor, expected: Tensor, atol: float, rtol: float) -> Measure:
    """The worst element's error, as a share of the looser of the two tolerances."""
    x, y = _comparable(result, expected)
    return Measure(f"{name} / tolerance", ((x - y).abs() / (rtol * y.abs()).clamp(min=atol)).max().item(), 1)
