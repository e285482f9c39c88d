"""The store into K and V of [pages, S, H, D], where V may be narrower.

A thread moves the same 16 bytes of two neighbouring tokens, for K and for V, and a warp's threads take
consecutive pieces of those tokens. An e4m3 cache gets 8 bytes for each 16. No shared memory.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from ..common import barriers, memory, ptx, signature
from ..common.hardware import VECTOR_VALUES, thread_index
from ..common.typing import GlobalAddress
from . import fp8, slots

THREADS = 256
TOKENS = 2  # of a thread


@cute.jit
def _launch(
    k: cute.Tensor,
    v: cute.Tensor,
    k_cache: cute.Tensor,
    v_cache: cute.Tensor,
    mapping: GlobalAddress,
    step: Int64,
    wide: Int32,
    quantizers: tuple[fp8.Quantizer, ...],
    pdl: cutlass.Constexpr,
    stream: CUstream,
) -> None:
    tokens, heads, head_dim = k.shape
    items = ((tokens - 1) // TOKENS + 1) * heads * (head_dim // VECTOR_VALUES)
    store_unified(k, v, k_cache, v_cache, mapping, step, wide, quantizers, pdl).launch(
        grid=((items - 1) // THREADS + 1, 1, 1), block=(THREADS, 1, 1), use_pdl=pdl, stream=stream
    )


@cute.kernel
def store_unified(
    gK: cute.Tensor,
    gV: cute.Tensor,
    gKCache: cute.Tensor,
    gVCache: cute.Tensor,
    mapping: GlobalAddress,
    step: Int64,
    wide: Int32,
    quantizers: tuple[fp8.Quantizer, ...],  # of K and V; none for a 16-bit cache
    pdl: cutlass.Constexpr,
) -> None:
    tokens, heads, head_dim = gK.shape
    pages, page_size, _, _ = gKCache.shape
    row, chunk = ptx.divide(cute.arch.block_idx()[0] * THREADS + thread_index(), head_dim // VECTOR_VALUES)
    group, head = ptx.divide(row, heads)
    column = chunk * VECTOR_VALUES
    has_value = column < gV.shape[2]

    barriers.wait_for_prior_grid(pdl)
    barriers.launch_dependents(pdl)  # attention usually follows, and starts meanwhile
    # The rows do not wait for their slots: a skipped token costs its read, and none costs two latencies.
    loaded = []
    for i in cutlass.range_constexpr(TOKENS):
        token = group * TOKENS + i
        inside = token < tokens
        slot = slots.fetch(mapping, step, wide, token, inside)
        key = memory.load(memory.address(gK, token, head, column), 4, when=inside)
        value = memory.load(memory.address(gV, token, head, column), 4, when=inside & has_value)
        loaded.append((slot, key, value))
    scales = [quantizer.fetch_scale(head) for quantizer in quantizers]

    for i in cutlass.range_constexpr(TOKENS):
        slot, key, value = loaded[i]
        if cutlass.const_expr(quantizers):
            key, value = quantizers[0].quantize(key, scales[0]), quantizers[1].quantize(value, scales[1])
        page, offset, stored = slots.locate(slot, pages, page_size)
        memory.store(memory.address(gKCache, page, offset, head, column), key, when=stored)
        memory.store(memory.address(gVCache, page, offset, head, column), value, when=stored & has_value)


def build(dtype: str, pdl: bool) -> signature.Build:
    @cute.jit
    def launch(
        k: cute.Tensor,
        v: cute.Tensor,
        k_cache: cute.Tensor,
        v_cache: cute.Tensor,
        mapping: GlobalAddress,
        step: Int64,
        wide: Int32,
        stream: CUstream,
    ) -> None:
        """`mapping` is the address of the slots, `step` bytes apart, which are int64 if `wide`."""
        _launch(k, v, k_cache, v_cache, mapping, step, wide, (), pdl, stream)

    tokens, heads, pages, page_size = signature.sizes(4)
    widths = [cute.sym_int(divisibility=VECTOR_VALUES) for _ in "kv"]
    return launch, (
        *(signature.rows(dtype, tokens, heads, width) for width in widths),
        *(signature.rows(dtype, pages, page_size, heads, width) for width in widths),
        Int64(0),
        Int64(0),
        Int32(0),
        signature.stream(),
    )


def build_fp8(dtype: str, native_fp8: bool, pdl: bool) -> signature.Build:
    @cute.jit
    def launch_fp8(
        k: cute.Tensor,
        v: cute.Tensor,
        k_cache: cute.Tensor,
        v_cache: cute.Tensor,
        mapping: GlobalAddress,
        step: Int64,
        wide: Int32,
        k_scales: GlobalAddress,
        k_scale_step: Int64,
        k_scale: Float32,
        v_scales: GlobalAddress,
        v_scale_step: Int64,
        v_scale: Float32,
        stream: CUstream,
    ) -> None:
        for_k = fp8.Quantizer(memory.Vector(k_scales, k_scale_step), k_scale, dtype, native_fp8)
        for_v = fp8.Quantizer(memory.Vector(v_scales, v_scale_step), v_scale, dtype, native_fp8)
        _launch(k, v, k_cache, v_cache, mapping, step, wide, (for_k, for_v), pdl, stream)

    _, (k, v, k_cache, v_cache, *slot_mapping, stream) = build(dtype, pdl)
    caches = [fp8.fake_rows(*cache.shape) for cache in (k_cache, v_cache)]
    return launch_fp8, (k, v, *caches, *slot_mapping, *fp8.fake_scales(), stream)
