"""Dense MLA decode beside FlashMLA: causal, over shuffled 64-token pages, planned beforehand."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from jitattn import mla
from jitattn.bench.peers import optional
from jitattn.bench.timing import Call, Result, beside, host_figures

_PEER = "sgl_kernel.flash_mla"
CASES = [  # requests, query tokens, heads, mean length
    (128, 1, 16, 4096),
    (1, 1, 16, 32768),
    (4, 1, 128, 2048),
    (128, 1, 128, 4096),
    (128, 2, 128, 8192),
    (32, 1, 64, 8192),
]


def prepare(batch: int, tokens: int, heads: int, length: int, fp8: bool) -> tuple[Callable[[Any], Any], int]:
    """A function that binds the case to a module with FlashMLA's interface, and the total length."""
    torch.manual_seed(0)
    lengths = torch.normal(length, length / 2 if batch > 4 else 0, (batch,)).clamp(min=tokens).int()
    width = -(-int(lengths.max()) // 64)
    table = torch.randperm(batch * width, device="cuda").int().view(batch, width)
    q, cache = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        for shape in ((batch, tokens, heads, 576), (batch * width, 64, 1, 576))
    )
    options = {}
    if fp8:
        q, cache = q.to(torch.float8_e4m3fn), cache.to(torch.float8_e4m3fn)
        options = dict.fromkeys(("descale_q", "descale_k"), torch.ones(1, device="cuda"))
    live = lengths.cuda()

    def bind(module: Any) -> Callable[[], Any]:
        plan = module.get_mla_metadata(live, tokens * heads, 1, is_fp8_kvcache=fp8)
        return partial(
            module.flash_mla_with_kvcache, q, cache, table, live, 512, *plan, causal=True, **options
        )

    return bind, int(lengths.sum())


def _peers(bind: Callable[[Any], Call]) -> dict[str, Call]:
    peer = optional(_PEER)
    return {"FlashMLA": bind(peer)} if peer else {}


def beside_flash_mla(bind: Callable[[Any], Call]) -> tuple[float, dict[str, float]]:
    return beside(bind(mla), _peers(bind), graph=True)


def _measure(batch: int, tokens: int, heads: int, length: int, fp8: bool) -> Result:
    bind, keys = prepare(batch, tokens, heads, length, fp8)
    ours, peers = beside_flash_mla(bind)
    figures = {
        "GB/s": keys * 576 * (1 if fp8 else 2) / ours / 1e3,
        "TFLOP/s": 2 * tokens * heads * keys * (576 + 512) / ours / 1e6,
        **host_figures(bind(mla), _peers(bind)),
    }
    case = f"b={batch} s_q={tokens} h_q={heads} L={length} {'fp8' if fp8 else 'bf16'}"
    return Result("mla_decode", case, ours, peers, figures)


def run(quick: bool) -> Iterator[Result]:
    for fp8 in (False, True):
        for case in CASES[:1] if quick else CASES:
            yield _measure(*case, fp8)
