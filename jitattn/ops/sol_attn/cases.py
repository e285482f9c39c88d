"""Sol-Attn's cases. A score within rounding of its threshold may route either way, so its row is left out."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch

from jitattn.ops._shared.measures import DTYPES, Case, Measure, call_on, relative_l2
from jitattn.ops.sol_attn import reference
from jitattn.ops.sol_attn.api import sol_attn
from jitattn.ops.sol_attn.config import BLOCK

_TOLERANCES = {"16bit": 0.004, "int8": 0.025}
SETTLED = 0.02  # standard deviations from the threshold
_SINK = {"sink_start": 130, "sink_tokens": 100, "dense_sink_queries": True}
_SINK_BLOCKS = (2, 4, True)


def _check(dtype: str, shape: tuple[int, ...], options: dict[str, Any], device: str) -> Iterator[Measure]:
    (batch, tokens, heads, head_dim), precision = shape, options.get("precision", "16bit")
    q, k, v = torch.randn(3, *shape).to(DTYPES[dtype])
    if precision == "int8":  # an offset, large channels, and sharp rows in every other block
        k += 10
        for x in (k, v):
            x[..., 5::40] *= 20
        q[:, torch.arange(tokens) // BLOCK % 2 == 0] *= 0.2
        q *= 2
    out, density = (x.cpu() for x in call_on(device, sol_attn, q, k, v, return_density=True, **options))

    scale, exact_threshold = head_dim**-0.5, options.get("thresh_type") == "exact"
    sink = _SINK_BLOCKS if "sink_tokens" in options else (0, 0, False)
    forced = reference.forced_blocks(-(-tokens // BLOCK), *sink, q.device)
    for b, h in product(range(batch), range(heads)):
        margins = reference.margins(q[b, :, h], k[b, :, h], scale, 1.0, exact_threshold)
        fewest, most = ((margins > edge) | forced for edge in (SETTLED, -SETTLED))
        rows = (fewest == most).all(1).repeat_interleave(BLOCK)[:tokens]
        expected = reference.attend(q[b, :, h], k[b, :, h], v[b, :, h], fewest, scale)
        yield relative_l2("out", out[b, rows, h], expected[rows], _TOLERANCES[precision])
        possible = density[b, h].clamp(fewest.float().mean(), most.float().mean())
        yield Measure("density", (density[b, h] - possible).abs().item(), 1e-6)
    yield Measure("values not finite", (~out.isfinite()).sum().item(), 0)


def _cases() -> dict[str, Case]:
    kinds: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
        "T=37": ((2, 37, 3, 128), {}),
        "T=4,301": ((1, 4301, 1, 128), {}),  # more than one tile of block means
        "T=1,001 exact, sink": ((2, 1001, 3, 128), {"thresh_type": "exact", **_SINK}),
        "T=1,501 4 splits": ((1, 1501, 2, 128), {"kv_splits": 4}),
        "D=64 T=2,101": ((1, 2101, 2, 64), {}),
        "D=64 T=701 exact, 2 splits": ((2, 701, 1, 64), {"thresh_type": "exact", "kv_splits": 2}),
        "INT8 T=1,001 sink": ((2, 1001, 2, 128), {"precision": "int8", **_SINK}),
        "INT8 T=701 3 splits": ((1, 701, 2, 128), {"precision": "int8", "kv_splits": 3}),
    }
    return {
        f"{dtype} {name}": partial(_check, dtype, *kind)
        for dtype in ("bf16", "fp16")
        for name, kind in kinds.items()
    }


SUITES = {"sol_attn": _cases}
