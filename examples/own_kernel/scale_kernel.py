"""Device code. Only a compile worker imports this file."""

import cutlass
from cutlass import cute


@cute.kernel
def scale(x: cute.Tensor, factor: cutlass.Float32, threads: cutlass.Constexpr):
    index = cute.arch.block_idx()[0] * threads + cute.arch.thread_idx()[0]
    if index < x.shape[0]:
        x[index] = (x[index] * factor).to(x.element_type)


def build(dtype, threads):
    @cute.jit
    def launch(x: cute.Tensor, factor: cutlass.Float32, stream):
        grid = [cute.ceil_div(x.shape[0], threads), 1, 1]
        scale(x, factor, threads).launch(grid=grid, block=[threads, 1, 1], stream=stream)

    element = {"fp32": cutlass.Float32, "bf16": cutlass.BFloat16}[dtype]
    x = cute.runtime.make_fake_compact_tensor(element, (cute.sym_int(),))  # any length
    return launch, (x, cutlass.Float32(0), cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True))
