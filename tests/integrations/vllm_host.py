"""vLLM on PyTorch and Triton alone, with CUDA's selection of backends. As a program, it generates."""

# ruff: noqa: E402
import contextlib
import json
import sys

import engine_support as engines

engines.require(
    "vllm", "vllm._C_stable_libtorch", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1"
)

import vllm.platforms
from vllm.platforms import cuda, interface

ON_CPU = engines.DEVICE == "cpu"


def always(value):
    return staticmethod(lambda *args, **kwargs: value)


class Host(cuda.NonNvmlCudaPlatform):
    _enum = interface.PlatformEnum.OOT  # whose layers take their PyTorch forms
    get_default_ir_op_priority = interface.Platform.get_default_ir_op_priority
    get_device_communicator_cls = interface.Platform.get_device_communicator_cls
    import_kernels = support_deep_gemm = always(False)
    if ON_CPU:
        device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
        get_device_capability, get_device_name = always(interface.DeviceCapability(9, 0)), always("cpu")
        get_device_total_memory = num_compute_units = always(1)
        get_current_memory_usage = is_pin_memory_available = is_arch_support_pdl = always(False)


vllm.platforms._current_platform = Host()
if ON_CPU:
    from triton.runtime import interpreter
    from vllm.v1.worker.cpu_worker import CPUWorker

    def load(self, pointers, mask, *rest, usual=interpreter.InterpreterBuilder.create_masked_load):
        """Triton's interpreter makes integers of a broadcast comparison, and then refuses them as a mask."""
        return usual(self, pointers, interpreter.TensorHandle(mask.data.astype(bool), mask.dtype), *rest)

    interpreter.InterpreterBuilder.create_masked_load = load
    interpreter.InterpretedFunction.constexprs = property(
        lambda self: [x for x in self.fn.__annotations__.values() if "constexpr" in str(x)]
    )
from vllm.model_executor.models import registry
from vllm.v1.worker import gpu_worker

registry._run_in_subprocess = lambda inspect: inspect()  # a child would take the stock platform


class Worker(CPUWorker if ON_CPU else gpu_worker.Worker):
    __init__ = gpu_worker.Worker.__init__  # the CPU's binds a NUMA node, in compiled code
    _maybe_get_memory_pool_context = always(contextlib.nullcontext())


OPTIONS = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_num_seqs": 4,
    "async_scheduling": not ON_CPU,
}
OPTIONS |= {"kv_cache_memory_bytes": 2**24, "gpu_memory_utilization": 0.1, "worker_cls": f"{__name__}.Worker"}
OPTIONS["kernel_config"] = {"enable_jit_warmup": False, "enable_flashinfer_autotune": False}
GRAPHS = "NONE" if ON_CPU else "FULL_DECODE_ONLY"
OPTIONS["compilation_config"] = {"mode": 0, "custom_ops": ["none"], "cudagraph_mode": GRAPHS}

if __name__ == "__main__":
    options = OPTIONS | json.loads(sys.argv[2])
    engine = vllm.LLM(sys.argv[1], max_num_batched_tokens=160, disable_log_stats=False, **options)
    greedy = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0, detokenize=False)
    before, results = engines.loads(), []
    for prompts in engines.PROMPTS:
        for request in engine.generate([{"prompt_token_ids": x} for x in prompts], greedy):
            tokens, tops = request.outputs[0].token_ids, request.outputs[0].logprobs
            logprobs = [top[token].logprob for token, top in zip(tokens, tops, strict=True)]
            results.append((tokens, logprobs, request.num_cached_tokens))
    assert engines.loads() == before
    counts = {x.name: getattr(x, "value", 0) for x in engine.get_metrics()}
    accepted, drafted = (counts.get(f"vllm:spec_decode_num_{x}_tokens", 0) for x in ("accepted", "draft"))
    print("RESULT", json.dumps([results, accepted / max(drafted, 1)]))
