"""One operator's process. It checks and times the candidates of each class, and writes a JSON line an event.

`at` names the config that is about to run, or null for the inputs and the reference, so that the parent
knows whom to blame, and `case` the workload. `status` reports a fault of that config, and `done` a class's
timings.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from jitattn.core import arch
from jitattn.core.keys import KernelKey
from jitattn.harness import timing
from jitattn.runtime import registry
from jitattn.runtime.operator import Operator

MIN_ROUNDS = 8
# The trial of an unproven config, on each workload, lasts until it has had both of these.
TRIAL_RUNS = 60
TRIAL_SECONDS = 1.0
MAX_ROW_GAP = 0.5  # it tells a row that is missing or misplaced; rounding is for the workload's own check
_BURST_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1

Emit = Callable[..., None]


def trial(call: Any, first: Any, expected: Any, stopwatch: Any, alive: Emit) -> str | None:
    """What is wrong with an unproven config, if anything, given its `first` result and a proven config's.

    Every row must be near the proven one's, and every later run must give the same values as the first.
    """
    if expected is not None and (gap := stopwatch.gap(first, expected)) > MAX_ROW_GAP:
        return f"a row differs from the proven kernels' by {gap:.3g} of its norm"
    runs, burst, end = 0, 3, time.monotonic() + TRIAL_SECONDS
    while runs < TRIAL_RUNS or time.monotonic() < end:
        alive()
        started, runs = time.monotonic(), runs + burst
        if differing := stopwatch.repeat(call, first, burst):
            return f"{differing} of {runs} repeated runs gave other values than the first"
        if time.monotonic() - started < _BURST_SECONDS:
            burst *= 2
    return None


def _try_configs(
    operator: Operator, configs: list[Any], prepare: Any, timed: bool, stopwatch: Any, emit: Emit
) -> tuple[dict[str, list[float]], set[str]]:
    """The rounds of the configs that pass a workload's checks, and the names of those that do not."""
    workload, replays, wrong = prepare(stopwatch.device), {}, set()
    unproven, expected = {x.name for x in configs if x.family in arch.UNPROVEN_FAMILIES}, None
    for name in (config.name for config in configs):
        emit(at=name)
        with operator.force(name):
            result = workload.call()
            kept = stopwatch.keep(result) if unproven else None  # it is about to be spoilt
            worst = workload.worst(result)
            stopwatch.spoil(result)
            del result  # so that the next call gets this memory
            fault = str(worst) if worst.share > 1 else None
            if name in unproven and not fault:
                fault = trial(workload.call, kept, expected, stopwatch, partial(emit, at=name))
            elif expected is None and not fault:
                expected = kept
            if fault:
                emit(status="wrong", detail=fault)
                wrong.add(name)
            elif timed:
                replays[name] = stopwatch.capture(workload.call)
    if not replays:
        return {}, wrong
    return timing.take_turns(replays, MIN_ROUNDS, stopwatch.sample, lambda name: emit(at=name)), wrong


def measure(job: dict[str, Any], task: dict[str, Any], emit: Emit) -> list[dict[str, Any]]:
    """For each workload of a class: its `case`, its `candidates` (the default first) and their `rounds`."""
    tunable = importlib.import_module(job["module"]).TUNE[job["op"]]
    new_stopwatch, operator = importlib.import_module(job["stopwatch"]).Stopwatch, registry.find(job["op"])
    excluded, rows = set(task["excluded"]), []
    for fields, ranged, timed in task["samples"]:
        key = KernelKey(job["op"], job["arch"], **fields)
        configs = operator.candidates(key)
        for case, sizes in tunable.cases(key, ranged).items():
            emit(at=None, case=case)
            running = [config for config in configs if config.name not in excluded]
            rounds, wrong = _try_configs(operator, running, sizes.make, timed, new_stopwatch(), emit)
            excluded |= wrong
            rows.append({"case": case, "candidates": [config.name for config in configs], "rounds": rounds})
    return rows


def main(job_file: str, events_file: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # a hung kernel must not outlive `tune`
    job = json.loads(Path(job_file).read_text())
    with arch.emulate(arch.split(job["arch"])[0]), open(events_file, "a", buffering=1) as events:

        def emit(**event: object) -> None:
            print(json.dumps(event), file=events)

        try:
            for task in job["tasks"]:
                emit(done=measure(job, task, emit))
        except Exception as error:  # the CUDA context may be lost with it, so the process ends
            emit(status="raised", detail=f"{type(error).__name__}: {error}".strip().partition("\n")[0])
