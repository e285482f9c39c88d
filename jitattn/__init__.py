"""A JIT compile manager and shared on-disk cache for CuTe DSL attention kernels.

Names resolve on first use, so importing the package touches neither torch, the DSL, CUDA nor the cache.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_EXPORTS = {
    "ALL": "jitattn.core.fields",
    "CacheMissError": "jitattn.core.errors",
    "Calibration": "jitattn.ops.sol_attn.calibration",
    "Choice": "jitattn.core.fields",
    "CompileError": "jitattn.core.errors",
    "CompileManager": "jitattn.runtime.registry",
    "Config": "jitattn.runtime.configs",
    "JitAttnError": "jitattn.core.errors",
    "KernelKey": "jitattn.core.keys",
    "Operator": "jitattn.runtime.operator",
    "ShapesError": "jitattn.core.errors",
    "Size": "jitattn.core.fields",
    "Variant": "jitattn.core.keys",
    "attention": "jitattn.ops.paged_attention.contiguous",
    "calibrate_sol_attn": "jitattn.ops.sol_attn.api",
    "combine_splits": "jitattn.ops.combine.api",
    "compile": "jitattn.intercept.api",
    "paged_attention": "jitattn.ops.paged_attention.api",
    "preload": "jitattn.shapes.prebuild",
    "sol_attn": "jitattn.ops.sol_attn.api",
    "sol_attn_order": "jitattn.ops.sol_attn_order.api",
    "stats": "jitattn.runtime.manager",
    "store_kv_cache": "jitattn.ops.store_kv_cache.api",
    "tune": "jitattn.harness.tune.runner",
    "varlen_attention": "jitattn.ops.paged_attention.api",
    "warmup": "jitattn.shapes.prebuild",
}
__all__ = [name for name in _EXPORTS if name != "compile"]  # `import *` must not hide the built-in

if TYPE_CHECKING:
    from jitattn import mla as mla
    from jitattn import nn as nn
    from jitattn.core.errors import CacheMissError as CacheMissError
    from jitattn.core.errors import CompileError as CompileError
    from jitattn.core.errors import JitAttnError as JitAttnError
    from jitattn.core.errors import ShapesError as ShapesError
    from jitattn.core.fields import ALL as ALL
    from jitattn.core.fields import Choice as Choice
    from jitattn.core.fields import Size as Size
    from jitattn.core.keys import KernelKey as KernelKey
    from jitattn.core.keys import Variant as Variant
    from jitattn.harness.tune.runner import tune as tune
    from jitattn.intercept.api import compile as compile
    from jitattn.ops.combine.api import combine_splits as combine_splits
    from jitattn.ops.paged_attention.api import paged_attention as paged_attention
    from jitattn.ops.paged_attention.api import varlen_attention as varlen_attention
    from jitattn.ops.paged_attention.contiguous import attention as attention
    from jitattn.ops.sol_attn.api import calibrate_sol_attn as calibrate_sol_attn
    from jitattn.ops.sol_attn.api import sol_attn as sol_attn
    from jitattn.ops.sol_attn.calibration import Calibration as Calibration
    from jitattn.ops.sol_attn_order.api import sol_attn_order as sol_attn_order
    from jitattn.ops.store_kv_cache.api import store_kv_cache as store_kv_cache
    from jitattn.runtime.configs import Config as Config
    from jitattn.runtime.manager import stats as stats
    from jitattn.runtime.operator import Operator as Operator
    from jitattn.runtime.registry import CompileManager as CompileManager
    from jitattn.shapes.prebuild import preload as preload
    from jitattn.shapes.prebuild import warmup as warmup


def __getattr__(name: str) -> Any:
    if name in _EXPORTS:
        value = globals()[name] = getattr(importlib.import_module(_EXPORTS[name]), name)
        return value
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"jitattn.{name}"):
        return importlib.import_module(f"jitattn.{name}")
    raise AttributeError(f"module 'jitattn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
