"""The fields and configs of the three MLA operators."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from jitattn.core.arch import ARCHITECTURES, MMA_SYNC, TCGEN05, WGMMA
from jitattn.core.fields import ALL, Choice, Field, Size, band
from jitattn.core.keys import KernelKey, Variant
from jitattn.ops._shared.arguments import HALVES
from jitattn.ops.mla import formats
from jitattn.runtime.configs import NamedConfig
from jitattn.runtime.operator import Operator

VALUE_DIM = 512
HEAD_DIMS = (576, 512)
DENSE_DTYPES = (*HALVES, "fp8")
PAGE_SIZES = (64, 16, 32, 128)
BLOCK_KEYS = 64  # that the scheduler divides a request's keys into
_WARP_ROWS, _WARPGROUP_ROWS = 16, 64
_LARGE_SHARED_KIB = 200
_BATCH_EDGES = (9,)
_TOKEN_EDGES = (2, 3)
_HEAD_EDGES = (9, 17, 33, 65)
_PREFILL_TOKEN_EDGES = (65,)


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """The mma.sync builders' parameters; `kernels/mla/sm80.py` explains them."""

    row_warps: int
    column_warps: int
    tile_keys: int
    stages: int = 2
    shared_q_words: int = 0
    blocks_per_sm: int


@dataclass(frozen=True)
class Config(NamedConfig):
    tiling: Tiling | None = None  # None for the wgmma and tcgen05 kernels
    overlaps: bool = False  # in the tcgen05 kernel of one block; `kernels/mla/sm100.py` explains it
    sharers: int = 1  # the thread blocks that share a tile of rows, each with a part of every key

    @property
    def tile_rows(self) -> int:
        """Of queries: tokens times heads in dense decode, and one token's heads in the others."""
        return _WARP_ROWS * self.tiling.row_warps if self.tiling else _WARPGROUP_ROWS * self.sharers

    @property
    def blocks_per_sm(self) -> int:
        return self.tiling.blocks_per_sm if self.tiling else 1


_WGMMA_CONFIG = Config("wgmma", WGMMA)
_TCGEN05_CONFIGS = [Config("tcgen05", TCGEN05, overlaps=True), Config("tcgen05-serial", TCGEN05)]
_TCGEN05_PAIR = Config("tcgen05-pair", TCGEN05, sharers=2)


def _is_narrow(key: KernelKey) -> bool:
    """Whether sparse decode of few heads may widen to fp16. That takes room for a second Q."""
    has_room = ARCHITECTURES[key.arch].shared_kib >= _LARGE_SHARED_KIB
    return has_room and kv_format(key) not in ("V4", "NVFP4")


def _mma_16_rows(key: KernelKey) -> Config:
    """FP8 keys stay 8-bit in shared memory, so more fit: dense ones only if the card converts e4m3."""
    facts, tile_keys, stages, words = ARCHITECTURES[key.arch], 16, 2, 0
    if key.op == "mla_sparse_decode":
        words = 68 if _is_narrow(key) else 36  # all of Q, or 32 keys spill
        tile_keys, stages, words = (32, 2, words) if facts.shared_kib >= _LARGE_SHARED_KIB else (16, 4, 0)
    elif key.op == "mla_sparse_prefill":
        tile_keys = 32 if facts.shared_kib >= _LARGE_SHARED_KIB else 16
    elif key.dtype == "fp8" and facts.fp8:
        tile_keys = 32
    tiling = Tiling(
        row_warps=1, column_warps=4, tile_keys=tile_keys, stages=stages, shared_q_words=words, blocks_per_sm=2
    )
    return Config("mma-16rows", MMA_SYNC, tiling)


def _mma_32_rows(*, shared_q_words: int) -> Config:
    tiling = Tiling(row_warps=2, column_warps=2, tile_keys=16, shared_q_words=shared_q_words, blocks_per_sm=2)
    return Config("mma-32rows", MMA_SYNC, tiling)


def _mma_64_rows(*, shared_q_words: int) -> Config:
    tiling = Tiling(row_warps=4, column_warps=2, tile_keys=32, shared_q_words=shared_q_words, blocks_per_sm=1)
    return Config("mma-64rows", MMA_SYNC, tiling)


def _mma_configs(key: KernelKey) -> list[Config]:
    """The larger tiles keep as much of Q in shared memory as their card needs to avoid spills."""
    facts = ARCHITECTURES[key.arch]
    if facts.shared_kib >= _LARGE_SHARED_KIB:
        return [_mma_16_rows(key), _mma_32_rows(shared_q_words=40), _mma_64_rows(shared_q_words=56)]
    small = [_mma_16_rows(key), _mma_32_rows(shared_q_words=12)]
    # Before SM90, 64 rows spill with what little room is left. Those cards' tensor cores already bind at 32.
    if key.op == "mla_decode" and key.dtype != "fp8":
        return [*small, _mma_64_rows(shared_q_words=4)] if facts.tma else small
    if facts.shared_kib <= 100 and not facts.tma and not (key.op == "mla_decode" and facts.fp8):
        return small
    words = 4 if key.op == "mla_sparse_decode" and key["head_dim"] == 576 else 10  # all that fit in 100 KiB
    return [*small, _mma_64_rows(shared_q_words=words if facts.shared_kib <= 100 else 28)]


def candidates(key: KernelKey) -> list[Config]:
    """A batch-invariant call has one kernel for every batch and count of tokens, which no tuning replaces."""
    invariant = bool(key.fields.get("batch_invariant"))
    if WGMMA in ARCHITECTURES[key.arch].families:
        configs = _on_hopper(key, invariant)
    else:
        configs = _elsewhere(key, key.tokens if key.op == "mla_decode" and not invariant else 1)
    return configs[:1] if invariant else configs


def _on_hopper(key: KernelKey, invariant: bool) -> list[Config]:
    small = _mma_16_rows(key)
    if key.op == "mla_decode" or key.heads > _WARP_ROWS:  # small tiles spread short requests over more SMs
        return [_WGMMA_CONFIG, small]
    if key.op == "mla_sparse_prefill":  # mma.sync starts sooner, and wgmma has more keys on their way
        small_wins = key.tokens < _PREFILL_TOKEN_EDGES[0] and not invariant
    else:  # mma.sync widens faster, but at d = 512 wgmma starts sooner, unless it has two formats to read
        starts_later = key["head_dim"] == 512 and key["kv_format"] != "V41_FP4"
        small_wins = not starts_later or invariant or key.batch >= _BATCH_EDGES[0]
    return [small, _WGMMA_CONFIG] if small_wins else [_WGMMA_CONFIG, small]


def _elsewhere(key: KernelKey, tokens: int) -> list[Config]:
    """The default is the smallest tile of mma.sync that holds a request's rows."""
    configs = _mma_configs(key)
    fitting = [x for x in configs if tokens * key.heads <= x.tile_rows and tokens < _TOKEN_EDGES[-1]]
    default = fitting[0] if fitting else configs[-1]
    others = [config for config in configs if config is not default]
    if TCGEN05 in ARCHITECTURES[key.arch].families:
        fewest_heads = max(edge for edge in (1, *_HEAD_EDGES) if edge <= key.heads)  # of this class of shape
        one_tile = min(tokens, _TOKEN_EDGES[-1]) * fewest_heads <= _WARPGROUP_ROWS
        others += _TCGEN05_CONFIGS * one_tile + [_TCGEN05_PAIR] * (not fitting)
    return [default, *others]


def kv_format(key: KernelKey) -> str:
    """Of a sparse decode. V41_FP4 stands for a V41 cache with such an extra one."""
    name = formats.DEFAULTS[key["head_dim"]] if key["kv_format"] == "auto" else key["kv_format"]
    if (head_dim := formats.FORMATS[name].head_dim) != key["head_dim"]:
        raise ValueError(f"kv_format {name} has head_dim {head_dim}, got {key['head_dim']}")
    return name


def variants(key: KernelKey, config: Config) -> list[Variant]:
    facts, operation = ARCHITECTURES[key.arch], key.op.removeprefix("mla_")
    params = {"dtype": key.dtype} if operation == "decode" else {"head_dim": key["head_dim"]}
    if operation == "sparse_decode":
        params = {"kv_format": kv_format(key)}
    if config.tiling:
        params |= asdict(config.tiling)
        params["pdl"] = facts.pdl
        if operation == "decode":
            params["native_fp8"] = facts.fp8 and key.dtype == "fp8"
    module = "sm80_fp8" if operation == "sparse_decode" and config.tile_rows == _WARP_ROWS else config.family
    if config.sharers > 1:
        module = f"pair.{module}"
    elif config.family == TCGEN05:
        params["overlaps"] = config.overlaps
    if module == "sm80_fp8":
        params["narrow"] = _is_narrow(key)
    return [Variant(f"jitattn.kernels.mla.{module}:{operation}", **params)]


def shape_class(key: KernelKey) -> str:
    batch, heads = band("batch", key.batch, _BATCH_EDGES), band("heads", key.heads, _HEAD_EDGES)
    if key.op == "mla_decode":
        return f"{key.dtype} {batch} {band('tokens', key.tokens, _TOKEN_EDGES)} {heads}"
    if key.op == "mla_sparse_decode":
        cache = f"head_dim={key['head_dim']}" if key["kv_format"] == "auto" else key["kv_format"]
        return f"{cache} {batch} {heads}"
    return f"head_dim={key['head_dim']} {band('tokens', key.tokens, _PREFILL_TOKEN_EDGES)} {heads}"


def _operator(name: str, fields: dict[str, Field]) -> Operator[Config]:
    return Operator(name, variants, fields, configs=candidates, shape_class=shape_class)


_SPARSE_FIELDS: dict[str, Field] = {
    "tokens": Size(),
    "heads": Size(edges=_HEAD_EDGES),
    "topk": Size(),
    "head_dim": Choice(*HEAD_DIMS),
    "dtype": Choice("bf16"),
    "batch_invariant": Choice(False, True),
}
MLA_DECODE = _operator(
    "mla_decode",
    {
        "batch": Size(edges=_BATCH_EDGES),
        "tokens": Size(edges=_TOKEN_EDGES),
        "heads": Size(edges=_HEAD_EDGES),
        "dtype": Choice(*DENSE_DTYPES),
        "page_size": Choice(*PAGE_SIZES, default=ALL),
        "batch_invariant": Choice(False, True),
    },
)
_KV_FORMATS = Choice("auto", *(x for x in formats.FORMATS if x not in formats.DEFAULTS.values()))
MLA_SPARSE_DECODE = _operator(
    "mla_sparse_decode", {"batch": Size(edges=_BATCH_EDGES), **_SPARSE_FIELDS, "kv_format": _KV_FORMATS}
)
MLA_SPARSE_PREFILL = _operator(
    "mla_sparse_prefill", _SPARSE_FIELDS | {"tokens": Size(edges=_PREFILL_TOKEN_EDGES)}
)
