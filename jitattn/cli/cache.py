"""The `jitattn cache` commands that work on one folder."""

import os
from datetime import datetime, timezone
from typing import Annotated, Any

import typer

from jitattn.cache_tools.entry import DamagedError, Entry, digest_of, is_evidence
from jitattn.cache_tools.explain import differences
from jitattn.cache_tools.gc import collect, usage
from jitattn.cache_tools.signing import Signer
from jitattn.cache_tools.store import Store
from jitattn.cli import run
from jitattn.cli.common import Arch, CacheDir, DryRun, Json, Modules, finish, human_size, table
from jitattn.cli.tuning_status import describe_entry
from jitattn.core.artifact import identify
from jitattn.core.errors import JitAttnError, counted
from jitattn.core.keys import Variant
from jitattn.core.toolchain import DSL_VERSIONS
from jitattn.intercept.identity import is_intercepted
from jitattn.runtime import settings

_NO_BUILDER = "its builder is not installed (see --module)"


def open_store(cache_dir: str | None, *, may_be_absent: bool = False) -> tuple[Store, list[str]]:
    """A store and the names of its entries. One that is missing or cannot be read is not an empty one."""
    store = settings.writable_store(settings.open_cache(cache_dir))
    try:
        os.lstat(store.root)
    except OSError as error:
        if may_be_absent and isinstance(error, FileNotFoundError):
            return store, []
    if problem := store.problem():
        raise ValueError(f"the cache {problem}")
    try:
        return store, list(store.names(strict=True))
    except OSError as error:
        raise ValueError(f"the cache {error.filename} cannot be read: {error.strerror}") from None


def open_source(cache_dir: str | None) -> tuple[Store, list[str]]:
    """As `open_store`, for a command whose success would say nothing if there were no entries."""
    store, names = open_store(cache_dir)
    if not names:
        raise JitAttnError(f"the cache {store.root} has no entries: check the path, or run `jitattn warmup`")
    return store, names


def read_whole(store: Store, name: str) -> Entry:
    """An entry that is listed, or an error that says what is wrong with it."""
    try:
        if entry := store.read(name):
            return entry
        cause = "it has just been removed"
    except (DamagedError, OSError) as error:
        cause = str(error)
    raise JitAttnError(f"{os.path.dirname(store.path(name))}: {cause}")


def _listing(store: Store, name: str, current: dict[str, dict[str, Any] | None]) -> dict[str, Any]:
    """One row of `ls`. `current` remembers today's sources and toolchain for each builder and target."""
    used = usage(store, name)
    when = datetime.fromtimestamp(used.last_use, timezone.utc).isoformat(timespec="seconds")
    row = {"op": "?", "arch": "?", "variant": name.partition("/")[0], "digest": digest_of(name)}
    facts = {"path": store.path(name), "size": used.size, "last_use": when}
    if not (manifest := store.manifest(name)):
        return {**row, **facts, "state": "damaged", "reason": "its manifest cannot be read"}
    if is_evidence(name):
        return {**row, **facts, **describe_entry(store, name)}
    stored, labels = manifest["inputs"], manifest["labels"]
    if is_intercepted(stored):
        return {**row, **facts, **run.describe_entry(stored)}
    variant = Variant(stored["builder"], **stored.get("params", {}))
    row |= {"op": str(labels.get("op", "?")), "arch": str(labels.get("arch", "?")), "variant": str(variant)}
    target = str(stored.get("target"))
    if (build := f"{variant.builder} {target}") not in current:
        try:
            current[build] = identify(variant, target)[0]
        except ValueError:
            current[build] = None
    if (today := current[build]) is None:
        reason = "this release has no such builder" if variant.builder.startswith("jitattn.") else _NO_BUILDER
        return {**row, **facts, "state": "stale", "reason": reason}
    if stored.get("dsl") in DSL_VERSIONS:
        today = {**today, "dsl": stored["dsl"]}
    changes = differences({**today, "params": variant.params, "target": stored.get("target")}, stored)
    return {**row, **facts, "state": "stale" if changes else "current", "reason": "; ".join(changes.values())}


def ls(cache_dir: CacheDir = None, module: Modules = None, as_json: Json = False) -> None:
    """List the entries. A stale one has other sources or another toolchain than today's."""
    # The default cache does not exist until the first build.
    named = cache_dir or settings.variable("JITATTN_CACHE_DIR")
    (store, names), current = open_store(cache_dir, may_be_absent=not named), dict[str, Any]()
    rows = [_listing(store, name, current) for name in names]
    rows.sort(key=lambda row: (row["op"], row["arch"], row["variant"]))
    size = sum(row["size"] for row in rows)
    cells = [("OP", "ARCH", "DIGEST", "SIZE", "LAST USE (UTC)", "STATE", "VARIANT")]
    for row in rows:
        when = row["last_use"][:16].replace("T", " ")
        facts = row["digest"][:12], human_size(row["size"]), when, row["state"]
        cells.append((row["op"], row["arch"], *facts, row["variant"].removeprefix("jitattn.kernels.")))
    lines = table(cells if rows else [])
    if unknown := sum(row["reason"] == _NO_BUILDER for row in rows):
        lines.append(f"{unknown} stale for lack of an installed builder: pass --module for your own")
    lines.append(f"{counted(len(rows), 'entry')}, {human_size(size)} in {store.root}")
    finish({"size": size, "entries": rows}, lines, as_json)


def verify(
    cache_dir: CacheDir = None,
    signed: Annotated[
        bool, typer.Option("--signed", help="Also require one of JITATTN_TRUSTED_KEYS.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check every entry against its checksums. Changes nothing."""
    trusted = settings.open_cache(cache_dir).trusted
    if signed and trusted is None:
        raise ValueError("--signed needs JITATTN_TRUSTED_KEYS")
    (store, names), problems = open_source(cache_dir), []
    for name in names:
        try:
            entry = read_whole(store, name)
            if signed and trusted and not trusted.accepts(entry):
                problems.append(f"{os.path.dirname(store.path(name))}: not signed by a trusted key")
        except JitAttnError as error:
            problems.append(str(error))
    result = {"ok": len(names) - len(problems), "failed": len(problems), "problems": problems}
    finish(result, [*problems, f"{result['ok']} ok, {len(problems)} failed"], as_json, failed=bool(problems))


def gc(
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Such as 500MB. Default: JITATTN_CACHE_MAX_SIZE, or 2GiB."),
    ] = None,
    max_age: Annotated[str | None, typer.Option(metavar="AGE", help="Since last use, such as 30d.")] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Spare what this shapes file or recording needs. Repeatable."),
    ] = None,
    arch: Arch = None,
    dry_run: DryRun = False,
    cache_dir: CacheDir = None,
    module: Modules = None,
    as_json: Json = False,
) -> None:
    """Evict entries by age and size. Abandoned files go too."""
    from jitattn.intercept.prebuild import plan as plan_recordings
    from jitattn.shapes.needs import needed_by
    from jitattn.shapes.winners import Winners

    if arch and not keep:
        raise ValueError("--arch chooses what --keep spares, and needs it")
    recordings = list(filter(os.path.isdir, keep or ()))
    shapes = [path for path in keep or () if path not in recordings]
    needed = needed_by(shapes, arch, winners=Winners(settings.open_cache(cache_dir)))
    needed += plan_recordings(recordings)
    done = collect(
        open_store(cache_dir, may_be_absent=not cache_dir)[0],
        max_size=settings.max_size() if max_size is None else settings.parse_size("--max-size", max_size),
        max_age=None if max_age is None else settings.parse_age("--max-age", max_age),
        keep={name for artifact in needed for name in artifact.names},
        dry_run=dry_run,
    )
    freed, size = (sum(entry.size for entry in entries) for entries in (done.removed, done.kept))
    names, verb = [entry.name for entry in done.removed], "would remove" if dry_run else "removed"
    result = {"removed": len(names), "freed": freed, "kept": len(done.kept), "size": size, "entries": names}
    gone = f"{counted(len(names), 'entry')} ({human_size(freed)}) and {counted(done.leftovers, 'leftover')}"
    left = f"{counted(len(done.kept), 'entry')} ({human_size(size)})"
    lines = [*(names if dry_run else []), *done.errors, f"{verb} {gone}, leaving {left}"]
    result |= {"leftovers": done.leftovers, "errors": done.errors}
    finish(result, lines, as_json, failed=bool(done.errors))


def sign(
    key: Annotated[
        list[str], typer.Option(metavar="FILE", help="An Ed25519 private key in PEM form. Repeatable.")
    ],
    cache_dir: CacheDir = None,
    as_json: Json = False,
) -> None:
    """Sign every entry. Signatures travel with `export`, `push` and copies of the folder."""
    cache = settings.open_cache(cache_dir)
    if cache.remote and cache.trusted is None:
        raise ValueError(
            f"the cache may hold unchecked code from {cache.remote}, which signing would vouch for: "
            "set JITATTN_TRUSTED_KEYS or unset JITATTN_REMOTE, and warm an empty cache"
        )
    signer, (store, names) = Signer(*key), open_source(cache_dir)
    added = [store.add(signer.sign(read_whole(store, name))) for name in names]
    result = {"signed": sum(added), "present": len(added) - sum(added)}
    finish(result, [f"{result['signed']} signed, {result['present']} already signed"], as_json)


def soak(
    processes: Annotated[int, typer.Option(min=1, max=64, metavar="N")] = 16,
    operations: Annotated[int, typer.Option(min=1, max=1_000_000, metavar="N")] = 10_000,
    seed: Annotated[int, typer.Option(metavar="N")] = 0,
    cache_dir: CacheDir = None,
    as_json: Json = False,
) -> None:
    """Stress the cache's mount. In a scratch folder, processes look up, publish, collect and get killed."""
    from jitattn.cache_tools.soak import FAULTS, run

    store = settings.writable_store(settings.open_cache(cache_dir))
    try:
        result = run(store, processes, operations, seed)
    except OSError as error:
        raise JitAttnError(f"cannot soak {store.root}: {error}") from None
    lines = [", ".join(f"{count} {what}" for what, count in result.items())]
    finish(result, lines, as_json, failed=any(result[fault] for fault in FAULTS))
