"""The checks of a call's arguments, and the outputs that it has."""

import torch

from jitattn.ops._shared import arguments
from jitattn.ops._shared.arguments import FLOATS, short_name
from jitattn.ops._shared.plans import Outputs
from jitattn.ops.combine.call import Call
from jitattn.ops.combine.config import MAX_ELEMENTS, MAX_HEAD_DIM, MAX_SPLITS


def outputs(call: Call) -> Outputs:
    arguments.check_rank("out_partial", call.out_partial, "[S, T, H, D]")
    _, tokens, heads, head_dim = call.out_partial.shape
    dtype = call.out_dtype or call.out_partial.dtype
    return {"out": ((tokens, heads, head_dim), dtype), "lse": ((heads, tokens), torch.float32)}


def checked(call: Call) -> Call:
    """The call with the dtype that it writes, and the most splits that any token has."""
    partial, out, lse, dtype = call.out_partial, call.out, call.lse, call.out_dtype
    optional = {"num_splits": call.counts, "out": out, "lse": lse}
    given = {name: x for name, x in optional.items() if x is not None}
    arguments.check_tensors(out_partial=partial, lse_partial=call.lse_partial, **given)
    arguments.check_rank("out_partial", partial, "[S, T, H, D]")
    splits, tokens, heads, head_dim = partial.shape
    if not 0 < splits <= MAX_SPLITS:
        raise ValueError(f"out_partial must hold 1 to {MAX_SPLITS} splits, got {splits}")
    if head_dim % 8 or not 0 < head_dim <= MAX_HEAD_DIM:
        raise ValueError(
            f"out_partial's last size must be a multiple of 8 up to {MAX_HEAD_DIM}, got {head_dim}"
        )
    if tokens * heads * head_dim > MAX_ELEMENTS:
        raise ValueError(f"out_partial has over 2**32 elements in a split; divide its {tokens} tokens")
    arguments.check_dtype("out_partial", partial.dtype, FLOATS)
    arguments.check_dtype("lse_partial", call.lse_partial.dtype, ("fp32",))
    arguments.check_shape("lse_partial", call.lse_partial, (splits, heads, tokens), "[S, H, T]")

    if dtype is not None and not (isinstance(dtype, torch.dtype) and short_name(dtype) in FLOATS):
        raise TypeError(f"out_dtype must be torch.bfloat16, float16 or float32, got {dtype!r}")
    if out is not None:
        if dtype not in (None, out.dtype):
            raise TypeError(f"out has dtype {out.dtype}, but out_dtype is {dtype}")
        arguments.check_dtype("out", dtype := out.dtype, FLOATS)
        arguments.check_shape("out", out, (tokens, heads, head_dim), "[T, H, D]")
        arguments.check_aligned_rows("out", out)
    if lse is not None:
        arguments.check_dtype("lse", lse.dtype, ("fp32",))
        arguments.check_shape("lse", lse, (heads, tokens), "[H, T]")

    if (counts := call.counts) is not None:
        arguments.check_dtype("num_splits", counts.dtype, ("int32",))
        if counts.shape not in ((1,), (tokens,)):
            raise ValueError(f"num_splits must have shape [1] or [T] = [{tokens}], got {list(counts.shape)}")
    if call.num_splits is not None:
        splits = max(0, min(splits, arguments.integer("num_splits", call.num_splits)))
    return call._replace(num_splits=splits, out_dtype=dtype or partial.dtype)
