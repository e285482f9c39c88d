"""The parts of `sol_attn`, put together. Importing this registers its custom op."""

from torch import Tensor

from jitattn.ops._shared.dispatch import Dispatcher
from jitattn.ops.sol_attn import checks, plan, reference, reference_int8
from jitattn.ops.sol_attn.call import Call


def _by_reference(call: Call) -> tuple[Tensor, Tensor]:
    attend = reference_int8.attend if call.precision == "int8" else reference.attend
    return reference.sol_attn(call, attend)


DISPATCHER = Dispatcher(
    "sol_attn", Call, outputs=checks.outputs, check=checks.checked, plan=plan.make, reference=_by_reference
)
