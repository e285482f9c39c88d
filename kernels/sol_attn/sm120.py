"""Sol-Attn on mma.sync and TMA: the kernel of `sm80`, with one thread issuing all of its loads."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, GridConstant, Int32

from ..attention.sm80 import Mainloop, Tiling
from ..common import barriers, ptx, tma
from ..common.tma import TensorMap
from . import blocks
from .blocks import BLOCK, HEAD_DIM, Problem
from .sm80 import AttentionSm80, Route


@dataclass(frozen=True)
class TmaRoute(Route):
    def describe(self, which: int) -> list[Any]:
        return [self.inputs[which]]

    def issues(self, block: Int32, full: Int32) -> Boolean:
        """Whether this warp loads a block. Each stage has its own, so none pays for both loads of a step."""
        return (ptx.uniform(cute.arch.thread_idx()[0] >> 5) == (full >> 3) & 3) & (
            block < self.problem.blocks
        )

    @cute.jit
    def load_block(self, to: Int32, tensor: list[Any], block: Int32, full: Int32) -> None:
        if self.issues(block, full):
            with cute.arch.elect_one():
                barriers.expect_bytes(full, BLOCK * self.head_dim * 2, arrives=True)
                tma.load_tile(to, tensor[0], full, block * BLOCK, 0, self.batch, self.head)


class AttentionSm120(AttentionSm80):
    route = TmaRoute

    def describe(self, inputs: Any) -> list[Any]:
        return blocks.tensor_maps(inputs)

    @cute.kernel
    def kernel(
        self,
        mQ: GridConstant[TensorMap],
        mK: GridConstant[TensorMap],
        mV: GridConstant[TensorMap],
        mKMean: GridConstant[TensorMap],
        mVMean: GridConstant[TensorMap],
        routing: tuple[cute.Tensor, ...],
        gOut: cute.Tensor,
        gLse: Any,
        problem: Problem,
    ) -> None:
        maps = [tma.map_address(x) for x in (mQ, mK, mV, mKMean, mVMean)]
        self.attend(maps, routing, gOut, gLse, problem)


def build(dtype: str, split: bool, head_dim: int = HEAD_DIM, **tiling: int) -> tuple[Any, tuple[Any, ...]]:
    mainloop = Mainloop(dtype, head_dim, Tiling(**tiling), tma=True)
    return blocks.build(AttentionSm120(mainloop), dtype, split, head_dim)
