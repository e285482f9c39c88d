"""Dense MLA decode, causal and over shuffled pages, beside FlashMLA with its plan made beforehand."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any

import torch

from jitattn import mla
from jitattn.core.keys import KernelKey
from jitattn.harness import peers
from jitattn.harness.measures import DTYPES, cosine, elementwise, finite, relative_l2
from jitattn.harness.problem import (
    MAX_TUNED_BYTES,
    TOLERANCE,
    Benchmark,
    Cases,
    Fit,
    Measure,
    Problem,
    Tunable,
    spread,
)
from jitattn.harness.problems.keys import RAGGED, Pages, ints
from jitattn.ops.mla import reference

HEAD_DIM, VALUE_DIM = 576, 512
SAMPLED = 8  # requests
CONTEXTS = (512, 4096, 32768)  # the mean lengths that `tune` times
_FP8_TOLERANCE = 0.06  # its probabilities have three bits of mantissa
LSE_LIMITS = (1e-6, 8.01 / 65536, 1e-7)

Limits = tuple[float, float, float] | float


def compare(name: str, result: torch.Tensor, expected: torch.Tensor, limits: Limits) -> Iterator[Measure]:
    """The limits of FlashMLA's own tests, which are atol, rtol and the cosine gap; or one for any inputs."""
    if isinstance(limits, tuple):
        yield elementwise(name, result, expected, *limits[:2])
        yield cosine(name, result, expected, limits[2])
    else:
        yield (
            relative_l2(name, result, expected, limits)
            if name == "out"
            else elementwise(name, result, expected, limits, 0)
        )


@dataclass(frozen=True)
class Dense:
    lengths: tuple[int, ...]
    tokens: int
    heads: int
    dtype: str = "bf16"
    page_size: int = 64
    strict: bool = False
    late: bool = False

    def entry(self) -> dict[str, Any]:
        sizes = {"batch": len(self.lengths), "tokens": self.tokens, "heads": self.heads}
        return {"op": "mla_decode", **sizes, "dtype": self.dtype, "page_size": self.page_size}

    def make(self, device: str) -> Problem:
        fp8, dtype, batch = self.dtype == "fp8", DTYPES[self.dtype], len(self.lengths)
        std = 0.1 if self.strict and not fp8 else 1  # as in FlashMLA's tests
        pages, lengths = Pages(self.lengths, self.page_size, device), ints(self.lengths, device)
        keys = pages.cache(1, HEAD_DIM, dtype=dtype, std=std, nan=self.strict, late=self.late)
        q = (std * torch.randn(batch, self.tokens, self.heads, HEAD_DIM, device=device)).to(dtype)
        descales = dict.fromkeys(("descale_q", "descale_k"), torch.ones(1, device=device)) if fp8 else {}
        rows, scale = spread(batch, SAMPLED), HEAD_DIM**-0.5
        expected = cache(
            lambda: reference.dense_decode(q[rows], keys, pages.table[rows], lengths[rows], scale, True)
        )

        def bind(module: Any) -> partial[Any]:
            plan = module.get_mla_metadata(lengths, self.tokens * self.heads, 1, is_fp8_kvcache=fp8)
            call = (q, keys, pages.table, lengths, VALUE_DIM, *plan)
            return partial(module.flash_mla_with_kvcache, *call, causal=True, **descales)

        def check(result: Any) -> Iterator[Measure]:
            (out, lse), (wanted, wanted_lse) = (x[rows] for x in result), expected()
            loose = _FP8_TOLERANCE if fp8 else TOLERANCE
            if self.strict and fp8:
                yield from (cosine("out", out, wanted, 1e-4), cosine("lse", lse, wanted_lse, 1e-5))
            else:
                yield from compare("out", out, wanted, (8e-4, 2.01 / 128, 5e-6) if self.strict else loose)
                yield from compare("lse", lse, wanted_lse, LSE_LIMITS if self.strict else loose)
            yield finite(result[0])

        flops = 2 * self.tokens * self.heads * sum(self.lengths) * (HEAD_DIM + VALUE_DIM)
        moved = sum(self.lengths) * HEAD_DIM * dtype.itemsize
        return Problem(bind(mla), check, flops, moved, partial(peers.peer, "FlashMLA", bind))


def _around(batch: int, mean: int, least: int) -> tuple[int, ...]:
    """As in FlashMLA's benchmark: normal, with a deviation of half the mean."""
    seeded = torch.Generator().manual_seed(0)
    lengths = torch.normal(mean, mean / 2 if batch > 4 else 0, (batch,), generator=seeded)
    return tuple(lengths.clamp(min=least).int().tolist())


def selftest() -> dict[str, Cases]:
    cases = {}
    for dtype in ("bf16", "fp16", "fp8"):
        for tokens, heads, size in ((1, 9, 16), (2, 12, 32), (1, 64, 128), (2, 126, 64)):
            name, lengths = f"{dtype} s_q={tokens} h_q={heads} page={size}", (1501, 0, tokens, 64, 333)
            cases[name] = Dense(lengths, tokens, heads, dtype, size, strict=True)
            if dtype != "fp16":
                cases[f"{name} late"] = Dense(lengths, tokens, heads, dtype, size, late=True)
        cases[f"{dtype} s_q=1 h_q=16 one long request"] = Dense(RAGGED, 1, 16, dtype, strict=True)
    return {"mla_decode": cases}


def bench(seed: int) -> dict[str, Benchmark]:
    sizes = [(128, 1, 16, 4096), (1, 1, 16, 32768), (1, 1, 128, 500), (4, 1, 128, 2048)]
    sizes += [(128, 1, 128, 4096), (128, 2, 128, 8192), (32, 1, 64, 8192)]
    cases = {
        f"b={batch} s_q={tokens} h_q={heads} L={mean} {dtype}": Dense(
            _around(batch, mean, tokens), tokens, heads, dtype
        )
        for dtype, (batch, tokens, heads, mean) in product(("bf16", "fp8"), sizes)
    }
    return {"mla_decode": Benchmark(cases, slice(0, None, len(sizes)), host=True)}


def _typical(fit: Fit) -> Iterator[dict[str, Any]]:
    for batch, tokens, heads in product((1, 4, 32, 128), (1, 2), (16, 64, 128)):
        yield {"batch": batch, "tokens": tokens, "heads": heads, "page_size": 64}


def _at(key: KernelKey, ranged: Collection[str]) -> Cases:
    most, size = max(1, MAX_TUNED_BYTES // (key.batch * HEAD_DIM * 2)), key["page_size"]
    return {
        f"b={key.batch} s_q={key.tokens} h_q={key.heads} page={size} L={mean}": Dense(
            _around(key.batch, mean, key.tokens), key.tokens, key.heads, key.dtype, size
        )
        for mean in [mean for mean in CONTEXTS if mean <= most] or [most]
    }


TUNE = {"mla_decode": Tunable(_typical, _at)}
