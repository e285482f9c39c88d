"""Adding up the results of the mma.sync warps that share rows, each of which has seen some of the keys.

Every warp ends with some of the columns, and stores those. A small call is mostly the latency of a warp's
instructions, and one warp would take a microsecond longer over all of them.
"""

import cutlass.cute as cute
from cutlass import Float32, Int32

from ..attention.sm80 import Mainloop
from ..attention.softmax import Softmax
from ..common import memory, ptx
from ..common.hardware import VECTOR_BYTES, thread_index
from ..mma import fragments

_VECTOR_COLUMNS = 8  # that four registers of an accumulator span
_STORED_VECTORS = 4  # at a time


def share_columns(mainloop: Mainloop, rO: cute.Tensor, softmax: Softmax) -> tuple[cute.Tensor, Int32]:
    """Through the ring. Returns this warp's columns of the output, and the first, which may be past the last.

    It has no branch: around one, the assembler copies the whole output in every step of the main loop.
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
