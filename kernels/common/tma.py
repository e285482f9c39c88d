"""Tensor maps, and the TMA loads that fill swizzled panels (see `memory.swizzled`). From SM90 on."""

import cutlass.cute as cute
from cutlass import Int64
from cutlass.experimental import cuda
from cutlass.experimental.cuda import TensorMap

from .hardware import PANEL_COLUMNS, PANEL_ROW_BYTES
from .memory import address, stride_bytes
from .ptx import emit
from .typing import GlobalAddress, Index, SharedAddress

_STRIDE_BYTES = 16  # the unit of a map's strides


def tile_map(tensor: cute.Tensor, row_dim: int, rows: int, panels: int) -> TensorMap:
    """Describe tiles of `rows` rows and `panels` panels of a 4-D tensor of 16-bit values.

    `load_tile` addresses them by row, panel, and the other two dimensions from the left.
    """
    others = [dim for dim in range(3) if dim != row_dim]
    return cuda.create_tensor_map_tiled(
        address(tensor),
        tensor.element_type,
        [
            PANEL_COLUMNS,
            tensor.shape[row_dim],
            tensor.shape[3] // PANEL_COLUMNS,
            *(tensor.shape[dim] for dim in others),
        ],
        [
            stride_bytes(tensor, row_dim) // _STRIDE_BYTES,
            PANEL_ROW_BYTES // _STRIDE_BYTES,
            *(stride_bytes(tensor, dim) // _STRIDE_BYTES for dim in others),
        ],
        [PANEL_COLUMNS, rows, panels, 1, 1],
        swizzle=cuda.TensorMapSwizzle.s128b,
        l2_promotion=cuda.TensorMapL2Promotion.l2_256b,
    )


def map_address(tensor_map: TensorMap) -> GlobalAddress:
    return Int64(tensor_map.get_ptr().toint())


def prefetch_map(tensor_map: TensorMap) -> None:
    """Spare the first load a trip to memory for its map."""
    emit("prefetch.tensormap [$0];", map_address(tensor_map))


def load_tile(
    to: SharedAddress, tiles: GlobalAddress, barrier: SharedAddress, row: Index, panel: Index, *others: Index
) -> None:
    """Start the load of a tile; rows outside the tensor arrive as zeros. One thread calls this."""
    # On SM120, the shared::cluster form brings a system call and its stack frame.
    text = (
        "cp.async.bulk.tensor.5d.shared::cta.global.mbarrier::complete_tx::bytes"
        " [$0], [$1, {0, $3, $4, $5, $6}], [$2];"
    )
    emit(text, to, tiles, barrier, row, panel, *others)


def load_bytes(to: SharedAddress, source: GlobalAddress, size: int, barrier: SharedAddress) -> None:
    """Start a plain copy, all of whose terms are multiples of 16. One thread calls this."""
    text = f"cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [$0], [$1], {size}, [$2];"
    emit(text, to, source, barrier)


def panel_map(tensor: cute.Tensor, rows: Index) -> TensorMap:
    """Describe single panels of a paged tensor [page, row, head, column]; `rows` may vary at run time."""
    order = (1, 2, 0)
    return cuda.create_tensor_map_tiled(
        address(tensor),
        tensor.element_type,
        [tensor.shape[dim] for dim in (3, *order)],
        [stride_bytes(tensor, dim) // _STRIDE_BYTES for dim in order],
        [PANEL_ROW_BYTES * 8 // tensor.element_type.width, rows, 1, 1],
        swizzle=cuda.TensorMapSwizzle.s128b,
        l2_promotion=cuda.TensorMapL2Promotion.l2_128b,
    )


def load_panel(
    to: SharedAddress, panels: GlobalAddress, barrier: SharedAddress, policy: Int64, *at: Index
) -> None:
    """Start the load of the panel at column, row, head and page; zeros outside. One thread calls this."""
    text = (
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [$0], [$1, {$4, $5, $6, $7}], [$2], $3;"
    )
    emit(text, to, panels, barrier, policy, *at)
