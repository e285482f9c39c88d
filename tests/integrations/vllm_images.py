"""A program that has vLLM continue prompts with images."""

import json
import sys

import image_models
from vllm_host import OPTIONS, vllm

options = OPTIONS | {"skip_tokenizer_init": False, "attention_backend": "JITATTN", "skip_mm_profiling": True}
engine = vllm.LLM(sys.argv[1], mm_encoder_attn_backend="TORCH_SDPA", max_num_batched_tokens=160, **options)
greedy = vllm.SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, detokenize=False)
prompts = [
    {"prompt": text, "multi_modal_data": {"image": image_models.images(count)} if count else None}
    for text, count in image_models.PROMPTS
]
answers = []
for request in engine.generate(prompts[:-1], greedy) + engine.generate(prompts[-1:], greedy):
    tokens, tops = request.outputs[0].token_ids, request.outputs[0].logprobs
    logprobs = [top[token].logprob for token, top in zip(tokens, tops, strict=True)]
    answers.append((request.prompt_token_ids, tokens, logprobs))
assert request.num_cached_tokens == 64  # which ends inside an image
print("RESULT", json.dumps(answers))
