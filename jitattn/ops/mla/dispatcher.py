"""The parts of the three MLA operators, put together. Importing this registers their custom ops."""

from jitattn.ops._shared.dispatch import Dispatcher
from jitattn.ops.mla import checks, metadata, plan, reference
from jitattn.ops.mla.call import Decode, SparseDecode, SparsePrefill

DECODE = Dispatcher(
    "mla_decode",
    Decode,
    outputs=checks.decode_outputs,
    check=checks.decode,
    plan=plan.decode,
    reference=reference.serve_decode,
)
SPARSE_DECODE = Dispatcher(
    "mla_sparse_decode",
    SparseDecode,
    outputs=checks.decode_outputs,
    check=checks.sparse_decode,
    plan=plan.sparse_decode,
    reference=reference.serve_sparse_decode,
)
SPARSE_PREFILL = Dispatcher(
    "mla_sparse_prefill",
    SparsePrefill,
    outputs=checks.prefill_outputs,
    check=checks.sparse_prefill,
    plan=plan.sparse_prefill,
    reference=reference.serve_sparse_prefill,
)
# An op of its own spares Inductor a kernel to compile. Only a traced call takes it.
METADATA = Dispatcher(
    "mla_metadata",
    metadata.Call,
    outputs=metadata.outputs,
    check=lambda call: call,
    plan=lambda call, plan: None,
    reference=lambda call: (call.like.new_zeros(()), metadata.splits_of(call.like)),
)
