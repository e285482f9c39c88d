"""A wgmma kernel, which can be given a function call that makes the assembler serialise it."""

import cutlass
from cutlass import Float32, cute

from jitattn.kernels.common import memory, ptx, signature
from jitattn.kernels.mma import sm90 as wgmma
from jitattn.kernels.mma.panels import along_rows


@cute.kernel
def _square(out: cute.Tensor, calls: cutlass.Constexpr):
    acc, tile = ptx.registers(32, Float32, 0.0), along_rows(memory.shared_base(), 0, 4)
    for _ in cutlass.range(out.shape[0], unroll=1):
        wgmma.start(acc, tile, tile, "bf16")
        if cutlass.const_expr(calls):
            cute.printf("in flight")
        wgmma.finish(acc)
    memory.store(memory.address(out), ptx.read(acc))


def build(calls):
    @cute.jit
    def launch(out: cute.Tensor, stream):
        _square(out, calls).launch(grid=(1, 1, 1), block=(128, 1, 1), smem=8192, stream=stream)

    return launch, (signature.compact("fp32", cute.sym_int()), signature.stream())
