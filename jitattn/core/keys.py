"""A key describes a call. A variant describes one piece of machine code that serves many calls."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from jitattn.core import arch as archs
from jitattn.core.fields import Scalar, as_int, dtype_name

STANDARD_SIZES = ("batch", "tokens", "heads", "splits")
_STANDARD_FIELDS = frozenset({*STANDARD_SIZES, "dtype"})
_SCALARS = frozenset({str, int, float, bool, type(None)})


@dataclass(frozen=True, init=False)
class KernelKey:
    """One call of an operator on one architecture.

    `batch`, `tokens`, `heads` and `splits` are 1, and `dtype` is None, where they are not given. The
    operator's own fields are keyword arguments, and read as `key["head_dim"]`.
    """

    op: str
    arch: str  # which chooses kernels and tiles, such as `sm90`
    target: str  # the instruction set to compile for, such as `sm_90a`
    _values: dict[str, Any]
    batch: int = 1
    tokens: int = 1
    heads: int = 1
    splits: int = 1
    dtype: Any = None  # `bf16`, `fp16`, `fp32` or `fp8`

    def __init__(
        self,
        op: str,
        arch: str,
        batch: int | None = None,
        tokens: int | None = None,
        heads: int | None = None,
        splits: int | None = None,
        dtype: object = None,
        **fields: Any,
    ) -> None:
        sizes = zip(STANDARD_SIZES, (batch, tokens, heads, splits), strict=True)
        values: dict[str, Any] = {name: as_int(name, size) for name, size in sizes if size is not None}
        if dtype is not None:
            values["dtype"] = dtype_name(dtype)
        for name, value in fields.items():
            if type(value) not in _SCALARS:
                value = dtype_name(value) if name.endswith("dtype") else as_int(name, value)
            values[name] = value
        vars(self).update(vars(self._of_checked(op, str(arch), values)))

    @classmethod
    def _of_checked(cls, op: str, arch: str, values: dict[str, Any]) -> KernelKey:
        """Skip the conversions, for values that an operator's fields have already checked."""
        key, (kernels, target) = cls.__new__(cls), archs.split(arch)
        standard = {name: values[name] for name in _STANDARD_FIELDS if name in values}
        vars(key).update(standard, op=op, arch=kernels, target=target, _values=values)
        return key

    @property
    def fields(self) -> dict[str, Any]:
        """Every field that was given, standard ones included."""
        return dict(self._values)

    @property
    def pairing(self) -> str:
        """The architecture and the target together, as `sm90` or `sm120@sm90`."""
        return archs.join(self.arch, self.target)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __hash__(self) -> int:
        return hash((self.op, self.arch, self.target, frozenset(self._values.items())))

    def __repr__(self) -> str:
        fields = "".join(f", {name}={value!r}" for name, value in self._values.items())
        return f"KernelKey({self.op!r}, {self.pairing!r}{fields})"


class Variant:
    """A builder, as `"package.module:function"`, and the parameters that change its machine code.

    A compile worker calls `function(**params)`, which returns `(jit_callable, fake_args)`. Parameters
    are JSON scalars.
    """

    __slots__ = ("builder", "params", "token")

    def __init__(self, builder: str, /, **params: Scalar) -> None:
        if not _SCALARS.issuperset(map(type, params.values())):
            name = next(name for name, value in params.items() if type(value) not in _SCALARS)
            kind = type(params[name]).__name__
            raise TypeError(f"{builder}: {name} must be a str, int, float, bool or None, got {kind}")
        self.builder, self.params = builder, params
        # Text, because 1, 1.0 and True are equal in a tuple and are different to the compiler.
        self.token = f"{builder}{sorted(params.items())}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variant) and self.token == other.token

    def __hash__(self) -> int:
        return hash(self.token)

    def __str__(self) -> str:
        params = ", ".join(f"{name}={value!r}" for name, value in sorted(self.params.items()))
        return f"{self.builder}({params})"

    def __repr__(self) -> str:
        return f"<Variant {self}>"
