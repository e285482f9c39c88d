"""How one producer warp fills a ring of K and V tiles for any subset of the consumer warpgroups.

TMA completes a stage's `full` barrier. Every consumer thread arrives on its `empty` one, and the producer
arrives for the warpgroups that a tile is not meant for. Each warpgroup learns of its tiles from a mailbox:
a queue of 16-byte messages with a barrier apiece. A mailbox needs no `empty` barrier, since it holds more
messages than the ring has stages. A message's first word, its header, is kind | position, and a position is
phase * _SLOTS + stage.
"""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from ..common import barriers, memory, ptx
from ..common.barriers import BARRIER_BYTES
from ..common.hardware import WARPGROUP_THREADS, thread_index
from ..common.pipeline import Ring, Stage
from ..common.typing import Index, SharedAddress
from .messages import MESSAGE_BYTES

_SLOTS_LOG2 = 4
_SLOTS = 1 << _SLOTS_LOG2  # of a mailbox
_SLOT_BYTES = 2 * MESSAGE_BYTES  # a message, and then its barrier


def _slot(count: Int32) -> Int32:
    return count & (_SLOTS - 1)


def _lap(count: Int32) -> Int32:
    return count >> _SLOTS_LOG2


class Mailboxes:
    """The ring and the mailboxes in shared memory."""

    def __init__(self, consumers: int, stages: int, stage_bytes: int) -> None:
        assert stages < _SLOTS
        self.consumers, self.everyone = consumers, (1 << consumers) - 1
        self.storage = memory.SharedStorage(
            ring=stages * stage_bytes,
            full=_SLOTS * BARRIER_BYTES,
            empty=_SLOTS * BARRIER_BYTES,
            mail=consumers * _SLOTS * _SLOT_BYTES,
        )
        self.ring = Ring(self.storage, stages, stage_bytes)

    def message(self, consumer: Int32, number: Int32) -> SharedAddress:
        return self.storage["mail"] + (consumer * _SLOTS + _slot(number)) * _SLOT_BYTES

    def initialise(self) -> None:
        thread = thread_index()
        self.ring.init(thread, full=1, empty=WARPGROUP_THREADS * self.consumers)
        barriers.init(
            self.message(_lap(thread), thread) + MESSAGE_BYTES, 1, when=thread < self.consumers * _SLOTS
        )
        barriers.publish()


@dataclass(frozen=True)
class Sender:
    """The producer warp's end. Lane c writes to the mailbox of consumer c."""

    boxes: cutlass.Constexpr[Mailboxes]
    position: cute.Tensor
    posted: cute.Tensor

    @staticmethod
    def start(boxes: Mailboxes) -> "Sender":
        return Sender(boxes, ptx.registers(1, Int32, 0), ptx.registers(1, Int32, 0))

    def post(self, readers: Index, words: list[Index]) -> None:
        """Send a message, which may differ by lane, to the consumers in the bit mask `readers`."""
        lane = cute.arch.lane_idx()
        wanted = (readers >> lane) & 1
        message = self.boxes.message(lane, self.posted[0])
        memory.store(message, words, when=wanted)
        barriers.arrive(message + MESSAGE_BYTES, when=wanted)
        self.posted[0] += wanted

    def acquire(self, readers: Index, kind: Index, payload: list[Index]) -> Stage:
        """Wait for the next stage and announce it. Returns its tile and its `full` barrier."""
        position, ring = self.position[0], self.boxes.ring
        stage = _slot(position)
        barriers.wait(ring.barrier("empty", stage), _lap(position) ^ 1)
        cute.arch.sync_warp()
        self.post(readers, [position | kind, *payload])
        absent = ((readers ^ self.boxes.everyone) >> cute.arch.lane_idx()) & 1
        barriers.arrive(ring.barrier("empty", stage), count=WARPGROUP_THREADS, when=absent)
        self.position[0] = ptx.select(stage == ring.stages - 1, ~position & _SLOTS, position + 1)
        return ring.tile(stage), ring.barrier("full", stage)


@dataclass(frozen=True)
class Receiver:
    """A consumer warpgroup's end."""

    boxes: cutlass.Constexpr[Mailboxes]
    consumer: Int32
    received: cute.Tensor

    @staticmethod
    def start(boxes: Mailboxes, consumer: Int32) -> "Receiver":
        return Receiver(boxes, consumer, ptx.registers(1, Int32, -1))

    def _next(self) -> tuple[SharedAddress, Int32]:
        """The next message's place, and its barrier's phase."""
        number = self.received[0] + 1
        return self.boxes.message(self.consumer, number), _lap(number) & 1

    def peek(self) -> Int32:
        """The next message's header if it has come, or else -1."""
        text = f"mbarrier.test_wait.parity.shared.b64 p, [$1+{MESSAGE_BYTES}], $2; @p ld.shared.b32 $0, [$1];"
        return ptx.uniform(ptx.emit(f"{{ .reg .pred p; {text} }}", *self._next(), updates=[Int32(-1)])[0])

    @cute.jit
    def receive(self, peeked: Index = -1) -> Int32:
        """Take the next message and return its header. Waits, unless `peek` has seen it."""
        header = Int32(peeked)
        if header < 0:
            message, phase = self._next()
            barriers.wait(message + MESSAGE_BYTES, phase)
            header = ptx.uniform(memory.load(message)[0])
        self.received[0] += 1
        return header

    def payload(self) -> list[Int32]:
        """The other three words of the latest message; valid until its stage is released."""
        return memory.load(self.boxes.message(self.consumer, self.received[0]), 4)[1:]

    def wait_for(self, header: Int32) -> SharedAddress:
        """Wait until a message's tile has landed."""
        barriers.wait(self.boxes.ring.barrier("full", _slot(header)), _lap(header) & 1)
        return self.boxes.ring.tile(_slot(header))

    def release(self, header: Int32) -> None:
        """Hand a stage back."""
        barriers.arrive(self.boxes.ring.barrier("empty", _slot(header)))
