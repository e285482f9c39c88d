"""A ComfyUI node that gives a model Sol-Attn. `jitattn comfyui FOLDER` installs it.

For each pass of the model, a wrapper puts the attention override on top of whichever one other nodes have
set, before this node or after it. That one then serves the dense calls. Nothing here imports ComfyUI.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitattn.integrations._shared import video
from jitattn.ops._shared import arguments
from jitattn.ops.sol_attn.api import sol_attn
from jitattn.ops.sol_attn.checks import check_precision
from jitattn.ops.sol_attn.config import MAX_TOKENS, PRECISIONS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]

_KEY = "jitattn_sol_attn"  # of this node's wrappers in a model
_OVERRIDE = "optimized_attention_override"
_REMEDIES = {
    "schedule": "the step is before start_percent, or not before end_percent",
    "min_tokens": "the sequence is shorter",
}
# A step that falls on a boundary is past it, however the sampler's fp32 rounded its sigma.
_ROUNDING = 1 + 1e-5

# The type, the default, the least and the greatest value, the widget's step, and the tooltip.
_INPUTS = {
    "tau": ("FLOAT", 1.0, -10.0, 10.0, 0.05, "Higher is sparser: faster, and further from dense attention."),
    "start_percent": ("FLOAT", 0.2, 0.0, 1.0, 0.01, "The share of the schedule at which Sol-Attn starts."),
    "end_percent": (
        "FLOAT",
        1.0,
        0.0,
        1.0,
        0.01,
        "The share of the schedule from which steps are dense again.",
    ),
    "min_tokens": ("INT", 4096, 0, MAX_TOKENS, 1, "A shorter sequence stays dense."),
    "sink_tokens": ("INT", 0, 0, MAX_TOKENS, 1, "How many tokens of text or audio are attended exactly."),
    "sink_start": (
        "INT",
        0,
        -MAX_TOKENS,
        MAX_TOKENS,
        1,
        "The first of them. Below 0, it counts from the end.",
    ),
}


class _Patch:
    """One node's settings, and the wrappers and the override that apply them."""

    def __init__(self, inputs: dict[str, Any], precision: str) -> None:
        self.options = {"tau": inputs["tau"], "precision": precision}  # keywords of `sol_attn`
        self.window, self.min_tokens = (inputs["start_percent"], inputs["end_percent"]), inputs["min_tokens"]
        start, stop = inputs["sink_start"], inputs["sink_start"] + inputs["sink_tokens"]
        self.sinks = start, None if start < 0 <= stop else stop
        self.tally = video.Tally(video.OBSTACLES, _REMEDIES)

    def sample(self, executor: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.tally.run.clear()  # of a run that was interrupted
        result = executor(*args, **kwargs)
        self.tally.end_run()
        return result

    def apply_model(
        self,
        executor: Any,
        x: Tensor,
        sigma: Tensor,
        concat: Any,
        context: Any,
        control: Any,
        options: dict[str, Any],
        /,
        **conditions: Any,
    ) -> Any:
        # The model's sampling is read now, because a later node may have shifted the schedule.
        first, last = (executor.class_obj.model_sampling.percent_to_sigma(share) for share in self.window)
        in_window = last * _ROUNDING < sigma.max().item() <= first * _ROUNDING
        override = partial(self.attend, in_window, options.get(_OVERRIDE))
        return executor(x, sigma, concat, context, control, options | {_OVERRIDE: override}, **conditions)

    @torch.compiler.disable  # it counts and logs
    def attend(
        self, in_window: bool, other: Any, backend: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> Tensor:
        out = self._sparse(in_window, *args, **kwargs)
        if out is not None:
            return out
        return backend(*args, **kwargs) if other is None else other(backend, *args, **kwargs)

    def _sparse(
        self,
        in_window: bool,
        /,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        scale: float | None = None,
        **_: Any,
    ) -> Tensor | None:
        """ComfyUI's arguments. q, k and v are [B, T, H * D], or with `skip_reshape`, [B, H, T, D]."""
        if not q.shape == k.shape == v.shape:  # cross-attention
            return None
        q, k, v = (x.transpose(1, 2) if skip_reshape else x.unflatten(2, (heads, -1)) for x in (q, k, v))
        outcome = video.outcome_of(q, k, v, mask is not None, self.min_tokens) if in_window else "schedule"
        self.tally.add(outcome)
        if outcome != video.SPARSE:
            return None
        start, count = video.sink_within(*self.sinks, q.shape[1])
        out = sol_attn(
            *(x.to(video.compute_dtype(q)) for x in (q, k, v)),
            scale=scale,
            sink_start=start,
            sink_tokens=count,
            dense_sink_queries=True,
            **self.options,
        )
        return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)


def _checked(name: str, value: Any) -> Any:
    """ComfyUI checks a widget's value, but not one that another node computes."""
    kind, _, low, high, _, _ = _INPUTS[name]
    number = arguments.integer(name, value) if kind == "INT" else arguments.real(name, value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {number}")
    return number


def _has_cross_attention(network: torch.nn.Module) -> bool:
    names = (f"{name} {getattr(module, 'block_type', '')}" for name, module in network.named_modules())
    return any("cross" in name or "attn2" in name for name in names)


class _Node:
    CATEGORY = "model_patches"
    DESCRIPTION = "Runs a video model's self-attention on jitattn's Sol-Attn, a sparse approximation."
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802
        keys = ("default", "min", "max", "step", "tooltip")
        widgets = {
            name: (kind, dict(zip(keys, rest, strict=True))) for name, (kind, *rest) in _INPUTS.items()
        }
        precision = list(PRECISIONS), {"default": "16bit", "tooltip": "int8 takes most scores in 8 bits."}
        return {"required": {"model": ("MODEL",), **widgets, "precision": precision}}

    def patch(self, model: Any, precision: str, **inputs: Any) -> tuple[Any]:
        check_precision(precision)
        settings = {name: _checked(name, value) for name, value in inputs.items()}
        patch = _Patch(settings, precision)
        if patch.window[0] > patch.window[1]:
            raise ValueError(
                "start_percent must not be above end_percent, got {} and {}".format(*patch.window)
            )
        if not settings["sink_tokens"] and not _has_cross_attention(
            model.get_model_object("diffusion_model")
        ):
            video.log.warning(
                "this model has no cross-attention, so its text probably shares the sequence with the video. "
                "Set the Sol-Attn node's sink_tokens and sink_start, or the text is approximated too"
            )
        patched = model.clone()
        for kind, wrapper in (("outer_sample", patch.sample), ("apply_model", patch.apply_model)):
            patched.remove_wrappers_with_key(kind, _KEY)  # an earlier node's
            patched.add_wrapper_with_key(kind, _KEY, wrapper)
        return (patched,)


NODE_CLASS_MAPPINGS = {"JitattnSolAttn": _Node}
NODE_DISPLAY_NAME_MAPPINGS = {"JitattnSolAttn": "Sol-Attn (jitattn)"}
