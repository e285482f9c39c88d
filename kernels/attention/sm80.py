"""The mma.sync main loop of Sol-Attn and paged attention, which differ only in their `Source` of keys.

A warp owns 16 or 32 query rows and `warp_keys` of each tile's keys. Warps that share rows add up
their results at the end: see `folding`. With 32 rows, each fragment of K and V feeds twice the products,
which takes shared memory off the critical path, and the output alone fills half of the registers.

There is no producer warp, which would take registers from the others: all threads load, by cp.async, or
one does by TMA. K and V tiles take the stages of one ring in turn. A sync of the block shows that the stages
before it are free, and that cp.async has filled the next. One sync a step is enough under TMA, and with an
even number of stages from four on. Q stays in registers, except for its last `shared_q_panels`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common import barriers, memory, ptx
from ..common.pipeline import PipelineState, Ring
from ..mma import sm80 as mma
from .softmax import Softmax

KEYS, VALUES = 0, 1  # tiles are numbered in the order of their use: the first step's, and so on


@runtime_checkable  # the DSL checks a function's arguments against their annotations
class Source(Protocol):
    """The queries and keys of one block. Its loads run ahead of its steps. `full` is for TMA to complete."""

    def load_queries(self, sQ: Int32, full: Int32) -> None:
        """Start loading Q."""

    def take_queries(self, sQ: Int32, as_they_are: Callable[[], list[Int32]]) -> list[Int32]:
        """Q has arrived, and this warp's rows start at `sQ`. Returns the fragments that stay in registers."""

    def look_ahead(self) -> None:
        """Start finding the tile after that of the loads. There is one call before each `advance_loads`."""

    def advance_loads(self) -> None:
        """Point the loads at the next tile of keys, or at the first."""

    def load(self, to: Int32, values: bool, full: Int32) -> None:
        """Start loading that tile's keys or its values. Past the last tile, it loads zeros or nothing."""

    def steps(self) -> Int32:
        """How many tiles of keys there are."""

    def mask(self, rS: cute.Tensor, first_key: Int32, rows: int) -> Float32:
        """Mask a warp's scores of this step, and return the scale, not negative, that they still need."""

    def advance_step(self) -> None: ...


@dataclass(frozen=True)
class Tiling:
    warp_rows: int
    row_warps: int
    warp_keys: int
    key_warps: int
    stages: int
    shared_q_panels: int
    blocks_per_sm: int


class HalfTiles:
    """The B fragments of tiles of 16-bit values, by step and by 16 columns of the product."""

    element_bytes = 2

    def keys(self, tile: Int32, panel_bytes: int) -> Callable[[int, int], list[Int32]]:
        return partial(mma.load_keys, tile, panel_bytes)

    def values(self, tile: Int32, panel_bytes: int) -> Callable[[int, int], list[Int32]]:
        return partial(mma.load_values, tile, panel_bytes)


class Mainloop:
    """Keys have `head_dim` columns, and values as many or fewer `columns`. `tiles` reads their format."""

    def __init__(
        self,
        dtype: str,
        head_dim: int,
        tiling: Tiling,
        *,
        tma: bool = False,
        columns: int = 0,
        tiles: Any = None,
        state_bytes: int = 0,
        softmax: type[Softmax] = Softmax,
    ) -> None:
        self.dtype, self.head_dim, self.tiling, self.tma = dtype, head_dim, tiling, tma
        self.columns, self.tiles = columns or head_dim, tiles or HalfTiles()
        self.softmax = softmax
        self.tile_rows = tiling.warp_rows * tiling.row_warps
        self.tile_keys = tiling.warp_keys * tiling.key_warps
        self.threads = 32 * tiling.row_warps * tiling.key_warps
        self.rows = tiling.warp_rows // 8  # of a thread
        # Which tiles of a step have a sync before them, and how far the first loads run ahead.
        odd = tiling.stages % 2
        self.syncs_before = (
            (VALUES,) if tma and odd else (KEYS, VALUES) if odd or tiling.stages == 2 else (KEYS,)
        )
        self.tiles_per_sync = 2 // len(self.syncs_before)
        self.tiles_ahead = self.syncs_before[0] + tiling.stages - self.tiles_per_sync

        # Q lies across the end of the ring: the panels that move to registers borrow its last stages.
        self.panel_bytes, self.q_panel_bytes = self.tile_keys * 128, self.tile_rows * 128
        stage_bytes = -(-head_dim * self.tiles.element_bytes // 128) * self.panel_bytes
        register_panels = -(-head_dim // 64) - tiling.shared_q_panels
        self.register_steps = min(head_dim // 16, 4 * register_panels)
        self.q_offset = tiling.stages * stage_bytes - register_panels * self.q_panel_bytes
        self.tiles_beside_q = min(self.tiles_ahead, self.q_offset // stage_bytes)
        storage = memory.SharedStorage(
            ring=tiling.stages * stage_bytes,
            queries=tiling.shared_q_panels * self.q_panel_bytes,
            state=state_bytes,  # the source's
            full=(tiling.stages + 1) * barriers.BARRIER_BYTES * tma,  # the last is Q's
        )
        self.ring = Ring(storage, tiling.stages, stage_bytes)
        self._is_loading = False  # at this point of the trace
        assert self.q_offset >= 0

    def launch_options(self) -> dict[str, Any]:
        return {
            "block": (self.threads, 1, 1),
            "smem": self.ring.storage.bytes,
            "min_blocks_per_mp": self.tiling.blocks_per_sm,
            "preferred_smem_carveout": 100,
        }

    def warp_origin(self) -> tuple[Int32, Int32]:
        """This warp's first row and first key in a tile."""
        warp, tiling = ptx.uniform(cute.arch.thread_idx()[0] >> 5), self.tiling
        first_key = (
            (warp >> tiling.row_warps.bit_length() - 1) * tiling.warp_keys if tiling.key_warps > 1 else 0
        )
        return (warp & (tiling.row_warps - 1)) * tiling.warp_rows, Int32(first_key)

    def start(self) -> tuple[cute.Tensor, Softmax]:
        return ptx.registers(self.rows * self.columns // 4, Float32, 0.0), self.softmax.start(self.rows)

    @cute.jit
    def add_keys(self, source: Source, rO: cute.Tensor, softmax: Softmax) -> None:
        """Attend to all of the source's keys."""
        first_row, first_key = self.warp_origin()
        sQ = self.ring.tile(0) + self.q_offset + first_row * 128
        rQ = self._prologue(source, sQ)
        rS = ptx.registers(self.rows * self.tiling.warp_keys // 4, Float32)
        state = PipelineState.start()

        for _ in cutlass.range(source.steps(), unroll=1):
            # S = Q K^T.
            self._scores(rS, rQ, sQ, source, state, first_key)
            # The wait for V comes before the softmax, so that V's fragments can load during it.
            sV, refill = self._wait(source, state, VALUES)
            refill()
            # P = exp2(S - row_max), and O += P V.
            scale = softmax.update_max(rS, source.mask(rS, first_key, self.rows), rO)
            source.look_ahead()
            softmax.add_sums(softmax.exponentiate(rS, scale))
            mma.add_values(
                rO, rS, self.rows, self.tiles.values(sV + first_key * 128, self.panel_bytes), self.dtype
            )
            source.advance_step()
        cute.arch.cp_async_wait_group(0)

    def _load(self, source: Source, number: int, stage: Any) -> None:
        """Start loading a tile: keys if its `number` is even, or else their values."""
        if number % 2 == KEYS:
            source.advance_loads()
        source.load(self.ring.tile(stage), number % 2 == VALUES, self.ring.barrier("full", stage))
        self._commit()

    def _fill(self, source: Source, numbers: range) -> None:
        for number in numbers:
            if number % 2 == KEYS:
                source.look_ahead()
            self._load(source, number, number)

    def _commit(self) -> None:
        if not self.tma:
            cute.arch.cp_async_commit_group()

    def start_loads(self, source: Source) -> None:
        """Of Q, and of the tiles that fit beside it. The prologue does so, unless a caller has already."""
        self._is_loading = True
        q_full = self.ring.barrier("full", self.tiling.stages)
        if self.tma:
            thread = cute.arch.thread_idx()[0]
            barriers.init(self.ring.barrier("full", thread), 1, when=thread <= self.tiling.stages)
            barriers.publish()
        source.load_queries(self.ring.tile(0) + self.q_offset, q_full)
        self._commit()
        self._fill(source, range(self.tiles_beside_q))

    def _prologue(self, source: Source, sQ: Int32) -> list[Int32]:
        """Fill the ring, and return the part of Q that stays in registers."""
        if not self._is_loading:  # any earlier, and 16-bit Sol-Attn spills on SM120 at 32 rows a warp
            self.start_loads(source)
        self._is_loading = False
        if self.tma:
            barriers.wait(self.ring.barrier("full", self.tiling.stages), 0)
        else:
            cute.arch.cp_async_wait_group(self.tiles_beside_q)
            cute.arch.sync_threads()
        steps = range(self.register_steps)
        rQ = source.take_queries(sQ, partial(mma.load_a, sQ, self.q_panel_bytes, steps, self.rows // 2))
        if self.tiles_beside_q < self.tiles_ahead:
            cute.arch.sync_threads()
        self._fill(source, range(self.tiles_beside_q, self.tiles_ahead))
        source.look_ahead()
        return rQ

    def _wait(self, source: Source, state: PipelineState, kind: int) -> tuple[Int32, Callable[[], None]]:
        """Wait for the next tile. Returns it, and what starts copies into the stages that are now free."""
        stages, stage = self.tiling.stages, state.stage()
        count = self.tiles_per_sync if kind in self.syncs_before else 0

        def refill() -> None:
            for back in range(count, 0, -1):
                self._load(
                    source, kind + stages - back, stage + ptx.select(stage < back, stages - back, -back)
                )

        if count:
            if not self.tma:
                cute.arch.cp_async_wait_group(self.tiles_ahead - count)
            cute.arch.sync_threads()
        if self.tma:  # which needs no addresses worked out
            refill()
            state.wait(self.ring.storage["full"])
        state.advance(stages)
        return self.ring.tile(stage), (lambda: None) if self.tma else refill

    def _scores(
        self,
        rS: cute.Tensor,
        rQ: list[Int32],
        sQ: Int32,
        source: Source,
        state: PipelineState,
        first_key: Int32,
    ) -> None:
        sK, refill = self._wait(source, state, KEYS)

        def queries(step: int) -> list[Int32]:
            held = rQ[2 * self.rows * step :][: 2 * self.rows]
            return held or mma.load_a(sQ, self.q_panel_bytes, [step], self.rows // 2)

        keys = self.tiles.keys(sK + first_key * 128, self.panel_bytes)
        ptx.write(
            rS,
            mma.product([Float32(0)] * cute.size(rS), queries, keys, self.head_dim // 16, self.dtype, refill),
        )
