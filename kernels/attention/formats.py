"""KV formats: how a cached token's FP8 bytes become a row of 16-bit values in shared memory.

Eight lanes share a token. `fetch` starts loading its bytes into registers, from global memory or from a
copy that `stage` made in shared memory. Later, `store_plain` and `expand` write them into 64-column
panels, which are given by address and adjacent in pairs. An invalid token becomes zeros, since masking
its score would not stop a NaN in its values.
"""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..common import memory, ptx

_BF16_TWO_TO_120 = 0x7B807B80
_PAIRS = (0x9180, 0xB3A2)  # selectors of a word's first and last two bytes, each sign-extended


@dataclass(frozen=True)
class Token:
    valid: Boolean
    data: Int64
    trailer: Int64  # its 8 bytes after the page's data, in the format that has them

    def load(self, offset: int, mine: Int32, words: int) -> list[Int32]:
        return memory.load(self.data + mine + offset, words, when=self.valid)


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


def _lane() -> Int32:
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


def _nan_mask(words: list[Int32]) -> Int32:
    """All ones, which are NaN, if a byte is the NaN code. Only that code flips its sign when one is added."""
    flips = reduce(or_, ((word + 0x01010101) ^ word for word in words))
    return ptx.select((flips & -0x7F7F7F80) != 0, -1, 0)


def any_large(scales: list[Int32]) -> Boolean:
    """Whether a scale would overflow if it took the factor that `_spread` leaves out."""
    return ptx.magnitude(*[scale.bitcast(Float32) for scale in scales]) >= 256.0


def widen_scaled(words: list[Int32], scale: Int32, *, large: bool) -> list[Int32]:
    """Words of e4m3 as pairs of bf16 times `scale`. One NaN code spoils them all."""
    scale |= _nan_mask(words)
    factors = [_BF16_TWO_TO_120, scale] if large else [_times(scale, _BF16_TWO_TO_120)]
    return [reduce(_times, factors, _spread([word], pair)) for word in words for pair in _PAIRS]


def e8m0_to_bf16(code: Int32) -> Int32:
    """The same bf16 twice. Code 0 is the subnormal 2^-127 and 255 is NaN: both set the top mantissa bit."""
    return code * 0x00800080 + ptx.select(((code + 1) & 254) == 0, 0x00400040, 0)


def to_fp16(word: Int32) -> list[Int32]:
    """Four e4m3 values as two pairs; from SM89 on."""
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
    return ptx.emit(text, word, returns=[Int32] * 2, volatile=False)


@dataclass(frozen=True)
class Chunk:
    """Eight e4m3 values, and where they go."""

    to: Int32
    words: list[list[Int32]]  # for each four values, the word or the two words that `choice` picks from
    scale: Int32  # the same bf16 twice
    choice: Any = 0

    def store(self, factors: list[Any]) -> None:
        pairs = [_spread(words, pair + self.choice * 0x4444) for words in self.words for pair in _PAIRS]
        memory.store(self.to, [reduce(_times, factors, pair) for pair in pairs])


@cute.jit
def _store_chunks(chunks: cutlass.Constexpr, nan: Int32) -> None:
    """One product both widens and scales, unless the two factors together would overflow.

    `nan` spoils the last chunk, wherever the code was: one NaN in a key makes all of its scores NaN.
    """
    scales = [chunk.scale for chunk in chunks[:-1]] + [chunks[-1].scale | nan]
    if ptx.magnitude(*[chunk.scale.bitcast(Float32) for chunk in chunks]) < 256.0:
        for i in cutlass.range_constexpr(len(chunks)):
            chunks[i].store([_times(scales[i], _BF16_TWO_TO_120)])
    else:
        for i in cutlass.range_constexpr(len(chunks)):
            chunks[i].store([_BF16_TWO_TO_120, scales[i]])


class Fp8:
    """576 e4m3 values with no scales. With `native` conversions they become fp16, and else bf16."""

    panels, token_bytes, words, alignment = 9, 576, 18, 16
    plain = slice(0)  # the words that are bf16 already, for the last panel
    trailer_bytes = 0

    def __init__(self, *, native: bool = False) -> None:
        self.dtype = "fp16" if native else "bf16"

    def widen(self, word: Int32) -> Int32:
        """A word's first two values."""
        if self.dtype == "fp16":
            return to_fp16(word)[0]
        return _times(_spread([word], _PAIRS[0]), _BF16_TWO_TO_120) | _nan_mask([word])

    @cute.jit
    def stage(self, token: Token, to: StagedToken, size: int) -> None:
        """Start copying a token's bytes as they are, `size` at a time."""
        mine = _lane() * size
        for offset in cutlass.range_constexpr(0, self.token_bytes, 8 * size):
            if offset + 8 * size <= self.token_bytes or mine < self.token_bytes - offset:
                memory.copy_async(
                    to.address(offset, mine), token.data + mine + offset, when=token.valid, size=size
                )
        if self.trailer_bytes > 0 and mine == 0:
            memory.copy_async(to.trailer, token.trailer, when=token.valid, size=8)

    def fetch(self, token: Token | StagedToken, panels: int = 9) -> list[Int32]:
        """Lane c's eight values of each panel, for its chunk c."""
        return [word for panel in range(panels) for word in token.load(panel * 64, _lane() * 8, 2)]

    def store_plain(self, words: list[Int32], panels: list[Int32], row: Int32) -> None:
        memory.store(panels[-1] + memory.swizzled(row, _lane()), words[self.plain])

    def expand(self, words: list[Int32], panels: list[Int32], row: Int32, scales: Any = None) -> None:
        to, scales = memory.swizzled(row, _lane()), scales or [Int32(0x3F803F80)] * 9
        if self.dtype == "fp16":
            for i, panel in enumerate(panels):
                memory.store(panel + to, to_fp16(words[2 * i]) + to_fp16(words[2 * i + 1]))
            return
        chunks = [
            Chunk(panels[i] + to, [[x] for x in words[2 * i : 2 * i + 2]], s) for i, s in enumerate(scales)
        ]
        _store_chunks(chunks, _nan_mask(words[: 2 * len(scales)]))

    def prefetch(self, token: Token, half: Int32) -> None:
        """Start bringing a token into L2; two threads share it."""
        for line in range(3):
            offset = cutlass.min((half * 3 + line) * 128, self.token_bytes - 8)
            memory.prefetch(token.data + Int64(offset), when=token.valid)
        if self.trailer_bytes:
            memory.prefetch(token.trailer, when=token.valid & (half == 0))


class Fp8With576(Fp8):
    """656 bytes: 512 e4m3, four fp32 scales, 64 bf16.

    These tokens straddle cache lines, and each line that a load touches costs the L1 a cycle. So a lane
    loads 16 bytes of each group of 128, which are two chunks of one panel, and one of the scales.
    """

    token_bytes, words = 656, 21
    plain = slice(16, 20)

    def fetch(self, token: Token | StagedToken, panels: int = 9) -> list[Int32]:
        words = [x for offset in (0, 128, 256, 384, 528) for x in token.load(offset, _lane() * 16, 4)]
        return words + token.load(512, (_lane() & 3) * 4, 1)

    def expand(self, words: list[Int32], panels: list[Int32], row: Int32, scales: Any = None) -> None:
        # The lanes of the second panel store their odd chunk first, which avoids bank conflicts.
        second = _lane() >> 2
        to = memory.swizzled(row, (_lane() & 3) * 2 + second) + second * (panels[1] - panels[0])
        chunks, (mine,) = [], ptx.pack([words[20].bitcast(Float32)] * 2, "bf16")
        for group in range(4):
            scale = ptx.shuffle(mine, group, width=4)
            both = [words[4 * group + j : 4 * group + 4 : 2] for j in (0, 1)]
            chunks += [Chunk(panels[2 * group] + (to ^ 16 * i), both, scale, second ^ i) for i in (0, 1)]
        _store_chunks(chunks, _nan_mask(words[:16]))


class Fp8With512(Fp8):
    """576 bytes, aligned to 8: 448 e4m3 and 64 bf16. Seven e8m0 scales are in the trailer."""

    panels, words, alignment = 8, 20, 8
    plain = slice(14, 18)
    trailer_bytes = 8

    def fetch(self, token: Token | StagedToken, panels: int = 7) -> list[Int32]:
        plain = [word for offset in (448, 456) for word in token.load(offset, _lane() * 16, 2)]
        return super().fetch(token, panels) + plain + memory.load(token.trailer, 2, when=token.valid)

    def expand(self, words: list[Int32], panels: list[Int32], row: Int32, scales: Any = None) -> None:
        exponents = [(words[18 + i // 4] >> 8 * (i % 4)) & 255 for i in range(7)]
        super().expand(words, panels, row, [e8m0_to_bf16(x) for x in exponents])


SPARSE_FORMATS = {576: Fp8With576, 512: Fp8With512}
