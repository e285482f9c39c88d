"""One cache folder.

    v1/<group>/<digest>/{manifest.json, kernel.so, signatures}
    v1/.tmp/  v1/.locks/  v1/.damaged/

An entry appears and disappears by the rename of its whole folder, so readers take no lock and never see
half of one. Nothing is synced to disk: what a power cut tears, the checksums catch. Modes follow the umask.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jitattn.cache_tools.entry import (
    FORMAT,
    LIMITS,
    MANIFEST,
    PAYLOAD,
    SIGNATURES,
    DamagedError,
    Entry,
    digest_of,
    is_name,
    parse_manifest,
)

TEMPORARY, LOCKS, DAMAGED = ".tmp", ".locks", ".damaged"
# A second read sees past one replacement of the entry, or one stale NFS handle; the third is margin.
READ_ATTEMPTS = 3
# A use is written down at most hourly: fine enough for eviction, and a thousand ranks write nothing.
USE_RESOLUTION = 3600.0


def list_folder(path: str) -> list[str]:
    """The names in a folder, in order; none if it cannot be listed."""
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def _list_strictly(path: str) -> list[str]:
    """As `list_folder`, but a folder that is there and cannot be read raises OSError."""
    try:
        return sorted(os.listdir(path))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _read_file(folder: str, file: str) -> bytes | None:
    try:
        with open(os.path.join(folder, file), "rb") as stream:
            # One byte past the limit is enough for the entry to refuse it.
            return stream.read(min(os.fstat(stream.fileno()).st_size, LIMITS[file] + 1))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def _rename(source: str, target: str) -> bool:
    """False for a folder that overlayfs will not move, as it came with the image. It can still be deleted."""
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return False
    return True


class Store:
    """The entries under `root`. A `private` store creates `root` for its owner alone."""

    def __init__(self, root: str | os.PathLike[str], *, private: bool = False) -> None:
        self.root, self.private = os.path.abspath(root), private
        self.base = os.path.join(self.root, f"v{FORMAT}")

    def path(self, name: str, file: str = PAYLOAD) -> str:
        return os.path.join(self.base, name, file)

    def groups(self, *, strict: bool = False) -> list[str]:
        """The folders of entries, one for each builder."""
        folders = _list_strictly(self.base) if strict else list_folder(self.base)
        return [folder for folder in folders if not folder.startswith(".")]

    def names(self, group: str | None = None, *, strict: bool = False) -> Iterator[str]:
        """The names of all entries, or of one group's, in order.

        A folder that cannot be read counts as empty. With `strict`, it raises OSError.
        """
        listing = _list_strictly if strict else list_folder
        for folder in [group] if group else self.groups(strict=strict):
            found = (f"{folder}/{digest}" for digest in listing(os.path.join(self.base, folder)))
            yield from filter(is_name, found)

    def problem(self) -> str | None:
        """Why `root` is no folder to read entries from, or None if it is one."""
        try:
            if not stat.S_ISDIR(os.stat(self.root).st_mode):
                return f"{self.root} is a file, not a folder: unpack a bundle with `jitattn cache import`"
            self.groups(strict=True)
        except FileNotFoundError:
            return f"{self.root}: no such folder"
        except OSError as error:
            return f"{self.root} cannot be read: {error.strerror}"
        return None

    def read(self, name: str) -> Entry | None:
        """The verified entry, or None if there is none. Raises DamagedError or OSError."""
        for _ in range(READ_ATTEMPTS - 1):
            with suppress(DamagedError, OSError):
                return self._read_once(name)
        return self._read_once(name)

    def _read_once(self, name: str) -> Entry | None:
        folder = os.path.join(self.base, name)
        try:
            os.lstat(folder)  # not `exists`, which would take a stale handle for absence
        except (FileNotFoundError, NotADirectoryError):
            return None
        files = {file: _read_file(folder, file) for file in LIMITS}
        return Entry(name, {file: data for file, data in files.items() if data is not None})

    def manifest(self, name: str) -> dict[str, Any] | None:
        """An entry's manifest alone, or None if it cannot be had."""
        try:
            return parse_manifest(name, _read_file(os.path.join(self.base, name), MANIFEST) or b"")
        except (DamagedError, OSError):
            return None

    def mark_used(self, name: str) -> None:
        """Keep the time of last use in the manifest's mtime. Never fails."""
        path = self.path(name, MANIFEST)
        with suppress(OSError):
            if time.time() - os.stat(path).st_mtime > USE_RESOLUTION:
                os.utime(path)

    def folder(self, name: str) -> str:
        """The path of a folder of the store, created if need be."""
        os.makedirs(self.root, 0o700 if self.private else 0o777, exist_ok=True)
        path = os.path.join(self.base, name)
        os.makedirs(path, exist_ok=True)
        return path

    def scratch(self, folder: str = TEMPORARY, prefix: str = "") -> str:
        """A path that no other process will choose, on the store's own file system."""
        return os.path.join(self.folder(folder), prefix + os.urandom(8).hex())

    def publish(self, entry: Entry) -> bool:
        """Store an entry, and say whether this call did. The first of two writers wins."""
        staging = self.scratch()
        try:
            os.mkdir(staging)
            for file, data in entry.files.items():
                with open(os.path.join(staging, file), "xb") as stream:
                    stream.write(data)
            group, _, digest = entry.name.partition("/")
            target = os.path.join(self.folder(group), digest)
            try:
                os.rename(staging, target)
            except OSError as error:
                if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
                    return False
                raise
            return True
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def add(self, entry: Entry) -> bool:
        """Publish over a damaged, older or less signed copy, and say whether anything changed."""
        try:
            stored = self.read(entry.name)
        except DamagedError:
            self.set_aside(entry.name)
            stored = None
        wanted = entry.over(stored)
        if wanted is None:
            return False
        if stored is not None and stored.files[MANIFEST] == wanted.files[MANIFEST]:
            self.write_atomically(self.path(entry.name, SIGNATURES), wanted.files[SIGNATURES])
            return True
        if stored is not None:
            self.discard(os.path.join(self.base, entry.name))
        return self.publish(wanted)

    def write_atomically(self, path: str, data: bytes) -> None:
        staging = self.scratch()
        try:
            with open(staging, "xb") as stream:
                stream.write(data)
            os.replace(staging, path)
        finally:
            with suppress(OSError):
                os.unlink(staging)

    def set_aside(self, name: str) -> None:
        """Move a damaged entry out of the way, and keep it for a post-mortem until gc."""
        with suppress(FileNotFoundError):
            aside = self.scratch(DAMAGED, digest_of(name)[:12] + "-")
            if not _rename(folder := os.path.join(self.base, name), aside):
                with suppress(OSError):
                    shutil.copytree(folder, aside, symlinks=True)
                shutil.rmtree(folder)
            with suppress(OSError):
                os.utime(aside)  # gc counts its stay from now

    def discard(self, path: str) -> None:
        """Delete a file or folder of the store, all at once as others see it where it can be renamed."""
        # Beside the original, as a full disk may refuse to create even the folder for temporaries.
        doomed = os.path.join(os.path.dirname(path), f".gone-{os.urandom(8).hex()}")
        with suppress(FileNotFoundError):
            if not _rename(path, doomed):
                shutil.rmtree(path)  # a reader may see a part of it, which is damage and so a miss
            elif os.path.isdir(doomed) and not os.path.islink(doomed):
                shutil.rmtree(doomed, ignore_errors=True)
            else:
                os.unlink(doomed)
