"""Stock `vllm serve` processes on one GPU, compiled and with their default graphs.

Each case serves a small seeded model on jitattn, and is compared with transformers. `speed` serves random
weights of Llama 3 8B's sizes on jitattn and on vLLM's default backend, and needs 60 GB.
"""

import argparse
import base64
import contextlib
import io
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
import wave
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import urllib3

SERVE = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve"]
PATIENCE = 600  # seconds
FP8 = ["--kv-cache-dtype", "fp8_e4m3"]
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
TOWER = ["--mm-encoder-attn-backend", "JITATTN"]
CASES = {  # the model's kind, the largest error, and more flags
    "llama": ("llama", 0.1, []),
    "llama-fp8": ("llama", 0.3, FP8),
    "llama-eagle": ("llama", 0.1, []),
    "gemma2": ("gemma2", 0.1, []),
    "gemma2-invariant": ("gemma2", 0.1, []),
    "gpt-oss": ("gpt_oss", 0.2, []),
    "llama4": ("llama4_text", 0.1, []),
    "gemma3": ("gemma3", 0.04, TOWER),
    # In config.json, this field would widen transformers' window by one.
    "mimo": ("mimo_v2_flash", 0.1, ["--hf-overrides", '{"sliding_window_size": 24}']),
    "whisper": ("whisper", 0.1, TOWER),
    "bert": ("bert", 0.03, ["--runner", "pooling"]),
    "mla": ("deepseek_v3", 0.1, []),
    "mla-fp8": ("deepseek_v3", 0.4, FP8),
    "mla-invariant": ("deepseek_v3", 0.1, []),
    "sparse": ("deepseek_v32", 0.3, []),
    "sparse-fp8": ("deepseek_v32", 0.4, FP8),
    "sparse-invariant": ("deepseek_v32", 0.3, []),
    "deepseek-v4": ("deepseek_v4", 0.4, []),
}
# vLLM's sparse indexer selects 2,048 tokens, so a prompt is longer than that.
LONG, SIZES = 2300, {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 16}
SIZES |= {"max_position_embeddings": 4096, "initializer_range": 0.04}
LLAMA_8B = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
LLAMA_8B |= {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 73728}
DRAW = random.Random(0)
LOADS = {
    "1 of 500": [500],
    "64 of 1,000": [1000] * 64,
    "64 log-normal": [16 + round(900 * DRAW.lognormvariate(0, 1)) for _ in range(64)],
    "63 of 500 and one of 65,536": [500] * 63 + [65536],
}
STEPS = 100
START, TRANSFORMERS = time.monotonic(), threading.Lock()  # which is not safe in threads


def say(text):
    print(f"[{time.monotonic() - START:3.0f} s] {text}", flush=True)


class Server(contextlib.AbstractContextManager):
    def __init__(self, name, model, logs, cache_bytes, *flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port, self.log = probe.getsockname()[1], logs / f"{name}.log"
        self.deadline = time.monotonic() + PATIENCE
        flags += ("--host", "127.0.0.1", "--port", self.port)
        flags += ("--kv-cache-memory-bytes", cache_bytes, "--gpu-memory-utilization", 0.02)
        # Without this, each model compiles vLLM's sampler for itself, which takes a minute.
        environment = {
            "TRITON_CACHE_DIR": Path.home() / ".triton/cache",
            "VLLM_NO_USAGE_STATS": "1",
        } | os.environ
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
        while self.process.poll() is None and time.monotonic() < self.deadline:
            with contextlib.suppress(ConnectionError):
                return self.ask("/health")
            time.sleep(0.3)
        raise RuntimeError(f"the server did not start: see {self.log}")

    def ask(self, path, form=None, **body):
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as link:
            content, kind = form or (json.dumps(body) if body else None, "application/json")
            link.request("POST" if content else "GET", path, content, {"Content-Type": kind})
            text = (response := link.getresponse()).read().decode()
        if response.status != 200:
            raise RuntimeError(f"{path} gave {text}: see {self.log}")
        return json.loads(text) if content else text

    def generate(self, prompts, tokens, **more):
        return self.ask("/v1/completions", prompt=prompts, max_tokens=tokens, **GREEDY, **more)["choices"]

    def continuations(self, prompts):
        choices = self.generate(prompts, 12, logprobs=0, return_tokens_as_token_ids=True)
        return [
            (x, y["token_ids"], y["logprobs"]["token_logprobs"])
            for x, y in zip(prompts, choices, strict=True)
        ]

    def mean_ms(self, metric, prompts, tokens):
        """The mean of one of vLLM's own histograms, over these requests."""

        def totals():
            lines = [x for x in self.ask("/metrics").splitlines() if x.startswith(f"vllm:{metric}_seconds")]
            return [sum(float(x.split()[-1]) for x in lines if end in x) for end in ("_sum{", "_count{")]

        before = totals()
        self.generate(prompts, tokens)
        seconds, count = (now - then for now, then in zip(totals(), before, strict=True))
        return 1000 * seconds / count


def continue_texts(server):
    import engine_models

    answers = [x for prompts in engine_models.prompts(LONG) for x in server.continuations(prompts)]
    return engine_models.logprob_error, answers


def embed(server):
    import engine_models

    answers = []
    for prompts in engine_models.prompts(LONG):
        vectors = [x["embedding"] for x in server.ask("/v1/embeddings", input=prompts)["data"]]
        answers += zip(prompts, vectors, strict=True)
    return engine_models.embedding_error, answers


def describe_images(server):
    import image_models

    def answer(prompt):
        parts = []
        for image in image_models.images(prompt[1]):
            image.save(file := io.BytesIO(), "PNG")
            url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": prompt[0]}]}]
        reply = server.ask("/v1/chat/completions", messages=messages, max_tokens=6, logprobs=True, **GREEDY)
        told = [x["logprob"] for x in reply["choices"][0]["logprobs"]["content"]]
        return reply["prompt_token_ids"], reply["choices"][0]["token_ids"], told

    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(answer, image_models.PROMPTS[:-1]))
    return image_models.logprob_error, [*answers, answer(image_models.PROMPTS[-1])]


def transcribe(server):
    import audio_models

    def answer(sound):
        with wave.open(file := io.BytesIO(), "wb") as writer:
            writer.setparams((1, 2, audio_models.RATE, 0, "NONE", ""))
            writer.writeframes(sound.tobytes())
        fields = {"file": ("a.wav", file.getvalue()), "language": "en", "max_completion_tokens": "24"}
        # At a temperature of 0, vLLM would sample again after a text that repeats itself.
        form = urllib3.encode_multipart_formdata(fields | {"temperature": "1", "top_k": "1"})
        return server.ask("/v1/audio/transcriptions", form)["text"]

    with ThreadPoolExecutor() as pool:
        return audio_models.choice_error, list(pool.map(answer, audio_models.sounds()))


CLIENTS = {"bert": embed, "gemma3": describe_images, "whisper": transcribe}


def check(name, work, logs, servers):
    kind, limit, flags = CASES[name]
    with TRANSFORMERS:
        import engine_models

        # vLLM takes any DeepSeek config with this key for a sparse one.
        indexer = {"index_topk": 2048} if kind == "deepseek_v32" else {}
        model = engine_models.save(kind, work / name, **SIZES, **indexer)
        if name.endswith("-eagle"):
            head = {"model": engine_models.save_eagle(model, work / "head"), "attention_backend": "JITATTN"}
            flags = [*flags, "-sc", json.dumps(head | {"method": "eagle", "num_speculative_tokens": 3})]
    if kind not in CLIENTS:
        flags = [*flags, "--max-num-batched-tokens", 1024, "--skip-tokenizer-init"]
    flags = [*flags, "--attention-backend", "JITATTN", "--max-num-seqs", 8]
    with servers.enter_context(Server(name, model, logs, 2**28, *flags)) as server:
        server.wait()
        judge, answers = CLIENTS.get(kind, continue_texts)(server)
        again = answers * name.endswith("-invariant")  # now alone, and after a cached prefix
        changed = [len(x[0]) for x in again if server.continuations([x[0]]) != [x]]
    if "jitattn leaves" in server.log.read_text():
        raise RuntimeError(f"some layers were not jitattn's: see {server.log}")
    with TRANSFORMERS:
        error = judge(model, answers)
    passed, note = (
        error < limit and not changed,
        f", other bits alone for prompts of {changed}" * bool(changed),
    )
    say(f"{name}: error {error:.3f}, limit {limit}{note}: {'passed' if passed else 'FAILED'}")
    return passed


def passes(name, *rest):
    try:
        return check(name, *rest)
    except Exception as error:
        say(f"{name}: FAILED: {error!r}")
        return False


def warm(server):
    server.wait()
    server.generate([[token] * 300 for token in range(3, 67)] + [[2] * 9000], 8)


def measure(ours, peer):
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
    parser.add_argument("--jobs", type=int, default=len(CASES), help="how many cases run at once")
    options = parser.parse_args()
    if unknown := set(options.cases) - {"speed", *CASES}:
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    names = [name for name in dict.fromkeys(options.cases or CASES) if name in CASES]
    logs = options.logs or Path(tempfile.mkdtemp(prefix="vllm-logs-"))
    logs.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the servers end too
    with ThreadPoolExecutor(options.jobs) as pool, contextlib.ExitStack() as servers:
        work, pair = Path(servers.enter_context(tempfile.TemporaryDirectory())), []
        if "speed" in options.cases:
            (model := work / "8b").mkdir()
            (model / "config.json").write_text(json.dumps(LLAMA_8B))
            for backend in ("JITATTN", options.peer):
                flags = ["--attention-backend", backend, "--load-format", "dummy", "--max-num-seqs", 64]
                flags.append("--skip-tokenizer-init")
                pair.append(servers.enter_context(Server(backend, model, logs, 13 * 2**30, *flags)))
        passed = list(pool.map(lambda name: passes(name, work, logs, servers), names))
        if pair:
            list(pool.map(warm, pair))
            measure(*pair)
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
