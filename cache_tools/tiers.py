"""The search order, and the cycle that fills a miss: look, lock, look again, fetch or build, publish."""

from __future__ import annotations

import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING

from jitattn.cache_tools.entry import FAULTS, DamagedError, Entry, digest_of
from jitattn.cache_tools.store import LOCKS, Store

if TYPE_CHECKING:
    from jitattn.cache_tools.remote import Remote
    from jitattn.cache_tools.signing import TrustedKeys

log = logging.getLogger("jitattn.cache")

FROZEN_AFTER = 60.0  # outlasts NFS attribute caching and a pause for swap
FAILURE_SECONDS = 60.0  # covers one job's ranks starting, and does not outlive a fix to the host
REMOTE_PAUSE = 300.0  # a remote that is down costs one time-out in this long, not one a kernel
UNTRUSTED = "is not signed by a trusted key"
FORBIDS = "answers 403, for what it lacks or because its credentials are wrong"

Names = str | Sequence[str]  # of one entry, or of several that serve alike, the preferred first


class BuildFailedError(Exception):
    """A build failed in a way that any other process would repeat."""


class Found:
    """An entry, its tier (`cache`, `layer`, `remote` or `built`), and its file if it is on disk."""

    def __init__(self, entry: Entry, tier: str, path: str | None) -> None:
        self.entry, self.tier, self.path = entry, tier, path


class Cache:
    """A writable store, then read-only layers, then a remote. Safe across threads and processes.

    Methods add to `notes` a sentence for each copy of the entry that they passed over.
    """

    def __init__(
        self,
        store: Store | None,
        layers: Sequence[Store] = (),
        remote: Remote | None = None,
        trusted: TrustedKeys | None = None,
        frozen_after: float = FROZEN_AFTER,
    ) -> None:
        self.store, self.remote, self.trusted, self.frozen_after = store, remote, trusted, frozen_after
        self.stores = [store, *layers] if store else list(layers)
        self._warned: set[str] = set()
        self._remote_resumes = 0.0

    def find(self, names: Names, notes: list[str], *, repair: bool = False) -> Found | None:
        """Look on disk. Writes nothing, unless `repair` lets it set a damaged entry aside."""
        return next(self.find_all(names, notes, repair=repair), None)

    def find_all(self, names: Names, notes: list[str], *, repair: bool = False) -> Iterator[Found]:
        """As `find`, for the copy in each store."""
        for name, store in itertools.product(_listed(names), self.stores):
            try:
                entry = store.read(name)
            except DamagedError as error:
                notes.append(f"the entry in {store.root} is damaged: {error}")
                if repair and store is self.store and not name.startswith(FAULTS):  # that still stands
                    log.warning("setting aside %s: %s", os.path.dirname(store.path(name)), error)
                    with suppress(OSError):
                        store.set_aside(name)
            except OSError as error:
                notes.append(f"the entry in {store.root} cannot be read: {error.strerror}")
            else:
                if entry and store is self.store:
                    yield Found(entry, "cache", store.path(name))
                elif entry and self._trusts(entry, store.root, notes):
                    yield Found(entry, "layer", store.path(name))

    def names(self, group: str) -> list[str]:
        """A group's entries on disk, in any store."""
        return sorted({name for store in self.stores for name in store.names(group)})

    def obtain(self, names: Names, build: Callable[[list[str]], Entry], *, retry: bool = False) -> Found:
        """The entry, from any tier or else from `build(notes)`, which one process runs for all.

        A recent BuildFailedError of any process is raised again, unless `retry` is set.
        """
        notes: list[str] = []
        name = _listed(names)[0]
        with self._turn(names):
            found = self.find(names, notes, repair=True) or self.fetch(names, notes)
            if found:
                return found
            if not retry:
                self._raise_recent_failure(name)
            try:
                entry = build(notes)
            except BuildFailedError as error:
                if self.store:
                    with suppress(OSError):
                        self.store.write_atomically(_failure_path(self.store, name), str(error).encode())
                raise
            return Found(entry, "built", self._publish(entry))

    def fetch(self, names: Names, notes: list[str]) -> Found | None:
        """Read through from the remote, within its time-out."""
        entry = self.ask_remote(names, notes)
        return Found(entry, "remote", self._publish(entry)) if entry else None

    def ask_remote(self, names: Names, notes: list[str]) -> Entry | None:
        """The remote's entry, if it is whole and trusted. Writes nothing."""
        if self.remote is None:
            return None
        if time.monotonic() < self._remote_resumes:
            notes.append(f"the remote {self.remote} failed a moment ago, and was not asked")
            return None
        for name in _listed(names):
            try:
                entry = self.remote.read(name)
            except (DamagedError, OSError) as error:
                notes.append(f"the remote {self.remote} failed: {error}")
                self.warn_once("remote", f"{notes[-1]}; going on without it")
                if isinstance(error, OSError):
                    self._remote_resumes = time.monotonic() + REMOTE_PAUSE
                    break
            else:
                if entry and self._trusts(entry, str(self.remote), notes):
                    return entry
        if self.remote.forbids:
            notes.append(f"the remote {self.remote} {FORBIDS}")
        return None

    def remote_names(self, group: str) -> list[str] | None:
        """A group's entries on the remote, or None if it is of a kind that cannot list them."""
        if self.remote is None or time.monotonic() < self._remote_resumes:
            return []
        try:
            return None if self.remote.read_only else self.remote.names(group)
        except OSError as error:
            # No pause: a bucket that may not be listed still serves entries by name.
            self.warn_once("list", f"cannot list the remote {self.remote}: {error}")
            return None

    def refresh(self, names: Iterable[str]) -> set[str]:
        """Store those of the remote's entries that are newer than ours, and return their names."""
        return {name for name in names if (entry := self.ask_remote(name, [])) and self.update(entry)}

    def update(self, entry: Entry) -> bool:
        """Store an entry unless some copy on disk is as new, and say whether this call did."""
        if any(found.entry.revision >= entry.revision for found in self.find_all(entry.name, [])):
            return False
        if self.store and is_damaged_fault(self.store, entry):
            return False
        try:
            return self.store is not None and self.store.add(entry)
        except OSError as error:
            self.warn_once("publish", f"cannot write to the cache ({error})")
            return False

    def _turn(self, names: Names) -> AbstractContextManager[None]:
        if self.store is None:
            return nullcontext()
        from jitattn.cache_tools.locks import turn  # a hit has no need of it

        return turn(self.store, _listed(names)[0], lambda: bool(self.find(names, [])), self.frozen_after)

    def _trusts(self, entry: Entry, place: str, notes: list[str]) -> bool:
        if self.trusted is None or self.trusted.accepts(entry):
            return True
        notes.append(f"the entry in {place} {UNTRUSTED}")
        self.warn_once(f"trust {place}", f"ignoring entries in {place} that no trusted key has signed")
        return False

    def _publish(self, entry: Entry) -> str | None:
        """Store the entry if at all possible. Either way the caller goes on with the bytes that it has."""
        try:
            if self.store is None:
                raise OSError("this user has no cache folder of their own")
            if not self.store.publish(entry):
                self.store.read(entry.name)  # raises if what is in the way is of no use
        except (OSError, DamagedError) as error:
            advice = "kernels are kept in memory only; set JITATTN_CACHE_DIR to a writable folder"
            self.warn_once("publish", f"cannot write to the cache ({error}): {advice}")
            return None
        return self.store.path(entry.name)

    def _raise_recent_failure(self, name: str) -> None:
        if self.store:
            with suppress(OSError), open(_failure_path(self.store, name), errors="replace") as stream:
                if abs(time.time() - os.fstat(stream.fileno()).st_mtime) < FAILURE_SECONDS:
                    note = f"(a failure of the last {FAILURE_SECONDS:g} s, not tried again)"
                    raise BuildFailedError(f"{stream.read(1 << 16)}\n{note}")

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)


def is_damaged_fault(store: Store, entry: Entry) -> bool:
    """Whether an entry would replace a damaged fault. That may be the newer, so only `tune` does."""
    try:
        if entry.revision and entry.name.startswith(FAULTS):
            store.read(entry.name)
    except (DamagedError, OSError):
        return True
    return False


def _listed(names: Names) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _failure_path(store: Store, name: str) -> str:
    return os.path.join(store.base, LOCKS, f"{digest_of(name)}.failed")
