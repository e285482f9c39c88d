"""out = (A B^T) B, for A of 128 x 64 and B of 64 x 64 in each block, whose sums must be exact in bf16.

Warp 4 loads and multiplies. Warps 0 to 3 turn the first product into the second's A, in tensor memory, and
the second overwrites the first.
"""

import cutlass.cute as cute
from cutlass import Float32, GridConstant, Int32, Int64
from toys.products import FAULTS

from jitattn.kernels.common import barriers, memory, ptx, signature, tma
from jitattn.kernels.common.ptx import emit, guarded, operand_list, select
from jitattn.kernels.common.tma import TensorMap

_SHARED = memory.SharedStorage(a=16384, b=8192, loaded=8, issued=8, first=8, stored=8, second=8, tmem=4)
_IDESC = 1 << 4 | 1 << 7 | 1 << 10 | 64 // 8 << 17 | 128 // 16 << 24  # bf16 into fp32, N = 64, M = 128
_MMA = "{{ .reg .pred p; setp.ne.b32 p, $4, 0; tcgen05.mma.cta_group::1.kind::f16 [$0], {}, $2, $3, p; }}"
_COMMIT = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [$0];"


def _descriptor(address, swizzle=2):
    return Int64((address & 0x3FFFF) >> 4) | Int64(1024 // 16 | 1 << 14 | Int32(swizzle) << 29) << 32


def _wait(name):
    barriers.wait(_SHARED[name], 0)
    emit("tcgen05.fence::after_thread_sync;")


@cute.kernel
def _products(a: GridConstant[TensorMap], b: GridConstant[TensorMap], out: cute.Tensor, fault: Int32):
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    warp, lane = ptx.uniform(thread >> 5), thread & 31
    planted = {name: fault == number for number, name in enumerate(FAULTS)}
    sound = {name: fault != number for number, name in enumerate(FAULTS)}
    for name in ("loaded", "issued", "first", "stored", "second"):
        barriers.init(_SHARED[name], 128 if name == "stored" else 1, thread == 0)
    if warp == 4:
        emit("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [$0], 128;", _SHARED["tmem"])
    barriers.publish()
    tmem = memory.load(_SHARED["tmem"])[0]

    if thread == 0:
        barriers.expect_bytes(_SHARED["loaded"], 16384 + 8192, arrives=True)
        tma.load_tile(_SHARED["a"], tma.map_address(a), _SHARED["loaded"], 0, 0, block, 0)
        tma.load_tile(_SHARED["b"], tma.map_address(b), _SHARED["loaded"], 0, 0, block, 0)
    if thread == 128:
        if sound["no wait for TMA"]:
            _wait("loaded")
        for k in (0, 1, 2, 3):
            left = _descriptor(_SHARED["a"] + 32 * k, select(planted["wrong swizzle"], 4, 2))
            adds = planted["accumulates at first"] | (k > 0)
            emit(_MMA.format("$1"), tmem, left, _descriptor(_SHARED["b"] + 32 * k), _IDESC, adds)
        emit(guarded(1, _COMMIT), _SHARED["first"], sound["no commit"])
        barriers.arrive(_SHARED["issued"])
        _wait("stored")
        for k in (0, 1, 2, 3):
            idesc = _IDESC | select(planted["wrong major"], 0, 1 << 16)
            right = _descriptor(_SHARED["b"] + select(planted["wrong major"], 32 * k, 2048 * k))
            emit(_MMA.format("[$1]"), tmem, tmem + 64 + 8 * k, right, idesc, k > 0)
        emit(_COMMIT, _SHARED["second"])
    cute.arch.sync_warp()

    if warp < 4:
        own = tmem + (select(planted["another warp's lanes"], warp ^ 1, warp) << 21)
        _wait("issued")  # so that a missing wait reads too soon, and does not also meet the MMA's issue
        if sound["no wait for the MMA"]:
            _wait("first")
        load = f"tcgen05.ld.sync.aligned.32x32b.x64.b32 {operand_list(0, 64)}, [$64];"
        scores = emit(load, own, returns=[Float32] * 64)
        emit(guarded(0, "tcgen05.wait::ld.sync.aligned;"), sound["no wait::ld"])
        store = f"tcgen05.st.sync.aligned.32x32b.x32.b32 [$0 + 64], {operand_list(1, 32)};"
        emit(store, own + select(planted["past the allocation"], 64, 0), *ptx.pack(scores, "bf16"))
        late = planted["wait::st after the signal"]
        emit(guarded(0, "tcgen05.wait::st.sync.aligned;"), sound["no wait::st"] & ~late)
        emit("tcgen05.fence::before_thread_sync;")
        barriers.arrive(_SHARED["stored"])
        emit(guarded(0, "tcgen05.wait::st.sync.aligned;"), late)

        _wait("second")
        for half in (0, 16):
            load = f"tcgen05.ld.sync.aligned.16x256b.x8.b32 {operand_list(0, 32)}, [$32];"
            values = emit(load, own + (half << 16), returns=[Float32] * 32)
            emit("tcgen05.wait::ld.sync.aligned;")
            for i in tuple(range(0, 32, 2)):
                row, column = 32 * warp + half + (lane >> 2) + i % 4 * 4, i // 4 * 8 + (lane & 3) * 2
                memory.store(memory.address(out, block, row, column), values[i : i + 2])
        emit("tcgen05.fence::before_thread_sync;")
    cute.arch.sync_threads()
    if (warp == 4) & sound["no dealloc"]:
        emit("tcgen05.fence::after_thread_sync;")
        emit("tcgen05.dealloc.cta_group::1.sync.aligned.b32 $0, 128;", tmem)


def build():
    @cute.jit
    def launch(a: cute.Tensor, b: cute.Tensor, out: cute.Tensor, fault: Int32, stream):
        _products(tma.tile_map(a, 1, 128, 1), tma.tile_map(b, 1, 64, 1), out, fault).launch(
            grid=(a.shape[0], 1, 1), block=(160, 1, 1), smem=_SHARED.bytes, stream=stream
        )

    (blocks,) = signature.sizes(1)
    inputs = [signature.rows("bf16", blocks, rows, 1, 64) for rows in (128, 64)]
    return launch, (*inputs, signature.rows("fp32", blocks, 128, 64), Int32(0), signature.stream())
