"""Quicker stand-ins for what the DSL's preprocessor asks of `ast` and `inspect`, for each jit function.

The walks do as those of `ast` do, but pass over the markers, such as `Load` and `Add`, which have no children
and no place in the source.
"""

import ast
import functools
import inspect
import re
import textwrap
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_MARKER_FIELDS = {"ctx", "op", "ops"}
_STRING_FIELDS = {"id", "attr", "arg", "type_comment"}
_parsed: dict[tuple[str, str], ast.Module] = {}  # from `getsourcelines`, for the `parse` that follows it


@functools.cache
def _fields(kind: Any) -> list[str]:
    return [name for name in kind._fields if name not in _MARKER_FIELDS | _STRING_FIELDS]


def _children(node: Any) -> list[Any]:
    children = []
    for name in _fields(node.__class__):
        if value := getattr(node, name, None):
            if type(value) is list:
                for each in value:
                    if isinstance(each, ast.AST):
                        children.append(each)
            elif isinstance(value, ast.AST):
                children.append(value)
    return children


def walk(node: ast.AST) -> Iterator[Any]:
    nodes = [node]
    for each in nodes:
        nodes += _children(each)
        yield each


def increment_lineno(node: ast.AST, n: int = 1) -> ast.AST:
    """For a tree that has just been parsed."""
    for each in walk(node):
        if each._attributes:
            each.lineno += n
            each.end_lineno += n
    return node


def _place(node: ast.AST, line: int, column: int, end_line: int, end_column: int) -> None:
    if node._attributes:
        own = node.__dict__
        line, column = own.setdefault("lineno", line), own.setdefault("col_offset", column)
        if own.get("end_lineno") is None:
            own["end_lineno"] = end_line
        if own.get("end_col_offset") is None:
            own["end_col_offset"] = end_column
        end_line, end_column = own["end_lineno"], own["end_col_offset"]
    for child in _children(node):
        _place(child, line, column, end_line, end_column)


def fix_missing_locations(node: ast.AST) -> ast.AST:
    _place(node, 1, 0, 1, 0)
    return node


class NodeVisitor(ast.NodeVisitor):
    def generic_visit(self, node: ast.AST) -> None:
        for child in _children(node):
            self.visit(child)


def parse(source: Any, filename: Any = "<unknown>", *args: Any, **kwargs: Any) -> Any:
    if isinstance(source, str) and not args and not kwargs:
        with suppress(KeyError):
            return _parsed.pop((source, filename))
    return ast.parse(source, filename, *args, **kwargs)


def _by_indentation(lines: list[str]) -> list[str]:
    """The likely lines of the definition that these start with."""
    first = next(at for at, line in enumerate(lines) if line.lstrip().startswith("def "))
    outside = re.compile(rf"\s{{0,{lines[first].index('def ')}}}[^\s#)]")
    end = next((at for at in range(first + 1, len(lines)) if outside.match(lines[at])), len(lines))
    block = lines[:end]
    while block[-1].lstrip()[:1] in ("", "#"):
        block.pop()
    return block


class QuickInspect:
    """`inspect`, which tokenizes a function to find its end. Here the parser confirms a guess."""

    def __getattr__(self, name: str) -> Any:
        return getattr(inspect, name)

    def getsourcelines(self, function: Any) -> tuple[list[str], int]:
        """Less any comments at the end."""
        unpatched = getattr(inspect.getsourcelines, "__globals__", None) is vars(inspect)
        with suppress(Exception):  # `inspect` then says what is wrong
            if unpatched and (inner := inspect.unwrap(function)).__code__.co_name != "<lambda>":
                lines, start = inspect.findsource(inner)
                block = _by_indentation(lines[start:])
                key = textwrap.dedent("".join(block)), inspect.getsourcefile(function) or "<unknown>"
                # A guess that ends within a string or brackets does not parse.
                tree = ast.parse(*key)
                if list(map(type, tree.body)) == [ast.FunctionDef]:
                    _parsed[key] = tree
                    return block, start + 1
        return inspect.getsourcelines(function)


def quick_ast() -> types.ModuleType:
    """`ast`, with these in the place of its own."""
    twin = types.ModuleType(ast.__name__)
    ours: list[Any] = [walk, increment_lineno, fix_missing_locations, NodeVisitor, parse]
    vars(twin).update(vars(ast), **{each.__name__: each for each in ours})
    return twin
