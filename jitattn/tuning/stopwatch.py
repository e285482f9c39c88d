"""All of tuning that touches the GPU. The tests put another module in its place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from jitattn.harness import timing
from jitattn.harness.problem import Call
from jitattn.runtime import loader
from jitattn.tuning import results


class Stopwatch:
    """For one workload, whose inputs it seeds. Its graphs share their memory, for they run one at a time."""

    device = "cuda"

    def __init__(self) -> None:
        loader.prepare()  # its imports must not count towards the first config's time limit
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, call: Call) -> Call:
        return timing.capture(call, self._pool)

    def sample(self, replay: Call, count: int) -> list[float]:
        """The microseconds of each replay, with L2 flushed before it."""
        return timing.sample(replay, count)

    def spoil(self, result: Any) -> None:
        """Leave NaN behind, since the next config gets the same memory."""
        for x in results.tensors(result):
            x.fill_(torch.nan)

    def keep(self, result: Any) -> list[Tensor]:
        """A copy of what a call returned."""
        return [x.clone() for x in results.tensors(result)]

    def gap(self, kept: list[Tensor], expected: list[Tensor]) -> float:
        return results.worst_row_gap(kept, expected)

    def repeat(self, call: Call, first: list[Tensor], count: int) -> int:
        """How many of `count` runs differ from the first.

        A race needs the right timing, so runs take turns: with L2 flushed, with L2 warm, and right behind
        another run.
        """
        differing = []
        for run in range(count):
            if run % 3 == 0:
                timing.flush_l2()
            returned = [call(), call()] if run % 3 == 2 else [call()]
            verdicts = [results.take_difference(results.tensors(each), first) for each in returned]
            differing.append(torch.stack(verdicts).any())
        return int(torch.stack(differing).sum())
