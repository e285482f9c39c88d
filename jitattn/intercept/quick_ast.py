"""Quicker versions of the walks that the DSL's preprocessor makes over each jit function's syntax tree.

They do as those of `ast` do, but pass over the markers, such as `Load` and `Add`, which have no children and
no place in the source.
"""

from __future__ import annotations

import ast
import functools
import types
from collections.abc import Iterator
from typing import Any

_MARKER_FIELDS = {"ctx", "op", "ops"}
_STRING_FIELDS = {"id", "attr", "arg", "type_comment"}


@functools.cache
def _fields(kind: Any) -> list[str]:
    return [name for name in kind._fields if name not in _MARKER_FIELDS | _STRING_FIELDS]


def _children(node: Any) -> list[Any]:
    children = []
    for name in _fields(node.__class__):
        value = getattr(node, name, None)
        if isinstance(value, ast.AST):
            children.append(value)
        elif value and isinstance(value, list):
            children += [each for each in value if isinstance(each, ast.AST)]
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


def module() -> types.ModuleType:
    """`ast`, with these in the place of its own."""
    twin = types.ModuleType(ast.__name__)
    ours: list[Any] = [walk, increment_lineno, fix_missing_locations, NodeVisitor]
    vars(twin).update(vars(ast), **{each.__name__: each for each in ours})
    return twin
