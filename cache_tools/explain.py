"""Why a look-up missed: the nearest stored entry, and the inputs in which it differs."""

from __future__ import annotations

import json
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from jitattn.cache_tools.entry import Inputs, digest_of, name_of
from jitattn.cache_tools.store import Store

MOST_SHOWN = 4

Fields = frozenset[tuple[str, str]]


def _flatten(inputs: Inputs) -> dict[str, str]:
    flat = {}
    for field, value in inputs.items():
        if isinstance(value, dict):
            flat.update({f"{field}.{name}": json.dumps(item) for name, item in value.items()})
        else:
            flat[field] = json.dumps(value)
    return flat


def _phrases(ours: dict[str, str], theirs: dict[str, str]) -> dict[str, str]:
    phrases = {}
    for field in sorted(ours.keys() | theirs.keys()):
        if ours.get(field) == theirs.get(field):
            continue
        name = json.dumps(field)[1:-1]  # it may come from a layer that is not trusted, and ends up in logs
        if field.startswith("sources."):
            phrases[name] = f"the source of {name.removeprefix('sources.')} differs"
        else:
            phrases[name] = f"{name} is {theirs.get(field, 'unset')}, not {ours.get(field, 'unset')}"
    return phrases


def differences(wanted: Inputs, stored: Inputs) -> dict[str, str]:
    """Each differing field, with a phrase that says how."""
    return _phrases(_flatten(wanted), _flatten(stored))


def _split(inputs: Inputs) -> tuple[Fields, Fields]:
    """The fields that say which kernel it is, and those that say how it was built."""
    fields = frozenset(_flatten(inputs).items())
    variant = frozenset(pair for pair in fields if pair[0] == "target" or pair[0].startswith("params."))
    return variant, fields - variant


def _distance(ours: Fields, theirs: Fields) -> int:
    return len({field for field, _ in ours ^ theirs})


class _Neighbour(NamedTuple):
    name: str
    store: Store
    op: object
    build: Fields


class Explainer:
    """Explains any number of misses, and reads each group's manifests only for the first."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores = stores
        self._groups: dict[str, dict[Fields, list[_Neighbour]]] = {}
        self._mutex = threading.Lock()

    def explain(self, inputs: Inputs, notes: Sequence[str], op: str | None = None) -> str:
        """One sentence on why the stores do not serve `inputs`, given the notes of the look-up.

        Where the builder has no entry, as after it was renamed, the other entries of `op` are compared.
        """
        wanted = name_of(inputs)
        # A cache that does not exist yet is ordinary, and the sentence below names it anyway.
        problems = (store.problem() for store in self._stores if os.path.lexists(store.root))
        reasons = [*notes, *filter(None, problems)]
        group = self._group(wanted.partition("/")[0])
        nearest = self._nearest(inputs, wanted, group)
        if not nearest and not reasons:
            places = " or ".join(store.root for store in self._stores) or "any cache"
            reasons.append(f"there is no entry of this builder in {places}")
            nearest = self._nearest(inputs, wanted, self._of_operator(op)) if op else None
        return "; ".join([*reasons, *filter(None, [nearest])])

    def _read(self, group: str) -> Iterator[tuple[Fields, _Neighbour]]:
        for store in self._stores:
            for name in store.names(group):
                if manifest := store.manifest(name):
                    variant, build = _split(manifest["inputs"])
                    yield variant, _Neighbour(name, store, manifest["labels"].get("op"), build)

    def _group(self, group: str) -> dict[Fields, list[_Neighbour]]:
        with self._mutex:
            if group not in self._groups:
                by_variant = defaultdict(list)
                for variant, neighbour in self._read(group):
                    by_variant[variant].append(neighbour)
                self._groups[group] = by_variant
            return self._groups[group]

    def _of_operator(self, op: str) -> dict[Fields, list[_Neighbour]]:
        by_variant: dict[Fields, list[_Neighbour]] = defaultdict(list)
        for group in sorted({group for store in self._stores for group in store.groups()}):
            # One manifest tells whose a group is, so that other operators' entries are not all read.
            if any(first.op == op for _, first in islice(self._read(group), 1)):
                for variant, neighbours in self._group(group).items():
                    by_variant[variant] += neighbours
        return by_variant

    @staticmethod
    def _nearest(inputs: Inputs, wanted: str, by_variant: dict[Fields, list[_Neighbour]]) -> str | None:
        # The same variant from other sources tells more than another variant from the same sources.
        variant, build = _split(inputs)
        distances = {
            other: _distance(variant, other)
            for other, neighbours in by_variant.items()
            if any(neighbour.name != wanted for neighbour in neighbours)
        }
        if not distances:
            return None
        least = min(distances.values())
        candidates = (
            (other, neighbour)
            for other, distance in distances.items()
            if distance == least
            for neighbour in by_variant[other]
            if neighbour.name != wanted
        )
        other, nearest = min(candidates, key=lambda pair: _distance(build, pair[1].build))
        phrases = list(_phrases(dict(variant | build), dict(other | nearest.build)).values())
        if len(phrases) > MOST_SHOWN + 1:
            phrases[MOST_SHOWN:] = [f"{len(phrases) - MOST_SHOWN} more fields differ"]
        place = f"{digest_of(nearest.name)[:12]} in {nearest.store.root}"
        return f"the nearest entry is {place}, where {'; '.join(phrases)}"
