"""Runs an operator's classes in one child process, and starts another after a config takes it down."""

from __future__ import annotations

import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from jitattn.core import children
from jitattn.tuning.samples import Task

STOPWATCH = "jitattn.tuning.stopwatch"
START_SECONDS = 120.0  # the least time for imports, inputs and references, which are no config's doing
_POLL_SECONDS = 0.02

Event = dict[str, Any]


def _events(
    job: dict[str, Any], environment: Mapping[str, str], timeout: float, deadline: float
) -> Generator[Event, None, None]:
    """A child's events until the deadline. Its death, or its silence for `timeout`, is the last of them."""
    with tempfile.TemporaryDirectory(prefix="jitattn-") as folder:
        job_file, events_file, log = (Path(folder, name) for name in ("job", "events", "log"))
        job_file.write_text(json.dumps(job))
        events_file.touch()
        command = children.command("jitattn.tuning.child", "main", str(job_file), str(events_file))
        with log.open("wb") as sink:
            # In a session of its own, so that Ctrl-C is not taken for a candidate's crash.
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                env=environment,
                start_new_session=True,
            )
        try:
            with events_file.open() as stream:
                between_configs = max(timeout, START_SECONDS)
                partial, heard, patience = "", time.monotonic(), between_configs
                while True:
                    code = process.poll()
                    *lines, partial = (partial + stream.read()).split("\n")
                    for event in map(json.loads, lines):
                        yield event
                        heard, patience = time.monotonic(), timeout if event.get("at") else between_configs
                    if code is not None:
                        yield {
                            "status": "crashed",
                            "detail": children.ending(code, log.read_text(errors="replace")),
                        }
                    elif time.monotonic() > heard + patience:
                        yield {"status": "timed out", "detail": f"stopped after {patience:g} s"}
                    elif time.monotonic() < deadline:
                        time.sleep(_POLL_SECONDS)
                        continue
                    return
        finally:
            process.kill()
            process.wait()


def _blame(name: str, fault: Event, task: Task, later: Sequence[Task]) -> None:
    """Such a fault costs a new process, so later classes do not try the same kernels, unless as default."""

    def digests(each: Task) -> set[str]:
        return {item.digest for items in each.configs().get(name, {}).values() for item in items}

    task.faults[name], guilty = fault, digests(task)
    for other in later:
        if name not in other.defaults() and name in other.configs() and guilty <= digests(other):
            detail = f"it {fault['status']} in class {task.shape_class}"
            other.faults.setdefault(name, {"status": "not run", "detail": detail})


def run(
    tasks: Sequence[Task],
    job: dict[str, Any],
    environment: Mapping[str, str],
    timeout: float,
    deadline: float,
    on_fault: Callable[[Task], None],
) -> Generator[tuple[Task, list[Event] | str], None, None]:
    """Each task that ends before the deadline, with its workloads' timings or the reason that it has none."""
    pending = list(tasks)
    while pending and time.monotonic() < deadline:
        listed = [
            {"samples": [(key.fields, *rest) for key, *rest in task.samples], "excluded": list(task.faults)}
            for task in pending
        ]
        running, started, case = None, False, None
        with closing(
            _events({**job, "stopwatch": STOPWATCH, "tasks": listed}, environment, timeout, deadline)
        ) as events:
            for event in events:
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
