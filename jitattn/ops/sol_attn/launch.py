"""The eager call of `sol_attn`: its checks, and then the kernels or the reference."""

from __future__ import annotations

import logging
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from jitattn.core import arch
from jitattn.ops._shared import arguments
from jitattn.ops._shared.arguments import HALVES
from jitattn.ops._shared.buffers import Allocate, allocator
from jitattn.ops.combine.config import MAX_ELEMENTS
from jitattn.ops.sol_attn.config import (
    BLOCK,
    HEAD_DIM,
    HEAD_DIMS,
    MAX_SPLITS,
    MAX_TOKENS,
    PRECISIONS,
    SOL_ATTN,
    THRESHOLDS,
    Config,
)

if TYPE_CHECKING:
    from torch import Tensor


_KV_SPLITS = (*range(1, MAX_SPLITS + 1), "auto")
_RECORD_BYTES = 2 * BLOCK * HEAD_DIM + 8 * BLOCK + 128  # see kernels/sol_attn/int8/records.py


class Routing(NamedTuple):
    """What decides the route, in the order that the router and the reference take it."""

    scale: float
    tau: float
    exact_threshold: bool
    sink_start: int  # in blocks
    sink_stop: int
    dense_sink_queries: bool


def sol_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    tau: float,
    thresh_type: str,
    kv_splits: int | str,
    sink_tokens: int,
    sink_start: int | None,
    dense_sink_queries: bool,
    return_density: bool,
    precision: str,
) -> Any:
    dtype = _check_inputs(q, k, v)
    batch, tokens, heads, head_dim = q.shape
    check_thresh_type(thresh_type)
    if precision != "16bit":
        check_precision(precision)
        if head_dim != HEAD_DIM:
            precision = _without_int8(head_dim)
    if kv_splits not in _KV_SPLITS:
        raise ValueError(f'kv_splits must be from 1 to {MAX_SPLITS}, or "auto", got {kv_splits!r}')
    routing = Routing(
        head_dim**-0.5 if scale is None else arguments.real("scale", scale),
        arguments.real("tau", tau),
        thresh_type == "exact",
        *_sink_blocks(tokens, sink_tokens, sink_start),
        bool(dense_sink_queries),
    )

    kernels = None
    if q.is_cuda and q.numel():
        device, choices = q.get_device(), (dtype, thresh_type, head_dim, precision)
        if kv_splits == "auto":
            unsplit = SOL_ATTN.config_of(device, batch, tokens, heads, 1, *choices)
            kv_splits = _choose_splits(unsplit, arch.sm_count(device), batch * heads, tokens)
        num_splits = int(kv_splits)
        _, kernels = SOL_ATTN.select(device, batch, tokens, heads, num_splits, *choices)
    if kernels is None:
        from jitattn.ops.sol_attn import reference, reference_int8

        attend = reference_int8.attend if precision == "int8" else reference.attend
        out, exact_blocks = reference.sol_attn(q, k, v, *routing, attend)
        out = out.to(q.dtype)
    else:
        q, k, v = map(arguments.aligned_rows, (q, k, v))
        out, counters = _launch(kernels, q, k, v, routing, num_splits, precision == "int8")
        exact_blocks = counters[1:] if return_density else counters
    if return_density:
        return out, exact_blocks.view(batch, heads).float() / _blocks(tokens) ** 2
    return out


def check_thresh_type(thresh_type: str) -> None:
    if thresh_type not in THRESHOLDS:
        raise ValueError(f'thresh_type must be "diag" or "exact", got {thresh_type!r}')


def check_precision(precision: str, name: str = "precision") -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f'{name} must be "16bit" or "int8", got {precision!r}')


@cache  # so that it warns once
def _without_int8(head_dim: int) -> str:
    logging.getLogger("jitattn").warning(
        'sol_attn has no INT8 kernel for a head dimension of %d, so precision="int8" runs in 16 bits',
        head_dim,
    )
    return "16bit"


def _blocks(tokens: int) -> int:
    return -(-tokens // BLOCK)


def _check_inputs(q: Tensor, k: Tensor, v: Tensor) -> str:
    arguments.check_tensors(q=q, k=k, v=v)
    arguments.check_rank("q", q, "[B, T, H, D]")
    if q.shape[3] not in HEAD_DIMS:
        raise ValueError(f"q must have a head dimension of 128 or 64, got {q.shape[3]}")
    if not 0 < q.shape[1] <= MAX_TOKENS:
        raise ValueError(f"q must have 1 to {MAX_TOKENS} tokens, got {q.shape[1]}")
    dtype = arguments.check_dtype("q", q.dtype, HALVES)
    for name, tensor in (("k", k), ("v", v)):
        arguments.check_shape(name, tensor, q.shape, "[B, T, H, D]")
        arguments.check_dtype(name, tensor.dtype, (dtype,))
    return dtype


def _sink_blocks(tokens: int, sink_tokens: Any, sink_start: Any) -> tuple[int, int]:
    count = arguments.integer("sink_tokens", sink_tokens)
    start = tokens - count if sink_start is None else arguments.integer("sink_start", sink_start)
    for name, value in (
        ("sink_tokens", count),
        ("sink_start", start),
        ("sink_start + sink_tokens", start + count),
    ):
        if not 0 <= value <= tokens:
            raise ValueError(f"{name} must be from 0 to T = {tokens}, got {value}")
    return (start // BLOCK, _blocks(start + count)) if count else (0, 0)


def _choose_splits(config: Config, sm_count: int, sequences: int, tokens: int) -> int:
    """Split only to fill idle SMs, by a power of two. A sequence is one head of one batch entry."""
    room = config.query_blocks_per_sm * sm_count // (sequences * _blocks(tokens))
    most = max(1, min(room, tokens // config.min_split_tokens, MAX_SPLITS))
    return 1 << (most.bit_length() - 1)


@lru_cache(maxsize=4096)
def _router_buffers(device: int, batch: int, tokens: int, heads: int, head_dim: int, dtype: Any) -> Allocate:
    import torch

    per_block = (batch, heads, _blocks(tokens))
    return allocator(
        device,
        *(((*per_block, head_dim), kind) for kind in (torch.float32, dtype, dtype)),
        ((batch, heads, 2, head_dim), torch.float32),
        ((*per_block, 2 * _blocks(per_block[2])), torch.int32),
        ((1 + batch * heads,), torch.int64),
    )


def _launch(
    kernels: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor, routing: Routing, num_splits: int, int8: bool
) -> tuple[Tensor, Tensor]:
    """The output, and the counters: the attention kernel's own, and then each head's exact blocks."""
    import torch

    (batch, tokens, heads, _), device = q.shape, q.get_device()
    q_mean, k_mean, v_mean, moments, route, counters = _router_buffers(device, *q.shape, q.dtype)(q)
    quantised: tuple[Tensor, ...] = ()
    if int8:
        count = 2 * _blocks(tokens) + _blocks(_blocks(tokens))
        quantised = (
            q.new_empty((batch, heads, count, _RECORD_BYTES), dtype=torch.uint8),
            q.new_empty((batch, heads, 3, 2, HEAD_DIM), dtype=torch.float32),
        )
    kernels[0](*quantised, q, k, v, q_mean, k_mean, v_mean, moments, route, counters, *routing)
    del q_mean, moments  # before the output exists, so that they add nothing to the peak

    inputs = quantised or (q, k, v, k_mean, v_mean)
    first_block = routing.sink_start if routing.dense_sink_queries else 0
    settings = (*(() if int8 else (routing.scale,)), first_block, arch.sm_count(device))
    out = q.new_empty(q.shape)
    if num_splits == 1:
        kernels[1](*inputs, route, counters, out[None], None, *settings)
    else:
        partial = q.new_empty((num_splits, *q.shape), dtype=torch.float32)
        lse = partial.new_empty((num_splits + 1, heads, batch, tokens))
        kernels[1](*inputs, route, counters, partial, lse[1:], *settings)
        _combine(kernels[2], partial.flatten(1, 2), lse.flatten(2), out.flatten(0, 1))
    return out, counters


def _combine(kernel: Any, partial: Tensor, lse: Tensor, out: Tensor) -> None:
    """Merge into `out` and `lse[0]`, in as many launches as the combine's limit on elements asks for."""
    tokens, heads, head_dim = out.shape
    step = MAX_ELEMENTS // (heads * head_dim)
    pieces: Any = [(partial, lse, out)]
    if tokens > step:
        pieces = zip(partial.split(step, 1), lse.split(step, 2), out.split(step), strict=True)
    for partials, lses, merged in pieces:
        kernel(partials, lses[1:], merged, lses[0], partial.shape[0], 0, 0)
