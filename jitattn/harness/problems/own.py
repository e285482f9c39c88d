"""The problems of a user's operator, from the function that its `problem` names."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from jitattn import KernelKey, Size
from jitattn.harness.measures import TOLERANCE, Limits, tensors
from jitattn.harness.problem import Measure, Problem, Sizes, Tunable
from jitattn.runtime import registry


@dataclass(frozen=True)
class _Own(Sizes):
    function: Callable[[KernelKey, str], Any]
    key: KernelKey

    def make(self, device: str) -> Problem:
        made = self.function(self.key, device)
        if not isinstance(made, tuple) or len(made) not in (2, 3) or not callable(made[0]):
            raise TypeError("a problem returns (call, expected) or (call, expected, tolerance)")
        call, expected, tolerance, *_ = *made, TOLERANCE

        def check(result: Any) -> Iterator[Measure]:
            for index, pair in enumerate(zip(tensors(result), tensors(expected), strict=True)):
                yield from Limits(l2=tolerance).measure(f"result {index}", *pair)

        return Problem(partial(call), check)


def tunable(op: str, function: Callable[[KernelKey, str], Any]) -> Tunable:
    """Its typical calls are the smallest and the largest."""
    smallest = {name: x.min for name, x in registry.find(op).fields.items() if isinstance(x, Size)}

    def cases(key: KernelKey, ranged: object) -> dict[str, Sizes]:
        return {" ".join(f"{name}={value}" for name, value in key.fields.items()): _Own(function, key)}

    return Tunable([smallest, {}], cases)
