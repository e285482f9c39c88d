"""The wrappers and the attention override through which a node changes a model.

For each pass of the model, a wrapper puts the override on top of whichever one other nodes have set, before
this node or after it. That one then serves the dense calls.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jitattn.integrations._shared.video import outcomes
from jitattn.integrations._shared.video.pieces import Piece
from jitattn.integrations.comfyui import models
from jitattn.ops._shared.torch_private import in_checkpoint

_KEY = "jitattn_sol_attn"  # of a node's wrappers in a model
_OVERRIDE = "optimized_attention_override"
_REMEDIES = {
    "schedule": "the step is before start_percent, or not before end_percent",
    "min_tokens": "the sequence is shorter",
    "dense_layers": "as asked",
}
# A step that falls on a boundary is past it, however the sampler's fp32 rounded its sigma.
_ROUNDING = 1 + 1e-5


class Attention(NamedTuple):
    """A call that Sol-Attn could serve, over [B, T, H, D]."""

    layer: int
    piece: Piece
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None


# Gives the result for the piece's queries, or None to leave the call dense.
Server = Callable[[Attention], Tensor | None]


class Patch:
    """Finds the calls that Sol-Attn could serve. A subclass says what becomes of them."""

    def __init__(self, network: Any, inputs: dict[str, Any]) -> None:
        self.window, self.min_tokens = (inputs["start_percent"], inputs["end_percent"]), inputs["min_tokens"]
        start, stop = inputs["sink_start"], inputs["sink_start"] + inputs["sink_tokens"]
        self.sinks = slice(start, None if start < 0 <= stop else stop)
        self.find_sinks = models.sink_finder(network)
        self.tally = outcomes.Tally(outcomes.OBSTACLES, _REMEDIES)
        if self.find_sinks and inputs["sink_tokens"]:
            outcomes.log.warning("the Sol-Attn node finds this model's sinks itself, and ignores sink_tokens")
        if not (self.find_sinks or inputs["sink_tokens"] or models.has_cross_attention(network)):
            outcomes.log.warning(
                "this model has no cross-attention, so its text probably shares the sequence with the video. "
                "Set the Sol-Attn node's sink_tokens and sink_start, or the text is approximated too"
            )

    def begin_pass(self, noise: float, options: Mapping[str, Any], device: torch.device) -> Server:
        raise NotImplementedError

    def reason_against(self, layer: int, heads: int) -> str | None:
        return None

    def end_run(self, finished: bool) -> None:
        """Also after an error or an interruption."""

    def apply_to(self, model: Any) -> Any:
        patched = model.clone()
        for kind, wrapper in (("outer_sample", self._sample), ("apply_model", self._apply_model)):
            patched.remove_wrappers_with_key(kind, _KEY)  # an earlier node's
            patched.add_wrapper_with_key(kind, _KEY, wrapper)
        return patched

    def _sample(self, executor: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        finished = False
        self.tally.run.clear()
        try:
            result, finished = executor(*args, **kwargs), True
        finally:
            self.end_run(finished)
        self.tally.end_run()
        return result

    def _apply_model(
        self,
        executor: Any,
        x: Tensor,
        sigma: Tensor,
        concat: Any,
        context: Any,
        control: Any,
        options: dict[str, Any],
        /,
        **conditions: Any,
    ) -> Any:
        # The model's sampling is read now, because a later node may have shifted the schedule.
        model, noise = executor.class_obj, sigma.max().item()
        first, last = (model.model_sampling.percent_to_sigma(share) for share in self.window)
        in_window = last * _ROUNDING < noise <= first * _ROUNDING
        serve = self.begin_pass(noise, options, x.device) if in_window else None
        override = _Override(self, model.diffusion_model, x, serve, options.get(_OVERRIDE))
        return executor(x, sigma, concat, context, control, options | {_OVERRIDE: override}, **conditions)


class _Override:
    """Of one pass."""

    def __init__(self, patch: Patch, network: Any, latents: Tensor, serve: Server | None, other: Any) -> None:
        self.patch, self.serve, self.other = patch, serve, other
        self.find_sinks = patch.find_sinks and partial(patch.find_sinks, network, latents)
        self.numbering = models.Numbering(network)
        self.mask: Tensor | None = None  # the last one, which is read once for all the layers that share it
        self.split: tuple[Tensor, Tensor] | None = None  # its real tokens, and its padding

    @torch.compiler.disable  # it counts and logs
    def __call__(self, backend: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
        out = self._sparse(*args, **kwargs)
        if out is not None:
            return out
        return backend(*args, **kwargs) if self.other is None else self.other(backend, *args, **kwargs)

    def _sparse(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        scale: float | None = None,
        transformer_options: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> Tensor | None:
        """ComfyUI's arguments. q, k and v are [B, T, H * D], or with `skip_reshape`, [B, H, T, D]."""
        axis, options = 2 if skip_reshape else 1, transformer_options or {}
        if k.shape != v.shape or q.shape[axis] != k.shape[axis] or len(q) != len(k):  # cross-attention
            return None
        width = q.shape[-1] // heads
        q, k, v = (x.transpose(1, 2) if skip_reshape else x.unflatten(2, (-1, width)) for x in (q, k, v))
        tokens = q.shape[1]
        sinks = self.find_sinks(options, tokens) if self.find_sinks else range(tokens)[self.patch.sinks]
        if sinks is None:
            return None
        layer = self.numbering.layer_of(options) if tokens >= self.patch.min_tokens else None
        outcome = self._outcome(layer, q, k, v, mask)
        self.patch.tally.add(outcome)
        if outcome != outcomes.SPARSE:
            return None
        assert self.serve is not None and layer is not None
        q, k, v = (x.to(outcomes.compute_dtype(q)) for x in (q, k, v))
        call = Attention(layer, Piece(sinks), q, k, v, scale)
        out = self.serve(call) if mask is None else self._serve_padded(self.serve, call)
        if out is None:
            return None
        return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)

    def _outcome(self, layer: int | None, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str:
        against = "min_tokens" if layer is None else self.patch.reason_against(layer, q.shape[2])
        if self.serve is None:
            return "schedule"
        if against:
            return against
        if mask is not None and mask is not self.mask:
            real = models.real_tokens(mask, q.shape[1])
            self.mask, self.split = mask, None
            if real is not None:
                self.split = real.nonzero()[:, 0].cpu(), (~real).nonzero()[:, 0].cpu()
        if in_checkpoint():
            return "gradient"
        return outcomes.outcome_of(q, k, v, mask is not None and self.split is None, 0)

    def _serve_padded(self, serve: Server, call: Attention) -> Tensor | None:
        """Sol-Attn takes the real tokens, and the padding attends to them densely."""
        assert self.split is not None
        if not len(self.split[1]):
            return serve(call)
        sinks, q = call.piece.sinks, call.q
        edges = torch.searchsorted(self.split[0], torch.tensor([sinks.start, sinks.stop], device="cpu"))
        real, padding = (x.to(q.device, non_blocking=True) for x in self.split)
        queries, k, v = Piece(sinks, queries=real, keys=real).inputs(q, call.k, call.v)
        rows = serve(call._replace(piece=Piece(range(*edges.tolist())), q=queries, k=k, v=v))
        if rows is None:
            return None
        query, key, value = (x.transpose(1, 2) for x in (q[:, padding], k, v))
        grouped = q.shape[2] != k.shape[2]
        rest = F.scaled_dot_product_attention(query, key, value, scale=call.scale, enable_gqa=grouped)
        del queries, k, v, key, value
        return q.new_empty(q.shape).index_copy_(1, real, rows).index_copy_(1, padding, rest.transpose(1, 2))
