"""Sparse MLA prefill beside FlashMLA: 4,096 query tokens choose at random out of 32,768, with sinks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from jitattn.bench.mla_decode import beside_flash_mla
from jitattn.bench.mla_sparse_decode import CONTEXT, choose
from jitattn.bench.timing import Result

CASES = [(512, 64, 512), (576, 128, 2048)]  # width, heads, topk
TOKENS = 4096


def prepare(width: int, heads: int, topk: int) -> Callable[[Any], Any]:
    """A function that binds the case to a module with FlashMLA's interface."""
    torch.manual_seed(0)
    q, kv = (
        torch.randn(*shape, width, device="cuda").bfloat16() / 10 for shape in ((TOKENS, heads), (CONTEXT, 1))
    )
    indices, sink = choose(TOKENS, 1, topk=topk), torch.randn(heads, device="cuda")
    return lambda module: partial(module.flash_mla_sparse_fwd, q, kv, indices, 0.5, attn_sink=sink)


def run(quick: bool) -> Iterator[Result]:
    for width, heads, topk in CASES[:1] if quick else CASES:
        ours, peers = beside_flash_mla(prepare(width, heads, topk))
        figures = {"TFLOP/s": 2 * TOKENS * heads * topk * (width + 512) / ours / 1e6}
        yield Result("mla_sparse_prefill", f"d={width} h_q={heads} topk={topk}", ours, peers, figures)
