"""Sparse decode in tiles of 16 heads on mma.sync, which widens each key once and keeps it in registers.

This is the kernel of `sm80`, with four warps. With so few rows, a widened tile in shared memory would cost
more than the products. So each warp reads 128 columns of every key from the ring of raw bytes, as B fragments
of Q K^T, and transposes the same registers for P V. A stage is thus free once its scores have met.

A lane has 16 adjacent columns of each of its warp's two panels: of a key, of Q, and of the output.

Latency binds: registers allow two warps for each scheduler, which issue in half of the cycles. Loading by
TMA is slower, and copying whole lines gains at most 4%.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from ..attention.formats import Fp8, StagedToken, Token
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
    refills_late = True  # its addresses would not fit in the registers while the scores meet

    def __init__(self, fp8: Sparse, tiling: Tiling, pdl: bool) -> None:
        assert (tiling.row_warps, tiling.column_warps) == (1, 4)
        super().__init__("bf16", fp8.head_dim, fp8, tiling, pdl, widens_tiles=False)
        self.has_rope = fp8.head_dim > VALUE_DIM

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
        rKeys = ptx.registers(self.keys // _FRAGMENT_KEYS * _KEY_WORDS, Int32)
        return Tile(
            stage, self.smem["ring"] + stage * self.stage_bytes, stage, rKeys, self.fp8.at(keys, position)
        )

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
        return [[x[j] ^ zero for j in (i, i + 1) for x in (upper, lower)] for i in range(0, len(upper), 2)]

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

    def _multiply(self, rS: cute.Tensor, q: list[list[Word]], tile: Tile, keys: list[list[Word]]) -> None:
        ptx.write(tile.rKeys, [word for key in keys for word in key[:_KEY_WORDS]])

        def fragments(step: int, n: int) -> list[Word]:
            return [word for key in keys[2 * n : 2 * n + 2] for word in key[2 * step : 2 * step + 2]]

        queries = partial(self._query, q)
        ptx.write(rS, mma.product([Float32(0)] * cute.size(rS), queries, fragments, len(q), "bf16"))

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

            def multiply(large: bool) -> None:
                self._multiply(rS, q, tile, [self._widen(fp8, key, share, large=large) for key in keys])

            any_large = fp8.codes.any_large([scale for key in keys for scale in key.scales])
            either(cute.arch.vote_any_sync(any_large), multiply, True, False)

        tile.fp8.branch(score)
        self._sum_scores(rS, ptx.read(rS), row_warp, share)

    def _values(self, tile: Tile, share: Int32) -> Fragments:
        words = ptx.read(tile.rKeys)
        return lambda step, n: [
            _transposed(words[(2 * step + half) * _KEY_WORDS + 2 * n + i]) for i in (0, 1) for half in (0, 1)
        ]

    def _store_group(self, words: list[Word], at: GlobalAddress, inside: Boolean) -> None:
        for panel in (0, 1):
            mine = at + Int64(_lane_in_row() * (2 * VECTOR_BYTES)) + panel * PANEL_ROW_BYTES
            memory.store(mine, words[panel * _PANEL_WORDS :][:_PANEL_WORDS], when=inside)


def sparse_decode(kv_format: str, pdl: bool, **tiling: int) -> Build:
    fp8 = SPARSE_FORMATS[kv_format]()
    return launch.sparse_decode(FewHeads(fp8, Tiling(**tiling), pdl), fp8, pdl)
