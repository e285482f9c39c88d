"""Compare attn_implementation="jitattn" with eager attention on every architecture of transformers.

    python tests/integrations/sweep_transformers.py [MODEL_TYPE ...]

It prints a line for each architecture, and then the counts. It exits with 1 if one is wrong, or none ran.
"""

import argparse
import multiprocessing
import os
import resource
import signal
import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a checkpoint

import model_calls
import tiny_models
import torch
import transformers

from jitattn.integrations import transformers as integration
from jitattn.integrations.transformers import kernels
from jitattn.ops.paged_attention import reference
from jitattn.ops.paged_attention.dispatcher import DISPATCHER

CPU_SECONDS, MEMORY = 30, 6 * 2**30  # for each architecture
EXACT = 1e-3  # relative L2 in fp32, where rounding gives about 1e-6


class Result(NamedTuple):
    verdict: str  # right, refused, wrong or not built
    detail: str
    through_kernels: int = 0  # how many of its cases took the kernels' path


def error(out, expected):
    return ((out - expected).double().norm() / expected.double().norm()).item()


def brief(problem):
    return f"{type(problem).__name__}: {' '.join(str(problem).split())[:160]}"


@contextmanager
def kernels_in_fp32():
    """Take the path of a GPU for any dtype and head dimension, so that rounding can hide no mistake.

    The operator's reference stands where its kernels would. The result lists the calls that reach it.
    """
    served = []

    def attend(call):
        served.append(call)
        return reference.attend(call)

    with mock.patch.object(kernels, "missing", lambda *_: ()), mock.patch.object(DISPATCHER, "serve", attend):
        yield served


def run(model, part, call):
    torch.manual_seed(0)  # some models draw noise in eval mode
    return call(model.get_submodule(part))


def working_cases(model):
    """The calls that eager attention runs, with their results, and the first failure of any other."""
    cases, problem = [], "no known inputs"
    for part in tiny_models.parts(model):
        for name, guesses in model_calls.calls(model.get_submodule(part)).items():
            for call in guesses:
                try:
                    expected = run(model, part, call)
                except Exception as failure:
                    problem = brief(failure) if problem == "no known inputs" else problem
                    continue
                if expected.isfinite().all() and expected.any():
                    cases.append((f"{part} {name}".strip(), part, call, expected))
                    break
    return cases, problem


def build(kind):
    """The first config under which the whole model runs, or else the first under which a part does."""
    model_class = getattr(transformers, tiny_models.architectures()[kind])
    partly, problems = None, []
    for make in tiny_models.configs(kind):
        try:
            config = make()
            inner = [getattr(config, name) for name in config.sub_configs]
            config = next((x for x in inner if type(x) is model_class.config_class), config)
            eager = tiny_models.seeded(model_class, config)
            cases, problem = working_cases(eager)
        except Exception as failure:
            cases, problem = [], brief(failure)
        if any(not part for _, part, _, _ in cases):
            return config, eager, cases
        partly = partly or (cases and (config, eager, cases))
        problems.append(problem)
    if not partly:
        raise LookupError(" / ".join(dict.fromkeys(problems[:3])))
    return partly


def differs_without_keys(config, eager, part, call, out):
    """Left padding's queries have no key. Eager attention then averages all values, and SDPA gives 0.

    That shows in real tokens where a recurrence reads the padding, and there SDPA's result counts as right.
    """
    left = "left" in call.keywords.values() or "cache" in call.keywords
    return left and error(out, run(tiny_models.twin(eager, config, "sdpa"), part, call)) < EXACT


def failure_in_bf16(model, part, call):
    try:
        return None if run(model.bfloat16(), part, call).isfinite().all() else ArithmeticError("not finite")
    except Exception as failure:
        return failure


def compare(config, eager, cases):
    name, through_kernels, note = "construction", [], ""
    try:
        ours = tiny_models.twin(eager, config, "jitattn")
        for name, part, call, expected in cases:
            with kernels_in_fp32() as served:
                results = {"the kernels' path": run(ours, part, call)}
            if served:
                through_kernels.append((name, part, call))
                results["the fallback"] = run(ours, part, call)
            for path, out in results.items():
                if error(out, expected) < EXACT:
                    continue
                if not eager._supports_sdpa or not differs_without_keys(config, eager, part, call, out):
                    return Result("wrong", f"{name}: error {error(out, expected):.2g} on {path}")
                note = "; left padding as under SDPA"
        # In bf16 the operator itself checks its arguments. Not every model runs in bf16 on a CPU.
        for name, part, call in through_kernels[1::3] or through_kernels:
            if (failure := failure_in_bf16(ours, part, call)) and not failure_in_bf16(eager, part, call):
                return Result("wrong", f"{name}, in bf16: {brief(failure)}")
    except Exception as failure:
        refused = isinstance(failure, NotImplementedError) and str(failure).startswith("jitattn ")
        return Result("refused" if refused else "wrong", f"{name}: {brief(failure)}")
    whole = "" if any(not part for _, part, _, _ in cases) else " of its parts"
    detail = f"{len(cases)} cases{whole}, {len(through_kernels)} on the kernels' path{note}"
    return Result("right", detail, len(through_kernels))


def check(kind):
    integration.register()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            built = build(kind)
        except Exception as failure:
            return Result("not built", str(failure).strip().partition("\n")[0])
        return compare(*built)


def _limited(kind, pipe):
    with open("/proc/self/statm") as statm:
        mapped = int(statm.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY,) * 2)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    pipe.send(tuple(check(kind)))


def check_in_child(kind):
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_limited, args=(kind, writer))
    child.start()
    writer.close()
    child.join()
    if child.exitcode == -signal.SIGPROF:
        return Result("not built", f"over {CPU_SECONDS} s")
    return Result("wrong", f"exit status {child.exitcode}") if child.exitcode else Result(*reader.recv())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE", help="such as llama; by default, all")
    known = tiny_models.architectures()
    kinds = parser.parse_args().kinds or known
    if unknown := [kind for kind in kinds if kind not in known]:
        parser.error(f"transformers has no MODEL_TYPE {', '.join(unknown)}")
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    check("llama")  # so that the children inherit what a first model imports
    counts = Counter()
    for kind in kinds:
        result = check_in_child(kind)
        counts[result.verdict] += 1
        print(f"{kind:36} {result.verdict:10} {result.detail}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {x}" for x, n in counts.most_common()))
    return int(bool(counts["wrong"]) or not counts["right"] + counts["refused"])


if __name__ == "__main__":
    sys.exit(main())
