"""Stand-ins for the compiled packages of an engine."""

import importlib.abc
import importlib.util


class StandIn(importlib.abc.Loader):
    """For a compiled package that an engine imports. Any name can be taken from it, and a call fails."""

    def __init__(self, package):
        self.package = package

    def find_spec(self, name, *where):
        if f"{name}.".startswith(f"{self.package}."):
            return importlib.util.spec_from_loader(name, self, is_package=True)

    def exec_module(self, module):
        module.__getattr__ = Absent(module.__name__, (), {}).__getattr__


class Absent(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args, **kwargs):
        raise AssertionError(f"the stand-in {cls.__name__} was called")
