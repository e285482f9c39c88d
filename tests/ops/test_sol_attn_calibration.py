import copy
import json
import pickle

import pytest
import torch
import torch.nn.functional as F

import jitattn
from jitattn import Calibration
from jitattn.ops.sol_attn import calibrate
from jitattn.ops.sol_attn.curves import TAUS, Curves, choose


def mixed_heads(queries, keys, device="cpu", seed=0, group=1, batch=1):
    """KV head 0 has scattered clusters, which content order gathers. In head 1, queries come in runs
    that attend to a run of keys, and only channels that queries hardly read tell keys apart."""
    generator = torch.Generator().manual_seed(seed)
    q, k, v = (torch.randn(batch, keys, heads, 64, generator=generator) for heads in (2 * group, 2, 2))
    centres = torch.randn(8, 64, generator=generator)
    scattered = centres[torch.randint(8, (keys,), generator=generator)]
    runs = torch.randn(keys // 64 + 1, 64, generator=generator).repeat_interleave(64, 0)[:keys]
    shared = torch.stack([scattered, runs], 1)
    q, k, v = 0.3 * q + 0.7 * shared.repeat_interleave(group, 1), 0.3 * k + shared, v + shared
    return [x.bfloat16().to(device) for x in (q[:, -queries:], k, v)]


def outcome(q, k, v, **options):
    out, density = jitattn.sol_attn(q, k, v, return_density=True, **options)
    exact = (x.double().transpose(1, 2) for x in (q, k, v))
    dense = F.scaled_dot_product_attention(*exact, scale=options.get("scale"), enable_gqa=True).transpose(
        1, 2
    )
    squares = (out - dense).square().sum((0, 1, 3)) / dense.square().sum((0, 1, 3))
    return squares.mean().sqrt().item(), density.mean().item()


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (700, 700, {}),
        (500, 830, {"thresh_type": "exact", "scale": 0.05}),
        (600, 700, {"sink_start": 200, "sink_tokens": 70, "dense_sink_queries": True}),
    ],
)
def test_curves_of_every_row_are_what_the_call_gives(device, queries, keys, options, monkeypatch):
    monkeypatch.setattr(calibrate, "_SCORES_AT_ONCE", 3 * queries * keys)
    inputs = mixed_heads(queries, keys, device, group=2, batch=2)
    curves = calibrate.measure(*inputs, rows=queries, **options)
    for choice in (
        Calibration([2, 1.5, 3, 8], ["raster", "content"]),
        Calibration([16] * 4, ["content"] * 2),
    ):
        expected = outcome(*inputs, calibration=choice, **options)
        assert curves.predict(choice) == pytest.approx(expected, rel=0.02)
    assert curves.predict(1.0) == pytest.approx(outcome(*inputs, **options), rel=0.02)


def test_a_calibration_keeps_its_error_on_other_inputs_with_fewer_blocks(device):
    seen, unseen = mixed_heads(2048, 2048, device), mixed_heads(2200, 2200, device, seed=1)
    calibration = jitattn.calibrate_sol_attn(*seen, error=0.05)
    assert calibration == jitattn.calibrate_sol_attn(*seen, error=0.05)
    assert calibration.order == ("content", "raster")
    assert outcome(*seen, calibration=calibration)[0] < 0.044
    error, density = outcome(*unseen, calibration=calibration)
    default_error, default_density = outcome(*unseen)
    assert error < default_error / 2
    assert density < default_density


def test_a_density_is_met(device):
    inputs = mixed_heads(2048, 2048, device)
    calibration = jitattn.calibrate_sol_attn(*inputs, density=0.3)
    assert 0.26 < outcome(*inputs, calibration=calibration)[1] < 0.31
    assert outcome(*inputs, calibration=jitattn.calibrate_sol_attn(*inputs, error=0))[0] < 0.004


def drawn_curves(seed, heads, kv_heads):
    generator = torch.Generator().manual_seed(seed)
    density = torch.linspace(1, 0.02, len(TAUS), dtype=torch.float64).expand(heads, 2, -1)
    size, power = torch.rand(2, heads, 2, 1, generator=generator)
    return Curves(size**2 * (1 - density) ** (2 + 8 * power), density, kv_heads)


@pytest.mark.parametrize("seed", range(5))
def test_layers_share_a_budget_and_beat_any_one_threshold(seed):
    layers = [drawn_curves(seed, 6, 2), drawn_curves(seed + 100, 6, 6)]

    def totals(choices):
        errors, densities = zip(*map(Curves.predict, layers, choices), strict=True)
        return (sum(x * x for x in errors) / 2) ** 0.5, sum(densities) / 2

    error, density = totals([1.0, 1.0])
    for budget, limit, other in (("error", error, density), ("density", density, error)):
        found = totals(choose(layers, margin=0, **{budget: limit}))
        spent, gained = found if budget == "error" else found[::-1]
        assert 0.98 * limit < spent <= limit * (1 + 1e-9)
        assert gained < other


def test_a_fifth_of_the_error_is_kept_back_for_other_inputs():
    curves = drawn_curves(0, 16, 16)
    assert curves.predict(choose([curves], error=0.1)[0])[0] == pytest.approx(0.08, rel=0.02)


def test_a_budget_to_spare_is_not_spent_on_the_worse_order():
    density = torch.full((1, 2, len(TAUS)), 0.02)
    for errors, order in (([0.25, 0.01], "content"), ([0.01, 0.01], "raster")):
        curves = Curves(torch.tensor(errors)[:, None].expand_as(density), density, 1)
        assert choose([curves], error=1)[0].order == (order,)


def test_curves_pool_over_calls_and_join_over_heads():
    first, second = drawn_curves(0, 4, 2), drawn_curves(1, 4, 2)
    pooled = (first.predict(1.0)[0] ** 2 + second.predict(1.0)[0] ** 2) / 2
    assert Curves.mean([first, second]).predict(1.0)[0] ** 2 == pytest.approx(pooled)
    (whole,) = choose([Curves.join([first, second])], error=0.1)
    assert [whole.share(rank, 2) for rank in (0, 1)] == choose([first, second], error=0.1)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({}, TypeError, "either error or density"),
        ({"error": 0.1, "density": 0.1}, TypeError, "either error or density"),
        ({"error": torch.nan}, ValueError, "error must be finite"),
        ({"error": "low"}, TypeError, "error must be a number"),
        ({"density": 1.5}, ValueError, "density must be above 0"),
        ({"density": 0.1}, ValueError, r"density must be at least 0\.6[123]"),
        ({"error": 0.1, "margin": 1}, ValueError, "margin must be"),
        ({"error": 0.1, "rows": 0}, ValueError, "rows must be 1 or more"),
        ({"error": 0.1, "sink_tokens": 300}, ValueError, "sink_tokens must be"),
    ],
)
def test_a_wrong_budget_is_named(options, kind, message):
    with pytest.raises(kind, match=message):
        jitattn.calibrate_sol_attn(*mixed_heads(256, 256), **options)


def test_the_choice_depends_on_neither_the_values_scale_nor_the_layout(device):
    q, k, v = (x[:, :, :1] for x in mixed_heads(500, 500, device))
    expected = jitattn.calibrate_sol_attn(q, k, v, error=0.1)
    for values in (v * 2.0**80, v * 2.0**-80, v.contiguous().view(1, 500, 64, 1).mT):
        assert jitattn.calibrate_sol_attn(q, k, values, error=0.1) == expected


def test_values_that_are_not_finite_are_refused():
    q, k, v = mixed_heads(256, 256)
    k[0, 7, 1, 3] = torch.nan
    with pytest.raises(ValueError, match="head 1 is not"):
        jitattn.calibrate_sol_attn(q, k, v, error=0.1)


def test_a_calibration_is_plain_data():
    calibration = Calibration([1, -0.5, 2, 3], ["content", "raster"])
    calibration.on("cpu")
    from_json = Calibration.from_dict(json.loads(json.dumps(calibration.to_dict())))
    assert {from_json, pickle.loads(pickle.dumps(calibration)), copy.deepcopy(calibration)} == {calibration}
    with pytest.raises(AttributeError):
        calibration.tau = (1.0,) * 4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "must have the keys"),
        ({"tau": [1]}, "must have the keys"),
        ({"tau": 1, "order": ["raster"]}, "tau must be a list"),
        ({"tau": [1, True], "order": ["raster"]}, r"tau\[1\] must be a number"),
        ({"tau": [torch.nan], "order": ["raster"]}, r"tau\[0\] must be from"),
        ({"tau": [10**400], "order": ["raster"]}, r"tau\[0\] must be from"),
        ({"tau": [1], "order": ["morton"]}, r"order\[0\] must be"),
        ({"tau": [1, 1, 1], "order": ["raster"] * 2}, "got 3 and 2"),
        ({"tau": [], "order": []}, "got 0 and 0"),
    ],
)
def test_damaged_data_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        Calibration.from_dict(data)
