"""Which config serves a call in this process: the best that is sound, admitted and cached."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jitattn.cache_tools.entry import FAULTS, digest_of
from jitattn.cache_tools.tiers import Cache
from jitattn.core import arch
from jitattn.core.keys import KernelKey, Variant
from jitattn.runtime import faults, tuning_records
from jitattn.runtime.configs import NamedConfig, Options
from jitattn.runtime.evidence import Evidence
from jitattn.runtime.tuning_records import TuningRecord

_NOT_ADMITTED = (
    "the tcgen05 kernels are not admitted for this call on this model of card, so the mma.sync kernels "
    "serve: run `jitattn tune`, which admits them where they are right and faster"
)

Locate = Callable[[KernelKey, Variant, bool], str | None]
"""The name of the entry that a variant will load from, if it is on disk or, given True, on the remote."""


class Contest(NamedTuple):
    """The configs that could serve one call. `fingerprint()` is that of the class's kernels."""

    key: KernelKey
    device: int
    shape_class: str
    options: Options
    fingerprint: Callable[[], str]


class Decision(NamedTuple):
    """A config and its variants, which may stand in for `wanted` ones. With a `fault`, none may serve."""

    config: NamedConfig
    variants: Sequence[Variant]
    wanted: Sequence[Variant] = ()
    fault: str | None = None


class Chooser:
    """It keeps what it has read and what it has passed over, so that a call's config stays put."""

    def __init__(self, cache: Cache, locate: Locate, *, may_wait: bool) -> None:
        self._cache, self._locate = cache, locate
        self._asks_remote = may_wait and cache.remote is not None
        self.forget()

    def forget(self) -> None:
        self._evidence: dict[tuple[str, str, int], Evidence | None] = {}
        self._passed_over: set[tuple[object, ...]] = set()
        self._asked: set[tuple[object, ...]] = set()

    def choose(self, contest: Contest, *, stand_ins: bool) -> Decision:
        key, options, default = contest.key, contest.options, next(iter(contest.options))
        records, sound, fault = self._weigh(contest)
        # Only a call that would have to wait anyway asks the remote.
        usual = [config for config in sound if config is sound[0] or config is default]
        cold = self._asks_remote and not any(self._entries(key, options[config], False) for config in usual)
        if cold and self._fetch_evidence(contest):
            records, sound, fault = self._weigh(contest)
        self._tell_of_untried(contest, records)
        proven = next((config for config in sound if config.proven), None)
        absent: list[Sequence[Variant]] = []
        for config in sound:
            if config is proven and (len(sound) == 1 or not stand_ins):
                break
            if not (entries := self._entries(key, options[config], cold)):
                absent.append(options[config])
            elif config.proven or any(_admits(record, config, entries) for record in records):
                self.pass_over(key, absent)
                return Decision(config, options[config], absent[0] if absent else ())
            else:
                self._cache.warn_once(_NOT_ADMITTED, _NOT_ADMITTED)
        return Decision(proven, options[proven]) if proven else Decision(default, (), (), fault)

    def is_cached(self, key: KernelKey, decision: Decision) -> bool:
        return bool(self._entries(key, decision.variants, self._asks_remote))

    def pass_over(self, key: KernelKey, absent: Sequence[Sequence[Variant]]) -> None:
        self._passed_over.update((key.target, *variants) for variants in absent)

    def _weigh(self, contest: Contest) -> tuple[list[TuningRecord], list[NamedConfig], str | None]:
        """The records that hold, the configs with no fault from best to worst, and the first fault."""
        key, device, shape_class, options, _ = contest
        if not (evidence := self._read(key, device)):
            return [], [config for config in options if config.proven], None
        card = arch.card_model(device)
        records, found = evidence.weigh(card, shape_class, key, options)
        sound, first = [config for config, fault in found.items() if not fault], next(iter(found), None)
        if first and found[first] and sound:
            message = f"{first.name} does not serve on {card}, as `jitattn tune` found: {found[first]}"
            self._cache.warn_once(message, message)
        return records, sound, next(filter(None, found.values()), None)

    def _read(self, key: KernelKey, device: int) -> Evidence | None:
        """None if the disk has none, which is known without asking for the card's name."""
        if (question := (key.op, key.arch, device)) not in self._evidence:
            groups = (FAULTS, tuning_records.group(key.op, key.pairing))
            tuned = any(os.path.isdir(os.path.join(x.base, y)) for x in self._cache.stores for y in groups)
            evidence = Evidence(self._cache, key.op, key.pairing, arch.card_model(device)) if tuned else None
            return self._evidence.setdefault(question, evidence)
        return self._evidence.get(question)

    def _entries(self, key: KernelKey, variants: Sequence[Variant], remote: bool) -> list[str]:
        """The entries of all these variants, or none."""
        if (key.target, *variants) in self._passed_over:
            return []
        names = []
        for variant in variants:
            if not (name := self._locate(key, variant, remote)):
                return []
            names.append(name)
        return names

    def _fetch_evidence(self, contest: Contest) -> bool:
        """Whether the remote had anything new."""
        key, device, shape_class, options, fingerprint = contest
        if (question := (key.op, device, shape_class, *map(tuple, options.values()))) in self._asked:
            return False
        self._asked.add(question)
        cache, card, pairing = self._cache, arch.card_model(device), key.pairing
        fetched = faults.fetch(cache, card, [(key, options)])
        if len(options) > 1:
            fetched |= cache.refresh(tuning_records.names(key.op, pairing, card, shape_class, fingerprint()))
        if fetched:
            self._evidence = {}
        return bool(fetched)

    def _tell_of_untried(self, contest: Contest, records: Sequence[TuningRecord]) -> None:
        key, options = contest.key, contest.options
        waiting = [x for x in options if x.awaits_trial(key.target)]
        if waiting and not (
            (evidence := self._read(key, contest.device))
            and any(
                record.lists(x, evidence.binaries.of(key, options[x]))
                and record.statuses[x.name] != "unavailable"
                for record in records
                for x in waiting
            )
        ):
            self._cache.warn_once(_NOT_ADMITTED, _NOT_ADMITTED)


def _admits(record: TuningRecord, config: NamedConfig, entries: Sequence[str]) -> bool:
    """Whether these very binaries passed their trial."""
    return record.winner == config.name and record.lists(config, ([digest_of(name)] for name in entries))
