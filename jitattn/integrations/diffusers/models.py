"""What the switch knows of diffusers' models: their self-attention layers, their sinks and their clock."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Not every attention class has `is_cross_attention`, but diffusers names its layers alike in all models.
_CROSS = re.compile(r"attn2$|cross|_to_")
_NOT_VIDEO = re.compile(r"audio|text|refiner")

Inputs = Mapping[str, Any]


class SelfAttention(NamedTuple):
    name: str
    module: Any
    video_only: bool  # the conditions reach its block through cross-attention, and not in its sequence


class Texts(NamedTuple):
    """The sequence ends in `slots` tokens, where each sample has its text and then padding."""

    slots: int
    lengths: list[int]


class Packing(NamedTuple):
    """The sinks of a sequence that the caller packed."""

    sinks: range
    keys: Tensor | None = None  # an arrangement of the tokens in which they are one run


def _falling(timestep: Tensor) -> float:
    return timestep.max().item()  # the tokens of a given first frame stay at 0


def _rising(timestep: Tensor) -> float:
    return -timestep.min().item()  # the tokens of a given first frame stay near 1


def _count(mask: Tensor) -> Tensor:
    return mask.sum(1, dtype=torch.int32)


def _hunyuan_texts(given: Inputs) -> Texts:
    """The model counts the mask's ones, and takes that many text tokens from the front."""
    return Texts(given["hidden_states"].shape[1], _count(given["attention_mask"]).tolist())


def _hunyuan15_texts(given: Inputs) -> Texts:
    """The model moves the real tokens of an image and two texts to the front. An image of zeros is none."""
    masks = torch.cat([given["encoder_attention_mask"].bool(), given["encoder_attention_mask_2"].bool()], 1)
    image = given["image_embeds"]
    return Texts(masks.shape[1] + image.shape[1], (_count(masks) + image.shape[1] * image.any()).tolist())


def _minimax_packing(given: Inputs) -> Packing:
    """From the first token of text or audio to the last, with any reference frames between them."""
    indices = torch.cat([given["text_indices"], given["audio_indices"]])
    if not len(indices):
        return Packing(range(0))
    first, last = torch.stack(indices.aminmax()).tolist()
    return Packing(range(first, last + 1))


def _cosmos3_packing(given: Inputs) -> Packing:
    """The keys start with the text. Sound and actions come after the video, and are moved next to it."""
    video, tokens, text = given["vision_sequence_indexes"], given["sequence_length"], given["und_len"]
    sinks = range(tokens - len(video))
    if len(sinks) == text:
        return Packing(sinks)
    return Packing(sinks, video.new_zeros(tokens).index_fill_(0, video, 1).argsort(stable=True))


def _timestep(given: Inputs) -> Any:
    return given.get("timestep")


def _cosmos3_timestep(given: Inputs) -> Any:
    """Only noisy tokens have one, and the video may be given whole."""
    timesteps = (given.get(f"{kind}_timesteps") for kind in ("vision", "sound", "action"))
    return next((x for x in timesteps if x is not None and x.numel()), None)


@dataclass(frozen=True)
class Traits:
    """How to follow one pass of a model. `texts` and `packing` read the inputs of the module `entry`."""

    entry: str = ""  # the model itself, or a module that runs once before the blocks
    exit: str = ""
    timestep: Callable[[Inputs], Any] = _timestep
    noise: Callable[[Tensor], float] = _falling  # from the timestep, a number that falls with each step
    texts: Callable[[Inputs], Texts] | None = None
    packing: Callable[[Inputs], Packing] | None = None


# By name, so that no model's module is imported for another's sake. An embedder as the entry sees a direct
# call of `forward` too, and the batch that the blocks see, which a feature cache may have halved.
_TRAITS = {
    "WanTransformer3DModel": Traits("condition_embedder", "norm_out"),
    "HunyuanVideoTransformer3DModel": Traits("context_embedder", "norm_out", texts=_hunyuan_texts),
    "HunyuanVideo15Transformer3DModel": Traits(texts=_hunyuan15_texts),
    "MiniMaxH3Transformer3DModel": Traits(noise=_rising, packing=_minimax_packing),
    "Cosmos3OmniTransformer": Traits(timestep=_cosmos3_timestep, packing=_cosmos3_packing),
}


def traits_of(model: nn.Module) -> Traits:
    return next(
        (_TRAITS[kind.__name__] for kind in type(model).__mro__ if kind.__name__ in _TRAITS), Traits()
    )


def has_timestep(model: nn.Module) -> bool:
    known = traits_of(model) != Traits()  # a subclass may take `**kwargs`
    return known or "timestep" in inspect.signature(type(model).forward).parameters


def self_attention(model: nn.Module) -> list[SelfAttention]:
    """The layers in which the video attends to itself, in the order that the model lists them."""
    layers = {name: x for name, x in model.named_modules() if callable(getattr(x, "processor", None))}
    cross = {
        name
        for name, module in layers.items()
        if getattr(module, "is_cross_attention", False)
        or _CROSS.search(name)
        or "Cross" in type(module).__name__
    }
    conditioned = {name.rpartition(".")[0] for name in cross}
    return [
        SelfAttention(name, module, name.rpartition(".")[0] in conditioned)
        for name, module in layers.items()
        if name not in cross and not _NOT_VIDEO.search(name)
    ]


def heads_of(layer: Any) -> int | None:
    return getattr(layer, "heads", None) or getattr(layer, "num_attention_heads", None)


def is_pipeline(target: Any) -> bool:
    return not isinstance(target, nn.Module) and isinstance(getattr(target, "components", None), Mapping)


def transformers_of(target: Any) -> dict[str, nn.Module]:
    """A pipeline's transformers by name, or one model under "". Each is out of torch.compile's wrapper."""
    parts = {"": target}
    if is_pipeline(target):
        parts = {name: part for name, part in target.components.items() if "transformer" in name}
    models: dict[str, nn.Module] = {}
    for name, part in parts.items():
        model = getattr(part, "_orig_mod", part)
        if isinstance(model, nn.Module) and self_attention(model) and model not in models.values():
            models[name] = model
    if not models:
        raise TypeError(
            "transformer must be a diffusers model whose self-attention layers have processors, "
            f"or a pipeline that has loaded one; got {type(target).__name__}"
        )
    return models


def steps_in_schedule(pipeline: Any) -> int:
    """The distinct timesteps of the current run. One that starts from a video takes only the last ones."""
    timesteps = pipeline.scheduler.timesteps
    taken = getattr(pipeline, "num_timesteps", None) or len(timesteps)
    return len(torch.as_tensor(timesteps[-taken:]).unique())


def steps_of(target: Any) -> int | None:
    """Of the current run, if the target is a pipeline that can tell."""
    timesteps = getattr(getattr(target, "scheduler", None), "timesteps", None)
    return None if timesteps is None else steps_in_schedule(target)
