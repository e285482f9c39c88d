"""What a generator in problems/ gives, and the lists of sizes over it. Nothing here needs torch."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jitattn
from jitattn.runtime import registry

MAX_TUNED_BYTES = 2 << 30  # of the keys and values that `tune` makes up, so that a 16 GB card has room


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


Call = Callable[[], Any]
Check = Callable[[Any], Iterator[Measure]]


class Problem(NamedTuple):
    """One call of a public function, with its inputs. The reference and the peers cost nothing until used."""

    call: partial[Any]
    check: Check  # of what `call` returned, against the reference's answer
    flops: float = 0
    bytes: float = 0  # the fewest that must cross device memory
    peers: Callable[[], dict[str, Call]] = dict
    figures: Callable[[float], dict[str, float]] = lambda microseconds: {}

    def worst(self, result: Any) -> Measure:
        """The measure that comes closest to its limit, or goes furthest past it."""
        return max(self.check(result), key=lambda measure: measure.share)


class Sizes:
    """A problem before its tensors exist. It has the fields of its operator as attributes.

    Where it is `strict`, unused memory holds NaN, and every row is held to tight limits. Otherwise it may be
    as large as real calls, so a sample of its rows is held to limits that suit any inputs. Where it is
    `late`, each row's maximum goes on rising up to its last keys.
    """

    op: ClassVar[str]

    def entry(self) -> dict[str, Any]:
        """The call, as a shapes file lists it."""
        names = ["op", *registry.find(self.op).fields]
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def make(self, device: str) -> Problem:
        """Draws the inputs from torch's generator, which the caller has seeded."""
        raise NotImplementedError


Cases = Mapping[str, Sizes]


class Benchmark(NamedTuple):
    cases: Cases
    quick: slice = slice(1)  # the cases of `--quick`
    graph: bool = True  # whether calls are replayed from CUDA graphs
    host: bool = False  # whether short calls are also timed on the host


class Tunable(NamedTuple):
    """`typical` has the fields of common calls: their sizes, and the choices that need only one value.

    A size that it omits is the largest, and `each` gives the tokens of each request of the batch. `cases`
    gives the problems that stand for a key. It is also told which sizes the shapes file left open.
    """

    typical: list[dict[str, Any]]
    cases: Callable[[jitattn.KernelKey, Collection[str]], Cases]


def preload(cases: Iterable[Sizes]) -> None:
    """Compile the cases' kernels side by side. One that cannot be had is reported by its own case."""
    if entries := [sizes.entry() for sizes in cases]:
        with suppress(jitattn.JitAttnError):
            jitattn.preload({"kernels": entries})
