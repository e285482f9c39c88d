"""A store behind an fsspec URL. It has a cache folder's layout, so a web server on one is a remote too."""

from __future__ import annotations

import errno
import io
import ipaddress
import os
import re
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from jitattn.cache_tools.entry import FORMAT, LIMITS, MANIFEST, DamagedError, Entry, is_name
from jitattn.cache_tools.store import Store

T = TypeVar("T")

FIRST_PAUSE = 0.1  # seconds before the first retry; each later pause is twice as long

_DRIVERS = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_ERRNOS = (errno.ECONNRESET, errno.ECONNABORTED, errno.EPIPE, errno.ETIMEDOUT, errno.ESTALE)


_CLEAR_TEXT = (
    "anyone on the network could send code over its unencrypted connection: "
    "use https, or sign the entries and set JITATTN_TRUSTED_KEYS"
)


class _ClearTextError(Exception):
    """Entries would cross a network unencrypted, and no signature would be checked."""


def _redact(text: str) -> str:
    """Text without a URL's password and query string, either of which may hold any character."""
    start, scheme_end, rest = text.partition("://")
    address, mark, query = rest.partition("?")
    if "@" in query:  # there is no telling where one ends and the other starts
        return f"{start}://***"
    return start + scheme_end + re.sub(r"(?s).*@", "***@", address, count=1) + "?***" * bool(mark)


def _is_loopback(url: object) -> bool:
    try:
        host = urlsplit(str(url)).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _refuse_clear_text(url: object, proxy: object = None) -> None:
    if str(url).lower().startswith(("http:", "ftp:")) and not all(map(_is_loopback, [url, proxy or url])):
        raise _ClearTextError


async def _guard_request(request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
    """aiohttp passes each request through here before it connects, the target of a redirect too."""
    _refuse_clear_text(request.url, request.proxy)
    return await send(request)


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error of aiohttp, of gcsfs, or of botocore under s3fs."""
    if isinstance(response := getattr(error.__cause__, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "status", None) or getattr(error, "code", None)


def _may_mean_absent(error: PermissionError) -> bool:
    """A bucket that may not be listed answers 403 for an absent file. S3 has other codes for a bad key."""
    response = getattr(error.__cause__, "response", None)
    return not isinstance(response, dict) or response.get("Error", {}).get("Code") in ("AccessDenied", "403")


def _is_transient(error: BaseException) -> bool:
    return _status(error) in _TRANSIENT_STATUSES or getattr(error, "errno", None) in _TRANSIENT_ERRNOS


def _retrying(attempt: Callable[[], T], deadline: float) -> T:
    """Repeat an attempt that fails for a passing reason, while there is time for a pause before the next."""
    pause = FIRST_PAUSE
    while True:
        try:
            return attempt()
        except Exception as error:
            if not _is_transient(error) or time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause *= 2


def _pushed_names(store: Store, group: str) -> list[str]:
    """The entries of a folder, less those whose upload has not reached the manifest."""
    if not group and (problem := store.problem()):
        raise OSError(problem)
    names = []
    for name in store.names(group, strict=True):
        with suppress(FileNotFoundError):
            os.stat(store.path(name, MANIFEST))
            names.append(name)
    return names


class _Download(io.BytesIO):
    """Ends a transfer at its limit. A web server is free to ignore a range, and to send without end."""

    def __init__(self, file: str) -> None:
        self._file = file

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > LIMITS[self._file]:
            raise DamagedError(f"{self._file} is over the limit of {LIMITS[self._file]} bytes")
        return super().write(data)


class Remote:
    """Each method ends within `timeout` seconds a step, retries included. A failure is an OSError.

    Unless the caller `checks_signatures`, no entry is read over an unencrypted connection to another host.
    """

    def __init__(self, url: str, timeout: float, *, checks_signatures: bool = False) -> None:
        if typo := re.match(r"(?i)\s*(https?|ftp|s3|gc?s):(?!//)", url):  # which would pass for a folder
            raise ValueError(f"the remote's URL needs two slashes after {typo[1]}:")
        self._written, self._checks_signatures = url, checks_signatures
        self.protocol = url.partition("://")[0] if "://" in url else "file"
        self.read_only = self.protocol in ("http", "https")
        # A query string, such as a signed URL's token, goes after the path of each file.
        address, _, self._query = (url, "", "") if self.protocol == "file" else url.partition("?")
        self.url, self.timeout = address.rstrip("/"), min(timeout, threading.TIMEOUT_MAX)
        self.forbids = False  # whether it has answered 403 for an entry, which is taken to be absent

    def __str__(self) -> str:
        return self.url if self.protocol == "file" else _redact(self._written)

    def read(self, name: str) -> Entry | None:
        """The verified entry, or None if there is none. Raises DamagedError for wrong bytes."""
        return self._read(name, guarded=not self._checks_signatures)

    def _read(self, name: str, *, guarded: bool) -> Entry | None:
        def download(system: Any, base: str) -> dict[str, bytes]:
            files = {}
            for file in reversed(LIMITS):
                try:
                    files[file] = self._get(system, f"{base}/{name}", file)
                except FileNotFoundError:
                    pass
                except PermissionError as error:
                    if self.protocol == "file" or not _may_mean_absent(error):
                        raise
                    self.forbids |= file == MANIFEST
                if MANIFEST not in files:
                    break
            return files

        files = self._bounded(download, guarded=guarded)
        return Entry(name, files) if files else None

    def _get(self, system: Any, folder: str, file: str) -> bytes:
        if self.read_only:
            return self._get_from_web(system, folder, file)
        try:
            return system.cat_file(f"{folder}/{file}", start=0, end=LIMITS[file] + 1)
        except Exception as error:
            if _status(error) == 416:  # a range from 0 is out of bounds only in an empty object
                return b""
            raise

    def _get_from_web(self, system: Any, folder: str, file: str) -> bytes:
        import aiohttp
        import yarl

        # The query keeps its own escapes, as a signature may cover them.
        query = "?" + quote(self._query, safe="%&=+/:;,@!$()*?") if self._query else ""
        try:
            system.get_file(f"{yarl.URL(f'{folder}/{file}')}{query}", download := _Download(file))
        except aiohttp.ClientResponseError as error:
            if error.status == 403:
                raise PermissionError(str(error)) from None
            raise
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientPayloadError) as error:
            raise ConnectionResetError(errno.ECONNRESET, str(error)) from None
        return download.getvalue()

    def add(self, entry: Entry) -> bool:
        """Upload an entry unless the remote has it whole, and say whether anything changed."""
        try:
            stored = self._read(entry.name, guarded=False)
        except DamagedError:
            stored = None
        if entry.unsigns(stored):
            raise OSError(f"its copy of {entry.name} is signed: run `jitattn cache sign` to replace it")
        if (wanted := entry.over(stored)) is None:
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

    def names(self, group: str = "") -> list[str]:
        """The names of all entries, or of one group's, where the protocol can list them."""

        def listing(system: Any, base: str) -> list[str]:
            if self.protocol == "file":  # fsspec would pass over a folder that it cannot read
                return _pushed_names(Store(os.path.dirname(base)), group)
            system.invalidate_cache()
            paths = (path.split("/") for path in system.find(f"{base}/{group}".rstrip("/")))
            return ["/".join(parts[-3:-1]) for parts in paths if parts[-1] == MANIFEST]

        return sorted(filter(is_name, self._bounded(listing)))

    def _open(self, driver: str, *, guarded: bool) -> tuple[Any, str]:
        """The file system and the root in it. A `guarded` one refuses to cross a network unencrypted."""
        import fsspec

        # aiohttp ignores the proxy variables unless it is told otherwise. botocore reads them itself.
        session: dict[str, Any] = {"trust_env": True} | (
            {"middlewares": (_guard_request,)} if guarded else {}
        )
        options: dict[str, dict[str, Any]] = {
            "aiohttp": {"client_kwargs": session, "encoded": True},
            "gcsfs": {"session_kwargs": session},
        }
        if guarded and not self.read_only:
            if re.search(r"::(https?|ftp)://", self.url):  # chained: its redirects are out of our sight
                raise _ClearTextError
            _refuse_clear_text(self.url)
        system, root = fsspec.core.url_to_fs(self.url, **options.get(driver, {}))
        if guarded and hasattr(system, "s3"):
            _refuse_clear_text(system.s3.meta.endpoint_url)
        return system, root

    def _describe(self, error: Exception) -> str:
        """A driver's error. Of a URL that it misread, it may quote any part in any form."""
        well_formed = self.protocol == "file" or re.fullmatch(r"https?://[^/?#]*@[^@]*", self._written)
        if "@" in self._written and not well_formed:
            kind = f"{type(error).__name__} {_status(error) or ''}".strip()
            return f"{kind}; if the URL has a password, percent-encode any @, /, ? or # in it"
        return _redact(f"{type(error).__name__}: {error}")

    def _bounded(self, step: Callable[[Any, str], T], *, guarded: bool = False) -> T:
        """Run a step in a thread that can be left behind: not every driver, nor a hung mount, times out."""
        driver = _DRIVERS.get(self.protocol, "")
        if self._query and not self.read_only:
            raise OSError("only an http or https URL can have a query string")
        try:
            import fsspec

            fsspec.get_filesystem_class(self.protocol)  # a slow import is not the remote's fault
        except (ImportError, ValueError) as error:
            raise OSError(f"pip install fsspec {driver} to use it" if driver else str(error)) from None
        future: Future[T] = Future()
        deadline = time.monotonic() + self.timeout

        def attempt() -> T:
            system, root = self._open(driver, guarded=guarded)
            return step(system, f"{root}/v{FORMAT}")

        def run() -> None:
            try:
                future.set_result(_retrying(attempt, deadline))
            except DamagedError as error:
                future.set_exception(error)
            except _ClearTextError:
                future.set_exception(OSError(_CLEAR_TEXT))
            except Exception as error:  # every driver has exceptions of its own
                future.set_exception(OSError(self._describe(error)))

        threading.Thread(target=run, name="jitattn-remote", daemon=True).start()
        if not wait([future], self.timeout).done:
            raise OSError(f"no answer within {self.timeout:g} s (JITATTN_REMOTE_TIMEOUT)")
        return future.result()
