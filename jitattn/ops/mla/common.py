"""What the three MLA operators share on the host: the grid, the workspace and common checks."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from jitattn.core import arch
from jitattn.ops._shared import arguments, tracing
from jitattn.ops._shared.buffers import Allocate, allocator
from jitattn.ops.mla.config import VALUE_DIM, Config

if TYPE_CHECKING:
    from torch import Tensor

_PARTIAL_WORDS = VALUE_DIM // 2 + 5  # a row in fp16, four gains and the LSE


def parts(device: int, config: Config, rows: int, kv_heads: int = 1) -> int:
    """How many thread blocks share the keys of one tile of rows, so that all tiles fill the GPU once."""
    tiles = kv_heads * -(-rows // config.tile_rows)
    return max(1, config.blocks_per_sm * arch.sm_count(device) // (tiles * config.sharers))


@lru_cache(maxsize=4096)
def plan_decode(
    device: int, config: Config, shape: tuple[int, ...], rows: int, kv_heads: int, dtype: str
) -> tuple[int, Allocate]:
    """The parts for a q of this shape, whose requests have `rows` rows, and what allocates the buffers.

    Those are the output, the LSE and the workspace: two partial results a part, and a record of each cut.
    """
    import torch

    batch, tokens, heads, _ = shape
    count = parts(device, config, rows // kv_heads, kv_heads)
    return count, allocator(
        device,
        ((batch, tokens, heads, VALUE_DIM), torch.float16 if dtype == "fp16" else torch.bfloat16),
        ((batch, heads, tokens), torch.float32),
        ((count * (2 * rows * _PARTIAL_WORDS + 4) if count > 1 else 4,), torch.float32),
    )


def check_out(out: Any, q: Tensor) -> None:
    import torch

    arguments.check_beside("out", out, q)
    if out.dtype != (dtype := torch.float16 if q.dtype == torch.float16 else torch.bfloat16):
        raise TypeError(f"out must have dtype {dtype}, got {out.dtype}")
    arguments.check_shape("out", out, (*q.shape[:-1], VALUE_DIM), f"[..., h_q, {VALUE_DIM}]")


def writable(out: Tensor | None) -> Tensor | None:
    """A view of the caller's `out`, if the kernels can write it in place."""
    if out is None or not out.is_contiguous() or out.data_ptr() % 16:
        return None
    return out.view(-1).view(out.shape)  # which also gives an axis of size 1 its usual stride


def deliver(result: Tensor, out: Tensor) -> Tensor:
    """The caller's `out`, holding a result that may have been written there already."""
    in_place = not tracing.is_compiling() and result.data_ptr() == out.data_ptr()
    return out if in_place else out.copy_(result)


def check_value_dim(name: str, value: Any) -> None:
    if value != VALUE_DIM:
        raise ValueError(f"{name} must be {VALUE_DIM}, got {value!r}")


def check_last_size(name: str, tensor: Tensor, sizes: tuple[int, ...]) -> None:
    if tensor.shape[-1] not in sizes:
        raise ValueError(f"{name}'s last size must be {' or '.join(map(str, sizes))}, got {tensor.shape[-1]}")
