"""The launchers of the three MLA operators, and their signatures.

`parts` is how many thread blocks share the keys of one tile of query rows. Optional vectors arrive as
an address, or 0, and a step in bytes, so that their presence makes no variant.

The workspace has `slots` partial results. An even division takes two for each part, and sparse requests stay
whole if there are none. A batch-invariant dense call goes in launches of as many tokens as it has slots for.
"""

from typing import Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from ..attention.paging import PageTable
from ..combine import merge
from ..common import memory, ptx, signature
from ..common.memory import Vector
from ..common.signature import Build, Size
from ..common.typing import GlobalAddress
from .combine import ROWS_PER_CUT, combine_splits
from .formats import Sparse
from .results import Results
from .rows import DENSE_DIM, VALUE_DIM, Array, Queries
from .scheduler import FIXED_SPLITS_LOG2, Division
from .sources import Paged, Pool, Quantised, Selected, Source, Spacing

_LONGEST = 2**30  # keys, so that positions well past a request's end still fit a word
_MERGING_BLOCKS = 512  # about as many as a GPU holds at once
_MOST_REPEATS = 8  # of a cut, with which no thread of the merge has a second turn


class Attention(Protocol):
    """A family's kernel."""

    shared_bytes: int

    def launch(self, source: Source, queries: Queries, results: Results, stream: CUstream) -> None: ...


def _streams(queries: Queries, parts: Int32) -> Boolean:
    """So few tokens are mostly a decode step's, which share no keys. More may be a prompt's, which do."""
    return queries.requests <= parts


class Decode:
    """An attention kernel over balanced parts, then the merge of what it split."""

    def __init__(self, attention: Attention, out_dtype: str, pdl: bool) -> None:
        self.attention = attention
        self.out_dtype = out_dtype
        self.pdl = pdl

    @cute.jit
    def launch(self, source: Source, queries: Queries, results: Results, stream: CUstream) -> None:
        self.attention.launch(source, queries, results, stream)
        tiles, cuts, repeats = cute.ceil_div(results.rows, ROWS_PER_CUT), results.cuts_between_parts, Int32(1)
        if cutlass.const_expr(source.dense):
            division = results.division
            cuts = ptx.select(division.even, cuts, division.stop - division.first)
            wanted = cute.ceil_div(_MERGING_BLOCKS, tiles * cutlass.max(cuts, 1))
            repeats = ptx.select(division.even, 1, cutlass.min(wanted, _MOST_REPEATS))
        if cuts > 0:
            combine_splits(queries, results, self.out_dtype, self.pdl).launch(
                grid=(tiles, cuts, repeats),
                block=(merge.THREADS, 1, 1),
                smem=merge.SHARED_BYTES,
                min_blocks_per_mp=4,
                preferred_smem_carveout=25,
                use_pdl=self.pdl,
                stream=stream,
            )


class DenseDecode(Decode):
    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k_cache: cute.Tensor,
        block_table: cute.Tensor,
        cache_seqlens: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        workspace: GlobalAddress,
        slots: Int32,
        parts: Int32,
        scale: Float32,
        causal: Boolean,
        batch_invariant: Boolean,
        row_entries: Int32,
        descale_q: GlobalAddress,
        descale_q_step: Int64,
        descale_k: GlobalAddress,
        descale_k_step: Int64,
        stream: CUstream,
    ) -> None:
        descales = Vector(descale_q, descale_q_step), Vector(descale_k, descale_k_step)
        steps = [memory.stride_bytes(block_table, dim) for dim in (0, 1)]
        table = PageTable(memory.address(block_table), steps[0], steps[1], ptx.Divisor.of(k_cache.shape[1]))
        queries = Queries.of(q, k_cache.shape[2], by_token=batch_invariant)
        tokens = ptx.select(batch_invariant, 1, Int32(q.shape[1]))
        longest = Int32(cutlass.min(Int64(row_entries) * Int64(k_cache.shape[1]), _LONGEST))
        lengths = Vector(memory.address(cache_seqlens), memory.stride_bytes(cache_seqlens, 0))
        source = Paged(
            k_cache,
            Array.of(k_cache),
            table,
            lengths,
            causal,
            tokens,
            queries.per_batch,
            longest,
            scale * ptx.LOG2_E,
            *descales,
        )
        at_once = ptx.select(batch_invariant, slots >> FIXED_SPLITS_LOG2, queries.requests)
        for first in cutlass.range(0, queries.requests, at_once, unroll=1):
            stop = cutlass.min(first + at_once, queries.requests)
            division = Division.of(first, stop, parts, Int32(batch_invariant) == 0)
            self.launch(
                source, queries, Results.of(out, lse, None, 0, workspace, slots, queries, division), stream
            )


class SparseDecode(Decode):
    def __init__(self, attention: Attention, fp8: Sparse, pdl: bool) -> None:
        super().__init__(attention, "bf16", pdl)
        self.fp8 = fp8

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k_cache: cute.Tensor,
        indices: cute.Tensor,
        extra_k_cache: cute.Tensor,
        extra_indices: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        workspace: GlobalAddress,
        slots: Int32,
        parts: Int32,
        scale: Float32,
        interleaved: Boolean,
        extra_topk: Int32,
        sinks: GlobalAddress,
        lengths: GlobalAddress,
        length_step: Int64,
        extra_lengths: GlobalAddress,
        extra_length_step: Int64,
        stream: CUstream,
    ) -> None:
        fp8, together = self.fp8, interleaved & self.fp8.may_interleave
        spacing = Spacing.of(k_cache, *fp8.of_pool(0).sizes(), together)
        main = Pool.of(k_cache, indices, indices.shape[2], Vector(lengths, length_step), spacing)
        spacing = Spacing.of(extra_k_cache, *fp8.of_pool(1).sizes(), together)
        extra = Pool.of(
            extra_k_cache, extra_indices, extra_topk, Vector(extra_lengths, extra_length_step), spacing
        )
        steps = None if cutlass.const_expr(fp8.may_interleave) else fp8.sizes()
        queries = Queries.of(q, 1, by_token=True)
        streams = _streams(queries, parts) & (q.shape[1] == 1)
        source = Quantised(main, extra, ptx.Divisor.of(q.shape[1]), steps, scale * ptx.LOG2_E, streams)
        division = Division.of(Int32(0), queries.requests, parts, slots > 0)
        self.launch(
            source, queries, Results.of(out, lse, None, sinks, workspace, slots, queries, division), stream
        )


class SparsePrefill(Decode):
    """Its tensors are those of a decode whose batch is the query tokens."""

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        kv: cute.Tensor,
        indices: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        max_logits: cute.Tensor,
        workspace: GlobalAddress,
        slots: Int32,
        parts: Int32,
        scale: Float32,
        sinks: GlobalAddress,
        lengths: GlobalAddress,
        length_step: Int64,
        stream: CUstream,
    ) -> None:
        pool = Pool.of(kv, indices, indices.shape[2], Vector(lengths, length_step))
        queries = Queries.of(q, 1, by_token=True)
        source = Selected(pool, scale * ptx.LOG2_E, _streams(queries, parts))
        division = Division.of(Int32(0), queries.requests, parts, slots > 0)
        results = Results.of(out, lse, max_logits, sinks, workspace, slots, queries, division)
        self.launch(source, queries, results, stream)


def _results(dtype: str, batch: Size, tokens: Size, heads: Size) -> tuple[cute.Tensor, cute.Tensor]:
    out = signature.compact(dtype, batch, tokens, heads, VALUE_DIM)
    return out, signature.strided("fp32", batch, heads, tokens)


def decode(attention: Attention, dtype: str, pdl: bool) -> Build:
    out_dtype = "bf16" if dtype == "fp8" else dtype
    batch, tokens, heads = signature.sizes(3)
    return DenseDecode(attention, out_dtype, pdl), (
        signature.rows(dtype, batch, tokens, heads, DENSE_DIM),
        signature.rows(dtype, *signature.sizes(3), DENSE_DIM),
        signature.strided("int32", batch, *signature.sizes(1)),
        signature.strided("int32", batch),
        *_results(out_dtype, batch, tokens, heads),
        *signature.scalars(DenseDecode.__call__),
        signature.stream(),
    )


def sparse_decode(attention: Attention, fp8: Sparse, pdl: bool) -> Build:
    batch, tokens, heads = signature.sizes(3)

    def pool() -> tuple[cute.Tensor, cute.Tensor]:
        cache = signature.strided("uint8", *signature.sizes(4))
        return cache, signature.strided("int32", batch, tokens, *signature.sizes(1))

    return SparseDecode(attention, fp8, pdl), (
        signature.rows("bf16", batch, tokens, heads, fp8.head_dim),
        *pool(),
        *pool(),
        *_results("bf16", batch, tokens, heads),
        *signature.scalars(SparseDecode.__call__),
        signature.stream(),
    )


def sparse_prefill(attention: Attention, head_dim: int, pdl: bool) -> Build:
    tokens, heads = signature.sizes(2)
    return SparsePrefill(attention, "bf16", pdl), (
        signature.rows("bf16", tokens, 1, heads, head_dim),
        signature.rows("bf16", *signature.sizes(1), 1, head_dim),
        signature.strided("int32", tokens, 1, *signature.sizes(1)),
        *_results("bf16", tokens, 1, heads),
        signature.strided("fp32", tokens, heads, 1),
        *signature.scalars(SparsePrefill.__call__),
        signature.stream(),
    )
