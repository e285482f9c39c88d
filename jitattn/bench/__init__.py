"""`jitattn bench`: each operator's speed on this GPU, beside the peers that are installed."""

import importlib
import json
from contextlib import nullcontext
from dataclasses import asdict
from typing import TYPE_CHECKING

from jitattn import arch
from jitattn.errors import JitAttnError, brief, suggest

if TYPE_CHECKING:
    from jitattn.bench.timing import Result

# Each is a module here with `run(quick)`.
BENCHMARKS = ["sol_attn", "combine", "mla_decode", "mla_sparse_decode", "mla_sparse_prefill"]


def describe(result: "Result") -> str:
    ours = result.microseconds
    parts = [f"{ours:,.1f} µs"]
    parts += [f"{theirs / ours:.2f}x {peer} ({theirs:,.1f} µs)" for peer, theirs in result.peers.items()]
    parts += [f"{name} {value:.4g}" for name, value in result.figures.items()]
    return f"{result.op} {result.case}: {', '.join(parts)}"


def run(ops: list[str], *, kernels_of: str | None, quick: bool, as_json: bool) -> int:
    for name in ops:
        if name not in BENCHMARKS:
            raise ValueError(f"there is no benchmark {brief(name)}; {suggest(name, BENCHMARKS)}")
    with arch.emulate(kernels_of) if kernels_of else nullcontext():
        import torch

        if not torch.cuda.is_available():
            raise JitAttnError("bench needs a CUDA GPU, and torch sees none")
        device = torch.cuda.current_device()
        host = {
            "gpu": torch.cuda.get_device_name(),
            "kernels": arch.device_arch(device),
            "torch": torch.__version__,
        }
        if not as_json:
            print(", ".join(f"{name}: {value}" for name, value in host.items()))
        results = []
        for name in ops or BENCHMARKS:
            for result in importlib.import_module(f"{__name__}.{name}").run(quick):
                results.append(asdict(result))
                if not as_json:
                    print(describe(result), flush=True)
    if as_json:
        print(json.dumps({"format": 1, **host, "results": results}))
    return 0
