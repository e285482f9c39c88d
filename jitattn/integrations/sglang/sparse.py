"""Sparse MLA in SGLang: the engine's own backend keeps the indexer's metadata, and jitattn attends."""

from __future__ import annotations

from typing import Any

from sglang.srt.layers.attention import dsa_backend
from sglang.srt.runtime_context import get_exec
from torch import Tensor

import jitattn
from jitattn.integrations._shared.mla import attend_sparse, in_order


class SparseBackend(dsa_backend.DeepseekSparseAttnBackend):
    def __init__(self, runner: Any, **drafting: Any) -> None:
        super().__init__(runner, **drafting)
        self.invariant = get_exec().deterministic.enable_deterministic_inference
        if self.invariant:  # the indexer then gives positions and not slots, and no prompt is expanded
            self.use_fused_topk = self.supports_mha_one_shot = False

    def forward_extend(self, *call: Any, topk_indices: Any = None, **options: Any) -> Any:
        return super().forward_extend(*call, topk_indices=self._ordered(topk_indices), **options)

    def forward_decode(self, *call: Any, topk_indices: Any = None, **options: Any) -> Any:
        return super().forward_decode(*call, topk_indices=self._ordered(topk_indices), **options)

    def _ordered(self, chosen: Any) -> Any:
        return in_order(chosen) if self.invariant else chosen

    def _forward_flashmla_sparse(
        self, q_all: Tensor, kv_cache: Tensor, page_table_1: Tensor, **call: Any
    ) -> Any:
        # With padded queries there are too few lengths. They only save work: unused indices are -1.
        lengths = self.forward_metadata.dsa_cache_seqlens_int32
        lengths, sink = lengths if len(lengths) == len(q_all) else None, call.get("attn_sink")
        return attend_sparse(
            q_all, kv_cache[:, 0], page_table_1, lengths, call["sm_scale"], sink, invariant=self.invariant
        )[0]

    _forward_flashmla_kv = _forward_flashmla_sparse

    def _forward_standard_mha(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, metadata: Any, **_: Any
    ) -> Any:
        starts = metadata.cu_seqlens_q, metadata.cu_seqlens_k
        call = (q.view(len(q), *k.shape[1:]), k, v, *starts, metadata.max_seq_len_q, metadata.max_seq_len_k)
        return jitattn.varlen_attention(*call, softmax_scale=layer.scaling, causal=True)

    def _compute_flashmla_metadata(
        self, cache_seqlens: Tensor, seq_len_q: int, num_heads_q: Any = None
    ) -> Any:
        """FlashMLA's schedule, in the shapes that SGLang copies between its buffers. No kernel reads it."""
        schedule = cache_seqlens.new_empty(1, 8)
        return dsa_backend.DSAFlashMLAMetadata(schedule, schedule.new_empty(len(cache_seqlens) + 1))

    @staticmethod
    def in_steps(runner: Any, backends: list[Any], **drafting: Any) -> Any:
        steps = dsa_backend.DeepseekSparseAttnMultiStepBackend(runner, **drafting)
        steps.attn_backends = backends
        return steps
