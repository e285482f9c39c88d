"""`jitattn run`, and what the other commands need of its recordings and entries."""

import json
import os
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from jitattn.cli.common import CacheDir, note
from jitattn.core.artifact import Artifact
from jitattn.core.toolchain import DSL_VERSIONS
from jitattn.intercept import identity, launch, recording
from jitattn.intercept import report as reports
from jitattn.runtime import settings

Recordings = Annotated[
    list[str] | None,
    typer.Option("--recording", metavar="DIR", help="What `jitattn run --record` wrote. Repeatable."),
]

# The first word that is no option starts the command, so its own options need no `--` before them.
SETTINGS = {"allow_interspersed_args": False}


def recorded_artifacts(
    recordings: list[str] | None, shapes: list[str] | None, shards: list[str] | None, **for_shapes: object
) -> Sequence[Artifact]:
    """The entries of `--recording`. `for_shapes` are the options that mean nothing without `--shapes`."""
    from jitattn.intercept.prebuild import plan

    if not shapes and not recordings:
        raise ValueError("pass --shapes FILE or --recording DIR")
    for name, value in for_shapes.items():
        if value and not shapes:
            raise ValueError(f"--{name} needs --shapes: a recording is built as it was traced")
    return plan(recordings or (), shards or ())


def describe_entry(inputs: dict[str, Any]) -> dict[str, str]:
    """The fields of `cache ls`. Only a trace could tell whether the program's source has changed since."""
    stale = inputs.get("dsl") not in DSL_VERSIONS or inputs.get("recipe") != identity.RECIPE
    reason = "another release of jitattn stored it" if stale else ""
    state = {"state": "stale" if stale else "current", "reason": reason}
    return {**identity.labels(inputs), "variant": identity.describe(inputs), **state}


def _start_report(path: str) -> str:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"--report must be a regular file, which {path} is not")
    with open(path, "w") as file:
        print(json.dumps(reports.EMPTY), file=file)
    return os.path.realpath(path)


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The program to run.")],
    record: Annotated[
        str | None, typer.Option(metavar="DIR", help="Record the compiles, for `warmup` and `check`.")
    ] = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Keep the report there as JSON, and print none.")
    ] = None,
    no_report: Annotated[
        bool, typer.Option("--no-report", help="Make no report, and leave no process but the program's.")
    ] = False,
    cache_dir: CacheDir = None,
) -> None:
    """Run a program, and cache every cute.compile of its Python processes."""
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
    try:
        if record:
            os.makedirs(variables[recording.VARIABLE], exist_ok=True)
        if report:
            variables[reports.VARIABLE] = _start_report(report)
    except OSError as error:
        raise ValueError(f"cannot write {error.filename or report}: {error.strerror}") from None
    if not report and not no_report:
        try:
            variables |= launch.report_at_the_end()
        except OSError as error:
            note(f"warning: there will be no report: {error}")
    launch.become(command, variables)
