"""What the producer warps of SM90 and SM100 send: a stage of tiles, with a message that says what they are.

The payload of keys is their group of means or -1, and two words of the columns that are live.
"""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from ..common import barriers, memory, ptx, tma
from ..common.hardware import WORD_BITS, WORD_BYTES
from ..common.pipeline import Stage
from ..common.tma import TensorMap
from ..common.typing import Condition, Index
from . import blocks
from .blocks import BLOCK, GROUP_WORDS, Problem

# The kinds of message, in the order that loops test them. A sender has the five bits below for itself.
KEYS, MASKED_KEYS, QUERIES, STOP = 0, 32, 64, 96
MESSAGE_BYTES = 16


@runtime_checkable  # the DSL checks a function's arguments against their annotations
class Announcer(Protocol):
    def acquire(self, readers: Index, kind: Index, payload: list[Index]) -> Stage:
        """Wait for the next stage, and announce it to the query blocks in the bit mask `readers`."""


@runtime_checkable
class Source(Protocol):
    def load(self, stage: Stage, row: Int32, batch: Int32, head: Int32) -> None:
        """Fill an acquired stage with the tiles from `row` on."""


@dataclass(frozen=True)
class Tensors:
    """A source of tiles: Q, or K and V, or their means."""

    maps: tuple[TensorMap, ...]
    tile_bytes: cutlass.Constexpr

    @cute.jit
    def load(self, stage: Stage, row: Int32, batch: Int32, head: Int32) -> None:
        (tile, full), maps, size = stage, self.maps, self.tile_bytes
        with cute.arch.elect_one():
            barriers.expect_bytes(full, len(maps) * size, arrives=True)
            for i in cutlass.range_constexpr(len(maps)):
                tma.load_tile(tile + i * size, tma.map_address(maps[i]), full, row, 0, batch, head)


@dataclass(frozen=True)
class Work:
    """One tile: `count` query blocks from `block` on, against the key blocks from `start` to `stop`."""

    batch: Int32
    head: Int32
    kv_head: Int32
    block: Int32
    count: Int32
    start: Int32
    stop: Int32

    @staticmethod
    def of(problem: Problem, index: Int32) -> "Work":
        batch, head, split, block = problem.locate(index)
        count = cutlass.min(problem.tile_blocks, problem.query_blocks - block)
        return Work(batch, head, problem.kv_head(head), block, count, *problem.key_range(split))


def send_block(
    sender: Announcer,
    source: Source,
    work: Work,
    block: Int32,
    readers: Int32,
    problem: Problem,
    masked: Condition,
) -> None:
    length = problem.tokens - block * BLOCK
    kind = ptx.select((length < BLOCK) | masked, MASKED_KEYS, KEYS)
    stage = sender.acquire(readers, kind, [-1, ptx.bits_below(length), ptx.bits_below(length - WORD_BITS)])
    source.load(stage, block * BLOCK, work.batch, work.kv_head)


@cute.jit
def send_means(sender: Announcer, source: Source, gRoute: cute.Tensor, work: Work) -> None:
    """Send each group of means to the consumers for which some block of it is not exact."""
    lane = cute.arch.lane_idx()
    mine = lane < work.count
    route = memory.address(gRoute, work.batch, work.head, work.block + lane)
    first, stop = blocks.groups_of(work.start, work.stop)
    for group in cutlass.range(first, stop, unroll=1):
        exact = memory.load(route + group * (GROUP_WORDS * WORD_BYTES), GROUP_WORDS, when=mine, otherwise=-1)
        live = [
            ~exact[i] & blocks.word_in_range(GROUP_WORDS * group + i, work.start, work.stop) for i in (0, 1)
        ]
        readers = ptx.ballot((live[0] | live[1]) != 0)
        if readers != 0:
            stage = sender.acquire(readers, MASKED_KEYS, [group, *live])
            source.load(stage, group * BLOCK, work.batch, work.kv_head)
