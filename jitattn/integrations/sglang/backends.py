"""SGLang's backends for paged attention and dense MLA.

A step's metadata comes from tensor operations on the batch alone. A CUDA graph records them with the layers,
so there are no buffers to refill before a replay. Only the spans of images come from the host: they belong
to prefill, whose attention runs outside any graph.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import TreeMaskMode, VerifyMask
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_exec, get_spec
from torch import Tensor

import jitattn
from jitattn.integrations._shared.mla import attend_dense, attend_ragged
from jitattn.integrations.sglang import dcp
from jitattn.integrations.sglang.kinds import has_spans, image_layers
from jitattn.integrations.sglang.masks import for_rows, image_spans, tree_bits

_FP8, _WINDOW = torch.float8_e4m3fn, IdSpaceKind.SLIDING_WINDOW


class Metadata(NamedTuple):
    cu_seqlens_q: Tensor
    max_seqlen_q: int
    seq_lens: Tensor  # with the new tokens
    tables: list[Tensor]  # of pages, and then of the window layers' pages if they have a pool of their own


def _bounds(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def _in_chunks(step: Metadata, chunk: int, page_size: int) -> Metadata:
    """For local attention: each chunk of positions that a request's queries reach is a request of its own."""
    like, pages = step.seq_lens, chunk // page_size
    stops, cached = like[:, None], (like - step.cu_seqlens_q.diff())[:, None]
    reached = torch.arange(1 + -(-(step.max_seqlen_q - 1) // chunk), dtype=torch.int32, device=like.device)
    firsts = (cached // chunk + reached) * chunk
    keys = (stops - firsts).clamp(0, chunk)
    queries = keys - (cached - firsts).clamp(min=0)
    columns = (firsts[..., None] // page_size + torch.arange(pages, device=like.device)).flatten(1)
    tables = [x.gather(1, columns.clamp(max=x.shape[1] - 1)).view(-1, pages) for x in step.tables]
    return Metadata(_bounds(queries.flatten()), min(step.max_seqlen_q, chunk), keys.flatten(), tables)


def verifies_trees(runner: Any) -> bool:
    return not runner.is_draft_worker and (get_spec().speculative_eagle_topk or 1) > 1


class _Backend(AttentionBackend):
    needs_cpu_seq_lens = False
    forward_metadata: Metadata
    verify_mask: Any = None

    def __init__(self, runner: Any, **drafting: Any) -> None:
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids, self.page_size = runner.runner_ids, runner.page_size
        self.ranks = dcp.ranks()
        self.kv_cache_dtype = self.data_type = runner.kv_cache_dtype
        self.draft_step, self.draft_steps = map(
            drafting.get, ("speculative_step_id", "speculative_num_steps")
        )
        self.branches, self.image_layers = drafting.get("topk", 1), image_layers(runner.model_config)
        self.verifies_trees = verifies_trees(runner)
        self.one = self.req_to_token_pool.req_to_token.new_ones(1, dtype=torch.float32)
        self.draft_tokens = get_spec().speculative_num_draft_tokens
        self.window_pool = self.kv_layers.routes_to(_WINDOW)
        local = any(getattr(x, "use_irope", False) for x in runner.model.modules())
        self.chunk = local and runner.model_config.attention_chunk_size
        self.invariant = get_exec().deterministic.enable_deterministic_inference
        self.max_context_len = runner.model_config.context_len
        if self.draft_tokens and not runner.is_draft_worker:  # or SGLang fills a mask of the whole context
            requests = self.req_to_token_pool.size
            visible = self.one.new_zeros(requests * self.draft_tokens**2, dtype=torch.bool)
            self.verify_mask = VerifyMask(visible, TreeMaskMode.QLEN_ONLY, requests, self.verifies_trees)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """See the module's docstring."""

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """A step is planned after its drafts, and reads their tree where SGLang has written it."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        batch, mode, slots = forward_batch, forward_batch.forward_mode, forward_batch.out_cache_loc
        seq_lens, requests = batch.seq_lens.int(), len(batch.seq_lens)
        page_size = self.page_size * self.ranks  # under DCP, a page has a part on each rank
        firsts = self.req_to_token_pool.req_to_token[:, ::page_size][batch.req_pool_indices]
        self.spans = self.tree_mask = None
        if self.image_layers and mode in (ForwardMode.EXTEND, ForwardMode.MIXED):
            self.spans = image_spans(batch)
        elif self.verifies_trees and mode.is_target_verify():
            self.tree_mask = tree_bits(self.verify_mask.buffer, requests, self.draft_tokens)
        elif self.branches > 1:
            firsts, seq_lens = self._by_branch(firsts, seq_lens), seq_lens.repeat_interleave(self.branches)
            requests *= self.branches
        if mode.is_decode_or_idle() or mode.is_target_verify():
            tokens = self.draft_tokens if mode.is_target_verify() else 1
            query_lens = [tokens] * requests
            starts = torch.arange(0, requests * tokens + 1, tokens, dtype=torch.int32, device=seq_lens.device)
            # A speculative batch's lengths leave out the drafts.
            if mode.is_target_verify():
                seq_lens = seq_lens + tokens
            elif self.draft_step is not None:
                seq_lens, slots = seq_lens + (self.draft_step + 1), slots[self.draft_step :: self.draft_steps]
        else:
            query_lens, starts = list(map(int, batch.extend_seq_lens_cpu)), _bounds(batch.extend_seq_lens)
        self.query_lens, longest = query_lens, max(query_lens, default=0)
        if (encoded := batch.encoder_lens) is not None:  # a row has the encoder's slots, and then the text's
            self.cross_step = Metadata(starts, longest, encoded.int(), [firsts])
            columns = encoded[:, None] + torch.arange(firsts.shape[1], device=firsts.device)
            firsts = firsts.gather(1, columns.clamp(max=firsts.shape[1] - 1))
        tables, self.window_slots = [firsts // page_size], None
        if self.window_pool:
            tables.append(self.runner_ids.ids_in(_WINDOW, firsts).int() // self.page_size)
            self.window_slots = window_write_locs(self.runner_ids, self.runner_ids.ids_in(_WINDOW, slots))
        self.forward_metadata = Metadata(starts, longest, seq_lens, tables)
        if self.ranks > 1:  # a prompt's keys are attended before they are stored
            cached = seq_lens if mode.is_decode_or_idle() else seq_lens - starts.diff()
            self.share_lens, self.share_rows = dcp.share(cached), dcp.rows(slots)
        if self.chunk:
            self.local_step = _in_chunks(self.forward_metadata, self.chunk, self.page_size)

    def _by_branch(self, firsts: Tensor, seq_lens: Tensor) -> Tensor:
        """Each branch of drafts is a request. After a row's full pages, SGLang gives each its own in turn.

        It has copied the prefix's last, partial page to the first of them.
        """
        size, lengths = self.page_size, seq_lens[:, None, None]
        own_pages = (lengths % size + self.draft_steps + size - 1) // size
        branch, column = (torch.arange(n, device=firsts.device) for n in (self.branches, firsts.shape[1]))
        columns = column + (column >= lengths // size) * branch[:, None] * own_pages
        return firsts.gather(1, columns.flatten(1).clamp(max=len(column) - 1)).view(-1, len(column))

    @staticmethod
    def in_steps(runner: Any, backends: list[Any], **drafting: Any) -> DraftSteps:
        return DraftSteps(backends)

    def _pages(self, cache: Tensor) -> Tensor:
        """[pages, S, Hkv, D], from a pool's [slots, Hkv, D] or [pages, Hkv, S, D]."""
        if cache.dim() == 4:
            return cache.transpose(1, 2)
        return cache[: len(cache) - len(cache) % self.page_size].unflatten(0, (-1, self.page_size))


class PagedBackend(_Backend):
    def forward_extend(
        self, q: Tensor, k: Any, v: Any, layer: Any, batch: Any, save_kv_cache: bool = True, sinks: Any = None
    ) -> Tensor:
        if self.ranks > 1:
            return self._attend_shares(q, k, v, layer, batch, save_kv_cache, sinks)
        step, left = self.forward_metadata, layer.sliding_window_size
        if layer.is_cross_attention:
            step = self.cross_step
        elif layer.use_irope and self.chunk:
            step = self.local_step
        k_scale, v_scale = self._scales(layer)
        if save_kv_cache and k is not None:
            where = KVWriteLoc.for_layer(batch, layer, window_locs=self.window_slots)
            self.kv_layers.layer(layer.layer_id).store(layer, where, k, v, k_scale, v_scale)
        k_cache, v_cache = map(self._pages, self.kv_layers.read(layer.layer_id).kv())
        causal = layer.attn_type == AttentionType.DECODER and not layer.is_cross_attention
        spans = self.spans if has_spans(self.image_layers, layer) else None
        out = jitattn.paged_attention(
            q.reshape(-1, layer.tp_q_head_num, layer.head_dim),
            k_cache,
            v_cache,
            cu_seqlens_q=step.cu_seqlens_q,
            max_seqlen_q=step.max_seqlen_q,
            cache_seqlens=step.seq_lens,
            page_table=step.tables[self.window_pool and self.kv_layers.plays(layer.layer_id, _WINDOW)],
            softmax_scale=layer.scaling,
            causal=causal,
            window_size=(left, -1 if causal else left),
            softcap=layer.logit_cap or 0.0,
            sinks=sinks,
            spans=for_rows(spans, len(q)),
            tree_mask=for_rows(self.tree_mask, len(q)),
            k_descale=k_scale,
            v_descale=v_scale,
            batch_invariant=self.invariant,
        )
        return out.flatten(1)

    forward_decode = forward_extend

    def _scales(self, layer: Any) -> tuple[Any, Any]:
        return (layer.k_scale, layer.v_scale) if self.kv_cache_dtype == _FP8 else (None, None)

    def _attend_shares(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, batch: Any, save: bool, sinks: Any
    ) -> Tensor:
        if sinks is not None or layer.sliding_window_size >= 0 or k is None or not save:
            raise ValueError("jitattn does not support --dcp-size with sinks, a window or shared keys")
        step, scales = self.forward_metadata, self._scales(layer)
        where = KVWriteLoc(self.share_rows, physical=batch.out_cache_loc_is_physical)
        store = partial(self.kv_layers.layer(layer.layer_id).store, layer, where, k, v, *scales)
        rules = {"softmax_scale": layer.scaling, "softcap": layer.logit_cap or 0.0}
        attend: Any = partial(
            jitattn.paged_attention, cu_seqlens_q=step.cu_seqlens_q, max_seqlen_q=step.max_seqlen_q, **rules
        )
        cached = {"cache_seqlens": self.share_lens, "page_table": step.tables[0]}
        cached |= {"k_descale": scales[0], "v_descale": scales[1]}
        caches = [self._pages(x) for x in self.kv_layers.read(layer.layer_id).kv()]
        if decoding := batch.forward_mode.is_decode_or_idle():
            store()
        q = q.reshape(-1, layer.tp_q_head_num, layer.head_dim)
        out, lse = dcp.over_shares(lambda x, **more: attend(x, *caches, **cached, **more), q)
        if not decoding:
            out = dcp.with_new_keys(attend, q, k, v, (out, lse))
            store()  # last, since it scales k and v in place
        return out.flatten(1)


class DenseBackend(_Backend):
    def forward_extend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, batch: Any, save_kv_cache: bool = True, **rope: Any
    ) -> Any:
        step, heads = self.forward_metadata, layer.tp_q_head_num
        if layer.head_dim != 576:
            return self._attend_expanded(q.view(-1, heads, layer.head_dim), k, v, layer, batch)
        pool, where = self.kv_layers.layer(layer.layer_id), KVWriteLoc.for_layer(batch, layer)
        if save_kv_cache:
            (pool.store_mla if rope else pool.store)(layer, where, k, rope.get("k_rope", v))
        q = q.reshape(-1, heads, 512 if rope else 576)
        if rope:  # under DCP, the layer gives those parts apart
            q = torch.cat((q, rope["q_rope"]), dim=2)
        cache = self._pages(self.kv_layers.read(layer.layer_id).key())
        call = (q.clamp(-448, 448).to(_FP8) if cache.dtype == _FP8 else q, cache, step.tables[0])
        options = (layer.scaling, (self.one, self.one), self.invariant)  # SGLang scales no latents
        if self.ranks == 1:
            return attend_ragged(self.query_lens, *call, step.seq_lens, *options).flatten(1)
        # The layer has gathered the group's heads, and merges the ranks' results by an LSE in base 2.
        out, lse = attend_dense(*call, self.share_lens, *options)
        return out, (lse[..., 0] / math.log(2)).masked_fill(self.share_lens[:, None] == 0, -math.inf)

    forward_decode = forward_extend

    def _attend_expanded(self, q: Tensor, k: Tensor, v: Tensor, layer: Any, batch: Any) -> Any:
        """The layer has stored the latents, and gives a chunk of the prefix, all keys, or the new ones."""
        step, prefix = self.forward_metadata, bool(batch.attn_attend_prefix_cache)
        if prefix:
            chunk = batch.prefix_chunk_idx
            starts, longest = (
                batch.prefix_chunk_cu_seq_lens[chunk],
                int(batch.prefix_chunk_max_seq_lens[chunk]),
            )
        elif batch.mha_one_shot:
            starts, longest = _bounds(step.seq_lens), int(batch.seq_lens_cpu.max())
        else:
            starts, longest = step.cu_seqlens_q, step.max_seqlen_q
        call = (q, k, v, step.cu_seqlens_q, starts, step.max_seqlen_q, longest)
        out, lse = jitattn.varlen_attention(
            *call, softmax_scale=layer.scaling, causal=not prefix, return_lse=True
        )
        return (out, lse.T.contiguous()) if batch.mha_return_lse else out


class DraftSteps(AttentionBackend):
    """A draft model's backends, one for each token that it proposes in a row."""

    needs_cpu_seq_lens = False
    init_cuda_graph_state = _Backend.init_cuda_graph_state

    def __init__(self, backends: list[_Backend]) -> None:
        self.attn_backends = self.attn_backend_list = backends
        self.runner_ids = backends[0].runner_ids

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_in_graph(forward_batch)
