"""What a process does about a kernel that is not on disk: explain it, then fetch, compile or refuse."""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future

from jitattn.cache_tools import gc, locks  # noqa: F401 - see Misses.start
from jitattn.cache_tools.entry import Entry
from jitattn.cache_tools.explain import Explainer
from jitattn.cache_tools.tiers import FAILURE_SECONDS, BuildFailedError, Cache, Found
from jitattn.compiler.pool import Pool, default_jobs
from jitattn.core.artifact import Artifact
from jitattn.core.errors import CacheMissError, CompileError, JitAttnError
from jitattn.core.keys import KernelKey, Variant
from jitattn.runtime import loader

log = logging.getLogger("jitattn")

LAZY_JOBS = 4  # enough for one call's variants, and it leaves a server its cores


def fill(
    cache: Cache,
    pool: Pool,
    artifact: Artifact,
    on_miss: Callable[[str], object],
    *,
    retry: bool = False,
    explainer: Explainer | None = None,
) -> tuple[Found, float]:
    """The artifact from any tier or else compiled, and the seconds that this process spent compiling it.

    `on_miss` hears the reason before a compile starts. Many fills in a row may share an `explainer`.
    """
    seconds = 0.0

    def build(notes: list[str]) -> Entry:
        nonlocal seconds
        reason = (explainer or Explainer(cache.stores)).explain(artifact.inputs, notes, artifact.op)
        on_miss(reason)
        try:
            earlier = [x.entry.payload for x in cache.find_all(artifact.follows or (), [])]
            library, seconds = pool.compile(artifact, *earlier[:1])
        except JitAttnError as error:
            raise type(error)(f"{error}\n{artifact} is not cached: {reason}") from None
        return Entry.seal(artifact.inputs, {"op": artifact.op, "arch": artifact.arch}, library)

    try:
        return cache.obtain(artifact.names, build, retry=retry), seconds
    except BuildFailedError as error:
        raise CompileError(str(error)) from None


class Misses:
    """Fills each miss in a thread of its own, which every caller that wants the kernel shares."""

    def __init__(
        self,
        cache: Cache,
        policy: str,
        max_size: int,
        adopt: Callable[[Artifact, Found], None],
        count: Callable[[str, float], None],
    ) -> None:
        self._cache, self._policy, self._max_size = cache, policy, max_size
        self._adopt, self._count = adopt, count
        self._pool = Pool(min(LAZY_JOBS, default_jobs()))
        self._mutex = threading.Lock()
        self._work: dict[Hashable, Future[None]] = {}
        self._retry_at: dict[Hashable, float] = {}
        self._ahead: set[Hashable] = set()

    def under_way(self, slot: Hashable) -> Future[None] | None:
        """The work on a slot that is running, or that failed too recently to try again."""
        with self._mutex:
            if slot in self._retry_at and time.monotonic() > self._retry_at[slot]:
                del self._work[slot], self._retry_at[slot]
            return self._work.get(slot)

    def start(self, slot: Hashable, artifact: Artifact) -> Future[None]:
        # The caller's thread does the imports: a fork would leave a module that another thread was
        # importing locked for good. This also spares a compile on a host that could not load the result.
        loader.prepare()
        with self._mutex:
            if slot not in self._work:
                future: Future[None] = Future()
                # A daemon, so that neither Ctrl-C nor exit waits for a compile.
                work = (slot, artifact, future)
                threading.Thread(target=self._run, args=work, name="jitattn-miss", daemon=True).start()
                self._work[slot] = future
            return self._work[slot]

    def build_ahead(self, slot: Hashable, key: KernelKey, variant: Variant) -> None:
        """Put a kernel into the cache, once, while no call waits for it."""

        def build(artifact: Artifact) -> None:
            try:
                if (found := self._fill(artifact, lambda why: None)).tier == "built":
                    self._count(found.tier, 1)
            except Exception as error:
                log.warning("cannot compile %s for later: %s", artifact, str(error).partition("\n")[0])

        if slot not in self._ahead:
            self._ahead.add(slot)
            work = (Artifact(key, variant),)
            threading.Thread(target=build, args=work, name="jitattn-ahead", daemon=True).start()

    def _run(self, slot: Hashable, artifact: Artifact, future: Future[None]) -> None:
        try:
            if self._policy == "error":
                found = self._fetch_or_refuse(artifact)
            else:
                action = "using PyTorch while it compiles" if self._policy == "fallback" else "compiling"
                found = self._fill(artifact, lambda why: self._report(artifact, why, action))
            self._adopt(artifact, found)
        except Exception as error:
            with self._mutex:
                # Under `fallback` nobody sees the error, and every call would start another compile.
                if self._policy == "fallback":
                    log.error("%s\nthe PyTorch reference serves these calls meanwhile", error)
                    self._retry_at[slot] = time.monotonic() + FAILURE_SECONDS
                else:
                    del self._work[slot]
            future.set_exception(error)
            return
        with self._mutex:
            del self._work[slot]
        future.set_result(None)

    def _fill(self, artifact: Artifact, on_miss: Callable[[str], object]) -> Found:
        found, seconds = fill(self._cache, self._pool, artifact, on_miss)
        self._count("compile_seconds", seconds)
        self._trim(found)
        return found

    def fetch(self, names: Sequence[str], notes: list[str]) -> Found | None:
        """From the disk or the remote. It takes no lock, so it never waits on another process's compile."""
        if found := self._cache.find(names, notes, repair=True) or self._cache.fetch(names, notes):
            self._trim(found)
        return found

    def _trim(self, found: Found) -> None:
        if found.tier in ("built", "remote") and self._cache.store:
            gc.trim(self._cache.store, self._max_size, {found.entry.name})

    def _fetch_or_refuse(self, artifact: Artifact) -> Found:
        notes: list[str] = []
        if found := self.fetch(artifact.names, notes):
            return found
        reason = Explainer(self._cache.stores).explain(artifact.inputs, notes, artifact.op)
        advice = "add the call to the shapes file and run `jitattn warmup`, or set JITATTN_ON_MISS=compile"
        raise CacheMissError(self._report(artifact, reason, advice))

    def _report(self, artifact: Artifact, reason: str, action: str) -> str:
        message = f"{artifact} is not cached: {reason}; {action}"
        self._count("misses", 1)
        log.warning("%s", message)
        return message
