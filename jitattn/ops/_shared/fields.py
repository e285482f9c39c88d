"""The annotations of a call's fields, and what follows from each.

A call is a NamedTuple whose first field is a tensor. Any field may be `| None`.

    Tensor          a tensor that is read
    Rows            the same, where the checks or the plan depend on its address modulo 16
    Written         a tensor that is written; WrittenRows is both
    Passed          a float that goes to the launcher as it is, so that one plan serves every value.
                    The checks see only the first, so the public function checks it.
    int, float, bool, str, torch.dtype, tuple[int, int]
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import torch
from torch import SymInt, Tensor

from jitattn.ops._shared import arguments

Rows = Annotated[Tensor, "rows"]
Written = Annotated[Tensor, "written"]
WrittenRows = Annotated[Tensor, "written", "rows"]
Passed = Annotated[float, "passed"]


def _integer(name: str, value: Any) -> Any:
    """As `arguments.integer`, which would make a constant of a symbolic size."""
    return value if isinstance(value, (int, SymInt)) else arguments.integer(name, value)


def _as_given(name: str, value: Any) -> Any:
    return value


# A field's type in a schema, and what makes a caller's value one of that type.
_TYPES: dict[Any, tuple[str, Callable[[str, Any], Any]]] = {
    Tensor: ("Tensor", _as_given),
    int: ("SymInt", _integer),
    float: ("float", arguments.real),
    bool: ("bool", lambda name, value: bool(value)),
    str: ("str", _as_given),
    torch.dtype: ("ScalarType", _as_given),
    tuple[int, int]: (
        "SymInt[]",
        lambda name, value: [_integer(f"each item of {name}", x) for x in arguments.pair(name, value)],
    ),
}


class Field(NamedTuple):
    name: str
    schema: str
    convert: Callable[[str, Any], Any]
    is_optional: bool
    is_tensor: bool
    is_pair: bool
    marks: tuple[str, ...]  # those of the annotations above


def fields_of(call: type) -> tuple[Field, ...]:
    # A call's module imports these names only for type checkers.
    hints = get_type_hints(call, localns=globals(), include_extras=True)
    return tuple(_field(name, hint) for name, hint in hints.items())


def _field(name: str, hint: Any) -> Field:
    is_optional = type(None) in get_args(hint)
    if is_optional and len(get_args(hint)) == 2:
        (hint,) = (x for x in get_args(hint) if x is not type(None))
    kind, *marks = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    if kind not in _TYPES:
        raise TypeError(f"field {name} cannot be a {hint}: {__name__} lists what it can be")
    schema, convert = _TYPES[kind]
    schema += f"({name}!)" * ("written" in marks) + "?" * is_optional + f" {name}"
    return Field(name, schema, convert, is_optional, kind is Tensor, get_origin(kind) is tuple, tuple(marks))
