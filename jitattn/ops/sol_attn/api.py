"""`sol_attn`: training-free sparse attention for video diffusion models."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jitattn.ops._shared import lazy
from jitattn.ops.sol_attn.call import Call

if TYPE_CHECKING:
    from torch import Tensor

lazy.expect("sol_attn")


def sol_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    tau: float = 1.0,
    thresh_type: str = "diag",
    kv_splits: int | str = 1,
    sink_tokens: int = 0,
    sink_start: int | None = None,
    dense_sink_queries: bool = False,
    return_density: bool = False,
    precision: str = "16bit",
) -> Any:
    """Attend exactly to the 64-token key blocks that score high, and to the rest through their means.

    q, k, v: [B, T, H, D], all bf16 or all fp16, with D 128 or 64. The result is a contiguous one.
    scale: of the scores; D ** -0.5 by default.
    tau: the threshold, in standard deviations above a query block's mean score. Higher is sparser.
    thresh_type: "exact" takes that deviation from the keys' whole covariance, "diag" from its diagonal.
    kv_splits: 1 to 4, or "auto". It only divides the work.
    sink_tokens, sink_start: tokens whose blocks are always exact; the last ones if `sink_start` is None.
    dense_sink_queries: query blocks that overlap the sink attend to every block exactly.
    return_density: also return the share of exact blocks, as an fp32 tensor [B, H].
    precision: "int8" takes scores in 8 bits where that is safe. At D = 64 it warns once and uses 16.
    """
    auto_splits = kv_splits == "auto"
    call = Call(
        q,
        k,
        v,
        scale,
        tau,
        thresh_type,
        1 if auto_splits else kv_splits,  # type: ignore[arg-type]
        sink_tokens,
        sink_start,
        dense_sink_queries,
        return_density,
        precision,
        auto_splits,
    )
    results = lazy.sol_attn.run(call)
    return results if return_density else results[0]
