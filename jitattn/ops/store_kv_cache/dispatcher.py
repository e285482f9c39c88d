"""The parts of `store_kv_cache`, put together. Importing this registers its custom op."""

from jitattn.ops._shared.dispatch import Dispatcher
from jitattn.ops.store_kv_cache import checks, plan, reference
from jitattn.ops.store_kv_cache.call import Call

DISPATCHER = Dispatcher(
    "store_kv_cache",
    Call,
    outputs=lambda call: {},
    check=checks.checked,
    plan=plan.make,
    reference=reference.serve,
)
