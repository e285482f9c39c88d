"""From a checked call to its plan."""

import torch

from jitattn.ops._shared.arguments import short_name
from jitattn.ops._shared.plans import Plan
from jitattn.ops.sol_attn_order.call import Call, levels
from jitattn.ops.sol_attn_order.config import FEATURES, MODULE, SOL_ATTN_ORDER


def make(call: Call, plan: Plan) -> None:
    (batch, tokens, heads, head_dim), dtype, spans = call.k.shape, call.k.dtype, call.spans()
    _, kernels = plan.select(SOL_ATTN_ORDER, batch, tokens, heads, short_name(dtype), head_dim)
    if kernels is None:
        return
    for i, (start, stop) in enumerate([*spans, (0, 0), (0, 0)][:3]):
        plan.named.update({f"start_{i}": start, f"stop_{i}": stop})
    plan.launch(
        kernels[0],
        f"{MODULE}:Launcher",
        q=plan.rows(call.q),
        k=plan.rows(call.k),
        order=plan.output("order"),
        spare=plan.new((batch, heads, tokens), torch.int32),
        basis=plan.new((batch, heads, FEATURES, head_dim), dtype),
        origin=plan.new((batch, heads, FEATURES), torch.float32),
        features=plan.new((batch, heads, tokens, FEATURES), torch.bfloat16),
        span_count=len(spans),
        levels=levels(spans),
    )
