"""The start-up benchmark's peer: Sol-Attn's own launchers, compiled in process for each exact shape."""

import importlib
from functools import partial
from typing import Any

import cutlass.cute as cute
from torch import Tensor

from jitattn.core import toolchain
from jitattn.core.keys import Variant
from jitattn.ops.sol_attn.config import SOL_ATTN, Config


def _static(symbolic: Any, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return symbolic
    return cute.runtime.make_fake_tensor(
        symbolic.element_type, tuple(value.shape), value.stride(), assumed_align=16
    )


def compile_for(variant: Variant, target: str, *values: Any) -> Any:
    """The variant's launcher, with the shapes and strides of these arguments as constants."""
    module, _, function = variant.builder.partition(":")
    launcher, (*signature, stream) = getattr(importlib.import_module(module), function)(**variant.params)
    static = [_static(symbolic, value) for symbolic, value in zip(signature, values, strict=True)]
    return cute.compile(launcher, *static, stream, options=f"{toolchain.COMPILE_OPTIONS} --gpu-arch {target}")


def install() -> None:
    """From now on, this process compiles for each call of `sol_attn`."""
    alive = []  # a launch may outlast its call

    def launch(variant: Variant, target: str, *values: Any) -> None:
        alive.append(compile_for(variant, target, *values))
        alive[-1](*values)

    def select(*call: Any) -> tuple[Config, tuple[Any, ...]]:
        key, _ = SOL_ATTN._key_of(call)
        kernels = tuple(partial(launch, variant, key.target) for variant in SOL_ATTN.rule(key))
        return SOL_ATTN.candidates(key)[0], kernels

    SOL_ATTN.select = select  # type: ignore[method-assign]
