"""The parts of `paged_attention`, put together. Importing this registers its custom op."""

from jitattn.ops._shared.dispatch import Dispatcher
from jitattn.ops.paged_attention import checks, plan, reference
from jitattn.ops.paged_attention.call import Call

DISPATCHER = Dispatcher(
    "paged_attention",
    Call,
    outputs=checks.outputs,
    check=checks.checked,
    plan=plan.make,
    reference=reference.attend,
)
