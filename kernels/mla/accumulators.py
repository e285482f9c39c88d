"""The value half of the SM90 kernel: a warpgroup's 256 columns of the output, for 64 rows."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..common import hopper, memory, ptx, wgmma
from ..common.softmax import column_of, rescale
from .rows import Queries, Results
from .schedule import BLOCK, Piece
from .stages import PANEL_BYTES, ROWS

COLUMNS = 256
_STEPS = BLOCK // 16


class Direct:
    """O += P V, with both operands in shared memory. `warp` counts the 8 accumulator warps."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def zeros(self) -> list[cute.Tensor]:
        # Two products of 128 columns: the assembler refuses one of 256 in a block of 512 threads.
        return [ptx.registers(COLUMNS // 4, Float32, 0.0) for _ in range(2)]

    def scale(self, acc: list[cute.Tensor], factors: Int32, warp: Int32) -> None:
        """Multiply each row by its float at `factors`; nearly always they are all 1."""
        at = factors + ((warp & 3) * 16 + (cute.arch.lane_idx() >> 2)) * 4
        mine = [memory.load(at + 32 * half, kind=Float32)[0] for half in (0, 1)]
        rescale(acc, mine)

    def add(self, acc: list[cute.Tensor], sP: Int32, sV: Int32, warp: Int32, first_half: Int32) -> None:
        """Add a stage's values, and arrive at `first_half` once its first half has been read."""
        for i, rO in enumerate(acc):
            values = wgmma.down_columns(sV + (4 * i + (warp >> 2) * 2) * PANEL_BYTES, PANEL_BYTES, _STEPS)
            wgmma.start(rO, wgmma.along_rows(sP, PANEL_BYTES, _STEPS), values, self.dtype)
        wgmma.finish(acc[0], pending=1)
        hopper.release(first_half)
        wgmma.finish(acc[1])

    def store(
        self, acc: list[cute.Tensor], queries: Queries, results: Results, piece: Piece, warp: Int32
    ) -> None:
        kv_head, first_row = queries.tile(ROWS)
        for half in (0, 1):
            index = first_row + (warp & 3) * 16 + (cute.arch.lane_idx() >> 2) + 8 * half
            row = queries.row(piece.request, kv_head, index)
            for i, rO in enumerate(acc):
                results.store_row(rO, half, row, i * 256 + (warp >> 2) * 128, piece, self.dtype)


def _to_fp16(word: Int32) -> list[Int32]:
    """Two keys by two columns of e4m3, as each column's pair of keys."""
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
    return ptx.emit(text, ptx.permute(word, 0x3120), returns=[Int32] * 2, pure=True)


class Transposed:
    """For FP8 values, O^T += V^T P^T in fp16: wgmma cannot transpose bytes, but ldmatrix nearly can.

    A warp owns 64 columns, as four products of 16. In each, lane / 4 holds two adjacent columns, and the
    accumulator's own columns are the query rows. The weights thus keep 11 bits where e4m3 has 4.
    """

    dtype = "fp16"

    def zeros(self) -> list[cute.Tensor]:
        return [ptx.registers(ROWS // 2, Float32, 0.0) for _ in range(4)]

    @cute.jit
    def scale(self, acc: list[cute.Tensor], factors: Int32, warp: Int32) -> None:
        lane = cute.arch.lane_idx()
        some = memory.load(factors + lane * 8, 2, Float32)
        if cute.arch.vote_any_sync((some[0] != 1.0) | (some[1] != 1.0)):
            _scale_columns(acc, factors + (lane & 3) * 8)

    def add(self, acc: list[cute.Tensor], sP: Int32, sV: Int32, warp: Int32, first_half: Int32) -> None:
        weights = wgmma.along_rows(sP, PANEL_BYTES, _STEPS)
        order = [(half, i) for half in (0, 1) for i in range(4)]
        for n, (half, i) in enumerate(order):
            at = sV + (warp >> 1) * PANEL_BYTES + memory.swizzled(cute.arch.lane_idx(), (warp & 1) * 4 + i)
            words = memory.load_matrices(at + half * 32 * 128, transposed=True)
            if n >= 2:
                wgmma.finish(acc[order[n - 2][1]], pending=1)  # there are registers for two sets of fragments
            values = wgmma.in_registers([x for word in words for x in _to_fp16(word)])
            wgmma.start(acc[i], values, weights[2 * half : 2 * half + 2], "fp16")
        hopper.sync_and_release(first_half)
        for rO in acc[-2:]:
            wgmma.finish(rO)

    @cute.jit
    def store(
        self, acc: list[cute.Tensor], queries: Queries, results: Results, piece: Piece, warp: Int32
    ) -> None:
        kv_head, first_row = queries.tile(ROWS)
        lane = cute.arch.lane_idx()
        column = warp * 64 + (lane >> 2) * 2
        for group in cutlass.range_constexpr(0, ROWS // 2, 4):
            if first_row + column_of(group) < queries.rows:
                for i in cutlass.range_constexpr(group, group + 2):
                    row = queries.row(piece.request, kv_head, first_row + column_of(i) + (lane & 3) * 2)
                    out = results.out(row) + Int64(column * 2)
                    partial = results.partial(piece.slot(cute.arch.block_idx()[1]), row) + Int64(column * 4)
                    for j in cutlass.range_constexpr(4):
                        pair = [acc[j][i], acc[j][i + 2]]
                        memory.store(out + j * 32, ptx.pack(pair, "bf16"), when=row.inside & piece.is_whole())
                        memory.store(partial + j * 64, pair, when=row.inside & (piece.parts > 1))


def _scale_columns(acc: list[cute.Tensor], factors: Int32) -> None:
    for first in range(0, ROWS // 2, 4):
        pair = memory.load(factors + column_of(first) * 4, 2, Float32)
        for rO in acc:
            ptx.write(rO, [rO[first + i] * pair[i % 2] for i in range(4)], first)
