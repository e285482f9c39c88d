"""What the nodes know of ComfyUI's models: how their layers are numbered, their sinks and their padding."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_NOT_VIDEO = re.compile(r"audio|text|refiner")
_HIDDEN = -1e4  # a bias this low leaves a key no weight

# From the network, the latents, the call's options and its tokens. None is a call on the text alone.
SinkFinder = Callable[[Any, Tensor, Mapping[str, Any], int], range | None]


def _hunyuan_sinks(network: Any, latents: Tensor, options: Mapping[str, Any], tokens: int) -> range | None:
    """The texts and any reference image come first."""
    sizes = zip(latents.shape[2:], network.patch_size, strict=True)
    video = math.prod((size + patch // 2) // patch for size, patch in sizes)
    return range(tokens - video) if "block_index" in options and tokens >= video else None


def _mochi_sinks(network: Any, latents: Tensor, options: Mapping[str, Any], tokens: int) -> range | None:
    frames, height, width = latents.shape[2:]
    video = frames * (height // network.patch_size) * (width // network.patch_size)
    return range(video, tokens) if tokens >= video else None


def _minimax_sinks(network: Any, latents: Tensor, options: Mapping[str, Any], tokens: int) -> range | None:
    """The text, the references and the audio come first."""
    layout = options.get("minimax_h3_layout")
    if layout is None or layout.seq_len != tokens:
        return None
    return range(next(start for start, _, kind in layout.segments if kind == "video"))


_SINK_FINDERS: dict[str, SinkFinder] = {
    "HunyuanVideo": _hunyuan_sinks,
    "AsymmDiTJoint": _mochi_sinks,
    "MiniMaxH3Model": _minimax_sinks,
}


def network_of(model: Any) -> Any:
    """Out of torch.compile's wrapper, which another node may have put around it."""
    network = model.get_model_object("diffusion_model")
    return getattr(network, "_orig_mod", network)


def sink_finder(network: nn.Module) -> SinkFinder | None:
    if any(getattr(module, "flipped_img_txt", False) for module in network.modules()):
        return None  # an older HunyuanVideo, whose text is last
    return next(
        (_SINK_FINDERS[x.__name__] for x in type(network).__mro__ if x.__name__ in _SINK_FINDERS), None
    )


def has_cross_attention(network: nn.Module) -> bool:
    names = (f"{name} {getattr(module, 'block_type', '')}" for name, module in network.named_modules())
    return any("cross" in name or "attn2" in name for name in names)


def count_layers(network: nn.Module) -> int:
    return sum(
        len(child)
        for name, child in network.named_children()
        if isinstance(child, (nn.ModuleList, nn.ModuleDict))
        and name.endswith(("blocks", "layers"))
        and not _NOT_VIDEO.search(name)
    )


class Numbering:
    """Numbers the self-attention calls of one pass as diffusers numbers the same model's layers."""

    def __init__(self, network: Any) -> None:
        self.network = network
        self.seen: set[int] = set()

    def layer_of(self, options: Mapping[str, Any]) -> int:
        network, index = self.network, options.get("block_index", len(self.seen))
        if options.get("block_type") == "single":
            index += len(getattr(network, "double_blocks", ()))
        if index in self.seen and index in getattr(network, "vace_layers_mapping", ()):
            return int(len(network.blocks) + network.vace_layers_mapping[index])
        self.seen.add(index)
        return int(index)


def real_tokens(mask: Tensor, tokens: int) -> Tensor | None:
    """A flag for each token, if all that the mask does is to hide the same keys from every query."""
    if mask.shape[-1:] != (tokens,) or mask.shape[1:-1].numel() != 1 or (mask.dim() == 2 and len(mask) > 1):
        return None
    rows = mask.reshape(-1, tokens)
    real, hidden = (rows, ~rows) if mask.dtype == torch.bool else (rows == 0, rows <= _HIDDEN)
    return real[0] if ((real | hidden) & (real == real[0])).all() & real.any() else None
