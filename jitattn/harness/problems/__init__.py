"""A seeded generator of problems for each operator, and three lists of sizes over it.

A module has `selftest()`, which gives its operators' cases; `bench(seed)`, which gives its benchmarks; and
`TUNE`, for those of its operators that have a choice of config.
"""

import importlib
from types import ModuleType

_OPERATORS = {
    "combine": "combine",
    "mla_decode": "mla_decode",
    "mla_sparse_decode": "mla_sparse",
    "mla_sparse_prefill": "mla_sparse",
    "paged_attention": "paged_attention",
    "sol_attn": "sol_attn",
    "store_kv_cache": "store_kv_cache",
    "varlen_attention": "varlen_attention",
}
_MORE_BENCHMARKS = {
    "drawn_steps": "paged_attention",
    "named_steps": "paged_attention",
    "paged_features": "paged_attention",
    "sol_attn_int8": "sol_attn",
    "sol_attn_64": "sol_attn",
}
OPERATORS = {op: f"{__name__}.{module}" for op, module in _OPERATORS.items()}
BENCHMARKS = OPERATORS | {name: f"{__name__}.{module}" for name, module in _MORE_BENCHMARKS.items()}


def module_of(name: str) -> ModuleType:
    return importlib.import_module(BENCHMARKS[name])
