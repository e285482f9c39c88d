"""What `--attention-backend JITATTN` gives a layer: the backend of ours for its kind, or else vLLM's own."""

from __future__ import annotations

from typing import Any, ClassVar

from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.selector import AttentionSelectorConfig

from jitattn.integrations.vllm.mla import DenseBackend, SparseBackend
from jitattn.integrations.vllm.paged import PagedBackend

_LOG = init_logger("vllm.jitattn")  # vLLM prints only the loggers under its own


class Choice(PagedBackend):
    """vLLM has the chosen class validate a layer, and then takes the class that `full_cls_name` names."""

    _chosen: ClassVar[list[tuple[str, str]]] = []

    @classmethod
    def validate_configuration(cls, device_capability: Any, **asked: Any) -> list[str]:
        layer, model = AttentionSelectorConfig(**asked), get_current_vllm_config().model_config
        ours = SparseBackend if layer.use_sparse else DenseBackend if layer.use_mla else PagedBackend
        reasons = ours.validate_configuration(device_capability=device_capability, **asked)
        unasked = {
            "ALiBi": model and model.uses_alibi,
            "diffusion": model and model.is_diffusion,
            "DCP with batch invariance": layer.use_dcp and layer.use_batch_invariant,
            "DCP with a window or an encoder": layer.use_dcp
            and (layer.has_sliding_window or layer.attn_type != "decoder"),
        }
        reasons += [f"{name} not supported" for name, present in unasked.items() if present]
        module, name = ours.full_cls_name()
        if reasons:
            module, _, name = current_platform.get_attn_backend_cls(None, layer).rpartition(".")
            _LOG.warning_once("jitattn leaves layers to vLLM's %s: %s", name, "; ".join(reasons))
        cls._chosen[:] = [(module, name)]
        return []

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls._chosen.pop() if cls._chosen else PagedBackend.full_cls_name()
