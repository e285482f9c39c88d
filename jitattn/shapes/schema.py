"""What a shapes file means: for each entry, an operator and the values that stand for each field."""

import json
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jitattn.core import arch
from jitattn.core.errors import ShapesError, brief, suggest
from jitattn.core.fields import Choice, Field, Size
from jitattn.runtime import registry
from jitattn.runtime.operator import Operator
from jitattn.shapes.document import MAX_BYTES, Node, parse, thousands_advice, tight_colon

log = logging.getLogger("jitattn")

VERSION = 1
MAX_COMBINATIONS = 100_000

Source = str | os.PathLike[str] | Mapping[str, Any]

_ANCHOR_PREFIXES = ("x_", ".")  # of top-level keys that exist only to hold anchors
_BOOLEANS = {True: ("true", "yes", "on", "1"), False: ("false", "no", "off", "0")}


@dataclass
class Request:
    """One entry of `kernels`. `named` holds the values written out singly, each of which must be usable.

    `spans` has each field that is written out, with the ends of each of its sizes and ranges.
    """

    node: Node
    operator: Operator
    archs: list[str] | None
    values: dict[str, list[Any]]
    named: set[tuple[str, Any]]
    spans: dict[str, list[tuple[int, int]]]

    def combinations(self) -> int:
        """For the limit. A built-in operator's range counts once, so that new edges refuse no old file."""
        counts = {name: len(values) for name, values in self.values.items()}
        if self.operator.is_built_in:
            for name, field in self.operator.fields.items():
                if isinstance(field, Size):
                    counts[name] = min(counts[name], len(self.spans.get(name, ())) or 1)
        return math.prod(counts.values())


@dataclass
class Shapes:
    node: Node
    archs: list[str] | None
    requests: list[Request]


@contextmanager
def blaming(node: Node) -> Iterator[None]:
    """Give a ValueError the file and line of `node`."""
    try:
        yield
    except ShapesError:
        raise
    except ValueError as error:
        raise node.error(str(error)) from None


def _known_keys(node: Node, what: str, known: list[str], spare: tuple[str, ...] = ()) -> dict[str, Node]:
    fields = node.mapping(what)
    for key in fields:
        if key not in known and not (spare and key.startswith(spare)):
            raise node.error(f"unknown key {brief(key)} in {what}; {_key_hint(key, fields[key], known)}", key)
    return fields


def _key_hint(key: str, value: Node, known: list[str]) -> str:
    hint = suggest(key[:40], known)
    if value.is_empty():  # inside braces, `dtype:bf16` is a key, and so is the end of `dtype: bf16, fp16`
        hint += tight_colon(key) or " (if it is a value, write several as a list: [a, b])"
    return hint


def _word(node: Node, name: str) -> str:
    """A value that is a name, such as a dtype or an architecture."""
    text = node.text(name)
    if re.search(r"[,;]", text):
        raise node.error(f"{name} has several values in {brief(text)}: write them as a list, [a, b]")
    return text


def _integer(node: Node, name: str) -> int:
    text = node.text(name)
    if node.joined and text.startswith("0"):
        raise node.error(f"in {name}, {thousands_advice(node.joined)}")
    match = re.fullmatch(r"([+-]?\d(?:_?\d){0,19})(?:\.0{1,2})?", text)  # 1.000 could be a thousand
    if not match:
        hint = "; write several as [1, 2], a range as {min: 1, max: 8}, and thousands as 32_760"
        raise node.error(f"{name} must be a whole number, got {brief(text)}{hint}")
    return int(match[1])


def _range(node: Node, name: str, size: Size) -> tuple[int, int]:
    ends = _known_keys(node, f"the range of {name}", ["min", "max"])
    low = _integer(ends["min"], f"{name}.min") if "min" in ends else size.min
    high = _integer(ends["max"], f"{name}.max") if "max" in ends else size.max
    if low > high:
        raise node.error(f"the range of {name} is empty: min {low} is above max {high}")
    if low < size.min or high > size.max:
        raise node.error(f"{name} must be from {size.min} to {size.max}, got {low} to {high}")
    if not size.cover(low, high):
        raise node.error(f"{name} must be a multiple of {size.multiple_of}, and {low} to {high} holds none")
    return low, high


def _choice(node: Node, name: str, choice: Choice) -> Any:
    text = node.text(name)
    if text in choice.values:
        return text
    word = text.lower()
    number = re.sub(r"(?<=\d)_|(?<=\d)\.0{1,2}$", "", word)
    for value in choice.values:
        if word in _BOOLEANS[value] if isinstance(value, bool) else str(value).lower() in (word, number):
            return value
    return choice.check(name, _word(node, name))


def _values(node: Node, name: str, field: Field, request: Request) -> list[Any]:
    values: list[Any] = []
    spans = request.spans.setdefault(name, [])
    for item in node.items(name):
        with blaming(item):
            if isinstance(field, Choice):
                value = _choice(item, name, field)
            elif isinstance(item.value, dict):
                spans.append(_range(item, name, field))
                values += field.cover(*spans[-1])
                continue
            elif field.auto and item.text(name).lower() == "auto":
                spans.append((field.min, field.max))
                values += field.every()
                continue
            else:
                value = field.check(name, _integer(item, name))
                spans.append((value, value))
                # `[64,128]` is a fair list and `[32,768]` hardly is, but only their writer can tell.
                if item.joined and int(item.joined.replace(",", "")) <= field.max:
                    log.warning("%s", item.error(f"in {name}, {thousands_advice(item.joined)}"))
        values.append(value)
        request.named.add((name, value))
    return list(dict.fromkeys(values))


def _archs(fields: dict[str, Node]) -> list[str] | None:
    """The architectures as they are spelled, for a product's name also tells its host's CPU."""
    if "arch" not in fields:
        return None
    archs = []
    for item in fields["arch"].items("arch"):
        with blaming(item):
            arch.parse(word := _word(item, "arch"))
        archs.append(word)
    return list(dict.fromkeys(archs))


def _request(node: Node) -> Request:
    fields = node.mapping("each entry of kernels")
    if "op" not in fields:
        hint = next(filter(None, map(tight_colon, fields)), "")
        raise node.error(f"this entry needs an `op:`, such as `op: sol_attn`{hint}")
    with blaming(fields["op"]):
        operator = registry.find(fields["op"].text("op").lower().replace("-", "_"))
    _known_keys(node, operator.name, ["op", "arch", *operator.fields])
    request = Request(node, operator, _archs(fields), {}, set(), {})
    for name, field in operator.fields.items():
        if name in fields:
            request.values[name] = _values(fields[name], name, field, request)
        else:
            request.values[name] = field.omitted()
    return request


def read(source: Source) -> Shapes:
    """The shapes in a file, or in a mapping of the same form."""
    if isinstance(source, Mapping):
        root = parse(json.dumps(dict(source), default=str).encode(), "<shapes>")
    else:
        try:
            with open(os.fspath(source), "rb") as stream:
                root = parse(stream.read(MAX_BYTES + 1), os.fspath(source))
        except OSError as error:
            raise ShapesError(f"{os.fspath(source)}: {error.strerror}") from None
    version = root.mapping("a shapes file").get("version")
    if version and _integer(version, "version") != VERSION:
        raise version.error(f"this release reads shapes files of version {VERSION}; upgrade jitattn")
    fields = _known_keys(root, "a shapes file", ["version", "arch", "kernels"], _ANCHOR_PREFIXES)
    if "kernels" not in fields:
        raise root.error("a shapes file needs a `kernels:` list")
    nodes = [] if fields["kernels"].value == [] else fields["kernels"].items("kernels")
    return Shapes(root, _archs(fields), [_request(node) for node in nodes])
