"""Skipping the blocks of a sparse request that hold no valid index, as half of a fresh prompt's do.

A request has up to 32 runs of blocks, so a run is one block up to a top-k of 2,048. Where a run starts with
an invalid index, the threads that load the keys read all of the request's indices, and agree on a word with a
bit for each live run. The blocks of those are numbered afresh, and each split of the request takes its
share of them. So main loops need no test.
"""

from dataclasses import dataclass, replace
from typing import cast

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from ..attention.formats import Token
from ..common import barriers, memory, ptx
from ..common.hardware import WARP_THREADS, WORD_BITS, WORD_BYTES, thread_index, warp_index
from ..common.typing import Condition, Index, SharedAddress
from .scheduler import BLOCK, BLOCK_LOG2, Split, bit_length, count_blocks
from .sources import Keys, QuantisedKeys, Unmasked

_MOST_SPLITS = 8  # each reads all of the indices, which more and shorter ones would not earn back
_MOST_BLOCKS = 2**15  # so that the product of two counts fits a word


@dataclass(frozen=True)
class LiveKeys(Unmasked):
    """A request's keys without their empty runs. Whole warps look them up."""

    keys: Keys
    run_log2: Int32  # of a run's keys
    live_so_far: Int32  # lane r counts the live runs up to run r

    @property
    def length(self) -> Int32:
        """An upper bound. Every key past the live ones is invalid."""
        return self.keys.length

    def _original(self, position: Int32) -> Int32:
        rank = position >> self.run_log2
        run = cute.arch.popc(ptx.ballot(self.live_so_far <= rank))
        return position + ((run - rank) << self.run_log2)

    def in_extra(self, position: Int32) -> Boolean:
        return cast(QuantisedKeys, self.keys).in_extra(self._original(position))

    def entry(self, position: Int32, when: Condition = True, row: Index = 0) -> Int32:
        return self.keys.entry(self._original(position), when, row)

    def token(self, position: Int32, entry: Int32, row: Index = 0) -> Token:
        return self.keys.token(self._original(position), entry, row)


@dataclass(frozen=True)
class Surveyors:
    """The warps that read a request's indices together."""

    warps: cutlass.Constexpr
    blocks_at_once: cutlass.Constexpr  # of each warp, which takes two registers for each
    barrier: cutlass.Constexpr
    sWords: SharedAddress  # room for one from each warp

    @cute.jit
    def _live_runs(self, keys: Keys, blocks: Int32, run_blocks_log2: Int32) -> Int32:
        warp, mine = ptx.uniform(warp_index() & (self.warps - 1)), Int32(0)
        for first in cutlass.range(warp, blocks, self.warps * self.blocks_at_once, unroll=1):
            mine |= self._read(keys, first, run_blocks_log2)
        mine = cute.arch.warp_redux_sync(mine, "or")
        threads, lane = self.warps * WARP_THREADS, thread_index() & (WARP_THREADS - 1)
        barriers.sync_named(self.barrier, threads)  # the previous words have been read
        memory.store(self.sWords + warp * WORD_BYTES, [mine], when=lane == 0)
        barriers.sync_named(self.barrier, threads)
        (words,) = memory.load(self.sWords + (lane & (self.warps - 1)) * WORD_BYTES)
        return cute.arch.warp_redux_sync(words, "or")

    def _read(self, keys: Keys, first: Int32, run_blocks_log2: Int32) -> Int32:
        """The bits of the runs in which this lane finds a valid index."""
        lane, found = thread_index() & (WARP_THREADS - 1), Int32(0)
        blocks = [first + i * self.warps for i in range(self.blocks_at_once)]
        entries = [[keys.entry(x * BLOCK, True, row + lane) for row in (0, WARP_THREADS)] for x in blocks]
        for block, pair in zip(blocks, entries, strict=True):
            low, high = (keys.token(block * BLOCK, entry).valid for entry in pair)
            found |= ptx.select(low | high, 1 << (block >> run_blocks_log2), 0)
        return found

    @cute.jit
    def skip_empty(self, keys: Keys, split: Split) -> tuple[LiveKeys, Split]:
        """The live keys, and the split's share of their blocks. With no share, it gets one that is masked."""
        blocks, first, stop, live = count_blocks(keys.length), split.first, split.stop, Int32(-1)
        run_blocks_log2 = bit_length((blocks - 1) // WORD_BITS)
        pays = (split.count <= _MOST_SPLITS) & (blocks > split.count) & (blocks <= _MOST_BLOCKS)
        # Mostly, the first index of each run shows that none is empty.
        start = (thread_index() & (WARP_THREADS - 1)) << run_blocks_log2
        asks = pays & (start < blocks)
        is_live = keys.token(start * BLOCK, keys.entry(start * BLOCK, asks)).valid
        if cute.arch.vote_any_sync(ptx.select(is_live, 0, Int32(asks)) != 0):
            live = self._live_runs(keys, blocks, run_blocks_log2)
            has_last = (live >> ((blocks - 1) >> run_blocks_log2)) & 1
            overhang = has_last * (-blocks & ((1 << run_blocks_log2) - 1))
            count = (cute.arch.popc(live) << run_blocks_log2) - overhang
            if count < blocks:
                first, stop = ptx.divide(first * count, blocks)[0], ptx.divide(stop * count, blocks)[0]
                if first == stop:
                    first, stop = count, count + 1
        live_so_far = cute.arch.popc(live & ptx.bits_below((thread_index() & (WARP_THREADS - 1)) + 1))
        share = replace(split, first=ptx.uniform(first), stop=ptx.uniform(stop))
        return LiveKeys(keys, run_blocks_log2 + BLOCK_LOG2, live_so_far), share
