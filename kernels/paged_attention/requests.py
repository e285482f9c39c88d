"""The live lengths of a call's requests, as only the scheduler reads them."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Int64

from ..common import memory, ptx
from ..common.hardware import WARP_THREADS, thread_index
from ..common.memory import Vector
from .schedule import Entry, Sink


def _clamp(value: Int32, high: Int32) -> Int32:
    return cutlass.max(cutlass.min(value, high), 0)


@dataclass(frozen=True)
class Requests:
    count: Int32
    tokens: Int32  # of all requests, and after the last
    starts: Vector
    used: Vector
    cached: Vector
    new_starts: Vector  # of each request's new keys, where they are not packed like the queries
    capacity: Int32  # the most cached keys that a request can have
    new_rows: Int32  # of all requests
    fewest_tokens: Int32  # requests outside this range are left to another launch
    most_tokens: Int32

    def prefetch(self) -> None:
        """So that only the first round of a sweep waits for memory. The whole block calls this."""
        request = thread_index() * WARP_THREADS
        for vector in (self.starts, self.cached):
            memory.prefetch(
                vector.at + Int64(request) * vector.step, when=(vector.at != 0) & (request < self.count)
            )

    def entry(self, request: Int32) -> Entry:
        """A request, whole. The tokens after the last one form one more, with no live rows."""
        real = request < self.count
        start, stop = (self.starts.get(x, self.tokens, x <= self.count) for x in (request, request + 1))
        used, cached = self.used.get(request, self.tokens, real), self.cached.get(request, Int32(0), real)
        new_start, new_stop = (self.new_starts.get(x, Int32(0), real) for x in (request, request + 1))

        start = _clamp(start, self.tokens)
        tokens = cutlass.max(_clamp(stop, self.tokens) - start, 0)
        tokens = ptx.select((tokens >= self.fewest_tokens) & (tokens <= self.most_tokens), tokens, 0)
        live = ptx.select(real, _clamp(used, tokens), 0)
        sink = ptx.select(cached > self.capacity, Sink.NAN, Sink.OF_HEAD)
        cached = ptx.select(cached > self.capacity, 0, cutlass.max(cached, 0))
        like_queries = self.new_starts.at == 0
        new_start = _clamp(ptx.select(like_queries, start, new_start), self.new_rows)
        new_stop = _clamp(ptx.select(like_queries, start + live, new_stop), self.new_rows)
        keys = cached + cutlass.max(new_stop - new_start, 0)
        return Entry(
            request=request,
            start=start,
            tokens=tokens,
            live=live,
            cached=cached,
            keys=keys,
            new_row=new_start - cached,
            sink=sink,
            low=Int32(0),
            high=keys,
            splits=Int32(1),
            partial_row=Int32(-1),
            prefix=Int32(-1),
            ways_log2=Int32(0),
            first_item=Int32(0),
            first_merge=Int32(0),
            evicts_first=Int32(0),
        )
