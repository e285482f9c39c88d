"""The one module that touches torch's private names.

Most only save time. Those are used on the versions of torch that were tested, and any other version takes
a public way to the same result.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

TESTED_VERSIONS = ("2.11.", "2.13.")
is_tested = torch.__version__.startswith(TESTED_VERSIONS)

Condition = tuple[Callable[[], Any], Any]  # a question about torch's state, and the answer that is relied on
Function = TypeVar("Function", bound=Callable[..., Any])


def matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A function that takes as many values, and is true only if they have these types and `_layouts`.

    No tensor may be given twice. None is kept alive.
    """
    if is_tested:  # Dynamo's guard takes a third of the time
        guards: Any = torch._C._dynamo.guards
        return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    kinds, known = [*map(type, tensors)], _layouts(tensors)
    return lambda *others: [*map(type, others)] == kinds and _layouts(others) == known


def _layouts(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in tensors]


def allocator(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[Callable[[], Tensor], list[Condition]]:
    """A function that makes contiguous tensors, and the conditions under which it may be called."""
    # Inductor's allocation takes half the time. It knows only the current device, and does not fill memory
    # as torch's deterministic mode promises.
    if is_tested and device.type == "cuda":
        c: Any = torch._C
        conditions = [(c._cuda_getDevice, device.index), (c._get_deterministic_algorithms, False)]
        if all(ask() == answer for ask, answer in conditions):
            strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
            return partial(c._dynamo.guards._empty_strided_cuda, shape, strides, dtype), conditions
    return partial(torch.empty, shape, dtype=dtype, device=device), []


def viewed(tensor: Tensor) -> Tensor | None:
    """The tensor that this is a view of, where torch keeps track of that."""
    return getattr(tensor, "_base", None)


def version_bumper() -> Callable[[Sequence[Tensor]], None]:
    """A function that tells autograd that tensors were written. It passes over those of inference mode."""
    return torch._C._increment_version if is_tested else torch.autograd.graph.increment_version


def run_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    if not is_tested:
        return torch.compiler.assume_constant_result(function)
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def in_checkpoint() -> bool:
    """Whether autograd may run the caller a second time, or is doing so. Torch has no public way to ask."""
    c: Any = torch._C
    return not torch.is_inference_mode_enabled() and (
        not c._is_fwd_grad_enabled()  # in an autograd function, as a reentrant checkpoint's first run is
        or c._current_graph_task_id() >= 0  # in a backward pass
        or c._autograd._top_saved_tensors_default_hooks(False) is not None  # in the other kind of checkpoint
    )
