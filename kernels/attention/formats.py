"""KV formats: how a cached token's bytes become a row of 16-bit values in shared memory.

Eight lanes share a token. `fetch` starts loading its bytes into registers, from global memory or from a
copy that `stage` made in shared memory. Later, `store_plain` and `expand` write them into 64-column
panels, which are given by address and adjacent in pairs. An invalid token becomes zeros, since masking
its score would not stop a NaN in its values.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common import memory, ptx
from ..common.typing import Index

_PAIRS = (0x9180, 0xB3A2)  # selectors of a word's first and last two bytes, each sign-extended


@dataclass(frozen=True)
class Token:
    valid: Boolean
    data: Int64
    trailer: Int64  # its scales, in the formats that may keep them after the page's data
    policy: Int64 | None = None  # of L2, for copies of its data

    def load(self, offset: int, mine: Int32, words: int) -> list[Int32]:
        return memory.load(self.data + mine + offset, words, when=self.valid)

    def only_if(self, condition: Boolean) -> "Token":
        return replace(self, valid=self.valid & condition)


@dataclass(frozen=True)
class StagedToken:
    """A token's bytes in shared memory, or zeros. cp.async is fast only into whole lines of 128 bytes."""

    head: Int32  # the first 512
    tail: Int32
    trailer: Int32
    valid: None = None

    def head_address(self, offset: int, mine: Int32) -> Int32:
        """Neighbouring tokens swap the halves of their lines, against bank conflicts."""
        return self.head + (offset + mine ^ self.head >> 3 & 64)

    def address(self, offset: int, mine: Int32) -> Int32:
        in_head = self.head_address(offset, mine)
        return ptx.select(offset + mine < 512, in_head, self.tail + mine + (offset - 512))

    def load(self, offset: int, mine: Int32, words: int) -> list[Int32]:
        return memory.load(self.address(offset, mine), words)

    def only_if(self, condition: Boolean) -> "StagedToken":
        """All of its room can be read."""
        return self


def lane_in_token() -> Int32:
    return cute.arch.thread_idx()[0] & 7


def _times(pair: Int32, factor: Any) -> Int32:
    return ptx.pure(
        "{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }", Int32, pair, factor
    )


def _spread(words: list[Int32], selector: Any) -> Int32:
    """Two e4m3 values times 2^-120, exactly, as bf16. The NaN code becomes 480.

    That is their bits moved to bf16's places, subnormals included. The conversion instructions would
    take three steps through fp16 and fp32, at a quarter of this rate.
    """
    return (ptx.permute(words[0], words[-1], selector) << 4) & -0x780F7810


def _spread_e2m1(word: Int32) -> list[Int32]:
    """Likewise, eight e2m1 values times 2^-126."""
    return [(ptx.permute(word << 4, word, 0xC480 + 0x1111 * i) << 2) & -0x7E3F7E40 for i in range(4)]


def nan_mask(words: list[Int32]) -> Int32:
    """All ones, which are NaN, if a byte is the NaN code. Only that code flips its sign when one is added."""
    flips = reduce(or_, ((word + 0x01010101) ^ word for word in words))
    return ptx.select((flips & -0x7F7F7F80) != 0, -1, 0)


@dataclass(frozen=True)
class Codes:
    """e4m3 or e2m1. Spread to bf16's places, their values lack a power of two, which the scale can bring."""

    bits: int
    lacking: int  # the exponent

    @property
    def factor(self) -> int:
        return (127 + self.lacking) * 0x00800080

    def largest(self, scales: list[Int32]) -> Float32:
        return ptx.magnitude(*[scale.bitcast(Float32) for scale in scales])

    @property
    def limit(self) -> float:
        """The least scale that would overflow if it took the factor."""
        return 2.0 ** (128 - self.lacking)

    def any_large(self, scales: list[Int32]) -> Boolean:
        return self.largest(scales) >= self.limit

    def factors(self, scale: Int32, *, large: bool) -> list[Any]:
        return [self.factor, scale] if large else [_times(scale, self.factor)]

    def spread(self, words: list[Int32]) -> list[Int32]:
        if self.bits == 4:
            return [pair for word in words for pair in _spread_e2m1(word)]
        return [_spread([word], pair) for word in words for pair in _PAIRS]

    def widen(self, words: list[Int32], scale: Int32, *, large: bool) -> list[Int32]:
        """Words of codes as pairs of bf16 times `scale`. One NaN code spoils them all."""
        factors = self.factors(scale | nan_mask(words) if self.bits == 8 else scale, large=large)
        return [reduce(_times, factors, pair) for pair in self.spread(words)]


E4M3, E2M1 = Codes(8, 120), Codes(4, 126)
BF16_ONES = 0x3F803F80


def e8m0_to_bf16(code: Int32) -> Int32:
    """The same bf16 twice. Code 0 is the subnormal 2^-127 and 255 is NaN: both set the top mantissa bit."""
    return code * 0x00800080 + ptx.select(((code + 1) & 254) == 0, 0x00400040, 0)


def e4m3_to_bf16(word: Int32, byte: Index) -> Int32:
    """One of a word's codes as the same bf16 twice. The NaN code becomes 480."""
    return _times(_spread([word], 0x8080 + byte * 0x1111), E4M3.factor)


def to_fp16(word: Int32) -> list[Int32]:
    """Four e4m3 values as two pairs; from SM89 on."""
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
    return ptx.emit(text, word, returns=[Int32] * 2, volatile=False)


@dataclass(frozen=True)
class Chunk:
    """Eight values, and where they go."""

    to: Int32
    # Of e4m3: for each four values, the word or the two words that `choice` picks from. Of e2m1: one word.
    words: list[list[Int32]]
    scale: Int32  # the same bf16 twice
    choice: Any = 0

    def store(self, codes: Codes, factors: list[Any]) -> None:
        if codes is E2M1:
            pairs = codes.spread(self.words[0])
        else:
            pairs = [_spread(words, pair + self.choice * 0x4444) for words in self.words for pair in _PAIRS]
        memory.store(self.to, [reduce(_times, factors, pair) for pair in pairs])


@cute.jit
def store_chunks(codes: cutlass.Constexpr, chunks: cutlass.Constexpr, nan: Int32) -> None:
    """One product both widens and scales, unless the two factors together would overflow.

    `nan` spoils the last chunk, wherever the code was: one NaN in a key makes all of its scores NaN.
    """
    scales = [chunk.scale for chunk in chunks[:-1]] + [chunks[-1].scale | nan]
    if codes.largest([chunk.scale for chunk in chunks]) < codes.limit:
        for i in cutlass.range_constexpr(len(chunks)):
            chunks[i].store(codes, codes.factors(scales[i], large=False))
    else:
        if cutlass.const_expr(len(chunks) <= 4):  # half a token
            ptx.keep_branch()
        for i in cutlass.range_constexpr(len(chunks)):
            chunks[i].store(codes, codes.factors(scales[i], large=True))


class Fp8:
    """576 e4m3 values with no scales. With `native` conversions they become fp16, and else bf16."""

    panels, token_bytes, words, alignment = 9, 576, 18, 16
    plain = slice(0)  # the words that are bf16 already, for the last panel
    trailer_bytes = 0
    codes = E4M3

    def __init__(self, *, native: bool = False) -> None:
        self.dtype = "fp16" if native else "bf16"

    @property
    def head_dim(self) -> int:
        return self.panels * 64

    @property
    def staged_bytes(self) -> int:
        """Of a `StagedToken`'s head and tail."""
        return max(self.token_bytes, 512)

    def at(self, keys: Any, position: Int32) -> "Fp8":
        """The format of the block at a position of these keys, for all that follows."""
        return self

    def sizes(self) -> tuple[Index, Index]:
        """The bytes of a token's data, and of its trailer."""
        return self.token_bytes, self.trailer_bytes

    def branch(self, action: Callable[[Any], None]) -> None:
        """Call `action` with a format that has one kind of code."""
        action(self)

    def widen(self, word: Int32, first: Int32) -> Int32:
        """Two of a word's values, from byte `first` on. A shift's sign bits would pass for the NaN code."""
        word = ptx.permute(word, 0, 0x4410 + first * 0x11)
        if self.dtype == "fp16":
            return to_fp16(word)[0]
        return _times(_spread([word], _PAIRS[0]), E4M3.factor) | nan_mask([word])

    @cute.jit
    def stage(self, token: Token, to: StagedToken, size: int) -> None:
        """Start copying a token's bytes as they are, `size` at a time."""
        mine = lane_in_token() * size
        for offset in cutlass.range_constexpr(0, self.token_bytes, 8 * size):
            if offset + 8 * size <= self.token_bytes or mine < self.token_bytes - offset:
                at, source = to.address(offset, mine), token.data + mine + offset
                if cutlass.const_expr(token.policy is not None):
                    at &= 2**31 - 1  # the same address, but no sum: see `memory.copy_row`
                memory.copy_async(at, source, when=token.valid, size=size, policy=token.policy)
        if cutlass.const_expr(self.trailer_bytes == 8):
            if mine == 0:
                memory.copy_async(to.trailer, token.trailer, when=token.valid, size=8)
        elif self.trailer_bytes > 0 and mine < self.trailer_bytes:
            memory.copy_async(to.trailer + mine, token.trailer + mine, when=token.valid)

    def fetch(self, token: Token | StagedToken, panels: int = 9) -> list[Int32]:
        """Lane c's eight values of each panel, for its chunk c."""
        return [word for panel in range(panels) for word in token.load(panel * 64, lane_in_token() * 8, 2)]

    def store_plain(self, words: list[Int32], panels: list[Int32], row: Int32) -> None:
        memory.store(panels[-1] + memory.swizzled(row, lane_in_token()), words[self.plain])

    def expand(self, words: list[Int32], panels: list[Int32], row: Int32, scales: Any = None) -> None:
        to, scales = memory.swizzled(row, lane_in_token()), scales or [Int32(BF16_ONES)] * 9
        if self.dtype == "fp16":
            for i, panel in enumerate(panels):
                memory.store(panel + to, to_fp16(words[2 * i]) + to_fp16(words[2 * i + 1]))
            return
        chunks = [
            Chunk(panels[i] + to, [[x] for x in words[2 * i : 2 * i + 2]], s) for i, s in enumerate(scales)
        ]
        store_chunks(E4M3, chunks, nan_mask(words[: 2 * len(scales)]))

    def prefetch(self, token: Token, half: Int32) -> None:
        """Start bringing a token into L2; two threads share it."""
        lines = (self.token_bytes + 112 + 255) // 256
        for line in range(lines):
            offset = cutlass.min((half * lines + line) * 128, self.sizes()[0] - 8)
            memory.prefetch(token.data + Int64(offset), when=token.valid)
        if self.trailer_bytes:
            memory.prefetch(token.trailer, when=token.valid & (half == 0))
