"""Adding up, through the ring, the results of the mma.sync warps that share rows but not keys.

Neither way has a branch: around one, the assembler copies the whole output in every step of the main loop.
"""

import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common import memory, ptx
from ..common.hardware import VECTOR_BYTES, WARP_THREADS, thread_index, warp_index
from ..mma import fragments
from .sm80 import Mainloop
from .softmax import Softmax

_VECTOR_COLUMNS = 8  # that four registers of an accumulator span
_STORED_VECTORS = 4  # at a time
_WARP_BYTES = WARP_THREADS * VECTOR_BYTES


def into_first(mainloop: Mainloop, rO: cute.Tensor, softmax: Softmax) -> None:
    """The warp whose first key is 0 ends with the result. Only the others' outputs need room in the ring."""
    tiling, rows = mainloop.tiling, mainloop.rows
    if tiling.key_warps == 1:
        return
    first, warp = mainloop.warp_origin()[1] == 0, warp_index()
    mine = mainloop.ring.tile(0) + thread_index() * VECTOR_BYTES
    partners = [
        mine + ((warp ^ i * tiling.row_warps) - warp) * _WARP_BYTES for i in range(1, tiling.key_warps)
    ]
    cute.arch.sync_threads()
    memory.store(mine, ptx.read(softmax.row_max))
    cute.arch.sync_threads()
    tops = [memory.load(at, rows, Float32) for at in partners]
    softmax.raise_max([ptx.fmax(*row) for row in zip(*tops, strict=True)], rO)

    words = ptx.read(rO) + ptx.read(softmax.row_sum)
    step = tiling.row_warps * (tiling.key_warps - 1) * _WARP_BYTES
    pieces = [(i, (1 + i // 4) * step) for i in range(0, len(words), 4)]
    assert pieces[-1][1] + mainloop.threads * VECTOR_BYTES <= mainloop.ring.storage.offsets["state"]
    for i, offset in pieces:
        memory.store(mine + offset, words[i : i + 4], when=first == 0)
    cute.arch.sync_threads()
    for i, offset in pieces:
        terms = [memory.load(at + offset, len(words[i : i + 4]), Float32, when=first) for at in partners]
        words[i : i + 4] = [ptx.fsum(*column) for column in zip(words[i : i + 4], *terms, strict=True)]
    ptx.write(rO, words[:-rows])
    ptx.write(softmax.row_sum, words[-rows:])


def share_columns(mainloop: Mainloop, rO: cute.Tensor, softmax: Softmax) -> tuple[cute.Tensor, Int32]:
    """Every warp ends with some columns of the output. Returns them, and the first, which may not exist.

    A small call is mostly the latency of a warp's instructions, and one warp would take a microsecond longer
    to store all of them.
    """
    warps, vectors = mainloop.tiling.key_warps, mainloop.columns // _VECTOR_COLUMNS
    if warps == 1:
        return rO, Int32(0)
    ring, threads, step = mainloop.ring, mainloop.threads // warps, mainloop.threads * VECTOR_BYTES
    assert mainloop.rows == 2 and (1 + vectors) * step <= ring.storage.offsets["state"]
    words = [*ptx.read(softmax.row_max), *ptx.read(softmax.row_sum), *ptx.read(rO)]
    cute.arch.sync_threads()
    for i in range(1 + vectors):
        memory.store(ring.tile(0) + thread_index() * VECTOR_BYTES + i * step, words[4 * i :][:4])
    cute.arch.sync_threads()

    place = ring.tile(0) + (thread_index() & threads - 1) * VECTOR_BYTES
    partners = [place + warp * threads * VECTOR_BYTES for warp in range(warps)]
    states = [memory.load(at, 4, Float32) for at in partners]
    tops = [ptx.fmax(*(state[row] for state in states)) for row in range(2)]
    factors = [[ptx.exp2(state[row] - tops[row]) for row in range(2)] for state in states]
    sums = [[state[2 + row] * x[row] for state, x in zip(states, factors, strict=True)] for row in range(2)]
    ptx.write(softmax.row_max, tops)
    ptx.write(softmax.row_sum, [ptx.fsum(*terms) for terms in sums])

    share = -(-vectors // (warps * _STORED_VECTORS)) * _STORED_VECTORS
    first = (thread_index() >> threads.bit_length() - 1) * share
    rMine = ptx.registers(4 * share, Float32)
    for i in range(share):
        inside = None if share * warps == vectors else first + i < vectors
        parts = [memory.load(at + (1 + first + i) * step, 4, Float32, when=inside) for at in partners]
        terms = zip(*map(fragments.scaled, parts, factors), strict=True)
        ptx.write(rMine, [sum(others, term) for term, *others in terms], 4 * i)
    return rMine, first * _VECTOR_COLUMNS
