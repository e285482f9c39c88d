"""The compile manager: memory, then the cache's tiers, then a compile, as the miss policy allows."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jitattn.cache_tools.tiers import Found
from jitattn.core import arch
from jitattn.core.artifact import Artifact
from jitattn.core.errors import JitAttnError
from jitattn.core.keys import KernelKey, Variant
from jitattn.runtime import loader, settings
from jitattn.runtime.chooser import Chooser, Contest, Decision
from jitattn.runtime.configs import NamedConfig

if TYPE_CHECKING:
    from concurrent.futures import Future

    from jitattn.runtime.misses import Misses

log = logging.getLogger("jitattn")

# Distinct calls remembered per operator, about 1 MB. Forgetting one costs microseconds, never a load.
MEMO_SIZE = 4096

Slot = tuple[str, str]  # a variant's token and a target


class CallMemo(dict[tuple[Any, ...], tuple[Any, ...]]):
    """An operator's recent calls, in front of the default manager."""

    __slots__ = ("hits",)

    def __init__(self) -> None:
        self.hits = 0
        _memos.append(self)

    def remember(self, call: tuple[Any, ...], answer: tuple[Any, ...]) -> None:
        if len(self) >= MEMO_SIZE:
            self.clear()
        self[call] = answer


class Manager:
    """Provides compiled kernels. Safe across threads and forks.

    An argument left as None is read from its JITATTN_* variable.
    """

    stand_ins = True  # a process that times or checks the best configs turns it off

    def __init__(
        self,
        cache_dir: settings.StrPath | None = None,
        *,
        layers: Sequence[settings.StrPath] | None = None,
        remote: str | None = None,
        on_miss: str | None = None,
    ) -> None:
        self._cache = settings.open_cache(cache_dir, layers, remote)
        self._on_miss, self._max_size = settings.on_miss(on_miss), settings.max_size()
        self._traffic = None
        if path := settings.variable("JITATTN_RECORD"):
            from jitattn.runtime.traffic_log import TrafficLog

            self._traffic = TrafficLog(path)
        self._functions: dict[Slot, Any] = {}
        # A slot keeps its first entry, so the binary that was admitted is the one that loads.
        self._found: dict[Slot, Found] = {}
        self._counts: dict[str, float] = {}
        self._chooser = Chooser(self._cache, self._locate, may_wait=self._on_miss != "fallback")
        self._start_afresh()
        _managers.add(self)

    def _start_afresh(self) -> None:
        """Make the state that a forked child cannot share: it has none of the threads behind it."""
        self._mutex = threading.Lock()
        self._misses: Misses | None = None

    def decide(self, contest: Contest) -> Decision:
        return self._chooser.choose(contest, stand_ins=self.stand_ins)

    def serve(self, key: KernelKey, decision: Decision) -> tuple[Any, ...] | None:
        """The functions of a call, as `load_variants` gives them."""
        if decision.fault:
            message = (
                f"no config of {key.op} may serve this call on this card, as `jitattn tune` found: "
                f"{decision.fault}. `jitattn tune --redo` tries them again, and JITATTN_ON_MISS=fallback "
                "runs it in PyTorch"
            )
            if self._on_miss != "fallback":
                raise JitAttnError(message)
            self._cache.warn_once(message, message)
            self._count("fallbacks")
            return None
        if decision.wanted:
            self._build_for_later(key, decision.wanted, decision.config)
        return self.load_variants(key, decision.variants)

    def takes_other(self, key: KernelKey, best: Decision, other: Decision) -> bool:
        """Whether `other`, which gives the same result, stands in because only its kernels are cached."""
        chooser = self._chooser
        if not self.stand_ins or chooser.is_cached(key, best) or not chooser.is_cached(key, other):
            return False
        chooser.pass_over(key, [best.variants])
        self._build_for_later(key, best.variants, other.config)
        return True

    def _build_for_later(self, key: KernelKey, variants: Sequence[Variant], stand_in: NamedConfig) -> None:
        builds = self._on_miss != "error" and self._cache.store is not None
        advice = "they are compiled meanwhile for later processes" if builds else "run `jitattn warmup`"
        message = f"{key.op}'s best kernels for a call are not cached, so {stand_in.name} serves: {advice}"
        self._cache.warn_once(message, message)
        for variant in variants if builds else ():
            self._open_misses().build_ahead((variant.token, key.target), key, variant)

    def load_variants(self, key: KernelKey, variants: Sequence[Variant]) -> tuple[Any, ...] | None:
        """The functions of a key's variants; None while the `fallback` policy compiles them."""
        if self._traffic:
            self._traffic.add(key, variants)
        # `provide` would do, but it costs each new length some microseconds.
        functions = tuple([self._functions.get((variant.token, key.target)) for variant in variants])
        if any(function is None for function in functions):
            # A reference's bits are not the kernels', so it must not serve a call that is to be invariant.
            wait = self._on_miss != "fallback" or bool(key.fields.get("batch_invariant"))
            return self.provide([(key, variant) for variant in variants], wait=wait)
        self._count("memory", len(functions))
        return functions

    def provide(self, wanted: Sequence[tuple[KernelKey, Variant]], *, wait: bool) -> tuple[Any, ...] | None:
        """Load these variants, filling their misses side by side."""
        pending = [future for key, variant in wanted if (future := self._start(key, variant))]
        if not pending or wait:
            for future in pending:
                future.result()
            return tuple(self._functions[variant.token, key.target] for key, variant in wanted)
        self._count("fallbacks")
        return None

    def _start(self, key: KernelKey, variant: Variant) -> Future[None] | None:
        """Load a variant from disk, or return the work that will provide it."""
        slot = (variant.token, key.target)
        if self._misses and (future := self._misses.under_way(slot)):
            return future
        if slot in self._functions:
            self._count("memory")
            return None
        artifact = Artifact(key, variant)
        if found := self._found.get(slot) or self._cache.find(artifact.names, []):
            self._adopt(artifact, found)
            return None
        return self._open_misses().start(slot, artifact)

    def _locate(self, key: KernelKey, variant: Variant, remote: bool) -> str | None:
        if (slot := (variant.token, key.target)) not in self._found:
            names = Artifact(key, variant).names
            found = self._open_misses().fetch(names, []) if remote else self._cache.find(names, [])
            if not found:
                return None
            self._found.setdefault(slot, found)
        return self._found[slot].entry.name

    def _open_misses(self) -> Misses:
        from jitattn.runtime.misses import Misses  # a process that only hits never imports any of this

        with self._mutex:
            if self._misses is None:
                self._misses = Misses(self._cache, self._on_miss, self._max_size, self._adopt, self._count)
            return self._misses

    def _adopt(self, artifact: Artifact, found: Found) -> None:
        slot = (artifact.variant.token, artifact.target)
        try:
            self._functions[slot] = loader.load(self._found.setdefault(slot, found).entry)
        except JitAttnError:
            self._found.pop(slot, None)
            raise
        if found.tier == "cache" and self._cache.store:
            self._cache.store.mark_used(found.entry.name)
        self._count(found.tier)
        log.debug("loaded %s (%s)", artifact, found.tier)

    def _count(self, what: str, amount: float = 1) -> None:
        with self._mutex:
            self._counts[what] = self._counts.get(what, 0) + amount

    def stats(self) -> dict[str, Any]:
        """Look-ups of variants so far: hits by tier, misses, compiles and their seconds, and fallbacks."""
        with self._mutex:
            count = dict(self._counts).get
        memo_hits = sum(memo.hits for memo in _memos) if self is _default else 0
        return {
            "hits": {
                "memory": count("memory", 0) + memo_hits,
                **{tier: count(tier, 0) for tier in ("cache", "layer", "remote")},
            },
            "misses": count("misses", 0),
            "compiles": count("built", 0),
            "compile_seconds": count("compile_seconds", 0.0),
            "fallbacks": count("fallbacks", 0),
            "loaded": len(self._functions),
        }


_memos: list[CallMemo] = []
_managers: weakref.WeakSet[Manager] = weakref.WeakSet()
_default: Manager | None = None
_default_mutex = threading.Lock()


def default() -> Manager:
    """The manager that operators use. It reads the environment when it is first needed."""
    global _default
    if _default is None:
        with _default_mutex:
            _default = _default or Manager()
    return _default


def stats() -> dict[str, Any]:
    """What this process's operators have loaded and compiled. See `Manager.stats`."""
    return default().stats()


def reset() -> None:
    """Drop the default manager, so that the next call reads the environment again. For tests."""
    global _default
    _default = None
    for memo in _memos:
        memo.clear()
        memo.hits = 0


def forget_calls() -> None:
    """Empty every memo, because the same calls now need other kernels."""
    for memo in _memos:
        memo.clear()


def forget_choices() -> None:
    """Have calls choose their configs again, because this process has changed the cache."""
    if _default:
        _default._chooser.forget()
    forget_calls()


def _after_fork() -> None:
    global _default_mutex
    _default_mutex = threading.Lock()
    for manager in _managers:
        manager._start_afresh()


arch.on_kernels_change.append(forget_calls)
os.register_at_fork(after_in_child=_after_fork)
