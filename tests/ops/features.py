"""Calls of paged and varlen attention with windows, sinks, soft caps and FP8 caches, and their check.

Cases are made on the CPU, where the oracle judges them, and all that a call must not read is NaN.
"""

import functools
import itertools
from typing import NamedTuple

import pytest
import support
import torch
from test_paged_attention import GARBAGE, MIXED, batch

import jitattn
from jitattn.harness.measures import DTYPES
from jitattn.ops.paged_attention import plan
from jitattn.ops.paged_attention.dispatcher import DISPATCHER
from jitattn.shapes import needs

SHAPES = support.ROOT / "tests/ops/feature_kernels.yaml"
FP8 = torch.float8_e4m3fn
HEADS = (8, 2)
# Query tokens and cached tokens of each request. With HEADS, decode has at most 16 rows for a KV head.
SIZES = {"decode": [(1, 300), (2, 129), (0, 40), (4, 0), (1, 64), (3, 901)], "prefill": MIXED}


class Kernel(NamedTuple):
    """What decides the kernels that a call needs."""

    dtype: str
    head_dim: int
    fp8: bool = False
    capped: bool = False
    value_dim: int = 0  # where it is not the head dimension

    def __str__(self):
        words = [self.dtype, self.head_dim, self.value_dim, "fp8" * self.fp8, "capped" * self.capped]
        return "-".join(str(word) for word in words if word)


def _listed(op):
    kernels = []
    for request, _ in needs.entries([SHAPES], "sm90"):
        for key, _ in needs.served_keys(request, "sm90") if request.operator.name == op else ():
            fp8, value_dim = key.fields.get("kv_dtype") == "fp8", 128 * (key["value_dim"] == 128)
            if not key["batch_invariant"] and not key["query_masks"]:
                kernels.append(Kernel(key.dtype, key["head_dim"], fp8, key["softcap"], value_dim))
    return list(dict.fromkeys(kernels))


PAGED_KERNELS = _listed("paged_attention")
VARLEN_KERNELS = [x for x in PAGED_KERNELS if not x.fp8 and not x.value_dim] + _listed("varlen_attention")
PLAIN, CAPPED = Kernel("bf16", 128), Kernel("bf16", 128, capped=True)
CODED, MLA = Kernel("bf16", 128, fp8=True), Kernel("bf16", 192, value_dim=128)


@functools.cache
def _prebuilt():
    return {artifact.variant for artifact in needs.needed_by_calls(SHAPES, "sm90")}


@pytest.fixture(autouse=True)
def only_listed_kernels(monkeypatch):
    """Fail, on the CPU too, a call whose kernels feature_kernels.yaml does not build."""
    check = DISPATCHER.check

    def checked(call):
        call = check(call)
        operator, values = plan.operator_of(call)
        if call.q.numel():
            key = jitattn.KernelKey(operator.name, "sm90", **dict(zip(operator.fields, values, strict=True)))
            assert set(operator.variants(key, operator.candidates(key)[0])) <= _prebuilt(), key
        return call

    monkeypatch.setattr(DISPATCHER, "check", checked)


def _with_scores(case, kernel, sinks):
    if kernel.capped:
        case.setdefault("softcap", 4.0)  # the scores have a deviation of 2, so this bends most of them
    if sinks:
        case["sinks"] = (3 + 2 * torch.randn(case["q"].shape[1])).to(sinks)
    return case


def _free_old_pages(case):
    """What lies before a request's window is NaN, and the table lists no page that lies there whole."""
    left, size = case.get("window_size", (-1, -1))[0], case["k_cache"].shape[1]
    rows = case.get("seqused_q", case["cu_seqlens_q"].diff()).tolist()
    for r, cached in enumerate(case["cache_seqlens"].tolist() if left >= 0 else ()):
        old = torch.arange(max(0, cached - left - (0 if "k_new" in case else rows[r])))
        pages = r if case["page_table"] is None else case["page_table"][r, old // size].long()
        case["k_cache"][pages, old % size] = case["v_cache"][pages, old % size] = torch.nan
        if case["page_table"] is not None:
            case["page_table"][r, : len(old) // size] = torch.tensor(GARBAGE)[old[: len(old) // size] % 4]


def paged(kernel, lengths, *, sinks=None, heads=HEADS, **options):
    """As `batch`. `sinks` is a dtype."""
    case = batch("cpu", lengths, heads=heads, head_dim=kernel.head_dim, dtype=DTYPES[kernel.dtype], **options)
    for name in ("v_cache", "v_new") if kernel.value_dim else ():
        if case.get(name) is not None:
            case[name] = case[name][..., : kernel.value_dim]
    if case["k_cache"] is not None:
        _free_old_pages(case)
    for name in "kv" if kernel.fp8 else "":
        case[f"{name}_cache"] = (40 * case[f"{name}_cache"].float()).to(FP8)
        case[f"{name}_descale"] = (0.5 + torch.rand(len(lengths), heads[1])) / 40
    return _with_scores(case, kernel, sinks)


def packed(kernel, lengths, *, sinks=None, heads=HEADS, spare_rows=0, **options):
    """`varlen_attention`'s arguments, for sequences of so many queries and keys."""
    torch.manual_seed(0)
    starts, key_starts = ([0, *itertools.accumulate(x[side] for x in lengths)] for side in (0, 1))
    q = 2 * torch.randn(starts[-1] + spare_rows, heads[0], kernel.head_dim)
    k, v = (
        torch.randn(key_starts[-1] + spare_rows, heads[1], columns)
        for columns in (kernel.head_dim, kernel.value_dim or kernel.head_dim)
    )
    q[starts[-1] :] = k[key_starts[-1] :] = v[key_starts[-1] :] = torch.nan
    left = options.get("window_size", (-1, -1))[0]
    for first, (queries, keys) in zip(key_starts, lengths if left >= 0 else (), strict=False):
        old = slice(first, first + max(0, keys - queries - left))
        k[old] = v[old] = torch.nan
    case = {name: x.to(DTYPES[kernel.dtype]) for name, x in zip("qkv", (q, k, v), strict=True)}
    for side, (name, bounds) in enumerate((("q", starts), ("k", key_starts))):
        case[f"cu_seqlens_{name}"] = torch.tensor(bounds, dtype=torch.int32)
        case[f"max_seqlen_{name}"] = max((x[side] for x in lengths), default=0)
    return _with_scores(case | options, kernel, sinks)


def on(device, case):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in case.items()}


def check(result, expected, case, roundings=1):
    """Each row to one unit in the last place, in relative L2. A row that should be 0 is exactly 0."""
    (out, lse), (wanted, wanted_lse) = ([x.cpu() for x in pair] for pair in (result, expected))
    assert (out.dtype, out.shape) == (case["q"].dtype, wanted.shape)
    facts, norms = torch.finfo(out.dtype), wanted.float().norm(dim=-1)
    # The hardware's tanh is good to 11 bits, and scores here stay below 10.
    slack = 2**-11 * min(case.get("softcap", 0), 10)
    # The errors of a row of few columns do not average out.
    limits = (roundings * facts.eps * (3 if out.shape[2] < 32 else 1) + slack) * norms
    limits += (norms > 0) * facts.smallest_normal * facts.eps * out.shape[2] ** 0.5
    error = (out.float() - wanted.float()).norm(dim=-1)
    wrong = ~(error <= limits)
    where = wrong.nonzero()[:4].tolist()
    assert not wrong.any(), f"{wrong.sum()} rows, first {where}: {error[wrong][:4]} over {limits[wrong][:4]}"
    torch.testing.assert_close(lse, wanted_lse, rtol=1e-5, atol=5e-4 * roundings + slack)


def from_flash_attention_3(function, **case):
    """The peer's result, or a skip where its build lacks the feature."""
    peer = pytest.importorskip("flash_attn_interface")
    try:
        return getattr(peer, function)(**case)[:2]
    except RuntimeError as error:
        if "not support" not in str(error):
            raise
        pytest.skip(str(error))
