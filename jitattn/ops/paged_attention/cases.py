"""The cases of paged and varlen attention: every plain variant, and each feature at some width and dtype."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch

from jitattn.ops._shared.arguments import HALVES
from jitattn.ops._shared.measures import DTYPES, Case, Measure, call_on, elementwise, ints, relative_l2
from jitattn.ops.paged_attention import reference
from jitattn.ops.paged_attention.api import attend
from jitattn.ops.paged_attention.call import Call
from jitattn.ops.paged_attention.config import USUAL_HEAD_DIMS

_HEADS, _KV_HEADS = 6, 2
_TOLERANCE = {"bf16": 0.004, "fp16": 0.001}  # relative L2
_LSE_TOLERANCE = 5e-4
_CAP = 3.0
_TANH_ERROR = 2**-11  # relative, of the hardware's instruction

_KINDS = {"decode page=16": (False, 16), "prefill page=4": (True, 4), "prefill page=256": (True, 256)}
_PAGED_FEATURES = [
    ("bf16", 64, "window sinks"),
    ("bf16", 128, "layer-masks"),
    ("bf16", 40, ""),
    ("bf16", 96, "window"),
    ("fp16", 136, "sinks"),
    ("bf16", 512, ""),
    ("bf16", 128, "softcap"),
    ("bf16", 256, "softcap window"),
    ("fp16", 64, "softcap sinks"),
    ("bf16", 128, "fp8"),
    ("fp16", 64, "fp8 window sinks"),
    ("bf16", 72, "fp8"),
    ("fp16", 160, "fp8"),
    ("bf16", 256, "fp8 window"),
    ("bf16", 128, "fp8 softcap"),
    ("bf16", 256, "fp8 softcap"),
    ("fp16", 512, "fp8 softcap"),
]
_VARLEN_FEATURES = [  # with the dimensions of keys and of values
    ("bf16", 128, 128, ""),
    ("fp16", 64, 64, "window sinks"),
    ("bf16", 192, 128, ""),
    ("fp16", 192, 128, "softcap"),
]


def _judge(dtype: str, fields: dict[str, Any], features: list[str], device: str) -> Iterator[Measure]:
    fields |= {"causal": True, "return_lse": True, "max_seqlen_q": int(fields["cu_seqlens_q"].diff().max())}
    if "window" in features:
        fields["window_size"] = (200, 2)
    if "sinks" in features:
        fields["sinks"] = 4 + torch.randn(_HEADS)
    if "softcap" in features:
        fields["softcap"] = _CAP
    out, lse = call_on(device, lambda **moved: attend(Call(**moved)), **fields)
    expected, expected_lse = reference.attend(Call(**fields))
    slack = _TANH_ERROR * fields.get("softcap", 0)
    yield relative_l2("out", out, expected, _TOLERANCE[dtype] + slack)
    yield elementwise("lse", lse, expected_lse, _LSE_TOLERANCE + slack, 0)


def _paged(
    dtype: str, head_dim: int, features: list[str], prefill: bool, page_size: int, device: str
) -> Iterator[Measure]:
    """Decode splits its keys. Prefill is block-causal, with new keys, dead rows and a prefix."""
    cached = ints(1501, 0, 17, 256)
    starts = ints(0, 150, 221, 221, 230) if prefill else ints(0, 1, 2, 3, 4)
    tokens, pages = int(starts[-1]), -(-int(cached.max()) // page_size)
    table = torch.randperm(len(cached) * pages).int().view(-1, pages)
    caches = torch.full((2, table.numel(), page_size, _KV_HEADS, head_dim), torch.nan)
    for row, length in zip(table, cached.tolist(), strict=True):
        position = torch.arange(length)
        caches[:, row[position // page_size], position % page_size] = torch.randn(
            2, length, _KV_HEADS, head_dim
        )
    q = torch.randn(tokens, _HEADS, head_dim).to(DTYPES[dtype])
    fields: dict[str, Any] = {"q": q, "cu_seqlens_q": starts, "cache_seqlens": cached, "page_table": table}
    if "fp8" in features:
        fields["k_cache"], fields["v_cache"] = (32 * caches).to(DTYPES["fp8"])
        fields["k_descale"], fields["v_descale"] = (0.5 + torch.rand(2, len(cached), _KV_HEADS)) / 32
    else:
        fields["k_cache"], fields["v_cache"] = caches.to(q.dtype)
    fields["k_new"], fields["v_new"], fields["num_splits"] = None, None, 5
    if prefill:
        fields["k_new"], fields["v_new"] = torch.randn(2, tokens, _KV_HEADS, head_dim).to(q.dtype)
        fields |= {"seqused_q": ints(150, 66, 0, 9), "prefix_lens": ints(0, 40, 0, 0)}
        fields |= {"causal_block_size": 4, "num_splits": 1}
    if "layer-masks" in features:
        table[0, 1] = -1
        fields |= {
            "masks_pages": True,
            "hole_starts": ints(700, 0, 0, 250),
            "hole_stops": ints(733, 0, 0, 256),
        }
        fields |= {"token_causal": ints(1, 0, 0, 0), "padded_prefix_lens": ints(0, 50, 0, 0)}
    return _judge(dtype, fields, features, device)


def _varlen(dtype: str, head_dim: int, value_dim: int, features: list[str], device: str) -> Iterator[Measure]:
    """Sequences with more keys than queries, as many, fewer, and none."""
    starts, key_starts = ints(0, 150, 221, 230, 233), ints(0, 777, 848, 852, 852)
    q, k, v = (
        torch.randn(shape).to(DTYPES[dtype])
        for shape in ((233, _HEADS, head_dim), (852, _KV_HEADS, head_dim), (852, _KV_HEADS, value_dim))
    )
    fields = {"q": q, "k_cache": None, "v_cache": None, "k_new": k, "v_new": v, "cu_seqlens_q": starts}
    return _judge(
        dtype, {**fields, "varlen": True, "cu_seqlens_k": key_starts, "max_seqlen_k": 777}, features, device
    )


def _paged_cases() -> dict[str, Case]:
    plain = [(dtype, head_dim, "") for dtype, head_dim in product(HALVES, USUAL_HEAD_DIMS)]
    return {
        " ".join([dtype, f"D={head_dim}", *features.split(), kind]): partial(
            _paged, dtype, head_dim, features.split(), *_KINDS[kind]
        )
        for (dtype, head_dim, features), kind in product(plain + _PAGED_FEATURES, _KINDS)
    }


def _varlen_cases() -> dict[str, Case]:
    return {
        " ".join([dtype, f"D={head_dim}/{value_dim}", *features.split()]): partial(
            _varlen, dtype, head_dim, value_dim, features.split()
        )
        for dtype, head_dim, value_dim, features in _VARLEN_FEATURES
    }


SUITES = {"paged_attention": _paged_cases, "varlen_attention": _varlen_cases}
