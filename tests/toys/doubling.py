"""A user's operator with a problem of its own, and a stopwatch for the CPU. Its config `sloppy` is 3% off."""

import torch

from jitattn import Config, Operator, Size, Variant
from jitattn.core import arch
from jitattn.harness.tune.stopwatch import Stopwatch

MICROSECONDS = {"plain": 100, "quick": 50, "sloppy": 10}
DOUBLING = Operator(
    "doubling",
    lambda key, config: [Variant("toys.fill:build", value=len(config.name) + ord(config.name[0]))],
    {"tokens": Size(edges=(100, 1000))},
    configs=[Config(name) for name in MICROSECONDS],
    problem="toys.doubling:problem",
)


def problem(key, device):
    x = torch.randn(key.tokens, device=device)
    return (lambda: (2.06 if DOUBLING.config_of(0, len(x)).name == "sloppy" else 2) * x), 2 * x


class CpuStopwatch(Stopwatch):
    device = "cpu"

    def __init__(self):
        arch._card = lambda index: "sm90"

    def capture(self, call):
        return MICROSECONDS[DOUBLING.config_of(0, 1).name]

    def sample(self, microseconds, count):
        return [microseconds] * count
