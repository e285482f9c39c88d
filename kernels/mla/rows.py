"""Query rows and where their results go.

A request has `rows` rows for each KV head: its query tokens times the heads that share that KV head.
Sparse modes give every query token its own keys, so there a request is one token. So it is in a
batch-invariant call, where a token's arithmetic must not depend on those that come with it.
"""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..attention.softmax import Softmax
from ..common import memory, ptx
from ..common.ptx import Divisor
from ..mma import fragments
from ..mma.fragments import row_values
from .scheduler import FIXED_SPLITS_LOG2, Division, Split

VALUE_DIM = 512
ROW_BYTES = VALUE_DIM * 2
GROUP = 128  # columns of a partial result that share a gain
_PARTIAL_TOP = 2.0**15
CUT_BYTES = 16  # a cut's record: the `request`, `place`, `count` and `first_slot` of the split before it


def spoil(lses: list[Float32], out_scale: Float32) -> list[Float32]:
    """A source refuses a request by scaling its output by NaN. Its LSE is then NaN too."""
    return [ptx.select(cute.math.abs(out_scale) <= ptx.INF, lse, out_scale) for lse in lses]


@dataclass(frozen=True)
class Array:
    """A tensor's first three axes, with strides that the launcher has turned into bytes.

    Worked out in the kernel, they would each hold a pair of registers through the main loop.
    """

    at: Int64
    outer_step: Int64
    middle_step: Int64
    inner_step: Int64

    @staticmethod
    def of(tensor: cute.Tensor) -> "Array":
        return Array(memory.address(tensor), *(memory.stride_bytes(tensor, dim) for dim in range(3)))

    def address(self, outer: Int32, middle: Int32, inner: Int32) -> Int64:
        plane = self.at + Int64(outer) * self.outer_step
        return plane + Int64(middle) * self.middle_step + Int64(inner) * self.inner_step


@dataclass(frozen=True)
class Row:
    inside: Boolean
    batch: Int32
    token: Int32
    token_in_request: Int32
    head: Int32
    index: Int32  # among the request's rows, over all KV heads


@dataclass(frozen=True)
class Queries:
    gQ: Array  # [batch, token, head, column]
    requests: Int32
    per_batch: Divisor  # requests
    kv_heads: Int32
    group: Divisor
    rows: Divisor

    @staticmethod
    def of(q: cute.Tensor, kv_heads: Any, by_token: Any) -> "Queries":
        batch, tokens, heads, _ = q.shape
        per_batch, group = ptx.select(by_token, Int32(tokens), 1), heads // kv_heads
        rows = Divisor.of(group * ptx.select(by_token, 1, Int32(tokens)))
        return Queries(
            Array.of(q), batch * per_batch, Divisor.of(per_batch), Int32(kv_heads), Divisor.of(group), rows
        )

    def grid(self, tile_rows: int, parts: Int32) -> tuple[Int32, Int32, Int32]:
        """Neighbours in it read the same keys."""
        return cute.ceil_div(self.rows.value, tile_rows), parts, self.kv_heads

    @property
    def kv_head(self) -> Int32:
        """This thread block's."""
        return cute.arch.block_idx()[2]

    def first_row(self, tile_rows: int) -> Int32:
        return cute.arch.block_idx()[0] * tile_rows

    def row(self, request: Int32, kv_head: Int32, row: Int32) -> Row:
        batch, first_token = self.per_batch.divide(request)
        token, head = self.group.divide(row)
        return Row(
            row < self.rows.value,
            batch,
            first_token + token,
            token,
            kv_head * self.group.value + head,
            kv_head * self.rows.value + row,
        )

    def address(self, row: Row) -> Int64:
        return self.gQ.address(row.batch, row.token, row.head)


@dataclass(frozen=True)
class Results:
    """The outputs, and the workspace of splits, which has a partial result and a cut's record for each slot.

    A partial result is fp16 times a gain for each group of columns. That has the range of fp32 and three
    more bits than a bf16 output, and halves what small batches spend most of their time on.
    """

    gOut: cute.Tensor  # [batch, token, head, column], contiguous
    gLse: Array  # [batch, head, token]
    gMaxLogits: Array | None  # as gLse; where it is given, both are in base 2
    sinks: Int64  # the address of one fp32 value a head, or 0
    partials: Int64
    gains: Int64
    cuts: Int64
    partial_lses: Int64
    partial_max_logits: Int64
    rows: Int32
    division: Division
    cuts_between_parts: Int32  # none unless the division is even

    @staticmethod
    def of(
        out: cute.Tensor,
        lse: cute.Tensor,
        max_logits: Any,
        sinks: Any,
        workspace: Int64,
        slots: Int32,
        queries: Queries,
        division: Division,
    ) -> "Results":
        rows = queries.kv_heads * queries.rows.value
        count = Int64(slots) * Int64(rows)
        gains = workspace + count * ROW_BYTES
        cuts = gains + count * (4 * VALUE_DIM // GROUP)
        lses = cuts + Int64(slots * CUT_BYTES)
        statistics = Array.of(lse), None if max_logits is None else Array.of(max_logits)
        regions = (workspace, gains, cuts, lses, lses + count * 4)
        between = ptx.select(division.even, division.parts.value - 1, 0)
        return Results(out, *statistics, Int64(sinks), *regions, rows, division, between)

    def out_row(self, row: Row) -> Int32:
        _, tokens, heads, _ = self.gOut.shape
        return (row.batch * tokens + row.token) * heads + row.head

    def partial_row(self, slot: Int32, row: Row) -> Int32:
        return slot * self.rows + row.index

    def target(self, row: Row, split: Split) -> Int32:
        """The row of the output, or of the partials, that this block's split goes to; -1 if none."""
        partial = self.partial_row(split.first_slot + split.place, row)
        return ptx.select(row.inside, ptx.select(split.is_whole(), self.out_row(row), partial), -1)

    def row_address(self, target: Int32, whole: Any) -> Int64:
        return ptx.select(whole, memory.address(self.gOut), self.partials) + Int64(target) * ROW_BYTES

    def partial_lse(self, target: Int32) -> Int64:
        return self.partial_lses + Int64(target) * 4

    def max_logit(self, row: Row) -> Int64:
        assert self.gMaxLogits is not None
        return self.gMaxLogits.address(row.batch, row.head, row.token)

    def partial_max_logit(self, target: Int32) -> Int64:
        return self.partial_max_logits + Int64(target) * 4

    def gain(self, target: Int32, group: Any) -> Int64:
        return self.gains + (Int64(target) * (VALUE_DIM // GROUP) + Int64(group)) * 4

    def record_cut(self, split: Split | None, dense: bool) -> None:
        """Tell the merge whether a request runs on past this part. The last record stands.

        A request in fixed splits has one record of its own, which each of them writes.
        """
        tile, index, kv_head = cute.arch.block_idx()
        record, exists = [Int32(0)] * 4, index < self.cuts_between_parts
        if split is not None:
            count, place = ptx.select(split.place < split.count - 1, split.count, 0), split.place
            if dense:
                even = self.division.even
                index = ptx.select(even, index, split.first_slot >> FIXED_SPLITS_LOG2)
                count, place = ptx.select(even, count, split.count), ptx.select(even, place, 0)
                exists |= Int32(even) == 0
            record = [split.request, place, count, split.first_slot]
        leads = (tile | kv_head | cute.arch.thread_idx()[0]) == 0
        memory.store(self.cuts + Int64(index * CUT_BYTES), record, when=leads & exists)

    def store_lse(self, row: Row, lse: Float32, split: Split | None, *, writes: Boolean) -> Float32:
        """Store the LSE of a row's split, or of all. Returns the sink's factor on its normalised output."""
        whole = True if split is None else split.is_whole()
        has_sink = row.inside & whole & (self.sinks != 0)
        (sink,) = memory.load(
            self.sinks + Int64(row.head * 4), kind=Float32, when=has_sink, otherwise=-ptx.INF
        )
        empty = lse == -ptx.INF
        final = ptx.select(empty, ptx.INF, lse if self.gMaxLogits is None else lse * ptx.LOG2_E)
        partial = Int64(0) if split is None else self.partial_lse(self.target(row, split))
        at = ptx.select(whole, self.gLse.address(row.batch, row.head, row.token), partial)
        memory.store(at, [ptx.select(whole, final, lse)], when=writes & row.inside)
        return ptx.select(empty, 0.0, cute.arch.rcp_approx(1.0 + ptx.exp2((sink - lse) * ptx.LOG2_E)))

    def finish_split(
        self,
        softmax: Softmax,
        rTop: cute.Tensor,
        queries: Queries,
        split: Split,
        first_row: Int32,
        out_scale: Float32,
        *,
        bounded: bool = False,
    ) -> tuple[list[Float32], list[Int32]]:
        """Store the statistics of this thread's two rows, of 16. Returns their factors and targets.

        A partial that is `bounded` needs no gain but `out_scale`.
        """
        lane, whole = cute.arch.lane_idx(), split.is_whole()
        rFactors = ptx.registers(4, Float32, ptx.select(whole | (not bounded), out_scale, 1.0))
        factors, targets = [], []
        rows = [queries.row(split.request, queries.kv_head, row) for row in fragments.thread_rows(first_row)]
        for half, (row, lse) in enumerate(zip(rows, spoil(softmax.finish(rFactors), out_scale), strict=True)):
            factors.append(rFactors[2 * half] * self.store_lse(row, lse, split, writes=(lane & 3) == 0))
            targets.append(self.target(row, split))
            if bounded:
                memory.store(
                    self.gain(targets[half], lane & 3), [out_scale], when=row.inside & (split.count > 1)
                )
        self.store_max_logit(rows, rTop, split)
        return factors, targets

    def track_max_logit(self, rTop: cute.Tensor, rS: cute.Tensor, scale: Float32) -> None:
        """rTop is this lane's share of its two rows' largest scores."""
        if self.gMaxLogits is not None:
            ptx.write(rTop, [ptx.fmax(rTop[i], ptx.fmax(*row_values(rS, i)) * scale) for i in (0, 1)])

    def store_max_logit(self, rows: list[Row], rTop: cute.Tensor, split: Split) -> None:
        if self.gMaxLogits is not None:
            for row, top in zip(rows, ptx.read(rTop), strict=True):
                partial = self.partial_max_logit(self.target(row, split))
                at = ptx.select(split.is_whole(), self.max_logit(row), partial)
                memory.store(at, [fragments.row_max(top)], when=row.inside & (fragments.lane_column() == 0))

    def pack_partial(self, rO: Any, factors: list[Any], targets: list[Any], group: Any) -> list[Int32]:
        """The fp16 words that stand for a group's accumulator times its rows' `factors`. Stores the gains."""
        steps = []
        for half, target in enumerate(targets):
            step = ptx.fmax(
                fragments.row_max(ptx.magnitude(*row_values(rO, half))) * (1 / _PARTIAL_TOP), 2.0**-120
            )
            leads = (target >= 0) & ((cute.arch.lane_idx() & 3) == 0)
            memory.store(self.gain(target, group), [step * factors[half]], when=leads)
            steps.append(cute.arch.rcp_approx(step))
        return ptx.pack(fragments.scaled(rO, steps), "fp16")
