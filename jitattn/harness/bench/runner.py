"""Starts the process that measures, and gathers its results into a report."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from jitattn.core.errors import JitAttnError, brief, suggest
from jitattn.harness import child, host, problems
from jitattn.harness.bench import reports

MEASURE = f"{__package__}.measure:main"
USUAL = ["startup", *problems.BENCHMARKS]
NAMES = [*USUAL, "wan"]  # it needs an extra


def run(
    names: list[str], output: str | None, show: Callable[[str], None], **job: Any
) -> tuple[reports.Report, list[str]]:
    """The report, and why some cases have no result. Each is shown and saved as it comes.

    `job` has the other parameters of `measure.main`.
    """
    for name in names:
        if name not in NAMES:
            raise ValueError(f"there is no benchmark {brief(name)}; {suggest(name, NAMES)}")
    host.check_kernels_of(job["kernels_of"])
    if output:
        reports.check_can_plot()
        Path(output).mkdir(parents=True, exist_ok=True)
    job["names"] = list(dict.fromkeys(names or (problems.BENCHMARKS if job["cases"] else USUAL)))
    report: reports.Report = {}
    failures = []
    with closing(child.events(MEASURE, job, echo=True)) as events:
        for event in events:
            if "gpu" in event:
                report = {"format": reports.FORMAT, **event, "results": []}
                show(reports.describe_host(report))
            elif "microseconds" in event:
                report["results"].append(event)
                show(reports.describe(event))
                if output:
                    reports.save(report, output)
            elif "failure" in event:
                failures.append(event["failure"])
            elif event["ending"] != "returned":
                failures.append(f"the measuring process {event['ending']}: {event['detail']}")
    if not report.get("results"):
        raise JitAttnError("\n".join(failures)) if failures else ValueError("no case has the text of --case")
    return report, failures
