"""A recording's entries as artifacts, so that `warmup` and `check` treat them as any others."""

from collections.abc import Sequence
from typing import Any

from jitattn.cache_tools.entry import Inputs, digest_of, name_of
from jitattn.core.artifact import Artifact
from jitattn.intercept import identity, recording
from jitattn.shapes.needs import in_shards


class Recorded(Artifact):
    """A lowering, or the host object that `follows` one."""

    variant: Any  # only its text

    def __init__(self, path: str, inputs: Inputs, follows: str | None) -> None:
        labels = identity.labels(inputs)
        self.op, self.arch, self.variant = labels["op"], labels["arch"], identity.describe(inputs)
        self.inputs, self.paths, self.target, self.name = inputs, {}, inputs["target"], name_of(inputs)
        self.digest, self.path, self.follows = digest_of(self.name), path, follows

    @property
    def names(self) -> list[str]:
        return [self.name]

    @property
    def job(self) -> tuple[Any, ...]:
        return "jitattn.intercept.worker:build", self.path, self.inputs["stage"]


def plan(recordings: Sequence[str], shards: Sequence[str] = ()) -> list[Recorded]:
    """Each entry of these recordings once. A host object is in its lowering's shard. Needs no DSL."""
    is_wanted = in_shards(shards)
    by_lowering: dict[str, dict[str, Recorded]] = {}
    for path in recording.files(recordings):
        lowering, *objects = recording.read(path, header_only=True).entries()
        first = Recorded(path, lowering, None)
        for each in (first, *(Recorded(path, inputs, first.name) for inputs in objects)):
            by_lowering.setdefault(first.name, {}).setdefault(each.name, each)
    wanted = (name for at, name in enumerate(sorted(by_lowering)) if is_wanted(at))
    return [each for name in wanted for each in by_lowering[name].values()]
