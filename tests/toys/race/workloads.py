"""The toy's workloads, and a stopwatch that reads what a call claims to take. Neither imports torch.

RACE is JSON that maps `config` or `config class` to microseconds (100 unless given), or to a misdeed.
"""

import itertools
import json
import os
import signal
import sys
import time
from types import SimpleNamespace

from toys.race.config import RACE

from jitattn.core import arch
from jitattn.harness.problem import Measure, Problem, Tunable
from jitattn.harness.tune import measure


class Stopwatch:
    device = "cpu"

    def __init__(self):
        arch._card = lambda index: os.environ.get("RACE_CARD", "sm90")
        measure.TRIAL_SECONDS = 0

    def take(self, conduct):
        assert "torch" not in sys.modules, "it would add seconds to each child"
        return conduct

    def gap(self, conduct, expected):
        return float(conduct == "wrong outside the sample")

    def repeat(self, call, first, count):
        return sum(call() != first for _ in range(count))

    def capture(self, call):
        return call()

    def sample(self, microseconds, count):
        if microseconds == "hangs when timed":
            time.sleep(600)
        return [microseconds] * count


def _workload(key):
    script, shape_class = json.loads(os.environ["RACE"]), RACE.shape_class(key)
    if script.get(f"inputs {shape_class}"):
        raise MemoryError("no room for the inputs")

    late_calls = itertools.count(1)

    def call():
        name = RACE.config_of(0, key.tokens, key.splits).name
        with open(os.environ["RACE_LOG"], "a") as log:
            print(os.getpid(), name, key.tokens, file=log)
        conduct = script.get(f"{name} {shape_class}", script.get(name, 100))
        if str(conduct).endswith(" late"):  # and until then, the fastest
            conduct = conduct.removesuffix(" late") if next(late_calls) == 50 else 1
        if conduct == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        if conduct == "raises":
            raise RuntimeError("an illegal memory access")
        if conduct == "hangs":
            time.sleep(600)
        return conduct

    def check(conduct):
        yield Measure("gap", 2.0 if conduct == "wrong" else 0.5, 1)

    return Problem(call, check)


TUNE = {
    "race": Tunable(
        [{"tokens": 50, "splits": 1}, {"tokens": 500, "splits": 1}],
        lambda key, ranged: {
            f"T={key.tokens} splits={key.splits}": SimpleNamespace(make=lambda _: _workload(key))
        },
    )
}
