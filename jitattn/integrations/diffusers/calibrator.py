"""Calibrates the layers of a model, or of a pipeline's models, from one dense run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from diffusers.utils import logging
from torch import nn

from jitattn.integrations._shared.video.calibration import CalibratedTransformer
from jitattn.integrations._shared.video.survey import Survey, calibrated
from jitattn.integrations.diffusers import models, ranks
from jitattn.integrations.diffusers.layers import Attention, Probe
from jitattn.integrations.diffusers.steps import Clock


def _see(survey: Survey, call: Attention) -> None:
    survey.see(call.pieces, call.q, call.k, call.v, call.options)


class Calibrator:
    def __init__(self, named: dict[str, nn.Module], budget: dict[str, float]) -> None:
        self.named, self.budget = named, budget
        self.surveys = [[Survey(budget) for _ in models.self_attention(x)] for x in named.values()]

    def probes(self) -> list[list[Probe]]:
        return [[partial(_see, survey) for survey in layers] for layers in self.surveys]

    @contextmanager
    def progress(self, target: Any, clock: Clock, shown: bool) -> Iterator[None]:
        """A bar of the steps, on the first rank. Only a pipeline tells how many there will be."""
        if not shown or not logging.is_progress_bar_enabled() or (dist.is_initialized() and dist.get_rank()):
            yield
            return
        surveys = [survey for layers in self.surveys for survey in layers]
        begun = 0

        def show() -> None:
            measured = sum(bool(survey.measured) for survey in surveys)
            bar.set_postfix_str(f"{measured} of {len(surveys)} layers measured", refresh=False)
            bar.update(begun - bar.n)

        def on_step(step: int) -> None:
            nonlocal begun
            if step == 0 and (count := models.steps_of(target)):
                bar.total = begun + count
            show()
            begun += 1

        with logging.tqdm(desc="Calibrating Sol-Attn", unit="step") as bar:
            clock.on_step = on_step
            yield
            show()

    def finish(self) -> tuple[CalibratedTransformer, ...]:
        results = []
        for (name, model), surveys in zip(self.named.items(), self.surveys, strict=True):
            layers = []
            for layer, survey in zip(models.self_attention(model), surveys, strict=True):
                curves = ranks.all_heads(
                    survey.curves(), getattr(layer.module.processor, "_parallel_config", None)
                )
                layers.append(None if curves is None else calibrated(curves, self.budget))
            results.append(CalibratedTransformer.of(name, model, layers))
        return tuple(results)
