"""Sparse FP8 decode in tiles of 16 heads on mma.sync, which widens each key once and keeps it in registers.

This is the kernel of `sm80`, with four warps. With so few rows, a widened tile in shared memory would cost
more than the products. So each warp reads 128 columns of every key from the ring of raw bytes, as B fragments
of Q K^T, and transposes the same registers for P V. A stage is thus free once its scores have met.

A lane has 16 adjacent columns of each of its warp's two panels: of a key, of Q, and of the output.

Latency binds: registers allow two warps for each scheduler, which issue in half of the cycles. Loading by
TMA is slower, and copying whole lines gains at most 4%.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..attention import formats
from ..attention.formats import SPARSE_FORMATS, StagedToken, Token
from ..common import memory, ptx
from ..common.hardware import PANEL_COLUMNS, PANEL_ROW_BYTES, VECTOR_BYTES, WORD_BYTES, thread_index
from ..common.signature import Build
from ..common.typing import GlobalAddress, Word
from ..mma import sm80 as mma
from . import launch
from .results import GROUP, GROUP_BYTES, ROW_BYTES
from .rows import VALUE_DIM, Queries, Row
from .sm80 import AttentionSm80, Fragments, Tile, Tiling

_LAST_SHARE = VALUE_DIM // GROUP - 1
_FRAGMENT_KEYS = 8
_PANEL_WORDS = 8  # of a lane, once they are widened
_KEY_WORDS = 2 * _PANEL_WORDS
_SCALE_BYTES = 4 * WORD_BYTES  # before the last 64 columns, in a token of 656 bytes
_PLAIN_AT = VALUE_DIM - PANEL_COLUMNS  # in a token of 584 bytes


def _lane_in_row() -> Int32:
    return thread_index() & 3


def _transposed(word: Word) -> Word:
    return ptx.emit("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", word, returns=[Int32])[0]


@dataclass(frozen=True)
class _Key:
    """A lane's part of a key, for each of its warp's two panels."""

    token: StagedToken
    scales: list[Word]  # each the same bf16 twice
    codes: list[list[Word]]


class FewHeads(AttentionSm80):
    def __init__(self, head_dim: int, tiling: Tiling, pdl: bool) -> None:
        assert (tiling.row_warps, tiling.column_warps, tiling.shared_q_words) == (1, 4, 0)
        super().__init__("bf16", head_dim, SPARSE_FORMATS[head_dim](), tiling, pdl, widens_tiles=False)
        self.has_rope = head_dim > VALUE_DIM

    @cute.jit
    def _stage(self, token: Token, to: StagedToken) -> None:
        """Whole vectors are copied much faster, and the tokens of most caches are aligned for them."""
        assert self.fp8
        is_aligned = (ptx.select(token.valid, Int32(token.data), 0) & (VECTOR_BYTES - 1)) == 0
        if Boolean(True) if self.fp8.alignment == VECTOR_BYTES else cute.arch.vote_all_sync(is_aligned):
            self.fp8.stage(token, to, VECTOR_BYTES)
        else:
            self.fp8.stage(token, to, self.fp8.alignment)

    def _next_tile(self, stage: Int32) -> Tile:
        cute.arch.cp_async_wait_group(self.tiles_ahead - 1)
        cute.arch.sync_threads()
        rKeys = ptx.registers(self.keys // _FRAGMENT_KEYS * _KEY_WORDS, Int32)
        return Tile(stage, self.smem["ring"] + stage * self.stage_bytes, free_stage=stage, rKeys=rKeys)

    def _load_queries(self, queries: Queries, request: Int32, share: Int32) -> list[list[Word]]:
        def words(row: Row) -> list[Word]:
            at = queries.address(row) + Int64(share * GROUP_BYTES + _lane_in_row() * (2 * VECTOR_BYTES))
            offsets = (0, VECTOR_BYTES, PANEL_ROW_BYTES, PANEL_ROW_BYTES + VECTOR_BYTES)
            mine = [x for offset in offsets for x in memory.load(at + offset, 4, when=row.inside)]
            rope = queries.address(row) + Int64(ROW_BYTES + self._rope_offset(share))
            return mine + (memory.load(rope, 2, when=row.inside) if self.has_rope else [])

        upper, lower = map(words, self._rows(queries, request))
        # Left in the registers of their loads, the words would be moved into fragments at every use.
        zero = request >> 31
        return [[x[j] ^ zero for j in (i, i + 1) for x in (upper, lower)] for i in range(0, len(upper), 2)]

    def _rope_offset(self, share: Int32) -> Int32:
        """The bytes before this lane's four of the last 64 columns."""
        return (share * 4 + _lane_in_row()) * 8

    def _tokens(self, stage: Int32) -> list[StagedToken]:
        """This lane's key in each fragment."""
        key = (thread_index() >> 2) & (_FRAGMENT_KEYS - 1)
        return [self._staged(stage, first + key) for first in range(0, self.keys, _FRAGMENT_KEYS)]

    def _read(self, token: StagedToken, share: Int32) -> _Key:
        mine = share * GROUP + _lane_in_row() * VECTOR_BYTES
        if self.has_rope:
            scales = 2 * ptx.pack(2 * memory.load(token.tail + share * WORD_BYTES, kind=Float32), "bf16")
        else:
            pair = memory.load(token.trailer + (share >> 1) * WORD_BYTES)[0] >> (share & 1) * 16
            exponents = (pair, ptx.select(share == _LAST_SHARE, 0, pair >> 8))
            scales = [formats.e8m0_to_bf16(x & 255) for x in exponents]
        codes = [memory.load(token.head_address(panel * PANEL_COLUMNS, mine), 4) for panel in (0, 1)]
        return _Key(token, scales, codes)

    def _widen(self, key: _Key, share: Int32, *, large: bool) -> list[Word]:
        """The lane's words of the values, and then those of the rest of the key."""
        panels = zip(key.codes, key.scales, strict=True)
        words = [word for codes, scale in panels for word in formats.widen_scaled(codes, scale, large=large)]
        if self.has_rope:
            return words + memory.load(key.token.tail + _SCALE_BYTES + self._rope_offset(share), 2)
        for i in (0, 1):  # the last warp's second panel is bf16 already
            at = key.token.address(_PLAIN_AT + i * VECTOR_BYTES, _lane_in_row() * (2 * VECTOR_BYTES))
            run = slice(_PANEL_WORDS + 4 * i, _PANEL_WORDS + 4 * i + 4)
            text = ptx.guarded(5, f"ld.shared.v4.b32 {ptx.operand_list(0, 4)}, [$4];")
            words[run] = ptx.emit(text, at, share == _LAST_SHARE, updates=words[run])
        return words

    def _multiply(self, rS: cute.Tensor, q: list[list[Word]], tile: Tile, keys: list[list[Word]]) -> None:
        ptx.write(tile.rKeys, [word for key in keys for word in key[:_KEY_WORDS]])

        def fragments(step: int, n: int) -> list[Word]:
            return [word for key in keys[2 * n : 2 * n + 2] for word in key[2 * step : 2 * step + 2]]

        ptx.write(rS, mma.product([Float32(0)] * cute.size(rS), q.__getitem__, fragments, len(q), "bf16"))

    @cute.jit
    def _scores(
        self,
        rS: cute.Tensor,
        q: list[list[Word]],
        tile: Tile,
        row_warp: Int32,
        share: Int32,
        refill: Callable[[], None],
    ) -> None:
        keys = [self._read(token, share) for token in self._tokens(tile.stage)]
        if cute.arch.vote_any_sync(formats.any_large([scale for key in keys for scale in key.scales])):
            self._multiply(rS, q, tile, [self._widen(key, share, large=True) for key in keys])
        else:
            self._multiply(rS, q, tile, [self._widen(key, share, large=False) for key in keys])
        self._sum_scores(rS, ptx.read(rS), row_warp, share)
        refill()

    def _values(self, tile: Tile, share: Int32) -> Fragments:
        words = ptx.read(tile.rKeys)
        return lambda step, n: [
            _transposed(words[(2 * step + half) * _KEY_WORDS + 2 * n + i]) for i in (0, 1) for half in (0, 1)
        ]

    def _store_group(self, words: list[Word], at: GlobalAddress, inside: Boolean) -> None:
        for panel in (0, 1):
            mine = at + Int64(_lane_in_row() * (2 * VECTOR_BYTES)) + panel * PANEL_ROW_BYTES
            memory.store(mine, words[panel * _PANEL_WORDS :][:_PANEL_WORDS], when=inside)


def sparse_decode(head_dim: int, pdl: bool, **tiling: int) -> Build:
    return launch.sparse_decode(FewHeads(head_dim, Tiling(**tiling), pdl), head_dim, pdl)
