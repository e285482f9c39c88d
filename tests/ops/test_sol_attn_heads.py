"""What may differ between Sol-Attn's heads and sides: tau, the tokens' order, and the sizes of q and k."""

import random

import oracles
import pytest
import torch
from test_sol_attn import TOLERANCE, check, dense, error
from test_sol_attn_int8 import SAME_ROUNDING, rounded_as_the_kernels_do

import jitattn
from jitattn.harness.problems.sol_attn import inputs
from jitattn.ops.sol_attn import reference
from jitattn.ops.sol_attn.call import Layout

pytestmark = pytest.mark.operators("sol_attn")


def grouped(device, batch, queries, keys, heads, kv_heads, head_dim=128, dtype=torch.bfloat16):
    q, k, v = (x.to(dtype) for x in inputs(batch, keys, heads, 0.7, 0, device, head_dim))
    return q[:, -queries:], k[:, :, :: heads // kv_heads], v[:, :, :kv_heads]


def shuffled(q, k):
    """An order at random, in which the queries' own keys stay the last."""
    (batch, keys, heads, _), generator = k.shape, torch.Generator().manual_seed(0)
    ranks = torch.rand(batch, heads, keys, generator=generator) + (torch.arange(keys) >= keys - q.shape[1])
    return ranks.argsort().to(k.device, torch.int32)


def rearranged(x, order):
    order = order.long().repeat_interleave(x.shape[2] // order.shape[1], 1)
    return x.gather(1, order.mT[..., None].expand_as(x))


@pytest.mark.parametrize("seed", range(3))
def test_the_forced_blocks_follow_the_definition(seed):
    draw = random.Random(seed)
    for _ in range(100):
        keys = draw.randint(1, 500)
        queries = draw.choice([keys, draw.randint(1, keys), max(keys - 32, 1)])
        start, is_dense = draw.randint(0, keys), draw.random() < 0.5
        sink = range(start, draw.randint(start, keys))
        forced = reference.forced_blocks(Layout.of(queries, keys, start, len(sink), is_dense), "cpu")
        assert torch.equal(forced, oracles.Sol.forced_blocks(queries, keys, sink, is_dense))


SIZES = [  # those of `grouped`, and the splits
    ((1, 1, 100, 2, 1), 1),
    ((2, 333, 333, 4, 2, 128, torch.float16), 3),
    ((1, 500, 1300, 3, 1, 64), 1),
    ((2, 640, 717, 2, 2, 64, torch.float16), 2),
    ((1, 200, 4300, 2, 1), 1),
]


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize(("sizes", "splits"), SIZES)
def test_each_head_has_its_tau_its_keys_and_their_order(device, poisoned, among_nans, sizes, splits, ordered):
    q, k, v = map(among_nans, grouped(device, *sizes))
    options = {
        "tau": torch.linspace(2, -0.5, q.shape[2], device=device),
        "order": shuffled(q, k) if ordered else None,
        "thresh_type": "diag" if splits == 1 else "exact",
    }
    result = poisoned(jitattn.sol_attn, q, k, v, kv_splits=splits, return_density=True, **options)
    check(result, q, k, v, scale=q.shape[3] ** -0.5, **options)


@pytest.mark.parametrize(
    ("sizes", "splits"),
    [((2, 2500, 2577, 12, 4), 2), ((1, 4161, 4161, 37, 37, 64), 1), ((1, 9000, 9000, 12, 12), 1)],
)
def test_heads_of_uneven_density_are_each_taken_once(gpu, poisoned, sizes, splits):
    """There are enough tiles that the persistent kernels take the heaviest heads first."""
    q, k, v = grouped(gpu, *sizes)
    options = {"tau": torch.arange(q.shape[2], device=gpu) * 7 % 5 / 2, "order": shuffled(q, k)}
    result = poisoned(jitattn.sol_attn, q, k, v, kv_splits=splits, return_density=True, **options)
    check(result, q, k, v, scale=q.shape[3] ** -0.5, **options)


@pytest.mark.parametrize("sink", [range(77), range(250, 400), range(850, 900)])
def test_sinks_count_in_keys(device, sink):
    q, k, v = grouped(device, 1, 600, 900, 2, 1)
    options = {"sink_start": sink.start, "sink_tokens": len(sink), "dense_sink_queries": True}
    result = jitattn.sol_attn(q, k, v, **options, return_density=True)
    check(result, q, k, v, sink=sink, dense_sink=True)


def test_in_any_order_exact_blocks_alone_are_dense_attention(device):
    q, k, v = grouped(device, 2, 300, 450, 4, 2)
    out = jitattn.sol_attn(q, k, v, tau=torch.tensor([-1e6], device=device), order=shuffled(q, k))
    assert error(out, dense(q, *(x.repeat_interleave(2, 2) for x in (k, v)))) <= TOLERANCE


@pytest.mark.parametrize("precision", ["16bit", "int8"])
@pytest.mark.parametrize(("queries", "keys"), [(400, 400), (130, 2200)])
def test_an_order_gives_the_bits_of_rearranged_inputs(device, poisoned, queries, keys, precision):
    q, k, v = grouped(device, 2, queries, keys, 4, 2)
    order = shuffled(q, k)[:1].expand(2, -1, -1)
    own = order[..., -queries:] - (keys - queries)
    out = poisoned(jitattn.sol_attn, q, k, v, order=order, precision=precision)
    moved = rearranged(q, own), rearranged(k, order), rearranged(v, order)
    assert torch.equal(rearranged(out, own), jitattn.sol_attn(*moved, precision=precision))


@pytest.mark.parametrize(("sizes", "splits"), [((2, 333, 900, 6, 2), 1), ((1, 2200, 2277, 2, 1), 2)])
def test_int8_rounds_grouped_and_longer_keys_as_the_reference_does(gpu, poisoned, among_nans, sizes, splits):
    q, k, v = (among_nans(x + x[0, 0, 0]) for x in grouped(gpu, *sizes))
    sink = {"sink_start": 0, "sink_tokens": 700, "dense_sink_queries": True}
    out = poisoned(jitattn.sol_attn, q, k, v, tau=1e6, kv_splits=splits, precision="int8", **sink)
    assert error(out, rounded_as_the_kernels_do(q, k, v, 128**-0.5, sink)) <= SAME_ROUNDING


@pytest.mark.parametrize("precision", ["16bit", "int8"])
def test_a_wrong_order_stays_inside_the_tensors(device, among_nans, precision):
    """Each place that is out of range counts as the nearest token, which here is the right one."""
    q, k, v = map(among_nans, grouped(device, 1, 200, 300, 2, 1))
    order = torch.arange(300, dtype=torch.int32, device=device)[None, None]
    order[..., 0], order[..., 100], order[..., 299] = -5, -(2**31), 2**31 - 1
    moved = [x.clone() for x in (k, v)]
    for x in moved:
        x[:, 100] = x[:, 0]
    out = jitattn.sol_attn(q, k, v, order=order, precision=precision)
    assert torch.equal(out, jitattn.sol_attn(q, *moved, precision=precision))


CALIBRATION = jitattn.Calibration([0.5, 2.0, 1.0, 0.0], ["content", "raster"])
SINK = {"sink_start": 70, "sink_tokens": 100}


def test_a_calibration_is_its_tau_and_the_order_of_the_calls_keys(device):
    q, k, v = grouped(device, 1, 700, 700, 4, 2)
    result = jitattn.sol_attn(q, k, v, calibration=CALIBRATION, return_density=True, **SINK)
    order = jitattn.sol_attn_order(q, k, calibration=CALIBRATION, **SINK)
    check(result, q, k, v, tau=CALIBRATION.tau, sink=range(70, 170), order=order)
    kept = jitattn.sol_attn(q, k.flip(1), v, calibration=CALIBRATION, order=order, return_density=True)
    check(kept, q, k.flip(1), v, tau=CALIBRATION.tau, order=order)


def test_a_calibration_of_the_defaults_changes_nothing(device):
    q, k, v = inputs(1, 500, 2, 0.7, 0, device)
    usual = jitattn.Calibration([1.0] * 2, ["raster"] * 2)
    assert torch.equal(jitattn.sol_attn(q, k, v, calibration=usual), jitattn.sol_attn(q, k, v))


def test_graph_replays_follow_a_new_tau_and_order(gpu, captured):
    q, k, v = grouped(gpu, 1, 3000, 3000, 4, 2)
    tau, order = torch.ones(4, device=gpu), shuffled(q, k)
    graph, out = captured(lambda: jitattn.sol_attn(q, k, v, tau=tau, order=order))
    tau[1], order[:] = 0.25, order.flip(1)
    graph.replay()
    assert torch.equal(out, jitattn.sol_attn(q, k, v, tau=tau, order=order))


@pytest.mark.parametrize("name", ["tau", "calibration"])
def test_one_compiled_graph_serves_every_setting_and_length(name):
    others = [jitattn.Calibration([x] * 4, [y] * 2) for x, y in ((3, "raster"), (0, "content"))]
    for each in (CALIBRATION, *others):
        each.on("cpu")

    def model(q, k, v, setting):
        return jitattn.sol_attn(q, k, v, **{name: setting})

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for i, setting in enumerate([0.5, 1.5, -1.0] if name == "tau" else [CALIBRATION, *others]):
        qkv = [x.contiguous() for x in grouped("cpu", 1, 300 + 50 * i, 400 + 90 * i, 4, 2)]
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert torch.equal(compiled(*qkv, setting), model(*qkv, setting))
