"""Results as lines of text, as `bench.json` and as `bench.svg`. Nothing here needs torch or a GPU."""

import importlib.util
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jitattn.core.errors import JitAttnError, brief, counted

FORMAT = 1
_HOST = ("gpu", "kernels", "torch")

_LONG_DECODE_BYTES = 256e6  # from which on a decode should run at the speed of memory

Report = dict[str, Any]


class Result(NamedTuple):
    """One case: microseconds for jitattn and for each peer, and other figures by name."""

    op: str
    case: str
    microseconds: float
    peers: dict[str, float]
    figures: dict[str, float]


def duration(microseconds: float) -> str:
    if microseconds < 1e4:
        return f"{microseconds:,.1f} µs"
    return f"{microseconds / 1e3:.1f} ms" if microseconds < 1e6 else f"{microseconds / 1e6:.2f} s"


def describe_host(report: Report) -> str:
    return ", ".join(f"{name}: {report[name]}" for name in _HOST)


def describe(result: dict[str, Any]) -> str:
    ours = result["microseconds"]
    parts = [duration(ours)]
    parts += [f"{theirs / ours:.2f}x {peer} ({duration(theirs)})" for peer, theirs in result["peers"].items()]
    parts += [f"{name} {value:.4g}" for name, value in result["figures"].items()]
    return f"{result['op']} {result['case']}: {', '.join(parts)}"


def _summary(name: str, results: Sequence[dict[str, Any]]) -> list[str]:
    ratios = {x["case"]: min(x["peers"].values()) / x["microseconds"] for x in results if x["peers"]}
    if len(ratios) < 2:
        return []
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    figures = f"geometric mean {mean:.2f}x, worst {ratios[worst]:.2f}x ({worst})"
    return [f"{name}, {len(ratios)} of {len(results)} cases over their fastest peer: {figures}"]


def summarize(report: Report) -> list[str]:
    """Each benchmark's mean and worst speed-up. Drawn decodes have their own, and their bandwidth."""
    lines = []
    for op in dict.fromkeys(x["op"] for x in report["results"] if x["op"] != "startup"):
        results = [x for x in report["results"] if x["op"] == op]
        lines += _summary(op, results)
        if op == "drawn_steps":
            decodes = [x for x in results if "chunks" not in x["case"]]
            lines += _summary(f"{op} with no prefill chunk", decodes)
            rates = [(x["figures"].get("GB/s", 0), x["microseconds"]) for x in decodes]
            if long := sorted(rate for rate, time in rates if rate * time * 1e3 > _LONG_DECODE_BYTES):
                span = f"{long[0]:,.0f} to {long[-1]:,.0f} GB/s"
                lines.append(f"{op} with no prefill chunk, {counted(len(long), 'case')} over 256 MB: {span}")
    return lines


def _load(path: str) -> Report:
    try:
        report = json.loads(Path(path).read_bytes())
        if report["format"] != FORMAT:
            raise ValueError(f"its format is {brief(report['format'])}, and this version reads {FORMAT}")
        names = [report[name] for name in _HOST]
        for result in report["results"]:
            names += [result["op"], result["case"]]
            if not all(0 < time < math.inf for time in (result["microseconds"], *result["peers"].values())):
                raise ValueError("a time is not a positive number")
            describe(result)
        if not all(isinstance(name, str) for name in names):
            raise ValueError("a name is not a string")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"--from {path} is not a report of `jitattn bench`: {cause}") from None
    return report


def merge(paths: Sequence[str]) -> Report:
    """One report from several of one host. Where two have a case, the later one's stands, with its peers."""
    reports = [_load(path) for path in paths]
    hosts = [describe_host(report) for report in reports]
    for path, host in zip(paths, hosts, strict=True):
        if host != hosts[0]:
            raise ValueError(f"--from {path} was measured with {host}, but {paths[0]} with {hosts[0]}")
    results = {(result["op"], result["case"]): result for report in reports for result in report["results"]}
    return {**reports[0], "results": list(results.values())}


def save(report: Report, folder: str) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    text = json.dumps(report, indent=1, ensure_ascii=False)
    Path(folder, "bench.json").write_text(f"{text}\n", encoding="utf-8")


def check_can_plot() -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise JitAttnError("--output needs matplotlib: pip install 'jitattn[plot]'")


def plot(report: Report, folder: str) -> None:
    check_can_plot()
    from jitattn.harness.bench.plot import draw

    draw(report, Path(folder, "bench.svg"))
