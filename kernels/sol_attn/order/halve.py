"""One level of content order: every node, a run of places, is halved along its features' main axis.

A node has one block of 1 to 32 warps, and each warp a run of its places and 1 KiB of shared memory.
1. Every warp finds the same axis from the same 128 tokens, by squaring their covariance in registers. One
   step of 2-means then turns it towards the gap between two clusters.
2. It puts each of its tokens in one of 256 buckets along the axis. It counts them, and keeps the bucket
   in the top byte of the token's entry.
3. The counts give the bucket in which the halves meet. Its earlier tokens go to the first half.
4. Each half goes to the other buffer, in the order that it had.

The buckets are taken once and only counted, so the result is a permutation whatever the features hold, and
no atomic's turn can change it.
"""

from itertools import accumulate
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ...common import barriers, memory, ptx
from ...common.hardware import MMA_ROWS, VECTOR_BYTES, WARP_THREADS, WORD_BYTES, thread_index, warp_index
from ...common.typing import GlobalAddress, Index, SharedAddress, Word
from ...mma.fragments import row_max, row_sum
from ...mma.sm80 import mma
from .rows import FEATURES, golden, has_content_order, part_of, zeros

BLOCK_BITS = 6
MOST_WARPS = 32
_BUCKETS = 256
COUNT_BYTES = _BUCKETS * WORD_BYTES  # for each warp, and once more for the totals
_LANE_BUCKETS = _BUCKETS // WARP_THREADS
_BUCKETS_PER_DEVIATION = 100.0  # a median lies within one deviation of the mean
_TOKEN_BITS = 24
_SAMPLE_BITS = 7
_SAMPLES = 1 << _SAMPLE_BITS
_TOKEN_BYTES = 2 * FEATURES
SAMPLE_BYTES = _SAMPLES * _TOKEN_BYTES  # which the counts then replace
_SQUARINGS = 4  # of a matrix of trace 1, whose top eigenvalue stays above 2^-64
_ROUND = 4 * WARP_THREADS  # places that a warp has in flight
_ONES = 0x3F803F80
Line = tuple[list[Word], Float32, Float32]  # an axis, and the factor and offset that take it to a bucket


class Node(NamedTuple):
    """Places count from the node's start."""

    source: GlobalAddress
    target: GlobalAddress
    features: GlobalAddress  # of the head's first token
    size: Int32
    half: Int32  # the first one's size

    def entry(self, place: Int32, stop: Int32) -> Int32:
        return memory.load(self.source + Int64(place * WORD_BYTES), when=place < stop)[0]

    def address_of(self, token: Int32, offset: Index = 0) -> GlobalAddress:
        return self.features + Int64(token * _TOKEN_BYTES + offset)


def _add_gram(acc: list[Float32], a: list[Word], b: list[Word]) -> list[Float32]:
    """acc[16 x 16] + a b^T, where both are A fragments."""
    return [x for n in (0, 1) for x in mma(acc[4 * n : 4 * n + 4], a, [b[n], b[2 + n]], "bf16")]


@cute.jit
def _copy_sample(node: Node, sSample: SharedAddress) -> None:
    """A token from each of 128 equal runs of places. The even words of all come first, and then the odd."""
    threads = cute.arch.block_dim()[0]
    draws = [thread_index() + i * threads for i in range(_SAMPLES // WARP_THREADS)]
    fractions = [x << 32 - _SAMPLE_BITS | golden(x, 1 << 32 - _SAMPLE_BITS) for x in draws]
    if thread_index() < _SAMPLES:
        rows = [node.address_of(node.entry(part_of(x, node.size), node.size)) for x in fractions]
        tokens = [memory.load(at, 4) + memory.load(at + VECTOR_BYTES, 4) for at in rows]
        for i in cutlass.range_constexpr(len(draws)):
            for odd in cutlass.range_constexpr(2):
                to = sSample + (odd * _SAMPLES + draws[i]) * VECTOR_BYTES
                memory.store(to, tokens[i][odd::2], when=draws[i] < _SAMPLES)


def _square(sSample: SharedAddress, by_feature: bool) -> list[Word]:
    """The first 16 tokens as an A fragment, with a row for each token, or else for each feature."""
    lane = cute.arch.lane_idx()
    odd, later = (lane >> 3 & 1, lane >> 4) if by_feature else (lane >> 4, lane >> 3 & 1)
    at = sSample + (odd * _SAMPLES + later * 8 + (lane & 7)) * VECTOR_BYTES
    return memory.load_matrices(at, transposed=by_feature)


@cute.jit
def _sums(sSample: SharedAddress) -> list[Float32]:
    """Accumulators of the features' products, and then of the features."""
    rSums = ptx.registers(12, Float32, 0.0)
    for first in cutlass.range(0, _SAMPLES, MMA_ROWS, unroll=2):
        a, sums = _square(sSample + first * VECTOR_BYTES, by_feature=True), ptx.read(rSums)
        ptx.write(rSums, _add_gram(sums[:8], a, a) + mma(sums[8:], a, [_ONES] * 2, "bf16"))
    return ptx.read(rSums)


def _moments(sSample: SharedAddress) -> tuple[list[Float32], list[Word], Float32]:
    """The mean, the covariance at a trace of 1, and its true trace.

    A lane holds the four values of a vector that it holds of a token.
    """
    lane, moments = cute.arch.lane_idx(), _sums(sSample)
    products, sums = moments[:8], moments[8:]
    mean = [ptx.shuffle(x, (lane & 3) * 8 + 4 * i) / _SAMPLES for x in sums[::2] for i in (0, 1)]
    scatter = [x - sums[i & 2] * mean[i // 4 * 2 + i % 2] for i, x in enumerate(products)]
    diagonal = ptx.select(lane & 4 != 0, scatter[1] + scatter[7], scatter[0] + scatter[6])
    trace = cute.arch.warp_reduction_sum(ptx.select(lane & 3 == lane >> 3, diagonal, 0.0))
    inverse = cute.arch.rcp_approx(trace)
    return mean, ptx.pack([x * inverse for x in scatter], "bf16"), trace / _SAMPLES


def _times(vector: list[Word], rows: list[Word]) -> list[Float32]:
    """A vector's dot products with the 16 rows of an A fragment."""
    product = _add_gram(zeros(8), [vector[0], vector[0], vector[1], vector[1]], rows)
    return product[:2] + product[4:6]


def _dot(axis: list[Word], vector: list[Float32]) -> Float32:
    return row_sum(ptx.fsum(*(x * y for x, y in zip(ptx.unpack(axis, "bf16"), vector, strict=True))))


def _as_axis(vector: list[Float32]) -> list[Word]:
    inverse = cute.arch.rcp_approx(row_max(ptx.magnitude(*vector)))
    return ptx.pack([x * inverse for x in vector], "bf16")


def _add_side(rSums: cute.Tensor, sSample: SharedAddress, axis: list[Word], centre: Float32) -> None:
    """Of the first 16 tokens, those beyond the centre: their features' sums, and their count."""
    along = _times(axis, _square(sSample, by_feature=False))
    sides = [ptx.select(x > centre, 1.0, 0.0) for x in along]
    (low, high), (*sums, count) = ptx.pack(sides, "bf16"), ptx.read(rSums)
    sums = _add_gram(sums, [low, low, high, high], _square(sSample, by_feature=True))
    ptx.write(rSums, [*sums, count + ptx.fsum(*sides)])


@cute.jit
def _between_sides(sSample: SharedAddress, axis: list[Word], mean: list[Float32]) -> list[Float32]:
    """The direction from the mean of the tokens on one side of the axis's centre to that of the others."""
    centre, rSums = _dot(axis, mean), ptx.registers(9, Float32, 0.0)
    for first in cutlass.range(0, _SAMPLES, MMA_ROWS, unroll=2):
        _add_side(rSums, sSample + first * VECTOR_BYTES, axis, centre)
    count = row_sum(rSums[8])
    return [rSums[i // 2 * 4 + i % 2] - count * mean[i] for i in range(4)]


def _line(sSample: SharedAddress) -> Line:
    mean, covariance, trace = _moments(sSample)
    power = covariance
    for _ in range(_SQUARINGS):
        power = ptx.pack(_add_gram(zeros(8), power, power), "bf16")
    axis = _as_axis(_between_sides(sSample, _as_axis(_times([_ONES] * 2, power)), mean))
    factor = _BUCKETS_PER_DEVIATION * cute.math.rsqrt(
        _dot(axis, _times(axis, covariance)) * trace, approx=True
    )
    return axis, factor, _BUCKETS // 2 - _dot(axis, mean) * factor


def _own_of_four(values: list[ptx.Register]) -> ptx.Register:
    lane = cute.arch.lane_idx()
    return ptx.select(lane & 2 != 0, *(ptx.select(lane & 1 != 0, values[i + 1], values[i]) for i in (2, 0)))


def _places(first: Int32) -> list[Int32]:
    """This lane's, of a round."""
    return [first + i + cute.arch.lane_idx() for i in range(0, _ROUND, WARP_THREADS)]


def _load_ahead(rEntries: cute.Tensor, node: Node, first: Int32, stop: Int32) -> list[Int32]:
    """Start loading a round's entries, and return those of the round before."""
    entries = ptx.read(rEntries)
    ptx.write(rEntries, [node.entry(x, stop) for x in _places(first)])
    return entries


def _count(
    node: Node, tokens: list[Int32], first: Int32, stop: Int32, line: Line, sCounts: SharedAddress
) -> None:
    """Put a round of places in buckets. Four lanes load each token's features."""
    (axis, factor, offset), lane = line, cute.arch.lane_idx()
    shared = [ptx.shuffle(x, i + (lane >> 2)) for x in tokens for i in range(0, WARP_THREADS, 8)]
    rows = [memory.load(node.address_of(x, (lane & 3) * 2 * WORD_BYTES), 2) for x in shared]
    for i, (place, token) in enumerate(zip(_places(first), tokens, strict=True)):
        pairs = (rows[4 * i : 4 * i + 2], rows[4 * i + 2 : 4 * i + 4])
        along = [x for a, b in pairs for x in mma(zeros(), [a[0], b[0], a[1], b[1]], axis, "bf16")[::2]]
        own = ptx.shuffle(_own_of_four(along), (lane & 7) * 4 + (lane >> 3))
        bucket = ptx.pure("cvt.rzi.u8.f32 $0, $1;", Int32, own * factor + offset)  # it saturates; NaN gives 0
        ptx.emit(ptx.guarded(1, "red.shared.add.u32 [$0], 1;"), sCounts + bucket * WORD_BYTES, place < stop)
        memory.store(
            node.source + Int64(place * WORD_BYTES), [token | bucket << _TOKEN_BITS], when=place < stop
        )


@cute.jit
def _accumulate_counts(sCounts: SharedAddress, warps: Int32) -> None:
    """Each warp's counts become those of the warps before it, and the totals follow the last's."""
    for bucket in cutlass.range(4 * thread_index(), _BUCKETS, 4 * warps * WARP_THREADS, unroll=1):
        rTotals, at = ptx.registers(4, Int32, 0), sCounts + bucket * WORD_BYTES
        for warp in cutlass.range(warps, unroll=4):
            counts = memory.load(at + warp * COUNT_BYTES, 4)
            memory.store(at + warp * COUNT_BYTES, ptx.read(rTotals))
            ptx.write(rTotals, [x + y for x, y in zip(ptx.read(rTotals), counts, strict=True)])
        memory.store(at + warps * COUNT_BYTES, ptx.read(rTotals))


def _own_counts(sCounts: SharedAddress) -> list[Int32]:
    at = sCounts + cute.arch.lane_idx() * (_LANE_BUCKETS * WORD_BYTES)
    return [x for i in range(0, _LANE_BUCKETS, 4) for x in memory.load(at + i * WORD_BYTES, 4)]


def _total(values: list[Int32]) -> Int32:
    return Int32(cute.arch.warp_redux_sync(sum(values[1:], values[0]), "add"))


def _meeting(sTotals: SharedAddress, sEarlier: SharedAddress, half: Int32) -> list[Int32]:
    """Where the halves meet: the bucket, how many of its tokens the first half still takes at this warp's
    start, and how many tokens earlier warps give to that half."""
    lane, totals = cute.arch.lane_idx(), _own_counts(sTotals)
    ends = list(accumulate(totals))
    end = ends[-1]
    for distance in (1, 2, 4, 8, 16):
        end += ptx.select(lane >= distance, ptx.shuffle(end, lane - distance), 0)
    whole = [x + (end - ends[-1]) <= half for x in ends]
    bucket = _total([Int32(x) for x in whole])
    below, earlier = (
        _total([ptx.select(inside, x, 0) for inside, x in zip(whole, counts, strict=True)])
        for counts in (totals, _own_counts(sEarlier))
    )
    ties = cutlass.min(memory.load(sEarlier + bucket * WORD_BYTES)[0], half - below)
    return [bucket, half - below - ties, earlier + ties]


def _move(node: Node, entries: list[Int32], first: Int32, stop: Int32, rMeeting: cute.Tensor) -> None:
    """Write a round of places to their halves."""
    meeting, ties_left, taken = ptx.read(rMeeting)
    lower = ptx.bits_below(cute.arch.lane_idx())
    for place, entry in zip(_places(first), entries, strict=True):
        bucket = entry >> _TOKEN_BITS & _BUCKETS - 1
        ties = ptx.ballot(bucket == meeting)
        is_first = (bucket < meeting) | (bucket == meeting) & (cute.arch.popc(ties & lower) < ties_left)
        firsts = ptx.ballot(is_first)
        rank = taken + cute.arch.popc(firsts & lower)
        to = node.target + Int64(ptx.select(is_first, rank, node.half + place - rank) * WORD_BYTES)
        memory.store(to, [entry & (1 << _TOKEN_BITS) - 1], when=place < stop)
        ties_left, taken = ties_left - cute.arch.popc(ties), taken + cute.arch.popc(firsts)
    ptx.write(rMeeting, [meeting, ties_left, taken])


@cute.jit
def _halve(node: Node) -> None:
    warps, warp = warp_index(cute.arch.block_dim()[0]), ptx.uniform(warp_index())
    share = ptx.divide(node.size + warps * _ROUND - 1, warps * _ROUND)[0] * _ROUND
    start, stop = warp * share, cutlass.min(warp * share + share, node.size)
    rEntries, sCounts = ptx.registers(_ROUND // WARP_THREADS, Int32, 0), memory.shared_base()
    _load_ahead(rEntries, node, start, stop)
    _copy_sample(node, sCounts)
    cute.arch.sync_threads()
    line = _line(sCounts)
    cute.arch.sync_threads()

    sOwn = sCounts + warp * COUNT_BYTES
    memory.store(sOwn + cute.arch.lane_idx() * (_LANE_BUCKETS * WORD_BYTES), [0] * _LANE_BUCKETS)
    cute.arch.sync_warp()
    for first in cutlass.range(start, stop, _ROUND, unroll=1):
        _count(node, _load_ahead(rEntries, node, first + _ROUND, stop), first, stop, line, sOwn)
    start = ptx.uniform(start)  # afresh, or the assembler keeps the first round's addresses, and spills
    _load_ahead(rEntries, node, start, stop)
    cute.arch.sync_threads()
    _accumulate_counts(sCounts, warps)
    cute.arch.sync_threads()

    rMeeting = ptx.registers(3, Int32)
    ptx.write(rMeeting, _meeting(sCounts + warps * COUNT_BYTES, sOwn, node.half))
    for first in cutlass.range(start, stop, _ROUND, unroll=1):
        _move(node, _load_ahead(rEntries, node, first + _ROUND, stop), first, stop, rMeeting)


def _edge(span: list[Int32], index: Int32, level: Int32) -> Int32:
    """Where node `index` of a level starts. Each has a nearly equal share of the span's blocks."""
    start, stop = span
    first = start >> BLOCK_BITS
    blocks = (stop - 1 >> BLOCK_BITS) + 1 - first
    return cutlass.min(
        cutlass.max(first + Int32(Int64(index) * blocks >> Int64(level)) << BLOCK_BITS, start), stop
    )


@cute.kernel
def halve_nodes(
    gFeatures: cute.Tensor,
    source: Int64,
    target: Int64,
    content: Int64,
    content_step: Int64,
    spans: tuple[Int32, ...],
    level: Int32,
    pdl: cutlass.Constexpr,
) -> None:
    """`spans` has three starts, each followed by its stop. Grid dimension y picks one."""
    barriers.launch_dependents(pdl)
    _, heads, tokens, _ = gFeatures.shape
    block, which, _ = cute.arch.block_idx()
    sequence, index = block >> level, block & (Int32(1) << level) - 1
    batch, head = ptx.divide(sequence, heads)
    span = [
        ptx.select(which == 0, spans[i], ptx.select(which == 1, spans[2 + i], spans[4 + i])) for i in (0, 1)
    ]
    start, middle, stop = [_edge(span, 2 * index + i, level + 1) for i in range(3)]
    offset = (Int64(sequence) * tokens + start) * WORD_BYTES
    features = memory.address(gFeatures, batch, head)
    node = Node(source + offset, target + offset, features, stop - start, middle - start)
    is_ordered = has_content_order(content, content_step, head)  # which none of these kernels writes
    barriers.wait_for_prior_grid(pdl)
    if is_ordered:
        if (start < middle) & (middle < stop):
            _halve(node)
        else:
            for place in cutlass.range(thread_index(), node.size, cute.arch.block_dim()[0], unroll=1):
                memory.store(node.target + Int64(place * WORD_BYTES), [node.entry(place, node.size)])
