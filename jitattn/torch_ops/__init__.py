"""The operators as `torch.library` custom ops, in the namespace `jitattn`.

Each name here stands in for the `traceable` function of that name while torch traces. It refuses
gradients, checks as much as the fake implementation relies on, and calls the custom op. At run time the
op calls the eager function, which checks the rest: so tracing adds no guard on a length.
"""

from jitattn.torch_ops.combine import combine_splits
from jitattn.torch_ops.mla import mla_decode, mla_metadata, mla_sparse_decode, mla_sparse_prefill
from jitattn.torch_ops.paged import paged_attention, store_kv_cache
from jitattn.torch_ops.sol import sol_attn

__all__ = [
    "combine_splits",
    "mla_decode",
    "mla_metadata",
    "mla_sparse_decode",
    "mla_sparse_prefill",
    "paged_attention",
    "sol_attn",
    "store_kv_cache",
]
