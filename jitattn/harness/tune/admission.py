"""Faults in a run of `tune`: keeping faulty binaries out, storing new faults, and clearing on `--redo`."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from jitattn.cache_tools.entry import digest_of
from jitattn.cache_tools.tiers import Cache
from jitattn.harness.tune.samples import Task
from jitattn.runtime import faults, manager, settings
from jitattn.runtime.tuning_records import TuningRecord

Row = dict[str, Any]


class Ledger:
    """The faults of one card. With `redo`, those that earlier runs found keep no config from running."""

    def __init__(self, cache: Cache, card: str, records: Iterable[TuningRecord], *, redo: bool) -> None:
        self._store, self._card, self._redo = settings.writable_store(cache), card, redo
        self._known = faults.Faults(cache, records)
        self._found: set[str] = set()
        if (flag := faults.flag(card)).name in self._known.doubtful:
            self._store.add(flag)

    def _against(self, task: Task) -> dict[str, dict[str, Row]]:
        """The standing faults of each config of a task."""
        return {
            config: self._known.against(
                self._card, config, {digest_of(x) for item in needed for x in item.names}
            )
            for config, needed in task.artifacts().items()
        }

    def withdraw(self, task: Task) -> None:
        """Take the configs that run a faulty binary out of the running."""
        for config, standing in self._against(task).items():
            for name, fault in standing.items():
                if name in self._found or not self._redo:
                    task.faults.setdefault(config, {"status": "withdrawn", "detail": faults.describe(fault)})

    def enter(self, facts: Row) -> None:
        """Store the faults of a class at once, for the run may not live to its end."""
        for fault in faults.found_in(facts):
            if (name := faults.seal(fault, 0).name) not in self._found:
                self._store.add(faults.flag(self._card))
                self._store.add(faults.seal(fault, max(time.time_ns(), self._revision(name) + 1)))
                self._known.standing[name] = fault
                self._found.add(name)
        manager.forget_choices()

    def close(self, tasks: Sequence[Task], tuned: Sequence[Task]) -> None:
        """On `--redo`, clear the faults of binaries that passed in every class of the run that has them."""
        passed, doubtful = dict[str, Row](), set(self._found)
        for task in tasks if self._redo else ():
            for config, standing in self._against(task).items():
                if task in tuned and config not in task.faults:
                    passed |= standing
                else:
                    doubtful.update(standing)
        for name in passed.keys() - doubtful:
            self._store.add(faults.seal({**passed[name], "status": faults.CLEARED}, self._revision(name) + 1))
            del self._known.standing[name]

    def _revision(self, name: str) -> int:
        """That of the newest copy. One that cannot be read may be of any time until now."""
        if name in self._known.doubtful:
            return time.time_ns()
        return self._known.newest[name].revision if name in self._known.newest else 0

    def describe(self, tasks: Sequence[Task]) -> list[str]:
        """The lines of a bug report on the faults that bear on these tasks, whichever run found them."""
        binaries: dict[str, set[str]] = {}
        for task in tasks:
            for fault in (x for standing in self._against(task).values() for x in standing.values()):
                settings_text = "; ".join(fault.get("settings") or ())
                text = f"{faults.describe(fault)}\n  case: {fault.get('case')}\n  settings: {settings_text}"
                binaries.setdefault(text, set()).add(fault["digest"][:12])
        return [f"{text}\n  artifacts: {' '.join(sorted(binaries[text]))}" for text in sorted(binaries)]
