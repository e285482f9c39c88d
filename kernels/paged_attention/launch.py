"""The launcher of paged attention, and its signature. A call that may be cut is followed by the combine.

Optional metadata arrives as an address, or 0, and steps in bytes. An absent cache or absent new keys
are stood in for by any tensor of their rank, with `capacity` 0 or `has_new` false. A `causal_block` of 0
means no causal mask, and a side of the window of -1 no bound.

A kernel reads one format of keys. With an FP8 cache, the 16-bit new keys thus get a pass of their own,
whose result is one more split.
"""

from dataclasses import replace
from typing import Any, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import AddressSpace, Boolean, Float32, Int32, Int64

from ..attention.paging import PageTable
from ..common import memory, ptx, signature
from ..common.hardware import WORD_BYTES
from ..common.memory import Matrix, Vector
from ..common.ptx import Divisor
from .combine import COLUMNS, CombineKernel, Merges
from .cutting import Cutter
from .heads import Heads
from .keys import Keys
from .prefixes import Prefixes
from .requests import Requests
from .results import Outputs, Results
from .rules import Rules, window_side
from .schedule import Schedule
from .scheduler import Scheduler
from .scores import Scores
from .work import Batch


class Attention(Protocol):
    """A family's kernel."""

    heads: Heads
    tile_rows: int
    tile_keys: int
    widens_tiles: bool  # of FP8, in shared memory

    def launch(
        self,
        batch: Batch,
        keys: Keys,
        scores: Scores,
        results: Results,
        blocks: Int32,
        stream: CUstream,
    ) -> None: ...


def _as_one_page(tensor: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(tensor.iterator, cute.make_layout((1, *tensor.shape), stride=(0, *tensor.stride)))


class PagedAttention:
    def __init__(self, attention: Attention, of_new_keys: Attention | None, pdl: bool) -> None:
        self.attention, self.of_new_keys = attention, of_new_keys
        self.combine = CombineKernel(attention.heads.dtype, pdl)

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
        spans: Int64,
        span_step: Int64,
        span_end_step: Int64,
        tree_mask: Int64,
        tree_mask_step: Int64,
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
        fewest_tokens: Int32,
        most_tokens: Int32,
        splits: Int32,
        is_mixed: Boolean,
        blocks: Int32,
        partial_rows: Int32,
        spare_rows: Int32,
        least_shared: Int32,
        sharing_tokens: Int32,
        scale: Float32,
        sm_count: Int32,
        stream: CUstream,
    ) -> None:
        """The workspace holds `partial_rows` partial results, a multiple of 4, their LSE and the schedule."""
        tokens, heads, columns = out.shape
        attention, group = self.attention, heads // kv_heads
        more_passes = Int32(has_new & (self.of_new_keys is not None))
        partial_lses = memory.address(workspace) + Int64(partial_rows) * Int64(columns * WORD_BYTES)
        schedule = Schedule.of(partial_lses + Int64(partial_rows) * WORD_BYTES, cu_seqlens_q.shape[0] - 1)
        gLse = cute.make_tensor(
            cute.make_ptr(Float32, lse, AddressSpace.gmem),
            cute.make_layout((heads, tokens), stride=(tokens, 1)),
        )
        rules = Rules(
            causal_block,
            Divisor.of(max(causal_block, 1)),
            Vector(token_causal, token_causal_step),
            Vector(prefixes, prefix_step),
            Vector(padded_prefixes, padded_prefix_step),
            window_side(window_left),
            window_side(window_right),
            Int32(masks_pages),
            Vector(hole_starts, hole_start_step),
            Vector(hole_stops, hole_stop_step),
            *self._if_compiled(
                Matrix(spans, span_step, span_end_step), Matrix(tree_mask, tree_mask_step, Int64(WORD_BYTES))
            ),
        )
        pages = PageTable(table, request_step, entry_step, Divisor.of(k_cache.shape[1]))

        requests = Requests(
            count=cu_seqlens_q.shape[0] - 1,
            tokens=tokens,
            starts=Vector(memory.address(cu_seqlens_q), memory.stride_bytes(cu_seqlens_q, 0)),
            used=Vector(used, used_step),
            cached=Vector(cached, cached_step),
            new_starts=Vector(key_starts, key_start_step),
            capacity=capacity,
            new_rows=ptx.select(has_new, k_new.shape[0], 0),
            fewest_tokens=fewest_tokens,
            most_tokens=most_tokens,
        )
        cutter = Cutter(
            tile_rows=attention.tile_rows,
            tile_keys=attention.tile_keys,
            width=attention.heads.width,
            group=group,
            streams=kv_heads * attention.heads.parts,
            tile_tokens=cute.ceil_div(Int32(attention.tile_rows), group),
            causal=Int32((causal_block != 0) | (window_right == 0)),
            left=rules.left,
            blocks=Float32(blocks),
            key_bytes=attention.heads.key_bytes,
            widens_tiles=attention.widens_tiles,
        )
        scheduler = Scheduler(
            requests=requests,
            prefixes=Prefixes(pages, least_shared, most_tokens=sharing_tokens),
            cutter=cutter,
            schedule=schedule,
            heads=heads,
            vectors=columns // COLUMNS,
            splits=splits,
            more_passes=more_passes,
            is_mixed=Int32(is_mixed),
            partial_rows=partial_rows,
            spare_rows=spare_rows,
        )

        outputs = Outputs(out, gLse, memory.address(workspace), partial_lses)
        scores = Scores.of(scale, softcap, Matrix(k_descale, k_request_step, k_head_step))
        results = Results(
            outputs, Vector(sinks, sink_step), sink_dtype, Matrix(v_descale, v_request_step, v_head_step)
        )
        batch = Batch(
            attention.heads,
            attention.tile_rows,
            attention.tile_keys,
            of_new_keys=False,
            gQ=q,
            scheduler=scheduler,
            streams=Divisor.of(cutter.streams),
            group=Divisor.of(group),
            rules=rules,
        )
        cache, new = (k_cache, v_cache), (_as_one_page(k_new), _as_one_page(v_new))
        keys = Keys(*cache, *(cache if cutlass.const_expr(attention.heads.fp8) else new), pages)
        attention.launch(batch, keys, scores, results, blocks, stream)
        if cutlass.const_expr(self.of_new_keys is not None):
            if has_new:
                self._attend_to_new(batch, Keys(*new, *new, pages), scores, results, blocks, stream)
        if partial_rows > 0:
            merges = Merges(schedule, outputs, Divisor.of(heads), Divisor.of(columns // COLUMNS), more_passes)
            self.combine.launch(merges, sm_count, stream)

    def _if_compiled(self, *masks: Matrix) -> list[Matrix | None]:
        return [x if self.attention.heads.query_masks else None for x in masks]

    def _attend_to_new(self, batch: Batch, keys: Keys, scores: Scores, results: Results, *rest: Any) -> None:
        second = self.of_new_keys
        assert second is not None
        batch = replace(batch, heads=second.heads, tile_keys=second.tile_keys, of_new_keys=True)
        second.launch(batch, keys, scores, results, *rest)


def build(
    attention: Attention, of_new_keys: Attention | None, pdl: bool
) -> tuple[PagedAttention, tuple[Any, ...]]:
    heads = attention.heads
    dtype, cached = heads.dtype, "fp8" if heads.fp8_alignment else heads.dtype
    rows, cache, new = signature.sizes(2), signature.sizes(3), signature.sizes(2)
    columns = [cute.sym_int(divisibility=8) for _ in "kv"]
    return PagedAttention(attention, of_new_keys, pdl), (
        signature.rows(dtype, *rows, columns[0]),
        *(signature.rows(cached, *cache, x, alignment=heads.fp8_alignment or 16) for x in columns),
        *(signature.rows(dtype, *new, x) for x in columns),
        signature.strided("int32", *signature.sizes(1)),
        signature.rows(dtype, *rows, columns[1]),
        signature.compact("fp32", cute.sym_int64()),
        *signature.scalars(PagedAttention.__call__),
        signature.stream(),
    )
