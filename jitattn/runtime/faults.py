"""Faults: that one binary failed on one model of card.

A race may show in one class of shape and hide in the next, so no later pass counts against a fault. Each is a
cache entry of its own, which only `tune --redo` replaces, with one that says `cleared`. That one is a single
revision above the fault that it saw, so it does not clear what another host has found meanwhile.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jitattn.cache_tools.entry import FAULTS, FORMAT, REVISION, Entry, Inputs, digest_of, name_of
from jitattn.cache_tools.tiers import Cache
from jitattn.core.arch import UNPROVEN_FAMILIES
from jitattn.core.artifact import Artifact
from jitattn.core.keys import KernelKey
from jitattn.runtime.configs import Options
from jitattn.runtime.tuning_records import TuningRecord

VERSION = 1
FAILURES = ("wrong", "raised", "crashed", "timed out")
CLEARED = "cleared"

Row = dict[str, Any]


def _inputs(card: str, digest: str | None, only_as: str | None) -> Inputs:
    return {
        "format": FORMAT,
        "builder": FAULTS,
        "params": {"card": card, "digest": digest, "only_as": only_as},
    }


def seal(fields: Row, revision: int) -> Entry:
    """The entry of a fault with these fields, which docs/internals/formats.md lists."""
    inputs = _inputs(fields["card"], fields["digest"], fields["only_as"])
    text = json.dumps({**fields, "version": VERSION}, indent=1) + "\n"
    return Entry.seal(inputs, {REVISION: str(revision)}, text.encode())


def flag(card: str) -> Entry:
    """It lies beside a card's faults, so that one request tells that a web server has none."""
    return seal({"card": card, "digest": None, "only_as": None}, 0)


def fetch(source: Cache, card: str, contests: Iterable[tuple[KernelKey, Options]]) -> set[str]:
    """Take the faults of these keys' configs from the remote, by name. Returns those that were new."""
    if not source.ask_remote(flag(card).name, []):
        return set()
    needs = {
        (config.name, x): key for key, options in contests for config in options for x in options[config]
    }
    wanted = {flag(card).name}
    for (config, variant), key in needs.items():
        subjects = itertools.product(map(digest_of, Artifact(key, variant).names), (None, config))
        wanted.update(name_of(_inputs(card, *subject)) for subject in subjects)
    return source.refresh(sorted(wanted))


def found_in(record: Mapping[str, Any]) -> Iterator[Row]:
    """The faults that the configs of one class show, given the fields of its record.

    A proven config that raises or hangs may have met a busy card, and it does not fail in silence. So of
    those only a wrong result is a fault.
    """
    configs = record["configs"]
    proven = {name: x for name, x in configs.items() if x.get("family") not in UNPROVEN_FAMILIES}
    for name, config in configs.items():
        if config["status"] not in (("wrong",) if name in proven else FAILURES):
            continue
        sound = (x["digests"] for x in proven.values() if x["status"] == "ok" or name not in proven)
        own = set(config["digests"]).difference(*sound)
        # Where sound configs run all of its binaries, the fault lies in how this one calls them.
        for digest in sorted(own or config["digests"]):
            yield {
                **{word: record[word] for word in ("card", "op", "arch", "class")},
                **{word: config.get(word) for word in ("status", "detail", "case", "settings")},
                "config": name,
                "digest": digest,
                "only_as": None if own else name,
            }


def describe(fault: Row) -> str:
    if "config" not in fault:
        return str(fault.get("detail", "a fault is on record"))
    op, shape_class, config, status, detail = map(fault.get, ("op", "class", "config", "status", "detail"))
    return f"{op}, {shape_class}: {config} {status}: {detail}"


def parse(entry: Entry) -> Row:
    """An entry's fields. What this release cannot read is still a fault."""
    try:
        fields = json.loads(entry.payload)
        if fields["version"] == VERSION and {"card", "digest", "only_as"} <= fields.keys():
            return fields
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    return {"detail": "a fault is on record, in a form that this release cannot read"}


class Faults:
    """Those on disk. A record of version 1 holds its faults itself, so those of `records` count too."""

    def __init__(self, cache: Cache, records: Iterable[TuningRecord] = ()) -> None:
        old = (record for record in records if record.version == 1)
        copies = [seal(fault, record.revision) for record in old for fault in found_in(record.fields)]
        self.doubtful: dict[str, Row] = {}
        for name in cache.names(FAULTS):
            notes: list[str] = []
            copies += [found.entry for found in cache.find_all(name, notes)]
            if notes:  # a copy that cannot be read or trusted may be the newest
                self.doubtful[name] = {"detail": f"a fault is on record, and {notes[0]}"}
        self.newest = {entry.name: entry for entry in sorted(copies, key=lambda entry: entry.revision)}
        read = {name: parse(entry) for name, entry in self.newest.items()}
        self.standing = self.doubtful | {
            name: fault
            for name, fault in read.items()
            if fault.get("status") != CLEARED and fault.get("digest", name)  # which a flag lacks
        }

    def against(self, card: str, config: str, digests: Iterable[str]) -> dict[str, Row]:
        """The standing faults that bar a config with these binaries, by name."""
        subjects = itertools.product(digests, (None, config)) if self.standing else ()
        return {
            name: {**self.standing[name], "card": card, "digest": digest, "only_as": only_as}
            for digest, only_as in subjects
            if (name := name_of(_inputs(card, digest, only_as))) in self.standing
        }
