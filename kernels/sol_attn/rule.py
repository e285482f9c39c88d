"""The routing rule: which key blocks a query block attends to exactly."""

from dataclasses import dataclass

from cutlass import Boolean, Float32, Int32

from ..common import ptx
from ..common.hardware import WORD_BITS
from ..common.typing import Index

_VARIANCE_FLOOR = 1e-6


@dataclass(frozen=True)
class Rule:
    """The run-time terms of the routing rule. Ranges are in blocks."""

    scale: Float32  # the softmax scale times log2(e)
    tau: Float32
    exact_threshold: Boolean
    sink_start: Int32
    sink_stop: Int32
    dense_sink_queries: Boolean

    def threshold(self, mean: Float32, variance: Float32, shrunk: Float32) -> Float32:
        """For scaled scores, from the moments of the unscaled ones of a query that was `shrunk`."""
        floor = _VARIANCE_FLOOR * shrunk * shrunk
        return self.scale * mean + self.tau * ptx.sqrt(self.scale * self.scale * variance + floor)

    def forced(self, block: Int32, word: Index) -> Int32:
        """The bits of a route word that are set whatever the scores: neighbours and sinks."""
        first = word * WORD_BITS
        bits = ptx.bits_between(block - 1 - first, block + 2 - first)
        bits |= ptx.bits_between(self.sink_start - first, self.sink_stop - first)
        return ptx.select(
            self.dense_sink_queries & (block >= self.sink_start) & (block < self.sink_stop), -1, bits
        )


def shrink(magnitude: Float32) -> Float32:
    """A power of two that keeps the squares of a huge query's scores finite, and changes no route."""
    exponent = magnitude.bitcast(Int32) & 0x7F800000
    return ptx.select(exponent > 127 + 20 << 23, (0x7F000000 - exponent).bitcast(Float32), 1.0)
