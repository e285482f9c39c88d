"""Q and K in 8 bits, and the signature of the attention kernels that read them.

A record holds a block of queries or of keys as it will lie in shared memory, so that a load is a plain copy.
A query head has one for each key block, then one for each query block, backwards, and one for its `channels`.

    at         holds
    0          the int8 codes, as a swizzled panel
    OFFSETS    an fp32 offset for each token
    SIZES      the block's `Sizes`

A score in base 2 is (query's codes . key's codes) * both blocks' steps + both tokens' offsets. The offsets
make up for the centres that `channels` takes out. Each 16 are in the order 0 1 8 9 2 3 10 11 ..., in which
the lanes of an accumulator hold their columns.

The integer product starts from the bits of the float ZERO plus the key's offset in steps. Floats of that size
are one apart, so the sum, read as a float, is ZERO plus the score in steps, and needs no conversion.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from ...attention.softmax import Softmax
from ...common import memory, signature
from ...common.hardware import MMA_ROWS, STEP_BYTES, VECTOR_BYTES, WORD_BYTES
from ...common.typing import Address, GlobalAddress, Index
from ...mma import fragments
from .. import blocks
from ..blocks import BLOCK, HEAD_DIM, PANEL_BYTES

OFFSETS = PANEL_BYTES
SIZES = OFFSETS + BLOCK * WORD_BYTES
USED_BYTES = SIZES + VECTOR_BYTES
RECORD_BYTES = SIZES + 128  # whole cache lines
PRODUCT_STEPS = HEAD_DIM // STEP_BYTES
QUERIES, KEYS, CHANNELS = range(3)  # the runs of a head's records

ZERO = 1.5 * 2**23
LARGEST_START = 2.0**21  # with the codes' product, which is smaller, a sum stays within 2^22 of ZERO
LARGEST_OFFSET = 2.0**12  # fp32 holds it to 2^-12


@dataclass(frozen=True)
class Sizes:
    step: Float32  # what a code of 1 stands for
    per_step: Float32  # its reciprocal
    norm: Float32  # of the longest row
    offset: Float32  # the largest in magnitude

    @staticmethod
    def of(record: Address) -> "Sizes":
        return Sizes(*memory.load(record + SIZES, 4, Float32))


def locate(gRecords: cute.Tensor, batch: Int32, head: Int32, run: int, block: Index = 0) -> GlobalAddress:
    index = block if run == KEYS else gRecords.shape[2] - 1 - (run == QUERIES) - block
    return memory.address(gRecords, batch, head, index)


def apply_query_offsets(softmax: Softmax, record: Address, first_row: Int32) -> None:
    """Lower the rows' maxima, in place of raising their scores. All splits' LSEs move by the same amount."""
    for i, row in enumerate(fragments.thread_rows(first_row, softmax.rows())):
        place = (row & -MMA_ROWS) + (row & 6) * 2 + (row >> 2 & 2) + (row & 1)
        softmax.row_max[i] -= memory.load(record + OFFSETS + place * WORD_BYTES, kind=Float32)[0]


def first_sums(record: Address, per_step: Float32, first_key: Index, keys: int, rows: int = 2) -> list[Int32]:
    """The accumulator that a product with this many of a record's keys starts from."""
    mine = record + OFFSETS + (first_key + fragments.lane_column() * 2) * WORD_BYTES
    offsets = [x for key in range(0, keys, 16) for x in memory.load(mine + key * WORD_BYTES, 4, Float32)]
    sums = [cute.math.fma(offset, per_step, Float32(ZERO)).bitcast(Int32) for offset in offsets]
    return [sums[i // (2 * rows) * 2 + i % 2] for i in range(len(sums) * rows)]


def buffers(route: cute.Tensor) -> list[cute.Tensor]:
    """The fake `records`, `unrounded` and `rounded`, which precede the arguments of the 16-bit kernels."""
    records = signature.compact("uint8", *route.shape[:2], *signature.sizes(1), RECORD_BYTES)
    return [records, *(signature.compact("int32", *route.shape) for _ in range(2))]


class Launcher(blocks.Launcher):
    @cute.jit
    def __call__(
        self,
        records: cute.Tensor,
        unrounded: cute.Tensor,
        rounded: cute.Tensor,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        k_mean: cute.Tensor,
        v_mean: cute.Tensor,
        route: cute.Tensor,
        counters: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor | None,
        order: Int64,
        scale: Float32,
        first_block: Int32,
        sm_count: Int32,
        stream: CUstream,
    ) -> None:
        problem = self.problem(k, out, order, scale, first_block, sm_count)
        inputs, routing = (q, k, v, k_mean, v_mean), (route, records, unrounded, rounded)
        self.attention.launch(inputs, routing, counters, out, lse, problem, sm_count, stream)


def build(attention: blocks.Attention, dtype: str, split: bool) -> signature.Build:
    _, arguments = blocks.build(attention, dtype, split)
    return Launcher(attention), (*buffers(route=arguments[5]), *arguments)
