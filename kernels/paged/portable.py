"""Paged attention on mma.sync and cp.async, for every GPU from SM80 on.

A block of four warps takes one item of 64 rows, 16 a warp, with Q and the output in registers. A step
is 64 keys, or 32 at head dim 256. All threads gather the next step's K and V during the current one:
two stages, 64 KiB at most. Warps with no rows, as in decode, only load.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from ..common import memory, mma, ptx
from ..common.softmax import Softmax
from .keys import Keys, Place
from .work import Batch, Work, copy_queries, mask, store_result

ROWS = 64


class Portable:
    def __init__(self, dtype: str, width: int) -> None:
        self.dtype = dtype
        self.width = width
        self.keys = 32 if width == 256 else 64
        self.tile_bytes = self.keys * width * 2

    @cute.jit
    def launch(self, batch: Batch, keys: Keys, counter: Int64, sm_count: Int32, stream: CUstream) -> None:
        self.kernel(batch, keys).launch(
            grid=(batch.items(ROWS), 1, 1),
            block=(128, 1, 1),
            smem=4 * self.tile_bytes,
            min_blocks_per_mp=2,
            preferred_smem_carveout=100,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, batch: Batch, keys: Keys) -> None:
        batch, item = batch.settled(), cute.arch.block_idx()[0]
        work = batch.work(item, batch.find_request(item, ROWS), ROWS, self.keys)
        if work.exists != 0:
            self.attend(batch, keys, work)

    def _start_stage(self, sK: Int32, keys: Keys, work: Work, tile: Int32, place: Place) -> None:
        keys.gather(sK, False, work, tile, place, self.keys)
        keys.gather(sK + self.tile_bytes, True, work, tile, place, self.keys)
        memory.commit_copies()

    @cute.jit
    def attend(self, batch: Batch, keys: Keys, work: Work) -> None:
        warp = ptx.uniform(cute.arch.thread_idx()[0] >> 5)
        has_rows = warp * 16 < work.tokens * batch.group - work.first_row
        rQ, rP = ptx.registers(self.width // 4, Int32), ptx.registers(self.keys // 4, Int32)
        rS, rO = ptx.registers(self.keys // 2, Float32), ptx.registers(self.width // 2, Float32, 0.0)
        softmax, limits = Softmax.start(), work.limits(batch, warp)

        # Q passes through the second stage while the first one loads.
        sBase, stage_bytes = memory.shared_base(), 2 * self.tile_bytes
        first, place = (keys.locate(work, work.first + i, self.keys) for i in (0, 1))
        copy_queries(sBase + stage_bytes, batch, work, ROWS)
        self._start_stage(sBase, keys, work, work.first, first)
        memory.await_copies()
        ptx.write(rQ, mma.load_a(sBase + stage_bytes + warp * 16 * 128, ROWS * 128, self.width // 16))

        stage = Int32(0)
        for tile in cutlass.range(work.first, work.stop, unroll=1):
            sK = sBase + stage
            stage ^= stage_bytes
            memory.await_copies()
            if tile + 1 < work.stop:
                self._start_stage(sBase + stage, keys, work, tile + 1, place)
            place = keys.locate(work, tile + 2, self.keys)
            if has_rows:
                mma.scores(rS, rQ, sK, self.keys * 128, self.dtype)
                softmax.step(rS, mask(rS, batch, work, tile, limits), rO)
                ptx.write(rP, ptx.pack(ptx.read(rS), self.dtype))
                mma.values(rO, rP, sK + self.tile_bytes, self.keys * 128, self.dtype)
        if has_rows:
            store_result(rO, softmax, batch, work, warp, self.dtype)
