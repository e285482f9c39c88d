"""From a checked call to its plan: the router, the attention and, for a split call, the combine."""

from operator import getitem

import torch
from torch import Tensor

from jitattn.ops._shared.arguments import short_name
from jitattn.ops._shared.plans import Plan, Value
from jitattn.ops.combine.config import LAUNCHER as COMBINE
from jitattn.ops.combine.config import MAX_ELEMENTS
from jitattn.ops.sol_attn.call import Call, blocks
from jitattn.ops.sol_attn.config import BLOCK, HEAD_DIM, MAX_SPLITS, SOL_ATTN, Config

_KERNELS = "jitattn.kernels.sol_attn"
_LAUNCHERS = {  # of the router and of the attention
    "16bit": (f"{_KERNELS}.route:Router", f"{_KERNELS}.blocks:Launcher"),
    "int8": (f"{_KERNELS}.int8.route:Router", f"{_KERNELS}.int8.records:Launcher"),
}
_RECORD_BYTES = BLOCK * HEAD_DIM + 4 * BLOCK + 128  # see kernels/sol_attn/int8/records.py
_MAX_STAND_IN_ELEMENTS = 1 << 27  # two splits in place of one then take at most 1 GiB more


def make(call: Call, plan: Plan) -> None:
    batch, tokens, heads, head_dim = call.q.shape
    splits, choices = call.kv_splits, (short_name(call.q.dtype), call.thresh_type, head_dim, call.precision)
    if call.auto_splits:
        unsplit = SOL_ATTN.config_of(plan.device, batch, tokens, heads, 1, *choices)
        splits = _choose_splits(unsplit, plan.sm_count, batch * heads * blocks(tokens), call.k.shape[1])
        if splits > 1 or call.q.numel() <= _MAX_STAND_IN_ELEMENTS:
            calls = (
                (plan.device, batch, tokens, heads, x, *choices) for x in (splits, 1 if splits > 1 else 2)
            )
            splits = SOL_ATTN.cached_of(*calls)[4]
    _, kernels = plan.select(SOL_ATTN, batch, tokens, heads, splits, *choices)
    if kernels is None:
        return
    layout, named, (router, attention) = call.layout(), plan.named, _LAUNCHERS[call.precision]
    named.update(
        layout._asdict(), first_block=layout.dense_start, exact_threshold=call.thresh_type == "exact"
    )
    named.update(q=plan.rows(call.q), k=plan.rows(call.k), v=plan.rows(call.v))
    named.update({name: plan.new(*buffer) for name, buffer in _buffers(call).items()})
    copies = _copies(call, plan)
    plan.launch(kernels[0], router, **{f"{name}_copy": copies.get(name) for name in "qkv"})
    named.update({name: plan.apply(Tensor.transpose, copy, 1, 2) for name, copy in copies.items()})
    plan.free(named["q_mean"], named["moments"])  # before the output exists: they add nothing to the peak

    out = plan.output("out")
    if splits == 1:
        plan.launch(kernels[1], attention, out=plan.apply(getitem, out, None), lse=None)
    else:
        partial = plan.new((splits, *call.q.shape), torch.float32)
        lse = plan.new((splits + 1, heads, batch, tokens), torch.float32)
        plan.launch(kernels[1], attention, out=partial, lse=plan.apply(getitem, lse, slice(1, None)))
        # In as many launches as the combine's limit on elements asks for.
        step = MAX_ELEMENTS // (heads * head_dim)
        for start in range(0, batch * tokens, step):
            rows = slice(start, start + step) if batch * tokens > step else None
            merged = _merged(plan, partial, lse, out, rows)
            plan.launch(kernels[2], COMBINE, **merged, limit=splits, counts=0, count_step=0)
    if call.return_density:
        plan.results["density"] = plan.apply(
            _density, named["counters"], batch, layout.query_blocks * layout.key_blocks
        )


def _choose_splits(config: Config, sm_count: int, query_blocks: int, keys: int) -> int:
    """Split only to fill idle SMs, by a power of two. `query_blocks` counts those of all heads."""
    room = config.query_blocks_per_sm * sm_count // query_blocks
    most = max(1, min(room, keys // config.min_split_tokens, MAX_SPLITS))
    return 1 << (most.bit_length() - 1)


def _buffers(call: Call) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """What the router writes, by the launchers' names for it."""
    (batch, tokens, heads, head_dim), dtype = call.q.shape, call.q.dtype
    count, key_count, kv_heads = blocks(tokens), blocks(call.k.shape[1]), call.k.shape[2]
    means = (batch, kv_heads, key_count, head_dim)
    buffers: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        "q_mean": ((batch, heads, count, head_dim), torch.float32),
        "k_mean": (means, dtype),
        "v_mean": (means, dtype),
        "moments": ((batch, kv_heads, 2, head_dim), torch.float32),
        "route": ((batch, heads, count, 2 * blocks(key_count)), torch.int32),
        "counters": ((1 + batch * heads,), torch.int64),  # the attention's own, then each head's exact blocks
    }
    if call.precision == "int8":
        buffers["records"] = ((batch, heads, key_count + count + 1, _RECORD_BYTES), torch.uint8)
        buffers["unrounded"] = buffers["rounded"] = buffers["route"]
    return buffers


def _copies(call: Call, plan: Plan) -> dict[str, Value]:
    """Where the router puts q, k and v in order, head by head. They take the inputs' place from then on."""
    if call.order is None:
        return {}
    if not call.order.is_contiguous():
        plan.named["order"] = plan.apply(Tensor.contiguous, call.order)
    return {name: plan.new(x.transpose(1, 2).shape, x.dtype) for name, x in zip("qkv", call[:3], strict=True)}


def _merged(plan: Plan, partial: Value, lse: Value, out: Value, rows: slice | None) -> dict[str, Value]:
    """The combine's tensors for some of the batch's tokens, or all. The merged LSE goes to `lse[0]`."""
    tensors = []
    for tensor, axis in ((partial, 1), (lse, 2), (out, 0)):
        flat = plan.apply(Tensor.flatten, tensor, axis, axis + 1)
        tensors.append(flat if rows is None else plan.apply(getitem, flat, (*[slice(None)] * axis, rows)))
    partial, lse, out = tensors
    lses = plan.apply(getitem, lse, slice(1, None))
    return {"out_partial": partial, "lse_partial": lses, "out": out, "lse": plan.apply(getitem, lse, 0)}


def _density(counters: Tensor, batch: int, pairs: int) -> Tensor:
    return counters[1:].view(batch, -1).float() / pairs
