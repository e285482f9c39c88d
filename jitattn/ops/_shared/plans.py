"""A plan: the allocations and launches of a call, worked out once and replayed for every call like it.

It becomes one function without loops, since a decode step's kernels take only microseconds:

    def replay(call):
        v0, v1, v2 = call
        if not (v1 is None and type(v2) is v3 and v4(v0) and v0.data_ptr() & 15 == 0):
            return None
        v6 = v5()            # an allocation
        v8 = v7(v0, v6, v9)  # a launch
        return (v6,)

Its text holds only such names: of the call's fields, of constants, and of what the steps give. No tensor or
address is kept, so a plan serves all calls of the same layouts and settings.
"""

import ast
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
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
_DEFINITION = re.compile(r"(?:def|class) (\w+)[(:]")


class Slot(NamedTuple):
    """A value that exists only when the plan is replayed."""

    name: str
    is_tensor: bool = True


Value: TypeAlias = Tensor | Slot  # a Tensor is one of the call's own


@cache
def parameters(launcher: str) -> dict[str, str]:
    """The names and annotations of `module:Class` or `module:function`, in order and without the stream.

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
    return {x.arg: ast.unparse(x.annotation) for x in node.args.args[:-1] if x.arg != "self"}


@lru_cache(maxsize=512)
def _compiled(source: str) -> CodeType:
    """The code of the one function in `source`. Plans that differ only in their constants compile once."""
    return next(x for x in compile(source, "<jitattn plan>", "exec").co_consts if isinstance(x, CodeType))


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
        for i, field in enumerate(fields):
            if "passed" in field.marks and given[i] is not None:
                self.named[field.name] = Slot(f"v{i}", is_tensor=False)
        self.results: dict[str, Value] = {}
        self.variants = self.launches = 0
        self._tensors = {i: x for i, x in enumerate(given) if fields[i].is_tensor and torch.is_tensor(x)}
        self._tensor_names = {id(x): f"v{i}" for i, x in reversed(self._tensors.items())}
        self._names = (f"v{i}" for i in itertools.count(len(fields)))
        self._constants: dict[str, Any] = {}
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
        slot = Slot(next(self._names), is_tensor)
        self._steps.append(f"{slot.name} = {self._name(function)}({', '.join(map(self._name, values))})")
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
        return {address: tensor, **dict(zip(steps, steps_of(tensor, len(steps)), strict=True))}

    def launch(self, kernel: Callable[..., None], launcher: str, /, **values: Any) -> None:
        """Call a kernel, with each parameter of its launcher bound by name: from `values`, or else `named`.

        A parameter that is a number takes a tensor's address, and 0 for None.
        """
        wanted = parameters(launcher)
        if unknown := values.keys() - wanted.keys():
            raise TypeError(f"{launcher} has no parameter {', '.join(sorted(unknown))}")
        values, bound = {"sm_count": self.sm_count, **self.named, **values}, []
        for name, annotation in wanted.items():
            if name in values:
                value = values[name]
            elif name.removesuffix("_step") in self._checked._fields:
                (value,) = steps_of(getattr(self._checked, name.removesuffix("_step")), 1)
            else:
                raise TypeError(f"the plan gives no value for {name} of {launcher}")
            if "Tensor" in annotation:
                bound.append(value)
            elif value is None or isinstance(value, (int, float)):
                bound.append(_NUMBERS.get(annotation, int)(value or 0))
            else:
                bound.append(self.address(value) if getattr(value, "is_tensor", True) else value)
        self.apply(kernel, *bound)
        self.launches += 1

    def _name(self, value: Any) -> str:
        if type(value) is Slot:
            return value.name
        if id(value) in self._tensor_names:
            return self._tensor_names[id(value)]
        if type(value) is not int and isinstance(value, Tensor):
            raise TypeError("a plan keeps no tensor: make it with `Plan.new` or `Plan.apply`")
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
            self._steps.append(f"{self._name(torch_private.version_bumper())}(({' '.join(written)}))")
        body = [
            f"{' '.join(f'v{i},' for i in range(len(self._fields)))} = call",
            f"if not ({' and '.join(self._guards())}): return None",
            *self._steps,
            f"return ({' '.join(self._name(self.results[name]) + ',' for name in self._outputs)})",
        ]
        # The constants are its globals. Python specialises code for those, so each plan takes a copy.
        return FunctionType(_compiled("\n    ".join(["def replay(call):", *body])).replace(), self._constants)

    def _guards(self) -> Iterator[str]:
        """What must hold of a call. The types tell which tensors are given, and 4 from 4.0."""
        for i, value in enumerate(self._given):
            if i not in self._tensors:
                yield f"v{i} is None" if value is None else f"type(v{i}) is {self._name(type(value))}"
                if type(value) is tuple:
                    yield from (f"type(v{i}[{j}]) is {self._name(type(x))}" for j, x in enumerate(value))
            elif self._name(value) != f"v{i}":  # one tensor in two fields
                yield f"v{i} is {self._name(value)}"
        distinct = list({id(x): x for x in self._tensors.values()}.values())
        yield f"{self._name(torch_private.matcher(distinct))}({', '.join(map(self._name, distinct))})"
        for i, tensor in self._tensors.items():
            if "rows" in self._fields[i].marks:
                yield f"v{i}.data_ptr() & 15 == {tensor.data_ptr() & 15}"
        if any(tensor.requires_grad for tensor in distinct):
            self._conditions[torch.is_grad_enabled] = torch.is_grad_enabled()
        yield from (f"{self._name(ask)}() == {self._name(x)}" for ask, x in self._conditions.items())
