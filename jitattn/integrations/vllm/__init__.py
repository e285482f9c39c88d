"""vLLM's plugin entry point. It registers names only: a backend is imported when a user chooses it."""

from __future__ import annotations

import importlib
from contextlib import suppress
from typing import Any

from jitattn.intercept.boot._jitattn_watch import watch

_ATTENTION = ("registry", "AttentionBackendEnum")
_BACKENDS = (
    (*_ATTENTION, "JITATTN", "paged.PagedBackend"),
    (*_ATTENTION, "JITATTN_MLA", "mla.DenseBackend"),
    (*_ATTENTION, "JITATTN_MLA_SPARSE", "mla.SparseBackend"),
    ("mla.prefill.registry", "MLAPrefillBackendEnum", "JITATTN", "prefill.PrefillBackend"),
)


def register() -> None:
    """vLLM calls this in each of its processes. A release that cannot add names is left as it is."""
    watch()
    with suppress(ImportError, AttributeError):
        for backend in _BACKENDS:
            _member(*backend)


def _member(module: str, enum: str, name: str, path: str) -> Any:
    names = getattr(importlib.import_module(f"vllm.v1.attention.backends.{module}"), enum)
    if name not in names.__members__:
        member = names.register(name, f"{__package__}.{path}")
        # A spawned process unpickles its config before it loads plugins, so unpickling must register.
        member.__reduce_ex__ = lambda protocol: (_member, (module, enum, name, path))
    return names[name]
