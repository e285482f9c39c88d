"""The tiles of the mma.sync main loop that Sol-Attn and paged attention share."""

from typing import NamedTuple


class Tiling(NamedTuple):
    """The builders' parameters of the same names; `kernels/attention/sm80.py` explains them."""

    warp_rows: int
    row_warps: int
    warp_keys: int
    key_warps: int
    stages: int  # each holds a tile of keys or of values
    shared_q_panels: int  # of 64 columns; the rest of Q stays in registers
    blocks_per_sm: int

    @property
    def tile_rows(self) -> int:
        return self.warp_rows * self.row_warps

    @property
    def tile_keys(self) -> int:
        return self.warp_keys * self.key_warps
