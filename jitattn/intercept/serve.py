"""One `cute.compile`: look its two entries up, build what is missing, and count and record it.

The compile stays in the program's process, so that its errors are the DSL's own. None is ever stored.
"""

import copy
import functools
import gc
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from jitattn.cache_tools.entry import DamagedError, Entry, Inputs, name_of, sha256
from jitattn.cache_tools.explain import Explainer
from jitattn.cache_tools.tiers import Cache, Found
from jitattn.core.errors import CacheMissError
from jitattn.intercept import dsl, identity, recording, report
from jitattn.intercept.identity import Pipeline, Trace, UncacheableError
from jitattn.runtime import manager, settings

log = logging.getLogger("jitattn")

# The passes hold the interpreter's lock, so a rank that compiles sends no heartbeat until it is done.
FROZEN_AFTER = 900.0
_TIERS = ("cache", "layer", "remote", "built")  # a compile counts under the farthest that it needed
# Seconds. A function with thousands of entries, as after autotuning, has them read once and not at each miss.
SLOW_EXPLANATION = 0.05
YOUNG_OBJECTS = 100_000  # between two collections of Python's garbage, during a compile
_explainers: dict[str, Explainer] = {}
os.register_at_fork(after_in_child=_explainers.clear)  # each has a mutex


@functools.lru_cache(maxsize=1)  # one for all compiles, since it remembers a remote that is down
def _patient(cache: Cache) -> Cache:
    twin = copy.copy(cache)
    twin.frozen_after = FROZEN_AFTER
    return twin


def _read_libraries(pipeline: Pipeline) -> list[bytes]:
    try:
        return [Path(path).read_bytes() for path in pipeline.libraries]
    except OSError as error:
        raise UncacheableError(f"{error.filename} cannot be read: {error.strerror}") from None


class Compile:
    """The listener of one `cute.compile`."""

    def __init__(self, function: object) -> None:
        self.function = identity.function_name(function)
        self.refusal: CacheMissError | None = None
        self._manager = manager.default()
        self._cache = _patient(self._manager._cache)
        self._folder = settings.variable(recording.VARIABLE)
        self._recorded: recording.Compile | None = None
        self._aside: str | None = None
        self._tiers: list[str] = []
        self._missed, self._compile_seconds = False, 0.0
        self._trace: Trace | None = None
        self._binaries: dsl.Binaries = {}

    def step_aside(self, reason: str) -> None:
        self._aside = self._aside or reason

    def lower(self, module: dsl.Module, pipeline: str, run_passes: Callable[[], None]) -> None:
        """Leave in `module` what the passes make of it."""
        passes = "not run"

        def run_once() -> None:
            nonlocal passes
            passes = "failed"
            run_passes()
            passes = "done"

        try:
            if not self._aside:
                self._lower(module, pipeline, run_once)
        except Exception as error:
            if passes == "failed":
                raise
            self._give_up(error)
        if self._aside and passes == "not run":
            run_passes()

    def _give_up(self, error: Exception) -> None:
        """No fault of the cache stops the program, whose packages may be others than jitattn asks for."""
        if error is self.refusal:
            raise error
        self.step_aside(str(error) if isinstance(error, UncacheableError) else repr(error))

    def _lower(self, module: dsl.Module, text: str, run_passes: Callable[[], None]) -> None:
        pipeline = Pipeline.parse(text)
        libraries, locations = _read_libraries(pipeline), pipeline.has_locations
        traced = sha256(dsl.canonical_trace(module, locations))
        host, linked = os.uname().machine, list(map(sha256, libraries))
        trace = Trace(self.function, *dsl.versions(), host, text, traced, linked)
        bytecode = dsl.bytecode(module) if self._folder else b""

        def build() -> bytes:
            run_passes()
            if _read_libraries(pipeline) != libraries:
                raise UncacheableError("a library that it links changed during the compile")
            return dsl.stripped_bytes(module, locations)

        found = self._obtain(trace.lowering(), build)
        if found.tier != "built":
            try:
                dsl.replace(module, found.entry.payload)
            except ValueError:
                raise UncacheableError(f"the DSL cannot read the entry {found.entry.name}") from None
        self._trace, self._binaries = trace, dsl.binaries(module)
        if self._folder:
            with dsl.without(module, self._binaries):
                lowered = sha256(dsl.canonical(module, locations))
            self._recorded = recording.Compile(trace, lowered, bytecode, libraries)

    def host_object(self, module: dsl.Module, *, build: bool) -> bytes | None:
        """The object of the final module; None to have the DSL make it. Without `build`, only from disk."""
        try:
            if self._trace and not self._aside:
                return self._host_object(module, self._trace, build)
        except Exception as error:
            self._give_up(error)
        return None

    def _host_object(self, module: dsl.Module, trace: Trace, build: bool) -> bytes | None:
        with dsl.without(module, self._binaries):
            wrapped = sha256(dsl.canonical(module, Pipeline.parse(trace.pipeline).has_locations))
            inputs = trace.host_object(wrapped)
            found = self._cache.find(name_of(inputs), [])
            if not build:
                return found.entry.payload if found else None
            if not found and dsl.needs_own_cpu(module):
                return None
            bytecode = dsl.bytecode(module) if self._recorded else b""
        found = self._obtain(inputs, lambda: dsl.portable_object(module))
        if self._recorded:
            self._recorded = self._recorded._replace(wrapped=wrapped, wrapper=bytecode)
        return found.entry.payload

    def _obtain(self, inputs: Inputs, build: Callable[[], bytes]) -> Found:
        cache, name = self._cache, name_of(inputs)

        def seal(notes: list[str]) -> Entry:
            if not self._missed:  # a new lowering's host object needs no second explanation
                self._report_miss(inputs, notes, "compiling")
            started = time.monotonic()
            payload = build()
            self._compile_seconds += time.monotonic() - started
            try:
                return Entry.seal(inputs, identity.labels(inputs), payload)
            except DamagedError as error:
                raise UncacheableError(f"its {error}") from None

        found = cache.find(name, [])
        if not found:
            # There is no reference to fall back on, so that policy compiles too.
            refuses = self._manager._on_miss == "error"
            found = self._fetch(inputs) if refuses else cache.obtain(name, seal, retry=True)
        if cache.store and found.tier == "cache":
            cache.store.mark_used(name)
        elif cache.store and found.tier != "layer":
            from jitattn.cache_tools.gc import trim

            trim(cache.store, self._manager._max_size, {name})
        self._tiers.append(found.tier)
        return found

    def _fetch(self, inputs: Inputs) -> Found:
        notes: list[str] = []
        name = name_of(inputs)
        if found := self._cache.find(name, notes, repair=True) or self._cache.fetch(name, notes):
            return found
        advice = "build a recording of this run with `jitattn warmup`, or set JITATTN_ON_MISS=compile"
        self.refusal = CacheMissError(self._report_miss(inputs, notes, advice))
        raise self.refusal

    def _report_miss(self, inputs: Inputs, notes: list[str], action: str) -> str:
        self._missed = True
        started = time.monotonic()
        explainer = _explainers.get(self.function) or Explainer(self._cache.stores)
        reason = explainer.explain(inputs, notes)
        if time.monotonic() - started > SLOW_EXPLANATION:
            _explainers[self.function] = explainer
        subject = f"{identity.OP} on {identity.labels(inputs)['arch']}: {identity.describe(inputs)}"
        message = f"{subject} is not cached: {reason}; {action}"
        log.warning("jitattn: %s", message)
        return message

    def finish(self, seconds: float, *, succeeded: bool) -> None:
        count = self._manager._count
        if succeeded and not self._tiers:
            self.step_aside("it uses another backend, or stops after the trace")
        if self._missed:
            count("misses")
            count("compile_seconds", self._compile_seconds)
        if self._aside:
            self._cache.warn_once(self._aside, f"jitattn does not cache {self.function}: {self._aside}")
        elif succeeded:
            count(max(self._tiers, key=_TIERS.index))
            if self._folder and self._recorded:
                try:
                    recording.write(self._folder, self._recorded)
                except OSError as error:
                    self._cache.warn_once("recording", f"cannot record to {self._folder}: {error}")
        outcome = "misses" if self._missed else "hits" if succeeded and not self._aside else "uncached"
        report.add(self.function.partition(".")[0], outcome, seconds)


_warn_once = functools.cache(log.warning)


def serving(function: object) -> AbstractContextManager[Compile | None]:
    try:
        return _finishing(Compile(function))
    except ModuleNotFoundError as error:  # the program's environment is not the one that jitattn is in
        _warn_once("jitattn does not cache cute.compile in %s: %s", sys.executable, str(error))
        return nullcontext()


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A trace makes enough objects to set off a collection of the whole heap, torch and all.

    The collector stays on, for the sake of other threads, and a setting of the program's own is kept.
    """
    before = gc.get_threshold()[0]
    if raised := 0 < before < YOUNG_OBJECTS:
        gc.set_threshold(YOUNG_OBJECTS)
    try:
        yield
    finally:
        if raised and gc.get_threshold()[0] == YOUNG_OBJECTS:
            gc.set_threshold(before)


@contextmanager
def _finishing(compile_: Compile) -> Iterator[Compile]:
    started, succeeded = time.monotonic(), False
    try:
        with _collecting_seldom():
            yield compile_
        succeeded = True
    except Exception:
        if compile_.refusal:  # the DSL has dressed it up as a fault of its own
            raise compile_.refusal from None
        raise
    finally:
        compile_.finish(time.monotonic() - started, succeeded=succeeded)
