"""What the custom ops share."""

from typing import Any

from torch import SymInt

from jitattn.ops import _arguments as arguments


def eager(function: Any) -> Any:
    """The function under `traceable`. An op may run while `is_compiling()`, and must not call itself."""
    return function.__wrapped__


def check_optional(**tensors: Any) -> None:
    """`check_tensors` for those that are given."""
    arguments.check_tensors(**{name: tensor for name, tensor in tensors.items() if tensor is not None})


def integer(name: str, value: Any) -> Any:
    """As `arguments.integer`, which would make a constant of a symbolic size."""
    return value if isinstance(value, (int, SymInt)) else arguments.integer(name, value)


def optional_real(name: str, value: Any) -> float | None:
    return None if value is None else arguments.real(name, value)
