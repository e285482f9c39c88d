"""The formats of sparse decode's caches, as `attention.formats` describes. docs/mla.md has their bytes.

The kernel for few heads reads a staged token otherwise. A warp takes a `group` of 128 columns, and four
lanes share each of its two panels: `group_scales` and `rope` serve the lane that has this `quarter`.
"""

from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ..attention.formats import (
    BF16_ONES,
    E2M1,
    E4M3,
    Chunk,
    Fp8,
    StagedToken,
    Token,
    e4m3_to_bf16,
    e8m0_to_bf16,
    lane_in_token,
    nan_mask,
    store_chunks,
)
from ..common import memory, ptx
from ..common.hardware import VECTOR_BYTES, WORD_BYTES
from ..common.typing import Index, SharedAddress, Word

AnyToken = Token | StagedToken


def lines(token: AnyToken, *offsets: int) -> list[Word]:
    """This lane's 16 of the 128 bytes from each offset."""
    return [word for offset in offsets for word in token.load(offset, lane_in_token() * VECTOR_BYTES, 4)]


def _trailer_word(token: AnyToken, size: Index) -> list[Word]:
    """Lane l has word l of the scales, and they repeat."""
    return memory.load(token.trailer + (lane_in_token() * WORD_BYTES & size - 1), when=token.valid)


def _expand_e4m3(
    words: list[Word], panels: list[SharedAddress], row: Int32, scale_of: Callable[[int], Word]
) -> None:
    """A lane has 16 values of each group of 128, which are two chunks of one panel."""
    # The lanes of the second panel store their odd chunk first, which avoids bank conflicts.
    second = lane_in_token() >> 2
    to = memory.swizzled(row, (lane_in_token() & 3) * 2 + second) + second * (panels[1] - panels[0])
    chunks = []
    for group in range(len(panels) // 2):
        scale, both = scale_of(group), [words[4 * group + j : 4 * group + 4 : 2] for j in (0, 1)]
        chunks += [Chunk(panels[2 * group] + (to ^ 16 * i), both, scale, second ^ i) for i in (0, 1)]
    store_chunks(E4M3, chunks, nan_mask(words[: 2 * len(chunks)]))


class Sparse(Fp8):
    may_interleave = False  # whether each token's trailer may follow its data

    def of_pool(self, index: int) -> "Sparse":
        """The format of the main pool, 0, or of the extra one."""
        return self

    def group_scales(self, token: StagedToken, group: Int32, quarter: Int32) -> list[Word]:
        """For each panel, the same bf16 twice."""
        raise NotImplementedError

    def rope(self, token: StagedToken, column: Int32) -> list[Word]:
        """Four of the columns past the values, if there are any."""
        return []


class V32NoRope(Sparse):
    """512 e4m3 and four fp32 scales.

    These tokens straddle cache lines, and each line that a load touches costs the L1 a cycle. So a lane
    loads 16 bytes at a time, and one of the scales.
    """

    panels, token_bytes, words = 8, 528, 17

    def fetch(self, token: AnyToken, panels: int = 8) -> list[Word]:
        plain = [528] if self.token_bytes > 528 else []
        return lines(token, 0, 128, 256, 384, *plain) + token.load(512, (lane_in_token() & 3) * WORD_BYTES, 1)

    def expand(self, words: list[Word], panels: list[SharedAddress], row: Int32, scales: Any = None) -> None:
        (mine,) = ptx.pack([words[self.words - 1].bitcast(Float32)] * 2, "bf16")
        _expand_e4m3(words, panels, row, lambda group: ptx.shuffle(mine, group, width=4))

    def group_scales(self, token: StagedToken, group: Int32, quarter: Int32) -> list[Word]:
        return 2 * ptx.pack(2 * memory.load(token.tail + group * WORD_BYTES, kind=Float32), "bf16")


class V32(V32NoRope):
    """The same, and 64 bf16."""

    panels, token_bytes, words = 9, 656, 21
    plain = slice(16, 20)

    def rope(self, token: StagedToken, column: Int32) -> list[Word]:
        return memory.load(token.tail + 4 * WORD_BYTES + 2 * column, 2)


class V4(Sparse):
    """576 bytes, aligned to 8: 448 e4m3 and 64 bf16. Seven e8m0 scales are in the trailer."""

    panels, words, alignment = 8, 20, 8
    plain = slice(14, 18)
    trailer_bytes = 8

    def fetch(self, token: AnyToken, panels: int = 7) -> list[Word]:
        plain = [word for offset in (448, 456) for word in token.load(offset, lane_in_token() * 16, 2)]
        return super().fetch(token, panels) + plain + memory.load(token.trailer, 2, when=token.valid)

    def expand(self, words: list[Word], panels: list[SharedAddress], row: Int32, scales: Any = None) -> None:
        exponents = [(words[18 + i // 4] >> 8 * (i % 4)) & 255 for i in range(7)]
        super().expand(words, panels, row, [e8m0_to_bf16(x) for x in exponents])

    def group_scales(self, token: StagedToken, group: Int32, quarter: Int32) -> list[Word]:
        pair = memory.load(token.trailer + (group >> 1) * WORD_BYTES)[0] >> (group & 1) * 16
        return [e8m0_to_bf16(x & 255) for x in (pair, ptx.select(group == 3, 0, pair >> 8))]


class V41(Sparse):
    """512 e4m3. Sixteen e8m0 scales are in the trailer."""

    panels, token_bytes, trailer_bytes, words, may_interleave = 8, 512, 16, 17, True

    def fetch(self, token: AnyToken, panels: int = 8) -> list[Word]:
        return _trailer_word(token, self.trailer_bytes) + lines(token, 0, 128, 256, 384)

    def expand(self, words: list[Word], panels: list[SharedAddress], row: Int32, scales: Any = None) -> None:
        # Each four lanes have one panel of every group, and each of them converts its scales in one group.
        lane = lane_in_token()
        low, high = (e8m0_to_bf16(ptx.permute(words[0], 0, 0x4440 + i + (lane >> 1 & 2))) for i in (0, 1))
        both, twice = ptx.permute(low, high, 0x5410), 0x1010 + (lane & 2) * 0x1111
        _expand_e4m3(words[1:], panels, row, lambda i: ptx.permute(ptx.shuffle(both, i, width=4), 0, twice))

    def group_scales(self, token: StagedToken, group: Int32, quarter: Int32) -> list[Word]:
        (four,) = memory.load(token.trailer + group * WORD_BYTES)
        return [e8m0_to_bf16(ptx.permute(four, 0, 0x4440 + 2 * panel + (quarter >> 1))) for panel in (0, 1)]


class Fp4(Sparse):
    """512 e2m1. V4.1 keeps their 32 e4m3 scales in the trailer."""

    panels, token_bytes, trailer_bytes, codes = 8, 256, 32, E2M1

    def scale_byte(self, scale: Int32) -> Int32:
        return scale

    def expand(self, words: list[Word], panels: list[SharedAddress], row: Int32, scales: Any = None) -> None:
        """The first word is of the scales. Then a lane has four chunks of one panel in each four.

        Each panel's lanes store them in another order, which avoids bank conflicts.
        """
        lane, chunks = lane_in_token(), []
        turn = lane >> 1
        to = memory.swizzled(row, (lane & 1) * 4 + turn) + (turn & 1) * (panels[1] - panels[0])
        for half in range(len(panels) // 4):
            mine = words[1 + 4 * half :][:4]
            for bit in (1, 2):
                mine = [ptx.select((turn & bit) != 0, mine[i ^ bit], mine[i]) for i in range(4)]
            pair = ptx.select(turn < 2, panels[4 * half], panels[4 * half + 2])
            for i in (0, 2):
                byte = self.scale_byte(16 * half + 2 * lane + ((turn ^ i) >> 1))
                scale = e4m3_to_bf16(ptx.shuffle(words[0], byte >> 2, width=8), byte & 3)
                chunks += [Chunk(pair + (to ^ 16 * j), [[mine[j]]], scale) for j in (i, i + 1)]
        store_chunks(E2M1, chunks, nan_mask(words[:1]))

    def group_scales(self, token: StagedToken, group: Int32, quarter: Int32) -> list[Word]:
        words = memory.load(token.trailer + group * (2 * WORD_BYTES), 2)
        return [e4m3_to_bf16(word, quarter) | nan_mask([word]) for word in words]


class Nvfp4(Fp4):
    """512 e2m1, 64 e4m3 with no scale, and 32 e4m3 scales, transposed from 8 x 4."""

    panels, token_bytes, trailer_bytes, words = 9, 352, 0, 11

    def scale_byte(self, scale: Int32) -> Int32:
        return (scale & 3) * 8 + (scale >> 2)

    def fetch(self, token: AnyToken, panels: int = 9) -> list[Word]:
        lane = lane_in_token()
        return token.load(320, lane * WORD_BYTES, 1) + lines(token, 0, 128) + token.load(256, lane * 8, 2)

    def store_plain(self, words: list[Word], panels: list[SharedAddress], row: Int32) -> None:
        rope = E4M3.widen(words[9:11], Int32(BF16_ONES), large=False)
        memory.store(panels[-1] + memory.swizzled(row, lane_in_token()), rope)

    def group_scales(self, token: StagedToken, group: Int32, quarter: Int32) -> list[Word]:
        (word,) = token.load(320, quarter * 8 + (group >> 1) * WORD_BYTES, 1)
        return [e4m3_to_bf16(word, (group & 1) * 2 + panel) | nan_mask([word]) for panel in (0, 1)]

    def rope(self, token: StagedToken, column: Int32) -> list[Word]:
        return E4M3.widen(token.load(256, column, 1), Int32(BF16_ONES), large=False)


@cute.jit
def either(
    condition: Boolean, action: cutlass.Constexpr, yes: cutlass.Constexpr, no: cutlass.Constexpr
) -> None:
    """A branch at run time, whose two sides are one action on different constants."""
    if condition:
        action(yes)
    else:
        action(no)


class V41WithFp4(V41):
    """A main pool of V41 and an extra one of Fp4. No block has keys of both. The same loads serve either."""

    trailer_bytes = Fp4.trailer_bytes

    def __init__(self, in_extra: Boolean | None = None) -> None:
        super().__init__()
        self.in_extra = in_extra

    def of_pool(self, index: int) -> Sparse:
        return (V41(), Fp4())[index]

    def at(self, keys: Any, position: Int32) -> "V41WithFp4":
        return V41WithFp4(keys.in_extra(position))

    def sizes(self) -> tuple[Index, Index]:
        data, trailer = (
            ptx.select(self.in_extra, *x) for x in zip(Fp4().sizes(), V41().sizes(), strict=True)
        )
        return data, trailer

    def branch(self, action: Callable[[Any], None]) -> None:
        either(self.in_extra, action, Fp4(), V41())

    def stage(self, token: Token, to: StagedToken, size: int) -> None:
        self.branch(lambda each: each.stage(token, to, size))

    def fetch(self, token: AnyToken, panels: int = 8) -> list[Word]:
        rest = lines(token.only_if(Int32(self.in_extra) == 0), 256, 384)
        return _trailer_word(token, self.sizes()[1]) + lines(token, 0, 128) + rest

    def expand(self, words: list[Word], panels: list[SharedAddress], row: Int32, scales: Any = None) -> None:
        self.branch(lambda each: each.expand(words, panels, row))


SPARSE_FORMATS: dict[str, type[Sparse]] = {
    "V32": V32,
    "V4": V4,
    "V41": V41,
    "V41_FP4": V41WithFp4,
    "V32_NO_ROPE": V32NoRope,
    "NVFP4": Nvfp4,
}
