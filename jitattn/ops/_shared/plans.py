"""A plan: the allocations and launches of a call, worked out once and replayed for every call like it.

It becomes one function without loops, since a decode step's kernels take only microseconds:

    def replay(call):
        v0, v1, v2 = call
        if not (v1 is None and type(v2) is t2 and c0(v0) and v0.data_ptr() & 15 == 0):
            return None
        s0 = c1()            # an allocation
        s1 = c2(v0, s0, c3)  # a launch
        return (s0,)

Its text holds only such names: of the call's fields, their types, constants, and what the steps give. No
tensor or address is kept, so a plan serves all calls of the same layouts and settings. A server makes a plan
at almost every step, so what does not depend on sizes is worked out once.
"""

import ast
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from jitattn.core import arch, sources
from jitattn.ops._shared import arguments, torch_private
from jitattn.ops._shared.fields import Field

Outputs: TypeAlias = dict[str, tuple[tuple[int, ...], torch.dtype]]  # by the names of written fields
Replay: TypeAlias = Callable[[Any], tuple[Tensor, ...] | None]

_NUMBERS = {"Boolean": bool, "Float32": float}  # any other annotation is an integer's, or a tensor's
PLAIN = frozenset({type(None), bool, int, float})  # a test that is quicker than isinstance
_constant_name = cache("c{}".format)
_DEFINITION = re.compile(r"(?:def|class) (\w+)[(:]")


class Slot(NamedTuple):
    """A value that exists only when the plan is replayed."""

    name: str
    is_tensor: bool = True


Value: TypeAlias = Tensor | Slot  # a Tensor is one of the call's own


@cache
def parameters(launcher: str) -> dict[str, type | None]:
    """Those of `module:Class` or `module:function` but the stream, with a number's type, or else None.

    They are read from its source, because a serving host may have no DSL to import it with. Only the
    signature is parsed: the whole file would take longer than all the rest of a first call.
    """
    module, _, name = launcher.partition(":")
    source = sources.read(sources.path_of(module)).decode()
    found = [x for x in _DEFINITION.finditer(source) if x[1] in (name, "__call__")]
    named = itertools.dropwhile(lambda x: x[1] != name, found)
    if (start := next((x.start() for x in named if x[0].startswith("def")), None)) is None:
        raise ValueError(f"there is no launcher {launcher}")
    node: Any = ast.parse(source[start : source.index(") -> ", start)] + "): pass").body[0]
    hints = {x.arg: ast.unparse(x.annotation) for x in node.args.args[:-1] if x.arg != "self"}
    return {name: None if "Tensor" in hint else _NUMBERS.get(hint, int) for name, hint in hints.items()}


@lru_cache(maxsize=512)
def _compiled(source: str) -> CodeType:
    """The code of the one function in `source`. Plans that differ only in their constants compile once."""
    return next(x for x in compile(source, "<jitattn plan>", "exec").co_consts if isinstance(x, CodeType))


@lru_cache(maxsize=512)
def _by_types(types: tuple[type, ...]) -> tuple[list[int], str, list[str], dict[str, type]]:
    """Where a call of these types has tensors, its unpacking, the guards of the rest, and their constants.

    The types tell which tensors are given, and 4 from 4.0.
    """
    others = {i: kind for i, kind in enumerate(types) if not issubclass(kind, Tensor)}
    return (
        [i for i in range(len(types)) if i not in others],
        "".join(f"v{i}, " for i in range(len(types))) + "= call",
        [f"v{i} is None" if kind is type(None) else f"type(v{i}) is t{i}" for i, kind in others.items()],
        {f"t{i}": kind for i, kind in others.items()},
    )


def steps_of(tensor: Tensor | None, rank: int) -> list[int]:
    """In bytes, along each of `rank` axes, with 0 where the tensor is broadcast or absent."""
    if tensor is None:
        return [0] * rank
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return ([0] * rank + [tensor.element_size() * step * (size > 1) for size, step in axes])[-rank:]


class Plan:
    """What an operator's `plan.py` fills in. One that launches nothing leaves the call to the reference.

    `named` has what a launcher's parameters get unless `launch` says otherwise. At first, that is `sm_count`,
    each field of the checked call, and for each tensor `FIELD_step`: the bytes between its last axis's items.
    """

    def __init__(self, fields: Sequence[Field], given: Any, checked: Any, outputs: Outputs) -> None:
        self._fields, self._given, self._checked, self._outputs = fields, given, checked, outputs
        self.device: int = given[0].get_device()
        self.named: dict[str, Any] = checked._asdict()
        self.results: dict[str, Value] = {}
        self.variants = self.launches = 0
        places, self._unpacking, self._type_guards, types = _by_types(tuple(map(type, given)))
        self._constants: dict[str, Any] = dict(types)
        for i, field in enumerate(fields):
            if "passed" in field.marks and given[i] is not None:
                self.named[field.name] = Slot(f"v{i}", is_tensor=False)
        self._tensors = {i: given[i] for i in places if fields[i].is_tensor}
        self._tensor_names = {id(x): f"v{i}" for i, x in reversed(self._tensors.items())}
        self._names = map(_constant_name, itertools.count())
        self._steps: list[str] = []
        self._conditions: dict[Callable[[], Any], Any] = {}

    @property
    def sm_count(self) -> int:
        return arch.sm_count(self.device)

    def select(self, operator: Any, *values: Any) -> tuple[Any, tuple[Any, ...] | None]:
        """The config for these values of the operator's fields, and its kernels unless they are compiling."""
        config, kernels = operator.select(self.device, *values)
        self.variants += len(kernels or ())
        return config, kernels

    def apply(self, function: Callable[..., Any], *values: Any, is_tensor: bool = True) -> Slot:
        """What `function(*values)` gives at each call. The function must hold no tensor."""
        return self._step(function, map(self._name, values), is_tensor)

    def _step(self, function: Callable[..., Any], names: Iterable[str], is_tensor: bool) -> Slot:
        slot = Slot(f"s{len(self._steps)}", is_tensor)
        self._steps.append(f"{slot.name} = {self._constant(function)}({', '.join(names)})")
        return slot

    def new(self, shape: Sequence[int], dtype: torch.dtype) -> Slot:
        """A contiguous tensor that is allocated at each call."""
        allocate, conditions = torch_private.allocator(tuple(shape), dtype, self._given[0].device)
        self._conditions.update(conditions)
        return self.apply(allocate)

    def free(self, *slots: Slot) -> None:
        """Drop tensors, so that later allocations may take their memory."""
        self._steps += [f"del {slot.name}" for slot in slots]

    def output(self, name: str, in_place: bool = True) -> Value:
        """Where to write an output: the caller's tensor, or a new one, which is copied there at the end."""
        given = getattr(self._checked, name)
        value = given if given is not None and in_place else self.new(*self._outputs[name])
        self.named[name] = self.results[name] = value
        return value

    def rows(self, tensor: Tensor) -> Value:
        """A field of `Rows` if the kernels can read it in place, or else a copy."""
        return tensor if arguments.has_aligned_rows(tensor) else self.apply(arguments.aligned_rows, tensor)

    def address(self, tensor: Value, offset: int = 0) -> Slot:
        start = self.apply(Tensor.data_ptr, tensor, is_tensor=False)
        return self.apply(operator.add, start, offset, is_tensor=False) if offset else start

    @staticmethod
    def strided(tensor: Tensor | None, address: str, *steps: str) -> dict[str, Any]:
        """For `launch`: an optional tensor's address, and its steps in bytes, under these names."""
        if tensor is None:
            return dict.fromkeys((address, *steps), 0)
        return {address: tensor, **dict(zip(steps, steps_of(tensor, len(steps)), strict=True))}

    def launch(self, kernel: Callable[..., None], launcher: str, /, **values: Any) -> None:
        """Call a kernel, with each parameter of its launcher bound by name: from `values`, or else `named`.

        A parameter that is a number takes a tensor's address, and 0 for None.
        """
        wanted = parameters(launcher)
        if unknown := values.keys() - wanted.keys():
            raise TypeError(f"{launcher} has no parameter {', '.join(sorted(unknown))}")
        values, names = {"sm_count": self.sm_count, **self.named, **values}, []
        for name, number in wanted.items():
            value: Any = values[name] if name in values else self._step_of(name, launcher)
            if number and (type(value) in PLAIN or isinstance(value, (int, float))):
                names.append(constant := next(self._names))  # `_constant`, which most parameters would call
                self._constants[constant] = number(value or 0)
            elif number and getattr(value, "is_tensor", True):
                names.append(self.address(value).name)
            else:
                names.append(self._name(value))
        self._step(kernel, names, False)
        self.launches += 1

    def _step_of(self, parameter: str, launcher: str) -> int:
        if (field := parameter.removesuffix("_step")) not in self._checked._fields:
            raise TypeError(f"the plan gives no value for {parameter} of {launcher}")
        return steps_of(getattr(self._checked, field), 1)[0]

    def _name(self, value: Any) -> str:
        if type(value) is Slot:
            return value.name
        if id(value) in self._tensor_names:
            return self._tensor_names[id(value)]
        if isinstance(value, Tensor):
            raise TypeError("a plan keeps no tensor: make it with `Plan.new` or `Plan.apply`")
        return self._constant(value)

    def _constant(self, value: Any) -> str:
        self._constants[name := next(self._names)] = value
        return name

    def finish(self) -> Replay:
        """A function that serves a call and gives its outputs, or None if the call is unlike this one.

        The values of the call's numbers are left for its caller to compare.
        """
        for name, value in self.results.items():
            if (target := getattr(self._checked, name)) is not None and value is not target:
                self.results[name] = self.apply(Tensor.copy_, target, value)
        if written := [f"v{i}," for i in self._tensors if "written" in self._fields[i].marks]:
            self._steps.append(f"{self._constant(torch_private.version_bumper())}(({' '.join(written)}))")
        body = [
            self._unpacking,
            f"if not ({' and '.join(self._guards())}): return None",
            *self._steps,
            f"return ({' '.join(self._name(self.results[name]) + ',' for name in self._outputs)})",
        ]
        # The constants are its globals. Python specialises code for those, so each plan takes a copy.
        return FunctionType(_compiled("\n    ".join(["def replay(call):", *body])).replace(), self._constants)

    def _guards(self) -> list[str]:
        """What must hold of a call."""
        guards, distinct, aligned = [*self._type_guards], {}, []
        for i, value in enumerate(self._given):
            if type(value) is tuple:
                guards += [f"type(v{i}[{j}]) is {self._constant(type(x))}" for j, x in enumerate(value)]
        for i, tensor in self._tensors.items():
            if (name := self._tensor_names[id(tensor)]) in distinct:  # one tensor in two fields
                guards.append(f"v{i} is {name}")
            distinct[name] = tensor
            if "rows" in self._fields[i].marks:
                aligned.append(f"v{i}.data_ptr() & 15 == {tensor.data_ptr() & 15}")
            if tensor.requires_grad:
                self._conditions[torch.is_grad_enabled] = torch.is_grad_enabled()
        guards.append(f"{self._constant(torch_private.matcher([*distinct.values()]))}({', '.join(distinct)})")
        states = [f"{self._constant(ask)}() == {self._constant(x)}" for ask, x in self._conditions.items()]
        return guards + aligned + states
