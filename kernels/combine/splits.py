"""`combine_splits`: partials [S, T, H, D] and LSE [S, H, T] into out [T, H, D] and LSE [H, T].

Blocks of 128 threads run `merge` on consecutive 16-byte items of the output. Shared memory: 6 KiB.
"""

from typing import Any

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64

from ..common import barriers, memory, ptx, signature
from ..common.memory import Vector
from . import merge


class Combine:
    def __init__(self, dtype: str, out_dtype: str, pdl: bool) -> None:
        self.pdl = pdl
        self.dtype = dtype
        self.out_dtype = out_dtype
        self.columns = merge.columns_per_thread(dtype)

    @cute.jit
    def __call__(
        self,
        out_partial: cute.Tensor,
        lse_partial: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        limit: Int32,
        counts: Int64,
        count_step: Int64,
        stream: CUstream,
    ) -> None:
        """Merge `limit` splits, or fewer where `counts`, the address of int32 values or 0, says so."""
        _, tokens, heads, head_dim = out_partial.shape
        items = tokens * heads * (head_dim // self.columns)
        ways_log2 = merge.choose_ways_log2(items, limit)
        self.kernel(out_partial, lse_partial, out, lse, limit, Vector(counts, count_step), ways_log2).launch(
            grid=((items - 1) // (merge.THREADS >> ways_log2) + 1, 1, 1),
            block=(merge.THREADS, 1, 1),
            smem=merge.SHARED_BYTES,
            min_blocks_per_mp=4,
            preferred_smem_carveout=25,
            use_pdl=self.pdl,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self,
        gPartial: cute.Tensor,
        gPartialLse: cute.Tensor,
        gOut: cute.Tensor,
        gLse: cute.Tensor,
        limit: Int32,
        counts: Vector,
        ways_log2: Int32,
    ) -> None:
        _, tokens, heads, head_dim = gPartial.shape
        item, way = merge.locate(cute.arch.block_idx()[0], ways_log2)
        row, chunk = ptx.divide(item, head_dim // self.columns)
        token, head = ptx.divide(row, heads)
        column = chunk * self.columns
        inside = token < tokens

        barriers.wait_for_prior_grid(self.pdl)
        count = counts.get(token, limit, inside)
        splits = merge.Splits(
            memory.address(gPartial, 0, token, head, column),
            memory.stride_bytes(gPartial, 0),
            memory.address(gPartialLse, 0, head, token),
            memory.stride_bytes(gPartialLse, 0),
            ptx.select(inside, min(count, limit), 0),
        )
        values, lse = merge.merge(splits, way, ways_log2, self.dtype)

        writes = inside & (way == 0)
        memory.store(
            memory.address(gOut, token, head, column), ptx.pack_results(values, self.out_dtype), when=writes
        )
        memory.store(memory.address(gLse, head, token), [lse], when=writes & (chunk == 0))


def build(dtype: str, out_dtype: str, pdl: bool) -> tuple[Combine, tuple[Any, ...]]:
    splits, tokens, heads = signature.sizes(3)
    head_dim = cute.sym_int(divisibility=8)
    return Combine(dtype, out_dtype, pdl), (
        signature.rows(dtype, splits, tokens, heads, head_dim),
        signature.strided("fp32", splits, heads, tokens),
        signature.rows(out_dtype, tokens, heads, head_dim),
        signature.strided("fp32", heads, tokens),
        Int32(0),
        Int64(0),
        Int64(0),
        signature.stream(),
    )
