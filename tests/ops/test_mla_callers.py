"""The calls that DeepSeek's FlashMLA, vLLM and SGLang make, with their own argument forms."""

import math

import pytest
import torch
from test_launches import launches  # noqa: F401
from test_mla import DENSE, FP8, PREFILL, SPARSE, check, check_overall, judge, paged, pool, selection

from jitattn import flash_mla, mla

BOTH = pytest.mark.parametrize("module", [mla, flash_mla], ids=["mla", "flash_mla"])


def dense_call(device, dtype=torch.bfloat16):
    tensors = paged([5, 70], 1, 4, device, dtype=dtype)
    named = dict(zip(("q", "k_cache", "block_table", "cache_seqlens"), tensors, strict=True))
    return tensors, {**named, "head_dim_v": 512, "softmax_scale": 0.1, "causal": True}


def sparse_call(device, head_dim=576):
    torch.manual_seed(0)
    cache, indices = pool(4, 8, (2, 1, 20), head_dim, device)
    return {
        "q": torch.randn(2, 1, 4, head_dim, device=device).bfloat16(),
        "k_cache": cache.view(torch.uint8),
        "block_table": None,
        "cache_seqlens": None,
        "head_dim_v": 512,
        "tile_scheduler_metadata": mla.FlashMLASchedMeta(),
        "softmax_scale": 0.1,
        "is_fp8_kvcache": True,
        "indices": indices,
    }


def each_operator(module, device):
    """`(function, keywords, shape of the output)` for dense decode, sparse decode and prefill."""
    dense = {**dense_call(device)[1], "tile_scheduler_metadata": mla.FlashMLASchedMeta()}
    prefill = dict(zip(("q", "kv", "indices"), selection(3, 4, 40, 512, device), strict=True))
    yield module.flash_mla_with_kvcache, dense, (2, 1, 4, 512)
    yield module.flash_mla_with_kvcache, sparse_call(device, 512), (2, 1, 4, 512)
    yield module.flash_mla_sparse_fwd, {**prefill, "sm_scale": 0.5}, (3, 4, 512)


@BOTH
def test_vllms_dense_decode_keeps_only_the_first_half_of_the_metadata(device, module):
    tensors, call = dense_call(device)
    meta, _ = module.get_mla_metadata(call["cache_seqlens"], 4, 1, is_fp8_kvcache=False)
    result = module.flash_mla_with_kvcache(**call, tile_scheduler_metadata=meta, is_fp8_kvcache=False)
    check(result, judge(device).dense_decode(*tensors, 0.1, True), DENSE)


@BOTH
def test_vllms_fp8_decode(device, module):
    tensors, call = dense_call(device, FP8)
    descales = {
        "descale_q": torch.full((1,), 0.5, device=device),
        "descale_k": torch.full((1,), 2.0, device=device),
    }
    plan, splits = module.get_mla_metadata_dense_fp8(call["cache_seqlens"], 4, 1)
    assert plan.shape[1] == 8 and splits.shape == (3,)
    call |= {"tile_scheduler_metadata": plan, "num_splits": splits, **descales}
    result = module.flash_mla_with_kvcache_fp8(**call)
    check_overall(result, judge(device).dense_decode(*tensors, 0.1, True, *descales.values()))
    with pytest.raises(TypeError, match="q must have dtype fp8"):
        module.flash_mla_with_kvcache_fp8(**{**call, "q": call["q"].bfloat16()})


def test_deepseeks_positional_arguments(device):
    call, sink = sparse_call(device, 512), torch.randn(4, device=device)
    extra, extra_indices = pool(3, 16, (2, 1, 9), 512, device)
    lengths, extra_lengths = torch.tensor([[20, 7], [4, 9]], dtype=torch.int32, device=device)
    q, cache, indices = call["q"], call["k_cache"], call["indices"]
    start = (q, cache, None, None, 512, *flash_mla.get_mla_metadata(), 0.1, False)
    result = flash_mla.flash_mla_with_kvcache(
        *start, True, indices, sink, extra, extra_indices, lengths, extra_lengths
    )
    pools = [(cache, indices, lengths), (extra, extra_indices, extra_lengths)]
    check(result, judge(device).sparse_decode(q, pools, 0.1, sink), SPARSE)


def test_prefill_in_natural_logarithms(device):
    call = (*selection(3, 4, 40, 576, device), 0.5)
    expected = judge(device).sparse_prefill(*call, None, None)
    check(flash_mla.flash_mla_sparse_fwd(*call), expected, PREFILL)
    check(mla.flash_mla_sparse_fwd(*call, use_legacy=False), expected, PREFILL)


@pytest.mark.parametrize(("kv_format", "head_dim"), [("V32", 576), ("V4", 512)])
def test_sglang_may_name_the_format(kv_format, head_dim):
    call = sparse_call("cpu", head_dim)
    out, _ = mla.flash_mla_with_kvcache(**call, kv_format=kv_format, use_legacy=True)
    assert torch.equal(out, mla.flash_mla_with_kvcache(**call)[0])


def byte_cache(size):
    return torch.zeros(4, 8, 1, size, dtype=torch.uint8)


FP4_EXTRA = {"extra_k_cache": byte_cache(288), "extra_indices_in_kvcache": torch.zeros(2, 1, 3).int()}


@pytest.mark.parametrize(
    ("module", "change", "message"),
    [
        (mla, {"kv_format": "V5"}, "kv_format must be one of V32, V4, .*got 'V5'"),
        (mla, {"kv_format": "V32"}, "kv_format 'V32' has d = 576, and q has 512"),
        (mla, {"kv_format": "V4", "indices": None}, "kv_format is for sparse attention"),
        (mla, {"kv_format": "V41"}, r"k_cache must have 528 \(V41\) bytes a token, got 584"),
        (mla, {"kv_format": "V41_FP4", "k_cache": byte_cache(288)}, "only extra_k_cache can be V41_FP4"),
        (flash_mla, {"k_cache": byte_cache(352)}, "k_cache must have 584 .* got 352"),
        (flash_mla, {"k_cache": byte_cache(288)}, "k_cache must have 584 .* got 288"),
        (flash_mla, FP4_EXTRA, r"extra_k_cache must have 584 \(V4\) bytes"),
        (
            mla,
            {"kv_format": "V32_NO_ROPE", "k_cache": byte_cache(528), **FP4_EXTRA},
            "extra_k_cache must have 528",
        ),
    ],
)
def test_what_is_not_served_is_refused_by_name(module, change, message):
    with pytest.raises(ValueError, match=message):
        module.flash_mla_with_kvcache(**{**sparse_call("cpu", 512), **change})


def test_deepseeks_decode_sends_fp8_to_its_own_function():
    with pytest.raises(TypeError, match="flash_mla_with_kvcache_fp8"):
        flash_mla.flash_mla_with_kvcache(**dense_call("cpu", FP8)[1], tile_scheduler_metadata=None)


def buffers(shape, device):
    """NaNs, each with an `out` inside it: some tokens, some heads, and one that is not aligned."""
    count, tokens, heads = math.prod(shape), shape[0], shape[-2]
    for cut in (
        lambda x: x.view(-1, heads, 512)[tokens:].view(shape),
        lambda x: x.view(*shape[:-2], -1, 512)[..., :heads, :],
        lambda x: x[1 : count + 1].view(shape),
    ):
        room = torch.full((2 * count,), torch.nan, dtype=torch.bfloat16, device=device)
        yield room, cut(room)


@BOTH
def test_out_is_written_and_returned_and_nothing_beside_it(device, module):
    for function, call, shape in each_operator(module, device):
        expected = function(**call)
        for room, out in buffers(shape, device):
            result = function(**call, out=out)
            assert result[0] is out and all(map(torch.equal, result, expected))
            assert room.isnan().sum() == out.numel()


def test_the_kernel_gets_an_out_that_it_can_write_and_no_other(launches):  # noqa: F811
    for function, call, shape in each_operator(flash_mla, "cpu"):
        for (_, out), in_place in zip(buffers(shape, "cpu"), (True, False, False), strict=True):
            function(**call, out=out)
            (written,) = (
                x
                for x in launches.pop()[1]
                if torch.is_tensor(x) and x.shape[-2:] == (4, 512) and x.data_ptr() != call["q"].data_ptr()
            )
            assert written.is_contiguous() and (written.data_ptr() == out.data_ptr()) == in_place


def test_out_under_torch_compile():
    for function, call, shape in each_operator(flash_mla, "cpu"):
        expected, out = function(**call), torch.zeros(shape, dtype=torch.bfloat16)
        result = torch.compile(function, fullgraph=True, backend="aot_eager")(**call, out=out)
        assert all(map(torch.equal, (out, *result[1:]), expected))


def test_a_wrong_out_is_named():
    for function, call, shape in each_operator(mla, "cpu"):
        good = torch.zeros(shape, dtype=torch.bfloat16)
        for out, kind in ((good.float(), TypeError), (good[1:], ValueError), (good.to("meta"), ValueError)):
            with pytest.raises(kind, match=r"^out "):
                function(**call, out=out)
