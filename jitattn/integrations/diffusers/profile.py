"""Sol-Attn's density and error beside a model's dense attention, and their table and plot."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from jitattn.integrations.diffusers.layers import Piece

Setting = tuple[float, str]  # tau and precision


@dataclass(frozen=True)
class Row:
    """One layer at one tau and precision, over all its calls."""

    layer: str
    index: int  # as `dense_layers` counts
    tau: float
    precision: str
    density: float  # the mean share of exact blocks
    error: float  # relative L2, of all the calls' outputs together
    worst_error: float  # of one call


def _squared_norm(x: Tensor) -> float:
    return torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32).square().sum().item()


def _relative(difference: float, whole: float) -> float:
    return math.sqrt(difference / whole) if whole else 0.0  # values of zero give zeros either way


class Probe:
    """Measures each call of one layer in every setting. It keeps three numbers of each, and no tensor."""

    def __init__(self, layer: str, index: int, settings: list[Setting]) -> None:
        self.layer, self.index = layer, index
        self.calls: dict[Setting, list[tuple[float, float, float]]] = {each: [] for each in settings}

    def __call__(
        self, pieces: list[Piece], q: Tensor, k: Tensor, v: Tensor, dense: Tensor, options: dict[str, Any]
    ) -> None:
        whole = sum(_squared_norm(piece.of(dense)) for piece in pieces)
        for (tau, precision), calls in self.calls.items():
            densities, difference = [], 0.0
            for piece in pieces:
                out, density = piece.attend(
                    q, k, v, **options, tau=tau, precision=precision, return_density=True
                )
                densities.append(density)
                difference += _squared_norm(out.sub_(piece.of(dense)))
            calls.append((torch.cat(densities).mean().item(), difference, whole))

    def rows(self) -> list[Row]:
        rows = []
        for setting, calls in self.calls.items():
            if calls:
                densities, differences, wholes = zip(*calls, strict=True)
                errors = _relative(sum(differences), sum(wholes)), max(map(_relative, differences, wholes))
                rows.append(Row(self.layer, self.index, *setting, fmean(densities), *errors))
        return rows


@dataclass(frozen=True)
class Profile:
    """What `profile_sol_attn` measured. Print it for a table."""

    rows: list[Row]

    def _by_setting(self) -> dict[Setting, list[Row]]:
        settings: dict[Setting, list[Row]] = {}
        for row in self.rows:
            settings.setdefault((row.tau, row.precision), []).append(row)
        return settings

    def __str__(self) -> str:
        """For each tau, the density, which the precisions share, and then the error in each."""
        columns = self._by_setting()
        taus, precisions = (list(dict.fromkeys(each)) for each in zip(*columns, strict=True))
        width, count = max(len(row.layer) for row in self.rows), len(precisions)

        def line(index: object, layer: str, cells: list[str]) -> str:
            return "  ".join([f"{index:>5}", layer.ljust(width), *(x.rjust(7 + 8 * count) for x in cells)])

        def cells(pairs: list[tuple[float, float]]) -> list[str]:
            groups = [pairs[first : first + count] for first in range(0, len(pairs), count)]
            return [f"{each[0][0]:.3f}" + "".join(f" {error:7.4f}" for _, error in each) for each in groups]

        lines = [line("", "", [f"tau = {tau:g}" for tau in taus])]
        lines.append(line("index", "layer", ["density" + "".join(f"{x:>8}" for x in precisions)] * len(taus)))
        for (index, layer), rows in groupby(self.rows, lambda row: (row.index, row.layer)):
            lines.append(line(index, layer, cells([(row.density, row.error) for row in rows])))
        means = [(fmean(x.density for x in rows), fmean(x.error for x in rows)) for rows in columns.values()]
        lines.append(line("", "mean", cells(means)))
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw each layer's density and error in each setting. The suffix chooses the format."""
        try:
            from matplotlib.figure import Figure
            from matplotlib.ticker import MaxNLocator
        except ImportError as error:
            raise ImportError(f"plot needs matplotlib: pip install 'jitattn[plot]' ({error})") from error

        figure = Figure(figsize=(9, 6), layout="constrained")
        above, below = figure.subplots(2, sharex=True)
        taus = sorted({row.tau for row in self.rows})
        for (tau, precision), rows in self._by_setting().items():
            style = f"C{taus.index(tau) % 10}" + ("x--" if precision == "int8" else ".-")
            above.plot([row.density for row in rows], style, label=f"τ = {tau:g}, {precision}")
            below.plot([row.error for row in rows], style)
        names = dict(enumerate(row.layer for row in rows))
        below.xaxis.set_major_locator(MaxNLocator(20, integer=True))
        below.xaxis.set_major_formatter(lambda position, _: names.get(position, ""))
        below.tick_params("x", labelrotation=90, labelsize="small")
        for axes, label in ((above, "share of exact blocks"), (below, "relative L2 error")):
            axes.set_ylabel(label)
            axes.set_ylim(bottom=0)
            axes.grid(alpha=0.3)
        figure.legend(loc="outside right upper")
        figure.savefig(os.fspath(path))
