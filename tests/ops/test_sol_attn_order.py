import random

import pytest
import torch

import jitattn
from jitattn import Calibration, sol_attn_order
from jitattn.harness.problems.sol_attn_order import inputs, looseness

pytestmark = pytest.mark.operators("sol_attn_order")


def drawn(device, tokens, heads=2, group=1, head_dim=64, dtype=torch.bfloat16, batch=1):
    torch.manual_seed(tokens)
    return [x.to(device, dtype) for x in inputs(batch, tokens, heads, group, head_dim, "cpu")]


def assert_permutes(order, earlier=0, sink_start=0, sink_tokens=0):
    order, tokens = order.cpu(), torch.arange(order.shape[-1])
    assert order.dtype == torch.int32 and (order.sort().values == tokens).all()
    assert ((order < earlier) == (tokens < earlier)).all()
    sink = torch.isin(tokens // 64, torch.arange(sink_start, sink_start + sink_tokens) // 64)
    assert (order == tokens)[..., sink].all()


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_keys_on_a_line_are_sorted_into_blocks_whatever_the_queries_ignore(device, head_dim, dtype):
    torch.manual_seed(0)
    tokens = 37 * 64
    step = torch.stack([torch.randperm(tokens) // 64 for _ in range(2)], 1)
    q, k = torch.randn(1, tokens, 4, head_dim), 100 * torch.randn(1, tokens, 2, head_dim)
    q[..., :-8] = 0
    k[..., -8:] = step[..., None] + 100
    order = sol_attn_order(q.to(device, dtype), k.to(device, dtype)).cpu()
    assert_permutes(order)
    blocks = step.T.gather(1, order[0].long()).view(2, -1, 64)
    assert (blocks == blocks[..., :1]).all()


def test_each_head_of_each_sample_gets_tight_blocks_or_keeps_raster_order(device, among_nans, poisoned):
    q, k = drawn(device, 4133, heads=3, group=2, batch=2)
    calibration, raster = (
        Calibration([1] * 6, ["content", "raster", "content"]),
        torch.arange(4133).to(device),
    )
    order = poisoned(sol_attn_order, among_nans(q), among_nans(k), calibration=calibration)
    assert_permutes(order)
    assert (order[:, 1] == raster).all()
    assert torch.equal(order[:, ::2], sol_attn_order(q, k)[:, ::2])
    for b, h in ((0, 0), (1, 2)):
        ordered, unordered = (
            looseness(q[b, :, 2 * h :][:, :2], k[b, :, h], x) for x in (order[b, h], raster)
        )
        assert ordered < unordered / 4


def test_any_lengths_and_sinks_give_a_permutation_of_each_span(device):
    draw = random.Random(0)
    for tokens in [1, 63, 64, 65, 128, 129, 513, *(draw.randrange(1, 3000) for _ in range(20))]:
        q, k = drawn(device, tokens)
        earlier = draw.choice([0, draw.randrange(tokens)])
        count = draw.choice([0, 1, draw.randrange(tokens), tokens // 9, tokens])
        start = draw.randint(0, tokens - count)
        order = sol_attn_order(q[:, earlier:], k, sink_start=start, sink_tokens=count)
        assert_permutes(order, earlier, start, count)


@pytest.mark.parametrize("value", [0, 3, 1e-30, 1e30, torch.nan, torch.inf, -torch.inf])
def test_any_values_give_a_permutation(device, value):
    q, k = drawn(device, 2500, heads=5)
    k[:, :, 0] = k[:, ::2, 1] = k[:, 77, 2, 5] = q[:, :, 3] = value
    k[:, :, 4] *= value
    assert_permutes(sol_attn_order(q, k))


def test_a_long_order_is_the_same_each_time_and_in_a_graph(gpu, captured):
    q, k = drawn(gpu, 70001)
    calibration = Calibration([1, 1], ["content", "raster"])
    graph, order = captured(lambda: sol_attn_order(q, k, calibration=calibration))
    k.copy_(k.flip(1))
    expected = sol_attn_order(q, k, calibration=calibration)
    assert_permutes(expected)
    for _ in range(20):
        graph.replay()
        assert torch.equal(order, expected)


def test_a_calibration_may_be_first_used_in_a_graph(gpu, captured):
    q, k = drawn(gpu, 700)
    taus = iter([0.123, 0.456])
    graph, order = captured(
        lambda: sol_attn_order(q, k, calibration=Calibration([next(taus), 1], ["raster", "content"]))
    )
    graph.replay()
    assert order[0, 0].tolist() == list(range(700)) and torch.equal(order[0, 1], sol_attn_order(q, k)[0, 1])


def test_one_compiled_graph_serves_every_calibration_and_length(device):
    graphs = []
    compiled = torch.compile(
        lambda q, k, calibration: jitattn.sol_attn_order(q, k, calibration=calibration),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=True,
    )
    torch.compiler.reset()
    for tokens, order in ((300, ["raster", "content"]), (500, ["content", "raster"]), (129, ["content"] * 2)):
        (q, k), calibration = drawn(device, tokens), Calibration([tokens, 1], order)
        calibration.on(device)
        assert torch.equal(compiled(q, k, calibration), sol_attn_order(q, k, calibration=calibration))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("shape", "options", "kind", "message"),
    [
        ((1, 100, 4, 64), {"calibration": {}}, TypeError, "calibration must be"),
        ((1, 100, 4, 64), {"calibration": Calibration([1], ["raster"])}, ValueError, "is for 1 query heads"),
        ((1, 100, 4, 64), {"sink_tokens": 101}, ValueError, "sink_tokens must be from 0 to 100"),
        (
            (1, 100, 4, 64),
            {"sink_tokens": 9, "sink_start": 95},
            ValueError,
            "sink_start must be from 0 to 91",
        ),
        ((1, 99, 4, 64), {}, ValueError, "k's length must be from 100"),
        ((1, 100, 3, 64), {}, ValueError, "3 heads must divide"),
        ((1, 100, 4, 128), {}, ValueError, "k must have shape"),
    ],
)
def test_a_wrong_call_is_named(shape, options, kind, message):
    with pytest.raises(kind, match=message):
        sol_attn_order(torch.zeros(1, 100, 4, 64).bfloat16(), torch.zeros(shape).bfloat16(), **options)
