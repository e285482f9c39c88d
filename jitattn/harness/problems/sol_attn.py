"""Sol-Attn beside dense attention, and in INT8 beside 16 bits.

A score within rounding of its threshold may route either way, so its row is held to a looser limit.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import jitattn
from jitattn.harness import peers
from jitattn.harness.measures import DTYPES, TOLERANCE, Limits, finite, tensors
from jitattn.harness.problem import Benchmark, Call, Cases, Measure, Problem, Sizes, Tunable
from jitattn.harness.problems.keys import rising
from jitattn.ops.sol_attn import reference
from jitattn.ops.sol_attn.call import Layout
from jitattn.ops.sol_attn.config import BLOCK, HEAD_DIM

_SETTLED = 0.02  # standard deviations from the threshold
_STRICT_TOLERANCE, _INT8_TOLERANCE, _REROUTED_TOLERANCE = 0.004, 0.025, 0.2
_SINK = {"sink_start": 130, "sink_tokens": 100, "dense_sink_queries": True}
_SMOOTH = 0.7


def inputs(
    batch: int, tokens: int, heads: int, smooth: float, seed: int, device: str, head_dim: int = HEAD_DIM
) -> list[Tensor]:
    """Random bf16 q, k and v. `smooth` adds a slowly varying field to q and k, so that routes correlate."""
    generator = torch.Generator(device).manual_seed(seed)
    draw = partial(torch.randn, generator=generator, device=device)
    q, k, v = (draw(batch, tokens, heads, head_dim) for _ in range(3))
    if smooth:
        knots = draw(batch, heads * head_dim, tokens // 512 + 2)
        drift = smooth * F.interpolate(knots, size=tokens, mode="linear").mT.reshape(q.shape)
        q, k = q + drift, k + drift
    return [x.bfloat16().contiguous() for x in (q, k, v)]


@dataclass(frozen=True)
class Video(Sizes):
    op = "sol_attn"
    batch: int
    tokens: int
    heads: int
    head_dim: int = HEAD_DIM
    dtype: str = "bf16"
    precision: str = "16bit"
    thresh_type: str = "diag"
    splits: int | str = 1
    sink: bool = False
    smooth: float = 0
    sharpness: int = 1  # a factor of q
    distinct_heads: int = 0  # where the others repeat them, so that the inputs' fp32 originals stay small
    strict: bool = False
    late: bool = False
    group: int = 1  # query heads that share a KV head
    earlier: int = 0  # keys that have no query
    calibrated: bool = False  # a tau for each head, and an order at random

    def make(self, device: str) -> Problem:
        int8 = self.precision == "int8" and self.head_dim == HEAD_DIM
        distinct = self.distinct_heads or self.heads
        keys = self.earlier + self.tokens
        drawn = inputs(self.batch, keys, distinct, self.smooth, 0, device, self.head_dim)
        heads = torch.arange(self.heads, device=device) % distinct
        q, k, v = (x.to(DTYPES[self.dtype]).index_select(2, heads) for x in drawn)
        q *= self.sharpness
        if self.late:
            k *= rising(keys, device)[:, None, None]
        if self.strict and int8:  # offsets, large channels, and in every fourth block rows too sharp to round
            q, k = q + 1, k + 10
            for x, gain in ((q, 1 / 20), (k, 20), (v, 20)):
                x[..., 5::40] *= gain
            # An order at random would take those rows to every block.
            q[:, torch.arange(keys) // BLOCK % 4 == 0] *= 1 if self.calibrated else 4
        q, k, v = q[:, self.earlier :], k[:, :, :: self.group], v[:, :, :: self.group]
        options: dict[str, Any] = {"thresh_type": self.thresh_type, "kv_splits": self.splits}
        options |= {
            "precision": self.precision,
            "return_density": self.strict,
            **(_SINK if self.sink else {}),
        }
        taus, order = (
            torch.ones(self.heads),
            torch.arange(keys, device=device).expand(self.batch, k.shape[2], -1),
        )
        if self.calibrated:
            ranks = torch.rand(order.shape, generator=torch.Generator().manual_seed(0)).to(device)
            taus, order = torch.linspace(0.5, 2, self.heads), (ranks + (order >= self.earlier)).argsort()
            options |= {"tau": taus.to(device), "order": order.int()}
        call = partial(jitattn.sol_attn, q, k, v, **options)
        limit = _INT8_TOLERANCE if int8 else _STRICT_TOLERANCE if self.strict else TOLERANCE

        @cache
        def expected(b: int, h: int) -> tuple[Tensor, Tensor, Tensor, float, float]:
            """The head's rows in their order, and then its answer."""
            places = order[b, h // self.group]
            rows, shared = places[self.earlier :] - self.earlier, (b, places, h // self.group)
            return rows, *self._answer(q[b, rows, h], k[shared], v[shared], taus[h].item())

        def check(result: Any) -> Iterator[Measure]:
            out, *densities = tensors(result)
            for b, h in product(range(self.batch), range(self.heads)) if self.strict else [(-1, -1)]:
                rows, wanted, settled, fewest, most = expected(b, h)
                yield from Limits(l2=limit).measure("out", out[b, rows[settled], h], wanted[settled])
                yield from Limits(l2=_REROUTED_TOLERANCE).measure("whole head", out[b, rows, h], wanted)
                for density in (x[b, h].item() for x in densities):
                    yield Measure("density", max(fewest - density, density - most, 0), 1e-6)
            yield finite(out)

        def theirs() -> dict[str, Call]:
            if int8:
                return {"16 bits": partial(call, precision="16bit")}
            names = ["cuDNN dense", *["FlashAttention-2 dense"] * peers.served_by_mma_sync()]
            return {name: each for wanted in names for name, each in peers.sdpa(wanted, q, k, v).items()}

        return Problem(call, check, peers=theirs, figures=partial(self._figures, call))

    def _answer(self, q: Tensor, k: Tensor, v: Tensor, tau: float) -> tuple[Tensor, Tensor, float, float]:
        """One head's output, its rows whose route is beyond doubt, and the bounds of its density."""
        scale = self.head_dim**-0.5
        margins = reference.margins(q, k, scale, tau, self.thresh_type == "exact")
        layout = Layout.of(len(q), len(k), **(_SINK if self.sink else {}))  # type: ignore[arg-type]
        forced = reference.forced_blocks(layout, q.device)
        # A long row nearly always has some score near its threshold, so the clearest one counts as settled.
        clearance = margins.abs().masked_fill(forced, _SETTLED).amin(1).clamp(max=_SETTLED)
        settled = (clearance == clearance.max()).repeat_interleave(BLOCK)[: self.tokens]
        fewest, most = (((margins > edge) | forced).float().mean().item() for edge in (_SETTLED, -_SETTLED))
        return reference.attend(q, k, v, (margins > 0) | forced, scale), settled, fewest, most

    def _figures(self, call: partial[Any], microseconds: float) -> dict[str, float]:
        q = call.args[0]
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        density = call(return_density=True)[1].mean().item()
        extra = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - q.nbytes
        useful = (density + 1 / BLOCK) * 4 * self.tokens * q.numel() / microseconds / 1e6
        figures = {"density": density, "useful TFLOP/s": useful, "extra memory %": 100 * extra / 3 / q.nbytes}
        if self.precision == "int8":
            out, expected = (x[:, :, 0].float() for x in (call(), call(precision="16bit")))
            figures["error %"] = 100 * ((out - expected).norm() / expected.norm()).item()
        return figures


def selftest() -> dict[str, Cases]:
    kinds = {
        "T=37": Video(2, 37, 3),
        "T=4,301": Video(1, 4301, 1),  # more than one tile of block means
        "T=1,001 exact, sink": Video(2, 1001, 3, thresh_type="exact", sink=True),
        "T=1,501 4 splits": Video(1, 1501, 2, splits=4),
        "T=1,501 late": Video(1, 1501, 2, late=True),
        "D=64 T=2,101": Video(1, 2101, 2, 64),
        "D=64 T=8,201": Video(1, 8201, 1, 64),  # on Hopper, another kernel
        "D=64 T=8,201 2 splits": Video(1, 8201, 1, 64, splits=2),
        "D=64 T=701 exact, 2 splits, late": Video(2, 701, 1, 64, thresh_type="exact", splits=2, late=True),
        "INT8 T=1,001 sink": Video(2, 1001, 2, precision="int8", sink=True),
        "INT8 T=701 3 splits": Video(1, 701, 2, precision="int8", splits=3),
        "T=301 of 2,200 keys, grouped, calibrated": Video(2, 301, 4, group=2, earlier=1899, calibrated=True),
        "INT8 T=501 of 578 keys, grouped, calibrated": Video(
            1, 501, 2, precision="int8", group=2, earlier=77, calibrated=True
        ),
    }
    pairs = product(("bf16", "fp16"), kinds)
    return {"sol_attn": {f"{x} {name}": replace(kinds[name], dtype=x, strict=True) for x, name in pairs}}


def bench(seed: int) -> dict[str, Benchmark]:
    sizes = product([(8192, 56), (32760, 12), (75600, 40), (1000, 12)], (0, _SMOOTH))
    usual = {f"T={n} H={heads} smooth={x}": Video(1, n, heads, smooth=x) for (n, heads), x in sizes}
    int8 = {name: replace(x, precision="int8") for name, x in usual.items()}
    int8["T=32760 H=12 smooth=0.7 sharp"] = replace(int8["T=32760 H=12 smooth=0.7"], sharpness=4)
    narrow = {name: replace(x, head_dim=64) for name, x in usual.items()}
    lists = {"sol_attn": usual, "sol_attn_int8": int8, "sol_attn_64": narrow}
    return {name: Benchmark(cases, slice(4), graph=False) for name, cases in lists.items()}


def _at(key: jitattn.KernelKey, ranged: Collection[str]) -> Cases:
    sizes = Video(**key.fields, smooth=_SMOOTH, distinct_heads=min(key.heads, 4))
    splits: list[int | str] = [1, "auto"] if key.splits == 1 and "splits" in ranged else [key.splits]
    name = f"B={key.batch} T={key.tokens} H={key.heads} {key['thresh_type']}"
    return {f"{name} splits={each}": replace(sizes, splits=each) for each in splits}


_TYPICAL = [
    {"batch": 1, "tokens": tokens, "heads": heads, "splits": 1, "thresh_type": "diag"}
    for tokens, heads in [(1024, 12), (2048, 40), (4096, 12), (8192, 40), (32760, 12)]
]
TUNE = {"sol_attn": Tunable(_TYPICAL, _at)}
