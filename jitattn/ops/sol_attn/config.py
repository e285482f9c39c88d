"""Sol-Attn's fields and configs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from jitattn.core.arch import ARCHITECTURES, MMA_SYNC, TCGEN05, WGMMA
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
_FOUR_BLOCKS_FROM = 8192  # tokens; with fewer, three query blocks a tile fill Hopper's SMs more evenly


class WarpgroupTiling(NamedTuple):
    """Of the wgmma kernel."""

    consumers: int  # warpgroups, with a query block each
    stages: int  # each holds a block's keys and values
    consumer_registers: int
    producer_registers: int


class TensorTiling(NamedTuple):
    """Of the tcgen05 kernel."""

    row_tiles: int  # of two query blocks
    stages: int


@dataclass(frozen=True, kw_only=True)
class Config(NamedConfig):
    """`kv_splits="auto"` follows the config of the call with one split."""

    tiling: Tiling | WarpgroupTiling | TensorTiling
    tma: bool = False  # in place of cp.async, in the mma.sync kernel
    min_split_tokens: int = 2048  # "auto" makes no shorter split

    @property
    def query_blocks_per_sm(self) -> int:
        """In flight at once."""
        if isinstance(self.tiling, Tiling):
            return self.tiling.blocks_per_sm
        return (
            self.tiling.consumers if isinstance(self.tiling, WarpgroupTiling) else 2 * self.tiling.row_tiles
        )


def _mma(*, warp_rows: int, stages: int, blocks_per_sm: int) -> Tiling:
    """Four warps share a block's rows, and then its keys."""
    row_warps = BLOCK // warp_rows
    key_warps = 4 // row_warps
    return Tiling(
        warp_rows=warp_rows,
        row_warps=row_warps,
        warp_keys=BLOCK // key_warps,
        key_warps=key_warps,
        stages=stages,
        shared_q_panels=0,
        blocks_per_sm=blocks_per_sm,
    )


_WGMMA_CONFIG = Config(
    "wgmma",
    WGMMA,
    tiling=WarpgroupTiling(consumers=3, stages=7, consumer_registers=160, producer_registers=32),
)
# A name gives a warp's rows and keys.
_TMA_32_ROWS = Config(
    "mma-32x32-tma", MMA_SYNC, tiling=_mma(warp_rows=32, stages=3, blocks_per_sm=2), tma=True
)
_TMA = Config("mma-16x64-tma", MMA_SYNC, tiling=_mma(warp_rows=16, stages=3, blocks_per_sm=2), tma=True)
_CP_ASYNC = Config("mma-16x64", MMA_SYNC, tiling=_mma(warp_rows=16, stages=2, blocks_per_sm=3))
_CP_ASYNC_2_BLOCKS = Config(
    "mma-16x64-2blocks", MMA_SYNC, tiling=_mma(warp_rows=16, stages=3, blocks_per_sm=2)
)
# At a head dimension of 64, a stage is half as large.
_NARROW_WGMMA = Config(
    "wgmma-4blocks",
    WGMMA,
    tiling=WarpgroupTiling(consumers=4, stages=14, consumer_registers=112, producer_registers=32),
)
_NARROW_TMA = replace(_TMA, tiling=_mma(warp_rows=16, stages=3, blocks_per_sm=3))
_NARROW_CP_ASYNC = replace(_CP_ASYNC, tiling=_mma(warp_rows=16, stages=4, blocks_per_sm=3))
_TCGEN05_CONFIGS = [
    Config("tcgen05-4blocks", TCGEN05, tiling=TensorTiling(row_tiles=2, stages=7)),
    Config("tcgen05-2blocks", TCGEN05, tiling=TensorTiling(row_tiles=1, stages=7)),
]
_NARROW_TCGEN05 = Config("tcgen05-4blocks", TCGEN05, tiling=TensorTiling(row_tiles=2, stages=14))


def _head_dim(key: KernelKey) -> int:
    return key.fields.get("head_dim", HEAD_DIM)


def is_int8(key: KernelKey) -> bool:
    return key.fields.get("precision") == "int8" and _head_dim(key) == HEAD_DIM


def candidates(key: KernelKey) -> list[Config]:
    facts = ARCHITECTURES[key.arch]
    if WGMMA in facts.families:
        if _head_dim(key) == HEAD_DIM:
            return [_WGMMA_CONFIG]
        return [_NARROW_WGMMA, _WGMMA_CONFIG][:: 1 if key.tokens >= _FOUR_BLOCKS_FROM else -1]
    if _head_dim(key) != HEAD_DIM:
        return (
            [_NARROW_TMA] * facts.tma + [_NARROW_CP_ASYNC] + [_NARROW_TCGEN05] * (TCGEN05 in facts.families)
        )
    # The INT8 kernel spills if it is held to three blocks an SM.
    cp_async = _CP_ASYNC_2_BLOCKS if is_int8(key) else _CP_ASYNC
    if not facts.tma:
        return [cp_async] if is_int8(key) else [cp_async, _CP_ASYNC_2_BLOCKS]
    # With 32 rows a warp, the kernel spills on SM100, and on SM120 if it writes partial results.
    if facts.shared_kib >= 200:
        has_tcgen05 = TCGEN05 in facts.families and not is_int8(key)
        return [_TMA, _CP_ASYNC_2_BLOCKS] + _TCGEN05_CONFIGS * has_tcgen05
    return [_TMA_32_ROWS] * (key.splits == 1) + [_TMA, cp_async]


def variants(key: KernelKey, config: Config) -> list[Variant]:
    """The router, which in INT8 also quantises, the attention and, for a split call, the combine."""
    dtype, split, folder = key.dtype, key.splits > 1, "jitattn.kernels.sol_attn"
    width = {} if _head_dim(key) == HEAD_DIM else {"head_dim": _head_dim(key)}
    router = "int8.route" if is_int8(key) else "route"
    result = [Variant(f"{folder}.{router}:build", dtype=dtype, pdl=ARCHITECTURES[key.arch].pdl, **width)]
    module, settings = "sm120" if config.tma else config.family, config.tiling._asdict()
    if config.family == TCGEN05:
        settings["polynomial"] = ARCHITECTURES[key.arch].slow_exp
    if is_int8(key):
        module = f"int8.{config.family}"
        settings |= {"tma": config.tma} if config.family == MMA_SYNC else {}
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
        "tokens": Size(max=MAX_TOKENS, edges=tuple(sorted((*_TOKEN_EDGES, _FOUR_BLOCKS_FROM)))),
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
