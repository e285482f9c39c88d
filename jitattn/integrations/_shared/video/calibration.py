"""`ModelCalibration`: a `Calibration` for each layer of one or more transformers, and its JSON file."""

from __future__ import annotations

import json
import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from torch import nn

from jitattn.core.errors import brief
from jitattn.integrations._shared.video import weights
from jitattn.integrations._shared.video.outcomes import log
from jitattn.ops.sol_attn.calibration import Calibration
from jitattn.ops.sol_attn.checks import check_thresh_type

FORMAT, VERSION = "jitattn-sol-attn-calibration", 1
MAX_BYTES = 4 * 2**20  # Wan 2.2's two transformers take a hundredth of it
_MAX_TRANSFORMERS = 16


class CalibratedLayer(NamedTuple):
    calibration: Calibration
    error: float  # as expected from the calls that were measured
    density: float


class CalibratedTransformer(NamedTuple):
    name: str  # in its pipeline, or ""
    model: str  # such as "diffusers.WanTransformer3DModel" or "comfy.WanModel"
    weights: weights.Samples
    layers: tuple[CalibratedLayer | None, ...]  # None was not measured

    @classmethod
    def of(cls, name: str, model: nn.Module, layers: list[CalibratedLayer | None]) -> CalibratedTransformer:
        return cls(name, _class_of(model), weights.samples_of(model), tuple(layers))


def _class_of(model: nn.Module) -> str:
    """The program's own, since wrappers and users derive from it."""
    names = [f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(model).__mro__]
    return next((x for x in names if x.startswith(("diffusers.", "comfy."))), names[0])


@dataclass(frozen=True, repr=False)
class ModelCalibration:
    """What calibrating a model gives. Print it for a summary."""

    thresh_type: str
    transformers: tuple[CalibratedTransformer, ...]

    def __repr__(self) -> str:
        lines = []
        for each in self.transformers:
            layers = [x for x in each.layers if x is not None]
            line = f"{each.name or each.model}: {len(layers)} of {len(each.layers)} layers calibrated"
            if layers:
                orders = [order for x in layers for order in x.calibration.order]
                line += (
                    f", at a mean error of {fmean(x.error for x in layers):.3f} and density of "
                    f"{fmean(x.density for x in layers):.3f}; "
                    f"{orders.count('content') / len(orders):.0%} of heads in content order"
                )
            lines.append(line)
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """The file is replaced at once, so every rank may save to one path."""
        target = Path(path).expanduser().resolve()
        partial = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            partial.write_text(self._text(), encoding="utf-8")
            partial.replace(target)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        finally:
            partial.unlink(missing_ok=True)

    def _text(self) -> str:
        """A layer takes one line."""
        parts = []
        for each in self.transformers:
            fields = json.dumps({"name": each.name, "model": each.model, "weights": each.weights})
            layers = ",\n".join(f"    {json.dumps(_layer_data(x))}" for x in each.layers)
            parts.append(f'  {fields[:-1]}, "layers": [\n{layers}\n  ]}}')
        fields = json.dumps({"format": FORMAT, "version": VERSION, "thresh_type": self.thresh_type})
        return fields[:-1] + ', "transformers": [\n' + ",\n".join(parts) + "\n]}\n"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> ModelCalibration:
        """A file that cannot be used raises a ValueError that says where, and why."""
        with Path(path).expanduser().open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
        try:
            return _parse(raw)
        except ValueError as error:
            raise ValueError(f"calibration {os.fspath(path)!r} cannot be used: {error}") from None

    def layers_for(self, model: nn.Module, name: str, count: int) -> list[Calibration | None]:
        """Of the transformer that fits a model with so many layers, and that name in its pipeline."""
        kind = _class_of(model)
        program = kind.partition(".")[0] + "."
        fits = [
            each
            for each in self.transformers
            if len(each.layers) == count and (each.model == kind or not each.model.startswith(program))
        ]
        if not fits:
            made = " and ".join(f"{brief(x.model)} with {len(x.layers)} layers" for x in self.transformers)
            raise ValueError(f"calibration is for another model: {made}, and this is {kind!r} with {count}")
        fits = [each for each in fits if name and each.name == name] or fits
        scores = [weights.likeness(each.weights, model) for each in fits]
        sums = [sum(x) for x in scores]
        if sums.count(max(sums)) > 1:
            names = " and ".join(brief(each.name) for each in fits)
            raise ValueError(
                f"calibration holds {names}, and the weights do not tell which this model is: "
                "pass their pipeline, or calibrate this model alone"
            )
        best = sums.index(max(sums))
        if scores[best] and max(scores[best]) < weights.ALIKE:
            log.warning(
                "calibration seems to be for another checkpoint than this %s: their weights differ, so its "
                "errors will too. Calibrate this one",
                kind,
            )
        return [layer and layer.calibration for layer in fits[best].layers]


def check_heads(calibration: Calibration, layer: int, heads: int) -> None:
    if calibration.heads != heads:
        raise ValueError(
            f"calibration is for another model: its layer {layer} has {calibration.heads} heads, "
            f"and this one's has {heads}"
        )


def _layer_data(layer: CalibratedLayer | None) -> dict[str, Any] | None:
    if layer is None:
        return None
    return {"error": round(layer.error, 5), "density": round(layer.density, 5), **layer.calibration.to_dict()}


def _parse(raw: bytes) -> ModelCalibration:
    if len(raw) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB, which no calibration is")
    try:
        data = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is damaged, or is not JSON: {error}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f'it is not a calibration of a model, whose "format" is "{FORMAT}"')
    if data.get("version") != VERSION:
        raise ValueError(
            f"its version is {brief(data.get('version'))}, and this jitattn reads version {VERSION}: "
            "upgrade jitattn, or calibrate again"
        )
    _, _, thresh_type, parts = _fields(
        data, "the file", format=str, version=int, thresh_type=str, transformers=list
    )
    check_thresh_type(thresh_type[:60])
    if not 0 < len(parts) <= _MAX_TRANSFORMERS:
        raise ValueError(f"transformers must have 1 to {_MAX_TRANSFORMERS} items, got {len(parts)}")
    return ModelCalibration(
        thresh_type, tuple(_transformer(part, f"transformers[{i}]") for i, part in enumerate(parts))
    )


def _transformer(data: Any, where: str) -> CalibratedTransformer:
    name, model, samples, layers = _fields(data, where, name=str, model=str, weights=list, layers=list)
    if len(samples) > weights.SAMPLES or not all(
        isinstance(row, list) and len(row) == weights.LENGTH and all(_is_within(x, -1, 1) for x in row)
        for row in samples
    ):
        raise ValueError(
            f"{where}.weights must hold up to {weights.SAMPLES} lists, each of {weights.LENGTH} numbers "
            "from -1 to 1"
        )
    parsed = tuple(_layer(layer, f"{where}.layers[{i}]") for i, layer in enumerate(layers))
    return CalibratedTransformer(name, model, tuple(map(tuple, samples)), parsed)


def _layer(data: Any, where: str) -> CalibratedLayer | None:
    if data is None:
        return None
    error, density, tau, order = _fields(data, where, error=object, density=object, tau=list, order=list)
    for name, value in (("error", error), ("density", density)):
        if not _is_within(value, 0, 1e30):
            raise ValueError(f"{where}.{name} must be a finite number, 0 or more, got {brief(value)}")
    try:
        return CalibratedLayer(Calibration.from_dict({"tau": tau, "order": order}), error, density)
    except ValueError as fault:
        raise ValueError(f"in {where}, {fault}") from None


def _is_within(value: Any, low: float, high: float) -> bool:
    return type(value) in (int, float) and low <= value <= high


def _fields(data: Any, where: str, /, **kinds: type) -> list[Any]:
    if not isinstance(data, dict):
        raise ValueError(f"{where} must be an object, got {brief(data)}")
    for key in [*kinds, *data]:
        if key not in data or key not in kinds:
            raise ValueError(f"{where} {'has the unknown' if key in data else 'lacks the'} key {brief(key)}")
        if not isinstance(data[key], kinds[key]):
            raise ValueError(
                f"in {where}, {key} must be of type {kinds[key].__name__}, got {brief(data[key])}"
            )
    return [data[key] for key in kinds]
