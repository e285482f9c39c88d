"""The split combine, beside FlashAttention-3's."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch

import jitattn
from jitattn.harness import peers
from jitattn.harness.measures import DTYPES, Limits, against
from jitattn.harness.problem import Benchmark, Call, Cases, Problem, Sizes
from jitattn.ops.combine import reference


@dataclass(frozen=True)
class Splits(Sizes):
    op = "combine"
    splits: int
    tokens: int
    heads: int
    head_dim: int
    dtype: str = "fp32"
    out_dtype: str = "bf16"
    strict: bool = False  # some splits are empty, or past their token's count

    def make(self, device: str) -> Problem:
        shape = (self.splits, self.tokens, self.heads, self.head_dim)
        partials = torch.randn(shape, dtype=DTYPES[self.dtype], device=device)
        lses, counts = 3 * torch.randn(self.splits, self.heads, self.tokens, device=device), None
        if self.strict:
            lses[torch.rand_like(lses) < 0.2] = -torch.inf
            lses[torch.rand_like(lses) < 0.1] = torch.inf
            counts = torch.randint(0, self.splits + 1, (self.tokens,), dtype=torch.int32, device=device)
            dead = lses.isinf() | (torch.arange(self.splits, device=device)[:, None, None] >= counts)
            partials[dead.mT] = torch.nan
        out, lse = partials.new_full(shape[1:], torch.nan, dtype=DTYPES[self.out_dtype]), torch.nan * lses[0]
        answer = partial(reference.combine_splits, partials, lses, self.splits if counts is None else counts)
        rounded = Limits(1e-5, torch.finfo(out.dtype).eps / 2 + 1e-5)
        check = against(answer, slice(None), out=rounded, lse=Limits(1e-5, 1e-6))

        def bind(fa3: Any) -> Call:
            return partial(fa3.flash_attn_combine, partials[:, None], lses.mT[:, None], out[None], out.dtype)

        call = partial(jitattn.combine_splits, partials, lses, counts, out=out, lse=lse)
        moved = sum(x.nbytes for x in (partials, lses, out, lse))
        return Problem(call, check, bytes=moved, peers=partial(peers.peer, "FlashAttention-3", bind))


def selftest() -> dict[str, Cases]:
    floats, sizes = ("bf16", "fp16", "fp32"), ((3, 128), (37, 72), (200, 520))
    cases = {
        f"{dtype} to {out} S={splits} D={head_dim}": Splits(splits, 19, 3, head_dim, dtype, out, strict=True)
        for dtype, out, (splits, head_dim) in product(floats, floats, sizes)
    }
    return {"combine": cases}


def bench(seed: int) -> dict[str, Benchmark]:
    sizes = [(32, 64, 32, 128), (16, 128, 16, 256), (8, 4096, 32, 128)]
    return {"combine": Benchmark({"S={} T={} H={} D={}".format(*x): Splits(*x) for x in sizes}, host=True)}
