"""Writing an accumulator's rows straight from registers to global memory."""

import cutlass.cute as cute
from cutlass import Boolean, Int64

from . import memory, ptx


def store_row(rO: cute.Tensor, row: int, at: Int64, dtype: str, *, when: Boolean) -> None:
    """Store this thread's `row` (0 or 1) of an accumulator in the row that starts at `at`.

    The whole warp calls this. Each instruction writes whole 32-byte sectors.
    """
    lane = cute.arch.lane_idx() & 3
    pairs = [[rO[i + 2 * row], rO[i + 2 * row + 1]] for i in range(0, cute.size(rO), 4)]
    if dtype == "fp32":
        start = at + Int64(lane * 8)
        for i, pair in enumerate(pairs):
            memory.store(start + 32 * i, pair, when=when)
        return
    # Neighbouring lanes trade a word, so that each holds four adjacent columns out of sixteen.
    odd = (lane & 1) == 1
    start = at + Int64((lane & 1) * 16 + (lane >> 1) * 8)
    for i in range(0, len(pairs), 2):
        left, right = ptx.pack(pairs[i] + pairs[i + 1], dtype)
        traded = ptx.shuffle_xor(ptx.select(odd, left, right), 1)
        words = [ptx.select(odd, traded, left), ptx.select(odd, right, traded)]
        memory.store(start + 16 * i, words, when=when)
