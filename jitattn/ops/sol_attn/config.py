"""Sol-Attn's fields and configs."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jitattn.core.arch import ARCHITECTURES, Architecture
from jitattn.core.fields import ALL, Choice, Size, band
from jitattn.core.keys import KernelKey, Variant
from jitattn.ops._shared.arguments import HALVES
from jitattn.ops._shared.tiling import Tiling
from jitattn.ops.combine.config import combine_variant
from jitattn.runtime.configs import NamedConfig
from jitattn.runtime.operator import Operator

BLOCK = 64
HEAD_DIM = 128  # the usual one, and the only one in INT8
HEAD_DIMS = (HEAD_DIM, 64)
PRECISIONS = ("16bit", "int8")
MAX_TOKENS = 2**24
MAX_SPLITS = 4
THRESHOLDS = ("diag", "exact")
_TOKEN_EDGES = (2049, 16385)


@dataclass(frozen=True)
class Config(NamedConfig):
    """`kv_splits="auto"` follows the config of the call with one split."""

    tiling: Tiling | None = None  # None for the wgmma and tcgen05 kernels
    tma: bool = False  # in place of cp.async, in the mma.sync kernel
    query_blocks_per_sm: int = 3  # in flight at once
    min_split_tokens: int = 2048  # "auto" makes no shorter split


# A name gives a warp's rows and keys.
_WGMMA = Config("wgmma", "sm90")
_TMA_32_ROWS = Config("mma-32x32-tma", "sm80", Tiling(32, 2, 32, 2, 3, 0, 2), tma=True, query_blocks_per_sm=2)
_TMA = Config("mma-16x64-tma", "sm80", Tiling(16, 4, 64, 1, 3, 0, 2), tma=True, query_blocks_per_sm=2)
_CP_ASYNC = Config("mma-16x64", "sm80", Tiling(16, 4, 64, 1, 2, 0, 3))
_CP_ASYNC_2_BLOCKS = Config("mma-16x64-2blocks", "sm80", Tiling(16, 4, 64, 1, 3, 0, 2), query_blocks_per_sm=2)
_TCGEN05 = [
    Config("tcgen05-4blocks", "sm100", query_blocks_per_sm=4),
    Config("tcgen05-2blocks", "sm100", query_blocks_per_sm=2),
]


def _head_dim(key: KernelKey) -> int:
    return key.fields.get("head_dim", HEAD_DIM)


def is_int8(key: KernelKey) -> bool:
    return key.fields.get("precision") == "int8" and _head_dim(key) == HEAD_DIM


def _retiled(config: Config, stages: int, shared_q_panels: int, blocks: int) -> Config:
    """For stages of 8 KiB."""
    tiling = Tiling(16, 4, 64, 1, stages, shared_q_panels, blocks)
    return replace(config, tiling=tiling, query_blocks_per_sm=blocks)


def _narrow_candidates(facts: Architecture) -> list[Config]:
    if "sm90" in facts.families:
        return [_WGMMA]
    return [_retiled(_TMA, 3, 0, 3)] * facts.tma + [_retiled(_CP_ASYNC, 4, 0, 3)]


def candidates(key: KernelKey) -> list[Config]:
    facts = ARCHITECTURES[key.arch]
    if _head_dim(key) != HEAD_DIM:
        return _narrow_candidates(facts)
    if "sm90" in facts.families:
        return [_WGMMA]
    # The INT8 kernel spills if it is held to three blocks an SM.
    cp_async = _CP_ASYNC_2_BLOCKS if is_int8(key) else _CP_ASYNC
    if not facts.tma:
        return [cp_async] if is_int8(key) else [cp_async, _CP_ASYNC_2_BLOCKS]
    # With 32 rows a warp, the kernel spills on SM100, and on SM120 if it writes partial results.
    if facts.shared_kib >= 200:
        return [_TMA, _CP_ASYNC_2_BLOCKS] + _TCGEN05 * ("sm100" in facts.families and not is_int8(key))
    return [_TMA_32_ROWS] * (key.splits == 1) + [_TMA, cp_async]


def variants(key: KernelKey, config: Config) -> list[Variant]:
    """The router, which in INT8 also quantises, the attention and, for a split call, the combine."""
    dtype, split, folder = key.dtype, key.splits > 1, "jitattn.kernels.sol_attn"
    width = {} if _head_dim(key) == HEAD_DIM else {"head_dim": _head_dim(key)}
    router = "int8.route" if is_int8(key) else "route"
    result = [Variant(f"{folder}.{router}:build", dtype=dtype, pdl=ARCHITECTURES[key.arch].pdl, **width)]
    module, settings = (
        "sm120" if config.tma else config.family,
        config.tiling._asdict() if config.tiling else {},
    )
    if config.family == "sm100":
        settings = {
            "row_tiles": config.query_blocks_per_sm // 2,
            "polynomial": ARCHITECTURES[key.arch].slow_exp,
        }
    if is_int8(key):
        module = f"int8.{config.family}"
        settings |= {"tma": config.tma} if config.tiling else {}
    result.append(Variant(f"{folder}.{module}:build", dtype=dtype, split=split, **width, **settings))
    return [*result, combine_variant(key, "fp32", dtype)] if split else result


def shape_class(key: KernelKey) -> str:
    kind = " int8" if is_int8(key) else "" if _head_dim(key) == HEAD_DIM else f" head_dim={_head_dim(key)}"
    return f"{key.dtype}{kind} {band('tokens', key.tokens, _TOKEN_EDGES)}"


SOL_ATTN = Operator(
    "sol_attn",
    variants,
    {
        "batch": Size(),
        "tokens": Size(max=MAX_TOKENS, edges=_TOKEN_EDGES),
        "heads": Size(),
        "splits": Size(max=MAX_SPLITS, edges=(2,), auto=True),
        "dtype": Choice(*HALVES),
        "thresh_type": Choice(*THRESHOLDS, default=ALL),
        "head_dim": Choice(*HEAD_DIMS),
        "precision": Choice(*PRECISIONS),
    },
    configs=candidates,
    shape_class=shape_class,
)
