"""The `jitattn cache` commands that move entries: bundles and the remote."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from jitattn.cache_tools import bundle
from jitattn.cache_tools.entry import Entry, is_evidence
from jitattn.cache_tools.tiers import Cache
from jitattn.cli.cache import open_source, read_whole
from jitattn.cli.common import Arch, CacheDir, Json, Modules, OnlyShapes, Shard, finish
from jitattn.core.errors import JitAttnError, counted
from jitattn.runtime import settings

if TYPE_CHECKING:
    from jitattn.cache_tools.remote import Remote

RemoteUrls = Annotated[
    list[str] | None, typer.Option("--remote", metavar="URL", help="In place of JITATTN_REMOTE. Repeatable.")
]


def _select(
    cache_dir: str | None, shapes: list[str] | None, arch: list[str] | None, shard: list[str] | None = None
) -> tuple[list[str], Callable[[str], Entry]]:
    """The names to send and how to read them: the whole folder, or all that a shapes file needs."""
    from jitattn.shapes import prebuild
    from jitattn.shapes.needs import needed_by
    from jitattn.shapes.winners import Winners

    if not shapes:
        if arch or shard:
            raise ValueError("--arch and --shard need --shapes")
        store, names = open_source(cache_dir)
        return names, partial(read_whole, store)
    cache = settings.open_cache(cache_dir)
    artifacts = needed_by(shapes, arch, shard or (), winners=(winners := Winners(cache)))
    if missing := [row for row in prebuild.check(cache, artifacts)["artifacts"] if "reason" in row]:
        first = "{op} {arch} {variant}: {reason}".format(**missing[0])
        lack = f"the cache lacks {counted(len(missing), 'artifact')}"
        raise JitAttnError(f"{lack}, so run `jitattn warmup`; the first is {first}")

    def read(name: str) -> Entry:
        notes: list[str] = []
        if copies := [found.entry for found in cache.find_all(name, notes)]:
            return max(copies, key=lambda entry: entry.revision)
        raise JitAttnError(f"{name}: {notes[0] if notes else 'it has just been removed'}")

    names = [next((x for x in item.names if cache.find(x, [])), item.name) for item in artifacts]
    return [*names, *sorted(winners.used)], read


def _open_remotes(urls: list[str] | None) -> list[Remote]:
    if not (urls := urls or list(filter(None, [settings.variable("JITATTN_REMOTE")]))):
        raise ValueError("there is no remote: pass --remote or set JITATTN_REMOTE")
    return [settings.open_remote(url) for url in dict.fromkeys(urls)]


def _all_names(source: Remote) -> list[str]:
    if source.read_only:
        raise ValueError(f"{source} cannot be listed: pass --shapes")
    try:
        names = source.names()
    except OSError as error:
        raise JitAttnError(f"the remote {source} failed: {error}") from None
    if not names:
        raise JitAttnError(f"the remote {source} has no entries: check the URL, or run `jitattn cache push`")
    return names


def export(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="The tar file to write; .gz and .tgz are gzipped.")
    ],
    shapes: OnlyShapes = None,
    arch: Arch = None,
    shard: Shard = None,
    cache_dir: CacheDir = None,
    module: Modules = None,
    as_json: Json = False,
) -> None:
    """Write entries to one reproducible tar file."""
    names, read = _select(cache_dir, shapes, arch, shard)
    try:
        count = bundle.export(file, names, read)
    except OSError as error:
        raise JitAttnError(f"cannot write {file}: {error.strerror}") from None
    finish({"exported": count, "path": file}, [f"{counted(count, 'entry')} exported to {file}"], as_json)


def import_(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Bundles, plain or gzipped.")],
    cache_dir: CacheDir = None,
    as_json: Json = False,
) -> None:
    """Merge bundles into the cache. If any is unsound, nothing is written."""
    cache = settings.open_cache(cache_dir)
    added, present = bundle.import_bundles(settings.writable_store(cache), files, cache.trusted)
    finish({"imported": added, "present": present}, [f"{added} imported, {present} already present"], as_json)


def push(
    remote: RemoteUrls = None,
    shapes: OnlyShapes = None,
    arch: Arch = None,
    cache_dir: CacheDir = None,
    module: Modules = None,
    as_json: Json = False,
) -> None:
    """Upload the entries that the remote lacks, and newer tuning records."""
    targets = _open_remotes(remote)
    for target in targets:
        if target.read_only:
            raise ValueError(f"{target} is read-only: push to the folder or bucket behind it")
    (names, read), pushed = _select(cache_dir, shapes, arch), 0
    for target in targets:
        try:
            pushed += sum(target.add(read(name)) for name in names)
        except OSError as error:
            raise JitAttnError(f"the remote {target} failed: {error}") from None
    result = {"pushed": pushed, "present": len(names) * len(targets) - pushed}
    finish(result, [f"{pushed} pushed, {result['present']} already present"], as_json)


def pull(
    remote: RemoteUrls = None,
    shapes: OnlyShapes = None,
    arch: Arch = None,
    cache_dir: CacheDir = None,
    module: Modules = None,
    as_json: Json = False,
) -> None:
    """Download the entries that the cache lacks, and newer tuning records."""
    from jitattn.shapes.needs import needed_by
    from jitattn.shapes.winners import Winners

    sources, local = _open_remotes(remote), settings.open_cache(cache_dir)
    store = settings.writable_store(local)
    caches = [Cache(store, remote=source, trusted=local.trusted) for source in sources]
    serving: dict[str, list[str]] = {}
    if shapes:
        winners = Winners(Cache(store, local.stores[1:], trusted=local.trusted), caches)
        serving = {item.name: item.names for item in needed_by(shapes, arch, winners=winners)}
        names = [*serving, *sorted(winners.fetched | winners.used.intersection(store.names()))]
        updated = winners.fetched
    elif arch:
        raise ValueError("--arch needs --shapes")
    else:
        names = sorted({name for source in sources for name in _all_names(source)})
        updated = {name for cache in caches for name in cache.refresh(filter(is_evidence, names))}
    wanted = [name for name in names if not caches[0].find(serving.get(name, name), [], repair=True)]
    problems = []
    for name in wanted:
        notes: list[str] = []
        found = next(filter(None, (cache.fetch(serving.get(name, name), notes) for cache in caches)), None)
        if not found or not found.path:
            cause = "it cannot be written to the cache" if found else "; ".join(notes) or "not on the remote"
            problems.append(f"{name}: {cause}")
    counts = {
        "pulled": len(updated) + len(wanted) - len(problems),
        "present": len(names) - len(updated) - len(wanted),
        "failed": len(problems),
    }
    summary = "{pulled} pulled, {present} already present, {failed} failed".format(**counts)
    finish({**counts, "problems": problems}, [*problems, summary], as_json, failed=bool(problems))
