"""Lets torch.compile see an operator as one custom op, while eager calls skip the dispatcher."""

import inspect
import sys
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# Spelled out for each signature, as dataclasses do: forwarding *args and **kwargs alone costs 0.4 µs.
# Dynamo runs an import for real, so even a process's first call may be a traced one.
_WRAPPER = """
def wrap(_eager):
    def {name}{parameters}:
        if _this.is_compiling():
            from jitattn.torch_ops import {name} as _traced

            return _traced({arguments})
        return _eager({arguments})

    return {name}
"""
_this = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    """Import torch at the first call, not with the operators. Dynamo only ever sees torch's own function."""
    if name != "is_compiling":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import torch

    return globals().setdefault(name, torch.compiler.is_compiling)


def traceable(function: Function) -> Function:
    """While torch traces, call the function of the same name in `jitattn.torch_ops`, with all arguments."""
    parameters = [inspect.Parameter(p.name, p.kind) for p in inspect.signature(function).parameters.values()]
    source = _WRAPPER.format(
        name=function.__name__,
        parameters=inspect.Signature(parameters),
        arguments=", ".join(f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else p.name for p in parameters),
    )
    scope: dict[str, Any] = {}
    exec(compile(source, f"<traceable {function.__name__}>", "exec"), globals(), scope)
    wrapper = scope["wrap"](function)
    wrapper.__defaults__, wrapper.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return update_wrapper(wrapper, function)  # type: ignore[return-value]
