"""`jitattn run`."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack
from typing import Annotated, Any

import typer

from jitattn.cli.common import CacheDir, note, table

# The first word that is no option starts the command, so its own options need no `--` before them.
SETTINGS = {"allow_interspersed_args": False}


def _lines(summary: dict[str, Any]) -> list[str]:
    from jitattn.intercept.report import OUTCOMES

    rows = [("jitattn: cute.compile in", *OUTCOMES, "seconds")]
    for library, counts in summary["libraries"].items():
        rows.append((f"  {library}", *(str(counts[each]) for each in OUTCOMES), f"{counts['seconds']:.1f}"))
    return table(rows)


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The program to run.")],
    record: Annotated[
        str | None, typer.Option(metavar="DIR", help="Record the compiles, for `warmup` and `check`.")
    ] = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the report there as JSON, and print none.")
    ] = None,
    no_report: Annotated[
        bool, typer.Option("--no-report", help="Make no report, and leave no process but the program's.")
    ] = False,
    cache_dir: CacheDir = None,
) -> None:
    """Run a program, and cache every cute.compile of its Python processes."""
    import tempfile

    from jitattn.intercept import launch, recording
    from jitattn.intercept import report as reports
    from jitattn.runtime import settings

    if report and no_report:
        raise ValueError("pass --report or --no-report, not both")
    settings.open_as_a_call_would(cache_dir)
    folders = {"JITATTN_CACHE_DIR": cache_dir, recording.VARIABLE: record}
    # Absolute, since the program may change its directory.
    variables = {
        name: os.path.abspath(os.path.expanduser(path))
        for name, given in folders.items()
        if (path := given or settings.variable(name))
    }
    with ExitStack() as stack:
        try:
            if record:
                os.makedirs(variables[recording.VARIABLE], exist_ok=True)
            output = stack.enter_context(open(report, "w")) if report else None
        except OSError as error:
            raise ValueError(f"cannot write {error.filename}: {error.strerror}") from None
        try:
            log = None if no_report else stack.enter_context(tempfile.NamedTemporaryFile(prefix="jitattn-"))
        except OSError as error:
            log = None
            note(f"warning: there will be no report, since no temporary file can be made: {error}")
        if log is None:
            launch.become(command, variables)
        code = launch.supervise(command, {**variables, reports.VARIABLE: log.name})
        summary = reports.summarise(log)
        if output:
            try:
                with output:
                    print(json.dumps(summary), file=output)
            except OSError as error:
                note(f"warning: cannot write {report}: {error.strerror}")
        elif summary["libraries"]:
            note("\n".join(_lines(summary)))
    launch.end_as(code)
