"""MLA on mma.sync and cp.async, for every GPU from SM80 on: 16 query rows and 16 keys a step.

Each of a block's four warps keeps a quarter of Q's columns in registers and scores the keys on those.
The partial scores meet in shared memory; every warp then runs the same softmax and accumulates 128
columns of the output. All threads load: five stages by cp.async (95 KiB), or for FP8 two stages, with
the next tile waiting in registers and later ones prefetched into L2.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from ..common import epilogue, memory, mma, ptx
from ..common.softmax import Softmax, column_of, row_of, row_values
from .formats import Fp8, widen
from .rows import GROUP, Queries, Results, Row, pack_scaled
from .schedule import BLOCK, Balanced, Piece
from .sources import PagedKeys

ROWS = 16
_KEYS = 16
_THREADS = 128
_PANEL_BYTES = _KEYS * 128
_EXCHANGE_BYTES = _THREADS * 8 * 4


class Portable:
    def __init__(self, dtype: str, width: int, layout: Fp8 | None, schedule: Any, early: bool) -> None:
        self.fp8_queries = dtype == "fp8"
        self.dtype = "bf16" if self.fp8_queries else dtype
        self.panels = width // 64
        self.layout = layout
        self.schedule = schedule
        self.early = early
        self.stages = 2 if layout else 5
        self.tile_bytes = self.panels * _PANEL_BYTES
        self.exchange = self.stages * self.tile_bytes
        self.biases = self.exchange + _EXCHANGE_BYTES
        self.bytes = self.biases + self.stages * _KEYS * 4
        assert self.bytes <= 99 * 1024

    @cute.jit
    def launch(self, source: Any, queries: Queries, results: Results, parts: Int32, stream: CUstream) -> None:
        self.kernel(source, queries, results).launch(
            grid=queries.grid(ROWS, parts),
            block=(_THREADS, 1, 1),
            smem=self.bytes,
            min_blocks_per_mp=2,
            preferred_smem_carveout=50 if self.layout else 100,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, source: Any, queries: Queries, results: Results) -> None:
        schedule = self.schedule.start(source, queries.requests, results.parts)
        if cutlass.const_expr(self.schedule is Balanced):
            results.record_cut(None)
        while schedule.has_more():
            piece = schedule.take(source)
            if cutlass.const_expr(self.schedule is Balanced):
                results.record_cut(piece)
            self.attend(piece, source, queries, results)
            cute.arch.sync_threads()
        memory.admit_next_kernel(self.early)

    @cute.jit
    def attend(self, piece: Piece, source: Any, queries: Queries, results: Results) -> None:
        thread, lane = cute.arch.thread_idx()[0], cute.arch.lane_idx()
        warp = thread >> 5
        kv_head, first_row = queries.tile(ROWS)
        keys = source.keys(piece.request, kv_head)
        start, stop = piece.first * BLOCK, cutlass.min(piece.stop * BLOCK, keys.length)

        # `lead` tiles are on their way at any time, and the entry of the next one has been read.
        lead = self.stages - 1
        entries = [_entry(keys, start + i * _KEYS, stop) for i in range(lead + 1)]
        rWords = ptx.registers(self.layout.words + 1 if self.layout else 1, Int32)
        for i in cutlass.range_constexpr(lead):
            self._start_tile(rWords, i, keys, start + i * _KEYS, entries[i])
        entry = entries[lead]

        rows = [queries.row(piece.request, kv_head, first_row + (lane >> 2) + 8 * half) for half in (0, 1)]
        q = self._load_queries(queries, rows, warp)
        limits = _limits(keys, rows)
        scale, out_scale = source.scales(piece.request)
        softmax, rTop = Softmax.start(), ptx.registers(2, Float32, -ptx.INF)
        rS, rP = ptx.registers(8, Float32), ptx.registers(4, Int32)
        rO = ptx.registers(GROUP // 2, Float32, 0.0)

        stage = Int32(0)
        for position in cutlass.range(start, stop, _KEYS, unroll=1):
            tile = memory.shared_base() + stage * self.tile_bytes
            self._finish_tile(rWords, stage)
            cute.arch.sync_threads()
            self._start_tile(
                rWords, ptx.select(stage == 0, lead, stage - 1), keys, position + lead * _KEYS, entry
            )
            entry = _entry(keys, position + (lead + 1) * _KEYS, stop)
            far = position + BLOCK + (thread >> 1)
            far_entry = (
                keys.entry(far, (far < stop) & ((position & (BLOCK - 1)) == 0)) if self.layout else None
            )

            self._score(rS, q, tile, warp)
            self._mask(rS, scale, stage, position, limits)
            ptx.write(rTop, [ptx.fmax(rTop[half], *row_values(rS, half)) for half in (0, 1)])
            softmax.step(rS, Float32(1), rO)
            ptx.write(rP, ptx.pack(ptx.read(rS), self.dtype))
            mma.values(rO, rP, tile + warp * 2 * _PANEL_BYTES, _PANEL_BYTES, self.dtype)
            stage = ptx.select(stage == lead, 0, stage + 1)
            if (position & (BLOCK - 1)) == 0:
                self._prefetch(keys, far, far_entry)
        memory.wait_copies()

        slot = piece.slot(cute.arch.block_idx()[1])
        writes = (warp == 0) & ((lane & 3) == 0)
        lses = softmax.finish(rO)
        sinks = [results.settle(rows[i], lses[i], piece.is_whole(), slot, writes=writes) for i in (0, 1)]
        factors, targets = (
            [factor * out_scale for factor in sinks],
            [results.target(row, piece) for row in rows],
        )
        rOut = ptx.registers(GROUP // 4, Int32)
        if piece.is_whole():
            ptx.write(rOut, pack_scaled(rO, factors, self.dtype))
        else:
            ptx.write(rOut, results.pack_partial(rO, factors, targets, warp))
        for half in cutlass.range_constexpr(2):
            at = results.row_address(targets[half], piece.is_whole()) + Int64(warp * GROUP * 2)
            epilogue.store_packed(ptx.read(rOut)[half::2], at, when=rows[half].inside)
            if warp == 0:
                results.store_max_logit(rows[half], rTop[half])

    def _start_tile(self, rWords: cute.Tensor, stage: Any, keys: Any, position: Int32, entry: Int32) -> None:
        row = cute.arch.thread_idx()[0] >> 3
        token = keys.token(position + row, entry)
        if self.layout:
            ptx.write(rWords, [*self.layout.fetch(token), Int32(token.valid)])
        else:
            tile = memory.shared_base() + stage * self.tile_bytes
            memory.copy_row(tile, row, _PANEL_BYTES, token.data, token.valid, self.panels * 128)
            memory.commit_copies()
            self._note_validity(stage, token.valid)

    def _finish_tile(self, rWords: cute.Tensor, stage: Int32) -> None:
        if self.layout:
            *words, valid = ptx.read(rWords)
            tile = memory.shared_base() + stage * self.tile_bytes
            panels = [tile + i * _PANEL_BYTES for i in range(self.panels)]
            for write in (self.layout.store_plain, self.layout.expand):
                write(words, panels, cute.arch.thread_idx()[0] >> 3)
            self._note_validity(stage, valid != 0)
        else:
            memory.wait_copies(self.stages - 2)

    def _prefetch(self, keys: Any, position: Int32, entry: Int32) -> None:
        if self.layout:
            self.layout.prefetch(keys.token(position, entry), cute.arch.thread_idx()[0] & 1)

    def _bias(self, stage: Any, key: Int32) -> Int32:
        return memory.shared_base() + self.biases + (stage * _KEYS + key) * 4

    def _note_validity(self, stage: Any, valid: Any) -> None:
        thread = cute.arch.thread_idx()[0]
        memory.store(
            self._bias(stage, thread >> 3), [ptx.select(valid, 0.0, -ptx.INF)], when=(thread & 7) == 0
        )

    def _load_queries(self, queries: Queries, rows: list[Row], warp: Int32) -> list[list[Int32]]:
        """A fragments of the `warp`-th 16 columns of each panel."""
        column = warp * 16 + (cute.arch.lane_idx() & 3) * 2

        def pair(row: Row, offset: int) -> Int32:
            if not self.fp8_queries:
                return memory.load(queries.address(row) + Int64(column * 2) + offset * 2, when=row.inside)[0]
            (word,) = memory.load(queries.address(row) + Int64(column & -4) + offset, when=row.inside)
            return widen(word >> (column & 2) * 8)

        return [
            [pair(row, 64 * panel + half) for half in (0, 8) for row in rows] for panel in range(self.panels)
        ]

    def _score(self, rS: cute.Tensor, q: list[list[Int32]], tile: Int32, warp: Int32) -> None:
        lane = cute.arch.lane_idx()
        at = tile + memory.swizzled((lane & 7) + (lane >> 4 << 3), warp * 2 + ((lane >> 3) & 1))
        halves = [[Float32(0)] * 4] * 2
        for panel, a in enumerate(q):
            b = memory.load_matrices(at + panel * _PANEL_BYTES)
            halves = [mma.mma(acc, a, b[2 * i : 2 * i + 2], self.dtype) for i, acc in enumerate(halves)]
        exchange = memory.shared_base() + self.exchange + lane * 16
        for i, acc in enumerate(halves):
            memory.store(exchange + (warp * 2 + i) * 512, acc)
        cute.arch.sync_threads()
        for i in (0, 1):
            shares = [memory.load(exchange + (other * 2 + i) * 512, 4, Float32) for other in range(4)]
            ptx.write(rS, [ptx.fsum(*column) for column in zip(*shares, strict=True)], 4 * i)

    def _mask(
        self, rS: cute.Tensor, scale: Float32, stage: Int32, position: Int32, limits: list[Int32]
    ) -> None:
        shift = (cute.arch.lane_idx() & 3) * 2
        biases = [memory.load(self._bias(stage, shift + key), 2, Float32) for key in (0, 8)]
        for i, score in enumerate(ptx.read(rS)):
            rS[i] = ptx.fma(score, scale, biases[i // 4][i % 2])
            if limits:
                rS[i] = ptx.select(position + shift + column_of(i) < limits[row_of(i)], rS[i], -ptx.INF)


def _entry(keys: Any, position: Int32, stop: Int32) -> Int32:
    """This thread's entry in the tile at `position`."""
    return keys.entry(position + (cute.arch.thread_idx()[0] >> 3), position < stop)


def _limits(keys: Any, rows: list[Row]) -> list[Int32]:
    return [keys.limit(row) for row in rows] if isinstance(keys, PagedKeys) else []
