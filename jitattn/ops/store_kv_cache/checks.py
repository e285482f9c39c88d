"""The checks of a call's arguments."""

from torch import Tensor

from jitattn.ops._shared import arguments
from jitattn.ops._shared.arguments import HALVES, short_name
from jitattn.ops.store_kv_cache.call import Call
from jitattn.ops.store_kv_cache.config import LAYOUTS, MAX_ELEMENTS, MAX_SLOTS


def checked(call: Call) -> Call:
    """The call with a number for each scale. Where a cache is spared, the other's tokens serve as both."""
    k, v, slots, (k_cache, v_cache) = call.k, call.v, call.slot_mapping, call.caches()
    arguments.check_tensors(k=k, v=v, k_cache=k_cache, v_cache=v_cache, slot_mapping=slots)
    arguments.check_rank("k", k, "[T, Hkv, D]")
    tokens, heads, head_dim = k.shape
    if head_dim % 8 or not head_dim:
        raise ValueError(f"k's last size must be a positive multiple of 8, got {head_dim}")
    if k.numel() > MAX_ELEMENTS:
        raise ValueError(f"k has over 2**32 elements; divide its {tokens} tokens")
    dtype = arguments.check_dtype("k", k.dtype, HALVES)
    arguments.check_dtype("v", v.dtype, (dtype,))
    is_narrow = k_cache.dim() == 4 and v.dim() == 3 and 0 < v.shape[2] < head_dim and not v.shape[2] % 8
    value_dim = v.shape[2] if is_narrow else head_dim
    arguments.check_shape("v", v, (tokens, heads, value_dim), "[T, Hkv, D]")
    arguments.check_dtype("slot_mapping", slots.dtype, ("int32", "int64"))
    arguments.check_shape("slot_mapping", slots, (tokens,), "[T]")
    cache_dtype = arguments.check_dtype("k_cache", k_cache.dtype, (dtype, "fp8"))
    arguments.check_dtype("v_cache", v_cache.dtype, (cache_dtype,))
    _check_caches(k_cache, v_cache, heads, head_dim, value_dim)
    k_scale = _check_scale("k_scale", call.k_scale, call.k_scales, k, k_cache)
    v_scale = _check_scale("v_scale", call.v_scale, call.v_scales, k, k_cache)
    if call.v_cache is None:
        return call._replace(v=k, k_scale=k_scale, v_scale=k_scale, v_scales=call.k_scales)
    if call.k_cache is None:
        return call._replace(k=v, k_scale=v_scale, v_scale=v_scale, k_scales=call.v_scales)
    return call._replace(k_scale=k_scale, v_scale=v_scale)


def _check_caches(k_cache: Tensor, v_cache: Tensor, heads: int, head_dim: int, value_dim: int) -> None:
    shape = k_cache.shape
    layout = LAYOUTS.get(len(shape))
    if layout is None or (layout == "distinct" and shape[2] * shape[4] != head_dim):
        raise ValueError(
            "k_cache must have shape [pages, S, Hkv, D] or [pages, Hkv, D/x, S, x] "
            f"with D = {head_dim}, got {list(shape)}"
        )
    if (slots := shape[0] * shape[1 if layout == "unified" else 3]) > MAX_SLOTS:
        raise ValueError(f"k_cache must have at most 2**31 slots, got {slots}")
    if layout == "distinct":
        check_distinct_shapes(k_cache, v_cache, heads, head_dim)
        return
    for name, cache, width in (("k_cache", k_cache, head_dim), ("v_cache", v_cache, value_dim)):
        arguments.check_shape(name, cache, (*shape[:2], heads, width), "[pages, S, Hkv, D]")
        arguments.check_aligned_rows(name, cache, 8 * cache.element_size())  # a thread writes 8 elements


def check_distinct_shapes(k_cache: Tensor, v_cache: Tensor, heads: int, head_dim: int) -> None:
    pages, _, _, page_size, x = k_cache.shape
    expected = (pages, heads, head_dim // max(1, x), page_size, x)
    arguments.check_shape("k_cache", k_cache, expected, "[pages, Hkv, D/x, S, x]")
    arguments.check_shape("v_cache", v_cache, (pages, heads, head_dim, page_size), "[pages, Hkv, D, S]")


def _check_scale(name: str, number: float | None, tensor: Tensor | None, k: Tensor, k_cache: Tensor) -> float:
    """The number that serves where there is no tensor. Reading a tensor's values would wait for the GPU."""
    if (number is not None or tensor is not None) and short_name(k_cache.dtype) != "fp8":
        raise ValueError(f"{name} is only for float8_e4m3fn caches, and k_cache has dtype {k_cache.dtype}")
    if tensor is not None:
        arguments.check_tensors(k=k, **{name: tensor})
        arguments.check_dtype(name, tensor.dtype, ("fp32",))
        if tensor.numel() != 1 and tensor.shape != (k.shape[1],):
            raise ValueError(
                f"{name} must have one element, or shape [Hkv] = [{k.shape[1]}], got {list(tensor.shape)}"
            )
    return 1.0 if number is None else number
