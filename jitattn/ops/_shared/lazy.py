"""What public functions need only once they are called, so that importing them does not import torch.

`lazy.torch` is torch, and `lazy.NAME` is the `DISPATCHER` of `jitattn/ops/NAME/dispatcher.py`. An import
statement in each call would cost a microsecond. Dynamo reads these for real, so a first call may be traced.
"""

import importlib.util
import sys
from typing import Any


def expect(name: str) -> None:
    """Import an operator's dispatcher now if torch is already imported, so that no call waits for it."""
    if sys.modules.get("torch"):
        __getattr__(name)


def __getattr__(name: str) -> Any:
    if name == "torch":
        return globals().setdefault(name, importlib.import_module("torch"))
    if name.startswith("_") or not importlib.util.find_spec(f"jitattn.ops.{name}"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, importlib.import_module(f"jitattn.ops.{name}.dispatcher").DISPATCHER)
