"""`sol_attn`: training-free sparse attention for video diffusion models."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jitattn.ops._shared import arguments, lazy
from jitattn.ops.sol_attn.calibration import MARGIN, Calibration
from jitattn.ops.sol_attn.call import Call
from jitattn.ops.sol_attn_order.api import sol_attn_order

if TYPE_CHECKING:
    from torch import Tensor

lazy.expect("sol_attn")

_TAU = 1.0


def sol_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    tau: float | Tensor = _TAU,
    thresh_type: str = "diag",
    kv_splits: int | str = 1,
    sink_tokens: int = 0,
    sink_start: int | None = None,
    dense_sink_queries: bool = False,
    return_density: bool = False,
    precision: str = "16bit",
    calibration: Calibration | None = None,
    order: Tensor | None = None,
) -> Any:
    """Attend exactly to the 64-token key blocks that score high, and to the rest through their means.

    q, k, v: [B, T, H, D], all bf16 or all fp16, with D 128 or 64. The result is contiguous, and like q.
        k and v may have fewer heads, which groups of q's share, and more tokens, of which q's are the last.
    scale: of the scores; D ** -0.5 by default.
    tau: the threshold, in standard deviations above a query block's mean score. Higher is sparser.
        An fp32 tensor [H] gives one for each head.
    thresh_type: "exact" takes that deviation from the keys' whole covariance, "diag" from its diagonal.
    kv_splits: 1 to 4, or "auto". It only divides the work.
    sink_tokens, sink_start: tokens whose blocks are always exact; the last keys if `sink_start` is None.
    dense_sink_queries: query blocks that overlap the sink attend to every block exactly.
    return_density: also return the share of exact blocks, as an fp32 tensor [B, H].
    precision: "int8" takes scores in 8 bits where that is safe. At D = 64 it warns once and uses 16.
    calibration: what `calibrate_sol_attn` chose for these heads, in place of `tau`.
    order: from `sol_attn_order`, for this call or a recent step. It spares a calibrated call that work.
    """
    if calibration is not None:
        tau = _calibrated_tau(calibration, q, k, tau)
        # A graph must not depend on a calibration's choices.
        if order is None and (lazy.torch.compiler.is_compiling() or "content" in calibration.order):
            order = sol_attn_order(
                q, k, calibration=calibration, sink_tokens=sink_tokens, sink_start=sink_start
            )
    head_tau = _for_each_head(tau, q)
    auto_splits = kv_splits == "auto"
    call = Call(
        q,
        k,
        v,
        scale,
        tau if head_tau is None else _TAU,  # type: ignore[arg-type]
        thresh_type,
        1 if auto_splits else kv_splits,  # type: ignore[arg-type]
        sink_tokens,
        sink_start,
        dense_sink_queries,
        return_density,
        precision,
        auto_splits,
        head_tau,
        order,
    )
    results = lazy.sol_attn.run(call)
    return results if return_density else results[0]


def _calibrated_tau(calibration: Calibration, q: Tensor, k: Tensor, tau: float | Tensor) -> Tensor:
    if not isinstance(calibration, Calibration):
        raise TypeError(f"calibration must be a jitattn.Calibration, got {type(calibration).__name__}")
    if isinstance(tau, lazy.torch.Tensor) or tau != _TAU:
        raise ValueError("a calibration has its own tau for each head: give tau or calibration, not both")
    arguments.check_tensors(q=q, k=k)
    arguments.check_rank("q", q, "[B, T, H, D]")
    arguments.check_rank("k", k, "[B, T, H, D]")
    calibration.check_heads(q.shape[2], k.shape[2])
    return calibration.on(q.device).tau


def _for_each_head(tau: Any, q: Tensor) -> Tensor | None:
    """`tau` as a vector, or None for a constant. A traced number that varies would make a graph a value."""
    torch = lazy.torch
    if type(tau) is not float:
        return tau if isinstance(tau, torch.Tensor) and tau.dim() else None
    if torch.compiler.is_compiling() and not torch.fx.experimental.symbolic_shapes.has_static_value(tau):
        return q.new_ones(1, dtype=torch.float32) * tau
    return None


def calibrate_sol_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    error: float | None = None,
    density: float | None = None,
    margin: float = MARGIN,
    scale: float | None = None,
    thresh_type: str = "diag",
    sink_tokens: int = 0,
    sink_start: int | None = None,
    dense_sink_queries: bool = False,
    rows: int | None = None,
) -> Calibration:
    """Choose a threshold and an order of the tokens for each head, for `sol_attn(..., calibration=)`.

    error: take the fewest exact blocks that keep within this. It is each head's relative L2 distance from
        dense attention, as a root mean square over the heads.
    density: in its place, take the least error that this share of exact blocks allows.
    margin: the share of `error` to keep back, since choices that fit these inputs err more on others.
    rows: how many queries of each head to try. By default 128, or more below 8,192 keys.
    The rest are as `sol_attn` takes them. Give it the same ones.
    """
    from jitattn.ops.sol_attn.calibrate import measure
    from jitattn.ops.sol_attn.curves import check_budget, choose

    check_budget(error, density, margin=margin)
    curves = measure(
        q,
        k,
        v,
        scale=scale,
        thresh_type=thresh_type,
        sink_tokens=sink_tokens,
        sink_start=sink_start,
        dense_sink_queries=dense_sink_queries,
        rows=rows,
    )
    return choose([curves], error=error, density=density, margin=margin)[0]
