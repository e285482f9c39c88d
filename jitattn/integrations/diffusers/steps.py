"""Hooks before and after a transformer's blocks, which follow the denoising steps and count the calls."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from diffusers.hooks import HookRegistry, ModelHook
from torch import Tensor, nn

from jitattn.integrations._shared.video import Tally
from jitattn.integrations.diffusers import models
from jitattn.integrations.diffusers.layers import OBSTACLES, Pass, Processor, wrapper_of
from jitattn.ops._shared import torch_private

_WATCH = "jitattn_sol_attn"  # the attribute that holds a transformer's `_Watch`
_RESET = "_reset_stateful_cache"  # a pipeline that finishes calls this method of each model that has it
_REMEDIES = {
    "dense_steps": "lower it for a short schedule, or pass the pipeline and a dense_share",
    "dense_layers": "as asked",
    "min_tokens": "the sequence is shorter",
}


class Clock:
    """Counts steps by the noise: guidance repeats it, the next step lowers it, a new video raises it.

    The transformers of a pipeline share one, so the second goes on from the step where the first stopped.
    """

    def __init__(self, dense_steps: int | Callable[[], int]) -> None:
        self.rule = dense_steps
        self.step, self.dense_steps, self.noise = 0, 0, -torch.inf
        self.tally = Tally(OBSTACLES, _REMEDIES)

    def advance(self, noise: float) -> None:
        if noise < self.noise:
            self.step += 1
        elif noise != self.noise:
            self.end_run()
            self.step, self.dense_steps = 0, self.rule() if callable(self.rule) else self.rule
        self.noise = noise

    def end_run(self) -> None:
        self.noise = -torch.inf
        self.tally.end_run()


class _Restart(ModelHook):
    """A pipeline that finishes a video resets the stateful hooks of all its transformer's modules."""

    _is_stateful = True

    def reset_state(self, module: _Watch) -> nn.Module:
        module.clock.end_run()
        return module


def _sizes(*sizes: int) -> Tensor:
    carrier = torch.empty(*sizes, 0)
    torch_private.mark_dynamic(carrier, range(len(sizes)))
    return carrier


def _inputs(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> models.Inputs:
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    return dict(zip(names, args, strict=False)) | kwargs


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
        self.timestep: Any = None
        entry, exit = (model.get_submodule(name) for name in (self.traits.entry, self.traits.exit))
        self.handles = [
            model.register_forward_pre_hook(self.note_timestep, with_kwargs=True),
            entry.register_forward_pre_hook(self.begin_pass, with_kwargs=True),
            exit.register_forward_hook(self.end_pass),
        ]
        HookRegistry.check_if_exists_or_initialize(self).register_hook(_Restart(), _WATCH)

    @torch.compiler.disable
    def note_timestep(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Before context parallelism divides a timestep for each token, and leaves some rank only zeros."""
        self.timestep = _inputs(model, args, kwargs).get("timestep")

    @torch.compiler.disable
    def begin_pass(self, entry: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        given, state, traits = _inputs(entry, args, kwargs), self.state, self.traits
        timestep, self.timestep = given.get("timestep") if self.timestep is None else self.timestep, None
        self.clock.advance(0.0 if timestep is None else traits.noise(torch.as_tensor(timestep)))
        state.dense_step = self.clock.step < self.clock.dense_steps
        if traits.texts:
            state.text_slots, lengths = traits.texts(given)
            state.texts = tuple(map(_sizes, lengths))
        if traits.span:
            span = traits.span(given)
            state.span = _sizes(span.start, len(span))
        for layer in self.layers:
            if isinstance(layer.module.processor, Processor):
                layer.module.processor.outcome = None  # a block that a feature cache skips makes no call

    @torch.compiler.disable
    def end_pass(self, exit: nn.Module, args: Any, output: Any) -> None:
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
        _set_processor(module, wrapper_of(kind)(inner, state, video_only, index in dense_layers))
    model.add_module(_WATCH, _Watch(model, layers, state, clock))
    if not hasattr(model, _RESET):  # Cosmos takes no feature caches
        vars(model)[_RESET] = clock.end_run


def detach(model: nn.Module) -> None:
    if (watch := getattr(model, _WATCH, None)) is not None:
        for handle in watch.handles:
            handle.remove()
        delattr(model, _WATCH)
        if vars(model).get(_RESET) == watch.clock.end_run:
            delattr(model, _RESET)
        watch.clock.tally.end_run()
    for layer in models.self_attention(model):
        if isinstance(layer.module.processor, Processor):
            _set_processor(layer.module, layer.module.processor.inner)
