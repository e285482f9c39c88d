"""The launch of the warp-specialised kernels: one block on each SM, which may start under the router."""

from collections.abc import Callable

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32

from ..common.tma import TensorMap
from . import blocks
from .blocks import Problem


class Persistent:
    threads: int
    shared_bytes: int
    kernel: Callable[
        ..., cutlass.cutlass_dsl.KernelLauncher
    ]  # its first arguments are what `describe` makes of the inputs

    def describe(self, inputs: tuple[cute.Tensor, ...]) -> list[TensorMap]:
        return blocks.tensor_maps(inputs)

    @cute.jit
    def launch(
        self,
        inputs: tuple[cute.Tensor, ...],
        routing: tuple[cute.Tensor, ...],
        counters: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor | None,
        problem: Problem,
        sm_count: Int32,
        stream: CUstream,
    ) -> None:
        self.kernel(*self.describe(inputs), routing, counters, out, lse, problem).launch(
            grid=(cutlass.min(sm_count, problem.total_tiles), 1, 1),
            block=(self.threads, 1, 1),
            smem=self.shared_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )
