"""The configs of paged and varlen attention, and the variants that each needs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jitattn.core.arch import ARCHITECTURES, Architecture
from jitattn.core.keys import KernelKey, Variant
from jitattn.ops._shared.tiling import Tiling
from jitattn.runtime.configs import NamedConfig

_WIDTHS = (64, 96, 128, 192, 256, 512)


def width_of(head_dim: int) -> int:
    """The head dimension that is compiled for. Its kernels serve narrower heads too, in place."""
    return next(width for width in _WIDTHS if head_dim <= width)


@dataclass(frozen=True)
class SplitPolicy:
    """The constants by which splits.py estimates a call's time. The defaults were fitted on an H100.

    Times are counted in keys of one thread block's loop, about 10 ns each.
    """

    contexts: tuple[int, ...] = (256, 2048, 16384)  # the lengths that one count of splits must suit
    step: int = 128  # keys in a step of the loop; starting an item costs about one more
    launch: float = 1000
    combine_launch: float = 128
    merged_row: float = 1 / 32
    partial_row: float = 1 / 64
    saturating: float = 0.4  # the share of the thread blocks from which on memory binds
    break_even: float = 4 / 3  # splits begin to pay at 1.2 to 2 times the estimated length
    max_waves: int = 4
    max_splits: int = 128


class TensorTiling(NamedTuple):
    """The parameters of the tcgen05 builder; `kernels/paged_attention/sm100.py` explains them."""

    row_tiles: int
    tile_keys: int

    @property
    def tile_rows(self) -> int:
        return 128 * self.row_tiles

    @property
    def blocks_per_sm(self) -> int:
        return 1


@dataclass(frozen=True)
class Config(NamedConfig):
    """A call takes `decode` if every request's rows fit one of its tiles. None is the wgmma kernel.

    A request's rows are its query tokens times the heads that share a KV head.
    """

    decode: Tiling | None = None
    prefill: Tiling | TensorTiling | None = None
    split_policy: SplitPolicy = SplitPolicy()  # it is frozen


def _tilings(facts: Architecture, width: int) -> list[Tiling]:
    """For decode, and then for prefill. Where cards differ, it is to fit shared memory without a spill."""
    roomy = facts.shared_kib >= 160
    if width == 64:
        return [Tiling(16, 1, 16, 4, 6, 0, 2), Tiling(32, 4, 32, 1, 6, 0, 2), Tiling(16, 4, 64, 1, 6, 0, 2)]
    if width == 192:
        return [Tiling(16, 1, 16, 4, 3, 0, 1), Tiling(16, 8, 32, 1, 4, 1, 1), Tiling(16, 4, 32, 1, 3, 1, 2)]
    if width == 256:
        decode = Tiling(16, 1, 16, 4, 3, 4 if roomy else 1, 1)
        wide = Tiling(16, 8, 32, 1, 4, 4 if roomy and facts.tma else 2, 1)
        return [decode, wide, Tiling(16, 4, 16, 1, 4, 2, 2)]
    if width == 512:
        return [Tiling(16, 1, 16, 2, 4 if roomy else 2, 8, 1), Tiling(16, 4, 16, 1, 4 if roomy else 2, 8, 1)]
    decode, narrow = Tiling(16, 1, 16, 4, 3, 0, 2), Tiling(16, 4, 64, 1, 3, 0, 2)
    if roomy:  # on SM100, 32 rows a warp spill at any setting
        return [decode, narrow] if facts.tma else [decode, Tiling(32, 4, 32, 1, 3, 2, 2), narrow]
    return [decode, Tiling(32, 4, 32, 1, 4, 1, 2) if facts.tma else Tiling(32, 8, 32, 1, 4, 2, 1), narrow]


def _fp8_tilings(facts: Architecture, width: int) -> list[Tiling]:
    """The same for an FP8 cache, whose tiles hold twice the keys in the same bytes."""
    if width <= 128:
        return [Tiling(16, 1, 32, 4, 3, 0, 2), Tiling(16, 4, 64, 1, 4, 0, 2)]
    if width <= 256:
        decode = Tiling(16, 1, 32, 4, 2, width // 64 if facts.shared_kib >= 160 else 3, 1)
        # On SM100, a soft cap spills unless all of Q is in shared memory.
        return [decode, Tiling(16, 8, 64, 1, 3, width // 64 if "sm100" in facts.families else 3, 1)]
    return [Tiling(16, 1, 32, 2, 2, 8, 1), Tiling(16, 4, 32, 1, 2, 8, 1)]


_TENSOR_TILINGS = {  # by the widths of keys and of values
    (64, 64): [TensorTiling(2, 128), TensorTiling(1, 128)],
    (128, 128): [TensorTiling(2, 128), TensorTiling(1, 128)],
    (192, 128): [TensorTiling(2, 64), TensorTiling(1, 128)],
}


def _tcgen05_configs(key: KernelKey, decode: Tiling) -> list[Config]:
    """Decode stays on mma.sync, which multiplies 16 rows four times as fast as memory delivers their keys."""
    features = _features(key)
    if features.get("fp8_alignment") == 8:  # its producer would spill
        return []
    tilings = _TENSOR_TILINGS.get((features["width"], features.get("value_width", features["width"])), [])
    return [Config(f"tcgen05-{x.tile_rows}rows", "sm100", decode, x) for x in tilings]


def _features(key: KernelKey) -> dict[str, Any]:
    """The builders' parameters that the call decides. Those that it does not use are left out."""
    fields, width = key.fields, width_of(key["head_dim"])
    features: dict[str, Any] = {"dtype": key.dtype, "width": width}
    if fields.get("value_dim", "auto") not in ("auto", key["head_dim"]):
        features["value_width"] = fields["value_dim"]
    if fields.get("softcap"):
        features["softcap"] = True
    if fields.get("kv_dtype") == "fp8":
        features["fp8_alignment"] = 8 if key["head_dim"] % 16 else 16
    return features


# It also splits chunks of a few hundred tokens, which pays only where their contexts are long.
_LONG_CONTEXTS = SplitPolicy(contexts=(8192, 16384), max_waves=6)


def candidates(key: KernelKey) -> list[Config]:
    facts, fp8 = ARCHITECTURES[key.arch], key.fields.get("kv_dtype") == "fp8"
    decode, *prefill = (_fp8_tilings if fp8 else _tilings)(facts, width_of(key["head_dim"]))
    if key.fields.get("softcap"):  # it would spill from 32 rows a warp
        prefill = [tiling for tiling in prefill if tiling.warp_rows == 16]
    if "sm90" in facts.families:
        both = [Config("wgmma", "sm90"), Config("wgmma-mma-decode", "sm90", decode)]
        # In decode, one warpgroup cannot widen FP8 as fast as memory delivers it.
        default, *others = both[1:] if fp8 else both
    else:
        default, *others = (Config(f"mma-{x.tile_rows}rows", "sm80", decode, x) for x in prefill)
    others.append(replace(default, name=f"{default.name}-long", split_policy=_LONG_CONTEXTS))
    return [default, *others, *(_tcgen05_configs(key, decode) if "sm100" in facts.families else ())]


def variants(key: KernelKey, config: Config) -> list[Variant]:
    """The decode kernel first and the prefill kernel last, or one that is both."""
    facts, features = ARCHITECTURES[key.arch], _features(key)

    def variant(tiling: Tiling | TensorTiling | None) -> Variant:
        if tiling is None:
            return Variant("jitattn.kernels.paged_attention.sm90:build", **features)
        if isinstance(tiling, TensorTiling):
            tiles = {**tiling._asdict(), "polynomial": facts.slow_exp}
            return Variant("jitattn.kernels.paged_attention.sm100:build", **features, **tiles)
        params = {**features, "pdl": facts.pdl, **tiling._asdict()}
        if "fp8_alignment" in features:
            params["native_fp8"] = facts.fp8
        return Variant("jitattn.kernels.paged_attention.sm80:build", **params)

    return [variant(tiling) for tiling in dict.fromkeys((config.decode, config.prefill))]
