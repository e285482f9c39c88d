"""Which config a class's timings favour."""

import math
import statistics
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

MIN_GAIN = 0.02  # rounds of one process agree more closely than two processes do
STANDARD_ERRORS = 3

Workload = dict[str, Any]


class Verdict(NamedTuple):
    """`winner` is None for the default. Times are geometric means, and `noise` is a share of them."""

    winner: str | None
    default_microseconds: float | None
    microseconds: float
    noise: float


def _serving(option: str | None, workload: Workload) -> str:
    """Where a config is no candidate, the default serves in its place."""
    return option if option and option in workload["candidates"] else workload["candidates"][0]


def _mean(option: str | None, timed: Sequence[Workload]) -> float:
    return statistics.geometric_mean(statistics.median(x["rounds"][_serving(option, x)]) for x in timed)


def _noise(option: str, timed: Sequence[Workload]) -> float:
    """Of an option's ratio to the default, from the ratios of single rounds."""
    variance = 0.0
    for workload in timed:
        pairs = zip(*(workload["rounds"][_serving(each, workload)] for each in (None, option)), strict=True)
        ratios = [math.log(default / other) for default, other in pairs]
        variance += statistics.variance(ratios) / len(ratios)
    return max(MIN_GAIN, math.expm1(STANDARD_ERRORS * math.sqrt(variance) / len(timed)))


def decide(workloads: Sequence[Workload], faulty: Collection[str]) -> Verdict | None:
    """The fastest config that beats the default by more than the noise, else the default.

    If the default is faulty, the fastest that replaces it everywhere. None if there is no such config.
    """
    timed = [workload for workload in workloads if workload["rounds"]]
    names = dict.fromkeys(name for workload in workloads for name in workload["candidates"])
    sound = [x for x in (None, *names) if not any(_serving(x, each) in faulty for each in workloads)]
    if not sound or not timed:
        return None
    means = {option: _mean(option, timed) for option in sound}
    fastest_first = sorted(filter(None, sound), key=means.__getitem__)
    if None not in means:
        return Verdict(fastest_first[0], None, means[fastest_first[0]], MIN_GAIN)
    noises = {name: _noise(name, timed) for name in fastest_first}
    for name, noise in noises.items():
        if means[None] / means[name] > 1 + noise:
            return Verdict(name, means[None], means[name], noise)
    return Verdict(None, means[None], means[None], max(noises.values(), default=MIN_GAIN))
