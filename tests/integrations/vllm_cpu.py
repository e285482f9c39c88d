"""A platform and a worker with which vLLM's GPU model runner runs on a CPU. `vllm_host` imports it."""

# ruff: noqa: E402
import contextlib

import vllm.platforms
from vllm.platforms import cuda, interface


def always(value):
    return staticmethod(lambda *args, **kwargs: value)


class Host(cuda.NonNvmlCudaPlatform):
    _enum = interface.PlatformEnum.OOT  # whose layers take their PyTorch forms
    device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
    get_default_ir_op_priority = interface.Platform.get_default_ir_op_priority
    get_device_communicator_cls = interface.Platform.get_device_communicator_cls
    get_device_capability, get_device_name = always(interface.DeviceCapability(9, 0)), always("cpu")
    get_device_total_memory = num_compute_units = always(1)
    import_kernels = support_deep_gemm = always(False)
    get_current_memory_usage = is_pin_memory_available = is_arch_support_pdl = always(False)


vllm.platforms._current_platform = Host()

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


class Worker(CPUWorker):
    __init__ = gpu_worker.Worker.__init__  # the CPU's binds a NUMA node, in compiled code
    _maybe_get_memory_pool_context = always(contextlib.nullcontext())
