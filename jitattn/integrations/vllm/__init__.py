"""vLLM's plugin entry point. It registers names only: a backend is imported when a user chooses it."""

from __future__ import annotations

import importlib
from contextlib import suppress
from typing import Any

from jitattn.intercept.boot._jitattn_watch import watch

_NAMES = ("JITATTN", "JITATTN_MLA", "JITATTN_MLA_SPARSE")


def register() -> None:
    """vLLM calls this in each of its processes. A release that cannot add names is left as it is."""
    watch()
    with suppress(ImportError, AttributeError):
        for name in _NAMES:
            _member("registry", "AttentionBackendEnum", name, name)
        _member("mla.prefill.registry", "MLAPrefillBackendEnum", "JITATTN", "prefill.PrefillBackend")


def _member(module: str, enum: str, name: str, path: str) -> Any:
    names = getattr(importlib.import_module(f"vllm.v1.attention.backends.{module}"), enum)
    if name not in names.__members__:
        member = names.register(name, f"{__package__}.{path}")
        # A spawned process unpickles its config before it loads plugins, so unpickling must register.
        member.__reduce_ex__ = lambda protocol: (_member, (module, enum, name, path))
    return names[name]


def __getattr__(name: str) -> Any:
    """The class behind a name, which vLLM asks for as it makes its first attention layer."""
    if name not in _NAMES:
        raise AttributeError(name)
    from jitattn.integrations.vllm.release import check

    check()
    from jitattn.integrations.vllm.choice import Choice

    return Choice
