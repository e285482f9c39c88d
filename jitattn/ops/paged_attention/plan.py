"""From a checked call to its plan: the kernel, the splits, the buffers and the launcher's scalars.

A plan holds no tensor and no address, so it serves every call that has the same layouts and settings.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from jitattn.core import arch
from jitattn.ops._shared import arguments
from jitattn.ops._shared.buffers import Allocate, allocator
from jitattn.ops._shared.tiling import Tiling
from jitattn.ops.combine.config import MAX_ELEMENTS, MAX_SPLITS
from jitattn.ops.paged_attention.call import SINK_DTYPES, UNBOUNDED, Call
from jitattn.ops.paged_attention.candidates import Config, TensorTiling, width_of
from jitattn.ops.paged_attention.checks import has_fp8_cache
from jitattn.ops.paged_attention.config import PAGED_ATTENTION, VARLEN_ATTENTION
from jitattn.ops.paged_attention.splits import choose_splits
from jitattn.runtime.configs import ConfiguredOperator

if TYPE_CHECKING:
    from torch import Tensor

_LEADING = 9  # the launcher's tensors and the LSE
_VECTORS = (  # in the launcher's order
    "seqused_q",
    "cache_seqlens",
    "prefix_lens",
    "cu_seqlens_k",
    "padded_prefix_lens",
    "token_causal",
    "hole_starts",
    "hole_stops",
)


class Plan(NamedTuple):
    kernel: Any
    variants: int  # how many the call looks up, for `stats()`
    allocate: Allocate  # the workspace, then `out` unless it is given, then the LSE if it is wanted
    lse_offset: int  # in bytes, within the workspace, of an LSE that is not wanted
    scalars: tuple[Any, ...]  # the launcher's arguments after the LSE, with 0 for each address
    addresses: tuple[tuple[int, int], ...]  # a position among all those arguments, and a field of the call
    has_cache: bool
    has_new: bool
    negated: bool  # the kernels take no negative scale
    copies: bool  # q, k_new or v_new cannot be read in place


def value_dim(call: Call) -> int:
    return (call.q if call.v_new is None else call.v_new).shape[2]


def make(call: Call) -> Plan | None:
    """None where the reference serves: off the GPU, or while the `fallback` policy compiles."""
    import torch

    q = call.q
    if not q.is_cuda or not q.numel():
        return None
    device, (tokens, heads, _) = q.get_device(), q.shape
    operator, fields = operator_of(call)
    config, kernels = operator.select(device, *fields)
    if kernels is None:
        return None
    if call.k_new is not None and not call.k_new.numel():
        call = call._replace(k_new=None, cu_seqlens_k=None)
    keys = call.k_new if call.k_cache is None else call.k_cache
    kv_heads = heads if keys is None else keys.shape[-2]

    kernel, tiling = kernels[-1], config.prefill
    if config.decode and min(call.max_seqlen_q, tokens) * heads <= config.decode.tile_rows * kv_heads:
        kernel, tiling = kernels[0], config.decode
    splits, short = _splits(call, config, tiling, arch.sm_count(device), kv_heads)
    splits = min(splits, _most_splits(call, kv_heads))
    partials = splits if splits > 1 else 0
    if has_fp8_cache(call) and call.k_new is not None:  # the new keys are one more pass, always combined
        splits, short = min(splits, MAX_SPLITS - 1), -1
        partials = splits + 1

    # The workspace holds a counter in 16 bytes, the partial results with their LSE, and an unwanted LSE.
    words = 4 + partials * tokens * heads * (value_dim(call) + 1)
    buffers: list[Any] = [((words if call.return_lse else words + heads * tokens,), torch.float32)]
    if call.out is None:
        buffers.append(((tokens, heads, value_dim(call)), q.dtype))
    if call.return_lse:
        buffers.append(((heads, tokens), torch.float32))

    scalars, addresses = _optional_tensors(call)
    assert call.softmax_scale is not None
    scalars += [
        _capacity(call),
        call.k_new is not None,
        bool(call.masks_pages) or call.hole_starts is not None,
        call.causal_block_size if call.causal else 0,
        *call.window_size,
        call.softcap,
        kv_heads,
        splits,
        short,
        abs(call.softmax_scale),
        arch.sm_count(device),
    ]
    return Plan(
        kernel,
        len(kernels),
        allocator(device, *buffers),
        4 * words,
        tuple(scalars),
        tuple(addresses),
        has_cache=call.k_cache is not None,
        has_new=call.k_new is not None,
        negated=call.softmax_scale < 0,
        copies=not all(x is None or arguments.has_aligned_rows(x) for x in (q, call.k_new, call.v_new)),
    )


def operator_of(call: Call) -> tuple[ConfiguredOperator[Config], tuple[Any, ...]]:
    """The operator that serves a call, and the values of its fields."""
    (tokens, heads, head_dim), dtype = call.q.shape, arguments.short_name(call.q.dtype)
    sizes, capped = (max(len(call.cu_seqlens_q) - 1, 1), tokens, heads), call.softcap > 0
    if call.varlen:
        values = "auto" if value_dim(call) == head_dim else value_dim(call)
        return VARLEN_ATTENTION, (*sizes, dtype, head_dim, values, capped)
    page_size = 1 if call.k_cache is None else call.k_cache.shape[1]
    kv_dtype = "fp8" if has_fp8_cache(call) else "auto"
    return PAGED_ATTENTION, (*sizes, call.num_splits, dtype, head_dim, page_size, kv_dtype, capped)


def _capacity(call: Call) -> int:
    """The most cached keys that a request can have."""
    if call.k_cache is None:
        return 0
    return min(
        call.k_cache.shape[1] * (1 if call.page_table is None else call.page_table.shape[1]), UNBOUNDED
    )


def _most_splits(call: Call, kv_heads: int) -> int:
    """The kernels number their items in 31 bits: for each split, up to two for a tile and a KV head."""
    tokens, heads, _ = call.q.shape
    most = 2**30 // (tokens * heads // 16 + len(call.cu_seqlens_q) * kv_heads)
    if not most:
        raise ValueError(
            f"cu_seqlens_q has too many requests for {kv_heads} KV heads: {len(call.cu_seqlens_q) - 1}"
        )
    return most


def _splits(
    call: Call, config: Config, tiling: Tiling | TensorTiling | None, sm_count: int, kv_heads: int
) -> tuple[int, int]:
    """The count, and the most cached keys that the kernels leave whole, or -1."""
    if call.q.numel() > MAX_ELEMENTS:  # the combine's limit; `num_splits` is then an upper bound
        return 1, -1
    if call.num_splits:
        return call.num_splits, -1
    tokens, heads, head_dim = call.q.shape
    longest, left = min(call.max_seqlen_q, tokens), call.window_size[0]
    new = 0 if call.k_new is None else min(call.max_seqlen_k, len(call.k_new)) if call.varlen else longest
    # A power of two, so that requests and tables that grow seldom need a new choice.
    most = 1 << (_capacity(call) + new - 1).bit_length()
    if left >= 0:
        most = min(most, left + longest)
    fewest = most // 2 if call.varlen else longest  # only varlen's host knows its keys
    sizes = (len(call.cu_seqlens_q) - 1, tokens, heads, kv_heads, fewest, most)
    items_per_tile, key_bytes = 2 if width_of(head_dim) == 512 else 1, 1 if has_fp8_cache(call) else 2
    splits, whole = choose_splits(config.split_policy, tiling, sm_count, *sizes, items_per_tile, key_bytes)
    return splits, -1 if call.varlen else max(whole - new, -1)


def _optional_tensors(call: Call) -> tuple[list[Any], list[tuple[int, int]]]:
    """The launcher's arguments for them, each an address and steps in bytes; and where the addresses go."""
    scalars: list[Any] = []
    addresses = []

    def add(name: str, rank: int) -> None:
        tensor = getattr(call, name)
        if tensor is not None:
            addresses.append((_LEADING + len(scalars), Call._fields.index(name)))
        scalars.extend((0, *_steps(tensor, rank)))

    add("page_table", 2)
    for name in _VECTORS:
        add(name, 1)
    add("sinks", 1)
    scalars.append(0 if call.sinks is None else SINK_DTYPES.index(arguments.short_name(call.sinks.dtype)))
    add("k_descale", 2)
    add("v_descale", 2)
    return scalars, addresses


def _steps(tensor: Tensor | None, rank: int) -> list[int]:
    """Along each of `rank` axes, with 0 where the tensor is broadcast."""
    if tensor is None:
        return [0] * rank
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [0] * (rank - tensor.dim()) + [tensor.element_size() * step * (size > 1) for size, step in axes]
