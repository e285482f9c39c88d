"""`precision="int8"` against the oracle, and its kernels against the reference that rounds as they do."""

import random

import oracles
import pytest
import support
import torch

import jitattn
from jitattn.harness.problems.sol_attn import inputs
from jitattn.ops.sol_attn import checks, reference, reference_int8
from jitattn.ops.sol_attn.call import Layout
from jitattn.shapes.needs import needed_by_calls

pytestmark = pytest.mark.operators("sol_attn")

TOLERANCE = 0.025  # relative L2
OUTLIER_TOLERANCE = 0.06
SAME_ROUNDING = 0.004
SCALE = 128**-0.5
LARGE = torch.ones(128).index_fill(0, torch.tensor([3, 40, 77, 100]), 20)
# Inputs that can be evened out, so that their scores come from the codes.
ROUNDED = {
    "plain": lambda q, k, v: (q, k, v),
    "key offset": lambda q, k, v: (q, k + 20 * k[0, 0, 0], v),
    "query offset": lambda q, k, v: (q + 3 * q[0, 0, 0], k, v),
    "value offset": lambda q, k, v: (q, k, v + 3),
    "channels that trade sizes": lambda q, k, v: (q * LARGE, k / LARGE, v * LARGE),
    "a large key channel": lambda q, k, v: (q / 2, k * LARGE.sqrt(), v),
    "tiny queries and huge keys": lambda q, k, v: (q * 1e-15, k * 1e15, v),
    "one key for all": lambda q, k, v: (q + 1, k.index_fill(1, torch.tensor([70]), 0.8), v),
}
UNROUNDED = {
    "sharp": lambda q, k, v: (q * 4, k, v),
    "large channels in all": lambda q, k, v: (q * LARGE, k * LARGE, v * LARGE),
}


def error(out, expected):
    return ((out.cpu().float() - expected.cpu()).norm() / expected.cpu().norm()).item()


def int8(*qkv, **options):
    return jitattn.sol_attn(*qkv, precision="int8", **options)


def rounded_as_the_kernels_do(q, k, v, scale, sink):
    """In fp32, with only the forced blocks exact."""
    exact = reference.forced_blocks(Layout.of(q.shape[1], k.shape[1], **sink), q.device)
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    heads = zip(*(x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)), strict=True)
    out = torch.stack([reference_int8.attend(*head, exact, scale) for head in heads])
    return out.unflatten(0, (len(q), -1)).transpose(1, 2)


def error_on_settled_rows(device, inputs_of):
    q, k, v = (x.bfloat16() for x in inputs_of(*inputs(1, 1100, 1, 0, 0, "cpu")))
    out = int8(*(x.to(device) for x in (q, k, v)), sink_tokens=500)[0, :, 0].cpu()
    head = [x[0, :, 0] for x in (q, k, v)]
    margins = oracles.Sol.margins(*head[:2], SCALE, 1.0, False)
    forced = oracles.Sol.forced_blocks(1100, 1100, range(600, 1100))
    rows = ((margins.abs() > 0.02) | forced).all(1).repeat_interleave(64)[:1100]
    assert rows.sum() > 500
    return error(out[rows], oracles.Sol.attend(*head, (margins > 0) | forced, SCALE)[rows])


@pytest.mark.parametrize("kind", ROUNDED)
def test_uneven_inputs_are_still_rounded(device, kind):
    head = [x[0, :, 0].bfloat16() for x in ROUNDED[kind](*inputs(1, 1100, 1, 0, 0, "cpu"))]
    assert reference_int8.rounded_pairs(*head[:2], SCALE).float().mean() > 0.7
    assert error_on_settled_rows(device, ROUNDED[kind]) <= TOLERANCE


def test_rounding_shows_in_the_result(device):
    assert error_on_settled_rows(device, ROUNDED["plain"]) > SAME_ROUNDING


@pytest.mark.parametrize("kind", UNROUNDED)
def test_large_scores_stay_in_16_bits(device, kind):
    assert error_on_settled_rows(device, UNROUNDED[kind]) <= SAME_ROUNDING


def dense_error(device, q, k, v, dtype=torch.bfloat16, **options):
    """Of one head whose blocks are all exact, against attention in fp64."""
    q, k, v = (x.to(dtype) for x in (q, k, v))
    expected = (q.double() @ k.double().T * SCALE).softmax(1) @ v.double()
    out = int8(*(x[None, :, None].to(device) for x in (q, k, v)), sink_tokens=len(q), **options)
    return error(out[0, :, 0], expected)


def normal_head(seed=0):
    return torch.randn(3, 768, 128, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("pull", [0.05, 1, 8])
@pytest.mark.parametrize("gap", [3, 6.5, 12])
def test_a_sink_with_no_value_leaves_the_rest_their_weights(device, gap, pull):
    """Token 0 scores `gap` above all others. The less the queries `pull`, the larger its key."""
    q, k, v = normal_head()
    q[:, 0], k[:, 0], v = pull, 0, v + 1
    k[0, 0], v[0] = gap / SCALE / pull, 0
    assert dense_error(device, q, k, v) <= TOLERANCE


@pytest.mark.parametrize("gain", [30, 3000])
def test_a_large_value_that_nobody_attends_to_changes_nothing(device, gain):
    q, k, v = normal_head()
    q[:, 0], k[:, 0], k[1, 0] = 8, 0, -30
    v[1] *= gain
    assert dense_error(device, q, k, v) <= TOLERANCE


@pytest.mark.parametrize("gain", [4, 30, 1000])
@pytest.mark.parametrize("place", [(1, ...), (..., 5), (1, 5)], ids=["token", "channel", "element"])
@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_an_outlier(device, which, place, gain):
    qkv = normal_head()
    qkv[which][place] *= gain
    assert dense_error(device, *qkv) <= TOLERANCE


@pytest.mark.parametrize("seed", range(12))
def test_sinks_and_outliers_together(device, seed):
    (q, k, v), draw = normal_head(seed), random.Random(seed)
    direction = torch.nn.functional.normalize(normal_head(seed + 100)[0, 0], dim=0)
    pull, sink = 10 ** draw.uniform(-1, 1.7), draw.randrange(len(q))
    q, v = q + pull * direction, v + 1
    k[sink], v[sink] = direction * draw.uniform(6, 16) / SCALE / pull, 0
    for x in (q, k, v):
        x[draw.randrange(len(q))] *= 10 ** draw.uniform(0, 2)
    assert dense_error(device, q, k, v, kv_splits=draw.randint(1, 4)) <= OUTLIER_TOLERANCE


def test_an_outlier_keeps_only_its_own_block_in_16_bits():
    q, k, _ = normal_head()
    usual = reference_int8.rounded_pairs(q, k, SCALE)
    q[200], k[0] = q[200] * 100, k[0] * 100
    usual[3], usual[:, 0] = False, False
    assert usual.any() and torch.equal(reference_int8.rounded_pairs(q, k, SCALE), usual)


def test_a_rounded_step_may_raise_the_maximum(device):
    """The queries' centre makes one late block score far above the rest, with no large key."""
    q, k, v = normal_head()
    q, k = q + 4, k / 4
    k[600:620] += 0.5
    assert reference_int8.rounded_pairs(q, k, SCALE)[0, 9]
    for dtype in (torch.bfloat16, torch.float16):
        assert dense_error(device, q, k, v, dtype) <= TOLERANCE


@pytest.mark.parametrize(
    ("shape", "splits", "scale", "dtype"),
    [
        ((1, 1, 1), 1, 0.09, torch.bfloat16),
        ((2, 63, 3), 4, 0.09, torch.float16),
        ((1, 700, 1), 1, 0.0, torch.float16),
        ((1, 65, 2), 1, 0.0, torch.float16),
        ((3, 449, 2), 3, -0.1, torch.bfloat16),
        ((1, 4161, 2), 1, 0.12, torch.float16),
        ((1, 4161, 1), 2, 0.09, torch.bfloat16),
        ((2, 1100, 13), 1, 0.09, torch.bfloat16),
    ],
)
def test_the_kernels_round_as_the_reference_does(gpu, poisoned, among_nans, shape, splits, scale, dtype):
    """At this tau only the forced blocks are exact, so that no route is in doubt."""
    q, k, v = (among_nans((x + x[0, 0, 0]).to(dtype)) for x in inputs(*shape, 0.7, 0, gpu))
    sink = {"sink_start": 0, "sink_tokens": shape[1] // 3, "dense_sink_queries": True}
    out = poisoned(int8, q, k, v, scale=scale, tau=1e6, kv_splits=splits, **sink)
    assert error(out, rounded_as_the_kernels_do(q, k, v, scale, sink)) <= SAME_ROUNDING


def test_at_a_videos_length_only_the_rounding_differs(gpu):
    q, k, v = inputs(1, 32760, 2, 0.7, 0, gpu)
    (out, density), (expected, same) = (f(q, k, v, return_density=True) for f in (int8, jitattn.sol_attn))
    assert torch.equal(density, same) and error(out, expected.float()) <= TOLERANCE


@pytest.mark.parametrize("magnitude", [1e4, 1e9, 1e30])
def test_a_late_key_with_a_huge_score_wins(device, magnitude):
    q, k, v = inputs(1, 700, 1, 0, 0, device)
    k[:, 650] = 4
    out = int8((q.abs() + 1) * magnitude, k, v, sink_tokens=700)
    assert error(out, v[:, 650:651].float().expand_as(v)) <= TOLERANCE


def test_inputs_that_do_not_vary(device):
    q = torch.zeros(1, 300, 1, 128, dtype=torch.float16, device=device)
    assert torch.equal(int8(q, q + 7, q + 60000), q + 60000)


@pytest.mark.parametrize("which", range(3))
def test_a_nan_is_not_rounded_away(device, which):
    qkv = inputs(1, 700, 2, 0, 0, device)
    qkv[which][0, 100, 0, 5] = torch.nan
    out = int8(*qkv)
    assert out[0, 100, 0, 5].isnan() and out[:, :, 1].isfinite().all()


def test_graph_replays_follow_new_inputs(gpu, captured):
    q, k, v = inputs(1, 1000, 3, 0, 0, gpu)
    graph, out = captured(lambda: int8(q, k, v))
    q *= 4
    graph.replay()
    assert torch.equal(out, int8(q, k, v))


def test_the_extra_memory(gpu):
    q, k, v = inputs(1, 8192, 8, 0, 0, gpu)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = int8(q, k, v)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before < out.nbytes * (1 + 3 * 0.37)


def test_heads_of_64_run_in_16_bits_and_say_so_once(device, caplog):
    checks._without_int8.cache_clear()
    qkv = inputs(1, 300, 1, 0, 0, device, head_dim=64)
    for _ in range(2):
        assert torch.equal(int8(*qkv), jitattn.sol_attn(*qkv))
    assert sum("no INT8 kernel" in line for line in support.warnings_in(caplog)) == 1


@pytest.mark.parametrize("arch", ["sm90", "sm89", "sm120"])
def test_a_shapes_file_builds_only_what_it_names(arch):
    def variants(**fields):
        return {
            str(item.variant)
            for item in needed_by_calls({"arch": arch, "kernels": [{"op": "sol_attn", **fields}]})
        }

    assert not any("int8" in name or "head_dim" in name for name in variants())
    assert sum("int8" in name for name in variants(precision="int8", splits=1)) == 2
    assert variants(precision="int8", head_dim=64) == variants(head_dim=64)
