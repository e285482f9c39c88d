"""The split combine's fields and its bucket rule."""

from jitattn.core.arch import ARCHITECTURES
from jitattn.core.fields import ALL, Choice, Size
from jitattn.core.keys import KernelKey, Variant
from jitattn.ops._shared.arguments import FLOATS
from jitattn.runtime.configs import Config
from jitattn.runtime.operator import Operator

LAUNCHER = "jitattn.kernels.combine.splits:Combine"
MAX_SPLITS = 256
MAX_HEAD_DIM = 1024
MAX_ELEMENTS = 2**32  # of the output: the kernel numbers its 16-byte pieces in 32 bits


def combine_variant(key: KernelKey, dtype: str, out_dtype: str) -> Variant:
    """The kernel for the architecture of any operator's key."""
    pdl = ARCHITECTURES[key.arch].pdl
    return Variant("jitattn.kernels.combine.splits:build", dtype=dtype, out_dtype=out_dtype, pdl=pdl)


def variants(key: KernelKey) -> list[Variant]:
    return [combine_variant(key, key.dtype, key["out_dtype"])]


COMBINE: Operator[Config] = Operator(
    "combine",
    variants,
    {
        "tokens": Size(),
        "heads": Size(),
        "splits": Size(max=MAX_SPLITS),
        "head_dim": Size(min=8, max=MAX_HEAD_DIM, multiple_of=8),
        "dtype": Choice(*FLOATS, default=ALL),
        "out_dtype": Choice(*FLOATS, default=ALL),
    },
)
