"""The checks of a call's arguments, and the output that it has."""

import torch

from jitattn.ops._shared import arguments
from jitattn.ops._shared.arguments import HALVES
from jitattn.ops._shared.plans import Outputs
from jitattn.ops.sol_attn_order.call import Call
from jitattn.ops.sol_attn_order.config import HEAD_DIMS, MAX_TOKENS


def outputs(call: Call) -> Outputs:
    arguments.check_tensors(k=call.k)
    arguments.check_rank("k", call.k, "[B, T, H, D]")
    batch, tokens, heads, _ = call.k.shape
    return {"order": ((batch, heads, tokens), torch.int32)}


def checked(call: Call) -> Call:
    """The call with plain numbers, and the sink's start filled in."""
    q, k = call.q, call.k
    arguments.check_tensors(q=q, k=k)
    arguments.check_rank("q", q, "[B, T, H, D]")
    arguments.check_rank("k", k, "[B, T, H, D]")
    (batch, queries, heads, head_dim), (_, tokens, kv_heads, _) = q.shape, k.shape
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"q must have a head dimension of 128 or 64, got {head_dim}")
    arguments.check_dtype("k", k.dtype, (arguments.check_dtype("q", q.dtype, HALVES),))
    arguments.check_shape("k", k, (batch, tokens, kv_heads, head_dim), "[B, T, H, D]")
    arguments.bounded("q's length", queries, 1, MAX_TOKENS)
    arguments.bounded("k's length", tokens, queries, MAX_TOKENS)
    if heads != kv_heads and (not heads or not kv_heads or heads % kv_heads):
        raise ValueError(f"k's {kv_heads} heads must divide q's {heads}")
    count = arguments.bounded("sink_tokens", call.sink_tokens, 0, tokens)
    start = tokens - count if call.sink_start is None else call.sink_start
    return call._replace(
        sink_tokens=count, sink_start=arguments.bounded("sink_start", start, 0, tokens - count)
    )
