"""Why a look-up missed: the nearest stored entry, and the inputs in which it differs."""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import islice

from jitattn.cache_tools.entry import Inputs, digest_of, name_of
from jitattn.cache_tools.store import Store

MOST_COMPARED = 2000  # per store, and of one builder: it bounds the cost of a miss in a huge cache
MOST_SHOWN = 4


def _flatten(inputs: Inputs) -> dict[str, str]:
    flat = {}
    for field, value in inputs.items():
        if isinstance(value, dict):
            flat.update({f"{field}.{name}": json.dumps(item) for name, item in value.items()})
        else:
            flat[field] = json.dumps(value)
    # Names may come from a layer that is not trusted, and they end up in logs.
    return {json.dumps(field)[1:-1]: value for field, value in flat.items()}


def differences(wanted: Inputs, stored: Inputs) -> dict[str, str]:
    """Each differing field, with a phrase that says how."""
    ours, theirs = _flatten(wanted), _flatten(stored)
    phrases = {}
    for field in sorted(ours.keys() | theirs.keys()):
        if ours.get(field) == theirs.get(field):
            continue
        if field.startswith("sources."):
            phrases[field] = f"the source of {field.removeprefix('sources.')} differs"
        else:
            phrases[field] = f"{field} is {theirs.get(field, 'unset')}, not {ours.get(field, 'unset')}"
    return phrases


def _distance(phrases: dict[str, str]) -> tuple[int, int]:
    # The same variant from other sources tells more than another variant from the same sources.
    return sum(field == "target" or field.startswith("params.") for field in phrases), len(phrases)


def explain_miss(stores: Sequence[Store], inputs: Inputs, notes: Sequence[str]) -> str:
    """One sentence on why `stores` do not serve `inputs`, given the notes of the look-up."""
    wanted = name_of(inputs)
    neighbours = []
    for store in stores:
        for name in islice(store.names(wanted.partition("/")[0]), MOST_COMPARED):
            manifest = store.manifest(name)
            if manifest and name != wanted:
                neighbours.append((differences(inputs, manifest["inputs"]), name, store))
    reasons = list(notes)
    if neighbours:
        phrases, name, store = min(neighbours, key=lambda neighbour: _distance(neighbour[0]))
        shown = list(phrases.values())[:MOST_SHOWN]
        if len(phrases) > MOST_SHOWN:
            shown.append(f"{len(phrases) - MOST_SHOWN} more fields differ")
        reasons.append(
            f"the nearest entry is {digest_of(name)[:12]} in {store.root}, where {'; '.join(shown)}"
        )
    elif not notes:
        places = " or ".join(store.root for store in stores) or "any cache"
        reasons.append(f"there is no entry of this builder in {places}")
    return "; ".join(reasons)
