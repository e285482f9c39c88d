"""Eviction by age and size, least recently used first.

It takes no lock. A server holds its kernels in memory, a reader retries, and a publisher's temporary is
younger than any that is swept, so gc may run at any time.
"""

from __future__ import annotations

import os
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from jitattn.cache_tools.entry import LIMITS, MANIFEST, is_evidence
from jitattn.cache_tools.store import DAMAGED, LOCKS, TEMPORARY, Store, list_folder

# Seconds after which a leftover counts as abandoned. Publishing takes milliseconds, and a held lock is
# touched with every heartbeat. Damaged entries stay a week, for whoever wants to know what happened.
LEFTOVER_SECONDS = {TEMPORARY: 3600.0, LOCKS: 3600.0, DAMAGED: 7 * 86400.0}
TRIM_SECONDS = 600.0  # between automatic passes, each of which stats every entry


@dataclass(frozen=True)
class Usage:
    name: str
    size: int
    last_use: float


@dataclass
class Collected:
    removed: list[Usage] = field(default_factory=list)
    kept: list[Usage] = field(default_factory=list)
    leftovers: int = 0
    errors: list[str] = field(default_factory=list)


def usage(store: Store, name: str) -> Usage:
    """An entry's size and time of last use. One with no manifest is as old as can be."""
    size, last_use = 0, 0.0
    for file in LIMITS:
        with suppress(OSError):
            status = os.stat(store.path(name, file))
            size += status.st_size
            if file == MANIFEST:
                last_use = status.st_mtime
    return Usage(name, size, last_use)


def _leftovers(store: Store, now: float) -> list[str]:
    found = []
    for folder in list_folder(store.base):
        for child in list_folder(os.path.join(store.base, folder)):
            path = os.path.join(store.base, folder, child)
            if child.startswith(".gone-"):  # a deletion that was cut short
                found.append(path)
            elif folder in LEFTOVER_SECONDS:
                with suppress(OSError):
                    if now - os.lstat(path).st_mtime > LEFTOVER_SECONDS[folder]:
                        found.append(path)
    return found


def collect(
    store: Store,
    *,
    max_size: int | None = None,
    max_age: float | None = None,
    keep: Collection[str] = (),
    dry_run: bool = False,
    now: float | None = None,
) -> Collected:
    """Remove leftovers, entries unused for `max_age` seconds, and the oldest over `max_size` bytes.

    Tuning records and faults always stay.
    """
    now = time.time() if now is None else now
    result = Collected()

    def discard(path: str) -> bool:
        try:
            if not dry_run:
                store.discard(path)
        except OSError as error:
            result.errors.append(f"cannot remove {path}: {error.strerror}")
            return False
        return True

    result.leftovers = sum(map(discard, _leftovers(store, now)))
    entries = sorted((usage(store, name) for name in store.names()), key=lambda entry: entry.last_use)
    total = sum(entry.size for entry in entries)
    for entry in entries:
        too_old = max_age is not None and now - entry.last_use > max_age
        too_much = max_size is not None and total > max_size
        spared = entry.name in keep or is_evidence(entry.name)
        if (too_old or too_much) and not spared and discard(os.path.join(store.base, entry.name)):
            result.removed.append(entry)
            total -= entry.size
        else:
            result.kept.append(entry)
    return result


def trim(store: Store, max_size: int, keep: Collection[str]) -> None:
    """Hold a store to its cap after a lazy publish, unless some process has just done so. Never fails."""
    stamp = os.path.join(store.base, ".trimmed")
    with suppress(OSError):
        if not os.path.exists(stamp) or abs(time.time() - os.stat(stamp).st_mtime) > TRIM_SECONDS:
            store.write_atomically(stamp, b"")
            collect(store, max_size=max_size, keep=keep)
