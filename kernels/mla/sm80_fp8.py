"""Sparse decode in tiles of 16 heads on mma.sync, which widens each key once and keeps it in registers.

This is the kernel of `sm80`, with four warps. With so few rows, a widened tile in shared memory would cost
more than the products. So each warp reads 128 columns of every key from the ring of raw bytes, as B fragments
of Q K^T, and transposes the same registers for P V. A stage is thus free once its scores have met.

A lane has 16 adjacent columns of each of its warp's two panels: of a key, of Q, and of the output.

Where it is `narrow`, a warp widens e4m3 to fp16, in two instructions for a pair where bf16 takes five. It
does so for each tile whose scales, and whose Q, suit fp16's range, as those of real models do.

Latency binds: registers allow two warps for each scheduler, which issue in half of the cycles. Loading by
TMA is slower, and copying whole lines gains at most 4%.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from ..attention.formats import E4M3, Fp8, StagedToken, Token, to_fp16
from ..common import memory, ptx
from ..common.hardware import PANEL_COLUMNS, PANEL_ROW_BYTES, VECTOR_BYTES, WORD_BYTES, thread_index
from ..common.signature import Build
from ..common.typing import GlobalAddress, Word
from ..mma import sm80 as mma
from . import launch
from .formats import SPARSE_FORMATS, V4, Sparse, either
from .results import GROUP, GROUP_BYTES, ROW_BYTES
from .rows import VALUE_DIM, Queries, Row
from .sm80 import AttentionSm80, Fragments, Tile, Tiling
from .sources import Keys

_LAST_SHARE = VALUE_DIM // GROUP - 1
_FRAGMENT_KEYS = 8
_PANEL_WORDS = 8  # of a lane, once they are widened
_KEY_WORDS = 2 * _PANEL_WORDS
_PLAIN_AT = VALUE_DIM - PANEL_COLUMNS  # in a token of 584 bytes
_VALUE_STEPS = _KEY_WORDS // 2
_Q_GAIN = 2.0**8  # in fp16
_FP16_QUERIES = (2.0**-10, 2.0**8)  # for a lane's largest, so that fp16 keeps 23 bits below it
_FP16_SCALES = (0x38003800, 0x3F803F80)  # 2^-15 and 1, as pairs of bf16


def _lane_in_row() -> Int32:
    return thread_index() & 3


def _transposed(word: Word) -> Word:
    return ptx.emit("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", word, returns=[Int32])[0]


def _in_fp16(q: list[list[Word]]) -> list[list[Word]]:
    """The same fragments, and last a word: above the scales of keys that may meet them, so 0 if none may."""
    values, fits = [ptx.unpack(step, "bf16") for step in q], Boolean(True)
    for row in (0, 2):
        top = ptx.magnitude(*[step[i + row] for step in values for i in (0, 1, 4, 5)])
        fits &= ((top == 0.0) | (top >= _FP16_QUERIES[0])) & (top < _FP16_QUERIES[1])
    fragments = [ptx.pack([x * _Q_GAIN for x in step], "fp16") for step in values]
    return [*fragments, [ptx.select(fits, _FP16_SCALES[1] + 1, 0)]]


def _suit_fp16(scales: list[Word], above: Word) -> Boolean:
    """A scale of zero does, as an invalid key may have."""
    largest = reduce(cutlass.max, [Uint32(scale) for scale in scales])
    least = reduce(cutlass.min, [Uint32(scale - 1) for scale in scales])
    return (largest < Uint32(above)) & (least >= Uint32(_FP16_SCALES[0] - 1))


@dataclass(frozen=True)
class _Key:
    """A lane's part of a key, for each of its warp's two panels."""

    token: StagedToken
    scales: list[Word]  # each the same bf16 twice
    codes: list[list[Word]]


def _widen_to_fp16(key: _Key) -> list[Word]:
    words = []
    for codes, scale in zip(key.codes, key.scales, strict=True):
        (factor,) = ptx.pack(2 * ptx.unpack([scale], "bf16")[:1], "fp16")
        pairs = [pair for word in codes for pair in to_fp16(word)]
        words += [ptx.pure("mul.rn.f16x2 $0, $1, $2;", Int32, pair, factor) for pair in pairs]
    return words


class FewHeads(AttentionSm80):
    def __init__(self, fp8: Sparse, tiling: Tiling, pdl: bool, narrow: bool) -> None:
        assert (tiling.row_warps, tiling.column_warps) == (1, 4)
        super().__init__("bf16", fp8.head_dim, fp8, tiling, pdl, widens_tiles=False)
        self.has_rope, self.narrow = fp8.head_dim > VALUE_DIM, narrow

    def _stage(self, fp8: Fp8, token: Token, to: StagedToken) -> None:
        """Whole vectors are copied much faster, and the tokens of most caches are aligned for them."""
        stage = partial(fp8.stage, token, to)
        if fp8.alignment == VECTOR_BYTES:
            stage(VECTOR_BYTES)
        else:
            is_aligned = (ptx.select(token.valid, Int32(token.data), 0) & (VECTOR_BYTES - 1)) == 0
            either(cute.arch.vote_all_sync(is_aligned), stage, VECTOR_BYTES, fp8.alignment)

    def _next_tile(self, keys: Keys, position: Int32) -> Tile:
        assert self.fp8
        stage = self._wait_for_stage(position)
        rKeys = ptx.registers(self.keys // _FRAGMENT_KEYS * _KEY_WORDS + 1, Int32)  # the last: are they fp16?
        at = self.smem["ring"] + stage * self.stage_bytes
        return Tile(stage, at, free_stage=stage, rKeys=rKeys, fp8=self.fp8.at(keys, position))

    def _load_queries(self, queries: Queries, request: Int32, share: Int32) -> list[list[Word]]:
        def words(row: Row) -> list[Word]:
            at = queries.address(row) + Int64(share * GROUP_BYTES + _lane_in_row() * (2 * VECTOR_BYTES))
            offsets = (0, VECTOR_BYTES, PANEL_ROW_BYTES, PANEL_ROW_BYTES + VECTOR_BYTES)
            mine = [x for offset in offsets for x in memory.load(at + offset, 4, when=row.inside)]
            rope = queries.address(row) + Int64(ROW_BYTES + 2 * self._rope_column(share))
            return mine + (memory.load(rope, 2, when=row.inside) if self.has_rope else [])

        upper, lower = map(words, self._rows(queries, request))
        # Left in the registers of their loads, the words would be moved into fragments at every use.
        zero = request >> 31
        q = [[x[j] ^ zero for j in (i, i + 1) for x in (upper, lower)] for i in range(0, len(upper), 2)]
        return q + _in_fp16(q[:_VALUE_STEPS]) if self.narrow else q

    def _rope_column(self, share: Int32) -> Int32:
        """The first of this lane's four, among the last 64."""
        return (share * 4 + _lane_in_row()) * 4

    def _tokens(self, stage: Int32) -> list[StagedToken]:
        """This lane's key in each fragment."""
        key = (thread_index() >> 2) & (_FRAGMENT_KEYS - 1)
        return [self._staged(stage, first + key) for first in range(0, self.keys, _FRAGMENT_KEYS)]

    def _read(self, fp8: Sparse, token: StagedToken, share: Int32) -> _Key:
        scales, words = fp8.group_scales(token, share, _lane_in_row()), fp8.codes.bits // 2  # for 16 columns
        mine = (share * 8 + _lane_in_row()) * words * WORD_BYTES
        codes = [memory.load(token.head_address(4 * i * words * WORD_BYTES, mine), words) for i in (0, 1)]
        return _Key(token, scales, codes)

    def _widen(self, fp8: Sparse, key: _Key, share: Int32, *, large: bool) -> list[Word]:
        """The lane's words of the values, and then those of the rest of the key."""
        panels = zip(key.codes, key.scales, strict=True)
        words = [word for codes, scale in panels for word in fp8.codes.widen(codes, scale, large=large)]
        if not isinstance(fp8, V4):
            return words + fp8.rope(key.token, self._rope_column(share))
        for i in (0, 1):  # the last warp's second panel is bf16 already
            at = key.token.address(_PLAIN_AT + i * VECTOR_BYTES, _lane_in_row() * (2 * VECTOR_BYTES))
            run = slice(_PANEL_WORDS + 4 * i, _PANEL_WORDS + 4 * i + 4)
            text = ptx.guarded(5, f"ld.shared.v4.b32 {ptx.operand_list(0, 4)}, [$4];")
            words[run] = ptx.emit(text, at, share == _LAST_SHARE, updates=words[run])
        return words

    def _multiply(
        self, rS: cute.Tensor, q: list[list[Word]], tile: Tile, keys: list[list[Word]], *, is_fp16: bool
    ) -> None:
        ptx.write(tile.rKeys, [*(word for key in keys for word in key[:_KEY_WORDS]), Int32(is_fp16)])

        def add(acc: list[Float32], steps: range, first_query: int, dtype: str) -> list[Float32]:
            def fragments(i: int, n: int) -> list[Word]:
                return [word for key in keys[2 * n : 2 * n + 2] for word in key[2 * steps[i] :][:2]]

            return mma.product(acc, lambda i: self._query(q, first_query + i), fragments, len(steps), dtype)

        acc, count, done = [Float32(0)] * cute.size(rS), len(keys[0]) // 2, _VALUE_STEPS * is_fp16
        if is_fp16:
            acc = [x * (1 / _Q_GAIN) for x in add(acc, range(done), count, "fp16")]
        ptx.write(rS, add(acc, range(done, count), done, "bf16"))

    def _scores(
        self,
        rS: cute.Tensor,
        q: list[list[Word]],
        tile: Tile,
        row_warp: Int32,
        share: Int32,
        refill: Callable[[], None],
    ) -> None:
        def score(fp8: Sparse) -> None:
            keys = [self._read(fp8, token, share) for token in self._tokens(tile.stage)]

            def in_bf16(large: bool) -> None:
                words = [self._widen(fp8, key, share, large=large) for key in keys]
                self._multiply(rS, q, tile, words, is_fp16=False)

            def in_fp16() -> None:
                words = [_widen_to_fp16(key) + fp8.rope(key.token, self._rope_column(share)) for key in keys]
                self._multiply(rS, q, tile, words, is_fp16=True)

            scales = [scale for key in keys for scale in key.scales]
            if self.narrow and fp8.codes is E4M3:
                suit = cute.arch.vote_all_sync(_suit_fp16(scales, q[-1][0]))
                either(suit, lambda way: way(), in_fp16, partial(in_bf16, True))
            else:
                either(cute.arch.vote_any_sync(fp8.codes.any_large(scales)), in_bf16, True, False)

        tile.fp8.branch(score)
        self._sum_scores(rS, ptx.read(rS), row_warp, share)

    def _add_values(
        self, rO: cute.Tensor, rP: cute.Tensor, tile: Tile, share: Int32, refill: Callable[[], None]
    ) -> None:
        refill()  # any sooner, its addresses would not fit in the registers
        add = partial(mma.add_values, rO, rP, 2, self._values(tile, share))
        if self.narrow:
            either(ptx.read(tile.rKeys)[-1] != 0, add, "fp16", "bf16")
        else:
            add("bf16")

    def _values(self, tile: Tile, share: Int32) -> Fragments:
        words = ptx.read(tile.rKeys)
        return lambda step, n: [
            _transposed(words[(2 * step + half) * _KEY_WORDS + 2 * n + i]) for i in (0, 1) for half in (0, 1)
        ]

    def _store_group(self, words: list[Word], at: GlobalAddress, inside: Boolean) -> None:
        for panel in (0, 1):
            mine = at + Int64(_lane_in_row() * (2 * VECTOR_BYTES)) + panel * PANEL_ROW_BYTES
            memory.store(mine, words[panel * _PANEL_WORDS :][:_PANEL_WORDS], when=inside)


def sparse_decode(kv_format: str, pdl: bool, narrow: bool, **tiling: int) -> Build:
    fp8 = SPARSE_FORMATS[kv_format]()
    return launch.sparse_decode(FewHeads(fp8, Tiling(**tiling), pdl, narrow), fp8, pdl)
