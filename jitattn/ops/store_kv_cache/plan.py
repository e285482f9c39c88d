"""From a checked call to its plan."""

import torch

from jitattn.ops._shared.arguments import has_aligned_rows, short_name
from jitattn.ops._shared.plans import Plan
from jitattn.ops.store_kv_cache.call import Call, stand_in
from jitattn.ops.store_kv_cache.config import LAYOUTS, STORE_KV_CACHE


def make(call: Call, plan: Plan) -> None:
    k_cache, v_cache = call.caches()
    if not k_cache.numel():
        return
    layout, is_fp8 = LAYOUTS[k_cache.dim()], short_name(k_cache.dtype) == "fp8"
    choices = (short_name(call.k.dtype), layout, "fp8" if is_fp8 else "auto")
    _, kernels = plan.select(STORE_KV_CACHE, *call.k.shape, *choices)
    if kernels is None:
        return
    # Each of the four launchers takes some of these.
    plan.named.update(
        k=plan.rows(call.k),
        v=plan.rows(call.v),
        k_cache=plan.apply(stand_in, k_cache, v_cache) if call.k_cache is None else k_cache,
        v_cache=plan.apply(stand_in, v_cache, k_cache) if call.v_cache is None else v_cache,
        **plan.strided(call.slot_mapping, "mapping", "step"),
        wide=call.slot_mapping.dtype == torch.int64,
        vectors=k_cache.shape[-1] % 8 == 0 and has_aligned_rows(k_cache, 8 * k_cache.element_size()),
        **plan.strided(call.k_scales, "k_scales", "k_scale_step"),
        **plan.strided(call.v_scales, "v_scales", "v_scale_step"),
    )
    plan.launch(kernels[0], f"jitattn.kernels.store_kv_cache.{layout}:{'launch_fp8' if is_fp8 else 'launch'}")
