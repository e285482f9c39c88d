"""How far a result is from its reference."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitattn.harness.problem import Check, Measure

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8": torch.float8_e4m3fn}
TOLERANCE = 0.01  # relative L2 of a 16-bit output, and the absolute error of its LSE, on any inputs


class Limits(NamedTuple):
    """Those that are 0 do not apply. Each element may be off by the larger of `atol` and `rtol` of itself."""

    atol: float = 0
    rtol: float = 0
    cosine: float = 0  # FlashMLA's 1 - 2 Σxy / Σ(x² + y²)
    l2: float = 0  # relative

    def measure(self, name: str, result: Tensor, expected: Tensor) -> Iterator[Measure]:
        """An infinity that both have is no error. Any other makes the error NaN or infinite."""
        if result.shape != expected.shape:
            raise ValueError(f"{name} has shape {list(result.shape)}, not {list(expected.shape)}")
        x, y = result.to(expected.device).double(), expected.double()
        shared = y.isinf() & (x == y)
        x, y = x.masked_fill(shared, 0), y.masked_fill(shared, 0)
        error = x - y
        gap = error.norm().item()
        if self.atol:
            shares = error.abs() / (self.rtol * y.abs()).clamp(min=self.atol)
            yield Measure(f"{name} / tolerance", shares.max().item(), 1)
        if self.cosine:
            yield Measure(f"{name} cosine gap", gap and (gap**2 / (x * x + y * y).sum()).item(), self.cosine)
        if self.l2:
            yield Measure(f"{name} relative L2", gap and (gap / y.norm()).item(), self.l2)


def tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [x for x in result if isinstance(x, Tensor)]


def finite(out: Tensor) -> Measure:
    """It covers the rows that a check does not sample."""
    return Measure("values not finite", not out.sum(dtype=torch.float32).isfinite().item(), 0)


def spread(count: int, most: int) -> slice:
    """At most `most` evenly spaced rows out of `count`, the last among them."""
    step = -(-count // most)
    return slice((count - 1) % step, None, step)


def against(answer: Callable[[], Sequence[Tensor]], rows: slice, **limits: Limits) -> Check:
    """A check of some `rows` of a call's results, which `limits` names in order. `answer` has only those."""
    once = cache(answer)

    def check(result: Any) -> Iterator[Measure]:
        for name, x, y in zip(limits, result, once(), strict=True):
            yield from limits[name].measure(name, x[rows], y)
        yield finite(result[0])

    return check
