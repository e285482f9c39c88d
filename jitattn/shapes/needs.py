"""The artifacts that a shapes file needs, by the same bucket rules that calls go through."""

import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from jitattn.cache_tools.entry import digest_of
from jitattn.core import arch as architectures
from jitattn.core.artifact import Artifact
from jitattn.core.errors import brief
from jitattn.core.keys import KernelKey, Variant
from jitattn.core.sources import path_of
from jitattn.core.sources import read as read_source
from jitattn.runtime import driver
from jitattn.runtime.operator import Operator
from jitattn.shapes.hosts import check_hosts
from jitattn.shapes.schema import MAX_COMBINATIONS, Request, Shapes, Source, blaming, read
from jitattn.shapes.winners import Winners

log = logging.getLogger("jitattn")

Archs = str | Sequence[str] | None


def served_keys(request: Request, arch: str) -> Iterator[tuple[KernelKey, Sequence[Variant]]]:
    """Each combination with its variants, less those that the rule refuses, as it would refuse the call."""
    operator, unused = request.operator, set(request.named)
    refusals: dict[tuple[str, object] | None, ValueError] = {}
    served = False
    for combination in itertools.product(*request.values.values()):
        values = dict(zip(request.values, combination, strict=True))
        key = KernelKey._of_checked(operator.name, arch, values)
        try:
            variants = operator.rule(key)
        except ValueError as error:
            refusals.update(dict.fromkeys([None, *values.items()], error))
            continue
        served = True
        unused.difference_update(values.items())
        yield key, variants
    if not served:
        raise request.node.error(f"{operator.name} on {arch}: {refusals[None]}")
    for name, value in sorted(unused, key=repr):
        raise request.node.error(
            f"{operator.name} on {arch} with {name} {value}: {refusals[name, value]}", name
        )


def _entry_archs(request: Request, general: list[str], overridden: bool) -> list[str]:
    """An entry's own `arch` replaces the file's, and narrows an override."""
    if request.archs is None:
        return general
    if not overridden:
        return request.archs
    own = {architectures.split(arch)[0] for arch in request.archs}
    return [arch for arch in general if architectures.split(arch)[0] in own]


def _default_archs(shapes: Shapes) -> list[str]:
    if shapes.archs or all(request.archs for request in shapes.requests):
        return shapes.archs or []
    if not (visible := driver.visible_archs()):
        raise shapes.node.error(
            "no GPU is visible, so name the architectures: `arch: [sm90]`, or --arch sm90"
        )
    return visible


def _parse_shard(shard: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", shard.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"shard must be I/N with I from 1 to N, such as 1/4, got {brief(shard)}")
    return int(match[1]), int(match[2])


def in_shards(shards: Sequence[str]) -> Callable[[int], bool]:
    """Whether an artifact's number falls in one of these `I/N`. With none, all do."""
    parts = [_parse_shard(shard) for shard in shards or ["1/1"]]
    return lambda number: any(number % count == index - 1 for index, count in parts)


def _work(shapes: Shapes, override: list[str]) -> list[tuple[Request, str]]:
    """Each entry with each of its architectures, as they are spelled."""
    general = override or _default_archs(shapes)
    work, total = [], 0
    for request in shapes.requests:
        archs = _entry_archs(request, general, bool(override))
        work += [(request, arch) for arch in archs]
        total += request.combinations() * len(set(map(architectures.parse, archs)))
        if total > MAX_COMBINATIONS:
            cause = f"the lists multiply to {total} combinations, over the limit of {MAX_COMBINATIONS}"
            raise request.node.error(f"{cause}; write sizes as ranges, such as {{min: 1, max: 64}}")
    if shapes.requests and not work:
        raise shapes.node.error(f"no entry applies to {' or '.join(general)}: each names another `arch`")
    return work


def entries(sources: Sequence[Source], arch: Archs, *, must_serve: bool = False) -> list[tuple[Request, str]]:
    """Each entry of these files with each of its architectures, by operator.

    With `must_serve`, a GPU that this host's artifacts cannot serve is an error, and otherwise a warning.
    """
    words = [arch] if isinstance(arch, str) else arch or []
    override = [part for word in words for part in str(word).split(",")]
    for word in override:
        architectures.parse(word)
    spelled = [item for source in sources for item in _work(read(source), override)]
    check_hosts(list(dict.fromkeys(word for _, word in spelled)), must_serve=must_serve)
    work = {(id(request), architectures.parse(word)): request for request, word in spelled}
    pairs = [(request, name) for (_, name), request in work.items()]
    return sorted(pairs, key=lambda pair: (pair[0].operator.name, pair[1]))


def _check_problem(operator: Operator) -> None:
    """Warn of a name that `tune` would not find. Its module is only read, since it may import torch."""
    module, _, function = (operator.problem or "").partition(":")
    with suppress(ValueError, OSError):
        if not module or function.encode() in re.findall(rb"\w+", read_source(path_of(module))):
            return
    log.warning("`tune` will not find the problem of %s, %s", operator.name, operator.problem)


def needed_by(
    sources: Sequence[Source],
    arch: Archs = None,
    shards: Sequence[str] = (),
    *,
    must_serve: bool = False,
    candidates: bool = False,
    unproven: bool = True,
    winners: Winners | None = None,
) -> list[Artifact]:
    """Each artifact of these files once: of the default configs, or of all `candidates`, then of `winners`.

    With `unproven`, the defaults come with the configs that await admission, so that a host with no compiler
    can admit them, and each operator's `problem` is looked for. No call needs either.

    The shard that an artifact falls in depends on neither the files' order, the installed DSL nor any cache.
    """
    is_wanted = in_shards(shards)
    artifacts: dict[tuple[str, str], Artifact] = {}
    keys_of: dict[tuple[Operator, str], list[KernelKey]] = {}
    for request, name in entries(sources, arch, must_serve=must_serve):
        operator = request.operator
        for key, variants in served_keys(request, name):
            keys_of.setdefault((operator, name), []).append(key)
            for config in operator.candidates(key)[1:]:
                if candidates or (unproven and config.awaits_trial(key.target)):
                    variants = [*variants, *operator.variants(key, config)]
            for variant in variants:
                if (variant.token, key.target) not in artifacts:
                    with blaming(request.node):
                        artifacts[variant.token, key.target] = Artifact(key, variant)
    for operator in dict.fromkeys(operator for operator, _ in keys_of) if unproven else ():
        _check_problem(operator)
    ordered = sorted(artifacts.values(), key=lambda item: (item.op, item.arch, item.variant.token))
    placed = list(enumerate(ordered))
    for (operator, name), keys in keys_of.items():
        for key, variant in winners.variants(operator, name, keys) if winners else ():
            if (variant.token, key.target) not in artifacts:
                artifact = artifacts[variant.token, key.target] = Artifact(key, variant)
                placed.append((int(digest_of(min(artifact.names)), 16), artifact))
    return [item for at, item in placed if is_wanted(at)]


def needed_by_calls(
    source: Source, arch: Archs = None, shard: str | None = None, *, must_serve: bool = False
) -> list[Artifact]:
    """What one file's calls need with no tuning record."""
    return needed_by([source], arch, [] if shard is None else [shard], must_serve=must_serve, unproven=False)
