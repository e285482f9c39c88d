"""The shared memory of the SM90 kernel: a ring of slots, what goes with each block of keys, and Q.

A block's values fill two slots, one for each accumulator warpgroup, so that the ring can hold two and a
half blocks where three would not fit. Its last panel of keys is not part of the values. That panel, which
the scorer overwrites with the weights, and some notes make up the block's stage. A stage needs no `empty`
barrier: there are enough of them that one is free by the time its block's second slot is.

Each piece's Q takes one slot, from which the scorer moves the first panels to registers. The rest stays.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32

from ..common import hopper, memory
from ..common.hopper import BARRIER_BYTES
from ..common.pipeline import Cursor
from .schedule import BLOCK

ROWS = 64
PANEL_BYTES = BLOCK * 128
_NOTES = {  # and their bytes
    "rescale": 4 * ROWS,  # what multiplies each row before this block is added
    "normalise": 4 * ROWS,  # and after the piece's last block
    "targets": 4 * ROWS,  # where each row then goes
    "valid": 16,  # a bit for each selected key, 16 in each word
    "ending": 16,
}
# The bits of the note "ending".
ENDS_PIECE, IS_WHOLE, MORE_PIECES = 1, 2, 4


@dataclass(frozen=True)
class Position:
    slot: Cursor
    stage: Cursor

    @staticmethod
    def start() -> "Position":
        return Position(Cursor.start(), Cursor.start())


class Stages:
    def __init__(self, slots: int, slot_panels: int, passing_panels: int) -> None:
        """`passing_panels` of Q go through a slot."""
        self.slots, self.slot_panels, self.passing_panels = slots, slot_panels, passing_panels
        self.count = (slots + 1) // 2
        # The producer reaches `full` by an offset from `empty`, and racecheck misreads a negative one.
        self._barriers = {  # how many, and their arrivals
            "empty": (slots, 128),
            "full": (slots, hopper.FILL_ARRIVALS),
            "scored": (self.count, 128),
            "resume": (self.count, 128),
            "queries_empty": (1, 128),
        }
        sizes = {
            "slots": slots * slot_panels * PANEL_BYTES,
            "weights": self.count * PANEL_BYTES,
            "queries": (2 * slot_panels + 1 - passing_panels) * PANEL_BYTES,
            **{name: self.count * size for name, size in _NOTES.items()},
            **{name: count * BARRIER_BYTES for name, (count, _) in self._barriers.items()},
            "has_work": 4,
        }
        self._offsets, self.bytes = memory.lay_out(sizes)
        assert self.bytes <= 227 * 1024

    def at(self, name: str) -> Int32:
        return memory.shared_base() + self._offsets[name]

    def slot(self, cursor: Cursor) -> Int32:
        return self.at("slots") + cursor.stage() * (self.slot_panels * PANEL_BYTES)

    def weights(self, stage: Int32) -> Int32:
        return self.at("weights") + stage * PANEL_BYTES

    def note(self, name: str, stage: Int32) -> Int32:
        return self.at(name) + stage * _NOTES[name]

    def initialise(self) -> None:
        """One warp calls this."""
        lane = cute.arch.lane_idx()
        for name, (count, arrivals) in self._barriers.items():
            hopper.init_barrier(self.at(name) + lane * BARRIER_BYTES, arrivals, when=lane < count)
