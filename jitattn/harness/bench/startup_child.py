"""The process that the start-up benchmark times. It imports no more than a user's program would."""

import time
from collections.abc import Callable
from typing import Any

import torch
import tvm_ffi  # noqa: F401  # the first call would import it, and its time is counted with torch's

import jitattn
from jitattn.core import arch

HEADS = 12


def main(emit: Callable[..., None], kernels_of: str, lengths: list[int], compiles_each: bool) -> None:
    """Emit each call's end, its seconds, its result's norm, and the compiles up to then."""
    torch.manual_seed(0)
    record: dict[str, list[Any]] = {"ends": [], "calls": [], "norms": [], "compiles": []}
    attend = jitattn.sol_attn
    if compiles_each:
        from jitattn.harness.bench import per_shape

        per_shape.install()
    with arch.use_kernels_of(kernels_of):
        for tokens in lengths:
            q, k, v = torch.randn(3, 1, tokens, HEADS, 128, dtype=torch.bfloat16, device="cuda")
            torch.cuda.synchronize()
            started = time.monotonic()
            out = attend(q, k, v)
            torch.cuda.synchronize()
            record["ends"].append(time.monotonic())
            record["calls"].append(record["ends"][-1] - started)
            record["norms"].append(out.float().norm().item())
            record["compiles"].append(jitattn.stats()["compiles"])
    emit(**record)
