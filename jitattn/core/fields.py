"""The kinds of field that describe a call: sizes and choices."""

from bisect import bisect_right
from operator import index
from typing import Any

from jitattn.core.errors import brief, suggest

Scalar = str | int | float | bool | None


class _All:
    def __repr__(self) -> str:
        return "ALL"


ALL = _All()
"""As a field's default: a shapes file that omits the field means every value of it."""

_DTYPES = {
    "bf16": ("bfloat16",),
    "fp16": ("float16", "half", "f16"),
    "fp32": ("float32", "float", "f32"),
    "fp8": ("float8_e4m3fn", "fp8_e4m3", "e4m3"),
}
_DTYPE_OF = {spelling: name for name, others in _DTYPES.items() for spelling in (name, *others)}


def dtype_name(dtype: object) -> str:
    """`bf16` for BF16, bfloat16 or torch.bfloat16, and so on. Other names only lose their case."""
    word = str(dtype).strip().lower().removeprefix("torch.")
    return _DTYPE_OF.get(word, word)


def as_int(name: str, value: Any) -> int:
    """A plain int from an int, a NumPy integer or a CPU tensor, so that all three give one key."""
    # Reading a CUDA tensor would synchronise with the host.
    if not isinstance(value, bool) and not getattr(value, "is_cuda", False):
        try:
            return index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer on the host, got {type(value).__name__}")


def band(name: str, size: int, edges: tuple[int, ...]) -> str:
    """Where a size lies among a field's edges, as in `heads=17..64` or `heads=65..`."""
    at = bisect_right(edges, size)
    low = edges[at - 1] if at else 1
    high = edges[at] - 1 if at < len(edges) else ""
    return f"{name}={low}" if low == high else f"{name}={low}..{high}"


class Size:
    """An integer field, such as a length.

    `edges` are the values at which the bucket rule's answer, or its refusal, may change: a new bucket
    starts at each. A range is warmed by asking the rule at its start and at each edge inside it.
    A shapes file that omits the field means `default`, or every size if that is None or `ALL`.
    With `auto`, a shapes file may also write `auto` for every size.
    """

    def __init__(
        self,
        min: int = 1,
        max: int = 2**31 - 1,
        multiple_of: int = 1,
        edges: tuple[int, ...] = (),
        default: int | _All | None = None,
        auto: bool = False,
    ) -> None:
        self.min, self.max, self.multiple_of, self.auto = min, max, multiple_of, auto
        self.edges = tuple(sorted(set(edges)))
        if multiple_of < 1 or not self.cover(min, max):
            raise ValueError(f"no size from min={min} to max={max} has multiple_of={multiple_of}")
        self.default = ALL if default is None or default is ALL else self.check("default", default)

    def check(self, name: str, value: Any) -> int:
        """The value as a plain int, if the field allows it."""
        if type(value) is not int:
            value = as_int(name, value)
        if not self.min <= value <= self.max:
            raise ValueError(f"{name} must be from {self.min} to {self.max}, got {value}")
        if value % self.multiple_of:
            raise ValueError(f"{name} must be a multiple of {self.multiple_of}, got {value}")
        return value

    def bucket(self, value: int) -> int:
        """The number of edges at or below a size."""
        return bisect_right(self.edges, value)

    def cover(self, low: int, high: int) -> list[int]:
        """The first allowed size of each bucket that meets `low..high`."""
        starts = (low, *(edge for edge in self.edges if edge > low))
        rounded = {start + -start % self.multiple_of for start in starts}
        return sorted(size for size in rounded if size <= high)

    def every(self) -> list[int]:
        """Values that stand for all that the field allows."""
        return self.cover(self.min, self.max)

    def omitted(self) -> list[Any]:
        """The values that stand for the field where a shapes file omits it."""
        return self.every() if self.default is ALL else [self.default]


class Choice:
    """A field with a few values: strings, integers or booleans.

    A shapes file that omits the field means `default`: the first value unless given, and every value
    with `default=ALL`.
    """

    def __init__(self, *values: Scalar, default: Scalar | _All = None) -> None:
        self.values = values
        self._canonical = {value: value for value in values}
        if not values or len(self._canonical) != len(values):
            raise ValueError(f"a Choice needs one or more distinct values, got {values}")
        if default is None:
            default = values[0]
        self.default = ALL if default is ALL else self.check("default", default)

    def check(self, name: str, value: Any) -> Scalar:
        """The declared value that equals this one."""
        if value in self._canonical:
            return self._canonical[value]
        dtype = dtype_name(value)
        if dtype in self._canonical and (dtype in _DTYPES or name.endswith("dtype")):
            return dtype
        known = [str(choice).lower() for choice in self.values]
        raise ValueError(f"{name} cannot be {brief(value)}; {suggest(str(value)[:40], known)}")

    def bucket(self, value: Scalar) -> Scalar:
        return value

    def every(self) -> list[Scalar]:
        """All that the field allows."""
        return list(self.values)

    def omitted(self) -> list[Any]:
        """The values that stand for the field where a shapes file omits it."""
        return self.every() if self.default is ALL else [self.default]


Field = Size | Choice
