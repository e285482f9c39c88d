"""Working ahead of the first call: `warmup` builds a shapes file, `check` proves it, `preload` loads it."""

import itertools
import logging
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

from jitattn.cache_tools.entry import digest_of
from jitattn.cache_tools.explain import Explainer
from jitattn.cache_tools.store import Store
from jitattn.cache_tools.tiers import Cache, Found
from jitattn.core import arch as architectures
from jitattn.core.artifact import Artifact
from jitattn.core.errors import CompileError, JitAttnError, counted
from jitattn.runtime import manager, settings
from jitattn.shapes.needs import Archs, needed_by
from jitattn.shapes.schema import Source
from jitattn.shapes.winners import Winners

log = logging.getLogger("jitattn")

Row = dict[str, Any]


def _row(artifact: Artifact, status: str, found: Found | None = None, **more: object) -> Row:
    """The entry that was `found` may be that of another DSL."""
    digest, path = (digest_of(found.entry.name), found.path) if found else (artifact.digest, None)
    about = {"op": artifact.op, "arch": artifact.arch, "digest": digest, "path": path}
    return {**about, "status": status, "variant": str(artifact.variant), **more}


def _count(rows: Sequence[Row], *statuses: str) -> dict[str, int]:
    return {status: sum(row["status"] == status for row in rows) for status in statuses}


def require_writable(store: Store) -> None:
    try:
        os.mkdir(trial := store.scratch())
        os.rmdir(trial)
    except OSError as error:
        cause = store.problem() if os.path.isfile(store.root) else error.strerror
        raise JitAttnError(f"cannot write to {store.root} ({cause}): pass another --cache-dir") from None


def _build_all(
    cache: Cache, artifacts: Sequence[Artifact], jobs: int | None
) -> Generator[tuple[Artifact, Row], None, None]:
    """Each artifact with its row, as it ends. Closing the iterator, as Ctrl-C does, stops the workers."""
    from jitattn.compiler.pool import Pool, default_jobs
    from jitattn.runtime.misses import fill

    jobs = min(jobs or default_jobs(), len(artifacts))
    pool, waiting, explainer = Pool(jobs), deque(artifacts), Explainer(cache.stores)
    results: queue.SimpleQueue[tuple[Artifact, Row]] = queue.SimpleQueue()

    def build_one(artifact: Artifact) -> Row:
        tell = partial(log.info, "%s: %s", artifact)
        try:
            found, seconds = fill(cache, pool, artifact, tell, retry=True, explainer=explainer)
        except Exception as error:
            return _row(artifact, "failed", error=str(error))
        if found.path is None:
            return _row(artifact, "failed", error="it cannot be written to the cache")
        if found.tier != "built":
            return _row(artifact, "cached", found)
        return _row(artifact, "built", found, seconds=round(seconds, 2))

    def work() -> None:
        with suppress(IndexError):  # none is left
            while artifact := waiting.popleft():
                results.put((artifact, build_one(artifact)))

    try:
        for _ in range(jobs):
            # Daemons: one may be waiting on another process's lock when Ctrl-C comes.
            threading.Thread(target=work, name="jitattn-warmup", daemon=True).start()
        for _ in artifacts:
            yield results.get()
    finally:
        waiting.clear()
        pool.close()


def build(
    cache: Cache,
    artifacts: Sequence[Artifact],
    *,
    jobs: int | None = None,
    dry_run: bool = False,
    progress: Callable[[Row, int, int], None] | None = None,
) -> dict[str, Any]:
    """Build the artifacts that the cache lacks. `progress` hears `(row, done, total)` for each of those.

    Trimming the cache afterwards leaves them.
    """
    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs must be at least 1, got {jobs}")
    store, max_size = settings.writable_store(cache), settings.max_size()
    rows: dict[str, Row] = {}
    missing = []
    for artifact in artifacts:
        if found := cache.find(artifact.names, []):
            rows[artifact.digest] = _row(artifact, "cached", found)
            if found.tier == "cache" and not dry_run:
                store.mark_used(found.entry.name)
        else:
            rows[artifact.digest] = _row(artifact, "missing", path=store.path(artifact.name))
            missing.append(artifact)
            if dry_run and cache.ask_remote(artifact.names, []):
                rows[artifact.digest]["on_remote"] = True
    if missing and not dry_run:
        from jitattn.cache_tools import gc

        require_writable(store)
        done = itertools.count(1)
        for stage in ([x for x in missing if not x.follows], [x for x in missing if x.follows]):
            with closing(_build_all(cache, stage, jobs)) as results:
                for artifact, row in results:
                    rows[artifact.digest] = row
                    if progress:
                        progress(row, next(done), len(missing))
        gc.collect(store, max_size=max_size, keep={name for each in artifacts for name in each.names})
    listed = list(rows.values())
    return {**_count(listed, "built", "cached", "failed"), "artifacts": listed}


def check(cache: Cache, artifacts: Sequence[Artifact]) -> dict[str, Any]:
    """Which artifacts the cache and its layers serve, and why not. It writes nothing.

    One that only the remote has is missing, since a call for it would depend on the network.
    """
    rows, explainer = [], Explainer(cache.stores)
    for artifact in artifacts:
        notes: list[str] = []
        if found := cache.find(artifact.names, notes):
            rows.append(_row(artifact, "cached", found))
        elif cache.ask_remote(artifact.names, notes):
            reason = f"it is only on the remote {cache.remote}: `jitattn cache pull` fetches it"
            rows.append(_row(artifact, "missing", reason=reason, on_remote=True))
        else:
            reason = explainer.explain(artifact.inputs, notes, artifact.op)
            rows.append(_row(artifact, "missing", reason=reason))
    return {**_count(rows, "cached", "missing"), "artifacts": rows}


def failures(report: dict[str, Any]) -> list[str]:
    """A report's errors, with one for all the artifacts that the host fails alike."""
    errors = [row["error"] for row in report["artifacts"] if row["status"] == "failed"]
    return list({error.partition("\n")[0]: error for error in errors}.values())


def needed_by_warmup(
    cache: Cache, files: Sequence[Source], arch: Archs, shards: Sequence[str], dry_run: bool, candidates: bool
) -> list[Artifact]:
    """Warming fetches records as it fetches artifacts."""
    winners = Winners(cache, [cache] if cache.remote and not dry_run else [])
    return needed_by(files, arch, shards, must_serve=not dry_run, candidates=candidates, winners=winners)


def warmup(
    shapes: Source,
    *,
    arch: Archs = None,
    jobs: int | None = None,
    cache_dir: settings.StrPath | None = None,
    dry_run: bool = False,
    shard: str | None = None,
    candidates: bool = False,
) -> dict[str, Any]:
    """Build all that a shapes file, or a mapping of its form, needs. It takes no GPU.

    Returns the report of `jitattn warmup --json`. Raises ShapesError before anything is built, or
    CompileError after all the rest is.
    """
    cache, shards = settings.open_cache(cache_dir), [] if shard is None else [shard]
    artifacts = needed_by_warmup(cache, [shapes], arch, shards, dry_run, candidates)
    report = build(cache, artifacts, jobs=jobs, dry_run=dry_run)
    if report["failed"]:
        raise CompileError("\n".join([f"{counted(report['failed'], 'artifact')} failed:", *failures(report)]))
    return report


def preload(shapes: Source, *, arch: Archs = None) -> int:
    """Load all that `shapes` needs into this process, and return the number of artifacts.

    `arch` defaults to the visible GPUs, or with none to the file's. A miss is an error under the `error`
    policy, and is otherwise compiled before this returns.
    """
    import torch

    gpus = [architectures.device_pairing(index) for index in range(0 if arch else torch.cuda.device_count())]
    cache = manager.default()._cache
    artifacts = needed_by([shapes], arch or gpus, unproven=False, winners=Winners(cache))
    if cache.remote and not all(cache.find(artifact.names, []) for artifact in artifacts):
        winners = Winners(cache, [cache])
        artifacts = needed_by([shapes], arch or gpus, unproven=False, winners=winners)
    manager.default().provide([(artifact.key, artifact.variant) for artifact in artifacts], wait=True)
    manager.forget_choices()
    return len(artifacts)
