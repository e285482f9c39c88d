"""Tuning records: which config won for a class of shape on a model of card.

A record is a cache entry whose payload is JSON, so it is layered, bundled and signed as artifacts are. Its
name says what was compared and not what came of it. So tuning the same kernels again replaces it, and tuning
those of another release or DSL does not.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from jitattn.cache_tools.entry import FORMAT, REVISION, TUNED, Entry, Inputs, name_of
from jitattn.cache_tools.tiers import UNTRUSTED, Cache
from jitattn.core import toolchain
from jitattn.core.errors import brief
from jitattn.core.keys import KernelKey
from jitattn.runtime.configs import NamedConfig

VERSION = 2
_NAMED_BY = {1: ("card", "class"), 2: ("card", "class", "kernels", "dsl")}


def _inputs(op: str, pairing: str, fields: Mapping[str, Any], version: int) -> Inputs:
    params = {word: fields[word] for word in _NAMED_BY[version]}
    return {"format": FORMAT, "builder": f"{TUNED}{op}:{pairing.replace('@', '_on_')}", "params": params}


def group(op: str, pairing: str) -> str:
    """The folder of all of an operator's records for an architecture."""
    return name_of(_inputs(op, pairing, {"card": "", "class": ""}, 1)).partition("/")[0]


def names(op: str, pairing: str, card: str, shape_class: str, kernels: str) -> list[str]:
    """Where a class's records may be, for a remote that cannot list them. `kernels` is its fingerprint."""
    fields = {"card": card, "class": shape_class, "kernels": kernels}
    current = [_inputs(op, pairing, {**fields, "dsl": dsl}, VERSION) for dsl in toolchain.DSL_VERSIONS]
    return [name_of(inputs) for inputs in (*current, _inputs(op, pairing, fields, 1))]


def seal(fields: dict[str, Any], revision: int) -> Entry:
    """The entry of a record with these fields, which docs/internals/formats.md lists."""
    text = json.dumps({"version": VERSION, **fields}, indent=1, allow_nan=False) + "\n"
    inputs = _inputs(fields["op"], fields["arch"], fields, VERSION)
    return Entry.seal(inputs, {REVISION: str(revision)}, text.encode())


class TuningRecord:
    """A record that has been read. Raises ValueError if it is damaged or of an unknown version."""

    def __init__(self, entry: Entry) -> None:
        self.name, self.revision = entry.name, entry.revision
        self.version, sound = VERSION, False
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            self.fields = fields = json.loads(entry.payload)
            self.version = fields["version"]
            self.op, self.arch, self.card = fields["op"], fields["arch"], fields["card"]
            self.shape_class, self.winner = fields["class"], fields["winner"]
            self.keys = [KernelKey(self.op, self.arch, **values) for values in fields["keys"]]
            self.statuses = {name: str(config["status"]) for name, config in fields["configs"].items()}
            self._runs = {
                name: (set(config["settings"]), set(config["digests"]))
                for name, config in fields["configs"].items()
            }
            sound = name_of(_inputs(self.op, self.arch, fields, self.version)) == entry.name and (
                self.winner is None or self.statuses[self.winner] == "ok"
            )
        if self.version not in tuple(_NAMED_BY):
            raise ValueError(
                f"it is of version {brief(self.version)}, and this release reads up to {VERSION}"
            )
        if not sound:
            raise ValueError("it is damaged: its fields are not those of a record")

    def lists(self, config: NamedConfig, binaries: Iterable[Collection[str]]) -> bool:
        """Whether the run had the config with today's settings, and one digest out of each of `binaries`."""
        settings, digests = self._runs.get(config.name, (set(), set()))
        return repr(config) in settings and not any(map(digests.isdisjoint, binaries))


def read(
    cache: Cache, folder: str, card: str | None = None, problems: list[str] | None = None
) -> list[TuningRecord]:
    """The records of a group on disk, the newest first. Warns of the bad ones, or lists them."""
    records = []
    for name in cache.names(folder):
        notes: list[str] = []
        for found in cache.find_all(name, notes):
            try:
                if card is None or card in found.entry.manifest["inputs"].get("params", {}).values():
                    records.append(TuningRecord(found.entry))
            except ValueError as error:
                notes.append(str(error))
        if notes := [note for note in notes if not note.endswith(UNTRUSTED)]:  # the cache warns of those
            message = f"ignoring the tuning record {name}: {'; '.join(notes)}; run `jitattn tune` again"
            if problems is None:
                cache.warn_once(name, message)
            else:
                problems.append(message)
    return sorted(records, key=lambda record: -record.revision)
