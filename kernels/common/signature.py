"""Fake arguments that state a launcher's signature, so that it compiles with no tensors and no GPU."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream

from .hardware import VECTOR_BYTES
from .typing import Operand

Size: TypeAlias = cute.SymInt | int
Build = tuple[Callable[..., None], tuple[Any, ...]]  # what a builder returns: a launcher, and its fakes

_ELEMENTS = {
    "bf16": cutlass.BFloat16,
    "fp16": cutlass.Float16,
    "fp32": cutlass.Float32,
    "fp8": cutlass.Float8E4M3FN,
    "uint8": cutlass.Uint8,
    "int32": cutlass.Int32,
    "int64": cutlass.Int64,
}


def element_bytes(dtype: str) -> int:
    return int(_ELEMENTS[dtype].width) // 8


def sizes(count: int) -> list[cute.SymInt]:
    """Run-time sizes. Tensors that share one are checked against each other at each call."""
    return [cute.sym_int() for _ in range(count)]


def rows(dtype: str, *shape: Size, alignment: int = VECTOR_BYTES) -> cute.Tensor:
    """A tensor of contiguous rows that are aligned to `alignment` bytes; its other strides are free."""
    per_vector = alignment // element_bytes(dtype)
    strides = [cute.sym_int64(divisibility=per_vector) for _ in shape[:-1]]
    return cute.runtime.make_fake_tensor(_ELEMENTS[dtype], shape, (*strides, 1), assumed_align=alignment)


def compact(dtype: str, *shape: Size) -> cute.Tensor:
    """A contiguous, row-major tensor."""
    order = tuple(reversed(range(len(shape))))
    return cute.runtime.make_fake_compact_tensor(
        _ELEMENTS[dtype], shape, stride_order=order, assumed_align=VECTOR_BYTES
    )


def strided(dtype: str, *shape: Size) -> cute.Tensor:
    """A tensor with any strides."""
    strides = tuple(cute.sym_int64() for _ in shape)
    return cute.runtime.make_fake_tensor(_ELEMENTS[dtype], shape, strides, assumed_align=element_bytes(dtype))


def scalars(launcher: Callable[..., None]) -> list[Operand]:
    """One for each of a launcher's parameters that is annotated as a number, in their order."""
    kinds = [parameter.annotation for parameter in inspect.signature(launcher).parameters.values()]
    return [
        kind(0) for kind in kinds if kind in (cutlass.Boolean, cutlass.Float32, cutlass.Int32, cutlass.Int64)
    ]


def stream() -> CUstream:
    """The caller's current stream; it takes no argument at the call."""
    return cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
