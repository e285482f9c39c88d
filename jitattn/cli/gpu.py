"""The commands that run kernels on this host's GPU."""

from typing import Annotated, Any

import typer

from jitattn.cli.common import Json, finish, say, table
from jitattn.core.errors import JitAttnError, counted

Ops = Annotated[list[str] | None, typer.Argument(metavar="[OP]...", help="Default: all of them.")]
KernelsOf = Annotated[
    str | None, typer.Option(metavar="ARCH", help="Run another architecture's kernels on this GPU.")
]


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    if "measure" not in row:
        return row["op"], row["case"], "", "", "", row["status"]
    error = "not finite" if row["error"] is None else f"{row['error']:.2g}"
    return row["op"], row["case"], row["measure"], error, f"{row['limit']:g}", row["status"]


def selftest(
    ops: Ops = None,
    kernels_of: KernelsOf = None,
    all_configs: Annotated[
        bool, typer.Option("--all-configs", help="Run the cases under every candidate config.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For each operator, compiles included.")
    ] = 600,
    jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Operators at once. Default: half the cores.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check the operators against their references on this GPU."""
    from jitattn.harness.selftest import runner

    report = runner.run(ops or [], kernels_of=kernels_of, all_configs=all_configs, timeout=timeout, jobs=jobs)
    heading = ("operator", "case", "worst measure", "error", "limit", "status")
    ran = [row for row in report["cases"] if row["status"] != "skipped"]
    lines = [*table(list(report["host"].items())), "", *table([heading, *map(_cells, ran)]), ""]
    causes: dict[str, str] = {}  # once each: a missing compiler, say, fails every case alike
    for row in ran:
        if "detail" in row:
            causes.setdefault(row["detail"], f"{row['op']}, {row['case']}")
    lines += [f"{where}: {detail}" for detail, where in causes.items()]
    if cause := next((row["detail"] for row in report["cases"] if row["status"] == "skipped"), None):
        lines.append(f"{counted(report['skipped'], 'emulated case')} skipped: {cause}")
    lines.append(f"{report['passed']} passed, {report['failed']} failed")
    finish(report, lines, as_json, failed=report["failed"] > 0)


def bench(
    ops: Ops = None,
    kernels_of: KernelsOf = None,
    quick: Annotated[bool, typer.Option("--quick", help="A shorter run.")] = False,
    cases: Annotated[
        list[str] | None,
        typer.Option("--case", metavar="TEXT", help="Only cases whose name has this text. Repeatable."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Of the drawn steps.")] = 0,
    output: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write bench.json and the plot bench.svg there.")
    ] = None,
    saved: Annotated[
        list[str] | None,
        typer.Option("--from", metavar="FILE", help="Merge saved results, and measure nothing. Repeatable."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Time the operators, and start-up, on this GPU."""
    from jitattn.harness.bench import reports, runner

    show = (lambda line: None) if as_json else say
    if saved:
        if ops or kernels_of or quick or cases or seed:
            raise ValueError(
                "--from measures nothing, so it takes no OP, --kernels-of, --quick, --case or --seed"
            )
        report, failures = reports.merge(saved), list[str]()
        for line in (reports.describe_host(report), *map(reports.describe, report["results"])):
            show(line)
    else:
        job = {"kernels_of": kernels_of, "quick": quick, "cases": cases or [], "seed": seed}
        report, failures = runner.run(ops or [], output, show, **job)
    for line in reports.summarize(report):
        show(line)
    if output:
        reports.save(report, output)
        reports.plot(report, output)
    if as_json:
        finish(report, [], as_json)
    if failures:
        raise JitAttnError("\n".join([f"{len(failures)} failed, with no result:", *failures]))
