"""What an engine's attention layers need, by the rule of `jitattn shapes --model`, loaded at start-up.

The rule is given each layer's own sizes, so a draft model and a rank's share of the heads are covered.
"""

from typing import Any, NamedTuple

import torch

from jitattn.core import arch
from jitattn.shapes.from_model import shapes_of, shapes_of_tower, unserved_latents
from jitattn.shapes.model_config import Config
from jitattn.shapes.prebuild import preload


class AttentionKind(NamedTuple):
    """A kind of attention layer, under the field names of a Hugging Face config."""

    num_attention_heads: int
    head_dim: int | None = None
    v_head_dim: int | None = None
    attn_logit_softcapping: float | None = None
    kv_lora_rank: int | None = None
    qk_nope_head_dim: int | None = None
    qk_rope_head_dim: int | None = None
    index_topk: int | None = None
    is_mm_prefix_lm: bool = False  # the tokens of an image see each other
    compress_rates: tuple[int, ...] | None = None  # any value marks DeepSeek V4
    model_type: str | None = None


def preload_kinds(
    kinds: list[AttentionKind], dtype: torch.dtype, cache: object, device: torch.device, invariant: bool
) -> None:
    """Raises ShapesError for a layer that no kernel serves, on the CPU too."""
    for kind in dict.fromkeys(kinds):
        _load(shapes_of_kind(kind, dtype, cache, invariant), device)


def preload_tower(head_dim: int, dtype: torch.dtype, device: torch.device, invariant: bool) -> None:
    _load(shapes_of_tower(head_dim, str(dtype), invariant), device)


def shapes_of_kind(
    kind: AttentionKind, dtype: torch.dtype, cache: object, invariant: bool = False
) -> dict[str, Any]:
    """`cache` is the engine's name or dtype of its KV cache."""
    name = str(cache).removeprefix("torch.")
    kv_dtype = (
        "nvfp4" if name.startswith("nvfp4") else "fp8" if name.startswith(("fp8", "float8")) else "auto"
    )
    config = Config(kind._asdict(), "jitattn's attention backend")
    if cause := unserved_latents(config):
        raise config.error(cause)
    return shapes_of(config, dtype=str(dtype), kv_dtype=kv_dtype, batch_invariant=invariant)


def _load(shapes: dict[str, Any], device: torch.device) -> None:
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        preload(shapes, arch=arch.device_pairing(index))
