"""The quantised inputs, and the signature of the attention kernels that read them.

A record holds 64 tokens of one head as they will lie in shared memory, so that a load is a plain copy. A head
has one for each query block, then for each key block, then for each group of 64 means.

    offset    queries                         keys and values, or their means
    0         int8 codes, a swizzled panel    the same
    SECOND    what they left out, in 128ths   V transposed, uint8 about 128: row r has channels r and 64 + r
    SCALES    an fp32 scale for each token    the same, as a share of the largest
    OFFSETS                                   `offset_of` each
    TOP       the largest scale, and 0        the largest scale, and the scale of V

Only a sharp query block has its second tile. Q K^T starts from BIAS, which keeps its sums positive: their
bits are then those of subnormal floats, and one FMA converts and scales each. That gives a level: a float
from 0 to 1, where 0.5 stands for a score of 0. Levels have the order of their bits, so integer maxima serve.

Scales and V have each 16 tokens in the order 0 1 8 9 2 3 10 11 ..., in which the lanes of an accumulator
hold their columns. Scores thus become an A fragment of 8-bit weights with no shuffle.
"""

from typing import Any

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32

from ...common import memory, ptx, signature
from ...mma import fragments
from .. import blocks
from ..blocks import BLOCK, HEAD_DIM, PANEL_BYTES

SECOND, SCALES, OFFSETS, TOP = PANEL_BYTES, *(2 * PANEL_BYTES + 4 * BLOCK * i for i in range(3))
USED_BYTES, RECORD_BYTES = TOP + 16, TOP + 128
RESIDUAL_BITS = 7
VALUE_ZERO = 128.0
CENTRE, SPREAD = range(2)  # of each channel of q, k and v, in the tensor `channels`
BIAS = 32 * 255 * 255  # what one step of a product of unsigned bytes can make, and more than any Q K^T
SHARE_GAIN, TOP_GAIN = 2.0**127, 2.0**22  # of the keys' scales; together they undo a subnormal's 2^-149
# With a larger scale, a query's scores have a standard deviation above 2 or so, and its rounding shows.
SHARP = 0.007


def query_scales(record: Any, first_row: Int32) -> list[Float32]:
    """Those of this thread's two rows."""
    row = cute.arch.lane_idx() >> 2
    first = record + SCALES + 4 * (first_row + (row >> 1) * 4 + (row & 1))
    return [memory.load(first + i, kind=Float32)[0] for i in (0, 8)]


def is_sharp(record: Any) -> Boolean:
    """Whether a query block has its second tile."""
    return ptx.uniform(Int32(top_scales(record)[0] > SHARP)) != 0


def lane_offset() -> Int32:
    """Of this thread's first scale. The shuffle keeps the assembler from working it out in each step."""
    return ptx.shuffle(fragments.lane_column() * 8, cute.arch.lane_idx())


def load_terms(mine: Any) -> list[Float32]:
    """This thread's 16 of a record's SCALES or OFFSETS, from their `lane_offset`."""
    return [x for group in range(4) for x in memory.load(mine + 64 * group, 4, Float32)]


def offset_of(scale: Float32) -> Float32:
    return cute.math.fma(scale, Float32(-BIAS / TOP_GAIN / SHARE_GAIN), Float32(0.5))


def levels(sums: list[Int32], scales: list[Float32], offsets: Any = None) -> list[Float32]:
    terms = list(zip(scales, offsets or map(offset_of, scales), strict=True))
    return [cute.math.fma(x.bitcast(Float32), *terms[i // 4 * 2 + i % 2]) for i, x in enumerate(sums)]


def top_scales(record: Any) -> list[Float32]:
    return memory.load(record + TOP, 2, Float32)


def tensors(batches: Any, heads: Any) -> list[Any]:
    """The fake `records` and `channels`."""
    return [
        signature.compact("uint8", batches, heads, *signature.sizes(1), RECORD_BYTES),
        signature.compact("fp32", batches, heads, 3, 2, HEAD_DIM),
    ]


class Launcher(blocks.Launcher):
    """The queries' scales include that of the softmax, so the problem's is 1."""

    @cute.jit
    def __call__(
        self,
        records: cute.Tensor,
        channels: cute.Tensor,
        route: cute.Tensor,
        counters: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor | None,
        first_block: Int32,
        sm_count: Int32,
        stream: CUstream,
    ) -> None:
        problem = self.problem(out[0, None, None, None, None], out, Float32(ptx.LN_2), first_block, sm_count)
        self.attention.launch((records, channels), route, counters, out, lse, problem, sm_count, stream)


def build(attention: Any, dtype: str, split: bool) -> tuple[Launcher, tuple[Any, ...]]:
    *_, route, counters, out, lse, _, first_block, sm_count, stream = blocks.build(attention, dtype, split)[1]
    return Launcher(attention), (
        *tensors(*route.shape[:2]),
        route,
        counters,
        out,
        lse,
        first_block,
        sm_count,
        stream,
    )
