"""Timing on the GPU and on the host."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

_FLUSH_BYTES = 256 * 2**20  # several times any L2


@dataclass(frozen=True)
class Result:
    """One case: microseconds for jitattn and for each peer, and other figures by name."""

    op: str
    case: str
    microseconds: float
    peers: dict[str, float] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)


def _sample(call: Callable[[], object], count: int) -> list[float]:
    flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, stop in events:
        flush.zero_()
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize()
    return [1000 * start.elapsed_time(stop) for start, stop in events]


def device_time(call: Callable[[], object], *, graph: bool, budget_ms: float = 100) -> float:
    """The median microseconds of all of a call's launches, with L2 flushed before each call."""
    call()
    if graph:
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            call()
        call = captured.replay
    estimate = min(_sample(call, 2))
    count = max(3, min(200, int(1000 * budget_ms / estimate)))
    _sample(call, max(1, count // 4))
    return statistics.median(_sample(call, count))


def host_time(call: Callable[[], object]) -> float:
    """The median microseconds of an eager call on the host, in bursts too short to fill the queue."""
    burst, samples = 100, []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(burst):
            call()
        samples.append((time.perf_counter() - start) * 1e6 / burst)
    return statistics.median(samples)
