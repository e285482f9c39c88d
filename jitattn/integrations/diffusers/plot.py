"""The picture of a profile. Layers are columns of colour, so that any number of them fits."""

from __future__ import annotations

import math
from statistics import fmean
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jitattn.integrations.diffusers.profile import Row, Setting

_SERIES = {"one τ for all heads": "C0", "calibrated": "C1", "your calibration": "C2"}
_MARKS = {"16bit": "o-", "int8": "x--"}


def _series(setting: Setting) -> str:
    return list(_SERIES)[0 if setting.tau is not None else 1 if setting.budget is not None else 2]


def _label(setting: Setting) -> str:
    return setting.label.replace("tau", "τ")


def draw(settings: dict[Setting, list[Row]], dense_milliseconds: float, path: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(f"plot needs matplotlib: pip install 'jitattn[plot]' ({error})") from error

    precision = next(iter(settings)).precision
    shown = {setting: rows for setting, rows in settings.items() if setting.precision == precision}
    strip = 0.5 + 0.2 * len(shown)  # inches
    figure = Figure(figsize=(10, 5 + 2 * strip), layout="constrained")
    top, middle, bottom = figure.subplots(3, height_ratios=[4, strip, strip])
    _trade_off(top, settings, shown, dense_milliseconds)
    _layers(middle, shown, "error", f"Each layer's error, in {precision}", "magma_r")
    _layers(bottom, shown, "density", "Each layer's share of exact blocks", "viridis_r")
    bottom.set_xlabel("layer")
    figure.savefig(path)


def _trade_off(axes: Any, settings: dict[Setting, list[Row]], named: Any, dense_milliseconds: float) -> None:
    lines: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for setting, rows in settings.items():
        point = fmean(row.milliseconds for row in rows), fmean(row.error for row in rows)
        lines.setdefault((_series(setting), setting.precision), []).append(point)
        if setting in named:
            colour = _SERIES[_series(setting)]
            axes.annotate(_label(setting), point, (5, 5), textcoords="offset points", size=8, color=colour)
    for (series, precision), points in lines.items():
        style = _SERIES[series] + _MARKS[precision]
        axes.plot(*zip(*points, strict=True), style, label=f"{series}, {precision}")
    axes.margins(0.12)
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.set_xlabel("measured time of a call (ms)")
    axes.set_ylabel("relative L2 error")
    axes.set_title(f"The mean of the layers. A dense call takes {dense_milliseconds:.3g} ms.")
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)


def _layers(axes: Any, settings: dict[Setting, list[Row]], field: str, title: str, colours: str) -> None:
    layers = next(iter(settings.values()))
    values = [{row.layer: getattr(row, field) for row in rows} for rows in settings.values()]
    grid = [[each.get(row.layer, math.nan) for row in layers] for each in values]
    image = axes.imshow(grid, cmap=colours, vmin=0, aspect="auto", interpolation="nearest")
    axes.figure.colorbar(image, ax=axes, pad=0.01, aspect=10)
    axes.set_yticks(range(len(settings)), list(map(_label, settings)), size=8)
    every = next((x for x in (1, 2, 5, 10) if len(layers) <= 25 * x), 20)
    ticks = [place for place, row in enumerate(layers) if row.index % every == 0]
    axes.set_xticks(ticks, [layers[place].index for place in ticks], size=8)
    for place in range(1, len(layers)):
        if layers[place].index <= layers[place - 1].index:  # the next transformer
            axes.axvline(place - 0.5, color="white", linewidth=3)
    axes.set_title(title, size=10)
