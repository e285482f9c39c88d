"""For each head, 16 vectors that take a key to features, whose distances are about those between scores.

With C the covariance of 1,024 keys and M the second moment of 1,024 queries, a difference of keys d changes
scores by d^T M d in the mean square. The vectors b = C q of 16 queries span most of what matters in d. Once
they are orthonormal under M, d's coordinates are its dot products with the vectors M b. A second round
starts from those, since rounding spoils the first's where one direction dwarfs the others.

A head has one block of 16 warps and 73 KiB. Neither matrix is formed: each warp multiplies all 16 vectors
by its 64 sampled rows and by their transpose, in bf16, and then sums one vector over the warps.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ...common import barriers, memory, ptx
from ...common.hardware import (
    PANEL_COLUMNS,
    PANEL_ROW_BYTES,
    VECTOR_BYTES,
    WARP_THREADS,
    WORD_BYTES,
    thread_index,
    warp_index,
)
from ...common.typing import Address, GlobalAddress, Index, SharedAddress, Word
from ...mma.sm80 import mma
from .rows import FEATURES, PIECE_BYTES, dots, golden, has_content_order, quarter, zeros

THREADS = FEATURES * WARP_THREADS
_SAMPLES = 1024
_WARP_SAMPLES = _SAMPLES // FEATURES
_ORIGIN_KEYS = 16
_SUM_BYTES = PANEL_COLUMNS * WORD_BYTES + VECTOR_BYTES  # of one vector's panel; the excess spreads the banks
_ITERATIONS = 2
_LEAST_RESIDUE = 1e-4  # of a vector's square, below which it is only rounding


def storage(head_dim: int) -> memory.SharedStorage:
    return memory.SharedStorage(vectors=FEATURES * _vector_bytes(head_dim), sums=FEATURES**2 * _SUM_BYTES)


def _vector_bytes(head_dim: int) -> int:
    return 2 * head_dim + PIECE_BYTES


class _Samples:
    """The addresses of one head's sampled rows."""

    def __init__(self, gQ: cute.Tensor, gK: cute.Tensor, first_key: Int32, key_count: Int32) -> None:
        self.gQ, self.gK, self.first_key, self.key_count = gQ, gK, first_key, key_count
        self.batch, self.head = ptx.divide(cute.arch.block_idx()[0], gK.shape[2])

    def query(self, index: Int32) -> GlobalAddress:
        group = ptx.divide(self.gQ.shape[2], self.gK.shape[2])[0]
        head = self.head * group + ptx.divide(index, group)[1]
        return memory.address(self.gQ, self.batch, golden(index + 1, self.gQ.shape[1]), head)

    def key(self, index: Index) -> GlobalAddress:
        """By squares, so that two in a row lie at no fixed distance."""
        token = self.first_key + golden(index * index, self.key_count)
        return memory.address(self.gK, self.batch, token, self.head)


def _panels(row: Address, head_dim: int) -> list[Address]:
    """Where a warp holds one vector, a lane has two values of each panel."""
    at = row + type(row)(cute.arch.lane_idx() * WORD_BYTES)
    return [at + panel for panel in range(0, 2 * head_dim, PANEL_ROW_BYTES)]


def _load(row: GlobalAddress, head_dim: int, dtype: str) -> list[Float32]:
    return ptx.unpack([memory.load(at)[0] for at in _panels(row, head_dim)], dtype)


def _store(row: Address, vector: list[Float32], dtype: str) -> list[Float32]:
    """Returns what it is rounded to."""
    words = ptx.pack(vector, dtype)
    for at, word in zip(_panels(row, len(vector) * WARP_THREADS), words, strict=True):
        memory.store(at, [word])
    return ptx.unpack(words, dtype)


def _dot(a: list[Float32], b: list[Float32]) -> Float32:
    return cute.arch.warp_reduction_sum(ptx.fsum(*(x * y for x, y in zip(a, b, strict=True))))


def _transposed(word: Word) -> Word:
    """Of the 8 x 8 matrix that the warp's words make."""
    return ptx.emit("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", word, returns=[Int32])[0]


def _in_bf16(row: GlobalAddress, columns: int, dtype: str) -> list[Word]:
    words = quarter(row, columns)
    return words if dtype == "bf16" else ptx.pack(ptx.unpack(words, dtype), "bf16")


def _add_dots(rDots: cute.Tensor, rows: list[GlobalAddress], piece: Int32, head_dim: int, dtype: str) -> None:
    sVectors = storage(head_dim)["vectors"] + (cute.arch.lane_idx() >> 2) * _vector_bytes(head_dim) + piece
    words = [_in_bf16(row + Int64(piece), PIECE_BYTES // 2, dtype) for row in rows]
    upper, lower = (quarter(sVectors + i * _vector_bytes(head_dim), PIECE_BYTES // 2) for i in (0, 8))
    for i, b in enumerate(words):
        ptx.write(rDots, dots(ptx.read(rDots)[4 * i : 4 * i + 4], upper, lower, b, "bf16"), 4 * i)


@cute.jit
def _dots(rows: list[GlobalAddress], head_dim: cutlass.Constexpr, dtype: cutlass.Constexpr) -> list[Float32]:
    """Of the vectors with the warp's rows."""
    rDots = ptx.registers(4 * len(rows), Float32, 0.0)
    for piece in cutlass.range(0, 2 * head_dim, PIECE_BYTES, unroll=1):
        _add_dots(rDots, rows, piece, head_dim, dtype)
    return ptx.read(rDots)


def _store_sums(weights: list[Word], pieces: list[GlobalAddress], to: SharedAddress, dtype: str) -> None:
    """For one piece of the warp's rows: their sums under each vector's weights."""
    words, tiles = [_in_bf16(at, PIECE_BYTES // 2, dtype) for at in pieces], [zeros()] * 4
    for i in range(0, len(words), 2):
        a, pairs = weights[2 * i : 2 * i + 4], zip(*words[i : i + 2], strict=True)
        tiles = [mma(x, a, [*map(_transposed, b)], "bf16") for x, b in zip(tiles, pairs, strict=True)]
    for row in (0, 1):
        memory.store(to + row * 8 * _SUM_BYTES, [x for tile in tiles for x in tile[2 * row : 2 * row + 2]])


@cute.jit
def _store_panel(
    weights: list[Word], rows: list[GlobalAddress], to: SharedAddress, dtype: cutlass.Constexpr
) -> None:
    for piece in cutlass.range(0, PANEL_ROW_BYTES, PIECE_BYTES, unroll=1):
        _store_sums(weights, [row + Int64(piece) for row in rows], to + 2 * piece, dtype)


def _times_moment(vector: list[Float32], samples: _Samples, of_keys: bool, dtype: str) -> list[Float32]:
    """Each warp's vector, once rounded to bf16, times C or M."""
    head_dim, warp, lane = len(vector) * WARP_THREADS, warp_index(), cute.arch.lane_idx()
    _store(storage(head_dim)["vectors"] + warp * _vector_bytes(head_dim), vector, "bf16")
    cute.arch.sync_threads()
    address = samples.key if of_keys else samples.query
    rows = [address(warp * _WARP_SAMPLES + i + (lane >> 2)) for i in range(0, _WARP_SAMPLES, 8)]
    scores = _dots(rows, head_dim, dtype)
    if of_keys:  # differences of two rows have their covariance, and need no mean
        scores = [x - scores[i ^ 1] for i, x in enumerate(scores)]
    weights, sSums, product = ptx.pack(scores, "bf16"), storage(head_dim)["sums"], []
    to = sSums + (warp * FEATURES + (lane >> 2)) * _SUM_BYTES + (lane & 3) * 2 * VECTOR_BYTES
    at = sSums + warp * _SUM_BYTES + lane * 2 * WORD_BYTES
    for panel in range(0, 2 * head_dim, PANEL_ROW_BYTES):
        cute.arch.sync_threads()
        _store_panel(weights, [row + panel for row in rows], to, dtype)
        cute.arch.sync_threads()
        parts = [memory.load(at + i * FEATURES * _SUM_BYTES, 2, Float32) for i in range(FEATURES)]
        product += [ptx.fsum(*x) for x in zip(*parts, strict=True)]
    return product


def _prefetch(samples: _Samples, head_dim: int) -> None:
    for first in range(0, _SAMPLES, THREADS):
        for row in (samples.key(first + thread_index()), samples.query(first + thread_index())):
            for panel in range(0, 2 * head_dim, PANEL_ROW_BYTES):
                memory.prefetch(row + panel, when=True)


def _vector_pair(start: list[Float32], samples: _Samples, dtype: str) -> list[Float32]:
    """This warp's b, and then its M b."""
    b = _times_moment(start, samples, True, dtype)
    inverse = cute.arch.rcp_approx(cute.arch.warp_reduction(ptx.magnitude(*b), cute.arch.fmax))
    b = ptx.unpack(ptx.pack([x * inverse for x in b], "bf16"), "bf16")
    return b + _times_moment(b, samples, False, dtype)


def _inner(pair: list[Float32], other: list[Float32]) -> Float32:
    return _dot(pair[: len(pair) // 2], other[len(pair) // 2 :])


@cute.jit
def _orthonormalize(rPair: cute.Tensor, sPairs: SharedAddress, least_residue: Float32) -> None:
    """Gram-Schmidt under M, over the warps. A vector that adds nothing to the earlier ones becomes zero."""
    warp, count = ptx.uniform(warp_index()), cute.size(rPair)
    least = _inner(ptx.read(rPair), ptx.read(rPair)) * least_residue
    for turn in cutlass.range(FEATURES, unroll=1):
        at = sPairs + (turn * WARP_THREADS + cute.arch.lane_idx()) * (count * WORD_BYTES)
        if warp == turn:
            square = cute.math.abs(_inner(ptx.read(rPair), ptx.read(rPair)))
            factor = cute.math.rsqrt(square, approx=True)
            ptx.write(rPair, [ptx.select(square > least, x * factor, 0.0) for x in ptx.read(rPair)])
            memory.store(at, ptx.read(rPair))
        cute.arch.sync_threads()
        if warp > turn:
            other = [x for i in range(0, count, 4) for x in memory.load(at + i * WORD_BYTES, 4, Float32)]
            shared = _inner(ptx.read(rPair), other)
            ptx.write(rPair, [x - shared * y for x, y in zip(ptx.read(rPair), other, strict=True)])


@cute.jit
def _iterate(samples: _Samples, head_dim: cutlass.Constexpr, dtype: cutlass.Constexpr) -> list[Float32]:
    """This warp's M b. What rounding leaves of a vector is as good a start as any, but no result."""
    start = _load(samples.query(warp_index()), head_dim, dtype)
    rPair = ptx.registers(2 * len(start), Float32)
    ptx.write(rPair, start * 2)
    for iteration in cutlass.range(_ITERATIONS, unroll=1):
        ptx.write(rPair, _vector_pair(ptx.read(rPair)[len(start) :], samples, dtype))
        cute.arch.sync_threads()
        least_residue = ptx.select(iteration == _ITERATIONS - 1, _LEAST_RESIDUE, 0.0)
        _orthonormalize(rPair, storage(head_dim)["sums"], least_residue)
    return ptx.read(rPair)[len(start) :]


def _find(samples: _Samples, gBasis: cute.Tensor, gOrigin: cute.Tensor, dtype: str) -> None:
    head_dim, index = gBasis.shape[3], (samples.batch, samples.head, warp_index())
    _prefetch(samples, head_dim)
    # At this scale, no value exceeds the largest query's, so it fits their dtype.
    vector = [x * _SAMPLES**-0.5 for x in _iterate(samples, head_dim, dtype)]
    keys = [_load(samples.key(i), head_dim, dtype) for i in range(1, _ORIGIN_KEYS + 1)]
    mean = [ptx.fsum(*x) / _ORIGIN_KEYS for x in zip(*keys, strict=True)]
    origin = _dot(_store(memory.address(gBasis, *index), vector, dtype), mean)
    memory.store(memory.address(gOrigin, *index), [origin], when=cute.arch.lane_idx() == 0)


@cute.kernel
def find_basis(
    gQ: cute.Tensor,
    gK: cute.Tensor,
    gBasis: cute.Tensor,
    gOrigin: cute.Tensor,
    content: Int64,
    content_step: Int64,
    first_key: Int32,
    key_count: Int32,
    dtype: cutlass.Constexpr,
    pdl: cutlass.Constexpr,
) -> None:
    """Keys are drawn from `key_count` of them. Features count from gOrigin, since bf16 has few bits."""
    barriers.launch_dependents(pdl)
    if has_content_order(content, content_step, ptx.divide(cute.arch.block_idx()[0], gK.shape[2])[1]):
        _find(_Samples(gQ, gK, first_key, key_count), gBasis, gOrigin, dtype)
