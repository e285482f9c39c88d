"""A plan: the allocations and launches of a call, worked out once and replayed for every call like it.

It is a list of steps over slots. The first slots hold the call's fields, and the rest hold constants and what
the steps give. No tensor or address is kept, so a plan serves all calls of the same layouts and settings.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from jitattn.core import arch, sources
from jitattn.ops._shared import arguments, torch_private
from jitattn.ops._shared.fields import Field

Outputs: TypeAlias = dict[str, tuple[tuple[int, ...], torch.dtype]]  # by the names of written fields
Replay: TypeAlias = Callable[[Any], Sequence[Tensor] | None]

_NUMBERS = {"Boolean": bool, "Float32": float}  # any other annotation is an integer's, or a tensor's


class Slot(NamedTuple):
    """A value that exists only when the plan is replayed."""

    number: int
    is_tensor: bool = True


Value: TypeAlias = Tensor | Slot  # a Tensor is one of the call's own


@cache
def parameters(launcher: str) -> dict[str, str]:
    """The names and annotations of `module:Class` or `module:function`, in order and without the stream.

    They are read from its source, because a serving host may have no DSL to import it with.
    """
    module, _, name = launcher.partition(":")
    node: Any = ast.parse(sources.read(sources.closure(module)[module][0]))
    for wanted in (name, "__call__"):
        if not isinstance(node, ast.FunctionDef):
            node = next((x for x in ast.walk(node) if getattr(x, "name", None) == wanted), None)
        if node is None:
            raise ValueError(f"there is no launcher {launcher}")
    return {x.arg: ast.unparse(x.annotation) for x in node.args.args[:-1] if x.arg != "self"}


def picker(indices: Sequence[int]) -> Callable[[Any], Sequence[Any]]:
    """`operator.itemgetter`, which here gives a sequence for one index or none too."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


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
        self._tensors = [i for i, field in enumerate(fields) if field.is_tensor and torch.is_tensor(given[i])]
        self._slot_of = {id(given[i]): i for i in reversed(self._tensors)}
        self._rest: list[Any] = []
        self._steps: list[tuple[int, Callable[..., Any], Callable[[Any], Sequence[Any]]]] = []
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
        pick = picker([self._slot(value) for value in values])
        slot = self._slot(None)
        self._steps.append((slot, function, pick))
        return Slot(slot, is_tensor)

    def new(self, shape: Sequence[int], dtype: torch.dtype) -> Slot:
        """A contiguous tensor that is allocated at each call."""
        allocate, conditions = torch_private.allocator(tuple(shape), dtype, self._given[0].device)
        self._conditions.update(conditions)
        return self.apply(allocate)

    def free(self, *slots: Slot) -> None:
        """Drop tensors, so that later allocations may take their memory."""
        self._steps += [(slot.number, type(None), picker([])) for slot in slots]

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
            if "Tensor" in annotation or (isinstance(value, Slot) and not value.is_tensor):
                bound.append(value)
            else:
                is_tensor = isinstance(value, Tensor | Slot)
                bound.append(self.address(value) if is_tensor else _NUMBERS.get(annotation, int)(value or 0))
        self.apply(kernel, *bound)
        self.launches += 1

    def _slot(self, value: Any) -> int:
        if isinstance(value, Slot):
            return value.number
        if isinstance(value, Tensor):
            if id(value) not in self._slot_of:
                raise TypeError("a plan keeps no tensor: make it with `Plan.new` or `Plan.apply`")
            return self._slot_of[id(value)]
        self._rest.append(value)
        return len(self._fields) + len(self._rest) - 1

    def finish(self) -> Replay:
        """A function that serves a call and gives its outputs, or None if its tensors are unlike these.

        Which tensors are given, and the other fields, are for its caller to compare.
        """
        for name, value in self.results.items():
            if (target := getattr(self._checked, name)) is not None and value is not target:
                self.results[name] = self.apply(Tensor.copy_, target, value)
        results = picker([self._slot(self.results[name]) for name in self._outputs])
        given, fields, slot_of = self._given, self._fields, self._slot_of
        if any(given[i].requires_grad for i in self._tensors):
            self._conditions[torch.is_grad_enabled] = torch.is_grad_enabled()
        tensors = picker(sorted(slot_of.values()))
        match = torch_private.matcher(tensors(given))
        twins = [(slot_of[id(given[i])], i) for i in self._tensors if slot_of[id(given[i])] != i]
        offsets = [(i, given[i].data_ptr() & 15) for i in self._tensors if fields[i].has_rows]
        written = [i for i in self._tensors if fields[i].is_written]
        bump, pick_written = torch_private.version_bumper(), picker(written)
        conditions, rest, steps = list(self._conditions.items()), self._rest, self._steps

        def replay(call: Any) -> Sequence[Tensor] | None:
            if not match(*tensors(call)):
                return None
            for field, offset in offsets:
                if call[field].data_ptr() & 15 != offset:
                    return None
            for first, second in twins:
                if call[first] is not call[second]:
                    return None
            for ask, answer in conditions:
                if ask() != answer:
                    return None
            slots = [*call, *rest]
            for slot, function, pick in steps:
                slots[slot] = function(*pick(slots))
            if written:
                bump(pick_written(call))
            return results(slots)

        return replay
