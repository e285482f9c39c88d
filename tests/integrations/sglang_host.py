"""SGLang without its compiled packages. As a program, it generates with the engine for CPUs."""

# ruff: noqa: E402
import json
import sys
from unittest import mock

import engine_support as engines

engines.require("sglang", "sgl_kernel", SGLANG_USE_CPU_ENGINE="1", SGLANG_OPT_USE_TOPK_V2="0")

import sglang
from sglang.kernels.ops.kvcache import cache_move
from sglang.kernels.ops.speculative import cache_locs, eagle, spec_tree
from sglang.srt.mem_cache import allocation

# Speculative decoding's bookkeeping is compiled for CPUs and for CUDA. These take its Triton forms.
for module in (allocation, cache_move, cache_locs, eagle, spec_tree):
    module._is_cpu, module._is_xpu = False, True


def as_on_cuda(owner, name, **answer):
    usual = getattr(owner, name)

    def call(*arguments, **options):
        with mock.patch.multiple(usual.__module__, **answer):
            return usual(*arguments, **options)

    setattr(owner, name, call)


if "dcp_size" in sys.argv[-1]:  # only CUDA's forms of these know of DCP
    from sglang.srt.distributed import bootstrap
    from sglang.srt.model_executor import model_runner
    from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mha

    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: (
        config
    )  # it gives each rank a KV head
    as_on_cuda(bootstrap, "initialize_model_parallel", is_cuda=lambda: True)
    for name in ("_set_mla_kv_buffer", "_get_mla_kv_buffer"):
        as_on_cuda(forward_mha.DeepseekMHAForwardMixin, name, _is_cuda=True)

OPTIONS = {"device": "cpu", "attention_backend": "jitattn", "dtype": "bfloat16", "skip_tokenizer_init": True}
OPTIONS |= {"max_total_tokens": 4096, "max_running_requests": 4, "context_length": engines.LONGEST}
OPTIONS |= {"mem_fraction_static": 0.5, "grammar_backend": "none", "moe_runner_backend": "triton"}

if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=sys.argv[1], chunked_prefill_size=128, **OPTIONS | json.loads(sys.argv[2])
    )
    greedy, results, rates = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}, [], []
    for prompts in engines.PROMPTS:
        for request in engine.generate(input_ids=prompts, sampling_params=greedy, return_logprob=True):
            logprobs, tokens, _ = zip(*request["meta_info"]["output_token_logprobs"], strict=True)
            results.append((tokens, logprobs, request["meta_info"]["cached_tokens"]))
            rates.append(request["meta_info"].get("spec_accept_rate", 0))
    engine.shutdown()
    print("RESULT", json.dumps([results, sum(rates) / len(rates)]))
