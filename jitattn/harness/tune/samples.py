"""The sizes that stand for a shapes file in each class of shape."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jitattn.core.artifact import Artifact
from jitattn.core.fields import Size
from jitattn.core.keys import KernelKey, Variant
from jitattn.harness import problems
from jitattn.harness.problem import Tunable
from jitattn.runtime.configs import NamedConfig
from jitattn.runtime.operator import Operator
from jitattn.shapes.needs import served_keys
from jitattn.shapes.schema import Request

_NO_END = Size().max


class Sample(NamedTuple):
    """`ranged` names the sizes that the file leaves open. A sample that is not `timed` is only checked."""

    key: KernelKey
    ranged: tuple[str, ...]
    timed: bool


@dataclass
class Task:
    """One class of shape. `faults` has a status and a detail for each config that is out of the running."""

    operator: Operator
    shape_class: str
    samples: list[Sample] = field(default_factory=list)
    faults: dict[str, dict[str, Any]] = field(default_factory=dict)

    def configs(self) -> dict[str, list[NamedConfig]]:
        """By name, as each sample has them: the settings may differ."""
        found: dict[str, list[NamedConfig]] = {}
        for key, _, _ in self.samples:
            for config in self.operator.candidates(key):
                found.setdefault(config.name, []).append(config)
        return found

    def artifacts(self) -> dict[str, list[Artifact]]:
        """What each config needs, by its name."""
        needs: dict[str, dict[Variant, KernelKey]] = {}
        for key, _, _ in self.samples:
            for config, variants in self.operator.options(key).items():
                needs.setdefault(config.name, {}).update(dict.fromkeys(variants, key))
        return {name: [Artifact(key, variant) for variant, key in x.items()] for name, x in needs.items()}

    def defaults(self) -> set[str]:
        return {self.operator.candidates(sample.key)[0].name for sample in self.samples}


def _fit(size: Size, span: tuple[int, int], wanted: int | None) -> int:
    """The nearest size that a range allows. With none wanted, its end; or the last edge if it has no end."""
    (low, high), step = span, size.multiple_of
    if wanted is None:
        wanted = high if high < _NO_END else max((low, *size.edges))
    return min(max(wanted - wanted % step, low + -low % step), high - high % step)


def _typical(request: Request, pairing: str, tunable: Tunable) -> Iterator[Sample]:
    """The operator's typical calls, moved into each of the entry's ranges and onto each of its sizes."""
    fields = request.operator.fields
    sizes = {name: each for name, each in fields.items() if isinstance(each, Size)}
    every = {
        name: request.spans.get(name)
        or [(size.default, size.default) if isinstance(size.default, int) else (size.min, size.max)]
        for name, size in sizes.items()
    }
    for combination in itertools.product(*every.values()):
        spans = dict(zip(every, combination, strict=True))
        ranged = tuple(name for name, (low, high) in spans.items() if low < high)
        for usual in tunable.typical:
            if "each" in usual:
                batch = _fit(sizes["batch"], spans["batch"], usual["batch"])
                tokens = _fit(sizes["tokens"], spans["tokens"], batch * usual["each"])
                usual = usual | {"batch": min(batch, tokens), "tokens": tokens}
            options = {name: [_fit(size, spans[name], usual.get(name))] for name, size in sizes.items()}
            for name in fields.keys() - sizes.keys():
                values = request.values[name]
                left_open = name not in request.spans and name in usual and usual[name] in values
                options[name] = [usual[name]] if left_open else values
            for chosen in itertools.product(*(options[name] for name in fields)):
                call = dict(zip(fields, chosen, strict=True))
                yield Sample(KernelKey._of_checked(request.operator.name, pairing, call), ranged, True)


def _contest(operator: Operator, key: KernelKey) -> tuple[object, ...]:
    """Keys that agree in this have the same configs to compare."""
    fitting = operator.candidates(key)
    return operator.shape_class(key), fitting[0], frozenset(fitting)


def _bucket(operator: Operator, key: KernelKey) -> tuple[object, ...] | None:
    """Keys that agree in this also run the same kernels. None for a key with nothing to choose."""
    with suppress(ValueError):
        if len(fitting := operator.candidates(key)) > 1:
            kernels = frozenset((config.name, *operator.variants(key, config)) for config in fitting)
            return _contest(operator, key), kernels
    return None


def _towards(operator: Operator, key: KernelKey, pairing: str, usual: Sample) -> tuple[int, Sample]:
    """The key with as many of a typical call's values as leave it in its bucket, and their number."""
    bucket, taken = _bucket(operator, key), 0
    for name, value in usual.key.fields.items():
        moved = KernelKey._of_checked(key.op, pairing, key.fields | {name: value})
        if _bucket(operator, moved) == bucket:
            key, taken = moved, taken + 1
    return taken, usual._replace(key=key)


def tasks(operator: Operator, requests: Sequence[Request], pairing: str) -> list[Task]:
    """A task for each class that has a choice. Its samples reach every kernel that its keys could need."""
    tunable = problems.tunable(operator.name, problems.source_of(operator))
    typical = [list(_typical(request, pairing, tunable)) for request in requests]
    samples = {each.key: each for each in itertools.chain(*typical) if _bucket(operator, each.key)}
    buckets = {None, *(_bucket(operator, key) for key in samples)}
    contests = {_contest(operator, key) for key in samples}
    for request, usual in zip(requests, typical, strict=True):
        for key, _ in served_keys(request, pairing):
            if (bucket := _bucket(operator, key)) not in buckets:
                moved = (_towards(operator, key, pairing, each) for each in usual)
                sample = max(moved, key=lambda pair: pair[0])[1]
                samples[sample.key] = sample._replace(timed=_contest(operator, key) not in contests)
                buckets.add(bucket)
                contests.add(_contest(operator, key))
    classes = operator.tunable_classes(samples)
    return [Task(operator, name, [samples[key] for key in keys]) for name, keys in sorted(classes.items())]
