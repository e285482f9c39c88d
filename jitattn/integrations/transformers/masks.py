"""The masks that transformers' models get, and what each one means to the kernels.

A model gets SDPA's masks if it supports SDPA, and eager attention's otherwise, so one that reads or changes
its mask still works. A mask that the kernels can apply also carries a `Layout`, which is all that they need.
Any other mask, and any mask computed from one, has none.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from jitattn.integrations.transformers import models

_LAYOUT = "_jitattn_layout"  # the attribute that carries a `Layout` on its mask
_ORIGIN = "_jitattn_origin"  # and the one by which that mask's memory is known in a view of it
_NO_WINDOW = (-1, -1)


class Rule(NamedTuple):
    """Which keys a query sees, apart from padding and the bounds of sequences."""

    causal: bool
    window: tuple[int, int] = _NO_WINDOW


@dataclass(frozen=True)
class Padding:
    """Each sequence's real tokens, in order and ahead of its padding. Padding may lie anywhere."""

    keys: Tensor  # [b, t] positions
    key_counts: Tensor  # [b]
    queries: Tensor | None = None  # [b * s] packed rows; None if none has to move
    query_counts: Tensor | None = None  # [b]; None if all are real
    in_place: bool = False  # nothing has moved: a padding key keeps its place in `keys`, as -1


class Sequences(NamedTuple):
    """Packed sequences in the flattened batch, as `varlen_attention` takes them."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


@dataclass(frozen=True)
class Layout:
    rule: Rule
    padding: Padding | None = None  # None: every key is real, and the queries are the last of them
    sequences: Sequences | None = None  # None: each row of the batch is one
    plain: bool = False  # the mask is transformers' causal or bidirectional one, apart from padding


def layout_of(mask: Tensor) -> Layout | None:
    """Of a mask from `create`, or of a view of one, such as Gemma 4 gives the layers that share keys."""
    layout = getattr(mask, _LAYOUT, None)
    if layout is not None or torch.compiler.is_compiling():
        return layout
    if (origin := getattr(mask.untyped_storage(), _ORIGIN, None)) is None:
        return None
    geometry, layout, window = origin
    if geometry == _geometry(mask):
        return layout
    return read(mask, mask.shape[3] - mask.shape[2], True, window) if mask.dtype == torch.bool else None


def _geometry(mask: Tensor) -> tuple[Any, ...]:
    return mask.dtype, mask.shape, mask.stride(), mask.storage_offset()


def create(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    """The mask function that transformers' registry gets."""
    config, rule = options.get("config"), _declared_rule(mask_function, options)
    additive = not models.takes_sdpa_masks(type(config))
    if additive or attention_mask is not None or isinstance(q_offset, Tensor):
        # Only SDPA's models can do without a mask, and to find that out would read these on the host.
        options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    elif q_offset + q_length != kv_offset + kv_length:
        # With no mask, a static cache's unused slots would count as keys.
        options["allow_is_causal_skip"] = False
    elif getattr(config, "use_bidirectional_attention", None) is True:
        # PaliGemma asks for a causal mask, but its layers are not marked causal.
        options["allow_is_causal_skip"] = False
    mask = masking_utils.sdpa_mask(
        batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask, **options
    )
    if mask is None:
        return None

    start, padded = q_offset - kv_offset if kv_offset else q_offset, attention_mask is not None
    if isinstance(start, Tensor):  # a static cache's, which is not read on the host
        fits = not kv_offset and q_length <= kv_length
    else:
        fits = 0 <= start <= kv_length - q_length
    window = options.get("local_size") or getattr(config, "sliding_window", None)
    layout: Layout | None
    if rule is not None and rule.window == _NO_WINDOW and (not rule.causal or (fits and not kv_offset)):
        layout = _plain(mask, rule, start, padded)
    elif rule is not None and fits and (q_length > 1 or _is_whole(mask, start, padded)):
        layout = _exact(mask, rule, start, padded)
    else:
        layout = read(mask, start, padded, window)
    if additive:
        dtype = options.get("dtype", torch.float32)
        mask = torch.where(mask, mask.new_zeros((), dtype=dtype), torch.finfo(dtype).min)
    if layout is not None and (layout.rule.causal or q_length == 1):
        mask = mask.contiguous()  # or `generate` would, and its copy would have no layout
    setattr(mask, _LAYOUT, layout)
    if layout is not None and not torch.compiler.is_compiling():
        setattr(mask.untyped_storage(), _ORIGIN, (_geometry(mask), layout, window))
    return mask


def _declared_rule(mask_function: Any, options: dict[str, Any]) -> Rule | None:
    """The rule, where transformers' arguments tell it. It needs no look at the mask, so it can be traced."""
    if mask_function is masking_utils.causal_mask_function:
        return Rule(True)
    if mask_function is masking_utils.bidirectional_mask_function:
        return Rule(False)
    config, size = options.get("config"), options.get("local_size")
    if not size or size != getattr(config, "sliding_window", None):
        return None
    if size == getattr(config, "attention_chunk_size", None):
        return None
    # transformers withdraws its leave to skip a mask whenever it adds packing or an overlay to the window.
    if options.get("allow_is_causal_skip"):
        return sliding(True, size)
    return sliding(False, size) if options.get("allow_is_bidirectional_skip") else None


def sliding(causal: bool, size: int) -> Rule:
    """transformers counts the query itself in a causal window, and gives the radius of any other."""
    return Rule(causal, (size - 1, -1) if causal else (size, size))


def read(mask: Tensor, start: Any, padded: bool, window: Any) -> Layout | None:
    """The layout of a boolean mask [b, 1, s, t] of unknown rule, whose first query is at key `start`.

    One query's row is simply the list of its keys. Otherwise each rule that the mask may follow is built and
    compared with it, which waits for the GPU.
    """
    _, _, rows, length = mask.shape
    if rows == 1:
        return Layout(Rule(False), _compacted(mask[:, 0, 0]))
    if is_tracing(mask) or not mask.numel() or not 0 <= (start := int(start)) <= length - rows:
        return None
    packed = rows == length and not padded
    if packed:  # a sequence starts at each token that does not see the one before it
        firsts = torch.nn.functional.pad(~mask[:, 0].diagonal(-1, 1, 2), (1, 0), value=True)
        sequences = firsts.cumsum(1)[:, None]
        allowed = sequences[..., None] == sequences[:, :, None]
    else:
        allowed = mask.any(2, keepdim=True)
    rules = [Rule(True), Rule(False)]
    if isinstance(window, int) and window > 0:
        rules += [sliding(True, window), sliding(False, window)]
    rule = next((x for x in rules if torch.equal(mask, allowed & _visible(mask, x, start))), None)
    if rule is None:
        return None
    if not packed:
        return _exact(mask, rule, start, True)
    bounds = torch.cat([firsts.flatten(), firsts.new_ones(1)]).nonzero()[:, 0].int()
    if len(bounds) == len(mask) + 1:
        return Layout(rule)
    longest = int(bounds.diff().max())
    return Layout(rule, sequences=Sequences(bounds, bounds, longest, longest))


def _visible(like: Tensor, rule: Rule, start: int) -> Tensor:
    left, right = rule.window[0], 0 if rule.causal else rule.window[1]
    visible = like.new_ones(like.shape[2:])
    visible = visible.tril_(start + right) if right >= 0 else visible
    return visible.triu_(start - left) if left >= 0 else visible


def of_sequences(rule: Rule, sequences: Sequences, rows: int, length: int) -> Tensor:
    """The boolean mask [1, 1, rows, length] of packed sequences, whose queries are their last positions."""
    query_starts, key_starts, _, _ = sequences
    queries, keys = (torch.arange(count, device=key_starts.device) for count in (rows, length))
    owner = torch.bucketize(queries, query_starts[1:-1].long(), right=True)[:, None]
    ahead = keys - (queries[:, None] + key_starts[owner + 1] - query_starts[owner + 1])
    visible = (key_starts[owner] <= keys) & (keys < key_starts[owner + 1])
    left, right = rule.window[0], 0 if rule.causal else rule.window[1]
    visible = visible & (ahead <= right) if right >= 0 else visible
    return (visible & (ahead >= -left) if left >= 0 else visible)[None, None]


def _is_whole(mask: Tensor, start: Any, padded: bool) -> bool:
    """Whether every key is real, and the queries are the last of them."""
    return not padded and not isinstance(start, Tensor) and start + mask.shape[2] == mask.shape[3]


def _exact(mask: Tensor, rule: Rule, start: Any, padded: bool) -> Layout | None:
    """A layout that gives every row of the mask, a padding query's too, since some models read those.

    Only padding that precedes all real keys can simply be left out, for a window counts padding as well.
    """
    batch_size, _, rows, length = mask.shape
    if _is_whole(mask, start, padded):
        return Layout(rule)
    real = mask[:, 0].any(1)
    if rule == Rule(False):
        return Layout(rule, _compacted(real))
    if not rule.causal and not _is_whole(mask, start, False):
        return None
    positions = torch.arange(length, dtype=torch.int32, device=mask.device)
    if not is_tracing(mask):  # waiting for the GPU here spares each layer the slower search for hidden keys
        if _is_whole(mask, start, False) and real.all():
            return Layout(rule)
        gaps = real[:, :-1] & ~real[:, 1:] & (positions[1:] < start + rows)
        if not gaps.any():
            return Layout(rule, _compacted(real))
    counts = (positions.new_zeros(batch_size) + start + rows).int()
    return Layout(rule, Padding(positions.where(real, -1), counts, in_place=True))


def real_first(real: Tensor) -> Tensor:
    """The positions along the last axis where `real` is true, and then the others."""
    return real.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)


def _compacted(real: Tensor) -> Padding:
    """Leave out the keys that are not `real` [b, t]."""
    return Padding(real_first(real).int(), real.sum(1, dtype=torch.int32))


def _plain(mask: Tensor, rule: Rule, start: Any, padded: bool) -> Layout:
    """Leave out all padding. Under a causal rule that includes its queries, which then give 0."""
    if _is_whole(mask, start, padded):
        return Layout(rule, plain=True)
    # The last query sees every real key, and a real query is one that sees itself.
    (batch_size, _, rows, _), real = mask.shape, mask[:, 0, -1]
    padding = _compacted(real)
    if rule.causal and padded:
        real_queries, queries = real[:, torch.arange(rows, device=mask.device) + start], None
        if rows > 1:
            starts = rows * torch.arange(batch_size, device=mask.device)
            queries = (real_first(real_queries) + starts[:, None]).flatten()
        padding = Padding(padding.keys, padding.key_counts, queries, real_queries.sum(1, dtype=torch.int32))
    return Layout(rule, padding, plain=True)
