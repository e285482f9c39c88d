"""MLA on mma.sync and cp.async, for every GPU from SM80 on: 16, 32 or 64 query rows, 16 or 32 keys a step.

The keys are also the values, so one tile in shared memory serves both products and all the rows. Q and
the output live in registers, and are too wide for one warp: two or four share each 16 rows. Each scores
the keys on its share of Q's columns. The partial scores meet in shared memory, all of those warps run the
same softmax, and each accumulates its share of the output's columns.

All threads load, eight to a token. 16-bit keys take a ring of two tiles, 1,152 bytes a key. FP8 keys take
a ring as raw bytes, from which each warp widens the tokens that it loaded into a single tile. Where only
16 rows share them, that costs more than it saves: dense FP8 is then widened in registers, by `Fp8Tiles`.
"""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from ..attention import epilogue, mask
from ..attention.formats import SPARSE_FORMATS, Fp8, StagedToken, to_fp16
from ..attention.fp8 import Fp8Tiles
from ..attention.softmax import Softmax
from ..common import barriers, memory, ptx
from ..mma import fragments
from ..mma import sm80 as mma
from . import launch
from .rows import GROUP, VALUE_DIM, Queries, Results, spoil
from .scheduler import BLOCK, Scheduler, Split, pin
from .skipping import Surveyors


@dataclass(frozen=True)
class Tiling:
    row_warps: int
    column_warps: int
    tile_keys: int
    shared_q_words: int  # an even number, that each thread keeps in shared memory to spare registers
    blocks_per_sm: int
    stages: int = 2


class AttentionSm80:
    def __init__(
        self,
        dtype: str,
        head_dim: int,
        fp8: Fp8 | None,
        tiling: Tiling,
        pdl: bool,
        *,
        widens_tiles: bool = True,
    ) -> None:
        """`dtype` is Q's."""

        self.fp8, self.fp8_queries, self.tiling, self.pdl = fp8, dtype == "fp8", tiling, pdl
        self.dtype, self.out_dtype = fp8.dtype if fp8 else dtype, "bf16" if fp8 else dtype
        self.direct = dtype == "fp8" and self.dtype == "fp16" and tiling.row_warps == 1
        if self.direct:
            assert (tiling.tile_keys, tiling.column_warps) == (32, 4)
            self.fp8 = fp8 = None
        self.row_bytes = head_dim * (1 if self.direct else 2)
        self.panels, self.keys, self.panel_bytes = head_dim // 64, tiling.tile_keys, tiling.tile_keys * 128
        self.tile_rows, self.threads = 16 * tiling.row_warps, 32 * tiling.row_warps * tiling.column_warps
        self.passes = 8 * self.keys // self.threads  # in which the block loads a tile
        self.tiles_ahead = tiling.stages - (fp8 is None)
        self.valid_tiles = 2 * tiling.stages  # whose keys' validity is kept, a byte each
        self.stage_bytes = self.keys * (
            fp8.token_bytes + fp8.trailer_bytes if fp8 else -(-self.row_bytes // 128) * 128
        )
        self.smem = memory.SharedStorage(
            widened=self.panels * self.panel_bytes if fp8 and widens_tiles else 0,
            ring=tiling.stages * self.stage_bytes,
            scores=self.threads * self.keys * 2,
            queries=self.threads * 4 * tiling.shared_q_words,
            parked=48,
            valid=self.valid_tiles * self.keys,
        )
        self.shared_bytes = self.smem.bytes
        assert self.passes and BLOCK % (tiling.stages * self.keys) == 0

    @cute.jit
    def launch(self, source: Any, queries: Queries, results: Results, stream: CUstream) -> None:
        self.kernel(source, queries, results).launch(
            grid=queries.grid(self.tile_rows, results.division.parts.value),
            block=(self.threads, 1, 1),
            smem=self.smem.bytes,
            min_blocks_per_mp=self.tiling.blocks_per_sm,
            preferred_smem_carveout=100,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, source: Any, queries: Queries, results: Results) -> None:
        scheduler = Scheduler.start(source, results.division)
        results.record_cut(None, source.dense)
        while scheduler.has_more():
            split = scheduler.take(source)
            results.record_cut(split, source.dense)
            # What the main loop has no use for waits in shared memory, since registers are short.
            words = [*vars(split).values(), *ptx.read(scheduler.state), *[Int32(0)] * 6]
            memory.store(self.smem["parked"], words[:12], when=cute.arch.thread_idx()[0] == 0)
            cute.arch.sync_threads()
            split = Split(*(ptx.uniform(x) for x in self._parked()[:6]))
            result = self.attend(split, source, queries, results)
            words = self._parked()
            ptx.write(scheduler.state, words[6 : 6 + cute.size(scheduler.state)])
            self._store(*result, Split(*words[:6]), source, queries, results)
            cute.arch.sync_threads()
        barriers.launch_dependents(self.pdl)

    def _parked(self) -> list[Int32]:
        return [x for i in (0, 16, 32) for x in memory.load(self.smem["parked"] + i, 4)]

    def _warp(self) -> tuple[Int32, Int32]:
        """Which 16 rows this warp has, and which share of their columns."""
        warp, count = ptx.uniform(cute.arch.thread_idx()[0] >> 5), self.tiling.column_warps
        return warp >> count.bit_length() - 1, warp & (count - 1)

    def _rows(self, queries: Queries, request: Int32) -> list[Any]:
        first_row = queries.first_row(self.tile_rows) + 16 * self._warp()[0]
        return [queries.row(request, queries.kv_head, row) for row in fragments.thread_rows(first_row)]

    @cute.jit
    def attend(
        self, split: Split, source: Any, queries: Queries, results: Results
    ) -> tuple[cute.Tensor, Softmax, cute.Tensor]:
        """A split's output, its softmax and its largest scores."""
        keys = source.keys(split.request, queries.kv_head)
        if cutlass.const_expr(not source.dense):
            warps = self.threads // 32
            keys, split = Surveyors(warps, 32 // warps, 0, self.smem["scores"]).skip_empty(keys, split)
        start, stop = pin(split.first * BLOCK), pin(cutlass.min(split.stop * BLOCK, keys.length))
        if cutlass.const_expr(source.dense):  # one register then bounds both the loop and its look-ups
            keys = replace(keys.pinned(), length=stop)

        # Prologue: `tiles_ahead` tiles are on their way at any time, and the next one has been looked up.
        ahead = self.tiles_ahead * self.keys
        entries = [self._look_up(keys, start + i, stop) for i in range(0, ahead + 1, self.keys)]
        for i in cutlass.range_constexpr(self.tiles_ahead):
            self._load(i, keys, start + i * self.keys, entries[i])
        following, (row_warp, share) = entries[-1], self._warp()
        q = self._load_queries(queries, split.request, share)
        scale = ptx.uniform(source.scales(split.request)[0])
        softmax, rTop = Softmax.start(), ptx.registers(2, Float32, -ptx.INF)
        rS = ptx.registers(self.keys // 2, Float32)
        rO = ptx.registers(VALUE_DIM // 2 // self.tiling.column_warps, Float32, 0.0)

        for counter in cutlass.range(start, stop, self.keys, unroll=1):
            # Hidden from the compiler, which would keep each sum with the position as a counter of its own.
            position = ptx.pure("mov.b32 $0, $1;", Int32, counter)
            # S = Q K^T, summed over the warps that share these rows. Another tile's loads start meanwhile.
            tile, free = self._next_tile((position >> self.keys.bit_length() - 1) & (self.tiling.stages - 1))
            self._scores(
                rS, q, tile, row_warp, share, partial(self._load, free, keys, position + ahead, following)
            )
            following = self._look_up(keys, position + ahead + self.keys, stop)
            pending = self._mask(rS, scale, keys, position, source, queries)
            results.track_max_logit(rTop, rS, pending)

            # P = exp2(S - row_max), and O += P V for this warp's columns.
            softmax.step(rS, pending, rO)
            mma.add_values(rO, rS, 2, self._values(tile, share), self.dtype)
        cute.arch.cp_async_wait_group(0)
        if cutlass.const_expr(self.direct):
            Fp8Tiles.put_in_order(rO)
        return rO, softmax, rTop

    def _values(self, tile: Int32, share: Int32) -> Any:
        tile += share * (self.row_bytes // 128 // self.tiling.column_warps * self.panel_bytes)
        if self.direct:
            return Fp8Tiles(native=True).values(tile, self.panel_bytes)
        return partial(mma.load_values, tile, self.panel_bytes)

    def _tile_rows(self) -> list[Int32]:
        """The keys of a tile that this thread helps to load."""
        return [(cute.arch.thread_idx()[0] >> 3) + i * self.threads // 8 for i in range(self.passes)]

    def _look_up(self, keys: Any, position: Int32, stop: Int32) -> list[Int32]:
        return [keys.entry(position, position < stop, row) for row in self._tile_rows()]

    def _staged(self, stage: Any, row: Int32) -> StagedToken:
        assert self.fp8
        at, size = self.smem["ring"] + stage * self.stage_bytes, self.fp8.token_bytes
        return StagedToken(
            at + row * 512, at + self.keys * 512 + row * (size - 512), at + self.keys * size + row * 8
        )

    def _validity(self, position: Int32) -> Int32:
        return self.smem["valid"] + (position & (self.valid_tiles * self.keys - 1))

    def _load(self, stage: Any, keys: Any, position: Int32, entries: list[Int32]) -> None:
        for row, entry in zip(self._tile_rows(), entries, strict=True):
            token = keys.token(position, entry, row)
            if self.fp8:
                self.fp8.stage(token, self._staged(stage, row))
            else:
                tile = self.smem["ring"] + stage * self.stage_bytes
                memory.copy_row(tile, row, self.panel_bytes, token.data, token.valid, self.row_bytes)
            leads = (cute.arch.thread_idx()[0] & 31) == 0
            memory.store(self._validity(position) + row, [ptx.ballot(token.valid)], when=leads)
        cute.arch.cp_async_commit_group()

    def _next_tile(self, stage: Int32) -> tuple[Int32, Int32]:
        """The tile of this stage, and the stage that is free."""
        cute.arch.cp_async_wait_group(self.tiles_ahead - 1)
        cute.arch.sync_threads()
        if not self.fp8:
            return self.smem["ring"] + stage * self.stage_bytes, stage ^ 1
        panels = [self.smem["widened"] + i * self.panel_bytes for i in range(self.panels)]
        for row in self._tile_rows():
            words = self.fp8.fetch(self._staged(stage, row))
            self.fp8.store_plain(words, panels, row)
            self.fp8.expand(words, panels, row)
        cute.arch.sync_threads()
        return panels[0], stage

    def _steps(self) -> list[int]:
        """The steps of 16 columns that the first warp of a row scores; the others' follow in each panel."""
        return [4 * panel + i for panel in range(self.panels) for i in range(4 // self.tiling.column_warps)]

    def _load_queries(self, queries: Queries, request: Int32, share: Int32) -> list[list[Int32]]:
        """An A fragment for each of this warp's steps."""
        column = share * (64 // self.tiling.column_warps) + fragments.lane_column()

        def pair(row: Any, offset: int) -> Int32:
            if self.direct:  # a lane has four adjacent columns
                at = queries.address(row) + Int64(column + fragments.lane_column()) + (offset & -16)
                return to_fp16(memory.load(at, when=row.inside)[0])[offset // 8 % 2]
            if not (self.fp8 and self.fp8_queries):
                return memory.load(queries.address(row) + Int64(column * 2) + offset * 2, when=row.inside)[0]
            (word,) = memory.load(queries.address(row) + Int64(column & -4) + offset, when=row.inside)
            return self.fp8.widen(word >> (column & 2) * 8)

        rows = self._rows(queries, request)
        q = [[pair(row, 16 * step + half) for half in (0, 8) for row in rows] for step in self._steps()]
        for step in range(len(q)):
            at, count = self._shared_q(step)
            memory.store(at, q[step][:count])
        return q

    def _shared_q(self, step: int) -> tuple[Int32, int]:
        """Where this thread keeps the first words of a step's fragment, and how many."""
        count = min(max(self.tiling.shared_q_words - 4 * step, 0), 4)
        return self.smem["queries"] + step * self.threads * 16 + cute.arch.thread_idx()[0] * count * 4, count

    def _scores(
        self, rS: cute.Tensor, q: list[list[Int32]], tile: Int32, row_warp: Int32, share: Int32, refill: Any
    ) -> None:
        steps, count = self._steps(), self.tiling.column_warps

        def queries(i: int) -> list[Int32]:
            at, shared = self._shared_q(i)
            return (memory.load(at, shared) if shared else []) + q[i][shared:]

        @cache
        def codes(i: int) -> list[Int32]:
            chunk = memory.swizzled(cute.arch.lane_idx(), i % 2 * 4 + share)
            return memory.load_matrices(tile + chunk + i // 2 * self.panel_bytes)

        def keys(i: int, n: int) -> list[Int32]:
            if self.direct:
                return [x for word in codes(i)[2 * n :][:2] for x in to_fp16(word)]
            return mma.load_keys(tile, self.panel_bytes, steps[i], n, share * (4 // count))

        acc = mma.product([Float32(0)] * cute.size(rS), queries, keys, len(steps), self.dtype, refill)
        self._sum_scores(rS, acc, row_warp, share)

    def _sum_scores(
        self, rS: cute.Tensor, acc: list[Float32], row_warp: Int32, share: Int32, once_met: Any = lambda: None
    ) -> None:
        lane, count = cute.arch.thread_idx()[0] & 31, self.tiling.column_warps
        at, size = self.smem["scores"] + row_warp * count * len(acc) * 128 + lane * 16, len(acc) * 128
        for i in range(0, len(acc), 4):
            memory.store(at + share * size + i * 128, acc[i : i + 4])
        barriers.sync_named(1 + row_warp, 32 * count)
        # As a tree, the sum has the same bits in every warp, or they would disagree on the softmax.
        for i in range(0, len(acc), 4):
            others = [memory.load(at + (share ^ x) * size + i * 128, 4, Float32) for x in range(1, count)]
            terms = [acc[i : i + 4], *others]
            ptx.write(rS, [ptx.fsum(*column) for column in zip(*terms, strict=True)], i)
        once_met()

    @cute.jit
    def _mask(
        self,
        rS: cute.Tensor,
        scale: Float32,
        keys: Any,
        position: Int32,
        source: Any,
        queries: Queries,
    ) -> Float32:
        key = cute.arch.thread_idx()[0] & (self.keys - 1)
        valid = ptx.ballot(memory.load(self._validity(position) + (key & -4))[0] >> (key & 3) * 8 & 1 != 0)
        if (valid != -1) | keys.hides_any(position, position + self.keys) | (scale < 0.0):
            scale = mask.apply(rS, scale, mask.in_bits(self._live_bits(valid, position, source, queries)))
        return scale

    def _live_bits(self, valid: Int32, position: Int32, source: Any, queries: Queries) -> list[list[Int32]]:
        """Of this thread's two rows. The request is looked up afresh, which spares the main loop its registers."""
        if not source.dense:
            return [[valid], [valid]]
        (request,) = memory.load(self.smem["parked"])
        keys = source.keys(request, queries.kv_head)
        return [[valid & keys.visible_bits(row, position)] for row in self._rows(queries, request)]

    @cute.jit
    def _store(
        self,
        rO: cute.Tensor,
        softmax: Softmax,
        rTop: cute.Tensor,
        split: Split,
        source: Any,
        queries: Queries,
        results: Results,
    ) -> None:
        rows, share, lses = self._rows(queries, split.request), self._warp()[1], softmax.finish(rO)
        writes, out_scale = (share == 0) & (fragments.lane_column() == 0), source.scales(split.request)[1]
        lses = spoil(lses, out_scale)
        factors = [out_scale * results.store_lse(rows[i], lses[i], split, writes=writes) for i in (0, 1)]
        targets = [results.target(row, split) for row in rows]
        groups = 2 * cute.size(rO) // GROUP
        for i in cutlass.range_constexpr(groups):
            values, rOut = ptx.read(rO)[i * GROUP // 2 :][: GROUP // 2], ptx.registers(GROUP // 4, Int32)
            if split.is_whole():
                ptx.write(rOut, ptx.pack(fragments.scaled(values, factors), self.out_dtype))
            else:
                ptx.write(rOut, results.pack_partial(values, factors, targets, share * groups + i))
            for half in cutlass.range_constexpr(2):
                at = results.row_address(targets[half], split.is_whole()) + Int64(
                    (share * groups + i) * GROUP * 2
                )
                self._store_group(ptx.read(rOut)[half::2], at, rows[half].inside)
        if share == 0:
            results.store_max_logit(rows, rTop, split)

    def _store_group(self, words: list[Int32], at: Int64, inside: Boolean) -> None:
        epilogue.store_packed(words, at, when=inside)


def decode(dtype: str, pdl: bool, native_fp8: bool, **tiling: int) -> tuple[Any, tuple[Any, ...]]:
    fp8 = Fp8(native=native_fp8) if dtype == "fp8" else None
    return launch.decode(AttentionSm80(dtype, 576, fp8, Tiling(**tiling), pdl), dtype, pdl)


def sparse_decode(head_dim: int, pdl: bool, **tiling: int) -> tuple[Any, tuple[Any, ...]]:
    attention = AttentionSm80("bf16", head_dim, SPARSE_FORMATS[head_dim](), Tiling(**tiling), pdl)
    return launch.sparse_decode(attention, head_dim, pdl)


def sparse_prefill(head_dim: int, pdl: bool, **tiling: int) -> tuple[Any, tuple[Any, ...]]:
    attention = AttentionSm80("bf16", head_dim, None, Tiling(**tiling), pdl)
    return launch.sparse_prefill(attention, head_dim, pdl)
