"""From one annotated declaration of a call: its custom op, and its memo of plans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Real
from operator import itemgetter
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from jitattn.ops._shared import arguments, torch_private
from jitattn.ops._shared.fields import fields_of
from jitattn.ops._shared.plans import PLAIN, Outputs, Plan
from jitattn.runtime.manager import MEMO_SIZE, CallMemo

Call = TypeVar("Call", bound=tuple[Any, ...])

_MOST_LAYOUTS = 8  # with the same settings, as where layers differ in their caches
_library = torch.library.Library("jitattn", "FRAGMENT")


def _is_constant(value: Any) -> bool:
    """A number in a tensor is not: it may change."""
    if isinstance(value, tuple):
        return all(map(_is_constant, [x for x in value if type(x) not in PLAIN]))
    return value is None or isinstance(value, (str, torch.dtype, Real))


class Dispatcher(Generic[Call]):
    """Serves the calls that a NamedTuple declares, as `fields.py` describes.

    `outputs(call)` gives the shape and dtype of each written field that the call returns, in order. While
    torch traces, it gets an unchecked call, and must add no guard on a length.
    `check(call)` refuses a wrong call, or returns it with plain numbers. It may drop or move tensors.
    `plan(call, plan)` gets a checked call that is on a GPU and not empty, and adds its launches.
    `reference(call)` serves the rest in PyTorch, and returns the outputs in any dtype.
    """

    def __init__(
        self,
        name: str,
        call: type[Call],
        *,
        outputs: Callable[[Call], Outputs],
        check: Callable[[Call], Call],
        plan: Callable[[Call, Plan], None],
        reference: Callable[[Call], Sequence[Tensor]],
    ) -> None:
        self.outputs, self.check, self.plan, self.reference = outputs, check, plan, reference
        self.fields = fields = fields_of(call)
        self.memo = CallMemo()
        self._pairs = [field.name for field in fields if field.is_pair]
        numbers = [i for i, x in enumerate(fields) if not (x.is_tensor or x.marks)]
        self._numbers = itemgetter(*numbers) if numbers else len

        def run(*values: Any) -> None:
            self.serve(self._with_tuples(call(*values)))

        # The graph allocates every output and the op writes it, so its fake has nothing to do.
        schema = f"{name}({', '.join(field.schema for field in fields)}) -> ()"
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, run, "CompositeExplicitAutograd")
        _library.impl(name, lambda *values: None, "Meta")
        self.op = getattr(torch.ops.jitattn, name).default

    def run(self, call: Call) -> tuple[Tensor, ...]:
        """The call's outputs. Only a traced call passes through torch's dispatcher."""
        return self._trace(call) if is_compiling() else self.serve(call)

    def serve(self, call: Call) -> tuple[Tensor, ...]:
        """A call that is like an earlier one in all that checks and plans depend on needs neither again."""
        try:
            settings = (call[0].shape, self._numbers(call))
            known = self.memo.get(settings, ())
        except (AttributeError, TypeError, RuntimeError):
            hashable = self._with_tuples(call)  # whatever else is wrong, the checks say
            if hashable is not call:
                return self.serve(hashable)
            return self._serve_anew(call, None)
        for replay, variants in known:
            results = replay(call)
            if results is not None:
                self.memo.hits += variants
                return results
        return self._serve_anew(call, settings)

    def _with_tuples(self, call: Any) -> Call:
        """A pair in a list cannot be part of a key."""
        lists = {name: tuple(x) for name in self._pairs if type(x := getattr(call, name)) is list}
        return call._replace(**lists) if lists else call

    def _serve_anew(self, call: Call, settings: tuple[Any, ...] | None) -> tuple[Tensor, ...]:
        checked = self.check(call)
        outputs = self.outputs(checked)
        if not call[0].is_cuda or not call[0].numel():
            return self._by_reference(call, checked, outputs)
        self.plan(checked, plan := Plan(self.fields, call, checked, outputs))
        if not plan.launches:
            return self._by_reference(call, checked, outputs)
        replay = plan.finish()
        if settings and _is_constant(settings[1]):
            if len(self.memo) >= MEMO_SIZE // _MOST_LAYOUTS:
                self.memo.clear()
            self.memo[settings] = ((replay, plan.variants), *self.memo.get(settings, ())[: _MOST_LAYOUTS - 1])
        results = replay(call)
        assert results is not None, "a plan must fit the call that it was made for"
        return results

    def _by_reference(self, call: Call, checked: Call, outputs: Outputs) -> tuple[Tensor, ...]:
        results = []
        for (name, (shape, dtype)), result in zip(outputs.items(), self.reference(checked), strict=False):
            given = getattr(call, name)
            results.append((call[0].new_empty(shape, dtype=dtype) if given is None else given).copy_(result))
        written = (getattr(call, field.name) for field in self.fields if "written" in field.marks)
        torch_private.version_bumper()([x for x in written if x is not None])
        return tuple(results)

    def _trace(self, call: Call) -> tuple[Tensor, ...]:
        """Check only what the graph relies on. The op checks the rest when it runs."""
        values, tensors = {}, {}
        for field, value in zip(self.fields, call, strict=True):
            if value is not None or not field.is_optional:
                value = field.convert(field.name, value)
                if field.is_tensor:
                    tensors[field.name] = value
            values[field.name] = value
        arguments.check_tensors(**{self.fields[0].name: call[0]})
        outputs = self.outputs(call)
        arguments.check_tensors(**tensors)
        given = {name: values[name] for name in outputs if values[name] is not None}
        # Where one op writes two views of one allocation, Inductor copies it. So it writes only the first.
        copied = list(given)[1:]
        for name, (shape, dtype) in outputs.items():
            if name in copied:
                values[name] = given[name].new_empty(given[name].shape)
            elif name not in given:
                values[name] = call[0].new_empty(shape, dtype=dtype)
        self.op(*values.values())
        return tuple(given[x].copy_(values[x]) if x in copied else values[x] for x in outputs)
