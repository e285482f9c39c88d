"""The configs of paged and varlen attention, and the variants that each needs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from jitattn.core.arch import ARCHITECTURES, MMA_SYNC, TCGEN05, WGMMA
from jitattn.core.keys import KernelKey, Variant
from jitattn.ops._shared.tiling import Tiling
from jitattn.ops.paged_attention import tilings
from jitattn.ops.paged_attention.tilings import AnyTiling, TensorTiling, WgmmaTiling
from jitattn.runtime.configs import NamedConfig

_WIDTHS = (64, 96, 128, 192, 256, 512)
_SCORED_WIDTH = 80  # of the keys in `own_widths`, since a product sums over 16 columns at a time


def width_of(head_dim: int) -> int:
    """The head dimension that is compiled for. Its kernels serve narrower heads too, in place."""
    return next(width for width in _WIDTHS if head_dim <= width)


@dataclass(frozen=True)
class Config(NamedConfig):
    """A call takes the first of `decode` and `drafts` whose tile holds each request's rows, or `prefill`.

    A request's rows are its query tokens times the heads that share a KV head. Beside another family's
    `prefill`, `decode` takes only requests that fit its folded tile. Where `apart`, a call that takes
    `prefill` first launches `decode` for the requests that fit it. `prompts` takes the place of `prefill`
    in a large batch of short causal prompts.
    """

    prefill: AnyTiling
    decode: Tiling | None = None
    drafts: Tiling | None = None
    prompts: WgmmaTiling | None = None
    apart: bool = True
    width: int = 0  # that its wgmma kernel is compiled for, where that is narrower than `width_of` says

    def tilings(self) -> list[AnyTiling]:
        """One for each of its kernels, in the order of its variants."""
        return [x for x in dict.fromkeys((self.decode, self.drafts, self.prompts, self.prefill)) if x]


def _features(key: KernelKey) -> dict[str, Any]:
    """The builders' parameters that the call decides. Those that it does not use are left out."""
    fields, head_dim = key.fields, key["head_dim"]
    features: dict[str, Any] = {"dtype": key.dtype, "width": width_of(head_dim)}
    if fields.get("value_dim", "auto") not in ("auto", head_dim):
        features["value_width"] = fields["value_dim"]
    if fields.get("softcap"):
        features["softcap"] = True
    if fields.get("batch_invariant"):
        features["invariant"] = True
    if fields.get("query_masks"):
        features["query_masks"] = True
    if fields.get("kv_dtype") == "fp8":
        features["fp8_alignment"] = 8 if head_dim % 16 else 16
    return features


def _is_plain(key: KernelKey) -> bool:
    return _features(key).keys() == {"dtype", "width"}


def own_widths(key: KernelKey) -> list[int]:
    """On wgmma, the heads of 72 and 80 that vision towers have are worth kernels of their own."""
    if key["head_dim"] <= 64 or key.fields.get("kv_dtype") == "fp8":
        return []
    return [width for width in ((72, 80) if _is_plain(key) else (80,)) if key["head_dim"] <= width]


def candidates(key: KernelKey) -> list[Config]:
    facts = ARCHITECTURES[key.arch]
    features = _features(key)
    fp8, width = "fp8_alignment" in features, features["width"]
    widths = (width, features.get("value_width", width))
    decode, *prefill = tilings.mma_sync(facts, width, fp8)
    has_options = features.keys() & {"softcap", "invariant", "query_masks"}  # each of which takes registers
    if has_options:
        prefill = [tiling for tiling in prefill if tiling.warp_rows == 16]
    if WGMMA in facts.families:
        crowded = width == 64 and ("softcap" in features or features.keys() >= {"query_masks", "invariant"})
        wgmma = tilings.wgmma(widths, fp8, crowded)
        prompts = tilings.SHORT_PROMPTS if _is_plain(key) and width == 128 else None
        longer = tilings.LONGER_STEPS if _is_plain(key) else {}
        alone = Config("wgmma", WGMMA, longer.get(width, wgmma), prompts=prompts)
        if width == 64 and not has_options:  # more blocks hide the latency of its short steps
            decode = decode._replace(blocks_per_sm=3)
        both = replace(alone, name="wgmma-mma-decode", decode=decode, apart=False)
        configs = [both, alone] if width <= 128 else [alone, both]  # as they compare between a model's layers
        if fp8:  # widening through shared memory is slower than memory delivers FP8
            configs = [both]
        for own in reversed(own_widths(key)):
            tiling = longer.get(own, wgmma)
            configs.insert(0, replace(configs[0], name=f"wgmma-{own}", width=own, prefill=tiling))
    else:
        configs = [Config(f"mma-{x.tile_rows}rows", MMA_SYNC, x, decode, prefill[-1]) for x in prefill]

    if "invariant" in features:  # one kernel for all sizes, which no tuning can replace
        return [Config("invariant", configs[0].family, configs[0].prefill)]
    spills = fp8 and (features["fp8_alignment"] == 8 or features.keys() & {"value_width", "query_masks"})
    if TCGEN05 in facts.families and not spills:
        # Decode stays on mma.sync, which multiplies 16 rows four times as fast as memory delivers their keys.
        tensor_tilings = tilings.TCGEN05_TILINGS.get(widths, [])
        if "query_masks" in features:  # two tiles of rows would spill
            tensor_tilings = tensor_tilings[1:]
        configs += [Config(f"tcgen05-{x.tile_rows}rows", TCGEN05, x, decode) for x in tensor_tilings]
    return configs


def variants(key: KernelKey, config: Config) -> list[Variant]:
    facts = ARCHITECTURES[key.arch]

    def variant(tiling: AnyTiling) -> Variant:
        family = {WgmmaTiling: WGMMA, TensorTiling: TCGEN05, Tiling: MMA_SYNC}[type(tiling)]
        params = _features(key) | tiling._asdict()
        if family == WGMMA and config.width:
            params["width"] = _SCORED_WIDTH
            params |= {"value_width": config.width} if config.width < _SCORED_WIDTH else {}
        if family == TCGEN05:
            params["polynomial"] = facts.slow_exp
        if tiling == config.decode and tiling.tile_rows > tilings.FOLDED_ROWS:
            params["folds"] = True
        if family == MMA_SYNC:
            params |= {"pdl": facts.pdl} | ({"native_fp8": facts.fp8} if "fp8_alignment" in params else {})
        return Variant(f"jitattn.kernels.paged_attention.{family}:build", **params)

    return [variant(tiling) for tiling in config.tilings()]
