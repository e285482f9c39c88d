"""What the two nodes do with a call: run Sol-Attn, or measure it for a calibration."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitattn.integrations._shared.video.calibration import (
    CalibratedTransformer,
    ModelCalibration,
    check_heads,
)
from jitattn.integrations._shared.video.orders import KeptOrders, PassOrders
from jitattn.integrations._shared.video.outcomes import log
from jitattn.integrations._shared.video.survey import Survey, calibrated
from jitattn.integrations.comfyui import files, models
from jitattn.integrations.comfyui.patch import Attention, Patch, Server


def _lasting() -> AbstractContextManager[Any]:
    """ComfyUI records a pass's allocations and replays them, so what outlives the pass must stay out."""
    return getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", nullcontext)()


class Sparse(Patch):
    def __init__(self, network: Any, inputs: dict[str, Any], calibration: ModelCalibration | None) -> None:
        super().__init__(network, inputs)
        self.dense_layers, self.orders = inputs["dense_layers"], KeptOrders(inputs["keep_order"], _lasting)
        self.options = {"precision": inputs["precision"]}  # keywords of `sol_attn`
        self.calibrations = {}
        if calibration is None:
            self.options["tau"] = inputs["tau"]
        else:
            self.options["thresh_type"] = calibration.thresh_type
            self.calibrations = dict(
                enumerate(calibration.layers_for(network, "", models.count_layers(network)))
            )

    def reason_against(self, layer: int, heads: int) -> str | None:
        if calibration := self.calibrations.get(layer):
            check_heads(calibration, layer, heads)
        if layer in self.dense_layers:
            return "dense_layers"
        return "calibration" if self.calibrations and not calibration else None

    def begin_pass(self, noise: float, options: Mapping[str, Any], device: torch.device) -> Server:
        for calibration in filter(None, self.calibrations.values()):
            calibration.on(device)  # ahead of the pass, since these tensors last
        return partial(self._attend, self.orders.begin_pass(noise, tuple(options.get("uuids", ()))))

    def _attend(self, orders: PassOrders, call: Attention) -> Any:
        options = self.options
        if calibration := self.calibrations.get(call.layer):
            orderer = partial(orders.of, call.layer, calibration)
            options = options | {"calibration": calibration, "orderer": orderer}
        return call.piece.attend(call.q, call.k, call.v, scale=call.scale, **options)

    def end_run(self, finished: bool) -> None:
        self.orders.clear()


class Calibrating(Patch):
    """Each run of a sampler adds to the measurements, and rewrites the file that the first one made."""

    def __init__(self, network: Any, inputs: dict[str, Any], budget: dict[str, float]) -> None:
        super().__init__(network, inputs)
        self.name, self.budget, self.path = inputs["name"], budget, ""
        self.surveys = [Survey(budget) for _ in range(models.count_layers(network))]
        self.transformer = CalibratedTransformer.of("", network, [])
        if not self.surveys:
            raise ValueError(f"model must have a list of blocks, and {type(network).__name__} has none")

    def begin_pass(self, noise: float, options: Mapping[str, Any], device: torch.device) -> Server:
        return self._see

    def _see(self, call: Attention) -> Tensor | None:
        if call.layer >= len(self.surveys):
            raise ValueError(
                f"min_tokens must leave one call for each of the model's {len(self.surveys)} blocks, but "
                "more look like self-attention: raise it above the length of the text and the audio"
            )
        self.surveys[call.layer].see([call.piece], call.q, call.k, call.v, {"scale": call.scale})
        return None

    def end_run(self, finished: bool) -> None:
        if not finished:
            return
        curves = [survey.curves() for survey in self.surveys]
        if not any(curves):
            causes = self.tally.causes(self.tally.run) or "none"
            raise ValueError(f"no call of this run could be calibrated. Its dense calls: {causes}")
        layers = tuple(None if x is None else calibrated(x, self.budget) for x in curves)
        calibration = ModelCalibration("diag", (self.transformer._replace(layers=layers),))
        self.path = self.path or files.new_path(self.name)
        calibration.save(self.path)
        log.info("wrote %s. %s", self.path, calibration)
