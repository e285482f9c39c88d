"""The quick walks leave a tree as those of `ast` do."""

import ast
import dataclasses
import inspect
import random
import traceback

import pytest

from jitattn.intercept import quick_ast

MARKERS = (ast.expr_context, ast.operator, ast.unaryop, ast.boolop, ast.cmpop)


def outcome(walks, source):
    tree, chance, visited = walks.increment_lineno(ast.parse(source), 9), random.Random(0), []
    for node in ast.walk(tree):
        for name in node._attributes:
            if chance.random() < 0.3:
                delattr(node, name)

    class Visitor(walks.NodeVisitor):
        def visit_Name(self, node):  # noqa: N802
            visited.append(node.id)

    Visitor().visit(tree)
    order = [type(node) for node in walks.walk(tree) if not isinstance(node, MARKERS)]
    return ast.dump(walks.fix_missing_locations(tree), include_attributes=True), visited, order


@pytest.mark.parametrize("sample", [dataclasses, traceback])
def test_they_agree_with_the_standard_library(sample):
    source = inspect.getsource(sample)
    assert outcome(quick_ast.module(), source) == outcome(ast, source)
