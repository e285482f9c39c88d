"""What `--attention-backend JITATTN` gives a layer: the backend of ours for its kind, or else vLLM's own."""

from __future__ import annotations

from typing import Any, ClassVar

from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.selector import AttentionSelectorConfig

from jitattn.integrations.vllm.common import leave
from jitattn.integrations.vllm.mla import DenseBackend, SparseBackend
from jitattn.integrations.vllm.paged import PagedBackend
from jitattn.ops.paged_attention.config import MLA_DIMS

_NVFP4_CARDS = (10,)  # the major versions on which vLLM can write that cache


def _obstacles(ours: Any, card: Any, layer: Any) -> list[str]:
    model = get_current_vllm_config().model_config
    unasked = {
        "ALiBi": model and model.uses_alibi,
        "diffusion": model and model.is_diffusion,
        "NVFP4 on this card": layer.kv_cache_dtype == "nvfp4_ds_mla" and card.major not in _NVFP4_CARDS,
        "DCP with batch invariance": layer.use_dcp and layer.use_batch_invariant,
        "DCP with a window or an encoder": layer.use_dcp
        and (layer.has_sliding_window or layer.attn_type != "decoder"),
        "images with DCP, batch invariance or adaptive verification": layer.use_mm_prefix
        and (layer.use_dcp or layer.use_batch_invariant or layer.use_adaptive_verification),
    }
    reasons = ours.validate_configuration(device_capability=card, **layer._asdict())
    return [*reasons, *(f"{name} not supported" for name, present in unasked.items() if present)]


class Choice(PagedBackend):
    """vLLM has the chosen class validate a layer, and then takes the class that `full_cls_name` names."""

    _chosen: ClassVar[list[tuple[str, str]]] = []

    @classmethod
    def validate_configuration(cls, device_capability: Any, **asked: Any) -> list[str]:
        layer = AttentionSelectorConfig(**asked)
        ours = SparseBackend if layer.use_sparse else DenseBackend if layer.use_mla else PagedBackend
        reasons = _obstacles(ours, device_capability, layer)
        module, name = ours.full_cls_name()
        if reasons:
            module, _, name = current_platform.get_attn_backend_cls(None, layer).rpartition(".")
            leave(name, reasons)
        cls._chosen[:] = [(module, name)]
        return []

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        """MiMo-V2 asks this and not the selector. After a no, it warns and takes a backend of vLLM's."""
        if (head_size, head_size_v) != MLA_DIMS:
            return head_size == head_size_v
        config = get_current_vllm_config()
        layer = AttentionSelectorConfig(
            head_size=head_size,
            dtype=config.model_config.dtype,
            kv_cache_dtype=config.cache_config.cache_dtype,
            block_size=None,
            has_sliding_window=True,
            use_dcp=config.parallel_config.decode_context_parallel_size > 1,
            use_pcp=config.parallel_config.prefill_context_parallel_size > 1,
        )
        return not _obstacles(PagedBackend, current_platform.get_device_capability(), layer)

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls._chosen.pop() if cls._chosen else PagedBackend.full_cls_name()
