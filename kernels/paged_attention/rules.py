"""A call's arguments that hide keys, and each request's `Mask` from them."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32

from ..attention.mask import Mask
from ..common import ptx
from ..common.memory import Vector
from ..common.ptx import Divisor

_UNBOUNDED = 2**30


def window_side(keys: Int32) -> Int32:
    return ptx.select(keys < 0, _UNBOUNDED, keys)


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

    def mask(self, request: Int32, keys: Int32, real: Boolean | bool = True) -> Mask:
        """Few tiles need it, so it is read each time, and holds no register in between."""
        token_causal, *prefixes = (
            vector.get(request, Int32(0), real)
            for vector in (self.token_causal, self.prefixes, self.padded_prefixes)
        )
        return Mask(keys, self.causal != 0, self.block, token_causal, prefixes, (self.left, self.right))

    def hole(self, request: Int32, cached: Int32, real: Boolean) -> tuple[Int32, Int32]:
        """Its first key and its length."""
        start = cutlass.max(self.hole_starts.get(request, Int32(0), real), 0)
        stop = cutlass.min(self.hole_stops.get(request, Int32(0), real), cached)
        return start, cutlass.max(stop, start) - start
