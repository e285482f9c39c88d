"""`store_kv_cache`: write new keys and values into a paged cache."""

from __future__ import annotations

from numbers import Real
from typing import TYPE_CHECKING

from jitattn.ops._shared import arguments, lazy
from jitattn.ops.store_kv_cache.call import Call

if TYPE_CHECKING:
    from torch import Tensor

lazy.expect("store_kv_cache")


def store_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Write token i to page `slot // S` at offset `slot % S`, where `slot = slot_mapping[i]`.

    k, v: [T, Hkv, D], fp16 or bf16. D is a multiple of 8. In the unified layout, v's may be less than k's.
    k_cache, v_cache: both [pages, S, Hkv, D] (unified), or [pages, Hkv, D/x, S, x] and
        [pages, Hkv, D, S] (distinct). Their dtype is k's, or float8_e4m3fn.
    slot_mapping: [T], int32 or int64. A slot that is negative or past the cache's end is skipped.
        Where tokens share a slot, each element comes from any one of them.
    k_scale, v_scale: for float8_e4m3fn caches, which get x / scale, rounded to nearest even and saturating
        at ±448. Each is a positive number, or an fp32 tensor of one element or [Hkv]; the default is 1.
    """
    k_number, k_scales = (None, None) if k_scale is None else _number_or_tensor("k_scale", k_scale)
    v_number, v_scales = (None, None) if v_scale is None else _number_or_tensor("v_scale", v_scale)
    if not lazy.torch.compiler.is_compiling():
        lazy.store_kv_cache.serve(
            Call(k, v, k_cache, v_cache, slot_mapping, k_number, v_number, k_scales, v_scales)
        )
        return
    arguments.check_tensors(k=k, k_cache=k_cache, v_cache=v_cache)
    scales = _as_tensor(k_number, k_scales, k), _as_tensor(v_number, v_scales, k)
    # Where one op writes two views of one allocation, as engines make K and V, Inductor copies it. Dynamo
    # neither tells nor guards whether two tensors share one, so every traced call is an op for each cache.
    lazy.store_kv_cache.run(Call(k, v, k_cache, None, slot_mapping, None, None, *scales, spared=v_cache))
    lazy.store_kv_cache.run(Call(k, v, None, v_cache, slot_mapping, None, None, *scales, spared=k_cache))


def _number_or_tensor(name: str, scale: Tensor | float) -> tuple[float | None, Tensor | None]:
    if isinstance(scale, lazy.torch.Tensor):
        return None, scale
    if not isinstance(scale, float | int | Real):
        raise TypeError(f"{name} must be a tensor or a number, got {type(scale).__name__}")
    if not 2.0**-126 <= (number := float(scale)) <= 2.0**127:
        raise ValueError(f"{name} must be positive and within fp32's range, got {scale}")
    return number, None


def _as_tensor(number: float | None, tensor: Tensor | None, k: Tensor) -> Tensor | None:
    """As a field, or with `new_full`, each new number would compile the graph again."""
    return tensor if number is None else k.new_ones((1,), dtype=lazy.torch.float32) * number
