"""The kernel that merges a call's partial results. Its blocks of 128 threads share out the schedule's merges.

Where nothing was cut, they leave while attention still runs.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64

from ..combine import merge
from ..common import barriers, memory, ptx
from ..common.hardware import WORD_BYTES
from ..common.ptx import Divisor
from .results import Outputs
from .schedule import Count, Entry, Schedule

COLUMNS = merge.columns_per_thread("fp32")
_BLOCKS_PER_SM = 4


@dataclass(frozen=True)
class Merges:
    schedule: Schedule
    outputs: Outputs
    heads: Divisor
    vectors: Divisor  # of a row
    more_passes: Int32

    def splits(self, entry: Entry, count: Int32, token: Int32, head: Int32, column: Int32) -> merge.Splits:
        row = entry.partial_row + (token - entry.start) * self.heads.value + head
        lse_step = Int64(entry.tokens * self.heads.value) * WORD_BYTES
        return merge.Splits(
            self.outputs.partial(row, column),
            lse_step * Int64(self.outputs.gOut.shape[2]),
            self.outputs.partial_lse(row),
            lse_step,
            ptx.select(entry.partial_row >= 0, count, 0),
        )

    def run(self, number: Int32, entries: Int32, dtype: str, pdl: bool) -> None:
        entry = self.schedule.find(Count.MERGES, number, entries)
        prefix = self.schedule.entry(cutlass.max(entry.prefix, 0))
        item, way = merge.locate(number - entry.first_merge, entry.ways_log2)
        row, vector = self.vectors.divide(item)
        token, head = self.heads.divide(row)
        inside: Boolean = token < entry.tokens
        place = (entry.start + token, head, vector * COLUMNS)
        own = self.splits(entry, ptx.select(inside, entry.splits + self.more_passes, 0), *place)
        shared = self.splits(prefix, ptx.select(inside & (entry.prefix >= 0), prefix.splits, 0), *place)

        barriers.wait_for_prior_grid(pdl)
        values, lse = merge.merge(own, way, entry.ways_log2, "fp32", more=(shared,))
        writes = inside & (way == 0)
        memory.store(memory.address(self.outputs.gOut, *place), ptx.pack_results(values, dtype), when=writes)
        memory.store(memory.address(self.outputs.gLse, head, place[0]), [lse], when=writes & (vector == 0))


class CombineKernel:
    def __init__(self, dtype: str, pdl: bool) -> None:
        self.dtype, self.pdl = dtype, pdl

    @cute.jit
    def launch(self, merges: Merges, sm_count: Int32, stream: CUstream) -> None:
        self.kernel(merges).launch(
            grid=(sm_count * _BLOCKS_PER_SM, 1, 1),
            block=(merge.THREADS, 1, 1),
            smem=merge.SHARED_BYTES,
            min_blocks_per_mp=_BLOCKS_PER_SM,
            preferred_smem_carveout=25,
            use_pdl=self.pdl,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, merges: Merges) -> None:
        """Attention lets it start only after writing the schedule, so that may be read at once."""
        barriers.launch_dependents(self.pdl)
        block, (_, total, entries) = cute.arch.block_idx()[0], merges.schedule.totals()
        for number in cutlass.range(block, total, cute.arch.grid_dim()[0], unroll=1):
            merges.run(number, entries, self.dtype, self.pdl)
        if block == 0:  # it keeps later kernels behind attention
            barriers.wait_for_prior_grid(self.pdl)
