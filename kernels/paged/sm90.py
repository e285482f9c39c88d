"""Paged attention on SM90: one persistent block on each SM, for tiles of 128 rows.

- Warpgroups 0 and 1 (232 registers) own 64 rows each, against 128 keys a step, or 64 at head dim 256.
  Each issues the next scores together with the previous values, and runs its softmax under the other's.
  A step trusts the running maximum, and a warp whose weights `overflow` computes them again with care.
  Where a tile has 64 rows or fewer, as in decode, the second warpgroup idles.
- Warpgroup 2 (40 registers) takes items from a global counter and loads. In prefill, full tiles come by
  TMA, a page at a time, if pages hold a multiple of 16 keys. The rest are gathered, with zeros past the end.
- Shared memory: Q, and a ring that K and V tiles take in turn: 8, 6 or 5 of them, in up to 224 KiB.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, GridConstant, Int32, Int64

from ..common import hopper, memory, mma, ptx, wgmma
from ..common.hopper import BARRIER_BYTES, TensorMap
from ..common.pipeline import Cursor
from ..common.softmax import Softmax, overflow
from .keys import Keys, Place, tile_row
from .work import Batch, Work, copy_queries, mask, store_result

_GROUP_ROWS = 64  # of a warpgroup
ROWS = 2 * _GROUP_ROWS
_SMALLEST_BOX = 16  # rows; below it, a gather costs less than a TMA load for each page
_FEW_ROWS = 64  # up to here memory binds, and a gather draws more from it than TMA does
_TURN_BARRIER = 1  # and 2
_PRODUCER_BARRIER = 3


@cute.kernel
def _clear(counter: Int64) -> None:
    memory.admit_next_kernel()
    memory.store(counter, [0])


class Hopper:
    def __init__(self, dtype: str, width: int) -> None:
        self.dtype = dtype
        self.width = width
        self.keys = 64 if width == 256 else 128
        self.stages = {64: 8, 128: 6, 256: 5}[width]
        self.tile_bytes = self.keys * width * 2
        tiles = {"tiles": self.stages * self.tile_bytes, "queries": ROWS * width * 2}
        ring = dict.fromkeys(("full", "empty"), self.stages * BARRIER_BYTES)
        words = dict.fromkeys(("queries_full", "queries_empty", "item", "ticket"), 8)
        self.offsets, self.bytes = memory.lay_out(tiles | ring | words)
        assert self.bytes <= 227 * 1024

    def _at(self, name: str) -> Int32:
        return memory.shared_base() + self.offsets[name]

    def _tile(self, cursor: Cursor) -> Int32:
        return self._at("tiles") + cursor.stage() * self.tile_bytes

    @cute.jit
    def launch(self, batch: Batch, keys: Keys, counter: Int64, sm_count: Int32, stream: CUstream) -> None:
        page_size = keys.gCachedK.shape[1]
        box = ptx.select(keys.table == 0, self.keys, cutlass.min(page_size & -page_size, self.keys))
        maps = [hopper.panel_map(x, box) for x in (keys.gCachedK, keys.gCachedV)]
        maps += [hopper.panel_map(x, self.keys) for x in (keys.gNewK, keys.gNewV)]
        _clear(counter).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)
        self.kernel(*maps, batch, keys, box, counter).launch(
            grid=(cutlass.min(sm_count, batch.items(ROWS)), 1, 1),
            block=(384, 1, 1),
            smem=self.bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self,
        mCachedK: GridConstant[TensorMap],
        mCachedV: GridConstant[TensorMap],
        mNewK: GridConstant[TensorMap],
        mNewV: GridConstant[TensorMap],
        batch: Batch,
        keys: Keys,
        box: Int32,
        counter: Int64,
    ) -> None:
        thread = cute.arch.thread_idx()[0]
        warp = ptx.uniform(thread >> 5)
        if thread < self.stages:
            hopper.init_barrier(self._at("full") + thread * BARRIER_BYTES, hopper.FILL_ARRIVALS)
            hopper.init_barrier(self._at("empty") + thread * BARRIER_BYTES, 256)
        if thread == 0:
            hopper.init_barrier(self._at("queries_full"), hopper.FILL_ARRIVALS)
            hopper.init_barrier(self._at("queries_empty"), 256)
        batch = batch.settled()
        hopper.publish_barriers()
        if warp >= 8:
            cute.arch.setmaxregister_decrease(40)
            self.produce(((mCachedK, mNewK), (mCachedV, mNewV)), batch, keys, box, counter, warp)
        else:
            cute.arch.setmaxregister_increase(232)
            self.consume(batch, warp)

    @cute.jit
    def produce(self, maps: Any, batch: Batch, keys: Keys, box: Int32, counter: Int64, warp: Int32) -> None:
        cursor = Cursor.start()
        hopper.prefetch_map(maps[0][0])
        hopper.prefetch_map(maps[1][0])
        item = cute.arch.block_idx()[0]
        while item < batch.items(ROWS):
            work = batch.work(item, batch.find_request(item, ROWS), ROWS, self.keys)
            if work.exists != 0:
                place = keys.locate(work, work.first, self.keys)
                self._announce(cursor, item, work.request)
                copy_queries(self._at("queries"), batch, work, ROWS)
                hopper.arrive_after_copies(self._at("queries_full"))
                for tile in cutlass.range(work.first, work.stop, unroll=1):
                    following = keys.locate(work, tile + 1, self.keys)
                    self._send(cursor, maps[0], False, batch, keys, box, work, tile, place)
                    self._send(cursor, maps[1], True, batch, keys, box, work, tile, place)
                    place = following

            memory.await_earlier_kernels()  # for the counter to be cleared
            hopper.sync_group(_PRODUCER_BARRIER, 128)
            if warp == 8:
                memory.store(
                    self._at("ticket"), [memory.take_ticket(counter)], when=cute.arch.lane_idx() == 0
                )
            hopper.sync_group(_PRODUCER_BARRIER, 128)
            item = cute.arch.grid_dim()[0] + ptx.uniform(memory.load(self._at("ticket"))[0])
        memory.admit_next_kernel()  # the combine, if there is one
        self._announce(cursor, -1, 0)
        hopper.arrive(self._at("queries_full"), count=2)

    def _announce(self, cursor: Cursor, item: Any, request: Any) -> None:
        hopper.wait(self._at("queries_empty"), cursor.next_piece() ^ 1)
        memory.store(self._at("item"), [item, request], when=cute.arch.thread_idx()[0] == 256)

    @cute.jit
    def _send(
        self,
        cursor: Cursor,
        maps: Any,
        values: bool,
        batch: Batch,
        keys: Keys,
        box: Int32,
        work: Work,
        tile: Int32,
        place: Place,
    ) -> None:
        position, stop = work.span(tile, self.keys)
        rows = ptx.select(tile < work.cached_tiles, box, self.keys)
        cursor.wait_free(self._at("empty"))
        to, full = self._tile(cursor), cursor.barrier(self._at("full"))
        queries = work.tokens * batch.group
        if (position + self.keys <= stop) & (rows >= _SMALLEST_BOX) & (queries > _FEW_ROWS):
            panels = ptx.select(tile < work.cached_tiles, *(hopper.map_address(x) for x in maps))
            row, lane = tile_row(self.keys), cute.arch.lane_idx()
            if ((row & (rows - 1)) == 0) & (lane < self.keys // 4):
                hopper.add_bytes(full, rows * 2 * self.width)
                policy = memory.l2_policy(streams=queries <= ROWS)
                for panel in cutlass.range_constexpr(self.width // 64):
                    at = to + (panel * self.keys + row) * 128
                    hopper.load_panel(
                        at, panels, full, policy, panel * 64, place.slot, work.kv_head, place.page
                    )
            hopper.arrive(full, count=2)
        else:
            keys.gather(to, values, work, tile, place, self.keys)
            hopper.arrive_after_copies(full)
        cursor.advance(self.stages)

    def _receive(self, cursor: Cursor) -> list[Int32]:
        hopper.wait(self._at("queries_full"), cursor.next_piece())
        return [ptx.uniform(word) for word in memory.load(self._at("item"), 2)]

    @cute.jit
    def consume(self, batch: Batch, warp: Int32) -> None:
        cursor = Cursor.start()
        item, request = self._receive(cursor)
        while item >= 0:
            work = batch.work(item, request, ROWS, self.keys)
            rows = work.tokens * batch.group - work.first_row
            rO, softmax = ptx.registers(self.width // 2, Float32, 0.0), Softmax.start()
            if (work.first < work.stop) & ((warp < 4) | (rows > _GROUP_ROWS)):
                self.attend(rO, softmax, cursor, batch, work, warp, rows > _GROUP_ROWS)
            else:
                hopper.arrive(self._at("queries_empty"))
                for _ in cutlass.range(2 * (work.stop - work.first), unroll=1):
                    hopper.arrive(self._take(cursor)[1])
            if warp * 16 < rows:
                store_result(rO, softmax, batch, work, warp, self.dtype)
            item, request = self._receive(cursor)

    def _take(self, cursor: Cursor) -> tuple[Int32, Int32]:
        """Wait for the ring's next tile. Returns it, and the barrier that frees it."""
        cursor.wait(self._at("full"))
        taken = self._tile(cursor), cursor.barrier(self._at("empty"))
        cursor.advance(self.stages)
        return taken

    def _take_queries(self, warp: Int32) -> list[Any]:
        """Q as an operand: in registers, where they have room for it."""
        steps = self.width // 16
        if self.width == 256:
            return wgmma.along_rows(
                self._at("queries") + (warp >> 2) * (_GROUP_ROWS * 128), ROWS * 128, steps
            )
        words = mma.load_a(self._at("queries") + warp * 16 * 128, ROWS * 128, steps)
        hopper.arrive(self._at("queries_empty"))
        return wgmma.in_registers(words)

    def _release_keys(self, barrier: Int32, last: Any) -> None:
        hopper.arrive(barrier)
        if self.width == 256:
            hopper.arrive(self._at("queries_empty"), last)

    def _start_scores(self, rS: cute.Tensor, q: list[Any], sK: Int32) -> None:
        wgmma.start(rS, q, wgmma.along_rows(sK, self.keys * 128, len(q)), self.dtype, fresh=True)

    def _start_values(self, rO: cute.Tensor, rP: cute.Tensor, sV: Int32) -> None:
        values = wgmma.down_columns(sV, self.keys * 128, self.keys // 16)
        wgmma.start(rO, wgmma.in_registers(rP), values, self.dtype)

    @cute.jit
    def attend(
        self,
        rO: cute.Tensor,
        softmax: Softmax,
        cursor: Cursor,
        batch: Batch,
        work: Work,
        warp: Int32,
        both: Any,
    ) -> None:
        rS, rP = ptx.registers(self.keys // 2, Float32), ptx.registers(self.keys // 4, Int32)
        limits, q = work.limits(batch, warp), self._take_queries(warp)
        mine, other = _TURN_BARRIER + (warp >> 2), _TURN_BARRIER + 1 - (warp >> 2)

        sK, k_barrier = self._take(cursor)
        self._start_scores(rS, q, sK)
        wgmma.finish(rS)
        self._release_keys(k_barrier, work.first + 1 == work.stop)
        softmax.step_apart(rS, mask(rS, batch, work, work.first, limits))
        ptx.write(rP, ptx.pack(ptx.read(rS), self.dtype))
        hopper.signal_group(other, 256, both & (warp >= 4) & (work.first + 1 < work.stop))

        for tile in cutlass.range(work.first + 1, work.stop, unroll=1):
            values = cursor.copy()
            cursor.advance(self.stages)
            sK, k_barrier = self._take(cursor)
            hopper.sync_group(mine, 256, both)
            self._start_scores(rS, q, sK)
            sV, v_barrier = self._take(values)
            self._start_values(rO, rP, sV)
            hopper.signal_group(other, 256, both & ((warp < 4) | (tile + 1 < work.stop)))
            wgmma.finish(rS, pending=1)
            self._release_keys(k_barrier, tile + 1 == work.stop)
            scale = mask(rS, batch, work, tile, limits)
            wgmma.finish(rO)
            hopper.arrive(v_barrier)

            rSums = ptx.registers(2, Float32)
            ptx.write(rSums, softmax.weigh_into(rP, rS, scale, self.dtype))
            if cute.arch.vote_any_sync(overflow(ptx.read(rSums), self.dtype)):
                softmax.cover(rS, scale, rO)
                ptx.write(rSums, softmax.weigh_into(rP, rS, scale, self.dtype))
            softmax.count(ptx.read(rSums))

        sV, v_barrier = self._take(cursor)
        self._start_values(rO, rP, sV)
        wgmma.finish(rO)
        hopper.arrive(v_barrier)
