"""A compact shapes file that covers the calls in JITATTN_RECORD logs."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from jitattn.core.errors import ShapesError, brief
from jitattn.core.fields import Field, Size
from jitattn.core.keys import KernelKey
from jitattn.runtime import registry, traffic_log
from jitattn.runtime.operator import Operator
from jitattn.shapes.needs import needed_by_calls
from jitattn.shapes.schema import VERSION

log = logging.getLogger("jitattn")

MAX_LOG_BYTES = 64 << 20  # room for the joined logs of many hosts
MOST_LISTED = 4  # more sizes than this are written as ranges

_FOREIGN = "this is not a line of a JITATTN_RECORD log"
_START = '{"version"'
# Where logs were joined, or one was written on after a crash, a call can start in the middle of a line.
_BREAKS = re.compile(r'[\0\ufeff]+|(?=\{"version": \d+, "op")')

# For the architecture and then each field, the buckets that a group of calls spans.
Box = tuple[frozenset[Any], ...]


def read_log(path: str) -> Iterator[KernelKey]:
    """The keys in a log. A line that a crash or a full disk tore is skipped with a warning."""
    try:
        with open(path, "rb") as stream:
            data = stream.read(MAX_LOG_BYTES + 1)
    except OSError as error:
        raise ShapesError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_LOG_BYTES:
        raise ShapesError(f"{path}:1: the log is over the limit of {MAX_LOG_BYTES >> 20} MiB")
    seen = {""}
    for number, line in enumerate(data.decode("utf-8-sig", errors="replace").split("\n"), start=1):
        if line in seen:
            continue
        seen.add(line)
        torn = "\0" in line  # a file system fills what a power cut lost with zeros
        for piece in filter(None, (piece.strip() for piece in _BREAKS.split(line))):
            try:
                yield _key(json.loads(piece))
            except (json.JSONDecodeError, RecursionError):
                if not _START.startswith(piece[:10]) and "\0" not in line:
                    raise ShapesError(f"{path}:{number}: {_FOREIGN}") from None
                torn = True
            except (KeyError, TypeError) as error:
                if "\0" not in line:
                    cause = f"it has no {error}" if isinstance(error, KeyError) else error
                    raise ShapesError(f"{path}:{number}: {_FOREIGN}: {cause}") from None
            except ValueError as error:
                raise ShapesError(f"{path}:{number}: {error}") from None
        if torn:
            log.warning("%s:%d: skipping a torn line, apart from any whole call on it", path, number)


def _key(call: Any) -> KernelKey:
    if call["version"] != traffic_log.VERSION:
        found = brief(call["version"])
        raise ValueError(
            f"this release reads logs of version {traffic_log.VERSION}, not {found}; upgrade jitattn"
        )
    return registry.find(call["op"]).complete(KernelKey(call["op"], call["arch"], **call["fields"]))


def _group(operator: Operator, keys: list[KernelKey]) -> list[list[KernelKey]]:
    """Groups whose values may be listed field by field without naming a bucket that was never called."""
    boxes: dict[Box, list[KernelKey]] = defaultdict(list)
    for key in keys:
        cell = [key.pairing, *(field.bucket(key[name]) for name, field in operator.fields.items())]
        boxes[tuple(frozenset([bucket]) for bucket in cell)].append(key)
    for axis in reversed(range(len(operator.fields) + 1)):
        alike: dict[Box, list[Box]] = defaultdict(list)
        for box in boxes:
            alike[box[:axis] + box[axis + 1 :]].append(box)
        boxes = {
            (*rest[:axis], frozenset().union(*(box[axis] for box in group)), *rest[axis:]): [
                key for box in group for key in boxes[box]
            ]
            for rest, group in alike.items()
        }
    return list(boxes.values())


def _spell(field: Field, seen: set[Any]) -> Any:
    values: list[Any] = sorted(seen) if isinstance(field, Size) else [v for v in field.values if v in seen]
    if isinstance(field, Size) and len(values) > MOST_LISTED:
        # One range for each run of adjacent buckets.
        rank = {bucket: index for index, bucket in enumerate(sorted(set(map(field.bucket, values))))}
        runs = [list(run) for _, run in groupby(values, lambda v: field.bucket(v) - rank[field.bucket(v)])]
        values = [{"min": run[0], "max": run[-1]} if len(run) > 1 else run[0] for run in runs]
    return values[0] if len(values) == 1 else values


def _entry(operator: Operator, keys: list[KernelKey]) -> dict[str, Any]:
    archs = sorted({key.pairing for key in keys})
    fields = {name: _spell(field, {key[name] for key in keys}) for name, field in operator.fields.items()}
    return {"op": operator.name, "arch": archs, **fields}


def _entries(operator: Operator, keys: list[KernelKey]) -> list[dict[str, Any]]:
    """One entry for the keys, or one for each set of variants where the rule has edges it did not declare."""
    samples = {(key.target, *(variant.token for variant in operator.rule(key))): key for key in keys}
    needed = {(target, token) for target, *tokens in samples for token in tokens}
    entry = _entry(operator, keys)
    try:
        covered = needed <= {
            (item.target, item.variant.token) for item in needed_by_calls({"kernels": [entry]})
        }
    except ShapesError:
        covered = False
    return [entry] if covered else [_entry(operator, [key]) for key in samples.values()]


def summarise(paths: Sequence[str]) -> dict[str, Any]:
    """A shapes file, as a mapping, under which none of the logged calls misses."""
    keys = sorted({key for path in paths for key in read_log(path)}, key=repr)
    if not keys:
        raise ShapesError(f"{', '.join(paths)}: no calls are recorded")
    kernels = []
    for name, calls in groupby(keys, lambda key: key.op):
        operator = registry.find(name)
        for group in _group(operator, list(calls)):
            kernels += _entries(operator, group)
    archs = sorted({name for entry in kernels for name in entry["arch"]})
    for entry in kernels:
        if entry["arch"] == archs:
            del entry["arch"]
    return {"version": VERSION, "arch": archs, "kernels": kernels}
