"""The routing rule: which key blocks a query block attends to exactly."""

from dataclasses import dataclass

from cutlass import Boolean, Float32, Int32

from ..common import memory, ptx
from ..common.hardware import WORD_BITS
from ..common.typing import Index
from . import spread

_LEAST_DEVIATION = 1e-3


@dataclass(frozen=True)
class Rule:
    """The run-time terms of the routing rule. Ranges are in blocks."""

    scale: Float32  # the softmax scale times log2(e)
    tau: Float32
    head_tau: memory.Vector  # in place of that
    exact_threshold: Boolean
    diagonal: Int32  # the key block of the first query block
    sink_start: Int32
    sink_stop: Int32
    dense_start: Int32  # the query blocks that take every block
    dense_stop: Int32

    def tau_of(self, head: Int32) -> Float32:
        return self.head_tau.get(head, self.tau)

    def threshold(self, tau: Float32, mean: Float32, deviation: Float32) -> Float32:
        """For scaled scores, from the moments of the unscaled ones."""
        return self.scale * mean + tau * spread.length([self.scale * deviation, Float32(_LEAST_DEVIATION)])

    def forced(self, block: Int32, word: Index) -> Int32:
        """The bits of a route word that are set whatever the scores: neighbours and sinks."""
        first = word * WORD_BITS
        bits = ptx.bits_between(block + self.diagonal - 1 - first, block + self.diagonal + 2 - first)
        bits |= ptx.bits_between(self.sink_start - first, self.sink_stop - first)
        return ptx.select((block >= self.dense_start) & (block < self.dense_stop), -1, bits)
