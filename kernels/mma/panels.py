"""Operands in swizzled panels of shared memory, as wgmma and tcgen05 describe them.

An operand is a list with one entry for each step of 32 bytes along the summed dimension.
"""

from typing import NamedTuple

from cutlass import Int32

from ..common.hardware import PANEL_ROW_BYTES, PANEL_STEPS, STEP_BYTES, SWIZZLE_BYTES
from ..common.typing import SharedAddress

# A matrix descriptor counts in units of 16 bytes. Its low word is the address, and from bit 16 the distance
# between panels. Its high word is the distance between groups of 8 rows, and the kind of swizzle.
_UNIT_LOG2, _LEADING, _SWIZZLE_128 = 4, 16, 1 << 30
DESCRIPTOR_HIGH = SWIZZLE_BYTES >> _UNIT_LOG2 | _SWIZZLE_128


class Shared(NamedTuple):
    """One step of an operand in shared memory."""

    base: Int32  # the tile's address / 16
    low: int  # what the descriptor's low word adds to that
    transposed: bool

    def after(self, panels: int) -> "Shared":
        """A transposed step, less its first panels."""
        return self._replace(low=self.low + panels * (self.low >> _LEADING))


def along_rows(tile: SharedAddress, panel_bytes: int, steps: int) -> list[Shared]:
    """A tile whose columns are summed over: Q, K or P."""
    base, leading = tile >> _UNIT_LOG2, 1 << _LEADING
    starts = [step // PANEL_STEPS * panel_bytes + step % PANEL_STEPS * STEP_BYTES for step in range(steps)]
    return [Shared(base, (start >> _UNIT_LOG2) + leading, False) for start in starts]


def down_columns(tile: SharedAddress, panel_bytes: int, steps: int, step_rows: int = 16) -> list[Shared]:
    """A tile whose rows are summed over: V."""
    base, leading = tile >> _UNIT_LOG2, panel_bytes >> _UNIT_LOG2 << _LEADING
    starts = [step * step_rows * PANEL_ROW_BYTES for step in range(steps)]
    return [Shared(base, (start >> _UNIT_LOG2) + leading, True) for start in starts]
