"""What the warp-specialised kernels share: their shared memory, their launch, and the next item."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import GridConstant, Int32, Int64

from ..common import barriers, memory, ptx, tma
from ..common.barriers import BARRIER_BYTES
from ..common.parking import Parked, size_of
from ..common.pipeline import PipelineState, Ring
from ..common.tma import TensorMap
from .heads import Heads
from .keys import Keys
from .results import Results
from .scores import Scores
from .work import Batch, Work


class Specialised:
    """A persistent block whose warps 8 to 11 are a `Producer`."""

    threads: int
    run: Any  # the kernel's body

    def __init__(self, heads: Heads, tile_rows: int, tile_keys: int, stages: int, **regions: int) -> None:
        self.heads, self.tile_rows, self.tile_keys = heads, tile_rows, tile_keys
        key_bytes, value_bytes = self.row_bytes(heads)
        self.smem = memory.SharedStorage(
            ring=stages * tile_keys * (key_bytes + value_bytes) // 2,
            queries=tile_rows * key_bytes,
            work=size_of(Work),
            **dict.fromkeys(("empty", "full"), stages * BARRIER_BYTES),  # racecheck needs this order
            **dict.fromkeys(("queries_full", "queries_empty", "ticket"), 8),
            **regions,
        )
        self.ring = Ring(self.smem, stages, tile_keys * key_bytes, tile_keys * value_bytes)
        self.shared_bytes = self.smem.bytes

    @staticmethod
    def row_bytes(heads: Heads) -> list[int]:
        """Of a key and of a value, in whole panels."""
        return [-(-width // 64) * 128 for width in (heads.width, heads.columns)]

    @cute.jit
    def launch(
        self,
        batch: Batch,
        keys: Keys,
        scores: Scores,
        results: Results,
        counter: Int64,
        sm_count: Int32,
        stream: CUstream,
    ) -> None:
        page_size = keys.gCachedK.shape[1]
        box = ptx.select(
            keys.table.at == 0, self.tile_keys, cutlass.min(page_size & -page_size, self.tile_keys)
        )
        self._bind(batch, keys, scores, results, box, counter).launch(
            grid=(cutlass.min(sm_count, batch.items(self.tile_rows)), 1, 1),
            block=(self.threads, 1, 1),
            smem=self.smem.bytes,
            min_blocks_per_mp=1,
            stream=stream,
        )

    def _bind(
        self, batch: Batch, keys: Keys, scores: Scores, results: Results, box: Int32, counter: Int64
    ) -> Any:
        if self.heads.fp8:
            return self.fp8_kernel(batch, keys, scores, results, box, counter)
        maps = [tma.panel_map(x, box) for x in (keys.gCachedK, keys.gCachedV)]
        maps += [tma.panel_map(x, self.tile_keys) for x in (keys.gNewK, keys.gNewV)]
        return self.kernel(*maps, batch, keys, scores, results, box, counter)

    @cute.kernel
    def kernel(
        self,
        mCachedK: GridConstant[TensorMap],
        mCachedV: GridConstant[TensorMap],
        mNewK: GridConstant[TensorMap],
        mNewV: GridConstant[TensorMap],
        batch: Batch,
        keys: Keys,
        scores: Scores,
        results: Results,
        box: Int32,
        counter: Int64,
    ) -> None:
        if cute.arch.thread_idx()[0] == 256:
            tma.prefetch_map(mCachedK)
            tma.prefetch_map(mCachedV)
        maps = [[tma.map_address(x) for x in pair] for pair in ((mCachedK, mNewK), (mCachedV, mNewV))]
        self.run(maps, batch, keys, scores, results, box, counter)

    @cute.kernel
    def fp8_kernel(
        self, batch: Batch, keys: Keys, scores: Scores, results: Results, box: Int32, counter: Int64
    ) -> None:
        self.run(None, batch, keys, scores, results, box, counter)

    def receive(self, state: PipelineState) -> Work:
        barriers.wait(self.smem["queries_full"], state.next_query_phase())
        return Work(*map(ptx.uniform, vars(Parked(Work, self.smem["work"]).get()).values()))
