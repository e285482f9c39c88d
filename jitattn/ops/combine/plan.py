"""From a checked call to its plan."""

from jitattn.ops._shared.arguments import short_name
from jitattn.ops._shared.plans import Plan
from jitattn.ops.combine.call import Call
from jitattn.ops.combine.config import COMBINE, LAUNCHER


def make(call: Call, plan: Plan) -> None:
    splits, tokens, heads, head_dim = call.out_partial.shape
    dtypes = short_name(call.out_partial.dtype), short_name(call.out_dtype)
    _, kernels = plan.select(COMBINE, tokens, heads, splits, head_dim, *dtypes)
    if kernels is not None:
        plan.launch(
            kernels[0],
            LAUNCHER,
            out_partial=plan.rows(call.out_partial),
            out=plan.output("out"),
            lse=plan.output("lse"),
            limit=call.num_splits,
            **plan.strided(call.counts, "counts", "count_step"),
        )
