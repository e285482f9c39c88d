"""One operator's process. It emits the list of its cases, and then a row as each ends."""

import importlib
import math
from contextlib import nullcontext, suppress
from typing import Any

import torch

from jitattn.core import arch
from jitattn.core.errors import CompileError, JitAttnError
from jitattn.core.keys import KernelKey
from jitattn.harness import child, problem
from jitattn.harness.problems import rare
from jitattn.runtime import loader, manager, registry


def _host(device: str) -> dict[str, str]:
    host = {}
    if device == "cuda":
        index = torch.cuda.current_device()
        major, minor = torch.cuda.get_device_capability(index)
        host["gpu"] = f"{torch.cuda.get_device_name(index)} ({major}.{minor}, {arch.sm_count(index)} SMs)"
        host["kernels"] = arch.device_pairing(index)
    return {**host, "torch": torch.__version__}


def judge(sizes: problem.Sizes, device: str, emulated: bool = False) -> dict[str, Any]:
    """The status of a case. Inputs and references are made on the CPU, so that they are alike on any card."""

    def move(value: Any) -> Any:
        return value.to(device) if isinstance(value, torch.Tensor) else value

    torch.manual_seed(0)
    try:
        call = (made := sizes.make("cpu")).call
        worst = made.worst(call.func(*map(move, call.args), **{x: move(y) for x, y in call.keywords.items()}))
    except Exception as error:
        if emulated and isinstance(error, JitAttnError) and not isinstance(error, CompileError):
            return {"status": "skipped", "detail": str(error).partition("\n")[0]}  # its kernel cannot be had
        return {"status": "raised", "detail": child.describe(error)}
    return {
        "status": "ok" if worst.share <= 1 else "wrong",
        "measure": worst.name,
        "error": worst.error if math.isfinite(worst.error) else None,  # JSON has no NaN
        "limit": worst.limit,
    }


def prepare(op: str, config: str, cases: problem.Cases, pairing: str) -> problem.Cases:
    """The cases that a config can serve. Their kernels are compiled side by side, if they can be had."""
    operator, served, needs = registry.find(op), {}, {}
    for name, sizes in cases.items():
        key = operator.complete(KernelKey(arch=pairing, **sizes.entry()))
        for variants in (y for x, y in operator.options(key).items() if x.name == config):
            served[name] = sizes
            needs.update(dict.fromkeys(variants, key))
    with suppress(JitAttnError):  # its own case reports that
        manager.default().provide([(key, variant) for variant, key in needs.items()], wait=True)
    return served


def main(
    emit: child.Emit,
    op: str,
    configs: list[str],
    mode: str | None,
    module: str,
    device: str,
    kernels_of: str | None,
) -> None:
    cases = {**importlib.import_module(module).selftest()[op], **rare.selftest(op)}
    torch.set_num_threads(1)  # the references are small, and the other operators' processes run beside this
    emulated = f", emulated in mode {mode}" if mode else ""
    labels = {name: f" [{name}{emulated}]" for name in configs} or {"": ""}
    with arch.use_kernels_of(kernels_of):
        emit(host=_host(device), cases=[case + label for label in labels.values() for case in cases])
        for config, label in labels.items():
            force: Any = registry.find(op).force if config else nullcontext
            if device == "cuda" and config:
                prepare(op, config, cases, arch.device_pairing(torch.cuda.current_device()))
            elif device == "cuda":
                problem.preload(cases.values())
            for case, sizes in cases.items():
                with force(config) as served:
                    row = judge(sizes, device, emulated=mode is not None)
                if mode and "measure" in row and config not in served:
                    row = {"status": "unrelated"}
                emit(case=case + label, **row, built_by=list(loader.built_by))
