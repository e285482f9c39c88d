"""Entries as one tar file: an index, then each entry's files in a cache folder's layout.

Equal entries give equal bytes. Importing never extracts a path: it reads members into memory, verifies
the whole bundle, and only then publishes.
"""

from __future__ import annotations

import gzip
import io
import json
import os
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import IO, cast

from jitattn.cache_tools.entry import FORMAT, LIMITS, MANIFEST, DamagedError, Entry, is_name
from jitattn.cache_tools.signing import TrustedKeys
from jitattn.cache_tools.store import Store
from jitattn.cache_tools.tiers import is_damaged_fault

INDEX = "bundle.json"
MAX_BYTES = 4 << 30  # after decompression
MAX_ENTRIES = 50_000
_MAX_INDEX_BYTES = 256 * MAX_ENTRIES
_HEADER_BYTES = 64 << 10  # tarfile reads a header of any claimed size into memory


class BundleError(ValueError):
    """A bundle is refused."""


def export(path: str, names: Iterable[str], read: Callable[[str], Entry]) -> int:
    """Write a bundle of the named entries, whole or not at all, and return their number."""
    zipped = path.endswith((".gz", ".tgz"))
    if os.path.exists(path) and not os.path.isfile(path):  # the rename would put a file in place of /dev/null
        raise BundleError(f"{path} is not a regular file")
    path, ordered = os.path.realpath(path), sorted(set(names))
    staging = f"{path}.{os.urandom(4).hex()}.part"
    try:
        with (
            open(staging, "xb") as output,
            # With no name and no time in gzip's header, the bytes stay reproducible.
            gzip.GzipFile("", "wb", 6, output, mtime=0) if zipped else output as stream,
            tarfile.open(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT) as archive,
        ):

            def add(name: str, data: bytes) -> None:
                member = tarfile.TarInfo(name)  # mode 644, owner 0 and time 0
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
                if archive.offset > MAX_BYTES or len(ordered) > MAX_ENTRIES:
                    raise BundleError(f"a bundle holds at most {MAX_ENTRIES} entries and {MAX_BYTES} bytes")

            add(INDEX, json.dumps({"format": FORMAT, "entries": ordered}, indent=1).encode())
            for name in ordered:
                for file, data in read(name).files.items():
                    add(f"v{FORMAT}/{name}/{file}", data)
        os.replace(staging, path)
    finally:
        with suppress(OSError):
            os.unlink(staging)
    return len(ordered)


class _Metered(io.RawIOBase):
    """A stream that gives only as many bytes as it has been told to expect."""

    def __init__(self, stream: IO[bytes] | gzip.GzipFile) -> None:
        self._stream, self._total, self.allowance = stream, 0, _HEADER_BYTES

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self._total, self.allowance = self._total + len(data), self.allowance - len(data)
        if self._total > MAX_BYTES:
            raise BundleError(f"it expands past the limit of {MAX_BYTES} bytes")
        if self.allowance < 0:
            raise BundleError(f"a header is over the limit of {_HEADER_BYTES} bytes")
        return data


def _members(file: IO[bytes]) -> Iterator[tuple[str, str, bytes]]:
    """`(entry name, file, content)` of each member; the index has no entry name."""
    file.seek(0)
    compressed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    stream = _Metered(gzip.GzipFile(fileobj=file) if compressed else file)
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            name, _, base = member.name.removeprefix(f"v{FORMAT}/").rpartition("/")
            if member.type != tarfile.REGTYPE or member.issparse():
                raise BundleError(f"{member.name[:200]!r} is not a plain file")
            if member.name != INDEX and not (is_name(name) and base in LIMITS):
                raise BundleError(f"{member.name[:200]!r} is not a file of a cache entry")
            if member.size > (limit := LIMITS.get(base, _MAX_INDEX_BYTES)):
                raise BundleError(f"{member.name} is over the limit of {limit} bytes")
            stream.allowance = member.size + _HEADER_BYTES
            content = archive.extractfile(member)
            yield name, base, content.read() if content else b""
        # tarfile stops at the first end mark, and would drop a second bundle that was joined to this one.
        stream.allowance = MAX_BYTES
        while padding := cast(IO[bytes], archive.fileobj).read(_HEADER_BYTES):
            if padding.strip(b"\0"):
                raise BundleError("more data follows its end: pass bundles as separate files, not joined")


def _listed(index: tuple[str, str, bytes] | None) -> list[str]:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        fields = json.loads(index[2] if index and index[1] == INDEX else b"")
        version, names = fields["format"], list(fields["entries"])
        if version == FORMAT and len(names) <= MAX_ENTRIES and all(map(is_name, names)):
            return names
    raise BundleError(
        f"it does not start with a {INDEX} of format {FORMAT} and at most {MAX_ENTRIES} entries"
    )


def _entries(file: IO[bytes], trusted: TrustedKeys | None) -> Iterator[Entry]:
    members = _members(file)
    for expected in _listed(next(members, None)):
        files: dict[str, bytes] = {}
        while MANIFEST not in files:
            name, base, content = next(members, ("", "", b""))
            if name != expected or base in files:
                raise BundleError(f"it is cut short or out of order at {expected}")
            files[base] = content
        try:
            entry = Entry(expected, files)
        except DamagedError as error:
            raise BundleError(f"{expected}: {error}") from None
        if trusted and not trusted.accepts(entry):
            raise BundleError(f"{expected} is not signed by a trusted key")
        yield entry
    if next(members, None):
        raise BundleError("it has files that its index does not list")


def _checked(path: str, file: IO[bytes], trusted: TrustedKeys | None) -> Iterator[Entry]:
    try:
        yield from _entries(file, trusted)
    except (ValueError, tarfile.TarError, EOFError, zlib.error, OSError, RecursionError) as error:
        cause = error if isinstance(error, BundleError) else f"it is not a whole tar file ({error})"
        raise BundleError(f"{path} is refused: {cause}") from None


def import_bundles(store: Store, paths: Sequence[str], trusted: TrustedKeys | None = None) -> tuple[int, int]:
    """Merge bundles into a store, all or none. Returns the numbers of entries added and already present."""
    with ExitStack() as stack:
        try:
            files = [(path, stack.enter_context(open(path, "rb"))) for path in paths]
        except OSError as error:
            raise BundleError(f"{error.filename}: {error.strerror}") from None
        total = 0
        for path, file in files:
            for entry in _checked(path, file, trusted):
                total += 1
                with suppress(DamagedError):
                    if entry.revision and entry.unsigns(store.read(entry.name)):
                        raise BundleError(f"{path} is refused: {entry.name} is unsigned, and ours is signed")
        entries = (entry for path, file in files for entry in _checked(path, file, trusted))
        added = sum(store.add(entry) for entry in entries if not is_damaged_fault(store, entry))
    return added, total - added
