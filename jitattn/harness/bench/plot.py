"""A report as one figure: start-up times, and each case's speed-up over the fastest of its peers."""

import math
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

_OURS, _PEER, _SLOWER = "#1f6fb2", "#a9b0b8", "#c8553d"
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "ytick.left": False,
    "svg.fonttype": "none",  # text as text, which keeps the file small
    "svg.hashsalt": "jitattn",  # and the same for the same report
}
_WIDTH, _ROW, _MARGIN = 8.5, 0.3, 0.85  # inches
_LABEL = 42  # characters a line: a longer one would leave no room for a title beside its legend

Results = list[dict[str, Any]]


def _time(microseconds: float, _: Any = None) -> str:
    unit = min(2, max(0, int(math.log10(microseconds) // 3)))
    return f"{float(f'{microseconds / 1000**unit:.3g}'):g} {('µs', 'ms', 's')[unit]}"


def _times(axes: Any, results: Results, title: str) -> None:
    """Dots, since a bar's length means nothing on a log scale."""
    labelled = set()
    for row, result in enumerate(results):
        times = {**result["peers"], "jitattn": result["microseconds"]}
        axes.hlines(row, min(times.values()), max(times.values()), color=_PEER, linewidth=1)
        for name, time in times.items():
            label = None if name in labelled else name
            labelled.add(name)
            axes.plot(time, row, "o", color=_OURS if name == "jitattn" else _PEER, label=label)
            side, align = (-7, "right") if time == min(times.values()) else (7, "left")
            axes.annotate(
                _time(time), (time, row), (side, 0), textcoords="offset points", ha=align, va="center"
            )
    axes.set_xscale("log")
    axes.margins(x=0.2)
    axes.xaxis.set_major_formatter(FuncFormatter(_time))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.legend(
        loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2, frameon=False, handletextpad=0, borderpad=0
    )
    _label(axes, [result["case"] for result in results], title)


def _speedups(axes: Any, results: Results) -> None:
    """A row for each operator and peer, and a dot for each case."""
    groups: dict[str, list[float]] = {}
    for result in results:
        peer = min(result["peers"], key=result["peers"].get)
        groups.setdefault(f"{result['op']} / {peer}", []).append(
            result["peers"][peer] / result["microseconds"]
        )
    for row, ratios in enumerate(groups.values()):
        colours = [_OURS if ratio >= 1 else _SLOWER for ratio in ratios]
        axes.scatter(ratios, [row] * len(ratios), c=colours, alpha=0.7, linewidths=0, zorder=3)
        text = " to ".join(dict.fromkeys(f"{ratio:.2f}x" for ratio in (min(ratios), max(ratios))))
        axes.annotate(text, (max(1, *ratios), row), (7, 0), textcoords="offset points", va="center")
    every = [1, *(ratio for ratios in groups.values() for ratio in ratios)]
    axes.axvline(1, color=_PEER, linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(every) / 1.15, max(every) * (max(every) / min(every)) ** 0.25 * 1.15)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}x"))
    _label(axes, list(groups), "Speed-up over the peer, a dot for each case")


def _label(axes: Any, rows: list[str], title: str) -> None:
    axes.set_yticks(range(len(rows)), [textwrap.fill(row, _LABEL) for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_title(title)


def draw(report: dict[str, Any], path: Path) -> None:
    """The format follows the suffix. Cases that had no peer show their times."""
    startup = [result for result in report["results"] if result["op"] == "startup"]
    kernels = [result for result in report["results"] if result["op"] != "startup"]
    compared = [result for result in kernels if result["peers"]]
    alone = [{**each, "case": f"{each['op']} {each['case']}"} for each in kernels if not each["peers"]]
    panels = [
        (len(startup), lambda axes: _times(axes, startup, "Waiting for Sol-Attn")),
        (len({result["op"] for result in compared}), lambda axes: _speedups(axes, compared)),
        (len(alone), lambda axes: _times(axes, alone, "Time of a call, with no peer installed")),
    ]
    panels = [(rows, fill) for rows, fill in panels if rows]
    heights = [rows + 0.2 for rows, _ in panels]
    with matplotlib.rc_context(_STYLE):
        size = (_WIDTH, _ROW * sum(heights) + _MARGIN * max(1, len(panels)))
        figure = Figure(figsize=size, layout="constrained")
        if panels:
            grid = figure.subplots(len(panels), height_ratios=heights, squeeze=False)
            for axes, (_, fill) in zip(grid[:, 0], panels, strict=True):
                fill(axes)
        caption = f"{report['gpu']}, {report['kernels']} kernels, torch {report['torch']}"
        figure.supxlabel(caption, fontsize=8, color="#57606a")
        figure.savefig(path, metadata={"Date": None})
