"""What all of jitattn's vLLM backends declare."""

from __future__ import annotations

from typing import Any, ClassVar

from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionBackend

from jitattn.core.arch import TARGETS

FP8_CACHES = ["fp8", "fp8_e4m3"]
LOG = init_logger("vllm.jitattn")  # vLLM prints only the loggers under its own


def leave(backend: str, reasons: list[str]) -> None:
    LOG.warning_once("jitattn leaves layers to vLLM's %s: %s", backend, "; ".join(reasons))


def refuse(**options: object) -> None:
    """For what vLLM's selector does not ask about. Layers and builders are made before serving starts."""
    for name, value in options.items():
        if value:
            raise ValueError(f"jitattn does not support {name}: choose another --attention-backend")


class Backend(AttentionBackend):
    parts: ClassVar[tuple[str, type, type]]  # its name, its impl and its metadata builder
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_CACHES]

    get_name = classmethod(lambda cls: cls.parts[0])
    get_impl_cls = classmethod(lambda cls: cls.parts[1])
    get_builder_cls = classmethod(lambda cls: cls.parts[2])

    @staticmethod
    def supports_compute_capability(card: Any) -> bool:
        return card is not None and f"sm{card.major}{card.minor}" in TARGETS
