"""From one annotated declaration of a call: its custom op, its memo of plans, and its reference's turn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from jitattn.ops._shared import arguments, torch_private
from jitattn.ops._shared.fields import fields_of
from jitattn.ops._shared.plans import Outputs, Plan, picker
from jitattn.runtime.manager import MEMO_SIZE, CallMemo

Call = TypeVar("Call", bound=tuple[Any, ...])

_MOST_LAYOUTS = 8  # with the same settings, as where layers differ in their caches
_library = torch.library.Library("jitattn", "FRAGMENT")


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
        self._pairs = [i for i, field in enumerate(fields) if field.is_pair]
        self._numbers = picker(
            [i for i, field in enumerate(fields) if not (field.is_tensor or field.is_pair)]
        )

        def run(*values: Any) -> None:
            self.serve(call(*values))

        # The graph allocates every output and the op writes it, so its fake has nothing to do.
        schema = f"{name}({', '.join(field.schema for field in fields)}) -> ()"
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, run, "CompositeExplicitAutograd")
        _library.impl(name, lambda *values: None, "Meta")
        self.op = getattr(torch.ops.jitattn, name).default

    def run(self, call: Call) -> Sequence[Tensor]:
        """The call's outputs. Only a traced call passes through torch's dispatcher."""
        return self._trace(call) if is_compiling() else self.serve(call)

    def serve(self, call: Call) -> Sequence[Tensor]:
        """A call that is like an earlier one in all that checks and plans depend on needs neither again."""
        try:
            # The types tell which tensors are given, and 4 from 4.0.
            settings = (call[0].shape, self._numbers(call), *map(type, call))
            for i in self._pairs:
                settings += (*call[i], *map(type, call[i]))
            known = self.memo.get(settings, ())
        except (AttributeError, TypeError, RuntimeError):
            return self._serve_anew(call, None)  # the checks say what is wrong
        for replay, variants in known:
            results = replay(call)
            if results is not None:
                self.memo.hits += variants
                return results
        return self._serve_anew(call, settings)

    def _serve_anew(self, call: Call, settings: tuple[Any, ...] | None) -> Sequence[Tensor]:
        checked = self.check(call)
        outputs = self.outputs(checked)
        if not call[0].is_cuda or not call[0].numel():
            return self._by_reference(call, checked, outputs)
        self.plan(checked, plan := Plan(self.fields, call, checked, outputs))
        if not plan.launches:
            return self._by_reference(call, checked, outputs)
        replay = plan.finish()
        numbers = (*self._numbers(call), *(x for i in self._pairs for x in call[i]))
        # A number in a tensor may change.
        if settings and all(isinstance(x, Real | str | torch.dtype | None) for x in numbers):
            if len(self.memo) >= MEMO_SIZE // _MOST_LAYOUTS:
                self.memo.clear()
            self.memo[settings] = ((replay, plan.variants), *self.memo.get(settings, ())[: _MOST_LAYOUTS - 1])
        results = replay(call)
        assert results is not None, "a plan must fit the call that it was made for"
        return results

    def _by_reference(self, call: Call, checked: Call, outputs: Outputs) -> Sequence[Tensor]:
        results = []
        for (name, (shape, dtype)), result in zip(outputs.items(), self.reference(checked), strict=False):
            given = getattr(call, name)
            results.append((call[0].new_empty(shape, dtype=dtype) if given is None else given).copy_(result))
        written = [
            x for field, x in zip(self.fields, call, strict=True) if field.is_written and x is not None
        ]
        torch_private.version_bumper()(written)
        return results

    def _trace(self, call: Call) -> Sequence[Tensor]:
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
        for name, (shape, dtype) in outputs.items():
            if values[name] is None:
                values[name] = call[0].new_empty(shape, dtype=dtype)
        self.op(*values.values())
        return [values[name] for name in outputs]
