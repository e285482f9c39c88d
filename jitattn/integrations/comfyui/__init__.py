"""ComfyUI's nodes that give a model Sol-Attn, and calibrate it. `jitattn comfyui FOLDER` installs them.

Nothing here imports ComfyUI.
"""

from __future__ import annotations

import re
from typing import Any

from jitattn.core.errors import brief
from jitattn.integrations._shared.video.calibration import ModelCalibration
from jitattn.integrations.comfyui import files, models
from jitattn.integrations.comfyui.uses import Calibrating, Sparse
from jitattn.ops._shared import arguments
from jitattn.ops.sol_attn.checks import check_precision
from jitattn.ops.sol_attn.config import MAX_TOKENS, PRECISIONS
from jitattn.ops.sol_attn.curves import check_budget

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]

# The type, the default, the least and the greatest value, the widget's step, and the tooltip.
_NUMBERS = {
    "tau": ("FLOAT", 1.0, -10.0, 10.0, 0.05, "Higher is sparser and faster. A calibration replaces it."),
    "start_percent": ("FLOAT", 0.2, 0.0, 1.0, 0.01, "The share of the schedule at which Sol-Attn starts."),
    "end_percent": ("FLOAT", 1.0, 0.0, 1.0, 0.01, "The share of the schedule at which it ends."),
    "min_tokens": ("INT", 4096, 0, MAX_TOKENS, 1, "A shorter sequence stays dense."),
    "sink_tokens": ("INT", 0, 0, MAX_TOKENS, 1, "For an unknown model, its tokens of text or audio."),
    "sink_start": ("INT", 0, -MAX_TOKENS, MAX_TOKENS, 1, "The first of them. Below 0, from the end."),
    "keep_order": ("INT", 1, 1, 1000, 1, "For how many steps a calibrated layer keeps its tokens' order."),
    "value": ("FLOAT", 0.1, 0.0, 1.0, 0.005, "The error or the density that each layer keeps within."),
}
_SHARED = ("start_percent", "end_percent", "min_tokens", "sink_tokens", "sink_start")
_BUDGETS = ("error", "density")


def _widgets(*names: str) -> dict[str, Any]:
    keys = ("default", "min", "max", "step", "tooltip")
    return {name: (_NUMBERS[name][0], dict(zip(keys, _NUMBERS[name][1:], strict=True))) for name in names}


def _checked(numbers: dict[str, Any]) -> dict[str, Any]:
    """ComfyUI checks a widget's value, but not one that another node computes."""
    inputs = {}
    for name, value in numbers.items():
        kind, _, low, high, _, _ = _NUMBERS[name]
        inputs[name] = arguments.integer(name, value) if kind == "INT" else arguments.real(name, value)
        if not low <= inputs[name] <= high:
            raise ValueError(f"{name} must be from {low} to {high}, got {inputs[name]}")
    if (start := inputs["start_percent"]) > (end := inputs["end_percent"]):
        raise ValueError(f"start_percent must not be above end_percent, got {start} and {end}")
    return inputs


def _dense_layers(text: Any, count: int) -> set[int]:
    if not isinstance(text, str):
        raise TypeError(f"dense_layers must be text, such as '0, 1, -1', got {type(text).__name__}")
    layers: set[int] = set()
    for item in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(r"(-\d{1,9})|(\d{1,9})(?:\s*-\s*(\d{1,9}))?", item)
        first, last = (int(match[1] or match[2]), int(match[1] or match[3] or match[2])) if match else (1, 0)
        if not -count <= first <= last < count:
            raise ValueError(
                f"dense_layers must list indices or ranges of the model's {count} layers, such as "
                f"'0-2, -1', got {brief(item)}"
            )
        layers.update(index % count for index in range(first, last + 1))
    return layers


class _Node:
    CATEGORY = "model_patches"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)


class _SolAttn(_Node):
    DESCRIPTION = "Runs a video model's self-attention on jitattn's Sol-Attn, a sparse approximation."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802
        precision = list(PRECISIONS), {"default": "16bit", "tooltip": "int8 takes most scores in 8 bits."}
        layers = "STRING", {"default": "", "tooltip": "Layers that stay dense, such as 0-2, -1."}
        calibration = files.choices(), {"default": files.NONE, "tooltip": "A file in models/sol_attn."}
        return {
            "required": {"model": ("MODEL",), **_widgets("tau", *_SHARED), "precision": precision},
            "optional": {"dense_layers": layers, "calibration": calibration, **_widgets("keep_order")},
        }

    @classmethod
    def IS_CHANGED(cls, calibration: str | None = None, **_: Any) -> int:  # noqa: N802
        """ComfyUI runs a node again when this differs from the last time."""
        path = files.path_of(calibration or files.NONE)
        return 0 if path is None else path.stat().st_mtime_ns

    def patch(
        self,
        model: Any,
        precision: str,
        dense_layers: str = "",
        calibration: str = files.NONE,
        keep_order: int = 1,
        **numbers: Any,
    ) -> tuple[Any]:
        check_precision(precision)
        inputs, path = _checked(numbers | {"keep_order": keep_order}), files.path_of(calibration)
        if path is None and inputs["keep_order"] > 1:
            raise ValueError("keep_order must be 1 without a calibration, since no tokens are then ordered")
        network = models.network_of(model)
        inputs["precision"] = precision
        inputs["dense_layers"] = _dense_layers(dense_layers, models.count_layers(network))
        return (
            Sparse(network, inputs, None if path is None else ModelCalibration.load(path)).apply_to(model),
        )


class _Calibrate(_Node):
    DESCRIPTION = "Leaves the model dense, and writes a calibration for Sol-Attn when its sampler finishes."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802
        name = "STRING", {"default": "calibration", "tooltip": "Of the new file in models/sol_attn."}
        budget = list(_BUDGETS), {"default": "error", "tooltip": "Relative error, or share of exact blocks."}
        return {
            "required": {"model": ("MODEL",), "name": name, "budget": budget, **_widgets("value", *_SHARED)}
        }

    def patch(self, model: Any, name: str, budget: str, **numbers: Any) -> tuple[Any]:
        inputs: dict[str, Any] = _checked(numbers) | {"name": name}
        if budget not in _BUDGETS:
            raise ValueError(f'budget must be "error" or "density", got {brief(budget)}')
        value = check_budget(*(inputs["value"] if budget == kind else None for kind in _BUDGETS))
        files.prepare(name)
        return (Calibrating(models.network_of(model), inputs, {budget: value}).apply_to(model),)


NODE_CLASS_MAPPINGS = {"JitattnSolAttn": _SolAttn, "JitattnCalibrateSolAttn": _Calibrate}
NODE_DISPLAY_NAME_MAPPINGS = {
    "JitattnSolAttn": "Sol-Attn (jitattn)",
    "JitattnCalibrateSolAttn": "Calibrate Sol-Attn (jitattn)",
}
