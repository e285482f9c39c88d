"""The value half of the SM90 kernel: a warpgroup's 256 columns of the output, for 64 rows.

`warp` counts the 8 accumulator warps. A result leaves through the stage that held the last values, which
turns fragments into whole lines of memory.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..attention.formats import to_fp16
from ..attention.softmax import rescale
from ..common import memory, ptx
from ..common.hardware import (
    MMA_ROWS,
    PANEL_ROW_BYTES,
    STEP_BYTES,
    VECTOR_BYTES,
    WORD_BYTES,
    place_in_warpgroup,
    warpgroup_of,
)
from ..common.typing import SharedAddress
from ..mma import fragments
from ..mma import sm80 as mma
from ..mma import sm90 as wgmma
from ..mma.fragments import column_of
from ..mma.panels import along_rows, down_columns
from .results import GROUP, ROW_BYTES, VALUE_BYTES, Results, place_in_row
from .scheduler import BLOCK
from .storage import PANEL_BYTES, ROWS, WARP_BYTES

_STEPS = BLOCK * VALUE_BYTES // STEP_BYTES
_HALF_BYTES = ROW_BYTES // 2  # of a row, that one warpgroup has
_ROOM_ROWS = ROWS // 2  # that a warp can pass through an FP8 stage at once


@dataclass(frozen=True)
class Handover:
    """What the end of a split needs: the stage, the scorer's notes, and how to give both back."""

    stage: SharedAddress
    normalise: SharedAddress
    targets: SharedAddress
    release: Callable[[], None]


def _store_lines(
    results: Results, whole: Boolean, offset: Int32, lines: list[tuple[Int32, list[Int32]]]
) -> None:
    start = results.row_address(Int32(0), whole) + Int64(offset)
    for target, words in lines:
        memory.store(start + Int64(target) * ROW_BYTES, words, when=target >= 0)


def _my_rows(note: SharedAddress, warp: Int32, kind: type) -> list[Float32]:
    at = note + (place_in_warpgroup(warp) * MMA_ROWS + (cute.arch.lane_idx() >> 2)) * WORD_BYTES
    return [memory.load(at + half * (MMA_ROWS // 2 * WORD_BYTES), kind=kind)[0] for half in (0, 1)]


class Direct:
    """O += P V, with both operands in shared memory."""

    bounded = False  # by fp16's range

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def zeros(self) -> list[cute.Tensor]:
        # Two products of 128 columns: the assembler refuses one of 256 in a block of 512 threads.
        return [ptx.registers(GROUP // 2, Float32, 0.0) for _ in range(2)]

    def scale(self, acc: list[cute.Tensor], factors: SharedAddress, warp: Int32) -> None:
        """Multiply each row by its float at `factors`; nearly always they are all 1."""
        rescale(acc, _my_rows(factors, warp, Float32))

    def add(self, acc: list[cute.Tensor], sP: SharedAddress, sV: SharedAddress, warp: Int32) -> None:
        for i, rO in enumerate(acc):
            values = down_columns(sV + 2 * i * PANEL_BYTES, PANEL_BYTES, _STEPS)
            wgmma.start(rO, along_rows(sP, PANEL_BYTES, _STEPS), values, self.dtype, follows=i > 0)
        for rO in acc:
            wgmma.finish(rO)

    def store(
        self, acc: list[cute.Tensor], results: Results, handover: Handover, whole: Boolean, warp: Int32
    ) -> None:
        lane, rows = cute.arch.lane_idx(), handover.stage + place_in_warpgroup(warp) * WARP_BYTES
        self._put(acc, results, rows, handover.normalise, handover.targets, whole, warp)
        cute.arch.sync_warp()
        noted = handover.targets + place_in_warpgroup(warp) * (MMA_ROWS * WORD_BYTES)
        targets = [x for i in range(4) for x in memory.load(noted + i * VECTOR_BYTES, 4)]
        mine = rows + (lane >> 3) * PANEL_BYTES
        lines = [(x, memory.load(mine + memory.swizzled(i, lane & 7), 4)) for i, x in enumerate(targets)]
        handover.release()
        _store_lines(results, whole, warpgroup_of(warp) * _HALF_BYTES + lane * VECTOR_BYTES, lines)

    @cute.jit
    def _put(
        self,
        acc: list[cute.Tensor],
        results: Results,
        rows: SharedAddress,
        normalise: SharedAddress,
        targets: SharedAddress,
        whole: Boolean,
        warp: Int32,
    ) -> None:
        factors = _my_rows(normalise, warp, Float32)
        if whole:
            _put_groups(rows, [ptx.pack_results(fragments.scaled(rO, factors), self.dtype) for rO in acc])
        else:
            mine = _my_rows(targets, warp, Int32)
            _put_groups(
                rows,
                [results.pack_partial(acc[i], factors, mine, warpgroup_of(warp) * 2 + i) for i in (0, 1)],
            )


def _put_groups(rows: SharedAddress, groups: list[list[Int32]]) -> None:
    for panel in range(4):
        mma.store_a(rows + panel * PANEL_BYTES, groups[panel // 2][panel % 2 * 16 :][:16])


class Transposed:
    """For FP8 values, O^T += V^T P^T in fp16: wgmma cannot transpose bytes, but ldmatrix nearly can.

    A warp owns 64 columns, as four products of 16. In each, lane / 4 holds two adjacent columns, and the
    accumulator's own columns are the query rows. The probabilities thus keep 11 bits where e4m3 has 4.
    """

    dtype = "fp16"
    bounded = True

    def zeros(self) -> list[cute.Tensor]:
        return [ptx.registers(ROWS // 2, Float32, 0.0) for _ in range(4)]

    @cute.jit
    def scale(self, acc: list[cute.Tensor], factors: SharedAddress, warp: Int32) -> None:
        some = memory.load(factors + cute.arch.lane_idx() * (2 * WORD_BYTES), 2, Float32)
        if cute.arch.vote_any_sync((some[0] != 1.0) | (some[1] != 1.0)):
            _scale_columns(acc, factors)

    def add(self, acc: list[cute.Tensor], sP: SharedAddress, sV: SharedAddress, warp: Int32) -> None:
        probabilities = along_rows(sP, PANEL_BYTES, _STEPS)
        order = [(half, i) for half in (0, 1) for i in range(4)]
        panel = sV + ((warp >> 1) & 1) * PANEL_BYTES
        for n, (half, i) in enumerate(order):
            at = panel + memory.swizzled(cute.arch.lane_idx(), (warp & 1) * 4 + i)
            words = memory.load_matrices(at + half * (BLOCK // 2) * PANEL_ROW_BYTES, transposed=True)
            if n >= 2:
                wgmma.finish(acc[order[n - 2][1]], pending=1)  # there are registers for two sets of fragments
            # A word is two keys by two columns; the fragments want each column's pair of keys.
            values = wgmma.in_registers([x for word in words for x in to_fp16(ptx.permute(word, 0, 0x3120))])
            wgmma.start(acc[i], values, probabilities[2 * half : 2 * half + 2], "fp16")
        for rO in acc[-2:]:
            wgmma.finish(rO)

    def store(
        self, acc: list[cute.Tensor], results: Results, handover: Handover, whole: Boolean, warp: Int32
    ) -> None:
        _scale_columns(acc, handover.normalise)
        rWords = ptx.registers(ROWS, Int32)
        _pack_columns(rWords, acc, whole)
        lane, lines = cute.arch.lane_idx(), []
        room = handover.stage + place_in_warpgroup(warp) * (_ROOM_ROWS * PANEL_ROW_BYTES)
        for first in (0, _ROOM_ROWS):
            for i in range(_ROOM_ROWS):
                row = i // 8 * 8 + i // 4 % 2 + (lane & 3) * 2
                at = room + memory.swizzled(row, i % 4 * 2 + (lane >> 4)) + (lane & 12)
                memory.store(at, [rWords[first + i]])
            cute.arch.sync_warp()
            for row in (i + (lane >> 3) for i in range(0, _ROOM_ROWS, 4)):
                (target,) = memory.load(handover.targets + (first + row) * WORD_BYTES)
                lines.append((target, memory.load(room + memory.swizzled(row, lane & 7), 4)))
            cute.arch.sync_warp()
        handover.release()
        _store_lines(results, whole, warp * PANEL_ROW_BYTES + (lane & 7) * VECTOR_BYTES, lines)


@cute.jit
def _pack_columns(rWords: cute.Tensor, acc: list[cute.Tensor], whole: Boolean) -> None:
    """Four words for each of this thread's 16 query rows."""
    values = [
        rO[first + i + j] for first in range(0, ROWS // 2, 4) for i in (0, 1) for rO in acc for j in (0, 2)
    ]
    if whole:
        ptx.write(rWords, ptx.pack(values, "bf16"))
    else:
        ptx.write(rWords, ptx.pack(values, "fp16"))


def _scale_columns(acc: list[cute.Tensor], factors: SharedAddress) -> None:
    mine = factors + place_in_row(cute.arch.lane_idx()) * (2 * WORD_BYTES)
    for first in range(0, ROWS // 2, 4):
        pair = memory.load(mine + column_of(first) * WORD_BYTES, 2, Float32)
        for rO in acc:
            ptx.write(rO, [rO[first + i] * pair[i % 2] for i in range(4)], first)
