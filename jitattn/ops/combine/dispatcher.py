"""The parts of `combine_splits`, put together. Importing this registers its custom op."""

from jitattn.ops._shared.dispatch import Dispatcher
from jitattn.ops.combine import checks, plan, reference
from jitattn.ops.combine.call import Call

DISPATCHER = Dispatcher(
    "combine_splits",
    Call,
    outputs=checks.outputs,
    check=checks.checked,
    plan=plan.make,
    reference=reference.serve,
)
