"""What the warp-specialised kernels share: their shared memory, their launch, and the next item."""

from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import GridConstant, Int32

from ..attention import fp8
from ..common import barriers, memory, ptx, tma
from ..common.barriers import BARRIER_BYTES, FILL_ARRIVALS
from ..common.hardware import PANEL_COLUMNS, PANEL_ROW_BYTES, VECTOR_BYTES, WARP_THREADS, thread_index
from ..common.parking import Parked, size_of
from ..common.pipeline import PinnedRing, PipelineState, Ring
from ..common.tma import TensorMap
from . import scheduler
from .heads import Heads
from .keys import Keys
from .results import Results
from .scores import Scores
from .work import Batch, Work

_SECTOR_BYTES = 32


class Specialised:
    """A persistent block whose warpgroup from `producer_warp` on is a `Producer`."""

    threads: int
    producer_warp: int
    widener_warps: int  # for an FP8 cache
    gathers_queries: bool  # in unrolled code, and not in a loop over the rows
    run: Callable[..., None]  # the kernel's body

    def __init__(self, heads: Heads, tile_rows: int, tile_keys: int, stages: int, **regions: int) -> None:
        self.heads, self.tile_rows, self.tile_keys = heads, tile_rows, tile_keys
        self.widens_tiles = heads.fp8
        key_bytes, value_bytes = self.row_bytes(heads)
        self.smem = memory.SharedStorage(
            ring=stages * tile_keys * (key_bytes + value_bytes) // 2,
            queries=tile_rows * key_bytes,
            work=size_of(Work),
            tickets=scheduler.shared_bytes(self.threads),
            **dict.fromkeys(("empty", "full"), stages * BARRIER_BYTES),  # racecheck needs this order
            landed=stages * BARRIER_BYTES * heads.fp8,
            **dict.fromkeys(("queries_full", "queries_empty"), 8),
            **regions,
        )
        self.ring = Ring(self.smem, stages, tile_keys * key_bytes, tile_keys * value_bytes)
        self.shared_bytes = self.smem.bytes

    @staticmethod
    def row_bytes(heads: Heads) -> list[int]:
        """Of a key and of a value, in whole panels."""
        return [-(-width // PANEL_COLUMNS) * PANEL_ROW_BYTES for width in (heads.width, heads.columns)]

    @cute.jit
    def launch(
        self,
        batch: Batch,
        keys: Keys,
        scores: Scores,
        results: Results,
        blocks: Int32,
        stream: CUstream,
    ) -> None:
        sizes = keys.gCachedK.shape[1] | self.tile_keys  # its lowest bit divides both a page and a tile
        box = ptx.select(keys.table.at == 0, self.tile_keys, sizes & -sizes)
        self._bind(batch, keys, scores, results, box).launch(
            grid=(blocks, 1, 1),
            block=(self.threads, 1, 1),
            smem=self.smem.bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    def _bind(self, batch: Batch, keys: Keys, scores: Scores, results: Results, box: Int32) -> Any:
        if self.heads.fp8_alignment % VECTOR_BYTES:  # TMA cannot describe such rows
            return self.gathering_kernel(batch, keys, scores, results, box)
        maps = [tma.panel_map(x, box) for x in (keys.gCachedK, keys.gCachedV)]
        maps += [tma.panel_map(x, self.tile_keys) for x in (keys.gNewK, keys.gNewV)]
        # TMA takes twice as long as a gather over rows that start in the middle of a sector.
        is_aligned = (1 if self.heads.fp8 else 2) * batch.gQ.shape[2] % _SECTOR_BYTES == 0
        return self.kernel(*maps, batch, keys, scores, results, ptx.select(is_aligned, box, 0))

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
    ) -> None:
        if thread_index() == self.producer_warp * WARP_THREADS:
            tma.prefetch_map(mCachedK)
            tma.prefetch_map(mCachedV)
        maps = [[tma.map_address(x) for x in pair] for pair in ((mCachedK, mNewK), (mCachedV, mNewV))]
        self.run(maps, batch, keys, scores, results, box)

    @cute.kernel
    def gathering_kernel(
        self, batch: Batch, keys: Keys, scores: Scores, results: Results, box: Int32
    ) -> None:
        self.run(None, batch, keys, scores, results, box)

    def start(self, batch: Batch, releasers: int, readers: int) -> None:
        """The whole block calls this, before the sync that publishes its mbarriers.

        A stage is free after the arrivals of so many `releasers`, and Q after those of its `readers`.
        """
        wideners, thread = self.widener_warps * WARP_THREADS * self.heads.fp8, thread_index()
        fills = {"landed": FILL_ARRIVALS, "full": wideners} if wideners else {"full": FILL_ARRIVALS}
        self.ring.init(thread, **fills, empty=releasers)
        barriers.init(self.smem["queries_full"], FILL_ARRIVALS, when=thread == 0)
        barriers.init(self.smem["queries_empty"], readers + wideners, when=thread == 0)
        batch.scheduler.start(batch.tickets(self.smem["tickets"]), self.threads, True)

    def receive(self, state: PipelineState) -> Work:
        barriers.wait(self.smem["queries_full"], state.next_query_phase())
        return Work(*map(ptx.uniform, vars(Parked(Work, self.smem["work"]).get()).values()))

    @cute.jit
    def widen(self) -> None:
        """The body of the `widener_warps`, which follow each other from a multiple of their count.

        An FP8 tile's bytes complete its "landed" mbarrier, and these warps its "full" one. They wait for
        nothing else, so a tile is ready soon after it lands, and the producer keeps all free stages loading.
        """
        state, ring = PipelineState.start(), PinnedRing.of(self.ring)
        work = self.receive(state)
        while work.exists != 0:
            barriers.arrive(self.smem["queries_empty"])
            for _ in cutlass.range(work.stop - work.first, unroll=1):
                self._widen_next(ring, state, self.heads.width)
                self._widen_next(ring, state, self.heads.columns)
            work = self.receive(state)

    def _widen_next(self, ring: PinnedRing, state: PipelineState, width: int) -> None:
        state.wait(ring["landed"])
        tile, full = ring.take(state, "full")
        fp8.widen_tile(tile, self.tile_keys, self.widener_warps, width, 3)
        barriers.fence_async()
        barriers.arrive(full)
