"""The store in plain PyTorch. It never waits for a GPU."""

import torch
from torch import Tensor

from jitattn.ops.store_kv_cache.call import Call, stand_in

FP8 = torch.float8_e4m3fn
Scale = Tensor | float | None


def serve(call: Call) -> tuple[()]:
    k_cache, v_cache = call.caches()
    store_kv_cache(
        call.k,
        call.v,
        stand_in(k_cache, v_cache) if call.k_cache is None else k_cache,
        stand_in(v_cache, k_cache) if call.v_cache is None else v_cache,
        call.slot_mapping,
        call.k_scale if call.k_scales is None else call.k_scales,
        call.v_scale if call.v_scales is None else call.v_scales,
    )
    return ()


def quantize(x: Tensor, scale: Scale) -> Tensor:
    """The e4m3 codes of x [T, Hkv, D] over its heads' scales, as uint8."""
    if not isinstance(scale, Tensor):
        # On a GPU, torch divides by a number by multiplying with its reciprocal, which rounds twice.
        scale = x.new_full((1,), 1 if scale is None else scale, dtype=torch.float32)
    scaled = x.float() / scale.reshape(-1, 1)
    codes = scaled.clamp(-448, 448).to(FP8).view(torch.uint8)
    return codes.masked_fill(scaled.isnan(), 0x7F)  # the one NaN that the GPU's conversion gives


def store_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    """Write token i of k and v [T, Hkv, D] to slot `slot_mapping[i]`, where the caches have that slot."""
    if not k.numel() or not k_cache.numel():
        return
    if k_cache.dtype == FP8:
        k, v = quantize(k, k_scale), quantize(v, v_scale)
        k_cache, v_cache = k_cache.view(torch.uint8), v_cache.view(torch.uint8)
    if k_cache.dim() == 5:
        k = k.unflatten(2, (k_cache.shape[2], k_cache.shape[4]))
        k_cache, v_cache = k_cache.movedim(3, 1), v_cache.movedim(3, 1)
    pages, page_size = k_cache.shape[:2]
    slots = slot_mapping.long()
    stored = (slots >= 0) & (slots < pages * page_size)
    # Selecting the stored tokens would wait for their count. So a skipped token repeats the write of a
    # stored one, and if there is none, slot 0 is rewritten with what it holds.
    tokens = torch.where(stored, torch.arange(len(k), device=k.device), stored.int().argmax())
    slots = slots.masked_fill(~stored, 0)[tokens]
    for new, cache in ((k, k_cache), (v, v_cache)):
        owned = pages if cache.stride(0) else 1  # torch will not write to a page that is repeated
        cache[:owned][slots // page_size % owned, slots % page_size] = torch.where(
            stored.any(), new[tokens], cache[0, 0]
        )
