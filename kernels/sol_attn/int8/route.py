"""All that precedes the INT8 attention kernel: the channels, the records, the means and the route."""

from typing import Any

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32

from ...common import ptx
from .. import route as routing
from ..blocks import BLOCK
from ..rule import Rule
from . import channels as statistics
from . import quantize
from .records import tensors


class Router(routing.Router):
    @cute.jit
    def __call__(
        self,
        records: cute.Tensor,
        channels: cute.Tensor,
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
        batches, heads, blocks, _ = route.shape
        statistics.measure((q, k, v), channels, scale, self.dtype).launch(
            grid=(batches * heads, 1, 1),
            block=(statistics.THREADS, 1, 1),
            smem=statistics.SHARED_BYTES,
            min_blocks_per_mp=1,
            stream=stream,
        )
        options = {"block": (quantize.THREADS, 1, 1), "smem": quantize.STORAGE.bytes, "stream": stream}
        quantize.of_tokens(
            (q, k, v), (q_mean, k_mean, v_mean), records, channels, counters, self.dtype
        ).launch(
            grid=(batches * heads * blocks, 3, 1), min_blocks_per_mp=4, preferred_smem_carveout=35, **options
        )
        quantize.of_means((k_mean, v_mean), records, channels, self.dtype).launch(
            grid=(batches * heads * cute.ceil_div(blocks, BLOCK), 2, 1), min_blocks_per_mp=1, **options
        )
        rule = Rule(scale * ptx.LOG2_E, tau, exact_threshold, sink_start, sink_stop, dense_sink_queries)
        self.launch(q_mean, k_mean, moments, route, counters, rule, stream)


def build(dtype: str, pdl: bool) -> tuple[Router, tuple[Any, ...]]:
    q, *others = routing.build(dtype, pdl)[1]
    return Router(dtype, pdl), (*tensors(q.shape[0], q.shape[2]), q, *others)
