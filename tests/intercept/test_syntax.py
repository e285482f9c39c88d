"""The stand-ins give what `ast` and `inspect` give."""

import ast
import dataclasses
import inspect
import random
import runpy
import textwrap
import traceback

import pytest

from jitattn.intercept import syntax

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
    assert outcome(syntax.quick_ast(), source) == outcome(ast, source)


AWKWARD = '''
found = []
keep = lambda function: found.append(function) or function

class Holder:
    @keep
    def text_at_the_margin(self):
        return """
    def decoy(): pass
"""
    @keep
    def brackets_at_the_margin(
        self,
    ):
        return [1,
    2]
    @keep
    def continued(self):
        return 1 + \\
    2
    @keep
    def ends_like_a_comment(self):
        """
        # still the docstring"""
# a comment at the margin
    @(
        keep
    )
    def one_line(self): return 1
    @keep
    def with_a_gap(self):
        a = 1

    # a comment that is further out
        return a

keep(lambda: 1)
@keep
async def waits():
    pass
@keep
def last():
    pass
    # the end'''


def read(inspector, parser, function):
    lines, start = inspector.getsourcelines(function)
    try:
        tree = parser.parse(textwrap.dedent("".join(lines)), filename=inspect.getsourcefile(function))
    except SyntaxError as error:
        return repr(error)
    return start, ast.dump(tree, include_attributes=True)


def test_a_function_ends_where_inspect_says(write):
    awkward = runpy.run_path(write("awkward.py", AWKWARD))["found"]
    ordinary = [each for _, each in inspect.getmembers(traceback.TracebackException, inspect.isfunction)]
    assert len(awkward) == 9 and ordinary
    for function in awkward + ordinary:
        assert read(syntax.QuickInspect(), syntax, function) == read(inspect, ast, function), function
    assert not syntax._parsed


def test_source_comes_from_a_patch_of_inspect_and_errors_from_inspect(monkeypatch):
    with pytest.raises(OSError, match="source"):
        syntax.QuickInspect().getsourcelines(eval("lambda: 1"))
    monkeypatch.setattr(inspect, "getsourcelines", lambda _: (["patched"], 1))
    assert syntax.QuickInspect().getsourcelines(read) == (["patched"], 1)
