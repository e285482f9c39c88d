"""Stock `vllm serve` processes on one GPU, compiled and with their default graphs.

Each case serves a small seeded model on jitattn, and is compared with transformers. `speed` runs only if
named. It serves random weights of Llama 3 8B's sizes on jitattn and on vLLM's default backend, in 60 GB.
"""

import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # PYTHONSAFEPATH leaves it out

import servers
import urllib3
from servers import FP8, say

SERVE = ["-P", "-m", "vllm.entrypoints.cli.main", "serve"]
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
    "gemma4": ("gemma4_text", 0.1, []),
    "qwen3-next": ("qwen3_next", 0.1, ["--gdn-prefill-backend", "triton"]),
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


class Server(servers.Server):
    def __init__(self, name, model, logs, cache_bytes, *flags):
        flags += ("--kv-cache-memory-bytes", cache_bytes, "--gpu-memory-utilization", 0.02)
        # Without this, each model compiles vLLM's sampler for itself, which takes a minute.
        environment = {
            "TRITON_CACHE_DIR": Path.home() / ".triton/cache",
            "VLLM_NO_USAGE_STATS": "1",
        } | os.environ
        environment["VLLM_BATCH_INVARIANT"] = str(int(name.endswith("-invariant")))
        super().__init__(logs / f"{name}.log", [*SERVE, model, *flags], environment)

    def generate(self, prompts, tokens, **more):
        return self.ask("/v1/completions", prompt=prompts, max_tokens=tokens, **GREEDY, **more)["choices"]

    def continuations(self, prompts):
        choices = self.generate(prompts, 12, logprobs=0, return_tokens_as_token_ids=True)
        return [
            (x, y["token_ids"], y["logprobs"]["token_logprobs"])
            for x, y in zip(prompts, choices, strict=True)
        ]

    def description(self, text, urls):
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
        reply = self.ask("/v1/chat/completions", messages=messages, max_tokens=6, logprobs=True, **GREEDY)
        told = [x["logprob"] for x in reply["choices"][0]["logprobs"]["content"]]
        return reply["prompt_token_ids"], reply["choices"][0]["token_ids"], told

    def transcription(self, sound):
        fields = {"file": ("a.wav", sound), "language": "en", "max_completion_tokens": "24"}
        # At a temperature of 0, vLLM would sample again after a text that repeats itself.
        form = urllib3.encode_multipart_formdata(fields | {"temperature": "1", "top_k": "1"})
        return self.ask("/v1/audio/transcriptions", form)["text"]

    def mean_ms(self, metric, prompts, tokens):
        """The mean of one of vLLM's own histograms, over these requests."""

        def totals():
            lines = [x for x in self.ask("/metrics").splitlines() if x.startswith(f"vllm:{metric}_seconds")]
            return [sum(float(x.split()[-1]) for x in lines if end in x) for end in ("_sum{", "_count{")]

        before = totals()
        self.generate(prompts, tokens)
        seconds, count = (now - then for now, then in zip(totals(), before, strict=True))
        return 1000 * seconds / count


def check(name, work, logs, running):
    kind, limit, flags = CASES[name]
    with servers.TRANSFORMERS:
        import engine_models

        model = servers.save(kind, work / name)
        if name.endswith("-eagle"):
            head = {"model": engine_models.save_eagle(model, work / "head"), "attention_backend": "JITATTN"}
            flags = [*flags, "-sc", json.dumps(head | {"method": "eagle", "num_speculative_tokens": 3})]
    if kind not in servers.CLIENTS:
        flags = [*flags, "--max-num-batched-tokens", 1024, "--skip-tokenizer-init"]
    flags = [*flags, "--attention-backend", "JITATTN", "--max-num-seqs", 8]
    server = running.enter_context(Server(name, model, logs, 2**28, *flags))
    return servers.check(name, kind, limit, model, server)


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
    parser = servers.parser_for(__doc__, ["speed", *CASES])
    parser.add_argument("--peer", default="auto", help="the backend that `speed` is compared with")
    options = parser.parse_args()
    names, pair = [name for name in dict.fromkeys(options.cases or CASES) if name in CASES], []
    with servers.workplace(options.logs) as (work, logs, running):
        if "speed" in options.cases:
            (model := work / "8b").mkdir()
            (model / "config.json").write_text(json.dumps(LLAMA_8B))
            for backend in ("JITATTN", options.peer):
                flags = ["--attention-backend", backend, "--load-format", "dummy", "--max-num-seqs", 64]
                flags.append("--skip-tokenizer-init")
                pair.append(running.enter_context(Server(backend, model, logs, 13 * 2**30, *flags)))
        passed = servers.all_pass(lambda name: check(name, work, logs, running), names, options.jobs)
        if pair:
            with ThreadPoolExecutor() as pool:
                list(pool.map(warm, pair))
            measure(*pair)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
