"""An engine's metadata for one step, in the terms of a `Call`.

Nothing is kept between layers: a CUDA graph must redo whatever is computed here. Each torch op is a launch
in every layer, so a mask that is off computes nothing.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jitattn.ops._shared import arguments
from jitattn.ops.paged_attention.call import UNBOUNDED


def field(metadata: Any, name: str) -> Any:
    value = getattr(metadata, name, None)
    if value is None:
        raise ValueError(f"the step's metadata has no {name}")
    return value


def flag(metadata: Any, name: str) -> bool:
    """A switch that the metadata need not have."""
    return bool(getattr(metadata, name, False))


def is_distinct(metadata: Any, k_cache: Tensor) -> bool:
    """The cache's own shape decides, and metadata that says otherwise is a mistake."""
    distinct = k_cache.dim() == 5
    actual = {
        "kv_cache_layout": "distinct" if distinct else "unified",
        "page_size": k_cache.shape[3 if distinct else 1],
    }
    for name, value in actual.items():
        stated = getattr(metadata, name, None)
        if stated is not None and stated != value:
            raise ValueError(f"{name} is {stated!r}, but k_cache {list(k_cache.shape)} has {value!r}")
    return distinct


class _Tensors:
    """Reads the metadata's int32 tensors, which must be on q's device and have a row for each request."""

    def __init__(self, metadata: Any, q: Tensor) -> None:
        self.metadata, self.q = metadata, q
        self.starts = self._checked("cu_seqlens_q", "[R + 1]")
        if not self.starts.shape[0]:
            raise ValueError("cu_seqlens_q must have shape [R + 1], got [0]")

    def _checked(self, name: str, axes: str) -> Tensor:
        tensor = field(self.metadata, name)
        arguments.check_tensors(**{"q": self.q, name: tensor})
        if tensor.dtype != torch.int32:
            raise TypeError(f"{name} must have dtype int32, got {tensor.dtype}")
        arguments.check_rank(name, tensor, axes)
        return tensor

    def read(self, name: str, axes: str = "[R]") -> Tensor:
        tensor = self._checked(name, axes)
        arguments.check_shape(name, tensor, (self.starts.shape[0] - 1, *tensor.shape[1:]), axes)
        return tensor


def _most_rows(tensors: _Tensors) -> Any:
    """Dynamo would make the field a constant, and compile again whenever it changes, so sizes stand in."""
    if not torch.compiler.is_compiling():
        return field(tensors.metadata, "max_seqlen_q")
    rows, requests = tensors.q.shape[0], torch.sym_max(tensors.starts.shape[0] - 1, 1)
    return rows - (requests - 1) * torch.sym_min(rows // requests, 1)  # a row for each other, if they suffice


def attention_options(metadata: Any, q: Tensor, has_cache: bool, window: int) -> dict[str, Any]:
    """The fields of the step's `Call` that come from the metadata."""
    tensors = _Tensors(metadata, q)
    options: dict[str, Any] = {
        "cu_seqlens_q": tensors.starts,
        "max_seqlen_q": _most_rows(tensors),
        "seqused_q": tensors.read("valid_slices") - tensors.starts[:-1],
        "window_size": (window - 1, -1),
    }
    if has_cache:
        options["cache_seqlens"] = tensors.read("context_lens")
        options["page_table"] = tensors.read("page_tables", "[R, pages]")
        options["masks_pages"] = True
        if flag(metadata, "mask_prefix_hole"):
            options["hole_starts"] = tensors.read("prefix_lens")
            options["hole_stops"] = tensors.read("padded_prefix_lens")
    if not flag(metadata, "fdv2_cache_only"):
        options.update(_causal_options(tensors, options.get("cache_seqlens")))
    elif window and "hole_starts" in options:
        raise ValueError("fdv2_cache_only cannot be served with both mask_prefix_hole and a sliding_window")
    return options


def _causal_options(tensors: _Tensors, cached: Tensor | None) -> dict[str, Any]:
    """The mask over the new tokens."""
    metadata, block = tensors.metadata, UNBOUNDED  # in a block of that size, every token sees every other
    if blocks := field(metadata, "is_block_causal"):
        block = arguments.bounded("block_size", field(metadata, "block_size"), 1, UNBOUNDED)
    options: dict[str, Any] = {"causal": True, "causal_block_size": block}
    if flag(metadata, "prefix_causal"):
        options["token_causal"] = (tensors.read("status_table") == 0).int()
    elif not blocks:
        return {}
    elif field(metadata, "is_prefix_full"):
        # Prompts are counted from the step's first token. One that ends below 0 has no effect.
        decoding = tensors.read("status_table") != 0
        first = torch.add(
            torch.zeros_like(tensors.starts[1:]) if cached is None else cached, decoding, alpha=-UNBOUNDED
        )
        options["prefix_lens"] = first + tensors.read("prefix_lens")
        if getattr(metadata, "padded_prefix_lens", None) is not None:
            options["padded_prefix_lens"] = first + tensors.read("padded_prefix_lens")
    return options


def hidden_new_keys(options: dict[str, Any], tokens: int, page_size: int) -> dict[str, Any]:
    """For a window over the cached keys alone, which is still measured from positions c + i.

    Without new keys, a call's queries are the last cached positions. So each context grows by its live
    tokens, and those are hidden.
    """
    cached, table = options["cache_seqlens"], options["page_table"]
    # A context that overruns its row of the table must overrun the padded one too.
    grown = (cached + options["seqused_q"]).masked_fill(cached > table.shape[1] * page_size, 2**31 - 1)
    table = F.pad(table, (0, (tokens + page_size - 1) // page_size), value=-1)
    return {"cache_seqlens": grown, "page_table": table, "hole_starts": cached, "hole_stops": grown}
