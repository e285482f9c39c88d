"""What a transformers model expects of its attention, read from its classes.

transformers accepts a registered implementation for every model, whether or not the model can use it.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from transformers import PreTrainedModel


def has_own_attention(model: Any) -> bool:
    """Whether the layers of a model's class pass over the registered attention function."""
    # The nearest class whose module has attention layers decides.
    for ancestor in model.__mro__[: model.__mro__.index(PreTrainedModel)]:
        names = getattr(sys.modules.get(ancestor.__module__), "__dict__", {})
        if any(name.endswith("ATTENTION_CLASSES") for name in names):
            return True  # a table of layers by implementation, which has none for ours
        if "ALL_ATTENTION_FUNCTIONS" in names:
            return False
        if any("Attention" in name and _is_layer_of(ancestor.__module__, x) for name, x in names.items()):
            return True
    return False


def _is_layer_of(module: str, value: Any) -> bool:
    return inspect.isclass(value) and value.__module__ == module and issubclass(value, torch.nn.Module)


@torch.compiler.assume_constant_result
def takes_sdpa_masks(config: type) -> bool:
    """Whether the models of a config class take a boolean mask, and know None to mean a causal one."""
    return _takes_sdpa_masks(config)


@functools.cache
def _takes_sdpa_masks(config: type) -> bool:
    models = [model for model in _descendants(PreTrainedModel) if model.config_class is config]
    return bool(models) and all(model._supports_sdpa and not has_own_attention(model) for model in models)


def _descendants(base: Any) -> Iterator[Any]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


@torch.compiler.assume_constant_result
def only_passes_on(layer: type, keyword: str) -> bool:
    """Whether a keyword came through the layer's `**kwargs`, unread by the layer and its eager attention."""
    return _only_passes_on(layer, keyword)


@functools.cache
def _only_passes_on(layer: Any, keyword: str) -> bool:
    if not inspect.unwrap(layer.forward).__code__.co_flags & inspect.CO_VARKEYWORDS:
        return False
    owners = layer.__mro__[: layer.__mro__.index(torch.nn.Module)]
    pending, seen = [method for owner in owners for method in vars(owner).values()], set()
    while pending:
        function = inspect.unwrap(pending.pop())
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        if keyword in _words(function.__code__):
            return False
        named = (function.__globals__.get(name) for name in function.__code__.co_names)
        pending += filter(inspect.isfunction, named)
    return True


def _words(value: Any) -> Iterator[str]:
    """The variables and strings of compiled code. The keywords of its calls are among the strings."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, CodeType):
        yield from _words((value.co_varnames, value.co_cellvars, value.co_consts))
    elif isinstance(value, tuple | frozenset):
        for item in value:
            yield from _words(item)
