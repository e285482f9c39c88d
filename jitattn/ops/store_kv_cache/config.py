"""The KV store's fields and its bucket rule."""

from jitattn.core.arch import ARCHITECTURES
from jitattn.core.fields import ALL, Choice, Size
from jitattn.core.keys import KernelKey, Variant
from jitattn.ops._shared.arguments import HALVES
from jitattn.runtime.configs import Config
from jitattn.runtime.operator import Operator

MAX_ELEMENTS = 2**32  # of k: the kernels number its 16-byte pieces in 32 bits
MAX_SLOTS = 2**31
LAYOUTS = {4: "unified", 5: "distinct"}  # by the rank of K's cache


def variants(key: KernelKey) -> list[Variant]:
    module, facts = f"jitattn.kernels.store_kv_cache.{key['layout']}", ARCHITECTURES[key.arch]
    params = {"dtype": key.dtype, **({"pdl": facts.pdl} if key["layout"] == "unified" else {})}
    if key["kv_dtype"] == "fp8":
        return [Variant(f"{module}:build_fp8", **params, native_fp8=facts.fp8)]
    return [Variant(f"{module}:build", **params)]


STORE_KV_CACHE: Operator[Config] = Operator(
    "store_kv_cache",
    variants,
    {
        "tokens": Size(),
        "heads": Size(),
        "head_dim": Size(min=8, multiple_of=8),
        "dtype": Choice(*HALVES),
        "layout": Choice(*LAYOUTS.values(), default=ALL),
        "kv_dtype": Choice("auto", "fp8"),  # auto: the caches have the dtype of k
    },
)
