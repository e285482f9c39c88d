"""Paged attention on SM100: one persistent block of 512 threads on each SM, for one or two tiles of 128 rows.

- Warps 0 to 7 (176 registers) run the softmax. Each has 16 rows of both tiles, and takes the tiles in turn,
  so that one's products run under the other's softmax. An item with 128 rows or fewer skips the second
  tile.
- Warps 8 to 11 (96 registers) load: see `producer`. Warp 12 (64 registers) issues the products, and
  warps 14 and 15 widen an FP8 cache: see `Specialised.widen`.
- With one tile, the softmax has 160 registers and the producer keeps its 128, or it would spill.
- Shared memory: Q, and a ring that K and V tiles take in turn, in up to 224 KiB.
- Tensor memory: the outputs and two tiles of scores; see `attention.sm100`.

Two tiles halve the bytes that L2 must deliver for a product. One makes more items of a short prompt.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from ..attention import fp8
from ..attention import sm100 as steps
from ..attention.paired import PairedSoftmax
from ..attention.sm100 import Issuer, Plan, SoftmaxWarp
from ..common import barriers, ptx
from ..common.hardware import MMA_ROWS, PANEL_ROW_BYTES, WARPGROUP_THREADS, thread_index, warp_index
from ..common.pipeline import PipelineState
from ..mma import fragments
from ..mma import sm100 as tcgen05
from ..mma.panels import along_rows
from . import launch
from .heads import Heads
from .keys import Keys
from .producer import Producer, TensorMaps
from .results import Results
from .scores import Scores, WarpScores
from .specialised import Specialised
from .work import Batch, Work

_ROWS = 128
_SOFTMAX_THREADS = 2 * WARPGROUP_THREADS
_ISSUER, _WIDENER = 12, 14
_ROOM = 224 * 1024


class AttentionSm100(Specialised):
    threads = 512
    producer_warp = 8
    widener_warps = 2
    gathers_queries = False  # which would spill over an FP8 cache

    def __init__(self, heads: Heads, row_tiles: int, tile_keys: int, polynomial: bool) -> None:
        key_bytes, value_bytes = self.row_bytes(heads)
        stages = 2 * (_ROOM - row_tiles * _ROWS * key_bytes) // (tile_keys * (key_bytes + value_bytes))
        stages = min(stages, 8) if key_bytes == value_bytes else stages & -2
        assert stages >= 4 and heads.parts == 1
        super().__init__(heads, row_tiles * _ROWS, tile_keys, stages, steps=steps.STEP_BYTES, converted=8)
        self.plan = Plan(heads.product_dtype, _ROWS, tile_keys, heads.columns, row_tiles)
        self.polynomial, self.tmem_columns = polynomial, self.plan.used_columns

    @cute.jit
    def run(
        self,
        maps: TensorMaps | None,
        batch: Batch,
        keys: Keys,
        scores: Scores,
        results: Results,
        box: Int32,
    ) -> None:
        warp = ptx.uniform(warp_index())
        barriers.init(self.smem["converted"], _SOFTMAX_THREADS, when=thread_index() == 0)
        self.start(batch, releasers=1, readers=_SOFTMAX_THREADS + 1)
        base = steps.set_up(self.plan, self.smem["steps"], warp == _ISSUER)
        if warp >= _ISSUER:
            cute.arch.setmaxregister_decrease(64)
            if warp == _ISSUER:
                self.issue(Issuer.start(self.plan, self.smem["steps"], base), batch)
            if cutlass.const_expr(self.heads.fp8):
                if warp >= _WIDENER:
                    self.widen()
        elif warp >= self.producer_warp:
            if cutlass.const_expr(self.plan.row_tiles > 1):
                cute.arch.setmaxregister_decrease(96)
            Producer(self, batch, keys, box, PipelineState.start()).run(maps)
        else:
            cute.arch.setmaxregister_increase(176 if self.plan.row_tiles > 1 else 160)
            mine = SoftmaxWarp.start(self.plan, self.smem["steps"], base, warp)
            self.attend(mine, fragments.tensor_memory_row(warp), batch, keys, scores, results)

    def _has_second_tile(self, batch: Batch, work: Work) -> Boolean | bool:
        return self.plan.row_tiles > 1 and work.rows(batch) > _ROWS

    @cute.jit
    def issue(self, issuer: Issuer, batch: Batch) -> None:
        state, rItems = PipelineState.start(), ptx.registers(1, Int32, 0)
        work = self.receive(state)
        while work.exists != 0:
            if cutlass.const_expr(self.heads.fp8):
                barriers.wait(self.smem["converted"], rItems[0])
                rItems[0] ^= 1
            both, sV, v_empty = self._has_second_tile(batch, work), Int32(0), Int32(0)
            for key_tile in cutlass.range(work.first, work.stop, unroll=1):
                # The first rows' scores, and then the last rows' values of the tile before.
                sK, k_empty = self._wait(state)
                self._score(issuer, 0, sK)
                if key_tile > work.first:
                    issuer.add_values(Int32(both), [(sV, v_empty, True)])
                # The second rows' scores, and then the first rows' values.
                if both:
                    self._score(issuer, 1, sK)
                tcgen05.commit(k_empty)
                tcgen05.commit(self.smem["queries_empty"], key_tile + 1 == work.stop)
                sV, v_empty = self._wait(state)
                if both:
                    issuer.add_values(0, [(sV, v_empty, False)])
            if work.first < work.stop:
                issuer.add_values(Int32(both), [(sV, v_empty, True)])
            else:
                barriers.arrive(self.smem["queries_empty"], cute.arch.lane_idx() == 0)
            work = self.receive(state)
        issuer.finish()

    def _wait(self, state: PipelineState) -> tuple[Int32, Int32]:
        """For the next tile, which threads may have written."""
        taken = self.ring.wait(state)
        barriers.fence_async()
        return taken

    def _score(self, issuer: Issuer, tile: int, sK: Int32) -> None:
        sQ, depth = self.smem["queries"] + tile * _ROWS * PANEL_ROW_BYTES, self.heads.width // 16
        q = along_rows(sQ, self.tile_rows * PANEL_ROW_BYTES, depth)
        issuer.score(q, along_rows(sK, self.tile_keys * PANEL_ROW_BYTES, depth))
        issuer.post_scores()

    def _start_tile(
        self, first_row: Int32, batch: Batch, keys: Keys, work: Work, scores: Scores
    ) -> WarpScores:
        heads, part = self.heads, ((first_row, Int32(0)), (MMA_ROWS, self.tile_keys))
        mine = WarpScores.start(batch, keys, work, scores, *part)
        if heads.fp8:
            sQ = self.smem["queries"] + first_row * PANEL_ROW_BYTES
            factors = fp8.convert_queries(sQ, self.tile_rows * PANEL_ROW_BYTES, heads.width, heads.dtype)
            mine.descale(factors, 1.0)
        return mine

    @cute.jit
    def attend(
        self, mine: SoftmaxWarp, first_row: Int32, batch: Batch, keys: Keys, scores: Scores, results: Results
    ) -> None:
        state, tiles = PipelineState.start(), range(self.plan.row_tiles)
        work = self.receive(state)
        while work.exists != 0:
            masks = [self._start_tile(first_row + tile * _ROWS, batch, keys, work, scores) for tile in tiles]
            if cutlass.const_expr(self.heads.fp8):
                barriers.fence_async()
                barriers.arrive(self.smem["converted"])
            barriers.arrive(self.smem["queries_empty"])

            both = self._has_second_tile(batch, work)
            softmaxes = [PairedSoftmax.of(self.polynomial) for _ in tiles]
            for key_tile in cutlass.range(work.first, work.stop, unroll=1):
                for tile in cutlass.range_constexpr(len(tiles)):
                    if tile == 0 or both:
                        rS = mine.scores()
                        mine.weigh(softmaxes[tile], rS, masks[tile].finish(rS, key_tile), tile)

            for tile in cutlass.range_constexpr(len(tiles)):
                rO, row = mine.take_output(tile, 0, self.heads.columns), first_row + tile * _ROWS
                if row < work.rows(batch):
                    results.store(rO, softmaxes[tile], batch, work, row)
            work = self.receive(state)
        mine.finish()


def build(row_tiles: int, tile_keys: int, polynomial: bool, **params: Any) -> tuple[Any, tuple[Any, ...]]:
    """`params` are those of `Heads`."""
    heads, tiling = Heads(**params), (row_tiles, tile_keys, polynomial)
    of_new_keys = AttentionSm100(heads.of_new_keys(), *tiling) if heads.fp8 else None
    return launch.build(AttentionSm100(heads, *tiling), of_new_keys, pdl=True)
