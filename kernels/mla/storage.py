"""Shared memory on SM90 and SM100: a ring of stages, what goes with each block of keys, and Q.

A block's values fill two stages, one for each accumulator warpgroup, so that the ring can hold two and a
half blocks where three would not fit. Its last panel of keys is not part of the values. That panel, which
the scorer overwrites with the probabilities, and some notes make up the block's buffer. A buffer needs no
`empty` barrier: there are enough of them that one is free by the time its block's second stage is.

The first panels of a split's Q pass through one or more stages, from which the scorer moves them to
registers or tensor memory. The rest stays.
"""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Int32

from ..common import barriers, memory
from ..common.barriers import BARRIER_BYTES
from ..common.pipeline import PipelineState, Ring
from .scheduler import BLOCK

ROWS = 64
PANEL_BYTES = BLOCK * 128
_NOTES = {  # and their bytes
    "rescale": 4 * ROWS,  # what multiplies each row before this block is added
    "normalise": 4 * ROWS,  # and after the split's last block
    "targets": 4 * ROWS,  # where each row then goes
    "valid": 16,  # a bit for each selected key, 16 in each word
    "ending": 16,
}
# The bits of the note "ending".
ENDS_SPLIT, IS_WHOLE, MORE_SPLITS = 1, 2, 4


@dataclass(frozen=True)
class Position:
    stage: PipelineState
    buffer: PipelineState

    @staticmethod
    def start() -> "Position":
        return Position(PipelineState.start(), PipelineState.start())


class Storage(memory.SharedStorage):
    def __init__(
        self,
        stages: int,
        stage_panels: int,
        passing_panels: int,
        rows: int = ROWS,
        readers: int = 128,
        **regions: int,
    ) -> None:
        """`passing_panels` of Q go through a stage. A stage, or Q, is free once its `readers` arrive."""
        self.stages, self.stage_panels, self.passing_panels = stages, stage_panels, passing_panels
        self.rows, self.buffers = rows, (stages + 1) // 2
        self.passing_rows = ROWS * stage_panels // max(passing_panels, stage_panels)  # in one stage
        # The producer reaches `full` by an offset from `empty`, and racecheck misreads a negative one.
        self._barriers = {  # how many, and their arrivals
            "empty": (stages, readers),
            "full": (stages, barriers.FILL_ARRIVALS),
            "scored": (self.buffers, 128),
            "resume": (self.buffers, 128),
            "queries_empty": (1, readers),
        }
        super().__init__(
            ring=stages * stage_panels * PANEL_BYTES,
            probabilities=self.buffers * PANEL_BYTES,
            queries=(2 * stage_panels + 1 - passing_panels) * rows * 128,
            **{name: self.buffers * size for name, size in _NOTES.items()},
            survey=16,
            **{name: count * BARRIER_BYTES for name, (count, _) in self._barriers.items()},
            **regions,
            has_work=4,
            blocks=4,
        )
        self.ring = Ring(self, stages, stage_panels * PANEL_BYTES)

    def probabilities(self, buffer: Int32) -> Int32:
        return self["probabilities"] + buffer * PANEL_BYTES

    def note(self, name: str, buffer: Int32) -> Int32:
        return self[name] + buffer * _NOTES[name]

    def initialise(self) -> None:
        """One warp calls this."""
        lane = cute.arch.lane_idx()
        for name, (count, arrivals) in self._barriers.items():
            barriers.init(self[name] + lane * BARRIER_BYTES, arrivals, when=lane < count)
