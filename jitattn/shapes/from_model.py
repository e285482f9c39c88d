"""The shapes that serving a model needs, from its config.

The batch and the lengths are left out, which means all of them. Latent and block-sparse layers that no kernel
serves are left out with a warning. Anything else that the operators cannot serve is an error.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jitattn.core.errors import brief
from jitattn.core.fields import dtype_name
from jitattn.runtime import registry
from jitattn.shapes.model_config import HEADS, Config
from jitattn.shapes.schema import VERSION

Entry = dict[str, Any]

_BLOCK_SPARSE = ("sparse_attention_config", "index_topk_blocks", "indexer_budget")  # MiniMax-M3, Qwen4
_HALVES = ("bf16", "fp16")
_QUANTISED = ("fp8", "nvfp4")
_IMAGE_SPANS = ("bagel", "gemma3", "molmo2", "molmo3", "moondream3", "paligemma", "shieldgemma2")
_LATENT_RANK, _ROPE_DIM = 512, 64  # of the one dense MLA cache that the kernels read
_NARROW_VALUES = (192, 128)  # the one pair of key and value widths that may differ
_SPARSE_PADDING = 64  # FlashMLA's callers pad the heads of sparse attention to a multiple of this


@dataclass(frozen=True)
class _Serving:
    tp: int
    page_size: int | None
    caches: tuple[str, ...]  # `auto` for one of the model's dtype, `fp8` and `nvfp4`
    dtypes: tuple[str, ...]
    batch_invariant: bool | None  # None leaves the field out

    @property
    def fp8_cache(self) -> bool:
        return "fp8" in self.caches

    @property
    def kv_dtypes(self) -> tuple[str, ...] | None:
        return self.caches if self.fp8_cache else None

    def heads(self, config: Config, total: int) -> int:
        if total % self.tp:
            raise config.error(f"--tp {self.tp} does not divide its {total} attention heads")
        return total // self.tp


def shapes_of(
    config: Config,
    *,
    tp: int = 1,
    page_size: int | None = None,
    kv_dtype: str = "auto",
    dtype: str = "auto",
    batch_invariant: bool = False,
    trees: bool = False,
    towers: bool = False,
) -> dict[str, Any]:
    """A shapes file, as a mapping, for one of `tp` ranks. It names no architecture.

    A program that holds a transformers config passes `Config(config.to_dict(), name)`.
    """
    for option, value in (("--tp", tp), ("--page-size", page_size)):
        if value is not None and not 1 <= value < 2**31:
            raise ValueError(f"{option} must be from 1 to 2**31 - 1, got {value}")
    nesting, cache = config.nesting(), _choose("--kv-dtype", kv_dtype, ("auto", *_HALVES, *_QUANTISED))
    dtypes = _dtypes(nesting, _choose("--dtype", dtype, ("auto", *_HALVES)))
    if cache in _HALVES:
        if cache not in dtypes:
            raise config.error(f"--kv-dtype must be fp8 or the model's dtype, {dtypes[0]}, got {cache}")
        dtypes = (cache,)
    serving = _Serving(tp, page_size, _caches(nesting, cache), dtypes, batch_invariant or None)
    if "_class_name" in config.fields:  # diffusers writes it, and transformers does not
        if page_size is not None or cache != "auto":
            raise config.error(
                "a diffusion model has no KV cache, so --page-size and --kv-dtype do not apply"
            )
        for option, given in (
            ("--batch-invariant", batch_invariant),
            ("--trees", trees),
            ("--towers", towers),
        ):
            if given:
                raise config.error(f"{option} does not apply to a diffusion model")
        entries = [_diffusion(config, serving)]
    else:
        if name := nesting[-1].first(*_BLOCK_SPARSE):
            message = (
                "%s: no kernel serves the sparse layers that %s describes, so only dense ones are covered"
            )
            logging.getLogger("jitattn").warning(message, config.source, name)
        layers = nesting[-1].layers()
        entries = [entry for x in layers for entry in _language(x, serving, trees or _has_spans(nesting, x))]
        if trees and not any(entry["op"] == "paged_attention" for entry in entries):
            raise config.error("--trees does not apply to MLA, whose drafts are a chain")
        if towers:
            widths = [width for x in nesting for width in x.tower_head_dims()]
            if not widths:
                raise config.error("--towers needs a vision_config, an audio_config or an encoder")
            entries += [_tower(config, width, dtypes, batch_invariant) for width in widths]
    return {"version": VERSION, "kernels": list({repr(entry): entry for entry in entries}.values())}


def shapes_of_tower(head_dim: int, dtype: str, batch_invariant: bool) -> dict[str, Any]:
    entry = _tower(Config({}, "a tower"), head_dim, (dtype,), batch_invariant)
    return {"version": VERSION, "kernels": [entry]}


def _tower(config: Config, head_dim: int, dtypes: tuple[str, ...], batch_invariant: bool) -> Entry:
    """For any number of heads, since an engine may give each rank all of a tower."""
    invariant = batch_invariant or None
    return _entry(config, "varlen_attention", head_dim=head_dim, dtype=dtypes, batch_invariant=invariant)


def _choose(option: str, value: str, allowed: tuple[str, ...]) -> str:
    if (name := dtype_name(value)) not in allowed:
        raise ValueError(f"{option} must be one of {', '.join(allowed)}, got {brief(value)}")
    return name


def _dtypes(nesting: list[Config], chosen: str) -> tuple[str, ...]:
    """An fp32 checkpoint, or one that does not say, may be served in either 16-bit type."""
    if chosen != "auto":
        return (chosen,)
    stated = {dtype_name(x.fields[name]) for x in nesting if (name := x.first("dtype", "torch_dtype"))}
    return tuple(name for name in _HALVES if name in stated) or _HALVES


def _caches(nesting: list[Config], chosen: str) -> tuple[str, ...]:
    """Engines differ in which declarations of an FP8 cache they honour, so one adds to the 16-bit cache."""
    if chosen != "auto":
        return (chosen,) if chosen in _QUANTISED else ("auto",)
    declared = {config.declared_cache() for config in nesting}
    if "nvfp4" in declared:
        raise nesting[0].error(
            "the checkpoint declares an NVFP4 KV cache, which only sparse MLA's kernels read: "
            "give the server a cache dtype, and pass it as --kv-dtype"
        )
    return ("auto", "fp8") if "fp8" in declared else ("auto",)


def _entry(config: Config, op: str, **fields: Any) -> Entry:
    """A field that is None is left out, and a tuple lists several values."""
    entry: Entry = {"op": op}
    for name, value in fields.items():
        if value is not None:
            values = list(dict.fromkeys(value)) if isinstance(value, tuple) else [value]
            try:
                values = [registry.find(op).fields[name].check(name, each) for each in values]
            except ValueError as error:
                raise config.error(f"{op} cannot serve this model: {error}") from None
            entry[name] = values if len(values) > 1 else values[0]
    return entry


def _diffusion(config: Config, serving: _Serving) -> Entry:
    heads = config.integer(*HEADS, "num_heads")
    if (head_dim := config.head_dim(heads)) not in (128, 64):
        raise config.error(
            f"sol_attn needs an attention_head_dim of 128 or 64, and this model's is {head_dim}"
        )
    narrow = None if head_dim == 128 else head_dim
    return _entry(
        config, "sol_attn", heads=serving.heads(config, heads), dtype=serving.dtypes, head_dim=narrow
    )


def _has_spans(nesting: list[Config], layer: Config) -> bool:
    """Whether the tokens of an image see each other in this kind of layer."""
    outer, text = nesting[0].fields, nesting[-1].fields
    if text.get("use_bidirectional_attention") == "vision":  # Gemma 4, but not in its wider, global layers
        return layer.fields.get("head_dim") == text.get("head_dim")
    return bool(outer.get("is_mm_prefix_lm", outer.get("model_type") in _IMAGE_SPANS))


def _language(layer: Config, serving: _Serving, masks: bool) -> Iterator[Entry]:
    total = layer.integer(*HEADS)
    heads = serving.heads(layer, total)
    nvfp4, v41 = "nvfp4" in serving.caches, str(layer.fields.get("model_type")).startswith("deepseek_v41")
    if nvfp4 and not (
        v41
        or (
            layer.first("index_topk") and layer.fields.get("qk_rope_head_dim") and layer.first("kv_lora_rank")
        )
    ):
        raise layer.error("--kv-dtype nvfp4 needs the sparse MLA of DeepSeek V3.2 or V4.1")
    if layer.fields.get("model_type") == "minicpm3":  # vLLM caches its expanded keys, and pads the values
        width = layer.integer("qk_nope_head_dim") + layer.integer("qk_rope_head_dim")
        yield from _paged(Config({}, layer.source), serving, heads, width, masks)
    elif cause := unserved_latents(layer):
        message = "%s: %s, so engines give these layers to their own backends, and they are left out"
        logging.getLogger("jitattn").warning(message, layer.source, cause)
    elif layer.first("kv_lora_rank"):
        yield from _latent(layer, serving, heads)
    elif layer.first("compress_ratios", "compress_rates"):  # DeepSeek V4, whose cache is always quantised
        # Engines give V4.1 its own formats on some cards, and V4's on others.
        formats = ("V41", "V41_FP4") if nvfp4 else ("auto", "V41") if v41 else ("auto",)
        yield from _sparse(layer, serving, heads, layer.head_dim(total), formats)
    else:
        yield from _paged(layer, serving, heads, layer.head_dim(total), masks)


def _paged(layer: Config, serving: _Serving, heads: int, head_dim: int, masks: bool) -> Iterator[Entry]:
    value_dim = layer.integer("v_head_dim") if layer.first("v_head_dim") else head_dim
    if value_dim != head_dim and (head_dim, value_dim) != _NARROW_VALUES:
        raise layer.error(
            f"paged_attention needs v_head_dim to equal head_dim {head_dim}, or 128 at 192, got {value_dim}"
        )
    cap = layer.fields.get("attn_logit_softcapping") or 0
    if type(cap) not in (int, float) or not 0 <= cap < math.inf:
        raise layer.error(f"attn_logit_softcapping must be a positive number or null, got {brief(cap)}")
    common, fp8 = {"head_dim": head_dim, "dtype": serving.dtypes}, serving.fp8_cache
    yield _entry(
        layer,
        "paged_attention",
        heads=heads,
        **common,
        value_dim=value_dim if value_dim != head_dim else None,
        page_size=serving.page_size,
        kv_dtype=("auto", "fp8") if fp8 else None,  # a pass with no cache, as when profiling, is `auto`
        softcap=True if cap else None,
        batch_invariant=serving.batch_invariant,
        query_masks=(False, True) if masks else None,
    )
    yield _entry(layer, "store_kv_cache", **common, layout="unified", kv_dtype=serving.kv_dtypes)


def unserved_latents(layer: Config) -> str | None:
    """Why no kernel reads this layer's latents, as with Mistral 4."""
    if not layer.first("kv_lora_rank"):
        return None
    rank, rope = layer.integer("kv_lora_rank"), layer.integer("qk_rope_head_dim", least=0)
    if rank == _LATENT_RANK and (rope == _ROPE_DIM or (rope == 0 and layer.first("index_topk"))):
        return None
    return f"MLA needs kv_lora_rank {_LATENT_RANK} and qk_rope_head_dim {_ROPE_DIM}, got {rank} and {rope}"


def _latent(layer: Config, serving: _Serving, heads: int) -> Iterator[Entry]:
    rank, rope = _LATENT_RANK, layer.integer("qk_rope_head_dim", least=0)
    if sparse := bool(layer.first("index_topk")):
        names = {"fp8": "auto" if rope else "V32_NO_ROPE", "nvfp4": "NVFP4"}
        yield from _sparse(
            layer, serving, heads, rank + rope, tuple(names[x] for x in serving.caches if x in names)
        )
    else:
        dtype = serving.dtypes * ("auto" in serving.caches) + ("fp8",) * serving.fp8_cache
        common = {"page_size": serving.page_size, "batch_invariant": serving.batch_invariant}
        yield _entry(layer, "mla_decode", heads=heads, dtype=dtype, **common)
        yield _entry(
            layer, "store_kv_cache", layout="unified", dtype=serving.dtypes, kv_dtype=serving.kv_dtypes
        )

    if serving.batch_invariant:  # prompts then read the latents too, so that they round as decoding does
        return
    # Dense prefill expands the latents, a chunk at a time. A sparse model uses it for short prompts.
    key_dim, value_dim = layer.integer("qk_nope_head_dim") + rope, layer.integer("v_head_dim")
    if key_dim != value_dim and (key_dim, value_dim) != _NARROW_VALUES:
        raise layer.error(f"varlen_attention cannot serve keys of {key_dim} with a v_head_dim of {value_dim}")
    dtypes = ("bf16",) if sparse else serving.dtypes
    narrow = value_dim if value_dim != key_dim else None
    yield _entry(layer, "varlen_attention", heads=heads, head_dim=key_dim, value_dim=narrow, dtype=dtypes)
    for each in dtypes:
        yield _entry(layer, "combine", dtype=each, out_dtype=each)


def _sparse(
    layer: Config, serving: _Serving, heads: int, head_dim: int, formats: tuple[str, ...]
) -> Iterator[Entry]:
    """Prefill's kernel also decodes from a 16-bit cache. `formats` are those of the quantised ones."""
    if "bf16" not in serving.dtypes:
        raise layer.error("sparse MLA runs only in bf16, and the dtype is fp16: pass --dtype bf16")
    padded = heads + -heads % _SPARSE_PADDING
    common = {"heads": (heads, padded), "head_dim": head_dim, "batch_invariant": serving.batch_invariant}
    yield _entry(layer, "mla_sparse_prefill", **common)
    if formats:
        yield _entry(
            layer, "mla_sparse_decode", **common, kv_format=None if formats == ("auto",) else formats
        )
