"""Shared memory on SM90 and SM100: a ring of stages, what goes with each block of keys, and Q.

A block's values fill two stages, one for each accumulator warpgroup, so that the ring can hold two and a
half blocks where three would not fit. Its last panel of keys is not part of the values. That panel, which
the scorer overwrites with the probabilities, and some notes make up the block's buffer. A buffer needs no
`empty` barrier: there are enough of them that one is free by the time its block's second stage is.

The first panels of a split's Q pass through a stage, from which the scorer moves them to
registers or tensor memory. The rest stays.
"""

from dataclasses import dataclass
from enum import auto

import cutlass.cute as cute
from cutlass import Int32

from ..common import barriers, memory
from ..common.barriers import BARRIER_BYTES
from ..common.hardware import (
    MMA_ROWS,
    PANEL_ROW_BYTES,
    VECTOR_BYTES,
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    WORD_BYTES,
)
from ..common.pipeline import PipelineState, Ring
from ..common.typing import SharedAddress
from .scheduler import BLOCK
from .tilings import Stages

ROWS = 64
PANEL_BYTES = BLOCK * PANEL_ROW_BYTES
WARP_BYTES = MMA_ROWS * PANEL_ROW_BYTES  # of a warp's rows in a panel
_NOTES = {  # and their bytes
    "rescale": WORD_BYTES * ROWS,  # what multiplies each row before this block is added
    "normalise": WORD_BYTES * ROWS,  # and after the split's last block
    "targets": WORD_BYTES * ROWS,  # where each row then goes
    "valid": WORD_BYTES
    * WARPGROUP_WARPS,  # a bit for each selected key, in the low half of each producing warp's word
    "ending": VECTOR_BYTES,
}
# The bits of the note "ending".
ENDS_SPLIT, IS_WHOLE, MORE_SPLITS = 1, 2, 4


class Barrier(barriers.NamedBarriers):
    """The SM100 kernels have only those from SURVEY on."""

    SCORER = auto()  # it has read the panel that the probabilities replace
    ACCUMULATOR_0 = auto()  # it has read the stage that its result leaves through
    ACCUMULATOR_1 = auto()
    READY = auto()  # the mbarriers are initialised
    WORK = auto()  # it is known whether the block has work
    SURVEY = auto()  # of a sparse producer's warps: see `skipping`
    TRADE = auto()  # between a pair's softmax warps
    TRADE_AND_VOTE = auto()


@dataclass(frozen=True)
class Position:
    stage: PipelineState
    buffer: PipelineState

    @staticmethod
    def start() -> "Position":
        return Position(PipelineState.start(), PipelineState.start())


class Storage(memory.SharedStorage):
    def __init__(self, ring: Stages, *, readers: int = WARPGROUP_THREADS, **regions: int) -> None:
        """A stage, or Q, is free once its `readers` arrive."""
        stages, stage_panels, passing_panels = ring.count, ring.panels, ring.passing_panels
        self.stages, self.stage_panels, self.passing_panels = stages, stage_panels, passing_panels
        self.buffers = -(-stages // ring.halves)
        # The producer reaches `full` by an offset from `empty`, and racecheck misreads a negative one.
        self._barriers = {  # how many, and their arrivals
            "empty": (stages, readers),
            "full": (stages, barriers.FILL_ARRIVALS),
            "scored": (self.buffers, WARPGROUP_THREADS),
            "resume": (self.buffers, WARPGROUP_THREADS),
            "queries_empty": (1, readers),
        }
        super().__init__(
            ring=stages * stage_panels * PANEL_BYTES,
            probabilities=self.buffers * PANEL_BYTES,
            queries=(2 * stage_panels + 1 - passing_panels) * PANEL_BYTES,
            **{name: self.buffers * size for name, size in _NOTES.items()},
            survey=WORD_BYTES * WARPGROUP_WARPS,
            **regions,
            **{name: count * BARRIER_BYTES for name, (count, _) in self._barriers.items()},
            has_work=WORD_BYTES,
            blocks=WORD_BYTES,
        )
        self.ring = Ring(self, stages, stage_panels * PANEL_BYTES)

    def probabilities(self, buffer: Int32) -> SharedAddress:
        return self["probabilities"] + buffer * PANEL_BYTES

    def note(self, name: str, buffer: Int32) -> SharedAddress:
        return self[name] + buffer * _NOTES[name]

    def initialise(self) -> None:
        """One warp calls this."""
        lane = cute.arch.lane_idx()
        for name, (count, arrivals) in self._barriers.items():
            barriers.init(self[name] + lane * BARRIER_BYTES, arrivals, when=lane < count)
