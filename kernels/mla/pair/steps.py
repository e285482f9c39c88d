"""A pair's step in tensor memory: 128 rows against 64 keys.

Lanes 0 to 63 of a block work on the first half of the head dimension, and lanes 64 to 127 on the second.
So each has half of the output's columns, and one of two terms of every score. Softmax warps w and w + 2 reach
the same 32 rows, and each takes 16 of them. They trade the terms of the scores, and then the probabilities,
which both halves need.

The scores and the probabilities have one buffer each. A step passes four mbarriers:

    issuer:            S = Q K^T, "scored"                                O += P V, "added"
    softmax:  "ready"                       load S; store P, "weighed"

"Ready" means that the step before has loaded its scores, or that a new Q is in place. P is stored once the
step before is "added". The softmax warps of both blocks arrive at the leader's mbarriers, and its issuer at
those of both. No phase can run ahead of a waiter, since the next one needs that waiter's own arrival.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ...attention.paired import PairedSoftmax
from ...attention.sm100 import probability_words, value_steps
from ...common import barriers, memory, ptx
from ...common.barriers import BARRIER_BYTES
from ...common.hardware import (
    MMA_ROWS,
    VECTOR_BYTES,
    WARP_THREADS,
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    WORD_BYTES,
)
from ...common.typing import Condition, Register, SharedAddress, Word
from ...mma import fragments
from ...mma import sm100 as tcgen05
from ...mma.panels import Shared
from ...mma.sm100 import TensorAddress
from ..rows import VALUE_DIM
from ..scheduler import BLOCK
from ..storage import ROWS, Barrier

PAIR = 2
# The columns of tensor memory. The output starts at 0.
OUTPUT_COLUMNS = VALUE_DIM // PAIR
_SCORES, _PROBABILITIES = OUTPUT_COLUMNS, OUTPUT_COLUMNS + BLOCK
QUERIES = _PROBABILITIES + BLOCK // 2
STEP_COLUMNS = 8  # of a left operand
_PRODUCT_COLUMNS = 256  # the most of one instruction, over both blocks

_SCORED, _ADDED, _READY, _WEIGHED, _ADDRESS, STEP_BYTES = (i * BARRIER_BYTES for i in range(6))
_LINE_BYTES = WARP_THREADS * VECTOR_BYTES  # of a trade: four words from each lane
_BOX_BYTES = MMA_ROWS * BLOCK * WORD_BYTES
TRADE_BYTES = WARPGROUP_WARPS * _BOX_BYTES


def rank() -> Int32:
    """This thread block's place in its pair, and so the half of each key that it loads."""
    return cute.arch.block_idx()[0] & (PAIR - 1)


@cute.jit
def set_up(at: SharedAddress, is_issuer: Condition) -> TensorAddress:
    """All threads of the pair call this, in place of `barriers.publish`."""
    if is_issuer:
        lane = cute.arch.lane_idx()
        barriers.init(at + _SCORED + lane * BARRIER_BYTES, 1, when=lane < 2)
        barriers.init(at + _READY + lane * BARRIER_BYTES, PAIR * WARPGROUP_THREADS, when=lane < 2)
    barriers.fence_async()
    cute.arch.mbarrier_init_fence()
    tcgen05.sync_pair()
    if is_issuer:
        tcgen05.allocate(at + _ADDRESS, PAIR)
    return tcgen05.publish(at + _ADDRESS)


@dataclass(frozen=True)
class Issuer:
    """One warp of the leader."""

    dtype: cutlass.Constexpr
    at: SharedAddress
    base: TensorAddress
    counts: cute.Tensor  # the steps whose scores have been started, and those whose values have

    @staticmethod
    def start(dtype: str, at: SharedAddress, base: TensorAddress) -> "Issuer":
        return Issuer(dtype, at, base, ptx.registers(2, Int32, 0))

    def wait_until_ready(self) -> None:
        tcgen05.wait(self.at + _READY, self.counts[0] & 1)

    def score(self, k: list[Shared]) -> None:
        q, shape = tcgen05.in_tensor_memory(self.base + QUERIES, len(k)), (PAIR * ROWS, PAIR * BLOCK)
        tcgen05.start(self.base + _SCORES, shape, q, k, (self.dtype, self.dtype), fresh=True, blocks=PAIR)
        tcgen05.commit_to_pair(self.at + _SCORED)
        self.counts[0] += 1

    def add_values(self, sV: SharedAddress, size: int, empty: SharedAddress, fresh: Condition) -> None:
        """Finish the oldest step, whose values take `size` bytes in each block."""
        tcgen05.wait(self.at + _WEIGHED, self.counts[1] & 1)
        for column in range(0, OUTPUT_COLUMNS, _PRODUCT_COLUMNS // PAIR):
            v, dtypes = value_steps(sV + size * column // OUTPUT_COLUMNS, BLOCK, self.dtype)
            p = tcgen05.in_tensor_memory(self.base + _PROBABILITIES, len(v))
            shape = PAIR * ROWS, _PRODUCT_COLUMNS
            tcgen05.start(self.base + column, shape, p, v, dtypes, fresh=fresh, blocks=PAIR)
        tcgen05.commit_to_pair(empty)
        tcgen05.commit_to_pair(self.at + _ADDED)  # last, so that none is in flight once the blocks may end
        self.counts[1] += 1


def half_of(warp: Int32) -> Int32:
    """Of the head dimension, that a softmax warp's lanes work on."""
    return warp >> 1


def rows_of(warp: Int32) -> tuple[Int32, Int32]:
    """The first of a softmax warp's own 16 rows in its block, and the first of its partner's."""
    own = (warp & 1) * WARP_THREADS + half_of(warp) * MMA_ROWS
    return own, own ^ MMA_ROWS


@dataclass(frozen=True)
class SoftmaxWarp:
    """One of a block's first four warps.

    It writes a trade into the box that it last read, and so needs only one barrier for each.
    """

    dtype: cutlass.Constexpr
    at: SharedAddress
    own: TensorAddress  # of its own rows
    other: TensorAddress  # and of its partner's, in its own lanes
    state: cute.Tensor  # its finished steps, and this lane's place in the box to write and in the other

    @staticmethod
    def start(
        dtype: str, at: SharedAddress, boxes: SharedAddress, base: TensorAddress, warp: Int32
    ) -> "SoftmaxWarp":
        state, place = ptx.registers(3, Int32), boxes + cute.arch.lane_idx() * VECTOR_BYTES
        ptx.write(state, [Int32(0), place + warp * _BOX_BYTES, place + (warp ^ 2) * _BOX_BYTES])
        own, other = (base + (half_of(warp) * ROWS + row << 16) for row in rows_of(warp))
        return SoftmaxWarp(dtype, at, own, other, state)

    def store_queries(self, side: int, first_step: int, words: list[Word]) -> None:
        """A fragments of its own rows, or on `side` 1 of its partner's. Every earlier step is "scored"."""
        tcgen05.store_a((self.own, self.other)[side] + (QUERIES + first_step * STEP_COLUMNS), words)

    def post_ready(self, when: Condition = True) -> None:
        tcgen05.signal_leader(self.at + _READY, when)

    def scores(self, more: Condition) -> cute.Tensor:
        """Begin a step. There may be `more` with the same Q."""
        tcgen05.wait(self.at + _SCORED, self.state[0] & 1)
        self._give(tcgen05.load(self.other + _SCORES, BLOCK))
        mine, rS = tcgen05.load(self.own + _SCORES, BLOCK), ptx.registers(BLOCK // 2, Float32)
        self.post_ready(more)
        barriers.sync_named(Barrier.TRADE, WARPGROUP_THREADS)
        theirs = self._take(len(mine), Float32)
        for i in range(0, len(mine), 2):
            ptx.write(rS, cute.arch.add_packed_f32x2(tuple(mine[i : i + 2]), tuple(theirs[i : i + 2])), i)
        return rS

    @cute.jit
    def weigh(self, softmax: PairedSoftmax, rS: cute.Tensor, scale: Float32) -> None:
        """End the step, with the probabilities of these scores."""
        rFactors = ptx.registers(2, Float32, 1.0)
        softmax.step(rS, scale, partial(ptx.write, rFactors))
        words = probability_words(rS, self.dtype)
        self._give(words)
        rescales = barriers.any_in_warpgroup(Barrier.TRADE_AND_VOTE, _differ_from_one(rFactors))
        theirs = self._take(len(words), Int32)
        self.wait_for_output()
        tcgen05.store_a(self.own + _PROBABILITIES, words)
        tcgen05.store_a(self.other + _PROBABILITIES, theirs)
        if rescales != 0:
            factors = ptx.read(rFactors)
            others = self.trade(factors)
            _rescale(self.own, factors)
            _rescale(self.other, others)
        tcgen05.signal_leader(self.at + _WEIGHED)
        self.state[0] += 1

    def wait_for_output(self) -> None:
        """Of all finished steps. On a fresh mbarrier, step -1 has passed."""
        tcgen05.wait(self.at + _ADDED, (self.state[0] - 1) & 1)

    def output(self, side: int, column: Int32, columns: int) -> cute.Tensor:
        """Some of this half's columns, of the rows on this `side`."""
        rO = ptx.registers(columns // 2, Float32)
        ptx.write(rO, tcgen05.load((self.own, self.other)[side] + column, columns))
        return rO

    def trade(self, values: list[Register]) -> list[Register]:
        """The values of the partner's lane. All four warps call this."""
        self._give(values)
        barriers.sync_named(Barrier.TRADE, WARPGROUP_THREADS)
        return self._take(len(values), type(values[0]))

    def _give(self, words: Sequence[Register]) -> None:
        for i in range(0, len(words), 4):
            memory.store(self.state[1] + i // 4 * _LINE_BYTES, words[i : i + 4])

    def _take(self, count: int, kind: type[Register]) -> list[Register]:
        ptx.write(self.state, [self.state[2], self.state[1]], 1)
        lines = (self.state[1] + i // 4 * _LINE_BYTES for i in range(0, count, 4))
        return [word for at in lines for word in memory.load(at, min(count, 4), kind)]


def _differ_from_one(factors: cute.Tensor | list[Float32]) -> Condition:
    return (factors[0] != 1.0) | (factors[1] != 1.0)


@cute.jit
def _rescale(rows: TensorAddress, factors: list[Float32]) -> None:
    if cute.arch.vote_any_sync(_differ_from_one(factors)):
        for column in cutlass.range(0, OUTPUT_COLUMNS, 64, unroll=1):
            tcgen05.store(rows + column, fragments.scaled(tcgen05.load(rows + column, 64), factors))
