"""A call's arguments that hide keys, and each request's `Mask` from them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Uint32

from ..attention.mask import Mask
from ..common import ptx
from ..common.memory import Matrix, Vector
from ..common.ptx import Divisor

_UNBOUNDED = 2**30


def window_side(keys: Int32) -> Int32:
    return ptx.select(keys < 0, _UNBOUNDED, keys)


def of_query(pairs: Matrix, entry: Any, position: Int32) -> list[Int32]:
    """The two words of the query at a position of an `Entry` or a `Work`. A dead one's are -1."""
    token = position - (entry.keys - entry.live)
    is_live = Uint32(token) < Uint32(entry.live)
    return [pairs.get(entry.start + token, Int32(word), Int32(-1), is_live) for word in range(2)]


@dataclass(frozen=True)
class Rules:
    causal: Int32  # this flag and the next are words, as a Boolean would hold a register between items
    block: Divisor
    token_causal: Vector  # the requests whose block is 1
    prefixes: Vector
    padded_prefixes: Vector
    left: Int32  # the sides of the window
    right: Int32
    has_gaps: Int32  # some cached keys may be hidden from every query: a hole, or a page that is none
    hole_starts: Vector
    hole_stops: Vector
    spans: Matrix | None  # these two have a row for each query, and are None unless `Heads.query_masks`
    trees: Matrix | None

    def mask(self, entry: Any) -> Mask:
        """Of an `Entry` or a `Work`. Few tiles need it, so it is read each time, and holds no register."""
        real = entry.live > 0
        token_causal, *prefixes = (
            vector.get(entry.request, Int32(0), real)
            for vector in (self.token_causal, self.prefixes, self.padded_prefixes)
        )
        window, reach = (self.left, self.right), partial(of_query, self.spans, entry) if self.spans else None
        return Mask(entry.keys, self.causal != 0, self.block, token_causal, prefixes, window, reach)

    def lowest(self, entry: Any) -> Int32:
        """No query of the request sees a key before this one."""
        position = entry.keys - entry.live
        if self.spans is None:
            return position - self.left
        first = self.spans.get(entry.start, Int32(0), Int32(-1), (entry.live > 0) & (position > self.left))
        return cutlass.min(position - self.left, window_side(first))

    def hole(self, request: Int32, cached: Int32, real: Boolean) -> tuple[Int32, Int32]:
        """Its first key and its length."""
        start = cutlass.max(self.hole_starts.get(request, Int32(0), real), 0)
        stop = cutlass.min(self.hole_stops.get(request, Int32(0), real), cached)
        return start, cutlass.max(stop, start) - start
