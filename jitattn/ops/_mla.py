"""What the three MLA operators share on the host: the grid, the workspace and common checks."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from jitattn import arch
from jitattn.keys import KernelKey, Variant
from jitattn.ops._families import LARGE_SHARED_MEMORY

if TYPE_CHECKING:
    from torch import Tensor

VALUE_DIM = 512
WIDTHS = (576, 512)
_PARTIAL_WORDS = VALUE_DIM // 2 + 5  # a row in fp16, four gains and the LSE


def variant(builder: str, key: KernelKey, **params: Any) -> list[Variant]:
    return [Variant(f"jitattn.kernels.mla.launch:{builder}", wgmma=key.arch == "sm90", **params)]


@lru_cache(maxsize=256)
def _parts(family: str, sm_count: int, rows: int, kv_heads: int) -> int:
    tile_rows = 64 if family == "sm90" else 16
    resident = 2 if family in LARGE_SHARED_MEMORY else 1
    return max(1, resident * sm_count // (kv_heads * -(-rows // tile_rows)))


def parts(device: int, rows: int, kv_heads: int = 1) -> int:
    """How many thread blocks share the keys of one tile of rows, so that all tiles fill the GPU once."""
    return _parts(arch.device_arch(device), arch.sm_count(device), rows, kv_heads)


def decode_buffers(q: Tensor, out_dtype: Any, rows: int, parts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE and the workspace: two partial results a part, and a record of each cut."""
    import torch

    batch, tokens, heads, _ = q.shape
    # Sizes as separate arguments, and no keyword where it can be spared: torch parses those twice as fast.
    lse = q.new_empty(batch, heads, tokens, dtype=torch.float32)
    if out_dtype is q.dtype:
        out = q.new_empty(batch, tokens, heads, VALUE_DIM)
    else:
        out = q.new_empty(batch, tokens, heads, VALUE_DIM, dtype=out_dtype)
    return out, lse, lse.new_empty(parts * (2 * rows * _PARTIAL_WORDS + 4) if parts > 1 else 4)


def check_value_dim(name: str, value: Any) -> None:
    if value != VALUE_DIM:
        raise ValueError(f"{name} must be {VALUE_DIM}, got {value!r}")


def check_width(name: str, tensor: Tensor, widths: tuple[int, ...]) -> None:
    if tensor.shape[-1] not in widths:
        raise ValueError(
            f"{name}'s last size must be {' or '.join(map(str, widths))}, got {tensor.shape[-1]}"
        )
