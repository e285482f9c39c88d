"""Stock `vllm serve` processes on one GPU, compiled and with their default graphs.

Each case serves a small seeded model on jitattn, and is compared with transformers. `speed` serves random
weights of Llama 3 8B's sizes on jitattn and on vLLM's default backend, and needs 70 GB. All start at once.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

SERVE = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve"]
PATIENCE = 600  # seconds
FP8 = ["--kv-cache-dtype", "fp8_e4m3"]
CASES = {  # the model's kind, the largest error, and more flags
    "llama": ("llama", 0.1, []),
    "llama-fp8": ("llama", 0.3, FP8),
    "llama-invariant": ("llama", 0.1, []),
    "gemma2": ("gemma2", 0.1, []),
    "gpt-oss": ("gpt_oss", 0.2, []),
    "llama4": ("llama4_text", 0.1, []),
    "bert": ("bert", 0.03, ["--runner", "pooling"]),
    "mla": ("deepseek_v3", 0.1, []),
    "mla-fp8": ("deepseek_v3", 0.4, FP8),
    "mla-invariant": ("deepseek_v3", 0.1, []),
    "sparse": ("deepseek_v32", 0.3, []),
    "sparse-fp8": ("deepseek_v32", 0.4, FP8),
}
# vLLM's sparse indexer selects 2,048 tokens, so a prompt is longer than that.
LONG, SIZES = 2300, {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 16}
SIZES |= {"max_position_embeddings": 4096, "initializer_range": 0.04}
LLAMA_8B = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
LLAMA_8B |= {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 73728}
DRAW = random.Random(0)
LOADS = {
    "64 of 1,000": [1000] * 64,
    "64 log-normal": [16 + round(900 * DRAW.lognormvariate(0, 1)) for _ in range(64)],
    "63 of 500 and one of 65,536": [500] * 63 + [65536],
}
STEPS = 128
START, TRANSFORMERS = time.monotonic(), threading.Lock()  # which is not safe in threads


def say(text):
    print(f"[{time.monotonic() - START:3.0f} s] {text}", flush=True)


class Server(contextlib.AbstractContextManager):
    def __init__(self, name, model, logs, cache_bytes, *flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port, self.log = probe.getsockname()[1], logs / f"{name}.log"
        flags += ("--host", "127.0.0.1", "--port", self.port)
        flags += ("--kv-cache-memory-bytes", cache_bytes, "--gpu-memory-utilization", 0.02)
        environment = os.environ | {"VLLM_CACHE_ROOT": f"{model}-{name}", "VLLM_NO_USAGE_STATS": "1"}
        environment["VLLM_BATCH_INVARIANT"] = str(int(name.endswith("-invariant")))
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*SERVE, *map(str, (model, *flags))], env=environment, stdout=log, stderr=log, process_group=0
            )

    def __exit__(self, *error):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait(self):
        while self.process.poll() is None and time.monotonic() < START + PATIENCE:
            with contextlib.suppress(ConnectionError):
                return self.ask("/health")
            time.sleep(0.3)
        raise RuntimeError(f"the server did not start: see {self.log}")

    def ask(self, path, **body):
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as link:
            headers = {"Content-Type": "application/json"}
            link.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
            text = (response := link.getresponse()).read().decode()
        if response.status != 200:
            raise RuntimeError(f"{path} gave {text}: see {self.log}")
        return json.loads(text) if body else text

    def generate(self, prompts, tokens, **more):
        greedy = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return self.ask("/v1/completions", prompt=prompts, **greedy, **more)["choices"]

    def mean_ms(self, metric, prompts, tokens):
        """The mean of one of vLLM's own histograms, over these requests."""

        def totals():
            lines = [x for x in self.ask("/metrics").splitlines() if x.startswith(f"vllm:{metric}_seconds")]
            return [sum(float(x.split()[-1]) for x in lines if end in x) for end in ("_sum{", "_count{")]

        before = totals()
        self.generate(prompts, tokens)
        seconds, count = (now - then for now, then in zip(totals(), before, strict=True))
        return 1000 * seconds / count


def check(name, work, logs, servers):
    kind, limit, flags = CASES[name]
    with TRANSFORMERS:
        import engine_models

        # vLLM takes any DeepSeek config with this key for a sparse one.
        indexer = {"index_topk": 2048} if kind == "deepseek_v32" else {}
        model = engine_models.save(kind, work / name, **SIZES, **indexer)
    if kind != "bert":
        flags = [*flags, "--max-num-batched-tokens", 1024, "--skip-tokenizer-init"]
    flags = [*flags, "--attention-backend", "JITATTN", "--max-num-seqs", 16]
    with servers.enter_context(Server(name, model, logs, 2**29, *flags)) as server:
        server.wait()
        answers = []
        for prompts in engine_models.prompts(LONG):
            if kind == "bert":
                results = [(x["embedding"],) for x in server.ask("/v1/embeddings", input=prompts)["data"]]
            else:
                choices = server.generate(prompts, 12, logprobs=0, return_tokens_as_token_ids=True)
                results = [(x["token_ids"], x["logprobs"]["token_logprobs"]) for x in choices]
            answers += [(prompt, *result) for prompt, result in zip(prompts, results, strict=True)]
    if "jitattn leaves" in server.log.read_text():
        raise RuntimeError(f"some layers were not jitattn's: see {server.log}")
    with TRANSFORMERS:
        judge = engine_models.embedding_error if kind == "bert" else engine_models.logprob_error
        error = judge(model, answers)
    say(f"{name}: error {error:.3f}, limit {limit}: {'passed' if error < limit else 'FAILED'}")
    return error < limit


def passes(name, *rest):
    try:
        return check(name, *rest)
    except Exception as error:
        say(f"{name}: FAILED: {error!r}")
        return False


def measure(ours, peer):
    for server in (ours, peer):
        server.wait()
        server.generate([[5] * 300] * 4, 8)
    say("both servers are up; each pair is jitattn's, then the other backend's")
    for load, lengths in LOADS.items():
        prompts = [DRAW.choices(range(3, 500), k=n) for n in lengths]
        first = [x.mean_ms("time_to_first_token", prompts, 1) for x in (ours, peer)]
        # The prompts are cached now, so all the requests decode together.
        a, b, c, d = (x.mean_ms("inter_token_latency", prompts, STEPS) for x in (ours, peer, peer, ours))
        say(
            f"{load}: first token {first[0]:.0f}, {first[1]:.0f} ms; a token {(a + d) / 2:.2f}, "
            f"{(b + c) / 2:.2f} ms ({(b + c) / (a + d):.3f}x; turns {a:.2f} {b:.2f} {c:.2f} {d:.2f})"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"speed, {', '.join(CASES)}; by default all but speed")
    parser.add_argument("--peer", default="auto", help="the backend that `speed` is compared with")
    parser.add_argument("--logs", type=Path, help="a folder for the servers' logs")
    options = parser.parse_args()
    if unknown := set(options.cases) - {"speed", *CASES}:
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    names = [name for name in CASES if name in (options.cases or CASES)]
    logs = options.logs or Path(tempfile.mkdtemp(prefix="vllm-logs-"))
    logs.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers end too
    with ThreadPoolExecutor(len(CASES)) as pool, contextlib.ExitStack() as servers:
        work, pair = Path(servers.enter_context(tempfile.TemporaryDirectory())), []
        if "speed" in options.cases:
            (model := work / "8b").mkdir()
            (model / "config.json").write_text(json.dumps(LLAMA_8B))
            for backend in ("JITATTN", options.peer):
                flags = ["--attention-backend", backend, "--load-format", "dummy", "--max-num-seqs", 64]
                flags.append("--skip-tokenizer-init")
                pair.append(servers.enter_context(Server(backend, model, logs, 2**34, *flags)))
        passed = list(pool.map(lambda name: passes(name, work, logs, servers), names))
        if pair:
            measure(*pair)
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
