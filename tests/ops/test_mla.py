import math
import random
import runpy
from pathlib import Path

import oracles
import pytest
import torch

from jitattn import flash_mla as dialect
from jitattn import mla
from jitattn.ops.mla import reference

FP8 = torch.float8_e4m3fn
# atol, rtol and cosine distance of the output, then rtol of the statistics
DENSE = (8e-4, 2.01 / 128, 5e-6, 8.01 / 65536)
SPARSE = (1e-3, 2.01 / 128, 5e-6, 8.01 / 65536)
PREFILL = (8e-4, 3.01 / 128, 7e-6, 2.01 / 65536)


def close(got, expected, atol, rtol, distance):
    assert got.shape == expected.shape
    got, expected = got.double(), expected.double()
    finite = expected.isfinite()
    assert torch.equal(got[~finite], expected[~finite])
    got, expected = got[finite], expected[finite]
    gap = (got - expected).abs()
    assert ((gap <= atol) | (gap <= rtol * expected.abs())).all()
    assert gap.square().sum() <= distance * (got.square() + expected.square()).sum()


def check(result, expected, tolerance):
    close(result[0], expected[0], *tolerance[:3])
    for got, statistic in zip(result[1:], expected[1:], strict=True):
        close(got, statistic, 1e-6, tolerance[3], 1e-7)


def check_overall(result, expected, distance=1e-4):
    close(result[0], expected[0], math.inf, 0, distance)
    close(result[1], expected[1], math.inf, 0, 1e-5)


def judge(device):
    """The oracle judges the reference, on the CPU. The reference judges the kernels, and is quicker there."""
    return oracles if device == "cpu" else reference


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def paged(lengths, tokens, heads, device, kv_heads=1, page_size=64, dtype=torch.bfloat16):
    """q, a shuffled cache with NaN where there is no key, a table that ends in garbage, and lengths."""
    torch.manual_seed(len(lengths))
    size = 1 if dtype == FP8 else 0.1
    max_pages = max(lengths) // page_size + 2
    q = size * torch.randn(len(lengths), tokens, heads, 576, device=device)
    counts = ints(lengths, device)
    used = (
        torch.arange(max_pages * page_size, device=device).view(max_pages, page_size) < counts[:, None, None]
    )
    needed = used[..., 0]
    order = torch.randperm(int(needed.sum()) + 3, device=device)[3:]
    cache = torch.full((len(order) + 3, page_size, kv_heads, 576), torch.nan, device=device)
    cache[order] = (size * torch.randn_like(cache[3:])).masked_fill(~used[needed][..., None, None], torch.nan)
    table = torch.full(needed.shape, 2147480000, dtype=torch.int32, device=device)
    table[:, 1::2] = -1
    table[needed] = order.int()
    return q.to(dtype), cache.to(dtype), table, counts


def decode(q, cache, table=None, lengths=None, **options):
    return mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *mla.get_mla_metadata(), **options)


DENSE_CASES = {  # lengths, query tokens, heads, KV heads, page size, causal
    "one key": ([1], 1, 1, 1, 64, False),
    "edges": ([0, 1, 2, 63, 64, 65, 129, 0], 4, 9, 3, 64, True),
    "several row tiles": ([700, 3, 1500], 2, 126, 1, 64, True),
    "small pages": ([5, 16, 17, 47, 333, 64], 3, 16, 8, 16, True),
    "half-tile pages": ([31, 32, 97, 1000], 2, 63, 1, 32, False),
    "large pages": ([64, 65, 127, 128, 200, 2100], 2, 64, 2, 128, True),
    "skewed": ([9000] + [7] * 40, 1, 16, 1, 64, False),
    "more requests than SMs": ([n * 37 % 200 for n in range(170)], 1, 3, 1, 64, True),
    "the same, with two row tiles": ([n * 37 % 150 for n in range(200)], 1, 66, 1, 64, True),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8])
@pytest.mark.parametrize("case", DENSE_CASES)
@pytest.mark.operators("mla_decode")
def test_dense(device, poisoned, among_nans, case, dtype):
    lengths, tokens, heads, kv_heads, page_size, causal = DENSE_CASES[case]
    q, cache, *where = paged(lengths, tokens, heads, device, kv_heads, page_size, dtype)
    descale_q, descale_k = torch.rand(len(q), device=device) + 0.5, torch.full((1,), 0.75, device=device)
    options = {"causal": causal, "descale_q": descale_q, "descale_k": descale_k}
    result = poisoned(decode, among_nans(q), among_nans(cache), *where, **options)
    if dtype == FP8:
        check_overall(
            result, judge(device).dense_decode(q, cache, *where, 576**-0.5, causal, descale_q, descale_k)
        )
    else:
        check(result, judge(device).dense_decode(q, cache, *where, 576**-0.5, causal), DENSE)
    assert result[0].dtype == (torch.bfloat16 if dtype == FP8 else dtype)


@pytest.mark.parametrize(
    ("dtype", "heads"), [(torch.bfloat16, 20), (torch.bfloat16, 100), (FP8, 20), (FP8, 100)]
)
@pytest.mark.parametrize("scale", [1, -1])
@pytest.mark.operators("mla_decode")
def test_dense_with_a_maximum_that_keeps_moving(device, scale, dtype, heads):
    q, cache, table, lengths = paged([2000] * (2 if device == "cpu" else 40), 1, heads, device, dtype=dtype)
    one = torch.ones(1, device=device)
    scale *= 0.3 if dtype == FP8 else 30
    result = decode(q, cache, table, lengths, softmax_scale=scale, descale_q=one, descale_k=one)
    expected = judge(device).dense_decode(q, cache, table, lengths, scale, False)
    # The elementwise bounds are for weights that are nearly even; a few large ones are judged as a whole.
    check_overall(result, expected, 1e-4 if dtype == FP8 else DENSE[2])


@pytest.mark.parametrize("length", [100, 250, 3000])
@pytest.mark.operators("mla_decode")
def test_split_results_keep_the_range_of_bf16(gpu, length):
    q, cache, *where = paged([length], 1, 16, gpu)
    sizes = 2.0 ** torch.tensor([80, 0, -80, 20], device=gpu).repeat_interleave(128)
    q[..., :512] = 0
    expected = reference.dense_decode(q, cache, *where, 576**-0.5, False)
    cache[..., :512] *= sizes
    out, lse = decode(q, cache, *where)
    check((out / sizes, lse), expected, DENSE)


@pytest.mark.operators("mla_decode")
def test_dense_cache_past_4_gib(gpu):
    q, small, table, lengths = paged([300, 70], 1, 16, gpu)
    cache = small.new_empty(62_000, *small.shape[1:])
    assert cache[: -len(small)].nbytes > 2**32
    cache[-len(small) :] = small
    result = decode(q, cache, table + (len(cache) - len(small)), lengths)
    check(result, reference.dense_decode(q, small, table, lengths, 576**-0.5, False), DENSE)


@pytest.mark.operators("mla_decode")
def test_replay_with_longer_lengths_a_narrow_table_and_a_copied_plan(gpu, captured):
    q, cache, table, lengths = paged([3000, 200, 0], 2, 16, gpu)
    live = torch.ones_like(lengths)
    sm_count = torch.cuda.get_device_properties(gpu).multi_processor_count
    buffers = [lengths.new_zeros(sm_count, 8), lengths.new_zeros(9)]
    plan = [
        buffer[: len(new)].copy_(new)
        for buffer, new in zip(buffers, mla.get_mla_metadata(live, 32, 1), strict=True)
    ]
    graph, result = captured(
        lambda: mla.flash_mla_with_kvcache(q, cache, table[:, :1], live, 512, *plan, causal=True)
    )
    live.copy_(lengths)
    graph.replay()
    check(result, reference.dense_decode(q, cache, table, lengths, 576**-0.5, True), DENSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize(("length", "invariant"), [(257, False), (257, True), (2**31 - 1, False)])
@pytest.mark.operators("mla_decode")
def test_a_length_past_its_row_of_the_table_gives_nan_for_that_request_alone(
    device, length, invariant, dtype
):
    q, cache, table, lengths = paged([256, 256, 100, 256], 2, 16, device, dtype=dtype)
    table, one = table[:, :4].contiguous(), torch.ones(1, device=device)
    expected = judge(device).dense_decode(q, cache, table, lengths, 576**-0.5, True)
    lengths[::3] = length
    options = {"causal": True, "descale_q": one, "descale_k": one, "batch_invariant": invariant}
    out, lse = decode(q, cache, table, lengths, **options)
    assert out[::3].isnan().all() and lse[::3].isnan().all()
    check_overall((out[1:3], lse[1:3]), [x[1:3] for x in expected])


@pytest.mark.operators("mla_decode")
def test_workspace_does_not_grow_with_length(gpu):
    def peak(length):
        inputs = paged([length] * 2, 1, 16, gpu)
        torch.cuda.reset_peak_memory_stats()
        decode(*inputs)
        stats = torch.cuda.memory_stats()
        return stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]

    assert peak(20_000) == peak(100)


def pool(pages, page_size, shape, head_dim, device, padded=False, **layout):
    """A quantised cache whose unselected tokens are NaN, and indices with repeats and invalid entries."""
    count = pages * page_size
    indices = torch.randint(-count // 8, count + count // 8, shape, dtype=torch.int32, device=device)
    indices[indices % 3 == 0] = -1
    indices[..., 5::11], indices[..., 6::13] = -(2**31), 2**31 - 1
    keys = torch.randn(count, head_dim, device=device) * torch.rand(count, 1, device=device) / 5
    keys[::3] = torch.nan
    cache = mla.quantize_k_cache(keys.view(pages, page_size, 1, head_dim), **layout)
    if padded:
        room = cache.new_empty(pages, page_size + 1, *cache.shape[2:]).view(torch.uint8).fill_(255)
        cache = room[:, :-1].copy_(cache.view(torch.uint8))
    return cache, indices


def sinks(heads, device):
    values = 3 * torch.randn(heads, device=device) + 3
    values[1::7], values[2::7] = math.inf, -math.inf
    return values


@pytest.mark.parametrize("head_dim", [576, 512])
@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "topk", "page_size", "extra_topk"),
    [(1, 1, 1, 1, 2, 0), (3, 2, 128, 2048, 64, 0), (5, 3, 70, 130, 7, 300), (90, 2, 16, 100, 576, 64)],
)
@pytest.mark.operators("mla_sparse_decode")
def test_sparse_decode(
    device, poisoned, among_nans, head_dim, batch, tokens, heads, topk, page_size, extra_topk
):
    torch.manual_seed(0)
    q = torch.randn(batch, tokens, heads, head_dim, device=device).clamp(-1, 1).bfloat16()
    cache, indices = pool(40, page_size, (batch, tokens, topk), head_dim, device, padded=True)
    options, pools = {"attn_sink": None}, [(cache, indices, None)]
    if extra_topk:
        extra = pool(300, 3, (batch, tokens, extra_topk), head_dim, device)
        lengths = [
            ints([0, *(random.Random(b + k).randint(0, k) for b in range(1, batch))], device)
            for k in (topk, extra_topk)
        ]
        pools = [(cache, indices, lengths[0]), (*extra, lengths[1])]
        options = {
            "attn_sink": sinks(heads, device),
            "topk_length": lengths[0],
            "extra_k_cache": extra[0],
            "extra_indices_in_kvcache": extra[1],
            "extra_topk_length": lengths[1],
        }
    scale = head_dim**-0.55
    result = poisoned(
        decode, among_nans(q), cache, indices=indices, is_fp8_kvcache=True, softmax_scale=scale, **options
    )
    check(result, judge(device).sparse_decode(q, pools, scale, options["attn_sink"]), SPARSE)


@pytest.mark.operators("mla_sparse_decode")
def test_sparse_decode_with_scales_that_are_not_powers_of_two(device):
    torch.manual_seed(0)
    q = torch.randn(2, 1, 8, 576, device=device).clamp(-1, 1).bfloat16()
    cache, indices = pool(8, 64, (2, 1, 300), 576, device)
    cache.view(torch.float32)[..., 128:132] *= torch.rand(8, 64, 1, 4, device=device) + 0.5
    result = decode(q, cache, indices=indices, is_fp8_kvcache=True)
    check(result, judge(device).sparse_decode(q, [(cache, indices, None)], 576**-0.5, None), SPARSE)


@pytest.mark.parametrize("head_dim", [576, 512])
@pytest.mark.parametrize("largest", [0.01, 128 * 448, 256 * 448, 1e30])
@pytest.mark.parametrize("heads", [1, 65])
@pytest.mark.operators("mla_sparse_decode")
def test_every_finite_fp8_code_is_read_exactly(gpu, heads, head_dim, largest):
    cache = mla.quantize_k_cache(torch.full((1, 1, 1, head_dim), float(largest), device=gpu)).view(
        torch.uint8
    )
    codes = torch.arange(448, device=gpu) % 256
    cache[..., :448] = codes.masked_fill(codes % 128 == 127, 0)
    q = torch.zeros(1, 1, heads, head_dim, dtype=torch.bfloat16, device=gpu)
    out, _ = decode(q, cache, indices=ints([[[0]]], gpu), is_fp8_kvcache=True)
    assert torch.equal(out, mla.dequantize_k_cache(cache)[..., :512].expand_as(out))


@pytest.mark.parametrize("head_dim", [576, 512])
def test_the_cache_layouts_byte_for_byte(head_dim):
    torch.manual_seed(0)
    keys = (torch.randn(2, 3, 1, head_dim) * torch.logspace(-3, 2, head_dim)).bfloat16()
    cache = mla.quantize_k_cache(keys)
    page, key, slot = cache.view(torch.uint8)[1].flatten(), keys[1, 2, 0], 2
    if head_dim == 576:
        values, scales, plain = page[656 * slot :][:656].split([512, 16, 128])
        scales = scales.clone().view(torch.float32)
    else:
        values, plain = page[576 * slot :][:576].split([448, 128])
        scales = 2.0 ** (page[576 * 3 + 8 * slot :][:7].float() - 127)
    groups = key[:-64].float().view(len(scales), -1)
    assert scales.tolist() == [
        2.0 ** math.ceil(math.log2(max(top / 448, 1e-4))) for top in groups.abs().amax(1).tolist()
    ]
    assert torch.equal(values, (groups / scales[:, None]).to(FP8).view(torch.uint8).flatten())
    assert torch.equal(plain.clone().view(torch.bfloat16), key[-64:])
    restored = (values.view(FP8).float().view_as(groups) * scales[:, None]).flatten().bfloat16()
    assert torch.equal(mla.dequantize_k_cache(cache)[1, 2, 0], torch.cat([restored, key[-64:]]))


def selection(tokens, heads, topk, head_dim, device):
    torch.manual_seed(0)
    q = torch.randn(tokens, heads, head_dim, device=device).bfloat16() / 10
    cache, indices = pool(500, 4, (tokens, 1, topk), head_dim, device)
    return q, mla.dequantize_k_cache(cache).flatten(0, 1), indices


@pytest.mark.parametrize("head_dim", [576, 512])
@pytest.mark.parametrize(
    ("tokens", "heads", "topk"), [(1, 1, 1), (7, 128, 2048), (300, 70, 150), (700, 16, 64)]
)
@pytest.mark.operators("mla_sparse_prefill")
def test_sparse_prefill(device, poisoned, among_nans, head_dim, tokens, heads, topk):
    q, kv, indices = selection(tokens, heads, topk, head_dim, device)
    sink, lengths = None, None
    if tokens > 100:
        sink, lengths = (
            sinks(heads, device),
            torch.randint(0, topk + 1, (tokens,), dtype=torch.int32, device=device),
        )
    result = poisoned(
        mla.flash_mla_sparse_fwd, among_nans(q), among_nans(kv), indices, 0.5, 512, sink, lengths
    )
    out, top, lse = judge(device).sparse_prefill(q, kv, indices, 0.5, sink, lengths)
    check(result, (out, top / math.log(2), lse / math.log(2)), PREFILL)


def empty_blocks(indices):
    """In turn, rows lose a tail, a head, scattered blocks, all but one index, everything and nothing."""
    rows, topk = indices.view(-1, indices.shape[-1]), indices.shape[-1]
    draw, place = random.Random(topk), torch.arange(topk, device=indices.device)
    for number, row in enumerate(rows):
        edge, blocks = draw.randrange(topk), draw.sample(range(topk // 64 + 1), topk // 100)
        holes = torch.isin(place // 64, ints(blocks, indices.device))
        kinds = (place > edge, place < edge, holes, place != edge, place >= 0, place < 0)
        row[kinds[number % 6]] = draw.choice([-1, 2**31 - 1])
        if number % 6 == 3:
            row[edge] = 1
    return indices


SKIPPING = [
    (6, 16, 2048),
    (41, 9, 1000),
    (24, 70, 2200),
    (19, 128, 4500),
    (300, 16, 300),
]  # tokens, heads, topk


@pytest.mark.parametrize(("tokens", "heads", "topk"), SKIPPING)
@pytest.mark.operators("mla_sparse_prefill")
def test_sparse_prefill_with_empty_blocks(gpu, poisoned, tokens, heads, topk):
    q, kv, indices = selection(tokens, heads, topk, 576, gpu)
    call = (q, kv, empty_blocks(indices), 0.5)
    sink, lengths = sinks(heads, gpu), ints([topk - 37 * (i % 5) for i in range(tokens)], gpu)
    out, top, lse = reference.sparse_prefill(*call, sink, lengths)
    result = poisoned(mla.flash_mla_sparse_fwd, *call, 512, sink, lengths)
    check(result, (out, top / math.log(2), lse / math.log(2)), PREFILL)


@pytest.mark.parametrize("head_dim", [576, 512])
@pytest.mark.parametrize(("tokens", "heads", "topk"), SKIPPING)
@pytest.mark.operators("mla_sparse_decode")
def test_sparse_decode_with_empty_blocks_in_both_pools(gpu, poisoned, head_dim, tokens, heads, topk):
    torch.manual_seed(0)
    q = torch.randn(tokens, 1, heads, head_dim, device=gpu).clamp(-1, 1).bfloat16()
    cache, indices = pool(40, 64, (tokens, 1, topk - 200), head_dim, gpu)
    extra, extra_indices = pool(300, 3, (tokens, 1, 200), head_dim, gpu)
    pools = [(cache, empty_blocks(indices), None), (extra, empty_blocks(extra_indices).roll(2, 0), None)]
    options = {"extra_k_cache": extra, "extra_indices_in_kvcache": pools[1][1], "is_fp8_kvcache": True}
    result = poisoned(decode, q, cache, indices=indices, **options)
    check(result, reference.sparse_decode(q, pools, head_dim**-0.5, None), SPARSE)


def same_bits(results, others):
    return all(torch.equal(x, y) for x, y in zip(results, others, strict=True))


@pytest.mark.parametrize(("dtype", "heads"), [(torch.bfloat16, 5), (torch.bfloat16, 72), (FP8, 16)])
@pytest.mark.operators("mla_decode")
def test_invariant_dense_bits_depend_on_neither_the_batch_nor_the_chunks(device, dtype, heads):
    tokens, lengths = 11, [1030, 6, 70, *([200] if device == "cpu" else [8200, *range(300, 4000, 200)])]
    q, cache, table, live = paged(lengths, tokens, heads, device, page_size=32, dtype=dtype)
    descales = torch.rand(len(q), device=device) + 0.5
    scale = 0.3 if dtype == FP8 else 30  # so that the rows' maxima keep moving

    def run(rows, first, stop):
        options = {"descale_q": descales[rows], "descale_k": descales[rows], "softmax_scale": scale}
        call = (q[rows, first:stop], cache, table[rows], live[rows] - (tokens - stop))
        return decode(*call, causal=True, batch_invariant=True, **options)

    out, lse = run(slice(None), 0, tokens)
    scales = (descales, descales) if dtype == FP8 else ()
    check_overall((out, lse), reference.dense_decode(q, cache, table, live, scale, True, *scales))
    for rows, first, stop in [(slice(1), 0, 11), (slice(1), 3, 4), (slice(3), 0, 7), (slice(1, 4), 7, 11)]:
        assert same_bits(run(rows, first, stop), (out[rows, first:stop], lse[rows, :, first:stop]))


@pytest.mark.parametrize("heads", [16, 72])
@pytest.mark.operators("mla_sparse_decode", "mla_sparse_prefill")
def test_invariant_sparse_bits_depend_on_neither_the_batch_nor_the_chunks(device, heads):
    tokens = 12 if device == "cpu" else 300
    q, kv, indices = selection(tokens, heads, 700, 576, device)
    cache, sink = mla.quantize_k_cache(kv[:, None]), sinks(heads, device)
    empty_blocks(indices)

    def prefill(rows):
        return mla.flash_mla_sparse_fwd(q[rows], kv, indices[rows], 9.0, attn_sink=sink, batch_invariant=True)

    def fp8(rows):
        options = {"indices": indices[rows], "attn_sink": sink, "is_fp8_kvcache": True, "softmax_scale": 9.0}
        return decode(q[rows, None], cache, batch_invariant=True, **options)

    out, _, lse = reference.sparse_prefill(q, kv, indices, 9.0, sink, None)
    for run, unit in ((prefill, math.log(2)), (fp8, 1)):
        whole = run(slice(None))
        check_overall((whole[0].view_as(out), whole[-1].view_as(lse) * unit), (out, lse))
        for rows in (slice(1), slice(5, 6), slice(2, 11)):
            assert same_bits(run(rows), [x[rows] for x in whole])


def test_invariant_bits_are_the_same_compiled_and_replayed(device, captured):
    q, cache, table, lengths = paged([1500, 70, 900], 2, 16, device)
    rows, kv, indices = selection(3, 16, 700, 576, device)
    quantised = mla.quantize_k_cache(kv[:, None])

    def run(count):
        dense = decode(q[:count], cache, table[:count], lengths[:count], causal=True, batch_invariant=True)
        call = (rows[:count, None], quantised, None, None, 512, *mla.get_mla_metadata())
        fp8 = dialect.flash_mla_with_kvcache(
            *call, is_fp8_kvcache=True, indices=indices[:count], enable_batch_invariant=True
        )
        bf16 = dialect.flash_mla_sparse_fwd(rows[:count], kv, indices[:count], 0.5, batch_invariant=True)
        return [x[:1] for x in (*dense, *fp8, *bf16)]

    alone = run(1)
    assert same_bits(torch.compile(run, backend="aot_eager", fullgraph=True)(3), alone)
    if device == "cuda":
        graph, replayed = captured(lambda: run(3))
        lengths[1:] = ints([3, 200], device)
        graph.replay()
        assert same_bits(replayed, alone)


@pytest.mark.operators("mla_sparse_prefill")
def test_a_long_sparse_prefill_allocates_only_its_outputs(gpu):
    inputs = selection(300, 64, 256, 576, gpu)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = mla.flash_mla_sparse_fwd(*inputs, 0.5)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == sum(x.nbytes for x in result)


@pytest.fixture
def flash_mla():
    return pytest.importorskip("sgl_kernel.flash_mla")


def doubled(tolerance):
    """Two results that are each within a tolerance of the truth."""
    atol, rtol, distance, statistics = tolerance
    return 2 * atol, 2 * rtol, 2 * distance, 2 * statistics


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_dense_beside_flash_mla(flash_mla, seed):
    draw = random.Random(seed)
    dtype = (torch.bfloat16, torch.float16, FP8)[seed % 3]
    tokens, heads, causal = draw.choice([1, 2, 4]), draw.choice([9, 64, 128]), seed < 3
    q, cache, table, lengths = paged(
        [draw.randint(1000, 5000) for _ in range(9)], tokens, heads, "cuda", dtype=dtype
    )
    cache = cache.float().nan_to_num().to(dtype)
    options = dict.fromkeys(("descale_q", "descale_k"), torch.ones(1, device="cuda")) if dtype == FP8 else {}
    ours, theirs = (
        module.flash_mla_with_kvcache(
            q,
            cache,
            table,
            lengths,
            512,
            *module.get_mla_metadata(lengths, tokens * heads, 1, None, dtype == FP8),
            causal=causal,
            **options,
        )
        for module in (mla, flash_mla)
    )
    if dtype == FP8:
        # FlashMLA rounds its weights to e4m3, by 2.7% on average: a distance of up to 0.027**2 / 2.
        check_overall(ours, theirs, distance=3.7e-4)
    else:
        check(ours, theirs, doubled(DENSE))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [64, 128])
@pytest.mark.parametrize("head_dim", [576, 512])
def test_sparse_beside_flash_mla(flash_mla, head_dim, heads):
    q, kv, indices = selection(12, heads, 256, head_dim, "cuda")
    indices = indices.masked_fill((indices < 0) | (indices >= len(kv)), -1)
    indices[3] = -1
    sink, lengths = sinks(heads, "cuda"), torch.randint(0, 257, (12,), dtype=torch.int32, device="cuda")
    results = [
        module.flash_mla_sparse_fwd(q, kv, indices, 0.5, 512, sink, lengths) for module in (mla, flash_mla)
    ]
    check(*results, doubled(PREFILL))

    cache = mla.quantize_k_cache(kv[:1728].view(-1, 72, 1, head_dim))
    indices = indices.masked_fill(indices >= 1728, -1).view(6, 2, -1)
    options = {"indices": indices, "attn_sink": sink, "is_fp8_kvcache": True}
    if head_dim == 512:
        options |= {"topk_length": lengths[:6], "extra_topk_length": lengths[6:].clone()}
        options |= {"extra_k_cache": cache, "extra_indices_in_kvcache": indices.flip(0)}
    results = [
        module.flash_mla_with_kvcache(
            q.view(6, 2, heads, head_dim), cache, None, None, 512, *module.get_mla_metadata(), **options
        )
        for module in (mla, flash_mla)
    ]
    check(*results, doubled(SPARSE))


def test_a_sched_meta_holds_to_its_first_call():
    q, cache, table, lengths = paged([5, 70], 1, 4, "cpu")
    meta, splits = mla.get_mla_metadata()
    assert splits is None and not meta.have_initialized
    for _ in range(2):
        mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, meta)
    assert meta.config == meta.Config(2, 1, 4, 64, 1, False, False, None, None, None)
    assert meta.tile_scheduler_metadata.shape[1] == 8 and meta.num_splits.tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="tile_scheduler_metadata was first used with h_q=4"):
        mla.flash_mla_with_kvcache(q[:, :, :2], cache, table, lengths, 512, meta)


def refused(function, good, name, make, kind):
    with pytest.raises(kind, match=rf"\b{name}\b"):
        function(**{**good, name: make(good.get(name))})


@pytest.mark.parametrize(
    ("name", "make", "kind"),
    [
        ("q", lambda x: x[0], ValueError),
        ("q", lambda x: x[..., :512], ValueError),
        ("q", lambda x: x.float(), TypeError),
        ("q", lambda x: x.requires_grad_(), RuntimeError),
        ("k_cache", lambda x: x.half(), TypeError),
        ("k_cache", lambda x: x[:, :48], ValueError),
        ("k_cache", lambda x: x.expand(-1, -1, 3, -1), ValueError),
        ("k_cache", lambda x: x.repeat_interleave(2, -1)[..., ::2], ValueError),
        ("block_table", lambda x: x.long(), TypeError),
        ("block_table", lambda x: x[:1], ValueError),
        ("block_table", lambda x: None, ValueError),
        ("cache_seqlens", lambda x: x[:1], ValueError),
        ("cache_seqlens", lambda x: x.to("meta"), ValueError),
        ("head_dim_v", lambda x: 576, ValueError),
        ("tile_scheduler_metadata", lambda x: None, TypeError),
        ("num_splits", lambda x: torch.zeros(3), ValueError),
        ("attn_sink", lambda x: torch.zeros(4), ValueError),
    ],
)
def test_bad_dense_arguments_are_named(device, name, make, kind):
    good = dict(
        zip(("q", "k_cache", "block_table", "cache_seqlens"), paged([5, 70], 1, 4, device), strict=True)
    )
    good |= {"head_dim_v": 512, "tile_scheduler_metadata": mla.FlashMLASchedMeta()}
    refused(mla.flash_mla_with_kvcache, good, name, make, kind)


@pytest.mark.parametrize(
    ("name", "make", "kind"),
    [
        ("q", lambda x: x.half(), TypeError),
        ("k_cache", lambda x: x[..., :584], ValueError),
        ("k_cache", lambda x: x[:, ::2], ValueError),
        ("indices", lambda x: x.long(), TypeError),
        ("indices", lambda x: x[:1], ValueError),
        ("causal", lambda x: True, ValueError),
        ("is_fp8_kvcache", lambda x: False, ValueError),
        ("attn_sink", lambda x: torch.zeros(5), ValueError),
        ("topk_length", lambda x: torch.zeros(2), TypeError),
        ("extra_topk_length", lambda x: torch.zeros(2), ValueError),
    ],
)
def test_bad_sparse_arguments_are_named(name, make, kind):
    cache, indices = pool(4, 8, (2, 1, 20), 576, "cpu")
    good = {
        "q": torch.zeros(2, 1, 4, 576).bfloat16(),
        "k_cache": cache,
        "indices": indices,
        "is_fp8_kvcache": True,
    }
    good |= {"block_table": None, "cache_seqlens": None, "head_dim_v": 512}
    good |= {"tile_scheduler_metadata": mla.FlashMLASchedMeta()}
    refused(mla.flash_mla_with_kvcache, good, name, make, kind)


@pytest.mark.parametrize(
    ("name", "make", "kind"),
    [
        ("q", lambda x: x[..., :500], ValueError),
        ("kv", lambda x: x[:, 0], ValueError),
        ("kv", lambda x: x.half(), TypeError),
        ("indices", lambda x: x[:, 0], ValueError),
        ("sm_scale", lambda x: None, TypeError),
        ("d_v", lambda x: 256, ValueError),
        ("topk_length", lambda x: torch.zeros(4, dtype=torch.int32), ValueError),
    ],
)
def test_bad_prefill_arguments_are_named(name, make, kind):
    good = dict(zip(("q", "kv", "indices"), selection(3, 4, 40, 512, "cpu"), strict=True))
    refused(mla.flash_mla_sparse_fwd, {**good, "sm_scale": 0.5}, name, make, kind)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_decode_loop_example(where, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: where == "cuda")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "mla_decode_loop.py"))
    assert example["counts"] == [45, 100, 190]
    assert example["error"] < 0.004
