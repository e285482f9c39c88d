"""`jitattn.compile`, and the switch that caches every `cute.compile` of a process."""

from __future__ import annotations

import importlib
import logging
import threading
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

from jitattn.intercept import dsl
from jitattn.intercept.identity import UncacheableError
from jitattn.intercept.serve import serving

log = logging.getLogger("jitattn")

_asked = ContextVar("jitattn_compile", default=False)
_everywhere = False
_installed = False
_mutex = threading.Lock()


def _scope(function: object) -> AbstractContextManager[dsl.Listener | None]:
    return serving(function) if _everywhere or _asked.get() else nullcontext()


def _install() -> None:
    global _installed
    if _installed:
        return
    importlib.import_module("cutlass")  # not under the mutex, since the import may itself lead here
    with _mutex:
        if not _installed:
            try:
                dsl.install(_scope)
            except UncacheableError as error:
                log.warning("jitattn does not cache cute.compile: %s", error)
            _installed = True


def intercept_all() -> None:
    """Cache every `cute.compile` of this process, and of its forks, from now on."""
    global _everywhere
    _install()
    _everywhere = True


class CachedCompile:
    """`cute.compile`, with its arguments, options and result, by way of the cache."""

    def __init__(self, compiler: Any = None) -> None:
        self._compiler = compiler

    @dsl.as_dsl_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        _install()
        token = _asked.set(True)
        try:
            return (self._compiler or dsl.cute_compile())(*args, **kwargs)
        finally:
            _asked.reset(token)

    def __getitem__(self, options: Any) -> CachedCompile:
        return CachedCompile(dsl.cute_compile()[options])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._compiler or dsl.cute_compile(), name)


compile = CachedCompile()
