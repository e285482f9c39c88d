"""Sol-Attn's density, error and time beside a model's dense attention, and their table."""

from __future__ import annotations

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from jitattn.integrations._shared.video.survey import Survey, calibrated
from jitattn.integrations.diffusers import plot
from jitattn.integrations.diffusers.layers import Attention
from jitattn.ops.sol_attn.calibration import Calibration

Result = TypeVar("Result")


class Setting(NamedTuple):
    """With neither `tau` nor `budget`, it is the calibration that the user gave."""

    tau: float | None
    budget: float | None  # the error to which the layers were calibrated
    precision: str

    @property
    def label(self) -> str:
        if self.tau is not None:
            return f"tau = {self.tau:g}"
        return "calibration" if self.budget is None else f"error = {self.budget:g}"


@dataclass(frozen=True)
class Row:
    """One layer in one setting, over all its calls."""

    layer: str
    index: int  # as `dense_layers` counts
    tau: float | None
    budget: float | None
    precision: str
    density: float  # the mean share of exact blocks
    error: float  # relative L2, of all the calls' outputs together
    worst_error: float  # of one call
    milliseconds: float  # the median of a call
    dense_milliseconds: float


class _Trial(NamedTuple):
    density: float
    difference: float  # squared, as is the next
    whole: float
    milliseconds: float


def _squared_norm(x: Tensor) -> float:
    return torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32).square().sum().item()


def _relative(difference: float, whole: float) -> float:
    return math.sqrt(difference / whole) if whole else 0.0  # values of zero give zeros either way


def _timed(call: Callable[[], Result], device: torch.device, is_first: bool) -> tuple[Result, float]:
    if is_first:  # which may load or compile a kernel
        call()
    wait = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = call()
    wait()
    return result, 1e3 * (time.perf_counter() - start)


class Meter:
    """Measures each call of one layer in every setting. It keeps a few numbers of each, and no tensor."""

    def __init__(
        self, layer: str, index: int, taus: list[float], budgets: list[float], precisions: list[str]
    ) -> None:
        self.layer, self.index = layer, index
        self.taus, self.budgets, self.precisions = taus, budgets, precisions
        self.survey = Survey({})
        self.calibrations: dict[float | None, Calibration] = {}
        self.trials: dict[Setting, list[_Trial]] = defaultdict(list)
        self.dense_times: list[float] = []

    def __call__(self, call: Attention) -> Tensor:
        if self.budgets and self.survey.see(call.pieces, call.q, call.k, call.v, call.options):
            curves = self.survey.curves()
            assert curves is not None
            self.calibrations |= {x: calibrated(curves, {"error": x}).calibration for x in self.budgets}
        if call.calibration is not None:
            self.calibrations[None] = call.calibration
        dense, milliseconds = _timed(call.dense, call.q.device, not self.dense_times)
        self.dense_times.append(milliseconds)
        for precision in self.precisions:
            for tau in self.taus:
                self._try(Setting(tau, None, precision), call, dense, tau=tau)
            for budget, calibration in self.calibrations.items():
                calibration.on(call.q.device)  # so that its copy is not timed
                self._try(Setting(None, budget, precision), call, dense, calibration=calibration)
        return dense

    def _try(self, setting: Setting, call: Attention, dense: Tensor, **choice: Any) -> None:
        options: dict[str, Any] = (
            call.options | choice | {"precision": setting.precision, "return_density": True}
        )
        results, milliseconds = _timed(
            lambda: [piece.attend(call.q, call.k, call.v, **options) for piece in call.pieces],
            call.q.device,
            setting not in self.trials,
        )
        expected = [piece.rows(dense) for piece in call.pieces]
        difference = sum(_squared_norm(out.sub_(x)) for (out, _), x in zip(results, expected, strict=True))
        density = torch.cat([density for _, density in results]).mean().item()
        self.trials[setting].append(
            _Trial(density, difference, sum(map(_squared_norm, expected)), milliseconds)
        )

    def rows(self) -> list[Row]:
        rows = []
        for setting in sorted(self.trials, key=lambda x: (x.tau is None, x.tau, x.budget is None, x.budget)):
            densities, differences, wholes, times = zip(*self.trials[setting], strict=True)
            errors = _relative(sum(differences), sum(wholes)), max(map(_relative, differences, wholes))
            speeds = median(times), median(self.dense_times)
            rows.append(Row(self.layer, self.index, *setting, fmean(densities), *errors, *speeds))
        return rows


def _by_setting(rows: list[Row]) -> dict[Setting, list[Row]]:
    settings = defaultdict(list)
    for row in rows:
        settings[Setting(row.tau, row.budget, row.precision)].append(row)
    return settings


def _table(rows: list[Row]) -> str:
    """For each tau or calibration, the density, which the precisions share, and then the error in each."""
    columns = _by_setting(rows)
    labels = list(dict.fromkeys(setting.label for setting in columns))
    precisions = list(dict.fromkeys(row.precision for row in rows))
    width, count = max(len("mean ms"), *(len(row.layer) for row in rows)), len(precisions)

    def line(index: object, layer: str, cells: Sequence[str]) -> str:
        return "  ".join([f"{index:>5}", layer.ljust(width), *(x.rjust(7 + 8 * count) for x in cells)])

    def cells(pairs: list[tuple[str, str]]) -> list[str]:
        groups = [pairs[first : first + count] for first in range(0, len(pairs), count)]
        return [each[0][0] + "".join(f" {x:>7}" for _, x in each) for each in groups]

    def means(group: list[Row]) -> tuple[str, str]:
        return f"{fmean(x.density for x in group):.3f}", f"{fmean(x.error for x in group):.4f}"

    layers = defaultdict(list)
    for row in rows:
        layers[row.index, row.layer].append(row)
    times = [("", f"{fmean(x.milliseconds for x in group):.2f}") for group in columns.values()]
    return "\n".join(
        [
            line("", "", labels),
            line("index", "layer", ["density" + "".join(f"{x:>8}" for x in precisions)] * len(labels)),
            *(line(*layer, cells([means([x]) for x in group])) for layer, group in layers.items()),
            line("", "mean", cells([means(group) for group in columns.values()])),
            line("", "mean ms", cells(times)),
        ]
    )


@dataclass(frozen=True)
class Profile:
    """What `profile_sol_attn` measured. Print it for tables."""

    rows: list[Row]  # without a calibration
    calibrated: list[Row]

    @classmethod
    def of(cls, meters: list[Meter]) -> Profile:
        rows = [row for meter in meters for row in meter.rows()]
        return cls([x for x in rows if x.tau is not None], [x for x in rows if x.tau is None])

    @property
    def dense_milliseconds(self) -> float:
        return fmean(row.dense_milliseconds for row in self.rows)

    def __str__(self) -> str:
        tables = [_table(rows) for rows in (self.rows, self.calibrated) if rows]
        return "\n\n".join([*tables, f"A dense call takes {self.dense_milliseconds:.2f} ms."])

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw error against time, and each layer's error and density. The suffix chooses the format."""
        plot.draw(_by_setting(self.rows + self.calibrated), self.dense_milliseconds, os.fspath(path))
