"""What a generator in problems/ gives, and the lists of sizes over it. Nothing here needs torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from jitattn.core.errors import JitAttnError

if TYPE_CHECKING:
    from functools import partial

    from jitattn.core.keys import KernelKey

TOLERANCE = 0.01  # relative L2 of a 16-bit output, and the absolute error of its LSE, on any inputs
MAX_TUNED_BYTES = 2 << 30  # of the keys and values that `tune` makes up, so that a 16 GB card has room

Call = Callable[[], Any]
Fit = Callable[[str, int], int]
"""Takes a field and a size, and gives the nearest size that the shapes file allows."""


class Measure(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def share(self) -> float:
        """Above 1 is a failure, as is NaN."""
        if self.error == 0:
            return 0
        return self.error / self.limit if self.limit and self.error > 0 else math.inf

    def __str__(self) -> str:
        return f"{self.name} is {self.error:.3g}, over {self.limit:g}"


class Problem(NamedTuple):
    """One call of a public function, with its inputs. The reference and the peers cost nothing until used."""

    call: partial[Any]
    check: Callable[[Any], Iterator[Measure]]  # of what `call` returned, against the reference's answer
    flops: float = 0
    bytes: float = 0  # the fewest that must cross device memory
    peers: Callable[[], dict[str, Call]] = dict
    figures: Callable[[float], dict[str, float]] = lambda microseconds: {}

    def worst(self, result: Any) -> Measure:
        """The measure that comes closest to its limit, or goes furthest past it."""
        return max(self.check(result), key=lambda measure: measure.share)


class Sizes(Protocol):
    """A problem before its tensors exist.

    Where it is `strict`, unused memory holds NaN, and every row is held to tight limits. Otherwise it may be
    as large as real calls, so a sample of its rows is held to limits that suit any inputs.
    """

    def entry(self) -> dict[str, Any]:
        """The call, as a shapes file lists it."""

    def make(self, device: str) -> Problem:
        """Draws the inputs from torch's generator, which the caller has seeded."""


Cases = Mapping[str, Sizes]


class Benchmark(NamedTuple):
    cases: Cases
    quick: slice = slice(1)  # the cases of `--quick`
    graph: bool = True  # whether calls are replayed from CUDA graphs
    host: bool = False  # whether short calls are also timed on the host


class Tunable(NamedTuple):
    """`typical` gives the fields of common calls: every size, and the choices that need only one value.

    `cases` gives the problems that stand for a key. It is also told which sizes the file left open.
    """

    typical: Callable[[Fit], Iterable[dict[str, Any]]]
    cases: Callable[[KernelKey, Collection[str]], Cases]


def spread(count: int, most: int) -> slice:
    """At most `most` evenly spaced rows out of `count`, the last among them."""
    step = -(-count // most)
    return slice((count - 1) % step, None, step)


def preload(cases: Iterable[Sizes]) -> None:
    """Compile the cases' kernels side by side. One that cannot be had is reported by its own case."""
    from jitattn.shapes.prebuild import preload

    with suppress(JitAttnError):
        preload({"kernels": [sizes.entry() for sizes in cases]})
