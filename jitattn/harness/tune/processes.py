"""Runs an operator's classes in one child process, and starts another after a config takes it down."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing

from jitattn.harness import child, problems
from jitattn.harness.child import Event
from jitattn.harness.tune.measure import START_SECONDS
from jitattn.harness.tune.samples import Task

STOPWATCH = f"{__package__}.stopwatch:Stopwatch"


def _blame(name: str, fault: Event, task: Task, later: Sequence[Task]) -> None:
    """Such a fault costs a new process, so later classes do not try the same kernels, unless as default."""

    def digests(each: Task) -> set[str]:
        return {item.digest for item in each.artifacts().get(name, ())}

    task.faults[name], guilty = fault, digests(task)
    for other in later:
        if name not in other.defaults() and name in other.configs() and guilty <= digests(other):
            detail = f"it {fault['status']} in class {task.shape_class}"
            other.faults.setdefault(name, {"status": "not run", "detail": detail})


def run(
    tasks: Sequence[Task],
    pairing: str,
    variables: Mapping[str, str],
    timeout: float,
    deadline: float,
    on_fault: Callable[[Task], None],
) -> Generator[tuple[Task, list[Event] | str], None, None]:
    """Each task that ends before the deadline, with its workloads' timings or the reason that it has none."""

    def late() -> bool:
        return time.monotonic() > deadline

    pending, operator, patience = list(tasks), tasks[0].operator, max(timeout, START_SECONDS)
    job = {"op": operator.name, "pairing": pairing, "source": problems.source_of(operator)}
    while pending and not late():
        listed = [
            {"samples": [(key.fields, *rest) for key, *rest in task.samples], "excluded": list(task.faults)}
            for task in pending
        ]
        running, started, case = None, False, None
        given = {**job, "stopwatch": STOPWATCH, "timeout": timeout, "tasks": listed}
        events = child.events(
            f"{__package__}.measure:main", given, variables=variables, timeout=patience, stop=late
        )
        with closing(events):
            for event in events:
                if "ending" in event:
                    event = {"status": event["ending"], "detail": event["detail"]}
                if "at" in event:
                    running, started, case = event["at"], True, event.get("case", case)
                elif "done" in event:
                    running = None
                    yield pending.pop(0), event["done"]
                    if not pending:
                        break
                elif running is None:
                    for _ in range(1 if started else len(pending)):
                        yield pending.pop(0), "{status} before any config ran: {detail}".format(**event)
                    break
                elif event["status"] == "wrong":
                    pending[0].faults[running] = {**event, "case": case}
                    on_fault(pending[0])
                else:
                    _blame(running, {**event, "case": case}, pending[0], pending[1:])
                    on_fault(pending[0])
                    break
