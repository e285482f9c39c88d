"""Keeping a block's state in shared memory, where a main loop has no registers to spare for it."""

from dataclasses import dataclass, fields
from typing import Any

import cutlass
from cutlass import Int32, Int64

from . import memory, ptx
from .hardware import VECTOR_BYTES, WORD_BYTES
from .typing import Condition, SharedAddress, Word


def size_of(kind: type) -> int:
    """The bytes of a dataclass of Int32 and Int64 fields, in whole vectors."""
    words = sum(2 if field.type is Int64 else 1 for field in fields(kind))
    return -(-words * WORD_BYTES // VECTOR_BYTES) * VECTOR_BYTES


def _join(low: Word, high: Word) -> Int64:
    return ptx.pure("mov.b64 $0, {$1, $2};", Int64, low, high)


@dataclass(frozen=True)
class Parked:
    kind: cutlass.Constexpr
    at: SharedAddress

    def put(self, state: object, *, when: Condition) -> None:
        words = []
        for field in fields(self.kind):
            value = getattr(state, field.name)
            words += [Int32(value), Int32(value >> 32)] if field.type is Int64 else [Int32(value)]
        memory.store(self.at, words + [Int32(0)] * (-len(words) % 4), when=when)

    def get(self) -> Any:
        """An instance of `kind`. The assembler drops the loads of fields that go unused."""
        words = (
            x
            for offset in range(0, size_of(self.kind), VECTOR_BYTES)
            for x in memory.load(self.at + offset, 4)
        )
        return self.kind(
            *(
                _join(next(words), next(words)) if field.type is Int64 else next(words)
                for field in fields(self.kind)
            )
        )
