"""The tiles of paged attention's kernels, by family, card and width. Their builders explain the fields."""

from functools import partial
from typing import NamedTuple

from jitattn.core.arch import TCGEN05, Architecture
from jitattn.ops._shared.tiling import Tiling


class WgmmaTiling(NamedTuple):
    warpgroups: int
    registers: int
    tile_keys: int
    stages: int

    @property
    def tile_rows(self) -> int:
        return 64 * self.warpgroups


class TensorTiling(NamedTuple):
    row_tiles: int
    tile_keys: int

    @property
    def tile_rows(self) -> int:
        return 128 * self.row_tiles


AnyTiling = Tiling | WgmmaTiling | TensorTiling

# By the widths of keys and of values. At narrow ones the softmax binds, and a third warpgroup pays.
_WGMMA = {
    (64, 64): WgmmaTiling(warpgroups=3, registers=160, tile_keys=128, stages=8),
    (96, 96): WgmmaTiling(warpgroups=3, registers=160, tile_keys=64, stages=10),
    (128, 128): WgmmaTiling(warpgroups=2, registers=232, tile_keys=128, stages=6),
    (192, 128): WgmmaTiling(warpgroups=2, registers=232, tile_keys=128, stages=4),
    (192, 192): WgmmaTiling(warpgroups=2, registers=232, tile_keys=64, stages=7),
    (256, 256): WgmmaTiling(warpgroups=2, registers=232, tile_keys=64, stages=5),
    (512, 512): WgmmaTiling(warpgroups=2, registers=232, tile_keys=32, stages=4),
}
# At a width of 128. Its shorter steps waste less on the diagonal, and it has fewer items to start.
SHORT_PROMPTS = WgmmaTiling(warpgroups=3, registers=160, tile_keys=64, stages=10)
# By the columns of a narrow output, which leaves a kernel with no option the registers for longer steps.
LONGER_STEPS = {
    72: WgmmaTiling(warpgroups=3, registers=160, tile_keys=128, stages=5),
    80: WgmmaTiling(warpgroups=3, registers=160, tile_keys=80, stages=8),
    96: WgmmaTiling(warpgroups=3, registers=160, tile_keys=96, stages=7),
}
TCGEN05_TILINGS = {
    (64, 64): [TensorTiling(row_tiles=2, tile_keys=128), TensorTiling(row_tiles=1, tile_keys=128)],
    (128, 128): [TensorTiling(row_tiles=2, tile_keys=128), TensorTiling(row_tiles=1, tile_keys=128)],
    (192, 128): [TensorTiling(row_tiles=2, tile_keys=64), TensorTiling(row_tiles=1, tile_keys=128)],
}

# The warps of a decode share 16 rows, and those of a prefill share the keys. Up to a width of 128, a decode's
# kernel has a taller tile for drafts and shared prefixes, which it folds to 16 rows where those are enough.
FOLDED_ROWS = 16
_decode = partial(
    Tiling, warp_rows=16, row_warps=1, warp_keys=16, key_warps=4, shared_q_panels=0, blocks_per_sm=2
)
_prefill = partial(Tiling, warp_rows=16, row_warps=4, key_warps=1, shared_q_panels=0, blocks_per_sm=2)


def wgmma(widths: tuple[int, int], fp8: bool, crowded: bool) -> WgmmaTiling:
    """A `crowded` kernel would spill with three warpgroups."""
    tiling = _WGMMA[widths]
    if tiling.warpgroups == 3 and (fp8 or crowded):
        tiling = WgmmaTiling(warpgroups=2, registers=224, tile_keys=128, stages=8 if widths[0] == 64 else 6)
    if fp8:  # the warpgroup that widens needs registers too
        tiling = tiling._replace(registers=224 if tiling.tile_keys == 128 else 216)
    return tiling


def mma_sync(facts: Architecture, width: int, fp8: bool) -> list[Tiling]:
    """For decode, and then for prefill, the fewest rows last. Cards differ to fit with no spill."""
    return (_for_fp8 if fp8 else _for_halves)(facts, width, roomy=facts.shared_kib >= 160)


def _for_halves(facts: Architecture, width: int, roomy: bool) -> list[Tiling]:
    if width == 64:
        short = _prefill(warp_keys=64, stages=6)
        return [short, _prefill(warp_rows=32, warp_keys=32, stages=6), short]
    if width == 192:
        return [
            _decode(stages=3, blocks_per_sm=2 if roomy else 1),
            _prefill(row_warps=8, warp_keys=32, stages=4, shared_q_panels=1, blocks_per_sm=1),
            _prefill(warp_keys=32, stages=3, shared_q_panels=1),
        ]
    if width == 256:
        largest = facts.shared_kib >= 220
        return [
            _decode(stages=3, shared_q_panels=4 if roomy else 1, blocks_per_sm=2 if largest else 1),
            _prefill(
                row_warps=8, warp_keys=32, stages=4, shared_q_panels=4 if largest else 2, blocks_per_sm=1
            ),
            _prefill(warp_keys=16, stages=4, shared_q_panels=2),
        ]
    if width == 512:
        whole_q = {"stages": 4 if roomy else 2, "shared_q_panels": 8, "blocks_per_sm": 1}
        return [_decode(key_warps=2, **whole_q), _prefill(warp_keys=16, **whole_q)]
    tall = partial(_prefill, warp_rows=32, warp_keys=32)
    if roomy:  # on SM100, 32 rows a warp spill at any setting
        more = [] if facts.tma else [tall(stages=3, shared_q_panels=2)]
    elif facts.tma:
        more = [tall(stages=4, shared_q_panels=1)]
    else:
        more = [tall(row_warps=8, stages=4, shared_q_panels=2, blocks_per_sm=1)]
    short = _prefill(warp_keys=64, stages=3)
    return [short, *more, short]


def _for_fp8(facts: Architecture, width: int, roomy: bool) -> list[Tiling]:
    """A tile holds twice the keys in the same bytes."""
    if width <= 128:
        return [_decode(row_warps=2, warp_keys=64, key_warps=2, stages=3), _prefill(warp_keys=64, stages=4)]
    decode, panels = partial(_decode, warp_keys=32, stages=2, blocks_per_sm=2 if roomy else 1), width // 64
    if width <= 256:
        # On SM100, a soft cap spills unless all of Q is in shared memory.
        shared = panels if TCGEN05 in facts.families else 3
        return [
            decode(shared_q_panels=panels) if roomy else decode(warp_keys=16, stages=5, shared_q_panels=3),
            _prefill(row_warps=8, warp_keys=64, stages=3, shared_q_panels=shared, blocks_per_sm=1),
        ]
    return [
        decode(key_warps=2, shared_q_panels=panels, blocks_per_sm=2 if facts.shared_kib >= 220 else 1),
        _prefill(warp_keys=32, stages=2, shared_q_panels=panels, blocks_per_sm=1),
    ]
