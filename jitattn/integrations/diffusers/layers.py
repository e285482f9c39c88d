"""The wrapper around one layer's processor, which diverts its call of `scaled_dot_product_attention`.

Under torch.compile that call becomes one custom op, which chooses between dense and sparse attention as it
runs. So a block has one graph for all steps, layers and settings, and compiles with `fullgraph=True`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from diffusers import AttentionBackendName
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jitattn.integrations._shared.video import outcomes, pieces
from jitattn.integrations._shared.video.orders import PassOrders
from jitattn.integrations._shared.video.pieces import Piece
from jitattn.integrations.diffusers import ranks
from jitattn.integrations.diffusers.models import Packing
from jitattn.ops._shared.torch_private import in_checkpoint
from jitattn.ops.sol_attn.calibration import Calibration

OBSTACLES = outcomes.OBSTACLES | {
    "layout": (
        "text or audio may share this model's sequence with the video. Tell enable_sol_attn where they are, "
        "as in sinks=slice(0, 226) or sinks=slice(-256, None), or that there are none, with sinks=slice(0, 0)"
    ),
    "context_parallel": (
        "Sol-Attn needs the whole sequence, in order. Ring attention gives a rank one part of the keys at a "
        "time, so use ulysses_degree alone. Ulysses in turn shuffles the text into the video if the model "
        "joins the two on each rank"
    ),
    "processor": "the processor was replaced since, or makes no plain call of PyTorch's attention",
}


@dataclass
class Pass:
    """What the layers need to know about the transformer's current call."""

    options: dict[str, Any]  # keywords of `sol_attn`
    min_tokens: int
    sinks: tuple[int, int | None] | None  # the start and the stop that the user gave
    calibrations: Sequence[Calibration | None] = ()  # of each layer, with all its heads
    dense_step: bool = True
    orders: PassOrders | None = None
    text_slots: int = 0  # at the end of the sequence, padding included
    texts: Sequence[int] = ()  # the length of each sample's text
    packing: Packing | None = None

    # Dynamo sees only these, and compiles a graph for each of their values.
    packed: bool = False  # there is a packing
    sinks_known: bool = False
    # Backward may follow. It is also set between passes, when only checkpointing runs a block.
    gradient: bool = True


class Attention(NamedTuple):
    """A call that Sol-Attn could serve."""

    pieces: list[Piece]
    q: Tensor
    k: Tensor
    v: Tensor
    options: dict[str, Any]  # keywords of `sol_attn`
    dense: Callable[[], Tensor]  # on PyTorch's attention
    calibration: Calibration | None  # of this rank's heads


# Sees such a call in place of Sol-Attn. If it gives no result, the user's backend does.
Probe = Callable[[Attention], Tensor | None]


def _pieces(queries: int, keys: int, state: Pass) -> list[Piece]:
    if state.packing is not None:
        sinks, arranged = state.packing
        if arranged is None:
            return [Piece(sinks)]
        return [Piece(sinks, queries=arranged[keys - queries :] - (keys - queries), keys=arranged)]
    if not state.texts:
        return [Piece(range(keys)[slice(*state.sinks or (0, 0))])]
    start, lengths = keys - state.text_slots, state.texts

    def piece(samples: slice, length: int) -> Piece:
        return Piece(range(start, start + length), samples, slice(start + length), slice(start + length))

    if all(length == lengths[0] for length in lengths[1:]):
        return [piece(slice(None), lengths[0])]
    return [piece(slice(i, i + 1), length) for i, length in enumerate(lengths)]


def _is_text_padding(mask: Tensor, tokens: int, state: Pass) -> bool:
    """Whether the model made this mask from the texts' lengths. It may hide the padding's queries too."""
    samples = len(state.texts)
    shapes = (samples, 1, 1, tokens), (samples, 1, tokens, tokens)
    return mask.dtype == torch.bool and (mask.shape == shapes[0] or mask.shape == shapes[1])


def _is_self_attention(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    """By shapes [B, H, T, D] that Sol-Attn takes. A cache or a text may come before the queries' own keys."""
    if query.dim() != 4 or key.dim() != 4 or key.shape != value.shape:
        return False
    (batch, heads, queries, width), (samples, kv_heads, keys, key_width) = query.shape, key.shape
    fitting_heads = heads == kv_heads or (grouped and heads % kv_heads == 0)
    return batch == samples and width == key_width and queries <= keys and fitting_heads


_processors: WeakValueDictionary[int, Processor] = WeakValueDictionary()


# A CUDA graph would replay the choice that it saw.
@torch.library.custom_op("jitattn::video_attention", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _video_attention(
    handle: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    processor = _processors[int(handle)]
    checkpointed = processor._parallel_config is None and in_checkpoint()  # Ulysses looks like one
    return processor.attend(q, k, v, mask, causal, scale, checkpointed).contiguous()


_video_attention.register_fake(lambda handle, q, *_: q.new_empty(q.shape))


class _Divert(TorchFunctionMode):
    """Hands a layer's `scaled_dot_product_attention` to its `Processor`.

    Under Ulysses, diffusers makes that call between its two exchanges, on all the tokens of some heads.
    """

    def __init__(self, processor: Processor) -> None:
        super().__init__()
        self.processor = processor

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.unflatten and not kwargs:  # Dynamo cannot trace the method from inside a mode
            return torch.unflatten(*args)
        out = self._attend(*args, **kwargs) if func is F.scaled_dot_product_attention else None
        return func(*args, **kwargs) if out is None else out

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        if dropout_p or not _is_self_attention(query, key, value, enable_gqa):
            return None
        if outcomes.needs_gradient(query, key, value):
            self.processor.cause = "gradient"
            return None
        dtype = outcomes.compute_dtype(query)  # a compiled graph runs with autocast off
        if attn_mask is not None and attn_mask.dtype == query.dtype:
            attn_mask = attn_mask.to(dtype)
        q, k, v = (x.transpose(1, 2).to(dtype) for x in (query, key, value))
        call = (q, k, v, attn_mask, is_causal, scale)
        if torch.compiler.is_compiling():
            return _video_attention(self.processor.handle, *call).transpose(1, 2)
        return self.processor.attend(*call).transpose(1, 2)


def _of_inner(name: str) -> property:
    return property(
        lambda self: getattr(self.inner, name, None), lambda self, value: setattr(self.inner, name, value)
    )


class Processor:
    """Wraps one layer's own processor, and keeps each call's outcome for the hooks to count.

    A hook would do, but Dynamo compiles a block again for each hook that it meets.
    """

    # The model's `set_attention_backend` and `enable_parallelism` write these.
    _attention_backend = _of_inner("_attention_backend")
    _parallel_config = _of_inner("_parallel_config")

    def __init__(self, inner: Any, state: Pass, index: int, video_only: bool, always_dense: bool) -> None:
        self.inner, self.state, self.index = inner, state, index
        self.video_only, self.always_dense = video_only, always_dense
        # Dynamo replays a traced assignment after the graph, so it must not overwrite what the op has found.
        self.cause: str | None = None  # why the call is dense, unless it reaches `attend`
        self.found: str | None = None  # what `attend` made of it
        self.probe: Probe | None = None  # if set, calls stay dense, and it sees those that could be sparse
        names = list(inspect.signature(inner.__call__).parameters)
        self.context_at = names.index("encoder_hidden_states") if "encoder_hidden_states" in names else None
        # On the instance from the start, or Dynamo compiles again once a call has put it there.
        inner._attention_backend = self._attention_backend
        self._register()

    def _register(self) -> None:
        self.handle = torch.tensor([id(self)], device="cpu")  # an integer would be a constant of the graph
        _processors[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank_processor, (type(self.inner),), vars(self)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self._register()

    def begin_pass(self) -> None:
        self.cause = self.found = None  # a block that a feature cache skips makes no call
        self.backend = self._attention_backend

    @property
    def dense_as_asked(self) -> str | None:
        return "dense_steps" if self.state.dense_step else "dense_layers" if self.always_dense else None

    @property
    def outcome(self) -> str | None:
        """Of the call in this pass, if there was one."""
        return self.cause and (self.dense_as_asked or self.found or self.cause)

    def _obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """What rules Sol-Attn out before q, k and v exist. Every rank comes to the same answer."""
        state, at = self.state, self.context_at
        context = args[at] if at is not None and at < len(args) else kwargs.get("encoder_hidden_states")
        one_sequence = (self.video_only and context is None) or state.packed
        if not one_sequence and not state.sinks_known:
            return "layout"
        if self._parallel_config is not None:
            ranks = self._parallel_config.context_parallel_config
            if ranks is None or ranks.ring_degree > 1 or not one_sequence:
                return "context_parallel"
            if torch.is_grad_enabled():  # Ulysses is an autograd function, inside which no tensor shows it
                return "gradient"
        return "gradient" if state.gradient else None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.cause = self._obstacle(args, kwargs)
        if self.cause is None and not torch.compiler.is_compiling():
            self.cause = "gradient" if in_checkpoint() else self.dense_as_asked
        if self.cause is not None:
            return self.inner(*args, **kwargs)

        self.cause = "processor"
        backend = self._attention_backend  # only PyTorch's can be diverted
        self.inner._attention_backend = AttentionBackendName.NATIVE
        try:
            with _Divert(self):
                return self.inner(*args, **kwargs)
        finally:
            self.inner._attention_backend = backend

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
        checkpointed: bool = False,
    ) -> Tensor:
        """Over [B, T, H, D]. The backend that the user chose serves the dense steps and layers."""
        state = self.state
        keywords: dict[str, Any] = {
            "is_causal": causal,
            "scale": scale,
            "enable_gqa": q.shape[2] != k.shape[2],
        }

        def dense() -> Tensor:
            query, key, value = (x.transpose(1, 2) for x in (q, k, v))
            return F.scaled_dot_product_attention(query, key, value, mask, **keywords).transpose(1, 2)

        def as_chosen() -> Tensor:
            if not hasattr(type(self.inner), "_attention_backend"):
                return dense()
            return dispatch_attention_fn(q, k, v, mask, **keywords, backend=self.backend)

        if self.dense_as_asked:
            return as_chosen()
        self.found = "gradient" if checkpointed else self._outcome(q, k, v, mask, causal)
        if self.found != outcomes.SPARSE:
            return as_chosen() if checkpointed else dense()
        parts, options = _pieces(q.shape[1], k.shape[1], state), {"scale": scale, **state.options}
        whole = state.calibrations[self.index] if state.calibrations else None
        calibration = whole and ranks.own_heads(whole, self._parallel_config)
        if self.probe is not None:
            out = self.probe(Attention(parts, q, k, v, options, dense, calibration))
            return as_chosen() if out is None else out
        if calibration is not None and state.orders is not None:
            options |= {
                "calibration": calibration,
                "orderer": partial(state.orders.of, id(self), calibration),
            }
        return pieces.attend(parts, q, k, v, **options)

    def _outcome(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> str:
        state, keys = self.state, k.shape[1]
        masked = causal or (mask is not None and not _is_text_padding(mask, keys, state))
        if (outcome := outcomes.outcome_of(q, k, v, masked, state.min_tokens)) != outcomes.SPARSE:
            return outcome
        if state.packing is not None and state.packing.keys is not None and len(state.packing.keys) != keys:
            return "context_parallel"
        if self.probe is None and state.calibrations and state.calibrations[self.index] is None:
            return "calibration"
        return outcome


def _blank_processor(kind: type) -> Processor:
    return object.__new__(wrapper_of(kind))


@cache
def wrapper_of(kind: type) -> type[Processor]:
    """A layer drops each keyword that its processor's `__call__` does not name, so show it `kind`'s names."""

    def call(self: Processor, *args: Any, **kwargs: Any) -> Any:
        return self.run(args, kwargs)

    vars(call)["__signature__"] = inspect.signature(kind.__call__)
    return type("Processor", (Processor,), {"__call__": call})
