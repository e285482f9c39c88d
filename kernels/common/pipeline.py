"""A position in a ring of shared-memory stages."""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Int32

from . import hopper, ptx


@dataclass(frozen=True)
class Cursor:
    """Each role keeps its own, and advances it once for every use of a stage."""

    state: cute.Tensor  # the stage, the parity of the laps completed, and that of a buffer outside the ring

    @staticmethod
    def start(lead: Any = 0) -> "Cursor":
        """A cursor that reaches the first stage after `lead` advances."""
        state = ptx.registers(3, Int32, 0)
        state[0] = Int32(-lead)
        return Cursor(state)

    def copy(self) -> "Cursor":
        other = Cursor.start()
        ptx.write(other.state, ptx.read(self.state))
        return other

    def stage(self) -> Int32:
        return self.state[0]

    def advance(self, stages: int) -> None:
        stage, parity, _ = ptx.read(self.state)
        wraps = stage == stages - 1
        ptx.write(self.state, [ptx.select(wraps, 0, stage + 1), parity ^ Int32(wraps)])

    def next_piece(self) -> Int32:
        """Count one use of the buffer outside the ring, and return that use's parity."""
        parity = self.state[2]
        self.state[2] = parity ^ 1
        return parity

    def barrier(self, barriers: Int32) -> Int32:
        """This stage's barrier, in an array that has one for each stage."""
        return barriers + self.stage() * hopper.BARRIER_BYTES

    def wait(self, barriers: Int32) -> None:
        """Wait for this lap's phase."""
        hopper.wait(self.barrier(barriers), self.state[1])

    def wait_free(self, barriers: Int32) -> None:
        """Wait for the previous lap's phase, if there was one."""
        hopper.wait(self.barrier(barriers), self.state[1] ^ 1)
