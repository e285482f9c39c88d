"""Drops each wait of the tcgen05 kernels in turn, and tells whether the inputs of admission catch that.

    python tests/emulator/drop_waits.py [OPERATOR[:CONFIG]]...

It needs a Hopper GPU. A wait is named by the lines that emit it.
The forms of tcgen05 that ran are printed too.
"""

import ctypes
import functools
import linecache
import os
import re
import sys
import tempfile
from pathlib import Path

from jitattn.core import arch, toolchain
from jitattn.harness import child
from jitattn.runtime import registry

ROOT = Path(__file__).parents[2]
RUN_SECONDS, START_SECONDS = 15, 900
CALLERS = 4
PAIRING = "sm100@sm90"


def source(name):
    """A wait's nearest callers, less those that only pass it on."""
    places = [x.split(":") for x in name.split() if not x.startswith(("common/", "mma/"))]
    lines = ((x, n, linecache.getline(str(ROOT / "kernels" / x), int(n)).strip()) for x, n in places)
    kind = "mbarrier" if "common/barriers" in name else "tcgen05.wait"
    return f"{kind} at " + " < ".join(f"{x}:{n} {text[:60]}" for x, n, text in list(lines)[:CALLERS])


def drop_each(emit, op, config, done):
    import torch

    from jitattn.harness.problems import rare
    from jitattn.harness.selftest.judge import prepare
    from jitattn.harness.tune.stopwatch import Stopwatch

    def run(made, mode, log="", drop=""):
        """The result, and what the emulator printed."""
        os.environ.update(JITATTN_EMULATOR_MODE=mode, JITATTN_EMULATOR_LOG=log, JITATTN_EMULATOR_DROP=drop)
        result = stopwatch.take(made.call())
        torch.cuda.synchronize()
        ctypes.CDLL(None).fflush(None)
        return result, printed.read()

    def differs(made, result):
        return not all(map(torch.equal, result, sound[made.call]))

    def verdict(wait):
        for mode in reversed(toolchain.TESTED_MODES):
            for made in reaching[wait]:
                emit(timeout=RUN_SECONDS)
                result, text = run(made, mode, drop=wait)
                if (fault := re.search("fault: (.*)", text)) or differs(made, result):
                    return made, f"caught in mode {mode}: {fault[1] if fault else 'a wrong result'}"
        return None, "NOT CAUGHT"

    with tempfile.NamedTemporaryFile("a") as file, arch.use_kernels_of("sm100"):
        os.dup2(file.fileno(), 1)
        printed, stopwatch, cases = Path(file.name).open(), Stopwatch(), rare.selftest(op)  # noqa: SIM115
        names, reaching, sound, force = {}, {}, {}, functools.partial(registry.find(op).force, config)
        for case, sizes in prepare(op, config, cases, PAIRING).items():
            made = sizes.make("cuda")
            for mode in toolchain.TESTED_MODES:
                with force():
                    result, text = run(made, mode, log="1")
                sound.setdefault(made.call, result)
                if made.worst(result).share > 1 or differs(made, result) or "fault: " in text:
                    faults = re.findall("fault: .*", text)
                    emit(line=f"FAILS WITH EVERY WAIT in mode {mode}: {case}: {made.worst(result)} {faults}")
                    return
                for line in re.findall("form: .*", text):
                    emit(line=line)
                names |= dict(re.findall(r"wait (\d+): (.*)", text))
                for wait in re.findall(r"reached: (\d+)", text):
                    reaching.setdefault(wait, {})[made] = None
        with force():
            for wait, name in sorted(names.items(), key=lambda pair: pair[1]):
                if name not in done:
                    emit(at=name, timeout=RUN_SECONDS)
                    made, outcome = verdict(wait) if wait in reaching else (None, "NOT REACHED")
                    emit(at=None, line=f"{outcome}: {source(name)} [{wait}]")
                    if made and differs(made, run(made, "1")[0]):
                        sys.exit("the dropped wait has left its mark on this process")


def lines_of(op, config):
    """A process goes on until a dropped wait takes it along, and then another takes over."""
    done = []
    while True:
        job, at, before = {"op": op, "config": config, "done": done}, None, len(done)
        for event in child.events("drop_waits:drop_each", job, timeout=START_SECONDS):
            at = event.get("at", at)
            done += [event["at"]] if event.get("at") else []
            yield from [event["line"]] if "line" in event else []
        if event["ending"] == "returned":
            return
        if at:
            yield f"caught, as the process {event['ending']}: {source(at)}"
        elif len(done) == before:
            yield f"FAILS WITH EVERY WAIT: {event['detail']}\n{event['log'][-2000:]}"
            return


def main(*targets):
    seen = set()
    for op, _, chosen in (each.partition(":") for each in targets or registry.built_in()):
        for config in [chosen] if chosen else registry.find(op).emulated_names(PAIRING):
            for line in (f"{op}:{config}: {each}" for each in lines_of(op, config)):
                if line not in seen:
                    seen.add(line)
                    print(line, flush=True)
    return any("FAILS" in line or "NOT REACHED" in line for line in seen)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
