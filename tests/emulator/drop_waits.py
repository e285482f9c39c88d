"""Drops each wait of the tcgen05 kernels in turn, and tells whether the inputs of admission catch that.

    python tests/emulator/drop_waits.py [--only PATTERN] [OPERATOR[:CONFIG]]...

It needs a Hopper GPU. A wait is named by the lines that emit it. The forms of tcgen05 that ran are printed
too. A dropped wait may take a CUDA context along, so kernels run in forks of this process, which has none.
"""

import argparse
import ctypes
import functools
import linecache
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking for a GPU would start CUDA

import torch

from jitattn.core import arch, toolchain
from jitattn.harness.problems import rare
from jitattn.harness.selftest.judge import prepare
from jitattn.harness.tune.stopwatch import Stopwatch
from jitattn.runtime import manager, registry

KERNELS = Path(__file__).parents[2] / "kernels"
PAIRING = "sm100@sm90"
RUN_SECONDS, START_SECONDS = 8, 900
CALLERS = 4
PR_SET_PDEATHSIG = 1


class Bench:
    """In a fork: the cases of one config, and their results with every wait."""

    def __init__(self, op, config, printed):
        self.printed, self.stopwatch = printed, Stopwatch()
        self.cases, self.sound = prepare(op, config, rare.selftest(op), PAIRING), {}
        self.made = functools.cache(lambda case: (torch.manual_seed(0), self.cases[case].make("cuda"))[1])

    def run(self, case, mode, log="", drop=""):
        """The result, and what the emulator printed."""
        os.environ.update(JITATTN_EMULATOR_MODE=mode, JITATTN_EMULATOR_LOG=log, JITATTN_EMULATOR_DROP=drop)
        result = self.stopwatch.take(self.made(case).call())
        torch.cuda.synchronize()
        ctypes.CDLL(None).fflush(None)
        return result, self.printed.read()

    def is_sound(self, case, result):
        return all(map(torch.equal, result, self.sound.setdefault(case, result)))

    def survey(self):
        """What each case logs in both modes, the quickest first."""
        logs, seconds = dict.fromkeys(self.cases, ""), {}
        for case in self.cases:
            for mode in toolchain.TESTED_MODES:
                started, (result, text) = time.monotonic(), self.run(case, mode, log="1")
                logs[case], seconds[case] = logs[case] + text, time.monotonic() - started
                worst, faults = self.made(case).worst(result), re.findall("fault: .*", text)
                assert worst.share <= 1 and self.is_sound(case, result) and not faults, (case, worst, faults)
        return {case: logs[case] for case in sorted(logs, key=seconds.get)}

    def settle(self, case):
        """Whether the case gives its usual result, which an abandoned kernel could have spoilt."""
        return self.is_sound(case, self.run(case, "1")[0])

    def drop(self, wait, case, mode):
        result, text = self.run(case, mode, drop=wait)
        if fault := re.search("fault: (.*)", text):
            return fault[1]
        return None if self.is_sound(case, result) else "a wrong result"


def serve(pipe, op, config):
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
    manager.Manager.stand_ins = False
    with tempfile.NamedTemporaryFile("a") as file, open(file.name) as printed:
        os.dup2(file.fileno(), sys.__stdout__.fileno())
        with arch.use_kernels_of("sm100"), registry.find(op).force(config):
            bench = Bench(op, config, printed)
            while True:
                method, *arguments = pipe.recv()
                pipe.send(getattr(bench, method)(*arguments))


class Fork:
    def __init__(self, op, config):
        context, self.settled = multiprocessing.get_context("fork"), set()
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, op, config), daemon=True)
        self.process.start()
        theirs.close()

    def ask(self, *request, seconds=START_SECONDS):
        """Raises EOFError after a crash, and TimeoutError in a hang."""
        self.pipe.send(request)
        if not self.pipe.poll(seconds):
            raise TimeoutError
        return self.pipe.recv()

    def end(self):
        self.process.kill()
        self.process.join()


def source(name, callers=None):
    """The kind of a wait, and its callers in a kernel, the nearest first."""
    places = [x.split(":") for x in dict.fromkeys(name.split()) if not x.startswith(("common/", "mma/"))]
    lines = (
        f"{x}:{n} {linecache.getline(str(KERNELS / x), int(n)).strip()[:60]}" for x, n in places[:callers]
    )
    return f"{'mbarrier' if 'common/barriers' in name else 'tcgen05.wait'} at {' < '.join(lines)}"


def lines_of(op, config, only):
    fork = Fork(op, config)
    logs = fork.ask("survey")
    fork.settled = set(logs)
    yield from sorted(set(re.findall("form: .*", text := "".join(logs.values()))))

    def verdict(wait, cases):
        nonlocal fork
        for case, mode in ((case, mode) for case in cases for mode in reversed(toolchain.TESTED_MODES)):
            if case not in fork.settled:
                fork.ask("settle", case)
                fork.settled.add(case)
            fault = None
            try:
                fault = fork.ask("drop", wait, case, mode, seconds=RUN_SECONDS)
                usable = not fault or fork.ask("settle", case, seconds=RUN_SECONDS)
            except (EOFError, TimeoutError) as error:
                fault, usable = fault or ("a crash" if isinstance(error, EOFError) else "a hang"), False
            if not usable:
                fork.end()
                fork = Fork(op, config)
            if fault:
                return f"caught in mode {mode} by {fault}"
        return "NOT CAUGHT" if cases else "NOT REACHED"

    for wait, name in sorted(set(re.findall(r"wait (\d+): (.*)", text)), key=lambda pair: pair[1]):
        cases = [case for case, log in logs.items() if f"reached: {wait}" in log.splitlines()]
        if re.search(only, source(name)):
            yield f"{verdict(wait, cases)}: {source(name, CALLERS)}"
    fork.end()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="OPERATOR[:CONFIG]")
    parser.add_argument("--only", default="", metavar="PATTERN", help="drop the waits whose lines match it")
    options = parser.parse_args()
    for op, _, chosen in (each.partition(":") for each in options.targets or registry.built_in()):
        for config in [chosen] if chosen else registry.find(op).emulated_names(PAIRING):
            for line in lines_of(op, config, options.only):
                print(f"{op}:{config}: {line}", flush=True)


if __name__ == "__main__":
    main()
