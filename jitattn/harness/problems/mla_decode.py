"""Dense MLA decode, causal and over shuffled pages, beside FlashMLA with its plan made beforehand."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch

from jitattn import KernelKey, mla
from jitattn.harness import peers
from jitattn.harness.measures import DTYPES, TOLERANCE, Limits, against, spread
from jitattn.harness.problem import MAX_TUNED_BYTES, Benchmark, Cases, Problem, Sizes, Tunable
from jitattn.harness.problems.keys import RAGGED, Pages, ints
from jitattn.ops.mla import reference

HEAD_DIM, VALUE_DIM = 576, 512
SAMPLED = 8  # requests
CONTEXTS = (512, 4096, 32768)  # the mean lengths that `tune` times
STRICT_LSE = Limits(1e-6, 8.01 / 65536, 1e-7)
_LIMITS = {  # of the output and the LSE, by whether a case is strict, as FlashMLA's tests are, and in FP8
    (True, False): (Limits(8e-4, 2.01 / 128, 5e-6), STRICT_LSE),
    (True, True): (Limits(cosine=1e-4), Limits(cosine=1e-5)),
    (False, False): (Limits(l2=TOLERANCE), Limits(TOLERANCE)),
    (False, True): (Limits(l2=0.06), Limits(0.06)),  # its probabilities have three bits of mantissa
}


@dataclass(frozen=True)
class Dense(Sizes):
    op = "mla_decode"
    batch: int
    tokens: int
    heads: int
    lengths: tuple[int, ...] | int  # or their mean: as in FlashMLA's benchmark, they deviate by half of it
    dtype: str = "bf16"
    page_size: int = 64
    strict: bool = False
    late: bool = False
    batch_invariant: bool = False

    def make(self, device: str) -> Problem:
        fp8, dtype, counts = self.dtype == "fp8", DTYPES[self.dtype], self.lengths
        if isinstance(counts, int):
            drawn = torch.normal(counts, counts / 2 if self.batch > 4 else 0, (self.batch,))
            counts = tuple(drawn.clamp(min=self.tokens).int().tolist())
        std = 0.1 if self.strict and not fp8 else 1
        pages, lengths = Pages(counts, self.page_size, device), ints(counts, device)
        keys = pages.cache(1, HEAD_DIM, dtype=dtype, std=std, nan=self.strict, late=self.late)
        q = (std * torch.randn(self.batch, self.tokens, self.heads, HEAD_DIM, device=device)).to(dtype)
        descales = dict.fromkeys(("descale_q", "descale_k"), torch.ones(1, device=device)) if fp8 else {}

        def bind(module: Any) -> partial[Any]:
            plan = module.get_mla_metadata(lengths, self.tokens * self.heads, 1, is_fp8_kvcache=fp8)
            call = (q, keys, pages.table, lengths, VALUE_DIM, *plan)
            return partial(module.flash_mla_with_kvcache, *call, causal=True, **descales)

        rows, (out, lse) = spread(self.batch, SAMPLED), _LIMITS[self.strict, fp8]
        sample = (q[rows], keys, pages.table[rows], lengths[rows], HEAD_DIM**-0.5, True)
        check = against(lambda: reference.dense_decode(*sample), rows, out=out, lse=lse)
        flops = 2 * self.tokens * self.heads * sum(counts) * (HEAD_DIM + VALUE_DIM)
        moved = sum(counts) * HEAD_DIM * dtype.itemsize
        ours = partial(bind(mla), batch_invariant=self.batch_invariant)
        return Problem(ours, check, flops, moved, partial(peers.peer, "FlashMLA", bind))


def selftest() -> dict[str, Cases]:
    cases = {}
    for dtype in ("bf16", "fp16", "fp8"):
        for tokens, heads, size in ((1, 9, 16), (2, 12, 32), (1, 64, 128), (2, 126, 64)):
            name, lengths = f"{dtype} s_q={tokens} h_q={heads} page={size}", (1501, 0, tokens, 64, 333)
            cases[name] = Dense(5, tokens, heads, lengths, dtype, size, strict=True)
            cases[f"{name} late"] = Dense(5, tokens, heads, lengths, dtype, size, late=True)
        cases[f"{dtype} s_q=1 h_q=16 one long request"] = Dense(8, 1, 16, RAGGED, dtype, strict=True)
    cases["bf16 s_q=2 h_q=16 batch-invariant"] = Dense(5, 2, 16, lengths, strict=True, batch_invariant=True)
    return {"mla_decode": cases}


def bench(seed: int) -> dict[str, Benchmark]:
    sizes = [(128, 1, 16, 4096), (1, 1, 16, 32768), (1, 1, 128, 500), (4, 1, 128, 2048)]
    sizes += [(128, 1, 128, 4096), (128, 2, 128, 8192), (32, 1, 64, 8192)]
    calls = [(*each, dtype) for dtype in ("bf16", "fp8") for each in sizes]
    cases = {"b={} s_q={} h_q={} L={} {}".format(*call): Dense(*call) for call in calls}
    for each in (sizes[0], sizes[1], sizes[4], (16, 4, 16, 4096), (1, 256, 128, 4096)):
        name = "b={} s_q={} h_q={} L={} bf16".format(*each)
        cases |= {name: Dense(*each), f"{name}, batch-invariant": Dense(*each, batch_invariant=True)}
    return {"mla_decode": Benchmark(cases, slice(0, len(calls), len(sizes)), host=True)}


def _at(key: KernelKey, ranged: Collection[str]) -> Cases:
    most = max(1, MAX_TUNED_BYTES // (key.batch * HEAD_DIM * 2))
    name = "b={batch} s_q={tokens} h_q={heads} page={page_size}".format(**key.fields)
    means = [mean for mean in CONTEXTS if mean <= most] or [most]
    sizes = (key.batch, key.tokens, key.heads)
    return {f"{name} L={mean}": Dense(*sizes, mean, key.dtype, key["page_size"]) for mean in means}


_TYPICAL = [
    {"batch": batch, "tokens": tokens, "heads": heads, "page_size": 64}
    for batch, tokens, heads in product((1, 4, 32, 128), (1, 2), (16, 64, 128))
]
TUNE = {"mla_decode": Tunable(_TYPICAL, _at)}
