"""One operator's process. It checks and times the candidates of each class.

An event's `at` names the config that is about to run, or null for the inputs and the reference, so that the
parent knows whom to blame, and `case` the workload. `status` reports a fault of that config, and `done` a
class's timings.
"""

import pkgutil
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from jitattn.core import arch
from jitattn.core.keys import KernelKey
from jitattn.harness import child, problems, timing
from jitattn.harness.problem import Problem
from jitattn.runtime import registry

MIN_ROUNDS = 8
TURN_MICROSECONDS = 3000  # short, so that all configs meet the same clocks
START_SECONDS = 120.0  # the least time for imports, inputs and references, which are no config's doing
# The trial of an unproven config lasts until it has had both of these; on rare inputs, only the first.
TRIAL_RUNS = 60
TRIAL_SECONDS = 1.0
MAX_ROW_GAP = 0.5  # it tells a row that is missing or misplaced; rounding is for the problem's own check
_BURST_SECONDS = 0.1


def trial(
    call: Any, first: Any, expected: Any, stopwatch: Any, alive: child.Emit, *, brief: bool = False
) -> str | None:
    """What is wrong with an unproven config, if anything, given its `first` result and a proven config's.

    Every row must be near the proven one's, and every later run must give the same values as the first.
    """
    if expected is not None and (gap := stopwatch.gap(first, expected)) > MAX_ROW_GAP:
        return f"a row differs from the proven kernels' by {gap:.3g} of its norm"
    runs, burst, end = 0, 3, time.monotonic() + (0 if brief else TRIAL_SECONDS)
    while runs < TRIAL_RUNS or time.monotonic() < end:
        alive()
        started, runs = time.monotonic(), runs + burst
        if differing := stopwatch.repeat(call, first, burst):
            return f"{differing} of {runs} repeated runs gave other values than the first"
        if time.monotonic() - started < _BURST_SECONDS:
            burst *= 2
    return None


def _error(made: Problem, result: Any) -> str | None:
    return str(worst) if (worst := made.worst(result)).share > 1 else None


def _sound(key: KernelKey, made: Problem, out: set[str], stopwatch: Any, emit: child.Emit) -> Iterator[str]:
    """Each config that passes a problem's checks, while it is forced. The others are added to `out`."""
    operator, expected = registry.find(key.op), None
    for config in (each for each in operator.candidates(key) if each.name not in out):
        emit(at=config.name)
        with operator.force(config.name):
            result = stopwatch.take(made.call())
            fault = _error(made, result)
            if not fault and not config.proven:
                fault = trial(made.call, result, expected, stopwatch, partial(emit, at=config.name))
            elif not fault and expected is None:
                expected = result
            if fault:
                emit(status="wrong", detail=fault)
                out.add(config.name)
            else:
                yield config.name


def _try_rare_paths(key: KernelKey, out: set[str], watch: Any, emit: child.Emit) -> None:
    """Add to `out` the unproven configs that fail on rare inputs. The default is only their yardstick."""
    operator = registry.find(key.op)
    default, *others = operator.candidates(key)
    unproven = [config.name for config in others if not config.proven]
    if key.op not in problems.OPERATORS or set(unproven) <= out:
        return
    from jitattn.harness.problems import rare  # with every operator's problems, which takes seconds

    for case, sizes in rare.cases(key).items():
        emit(at=None, case=case)
        made, expected = sizes.make((stopwatch := watch()).device), None
        if default.name not in out:
            emit(at=default.name)
            with operator.force(default.name):
                expected = stopwatch.take(made.call())
        for name in (each for each in unproven if each not in out):
            (alive := partial(emit, at=name))()
            with operator.force(name):
                result = stopwatch.take(made.call())
                fault = _error(made, result) or trial(
                    made.call, result, expected, stopwatch, alive, brief=True
                )
            if fault:
                emit(status="wrong", detail=fault)
                out.add(name)


def _workloads(op: str, pairing: str, task: Any, source: str, watch: Any, emit: child.Emit) -> Iterator[Any]:
    """For each workload of a class: its `case`, its `candidates` (the default first) and their `rounds`."""
    tunable, out = problems.tunable(op, source), set(task["excluded"])
    for fields, ranged, timed in task["samples"]:
        key = KernelKey(op, pairing, **fields)
        names = [config.name for config in registry.find(op).candidates(key)]
        _try_rare_paths(key, out, watch, emit)
        for case, sizes in tunable.cases(key, ranged).items():
            emit(at=None, case=case)
            made = sizes.make((stopwatch := watch()).device)
            replays = {
                x: stopwatch.capture(made.call) for x in _sound(key, made, out, stopwatch, emit) if timed
            }
            turns = (MIN_ROUNDS, TURN_MICROSECONDS, stopwatch.sample, lambda name: emit(at=name))
            rounds = timing.take_turns(replays, *turns) if replays else {}
            del made, replays  # before the next inputs are made
            yield {"case": case, "candidates": names, "rounds": rounds}


def main(
    emit: child.Emit, op: str, pairing: str, tasks: list[Any], source: str, stopwatch: str, timeout: float
) -> None:
    def tell(**event: object) -> None:
        emit(**event, timeout=timeout if event.get("at") else max(timeout, START_SECONDS))

    try:
        with arch.use_kernels_of(arch.split(pairing)[0]):
            for task in tasks:
                tell(done=list(_workloads(op, pairing, task, source, pkgutil.resolve_name(stopwatch), tell)))
    except Exception as error:  # the CUDA context may be lost with it, so the process ends
        tell(status="raised", detail=child.describe(error).partition("\n")[0])
