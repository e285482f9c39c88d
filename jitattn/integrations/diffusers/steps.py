"""Hooks before and after a transformer's blocks, which follow the denoising steps and count the calls."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from diffusers.hooks import HookRegistry
from torch import Tensor, nn

from jitattn.integrations._shared.video.orders import KeptOrders
from jitattn.integrations._shared.video.outcomes import Tally
from jitattn.integrations.diffusers import models
from jitattn.integrations.diffusers.layers import OBSTACLES, Pass, Processor, wrapper_of
from jitattn.ops._shared.torch_private import in_checkpoint

DENSE_STEPS = 10
_WATCH = "jitattn_sol_attn"  # the attribute that holds a transformer's `_Watch`
_RESET = "_reset_stateful_cache"  # a pipeline that finishes calls this method of each model that has it
_REMEDIES = {
    "dense_steps": "lower it for a short schedule, or pass the pipeline and a dense_share",
    "dense_layers": "as asked",
    "min_tokens": "the sequence is shorter",
}


class Share:
    """The dense steps as a share of a pipeline's schedule. A saved model keeps their last count instead."""

    def __init__(self, pipeline: Any, fraction: float) -> None:
        self.pipeline, self.fraction, self.last = pipeline, fraction, DENSE_STEPS

    def __call__(self) -> int:
        # Rounded first, because 0.14 * 50 is a little more than 7.
        self.last = math.ceil(round(self.fraction * models.steps_in_schedule(self.pipeline), 6))
        return self.last

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (self.last,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Share:
        return self


class Clock:
    """Counts steps by the noise: guidance repeats it, the next step lowers it, a new video raises it.

    The transformers of a pipeline share one, so the second goes on from the step where the first stopped.
    """

    def __init__(self, dense_steps: int | Share) -> None:
        self.rule, self.orders = dense_steps, KeptOrders(1)
        self.on_step: Callable[[int], None] | None = None
        self.step, self.dense_steps, self.noise = 0, 0, -torch.inf
        self.tally = Tally(OBSTACLES, _REMEDIES)

    def advance(self, noise: float) -> None:
        if noise < self.noise:
            self.step += 1
        elif noise != self.noise:
            self.end_run()
            self.step, self.dense_steps = 0, self.rule() if callable(self.rule) else self.rule
        if noise != self.noise and self.on_step is not None:
            self.on_step(self.step)
        self.noise = noise

    def end_run(self) -> None:
        self.noise = -torch.inf
        self.orders.clear()
        self.tally.end_run()


class _Restart(HookRegistry):
    """A pipeline that finishes a video resets the registries of all its transformer's modules.

    It holds no hook, since those cannot be pickled.
    """

    def __init__(self, watch: _Watch) -> None:
        super().__init__(watch)
        self.clock = watch.clock

    def reset_stateful_hooks(self, recurse: bool = True) -> None:
        self.clock.end_run()


def _inputs(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> models.Inputs:
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    return dict(zip(names, args, strict=False)) | kwargs


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple, dict)):
            yield from _tensors(value.values() if isinstance(value, dict) else value)


class _Watch(nn.Module):
    """Tells one transformer's layers about each pass, and counts their outcomes after it.

    Offloading and feature caches wrap a module's `forward`, and later restore the one that they found, which
    loses any wrapper added in between. So nothing here wraps the model's: PyTorch's own hooks watch it, and
    this module, which is never called, carries the one hook that has to be diffusers'.
    """

    def __init__(
        self, model: nn.Module, layers: list[models.SelfAttention], state: Pass, clock: Clock
    ) -> None:
        super().__init__()
        self.layers, self.state, self.clock = layers, state, clock  # a plain list, so they are no children
        self.traits = models.traits_of(model)
        state.packed = self.traits.packing is not None
        state.sinks_known = self.traits.texts is not None or state.sinks is not None
        self.timestep: Any = None
        self.gradient: bool | None = None  # None after a direct call of `forward`
        entry, exit = (model.get_submodule(name) for name in (self.traits.entry, self.traits.exit))
        self.handles = [
            model.register_forward_pre_hook(self.note_inputs, with_kwargs=True),
            entry.register_forward_pre_hook(self.begin_pass, with_kwargs=True),
            exit.register_forward_hook(self.end_pass),
        ]
        self._diffusers_hook = _Restart(self)

    @torch.compiler.disable
    def note_inputs(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Before context parallelism divides a timestep for each token, and leaves some rank only zeros."""
        given = _inputs(model, args, kwargs)
        self.timestep = self.traits.timestep(given)
        # Decided for the whole pass, because a checkpoint runs a block again once the pass is over.
        tensors = chain(_tensors(given.values()), model.parameters())
        self.gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)

    @torch.compiler.disable
    def begin_pass(self, entry: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        given, state, traits = _inputs(entry, args, kwargs), self.state, self.traits
        timestep, self.timestep = traits.timestep(given) if self.timestep is None else self.timestep, None
        self.clock.advance(0.0 if timestep is None else traits.noise(torch.as_tensor(timestep)))
        state.dense_step = self.clock.step < self.clock.dense_steps
        state.orders = self.clock.orders.begin_pass(self.clock.noise)
        gradient = torch.is_grad_enabled() if self.gradient is None else self.gradient
        state.gradient = gradient or in_checkpoint()
        self.gradient = None
        if traits.texts:
            state.text_slots, state.texts = traits.texts(given)
        if traits.packing:
            state.packing = traits.packing(given)
        for layer in self.layers:
            if isinstance(layer.module.processor, Processor):
                layer.module.processor.begin_pass()

    @torch.compiler.disable
    def end_pass(self, exit: nn.Module, args: Any, output: Any) -> None:
        self.state.gradient, self.state.orders = True, None
        for layer in self.layers:
            if outcome := getattr(layer.module.processor, "outcome", "processor"):
                self.clock.tally.add(outcome)


def _set_processor(layer: Any, processor: Any) -> None:
    if hasattr(layer, "set_processor"):
        layer.set_processor(processor)
    else:  # Mochi's
        layer.processor = processor


def is_attached(model: nn.Module) -> bool:
    return hasattr(model, _WATCH)


def attach(model: nn.Module, state: Pass, clock: Clock, dense_layers: set[int]) -> None:
    detach(model)
    layers = models.self_attention(model)
    for index, (_, module, video_only) in enumerate(layers):
        inner = module.processor
        kind: type = type(inner)
        _set_processor(module, wrapper_of(kind)(inner, state, index, video_only, index in dense_layers))
    model.add_module(_WATCH, _Watch(model, layers, state, clock))
    if not hasattr(model, _RESET):  # Cosmos takes no feature caches
        vars(model)[_RESET] = clock.end_run


def detach(model: nn.Module) -> None:
    if (watch := getattr(model, _WATCH, None)) is not None:
        for handle in watch.handles:
            handle.remove()
        delattr(model, _WATCH)
        if (hooks := getattr(model, "_diffusers_hook", None)) is not None:
            hooks.invalidate_child_registries_cache()  # which would keep the watch, even in a saved model
        if vars(model).get(_RESET) == watch.clock.end_run:
            delattr(model, _RESET)
        watch.clock.end_run()
    for layer in models.self_attention(model):
        if isinstance(layer.module.processor, Processor):
            _set_processor(layer.module, layer.module.processor.inner)
