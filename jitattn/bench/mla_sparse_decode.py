"""Sparse MLA decode beside FlashMLA: 2,048 random tokens out of each request's 32,768, with sinks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from jitattn import mla
from jitattn.bench.mla_decode import beside_flash_mla
from jitattn.bench.timing import Result

CASES = [(64, 1, 64), (64, 1, 16), (2, 2, 128), (128, 2, 128)]  # requests, query tokens, heads
CONTEXT, TOPK, WIDTH = 32768, 2048, 576


def choose(*shape: int, topk: int) -> torch.Tensor:
    """Distinct random indices below CONTEXT."""
    return torch.rand(*shape, CONTEXT, device="cuda").topk(topk).indices.int()


def prepare(batch: int, tokens: int, heads: int) -> Callable[[Any], Any]:
    """A function that binds the case to a module with FlashMLA's interface."""
    torch.manual_seed(0)
    cache = torch.cat(
        [
            mla.quantize_k_cache(torch.randn(CONTEXT // 64, 64, 1, WIDTH, device="cuda") / 10)
            for _ in range(batch)
        ]
    )
    starts = torch.arange(batch, dtype=torch.int32, device="cuda") * CONTEXT
    indices = choose(batch, tokens, topk=TOPK) + starts[:, None, None]

    def bind(module: Any) -> Callable[[], Any]:
        padded = heads if module is mla else max(heads, 64)  # FlashMLA takes no fewer
        torch.manual_seed(1)
        q = torch.randn(batch, tokens, padded, WIDTH, device="cuda").clamp(-1, 1).bfloat16()
        options = {
            "is_fp8_kvcache": True,
            "indices": indices,
            "attn_sink": torch.randn(padded, device="cuda"),
        }
        return partial(
            module.flash_mla_with_kvcache, q, cache, None, None, 512, *module.get_mla_metadata(), **options
        )

    return bind


def run(quick: bool) -> Iterator[Result]:
    for batch, tokens, heads in CASES[:1] if quick else CASES:
        ours, peers = beside_flash_mla(prepare(batch, tokens, heads))
        figures = {"TFLOP/s": 2 * batch * tokens * heads * TOPK * (WIDTH + 512) / ours / 1e6}
        yield Result("mla_sparse_decode", f"b={batch} s_q={tokens} h_q={heads}", ours, peers, figures)
