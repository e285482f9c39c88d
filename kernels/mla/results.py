"""Where the results of a request, or of its splits, go."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..attention.softmax import Softmax
from ..common import memory, ptx
from ..common.hardware import WORD_BYTES, thread_index
from ..common.typing import Condition, GlobalAddress, Index, Word
from ..mma import fragments
from ..mma.fragments import row_values
from .rows import VALUE_DIM, Array, Queries, Row
from .scheduler import FIXED_SPLITS_LOG2, Division, Split

VALUE_BYTES = 2
ROW_BYTES = VALUE_DIM * VALUE_BYTES
GROUP = 128  # columns of a partial result that share a gain
GROUP_BYTES = GROUP * VALUE_BYTES
_GROUPS = VALUE_DIM // GROUP
_PARTIAL_TOP = 2.0**15
CUT_WORDS = 4  # its `request`, `place`, `count` and `first_slot`: those of the split before it
CUT_BYTES = CUT_WORDS * WORD_BYTES


def place_in_row(lane: Int32) -> Int32:
    """Among the four lanes that hold a row of an accumulator."""
    return lane & 3


def spoil(lses: list[Float32], out_scale: Float32) -> list[Float32]:
    """A source refuses a request by scaling its output by NaN. Its LSE is then NaN too."""
    return [ptx.select(cute.math.abs(out_scale) <= ptx.INF, lse, out_scale) for lse in lses]


@dataclass(frozen=True)
class Results:
    """The outputs, and the workspace of splits, which has a partial result and a cut's record for each slot.

    A partial result is fp16 times a gain for each group of columns. That has the range of fp32 and three
    more bits than a bf16 output, and halves what small batches spend most of their time on.
    """

    gOut: cute.Tensor  # [batch, token, head, column], contiguous
    gLse: Array  # [batch, head, token]
    gMaxLogits: Array | None  # as gLse; where it is given, both are in base 2
    sinks: GlobalAddress  # of one fp32 value a head, or 0
    partials: GlobalAddress
    gains: GlobalAddress
    cuts: GlobalAddress
    partial_lses: GlobalAddress
    partial_max_logits: GlobalAddress
    rows: Int32
    division: Division
    cuts_between_parts: Int32  # none unless the division is even

    @staticmethod
    def of(
        out: cute.Tensor,
        lse: cute.Tensor,
        max_logits: cute.Tensor | None,
        sinks: GlobalAddress | int,
        workspace: GlobalAddress,
        slots: Int32,
        queries: Queries,
        division: Division,
    ) -> "Results":
        rows = queries.kv_heads * queries.rows.value
        count = Int64(slots) * Int64(rows)
        gains = workspace + count * ROW_BYTES
        cuts = gains + count * (WORD_BYTES * _GROUPS)
        lses = cuts + Int64(slots * CUT_BYTES)
        statistics = Array.of(lse), None if max_logits is None else Array.of(max_logits)
        regions = (workspace, gains, cuts, lses, lses + count * WORD_BYTES)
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

    def row_address(self, target: Int32, whole: Condition) -> GlobalAddress:
        return ptx.select(whole, memory.address(self.gOut), self.partials) + Int64(target) * ROW_BYTES

    def partial_lse(self, target: Int32) -> GlobalAddress:
        return self.partial_lses + Int64(target) * WORD_BYTES

    def max_logit(self, row: Row) -> GlobalAddress:
        assert self.gMaxLogits is not None
        return self.gMaxLogits.address(row.batch, row.head, row.token)

    def partial_max_logit(self, target: Int32) -> GlobalAddress:
        return self.partial_max_logits + Int64(target) * WORD_BYTES

    def gain(self, target: Int32, group: Index) -> GlobalAddress:
        return self.gains + (Int64(target) * _GROUPS + Int64(group)) * WORD_BYTES

    def record_cut(self, split: Split | None, dense: bool) -> None:
        """Tell the merge whether a request runs on past this part. The last record stands.

        A request in fixed splits has one record of its own, which each of them writes.
        """
        tile, index, kv_head = cute.arch.block_idx()
        record, exists = [Int32(0)] * CUT_WORDS, index < self.cuts_between_parts
        if split is not None:
            count, place = ptx.select(split.place < split.count - 1, split.count, 0), split.place
            if dense:
                even = self.division.even
                index = ptx.select(even, index, split.first_slot >> FIXED_SPLITS_LOG2)
                count, place = ptx.select(even, count, split.count), ptx.select(even, place, 0)
                exists |= Int32(even) == 0
            record = [split.request, place, count, split.first_slot]
        leads = (tile | kv_head | thread_index()) == 0
        memory.store(self.cuts + Int64(index * CUT_BYTES), record, when=leads & exists)

    def store_lse(self, row: Row, lse: Float32, split: Split | None, *, writes: Boolean) -> Float32:
        """Store the LSE of a row's split, or of all. Returns the sink's factor on its normalised output."""
        whole = True if split is None else split.is_whole()
        has_sink = row.inside & whole & (self.sinks != 0)
        (sink,) = memory.load(
            self.sinks + Int64(row.head * WORD_BYTES), kind=Float32, when=has_sink, otherwise=-ptx.INF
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
            factors.append(
                rFactors[2 * half] * self.store_lse(row, lse, split, writes=place_in_row(lane) == 0)
            )
            targets.append(self.target(row, split))
            if bounded:
                memory.store(
                    self.gain(targets[half], place_in_row(lane)),
                    [out_scale],
                    when=row.inside & (split.count > 1),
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

    def pack_partial(
        self, rO: cute.Tensor | list[Float32], factors: list[Float32], targets: list[Int32], group: Index
    ) -> list[Word]:
        """The fp16 words that stand for a group's accumulator times its rows' `factors`. Stores the gains."""
        steps = []
        for half, target in enumerate(targets):
            step = ptx.fmax(
                fragments.row_max(ptx.magnitude(*row_values(rO, half))) * (1 / _PARTIAL_TOP), 2.0**-120
            )
            leads = (target >= 0) & (place_in_row(cute.arch.lane_idx()) == 0)
            memory.store(self.gain(target, group), [step * factors[half]], when=leads)
            steps.append(cute.arch.rcp_approx(step))
        return ptx.pack(fragments.scaled(rO, steps), "fp16")
