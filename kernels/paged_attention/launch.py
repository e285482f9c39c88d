"""The launcher of paged attention, and its signature. A call that may be split is followed by the combine.

Optional metadata arrives as an address, or 0, and steps in bytes. An absent cache or absent new keys
are stood in for by any tensor of their rank, with `capacity` 0 or `has_new` false. A `causal_block` of 0
means no causal mask, and a side of the window of -1 no bound.

A kernel reads one format of keys. With an FP8 cache, the 16-bit new keys thus get a pass of their own,
whose result is one more split.
"""

from dataclasses import replace
from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import AddressSpace, Boolean, Float32, Int32, Int64

from ..attention.paging import PageTable
from ..combine.splits import Combine
from ..common import memory, ptx, signature
from ..common.memory import Matrix, Vector
from ..common.ptx import Divisor
from .heads import Heads
from .keys import Keys
from .results import Results
from .rules import Rules, window_side
from .scores import Scores
from .work import Batch


def _as_one_page(tensor: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(tensor.iterator, cute.make_layout((1, *tensor.shape), stride=(0, *tensor.stride)))


def _partials(start: cute.Pointer, splits: Int32, out: cute.Tensor) -> tuple[cute.Tensor, cute.Tensor]:
    tokens, heads, columns = out.shape
    rows = Int64(tokens * heads)
    results = cute.make_layout(
        (splits, *out.shape), stride=(rows * columns, Int64(heads) * columns, columns, 1)
    )
    lses = cute.make_layout((splits, heads, tokens), stride=(rows, tokens, 1))
    return cute.make_tensor(start, results), cute.make_tensor(start + rows * columns * Int64(splits), lses)


class PagedAttention:
    def __init__(self, attention: Any, of_new_keys: Any, combine: Combine) -> None:
        self.attention, self.of_new_keys = attention, of_new_keys
        self.combine = combine

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k_cache: cute.Tensor,
        v_cache: cute.Tensor,
        k_new: cute.Tensor,
        v_new: cute.Tensor,
        cu_seqlens_q: cute.Tensor,
        out: cute.Tensor,
        workspace: cute.Tensor,
        lse: Int64,
        table: Int64,
        request_step: Int64,
        entry_step: Int64,
        used: Int64,
        used_step: Int64,
        cached: Int64,
        cached_step: Int64,
        prefixes: Int64,
        prefix_step: Int64,
        key_starts: Int64,
        key_start_step: Int64,
        padded_prefixes: Int64,
        padded_prefix_step: Int64,
        token_causal: Int64,
        token_causal_step: Int64,
        hole_starts: Int64,
        hole_start_step: Int64,
        hole_stops: Int64,
        hole_stop_step: Int64,
        sinks: Int64,
        sink_step: Int64,
        sink_dtype: Int32,
        k_descale: Int64,
        k_request_step: Int64,
        k_head_step: Int64,
        v_descale: Int64,
        v_request_step: Int64,
        v_head_step: Int64,
        capacity: Int32,
        has_new: Boolean,
        masks_pages: Boolean,
        causal_block: Int32,
        window_left: Int32,
        window_right: Int32,
        softcap: Float32,
        kv_heads: Int32,
        splits: Int32,
        short: Int32,
        scale: Float32,
        sm_count: Int32,
        stream: CUstream,
    ) -> None:
        """The workspace holds a counter in 16 bytes, then the partial results and their LSE."""
        tokens, heads, _ = q.shape
        two_passes = has_new & (self.of_new_keys is not None)
        parts, counter = splits + Int32(two_passes), memory.address(workspace)
        partials = _partials(workspace.iterator + 4, parts, out)
        gLse = cute.make_tensor(
            cute.make_ptr(Float32, lse, AddressSpace.gmem),
            cute.make_layout((heads, tokens), stride=(tokens, 1)),
        )
        rules = Rules(
            causal_block != 0,
            Divisor.of(max(causal_block, 1)),
            Vector(token_causal, token_causal_step),
            Vector(prefixes, prefix_step),
            Vector(padded_prefixes, padded_prefix_step),
            window_side(window_left),
            window_side(window_right),
            masks_pages,
            Vector(hole_starts, hole_start_step),
            Vector(hole_stops, hole_stop_step),
        )
        batch = Batch(
            self.attention.heads,
            q,
            cu_seqlens_q,
            Vector(used, used_step),
            Vector(cached, cached_step),
            Vector(key_starts, key_start_step),
            capacity,
            ptx.select(has_new, k_new.shape[0], 0),
            Boolean(True),
            kv_heads,
            Divisor.of(heads // kv_heads),
            splits,
            short,
            rules,
        )
        scores = Scores.of(scale, softcap, Matrix(k_descale, k_request_step, k_head_step))
        v_descales = Matrix(v_descale, v_request_step, v_head_step)
        first = ptx.select(two_passes, 0, -1)
        results = Results(out, gLse, *partials, first, Vector(sinks, sink_step), sink_dtype, v_descales)
        pages = PageTable(table, request_step, entry_step, Divisor.of(k_cache.shape[1]))
        new = (_as_one_page(k_new), _as_one_page(v_new))

        if cutlass.const_expr(self.of_new_keys is None):
            keys = Keys(k_cache, v_cache, *new, pages)
            self.attention.launch(batch, keys, scores, results, counter, sm_count, stream)
        else:
            keys = Keys(k_cache, v_cache, k_cache, v_cache, pages)
            self.attention.launch(batch, keys, scores, results, counter, sm_count, stream)
            if has_new:
                self._attend_to_new(
                    batch, Keys(*new, *new, pages), scores, results, counter, sm_count, stream
                )
        if parts > 1:
            self.combine.launch(*partials, out, gLse, parts, Vector(Int64(0), Int64(0)), batch, stream)

    def _attend_to_new(self, batch: Batch, keys: Keys, scores: Scores, results: Results, *rest: Any) -> None:
        alone = replace(batch, heads=self.of_new_keys.heads, reads_cache=Boolean(False), splits=Int32(1))
        self.of_new_keys.launch(alone, keys, scores, replace(results, first_split=batch.splits), *rest)


def build(attention: Any, of_new_keys: Any, pdl: bool) -> tuple[PagedAttention, tuple[Any, ...]]:
    heads: Heads = attention.heads
    dtype, cached = heads.dtype, "fp8" if heads.fp8_alignment else heads.dtype
    rows, cache, new = signature.sizes(2), signature.sizes(3), signature.sizes(2)
    columns = [cute.sym_int(divisibility=8) for _ in "kv"]
    return PagedAttention(attention, of_new_keys, Combine("fp32", dtype, pdl)), (
        signature.rows(dtype, *rows, columns[0]),
        *(signature.rows(cached, *cache, x, alignment=heads.fp8_alignment or 16) for x in columns),
        *(signature.rows(dtype, *new, x) for x in columns),
        signature.strided("int32", *signature.sizes(1)),
        signature.rows(dtype, *rows, columns[1]),
        signature.compact("fp32", cute.sym_int64()),
        *signature.scalars(PagedAttention.__call__),
        signature.stream(),
    )
