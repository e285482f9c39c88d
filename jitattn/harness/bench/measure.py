"""The process that measures. It emits the host, and then each case's result or its failure."""

import importlib
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from jitattn.core import arch
from jitattn.core.errors import JitAttnError
from jitattn.harness import child, problem, problems, timing
from jitattn.harness.bench.reports import Result

_ROUNDS = 6
_HOST_MATTERS_BELOW = 500  # microseconds on the GPU
_OURS = "jitattn"


def _measure(name: str, case: str, benchmark: problem.Benchmark) -> Iterator[Result]:
    torch.manual_seed(0)
    made = benchmark.cases[case].make("cuda")
    if (worst := made.worst(made.call())).share > 1:
        raise JitAttnError(f"the result is wrong: {worst}")
    calls: dict[str, problem.Call] = {_OURS: made.call, **made.peers()}
    timed = {side: timing.capture(call) if benchmark.graph else call for side, call in calls.items()}
    times = {side: statistics.median(each) for side, each in timing.take_turns(timed, _ROUNDS).items()}
    ours = times.pop(_OURS)
    rates = {"GB/s": made.bytes / ours / 1e3, "TFLOP/s": made.flops / ours / 1e6}
    figures = {unit: rate for unit, rate in rates.items() if rate} | made.figures(ours)
    if benchmark.host and ours < _HOST_MATTERS_BELOW:
        for side, microseconds in timing.host_times(calls).items():
            figures["host µs" if side == _OURS else f"{side} host µs"] = microseconds
    yield Result(name, case, ours, times, figures)


def main(
    emit: child.Emit, names: list[str], kernels_of: str | None, quick: bool, cases: list[str], seed: int
) -> None:
    if not torch.cuda.is_available():
        emit(failure="bench needs a CUDA GPU, and torch sees none")
        return
    work: dict[str, Callable[[], Iterable[Result]]] = {}
    needed = []
    for name in names:
        if name not in problems.BENCHMARKS:  # it is no list of one operator's problems
            work[name] = partial(importlib.import_module(f"{__package__}.{name}").run, quick)
            continue
        benchmark = problems.module_of(name).bench(seed)[name]
        for case in list(benchmark.cases)[benchmark.quick if quick else slice(None)]:
            if not cases or any(text in case for text in cases):
                work[f"{name} {case}"] = partial(_measure, name, case, benchmark)
                needed.append(benchmark.cases[case])
    with arch.use_kernels_of(kernels_of):
        emit(gpu=torch.cuda.get_device_name(), kernels=arch.device_arch(0), torch=torch.__version__)
        problem.preload(needed)
        for label, results in work.items():
            try:
                for result in results():
                    emit(**result._asdict())
            except Exception as error:
                emit(failure=f"{label}: {child.describe(error)}")
                torch.cuda.synchronize()  # if the CUDA context went with it, this ends the run
