"""`precision="int8"` against the oracle, and its kernels against the reference that rounds as they do."""

import oracles
import pytest
import support
import torch

import jitattn
from jitattn.harness.problems.sol_attn import inputs
from jitattn.ops.sol_attn import checks, reference, reference_int8
from jitattn.shapes.needs import needed_by_calls

pytestmark = pytest.mark.operators("sol_attn")

TOLERANCE = 0.025  # relative L2
SAME_ROUNDING = 0.004
LARGE = torch.ones(128).index_fill(0, torch.tensor([3, 40, 77, 100]), 20)
HARD = {
    "plain": lambda q, k, v: (q, k, v),
    "key offset": lambda q, k, v: (q, k + 20 * k[0, 0, 0], v),
    "value offset": lambda q, k, v: (q, k, v + 3),
    "large query channels": lambda q, k, v: (q * LARGE, k, v),
    "large key channels": lambda q, k, v: (q, k * LARGE, v),
    "large channels in all": lambda q, k, v: (q * LARGE, k * LARGE, v * LARGE),
    "sharp": lambda q, k, v: (q * 4, k, v),
    "very sharp": lambda q, k, v: (q * 8, k, v),
    "flat": lambda q, k, v: (q * 0.05, k, v),
    "one key for all": lambda q, k, v: (q + 1, k.index_fill(1, torch.tensor([70]), 0.8), v),
}


def error(out, expected):
    return ((out.cpu().float() - expected.cpu()).norm() / expected.cpu().norm()).item()


def int8(*qkv, **options):
    return jitattn.sol_attn(*qkv, precision="int8", **options)


@pytest.mark.parametrize("kind", HARD)
def test_hard_inputs(device, kind):
    q, k, v = (x.bfloat16() for x in HARD[kind](*inputs(1, 1100, 1, 0, 0, "cpu")))
    out, head = int8(*(x.to(device) for x in (q, k, v)))[0, :, 0].cpu(), [x[0, :, 0] for x in (q, k, v)]
    margins = oracles.Sol.margins(*head[:2], 128**-0.5, 1.0, False)
    forced = oracles.Sol.forced_blocks(len(margins), 0, 0, False, "cpu")
    rows = ((margins.abs() > 0.02) | forced).all(1).repeat_interleave(64)[:1100]
    expected = oracles.Sol.attend(*head, (margins > 0) | forced, 128**-0.5)
    assert rows.sum() > 500 and 0.001 < error(out[rows], expected[rows]) <= TOLERANCE


@pytest.mark.parametrize(
    ("shape", "splits", "scale", "dtype"),
    [
        ((1, 1, 1), 1, 0.09, torch.bfloat16),
        ((2, 63, 3), 4, 0.09, torch.float16),
        ((1, 65, 2), 1, 0.0, torch.float16),
        ((3, 449, 2), 3, -0.5, torch.bfloat16),
        ((1, 4161, 2), 1, 0.5, torch.float16),
        ((1, 4161, 1), 2, 0.09, torch.bfloat16),
        ((2, 1100, 13), 1, 0.09, torch.bfloat16),
    ],
)
def test_the_kernels_round_as_the_reference_does(gpu, poisoned, among_nans, shape, splits, scale, dtype):
    """At this tau only the forced blocks are exact, so that no route is in doubt."""
    q, k, v = (among_nans(x.to(dtype)) for x in inputs(*shape, 0.7, 0, gpu))
    sink = {"sink_start": 0, "sink_tokens": shape[1] // 3, "dense_sink_queries": True}
    out = poisoned(int8, q, k, v, scale=scale, tau=1e6, kv_splits=splits, **sink)
    routing = (scale, 1e6, False, 0, -(-sink["sink_tokens"] // 64), True)
    assert error(out, reference.sol_attn(q, k, v, *routing, reference_int8.attend)[0]) <= SAME_ROUNDING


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
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before < out.nbytes * (1 + 3 * 0.71)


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
