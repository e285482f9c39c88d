"""A seeded generator of problems for each operator, and three lists of sizes over it.

A module has `selftest()`, which gives its operators' cases; `bench(seed)`, which gives its benchmarks; and
`TUNE`, for those of its operators that have a choice of config.
"""

import importlib
import pkgutil
from types import ModuleType

from jitattn import Operator
from jitattn.harness.problem import Tunable

_OPERATORS = {
    "combine": "combine",
    "mla_decode": "mla_decode",
    "mla_sparse_decode": "mla_sparse",
    "mla_sparse_prefill": "mla_sparse",
    "paged_attention": "paged_attention",
    "sol_attn": "sol_attn",
    "sol_attn_order": "sol_attn_order",
    "store_kv_cache": "store_kv_cache",
    "varlen_attention": "varlen_attention",
}
_MORE_BENCHMARKS = {
    "batch_invariance": "paged_attention",
    "drawn_steps": "paged_attention",
    "named_steps": "paged_attention",
    "paged_features": "paged_attention",
    "query_masks": "paged_attention",
    "sol_attn_int8": "sol_attn",
    "sol_attn_64": "sol_attn",
}
OPERATORS = {op: f"{__name__}.{module}" for op, module in _OPERATORS.items()}
BENCHMARKS = OPERATORS | {name: f"{__name__}.{module}" for name, module in _MORE_BENCHMARKS.items()}


def module_of(name: str) -> ModuleType:
    return importlib.import_module(BENCHMARKS[name])


def source_of(operator: Operator) -> str:
    """Where `tune` finds an operator's problems, as `module:name`. Empty for a user's that names none."""
    return operator.problem or (f"{OPERATORS[operator.name]}:TUNE" if operator.name in OPERATORS else "")


def tunable(op: str, source: str) -> Tunable:
    try:
        found = pkgutil.resolve_name(source)
    except Exception as error:
        raise ValueError(f"the problem of {op}, {source}, cannot be imported: {error!r}") from error
    if isinstance(found, dict):
        return found[op]
    from jitattn.harness.problems import own

    return own.tunable(op, found)
