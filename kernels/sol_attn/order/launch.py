"""The launcher of content order."""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64

from ...common import memory, ptx, signature
from ...common.hardware import WARP_THREADS
from .basis import THREADS, find_basis, storage
from .features import PROJECT_WARPS, WARP_TOKENS, project
from .halve import COUNT_BYTES, MOST_WARPS, SAMPLE_BYTES, halve_nodes
from .rows import FEATURES

_WARP_PLACE_BITS = 7  # a node has a warp for every 128 places, as far as a block goes


class Launcher:
    def __init__(self, dtype: str, pdl: bool) -> None:
        self.dtype = dtype
        self.pdl = pdl

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        basis: cute.Tensor,
        origin: cute.Tensor,
        features: cute.Tensor,
        order: cute.Tensor,
        spare: cute.Tensor,
        content: Int64,
        content_step: Int64,
        span_count: Int32,
        start_0: Int32,
        stop_0: Int32,
        start_1: Int32,
        stop_1: Int32,
        start_2: Int32,
        stop_2: Int32,
        levels: Int32,
        stream: CUstream,
    ) -> None:
        """Span 0 is the longest, and is not empty. Tokens outside the spans keep their places."""
        batches, tokens, heads, head_dim = k.shape
        find_basis(
            q, k, basis, origin, content, content_step, start_0, stop_0 - start_0, self.dtype, self.pdl
        ).launch(
            grid=(batches * heads, 1, 1),
            block=(THREADS, 1, 1),
            smem=storage(head_dim).bytes,
            min_blocks_per_mp=1,
            preferred_smem_carveout=50,
            stream=stream,
        )
        project(k, basis, origin, features, order, spare, content, content_step, self.dtype, self.pdl).launch(
            grid=(batches * heads * cute.ceil_div(tokens, PROJECT_WARPS * WARP_TOKENS), 1, 1),
            block=(PROJECT_WARPS * WARP_THREADS, 1, 1),
            min_blocks_per_mp=3,
            preferred_smem_carveout=0,
            use_pdl=self.pdl,
            stream=stream,
        )
        spans = (start_0, stop_0, start_1, stop_1, start_2, stop_2)
        for level in cutlass.range(levels, unroll=1):
            to_order = (levels - level) & 1 == 1  # the buffers take turns, and the last level writes `order`
            source = ptx.select(to_order, memory.address(spare), memory.address(order))
            target = ptx.select(to_order, memory.address(order), memory.address(spare))
            warps = cutlass.min((stop_0 - start_0 - 1 >> level + _WARP_PLACE_BITS) + 1, MOST_WARPS)
            halve_nodes(features, source, target, content, content_step, spans, level, self.pdl).launch(
                grid=(batches * heads << level, span_count, 1),
                block=(warps * WARP_THREADS, 1, 1),
                max_number_threads=(MOST_WARPS * WARP_THREADS, 1, 1),
                smem=cutlass.max((warps + 1) * COUNT_BYTES, SAMPLE_BYTES),
                min_blocks_per_mp=1,
                preferred_smem_carveout=50,
                use_pdl=self.pdl,
                stream=stream,
            )


def build(dtype: str, head_dim: int, pdl: bool) -> signature.Build:
    batches, queries, tokens, heads, kv_heads = signature.sizes(5)
    launcher = Launcher(dtype, pdl)
    return launcher, (
        signature.rows(dtype, batches, queries, heads, head_dim),
        signature.rows(dtype, batches, tokens, kv_heads, head_dim),
        signature.compact(dtype, batches, kv_heads, FEATURES, head_dim),
        signature.compact("fp32", batches, kv_heads, FEATURES),
        signature.compact("bf16", batches, kv_heads, tokens, FEATURES),
        *(signature.compact("int32", batches, kv_heads, tokens) for _ in range(2)),
        *signature.scalars(launcher.__call__),
        signature.stream(),
    )
