"""The step that all tcgen05 kernels share: a tile of rows against a tile of keys.

One warp, the `Issuer`, starts every product. Each `SoftmaxWarp` owns 16 rows of every tile of rows. Steps
take two buffers of tensor memory in turn, and pass three mbarriers of their buffer:

    issuer:   S = Q K^T ... "scored"                               O += P V ... "added"
    softmax:                         P over S, in place: "weighed"

The issuer starts a step's scores before the previous step's values, so the tensor cores work for both
neighbours of the step that is in its softmax. The outputs stay in tensor memory. The softmax warps clear
them, rescale them on the rare step that raises a maximum, and store them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common import barriers, ptx
from ..common.barriers import BARRIER_BYTES
from ..common.hardware import PANEL_ROW_BYTES
from ..mma import fragments
from ..mma import sm80 as mma
from ..mma import sm100 as tcgen05
from ..mma.panels import Shared, along_rows, down_columns
from .paired import PairedSoftmax

STEP_BYTES = 64  # of shared memory: the mbarriers, and then the address of tensor memory
_SCORED, _WEIGHED, _ADDED, _FINISHED, _ADDRESS = (i * BARRIER_BYTES for i in (0, 2, 4, 6, 7))
_FP8_GAIN = 2.0**7  # lifts the largest probability to the top of e5m2's range


class Plan(NamedTuple):
    """The columns of tensor memory: the outputs, two buffers of scores, and the part of Q that lives there.

    A tile of 64 rows uses only half of the lanes, so the second half of its output lies beside the first.
    That half takes P from shared memory: no kernel known to be right has a left operand in those lanes.
    """

    dtype: str  # of keys and values
    rows: int  # of a tile: 128, or 64
    keys: int
    columns: int  # of the output
    row_tiles: int = 1
    query_steps: int = 0

    @property
    def half_columns(self) -> int:
        return self.columns * self.rows // 128

    @property
    def softmax_warps(self) -> int:
        return self.rows // 16

    @property
    def used_columns(self) -> int:
        return int(self.queries(self.row_tiles))

    def output(self, tile: Any, column: Any = 0) -> Any:
        half = column // self.half_columns
        return (tile - half) * self.half_columns + column + half * tcgen05.UPPER_LANES

    def buffer(self, step: Any) -> Any:
        return self.row_tiles * self.half_columns + (step & 1) * self.keys

    def queries(self, tile: Any) -> Any:
        return self.buffer(1) + self.keys + tile * 8 * self.query_steps


@cute.jit
def set_up(plan: cutlass.Constexpr, at: Int32, is_issuer: Any) -> Int32:
    """The whole block calls this, in place of `barriers.publish`. Returns the address of tensor memory."""
    if is_issuer:
        lane = cute.arch.lane_idx()
        mine = at + lane * BARRIER_BYTES
        barriers.init(mine, 1, when=(lane < 6) & ((lane & 2) == 0))
        barriers.init(mine, 32 * plan.softmax_warps, when=(lane < 7) & ((lane & 2) != 0))
        tcgen05.allocate(at + _ADDRESS)
    barriers.fence_async()
    return tcgen05.publish(at + _ADDRESS)


def _barrier(at: Int32, kind: int, step: Int32) -> Int32:
    return at + kind + (step & 1) * BARRIER_BYTES


def _wait(at: Int32, kind: int, step: Int32) -> None:
    """Step -1 has passed every barrier."""
    tcgen05.wait(_barrier(at, kind, step), (step >> 1) & 1)


@dataclass(frozen=True)
class Issuer:
    plan: cutlass.Constexpr
    at: Int32
    base: Int32
    counts: cute.Tensor  # the steps whose scores have been started, and those whose values have

    @staticmethod
    def start(plan: Plan, at: Int32, base: Int32) -> "Issuer":
        return Issuer(plan, at, base, ptx.registers(2, Int32, 0))

    def queries(self, tile: Any) -> list[Any]:
        return tcgen05.in_tensor_memory(self.base + self.plan.queries(tile), self.plan.query_steps)

    def score(self, q: list[Any], k: list[Any], *, fresh: bool = True) -> None:
        plan, at = self.plan, self.base + self.plan.buffer(self.counts[0])
        tcgen05.start(at, (plan.rows, plan.keys), q, k, (plan.dtype, plan.dtype), fresh=fresh)

    def post_scores(self) -> None:
        tcgen05.commit(_barrier(self.at, _SCORED, self.counts[0]))
        self.counts[0] += 1

    def add_values(
        self, tile: Any, halves: Sequence[tuple[Int32, Int32, Any]], sP: Int32 | None = None
    ) -> None:
        """Finish the oldest step. A half is a tile of values, its "empty" mbarrier, and whether to arrive."""
        plan, step = self.plan, self.counts[1]
        _wait(self.at, _WEIGHED, step)
        for half, (sV, empty, frees) in enumerate(halves):
            v, dtypes = value_steps(sV, plan.keys, plan.dtype)
            held = tcgen05.in_tensor_memory(self.base + plan.buffer(step), len(v))
            p = along_rows(sP, 0, len(v)) if half else held
            at = self.base + plan.output(tile, half * plan.half_columns)
            tcgen05.start(at, (plan.rows, plan.half_columns), p, v, dtypes, fresh=False)
            tcgen05.commit(empty, frees)
        self._post_values()

    def take_queries(self, empty: Int32) -> None:
        """A step with no products, for `SoftmaxWarp.store_queries`. No other step may be open."""
        self.post_scores()
        _wait(self.at, _WEIGHED, self.counts[1])
        tcgen05.commit(empty)
        self._post_values()

    def finish(self) -> None:
        tcgen05.wait(self.at + _FINISHED, 0)
        tcgen05.free(self.base)

    def _post_values(self) -> None:
        """A step's last commit, so that none is in flight once the block may end."""
        tcgen05.commit(_barrier(self.at, _ADDED, self.counts[1]))
        self.counts[1] += 1


def value_steps(sV: Int32, keys: int, dtype: str) -> tuple[list[Shared], tuple[str, str]]:
    """The right operand of P V, and the types of both. In FP8, P is the sum of two terms."""
    if dtype == "fp8":
        return 2 * down_columns(sV, keys * PANEL_ROW_BYTES, keys // 32, 32), ("e5m2", dtype)
    return down_columns(sV, keys * PANEL_ROW_BYTES, keys // 16), (dtype, dtype)


def probability_words(rP: cute.Tensor, dtype: str) -> list[Int32]:
    """The left operand of P V, as A fragments."""
    return _as_two_e5m2(ptx.read(rP)) if dtype == "fp8" else ptx.pack(ptx.read(rP), dtype)


def output_gain(dtype: str) -> float:
    """What P V must still be multiplied by."""
    return 1 / _FP8_GAIN if dtype == "fp8" else 1.0


def _as_two_e5m2(values: list[Float32]) -> list[Int32]:
    """Probabilities as A fragments of their e5m2 roundings, and then of what those miss.

    An e4m3 would flush a long tail of small probabilities to zero. An e5m2 is the high byte of an fp16.
    """

    def rounded(word: Int32) -> Int32:
        return (word + 0x00800080) & -0x00FF0100

    # A lane holds two keys of every eight, and needs four of every sixteen: one word from each of two lanes.
    packed, lane, exact = ptx.pack([value * _FP8_GAIN for value in values], "fp16"), cute.arch.lane_idx(), []
    source, order = (lane & 1) * 2 + (lane >> 1 & 1), ptx.select((lane & 2) == 0, 0x7531, 0x3175)
    for i in (i for i in range(len(packed)) if i % 4 < 2):
        for turn in (0, 1):
            given = ptx.select((lane & 1) == turn, packed[i], packed[i + 2])
            exact.append(ptx.shuffle(given, source ^ turn, width=4))
    first = [rounded(word) for word in exact]
    second = [rounded(ptx.pure("sub.f16x2 $0, $1, $2;", Int32, *x)) for x in zip(exact, first, strict=True)]
    terms = first + second
    return [ptx.permute(low, high, order) for low, high in zip(terms[::2], terms[1::2], strict=True)]


@dataclass(frozen=True)
class SoftmaxWarp:
    """One of the block's first warps."""

    plan: cutlass.Constexpr
    at: Int32
    base: Int32  # of this warp's lanes
    count: cute.Tensor  # its finished steps

    @staticmethod
    def start(plan: Plan, at: Int32, base: Int32, warp: Int32) -> "SoftmaxWarp":
        lanes = base + (fragments.tensor_memory_row(warp) << 16)
        mine = SoftmaxWarp(plan, at, lanes, ptx.registers(1, Int32, 0))
        for tile in range(plan.row_tiles):
            for column in range(0, plan.columns, 64):
                mine._clear(tile, column, 64)
        return mine

    def scores(self) -> cute.Tensor:
        """Begin a step."""
        rS = ptx.registers(self.plan.keys // 2, Float32)
        _wait(self.at, _SCORED, self.count[0])
        ptx.write(rS, tcgen05.load(self.base + self.plan.buffer(self.count[0]), self.plan.keys))
        return rS

    def weigh(
        self, softmax: PairedSoftmax, rS: cute.Tensor, scale: Float32, tile: int = 0, sP: Int32 | None = None
    ) -> None:
        """End the step, with the probabilities of these scores. Of 64 rows, this warp's also go to `sP`."""
        softmax.step(rS, scale, partial(self._rescale, tile))
        words = probability_words(rS, self.plan.dtype)
        self._store(words)
        if sP is not None:
            mma.store_a(sP, words)
            barriers.fence_async()
        self._end()

    def skip(self) -> None:
        """A whole step whose keys are only for other warps' rows."""
        _wait(self.at, _SCORED, self.count[0])
        self._store([Int32(0)] * (self.plan.keys // 4))
        self._end()

    def store_queries(self, words: list[Int32], tile: int = 0) -> None:
        """A whole step that puts these A fragments in tensor memory, once the old Q has been read."""
        _wait(self.at, _SCORED, self.count[0])
        tcgen05.store_a(self.base + self.plan.queries(tile), words)
        self._end()

    def take_output(self, tile: int, column: Any, columns: int) -> cute.Tensor:
        """Some columns of an output, after all steps so far. They are left clear for the next rows."""
        rO = ptx.registers(columns // 2, Float32)
        _wait(self.at, _ADDED, self.count[0] - 1)
        ptx.write(rO, tcgen05.load(self.base + self.plan.output(tile, column), columns))
        self._clear(tile, column, columns)
        return rO

    def finish(self) -> None:
        _wait(self.at, _ADDED, self.count[0] - 1)
        tcgen05.signal(self.at + _FINISHED)

    def _clear(self, tile: int, column: Any, columns: int) -> None:
        for first in range(0, columns, 32):
            tcgen05.store_a(self.base + self.plan.output(tile, column) + first, [Int32(0)] * 16)

    def _store(self, probabilities: list[Int32]) -> None:
        tcgen05.store_a(self.base + self.plan.buffer(self.count[0]), probabilities)

    @cute.jit
    def _rescale(self, tile: int, factors: list[Float32]) -> None:
        if cute.arch.vote_any_sync((factors[0] != 1.0) | (factors[1] != 1.0)):
            _wait(self.at, _ADDED, self.count[0] - 1)
            for column in cutlass.range(0, self.plan.columns, 32, unroll=1):
                at = self.base + self.plan.output(tile, column)
                tcgen05.store(at, fragments.scaled(tcgen05.load(at, 32), factors))

    def _end(self) -> None:
        tcgen05.signal(_barrier(self.at, _WEIGHED, self.count[0]))
        self.count[0] += 1
