"""`sglang serve` processes on one GPU, with their default graphs.

Each case serves a small seeded model on jitattn, and is compared with transformers.
"""

import base64
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # PYTHONSAFEPATH leaves it out

import servers
from servers import FP8

GREEDY = {"temperature": 0, "ignore_eos": True}
TREE = ["--speculative-eagle-topk", 3, "--speculative-num-steps", 3, "--speculative-num-draft-tokens", 8]
NEXTN = ["--speculative-algorithm", "NEXTN", "--speculative-draft-load-format", "dummy"]
INVARIANT = ["--enable-deterministic-inference"]
# SGLang counts this window without the query, and has each fourth layer of Llama 4 without RoPE.
MIMO = '{"sliding_window_size": 23, "rope_parameters": {"rope_type": "default"}}'
LLAMA4 = {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "interleave_moe_layer_step": 5}
HEAD = {"num_nextn_predict_layers": 1, "n_routed_experts": 32, "moe_intermediate_size": 128}
HEAD |= {"topk_method": "greedy", "scoring_func": "sigmoid"}
FIELDS = {"llama4": LLAMA4, "mla-nextn": HEAD}
CASES = {  # the model's kind, the largest error, and more flags
    "llama": ("llama", 0.1, []),
    "llama-fp8": ("llama", 0.3, FP8),
    "llama-eagle": ("llama", 0.1, ["--speculative-algorithm", "EAGLE"]),
    "llama-tree": ("llama", 0.1, ["--speculative-algorithm", "STANDALONE", *TREE]),
    "gemma2": ("gemma2", 0.1, []),
    "gemma2-invariant": ("gemma2", 0.1, INVARIANT),
    "gpt-oss": ("gpt_oss", 0.2, []),
    "llama4": ("llama4_text", 0.1, []),
    "gemma3": ("gemma3", 0.04, ["--enable-multimodal", "--skip-server-warmup"]),
    "mimo": ("mimo_v2_flash", 0.1, ["--json-model-override-args", MIMO]),
    "gemma4": ("gemma4_text", 0.1, []),
    "qwen3-next": ("qwen3_next", 0.1, ["--max-mamba-cache-size", 64]),
    "whisper": ("whisper", 0.1, []),
    "bert": ("bert", 0.03, []),
    "mla": ("deepseek_v3", 0.1, []),
    "mla-fp8": ("deepseek_v3", 0.4, FP8),
    "mla-nextn": ("deepseek_v3", 0.1, NEXTN),
    "mla-invariant": ("deepseek_v3", 0.1, INVARIANT),
    "sparse": ("deepseek_v32", 0.3, []),
    "sparse-fp8": ("deepseek_v32", 0.4, FP8),
}


class Server(servers.Server):
    drafts_for_itself = False  # so that some drafts must be accepted

    def generate(self, tokens, **request):
        sampling = GREEDY | {"max_new_tokens": tokens}
        return self.ask("/generate", **request, sampling_params=sampling, return_logprob=True)

    def continuations(self, prompts):
        replies = self.generate(12, input_ids=prompts)
        accepted = sum(x["meta_info"].get("spec_accept_rate", 0) for x in replies)
        if self.drafts_for_itself and not accepted:
            raise RuntimeError("no draft was accepted")
        return [(x, *_told(y)) for x, y in zip(prompts, replies, strict=True)]

    def description(self, text, urls):
        reply = self.generate(6, text=text, image_data=urls or None, return_prompt_token_ids=True)
        return reply["prompt_token_ids"], *_told(reply)

    def transcription(self, sound):
        url = f"data:audio/wav;base64,{base64.b64encode(sound).decode()}"
        return self.generate(24, text="a", audio_data=url)["text"]


def _told(reply):
    logprobs, tokens, _ = map(list, zip(*reply["meta_info"]["output_token_logprobs"], strict=True))
    return tokens, logprobs


def check(name, program, work, logs, running):
    kind, limit, flags = CASES[name]
    with servers.TRANSFORMERS:
        import engine_models

        model = served = drafter = servers.save(kind, work / name, **FIELDS.get(name, {}))
        if name == "llama4":
            served = engine_models.save_in_halves(model, work / "halves")
        if name.endswith("-eagle"):
            drafter = engine_models.save_eagle(model, work / "head", architectures=["LlamaForCausalLMEagle"])
    if "--speculative-algorithm" in flags:
        flags = [*flags, "--speculative-draft-model-path", drafter]
    if kind not in servers.CLIENTS:
        flags = [*flags, "--chunked-prefill-size", 1024, "--skip-tokenizer-init"]
    flags = [*flags, "--max-running-requests", 8, "--max-total-tokens", 16384, "--mem-fraction-static", 0.9]
    command = [*program, "serve", "--model-path", served, "--attention-backend", "jitattn", *flags]
    server = running.enter_context(Server(logs / f"{name}.log", command, os.environ))
    server.drafts_for_itself = "STANDALONE" in flags
    return servers.check(name, kind, limit, model, server)


def main():
    parser = servers.parser_for(__doc__, list(CASES))
    parser.add_argument(
        "--bare", action="store_true", help="do without SGLang's compiled packages, as under another torch"
    )
    options = parser.parse_args()
    names = list(dict.fromkeys(options.cases or CASES))
    bare = [Path(__file__).with_name("sglang_bare.py")]
    program = bare if options.bare else ["-P", "-c", "from sglang.cli.main import main; main()"]
    with servers.workplace(options.logs) as place:
        return int(not servers.all_pass(lambda name: check(name, program, *place), names, options.jobs))


if __name__ == "__main__":
    sys.exit(main())
