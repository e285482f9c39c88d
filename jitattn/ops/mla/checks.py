"""The checks of a call's arguments, and the outputs that it has."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from jitattn.ops._shared import arguments, torch_private
from jitattn.ops._shared.plans import Outputs
from jitattn.ops.mla import formats
from jitattn.ops.mla.call import Decode, SparseDecode, SparsePrefill
from jitattn.ops.mla.config import DENSE_DTYPES, HEAD_DIMS, PAGE_SIZES, VALUE_DIM

_BYTES = ("fp8", "uint8", "int8")
_POOL_NAMES = (
    ("k_cache", "indices", "topk_length"),
    ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"),
)


def _out_dtype(q: Tensor) -> torch.dtype:
    return torch.float16 if q.dtype == torch.float16 else torch.bfloat16


def decode_outputs(call: Decode | SparseDecode) -> Outputs:
    _check_ranks(call)
    batch, tokens, heads, _ = call.q.shape
    return {
        "out": ((batch, tokens, heads, VALUE_DIM), _out_dtype(call.q)),
        "lse": ((batch, heads, tokens), torch.float32),
    }


def prefill_outputs(call: SparsePrefill) -> Outputs:
    arguments.check_rank("q", call.q, "[s_q, h_q, d]")
    tokens, heads, _ = call.q.shape
    per_row = ((tokens, heads), torch.float32)
    return {"out": ((tokens, heads, VALUE_DIM), torch.bfloat16), "max_logits": per_row, "lse": per_row}


def decode(call: Decode) -> Decode:
    q, k_cache, table = call.q, call.k_cache, call.block_table
    _check_ranks(call)
    arguments.check_tensors(q=q, block_table=table, cache_seqlens=call.cache_seqlens)
    (batch, _, heads, _), (_, page_size, kv_heads, _) = q.shape, k_cache.shape
    dtype = arguments.check_dtype("q", q.dtype, DENSE_DTYPES)
    if page_size not in PAGE_SIZES:
        raise ValueError(f"k_cache's pages must hold 16, 32, 64 or 128 tokens, got {page_size}")
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"q's {heads} heads are not a multiple of k_cache's {kv_heads}")
    _check_last_size("q", q, (576,))
    _check_last_size("k_cache", k_cache, (576,))
    arguments.check_dtype("k_cache", k_cache.dtype, (dtype,))
    arguments.check_aligned_rows("k_cache", k_cache)
    arguments.check_dtype("block_table", table.dtype, ("int32",))
    arguments.check_rank("block_table", table, "[b, pages]")
    arguments.check_shape("block_table", table, (batch, table.shape[1]), "[b, pages]")
    arguments.check_vector("cache_seqlens", call.cache_seqlens, q, "int32", batch, "b")
    _check_out(call.out, q)
    call = call._replace(
        softmax_scale=_scale(call), causal=bool(call.causal), batch_invariant=bool(call.batch_invariant)
    )
    if dtype != "fp8":
        return call._replace(descale_q=None, descale_k=None)
    _check_descale("descale_q", call.descale_q, q)
    _check_descale("descale_k", call.descale_k, q)
    return call


def is_narrow(table: Tensor) -> bool:
    """Whether it is a view of a table with longer rows."""
    return table.stride(0) > table.shape[1] * table.stride(1) > 0


def row_entries(table: Tensor) -> int:
    """How many pages a request may have. A narrow view's rows go on to the next, or to its storage's end."""
    (rows, columns), (row_step, entry_step) = table.shape, table.stride()
    if not is_narrow(table):
        return columns
    size = table.untyped_storage().nbytes() // 4
    room = size - table.storage_offset() - (rows - 1) * row_step
    whole = torch_private.viewed(table)
    if whole is not None and whole.dim() > 1 and (columns - 1) * entry_step < whole.stride(-2) < row_step:
        row_step = whole.stride(-2)  # the view skips rows, which are other requests'
    if not size % row_step and room % row_step > (columns - 1) * entry_step:
        room %= row_step  # the view starts at a later column of a buffer of whole rows
    entries = -(-(row_step if row_step < room else room) // entry_step)  # `min` is slow for a decode step
    return entries if entries < 2**31 else 2**31 - 1


def sparse_decode(call: SparseDecode) -> SparseDecode:
    q = call.q
    _check_ranks(call)
    _check_queries(q, call.attn_sink)
    batch, tokens, _, head_dim = q.shape
    extras = (call.extra_k_cache, call.extra_indices_in_kvcache, call.extra_topk_length)
    if len(call.pools()) == 1 and any(x is not None for x in extras):
        raise ValueError(
            "extra_k_cache and extra_indices_in_kvcache come together; extra_topk_length needs both"
        )
    allowed, found = _main_formats(call.kv_format, head_dim), []
    for names, (cache, indices, lengths) in zip(_POOL_NAMES, call.pools(), strict=False):
        arguments.check_tensors(q=q, **{names[0]: cache, names[1]: indices})
        found.append(check_cache(names[0], cache, allowed))
        allowed = found + [formats.FORMATS["V41_FP4"]] * (found[0].name == "V41")
        _check_indices(names[1], indices, (batch, tokens), "[b, s_q, topk]")
        arguments.check_vector(names[2], lengths, q, "int32", batch, "b")
    _check_out(call.out, q)
    return call._replace(
        kv_format=found[0].name, softmax_scale=_scale(call), batch_invariant=bool(call.batch_invariant)
    )


def sparse_prefill(call: SparsePrefill) -> SparsePrefill:
    q, kv = call.q, call.kv
    arguments.check_tensors(q=q, kv=kv, indices=call.indices)
    arguments.check_rank("q", q, "[s_q, h_q, d]")
    _check_queries(q, call.attn_sink)
    tokens, _, head_dim = q.shape
    arguments.check_dtype("kv", kv.dtype, ("bf16",))
    if kv.shape[1:] != (1, head_dim) or not len(kv):
        raise ValueError(f"kv must have shape [s_kv > 0, 1, {head_dim}], got {list(kv.shape)}")
    _check_indices("indices", call.indices, (tokens, 1), "[s_q, 1, topk]")
    arguments.check_vector("topk_length", call.topk_length, q, "int32", tokens, "s_q")
    _check_out(call.out, q)
    return call._replace(
        sm_scale=arguments.real("sm_scale", call.sm_scale), batch_invariant=bool(call.batch_invariant)
    )


def named_format(kv_format: object) -> formats.Format:
    if not isinstance(kv_format, str) or kv_format not in formats.FORMATS:
        raise ValueError(f"kv_format must be one of {', '.join(formats.FORMATS)}, got {kv_format!r}")
    return formats.FORMATS[kv_format]


def format_of(cache: Tensor, kv_format: str | None) -> str:
    """Of a checked cache. The name decides only between formats of one size."""
    size = cache.shape[3]
    name = (
        kv_format if kv_format and formats.FORMATS[kv_format].token_bytes == size else formats.of_size(size)
    )
    assert name is not None
    return name


def _main_formats(kv_format: str | None, head_dim: int) -> list[formats.Format]:
    if kv_format is None:
        return [x for x in formats.FORMATS.values() if x.head_dim == head_dim and x.name != "V41_FP4"]
    named = named_format(kv_format)
    if named.head_dim != head_dim:
        raise ValueError(f"kv_format {kv_format!r} has d = {named.head_dim}, and q has {head_dim}")
    if kv_format == "V41_FP4":
        raise ValueError("kv_format names k_cache's format, and only extra_k_cache can be V41_FP4")
    return [named]


def check_cache(name: str, cache: Tensor, allowed: Collection[formats.Format]) -> formats.Format:
    """The first of the allowed formats that has the cache's size."""
    arguments.check_dtype(name, cache.dtype, _BYTES)
    arguments.check_rank(name, cache, "[pages, page size, 1, bytes]")
    found = next((x for x in allowed if x.token_bytes == cache.shape[3]), None)
    if found is None:
        sizes = " or ".join(f"{x.token_bytes} ({x.name})" for x in allowed)
        raise ValueError(f"{name} must have {sizes} bytes a token, got {cache.shape[3]}")
    pages, page_size, kv_heads, size = cache.shape
    if kv_heads != 1 or not 0 < pages * page_size < 2**31:
        raise ValueError(f"{name} must have one KV head and 1 to 2**31 - 1 tokens, got {list(cache.shape)}")
    page_step, step, _, byte_step = cache.stride()
    alignment = found.alignment
    if byte_step != 1 or (page_size > 1 and step != size) or (cache.data_ptr() | page_step) % alignment:
        raise ValueError(
            f"{name} must have contiguous pages that start on {alignment}-byte boundaries, "
            f"got strides {list(cache.stride())}"
        )
    return found


def _check_indices(name: str, indices: Tensor, leading: tuple[int, ...], axes: str) -> None:
    arguments.check_dtype(name, indices.dtype, ("int32",))
    if indices.shape[:-1] != leading or not indices.shape[-1]:
        raise ValueError(
            f"{name} must have shape {axes} = {[*leading, 'topk > 0']}, got {list(indices.shape)}"
        )


def _check_queries(q: Tensor, sink: Tensor | None) -> None:
    arguments.check_dtype("q", q.dtype, ("bf16",))
    _check_last_size("q", q, HEAD_DIMS)
    arguments.check_vector("attn_sink", sink, q, "fp32", q.shape[-2], "h_q")


def check_value_dim(name: str, value: Any) -> None:
    if value != VALUE_DIM:
        raise ValueError(f"{name} must be {VALUE_DIM}, got {value!r}")


def _check_last_size(name: str, tensor: Tensor, sizes: tuple[int, ...]) -> None:
    if tensor.shape[-1] not in sizes:
        raise ValueError(f"{name}'s last size must be {' or '.join(map(str, sizes))}, got {tensor.shape[-1]}")


def _check_ranks(call: Decode | SparseDecode) -> None:
    arguments.check_tensors(q=call.q, k_cache=call.k_cache)
    arguments.check_rank("q", call.q, "[b, s_q, h_q, d]")
    arguments.check_rank("k_cache", call.k_cache, "[pages, page size, h_kv, d]")


def _scale(call: Decode | SparseDecode) -> float:
    scale = call.softmax_scale
    return call.q.shape[3] ** -0.5 if scale is None else arguments.real("softmax_scale", scale)


def _check_descale(name: str, descale: Tensor | None, q: Tensor) -> None:
    if descale is None:
        raise ValueError(f"{name} is required with an FP8 q")
    arguments.check_beside(name, descale, q)
    arguments.check_dtype(name, descale.dtype, ("fp32",))
    if descale.numel() != 1 and descale.shape != q.shape[:1]:
        raise ValueError(f"{name} must have shape [1] or [b] = [{len(q)}], got {list(descale.shape)}")


def _check_out(out: Tensor | None, q: Tensor) -> None:
    if out is not None:
        arguments.check_beside("out", out, q)
        if out.dtype != _out_dtype(q):
            raise TypeError(f"out must have dtype {_out_dtype(q)}, got {out.dtype}")
        arguments.check_shape("out", out, (*q.shape[:-1], VALUE_DIM), f"[..., h_q, {VALUE_DIM}]")
