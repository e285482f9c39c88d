"""YAML or JSON text as a tree of strings with line numbers, within limits.

Scalars stay text, and the field that they belong to decides what they mean. So `9.0`, `"128"` and `off`
are never retyped on the way, as a YAML loader would.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

import yaml

from jitattn.core.errors import ShapesError, brief

MAX_BYTES = 256 << 10
MAX_DEPTH = 16
MAX_VALUES = 20_000  # counted with every alias expanded
VALUE_CHARACTERS = 256  # a longer text counts as several values, as each use of it costs that much more


def tight_colon(text: str) -> str:
    """A hint if the text starts with `name:value`, which YAML reads as one word."""
    match = re.match(r"[\s-]*(\w{1,40}:[^\s:]\S*)", text)
    return f" (put a space after the colon in {brief(match[1])})" if match else ""


def thousands_advice(joined: str) -> str:
    one, two = joined.replace(",", "_"), ", ".join(str(int(part)) for part in joined.split(","))
    return f"{joined} reads as two numbers: write thousands as {one}, and two numbers as {two}"


class Node:
    """A string, a list or a mapping. Keys are lower-case, and `lines` has the line of each.

    `joined` is set on three digits that follow digits and a bare comma: it is `4,096` on the `096`.
    """

    def __init__(self, source: str, line: int, value: str | list[Node] | dict[str, Node]) -> None:
        self.source, self.line, self.value = source, line, value
        self.lines: dict[str, int] = {}
        self.joined = ""

    def error(self, cause: str, key: str | None = None) -> ShapesError:
        return ShapesError(f"{self.source}:{self.line if key is None else self.lines[key]}: {cause}")

    def is_empty(self) -> bool:
        return isinstance(self.value, str) and self.value.lower() in ("", "~", "null")

    def text(self, what: str) -> str:
        if not isinstance(self.value, str):
            kind = "a list" if isinstance(self.value, list) else "a mapping"
            raise self.error(f"{what} must be a single value, not {kind}")
        if self.is_empty():
            raise self.error(f"{what} has no value")
        return self.value

    def mapping(self, what: str) -> dict[str, Node]:
        if self.is_empty():
            raise self.error(f"{what} must be a mapping of `name: value` lines, and this one is empty")
        if not isinstance(self.value, dict):
            hint = tight_colon(self.value) if isinstance(self.value, str) else ""
            raise self.error(f"{what} must be a mapping of `name: value` lines{hint}")
        return self.value

    def items(self, what: str) -> list[Node]:
        """The members of a list, with nested lists flattened; anything else is a list of one."""
        if self.is_empty():
            raise self.error(f"{what} has no value")
        if not isinstance(self.value, list):
            return [self]
        if not self.value:
            raise self.error(f"{what} is an empty list")
        return [member for item in self.value for member in item.items(what)]


def _joined(before: yaml.ScalarEvent | None, after: yaml.ScalarEvent) -> str:
    """Two numbers as one text, if they may be one number with a thousands separator."""
    if not (before and before.end_mark and after.start_mark) or before.style or after.style:
        return ""
    touching = (before.end_mark.line, before.end_mark.column + 1) == (
        after.start_mark.line,
        after.start_mark.column,
    )
    text = f"{before.value},{after.value}" if touching else ""
    return text if re.fullmatch(r"\d{1,3},\d{3}", text) else ""


class _Reader:
    def __init__(self, source: str, events: Iterator[yaml.Event], *, is_json: bool) -> None:
        self.source, self.events, self.is_json = source, events, is_json
        self.anchors: dict[str, tuple[Node, int, int]] = {}  # with the size and height of each
        self.count = self.deepest = 0
        self.last_scalar: yaml.ScalarEvent | None = None

    def node(self, event: yaml.Event, depth: int) -> Node:
        node = Node(self.source, event.start_mark.line + 1 if event.start_mark else 1, "")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise node.error(f"the alias {brief(event.anchor)} has no finished anchor before it")
            anchored, size, height = self.anchors[event.anchor]
            self._charge(node, size, depth + height)
            return anchored
        count, deepest, self.deepest = self.count, self.deepest, 0
        self._charge(node, 1 + len(getattr(event, "value", "")) // VALUE_CHARACTERS, depth)
        if isinstance(event, yaml.ScalarEvent):
            node.value = event.value.strip()
            # Programs write JSON, and they leave out the space after a comma but never group digits.
            if node.value.startswith("0") or not self.is_json:
                node.joined = _joined(self.last_scalar, event)
            self.last_scalar = event
        elif isinstance(event, yaml.SequenceStartEvent):
            node.value = list(self._members(depth))
        else:
            self._fill_mapping(node, depth)
        if isinstance(event, yaml.NodeEvent) and event.anchor:
            self.anchors[event.anchor] = (node, self.count - count, self.deepest - depth)
        self.deepest = max(deepest, self.deepest)
        return node

    def _charge(self, node: Node, size: int, depth: int) -> None:
        self.count, self.deepest = self.count + size, max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise node.error(f"nested deeper than the limit of {MAX_DEPTH} levels")
        if self.count > MAX_VALUES:
            raise node.error(f"over the limit of {MAX_VALUES} values, with aliases expanded")

    def _members(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield self.node(event, depth + 1)

    def _fill_mapping(self, node: Node, depth: int) -> None:
        own: dict[str, Node] = {}
        members = self._members(depth)
        for key in members:
            if key.joined:
                raise key.error(thousands_advice(key.joined))
            name = key.text("a key").lower().replace("-", "_").replace(" ", "_")
            if name in own:
                raise key.error(f"duplicate key {brief(name)}; remove it here or on line {node.lines[name]}")
            own[name], node.lines[name] = next(members), key.line
        for base in own.pop("<<").items("<<") if "<<" in own else ():
            for name, value in base.mapping("what << merges").items():
                if name not in own:
                    own[name], node.lines[name] = value, base.lines[name]
        node.value = own


def parse(data: bytes, source: str) -> Node:
    """The one document in a file's bytes."""
    if len(data) > MAX_BYTES:
        raise ShapesError(f"{source}:1: the file is over the limit of {MAX_BYTES >> 10} KiB")
    # Names and values are ASCII, so only a comment can lose a character.
    text = data.decode(json.detect_encoding(data), errors="replace")
    text = text.replace("\xa0", " ")  # no-break spaces come with text pasted from a page
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON allows tabs, and YAML does not
    events = iter(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    reader = _Reader(source, events, is_json=bool(re.match(r'\s*\{\s*"', text)))
    try:
        documents = [reader.node(event, 1) for event in events if isinstance(event, yaml.NodeEvent)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        content = "".join(text.splitlines()[line : line + 1])
        hint = " (indent with spaces, not tabs)" if "\t" in content else ""
        # The parser stumbles only some lines after such a word.
        hint = hint or next(filter(None, map(tight_colon, text.splitlines()[: line + 1])), "")
        cause = " ".join(filter(None, [error.problem, error.context]))
        where = f" at {brief(content.strip())}" if content.strip() else ""
        raise ShapesError(f"{source}:{line + 1}: not valid YAML or JSON{where}: {cause}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(text.find(chr(max(error.character, 0))), 0)) + 1
        raise ShapesError(f"{source}:{line}: not a text file: {error.reason}") from None
    documents = [document for document in documents if document.value != ""]
    if not documents:
        raise ShapesError(f"{source}:1: the file is empty; it needs a `kernels:` list")
    if len(documents) > 1:
        raise documents[1].error("a second document starts here; put all kernels in one list")
    return documents[0]
