"""The sizes that the hardware fixes, and a thread's place in its block."""

import cutlass.cute as cute
from cutlass import Int32

WARP_THREADS = 32
WARPGROUP_WARPS = 4
WARPGROUP_THREADS = WARPGROUP_WARPS * WARP_THREADS

WORD_BYTES = 4
WORD_BITS = 32
VECTOR_BYTES = 16  # the widest access of one thread, and the unit of the swizzle
VECTOR_VALUES = 8  # of 16 bits

# A tile in shared memory is a row of panels, each of which holds this much of every one of its rows.
PANEL_ROW_BYTES = 128
PANEL_COLUMNS = 64  # of 16-bit values
STEP_BYTES = 32  # of each row, that one tensor-core instruction sums over
PANEL_STEPS = PANEL_ROW_BYTES // STEP_BYTES
SWIZZLE_ROWS = 8  # after which its pattern repeats
SWIZZLE_BYTES = SWIZZLE_ROWS * PANEL_ROW_BYTES
MMA_ROWS = 16  # of an accumulator, that one warp holds


def thread_index() -> Int32:
    return cute.arch.thread_idx()[0]


def warp_index(thread: Int32 | None = None) -> Int32:
    """The warp of this thread, or of `thread`. Pass it through `ptx.uniform` before branching on it."""
    # A shift, as `//` would bring the fix-ups of a signed division.
    return (thread_index() if thread is None else thread) >> 5


def warpgroup_of(warp: Int32) -> Int32:
    return warp >> 2


def place_in_warpgroup(warp: Int32) -> Int32:
    return warp & (WARPGROUP_WARPS - 1)
