"""The tuning records and faults that bear on a shapes file's keys, whatever their card, and their winners."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from jitattn.cache_tools.entry import FAULTS
from jitattn.cache_tools.tiers import Cache
from jitattn.core.keys import KernelKey, Variant
from jitattn.runtime import driver, faults, tuning_records
from jitattn.runtime.evidence import Evidence
from jitattn.runtime.operator import Operator

log = logging.getLogger("jitattn")


class Winners:
    """Reads `cache`'s records and faults, once each of `sources` has brought it newer ones from its remote.

    `used` gathers the records that apply to some key and all faults, and `fetched` what came from a remote.
    """

    def __init__(self, cache: Cache, sources: Sequence[Cache] = ()) -> None:
        self._cache, self._sources = cache, sources
        self.used: set[str] = set()
        self.fetched: set[str] = set()

    def variants(
        self, operator: Operator[Any], pairing: str, keys: Sequence[KernelKey]
    ) -> list[tuple[KernelKey, Variant]]:
        """What the keys need on each card that has been tuned."""
        for source in self._sources:
            self._fetch(source, operator, pairing, keys)
        evidence = Evidence(self._cache, operator.name, pairing)
        self.used.update(self._cache.names(FAULTS))
        cards = {record.card for record in evidence.records}
        cards.update(fault["card"] for fault in evidence.faults.standing.values() if "card" in fault)
        needs = []
        for key in keys if cards else ():
            options, shape_class = operator.options(key), operator.shape_class(key)
            for card in sorted(cards):
                records, found = evidence.weigh(card, shape_class, key, options)
                self.used.update(record.name for record in records)
                sound = [config for config, fault in found.items() if not fault]
                # The best proven one serves wherever another DSL's build of the winner is not admitted.
                for config in [*sound[:1], *[x for x in sound if x.proven][:1]]:
                    needs += [(key, variant) for variant in options[config]]
        return needs

    def _fetch(self, source: Cache, operator: Operator[Any], pairing: str, keys: Sequence[KernelKey]) -> None:
        op, classes = operator.name, operator.tunable_classes(keys)
        if (names := source.remote_names(FAULTS)) is not None:
            self.fetched |= source.refresh(names)
            for name in (classes and source.remote_names(tuning_records.group(op, pairing))) or ():
                entry = source.ask_remote(name, [])
                with suppress(ValueError):
                    record = entry and tuning_records.TuningRecord(entry)
                    if entry and record and record.shape_class in classes and source.update(entry):
                        self.fetched.add(name)
            return
        for card in self._cards:  # a web server can be asked only by name
            self.fetched |= faults.fetch(source, card, ((key, operator.options(key)) for key in keys))
            for each in classes:
                kernels = operator.fingerprint(pairing, each)
                self.fetched |= source.refresh(tuning_records.names(op, pairing, card, each, kernels))

    @cached_property
    def _cards(self) -> set[str]:
        if not (cards := set(driver.probe().get("models", ()))):
            log.warning("a web server cannot list its tuning records, and no GPU is visible: none is fetched")
        return cards
