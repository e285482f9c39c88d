"""The attention layer of a serving engine: it stores a step's keys and values, and then attends."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from jitattn.ops._shared import arguments
from jitattn.ops.paged_attention import engine
from jitattn.ops.paged_attention.api import attend
from jitattn.ops.paged_attention.call import Call
from jitattn.ops.store_kv_cache.api import store_kv_cache
from jitattn.ops.store_kv_cache.checks import check_distinct_shapes

__all__ = ["Attention", "use_metadata"]

_KERNEL_IMPLS = ("cute", "triton", "triton_grouped")  # the last two are what Diffulex's models pass
_step = threading.local()


@contextmanager
def use_metadata(metadata: Any) -> Iterator[None]:
    """Give one step's metadata to every `Attention` that this thread calls inside the block."""
    outer = getattr(_step, "metadata", None)
    _step.metadata = metadata
    try:
        yield
    finally:
        _step.metadata = outer


class Attention(torch.nn.Module):
    """Block-causal attention over a paged cache and the step's own tokens.

    `k_cache` and `v_cache` start empty, for the engine to assign. The step's metadata is any object with
    the fields that docs/paged-attention.md lists. It comes from `fetch_metadata()` if that is given, or
    else from `use_metadata`. `attn_impl="naive"` is for debugging: dense attention over all the tokens,
    with an optional additive mask, that knows no cache, requests or metadata. With a `sliding_window`
    of W, a query sees no key that lies W or more positions before it.
    """

    sliding_window = 0  # for a layer that was pickled without one

    def __init__(
        self,
        num_heads: int,
        head_dim: int,
        scale: float,
        num_kv_heads: int,
        attn_impl: str = "cute",
        sliding_window: int | None = None,
        *,
        fetch_metadata: Callable[[], Any] | None = None,
    ) -> None:
        super().__init__()
        self.num_heads = arguments.at_least("num_heads", num_heads, 1)
        self.head_dim = arguments.at_least("head_dim", head_dim, 1)
        self.scale = arguments.real("scale", scale)
        self.num_kv_heads = arguments.at_least("num_kv_heads", num_kv_heads, 1)
        if num_heads % num_kv_heads:
            raise ValueError(f"num_heads={num_heads} is not a multiple of num_kv_heads={num_kv_heads}")
        if attn_impl not in (*_KERNEL_IMPLS, "naive"):
            raise ValueError(f"attn_impl must be one of {[*_KERNEL_IMPLS, 'naive']}, got {attn_impl!r}")
        window = 0 if sliding_window is None else sliding_window
        self.sliding_window = arguments.at_least("sliding_window", window, 0)
        self.attn_impl, self.fetch_metadata = attn_impl, fetch_metadata
        self.k_cache = self.v_cache = torch.empty(0)

    def extra_repr(self) -> str:
        names: tuple[str, ...] = ("num_heads", "head_dim", "scale", "num_kv_heads", "attn_impl")
        names += ("sliding_window",) * bool(self.sliding_window)
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """[T, Hq * D] from q [T, Hq, D] and k, v [T, Hkv, D], whose heads may also be flattened."""
        arguments.check_tensors(q=q, k=k, v=v)
        arguments.check_rank("q", q, "[T, Hq, D]" if q.dim() > 2 else "[T, Hq * D]")
        q = self._with_heads("q", q, q, self.num_heads)
        k, v = self._with_heads("k", k, q, self.num_kv_heads), self._with_heads("v", v, q, self.num_kv_heads)
        if self.attn_impl == "naive":
            return _dense(q, k, v, mask, self.scale, self.sliding_window).flatten(1)
        if mask is not None:
            raise ValueError("mask needs attn_impl='naive'; the kernels take their mask from the metadata")
        if not q.shape[0]:
            return q.new_empty((0, self.num_heads * self.head_dim))

        metadata = self.fetch_metadata() if self.fetch_metadata else getattr(_step, "metadata", None)
        if metadata is None:
            raise RuntimeError(
                "there is no metadata for this step: call the layer inside jitattn.nn.use_metadata(...), "
                "or have its fetch_metadata return some"
            )
        has_cache = self._check_caches(q)
        options = engine.attention_options(metadata, q, has_cache, self.sliding_window)
        k_cache = v_cache = None
        if has_cache:
            k_cache, v_cache = self.k_cache, self.v_cache
            distinct = engine.is_distinct(metadata, k_cache)
            if engine.field(metadata, "need_kv_cache_store"):
                slots = engine.field(metadata, "slot_mapping")
                if not distinct and isinstance(slots, Tensor) and slots.dim() == 1:
                    slots = slots[-q.shape[0] :]
                store_kv_cache(k, v, k_cache, v_cache, slots)
            if distinct:
                k_cache, v_cache, options["page_table"] = _unified(k_cache, v_cache, options["page_table"])
        options |= {"k_new": k, "v_new": v, "softmax_scale": self.scale}
        if engine.flag(metadata, "fdv2_cache_only"):
            if k_cache is None:
                return q.new_zeros((q.shape[0], self.num_heads * self.head_dim))
            if self.sliding_window:
                options |= engine.hidden_new_keys(options, q.shape[0], k_cache.shape[1])
            options |= {"k_new": None, "v_new": None}
        return attend(Call(q, k_cache, v_cache, **options)).flatten(1)

    def _with_heads(self, name: str, x: Tensor, q: Tensor, heads: int) -> Tensor:
        if x.dtype != q.dtype:
            raise TypeError(f"{name} must have q's dtype {q.dtype}, got {x.dtype}")
        if x.dim() == 2:
            arguments.check_shape(name, x, (q.shape[0], heads * self.head_dim), "[T, heads * D]")
            return x.unflatten(1, (heads, self.head_dim))
        arguments.check_shape(name, x, (q.shape[0], heads, self.head_dim), "[T, heads, D]")
        return x

    def _check_caches(self, q: Tensor) -> bool:
        """Whether there is a cache. The operators check a unified one, but may never see a distinct one."""
        k_cache, v_cache = self.k_cache, self.v_cache
        if not k_cache.numel() and not v_cache.numel():
            return False
        if k_cache.dim() not in (4, 5):
            raise ValueError(
                "k_cache must have shape [pages, S, Hkv, D] or [pages, Hkv, D/x, S, x], "
                f"got {list(k_cache.shape)}"
            )
        if k_cache.dim() == 5:
            arguments.check_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
            check_distinct_shapes(k_cache, v_cache, self.num_kv_heads, self.head_dim)
        return True


def _unified(k_cache: Tensor, v_cache: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Unified copies of distinct caches, and their table: the listed pages, or all if those are fewer."""
    k_cache, v_cache = k_cache.movedim(3, 1), v_cache.movedim(3, 1)
    if table.numel() < k_cache.shape[0]:
        listed = table.clamp(0, k_cache.shape[0] - 1)
        k_cache, v_cache = (x.index_select(0, listed.flatten()) for x in (k_cache, v_cache))
        copies = torch.arange(table.numel(), dtype=torch.int32, device=table.device).view(table.shape)
        table = copies.masked_fill_(listed != table, -1)
    return k_cache.contiguous().flatten(3), v_cache.contiguous(), table


def _dense(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, window: int) -> Tensor:
    k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.float(), k)[None] * scale
    if window:
        too_old = torch.ones_like(scores[0, 0], dtype=torch.bool).tril(-window)
        scores = scores.masked_fill(too_old, -torch.inf)
    if mask is not None:
        arguments.check_tensors(q=q, mask=mask)
        if not mask.is_floating_point():
            raise TypeError(f"mask is added to the scores, so it must be floating-point, got {mask.dtype}")
        sizes = zip(mask.shape[::-1], scores.shape[::-1], strict=False)
        if mask.dim() > 4 or any(size not in (1, full) for size, full in sizes):
            raise ValueError(
                f"mask must broadcast to [1, Hq, T, T] = {list(scores.shape)}, got {list(mask.shape)}"
            )
        scores = scores + mask.float()
    return torch.einsum("hij,jhd->ihd", scores[0].softmax(-1), v).to(q.dtype)
