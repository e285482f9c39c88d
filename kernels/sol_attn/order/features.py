"""Each key's 16 bf16 features: one pass over the keys, from registers alone. A warp takes 64 of a head."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ...common import barriers, memory, ptx
from ...common.hardware import WARP_THREADS, WORD_BYTES, warp_index
from .rows import dots, has_content_order, quarter

PROJECT_WARPS, WARP_TOKENS = 4, 64


def _project_tokens(
    gK: cute.Tensor,
    gBasis: cute.Tensor,
    gOrigin: cute.Tensor,
    gFeatures: cute.Tensor,
    index: tuple[Int32, Int32, Int32],
    dtype: str,
) -> None:
    (batch, head, first), (_, tokens, _, head_dim), lane = index, gK.shape, cute.arch.lane_idx()
    halves = [quarter(memory.address(gBasis, batch, head, n + (lane >> 2)), head_dim) for n in (0, 8)]
    at = memory.address(gOrigin, batch, head, (lane & 3) * 2)
    origins = [[-x for x in memory.load(at + n * WORD_BYTES, 2, Float32)] * 2 for n in (0, 8)]
    at_once = 4096 // head_dim  # tokens, in 64 registers
    for start in range(0, WARP_TOKENS, at_once):
        rows = [first + start + i + (lane >> 2) for i in range(0, at_once, 8)]
        keys = [quarter(memory.address(gK, batch, cutlass.min(x, tokens - 1), head), head_dim) for x in rows]
        for i in range(0, len(rows), 2):
            low, high = (
                ptx.pack(dots(origin, keys[i], keys[i + 1], b, dtype), "bf16")
                for origin, b in zip(origins, halves, strict=True)
            )
            for j, row in enumerate(rows[i : i + 2]):
                to = memory.address(gFeatures, batch, head, row, (lane & 3) * 4)
                memory.store(to, [low[j], high[j]], when=row < tokens)


@cute.kernel
def project(
    gK: cute.Tensor,
    gBasis: cute.Tensor,
    gOrigin: cute.Tensor,
    gFeatures: cute.Tensor,
    gOrder: cute.Tensor,
    gSpare: cute.Tensor,
    content: Int64,
    content_step: Int64,
    dtype: cutlass.Constexpr,
    pdl: cutlass.Constexpr,
) -> None:
    """It also starts every head in raster order, in both buffers."""
    barriers.launch_dependents(pdl)
    barriers.wait_for_prior_grid(pdl)
    _, tokens, heads, _ = gK.shape
    rest, head = ptx.divide(cute.arch.block_idx()[0], heads)
    batch, tile = ptx.divide(rest, cute.ceil_div(tokens, PROJECT_WARPS * WARP_TOKENS))
    first = (tile * PROJECT_WARPS + warp_index()) * WARP_TOKENS
    if has_content_order(content, content_step, head):
        _project_tokens(gK, gBasis, gOrigin, gFeatures, (batch, head, first), dtype)
    for i in cutlass.range_constexpr(0, WARP_TOKENS, WARP_THREADS):
        token = first + i + cute.arch.lane_idx()
        memory.store(memory.address(gOrder, batch, head, token), [token], when=token < tokens)
        memory.store(memory.address(gSpare, batch, head, token), [token], when=token < tokens)
