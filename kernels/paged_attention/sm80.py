"""Paged attention on mma.sync and cp.async, for every GPU from SM80 on. `attention.sm80` is the main loop.

Blocks are persistent. For prefill, its warps each own rows and share the keys; for decode, they share 16
or 32 rows and each takes some of the keys. A kernel that `folds` has both loops, and takes the decode's for
a tile of up to 16 rows. All threads gather; pages are looked up two tiles ahead of that.
The output fills the registers, so what is known of the item waits in shared memory.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from ..attention import folding, fp8, paging
from ..attention.sm80 import Mainloop, Tiling
from ..attention.softmax import RowSoftmax, Softmax
from ..common import memory, ptx
from ..common.hardware import MMA_ROWS, WARP_THREADS, thread_index, warp_index
from ..common.parking import Parked, size_of
from ..common.typing import Condition
from . import launch, scheduler
from .heads import Heads
from .keys import Keys, Run
from .results import Results
from .scores import Scores, WarpScores
from .tickets import Tickets
from .work import Batch, Work, copy_queries

_STEP, _AHEAD, _PAGE = range(3)
_STREAMING_ROWS = 64  # of a tile; larger ones are for prefill, whose keys many items read
_STATE_BYTES = 2 * size_of(Run) + size_of(Work)


def _parked_run(mainloop: Mainloop, is_cached: Condition) -> Parked:
    return Parked(Run, mainloop.ring.storage["state"] + ptx.select(is_cached, 0, size_of(Run)))


@dataclass(frozen=True)
class Tiles:
    """The source of one item's keys."""

    mainloop: cutlass.Constexpr
    batch: Batch
    keys: Keys
    policy: Int64 | None  # of L2
    tiles: Int32
    work: Parked
    state: cute.Tensor  # the step's tile, this lane's position in the tile to locate next, and its page
    at: cute.Tensor  # this lane's addresses in the tile of the loads: of its key, and of its values
    next_at: cute.Tensor
    scores: WarpScores | None = None  # which the first loads do not wait for

    def start(self, work: Work) -> None:
        position = work.tile_start(self.batch, work.first) + paging.lookup_row(*self._tile_shape())
        ptx.write(self.state, [work.first, position, self.keys.page(self._run(position), position)])

    def _halves(self) -> bool:
        """Whether half a warp is enough for its rows. The upper lanes then locate the values."""
        return bool(2 * self.mainloop.tile_keys <= self.mainloop.threads)

    def _tile_shape(self) -> tuple[int, int]:
        return self.mainloop.tile_keys, self.mainloop.threads // WARP_THREADS

    def _run(self, position: Int32) -> Run:
        is_cached = self.batch.heads.fp8 or position < _parked_run(self.mainloop, True).get().stop
        return _parked_run(self.mainloop, is_cached).get()

    def load_queries(self, sQ: Int32, full: Int32) -> None:
        copy_queries(sQ, self.batch, self.work.get(), self.mainloop.threads)

    def take_queries(self, sQ: Int32, as_they_are: Callable[[], list[Int32]]) -> list[Int32]:
        heads, mainloop = self.batch.heads, self.mainloop
        if not heads.fp8:
            return as_they_are()
        assert self.scores is not None
        steps, factors = fp8.load_queries(sQ, mainloop.q_panel_bytes, heads.width, heads.dtype)
        self.scores.descale(factors, mainloop.tiles.gain)
        if mainloop.tiling.shared_q_panels:  # these go back, once all warps that share them have read them
            cute.arch.sync_threads()
            writes = mainloop.warp_origin()[1] == 0
            for step in range(mainloop.register_steps, len(steps)):
                fp8.store_queries(steps[step], sQ, mainloop.q_panel_bytes, step, when=writes)
        return [word for words in steps[: mainloop.register_steps] for word in words]

    def look_ahead(self) -> None:
        _, position, page = ptx.read(self.state)
        run, kinds = self._run(position), [cute.arch.lane_idx() >= 16] if self._halves() else [False, True]
        ptx.write(self.next_at, [self.keys.address(run, position, page, values) for values in kinds])
        position += self.mainloop.tile_keys
        ptx.write(self.state, [position, self.keys.page(self._run(position), position)], _AHEAD)

    def advance_loads(self) -> None:
        ptx.write(self.at, ptx.read(self.next_at))

    def load(self, to: Int32, values: bool, full: Int32) -> None:
        at, lane = (self.at[0], 16 * values) if self._halves() else (self.at[int(values)], 0)
        row_format = *self.keys.row_format(self.batch.heads, values), self.policy
        paging.gather(to, self.mainloop.panel_bytes, at, *self._tile_shape(), *row_format, first_lane=lane)

    def steps(self) -> Int32:
        return self.tiles

    def mask(self, rS: cute.Tensor, first_key: Int32, rows: int) -> Float32:
        assert self.scores is not None
        return self.scores.finish(rS, self.state[_STEP], rows)

    def advance_step(self) -> None:
        self.state[_STEP] += 1


def _folded(tiling: Tiling) -> Tiling:
    """The same threads and tiles of keys, for one warp's rows."""
    warps, warp_keys = tiling.row_warps * tiling.key_warps, tiling.warp_keys // tiling.row_warps
    return replace(tiling, warp_rows=MMA_ROWS, row_warps=1, warp_keys=warp_keys, key_warps=warps)


class AttentionSm80:
    widens_tiles = False

    def __init__(self, heads: Heads, tiling: Tiling, pdl: bool, folds: bool = False) -> None:
        assert tiling.warp_rows == 16 or not heads.fp8
        tiles = fp8.Fp8Tiles(heads.native_fp8) if heads.fp8 else None
        threads = WARP_THREADS * tiling.row_warps * tiling.key_warps
        mainloop = partial(
            Mainloop,
            heads.product_dtype,
            heads.width,
            columns=heads.columns,
            tiles=tiles,
            state_bytes=_STATE_BYTES + scheduler.shared_bytes(threads),
            softmax=RowSoftmax if heads.invariant else Softmax,
        )
        self.mainloop, self.folded = mainloop(tiling), mainloop(_folded(tiling)) if folds else None
        assert not self.folded or self.folded.ring.storage.offsets == self.mainloop.ring.storage.offsets
        self.output_format = (tiles.gain, tiles.store_row) if tiles else ()
        self.heads, self.pdl, self.shared_bytes = heads, pdl, self.mainloop.ring.storage.bytes
        self.tile_rows, self.tile_keys = self.mainloop.tile_rows, self.mainloop.tile_keys

    @cute.jit
    def launch(
        self, batch: Batch, keys: Keys, scores: Scores, results: Results, blocks: Int32, stream: CUstream
    ) -> None:
        self.kernel(batch, keys, scores, results).launch(
            grid=(blocks, 1, 1), use_pdl=self.pdl, stream=stream, **self.mainloop.launch_options()
        )

    @cute.kernel
    def kernel(self, batch: Batch, keys: Keys, scores: Scores, results: Results) -> None:
        tickets = self._tickets(batch)
        batch.scheduler.start(tickets, self.mainloop.threads, self.pdl)
        cute.arch.sync_threads()
        number = tickets.number()
        while number >= 0:
            self._attend(batch, keys, scores, results, batch.work(tickets, number))
            if self._takes_tickets():
                tickets.advance()
            cute.arch.sync_threads()
            number = tickets.number()
        if self._takes_tickets():
            tickets.check_in()

    def _tickets(self, batch: Batch) -> Tickets:
        return batch.tickets(self.mainloop.ring.storage["state"] + _STATE_BYTES)

    def _takes_tickets(self) -> Boolean:
        """The last warp does, which is the likeliest to have no results to store."""
        return ptx.uniform(warp_index()) == self.mainloop.threads // WARP_THREADS - 1

    @cute.jit
    def _attend(self, batch: Batch, keys: Keys, scores: Scores, results: Results, work: Work) -> None:
        parked = self._park(batch, keys, work)
        if cutlass.const_expr(not self.folded):
            self._run(self.mainloop, batch, keys, scores, results, work, parked)
        elif work.rows(batch) <= MMA_ROWS:
            self._run(self.folded, replace(batch, tile_rows=MMA_ROWS), keys, scores, results, work, parked)
        else:
            self._run(self.mainloop, batch, keys, scores, results, work, parked)

    @cute.jit
    def _run(
        self,
        mainloop: cutlass.Constexpr,
        batch: Batch,
        keys: Keys,
        scores: Scores,
        results: Results,
        work: Work,
        parked: Parked,
    ) -> None:
        (first_row, first_key), tiling = mainloop.warp_origin(), mainloop.tiling
        part = ((first_row, first_key), (tiling.warp_rows, tiling.warp_keys))
        state = [ptx.registers(3, Int32), *(ptx.registers(2, Int64, 0) for _ in range(2))]
        policy = None
        if cutlass.const_expr(mainloop.tile_rows <= _STREAMING_ROWS):
            policy = memory.l2_policy(streams=work.evicts_first != 0)
        tiles = Tiles(mainloop, batch, keys, policy, work.stop - work.first, parked, *state)
        tiles.start(work)
        mainloop.start_loads(tiles)
        if self._takes_tickets():
            self._tickets(batch).check_in_early()
        tiles = replace(tiles, scores=WarpScores.start(batch, keys, parked, scores, *part))
        rO, softmax = mainloop.start()
        mainloop.add_keys(tiles, rO, softmax)
        rMine, first_column = folding.share_columns(mainloop, rO, softmax)
        results.store(rMine, softmax, batch, parked.get(), first_row, first_column, *self.output_format)

    def _park(self, batch: Batch, keys: Keys, work: Work) -> Parked:
        leads = thread_index() == 0
        for is_cached in (True, False):
            run = keys.run(batch, work, is_cached)
            _parked_run(self.mainloop, is_cached).put(run, when=leads)
        parked = Parked(Work, self.mainloop.ring.storage["state"] + 2 * size_of(Run))
        parked.put(work, when=leads)
        cute.arch.sync_threads()
        return parked


def build(pdl: bool, folds: bool = False, **params: Any) -> tuple[Any, tuple[Any, ...]]:
    """`params` are those of `Tiling` and of `Heads`."""
    tiling = Tiling(*(params.pop(field.name) for field in fields(Tiling)))
    heads, of_new_keys = Heads(**params), None
    if heads.has_second_pass:
        halved = "warp_keys" if tiling.warp_keys > MMA_ROWS else "key_warps"  # for tiles of the same bytes
        same_bytes = replace(tiling, **{halved: getattr(tiling, halved) // 2})
        of_new_keys = AttentionSm80(heads.of_new_keys(), same_bytes, pdl)
    return launch.build(AttentionSm80(heads, tiling, pdl, folds), of_new_keys, pdl)
