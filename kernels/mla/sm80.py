"""MLA on mma.sync and cp.async, for every GPU from SM80 on: 16, 32 or 64 query rows, 16 or 32 keys a step.

The keys are also the values, so one tile in shared memory serves both products and all the rows. Q and
the output live in registers, and are too wide for one warp: two or four share each 16 rows. Each scores
the keys on its share of Q's columns. The partial scores meet in shared memory, all of those warps run the
same softmax, and each accumulates its share of the output's columns.

All threads load, eight to a token. 16-bit keys take a ring of two tiles, 1,152 bytes a key. FP8 keys take
a ring as raw bytes, from which each warp widens the tokens that it loaded into a single tile. Where only
16 rows share them, that costs more than it saves: dense FP8 is then widened in registers, by `Fp8Tiles`.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from enum import auto
from functools import cache, partial

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from ..attention import epilogue, mask
from ..attention.formats import Fp8, StagedToken, Token, to_fp16
from ..attention.fp8 import Fp8Tiles
from ..attention.softmax import Softmax
from ..common import barriers, memory, ptx
from ..common.hardware import (
    MMA_ROWS,
    PANEL_COLUMNS,
    PANEL_ROW_BYTES,
    PANEL_STEPS,
    VECTOR_BYTES,
    WARP_THREADS,
    WORD_BITS,
    WORD_BYTES,
    thread_index,
    warp_index,
)
from ..common.signature import Build
from ..common.typing import GlobalAddress, Index, SharedAddress, Word
from ..mma import fragments
from ..mma import sm80 as mma
from . import launch
from .formats import SPARSE_FORMATS
from .results import GROUP, GROUP_BYTES, Results, spoil
from .rows import DENSE_DIM, VALUE_DIM, Queries, Row
from .scheduler import BLOCK, STATE_WORDS, Scheduler, Split, pin
from .skipping import Surveyors
from .sources import Keys, Paged, PagedKeys, Source

_ROW_LANES_LOG2 = 3  # eight lanes load a key
_HEAD_BYTES = 512  # of a `StagedToken`
_SPLIT_WORDS = len(fields(Split))
_PARKED_WORDS = -(-(_SPLIT_WORDS + STATE_WORDS) // 4) * 4
_WARP_BYTES = WARP_THREADS * WORD_BYTES  # one register of every lane
_WHOLE_BLOCK = 0  # the barrier of `sync_threads`

Fragments = Callable[[int, int], list[Word]]  # of B, by step and by 16 columns


class Barrier(barriers.NamedBarriers):
    """The warps that share 16 rows have stored their partial scores."""

    SCORES_0 = auto()
    SCORES_1 = auto()
    SCORES_2 = auto()
    SCORES_3 = auto()


@dataclass(frozen=True, kw_only=True)
class Tiling:
    row_warps: int  # with 16 rows each
    column_warps: int  # that share those rows
    tile_keys: int
    stages: int
    shared_q_words: int  # an even number, that each thread keeps in shared memory to spare registers
    blocks_per_sm: int


@dataclass(frozen=True)
class Tile:
    """A step's keys."""

    stage: Int32
    at: SharedAddress
    free_stage: Int32  # where the next load may go
    rKeys: cute.Tensor | None = None  # for a kernel that keeps them between its two products
    fp8: cutlass.Constexpr = None  # and their format


def _until(keys: Keys, stop: Int32) -> Keys:
    """One register bounds both a dense request's loop and its look-ups."""
    return replace(keys.pinned(), length=stop) if isinstance(keys, PagedKeys) else keys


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
        self.panels, self.keys = head_dim // PANEL_COLUMNS, tiling.tile_keys
        self.panel_bytes = tiling.tile_keys * PANEL_ROW_BYTES
        self.tile_rows, self.warps = MMA_ROWS * tiling.row_warps, tiling.row_warps * tiling.column_warps
        self.threads = self.warps * WARP_THREADS
        self.passes = (self.keys << _ROW_LANES_LOG2) // self.threads  # in which the block loads a tile
        self.tiles_ahead = tiling.stages - (fp8 is None)
        self.valid_tiles = 2 * tiling.stages  # whose keys' validity is kept, a byte each
        self.stage_bytes = self.keys * (
            fp8.staged_bytes + fp8.trailer_bytes
            if fp8
            else -(-self.row_bytes // PANEL_ROW_BYTES) * PANEL_ROW_BYTES
        )
        self.smem = memory.SharedStorage(
            widened=self.panels * self.panel_bytes if fp8 and widens_tiles else 0,
            ring=tiling.stages * self.stage_bytes,
            scores=self.warps * MMA_ROWS * self.keys * WORD_BYTES,
            queries=self.threads * WORD_BYTES * tiling.shared_q_words,
            parked=_PARKED_WORDS * WORD_BYTES,
            valid=self.valid_tiles * self.keys,
        )
        self.shared_bytes = self.smem.bytes
        assert self.passes and BLOCK % (tiling.stages * self.keys) == 0

    @cute.jit
    def launch(self, source: Source, queries: Queries, results: Results, stream: CUstream) -> None:
        self.kernel(source, queries, results).launch(
            grid=queries.grid(self.tile_rows, results.division.parts.value),
            block=(self.threads, 1, 1),
            smem=self.smem.bytes,
            min_blocks_per_mp=self.tiling.blocks_per_sm,
            preferred_smem_carveout=100,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, source: Source, queries: Queries, results: Results) -> None:
        scheduler = Scheduler.start(source, results.division)
        results.record_cut(None, source.dense)
        while scheduler.has_more():
            split = scheduler.take(source)
            results.record_cut(split, source.dense)
            scheduler.prefetch_next(source, self._thread_afresh())
            # What the main loop has no use for waits in shared memory, since registers are short.
            words = [*vars(split).values(), *ptx.read(scheduler.state)]
            words += [Int32(0)] * (_PARKED_WORDS - len(words))
            memory.store(self.smem["parked"], words, when=thread_index() == 0)
            cute.arch.sync_threads()
            split = Split(*(ptx.uniform(x) for x in self._parked()[:_SPLIT_WORDS]))
            result = self.attend(split, source, queries, results)
            words = self._parked()
            ptx.write(scheduler.state, words[_SPLIT_WORDS:][:STATE_WORDS])
            self._store(*result, Split(*words[:_SPLIT_WORDS]), source, queries, results)
            cute.arch.sync_threads()
        barriers.launch_dependents(self.pdl)

    def _thread_afresh(self) -> Int32:
        """What follows from it is not kept through the main loop, which with quantised keys has no room."""
        return (
            thread_index()
            if self.tiling.row_warps > 1 and not self.fp8
            else ptx.shuffle(thread_index(), cute.arch.lane_idx())
        )

    def _parked(self) -> list[Int32]:
        offsets = range(0, _PARKED_WORDS * WORD_BYTES, VECTOR_BYTES)
        return [x for i in offsets for x in memory.load(self.smem["parked"] + i, 4)]

    def _warp(self) -> tuple[Int32, Int32]:
        """Which 16 rows this warp has, and which share of their columns."""
        warp, count = ptx.uniform(warp_index()), self.tiling.column_warps
        return warp >> count.bit_length() - 1, warp & (count - 1)

    def _rows(self, queries: Queries, request: Int32) -> list[Row]:
        first_row = queries.first_row(self.tile_rows) + MMA_ROWS * self._warp()[0]
        return [queries.row(request, queries.kv_head, row) for row in fragments.thread_rows(first_row)]

    @cute.jit
    def attend(
        self, split: Split, source: Source, queries: Queries, results: Results
    ) -> tuple[cute.Tensor, Softmax, cute.Tensor]:
        """A split's output, its softmax and its largest scores."""
        keys: Keys = source.keys(split.request, queries.kv_head)
        if cutlass.const_expr(not source.dense):
            surveyors = Surveyors(self.warps, WORD_BITS // self.warps, _WHOLE_BLOCK, self.smem["scores"])
            keys, split = surveyors.skip_empty(keys, split)
        start, stop = pin(split.first * BLOCK), pin(cutlass.min(split.stop * BLOCK, keys.length))
        keys = _until(keys, stop)

        # Prologue: `tiles_ahead` tiles are on their way at any time, and the next one has been looked up.
        ahead, policy = self.tiles_ahead * self.keys, self._policy(source)
        entries = [self._look_up(keys, start + i, stop) for i in range(0, ahead + 1, self.keys)]
        for i in cutlass.range_constexpr(self.tiles_ahead):
            self._load(i, keys, start + i * self.keys, entries[i], policy)
        following, (row_warp, share) = entries[-1], self._warp()
        q = self._keep_queries(self._load_queries(queries, split.request, share))
        scale = ptx.uniform(source.scales(split.request)[0])
        softmax, rTop = Softmax.start(), ptx.registers(2, Float32, -ptx.INF)
        rS = ptx.registers(self.keys // 2, Float32)
        rO = self._zeros(VALUE_DIM // 2 // self.tiling.column_warps)

        for counter in cutlass.range(start, stop, self.keys, unroll=1):
            # Hidden from the compiler, which would keep each sum with the position as a counter of its own.
            position = ptx.pure("mov.b32 $0, $1;", Int32, counter)
            # S = Q K^T, summed over the warps that share these rows. Another tile's loads start meanwhile.
            tile = self._next_tile(keys, position)
            refill = partial(self._load, tile.free_stage, keys, position + ahead, following, policy)
            self._scores(rS, q, tile, row_warp, share, refill)
            following = self._look_up(keys, position + ahead + self.keys, stop)
            pending = self._mask(rS, scale, keys, position, source, queries)
            results.track_max_logit(rTop, rS, pending)

            # P = exp2(S - row_max), and O += P V for this warp's columns.
            softmax.step(rS, pending, rO)
            self._add_values(rO, rS, tile, share, refill)
        cute.arch.cp_async_wait_group(0)
        if cutlass.const_expr(self.direct):
            Fp8Tiles.put_in_order(rO)
        return rO, softmax, rTop

    def _zeros(self, count: int) -> cute.Tensor:
        """After a vector of zeros, SM100's compiler keeps pairs, and copies them at every step.

        Written one by one, though, they make the larger tiles spill.
        """
        if self.tiling.row_warps > 1:
            return ptx.registers(count, Float32, 0.0)
        ptx.write(rO := ptx.registers(count, Float32), [Float32(0)] * count)
        return rO

    def _policy(self, source: Source) -> Int64 | None:
        """Only the smallest tile is quick enough for the traffic of L2 to matter."""
        if isinstance(source, Paged) or self.tiling.row_warps > 1:
            return None
        return memory.l2_policy(streams=source.streams & (cute.arch.grid_dim()[0] == 1))

    def _add_values(
        self, rO: cute.Tensor, rP: cute.Tensor, tile: Tile, share: Int32, refill: Callable[[], None]
    ) -> None:
        """Either this or `_scores` calls `refill`."""
        mma.add_values(rO, rP, 2, self._values(tile, share), self.dtype)

    def _values(self, tile: Tile, share: Int32) -> Fragments:
        at = tile.at + share * (
            self.row_bytes // PANEL_ROW_BYTES // self.tiling.column_warps * self.panel_bytes
        )
        if self.direct:
            return Fp8Tiles(native=True).values(at, self.panel_bytes)
        return partial(mma.load_values, at, self.panel_bytes)

    def _tile_rows(self) -> list[Int32]:
        """The keys of a tile that this thread helps to load."""
        return [
            (thread_index() >> _ROW_LANES_LOG2) + i * self.keys // self.passes for i in range(self.passes)
        ]

    def _look_up(self, keys: Keys, position: Int32, stop: Int32) -> list[Int32]:
        return [keys.entry(position, position < stop, row) for row in self._tile_rows()]

    def _staged(self, stage: Index, row: Int32) -> StagedToken:
        assert self.fp8
        at, size = self.smem["ring"] + stage * self.stage_bytes, self.fp8.staged_bytes
        return StagedToken(
            head=at + row * _HEAD_BYTES,
            tail=at + self.keys * _HEAD_BYTES + row * (size - _HEAD_BYTES),
            trailer=at + self.keys * size + row * self.fp8.trailer_bytes,
        )

    def _stage(self, fp8: Fp8, token: Token, to: StagedToken) -> None:
        fp8.stage(token, to, fp8.alignment)

    def _validity(self, position: Int32) -> SharedAddress:
        return self.smem["valid"] + (position & (self.valid_tiles * self.keys - 1))

    def _load(
        self, stage: Index, keys: Keys, position: Int32, entries: list[Int32], policy: Int64 | None
    ) -> None:
        for row, entry in zip(self._tile_rows(), entries, strict=True):
            token = replace(keys.token(position, entry, row), policy=policy)
            if self.fp8:
                self._stage(self.fp8.at(keys, position), token, self._staged(stage, row))
            else:
                tile = self.smem["ring"] + stage * self.stage_bytes
                memory.copy_row(
                    tile, row, self.panel_bytes, token.data, token.valid, self.row_bytes, policy=policy
                )
            leads = (thread_index() & (WARP_THREADS - 1)) == 0
            memory.store(self._validity(position) + row, [ptx.ballot(token.valid)], when=leads)
        cute.arch.cp_async_commit_group()

    def _wait_for_stage(self, position: Int32) -> Int32:
        stage = (position >> self.keys.bit_length() - 1) & (self.tiling.stages - 1)
        cute.arch.cp_async_wait_group(self.tiles_ahead - 1)
        cute.arch.sync_threads()
        return stage

    def _next_tile(self, keys: Keys, position: Int32) -> Tile:
        stage = self._wait_for_stage(position)
        if not self.fp8:
            return Tile(stage, self.smem["ring"] + stage * self.stage_bytes, free_stage=stage ^ 1)
        panels = [self.smem["widened"] + i * self.panel_bytes for i in range(self.panels)]
        fp8 = self.fp8.at(keys, position)
        for row in self._tile_rows():
            words = fp8.fetch(self._staged(stage, row))
            fp8.store_plain(words, panels, row)
            fp8.expand(words, panels, row)
        cute.arch.sync_threads()
        return Tile(stage, panels[0], free_stage=stage)

    def _steps(self) -> list[int]:
        """The steps of 16 columns that the first warp of a row scores; the others' follow in each panel."""
        mine = PANEL_STEPS // self.tiling.column_warps
        return [PANEL_STEPS * panel + i for panel in range(self.panels) for i in range(mine)]

    def _load_queries(self, queries: Queries, request: Int32, share: Int32) -> list[list[Word]]:
        """An A fragment for each of this warp's steps."""
        column = share * (PANEL_COLUMNS // self.tiling.column_warps) + fragments.lane_column()

        def pair(row: Row, offset: int) -> Word:
            if self.direct:  # a lane has four adjacent columns
                at = queries.address(row) + Int64(column + fragments.lane_column()) + (offset & -16)
                return to_fp16(memory.load(at, when=row.inside)[0])[offset // 8 % 2]
            if not (self.fp8 and self.fp8_queries):
                return memory.load(queries.address(row) + Int64(column * 2) + offset * 2, when=row.inside)[0]
            (word,) = memory.load(queries.address(row) + Int64(column & -4) + offset, when=row.inside)
            return self.fp8.widen(word, column & 2)

        rows = self._rows(queries, request)
        return [[pair(row, 16 * step + half) for half in (0, 8) for row in rows] for step in self._steps()]

    def _keep_queries(self, q: list[list[Word]]) -> list[list[Word]]:
        for step in range(len(q)):
            at, count = self._shared_q(step)
            memory.store(at, q[step][:count])
        return q

    def _query(self, q: list[list[Word]], step: int) -> list[Word]:
        at, shared = self._shared_q(step)
        return (memory.load(at, shared) if shared else []) + q[step][shared:]

    def _shared_q(self, step: int) -> tuple[SharedAddress, int]:
        """Where this thread keeps the first words of a step's fragment, and how many."""
        count = min(max(self.tiling.shared_q_words - 4 * step, 0), 4)
        at = self.smem["queries"] + step * self.threads * VECTOR_BYTES
        return at + thread_index() * count * WORD_BYTES, count

    def _scores(
        self,
        rS: cute.Tensor,
        q: list[list[Word]],
        tile: Tile,
        row_warp: Int32,
        share: Int32,
        refill: Callable[[], None],
    ) -> None:
        steps, count = self._steps(), self.tiling.column_warps
        queries = partial(self._query, q)

        @cache
        def codes(i: int) -> list[Word]:
            chunk = memory.swizzled(cute.arch.lane_idx(), i % 2 * 4 + share)
            return memory.load_matrices(tile.at + chunk + i // 2 * self.panel_bytes)

        def keys(i: int, n: int) -> list[Word]:
            if self.direct:
                return [x for word in codes(i)[2 * n :][:2] for x in to_fp16(word)]
            return mma.load_keys(tile.at, self.panel_bytes, steps[i], n, share * (PANEL_STEPS // count))

        acc = mma.product([Float32(0)] * cute.size(rS), queries, keys, len(steps), self.dtype, refill)
        self._sum_scores(rS, acc, row_warp, share)

    def _sum_scores(self, rS: cute.Tensor, acc: list[Float32], row_warp: Int32, share: Int32) -> None:
        lane, count = thread_index() & (WARP_THREADS - 1), self.tiling.column_warps
        size = len(acc) * _WARP_BYTES
        at = self.smem["scores"] + row_warp * count * size + lane * VECTOR_BYTES
        for i in range(0, len(acc), 4):
            memory.store(at + share * size + i * _WARP_BYTES, acc[i : i + 4])
        barriers.sync_named(Barrier.SCORES_0 + row_warp, WARP_THREADS * count)
        # As a tree, the sum has the same bits in every warp, or they would disagree on the softmax.
        for i in range(0, len(acc), 4):
            others = [
                memory.load(at + (share ^ x) * size + i * _WARP_BYTES, 4, Float32) for x in range(1, count)
            ]
            terms = [acc[i : i + 4], *others]
            ptx.write(rS, [ptx.fsum(*column) for column in zip(*terms, strict=True)], i)

    @cute.jit
    def _mask(
        self,
        rS: cute.Tensor,
        scale: Float32,
        keys: Keys,
        position: Int32,
        source: Source,
        queries: Queries,
    ) -> Float32:
        key = thread_index() & (self.keys - 1)
        valid = ptx.ballot(memory.load(self._validity(position) + (key & -4))[0] >> (key & 3) * 8 & 1 != 0)
        if (valid != -1) | keys.hides_any(position, position + self.keys) | (scale < 0.0):
            scale = mask.apply(rS, scale, mask.in_bits(self._live_bits(valid, position, source, queries)))
        return scale

    def _live_bits(
        self, valid: Int32, position: Int32, source: Source, queries: Queries
    ) -> list[list[Int32]]:
        """Of this thread's two rows. Looking the request up afresh spares the main loop registers."""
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
        source: Source,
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
                ptx.write(rOut, ptx.pack_results(fragments.scaled(values, factors), self.out_dtype))
            else:
                ptx.write(rOut, results.pack_partial(values, factors, targets, share * groups + i))
            for half in cutlass.range_constexpr(2):
                at = results.row_address(targets[half], split.is_whole()) + Int64(
                    (share * groups + i) * GROUP_BYTES
                )
                self._store_group(ptx.read(rOut)[half::2], at, rows[half].inside)
        if share == 0:
            results.store_max_logit(rows, rTop, split)

    def _store_group(self, words: list[Word], at: GlobalAddress, inside: Boolean) -> None:
        epilogue.store_packed(words, at, when=inside)


def decode(dtype: str, pdl: bool, native_fp8: bool, **tiling: int) -> Build:
    fp8 = Fp8(native=native_fp8) if dtype == "fp8" else None
    return launch.decode(AttentionSm80(dtype, DENSE_DIM, fp8, Tiling(**tiling), pdl), dtype, pdl)


def sparse_decode(kv_format: str, pdl: bool, **tiling: int) -> Build:
    fp8 = SPARSE_FORMATS[kv_format]()
    return launch.sparse_decode(AttentionSm80("bf16", fp8.head_dim, fp8, Tiling(**tiling), pdl), fp8, pdl)


def sparse_prefill(head_dim: int, pdl: bool, **tiling: int) -> Build:
    attention = AttentionSm80("bf16", head_dim, None, Tiling(**tiling), pdl)
    return launch.sparse_prefill(attention, head_dim, pdl)
