"""Operators by name: those already defined, then the built-in ones, then those of entry points."""

import importlib
import logging
import pkgutil
from typing import Any

from jitattn.core.errors import brief, suggest
from jitattn.core.keys import KernelKey
from jitattn.runtime.manager import Manager
from jitattn.runtime.operator import Operator, defined

ENTRY_POINT_GROUP = "jitattn.operators"


def find(name: str) -> Operator[Any]:
    """The operator of this name, or a ValueError with a suggestion."""
    for discover in (_import_built_in, _import_entry_points):
        if name not in defined:
            discover()
    if name not in defined:
        raise ValueError(
            f"unknown op {brief(name)}; {suggest(name[:40], sorted(defined))} "
            "(for an operator of your own, pass --module)"
        )
    return defined[name]


def _import_built_in() -> None:
    package = importlib.import_module("jitattn.ops")
    for module in pkgutil.iter_modules(package.__path__):
        if module.ispkg and not module.name.startswith("_"):
            importlib.import_module(f"jitattn.ops.{module.name}.config")


def built_in() -> dict[str, str]:
    """The package of each built-in operator, in the order of their names."""
    _import_built_in()
    return {
        name: operator.module.rpartition(".")[0]
        for name, operator in sorted(defined.items())
        if operator.is_built_in
    }


def _import_entry_points() -> None:
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:  # one broken plug-in must not hide the others
            logging.getLogger("jitattn").warning("cannot import %s: %r", entry_point.value, error)


class CompileManager(Manager):
    """A manager apart from the operators' own, to work with another cache or policy.

    An argument left as None is read from its JITATTN_* variable. It finds a key's operator by name.
    """

    def load(self, key: KernelKey) -> tuple[Any, ...] | None:
        """The functions of a key's default config; None while the `fallback` policy compiles them."""
        operator = find(key.op)
        key = operator.complete(key)
        return self.load_variants(key, operator.rule(key))
