"""vLLM's plugin entry point. A backend is imported only when a user chooses it."""

from __future__ import annotations

import importlib
from contextlib import suppress
from functools import cache, wraps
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
        _watch_workers()


def is_ours(backend: Any) -> bool:
    return backend is not None and backend.name in _NAMES


@cache
def _watch_workers() -> None:
    from vllm.v1.worker.worker_base import WorkerBase

    @wraps(usual := WorkerBase.__init__)
    def init(worker: Any, *arguments: Any, **options: Any) -> None:
        usual(worker, *arguments, **options)
        adopt(worker.vllm_config)

    WorkerBase.__init__ = init


def adopt(config: Any) -> None:
    """Before a worker makes its model, for the layers that never ask vLLM for a backend's class."""
    model = config.model_config
    towers = is_ours(getattr(model.multimodal_config, "mm_encoder_attn_backend", None))
    if not (towers or is_ours(config.attention_config.backend)):
        return
    from jitattn.integrations.vllm.release import check

    check()
    from jitattn.integrations.vllm import deepseek_v4

    if towers:
        importlib.import_module(f"{__package__}.towers")
    if is_ours(config.attention_config.backend) and model.hf_config.model_type in deepseek_v4.MODEL_TYPES:
        deepseek_v4.adopt(config)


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
