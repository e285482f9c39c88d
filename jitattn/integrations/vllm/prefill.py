"""MLA's prefill in vLLM: latents are expanded to keys and values, a chunk of the context at a time."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.model_executor.layers.attention.mla_attention import _get_kv_b_proj_input_dtype, reorg_kvcache
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

import jitattn
from jitattn.integrations.vllm.common import Backend, refuse
from jitattn.ops.mla.api import dequantize_k_cache


class PrefillBackend(MLAPrefillBackend):
    get_name = staticmethod(lambda: "JITATTN")
    supports_compute_capability = staticmethod(Backend.supports_compute_capability)

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Any = None,
        output_scale: Any = None,
    ) -> Any:
        refuse(quantised_output=output_scale is not None)
        starts, longest = self._prefill_metadata.query_start_loc, int(self._prefill_metadata.max_query_len)
        options = {"softmax_scale": self.scale, "causal": True, "out": out, "return_lse": return_softmax_lse}
        return jitattn.varlen_attention(q, k, v, starts, starts, longest, longest, **options)

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Any = None) -> Any:
        call = (q, k, v, chunk.query_start_loc, chunk.cu_seq_lens, chunk.max_query_len, chunk.max_seq_len)
        return jitattn.varlen_attention(*call, softmax_scale=self.scale, out=out, return_lse=True)


class ExpandingPrefill:
    """What the dense and the sparse impl share, ahead of their vLLM base classes."""

    supports_pcp = False
    supports_dcp = can_return_lse_for_decode = True

    def __init__(self, **layer: Any) -> None:
        refuse(sliding_window=layer["sliding_window"])
        super().__init__(**layer)
        self._use_flashinfer_concat_mla_k = False  # FlashInfer may compile it during a request
        # The layer chooses its prefill backend next, so one flag selects jitattn for both phases.
        attention = get_current_vllm_config().attention_config
        attention.mla_prefill_backend = attention.mla_prefill_backend or MLAPrefillBackendEnum["JITATTN"]

    def forward_mha(
        self: Any,
        q: Tensor,
        kv_c: Tensor,
        k_pe: Tensor,
        cache: Tensor,
        batch: Any,
        k_scale: Tensor,
        **into: Any,
    ) -> None:
        backend, context = batch.prefill.prefill_backend, batch.prefill.chunked_context
        if not isinstance(backend, PrefillBackend):
            return super().forward_mha(q, kv_c, k_pe, cache, batch, k_scale, **into)  # type: ignore[misc]
        out, (k, v) = into["output"].view(len(q), self.num_heads, -1), self._expand(kv_c, k_pe)
        _, lse = backend.run_prefill_new_tokens(q, k, v, True, out, into.get("output_scale"))
        for chunk in context.chunks if context else ():
            rows, table = chunk.token_slice, batch.prefill.block_table[chunk.request_slice]
            kv_c, k_pe = self._context(cache, table, chunk, k_scale)
            k, v = self._expand(kv_c.to(_get_kv_b_proj_input_dtype(self.kv_b_proj, False) or q.dtype), k_pe)
            part, part_lse = backend.run_prefill_context_chunk(chunk, q[rows], k, v)
            both = torch.stack((out[rows], part)), torch.stack((lse[:, rows], part_lse))
            lse[:, rows] = jitattn.combine_splits(*both, out=out[rows])[1]

    def _expand(self: Any, kv_c: Tensor, k_pe: Tensor) -> tuple[Tensor, Tensor]:
        both = self.kv_b_proj(kv_c)[0].view(len(kv_c), self.num_heads, -1)
        k_nope, v = both.split([self.qk_nope_head_dim, self.v_head_dim], dim=2)
        return self._concat_k_nope_k_pe(k_nope, k_pe), v

    def _context(self: Any, cache: Tensor, table: Tensor, chunk: Any, k_scale: Tensor) -> Any:
        """A chunk's latents and their RoPE parts. Under DCP, each rank has a share of them."""
        gather = partial(self._gather, cache, table, chunk.starts, k_scale)
        if chunk.local_starts is None:
            latents = gather(chunk.token_to_seq, chunk.cu_seq_lens)
            return latents[:, :512], latents[:, None, 512:]
        share = gather(chunk.padded_local_token_to_seq, chunk.padded_local_cu_seq_lens)
        latents = get_dcp_group().all_gather(share, dim=0)
        layout = chunk.padded_local_seq_lens, chunk.local_context_lens_allranks, chunk.local_starts
        sizes = chunk.num_context_tokens, chunk.max_seq_len, len(share)
        return reorg_kvcache(latents[:, :512], latents[:, None, 512:], *layout, *sizes)

    def _gather(
        self: Any,
        cache: Tensor,
        table: Tensor,
        firsts: Tensor,
        k_scale: Tensor,
        requests: Tensor,
        bounds: Tensor,
    ) -> Tensor:
        """From a cache [blocks, S, width], a run of each request's latents. `requests` has each token's."""
        size = cache.shape[1]
        positions = torch.arange(len(requests), device=cache.device) + (firsts - bounds[:-1])[requests]
        at = table[requests, positions // size], positions % size
        if cache.element_size() == 2:
            return cache[at]
        codes = cache.view(torch.uint8)[at]
        if self.kv_cache_dtype.endswith("_ds_mla"):
            return dequantize_k_cache(codes[:, None, None])[:, 0, 0]
        return codes.view(torch.float8_e4m3fn).float() * k_scale
