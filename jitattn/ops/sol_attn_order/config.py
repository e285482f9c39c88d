"""The fields of content order, and its bucket rule."""

from jitattn.core.arch import ARCHITECTURES
from jitattn.core.fields import Choice, Size
from jitattn.core.keys import KernelKey, Variant
from jitattn.ops._shared.arguments import HALVES
from jitattn.runtime.configs import Config
from jitattn.runtime.operator import Operator

MODULE = "jitattn.kernels.sol_attn.order.launch"
BLOCK = 64  # Sol-Attn's, as are the limits
HEAD_DIMS = (128, 64)
MAX_TOKENS = 2**24
FEATURES = 16


def variants(key: KernelKey) -> list[Variant]:
    pdl = ARCHITECTURES[key.arch].pdl
    return [Variant(f"{MODULE}:build", dtype=key.dtype, head_dim=key["head_dim"], pdl=pdl)]


SOL_ATTN_ORDER: Operator[Config] = Operator(
    "sol_attn_order",
    variants,
    {
        "batch": Size(),
        "tokens": Size(max=MAX_TOKENS),
        "heads": Size(),
        "dtype": Choice(*HALVES),
        "head_dim": Choice(*HEAD_DIMS),
    },
)
