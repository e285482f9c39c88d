"""From a warp's products Q K^T to its scores: the scale, FP8's descale, the soft cap and the mask."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..attention import mask
from ..common import ptx
from ..common.hardware import WARP_THREADS
from ..common.memory import Matrix
from ..common.parking import Parked
from ..mma import fragments
from .keys import Keys
from .rules import of_query
from .work import Batch, Work


@dataclass(frozen=True)
class Scores:
    scale: Float32  # in base 2, and not negative; with a soft cap, that of the tanh
    cap_scale: Float32  # of the tanh's argument
    descales: Matrix  # [request, KV head]

    @staticmethod
    def of(scale: Float32, softcap: Float32, descales: Matrix) -> "Scores":
        return Scores(ptx.select(softcap > 0.0, softcap, scale) * ptx.LOG2_E, scale / softcap, descales)


@dataclass(frozen=True)
class WarpScores:
    """For the rows of one warp in one item."""

    batch: Batch
    keys: Keys
    work: Work | Parked
    warp_keys: cutlass.Constexpr
    first_row: Int32
    first_key: Int32  # of this warp, in a tile
    common: cute.Tensor  # the span of keys that need no mask, and the next tile that may need one
    scales: cute.Tensor  # `Scores`' two, and then a factor for each of the thread's rows

    @staticmethod
    def start(
        batch: Batch,
        keys: Keys,
        kept: Work | Parked,
        scores: Scores,
        origin: tuple[Int32, Int32],
        shape: tuple[int, int],
    ) -> "WarpScores":
        """The warp's part of a tile has this `origin` and `shape`, in rows and keys."""
        work = kept.get()
        rule = batch.rules.mask(work)
        start = rule.visible(work.position(batch, origin[0] + shape[0] - 1))[0]
        stop = rule.visible(work.position(batch, origin[0]))[1]
        if batch.rules.trees is not None:
            stop = ptx.select(batch.rules.trees.at != 0, cutlass.min(stop, work.keys - work.live), stop)
        common, scales = ptx.registers(3, Int32), ptx.registers(4, Float32)
        ptx.write(common, [start, cutlass.min(stop, keys.first_gap(batch, work))])
        ptx.write(scales, [scores.scale, scores.cap_scale])
        if batch.heads.fp8:
            scales[2] = work.descale(batch, scores.descales)
        mine = WarpScores(batch, keys, kept, shape[1], origin[0], origin[1], common, scales)
        mine.find_next_mask(work, work.first)
        return mine

    def _first_position(self, work: Work, tile: Int32) -> Int32:
        return work.tile_start(self.batch, tile) + self.first_key

    def find_next_mask(self, work: Work, tile: Int32) -> None:
        """From `tile` on. This leaves the steps between two masks one comparison."""
        start = self._first_position(work, tile)
        room = cutlass.min(self.common[1], work.end) - cutlass.min(start, work.end) - self.warp_keys
        whole = ptx.floor_divide(cutlass.max(room, -1), self.batch.tile_keys) + 1
        self.common[2] = ptx.uniform(tile + ptx.select(start < self.common[0], 0, whole))

    def descale(self, factors: list[Float32], gain: float) -> None:
        """With an FP8 cache, multiply each row's products by its factor, the `gain` and the descale.

        The factors are nearly always 1. Where they are not, every tile takes the way of the masked ones.
        """
        descale = self.scales[2] * gain
        if not self.batch.heads.softcap:
            self.scales[0] *= cute.math.abs(descale)
            factors = [ptx.select(descale < 0.0, -factor, factor) for factor in factors]
            scaled = cute.arch.vote_any_sync((factors[0] != 1.0) | (factors[1] != 1.0))
            ptx.write(self.common, [ptx.select(scaled, 0, x) for x in ptx.read(self.common)])
        else:
            factors = [factor * (descale * self.scales[1]) for factor in factors]
        ptx.write(self.scales, factors, 2)

    @cute.jit
    def finish(self, rS: cute.Tensor, tile: Int32, rows: cutlass.Constexpr = 2) -> Float32:
        """Cap and mask the scores of a tile. Returns the scale that they still need."""
        heads, scale = self.batch.heads, self.scales[0]
        factors = ptx.read(self.scales)[2:] if cutlass.const_expr(heads.fp8) else [self.scales[1]] * rows
        if cutlass.const_expr(heads.softcap):
            ptx.write(rS, [ptx.tanh(x) for x in fragments.scaled(rS, factors)])
        if cutlass.const_expr(heads.invariant):  # the same rounding with a mask and without
            ptx.write(rS, [ptx.pure("mul.rn.f32 $0, $1, $2;", Float32, x, scale) for x in ptx.read(rS)])
            scale = Float32(1)
        if tile >= self.common[2]:
            scale = self._mask(rS, scale, tile, rows)
            if self.batch.rules.has_gaps != 0:
                self._mask_gaps(rS, tile, rows)
            if cutlass.const_expr(heads.query_masks):
                if self._trees().at != 0:
                    self._mask_trees(rS, tile, rows)
        return scale

    def _mask(self, rS: cute.Tensor, scale: Float32, tile: Int32, rows: int) -> Float32:
        if self.batch.heads.fp8 and not self.batch.heads.softcap:
            ptx.write(rS, fragments.scaled(rS, ptx.read(self.scales)[2:]))
        work = self.work.get()
        self.find_next_mask(work, tile + 1)
        start, rule = self._first_position(work, tile), self.batch.rules.mask(work)
        positions = [work.position(self.batch, row) for row in fragments.thread_rows(self.first_row, rows)]
        spans = [(low, cutlass.min(high, work.end)) for low, high in map(rule.visible, positions)]
        return mask.apply(rS, scale, mask.in_spans(spans, start), rows)

    def _trees(self) -> Matrix:
        assert self.batch.rules.trees is not None
        return self.batch.rules.trees

    def _mask_trees(self, rS: cute.Tensor, tile: Int32, rows: int) -> None:
        work, batch = self.work.get(), self.batch
        positions = [work.position(batch, row) for row in fragments.thread_rows(self.first_row, rows)]
        trees = [of_query(self._trees(), work, position) for position in positions]
        start = self._first_position(work, tile) - (work.keys - work.live)
        mask.apply(rS, Float32(1), mask.in_trees(trees, start, self.warp_keys), rows)

    def _mask_gaps(self, rS: cute.Tensor, tile: Int32, rows: int) -> None:
        work, keys = self.work.get(), self.keys
        start = self._first_position(work, tile) + cute.arch.lane_idx()
        cached, positions = keys.run(self.batch, work, True), range(0, self.warp_keys, WARP_THREADS)
        words = [
            ptx.ballot(keys.exists(keys.page(cached, start + x)) | (start + x >= work.cached))
            for x in positions
        ]
        mask.apply(rS, Float32(1), mask.in_bits([words] * rows), rows)
