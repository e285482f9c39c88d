import math
import random

import pytest
import torch

import jitattn
from jitattn import mla

pytestmark = pytest.mark.operators("combine")

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def partials(splits, tokens, heads, head_dim, dtype, device):
    torch.manual_seed(0)
    out_partial = torch.randn(splits, tokens, heads, head_dim, device=device).to(dtype)
    return out_partial, 5 * torch.randn(splits, heads, tokens, device=device)


def check(result, out_partial, lse_partial):
    """Against a softmax in fp64, in which the splits that do not count are at -inf."""
    out, lse = result
    weights = lse_partial.double().softmax(0).nan_to_num()
    expected = torch.einsum("sht,sthd->thd", weights, out_partial.double().nan_to_num())
    rounding = torch.finfo(out.dtype).eps / 2
    torch.testing.assert_close(out.double(), expected, rtol=rounding + 1e-5, atol=1e-5)
    torch.testing.assert_close(lse, lse_partial.double().logsumexp(0).float(), rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("out_dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 8), (3, 5, 7, 24), (9, 300, 8, 128), (33, 2, 3, 1024), (256, 3, 2, 72)]
)
def test_empty_splits_hold_nan(device, poisoned, among_nans, shape, dtype, out_dtype):
    out_partial, lse_partial = partials(*shape, dtype, device)
    empty = torch.rand_like(lse_partial) < 0.3
    empty[:, 1:2, 1:2] = True
    lse_partial[empty] = -torch.inf
    out_partial[empty.mT] = torch.nan
    result = poisoned(
        jitattn.combine_splits, among_nans(out_partial), among_nans(lse_partial), out_dtype=out_dtype
    )
    assert result[0].dtype == out_dtype
    check(result, out_partial, lse_partial)


@pytest.mark.parametrize("shape", [(1, 2, 2, 8), (4, 300, 8, 128), (70, 3, 2, 512)])
def test_plus_infinity_marks_an_empty_split_too(device, poisoned, shape):
    out_partial, lse_partial = partials(*shape, torch.bfloat16, device)
    draw = torch.rand_like(lse_partial)
    draw[:, 1, 1] = 0  # a row with nothing else
    lse_partial[draw < 0.5] = -torch.inf
    out_partial[(draw < 0.5).mT] = torch.nan
    result = poisoned(jitattn.combine_splits, out_partial, lse_partial.masked_fill(draw < 0.3, torch.inf))
    check(result, out_partial, lse_partial)


def test_a_nan_lse_is_not_taken_for_an_empty_split(device):
    out_partial, lse_partial = partials(3, 2, 1, 16, torch.float32, device)
    lse_partial[1, 0, 0] = torch.nan
    out, lse = jitattn.combine_splits(out_partial, lse_partial)
    assert out[0].isnan().all() and lse[0, 0].isnan()
    check((out[1:], lse[:, 1:]), out_partial[:, 1:], lse_partial[..., 1:])


# Each attends from q [T, H, 576] to the first `count` of keys [256, 576], and gives the combine's layouts.


def ints(q, values):
    return torch.tensor(values, dtype=torch.int32, device=q.device)


def _decode(q, *cache, **options):
    out, lse = mla.flash_mla_with_kvcache(q[None], *cache, 512, *mla.get_mla_metadata(), **options)
    return out[0], lse[0]


def mla_decode(q, keys, count):
    return _decode(q, keys.view(4, 64, 1, 576), ints(q, [range(4)]), ints(q, [count]))


def mla_sparse_decode(q, keys, count):
    options = {"indices": ints(q, [[range(256)] * len(q)]), "topk_length": ints(q, [count])}
    return _decode(
        q, mla.quantize_k_cache(keys.view(4, 64, 1, 576)), None, None, is_fp8_kvcache=True, **options
    )


def mla_sparse_prefill(q, keys, count):
    indices, lengths = ints(q, [[range(256)]] * len(q)), ints(q, [count] * len(q))
    out, _, lse = mla.flash_mla_sparse_fwd(q, keys[:, None], indices, 576**-0.5, topk_length=lengths)
    return out, lse.T * math.log(2)


def paged_attention(q, keys, count):
    k, v = keys[None, :, None, :256].split(128, -1)
    lengths = {
        "cu_seqlens_q": ints(q, [0, len(q)]),
        "max_seqlen_q": len(q),
        "cache_seqlens": ints(q, [count]),
    }
    return jitattn.paged_attention(q[..., :128], k, v, return_lse=True, **lengths)


@pytest.mark.parametrize("attend", [mla_decode, mla_sparse_decode, mla_sparse_prefill, paged_attention])
def test_the_shards_of_every_operator_combine_into_the_whole(device, attend):
    torch.manual_seed(0)
    q, keys = (torch.randn(*shape, 576).to(device, torch.bfloat16) for shape in ((3, 8), (256,)))
    shards = [attend(q, keys.roll(-start, 0), count) for start, count in ((0, 70), (70, 0), (70, 130))]
    out, lse = jitattn.combine_splits(*map(torch.stack, zip(*shards, strict=True)))
    whole, whole_lse = attend(q, keys, 200)
    assert (out.float() - whole.float()).norm() <= torch.finfo(out.dtype).eps * whole.float().norm()
    torch.testing.assert_close(lse, whole_lse, rtol=1e-5, atol=1e-3)


def test_a_sink_is_applied_after_the_merge_as_the_manual_says(device):
    torch.manual_seed(0)
    q, kv = (torch.randn(*shape, 576).to(device, torch.bfloat16) for shape in ((3, 8), (256,)))
    sink, indices = torch.randn(8).to(device) + 6, ints(q, [[range(256)]] * 3)
    shards = [mla_sparse_prefill(q, kv.roll(-start, 0), 128) for start in (0, 128)]
    out, lse = jitattn.combine_splits(*map(torch.stack, zip(*shards, strict=True)))
    whole = mla.flash_mla_sparse_fwd(q, kv[:, None], indices, 576**-0.5, attn_sink=sink)[0].float()
    error = out * torch.sigmoid(lse.T - sink)[..., None] - whole
    assert error.norm() <= torch.finfo(out.dtype).eps * whole.norm()


@pytest.mark.parametrize("count", [-2, 0, 1, 17, 99])
@pytest.mark.parametrize("form", ["int", "one", "each"])
def test_splits_past_the_count_hold_nan(device, poisoned, form, count):
    out_partial, lse_partial = partials(40, 6, 3, 64, torch.float32, device)
    draw = random.Random(count)
    counts = [count] + [draw.randint(-1, 42) if form == "each" else count for _ in range(5)]
    counts = torch.tensor(counts, dtype=torch.int32, device=device).repeat_interleave(2)[::2]
    dead = (torch.arange(40, device=device)[:, None, None] >= counts).expand_as(lse_partial)
    out_partial[dead.mT] = torch.nan
    num_splits = {"int": count, "one": counts[:1], "each": counts}[form]
    result = poisoned(
        jitattn.combine_splits, out_partial, lse_partial.masked_fill(dead, torch.nan), num_splits
    )
    check(result, out_partial, lse_partial.masked_fill(dead, -torch.inf))


@pytest.mark.parametrize("offset", [-3e4, 3e4])
def test_large_lse(device, offset):
    out_partial, lse_partial = partials(12, 4, 2, 32, torch.float32, device)
    check(jitattn.combine_splits(out_partial, lse_partial + offset), out_partial, lse_partial + offset)


def test_writes_only_the_given_tensors(device):
    out_partial, lse_partial = partials(4, 5, 3, 16, torch.float32, device)
    room = torch.full((7, 3, 32), torch.nan, dtype=torch.bfloat16, device=device)
    out, lse = room[1:6, :, 8:24], torch.empty(5, 3, device=device).T
    result = jitattn.combine_splits(out_partial, lse_partial, out=out, lse=lse)
    assert result[0] is out and result[1] is lse
    check(result, out_partial, lse_partial)
    assert room.isfinite().sum() == out.numel()


def test_partials_with_a_strided_last_dimension(device):
    out_partial, lse_partial = partials(4, 5, 3, 32, torch.float16, device)
    check(jitattn.combine_splits(out_partial[..., ::2], lse_partial), out_partial[..., ::2], lse_partial)


def test_no_tokens(device):
    out, lse = jitattn.combine_splits(*partials(4, 0, 3, 16, torch.bfloat16, device))
    assert (out.shape, out.dtype, lse.shape) == ((0, 3, 16), torch.bfloat16, (3, 0))


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    out_partial = torch.randn(3, 8200, 128, 1024, dtype=torch.bfloat16, device="cuda")
    lse_partial = torch.randn(3, 128, 8200, device="cuda")
    out, lse = jitattn.combine_splits(out_partial, lse_partial)
    check((out[-2:], lse[:, -2:]), out_partial[:, -2:], lse_partial[..., -2:])


@pytest.mark.gpu
def test_graph_replays_follow_the_count(captured):
    out_partial, lse_partial = partials(8, 5, 3, 64, torch.float32, "cuda")
    count = torch.tensor([8], dtype=torch.int32, device="cuda")
    graph, result = captured(lambda: jitattn.combine_splits(out_partial, lse_partial, count))
    count.fill_(3)
    graph.replay()
    check(result, out_partial[:3], lse_partial[:3])


@pytest.mark.parametrize(
    ("name", "make", "kind"),
    [
        ("out_partial", lambda x: x[0], ValueError),
        ("out_partial", lambda x: x[..., :12], ValueError),
        ("out_partial", lambda x: x[:1].expand(257, -1, -1, -1), ValueError),
        ("out_partial", lambda x: x.double(), TypeError),
        ("out_partial", lambda x: x.requires_grad_(), RuntimeError),
        ("lse_partial", lambda x: x.mT, ValueError),
        ("lse_partial", lambda x: x.half(), TypeError),
        ("lse_partial", lambda x: x.to("meta"), ValueError),
        ("out", lambda x: x[1:], ValueError),
        ("out", lambda x: x.mT.contiguous().mT, ValueError),
        ("out", lambda x: x.int(), TypeError),
        ("lse", lambda x: x.T, ValueError),
        ("lse", lambda x: x.tolist(), TypeError),
        ("num_splits", lambda x: 2.0, TypeError),
        ("num_splits", lambda x: x.long(), TypeError),
        ("num_splits", lambda x: x[:2], ValueError),
        ("out_dtype", lambda x: torch.float16, TypeError),
    ],
)
def test_bad_arguments_are_named(device, name, make, kind):
    out_partial, lse_partial = partials(4, 5, 3, 16, torch.float32, device)
    good = {
        "out_partial": out_partial,
        "lse_partial": lse_partial,
        "num_splits": torch.ones(5, dtype=torch.int32, device=device),
        "out_dtype": None,
        "out": torch.empty_like(out_partial[0]),
        "lse": torch.empty_like(lse_partial[0]),
    }
    with pytest.raises(kind, match=rf"\b{name}\b"):
        jitattn.combine_splits(**{**good, name: make(good[name])})
