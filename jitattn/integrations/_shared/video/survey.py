"""Measures a few of one layer's calls during a dense run, and calibrates the layer from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from jitattn.integrations._shared.video.calibration import CalibratedLayer
from jitattn.integrations._shared.video.pieces import Piece
from jitattn.ops.sol_attn.calibrate import measure
from jitattn.ops.sol_attn.curves import Curves, choose

_PERIOD = 7  # odd, so that guidance's two passes take turns


def calibrated(curves: Curves, budget: dict[str, float]) -> CalibratedLayer:
    (calibration,) = choose([curves], **budget)
    return CalibratedLayer(calibration, *curves.predict(calibration))


class Survey:
    """It keeps nothing on the device."""

    def __init__(self, budget: dict[str, float]) -> None:
        self.budget, self.calls = budget, 0
        self.measured: list[Curves] = []

    def see(self, pieces: Sequence[Piece], q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
        """Whether it measured this call: the first, and then the middle one of each period."""
        call, self.calls = self.calls, self.calls + 1
        if call and call % _PERIOD != _PERIOD // 2:
            return False
        for piece in pieces:
            self.measured.append(
                measure(*piece.inputs(q, k, v), **piece.sink, dense_sink_queries=True, **options)
            )
        if not call and "density" in self.budget:  # one that is out of reach ends the run now
            calibrated(self.measured[0], self.budget)
        return True

    def curves(self) -> Curves | None:
        return Curves.mean(self.measured) if self.measured else None
