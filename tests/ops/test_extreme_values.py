"""Finite inputs with huge scores stay finite and right, and e4m3's NaN code shows where it is selected."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F

import jitattn
from jitattn import mla

FP8 = torch.float8_e4m3fn
KEYS, HEADS = 1100, 16
MAGNITUDES = [1e9, 1e12, 1e20, 1e30]
huge = pytest.mark.parametrize("magnitude", MAGNITUDES)
kinds = pytest.mark.parametrize("kind", ["either sign", "all negative", "late"])


def problem(kind, magnitude, rows, head_dim, dtype):
    """q [rows, d], keys and values [KEYS, d], and the scale.

    Small integers make each dot product exact in every format, so all agree on which key wins. bf16 carries
    the magnitude in q. The narrower types cannot, and take it in the scale.
    """
    torch.manual_seed(0)
    q, k, v = (torch.randint(-2, 3, (n, head_dim)).float() for n in (rows, KEYS, KEYS))
    carried = slice(None)
    if kind == "all negative":
        q, k = -q.abs(), k.abs()
    elif kind == "late":  # for the rows where q ends in a positive number; the others keep small scores
        carried, k[:, -1] = slice(-1, None), 0
        k[[KEYS - 300, KEYS - 70, KEYS - 2], -1] = torch.tensor([1.0, 4, 2])
        q[:, :-1] *= dtype == torch.bfloat16
    if dtype == torch.bfloat16:
        q[:, carried] *= magnitude
    return (
        q.to(dtype),
        k.to(dtype),
        v.to(dtype),
        head_dim**-0.5 * (1 if dtype == torch.bfloat16 else magnitude),
    )


def check(out, lse, q, k, v, scale):
    """out [..., rows, dv] and lse [..., rows]. Where huge scores tie, an LSE has no bits to count them."""
    q, k, v = q.double(), k.double(), v.double()
    scores = scale * q @ k.T
    best, second = scores.topk(2).values.T
    settled = (best.abs() < 1e3) | (best - second > 1e-5 * best.abs())
    assert settled.float().mean() >= 0.6 and scores.abs().max() > 1e7
    assert out.isfinite().all()
    expected = F.scaled_dot_product_attention(q[None], k[None], v[None], scale=scale)[0]
    error = (out.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error[..., settled].max() <= 2 * torch.finfo(out.dtype).eps
    if lse is not None:
        wanted = scores.logsumexp(-1).expand(lse.shape)
        torch.testing.assert_close(lse.cpu().double(), wanted, rtol=1e-5, atol=1e-3)


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def in_pages(keys, device):
    """[pages, 64, 1, d]"""
    padded = F.pad(keys.float(), (0, 0, 0, -len(keys) % 64))
    return padded.to(device, keys.dtype).view(-1, 64, 1, keys.shape[1])


def requests(split, device):
    """MLA splits one request over the whole GPU, and leaves most of very many requests whole."""
    return 1 if split else 2 if device == "cpu" else 1200


def decode(q, cache, table=None, lengths=None, **options):
    return mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *mla.get_mla_metadata(), **options)


def dense_decode(q, cache, batch, length, **options):
    table, one = ints(q.device, [range(len(cache))] * batch), torch.ones(1, device=q.device)
    lengths = ints(q.device, [length] * batch)
    return decode(q.expand(batch, 1, -1, -1), cache, table, lengths, descale_q=one, descale_k=one, **options)


@huge
@kinds
@pytest.mark.parametrize(("dtype", "splits"), [(torch.bfloat16, 1), (torch.bfloat16, 3), (torch.float16, 1)])
@pytest.mark.operators("sol_attn")
def test_sol_attn_with_every_block_exact(device, kind, magnitude, dtype, splits):
    *qkv, scale = problem(kind, magnitude, KEYS, 128, dtype)
    q, k, v = (x.to(device)[None, :, None] for x in qkv)
    out = jitattn.sol_attn(q, k, v, scale=scale, sink_tokens=KEYS, kv_splits=splits)
    check(out[0, :, 0], None, *qkv, scale)


@huge
@pytest.mark.parametrize("thresh_type", ["diag", "exact"])
@pytest.mark.operators("sol_attn")
def test_sol_attn_routes_huge_scores_as_it_does_small_ones(device, magnitude, thresh_type):
    """The threshold is in standard deviations, so a power of two in q changes no decision."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, KEYS, 2, 128).to(device, torch.bfloat16)
    (_, wanted), (out, density) = (
        jitattn.sol_attn(q * 2.0**power, k, v, thresh_type=thresh_type, return_density=True)
        for power in (10, round(math.log2(magnitude)))
    )
    assert out.isfinite().all() and out.abs().max() <= v.abs().max()
    torch.testing.assert_close(density, wanted, rtol=0, atol=0.01)


@pytest.mark.parametrize("power", [83, -83])
@pytest.mark.parametrize("tokens", [700, 2200])
@pytest.mark.parametrize("thresh_type", ["diag", "exact"])
@pytest.mark.operators("sol_attn")
def test_sol_attn_of_keys_whose_squares_leave_fp32(device, power, tokens, thresh_type):
    """The queries make up for the keys' size, so the scores are the same."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, tokens, 1, 128).to(device, torch.bfloat16)
    out = jitattn.sol_attn(q * 2.0**-power, k * 2.0**power, v, thresh_type=thresh_type)
    assert torch.equal(out, jitattn.sol_attn(q, k, v, thresh_type=thresh_type))


@huge
@kinds
@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "head_dim"), [(torch.bfloat16, 128), (torch.bfloat16, 256), (torch.float16, 64)]
)
@pytest.mark.operators("paged_attention")
def test_paged_attention(device, kind, magnitude, dtype, head_dim, num_splits):
    q, k, v, scale = problem(kind, magnitude, 150, head_dim, dtype)
    k_cache, v_cache = in_pages(k, device), in_pages(v, device)
    out, lse = jitattn.paged_attention(
        q.to(device)[:, None],
        k_cache,
        v_cache,
        cu_seqlens_q=ints(device, [0, len(q)]),
        max_seqlen_q=len(q),
        cache_seqlens=ints(device, [KEYS]),
        page_table=ints(device, [range(len(k_cache))]),
        softmax_scale=scale,
        num_splits=num_splits,
        return_lse=True,
    )
    check(out[:, 0], lse[0], q, k, v, scale)


@huge
@kinds
@pytest.mark.parametrize(
    ("dtype", "heads", "split"),
    [
        *product([torch.bfloat16, torch.float16, FP8], [HEADS], [False, True]),
        (FP8, 80, True),
        (torch.bfloat16, 80, False),
    ],
)
@pytest.mark.operators("mla_decode")
def test_mla_dense_decode(device, kind, magnitude, dtype, heads, split):
    q, k, _, scale = problem(kind, magnitude, heads, 576, dtype)
    out, lse = dense_decode(
        q.to(device), in_pages(k, device), requests(split, device), KEYS, softmax_scale=scale
    )
    check(out[::50, 0], lse[::50, :, 0], q, k, k[:, :512], scale)


@huge
@kinds
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("head_dim", [576, 512])
@pytest.mark.operators("mla_sparse_decode")
def test_mla_sparse_decode(device, kind, magnitude, head_dim, split):
    q, k, _, scale = problem(kind, magnitude, HEADS, head_dim, torch.bfloat16)
    batch, cache = requests(split, device), mla.quantize_k_cache(in_pages(k, device))
    options = {"indices": ints(device, range(KEYS)).repeat(batch, 1, 1), "softmax_scale": scale}
    out, lse = decode(q.to(device).expand(batch, 1, -1, -1), cache, is_fp8_kvcache=True, **options)
    check(out[::50, 0], lse[::50, :, 0], q, k, k[:, :512], scale)


@huge
@kinds
@pytest.mark.parametrize("head_dim", [576, 512])
@pytest.mark.operators("mla_sparse_prefill")
def test_mla_sparse_prefill(device, kind, magnitude, head_dim):
    q, k, _, scale = problem(kind, magnitude, HEADS, head_dim, torch.bfloat16)
    indices = ints(device, [[range(KEYS)]])
    out, top, lse = mla.flash_mla_sparse_fwd(q.to(device)[None], k.to(device)[:, None], indices, scale)
    check(out, lse * math.log(2), q, k, k[:, :512], scale)
    wanted = (scale * q.double() @ k.double().T).amax(-1)
    torch.testing.assert_close(top[0].cpu().double() * math.log(2), wanted, rtol=1e-5, atol=1e-3)


def at_the_limit(rows, head_dim, device):
    """fp16 q and keys with sharp scores, and a row of values of the largest magnitude, for every key."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(n, head_dim).to(device, torch.float16) for n in (rows, KEYS, 1))
    return q * 8, k, v.sign() * 65504


def check_is(out, value):
    torch.testing.assert_close(out, value.expand_as(out), rtol=1e-3, atol=0)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("precision", ["16bit", "int8"])
@pytest.mark.operators("sol_attn")
def test_sol_attn_of_the_largest_fp16_values_is_finite(device, precision, splits):
    q, k, value = at_the_limit(KEYS, 128, device)
    qkv = [x[None, :, None] for x in (q, k, value.repeat(KEYS, 1))]
    check_is(jitattn.sol_attn(*qkv, precision=precision, kv_splits=splits), value)
    qkv[2][0, 700, 0, 5] = torch.inf
    assert not jitattn.sol_attn(*qkv, precision=precision, kv_splits=splits)[..., 5].isfinite().any()


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.operators("paged_attention")
def test_paged_attention_of_the_largest_fp16_values_is_finite(device, num_splits):
    q, k, value = at_the_limit(600, 64, device)
    k_cache = in_pages(k, device)
    out = jitattn.paged_attention(
        q[:, None],
        k_cache,
        value.expand_as(k_cache).contiguous(),
        cu_seqlens_q=ints(device, [0, len(q)]),
        max_seqlen_q=len(q),
        cache_seqlens=ints(device, [KEYS]),
        page_table=ints(device, [range(len(k_cache))]),
        num_splits=num_splits,
    )
    check_is(out, value)


@pytest.mark.parametrize("copies", [1, 300], ids=["split", "whole"])
@pytest.mark.operators("mla_decode")
def test_mla_of_the_largest_fp16_values_is_finite(device, copies):
    q, k, value = at_the_limit(16, 64, device)
    k, value = k[:640], value.repeat(1, 8)
    copies = min(copies, 2) if device == "cpu" else copies
    cache = torch.cat([value.expand(len(k), -1), k], 1).view(-1, 64, 1, 576)
    q = torch.nn.functional.pad(q, (512, 0)).repeat(copies, 1, 1, 1)
    where = ints(device, [range(len(cache))] * copies), ints(device, [len(k)] * copies)
    out, _ = mla.flash_mla_with_kvcache(q, cache, *where, 512, *mla.get_mla_metadata(), softmax_scale=0.125)
    check_is(out, value)


def check_nan_shows(results, clean):
    """The first request selects the bad token, and the second does not."""
    for result, expected in zip(results, clean, strict=True):
        assert result[0].isnan().all()
        assert expected.isfinite().all() and torch.equal(result[1], expected[1])


nan_codes = pytest.mark.parametrize("code", [0x7F, 0xFF])
lengths = pytest.mark.parametrize("length", [40, 1000])


@nan_codes
@lengths
@pytest.mark.parametrize("column", [0, 301, 575])
@pytest.mark.operators("mla_decode")
def test_the_nan_code_in_a_dense_cache(device, code, length, column):
    torch.manual_seed(0)
    q, cache = torch.randn(2, 1, HEADS, 576).to(device, FP8), torch.randn(16, 64, 1, 576).to(device, FP8)
    one = torch.ones(1, device=device)
    where = ints(device, [range(16)] * 2), ints(device, [length, length - 3])
    clean = decode(q, cache, *where, descale_q=one, descale_k=one)
    cache.view(torch.uint8).view(-1, 576)[length - 3, column] = code
    check_nan_shows(decode(q, cache, *where, descale_q=one, descale_k=one), clean)


@nan_codes
@lengths
@pytest.mark.parametrize("column", [0, 301, 447])
@pytest.mark.parametrize("head_dim", [576, 512])
@pytest.mark.operators("mla_sparse_decode")
def test_the_nan_code_in_a_sparse_cache(device, code, length, column, head_dim):
    """The bad token is the cache's first, where a kernel may point the indices that it masks."""
    torch.manual_seed(0)
    q = torch.randn(2, 1, HEADS, head_dim).to(device, torch.bfloat16)
    cache = mla.quantize_k_cache(torch.randn(16, 64, 1, head_dim).to(device))
    indices = ints(device, range(1, length + 1)).repeat(2, 1, 1)
    indices[0, 0, -3], indices[1, 0, 5], indices[1, 0, -1] = 0, -1, 0
    options = {"indices": indices, "topk_length": ints(device, [length, length - 1]), "is_fp8_kvcache": True}
    clean = decode(q, cache, **options)
    cache.view(torch.uint8)[0, 0, 0, column] = code
    check_nan_shows(decode(q, cache, **options), clean)
