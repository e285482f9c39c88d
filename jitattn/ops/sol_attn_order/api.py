"""`sol_attn_order`: the order in which a calibrated `sol_attn` takes each head's tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jitattn.ops._shared import arguments, lazy
from jitattn.ops.sol_attn_order.call import Call

if TYPE_CHECKING:
    from torch import Tensor

    from jitattn.ops.sol_attn.calibration import Calibration

lazy.expect("sol_attn_order")


def sol_attn_order(
    q: Tensor,
    k: Tensor,
    *,
    calibration: Calibration | None = None,
    sink_tokens: int = 0,
    sink_start: int | None = None,
) -> Tensor:
    """An order that puts like keys in one block, as int32 [B, KV heads, keys]: the token at each place.

    q, k, sink_tokens, sink_start: as `sol_attn` takes them. The blocks that overlap the sink stay put. Where
        keys outnumber queries, the last keys are the queries' own, and trade places only with each other.
    calibration: heads for which it chose raster order get 0, 1, 2 and so on. By default, none does.
    """
    content = None
    if calibration is not None:
        if not hasattr(calibration, "check_heads"):
            raise TypeError(f"calibration must be a jitattn.Calibration, got {type(calibration).__name__}")
        arguments.check_tensors(q=q, k=k)
        arguments.check_rank("q", q, "[B, T, H, D]")
        arguments.check_rank("k", k, "[B, T, H, D]")
        calibration.check_heads(q.shape[2], k.shape[2])
        content = calibration.on(q.device).content
    return lazy.sol_attn_order.run(Call(q, k, content, sink_tokens, sink_start))[0]
