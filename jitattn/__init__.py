"""A JIT compile manager and shared on-disk cache for CuTe DSL attention kernels.

Names resolve on first use, so importing the package touches neither torch, the DSL, CUDA nor the cache.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_EXPORTS = {
    "ALL": "jitattn.fields",
    "CacheMissError": "jitattn.errors",
    "Choice": "jitattn.fields",
    "CompileError": "jitattn.errors",
    "CompileManager": "jitattn.manager",
    "JitAttnError": "jitattn.errors",
    "KernelKey": "jitattn.keys",
    "Operator": "jitattn.operator",
    "ShapesError": "jitattn.errors",
    "Size": "jitattn.fields",
    "Variant": "jitattn.keys",
    "attention": "jitattn.ops.attention",
    "combine_splits": "jitattn.ops.combine",
    "paged_attention": "jitattn.ops.paged_attention",
    "preload": "jitattn.prebuild",
    "sol_attn": "jitattn.ops.sol_attn",
    "stats": "jitattn.manager",
    "store_kv_cache": "jitattn.ops.store_kv_cache",
    "warmup": "jitattn.prebuild",
}
__all__ = list(_EXPORTS)

if TYPE_CHECKING:
    from jitattn import mla as mla
    from jitattn import nn as nn
    from jitattn.errors import CacheMissError as CacheMissError
    from jitattn.errors import CompileError as CompileError
    from jitattn.errors import JitAttnError as JitAttnError
    from jitattn.errors import ShapesError as ShapesError
    from jitattn.fields import ALL as ALL
    from jitattn.fields import Choice as Choice
    from jitattn.fields import Size as Size
    from jitattn.keys import KernelKey as KernelKey
    from jitattn.keys import Variant as Variant
    from jitattn.manager import CompileManager as CompileManager
    from jitattn.manager import stats as stats
    from jitattn.operator import Operator as Operator
    from jitattn.ops.attention import attention as attention
    from jitattn.ops.combine import combine_splits as combine_splits
    from jitattn.ops.paged_attention import paged_attention as paged_attention
    from jitattn.ops.sol_attn import sol_attn as sol_attn
    from jitattn.ops.store_kv_cache import store_kv_cache as store_kv_cache
    from jitattn.prebuild import preload as preload
    from jitattn.prebuild import warmup as warmup


def __getattr__(name: str) -> Any:
    if name in _EXPORTS:
        value = globals()[name] = getattr(importlib.import_module(_EXPORTS[name]), name)
        return value
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"jitattn.{name}"):
        return importlib.import_module(f"jitattn.{name}")
    raise AttributeError(f"module 'jitattn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
