"""The KV store into shuffled pages, beside a device-to-device copy of as many bytes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import jitattn
from jitattn.harness.measures import DTYPES
from jitattn.harness.problem import Benchmark, Call, Cases, Measure, Problem, Sizes
from jitattn.ops.store_kv_cache import reference

_PAGE_SIZE = 16


def _store(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    jitattn.store_kv_cache(k, v, k_cache, v_cache, *rest)
    return k_cache, v_cache


@dataclass(frozen=True)
class Tokens(Sizes):
    op = "store_kv_cache"
    tokens: int
    layout: str
    kv_dtype: str = "auto"
    heads: int = 8
    head_dim: int = 128
    dtype: str = "bf16"
    strict: bool = False  # slots are scattered and some lie outside; FP8 saturates, and has subnormals

    def make(self, device: str) -> Problem:
        pages, heads, dim = 4 * -(-self.tokens // _PAGE_SIZE), self.heads, self.head_dim
        shapes: list[tuple[int, ...]] = [(pages, _PAGE_SIZE, heads, dim)] * 2
        if self.layout == "distinct":
            shapes = [(pages, heads, dim // 8, _PAGE_SIZE, 8), (pages, heads, dim, _PAGE_SIZE)]
        fp8 = self.kv_dtype == "fp8"
        draw = partial(torch.randn, dtype=DTYPES[self.dtype], device=device)
        new, caches = draw(2, self.tokens, heads, dim), [draw(shape) for shape in shapes]
        caches = [x.to(DTYPES["fp8"]) if fp8 else x for x in caches]
        slots = torch.arange(pages * _PAGE_SIZE).view(pages, -1)[torch.randperm(pages)].flatten()
        scales: Any = (0.5 + torch.rand(2, heads, device=device)).unbind()
        if self.strict:
            slots = torch.randperm(len(slots) + 60) - 30
            scales = torch.tensor([0.003, 70.0], device=device), 0.3
        index_dtype = torch.int32 if dim == 128 else torch.int64
        rest = (slots[: self.tokens].to(device, index_dtype), *(scales if fp8 else ()))
        wanted, moved = [x.clone() for x in caches], new.numel() * (3 if fp8 else 4)

        def check(result: Any) -> Iterator[Measure]:
            reference.store_kv_cache(new[0], new[1], wanted[0], wanted[1], *rest)
            for x, y in zip(result, wanted, strict=True):
                yield Measure("values that differ", (x.to(device).float() != y.float()).sum().item(), 0)

        def copy() -> dict[str, Call]:
            source = new.flatten()[: moved // 4]
            return {"copy": partial(torch.empty_like(source).copy_, source)}

        return Problem(partial(_store, *new, *caches, *rest), check, bytes=moved, peers=copy)


def _name(layout: str, kv_dtype: str) -> str:
    return layout if kv_dtype == "auto" else f"{layout} into {kv_dtype}"


def selftest() -> dict[str, Cases]:
    kinds = product(product(("unified", "distinct"), ("auto", "fp8")), (128, 72), ("bf16", "fp16"))
    cases = {f"{dtype} D={dim} {_name(*x)}": Tokens(77, *x, 2, dim, dtype, True) for x, dim, dtype in kinds}
    return {"store_kv_cache": cases}


def bench(seed: int) -> dict[str, Benchmark]:
    sizes = [(16384, "unified", "auto"), (16384, "distinct", "auto"), (64, "unified", "auto")]
    cases = {f"T={x[0]} {_name(*x[1:])}": Tokens(*x) for x in [*sizes, (16384, "unified", "fp8")]}
    return {"store_kv_cache": Benchmark(cases, host=True)}
