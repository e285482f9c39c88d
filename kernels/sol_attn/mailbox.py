"""How one producer warp fills a ring of K and V tiles for any subset of the consumer warpgroups.

TMA completes a stage's `full` barrier. Every consumer thread arrives on its `empty` one, and the producer
arrives for the warpgroups that a tile is not meant for. Each warpgroup learns of its tiles from a mailbox:
a queue of 16-byte messages with a barrier apiece. A mailbox needs no `empty` barrier, since it holds more
messages than the ring has stages. A message's first word is kind | phase << 3 | stage.
"""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Int32

from ..common import barriers, memory, ptx
from ..common.barriers import BARRIER_BYTES
from ..common.pipeline import Ring
from .blocks import TILE_BYTES

CONSUMERS = 3
STAGES = 7
_MESSAGES = 8
_MESSAGE_BYTES = 32  # with its barrier
STORAGE = memory.SharedStorage(
    ring=STAGES * 2 * TILE_BYTES,
    full=8 * BARRIER_BYTES,
    empty=8 * BARRIER_BYTES,
    mail=CONSUMERS * _MESSAGES * _MESSAGE_BYTES,
)
_RING = Ring(STORAGE, STAGES, 2 * TILE_BYTES)
assert STAGES < _MESSAGES


def _message(consumer: Int32, number: Int32) -> Int32:
    return STORAGE["mail"] + (consumer * _MESSAGES + (number & (_MESSAGES - 1))) * _MESSAGE_BYTES


def initialise() -> None:
    thread = cute.arch.thread_idx()[0]
    _RING.init(thread, full=1, empty=128 * CONSUMERS)
    barriers.init(_message(thread >> 3, thread) + 16, 1, when=thread < CONSUMERS * _MESSAGES)
    barriers.publish()


@dataclass(frozen=True)
class Sender:
    """The producer warp's end. Lane c writes to the mailbox of consumer c."""

    position: cute.Tensor  # phase << 3 | stage
    posted: cute.Tensor

    @staticmethod
    def start() -> "Sender":
        return Sender(ptx.registers(1, Int32, 0), ptx.registers(1, Int32, 0))

    def post(self, readers: Any, words: list[Any]) -> None:
        """Send a message, which may differ by lane, to the consumers in the bit mask `readers`."""
        lane = cute.arch.lane_idx()
        wanted = (readers >> lane) & 1
        message = _message(lane, self.posted[0])
        memory.store(message, words, when=wanted)
        barriers.arrive(message + 16, when=wanted)
        self.posted[0] += wanted

    def acquire(self, readers: Any, kind: Any, payload: list[Any]) -> tuple[Int32, Int32]:
        """Wait for the next stage and announce it. Returns the stage and its `full` barrier."""
        position = self.position[0]
        barriers.wait(_RING.barrier("empty", position & 7), (position >> 3) ^ 1)
        cute.arch.sync_warp()
        self.post(readers, [position | kind, *payload])
        absent = ((readers ^ ((1 << CONSUMERS) - 1)) >> cute.arch.lane_idx()) & 1
        barriers.arrive(_RING.barrier("empty", position & 7), count=128, when=absent)
        self.position[0] = ptx.select((position & 7) == STAGES - 1, ~position & 8, position + 1)
        return _RING.tile(position & 7), _RING.barrier("full", position & 7)


@dataclass(frozen=True)
class Receiver:
    """A consumer warpgroup's end."""

    consumer: Int32
    received: cute.Tensor

    @staticmethod
    def start(consumer: Int32) -> "Receiver":
        return Receiver(consumer, ptx.registers(1, Int32, -1))

    def _next(self) -> tuple[Int32, Int32]:
        """The next message's place, and its barrier's phase."""
        number = self.received[0] + 1
        return _message(self.consumer, number), (number >> 3) & 1

    def peek(self) -> Int32:
        """The next message's first word if it has come, or else -1."""
        text = "mbarrier.test_wait.parity.shared.b64 p, [$1+16], $2; @p ld.shared.b32 $0, [$1];"
        return ptx.uniform(ptx.emit(f"{{ .reg .pred p; {text} }}", *self._next(), updates=[Int32(-1)])[0])

    @cute.jit
    def receive(self, peeked: Any = -1) -> Int32:
        """Take the next message and return its first word. Waits, unless `peek` has seen it."""
        header = Int32(peeked)
        if header < 0:
            message, phase = self._next()
            barriers.wait(message + 16, phase)
            header = ptx.uniform(memory.load(message)[0])
        self.received[0] += 1
        return header

    def payload(self) -> list[Int32]:
        """The other three words of the latest message; valid until its stage is released."""
        return memory.load(_message(self.consumer, self.received[0]), 4)[1:]


def wait_for(header: Int32) -> Int32:
    """Wait until a message's tile has landed, and return its address."""
    barriers.wait(_RING.barrier("full", header & 7), (header >> 3) & 1)
    return _RING.tile(header & 7)


def release(header: Int32) -> None:
    """Hand a stage back."""
    barriers.arrive(_RING.barrier("empty", header & 7))
