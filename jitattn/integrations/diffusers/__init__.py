"""Sol-Attn in the video transformers of diffusers.

Each self-attention layer still runs its own processor, inside a wrapper that diverts its call of PyTorch's
attention (`layers`). Hooks around the blocks follow the denoising steps (`steps`).
"""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from jitattn.integrations._shared.video.calibration import ModelCalibration, check_heads
from jitattn.integrations._shared.video.orders import KeptOrders
from jitattn.integrations._shared.video.outcomes import SPARSE
from jitattn.integrations.diffusers import models
from jitattn.ops._shared import arguments
from jitattn.ops.sol_attn.calibration import Calibration
from jitattn.ops.sol_attn.checks import check_precision, check_thresh_type
from jitattn.ops.sol_attn.config import PRECISIONS
from jitattn.ops.sol_attn.curves import check_budget

try:
    from jitattn.integrations.diffusers import steps
    from jitattn.integrations.diffusers.calibrator import Calibrator
    from jitattn.integrations.diffusers.layers import Pass, Probe
    from jitattn.integrations.diffusers.profile import Meter, Profile
except ImportError as error:
    raise ImportError(f"{__name__} needs diffusers: pip install 'jitattn[diffusers]' ({error})") from error

__all__ = [
    "ModelCalibration",
    "calibrate_sol_attn",
    "disable_sol_attn",
    "enable_sol_attn",
    "profile_sol_attn",
]


def enable_sol_attn(
    transformer: Any,
    *,
    dense_steps: int | None = None,
    dense_share: float | None = None,
    dense_layers: int | Iterable[int] = 1,
    min_tokens: int = 0,
    sinks: slice | None = None,
    tau: float | None = None,
    thresh_type: str | None = None,
    precision: str = "16bit",
    calibration: ModelCalibration | str | os.PathLike[str] | None = None,
    keep_order: int = 1,
) -> Counter[str]:
    """Switch a video model's self-attention to Sol-Attn, or change its settings.

    transformer: a model, or a pipeline, whose transformers then count their steps together.
    dense_steps: how many of each video's first steps stay dense; 10 by default.
    dense_share: in place of that, their share of a pipeline's schedule, rounded up to whole steps.
    dense_layers: how many of the first layers stay dense, or the indices of those that do.
    min_tokens: a shorter sequence stays dense.
    sinks: where text and audio lie in the sequence, for a model whose layout is not known here.
    tau, thresh_type, precision: as for `jitattn.sol_attn`, with its defaults.
    calibration: in place of `tau`, what `calibrate_sol_attn` gave, or its file.
    keep_order: for how many steps a calibrated layer keeps its order of the tokens.

    Returns a counter that follows the self-attention calls: "sparse", or the reason for staying dense.
    """
    named = models.transformers_of(transformer)
    found = list(named.values())
    clock = _clock(transformer, found, dense_steps, dense_share)
    dense = _dense_layers(found, dense_layers)
    min_tokens = arguments.at_least("min_tokens", min_tokens, 0)
    edges = _sinks(found, sinks)
    check_precision(precision)
    keep_order = arguments.at_least("keep_order", keep_order, 1)
    thresh_type, calibrations = _calibrations(named, calibration, thresh_type)
    options: dict[str, Any] = {"thresh_type": thresh_type, "precision": precision}
    if tau is not None:
        if calibration is not None:
            raise ValueError("tau must not be given together with calibration, which has one for each head")
        options["tau"] = arguments.real("tau", tau)
    if calibration is None and keep_order > 1:
        raise ValueError("keep_order must be 1 without a calibration, since no tokens are then ordered")

    clock.orders = KeptOrders(keep_order)
    for model, indices, layers in zip(found, dense, calibrations, strict=True):
        steps.attach(model, Pass(options, min_tokens, edges, layers), clock, indices)
    return clock.tally.calls


def disable_sol_attn(transformer: Any) -> None:
    """Undo `enable_sol_attn`, if it was called, for a model or for all those of a pipeline."""
    for model in models.transformers_of(transformer).values():
        steps.detach(model)


def calibrate_sol_attn(
    transformer: Any,
    run: Callable[[], object],
    *,
    error: float | None = None,
    density: float | None = None,
    dense_steps: int | None = None,
    dense_share: float | None = None,
    sinks: slice | None = None,
    thresh_type: str = "diag",
    progress: bool = True,
) -> ModelCalibration:
    """Call `run` with dense attention, and choose a tau and an order of the tokens for every head.

    transformer: the model or the pipeline that `run` calls. It must not be switched, and is left as it was.
    error, density: one of them, which each layer is to keep within. See `jitattn.calibrate_sol_attn`.
    dense_steps, dense_share: each video's first steps that are not measured; none by default.
    sinks, thresh_type: as for `enable_sol_attn`.

    Returns what `enable_sol_attn` takes as its `calibration`. `save(path)` writes that to a JSON file.
    """
    named = _unswitched(transformer, run)
    found = list(named.values())
    budget = {"error" if density is None else "density": check_budget(error, density)}
    count = 0 if dense_steps is None and dense_share is None else dense_steps
    clock = _clock(transformer, found, count, dense_share)
    edges = _sinks(found, sinks)
    check_thresh_type(thresh_type)

    calibrator = Calibrator(named, budget)
    passes = [Pass({"thresh_type": thresh_type}, 0, edges) for _ in found]
    with calibrator.progress(transformer, clock, progress):
        _run_beside(run, found, passes, clock, calibrator.probes())
    return ModelCalibration(thresh_type, calibrator.finish())


def profile_sol_attn(
    transformer: Any,
    run: Callable[[], object],
    *,
    taus: Iterable[float] = (0.5, 1.0, 1.5, 2.0),
    errors: Iterable[float] = (0.05, 0.1, 0.2),
    calibration: ModelCalibration | str | os.PathLike[str] | None = None,
    precisions: Iterable[str] = PRECISIONS,
    dense_steps: int = 0,
    sinks: slice | None = None,
    thresh_type: str | None = None,
) -> Profile:
    """Call `run` with dense attention, and measure beside each layer Sol-Attn's error and time.

    transformer: the model or the pipeline that `run` calls. It must not be switched, and is left as it was.
    taus: each is measured without a calibration.
    errors: each layer is calibrated to each of these as the run goes, and measured with that.
    calibration: one more to measure, as `enable_sol_attn` takes it.
    precisions: all is measured in each of these.
    dense_steps: how many of each video's first steps are not measured.
    sinks, thresh_type: as for `enable_sol_attn`.

    Returns a profile: print it for a table, call its `plot(path)`, or read its `rows` and `calibrated`.
    """
    named = _unswitched(transformer, run)
    found = list(named.values())
    if not (taus := _numbers("taus", taus)):
        raise ValueError("taus must hold one or more numbers")
    if (errors := _numbers("errors", errors)) and errors[0] < 0:
        raise ValueError(f"errors must be 0 or more, got {errors}")
    precisions = _precisions(precisions)
    clock = _clock(transformer, found, arguments.integer("dense_steps", dense_steps), None)
    edges = _sinks(found, sinks)
    thresh_type, calibrations = _calibrations(named, calibration, thresh_type)

    meters = [
        [
            Meter(f"{prefix}.{layer.name}" if len(named) > 1 else layer.name, index, taus, errors, precisions)
            for index, layer in enumerate(models.self_attention(model))
        ]
        for prefix, model in named.items()
    ]
    passes = [Pass({"thresh_type": thresh_type}, 0, edges, layers) for layers in calibrations]
    with torch.compiler.set_stance("force_eager"):
        _run_beside(run, found, passes, clock, meters)
    return Profile.of([meter for layers in meters for meter in layers])


def _unswitched(transformer: Any, run: Any) -> dict[str, nn.Module]:
    named = models.transformers_of(transformer)
    if any(map(steps.is_attached, named.values())):
        raise ValueError("transformer must be dense to be measured: call disable_sol_attn first")
    if not callable(run):
        raise TypeError(f"run must be a function that calls the model, got {type(run).__name__}")
    return named


def _run_beside(
    run: Callable[[], object],
    found: list[nn.Module],
    passes: list[Pass],
    clock: steps.Clock,
    probes: Sequence[Sequence[Probe]],
) -> None:
    """A dense run, in which each layer's probe sees the calls that Sol-Attn could serve."""
    try:
        for model, state, layers in zip(found, passes, probes, strict=True):
            steps.attach(model, state, clock, set())
            for layer, probe in zip(models.self_attention(model), layers, strict=True):
                layer.module.processor.probe = probe
        with torch.no_grad():
            run()
    finally:
        for model in found:
            steps.detach(model)
    if SPARSE not in clock.tally.calls:
        causes = clock.tally.causes(clock.tally.calls) or "none, so it did not call this transformer"
        raise ValueError(f"run must make a call that Sol-Attn can serve. Its dense calls: {causes}")


def _calibrations(
    named: dict[str, nn.Module], given: Any, thresh_type: str | None
) -> tuple[str, list[list[Calibration | None]]]:
    """The kind of threshold, and each model's layers' calibrations, if there are any."""
    if thresh_type is not None:
        check_thresh_type(thresh_type)
    if given is None:
        return thresh_type or "diag", [[] for _ in named]
    if isinstance(given, (str, os.PathLike)):
        given = ModelCalibration.load(given)
    if not isinstance(given, ModelCalibration):
        raise TypeError(f"calibration must be a ModelCalibration or its path, got {type(given).__name__}")
    if thresh_type not in (None, given.thresh_type):
        raise ValueError(f"thresh_type must be the calibration's, {given.thresh_type!r}, got {thresh_type!r}")
    result = []
    for name, model in named.items():
        layers = models.self_attention(model)
        result.append(given.layers_for(model, name, len(layers)))
        for index, (layer, calibration) in enumerate(zip(layers, result[-1], strict=True)):
            if calibration is not None and (heads := models.heads_of(layer.module)):
                check_heads(calibration, index, heads)
    return given.thresh_type, result


def _clock(target: Any, found: list[nn.Module], count: int | None, share: float | None) -> steps.Clock:
    if share is None:
        count = steps.DENSE_STEPS if count is None else arguments.at_least("dense_steps", count, 0)
        _check_timestep("dense_steps", count, found)
        return steps.Clock(count)
    fraction = arguments.real("dense_share", share)
    if not 0 <= fraction <= 1:
        raise ValueError(f"dense_share must be from 0 to 1, got {fraction}")
    if count is not None:
        raise ValueError("dense_share must not be given together with dense_steps")
    if not models.is_pipeline(target) or getattr(target, "scheduler", None) is None:
        raise ValueError("dense_share must come with a pipeline, whose scheduler knows the number of steps")
    _check_timestep("dense_share", fraction, found)
    return steps.Clock(steps.Share(target, fraction))


def _check_timestep(name: str, value: float, found: list[nn.Module]) -> None:
    for model in found:
        if value and not models.has_timestep(model):
            raise ValueError(
                f"{name} must be 0 for {type(model).__name__}, which takes no `timestep` to count"
            )


def _dense_layers(found: list[nn.Module], given: Any) -> list[set[int]]:
    """The indices for each model."""
    counts = [len(models.self_attention(model)) for model in found]
    if not isinstance(given, Iterable) or getattr(given, "ndim", None) == 0:
        first = arguments.at_least("dense_layers", given, 0)
        return [set(range(min(first, count))) for count in counts]
    indices = [arguments.bounded("dense_layers", index, -min(counts), min(counts) - 1) for index in given]
    return [{index % count for index in indices} for count in counts]


def _sinks(found: list[nn.Module], sinks: Any) -> tuple[int, int | None] | None:
    if sinks is None:
        return None
    if not isinstance(sinks, slice):
        raise TypeError(
            f"sinks must be a slice of the tokens, such as slice(0, 226), got {type(sinks).__name__}"
        )
    if sinks.step not in (None, 1):
        raise ValueError(f"sinks must be a slice with no step, got {sinks}")
    for model in found:
        if (traits := models.traits_of(model)).texts or traits.packing:
            raise ValueError(
                f"sinks must be None for {type(model).__name__}, whose inputs tell where they are"
            )
    start = 0 if sinks.start is None else arguments.integer("sinks", sinks.start)
    stop = None if sinks.stop is None else arguments.integer("sinks", sinks.stop)
    if stop is not None and stop < start and (start < 0) == (stop < 0):
        raise ValueError(f"sinks must not stop before it starts, got {sinks}")
    return start, stop


def _numbers(name: str, given: Any) -> list[float]:
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise TypeError(f"{name} must be a list of numbers, got {type(given).__name__}")
    values = sorted({arguments.real(name, value) for value in given})
    if not all(map(math.isfinite, values)):
        raise ValueError(f"{name} must hold finite numbers, got {values}")
    return values


def _precisions(precisions: Any) -> list[str]:
    if not isinstance(precisions, Iterable) or isinstance(precisions, str):
        raise TypeError(f"precisions must be a list of names, got {type(precisions).__name__}")
    if not (names := list(precisions)):
        raise ValueError("precisions must hold one or more names")
    for name in names:
        check_precision(name, "precisions")
    return [name for name in PRECISIONS if name in names]
