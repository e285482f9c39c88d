import random
from itertools import product

import oracles
import pytest
import torch
import torch.nn.functional as F

import jitattn
from jitattn.harness.problems.sol_attn import inputs
from jitattn.ops.sol_attn import reference
from jitattn.ops.sol_attn.call import Layout
from jitattn.ops.sol_attn.config import SOL_ATTN

pytestmark = pytest.mark.operators("sol_attn")

TOLERANCE = 0.004  # relative L2
SETTLED = 0.02  # a score this many standard deviations from its threshold cannot route either way


def error(out, expected):
    return ((out.float() - expected).norm() / expected.norm()).item()


def dense(q, k, v, scale=128**-0.5):
    q, k, v = (x.float().transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q * scale, k, v, scale=1).transpose(1, 2)


def check(
    result, q, k, v, scale=128**-0.5, tau=1.0, thresh_type="diag", sink=range(0), dense_sink=False, order=None
):
    """Compare on the query blocks whose route is settled, and bound the density by the unsettled ones."""
    out, density = result
    assert (out.shape, out.dtype, density.shape) == (q.shape, q.dtype, (q.shape[0], q.shape[2]))
    assert out.isfinite().all()
    (batch, tokens, heads, _), keys, compared = q.shape, k.shape[1], 0
    if q.is_cpu:
        judge, forced = oracles.Sol, oracles.Sol.forced_blocks(tokens, keys, sink, dense_sink)
    else:  # which is quicker on a GPU
        layout = Layout.of(tokens, keys, sink.start, len(sink), dense_sink)
        judge, forced = reference, reference.forced_blocks(layout, q.device)
    for b, h in product(range(batch), range(heads)):
        shared = h * k.shape[2] // heads
        places = torch.arange(keys, device=q.device) if order is None else order[b, shared].long()
        own = places[-tokens:] - (keys - tokens)
        head = q[b, own, h], k[b, places, shared], v[b, places, shared]
        margins = judge.margins(
            *head[:2], scale, torch.as_tensor(tau).expand(heads)[h].item(), thresh_type == "exact"
        )
        # Long rows are never settled by SETTLED, so they are held to a tenth of it: a stricter test.
        band = SETTLED if forced.shape[1] < 32 else SETTLED / 10
        low, high = (((margins > edge) | forced) for edge in (band, -band))
        assert low.float().mean() - 1e-6 <= density[b, h] <= high.float().mean() + 1e-6
        rows = (low == high).all(1).repeat_interleave(64)[:tokens]
        if rows.any():
            assert error(out[b, own[rows], h], judge.attend(*head, low, scale)[rows]) <= TOLERANCE
        compared += rows.sum().item()
    assert compared >= q[..., 0].numel() / 4


@pytest.mark.parametrize("exact_threshold", [False, True])
def test_the_reference_follows_the_definition_in_any_chunks(exact_threshold, monkeypatch):
    monkeypatch.setattr(reference, "SCORES_PER_CHUNK", 3 * 64 * 700)
    q, k, v = (x[0, :, 0] for x in inputs(1, 651, 1, 0.7, 3, "cpu"))
    route = reference.margins(q, k, 128**-0.5, 0.5, exact_threshold) > 0
    out = reference.attend(q, k, v, route | reference.forced_blocks(Layout.of(651, 651), "cpu"), 128**-0.5)
    chosen = oracles.Sol.margins(q, k, 128**-0.5, 0.5, exact_threshold) > 0
    exact = chosen | oracles.Sol.forced_blocks(651, 651)
    assert error(out, oracles.Sol.attend(q, k, v, exact, 128**-0.5)) < 1e-5


# out[0, ::64].abs().sum(-1), as NVIDIA's Triton Sol-Attn computes it on an H100 for these inputs.
ORIGINAL = {
    ("diag", 1, 0.7, 1.0): """9.38 12.495 12.361 11.661 14.313 10.671 9.204 8.929 10.46 8.041 9.35 9.043 9.471
        8.635 12.44 12.908 12.849 8.131 13.226 9.941 7.164 8.563 8.315 8.393 8.989 9.643 9.108 11.045 16.343
        10.808 12.628 8.748""",
    ("exact", 2, 0, 0.5): """4.694 3.982 6.294 6.126 4.411 4.532 5.059 4.626 4.834 5.597 4.153 4.795 4.339
        5.142 4.79 4.386 7.395 6.351 4.668 5.163 4.941 4.792 4.819 6.331 4.01 4.695 4.656 4.68 5.269 4.356
        4.703 5.343""",
}


@pytest.mark.parametrize("case", ORIGINAL)
def test_matches_the_original(device, case):
    thresh_type, seed, smooth, tau = case
    q, k, v = (x.to(device) for x in inputs(1, 1000, 2, smooth, seed, "cpu"))
    sums = jitattn.sol_attn(q, k, v, tau=tau, thresh_type=thresh_type)[0, ::64].float().abs().sum(-1)
    expected = torch.tensor([float(word) for word in ORIGINAL[case].split()])
    torch.testing.assert_close(sums.cpu().flatten(), expected, rtol=TOLERANCE, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("splits", [1, 3, 4])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 63, 3), (1, 64, 2), (1, 65, 1), (3, 449, 2), (3, 900, 5), (1, 4161, 2)]
)
def test_ragged_strided_inputs_among_nans(gpu, poisoned, among_nans, shape, splits, dtype):
    q, k, v = (among_nans(x.to(dtype)) for x in inputs(*shape, 0.7, 0, gpu))
    check(poisoned(jitattn.sol_attn, q, k, v, kv_splits=splits, return_density=True), q, k, v)


@pytest.mark.parametrize(
    ("shape", "splits", "thresh_type", "dtype"),
    [
        ((2, 63, 3), 1, "diag", torch.float16),
        ((3, 449, 1), 3, "exact", torch.bfloat16),
        ((2, 1050, 7), 1, "diag", torch.bfloat16),
        ((1, 2113, 1), 2, "exact", torch.float16),
        ((1, 4161, 1), 1, "diag", torch.bfloat16),
    ],
)
def test_heads_of_64(device, poisoned, among_nans, shape, splits, thresh_type, dtype):
    q, k, v = (among_nans(x.to(dtype)) for x in inputs(*shape, 0.7, 0, device, head_dim=64))
    result = poisoned(
        jitattn.sol_attn, q, k, v, kv_splits=splits, thresh_type=thresh_type, return_density=True
    )
    check(result, q, k, v, scale=0.125, thresh_type=thresh_type)


@pytest.mark.parametrize("seed", range(8))
def test_random_options(device, poisoned, seed):
    draw = random.Random(seed)
    tokens = draw.randint(200, 1500 if device == "cpu" else 9000)
    count = draw.randint(1, 200)
    start = draw.choice([None, draw.randint(0, tokens - count)])
    first = tokens - count if start is None else start
    options = {
        "scale": draw.choice([0.03, 0.2, -0.1]),
        "tau": draw.choice([0.0, 1.0, 2.0]),
        "thresh_type": ("diag", "exact")[seed % 2],
    }
    dense_sink = seed % 4 < 2
    q, k, v = inputs(2, tokens, 2, draw.choice([0, 0.7]), seed, device)
    extras = {"sink_tokens": count, "sink_start": start, "kv_splits": draw.choice([1, 2, "auto"])}
    result = poisoned(
        jitattn.sol_attn, q, k, v, **options, **extras, dense_sink_queries=dense_sink, return_density=True
    )
    check(result, q, k, v, **options, sink=range(first, first + count), dense_sink=dense_sink)


@pytest.mark.parametrize("scale", [0.0, 128**-0.5, 1.0])
def test_all_sink_is_dense_attention(device, scale):
    q, k, v = inputs(1, 777, 2, 0, 0, device)
    out, density = jitattn.sol_attn(q, k, v, scale=scale, sink_tokens=777, return_density=True)
    assert error(out, dense(q, k, v, scale)) <= TOLERANCE
    assert (density == 1).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scores_that_outgrow_all_earlier_ones(gpu, dtype):
    """Some rows of a block meet, late, keys whose weights overflow on the maximum so far."""
    q, k, v = (x.to(dtype) for x in inputs(1, 1500, 2, 0, 0, gpu))
    for key, query, size in [(300, 5, 1), (700, 70, 3), (900, 5, 4), (1200, 1000, 30)]:
        k[:, key] = size * q[:, query]
    assert error(jitattn.sol_attn(q, k, v, sink_tokens=1500), dense(q, k, v)) <= TOLERANCE


@pytest.mark.parametrize("splits", [1, 2, 3, 4])
def test_every_count_of_splits_that_a_shapes_file_takes(device, splits):
    q, k, v = inputs(1, 900, 2, 0.7, 0, device)
    check(jitattn.sol_attn(q, k, v, kv_splits=splits, return_density=True), q, k, v)


def test_dense_sink_queries_see_everything(device):
    q, k, v = inputs(1, 1100, 2, 0, 0, device)
    out = jitattn.sol_attn(q, k, v, sink_tokens=100, dense_sink_queries=True)
    assert error(out[:, 960:], dense(q, k, v)[:, 960:]) <= TOLERANCE
    assert error(out[:, :960], dense(q, k, v)[:, :960]) > 0.1


@pytest.mark.parametrize("thresh_type", ["diag", "exact"])
def test_keys_with_a_large_common_offset(gpu, thresh_type):
    q, k, v = (x.half() for x in inputs(1, 3000, 2, 0.7, 0, gpu))
    k[..., :8] += 60
    result = jitattn.sol_attn(q, k, v, thresh_type=thresh_type, return_density=True)
    check(result, q, k, v, thresh_type=thresh_type)


def test_block_sums_past_the_range_of_fp16(device):
    q, k, v = (x.half() for x in inputs(1, 700, 1, 0, 0, device))
    out = jitattn.sol_attn(q, k, torch.full_like(v, 2000))
    assert error(out, torch.full(v.shape, 2000.0, device=device)) <= TOLERANCE


@pytest.mark.large
@pytest.mark.parametrize("splits", [1, 2])
def test_more_blocks_than_one_pass_of_the_route(gpu, splits):
    q, k, v = inputs(1, 70_001, 1, 0, 0, gpu)
    check(jitattn.sol_attn(q, k, v, kv_splits=splits, return_density=True), q, k, v)


def test_more_tiles_than_the_gpu_holds(gpu, poisoned):
    q, k, v = inputs(2, 2100, 20, 0, 0, gpu)
    check(poisoned(jitattn.sol_attn, q, k, v, return_density=True), q, k, v)


@pytest.mark.large
def test_offsets_past_two_to_the_31(gpu):
    x = torch.randn(3, 1030, 5500, 128, dtype=torch.bfloat16, device=gpu)
    assert x.numel() > 2**31
    out, density = jitattn.sol_attn(x, x, x, scale=0.02, return_density=True)
    last = x[2:, :, -2:]
    check((out[2:, :, -2:], density[2:, -2:]), last, last, last, scale=0.02)


LAYOUTS = {
    "packed": lambda x: torch.stack([x, x, x], 2)[:, :, 1],
    "head-major": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "broadcast": lambda x: x[:1, :, :1].expand_as(x),
    "misaligned": lambda x: F.pad(x, (1, 0))[..., 1:],
    "column-major": lambda x: x.mT.contiguous().mT,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_bits(gpu, layout):
    views = [LAYOUTS[layout](x) for x in inputs(2, 1000, 3, 0, 0, gpu)]
    assert torch.equal(jitattn.sol_attn(*views), jitattn.sol_attn(*(x.contiguous() for x in views)))


def test_strided_inputs_are_not_copied(gpu):
    q, k, v = torch.randn(1, 8192, 3, 8, 128, dtype=torch.bfloat16, device=gpu).unbind(2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = jitattn.sol_attn(q, k, v)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before < out.nbytes * (1 + 3 * 0.02)


@pytest.mark.parametrize("splits", [1, 2])
def test_graph_replays_follow_new_inputs(gpu, captured, splits):
    q, k, v = inputs(1, 3000, 12, 0, 0, gpu)
    graph, out = captured(lambda: jitattn.sol_attn(q, k, v, kv_splits=splits))
    for seed in (1, 2):
        for x, new in zip((q, k, v), inputs(1, 3000, 12, 0.7, seed, gpu), strict=True):
            x.copy_(new)
        graph.replay()
        assert torch.equal(out, jitattn.sol_attn(q, k, v, kv_splits=splits))


def test_gradients_are_refused_unless_switched_off(device):
    q, k, v = inputs(1, 100, 1, 0, 0, device)
    expected = jitattn.sol_attn(q, k, v)
    with pytest.raises(RuntimeError, match="k requires a gradient"):
        jitattn.sol_attn(q, k.requires_grad_(), v)
    with torch.no_grad():
        assert torch.equal(jitattn.sol_attn(q, k, v), expected)


X = torch.zeros(1, 100, 2, 128, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"q": X.float()}, TypeError, "q must have dtype"),
        ({"v": X.half()}, TypeError, "v must have dtype bf16"),
        ({"k": None}, TypeError, "k must be a tensor"),
        ({"sink_tokens": 1.0}, TypeError, "sink_tokens"),
        ({"sink_start": "0"}, TypeError, "sink_start"),
        ({"tau": None}, TypeError, "tau"),
        ({"q": X[0]}, ValueError, "q must have shape"),
        ({"k": X[:, :50]}, ValueError, "v must have shape"),
        (dict.fromkeys("kv", X[:, :50]), ValueError, "k must have from q's 100 to"),
        ({"q": X[:, :, :1]}, ValueError, "k must have a number of heads that divides q's 1"),
        ({"k": X[..., :64]}, ValueError, "k must have shape"),
        ({"tau": torch.ones(3)}, ValueError, r"tau must have shape \[H\]"),
        ({"tau": torch.ones(2).double()}, TypeError, "tau must have dtype fp32"),
        ({"tau": torch.ones(2, device="meta")}, ValueError, "tau is on meta"),
        ({"order": [0, 1]}, TypeError, "order must be a tensor"),
        ({"order": torch.zeros(1, 2, 100).long()}, TypeError, "order must have dtype int32"),
        ({"order": torch.zeros(1, 2, 99).int()}, ValueError, "order must have shape"),
        ({"calibration": {}}, TypeError, "calibration must be a jitattn.Calibration"),
        ({"calibration": jitattn.Calibration([1], ["raster"])}, ValueError, "calibration is for 1 query"),
        ({"calibration": jitattn.Calibration([1, 1], ["raster"] * 2), "tau": 2}, ValueError, "not both"),
        (dict.fromkeys("qkv", X[..., :96]), ValueError, "head dimension"),
        (dict.fromkeys("qkv", X[:, :0]), ValueError, "tokens"),
        ({"v": X.to("meta")}, ValueError, "v is on meta"),
        ({"thresh_type": "full"}, ValueError, "thresh_type"),
        ({"precision": "fp8"}, ValueError, "precision"),
        ({"kv_splits": 5}, ValueError, "kv_splits"),
        ({"sink_tokens": 101}, ValueError, "sink_tokens"),
        ({"sink_start": -1}, ValueError, "sink_start"),
        ({"sink_start": 60, "sink_tokens": 41}, ValueError, r"sink_start \+ sink_tokens"),
    ],
)
def test_bad_arguments_are_named(change, kind, message):
    with pytest.raises(kind, match=message):
        jitattn.sol_attn(**{"q": X, "k": X, "v": X, **change})


@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm120"])
def test_a_thousand_lengths_need_at_most_eight_artifacts(arch):
    draw = random.Random(0)
    keys = [
        jitattn.KernelKey("sol_attn", arch, 1, draw.randint(1, 10**6), 12, draw.choice([1, 2, 4]), "bf16")
        for _ in range(1000)
    ]
    assert len({variant for key in keys for variant in SOL_ATTN.rule(key)}) <= 8
