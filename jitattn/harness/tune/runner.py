"""A run of `tune`: plan the classes, build their candidates, measure them, and store each record at once."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from jitattn.cache_tools.entry import digest_of
from jitattn.cache_tools.tiers import Cache
from jitattn.core import toolchain
from jitattn.core.artifact import Artifact
from jitattn.core.errors import JitAttnError, brief, counted
from jitattn.harness import host, problems
from jitattn.harness.tune import processes, samples
from jitattn.harness.tune.admission import Ledger
from jitattn.harness.tune.samples import Task
from jitattn.harness.tune.verdict import Workload, decide
from jitattn.runtime import manager, settings, tuning_records
from jitattn.runtime.tuning_records import TuningRecord
from jitattn.shapes import needs, prebuild
from jitattn.shapes.schema import Source

FORMAT = 1
DEFAULT_TIMEOUT = 30.0
STATUSES = ("tuned", "present", "skipped", "left", "failed")

Row = dict[str, Any]
Progress = Callable[[Row, int, int], None]


def _plan(sources: Sequence[Source], pairing: str) -> tuple[list[Task], list[Row]]:
    """The classes to tune, and a row for each operator that has none."""
    tasks, skipped = [], []
    requests = [request for request, _ in needs.entries(sources, pairing)]
    for operator, group in itertools.groupby(requests, lambda request: request.operator):
        entries = list(group)
        keys = [key for request in entries for key, _ in needs.served_keys(request, pairing)]
        if not operator.tunable_classes(keys):
            why = f"it has one candidate on {pairing}"
        elif not problems.source_of(operator):
            why = "it names no `problem` to time"
        else:
            tasks += samples.tasks(operator, entries, pairing)
            continue
        skipped.append({"op": operator.name, "class": None, "status": "skipped", "detail": why})
    return tasks, skipped


def _build(cache: Cache, tasks: Sequence[Task], progress: Progress | None) -> None:
    """Build the candidates, and mark in each task those that cannot be had."""
    artifacts = {each.name: each for task in tasks for needed in task.artifacts().values() for each in needed}
    report = prebuild.build(cache, list(artifacts.values()), progress=progress)
    errors = {row["digest"]: row["error"] for row in report["artifacts"] if row["status"] == "failed"}
    for task in tasks if errors else ():
        for name, needed in task.artifacts().items():
            for error in filter(None, (errors.get(artifact.digest) for artifact in needed)):
                task.faults[name] = {"status": "unavailable", "detail": error.partition("\n")[0]}


def _facts(cache: Cache, task: Task, card: str, pairing: str) -> Row:
    """The fields of a class's record that need no timing. Digests are of the entries that a child loads."""

    def digest(artifact: Artifact) -> str:
        return digest_of(found.entry.name) if (found := cache.find(artifact.names, [])) else artifact.digest

    artifacts = task.artifacts()
    configs = {
        name: {
            "status": "ok",
            **task.faults.get(name, {}),
            "family": forms[0].family,
            "settings": sorted(set(map(repr, forms))),
            "digests": sorted(map(digest, artifacts[name])),
        }
        for name, forms in task.configs().items()
    }
    keys = [sample.key.fields for sample in task.samples]
    about = {"card": card, "op": task.operator.name, "arch": pairing, "class": task.shape_class}
    return {**about, "keys": keys, "configs": configs}


def _is_finished(task: Task, facts: Row, record: TuningRecord) -> bool:
    """Whether a record has tried, on these sizes, all that could be tried now, and its winner may serve."""
    stored, available = record.fields["configs"], facts["configs"].keys() - task.faults.keys()
    return (
        {sample.key for sample in task.samples} <= set(record.keys)
        and (record.winner in available if record.winner else task.defaults() <= available)
        and all(
            record.statuses.get(name) not in (None, "unavailable", "withdrawn")
            and all(set(facts["configs"][name][x]) <= set(stored[name][x]) for x in ("settings", "digests"))
            for name in available
        )
    )


def _row(task: Task, status: str, **more: object) -> Row:
    return {"op": task.operator.name, "class": task.shape_class, "status": status, **more}


def _row_of_record(task: Task, status: str, fields: Row) -> Row:
    shown = ("winner", "default_microseconds", "microseconds", "noise", "workloads")
    faults = {
        name: {"status": config.get("status"), "detail": config.get("detail")}
        for name, config in fields["configs"].items()
        if config.get("status") != "ok"
    }
    return _row(
        task, status, defaults=sorted(task.defaults()), faults=faults, **{x: fields.get(x) for x in shown}
    )


def _unmeasured(task: Task, facts: Row, records: Sequence[TuningRecord]) -> Row | None:
    """The row of a class that need not, or cannot, be measured."""
    if absent := sorted(x for x in task.defaults() if facts["configs"][x]["status"] == "unavailable"):
        return _row(task, "failed", detail=f"the default, {absent[0]}, is unavailable", faults=task.faults)
    for record in records:
        if record.shape_class == task.shape_class and _is_finished(task, facts, record):
            return _row_of_record(task, "present", record.fields)
    running = task.configs().keys() - task.faults.keys()
    if len(running) == 1 and running <= task.defaults():
        return _row(task, "skipped", detail="only the default is available", faults=task.faults)
    return None


def _store(cache: Cache, task: Task, facts: Row, workloads: list[Workload]) -> Row:
    if not (verdict := decide(workloads, task.faults)):
        return _row(task, "failed", detail="no config passed", faults=task.faults)
    figures = [
        {
            "case": workload["case"],
            "default": workload["candidates"][0],
            "microseconds": {name: round(statistics.median(x), 2) for name, x in workload["rounds"].items()},
        }
        for workload in workloads
    ]
    measured = {
        "kernels": task.operator.fingerprint(facts["arch"], task.shape_class),
        "dsl": toolchain.dsl_version(),
    }
    fields = {**facts, **measured, **verdict._asdict(), "workloads": figures}
    # Above every record at hand, even one from a host whose clock runs ahead.
    copies = cache.find_all(cache.names(tuning_records.group(facts["op"], facts["arch"])), [])
    earlier = (found.entry.revision + 1 for found in copies)
    settings.writable_store(cache).add(tuning_records.seal(fields, max([time.time_ns(), *earlier])))
    return _row_of_record(task, "tuned", fields)


def _records(cache: Cache, op: str, card: str, pairing: str) -> list[TuningRecord]:
    """Damaged ones are set aside, as no later run may write under their names."""
    group, store = tuning_records.group(op, pairing), settings.writable_store(cache)
    for name in store.names(group):
        cache.find(name, [], repair=True)
    return tuning_records.read(cache, group, card)


def _show_withdrawals(rows: list[Row], tasks: Sequence[Task]) -> None:
    """A fault that a later class found also bars the kernels of an earlier one's winner."""
    for task, row in itertools.product(tasks, rows):
        if (row["op"], row["class"]) == (task.operator.name, task.shape_class) and "winner" in row:
            row["faults"] = {**task.faults, **row["faults"]} if row["status"] == "tuned" else row["faults"]
            if row["winner"] in task.faults:
                row["faults"][row["winner"]] = task.faults[row["winner"]]
                row.update(winner=None, microseconds=row["default_microseconds"])


def _bug_report(faults: Sequence[str], pairing: str, card: str, cuda: int) -> str | None:
    if not faults:
        return None
    packages = {
        name: host.package_version(name) for name in ("torch", "nvidia-cutlass-dsl", "apache-tvm-ffi")
    }
    versions = {"gpu": f"{card} ({pairing})", **host.versions(cuda, packages)}
    heading = "Kernels failed on this card, and no call will use them. Please report this:"
    return "\n".join([heading, *(f"{name}: {value}" for name, value in versions.items()), *faults])


def run(
    sources: Sequence[Source],
    *,
    kernels_of: str | None,
    budget: float | None,
    timeout: float,
    redo: bool,
    cache_dir: settings.StrPath | None,
    building: Progress | None = None,
    measuring: Progress | None = None,
) -> dict[str, Any]:
    """The report. `building` hears `(row, done, total)` of each artifact, and `measuring` of each class."""
    for word, seconds in (("budget", 1 if budget is None else budget), ("timeout", timeout)):
        if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
            raise ValueError(f"{word} must be a positive number of seconds, got {brief(seconds)}")
    cache = settings.open_cache(cache_dir)
    advice = ". `jitattn warmup --candidates` builds the candidates without one"
    gpus, pairing = host.first_card("tune", kernels_of, advice)
    card = gpus["models"][0]
    tasks, rows = _plan(sources, pairing)
    prebuild.require_writable(settings.writable_store(cache))
    _build(cache, tasks, building)
    records = {op: _records(cache, op, card, pairing) for op in {task.operator.name for task in tasks}}
    facts = partial(_facts, cache, card=card, pairing=pairing)
    ledger, pending = Ledger(cache, card, itertools.chain(*records.values()), redo=redo), []
    for task in tasks:
        ledger.withdraw(task)
        if row := _unmeasured(task, facts(task), [] if redo else records[task.operator.name]):
            rows.append(row)
        else:
            pending.append(task)

    # A child loads what has been built, and neither compiles nor downloads.
    root = settings.writable_store(cache).root
    variables = {"JITATTN_CACHE_DIR": root, "JITATTN_REMOTE": "", "JITATTN_ON_MISS": "error"}
    deadline, total = time.monotonic() + (budget or math.inf), len(pending)
    for operator in dict.fromkeys([task.operator for task in pending]):
        own = [task for task in pending if task.operator is operator]
        outcomes = processes.run(own, pairing, variables, timeout, deadline, lambda x: ledger.enter(facts(x)))
        with closing(outcomes):
            for task, outcome in outcomes:
                pending.remove(task)
                if isinstance(outcome, str):
                    rows.append(_row(task, "failed", detail=outcome, faults=task.faults))
                else:
                    ledger.withdraw(task)
                    rows.append(_store(cache, task, facts(task), outcome))
                if measuring:
                    measuring(rows[-1], total - len(pending), total)
    for task in tasks:
        ledger.withdraw(task)
    _show_withdrawals(rows, tasks)
    tuned = {(row["op"], row["class"]) for row in rows if row["status"] == "tuned"}
    ledger.close(tasks, [task for task in tasks if (task.operator.name, task.shape_class) in tuned])
    manager.forget_choices()
    rows += [_row(task, "left", detail="the budget ran out: run it again to go on") for task in pending]
    rows.sort(key=lambda row: (row["op"], row["class"] or ""))
    counts = {status: sum(row["status"] == status for row in rows) for status in STATUSES}
    report = {"format": FORMAT, "card": card, "arch": pairing, **counts, "classes": rows}
    return {**report, "bug_report": _bug_report(ledger.describe(tasks), pairing, card, gpus["cuda"])}


def remarks(report: dict[str, Any]) -> list[str]:
    """What went wrong or was passed over, once for all the classes of an operator that it concerns."""
    places: dict[tuple[str, str], list[str | None]] = {}
    for row in report["classes"]:
        texts = [f"{name} {x['status']}: {x['detail']}" for name, x in row.get("faults", {}).items()]
        if "detail" in row:
            texts.append(f"{row['status']}: {row['detail']}")
        for text in texts:
            places.setdefault((row["op"], text), []).append(row["class"])
    lines = []
    for (op, text), classes in places.items():
        where = f"{len(classes)} classes" if len(classes) > 1 else classes[0]
        lines.append(f"{op}, {where}: {text}" if where else f"{op}: {text}")
    return lines


def failure(report: dict[str, Any]) -> str | None:
    """Why a run did not go well, if it did not."""
    if report["failed"]:
        return f"{counted(report['failed'], 'class')} of shape could not be tuned"
    if not report["tuned"] and (report["left"] or not report["present"]):
        return "nothing was tuned"
    return None


def tune(
    shapes: Source,
    *,
    kernels_of: str | None = None,
    budget: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    redo: bool = False,
    cache_dir: settings.StrPath | None = None,
) -> dict[str, Any]:
    """Measure the candidate configs of a shapes file on the first visible GPU, and record the winners.

    Returns the report of `jitattn tune --json`. Raises JitAttnError if there was nothing to tune, or, after
    all the rest is stored, if some class could not be tuned.
    """
    report = run(
        [shapes], kernels_of=kernels_of, budget=budget, timeout=timeout, redo=redo, cache_dir=cache_dir
    )
    if cause := failure(report):
        raise JitAttnError("\n".join([f"{cause}:", *remarks(report)]))
    return report
