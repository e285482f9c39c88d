"""How a cached token's bytes become a row of 16-bit values in shared memory.

Eight lanes share a token. Its bytes pass through registers: `fetch` starts their loads. Later,
`store_plain` and `expand` write them into 64-column panels, which are given by address and adjacent in pairs.
An invalid token becomes zeros, since masking its score would not stop a NaN in its values.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ..common import memory, ptx

_BF16_TWO_TO_120 = 0x7B807B80
_PAIRS = (0x9180, 0xB3A2)  # selectors of a word's first and last two bytes, each sign-extended


@dataclass(frozen=True)
class Token:
    valid: Boolean
    data: Int64
    trailer: Int64  # its 8 bytes after the page's data, in the format that has them


def _chunk() -> Int32:
    return cute.arch.thread_idx()[0] & 7


def _times(pair: Int32, factor: Any) -> Int32:
    text = "{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }"
    return ptx.emit(text, pair, factor, returns=[Int32], pure=True)[0]


def _spread(words: list[Int32], selector: Any) -> Int32:
    """Two e4m3 values times 2^-120, exactly, as bf16. The NaN code reads as 480.

    That is their bits moved to bf16's places, subnormals included. The conversion instructions would
    take three steps through fp16 and fp32, at a quarter of this rate.
    """
    return (ptx.permute(words[0], words[-1], selector) << 4) & -0x780F7810


def widen(word: Int32) -> Int32:
    """A word's first two e4m3 values as bf16."""
    return _times(_spread([word], _PAIRS[0]), _BF16_TWO_TO_120)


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


def _store_chunks(chunks: list[Chunk], *, folded: bool) -> None:
    for chunk in chunks:
        chunk.store([_times(chunk.scale, _BF16_TWO_TO_120)] if folded else [_BF16_TWO_TO_120, chunk.scale])


@cute.jit
def _store_scaled(chunks: cutlass.Constexpr) -> None:
    """One product both widens and scales, unless the two factors together would overflow."""
    if ptx.magnitude(*[ptx.as_float(chunk.scale) for chunk in chunks]) < 256.0:
        _store_chunks(chunks, folded=True)
    else:
        _store_chunks(chunks, folded=False)


def _fetch_chunks(token: Token, panels: int) -> list[Int32]:
    """Lane c's eight values of each panel, for its chunk c."""
    start = token.data + Int64(_chunk() * 8)
    return [word for panel in range(panels) for word in memory.load(start + panel * 64, 2, when=token.valid)]


class Fp8:
    """576 e4m3 values with no scales."""

    panels, token_bytes, words = 9, 576, 18
    plain = slice(0)  # the words that are bf16 already, for the last panel
    has_trailer = False

    def fetch(self, token: Token) -> list[Int32]:
        return _fetch_chunks(token, 9)

    def store_plain(self, words: list[Int32], panels: list[Int32], row: Int32) -> None:
        memory.store(panels[-1] + memory.swizzled(row, _chunk()), words[self.plain])

    def expand(self, words: list[Int32], panels: list[Int32], row: Int32) -> None:
        for i, panel in enumerate(panels):
            to = panel + memory.swizzled(row, _chunk())
            Chunk(to, [[word] for word in words[2 * i : 2 * i + 2]], Int32(0)).store([_BF16_TWO_TO_120])

    def prefetch(self, token: Token, half: Int32) -> None:
        """Start bringing a token into L2; two threads share it."""
        for line in range(3):
            offset = cutlass.min((half * 3 + line) * 128, self.token_bytes - 8)
            memory.prefetch(token.data + Int64(offset), when=token.valid)


class Fp8With576(Fp8):
    """656 bytes: 512 e4m3, four fp32 scales, 64 bf16.

    These tokens straddle cache lines, and each line that a load touches costs the L1 a cycle. So a lane
    loads 16 bytes of each group of 128, which are two chunks of one panel, and one of the scales.
    """

    panels, token_bytes, words = 9, 656, 21
    plain = slice(16, 20)

    def fetch(self, token: Token) -> list[Int32]:
        start = token.data + Int64(_chunk() * 16)
        words = [
            x for offset in (0, 128, 256, 384, 528) for x in memory.load(start + offset, 4, when=token.valid)
        ]
        return words + memory.load(token.data + Int64(512 + (_chunk() & 3) * 4), when=token.valid)

    def expand(self, words: list[Int32], panels: list[Int32], row: Int32) -> None:
        # The lanes of the second panel store their odd chunk first, which avoids bank conflicts.
        second = _chunk() >> 2
        to = memory.swizzled(row, (_chunk() & 3) * 2 + second) + second * (panels[1] - panels[0])
        chunks, (mine,) = [], ptx.pack([ptx.as_float(words[20])] * 2, "bf16")
        for group in range(4):
            scale = ptx.shuffle(mine, group, width=4)
            both = [words[4 * group + j : 4 * group + 4 : 2] for j in (0, 1)]
            chunks += [Chunk(panels[2 * group] + (to ^ 16 * i), both, scale, second ^ i) for i in (0, 1)]
        _store_scaled(chunks)


class Fp8With512(Fp8):
    """576 bytes, aligned to 8: 448 e4m3 and 64 bf16. Seven e8m0 scales are in the trailer."""

    panels, token_bytes, words = 8, 576, 20
    plain = slice(14, 18)
    has_trailer = True

    def fetch(self, token: Token) -> list[Int32]:
        plain = token.data + Int64(448 + _chunk() * 16)
        rest = [
            word for at in (plain, plain + 8, token.trailer) for word in memory.load(at, 2, when=token.valid)
        ]
        return _fetch_chunks(token, 7) + rest

    def expand(self, words: list[Int32], panels: list[Int32], row: Int32) -> None:
        to, chunks = memory.swizzled(row, _chunk()), []
        for i in range(7):
            exponent = (words[18 + i // 4] >> 8 * (i % 4)) & 255
            # Code 0 is the subnormal 2^-127 and code 255 is NaN: both set bf16's top mantissa bit.
            scale = exponent * 0x00800080 + ptx.select(((exponent + 1) & 254) == 0, 0x00400040, 0)
            chunks.append(Chunk(panels[i] + to, [[word] for word in words[2 * i : 2 * i + 2]], scale))
        _store_scaled(chunks)

    def prefetch(self, token: Token, half: Int32) -> None:
        super().prefetch(token, half)
        memory.prefetch(token.trailer, when=token.valid & (half == 0))


SPARSE_FORMATS = {576: Fp8With576, 512: Fp8With512}
