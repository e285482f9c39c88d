"""A recording's entries as artifacts, so that `warmup` and `check` treat them as any others."""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jitattn.cache_tools.entry import Inputs, digest_of, name_of
from jitattn.cache_tools.tiers import Cache
from jitattn.compiler.pool import Pool
from jitattn.core import children
from jitattn.core.artifact import Artifact
from jitattn.core.errors import CompileError, JitAttnError
from jitattn.core.keys import Variant
from jitattn.intercept import identity, recording
from jitattn.shapes import prebuild
from jitattn.shapes.needs import parse_shard


class _Described(Variant):
    def __init__(self, inputs: Inputs) -> None:
        super().__init__(identity.describe(inputs))

    def __str__(self) -> str:
        return self.builder


class Recorded(Artifact):
    """A lowering, or the host object of the entry `lowering`."""

    def __init__(self, path: str, inputs: Inputs, lowering: str | None) -> None:
        labels = identity.labels(inputs)
        self.op, self.arch, self.variant = labels["op"], labels["arch"], _Described(inputs)
        self.inputs, self.target, self.name = inputs, inputs["target"], name_of(inputs)
        self.digest, self.path, self.lowering = digest_of(self.name), path, lowering

    @property
    def names(self) -> list[str]:
        return [self.name]


def plan(recordings: Sequence[str], shards: Sequence[str] = ()) -> list[Recorded]:
    """Each entry of these recordings once. A host object is in its lowering's shard. Needs no DSL."""
    parts = [parse_shard(shard) for shard in shards or ["1/1"]]
    by_lowering: dict[str, dict[str, Recorded]] = {}
    for path in recording.files(recordings):
        lowering, *objects = recording.read(path, header_only=True).entries()
        first = Recorded(path, lowering, None)
        for each in (first, *(Recorded(path, inputs, first.name) for inputs in objects)):
            by_lowering.setdefault(first.name, {}).setdefault(each.name, each)
    return [
        each
        for at, name in enumerate(sorted(by_lowering))
        if any(at % count == index - 1 for index, count in parts)
        for each in by_lowering[name].values()
    ]


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        # The recorded pipeline holds all that the DSL's variables chose.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("CUTE_DSL_")}
        environment |= {"CUDA_VISIBLE_DEVICES": "", "CUTE_DSL_ARCH": "sm_100a", "JITATTN_INTERCEPT": "0"}
        with theirs:
            self.process = subprocess.Popen(
                children.command("jitattn.intercept.worker", "serve", str(theirs.fileno())),
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                env={"USER": "jitattn-worker", **environment},
                start_new_session=True,  # Ctrl-C goes to the caller alone, which then stops its workers
            )


class _Builders(Pool):
    """Builds recorded entries too, in a worker for each thread that asks."""

    def __init__(self, jobs: int, cache: Cache) -> None:
        super().__init__(jobs)
        self._cache = cache
        self._started: list[_Worker] = []
        self._waiting: list[_Worker] = []

    def compile(self, artifact: Artifact) -> tuple[bytes, float]:
        if not isinstance(artifact, Recorded):
            return super().compile(artifact)
        lowering = self._cache.find(artifact.lowering, []) if artifact.lowering else None
        if artifact.lowering and not lowering:
            raise CompileError("a host object cannot be built without its lowering")
        started = time.monotonic()
        try:
            worker = self._waiting.pop()
        except IndexError:
            self._started.append(worker := _Worker())
        try:
            worker.connection.send((artifact.path, lowering.entry.payload if lowering else None))
            payload, error = worker.connection.recv()
        except (EOFError, OSError):
            cause = children.ending(worker.process.wait(), "")
            raise CompileError(f"the compiler died on {artifact.path} with {cause}") from None
        self._waiting.append(worker)
        if error:
            raise JitAttnError(error)
        return payload, time.monotonic() - started

    def close(self) -> None:
        super().close()
        for worker in self._started:
            worker.process.kill()
            worker.process.wait()
        for worker in self._waiting:
            with suppress(OSError):
                worker.connection.close()


def build(cache: Cache, artifacts: Sequence[Artifact], **options: Any) -> dict[str, Any]:
    """As `shapes.prebuild.build`, where some artifacts may be recorded ones."""
    options["new_pool"] = lambda jobs: _Builders(jobs, cache)
    early = [each for each in artifacts if not (isinstance(each, Recorded) and each.lowering)]
    report = prebuild.build(cache, early, **options)
    if len(early) == len(artifacts):
        return report
    # What is built already goes along, so that trimming the cache afterwards spares it.
    first = report["artifacts"]
    kept = [each for each, row in zip(early, first, strict=True) if row["status"] in ("built", "cached")]
    late = [each for each in artifacts if isinstance(each, Recorded) and each.lowering]
    rows = first + prebuild.build(cache, [*late, *kept], **options)["artifacts"][: len(late)]
    counts = {
        status: sum(row["status"] == status for row in rows) for status in ("built", "cached", "failed")
    }
    return {**counts, "artifacts": rows}
