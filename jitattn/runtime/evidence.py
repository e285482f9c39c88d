"""What `tune` has found about an operator, and the order that this puts its configs in."""

from collections.abc import Iterator, Sequence

from jitattn.cache_tools.entry import digest_of
from jitattn.cache_tools.tiers import Cache
from jitattn.core.artifact import Artifact
from jitattn.core.keys import KernelKey, Variant
from jitattn.runtime import faults, tuning_records
from jitattn.runtime.configs import NamedConfig, Options
from jitattn.runtime.tuning_records import TuningRecord


class Binaries(dict[Variant, list[str]]):
    """The digests of variants under every DSL, for one target."""

    def of(self, key: KernelKey, variants: Sequence[Variant]) -> Iterator[list[str]]:
        for variant in variants:
            if variant not in self:
                self[variant] = list(map(digest_of, Artifact(key, variant).names))
            yield self[variant]


def holds(record: TuningRecord, key: KernelKey, options: Options, binaries: Binaries) -> bool:
    """Whether a record measured this key's default, and its own winner, as they are today."""
    default, *others = options
    compared = [default, *(config for config in others if config.name == record.winner)]
    return all(record.lists(config, binaries.of(key, options[config])) for config in compared)


class Evidence:
    """An operator's tuning records for one architecture, and the faults. Calls and planning both ask here.

    With `card`, the records of other cards are not read.
    """

    def __init__(self, cache: Cache, op: str, pairing: str, card: str | None = None) -> None:
        self.records = tuning_records.read(cache, tuning_records.group(op, pairing), card)
        self.faults = faults.Faults(cache, self.records)
        self.binaries = Binaries()

    def weigh(
        self, card: str, shape_class: str, key: KernelKey, options: Options
    ) -> tuple[list[TuningRecord], dict[NamedConfig, str | None]]:
        """The records that hold for a key, the newest first, and what bars each config, the best first."""
        own = (x for x in self.records if x.shape_class == shape_class and x.card == card)
        records = [record for record in own if holds(record, key, options, self.binaries)]
        return records, {x: self._fault(card, key, x, options) for x in _ranked(records, options)}

    def _fault(self, card: str, key: KernelKey, config: NamedConfig, options: Options) -> str | None:
        """Either DSL's binary may be the one to load, so a fault of one bars both."""
        digests = (digest for each in self.binaries.of(key, options[config]) for digest in each)
        return next(map(faults.describe, self.faults.against(card, config.name, digests).values()), None)


def _ranked(records: Sequence[TuningRecord], options: Options) -> list[NamedConfig]:
    """The winners of a key's records, then its other proven configs, less those that the newest saw fail."""
    by_name, default = {config.name: config for config in options}, next(iter(options))
    winners = [by_name.get(record.winner, default) for record in records]
    order = list(dict.fromkeys([*winners, *(config for config in options if config.proven)]))
    statuses = records[0].statuses if records else {}
    passed = [config for config in order if statuses.get(config.name) not in (*faults.FAILURES, "not run")]
    return passed if any(config.proven for config in passed) else order
