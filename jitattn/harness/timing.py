"""Timing on the GPU and on the host. Calls that are compared take turns, because speeds drift."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from jitattn.harness.problem import Call

FLUSH_BYTES = 256 * 2**20  # several times any L2
MAX_CALLS = 24  # in a turn
_HOST_ROUNDS, _HOST_BURST = 11, 50  # a burst is too short to fill the queue of launches


@cache
def _larger_than_l2() -> torch.Tensor:
    import torch

    return torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")


def flush_l2() -> None:
    _larger_than_l2().zero_()


def sample(call: Call, count: int) -> list[float]:
    """The microseconds of each of `count` calls, with all its launches and with L2 flushed before it."""
    import torch

    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, stop in events:
        flush_l2()
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize()
    return [1000 * start.elapsed_time(stop) for start, stop in events]


def capture(call: Call, pool: tuple[int, int] | None = None) -> Call:
    """The replay of a CUDA graph of the call."""
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):  # type: ignore[arg-type]
        call()
    return graph.replay


def take_turns(
    calls: Mapping[str, Call],
    least_rounds: int,
    turn_microseconds: float = 15_000,  # long enough for a card to reach its power limit
    sample: Callable[[Call, int], list[float]] = sample,
    announce: Callable[[str], None] = lambda name: None,
) -> dict[str, list[float]]:
    """Each call's median microseconds in each round. `announce` hears whose turn it is.

    The order rotates, because a card at its power limit favours whichever follows a pause.
    """

    def turn(name: str, count: int) -> float:
        announce(name)
        # A turn's first call starts on an idle card, at a clock that it could not sustain.
        return statistics.median(sample(calls[name], count + 1)[1:])

    names = list(calls)
    count = max(1, min(MAX_CALLS, *(int(turn_microseconds / turn(name, 1)) for name in names)))
    rounds: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(-(-least_rounds // len(names))):
        for first in range(len(names)):
            for name in names[first:] + names[:first]:
                rounds[name].append(turn(name, count))
    return rounds


def host_times(calls: Mapping[str, Call]) -> dict[str, float]:
    """The median microseconds of each eager call on the host."""
    import torch

    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_HOST_ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_HOST_BURST):
                call()
            samples[name].append((time.perf_counter() - start) * 1e6 / _HOST_BURST)
    return {name: statistics.median(times) for name, times in samples.items()}
