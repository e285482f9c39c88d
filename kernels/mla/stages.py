"""The shared memory of the SM90 kernel: a ring of key tiles, the queries, and barriers.

A stage holds 64 keys. Its last panel is not part of the values, so the scorer overwrites it with the
weights. A stage goes round three barriers: `full` (producer), `scored` (scorer), `empty` (accumulators).
With only two stages a refill is on the critical path, so each stage fills and empties in two halves:
the first is refilled while the second is still being read, and scored while the second lands.
"""

import cutlass.cute as cute
from cutlass import Int32

from ..common import hopper, memory
from ..common.hopper import BARRIER_BYTES
from .schedule import BLOCK

ROWS = 64
PANEL_BYTES = BLOCK * 128
_ARRIVALS = {
    "full0": 128,
    "full1": 128,
    "scored": 4,
    "empty0": 8,
    "empty1": 8,
    "queries_full": 128,
    "queries_empty": 4,
}
_NOTES = ("rescale", "normalise", "bias")  # 64 floats each: two by query row, one by key


class Stages:
    def __init__(self, count: int, panels: int) -> None:
        self.count = count
        self.panels = panels
        self.halves = (range(panels // 2), range(panels // 2, panels))
        self._queries = count * panels * PANEL_BYTES
        self._notes = self._queries + panels * PANEL_BYTES
        self._barriers = self._notes + count * len(_NOTES) * 256
        self.bytes = self._barriers + len(_ARRIVALS) * count * BARRIER_BYTES
        assert self.bytes <= 227 * 1024

    def tile(self, stage: Int32) -> Int32:
        return memory.shared_base() + stage * (self.panels * PANEL_BYTES)

    def weights(self, stage: Int32) -> Int32:
        return self.tile(stage) + (self.panels - 1) * PANEL_BYTES

    def queries(self) -> Int32:
        return memory.shared_base() + self._queries

    def note(self, name: str, stage: Int32) -> Int32:
        return memory.shared_base() + self._notes + (stage * len(_NOTES) + _NOTES.index(name)) * 256

    def barriers(self, name: str) -> Int32:
        return (
            memory.shared_base() + self._barriers + list(_ARRIVALS).index(name) * self.count * BARRIER_BYTES
        )

    @cute.jit
    def initialise(self) -> None:
        stage = cute.arch.thread_idx()[0]
        if stage < self.count:
            self._initialise(stage)
        hopper.publish_barriers()

    def _initialise(self, stage: Int32) -> None:
        for name, arrivals in _ARRIVALS.items():
            hopper.init_barrier(self.barriers(name) + stage * BARRIER_BYTES, arrivals)
