"""All of tuning that touches the GPU. The tests put another class in its place."""

from typing import Any

import torch
from torch import Tensor

from jitattn.harness import measures, timing
from jitattn.harness.problem import Call
from jitattn.runtime import loader

_CHUNK_ROWS = 1 << 16  # converted to fp32 at once


class Stopwatch:
    """For one workload, whose inputs it seeds. Its graphs share their memory, for they run one at a time."""

    device = "cuda"
    sample = staticmethod(timing.sample)

    def __init__(self) -> None:
        loader.prepare()  # its imports must not count towards the first config's time limit
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, call: Call) -> Call:
        return timing.capture(call, self._pool)

    def take(self, result: Any) -> list[Tensor]:
        """A copy of what a call returned. It leaves NaN behind for the next call, which gets this memory."""
        kept = [x.clone() for x in measures.tensors(result)]
        for x in measures.tensors(result):
            x.fill_(torch.nan if x.is_floating_point() else 1)
        return kept

    def gap(self, result: list[Tensor], expected: list[Tensor]) -> float:
        """The largest L2 error of a row, as a share of its norm or of 1/32 of the mean norm."""
        gaps = []
        for pair in zip(result, expected, strict=True):
            errors, norms = [], []
            for x, y in zip(*(t.reshape(-1, t.shape[-1]).split(_CHUNK_ROWS) for t in pair), strict=True):
                shared = y.isinf() & (x == y)  # the LSE of a row that sees no key
                x, y = (each.float().masked_fill(shared, 0) for each in (x, y))
                errors.append((x - y).norm(dim=1))
                norms.append(y.norm(dim=1))
            norm = torch.cat(norms)
            gaps.append((torch.cat(errors) / norm.clamp(min=norm.mean() / 32 + 1e-30)).max())
        return torch.stack(gaps).nan_to_num(torch.inf, torch.inf).max().item()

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
            pairs = (pair for each in returned for pair in zip(self.take(each), first, strict=True))
            differing.append(torch.stack([(x != y).any() for x, y in pairs]).any())
        return int(torch.stack(differing).sum())
