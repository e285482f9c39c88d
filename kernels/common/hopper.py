"""Asynchronous machinery of SM90: mbarriers and TMA loads.

Tiles in shared memory are made of panels: up to 256 rows of 128 bytes, swizzled as `memory.swizzled` says.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.experimental import cuda
from cutlass.experimental.cuda import TensorMap

from .memory import address, stride_bytes
from .ptx import emit, guarded

BARRIER_BYTES = 8
FILL_ARRIVALS = 256  # of a barrier that a warpgroup fills: two for each thread


def init_barrier(barrier: Int32, arrivals: int, when: Any = True) -> None:
    emit(guarded(1, f"mbarrier.init.shared.b64 [$0], {arrivals};"), barrier, when)


def publish_barriers() -> None:
    """Make initialised barriers visible to TMA and to the whole block."""
    emit("fence.mbarrier_init.release.cluster;")
    cute.arch.sync_threads()


def arrive(barrier: Int32, when: Any = True, *, count: int = 1) -> None:
    """Each thread arrives for its own accesses. One lane for a warp is no faster, and fails racecheck."""
    emit(guarded(1, f"mbarrier.arrive.shared.b64 _, [$0], {count};"), barrier, when)


def expect_bytes(barrier: Int32, count: Any) -> None:
    """Arrive, and hold the phase open until TMA has delivered `count` more bytes."""
    emit("mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", barrier, count)


def add_bytes(barrier: Int32, count: Any) -> None:
    """As `expect_bytes`, without arriving."""
    emit("mbarrier.expect_tx.shared.b64 [$0], $1;", barrier, count)


def arrive_after_copies(barrier: Int32) -> None:
    """Arrive twice: now, for this thread's stores, and when its cp.async copies have landed."""
    # The form that counts no arrival of its own is one that compute-sanitizer's synccheck miscounts.
    emit("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", barrier)
    arrive(barrier)


def wait(barrier: Int32, parity: Any) -> None:
    """Wait for the phase of this parity to end. On a fresh barrier, parity 1 has ended."""
    poll = "mbarrier.try_wait.parity.shared.b64 p, [$0], $1;"
    emit(f"{{ .reg .pred p; again: {poll} @!p bra again; }}", barrier, parity)


def sync_group(name: Any, threads: int, when: Any = True) -> None:
    """Wait at a named barrier, from 1 to 15, until `threads` threads have synced or signalled."""
    emit(guarded(1, f"bar.sync $0, {threads};"), name, when)


def signal_group(name: Any, threads: int, when: Any = True) -> None:
    emit(guarded(1, f"bar.arrive $0, {threads};"), name, when)


def any_in_warpgroup(name: Any, condition: Any) -> Int32:
    """1 if `condition` holds in any of the 128 threads that meet at this named barrier, or else 0."""
    text = "{ .reg .pred p; setp.ne.b32 p, $2, 0; bar.red.or.pred p, $1, 128, p; selp.b32 $0, 1, 0, p; }"
    return emit(text, name, condition, returns=[Int32])[0]


def fence_async() -> None:
    """Order the ordinary accesses to shared memory that this thread has seen before TMA's or wgmma's.

    Copies that completed on an mbarrier need none.
    """
    emit("fence.proxy.async.shared::cta;")


def tile_map(tensor: cute.Tensor, row_dim: int, rows: int, panels: int) -> TensorMap:
    """Describe tiles of `rows` rows and `panels` panels of a 4-D tensor of 16-bit values.

    `load_tile` addresses them by row, panel, and the other two dimensions from the left.
    """
    others = [dim for dim in range(3) if dim != row_dim]
    return cuda.create_tensor_map_tiled(
        address(tensor),
        tensor.element_type,
        [64, tensor.shape[row_dim], tensor.shape[3] // 64, *(tensor.shape[dim] for dim in others)],
        [stride_bytes(tensor, row_dim) // 16, 8, *(stride_bytes(tensor, dim) // 16 for dim in others)],
        [64, rows, panels, 1, 1],
        swizzle=cuda.TensorMapSwizzle.s128b,
        l2_promotion=cuda.TensorMapL2Promotion.l2_256b,
    )


def map_address(tensor_map: TensorMap) -> Int64:
    return Int64(tensor_map.get_ptr().toint())


def prefetch_map(tensor_map: TensorMap) -> None:
    """Spare the first load a trip to memory for its map."""
    emit("prefetch.tensormap [$0];", map_address(tensor_map))


def load_tile(to: Int32, tiles: TensorMap, barrier: Int32, row: Any, panel: Any, *others: Any) -> None:
    """Start the load of a tile; rows outside the tensor arrive as zeros. One thread calls this."""
    text = (
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [$0], [$1, {0, $3, $4, $5, $6}], [$2];"
    )
    emit(text, to, map_address(tiles), barrier, row, panel, *others)


def panel_map(tensor: cute.Tensor, rows: Any) -> TensorMap:
    """Describe single panels of a paged tensor [page, row, head, column]; `rows` may vary at run time."""
    order = (1, 2, 0)
    return cuda.create_tensor_map_tiled(
        address(tensor),
        tensor.element_type,
        [tensor.shape[dim] for dim in (3, *order)],
        [stride_bytes(tensor, dim) // 16 for dim in order],
        [128 * 8 // tensor.element_type.width, rows, 1, 1],
        swizzle=cuda.TensorMapSwizzle.s128b,
        l2_promotion=cuda.TensorMapL2Promotion.l2_128b,
    )


def load_panel(to: Int32, panels: Int64, barrier: Int32, policy: Int64, *at: Any) -> None:
    """Start the load of the panel at column, row, head and page; zeros outside. One thread calls this."""
    text = (
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [$0], [$1, {$4, $5, $6, $7}], [$2], $3;"
    )
    emit(text, to, panels, barrier, policy, *at)
