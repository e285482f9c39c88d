"""The store into K of [pages, H, D/x, S, x] and V of [pages, H, D, S].

A thread moves 8 elements of one token, for K and for V. A warp takes 32 bytes of each of 16 tokens: it
reads whole sectors, and where the slots are consecutive its 2-byte writes to V fill whole sectors too.
An e4m3 cache gets half as many bytes. No shared memory.
"""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from ..common import memory, ptx, signature
from ..common.hardware import VECTOR_VALUES, WORD_BITS, thread_index
from ..common.typing import GlobalAddress, Word
from . import fp8, slots

THREADS = 256
TOKENS = 16  # of a warp


def _store_element(at: GlobalAddress, words: list[Word], index: int) -> None:
    """Store element `index` of the eight that `words` hold."""
    bits = WORD_BITS * len(words) // VECTOR_VALUES
    word, shift = divmod(index * bits, WORD_BITS)
    ptx.emit(f"st.global.b{bits} [$0], $1;", at, words[word] >> shift if shift else words[word])


@cute.jit
def launch(
    k: cute.Tensor,
    v: cute.Tensor,
    k_cache: cute.Tensor,
    v_cache: cute.Tensor,
    mapping: GlobalAddress,
    step: Int64,
    wide: Int32,
    vectors: Int32,
    stream: CUstream,
) -> None:
    """As the unified store. With `vectors`, the rows of K's cache are whole, aligned pieces of 8 elements."""
    _launch(k, v, k_cache, v_cache, mapping, step, wide, vectors, (), stream)


@cute.jit
def _launch(
    k: cute.Tensor,
    v: cute.Tensor,
    k_cache: cute.Tensor,
    v_cache: cute.Tensor,
    mapping: GlobalAddress,
    step: Int64,
    wide: Int32,
    vectors: Int32,
    quantizers: tuple[fp8.Quantizer, ...],
    stream: CUstream,
) -> None:
    tokens, heads, head_dim = k.shape
    columns = ((tokens - 1) // TOKENS + 1) * heads * (head_dim // VECTOR_VALUES)
    store_distinct(k, v, k_cache, v_cache, mapping, step, wide, vectors, quantizers).launch(
        grid=((columns - 1) // (THREADS // TOKENS) + 1, 1, 1), block=(THREADS, 1, 1), stream=stream
    )


@cute.kernel
def store_distinct(
    gK: cute.Tensor,
    gV: cute.Tensor,
    gKCache: cute.Tensor,
    gVCache: cute.Tensor,
    mapping: GlobalAddress,
    step: Int64,
    wide: Int32,
    vectors: Int32,
    quantizers: tuple[fp8.Quantizer, ...],  # of K and V; none for a 16-bit cache
) -> None:
    tokens, heads, head_dim = gK.shape
    pages, _, _, page_size, x = gKCache.shape
    piece, member = ptx.divide(thread_index(), TOKENS)
    row, chunk = ptx.divide(cute.arch.block_idx()[0] * (THREADS // TOKENS) + piece, head_dim // VECTOR_VALUES)
    group, head = ptx.divide(row, heads)
    token, column = group * TOKENS + member, chunk * VECTOR_VALUES

    inside = token < tokens
    slot = slots.fetch(mapping, step, wide, token, inside)
    key = memory.load(memory.address(gK, token, head, column), 4, when=inside)
    value = memory.load(memory.address(gV, token, head, column), 4, when=inside)
    scales = [quantizer.fetch_scale(head) for quantizer in quantizers]
    if cutlass.const_expr(quantizers):
        key, value = quantizers[0].quantize(key, scales[0]), quantizers[1].quantize(value, scales[1])
    page, offset, stored = slots.locate(slot, pages, page_size)

    if stored:
        for i in cutlass.range_constexpr(VECTOR_VALUES):
            _store_element(memory.address(gVCache, page, head, column + i, offset), value, i)
        if vectors != 0:
            outer, inner = ptx.divide(column, x)
            memory.store(memory.address(gKCache, page, head, outer, offset, inner), key)
        else:
            for i in cutlass.range_constexpr(VECTOR_VALUES):
                outer, inner = ptx.divide(column + i, x)
                _store_element(memory.address(gKCache, page, head, outer, offset, inner), key, i)


def build(dtype: str) -> signature.Build:
    tokens, heads, pages, page_size, parts, x = signature.sizes(6)
    head_dim = cute.sym_int(divisibility=VECTOR_VALUES)
    return launch, (
        *(signature.rows(dtype, tokens, heads, head_dim) for _ in "kv"),
        signature.strided(dtype, pages, heads, parts, page_size, x),
        signature.strided(dtype, pages, heads, head_dim, page_size),
        Int64(0),
        Int64(0),
        Int32(0),
        Int32(0),
        signature.stream(),
    )


def build_fp8(dtype: str, native_fp8: bool) -> signature.Build:
    @cute.jit
    def launch_fp8(
        k: cute.Tensor,
        v: cute.Tensor,
        k_cache: cute.Tensor,
        v_cache: cute.Tensor,
        mapping: GlobalAddress,
        step: Int64,
        wide: Int32,
        vectors: Int32,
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
        _launch(k, v, k_cache, v_cache, mapping, step, wide, vectors, (for_k, for_v), stream)

    _, (k, v, k_cache, v_cache, *scalars, stream) = build(dtype)
    caches = [signature.strided("fp8", *cache.shape) for cache in (k_cache, v_cache)]
    return launch_fp8, (k, v, *caches, *scalars, *fp8.fake_scales(), stream)
