"""Sol-Attn on mma.sync and TMA: the kernel of `sm80`, with one thread issuing all of its loads."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, GridConstant, Int32

from ..attention.sm80 import Mainloop, Tiling
from ..common import barriers, ptx, signature, tma
from ..common.hardware import warp_index
from ..common.tma import TensorMap
from ..common.typing import Register, SharedAddress
from . import blocks
from .blocks import BLOCK, HEAD_DIM, Problem
from .sm80 import AttentionSm80, Route

_BARRIER_LOG2 = barriers.BARRIER_BYTES.bit_length() - 1


@dataclass(frozen=True)
class TmaRoute(Route):
    def describe(self, which: int) -> list[Register]:
        return [self.inputs[which], self.head_of(which)]

    def issues(self, block: Int32, full: SharedAddress) -> Boolean:
        """Whether this warp loads a block. Each stage has its own, so none pays for both loads of a step."""
        return (ptx.uniform(warp_index()) == (full >> _BARRIER_LOG2) & 3) & (block < self.problem.blocks)

    @cute.jit
    def load_block(
        self, to: SharedAddress, tensor: list[Register], block: Int32, full: SharedAddress
    ) -> None:
        if self.issues(block, full):
            with cute.arch.elect_one():
                barriers.expect_bytes(full, BLOCK * self.head_dim * 2, arrives=True)
                tma.load_tile(to, tensor[0], full, block * BLOCK, 0, self.batch, tensor[1])


class AttentionSm120(AttentionSm80):
    route = TmaRoute

    def describe(self, inputs: tuple[cute.Tensor, ...]) -> list[TensorMap]:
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
        gLse: cute.Tensor | None,
        problem: Problem,
    ) -> None:
        maps = [tma.map_address(x) for x in (mQ, mK, mV, mKMean, mVMean)]
        self.attend(maps, routing, gOut, gLse, problem)


def build(dtype: str, split: bool, head_dim: int = HEAD_DIM, **tiling: int) -> signature.Build:
    mainloop = Mainloop(dtype, head_dim, Tiling(**tiling), tma=True)
    return blocks.build(AttentionSm120(mainloop), dtype, split, head_dim)
