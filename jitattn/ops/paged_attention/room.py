"""The room that the host gives the device's scheduler, which divides the work from the live lengths.

The host knows only shapes and hints. They bound the items and the workspace, whatever the lengths are.
"""

from typing import NamedTuple

from jitattn.ops._shared.tiling import Tiling
from jitattn.ops.combine.config import MAX_ELEMENTS
from jitattn.ops.paged_attention.call import UNBOUNDED, Call
from jitattn.ops.paged_attention.candidates import width_of
from jitattn.ops.paged_attention.checks import has_fp8_cache, value_dim
from jitattn.ops.paged_attention.tilings import AnyTiling

_PIECES_PER_BLOCK = 5  # that the workspace holds; the scheduler cuts less finely where it would need more
_PREFIX_PIECES_PER_BLOCK = 2  # more, of whole tiles of rows
_FEWEST_KEYS = 256  # that are ever worth cutting, or sharing
_SHARED_KEYS = 2**17  # times requests and KV heads: fewer are read again from L2 as soon as they are found
_SHARING_TOKENS = 8  # of each request, that may share a prefix
_SCHEDULE_WORDS, _ENTRY_WORDS = 8, 23  # see `kernels/paged_attention/schedule.py`


class Room(NamedTuple):
    """The launcher's parameters of the same names."""

    splits: int
    is_mixed: bool
    blocks: int
    partial_rows: int
    spare_rows: int = 0
    least_shared: int = 0
    sharing_tokens: int = 0


def capacity(call: Call) -> int:
    """The most cached keys that a request can have."""
    if call.k_cache is None:
        return 0
    pages = 1 if call.page_table is None else call.page_table.shape[1]
    return min(call.k_cache.shape[1] * pages, UNBOUNDED)


def _longest(call: Call, tokens: int) -> int:
    """About the most keys that a query sees."""
    new = 0 if call.k_new is None else min(call.max_seqlen_k, len(call.k_new)) if call.varlen else tokens
    left = call.window_size[0]
    return min(capacity(call) + new, left + tokens if left >= 0 else UNBOUNDED)


def _least_shared(call: Call, kv_heads: int) -> int:
    """The shortest prefix to share, or 0 where requests that share pages may still see different keys."""
    requests, descales = len(call.cu_seqlens_q) - 1, (call.k_descale, call.v_descale)
    if call.k_cache is None or call.page_table is None or requests < 2:
        return 0
    if call.window_size[0] >= 0 or call.masks_pages or call.hole_starts is not None:
        return 0
    if any(x is not None and x.dim() == 2 and len(x) > 1 and x.stride(0) for x in descales):
        return 0
    if call.k_cache.shape[1] * kv_heads < 4:  # comparing the tables would cost as much as reading the keys
        return 0
    least = max(_FEWEST_KEYS, _SHARED_KEYS // (requests * kv_heads))
    return least if least <= capacity(call) else 0


def room(call: Call, tiling: AnyTiling, most_tokens: int, kv_heads: int, sm_count: int) -> Room:
    """For a launch that takes the requests of up to `most_tokens` query tokens."""
    (tokens, heads, head_dim), requests = call.q.shape, len(call.cu_seqlens_q) - 1
    group, streams = heads // kv_heads, kv_heads * (2 if width_of(head_dim) == 512 else 1)
    whole = (tokens * group // tiling.tile_rows + requests + 1) * streams
    if whole > 2**30:  # the kernels number their items and their partial results in 31 bits
        raise ValueError(f"cu_seqlens_q has too many requests for {kv_heads} KV heads: {requests}")
    most_tokens = max(1, min(most_tokens, call.max_seqlen_q, tokens))
    splits, longest = min(call.num_splits, 2**30 // max(whole, tokens * heads)), _longest(call, most_tokens)
    if call.batch_invariant or call.q.numel() > MAX_ELEMENTS or (not splits and longest <= _FEWEST_KEYS):
        splits = 1
    second_pass = has_fp8_cache(call) and call.k_new is not None  # which adds a partial result to every row
    is_mixed = most_tokens * group > tiling.tile_rows
    blocks = sm_count * (tiling.blocks_per_sm if isinstance(tiling, Tiling) else 1)
    if splits:
        parts = splits + second_pass
        partial_rows = _in_vectors(parts * tokens * heads) if parts > 1 else 0
        return Room(splits, is_mixed, min(blocks, whole * splits), partial_rows)

    most_splits, item_rows = -(-longest // tiling.tile_keys), min(most_tokens * group, tiling.tile_rows)
    spare = min(_PIECES_PER_BLOCK * blocks * item_rows, most_splits * tokens * heads)
    needed = 2 * tokens * heads * second_pass
    sharing_tokens = min(_SHARING_TOKENS, tiling.tile_rows // 2 // group)
    if least_shared := _least_shared(call, kv_heads) if sharing_tokens else 0:
        needed += 2 * min(tokens, sharing_tokens * requests) * heads
        spare += _PREFIX_PIECES_PER_BLOCK * blocks * min(tiling.tile_rows, tokens * group)
    sizes = (min(blocks, whole * most_splits), _in_vectors(needed + spare), spare)
    return Room(0, is_mixed, *sizes, least_shared, sharing_tokens)


def _in_vectors(rows: int) -> int:
    return -(-rows // 4) * 4


def workspace_words(call: Call, given: Room) -> int:
    """The partial results with their LSE, and then the schedule."""
    entries = 2 * ((len(call.cu_seqlens_q) + 31) // 32 * 32)
    return given.partial_rows * (value_dim(call) + 1) + _SCHEDULE_WORDS + entries * _ENTRY_WORDS
