"""Chunked prefill and block decoding with jitattn.nn.Attention, for one layer of a block-diffusion model.

Two requests share each step, so the short one decodes while the long one still reads its prompt. A block
is attended several times while it is denoised, and enters the cache only with its last pass. Random
vectors stand in for the model's projections. It runs on a GPU if there is one, and else on the CPU.
"""

from dataclasses import dataclass, field
from itertools import accumulate
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import jitattn

HEADS, KV_HEADS, HEAD_DIM = 8, 2, 128
BLOCK, PAGE, CHUNK, PAGES = 8, 16, 32, 32
BLOCKS, PASSES = 2, 3  # blocks that a request generates, and denoising passes of each
QKV = [HEADS, KV_HEADS, KV_HEADS]


@dataclass
class Request:
    prompt: int  # tokens, padded to whole blocks
    cached: int = 0
    passes: int = 0
    pages: list[int] = field(default_factory=list)
    history: list[torch.Tensor] = field(default_factory=list)  # only to check the result

    @property
    def decoding(self) -> bool:
        return self.cached >= self.prompt

    @property
    def tokens(self) -> int:
        return BLOCK if self.decoding else min(CHUNK, self.prompt - self.cached)

    @property
    def stores(self) -> bool:
        return not self.decoding or self.passes == PASSES - 1


def plan(requests: list[Request], free_pages: list[int], device: str) -> SimpleNamespace:
    """Give pages to the tokens that this step stores, and describe the step for every layer."""
    slots = []
    for request in requests:
        for position in range(request.cached, request.cached + request.tokens):
            if request.stores and position == len(request.pages) * PAGE:
                request.pages.append(free_pages.pop())
            slots.append(request.pages[position // PAGE] * PAGE + position % PAGE if request.stores else -1)

    def ints(values: list) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    ends = list(accumulate(request.tokens for request in requests))
    return SimpleNamespace(
        cu_seqlens_q=ints([0, *ends]),
        valid_slices=ints(ends),
        max_seqlen_q=CHUNK,
        context_lens=ints([request.cached for request in requests]),
        page_tables=ints([request.pages + [-1] * (PAGES - len(request.pages)) for request in requests]),
        slot_mapping=ints(slots),
        need_kv_cache_store=True,
        is_block_causal=True,
        is_prefix_full=False,
        block_size=BLOCK,
    )


def error(out: torch.Tensor, sequence: list[torch.Tensor]) -> float:
    """The relative distance from dense block-causal attention over the request's whole sequence."""
    q, k, v = torch.cat(sequence).float().transpose(0, 1).split(QKV)
    blocks = torch.arange(q.shape[1], device=q.device) // BLOCK
    dense = F.scaled_dot_product_attention(q, k, v, blocks <= blocks[:, None], enable_gqa=True)
    wanted = dense.transpose(0, 1).flatten(1)[-len(out) :]
    return float((out - wanted).norm() / wanted.norm())


def main(device: str) -> float:
    torch.manual_seed(0)
    layer = jitattn.nn.Attention(HEADS, HEAD_DIM, HEAD_DIM**-0.5, KV_HEADS)
    cache = torch.empty(2, PAGES, PAGE, KV_HEADS, HEAD_DIM, dtype=torch.bfloat16, device=device)
    layer.k_cache, layer.v_cache = cache
    requests, free_pages, errors = [Request(prompt=24), Request(prompt=80)], list(range(PAGES)), []

    while requests:
        print(
            ", ".join(f"{'decode' if r.decoding else 'prefill'} {r.tokens} at {r.cached}" for r in requests)
        )
        counts = [request.tokens for request in requests]
        qkv = torch.randn(sum(counts), sum(QKV), HEAD_DIM, dtype=torch.bfloat16, device=device)
        with jitattn.nn.use_metadata(plan(requests, free_pages, device)):
            out = layer(*qkv.split(QKV, dim=1))

        for request, new, rows in zip(requests, qkv.split(counts), out.split(counts), strict=True):
            errors.append(error(rows, [*request.history, new]))
            if request.stores:
                request.history.append(new)
                request.cached, request.passes = request.cached + len(new), 0
            else:
                request.passes += 1
        requests = [request for request in requests if request.cached < request.prompt + BLOCKS * BLOCK]

    worst = float(torch.tensor(errors).max())
    print(f"largest relative error against dense attention: {worst:.4f}")
    return worst


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
