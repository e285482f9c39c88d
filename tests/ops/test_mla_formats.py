"""The caches of sparse decode that came after V3.2's and V4's."""

import oracles
import pytest
import torch
from test_mla import SPARSE, check, decode, empty_blocks, ints, judge, pool, same_bits, sinks

from jitattn import flash_mla, mla

LAYOUTS = {  # the main cache's format, the extra one's, and whether scales follow their token
    "V41": ("V41", "V41", True),
    "V41, trailing scales": ("V41", "V41", False),
    "V41_FP4": ("V41", "V41_FP4", True),
    "V41_FP4, trailing scales": ("V41", "V41_FP4", False),
    "V32_NO_ROPE": ("V32_NO_ROPE", "V32_NO_ROPE", False),
    "NVFP4": ("NVFP4", "NVFP4", True),
}
TOKEN_BYTES = {"V41": 528, "V41_FP4": 288, "V32_NO_ROPE": 528, "NVFP4": 352}
each_layout = pytest.mark.parametrize(("main", "extra", "interleaved"), LAYOUTS.values(), ids=LAYOUTS)
each_format = pytest.mark.parametrize("name", TOKEN_BYTES)


def head_dim(name):
    return 576 if name == "NVFP4" else 512


def two_pools(main, extra, interleaved, batch, tokens, heads, topks, device):
    """q, the pools as the reference takes them, and the keywords of a call."""
    torch.manual_seed(0)
    q = torch.randn(batch, tokens, heads, head_dim(main), device=device).clamp(-1, 1).bfloat16()
    pools = []
    for name, pages, topk in zip((main, extra), ((20, 7), (9, 64)), topks, strict=True):
        layout = {"kv_format": name, "use_legacy": not interleaved}
        cache, indices = pool(*pages, (batch, tokens, topk), head_dim(main), device, padded=True, **layout)
        lengths = torch.randint(0, topk + 1, (batch,), dtype=torch.int32, device=device)
        lengths[0] = topk
        pools.append((cache, indices, lengths))
    names = (
        "k_cache",
        "indices",
        "topk_length",
        "extra_k_cache",
        "extra_indices_in_kvcache",
        "extra_topk_length",
    )
    call = dict(zip(names, [x for each in pools for x in each], strict=True))
    call |= {"block_table": None, "cache_seqlens": None, "head_dim_v": 512, "is_fp8_kvcache": True}
    return q, pools, call | {"softmax_scale": 0.04, "tile_scheduler_metadata": mla.FlashMLASchedMeta()}


@each_layout
@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "topks"),
    [(1, 1, 1, (1, 1)), (3, 2, 70, (128, 1100)), (50, 1, 16, (130, 300))],
)
@pytest.mark.operators("mla_sparse_decode")
def test_two_pools(device, poisoned, among_nans, main, extra, interleaved, batch, tokens, heads, topks):
    q, pools, call = two_pools(main, extra, interleaved, batch, tokens, heads, topks, device)
    if batch > 1:
        empty_blocks(pools[1][1])
    sink = sinks(heads, device)
    call |= {"kv_format": main, "use_legacy": not interleaved, "attn_sink": sink}
    result = poisoned(mla.flash_mla_with_kvcache, among_nans(q), **call)
    check(result, judge(device).sparse_decode(q, pools, 0.04, sink, main, interleaved), SPARSE)


@pytest.mark.parametrize("name", ["V32", "V41"])
@pytest.mark.parametrize("q_size", [2.0**-30, 2.0**-11, 1, 255, 2.0**20])
@pytest.mark.operators("mla_sparse_decode")
def test_queries_and_scales_on_both_sides_of_fp16s_range(gpu, name, q_size):
    """A page has keys of one size. The last call takes several pages."""
    torch.manual_seed(0)
    dim, exponents = (576 if name == "V32" else 512), torch.tensor([-40, -18, -16, -15, -14, -8, 0, 1, 8, 30])
    cache = mla.quantize_k_cache((448 * (2 * torch.rand(10, 96, 1, dim) - 1)), name, use_legacy=False)
    if name == "V32":
        cache.view(torch.float32)[..., 128:132] = (2.0**exponents).view(-1, 1, 1, 1)
        cache.view(torch.bfloat16)[..., 264:] *= (2.0**exponents).view(-1, 1, 1, 1)
    else:
        cache.view(torch.uint8)[..., 512:] = (exponents + 127).view(-1, 1, 1, 1)
    q = (q_size * torch.randn(1, 1, 12, dim).clamp(-1, 1)).bfloat16().to(gpu)
    runs = [(page, page + 1) for page in range(10)] + [(1, 8)]
    for first, stop in runs:
        size, indices = 448 * 2.0 ** int(exponents[stop - 1]), ints([[range(96 * first, 96 * stop)]], gpu)
        scale, pools = 0.1 / (q_size * size), [(cache.to(gpu), indices, None)]
        options = {"kv_format": name, "use_legacy": False, "is_fp8_kvcache": True, "batch_invariant": True}
        result = decode(q, pools[0][0], indices=indices, softmax_scale=scale, **options)
        out, lse = judge(gpu).sparse_decode(q, pools, scale, None, name, True)
        check((result[0].float() / size, result[1]), (out / size, lse), SPARSE)


def random_bytes(name, tokens):
    """Pages of one token, with every code and scale whose products are finite."""
    torch.manual_seed(0)
    cache = torch.randint(0, 256, (tokens, 1, 1, TOKEN_BYTES[name]), dtype=torch.uint8)
    e4m3 = cache[..., :512] if TOKEN_BYTES[name] == 528 else cache[..., 256:]
    e4m3[e4m3 % 128 == 127] = 0
    if name == "V41":
        cache[..., 512:] %= 240
        cache[::2, ..., 512:] %= 130
    elif name == "V32_NO_ROPE":
        cache.view(torch.float32)[..., 128:] = (6 * torch.randn(tokens, 1, 1, 4)).round().exp2()
    else:
        cache[::2, ..., -32:] &= 0xBF  # whole tokens of small scales, as real ones are
    return cache


def only_from(name, cache, indices):
    """The main cache and the keywords of a call that selects these tokens alone."""
    call = {"indices": indices, "is_fp8_kvcache": True, "kv_format": name}
    if name != "V41_FP4":
        return cache, call
    call |= {"indices": indices * 0 - 1, "kv_format": "V41"}
    return cache.new_zeros(1, 1, 1, 528), call | {"extra_k_cache": cache, "extra_indices_in_kvcache": indices}


@each_format
@pytest.mark.parametrize("heads", [1, 65])
@pytest.mark.operators("mla_sparse_decode")
def test_every_code_and_scale_is_read_exactly(device, heads, name):
    cache = random_bytes(name, 64)
    keys = oracles.cached_tokens(cache, range(64), name)
    assert torch.equal(mla.dequantize_k_cache(cache, name)[:, 0, 0], keys)
    q = torch.zeros(64, 1, heads, head_dim(name), dtype=torch.bfloat16, device=device)
    main, call = only_from(name, cache.to(device), ints(range(64), device)[:, None, None])
    out, _ = decode(q, main, batch_invariant=heads == 1, **call)
    normal = keys[:, :512].abs() >= 2**-126
    assert torch.equal(out[:, 0, -1].cpu()[normal], keys[:, :512][normal])


@pytest.mark.parametrize(
    ("name", "byte"),
    [
        *[("V41", byte) for byte in (0, 511, 512, 527)],
        *[("V41_FP4", byte) for byte in (256, 287)],
        ("V32_NO_ROPE", 300),
        *[("NVFP4", byte) for byte in (256, 319, 320, 351)],
    ],
)
@pytest.mark.parametrize("heads", [4, 65])
@pytest.mark.operators("mla_sparse_decode")
def test_a_nan_code_or_scale_spoils_only_the_queries_that_select_it(device, heads, name, byte):
    torch.manual_seed(0)
    q = torch.randn(2, 1, heads, head_dim(name), device=device).bfloat16()
    cache = mla.quantize_k_cache(torch.randn(90, 1, 1, head_dim(name), device=device), name).view(torch.uint8)
    main, call = only_from(name, cache, ints([[range(80)], [range(10, 90)]], device))
    clean, _ = decode(q, main, **call)
    cache[3, 0, 0, byte] = 255
    out, lse = decode(q, main, **call)
    assert out[0].isnan().all() and lse[0].isnan().all() and torch.equal(out[1], clean[1])


@each_layout
def test_quantising_keeps_what_the_format_can_hold(main, extra, interleaved):
    torch.manual_seed(0)
    keys = torch.randn(2, 5, 1, head_dim(extra)) * torch.logspace(-1, 1.5, head_dim(extra))
    cache = mla.quantize_k_cache(keys, extra, use_legacy=not interleaved)
    restored = oracles.cached_tokens(cache, range(10), extra, interleaved).view_as(keys)
    assert torch.equal(mla.dequantize_k_cache(cache, extra, use_legacy=not interleaved), restored)
    errors, sizes = (x.view(10, -1, 16).square().sum((0, 2)).sqrt() for x in (restored - keys, keys))
    assert (errors < (0.04 if TOKEN_BYTES[extra] == 528 else 0.14) * sizes).all()


def test_four_bits_round_to_the_even_code():
    values = [0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 2.51, 3.5, 5, 5.01, -0.74, -1.26, -3.49, -5, 0, 6]
    rounded = [0, 0.5, 1, 1, 2, 2, 3, 4, 4, 6, -0.5, -1.5, -3, -4, 0, 6]
    cache = mla.quantize_k_cache(torch.tensor(values * 32).view(1, 1, 1, 512), "V41_FP4")
    assert oracles.cached_tokens(cache, [0]).tolist() == [rounded * 32]


@pytest.mark.parametrize(
    ("module", "tensors", "layout"),
    [(flash_mla, False, "V41"), (mla, False, "V41, trailing scales"), (mla, True, "V32_NO_ROPE")],
)
def test_each_dialect_reads_528_bytes_as_its_original_does(module, tensors, layout):
    main, _, interleaved = LAYOUTS[layout]
    q, pools, call = two_pools(*LAYOUTS[layout], 2, 1, 4, (20, 30), "cpu")
    if tensors:
        call["tile_scheduler_metadata"], call["num_splits"] = mla.get_mla_metadata(pools[0][2], 4, 1)
    expected = oracles.sparse_decode(q, pools, 0.04, None, main, interleaved)
    check(module.flash_mla_with_kvcache(q, **call), expected, SPARSE)


@pytest.mark.parametrize("layout", ["V41_FP4", "NVFP4"])
def test_invariant_bits_are_the_same_alone_compiled_and_replayed(device, captured, layout):
    q, _, call = two_pools(*LAYOUTS[layout], 5, 1, 16, (128, 700), device)

    def run(count):
        rows = {name: x[:count] for name, x in call.items() if "indices" in name or "length" in name}
        rows |= {"tile_scheduler_metadata": mla.FlashMLASchedMeta(), "enable_batch_invariant": True}
        return [x[:1] for x in flash_mla.flash_mla_with_kvcache(q[:count], **call | rows)]

    alone = run(1)
    assert same_bits(torch.compile(run, backend="aot_eager", fullgraph=True)(5), alone)
    if device == "cuda":
        graph, replayed = captured(lambda: run(5))
        call["extra_topk_length"][0] = 333
        graph.replay()
        assert same_bits(replayed, run(1)) and not same_bits(replayed, alone)
