"""Content order, which must be a permutation of each span, and leave blocks as tight as the reference's."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor

import jitattn
from jitattn.harness.measures import DTYPES
from jitattn.harness.problem import Benchmark, Cases, Measure, Problem, Sizes
from jitattn.ops.sol_attn_order import reference
from jitattn.ops.sol_attn_order.call import Call
from jitattn.ops.sol_attn_order.config import BLOCK, HEAD_DIMS

_LOOSER = 0.08  # than the reference's blocks. Raster order's are several times as loose.


def inputs(
    batch: int, tokens: int, heads: int, group: int, head_dim: int, device: str
) -> tuple[Tensor, Tensor]:
    """q and k in fp32, with a few directions that matter, and an offset. Each head has its own."""
    decay = 0.6 ** torch.arange(head_dim, device=device)[:, None]
    q, k = (
        torch.einsum(
            "bthgi,bhij->bthgj",
            torch.randn(batch, tokens, heads, each, head_dim, device=device),
            torch.randn(batch, heads, head_dim, head_dim, device=device) * decay,
        ).flatten(2, 3)
        for each in (group, 1)
    )
    return q, k + 5


def looseness(q: Tensor, k: Tensor, order: Tensor) -> float:
    """For one KV head: the variance of scores within the whole blocks, over a sample of the queries."""
    queries = q.flatten(0, 1)[:: max(1, len(q) // 100) | 1].float()
    blocks = k[order[: len(k) // BLOCK * BLOCK]].float().unflatten(0, (-1, BLOCK))
    return (blocks @ queries.T).var(1).mean().item()


@dataclass(frozen=True)
class Keys(Sizes):
    op = "sol_attn_order"
    batch: int
    tokens: int
    heads: int
    head_dim: int = 128
    dtype: str = "bf16"
    group: int = 1
    earlier: int = 0  # keys that come before the queries'
    sink: tuple[int, int] = (0, 0)  # its start and its tokens
    strict: bool = False  # the first head takes raster order

    def make(self, device: str) -> Problem:
        drawn = inputs(self.batch, self.tokens, self.heads, self.group, self.head_dim, device)
        q, k = (x.to(DTYPES[self.dtype]) for x in (drawn[0][:, self.earlier :], drawn[1]))
        orders = ["raster" if self.strict else "content"] + ["content"] * (self.heads - 1)
        calibration = jitattn.Calibration([1] * q.shape[2], orders)
        start, count = self.sink
        call = partial(
            jitattn.sol_attn_order, q, k, calibration=calibration, sink_start=start, sink_tokens=count
        )

        def check(order: Tensor) -> Iterator[Measure]:
            asked, order = Call(q, k, calibration.on(device).content, count, start), order.to(device)
            (expected,), settled = reference.serve(asked), order.clone()
            for first, stop in asked.spans():
                settled[:, self.strict :, first:stop] = order[:, self.strict :, first:stop].sort().values
            misplaced = (settled != torch.arange(self.tokens, device=device)).sum().item()
            yield Measure("tokens lost or misplaced", misplaced, 0)
            if not misplaced:
                grouped = q.unflatten(2, (self.heads, -1))
                for b, h in product(range(self.batch), range(self.heads)):
                    ours, best = (looseness(grouped[b, :, h], k[b, :, h], x[b, h]) for x in (order, expected))
                    yield Measure("looseness over the reference's", max(ours / best - 1, 0), _LOOSER)

        return Problem(call, check, bytes=k.nbytes)


def selftest() -> dict[str, Cases]:
    cases = {}
    for dtype, head_dim in product(("bf16", "fp16"), HEAD_DIMS):
        sized = partial(Keys, head_dim=head_dim, dtype=dtype, strict=True)
        cases[f"{dtype} D={head_dim}"] = sized(2, 4133, 2)
        cases[f"{dtype} D={head_dim} three spans"] = sized(1, 9001, 3, group=2, earlier=1500, sink=(5000, 70))
    return {"sol_attn_order": cases}


def bench(seed: int) -> dict[str, Benchmark]:
    sizes = [(32768, 16, 64), (32760, 12, 128), (75600, 40, 128)]
    return {"sol_attn_order": Benchmark({"T={} H={} D={}".format(*x): Keys(1, *x) for x in sizes})}
