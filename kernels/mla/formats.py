"""How a cached token's bytes become a row of 16-bit values in shared memory.

Eight lanes share a token. Its bytes pass through registers: `fetch` starts their loads, and `expand`
converts them later into 64-column panels.
An invalid token becomes zeros, since masking its score would not stop a NaN in its values.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ..common import memory, ptx

_BF16_TWO_TO_120 = 0x7B807B80


@dataclass(frozen=True)
class Token:
    valid: Boolean
    data: Int64
    trailer: Int64  # its 8 bytes after the page's data, in the format that has them


def _chunk() -> Int32:
    return cute.arch.lane_idx() & 7


def _times(pair: Int32, factor: Any) -> Int32:
    text = "{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }"
    return ptx.emit(text, pair, factor, returns=[Int32], pure=True)[0]


def widen(word: Int32, half: int) -> Int32:
    """Two of a word's four e4m3 values as bf16, exactly; the NaN code reads as 480.

    Their bits, moved to bf16's places, are the values times 2^-120, subnormals included. The conversion
    instructions would take three steps through fp16 and fp32, at a quarter of this rate.
    """
    spread = ptx.permute(word, 0xB3A2 if half else 0x9180)  # each byte, sign-extended
    return _times((spread << 4) & -0x780F7810, _BF16_TWO_TO_120)


def _store(to: Int32, words: list[Int32], scale: Int32 | None) -> None:
    """Store eight e4m3 values as a chunk of bf16. `scale` holds the same bf16 twice."""
    pairs = [widen(word, half) for word in words for half in (0, 1)]
    memory.store(to, pairs if scale is None else [_times(pair, scale) for pair in pairs])


def _fetch_chunks(token: Token, panels: int) -> list[Int32]:
    """Lane c's eight values of each panel, for its chunk c."""
    start = token.data + Int64(_chunk() * 8)
    return [word for panel in range(panels) for word in memory.load(start + panel * 64, 2, when=token.valid)]


class Fp8:
    """576 e4m3 values with no scales."""

    panels, token_bytes, words = 9, 576, 18

    def fetch(self, token: Token) -> list[Int32]:
        return _fetch_chunks(token, 9)

    def expand(self, words: list[Int32], tile: Int32, row: Int32, panel_bytes: int) -> None:
        to = tile + memory.swizzled(row, _chunk())
        for panel in range(9):
            _store(to + panel * panel_bytes, words[2 * panel : 2 * panel + 2], None)

    def prefetch(self, token: Token, half: Int32) -> None:
        """Start bringing a token into L2; two threads share it."""
        for line in range(3):
            offset = cutlass.min((half * 3 + line) * 128, self.token_bytes - 8)
            memory.prefetch(token.data + Int64(offset), when=token.valid)


class Fp8With576(Fp8):
    """656 bytes: 512 e4m3, four fp32 scales, 64 bf16.

    These tokens straddle cache lines, and each line that a load touches costs the L1 a cycle. So a lane
    loads 16 bytes of each group of 128, which are two chunks of one panel.
    """

    panels, token_bytes, words = 9, 656, 24

    def fetch(self, token: Token) -> list[Int32]:
        start = token.data + Int64(_chunk() * 16)
        places = [*(start + offset for offset in (0, 128, 256, 384, 528)), token.data + 512]
        return [word for at in places for word in memory.load(at, 4, when=token.valid)]

    def expand(self, words: list[Int32], tile: Int32, row: Int32, panel_bytes: int) -> None:
        # The lanes of the second panel store their odd chunk first, which avoids bank conflicts.
        second = _chunk() >> 2
        to = memory.swizzled(row, (_chunk() & 3) * 2 + second) + second * panel_bytes
        for group in range(4):
            scale = ptx.pack([ptx.as_float(words[20 + group])] * 2, "bf16")[0]
            for i in (0, 1):
                pair = [ptx.select(second == i, *words[4 * group + j : 4 * group + 4 : 2]) for j in (0, 1)]
                _store(tile + (to ^ 16 * i) + 2 * group * panel_bytes, pair, scale)
        memory.store(tile + memory.swizzled(row, _chunk()) + 8 * panel_bytes, words[16:20])


class Fp8With512(Fp8):
    """576 bytes, aligned to 8: 448 e4m3 and 64 bf16. Seven e8m0 scales are in the trailer."""

    panels, token_bytes, words = 8, 576, 20

    def fetch(self, token: Token) -> list[Int32]:
        plain = token.data + Int64(448 + _chunk() * 16)
        rest = [
            word for at in (plain, plain + 8, token.trailer) for word in memory.load(at, 2, when=token.valid)
        ]
        return _fetch_chunks(token, 7) + rest

    def expand(self, words: list[Int32], tile: Int32, row: Int32, panel_bytes: int) -> None:
        to = tile + memory.swizzled(row, _chunk())
        for panel in range(7):
            exponent = (words[18 + panel // 4] >> 8 * (panel % 4)) & 255
            # Code 0 is the subnormal 2^-127 and code 255 is NaN: both set bf16's top mantissa bit.
            scale = exponent * 0x00800080 + ptx.select(((exponent + 1) & 254) == 0, 0x00400040, 0)
            _store(to + panel * panel_bytes, words[2 * panel : 2 * panel + 2], scale)
        memory.store(to + 7 * panel_bytes, words[14:18])

    def prefetch(self, token: Token, half: Int32) -> None:
        super().prefetch(token, half)
        memory.prefetch(token.trailer, when=token.valid & (half == 0))


SPARSE_FORMATS = {576: Fp8With576, 512: Fp8With512}
