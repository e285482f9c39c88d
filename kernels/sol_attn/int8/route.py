"""All that precedes the INT8 attention kernel: the channels, the records and means, the route, the pairs."""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32

from ...common import ptx, signature
from .. import route as routing
from ..rule import Rule
from . import channels, pairs, quantize
from .records import buffers


class Router(routing.Router):
    @cute.jit
    def __call__(
        self,
        records: cute.Tensor,
        unrounded: cute.Tensor,
        rounded: cute.Tensor,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        q_mean: cute.Tensor,
        k_mean: cute.Tensor,
        v_mean: cute.Tensor,
        moments: cute.Tensor,
        route: cute.Tensor,
        counters: cute.Tensor,
        scale: Float32,
        tau: Float32,
        exact_threshold: Boolean,
        sink_start: Int32,
        sink_stop: Int32,
        dense_sink_queries: Boolean,
        stream: CUstream,
    ) -> None:
        (batches, heads, blocks, words), dtype, pdl = route.shape, self.dtype, self.pdl
        channels.measure(q, k, records, scale, dtype, pdl).launch(
            grid=(batches * heads, 1, 1),
            block=(channels.THREADS, 1, 1),
            smem=channels.SHARED_BYTES,
            min_blocks_per_mp=1,
            stream=stream,
        )
        quantize.quantize((q, k, v), (q_mean, k_mean, v_mean), records, counters, dtype, pdl).launch(
            grid=(batches * heads * blocks, 3, 1),
            block=(quantize.THREADS, 1, 1),
            smem=quantize.STORAGE.bytes,
            min_blocks_per_mp=4,
            preferred_smem_carveout=35,
            use_pdl=pdl,
            stream=stream,
        )
        rule = Rule(scale * ptx.LOG2_E, tau, exact_threshold, sink_start, sink_stop, dense_sink_queries)
        self.launch(q_mean, k_mean, moments, route, counters, rule, stream)
        pairs.divide(records, route, unrounded, rounded, q.shape[1], pdl).launch(
            grid=(batches * heads * cute.ceil_div(blocks, pairs.THREADS), words, 1),
            block=(pairs.THREADS, 1, 1),
            use_pdl=pdl,
            stream=stream,
        )


def build(dtype: str, pdl: bool) -> signature.Build:
    _, arguments = routing.build(dtype, pdl)
    return Router(dtype, pdl), (*buffers(route=arguments[7]), *arguments)
