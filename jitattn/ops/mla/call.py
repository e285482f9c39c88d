"""The arguments of the three MLA operators, under FlashMLA's names."""

from typing import NamedTuple

from torch import Tensor

from jitattn.ops._shared.fields import Rows, Written, WrittenRows


class Decode(NamedTuple):
    q: Rows
    k_cache: Rows
    block_table: Tensor
    cache_seqlens: Tensor
    softmax_scale: float | None
    causal: bool
    descale_q: Tensor | None
    descale_k: Tensor | None
    batch_invariant: bool
    out: WrittenRows | None
    lse: Written | None = None


class SparseDecode(NamedTuple):
    q: Rows
    k_cache: Rows
    indices: Tensor
    topk_length: Tensor | None
    extra_k_cache: Rows | None
    extra_indices_in_kvcache: Tensor | None
    extra_topk_length: Tensor | None
    kv_format: str | None
    interleaved: bool  # whether V4.1's scales follow each token
    softmax_scale: float | None
    attn_sink: Tensor | None
    batch_invariant: bool
    out: WrittenRows | None
    lse: Written | None = None

    def pools(self) -> list[tuple[Tensor, Tensor, Tensor | None]]:
        """The cache, indices and lengths of the main pool, and of the extra one if there is one."""
        main = (self.k_cache, self.indices, self.topk_length)
        if self.extra_k_cache is None or self.extra_indices_in_kvcache is None:
            return [main]
        return [main, (self.extra_k_cache, self.extra_indices_in_kvcache, self.extra_topk_length)]


class SparsePrefill(NamedTuple):
    q: Rows
    kv: Rows
    indices: Tensor
    sm_scale: float
    attn_sink: Tensor | None
    topk_length: Tensor | None
    batch_invariant: bool
    out: WrittenRows | None
    max_logits: Written | None = None
    lse: Written | None = None
