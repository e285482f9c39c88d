"""A ring of K and V tiles that one producer warp fills for any subset of the consumer warpgroups.

Each slot has a `full` barrier, which TMA completes, and an `empty` one, on which every consumer
thread arrives; the producer arrives for the warpgroups that a tile is not meant for. Each warpgroup learns of
its tiles from a mailbox: a queue of 16-byte messages with a barrier apiece. A mailbox needs no `empty`
barrier, since it holds more messages than the ring has slots.
"""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Int32

from ..common import hopper, memory, ptx
from ..common.hopper import BARRIER_BYTES
from .blocks import TILE_BYTES

CONSUMERS = 3
SLOTS = 7
SLOT_BYTES = 2 * TILE_BYTES
_LETTERS = 8
_LETTER_BYTES = 32  # a message, then its barrier
_FULL = SLOTS * SLOT_BYTES
_EMPTY = _FULL + 8 * BARRIER_BYTES
_MAIL = _EMPTY + 8 * BARRIER_BYTES
SHARED_BYTES = _MAIL + CONSUMERS * _LETTERS * _LETTER_BYTES
assert SLOTS < _LETTERS
assert SHARED_BYTES <= 227 * 1024

# A message's first word is kind | parity << 3 | slot. The kinds are in the order that loops test them.
KEYS, MASKED_KEYS, QUERIES, STOP = 0, 16, 32, 48


def _letter(consumer: Int32, number: Int32) -> Int32:
    return memory.shared_base() + _MAIL + (consumer * _LETTERS + (number & (_LETTERS - 1))) * _LETTER_BYTES


def _barrier(offset: int, header: Int32) -> Int32:
    return memory.shared_base() + offset + (header & 7) * BARRIER_BYTES


def tile_of(header: Int32) -> Int32:
    return memory.shared_base() + (header & 7) * SLOT_BYTES


@cute.jit
def initialise() -> None:
    thread = cute.arch.thread_idx()[0]
    if thread < SLOTS:
        hopper.init_barrier(_barrier(_FULL, thread), 1)
        hopper.init_barrier(_barrier(_EMPTY, thread), 128 * CONSUMERS)
    if thread < CONSUMERS * _LETTERS:
        hopper.init_barrier(_letter(thread >> 3, thread) + 16, 1)
    hopper.publish_barriers()


@dataclass(frozen=True)
class Sender:
    """The producer warp's end. Lane c writes to the mailbox of consumer c."""

    position: cute.Tensor  # parity << 3 | slot
    posted: cute.Tensor

    @staticmethod
    def start() -> "Sender":
        return Sender(ptx.registers(1, Int32, 0), ptx.registers(1, Int32, 0))

    def post(self, readers: Any, words: list[Any]) -> None:
        """Send a message, which may differ by lane, to the consumers in the bit mask `readers`."""
        lane = cute.arch.lane_idx()
        wanted = (readers >> lane) & 1
        letter = _letter(lane, self.posted[0])
        memory.store(letter, words, when=wanted)
        hopper.arrive(letter + 16, when=wanted)
        self.posted[0] += wanted

    def claim(self, readers: Any, kind: Any, payload: list[Any]) -> tuple[Int32, Int32]:
        """Wait for the next slot and announce it. Returns the slot and its `full` barrier."""
        position = self.position[0]
        hopper.wait(_barrier(_EMPTY, position), (position >> 3) ^ 1)
        cute.arch.sync_warp()
        self.post(readers, [position | kind, *payload])
        absent = ((readers ^ ((1 << CONSUMERS) - 1)) >> cute.arch.lane_idx()) & 1
        hopper.arrive(_barrier(_EMPTY, position), count=128, when=absent)
        self.position[0] = ptx.select((position & 7) == SLOTS - 1, ~position & 8, position + 1)
        return tile_of(position), _barrier(_FULL, position)


@dataclass(frozen=True)
class Receiver:
    """A consumer warpgroup's end."""

    consumer: Int32
    received: cute.Tensor

    @staticmethod
    def start(consumer: Int32) -> "Receiver":
        return Receiver(consumer, ptx.registers(1, Int32, -1))

    def _next(self) -> tuple[Int32, Int32]:
        """The next message's place, and its barrier's parity."""
        number = self.received[0] + 1
        return _letter(self.consumer, number), (number >> 3) & 1

    def peek(self) -> Int32:
        """The next message's first word if it has come, or else -1."""
        text = "mbarrier.test_wait.parity.shared.b64 p, [$1+16], $2; @p ld.shared.b32 $0, [$1];"
        return ptx.uniform(ptx.emit(f"{{ .reg .pred p; {text} }}", *self._next(), updates=[Int32(-1)])[0])

    @cute.jit
    def receive(self, peeked: Any = -1) -> Int32:
        """Take the next message and return its first word. Waits, unless `peek` has seen it."""
        header = Int32(peeked)
        if header < 0:
            letter, parity = self._next()
            hopper.wait(letter + 16, parity)
            header = ptx.uniform(memory.load(letter)[0])
        self.received[0] += 1
        return header

    def payload(self) -> list[Int32]:
        """The other three words of the latest message; valid until its slot is released."""
        return memory.load(_letter(self.consumer, self.received[0]), 4)[1:]


def wait_for(header: Int32) -> Int32:
    """Wait until a message's tile has landed, and return its address."""
    hopper.wait(_barrier(_FULL, header), (header >> 3) & 1)
    return tile_of(header)


def release(header: Int32) -> None:
    """Hand a slot back."""
    hopper.arrive(_barrier(_EMPTY, header))
