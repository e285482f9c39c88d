"""The formats of sparse decode, as one thread block of a pair reads them: its half of each token.

That is four panels of the values, and where a key has 64 more columns, 32 of those.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cutlass import Int32, Int64

from ...attention.formats import BF16_ONES, E4M3, Fp8, Token, e8m0_to_bf16, lane_in_token
from ...common import memory, ptx
from ...common.hardware import WORD_BYTES
from ...common.typing import Index, SharedAddress, Word
from ..formats import V4, V32, V41, AnyToken, Fp4, Nvfp4, Sparse, V32NoRope, V41WithFp4, either, lines
from .steps import rank


def _half(token: AnyToken, size: Index) -> Token:
    """The token from this block's half on, where a half has `size` bytes."""
    assert isinstance(token, Token)
    return replace(token, data=token.data + Int64(rank() * size))


def _scale_offset() -> Int32:
    """Of the word that this lane loads, where each 128 columns have one."""
    return (2 * rank() + (lane_in_token() & 1)) * WORD_BYTES


def _store_rope(words: list[Word], panel: SharedAddress, row: Int32) -> None:
    """A lane has four of the 32 columns."""
    lane = lane_in_token()
    memory.store(panel + memory.swizzled(row, lane >> 1) + (lane & 1) * 8, words)


class HalfV32NoRope(V32NoRope):
    words = 9

    def fetch(self, token: AnyToken, panels: int = 4) -> list[Word]:
        rope = _half(token, 64).load(528, lane_in_token() * 8, 2) if self.token_bytes > 528 else []
        return lines(_half(token, 256), 0, 128) + rope + token.load(512, _scale_offset(), 1)


class HalfV32(HalfV32NoRope):
    panels, token_bytes, words = V32.panels, V32.token_bytes, 11

    def store_plain(self, words: list[Word], panels: list[SharedAddress], row: Int32) -> None:
        _store_rope(words[8:10], panels[-1], row)


class HalfV4(V4):
    """The last panel is e4m3 in the first half, and bf16 in the second."""

    words, plain = 11, slice(0)

    def fetch(self, token: AnyToken, panels: int = 3) -> list[Word]:
        mine, last = _half(token, 256), lane_in_token() * (8 << rank())
        words = Fp8.fetch(self, mine, panels) + mine.load(192, last, 2)
        words += mine.only_if(rank() == 1).load(200, last, 2)
        return words + memory.load(token.trailer + rank() * WORD_BYTES, when=token.valid)

    def expand(self, words: list[Word], panels: list[SharedAddress], row: Int32, scales: Any = None) -> None:
        def expand(coded: int) -> None:
            exponents = [ptx.permute(words[10], 0, 0x4440 + i) for i in range(coded)]
            Fp8.expand(self, words, panels, row, [e8m0_to_bf16(x) for x in exponents])
            if coded < len(panels):
                memory.store(panels[-1] + memory.swizzled(row, lane_in_token()), words[6:10])

        either(rank() == 0, expand, 4, 3)


class HalfV41(V41):
    words = 9

    def fetch(self, token: AnyToken, panels: int = 4) -> list[Word]:
        scales = memory.load(token.trailer + _scale_offset(), when=token.valid)
        return scales + lines(_half(token, 256), 0, 128)


class HalfFp4(Fp4):
    """Its first word is of all the token's scales."""

    def scale_byte(self, scale: Int32) -> Int32:
        return super().scale_byte(scale + 16 * rank())


class HalfNvfp4(HalfFp4, Nvfp4):
    words = 6

    def fetch(self, token: AnyToken, panels: int = 4) -> list[Word]:
        mine = lane_in_token() * WORD_BYTES
        return token.load(320, mine, 1) + lines(_half(token, 128), 0) + _half(token, 32).load(256, mine, 1)

    def store_plain(self, words: list[Word], panels: list[SharedAddress], row: Int32) -> None:
        _store_rope(E4M3.widen(words[5:6], Int32(BF16_ONES), large=False), panels[-1], row)


class HalfV41WithFp4(V41WithFp4):
    words = HalfV41.words

    def at(self, keys: Any, position: Int32) -> V41WithFp4:
        return HalfV41WithFp4(keys.in_extra(position))

    def branch(self, action: Callable[[Any], None]) -> None:
        either(self.in_extra, action, HalfFp4(), HalfV41())

    def fetch(self, token: AnyToken, panels: int = 4) -> list[Word]:
        scale = ptx.select(self.in_extra, lane_in_token() * WORD_BYTES, _scale_offset())
        mine = _half(token, self.sizes()[0] >> 1)
        rest = lines(mine.only_if(Int32(self.in_extra) == 0), 128)
        return memory.load(token.trailer + scale, when=token.valid) + lines(mine, 0) + rest


HALF_FORMATS: dict[str, type[Sparse]] = {
    "V32": HalfV32,
    "V4": HalfV4,
    "V41": HalfV41,
    "V41_FP4": HalfV41WithFp4,
    "V32_NO_ROPE": HalfV32NoRope,
    "NVFP4": HalfNvfp4,
}
