"""The centre and the factor of each channel, by which Q and K are evened out before they are rounded.

Each loses its centre, and the two share out each channel's size equally. Their factors have a sign that keeps
a constant row from rotating into one spike, and Q's include the scale of the scores.

Any choice gives the same attention, so 128 evenly spaced tokens are enough to make it. A block of 8 warps
takes a query head. A thread holds 8 channels of 8 of the tokens, and the warps meet once, in 128 bytes.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ...common import barriers, memory, ptx
from ...common.hardware import WARP_THREADS, WORD_BYTES, thread_index, warp_index
from ...common.typing import GlobalAddress
from ..blocks import HEAD_DIM
from ..places import Gather, kv_head_of
from . import records

# The rows of a head's last record: for each of Q and K, x * FACTOR - CENTRE is what gets rounded.
FACTOR, CENTRE = range(2)
TINY = 1e-30
ROTATED = 16  # channels in a group that `quantize` rotates, which makes their products as many times larger
_SAMPLES = 128
_CHUNK = 8  # channels of a thread
_CHUNKS = HEAD_DIM // _CHUNK
THREADS = _CHUNKS // 2 * WARP_THREADS
SHARED_BYTES = _CHUNKS * 2 * WORD_BYTES
_FLOOR = 0.25  # of the mean spread is added to each, for channels that are quiet only in the sample


def row(channels: GlobalAddress, run: int, which: int) -> GlobalAddress:
    return channels + (2 * run + which) * HEAD_DIM * WORD_BYTES


def _column_means(rows: list[list[Float32]]) -> list[Float32]:
    sums = [ptx.fsum(*column) for column in zip(*rows, strict=True)]
    for distance in (2, 4, 8, 16):
        sums = [x + cute.arch.shuffle_sync_bfly(x, distance) for x in sums]
    return [x * (1 / _SAMPLES) for x in sums]


def _moments(
    gX: cute.Tensor, gather: Gather | None, batch: Int32, head: Int32, column: Int32, dtype: str
) -> list[list[Float32]]:
    """The centres, and the mean distances from them, which unlike squares cannot overflow."""
    samples = [(cute.arch.lane_idx() >> 1) + first for first in range(0, _SAMPLES, WARP_THREADS // 2)]
    # The middle of each stretch, since the first token is often an attention sink.
    places = [Int32(Int64(2 * i + 1) * gX.shape[1] >> _SAMPLES.bit_length()) for i in samples]
    tokens = places if gather is None else gather.tokens(gX, batch, head, places)
    words = [memory.load(memory.address(gX, batch, token, head, column), 4) for token in tokens]
    rows = [ptx.unpack(row, dtype) for row in words]
    centres = _column_means(rows)
    distances = [[cute.math.abs(x - centre) for x, centre in zip(row, centres, strict=True)] for row in rows]
    return [centres, _column_means(distances)]


def _floors(spreads: tuple[list[Float32], ...], chunk: Int32, leads: cutlass.Boolean) -> list[Float32]:
    """For Q and for K, from the sum of all threads' spreads."""
    sSums = memory.shared_base()
    memory.store(sSums + chunk * 2 * WORD_BYTES, [ptx.fsum(*x) for x in spreads], when=leads)
    cute.arch.sync_threads()
    parts = [memory.load(sSums + at, 2, Float32) for at in range(0, SHARED_BYTES, 2 * WORD_BYTES)]
    totals = [ptx.fsum(*column) for column in zip(*parts, strict=True)]
    return [ptx.select(total < TINY, 1.0, total) * (_FLOOR / HEAD_DIM) for total in totals]


def _measure(
    gQ: cute.Tensor, gK: cute.Tensor, gRecords: cute.Tensor, gather: Gather | None, scale: Float32, dtype: str
) -> None:
    chunk, leads = warp_index() * 2 + (thread_index() & 1), cute.arch.lane_idx() < 2
    batch, head = ptx.divide(cute.arch.block_idx()[0], gRecords.shape[1])
    sides = ((gQ, head), (gK, kv_head_of(head, gQ.shape[2], gK.shape[2])))
    moments = [_moments(gX, gather, batch, own, chunk * _CHUNK, dtype) for gX, own in sides]
    centres, spreads = zip(*moments, strict=True)
    q_floor, k_floor = _floors(spreads, chunk, leads)

    of_keys = []
    for i, (q_spread, k_spread) in enumerate(zip(*spreads, strict=True)):
        channel = chunk * _CHUNK + i
        sign = ptx.select((cute.arch.popc(channel & channel >> 1) & 1) == 0, 1.0, -1.0)
        of_keys.append(sign * ptx.sqrt(q_spread + q_floor) / ptx.sqrt(k_spread + k_floor))
    of_queries = [scale * (ptx.LOG2_E / ROTATED) / factor for factor in of_keys]

    mine = records.locate(gRecords, batch, head, records.CHANNELS) + chunk * _CHUNK * WORD_BYTES
    for run, factors in ((records.QUERIES, of_queries), (records.KEYS, of_keys)):
        scaled = [x * factor for x, factor in zip(centres[run], factors, strict=True)]
        memory.store(row(mine, run, FACTOR), factors, when=leads)
        memory.store(row(mine, run, CENTRE), scaled, when=leads)


@cute.kernel
def measure(
    gQ: cute.Tensor,
    gK: cute.Tensor,
    gRecords: cute.Tensor,
    gather: Gather | None,
    scale: Float32,
    dtype: cutlass.Constexpr,
    pdl: cutlass.Constexpr,
) -> None:
    barriers.launch_dependents(pdl)
    _measure(gQ, gK, gRecords, gather, scale, dtype)
