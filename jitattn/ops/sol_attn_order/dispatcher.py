"""The parts of `sol_attn_order`, put together. Importing this registers its custom op."""

from jitattn.ops._shared.dispatch import Dispatcher
from jitattn.ops.sol_attn_order import checks, plan, reference
from jitattn.ops.sol_attn_order.call import Call

DISPATCHER = Dispatcher(
    "sol_attn_order",
    Call,
    outputs=checks.outputs,
    check=checks.checked,
    plan=plan.make,
    reference=reference.serve,
)
