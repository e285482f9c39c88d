"""The top-level commands."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from jitattn.cli.common import Arch, CacheDir, DryRun, Json, MaybeShapes, Modules, Shard, finish, note, table
from jitattn.cli.run import Recordings, recorded_artifacts
from jitattn.runtime import settings

Progress = Callable[[dict[str, Any], int, int], None]


def _describe(row: dict[str, Any]) -> str:
    return f"{row['op']} {row['arch']} {row['variant'].removeprefix('jitattn.kernels.')}"


def log_build(row: dict[str, Any], done: int, total: int) -> None:
    took = f" in {row['seconds']:.1f} s" if "seconds" in row else ""
    note(f"[{done}/{total}] {row['status']} {_describe(row)}{took}")


@contextmanager
def _progress() -> Iterator[Progress]:
    """A bar on a terminal, and a line an artifact in a log."""
    if not sys.stderr.isatty():
        yield log_build
        return
    from rich import console, progress

    columns = (progress.SpinnerColumn(), "building", progress.BarColumn(), progress.MofNCompleteColumn())
    terminal = console.Console(stderr=True)
    with progress.Progress(*columns, progress.TimeElapsedColumn(), console=terminal, transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda row, done, total: bar.update(task, completed=done, total=total)


def warmup(
    shapes: MaybeShapes = None,
    recording: Recordings = None,
    arch: Arch = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Compiles at once. Default: by cores and memory.")
    ] = None,
    cache_dir: CacheDir = None,
    dry_run: DryRun = False,
    shard: Shard = None,
    candidates: Annotated[
        bool, typer.Option("--candidates", help="Also build every config that `jitattn tune` would try.")
    ] = False,
    module: Modules = None,
    as_json: Json = False,
) -> None:
    """Build every kernel that a shapes file or a recording needs. Takes no GPU."""
    from jitattn.shapes import prebuild

    started = time.monotonic()
    recorded = recorded_artifacts(recording, shapes, shard, arch=arch, candidates=candidates)
    cache = settings.open_cache(cache_dir)
    artifacts = prebuild.needed_by_warmup(cache, shapes or (), arch, shard or (), dry_run, candidates)
    with _progress() as progress:
        report = prebuild.build(cache, [*artifacts, *recorded], jobs=jobs, dry_run=dry_run, progress=progress)
    for error in prebuild.failures(report):
        note(f"error: {error}")
    if dry_run:
        rows = report["artifacts"]
        lines = table([("remote" if "on_remote" in row else row["status"], _describe(row)) for row in rows])
        remote = sum("on_remote" in row for row in rows)
        lines.append(f"{len(rows) - report['cached'] - remote} to build, {report['cached']} cached")
        if cache.remote:
            lines[-1] += f", {remote} to fetch from {cache.remote}"
    else:
        counts = ", ".join(f"{report[status]} {status}" for status in ("built", "cached", "failed"))
        root = settings.writable_store(cache).root
        lines = [f"{counts} in {time.monotonic() - started:.1f} s; cache: {root}"]
    finish(report, lines, as_json, failed=report["failed"] > 0)


def check(
    shapes: MaybeShapes = None,
    recording: Recordings = None,
    arch: Arch = None,
    cache_dir: CacheDir = None,
    module: Modules = None,
    as_json: Json = False,
) -> None:
    """Fail unless the cache serves all of a shapes file or a recording. Takes no GPU and no compiler."""
    from jitattn.shapes import prebuild
    from jitattn.shapes.needs import needed_by
    from jitattn.shapes.winners import Winners

    recorded = recorded_artifacts(recording, shapes, None, arch=arch)
    cache = settings.open_as_a_call_would(cache_dir)
    artifacts = needed_by(shapes or (), arch, must_serve=True, unproven=False, winners=Winners(cache))
    for problem in filter(None, (layer.problem() for layer in cache.stores[bool(cache.store) :])):
        note(f"warning: the layer {problem}")
    report = prebuild.check(cache, [*artifacts, *recorded])
    lines = [f"missing {_describe(row)}: {row['reason']}" for row in report["artifacts"] if "reason" in row]
    lines.append(f"{report['cached']} cached, {report['missing']} missing")
    finish(report, lines, as_json, failed=report["missing"] > 0)


def shapes(
    logs: Annotated[
        list[str] | None, typer.Argument(metavar="[LOG]...", help="Files that JITATTN_RECORD wrote.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="PATH", help="A config.json, a model's folder, or its Hub name.")
    ] = None,
    tp: Annotated[
        int | None, typer.Option(metavar="N", help="The model's tensor-parallel size. Default: 1.")
    ] = None,
    page_size: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens in a page of its KV cache. Default: any.")
    ] = None,
    kv_dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="fp8, nvfp4, bf16 or fp16. Default: the checkpoint's.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="bf16 or fp16. Default: the config's.")
    ] = None,
    batch_invariant: Annotated[
        bool | None, typer.Option("--batch-invariant", help="For an engine's batch-invariant mode.")
    ] = None,
    trees: Annotated[bool | None, typer.Option("--trees", help="Also for trees of drafts.")] = None,
    towers: Annotated[bool | None, typer.Option("--towers", help="Also for vision and audio towers.")] = None,
    module: Modules = None,
    as_json: Json = False,
) -> None:
    """Print a shapes file that covers recorded calls, or a model."""
    import yaml

    from jitattn.shapes import from_logs, from_model, model_config

    def flow(value: object) -> str:
        return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=2**20).strip()[1:-1]

    options: dict[str, Any] = {"tp": tp, "page_size": page_size, "kv_dtype": kv_dtype, "dtype": dtype}
    options |= {"batch_invariant": batch_invariant, "trees": trees, "towers": towers}
    options = {name: value for name, value in options.items() if value is not None}
    if model and not logs:
        result = from_model.shapes_of(model_config.read(model), **options)
    elif model or not logs:
        raise ValueError("pass either the logs that JITATTN_RECORD wrote, or --model PATH")
    elif options:
        raise ValueError(f"--{next(iter(options)).replace('_', '-')} needs --model")
    else:
        result = from_logs.summarise(logs)
    lines = [f"{name}: {flow(result[name])}" for name in ("version", "arch") if name in result]
    lines.append("kernels:" if result["kernels"] else "kernels: []")
    for entry in result["kernels"]:
        lines += [f"  {'-' if name == 'op' else ' '} {name}: {flow(value)}" for name, value in entry.items()]
    finish(result, lines, as_json)


def doctor(cache_dir: CacheDir = None, as_json: Json = False) -> None:
    """Try this host's cache, compiler and GPU; say what to change."""
    from jitattn.cli.doctor import examine

    rows = examine(settings.open_as_a_call_would(cache_dir))
    failed = sum(row["status"] == "failed" for row in rows)
    lines = table([(row["status"], row["check"], row["detail"]) for row in rows])
    finish({"failed": failed, "checks": rows}, lines, as_json, failed=failed > 0)
