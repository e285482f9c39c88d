"""The JITATTN_* variables, and the cache that they describe."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from jitattn.cache_tools.store import Store
from jitattn.cache_tools.tiers import Cache
from jitattn.core.errors import brief, suggest

if TYPE_CHECKING:
    from jitattn.cache_tools.remote import Remote

StrPath = str | os.PathLike[str]

POLICIES = ("compile", "error", "fallback")
DEFAULT_MAX_SIZE = "2GiB"  # about 20,000 kernels
DEFAULT_REMOTE_TIMEOUT = "10s"

_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: (1000 if suffix == "b" else 1024) ** power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "b", "i", "ib")
}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def _quantity(name: str, text: str, units: dict[str, int], examples: str) -> float:
    match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in units:
        raise ValueError(f"{name} must be like {examples}, got {brief(text)}")
    return float(match[1]) * units[match[2]]


def parse_size(name: str, text: str) -> int:
    """Bytes from `500MB`, `2GiB` or `2G`, which is binary."""
    return int(_quantity(name, text, _BYTES, "500MB or 2GiB"))


def parse_age(name: str, text: str) -> float:
    """Seconds from `12h` or `30d`. The unit is required: a bare 30 could evict everything."""
    if text.strip().endswith("M"):
        raise ValueError(f"{name} {brief(text)} could mean minutes or months: write 3m for minutes, or 90d")
    return _quantity(name, text, _SECONDS, "90m, 12h or 30d")


def variable(name: str) -> str | None:
    """A variable's value. An empty one, as a template leaves it, counts as unset."""
    return os.environ.get(name, "").strip() or None


def _paths(name: str) -> list[str]:
    return [os.path.expanduser(path) for path in (variable(name) or "").split(os.pathsep) if path]


def on_miss(policy: str | None = None) -> str:
    name = "on_miss" if policy else "JITATTN_ON_MISS"
    policy = (policy or variable(name) or "compile").lower()
    if policy not in POLICIES:
        raise ValueError(f"{name} cannot be {brief(policy)}; {suggest(policy, list(POLICIES))}")
    return policy


def max_size() -> int:
    return parse_size("JITATTN_CACHE_MAX_SIZE", variable("JITATTN_CACHE_MAX_SIZE") or DEFAULT_MAX_SIZE)


def open_remote(url: str) -> Remote:
    from jitattn.cache_tools.remote import Remote

    text = variable("JITATTN_REMOTE_TIMEOUT") or DEFAULT_REMOTE_TIMEOUT
    timeout = _quantity("JITATTN_REMOTE_TIMEOUT", text, {"": 1, **_SECONDS}, "10 or 2.5s")
    return Remote(url, timeout, checks_signatures=bool(variable("JITATTN_TRUSTED_KEYS")))


def _default_store() -> Store | None:
    """The user's own cache. None with no home, or where another user could plant code in it."""
    import platformdirs

    try:
        root = platformdirs.user_cache_dir("jitattn")
    except (RuntimeError, KeyError):
        return None
    with suppress(OSError):
        status = os.stat(root)
        if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o002:
            return None
    return Store(root, private=True) if os.path.isabs(root) else None


def _refuse_url(what: str, text: object) -> None:
    """It would pass for a relative path, and messages would show any password in it."""
    if re.search(r"(^|:)[a-z][a-z0-9]*://", str(text)):
        raise ValueError(f"{what} must be a folder: a URL goes in JITATTN_REMOTE or --remote")


def open_cache(
    cache_dir: StrPath | None = None, layers: Sequence[StrPath] | None = None, remote: str | None = None
) -> Cache:
    """The cache of these arguments, with the environment standing in for those that are None."""
    if isinstance(layers, str):
        raise TypeError("layers must be a list of folders, not one string")
    root = cache_dir or variable("JITATTN_CACHE_DIR")
    _refuse_url("the cache", root)
    store = Store(os.path.expanduser(root)) if root else _default_store()
    folders = _paths("JITATTN_CACHE_LAYERS") if layers is None else list(layers)
    for layer in [variable("JITATTN_CACHE_LAYERS")] if layers is None else folders:
        _refuse_url("a layer", layer)
    cache = Cache(store, [Store(folder) for folder in folders])
    if url := variable("JITATTN_REMOTE") if remote is None else remote:
        cache.remote = open_remote(url)
    if variable("JITATTN_TRUSTED_KEYS"):
        from jitattn.cache_tools.signing import TrustedKeys

        cache.trusted = TrustedKeys(_paths("JITATTN_TRUSTED_KEYS"))
    return cache


def open_as_a_call_would(cache_dir: StrPath | None) -> Cache:
    """As `open_cache`, and it raises for any other variable that would make every call raise."""
    on_miss()
    max_size()
    return open_cache(cache_dir)


def writable_store(cache: Cache) -> Store:
    """The store of a command that has nothing to do without one."""
    if cache.store is None:
        raise ValueError(
            "this user has no cache folder of their own: pass --cache-dir or set JITATTN_CACHE_DIR"
        )
    return cache.store
