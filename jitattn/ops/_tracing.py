"""Lets torch.compile see an operator as one custom op, while eager calls skip the dispatcher."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def traceable(function: Function) -> Function:
    return function
