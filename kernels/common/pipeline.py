"""The ring of shared-memory stages through which a producer passes tiles to its consumers."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from . import barriers, ptx
from .barriers import BARRIER_BYTES
from .memory import SharedStorage, shared_base
from .typing import Index, SharedAddress

Stage = tuple[SharedAddress, SharedAddress]  # its tile, and one of its mbarriers


@dataclass(frozen=True)
class PipelineState:
    """A place in a ring. Each role keeps its own, and advances it once for every use of a stage."""

    registers: cute.Tensor  # the stage, its phase, and the phase of Q's buffer outside the ring

    @staticmethod
    def start(lead: Index = 0) -> "PipelineState":
        """A state that reaches the first stage after `lead` advances."""
        registers = ptx.registers(3, Int32, 0)
        registers[0] = Int32(-lead)
        return PipelineState(registers)

    def copy(self) -> "PipelineState":
        other = PipelineState.start()
        ptx.write(other.registers, ptx.read(self.registers))
        return other

    def stage(self) -> Int32:
        return self.registers[0]

    def advance(self, stages: int) -> None:
        stage, phase, _ = ptx.read(self.registers)
        wraps = stage == stages - 1
        ptx.write(self.registers, [ptx.select(wraps, 0, stage + 1), phase ^ Int32(wraps)])

    def next_query_phase(self) -> Int32:
        """Count one use of Q's buffer, and return that use's phase."""
        phase = self.registers[2]
        self.registers[2] = phase ^ 1
        return phase

    def barrier(self, array: SharedAddress) -> SharedAddress:
        """This stage's mbarrier, in an array that has one for each stage."""
        return array + self.stage() * BARRIER_BYTES

    def wait(self, array: SharedAddress, *, previous_lap: bool = False) -> None:
        barriers.wait(self.barrier(array), self.registers[1] ^ int(previous_lap))


class Ring:
    """`stages` tiles in the region "ring" of a storage, with their mbarriers in "full" and "empty".

    The odd stages of an even number may be smaller than the others, and have `odd_bytes`.
    """

    def __init__(self, storage: SharedStorage, stages: int, stage_bytes: int, odd_bytes: int = 0) -> None:
        self.storage, self.stages, self.stage_bytes = storage, stages, stage_bytes
        self.saving = stage_bytes - (odd_bytes or stage_bytes)
        assert not self.saving or stages % 2 == 0

    def init(self, thread: Int32, **arrivals: int) -> None:
        for name, count in arrivals.items():
            barriers.init(self.barrier(name, thread), count, when=thread < self.stages)

    def tile(self, stage: Index) -> SharedAddress:
        return self.storage["ring"] + self.offset(stage)

    def offset(self, stage: Index) -> Index:
        return stage * self.stage_bytes - (stage >> 1) * self.saving

    def barrier(self, name: str, stage: Index) -> SharedAddress:
        return self.storage[name] + stage * BARRIER_BYTES

    def acquire(self, state: PipelineState, name: str = "full") -> Stage:
        """The producer waits until the next stage is free. Returns its tile and the mbarrier to complete."""
        state.wait(self.storage["empty"], previous_lap=True)
        return self.take(state, name)

    def wait(self, state: PipelineState) -> Stage:
        """A consumer waits until the next stage is full. Returns its tile and its "empty" mbarrier."""
        state.wait(self.storage["full"])
        return self.take(state, "empty")

    def take(self, state: PipelineState, name: str) -> Stage:
        """Pass the next stage with no wait. Returns its tile and its mbarrier of this name."""
        stage = state.stage()
        state.advance(self.stages)
        return self.tile(stage), self.barrier(name, stage)


@dataclass(frozen=True)
class PinnedRing:
    """A `Ring` for a loop where cycles count. The assembler would read the base address in each step."""

    ring: cutlass.Constexpr
    base: SharedAddress

    @staticmethod
    def of(ring: Ring) -> "PinnedRing":
        return PinnedRing(ring, ptx.uniform(shared_base()))

    def __getitem__(self, region: str) -> SharedAddress:
        return self.base + self.ring.storage.offsets[region]

    def acquire(self, state: PipelineState) -> Stage:
        state.wait(self["empty"], previous_lap=True)
        return self.take(state, "full")

    def wait(self, state: PipelineState) -> Stage:
        state.wait(self["full"])
        return self.take(state, "empty")

    def take(self, state: PipelineState, name: str) -> Stage:
        taken = self["ring"] + self.ring.offset(state.stage()), state.barrier(self[name])
        state.advance(self.ring.stages)
        return taken
