"""From an item's number to its rows, its keys, its mask and its results.

A request's rows for one KV head are its tokens times that head's group of query heads. An item is one
tile of those rows against one split of the keys. The keys are tiled in two runs, the cached ones and
then the new ones, so that no tile mixes the two.

Request r's tiles are numbered from floor(first row / tile rows) + r. That leaves at most one number
unused for each request, and finding an item's request is a search of `cu_seqlens_q` with no prefix sum.
The tokens after the last request form one more, with no live rows.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from ..common import epilogue, memory, ptx
from ..common.memory import Vector
from ..common.softmax import Softmax, column_of, row_of, scale_rows

_L2_BYTES = 32 * 2**20  # of keys and values that the items in flight can expect to share


def _clamp(value: Int32, high: Int32) -> Int32:
    return cutlass.max(cutlass.min(value, high), 0)


@dataclass(frozen=True)
class Batch:
    gQ: cute.Tensor
    gStarts: cute.Tensor
    used: Vector
    cached: Vector
    prefixes: Vector
    capacity: Int32  # the most cached keys that a request can have
    has_new: Boolean
    causal_block: Int32  # 0 where there is no causal mask
    kv_heads: Int32
    group: Int32
    splits: Int32
    short: Int32  # the splits apply only if a request has more cached keys than this; always at -1
    scale: Float32  # in base 2, and not negative
    gOut: cute.Tensor
    gLse: cute.Tensor  # [head, token]
    gPartial: cute.Tensor  # fp32 [split, token, head, column], used when there are splits
    gPartialLse: cute.Tensor  # [split, head, token]

    def requests(self) -> Int32:
        return self.gStarts.shape[0] - 1

    @cute.jit
    def is_split(self) -> Boolean:
        longest, looked_at = Int32(0), ptx.select(self.short < 0, 0, self.requests())
        for request in cutlass.range(cute.arch.lane_idx(), looked_at, 32, unroll=1):
            longest = cutlass.max(longest, self.cached.get(request, Int32(0)))
        return cute.arch.vote_any_sync(longest > self.short)

    def settled(self) -> "Batch":
        """The batch with the number of splits that its lengths call for."""
        # The starts then arrive with the lengths. From every thread, this prefetch would cost 2 µs.
        memory.prefetch(memory.address(self.gStarts), when=cute.arch.thread_idx()[0] == 0)
        return replace(self, splits=ptx.select(self.is_split(), self.splits, 1))

    def start(self, request: Int32) -> Int32:
        tokens = self.gQ.shape[0]
        at = memory.address(self.gStarts, request)
        return _clamp(memory.load(at, when=request <= self.requests(), otherwise=tokens)[0], tokens)

    def first_item(self, request: Int32, start: Int32, tile_rows: int) -> Int32:
        return (start * self.group // tile_rows + request) * self.kv_heads * self.splits

    def items(self, tile_rows: int) -> Int32:
        return self.first_item(self.requests() + 1, self.gQ.shape[0], tile_rows)

    @cute.jit
    def find_request(self, item: Int32, tile_rows: cutlass.Constexpr) -> Int32:
        """A search by the whole warp, 32 ways a step."""
        low, count = Int32(0), self.requests() + 1
        while count > 1:
            step = (count + 31) >> 5
            probe = cute.arch.lane_idx() * step
            before = (probe < count) & (
                self.first_item(low + probe, self.start(low + probe), tile_rows) <= item
            )
            skip = cutlass.max(ptx.count_bits(ptx.ballot(before)) - 1, 0) * step
            low, count = low + skip, cutlass.min(step, count - skip)
        return low

    def limit(self, position: Int32, keys: Int32, prefix: Int32) -> Int32:
        """The query at `position` sees the keys below this."""
        block = cutlass.max(self.causal_block, 1)
        causal = ptx.select(position < prefix, prefix, position - ptx.divide(position, block)[1] + block)
        return ptx.select(self.causal_block == 0, keys, cutlass.min(causal, keys))

    def work(self, item: Int32, request: Int32, tile_rows: int, tile_keys: int) -> "Work":
        real = request < self.requests()
        start, stop = self.start(request), self.start(request + 1)
        tokens = cutlass.max(stop - start, 0)
        live = ptx.select(real, _clamp(self.used.get(request, tokens, real), tokens), 0)
        cached = _clamp(self.cached.get(request, Int32(0), real), self.capacity)
        prefix = cutlass.max(self.prefixes.get(request, Int32(0), real), 0)
        keys = cached + ptx.select(self.has_new, live, 0)

        # The longest tiles go first: over all heads if their keys fit in L2, or else head by head.
        tiles, others = cute.ceil_div(tokens * self.group, tile_rows), self.kv_heads * self.splits
        local = item - self.first_item(request, start, tile_rows)
        fits = keys <= _L2_BYTES // (4 * self.gQ.shape[2]) // self.kv_heads
        major, minor = ptx.divide(local, ptx.select(fits, others, cutlass.max(tiles, 1)))
        first_row = (tiles - 1 - ptx.select(fits, major, minor)) * tile_rows
        split, kv_head = ptx.divide(ptx.select(fits, minor, major), self.kv_heads)

        last_token = cutlass.min(ptx.divide(first_row + tile_rows - 1, self.group)[0], live - 1)
        seen = ptx.select(
            first_row < live * self.group, self.limit(keys - live + last_token, keys, prefix), 0
        )
        cached_tiles = cute.ceil_div(cutlass.min(seen, cached), tile_keys)
        key_tiles = cached_tiles + cute.ceil_div(cutlass.max(seen - cached, 0), tile_keys)
        share = ptx.divide(key_tiles + self.splits - 1, self.splits)[0]
        first = cutlass.min(split * share, key_tiles)
        exists = Int32((local >= 0) & (local < tiles * others))
        fields = (
            exists,
            request,
            start,
            tokens,
            live,
            cached,
            keys,
            prefix,
            kv_head,
            split,
            first_row,
            cached_tiles,
        )
        return Work(*(ptx.uniform(x) for x in (*fields, first, cutlass.min(first + share, key_tiles))))


@dataclass(frozen=True)
class Work:
    exists: Int32
    request: Int32
    start: Int32  # the request's first packed token
    tokens: Int32
    live: Int32  # of those tokens
    cached: Int32
    keys: Int32
    prefix: Int32
    kv_head: Int32
    split: Int32
    first_row: Int32
    cached_tiles: Int32
    first: Int32  # key tiles
    stop: Int32

    def row(self, batch: Batch, row: Int32) -> tuple[Int32, Int32]:
        """The token, within the request, and the head of a row of the tile."""
        token, head = ptx.divide(self.first_row + row, batch.group)
        return token, self.kv_head * batch.group + head

    def limits(self, batch: Batch, warp: Int32) -> list[Int32]:
        """Of this thread's two rows. Dead rows have zeros for queries, and need no mask."""
        tokens = (self.row(batch, row)[0] for row in _rows(warp))
        return [
            ptx.select(
                token < self.live,
                batch.limit(self.keys - self.live + token, self.keys, self.prefix),
                self.keys,
            )
            for token in tokens
        ]

    def span(self, tile: Int32, tile_keys: int) -> tuple[Int32, Int32]:
        """The position of a tile's first key, and where its run of keys stops."""
        is_cached = tile < self.cached_tiles
        position = ptx.select(
            is_cached, tile * tile_keys, self.cached + (tile - self.cached_tiles) * tile_keys
        )
        return position, ptx.select(is_cached, self.cached, self.keys)


def _rows(warp: Int32) -> list[Int32]:
    return [warp * 16 + (cute.arch.lane_idx() >> 2) + 8 * half for half in (0, 1)]


@cute.jit
def copy_queries(sQ: Int32, batch: Batch, work: Work, tile_rows: int) -> None:
    """Start copying the tile's Q, by 128 threads."""
    for row in cutlass.range((cute.arch.thread_idx()[0] & 127) >> 3, tile_rows, 16, unroll=1):
        token, head = work.row(batch, row)
        at = memory.address(batch.gQ, work.start + token, head)
        memory.copy_row(sQ, row, tile_rows * 128, at, token < work.live, 2 * batch.gQ.shape[2])


@cute.jit
def mask(rS: cute.Tensor, batch: Batch, work: Work, tile: Int32, limits: list[Int32]) -> Float32:
    """Hide the keys that the rows do not see, and return the scale that the scores still need."""
    tile_keys = 2 * cute.size(rS)
    position, stop = work.span(tile, tile_keys)
    counts = [cutlass.min(limit, stop) - position for limit in limits]
    scale = batch.scale
    if cute.arch.vote_any_sync(cutlass.min(*counts) < tile_keys):
        shift = (cute.arch.lane_idx() & 3) * 2
        for i in cutlass.range_constexpr(cute.size(rS)):
            rS[i] = ptx.select(column_of(i) < counts[row_of(i)] - shift, rS[i] * batch.scale, -ptx.INF)
        scale = Float32(1)
    return scale


@cute.jit
def store_result(
    rO: cute.Tensor, softmax: Softmax, batch: Batch, work: Work, warp: Int32, dtype: str
) -> None:
    lses = softmax.finish(rO)
    rows = [work.row(batch, row) for row in _rows(warp)]
    scale_rows(rO, [ptx.select(token < work.live, 1.0, 0.0) for token, _ in rows])
    for half in cutlass.range_constexpr(2):
        _store_row(
            rO,
            half,
            ptx.select(rows[half][0] < work.live, lses[half], -ptx.INF),
            rows[half],
            batch,
            work,
            dtype,
        )


@cute.jit
def _store_row(
    rO: cute.Tensor, half: int, lse: Float32, row: Any, batch: Batch, work: Work, dtype: str
) -> None:
    inside, token, head = row[0] < work.tokens, work.start + row[0], row[1]
    leads = inside & ((cute.arch.lane_idx() & 3) == 0)
    if batch.splits == 1:
        epilogue.store_row(rO, half, memory.address(batch.gOut, token, head), dtype, when=inside)
        memory.store(memory.address(batch.gLse, head, token), [lse], when=leads)
    else:
        at = memory.address(batch.gPartial, work.split, token, head)
        epilogue.store_row(rO, half, at, "fp32", when=inside & (lse != -ptx.INF))
        memory.store(memory.address(batch.gPartialLse, work.split, head, token), [lse], when=leads)
