"""Times the first calls of unmodified libraries in new processes, with and without `jitattn run`.

    python benchmarks/any_compile.py [--rounds N] [--keep DIR]

It needs a GPU, flash-attn-4 and quack-kernels, whose own disk caches it turns off. It fails unless every
process gives the same bits.
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JITATTN = [sys.executable, "-m", "jitattn"]
OWN_CACHES_OFF = {"QUACK_CACHE_ENABLED": "0", "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "0"}


def first_calls() -> None:
    """Print the seconds of each first call, and a hash of its results."""
    import torch
    from flash_attn.cute import flash_attn_func
    from quack import rmsnorm

    torch.manual_seed(0)
    q, k, v, grad = (torch.randn(2, 1024, 8, 128, device="cuda", dtype=torch.bfloat16) for _ in range(4))
    x, weight = torch.randn(512, 4096, device="cuda"), torch.randn(4096, device="cuda")
    inputs = [each.requires_grad_() for each in (q, k, v)]
    torch.autograd.grad(q * 2, q, grad)  # starts torch's own machinery, which no cache of kernels spares
    results = {}

    def measure(name, call):
        torch.cuda.synchronize()
        started = time.perf_counter()
        outputs = call()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - started
        bits = b"".join(each.detach().float().cpu().numpy().tobytes() for each in outputs)
        results[name] = [seconds, hashlib.sha256(bits).hexdigest()]
        return outputs

    (out,) = measure("FA4 forward", lambda: flash_attn_func(q, k, v, causal=True, deterministic=True)[:1])
    measure("FA4 backward", lambda: torch.autograd.grad(out, inputs, grad))
    measure("QuACK rmsnorm", lambda: [rmsnorm(x, weight)])
    print(json.dumps(results), flush=True)


def one_round(folder: Path) -> dict[str, dict[str, list]]:
    def run(*prefix: object, **variables: str) -> dict[str, list]:
        command = [*map(str, prefix), sys.executable, __file__, "--child"]
        output = subprocess.check_output(command, env={**os.environ, **OWN_CACHES_OFF, **variables})
        print(line := output.decode().splitlines()[-1], file=sys.stderr)
        return json.loads(line)

    cache, prebuilt, recording = folder / "cache", folder / "prebuilt", folder / "recording"
    columns = {"no cache": run()}
    columns["cold"] = run(*JITATTN, "run", "--cache-dir", cache, "--record", recording)
    columns["warm"] = run(*JITATTN, "run", "--cache-dir", cache, JITATTN_ON_MISS="error")
    warmup = [*JITATTN, "warmup", "--recording", str(recording), "--cache-dir", str(prebuilt)]
    subprocess.run(warmup, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, stdout=sys.stderr, check=True)
    columns["prebuilt"] = run(*JITATTN, "run", "--cache-dir", prebuilt, JITATTN_ON_MISS="error")
    return columns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3, help="the median is printed")
    parser.add_argument("--keep", metavar="DIR", help="a new folder for the caches and recordings")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return first_calls()
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(options.keep or scratch, str(index)) for index in range(options.rounds)]
        for folder in folders:
            folder.mkdir(parents=True)
        rounds = [one_round(folder) for folder in folders]
    for call in rounds[0]["no cache"]:
        seconds = {
            column: statistics.median(each[column][call][0] for each in rounds) for column in rounds[0]
        }
        cells = (
            f"{column} {took:.2f} s ({seconds['no cache'] / took:.2f}x)" for column, took in seconds.items()
        )
        print(f"{call}: {', '.join(cells)}")
        if len({results[call][1] for each in rounds for results in each.values()}) > 1:
            sys.exit(f"{call} gave different bits")


if __name__ == "__main__":
    main()
