"""Loads, stores and copies by byte address: Int64 in global memory, Int32 in shared memory.

They are inline PTX because the DSL's own take no predicate, and a branch around each would keep the
assembler from batching them. A tile in shared memory is a row of panels: 128 bytes of each of its rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint8

from .hardware import PANEL_ROW_BYTES, SWIZZLE_BYTES, SWIZZLE_ROWS, VECTOR_BYTES, WORD_BYTES
from .ptx import emit, guarded, operand_list, pure, select, uniform
from .typing import (
    Address,
    Condition,
    GlobalAddress,
    Index,
    Operand,
    Register,
    RegisterT,
    SharedAddress,
    Word,
)


def stride_bytes(tensor: cute.Tensor, dim: int) -> Int64:
    return Int64(tensor.stride[dim]) * (tensor.element_type.width // 8)


def address(tensor: cute.Tensor, *index: Index | Int64) -> GlobalAddress:
    """The address of `tensor[index]`, in 64-bit arithmetic. Omitted trailing indices are 0."""
    result = Int64(tensor.iterator.toint())
    for dim, i in enumerate(index):
        result += Int64(i) * stride_bytes(tensor, dim)
    return result


def advance(at: GlobalAddress, step: Int64) -> GlobalAddress:
    """at + step, in a form that the compiler cannot turn into a table of offsets held in registers."""
    return emit("add.s64 $0, $1, $2;", at, step, returns=[Int64])[0]


def shared_base() -> SharedAddress:
    """The start of dynamic shared memory, aligned for 128-byte swizzles."""
    return Int32(cute.arch.get_dyn_smem(Uint8, alignment=SWIZZLE_BYTES).toint())


class SharedStorage:
    """Named regions of dynamic shared memory, which follow each other in the order given."""

    def __init__(self, **sizes: int) -> None:
        *starts, self.bytes = accumulate(sizes.values(), initial=0)
        self.offsets = dict(zip(sizes, starts, strict=True))

    def __getitem__(self, name: str) -> SharedAddress:
        return shared_base() + self.offsets[name]


def _access(at: Address, count: int) -> str:
    space = "global" if isinstance(at, Int64) else "shared"
    return space + (f".v{count}" if count > 1 else "") + ".b32"


def load(
    at: Address,
    count: int = 1,
    kind: type[Register] = Int32,
    *,
    when: Condition | None = None,
    otherwise: Operand = 0,
) -> list[Register]:
    """Load 1, 2 or 4 words. Where `when` is false, memory is not touched and the words are `otherwise`."""
    text = f"ld.{_access(at, count)} {operand_list(0, count)}, [${count}];"
    if when is None:
        return emit(text, at, returns=[kind] * count)
    return emit(guarded(count + 1, text), at, when, updates=[kind(otherwise)] * count)


def load_half(at: GlobalAddress, *, when: Condition) -> Int32:
    """16 bits, as the low half of a word. Zero where `when` is false."""
    return emit(guarded(2, "ld.global.u16 $0, [$1];"), at, when, updates=[Int32(0)])[0]


def l2_policy(*, streams: Condition) -> Int64:
    """A cache hint. Data that `streams` by once is evicted first, and leaves the rest of L2 alone.

    Other data is treated as with no hint. `evict_normal` is not that: it slows a long stream by up to 18%.
    """
    first, usual = (
        pure(f"createpolicy.fractional.L2::{priority}.b64 $0;", Int64)
        for priority in ("evict_first", "evict_unchanged")
    )
    return select(streams, first, usual)


def load_once(at: GlobalAddress, *, when: Condition) -> list[Word]:
    """Load 16 bytes that will not be read again, sparing the caches. Zeros where `when` is false."""
    text = "ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {$0, $1, $2, $3}, [$4], $6;"
    return emit(guarded(5, text), at, when, l2_policy(streams=True), updates=[Int32(0)] * 4)


def prefetch(at: GlobalAddress, *, when: Condition) -> None:
    """Start bringing the line at `at` into L2."""
    emit(guarded(1, "prefetch.global.L2 [$0];"), at, when)


def store(at: Address, words: Sequence[Operand], *, when: Condition = True) -> None:
    """Store 1, 2 or any multiple of 4 words."""
    for first in range(0, len(words), 4):
        part = words[first : first + 4]
        text = f"st.{_access(at, len(part))} [$1+{WORD_BYTES * first}], {operand_list(2, len(part))};"
        emit(guarded(0, text), when, at, *part)


def swizzled(row: Index, chunk: Index) -> Int32:
    """The offset of 16-byte `chunk` (0 to 7) of `row` in a panel of 128-byte rows.

    This is TMA's and wgmma's 128-byte swizzle; it also keeps ldmatrix free of bank conflicts.
    """
    return row * PANEL_ROW_BYTES + (chunk ^ (row & SWIZZLE_ROWS - 1)) * VECTOR_BYTES


def load_matrices(at: SharedAddress, *, transposed: bool = False) -> list[Word]:
    """Four 8 x 8 matrices of 16-bit values; each lane gives the address of one row."""
    modifier = ".trans" if transposed else ""
    text = f"ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {operand_list(0, 4)}, [$4];"
    return emit(text, at, returns=[Int32] * 4)


def store_matrices(at: SharedAddress, words: Sequence[Word]) -> None:
    """The inverse of `load_matrices`; from SM90 on."""
    emit(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operand_list(1, 4)};", at, *words)


def copy_async(
    to: SharedAddress,
    source: GlobalAddress,
    *,
    when: Condition | None = None,
    size: int = VECTOR_BYTES,
    policy: Int64 | None = None,
) -> None:
    """Start a copy of 4, 8 or 16 bytes to shared memory. Where `when` is false it only writes zeros."""
    name = f"cp.async.{'cg' if size == VECTOR_BYTES else 'ca'}.shared.global"
    if when is None:
        assert policy is None
        emit(f"{name} [$0], [$1], {size};", to, source)
        return
    hint, last, more = ("", "", ()) if policy is None else (".L2::cache_hint", ", $3", (policy,))
    text = f"{name}{hint} [$0], [$1], {size}, p{last};"
    emit(f"{{ .reg .pred p; setp.eq.b32 p, $2, 0; {text} }}", to, source, when, *more)


def copy_row(
    tile: SharedAddress,
    row: Int32,
    panel_bytes: int,
    at: GlobalAddress,
    valid: Condition,
    row_bytes: int,
    used_bytes: Int32 | None = None,
    alignment: int = VECTOR_BYTES,
    policy: Int64 | None = None,
) -> None:
    """Start copying a row, or zeros, into a tile. Eight adjacent lanes share each panel of it.

    The row may end after `used_bytes`, within its last panel. The rest of that panel becomes zeros.
    """
    chunk = cute.arch.lane_idx() & 7
    to, start = tile + swizzled(row, chunk), at + Int64(chunk * VECTOR_BYTES)
    if policy is not None:  # the assembler gets a sum with a uniform term wrong beside a policy
        to = tile + swizzled(row, 0) ^ chunk * VECTOR_BYTES
    for panel, first in enumerate(range(0, row_bytes, PANEL_ROW_BYTES)):
        end = first + PANEL_ROW_BYTES
        whole = end < row_bytes or (end == row_bytes and used_bytes is None)
        for part in range(0, VECTOR_BYTES, alignment):
            left = (row_bytes if used_bytes is None else used_bytes) - (first + part)
            inside = valid if whole else valid & (chunk * VECTOR_BYTES < left)
            copy_async(
                to + (panel * panel_bytes + part),
                start + (first + part),
                when=inside,
                size=alignment,
                policy=policy,
            )


def lower(at: GlobalAddress, value: Int32, *, when: Condition) -> None:
    """Atomically make the word at `at` no greater than `value`."""
    emit(guarded(2, "red.global.min.s32 [$0], $1;"), at, value, when)


def take_ticket(counter: GlobalAddress) -> Int32:
    """Add one to a global counter, once for the warp, and return its previous value."""
    text = guarded(2, "atom.global.add.u32 $0, [$1], 1;")
    return uniform(emit(text, counter, cute.arch.lane_idx() == 0, updates=[Int32(0)])[0])


@dataclass(frozen=True)
class Vector:
    """An optional vector of 32-bit values: its address, or 0, and the bytes between its elements."""

    at: GlobalAddress
    step: Int64

    def get(self, index: Int32, default: RegisterT, when: Condition = True) -> RegisterT:
        at = self.at + Int64(index) * self.step
        return load(at, kind=type(default), when=(self.at != 0) & when, otherwise=default)[0]


@dataclass(frozen=True)
class Matrix:
    """A `Vector` with two indices."""

    at: GlobalAddress
    row_step: Int64
    step: Int64

    def get(self, row: Int32, index: Int32, default: RegisterT, when: Condition) -> RegisterT:
        at = self.at + Int64(row) * self.row_step + Int64(index) * self.step
        return load(at, kind=type(default), when=(self.at != 0) & when, otherwise=default)[0]
