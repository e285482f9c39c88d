"""out = A B^T with cta_group::2, for A of 128 x 64 and B of 64 x 64 in each pair of blocks.

A block loads half of the rows of each, and block 0 multiplies. Block 1 is slow to load, and slow to read.
"""

import cutlass.cute as cute
from cutlass import Float32, GridConstant, Int32, Int64
from toys.paired import FAULTS

from jitattn.kernels.common import barriers, memory, ptx, signature, tma
from jitattn.kernels.common.ptx import emit, guarded, operand_list, select
from jitattn.kernels.common.tma import TensorMap

_SHARED = memory.SharedStorage(a=8192, b=4096, loaded=8, done=8, tmem=4)
_BYTES = 8192 + 4096
_IDESC = 1 << 4 | 1 << 7 | 1 << 10 | 64 // 8 << 17 | 128 // 16 << 24
_LOAD = """{ .reg .b32 first; mapa.shared::cluster.u32 first, $2, 0;
cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.cta_group::2
[$0], [$1, {0, $3, 0, $4, 0}], [first]; }"""
_MMA = "{ .reg .pred p; setp.ne.b32 p, $4, 0; tcgen05.mma.cta_group::2.kind::f16 [$0], $1, $2, $3, p; }"
_COMMIT = """{ .reg .b16 blocks; cvt.u16.u32 blocks, $1;
tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [$0], blocks; }"""
_MEET = "barrier.cluster.arrive; barrier.cluster.wait;"
_LINGER = "nanosleep.u32 1000000;" * 8


def _descriptor(address):
    return Int64((address & 0x3FFFF) >> 4) | Int64(1024 // 16 | 1 << 14 | 2 << 29) << 32


@cute.kernel
def _paired(a: GridConstant[TensorMap], b: GridConstant[TensorMap], out: cute.Tensor, fault: Int32):
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    warp, pair, rank = ptx.uniform(thread >> 5), block >> 1, block & 1
    planted = {name: fault == number for number, name in enumerate(FAULTS)}
    for name in ("loaded", "done"):
        barriers.init(_SHARED[name], 1, thread == 0)
    cute.arch.mbarrier_init_fence()
    if warp == 0:
        emit("tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [$0], 32;", _SHARED["tmem"])
    emit(_MEET)
    tmem = memory.load(_SHARED["tmem"])[0]

    if thread == 0:
        if rank == 0:
            expected = select(planted["only its own bytes expected"], _BYTES, 2 * _BYTES)
            barriers.expect_bytes(_SHARED["loaded"], expected, arrives=True)
        else:
            emit(_LINGER)
        emit(_LOAD, _SHARED["a"], tma.map_address(a), _SHARED["loaded"], 64 * rank, pair)
        emit(_LOAD, _SHARED["b"], tma.map_address(b), _SHARED["loaded"], 32 * rank, pair)
        if rank == 0:
            barriers.wait(_SHARED["loaded"], 0)
            for k in (0, 1, 2, 3):
                emit(_MMA, tmem, *(_descriptor(_SHARED[x] + 32 * k) for x in "ab"), _IDESC, k > 0)
            emit(_COMMIT, _SHARED["done"], select(planted["a commit that misses the peer"], 1, 3))
    cute.arch.sync_warp()

    barriers.wait(_SHARED["done"], 0)
    if rank == 1:
        emit(_LINGER)
    load = f"tcgen05.ld.sync.aligned.32x32b.x32.b32 {operand_list(0, 32)}, [$32];"
    values = emit(f"{load} tcgen05.wait::ld.sync.aligned;", tmem + (warp << 21), returns=[Float32] * 32)
    for i in tuple(range(0, 32, 4)):  # the upper 64 lanes have the second half of the columns
        row, column = 64 * rank + (thread & 63), 32 * (thread >> 6) + i
        memory.store(memory.address(out, pair, row, column), values[i : i + 4])
    cute.arch.sync_threads()
    emit(guarded(0, "barrier.cluster.arrive;"), ~planted["dealloc while the peer reads"])
    emit(guarded(0, "barrier.cluster.wait;"), ~planted["dealloc while the peer reads"])
    if warp == 0:
        emit("tcgen05.dealloc.cta_group::2.sync.aligned.b32 $0, 32;", tmem)


def build():
    @cute.jit
    def launch(a: cute.Tensor, b: cute.Tensor, out: cute.Tensor, fault: Int32, stream):
        _paired(tma.tile_map(a, 1, 64, 1), tma.tile_map(b, 1, 32, 1), out, fault).launch(
            grid=(2 * a.shape[0], 1, 1),
            block=(128, 1, 1),
            cluster=(2, 1, 1),
            smem=_SHARED.bytes,
            stream=stream,
        )

    (pairs,) = signature.sizes(1)
    inputs = [signature.rows("bf16", pairs, rows, 1, 64) for rows in (128, 64)]
    return launch, (*inputs, signature.rows("fp32", pairs, 128, 64), Int32(0), signature.stream())
