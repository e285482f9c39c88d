"""The checks of a call's arguments, and the outputs that it has."""

import logging
from functools import cache

import torch
from torch import Tensor

from jitattn.ops._shared import arguments
from jitattn.ops._shared.arguments import HALVES
from jitattn.ops._shared.plans import Outputs
from jitattn.ops.sol_attn.call import Call
from jitattn.ops.sol_attn.config import HEAD_DIM, HEAD_DIMS, MAX_SPLITS, MAX_TOKENS, PRECISIONS, THRESHOLDS


def outputs(call: Call) -> Outputs:
    q = call.q
    arguments.check_rank("q", q, "[B, T, H, D]")
    out: Outputs = {"out": (q.shape, q.dtype)}
    return {**out, "density": ((q.shape[0], q.shape[2]), torch.float32)} if call.return_density else out


def checked(call: Call) -> Call:
    """The call with plain numbers, its defaults filled in, and the precision that it will run in."""
    q = call.q
    arguments.check_tensors(q=q, k=call.k, v=call.v)
    arguments.check_rank("q", q, "[B, T, H, D]")
    _, queries, heads, head_dim = q.shape
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"q must have a head dimension of 128 or 64, got {head_dim}")
    if not 0 < queries <= MAX_TOKENS:
        raise ValueError(f"q must have 1 to {MAX_TOKENS} tokens, got {queries}")
    _check_keys_and_values(q, call.k, call.v)
    batch, tokens, kv_heads, _ = call.k.shape
    if call.head_tau is not None:
        shared = call.head_tau.shape == (1,)
        arguments.check_vector("tau", call.head_tau, q, "fp32", 1 if shared else heads, "H")
    if call.order is not None:
        arguments.check_beside("order", call.order, q)
        arguments.check_dtype("order", call.order.dtype, ("int32",))
        arguments.check_shape("order", call.order, (batch, kv_heads, tokens), "[B, KV heads, keys]")
    check_thresh_type(call.thresh_type)
    check_precision(call.precision)
    if call.kv_splits not in range(1, MAX_SPLITS + 1):
        raise ValueError(f'kv_splits must be from 1 to {MAX_SPLITS}, or "auto", got {call.kv_splits!r}')
    count = arguments.integer("sink_tokens", call.sink_tokens)
    start = tokens - count if call.sink_start is None else arguments.integer("sink_start", call.sink_start)
    for name, value in {
        "sink_tokens": count,
        "sink_start": start,
        "sink_start + sink_tokens": start + count,
    }.items():
        if not 0 <= value <= tokens:
            raise ValueError(f"{name} must be from 0 to T = {tokens}, got {value}")
    lacks_int8 = call.precision == "int8" and head_dim != HEAD_DIM
    return call._replace(
        scale=head_dim**-0.5 if call.scale is None else arguments.real("scale", call.scale),
        tau=arguments.real("tau", call.tau),
        kv_splits=int(call.kv_splits),
        sink_tokens=count,
        sink_start=start,
        dense_sink_queries=bool(call.dense_sink_queries),
        precision=_without_int8(head_dim) if lacks_int8 else call.precision,
    )


def _check_keys_and_values(q: Tensor, k: Tensor, v: Tensor) -> None:
    dtype = arguments.check_dtype("q", q.dtype, HALVES)
    arguments.check_rank("k", k, "[B, T, H, D]")
    (batch, queries, heads, head_dim), (_, tokens, kv_heads, _) = q.shape, k.shape
    for name, tensor in (("k", k), ("v", v)):
        arguments.check_shape(name, tensor, (batch, tokens, kv_heads, head_dim), "[B, T, H, D]")
        arguments.check_dtype(name, tensor.dtype, (dtype,))
    if not queries <= tokens <= MAX_TOKENS:
        raise ValueError(f"k must have from q's {queries} to {MAX_TOKENS} tokens, got {tokens}")
    if heads != kv_heads and not (0 < kv_heads < heads and heads % kv_heads == 0):
        raise ValueError(f"k must have a number of heads that divides q's {heads}, got {kv_heads}")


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
