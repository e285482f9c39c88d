"""A store behind an fsspec URL. It has a cache folder's layout, so a web server on one is a remote too."""

from __future__ import annotations

import io
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from jitattn.cache_tools.entry import FORMAT, LIMITS, MANIFEST, SIGNATURES, DamagedError, Entry, is_name

T = TypeVar("T")

_DRIVERS = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}


def _redact(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "***@", text)


class _Download(io.BytesIO):
    """Ends a transfer at its limit. A web server is free to ignore a range, and to send without end."""

    def __init__(self, file: str) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > LIMITS[self._file]:
            raise DamagedError(f"{self._file} is over the limit of {LIMITS[self._file]} bytes")
        return super().write(data)


class Remote:
    """Each method ends within `timeout` seconds a step, and raises OSError if the transfer fails."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.timeout = url.rstrip("/"), timeout
        self.protocol = url.partition("://")[0] if "://" in url else "file"
        self.read_only = self.protocol in ("http", "https")

    def __str__(self) -> str:
        return _redact(self.url)

    def read(self, name: str) -> Entry | None:
        """The verified entry, or None if there is none. Raises DamagedError for wrong bytes."""

        def download(system: Any, base: str) -> dict[str, bytes]:
            files = {}
            for file in reversed(LIMITS):
                # A bucket that may not be listed answers "forbidden" for an absent file.
                absent = (FileNotFoundError, PermissionError) if file == SIGNATURES else (FileNotFoundError,)
                with suppress(*absent):
                    files[file] = self._get(system, f"{base}/{name}", file)
                if MANIFEST not in files:
                    break
            return files

        files = self._bounded(download)
        return Entry(name, files) if files else None

    def _get(self, system: Any, folder: str, file: str) -> bytes:
        if not self.read_only:
            return system.cat_file(f"{folder}/{file}", start=0, end=LIMITS[file] + 1)
        import aiohttp

        try:
            system.get_file(f"{folder}/{file}", download := _Download(file))
        except aiohttp.ClientResponseError as error:
            if error.status == 403:
                raise PermissionError(str(error)) from None
            raise
        return download.getvalue()

    def add(self, entry: Entry) -> bool:
        """Upload an entry unless the remote has it whole, and say whether anything changed."""
        try:
            wanted = entry.over(self.read(entry.name))
        except DamagedError:
            wanted = entry
        if wanted is None:
            return False

        def upload(system: Any, base: str) -> None:
            if self.protocol == "file":
                system.makedirs(f"{base}/{entry.name}", exist_ok=True)
            for file, data in wanted.files.items():  # the manifest last: until then there is no entry
                system.pipe_file(f"{base}/{entry.name}/{file}", data)

        self._bounded(upload)
        return True

    def is_absent(self) -> bool:
        """Whether nothing was ever pushed here. A web server cannot tell."""
        return not self.read_only and not self._bounded(lambda system, base: system.exists(base))

    def names(self) -> list[str]:
        """The names of all entries, where the protocol can list them."""

        def listing(system: Any, base: str) -> list[str]:
            system.invalidate_cache()
            return list(system.find(base))

        paths = (path.split("/") for path in self._bounded(listing))
        return sorted(filter(is_name, ("/".join(parts[-3:-1]) for parts in paths if parts[-1] == MANIFEST)))

    def _bounded(self, step: Callable[[Any, str], T]) -> T:
        """Run a step in a thread that can be left behind: not every driver, nor a hung mount, times out."""
        import fsspec

        try:
            fsspec.get_filesystem_class(self.protocol)  # a slow import is not the remote's fault
        except (ImportError, ValueError) as error:
            driver = _DRIVERS.get(self.protocol)
            raise OSError(f"pip install {driver} to use it" if driver else str(error)) from None
        future: Future[T] = Future()

        def run() -> None:
            try:
                system, root = fsspec.core.url_to_fs(self.url)
                future.set_result(step(system, f"{root}/v{FORMAT}"))
            except DamagedError as error:
                future.set_exception(error)
            except Exception as error:  # every driver has exceptions of its own
                future.set_exception(OSError(_redact(f"{type(error).__name__}: {error}")))

        threading.Thread(target=run, name="jitattn-remote", daemon=True).start()
        if not wait([future], self.timeout).done:
            raise OSError(f"no answer within {self.timeout:g} s (JITATTN_REMOTE_TIMEOUT)")
        return future.result()
