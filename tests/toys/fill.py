"""Real CuTe DSL functions that fill a vector with a constant."""

import cutlass
from cutlass import cute


@cute.kernel
def _fill(x: cute.Tensor, value: cutlass.Constexpr):
    index = cute.arch.block_idx()[0] * 128 + cute.arch.thread_idx()[0]
    if index < x.shape[0]:
        x[index] = value


def _vector(**options):
    return cute.runtime.make_fake_compact_tensor(cutlass.Int32, (cute.sym_int(),), **options)


def build(value):
    @cute.jit
    def launch(x: cute.Tensor, stream):
        _fill(x, value).launch(grid=[cute.ceil_div(x.shape[0], 128), 1, 1], block=[128, 1, 1], stream=stream)

    return launch, (_vector(), cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True))


def build_for_host(value):
    """It launches nothing, so its artifact runs on a machine with no GPU."""

    @cute.jit
    def fill(x: cute.Tensor):
        for index in range(x.shape[0]):
            x[index] = value

    return fill, (_vector(memspace=cute.AddressSpace.generic),)
