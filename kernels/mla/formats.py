"""How a cached token's bytes become a row of 16-bit values in shared memory.

Eight lanes share a token, and lane c fills 16-byte chunk c of each 64-column panel. Plain tokens are
copied. FP8 tokens pass through registers: `fetch` starts their loads, and `expand` converts them later.
An invalid token becomes zeros, since masking its score would not stop a NaN in its values.
"""

from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from ..common import memory, ptx

_BF16_ONE = 0x3F803F80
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


class Fp8:
    """576 e4m3 values with no scales. Subclasses add scales and an unquantised last panel."""

    panels, quantised, token_bytes, words = 9, 9, 576, 18

    def fetch(self, token: Token) -> list[Int32]:
        start = token.data + Int64(_chunk() * 8)
        words = [
            x for panel in range(self.quantised) for x in memory.load(start + panel * 64, 2, when=token.valid)
        ]
        return words + self._fetch_rest(token)

    def expand(self, words: list[Int32], tile: Int32, row: Int32, panel_bytes: int) -> None:
        to, rest = tile + memory.swizzled(row, _chunk()), words[2 * self.quantised :]
        for panel in range(self.quantised):
            pairs = [widen(word, half) for word in words[2 * panel : 2 * panel + 2] for half in (0, 1)]
            if rest:
                scale = self._scale(rest[4:], panel)
                pairs = [_times(pair, scale) for pair in pairs]
            memory.store(to + panel * panel_bytes, pairs)
        memory.store(to + self.quantised * panel_bytes, rest[:4])

    def prefetch(self, token: Token, half: Int32) -> None:
        """Start bringing a token into L2; two threads share it."""
        for line in range(3):
            offset = (half * 3 + line) * 128
            memory.prefetch(
                token.data + Int64(ptx.select(offset < self.token_bytes, offset, self.token_bytes - 8)),
                when=token.valid,
            )

    def _fetch_rest(self, token: Token) -> list[Int32]:
        """Four words of the unquantised panel, then the scales."""
        return []

    def _scale(self, scales: list[Int32], panel: int) -> Int32:
        """A panel's scale, as two bf16."""
        return Int32(_BF16_ONE)


def _load_16(at: Int64, token: Token) -> list[Int32]:
    """Sixteen bytes that are aligned to eight."""
    return memory.load(at, 2, when=token.valid) + memory.load(at + 8, 2, when=token.valid)


class Fp8With576(Fp8):
    """656 bytes: 512 e4m3, four fp32 scales, 64 bf16."""

    panels, quantised, token_bytes, words = 9, 8, 656, 24

    def _fetch_rest(self, token: Token) -> list[Int32]:
        return _load_16(token.data + 528 + Int64(_chunk() * 16), token) + _load_16(token.data + 512, token)

    def _scale(self, scales: list[Int32], panel: int) -> Int32:
        return ptx.pack([ptx.as_float(scales[panel // 2])] * 2, "bf16")[0]


class Fp8With512(Fp8):
    """576 bytes: 448 e4m3 and 64 bf16. Seven e8m0 scales are in the trailer."""

    panels, quantised, token_bytes, words = 8, 7, 576, 20

    def prefetch(self, token: Token, half: Int32) -> None:
        super().prefetch(token, half)
        memory.prefetch(token.trailer, when=token.valid & (half == 0))

    def _fetch_rest(self, token: Token) -> list[Int32]:
        unquantised = _load_16(token.data + 448 + Int64(_chunk() * 16), token)
        return unquantised + memory.load(token.trailer, 2, when=token.valid)

    def _scale(self, scales: list[Int32], panel: int) -> Int32:
        exponent = (scales[panel // 4] >> 8 * (panel % 4)) & 255
        # Code 0 is the subnormal 2^-127 and code 255 is NaN: both set bf16's top mantissa bit.
        return exponent * 0x00800080 + ptx.select(((exponent + 1) & 254) == 0, 0x00400040, 0)


SPARSE_FORMATS = {576: Fp8With576, 512: Fp8With512}
