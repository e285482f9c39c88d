"""Starts a process for each operator, and turns whatever becomes of it into rows of a report."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from jitattn.core import toolchain
from jitattn.core.errors import brief, suggest
from jitattn.harness import child, host, problems
from jitattn.runtime import registry

FORMAT = 1
DEVICE = "cuda"
_CORES_PER_PROCESS = 2  # one for torch and one for its compiler; each process also takes a CUDA context

Row = dict[str, Any]


class _Job(NamedTuple):
    """One process. With no `configs` it takes the usual ones, and with a `mode` they are emulated."""

    op: str
    configs: list[str]
    mode: str | None = None


def _jobs(op: str, pairing: str, all_configs: bool) -> list[_Job]:
    """An emulated config has processes of its own: it is slow, and a fault takes the CUDA context along."""
    if op not in registry.built_in():
        return [_Job(op, [])]
    operator = registry.find(op)
    emulated = operator.emulated_names(pairing)
    others = [name for name in operator.config_names(pairing) if all_configs and name not in emulated]
    return [_Job(op, others), *(_Job(op, [x], mode) for x in emulated for mode in toolchain.TESTED_MODES)]


def _run_suite(
    work: _Job, kernels_of: str | None, timeout: float, over: threading.Event
) -> tuple[Row, list[Row]]:
    """What the process learnt of the GPU, and a row for each case."""
    job = {
        **work._asdict(),
        "module": problems.OPERATORS[work.op],
        "device": DEVICE,
        "kernels_of": kernels_of,
    }
    variables = {toolchain.EMULATOR_MODE: work.mode} if work.mode else {}
    function = f"{__package__}.judge:main"
    *events, last = child.events(function, job, variables=variables, timeout=timeout, stop=over.is_set)
    header, *rows = events or [{"host": {}, "cases": ["start"]}]
    unfinished = header["cases"][len(rows) :]
    if last["ending"] != "returned":
        rows.append({"case": [*unfinished, "exit"][0], "status": last["ending"], "detail": last["detail"]})
        rows += [{"case": case, "status": "not run"} for case in unfinished[1:]]
    # The emulator names a fault in a device-side assertion, of which the exception says nothing.
    complaint = re.search(r"Assertion `.*` failed|deadlock: .*", last["log"])
    for row in rows:
        if complaint and work.mode and row["status"] in ("raised", "crashed"):
            row["detail"] = complaint[0]
    return header["host"], [{"op": work.op, **row} for row in rows if row["status"] != "unrelated"]


def run(
    ops: list[str], *, kernels_of: str | None, all_configs: bool, timeout: float, jobs: int | None
) -> dict[str, Any]:
    """The report: the host, the counts of cases `passed`, `failed` and `skipped`, and the `cases`."""
    modules = problems.OPERATORS
    for name in ops:
        if name not in modules:
            raise ValueError(f"there is no operator {brief(name)}; {suggest(name, list(modules))}")
    if not 0 < timeout < float("inf"):
        raise ValueError(f"--timeout must be a positive number of seconds, got {timeout:g}")
    gpus, pairing = host.first_card("selftest", kernels_of)
    jobs = jobs or max(1, len(os.sched_getaffinity(0)) // _CORES_PER_PROCESS)
    work = [job for op in dict.fromkeys(ops or modules) for job in _jobs(op, pairing, all_configs)]
    over = threading.Event()
    with ThreadPoolExecutor(jobs) as pool:
        try:
            outcomes = list(pool.map(lambda job: _run_suite(job, kernels_of, timeout, over), work))
        finally:  # after Ctrl-C, the pool would wait for its processes
            over.set()
    cases = [row for _, rows in outcomes for row in rows]
    versions = sorted({version for row in cases for version in row.pop("built_by", ())})
    built_by = f"CuTe DSL {' and '.join(versions)}" if versions else "none was loaded"
    more = {"kernels built by": built_by, "tvm-ffi": host.package_version("apache-tvm-ffi")}
    facts = {name: value for seen, _ in outcomes for name, value in seen.items()}
    facts |= host.versions(gpus["cuda"], more)
    passed, skipped = (sum(row["status"] == status for row in cases) for status in ("ok", "skipped"))
    counts = {"passed": passed, "failed": len(cases) - passed - skipped, "skipped": skipped}
    return {"format": FORMAT, "host": facts, **counts, "cases": cases}
