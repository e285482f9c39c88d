"""`jitattn tune`."""

from typing import Annotated, Any

import typer

from jitattn.cli.commands import log_build
from jitattn.cli.common import CacheDir, Json, Modules, Shapes, finish, note, table
from jitattn.cli.gpu import KernelsOf

_HEADING = ("operator", "class", "default", "µs", "winner", "µs", "speed-up", "status")


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    if not row.get("microseconds"):
        return row["op"], row["class"] or "", "", "", "", "", "", row["status"]
    before, after = row["default_microseconds"], row["microseconds"]
    default = " or ".join(row["defaults"]), f"{before:.1f}" if before else "faulty"
    winner = row["winner"] or "the default", f"{after:.1f}", f"{before / after:.2f}x" if before else ""
    return row["op"], row["class"], *default, *winner, row["status"]


def _log_class(row: dict[str, Any], done: int, total: int) -> None:
    op, shape_class, _, _, winner, _, speed_up, status = _cells(row)
    note(f"[{done}/{total}] {status} {op} {shape_class}: {winner or row['detail']} {speed_up}".rstrip())


def tune(
    shapes: Shapes,
    kernels_of: KernelsOf = None,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Stop measuring after this long. A rerun goes on.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For one check, or one turn of timing, of a candidate.")
    ] = 30,
    redo: Annotated[bool, typer.Option("--redo", help="Measure finished classes again.")] = False,
    cache_dir: CacheDir = None,
    module: Modules = None,
    as_json: Json = False,
) -> None:
    """Find the fastest configs for a shapes file on this GPU, and record them in the cache."""
    from jitattn.harness.tune import runner

    report = runner.run(
        shapes,
        kernels_of=kernels_of,
        budget=budget,
        timeout=timeout,
        redo=redo,
        cache_dir=cache_dir,
        building=log_build,
        measuring=_log_class,
    )
    counts = ", ".join(f"{report[status]} {status}" for status in runner.STATUSES)
    lines = [*table([_HEADING, *map(_cells, report["classes"])]), "", *runner.remarks(report)]
    if report["bug_report"]:
        lines += ["", report["bug_report"], ""]
    if cause := runner.failure(report):
        note(f"error: {cause}")
    finish(report, [*lines, f"{counts} on {report['card']} ({report['arch']})"], as_json, failed=bool(cause))
