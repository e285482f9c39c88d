"""All that precedes the INT8 attention kernel: the channels, the records and means, the route, the pairs."""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64

from ...common import memory, ptx, signature
from .. import route as routing
from ..places import Gather, gathers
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
        order: Int64,
        q_copy: Int64,
        k_copy: Int64,
        v_copy: Int64,
        head_tau: Int64,
        head_tau_step: Int64,
        scale: Float32,
        tau: Float32,
        exact_threshold: Boolean,
        diagonal: Int32,
        sink_start: Int32,
        sink_stop: Int32,
        dense_start: Int32,
        dense_stop: Int32,
        stream: CUstream,
    ) -> None:
        (batches, heads, blocks, words), pdl = route.shape, self.pdl
        inputs, means = (q, k, v), (q_mean, k_mean, v_mean)
        if order == 0:
            self.quantize(inputs, means, records, counters, (None,) * 3, scale, stream)
        else:
            self.quantize(
                inputs, means, records, counters, gathers(order, k, q_copy, k_copy, v_copy), scale, stream
            )
        taus, forced = (
            memory.Vector(head_tau, head_tau_step),
            (diagonal, sink_start, sink_stop, dense_start, dense_stop),
        )
        rule = Rule(scale * ptx.LOG2_E, tau, taus, exact_threshold, *forced)
        self.launch(q_mean, k_mean, moments, route, counters, rule, stream)
        pairs.divide(records, route, unrounded, rounded, k.shape[1], pdl).launch(
            grid=(batches * heads * cute.ceil_div(blocks, pairs.THREADS), words, 1),
            block=(pairs.THREADS, 1, 1),
            use_pdl=pdl,
            stream=stream,
        )

    @cute.jit
    def quantize(
        self,
        inputs: tuple[cute.Tensor, ...],
        means: tuple[cute.Tensor, ...],
        records: cute.Tensor,
        counters: cute.Tensor,
        gathers: tuple[Gather | None, ...],
        scale: Float32,
        stream: CUstream,
    ) -> None:
        sequences = records.shape[0] * records.shape[1]
        channels.measure(*inputs[:2], records, gathers[0], scale, self.dtype, self.pdl).launch(
            grid=(sequences, 1, 1),
            block=(channels.THREADS, 1, 1),
            smem=channels.SHARED_BYTES,
            min_blocks_per_mp=1,
            stream=stream,
        )
        quantize.quantize(inputs, means, records, counters, gathers, self.dtype, self.pdl).launch(
            grid=(sequences * means[1].shape[2], 3, 1),
            block=(quantize.THREADS, 1, 1),
            smem=quantize.STORAGE.bytes,
            min_blocks_per_mp=4,
            preferred_smem_carveout=35,
            use_pdl=self.pdl,
            stream=stream,
        )


def build(dtype: str, pdl: bool) -> signature.Build:
    _, arguments = routing.build(dtype, pdl)
    return Router(dtype, pdl), (*buffers(route=arguments[7]), *arguments)
