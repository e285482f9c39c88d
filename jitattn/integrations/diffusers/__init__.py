"""Sol-Attn in the video transformers of diffusers.

Each self-attention layer still runs its own processor, inside a wrapper that diverts its call of PyTorch's
attention (`layers`). Hooks around the blocks follow the denoising steps (`steps`).
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import torch
from torch import nn

from jitattn.integrations.diffusers import models
from jitattn.ops._shared import arguments
from jitattn.ops.sol_attn.checks import check_precision, check_thresh_type
from jitattn.ops.sol_attn.config import PRECISIONS

try:
    from jitattn.integrations.diffusers import steps
    from jitattn.integrations.diffusers.layers import Pass
    from jitattn.integrations.diffusers.profile import Probe, Profile
except ImportError as error:
    raise ImportError(f"{__name__} needs diffusers: pip install 'jitattn[diffusers]' ({error})") from error

__all__ = ["disable_sol_attn", "enable_sol_attn", "profile_sol_attn"]


def enable_sol_attn(
    transformer: Any,
    *,
    dense_steps: int | None = None,
    dense_share: float | None = None,
    dense_layers: int | Iterable[int] = 1,
    min_tokens: int = 0,
    sinks: slice | None = None,
    tau: float = 1.0,
    thresh_type: str = "diag",
    precision: str = "16bit",
) -> Counter[str]:
    """Switch a video model's self-attention to Sol-Attn, or change its settings.

    transformer: a model, or a pipeline, whose transformers then count their steps together.
    dense_steps: how many of each video's first steps stay dense; 10 by default.
    dense_share: in place of that, their share of a pipeline's schedule, rounded up to whole steps.
    dense_layers: how many of the first layers stay dense, or the indices of those that do.
    min_tokens: a shorter sequence stays dense.
    sinks: where text and audio lie in the sequence, for a model whose layout is not known here.
    tau, thresh_type, precision: as for `jitattn.sol_attn`.

    Returns a counter that follows the self-attention calls: "sparse", or the reason for staying dense.
    """
    found = list(models.transformers_of(transformer).values())
    clock = _clock(transformer, found, dense_steps, dense_share)
    dense = _dense_layers(found, dense_layers)
    min_tokens = arguments.at_least("min_tokens", min_tokens, 0)
    edges = _sinks(found, sinks)
    check_thresh_type(thresh_type)
    check_precision(precision)
    options = {"tau": arguments.real("tau", tau), "thresh_type": thresh_type, "precision": precision}

    for model, indices in zip(found, dense, strict=True):
        steps.attach(model, Pass(options, min_tokens, edges), clock, indices)
    return clock.tally.calls


def disable_sol_attn(transformer: Any) -> None:
    """Undo `enable_sol_attn`, if it was called, for a model or for all those of a pipeline."""
    for model in models.transformers_of(transformer).values():
        steps.detach(model)


def profile_sol_attn(
    transformer: Any,
    run: Callable[[], object],
    *,
    taus: Iterable[float] = (0.5, 1.0, 1.5, 2.0),
    precisions: Iterable[str] = PRECISIONS,
    dense_steps: int = 0,
    sinks: slice | None = None,
    thresh_type: str = "diag",
) -> Profile:
    """Call `run` with dense attention, and measure beside each layer what Sol-Attn would give at each tau.

    transformer: the model or the pipeline that `run` calls. It must not be switched, and is left as it was.
    precisions: each tau is measured in each of these.
    dense_steps: how many of each video's first steps are not measured.
    sinks, thresh_type: as for `enable_sol_attn`.

    Returns a profile: print it for a table, call its `plot(path)`, or read its `rows`.
    """
    named = models.transformers_of(transformer)
    found = list(named.values())
    if any(map(steps.is_attached, found)):
        raise ValueError("transformer must be dense to be profiled: call disable_sol_attn first")
    if not callable(run):
        raise TypeError(f"run must be a function that calls the model, got {type(run).__name__}")
    settings = list(product(_taus(taus), _precisions(precisions)))
    clock = _clock(transformer, found, arguments.integer("dense_steps", dense_steps), None)
    edges = _sinks(found, sinks)
    check_thresh_type(thresh_type)

    probes = []
    try:
        for prefix, model in named.items():
            steps.attach(model, Pass({"thresh_type": thresh_type}, 0, edges), clock, set())
            for index, layer in enumerate(models.self_attention(model)):
                name = f"{prefix}.{layer.name}" if len(named) > 1 else layer.name
                probes.append(Probe(name, index, settings))
                layer.module.processor.probe = probes[-1]
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            run()
    finally:
        for model in found:
            steps.detach(model)
    if rows := [row for probe in probes for row in probe.rows()]:
        return Profile(rows)
    causes = clock.tally.causes(clock.tally.calls) or "none, so it did not call this transformer"
    raise ValueError(f"run must make a call that Sol-Attn can serve. Its dense calls: {causes}")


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
        if (traits := models.traits_of(model)).texts or traits.span:
            raise ValueError(
                f"sinks must be None for {type(model).__name__}, whose inputs tell where they are"
            )
    start = 0 if sinks.start is None else arguments.integer("sinks", sinks.start)
    stop = None if sinks.stop is None else arguments.integer("sinks", sinks.stop)
    if stop is not None and stop < start and (start < 0) == (stop < 0):
        raise ValueError(f"sinks must not stop before it starts, got {sinks}")
    return start, stop


def _taus(taus: Any) -> list[float]:
    if not isinstance(taus, Iterable) or isinstance(taus, str):
        raise TypeError(f"taus must be a list of numbers, got {type(taus).__name__}")
    values = sorted({arguments.real("taus", tau) for tau in taus})
    if not values or not all(map(math.isfinite, values)):
        raise ValueError(f"taus must hold one or more finite numbers, got {values}")
    return values


def _precisions(precisions: Any) -> list[str]:
    if not isinstance(precisions, Iterable) or isinstance(precisions, str):
        raise TypeError(f"precisions must be a list of names, got {type(precisions).__name__}")
    if not (names := list(precisions)):
        raise ValueError("precisions must hold one or more names")
    for name in names:
        check_precision(name, "precisions")
    return [name for name in PRECISIONS if name in names]
