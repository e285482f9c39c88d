"""Where a request's keys are.

A source gives each request's `length`, and opens its `keys`. Finding a key takes two steps, so that
loops can run the first well ahead: `entry` reads the table or the index, and `token` turns that into an
address. Both take a tile's `position`, which is uniform, and a `row` in it.
"""

import math
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Protocol, TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from ..attention.formats import Token
from ..attention.mask import Mask
from ..attention.paging import PageTable, is_below, read_index
from ..common import memory, ptx
from ..common.memory import Vector
from ..common.ptx import Divisor
from ..common.typing import Condition, GlobalAddress, Index, Register
from .rows import Array, Row
from .scheduler import BLOCK, pin

_LINE_ENTRIES = 32  # of a table or of indices, in a line of the caches
_PREFETCHED_LINES = 64


class Keys(Protocol):
    """One request's."""

    @property
    def length(self) -> Int32: ...

    def entry(self, position: Int32, when: Condition = True, row: Index = 0) -> Int32: ...

    def token(self, position: Int32, entry: Int32, row: Index = 0) -> Token: ...

    def hides_any(self, start: Int32, stop: Int32) -> Boolean: ...

    def visible_bits(self, row: Row, first: Int32) -> Int32: ...


class Unmasked:
    """Selected keys, which every row sees if they are valid."""

    def hides_any(self, start: Int32, stop: Int32) -> Boolean:
        return Boolean(False)

    def visible_bits(self, row: Row, first: Int32) -> Int32:
        return Int32(-1)


@dataclass(frozen=True)
class Paged:
    """Dense attention over a paged cache [page, row, KV head, column]."""

    dense = True

    gCache: cute.Tensor
    cache: Array
    table: PageTable
    lengths: Vector
    causal: Boolean
    tokens: Int32  # of a request: s_q, or 1
    per_batch: Divisor  # requests
    longest: Int32  # the keys that a row of the table has pages for
    scale: Float32  # in base 2
    descale_q: Vector
    descale_k: Vector

    def _cached(self, batch: Int32, when: Condition) -> Int32:
        return cutlass.max(read_index(self.lengths.at, self.lengths.step, batch, when, 0), 0)

    def length(self, request: Int32, when: Condition) -> Int32:
        """A request that runs off its row of the table gets no keys, and an output scale of NaN."""
        batch, token = self.per_batch.divide(request)
        cached = self._cached(batch, when)
        hidden = ptx.select(self.causal, self.per_batch.value - 1 - token, 0)
        return ptx.select(cached > self.longest, 0, cutlass.max(cached - hidden, 0))

    def scales(self, request: Int32) -> tuple[Float32, Float32]:
        """What multiplies the scores, in base 2, and the output."""
        batch, scale, k = self.per_batch.divide(request)[0], self.scale, Float32(1)
        if self.gCache.element_type.width == 8:
            q, k = (descale.get(batch, Float32(1)) for descale in (self.descale_q, self.descale_k))
            scale = scale * q * k
        return scale, ptx.select(self._cached(batch, True) > self.longest, math.nan, k)

    def overhead(self) -> int:
        """The blocks of keys that take about as long as loading Q and storing a result."""
        return 4 if self.gCache.element_type.width == 8 else 2

    def prefetch(self, request: Int32, line: Int32, when: Condition) -> None:
        """Start bringing a line of a request's entries into L2."""
        entry = line * _LINE_ENTRIES
        at = self.table.row(self.per_batch.divide(request)[0]) + Int64(entry) * self.table.entry_step
        inside = (line < _PREFETCHED_LINES) & (entry * self.table.page_size.value < self.longest)
        memory.prefetch(at, when=inside & when)

    def keys(self, request: Int32, kv_head: Int32) -> "PagedKeys":
        length, batch = self.length(request, True), self.per_batch.divide(request)[0]
        return PagedKeys(self, pin(length), pin(batch), kv_head)


@dataclass(frozen=True)
class PagedKeys:
    source: Paged
    length: Int32
    batch: Int32
    kv_head: Int32
    common_span: tuple[Int32, Int32] | None = None  # the keys that every row sees

    def pinned(self) -> "PagedKeys":
        """With a register for the bound of `hides_any`, which the assembler would work out in each step."""
        start, stop = self._common_span()
        return replace(self, common_span=(start, pin(stop)))

    def _common_span(self) -> tuple[Int32, Int32]:
        return self.common_span or (self._visible(self.source.tokens - 1)[0], self._visible(0)[1])

    def entry(self, position: Int32, when: Condition = True, row: Index = 0) -> Int32:
        return self.source.table.page(self.batch, position + row, (position + row < self.length) & when)

    def token(self, position: Int32, entry: Int32, row: Index = 0) -> Token:
        cache = self.source.gCache
        at = self.source.cache.address(entry, (position + row) & (cache.shape[1] - 1), self.kv_head)
        return Token(is_below(entry, cache.shape[0]), at, at)

    def _visible(self, token: Index) -> tuple[Int32, Int32]:
        return Mask(self.length, self.source.causal).visible(self.length - self.source.tokens + token)

    def hides_any(self, start: Int32, stop: Int32) -> Boolean:
        """Whether some row misses some key from `start` to below `stop`."""
        common_start, common_stop = self._common_span()
        return (start < common_start) | (stop > common_stop)

    def visible_bits(self, row: Row, first: Int32) -> Int32:
        """Which of the 32 keys from `first` the row sees."""
        start, stop = self._visible(row.token_in_request)
        return ptx.bits_between(start - first, stop - first)


@dataclass(frozen=True)
class Spacing:
    """In bytes: between tokens' data, between their trailers, and before a page's first trailer."""

    data: Int32
    trailer: Int32
    first_trailer: Int64

    @staticmethod
    def of(cache: cute.Tensor, data: int, trailer: int, interleaved: Condition) -> "Spacing":
        together = data + trailer
        return Spacing(
            ptx.select(interleaved, together, data),
            ptx.select(interleaved, together, trailer),
            Int64(ptx.select(interleaved, 1, Int32(cache.shape[1]))) * data,
        )


@dataclass(frozen=True)
class Pool:
    """A cache that is reached by index, with the indices [batch, token, topk] into it."""

    at: GlobalAddress
    page_bytes: Int64
    page_size: Divisor
    tokens: Int32
    indices: GlobalAddress
    batch_step: Int64
    token_step: Int64
    index_step: Int64
    topk: Int32
    lengths: Vector  # by batch
    spacing: Spacing | None  # of a quantised cache

    @staticmethod
    def of(
        cache: cute.Tensor, indices: cute.Tensor, topk: Int32, lengths: Vector, spacing: Spacing | None = None
    ) -> "Pool":
        pages, page_size = cache.shape[0], Int32(cache.shape[1])
        return Pool(
            memory.address(cache),
            memory.stride_bytes(cache, 0),
            Divisor.of(page_size),
            pages * page_size,
            memory.address(indices),
            memory.stride_bytes(indices, 0),
            memory.stride_bytes(indices, 1),
            memory.stride_bytes(indices, 2),
            topk,
            lengths,
            spacing,
        )

    def length(self, batch: Int32, when: Condition) -> Int32:
        return cutlass.max(cutlass.min(self.lengths.get(batch, self.topk, when), self.topk), 0)

    def entries(self, batch: Int32, token: Int32) -> GlobalAddress:
        return self.indices + Int64(batch) * self.batch_step + Int64(token) * self.token_step

    def prefetch(self, batch: Int32, token: Int32, line: Int32, when: Condition) -> None:
        at = self.entries(batch, token) + Int64(line * _LINE_ENTRIES) * self.index_step
        memory.prefetch(at, when=(line * _LINE_ENTRIES < self.topk) & when)


@dataclass(frozen=True)
class Selected:
    """Sparse prefill: each request picks rows of one 16-bit matrix."""

    dense = False

    pool: Pool
    scale: Float32
    streams: Boolean  # whether each key is likely to be read once

    def length(self, request: Int32, when: Condition) -> Int32:
        return self.pool.length(request, when)

    def scales(self, request: Int32) -> tuple[Float32, Float32]:
        return self.scale, Float32(1)

    def overhead(self) -> int:
        return 2

    def prefetch(self, request: Int32, line: Int32, when: Condition) -> None:
        self.pool.prefetch(request, Int32(0), line, when)

    def keys(self, request: Int32, kv_head: Int32) -> "SelectedKeys":
        return SelectedKeys(
            self.pool, ptx.uniform(self.length(request, True)), self.pool.entries(request, Int32(0))
        )


@dataclass(frozen=True)
class SelectedKeys(Unmasked):
    pool: Pool
    length: Int32
    entries: GlobalAddress

    def entry(self, position: Int32, when: Condition = True, row: Index = 0) -> Int32:
        return read_index(
            self.entries, self.pool.index_step, position + row, (position + row < self.length) & when
        )

    def token(self, position: Int32, entry: Int32, row: Index = 0) -> Token:
        at = self.pool.at + Int64(entry) * self.pool.page_bytes
        return Token(is_below(entry, self.pool.tokens), at, at)


@dataclass(frozen=True)
class Quantised:
    """Sparse decode: two quantised pools in one softmax. The extra pool's keys start at a whole block."""

    dense = False

    main: Pool
    extra: Pool
    tokens: Divisor  # s_q
    fixed_steps: cutlass.Constexpr  # those of both pools' `Spacing`, if the format has only one
    scale: Float32
    streams: Boolean

    def _lengths(self, batch: Int32, when: Condition) -> tuple[Int32, Int32, Int32]:
        """The main pool's length, where the extra pool starts, and where it stops."""
        main = self.main.length(batch, when)
        start = (main + BLOCK - 1) & -BLOCK
        return main, start, start + self.extra.length(batch, when)

    def length(self, request: Int32, when: Condition) -> Int32:
        return self._lengths(self.tokens.divide(request)[0], when)[2]

    def scales(self, request: Int32) -> tuple[Float32, Float32]:
        return self.scale, Float32(1)

    def overhead(self) -> int:
        return 2

    def prefetch(self, request: Int32, line: Int32, when: Condition) -> None:
        for pool in (self.main, self.extra):
            pool.prefetch(*self.tokens.divide(request), line, when)

    def keys(self, request: Int32, kv_head: Int32) -> "QuantisedKeys":
        batch, token = (ptx.uniform(x) for x in self.tokens.divide(request))
        main, start, stop = (ptx.uniform(x) for x in self._lengths(batch, True))
        extra_entries = self.extra.entries(batch, token) - Int64(start) * self.extra.index_step
        return QuantisedKeys(self, stop, main, start, self.main.entries(batch, token), extra_entries)


@dataclass(frozen=True)
class QuantisedKeys(Unmasked):
    source: Quantised
    length: Int32
    main_length: Int32
    extra_start: Int32
    main_entries: GlobalAddress
    extra_entries: GlobalAddress

    def in_extra(self, position: Int32) -> Boolean:
        return position >= self.extra_start

    def _of_pool(self, position: Int32, field: str) -> Register:
        pools = (self.source.main, self.source.extra)
        return ptx.select(position < self.extra_start, *map(attrgetter(field), pools))

    def entry(self, position: Int32, when: Condition = True, row: Index = 0) -> Int32:
        in_main = position < self.extra_start
        live = (position + row < ptx.select(in_main, self.main_length, self.length)) & when
        entries = ptx.select(in_main, self.main_entries, self.extra_entries)
        return read_index(entries, self._of_pool(position, "index_step"), position + row, live)

    def token(self, position: Int32, entry: Int32, row: Index = 0) -> Token:
        size = Divisor(*(self._of_pool(position, f"page_size.{x}") for x in ("value", "multiplier", "shift")))
        page, offset = size.divide(entry)
        at = self._of_pool(position, "at") + Int64(page) * self._of_pool(position, "page_bytes")
        valid = is_below(entry, self._of_pool(position, "tokens"))
        steps = self.source.fixed_steps or [
            self._of_pool(position, f"spacing.{x}") for x in ("data", "trailer")
        ]
        data, trailer = (at + Int64(Uint32(offset)) * Int64(Uint32(step)) for step in steps)
        return Token(valid, data, trailer + self._of_pool(position, "spacing.first_trailer"))


Source: TypeAlias = Paged | Selected | Quantised
