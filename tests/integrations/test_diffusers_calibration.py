"""Calibrating a whole model, its file, and the switch under it."""

import copy
import json
import pickle
import re
import time
from dataclasses import replace

import pytest
import support
import torch
import torch._dynamo.testing
from hypothesis import given, settings
from hypothesis import strategies as st

diffusers = pytest.importorskip("diffusers")

import video_models as models  # noqa: E402
from video_models import LAYERS, error  # noqa: E402

from jitattn import Calibration  # noqa: E402
from jitattn.integrations._shared.video import calibration as file_format  # noqa: E402
from jitattn.integrations._shared.video import orders, pieces, survey  # noqa: E402
from jitattn.integrations.diffusers import (  # noqa: E402
    ModelCalibration,
    calibrate_sol_attn,
    disable_sol_attn,
    enable_sol_attn,
    profile_sol_attn,
)

STORED = support.ROOT / "tests/integrations/calibration-v1.json"  # of `small()`


class LongWan(models.Wan):
    """Of 26 blocks. With nine, the error rises in steps too large to interpolate between two thresholds."""

    def more_inputs(self):
        return {"hidden_states": torch.randn(2, 4, 15, 20, 22)}


def small(heads=1):
    run = models.Wan(heads=heads)
    run.inputs = {name: x[:1] for name, x in run.inputs.items()}
    run.inputs["hidden_states"] = run.inputs["hidden_states"][:, :, :3]
    run.timesteps = lambda timestep: torch.tensor([timestep])
    return run


def reseeded(run):
    for parameter in run.model.parameters():
        parameter.data = parameter.data.flatten().roll(50).view_as(parameter)
    return run


def pipeline_of(run, **parts):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.WanPipeline(None, None, None, scheduler, run.model, **parts)
    pipeline.set_progress_bar_config(disable=True)
    text = run.inputs["encoder_hidden_states"]
    request = {"prompt_embeds": text, "negative_prompt_embeds": -text, "output_type": "latent"}
    return pipeline, request | {"height": 128, "width": 320, "num_frames": 5, "num_inference_steps": 4}


@pytest.mark.parametrize("card", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("kind", "budget"),
    [(LongWan, {"error": 0.1}), (models.Hunyuan, {"density": 0.7}), (models.Cosmos3Sound, {"error": 0.2})],
)
def test_each_layer_keeps_its_budget_and_the_run_stays_dense(kind, budget, card):
    run, outputs = kind(card, heads=1), []
    dense, processors = run(), run.model.attn_processors
    calibration = calibrate_sol_attn(run.model, lambda: outputs.append(run()), progress=False, **budget)
    assert torch.equal(outputs[0], dense) and run.model.attn_processors == processors

    profile = profile_sol_attn(
        run.model, run, taus=[1], errors=[], calibration=calibration, precisions=["16bit"]
    )
    ((name, value),) = budget.items()
    for row, layer in zip(profile.calibrated, calibration.transformers[0].layers, strict=True):
        assert getattr(layer, name) <= value + 1e-6 and layer.density < 1
        assert (row.error, row.density) == pytest.approx((layer.error, layer.density), rel=0.2)
        assert row.error <= budget.get("error", 1)
        assert kind is not LongWan or 0.07 < layer.error <= 0.08  # a fifth is kept back, once
    calls = enable_sol_attn(run.model, dense_steps=0, calibration=calibration)
    assert 0 < error(run(), dense) < 0.5 and calls == {"dense_layers": 1, "sparse": LAYERS - 1}


def test_the_manuals_example_calibrates_both_transformers_from_a_few_calls(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    measured, measure = [], survey.measure
    monkeypatch.setattr(survey, "measure", lambda *x, **y: measured.append(1) or measure(*x, **y))
    second = reseeded(small()).model
    pipeline, request = pipeline_of(small(), transformer_2=second, boundary_ratio=0.6)
    blocks = re.findall(r"```python\n(.*?)```", (support.ROOT / "docs/diffusers.md").read_text(), re.S)
    scope = {"pipeline": pipeline, "request": request}
    exec(next(block for block in blocks if "calibrate_sol_attn" in block), scope)
    out, progress = capsys.readouterr()
    assert "4/4" in progress and f"{2 * LAYERS} of {2 * LAYERS} layers measured" in progress
    assert f"transformer_2: {LAYERS} of {LAYERS} layers calibrated" in out
    assert len(measured) == 3 * LAYERS  # of the second's four calls, two; of the first's two, one

    (path,) = tmp_path.iterdir()
    chosen = [[x.calibration for x in each.layers] for each in scope["calibration"].transformers]
    loaded = ModelCalibration.load(path)
    assert chosen[0] != chosen[1] and path.stat().st_size < 8000
    assert [loaded.layers_for(x, "", LAYERS) for x in (pipeline.transformer, second)] == chosen
    blind = replace(loaded, transformers=tuple(x._replace(weights=()) for x in loaded.transformers))
    enable_sol_attn(pipeline, calibration=blind)
    with pytest.raises(ValueError, match="do not tell which"):
        enable_sol_attn(second, calibration=blind)


def test_a_model_that_a_pipeline_has_run_can_be_saved_and_keeps_nothing_of_an_earlier_switch():
    run = small()
    pipeline, request = pipeline_of(run)
    calibration = calibrate_sol_attn(pipeline, lambda: pipeline(**request), error=0.2)
    assert b"jitattn" not in pickle.dumps(run.model)
    enable_sol_attn(pipeline, calibration=calibration, dense_share=0, keep_order=2)
    pipeline(**request)
    saved, sparse = pickle.dumps(run.model), run()
    disable_sol_attn(pipeline)
    assert b"jitattn" not in pickle.dumps(run.model)
    run.model = pickle.loads(saved)
    assert torch.equal(run(), sparse)


def test_a_layer_that_was_not_measured_stays_dense():
    run = small()
    calibration = ModelCalibration.load(STORED)
    (part,) = calibration.transformers
    calibration = replace(calibration, transformers=(part._replace(layers=(None, *part.layers[1:])),))
    calls = enable_sol_attn(run.model, dense_steps=0, dense_layers=0, calibration=calibration)
    run()
    assert calls == {"calibration": 1, "sparse": LAYERS - 1}


def test_each_pass_keeps_its_own_order_until_it_is_old_or_no_longer_fits(monkeypatch):
    used, sol_attn = [], pieces.sol_attn
    monkeypatch.setattr(pieces, "sol_attn", lambda *x, **y: used.append(y["order"]) or sol_attn(*x, **y))
    run = small()
    pipeline, request = pipeline_of(run)
    enable_sol_attn(pipeline, dense_steps=0, dense_layers=LAYERS - 1, calibration=STORED, keep_order=3)

    def turns():
        ids = [id(order) for order in used]
        return [ids.index(x) for x in ids]

    for _ in range(2):
        pipeline(**request)
    assert turns() == [0, 1, 0, 1, 0, 1, 6, 7, 8, 9, 8, 9, 8, 9, 14, 15]
    assert not run.model.jitattn_sol_attn.clock.orders.kept

    used.clear()
    run(900), run(800)
    run.inputs["hidden_states"] = run.inputs["hidden_states"][:, :, :2]
    run(700), run(600), run(900)
    assert turns() == [0, 0, 2, 2, 4]
    for _ in range(6):
        run(900)
    assert len(run.model.jitattn_sol_attn.clock.orders.kept) == orders._PASSES
    assert not copy.deepcopy(run.model).jitattn_sol_attn.clock.orders.kept


def test_compiled_blocks_have_one_graph_for_calibrating_and_for_every_calibration():
    run, backend = small(), torch._dynamo.testing.CompileCounter()
    torch.compiler.reset()
    run.model.compile_repeated_blocks(fullgraph=True, backend=backend)
    made = calibrate_sol_attn(run.model, run, error=0.2, progress=False)
    for options in ({}, {"calibration": made}, {"calibration": STORED, "keep_order": 2, "precision": "int8"}):
        enable_sol_attn(run.model, dense_steps=0, **options)
        with torch.compiler.set_stance("force_eager"):
            expected = [run(900), run(800)]
        torch.testing.assert_close([run(900), run(800)], expected)
    assert backend.frame_count == 1


def test_a_file_for_another_model_says_what_differs(caplog):
    for model, cause in (
        (small(heads=2).model, "its layer 0 has 1 heads, and this one's has 2"),
        (models.Hunyuan(heads=1).model, "WanTransformer3DModel.* this is .*HunyuanVideo"),
    ):
        with pytest.raises(ValueError, match=f"^calibration is for another model: .*{cause}"):
            enable_sol_attn(model, calibration=STORED)
    shorter = small().model
    del shorter.blocks[0]
    with pytest.raises(ValueError, match=f"with {LAYERS} layers, and this is .* with {LAYERS - 1}"):
        enable_sol_attn(shorter, calibration=STORED)

    caplog.clear()
    same = small()
    made = calibrate_sol_attn(same.model, same, error=0.1, progress=False)
    same.model.fuse_qkv_projections()
    enable_sol_attn(same.model.to(torch.float8_e4m3fn), calibration=made)
    assert "another checkpoint" not in caplog.text
    enable_sol_attn(reseeded(small()).model, calibration=made)
    assert "for another checkpoint" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_version_1_opens_as_any_editor_saves_it_and_is_saved_unchanged(tmp_path, encoding):
    path = tmp_path / "edited.json"
    path.write_text(json.dumps(json.loads(STORED.read_text()), indent=4), encoding, newline="\r\n")
    loaded = ModelCalibration.load(path)
    assert loaded.transformers[0].layers[0].calibration == Calibration([0.5], ["content"])
    loaded.save(path)
    assert path.read_text() == STORED.read_text() and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("]}\n", "", "damaged, or is not JSON: .*line"),
        ("{", "[" * 10**5, "damaged"),
        ('"format"', '"kind"', "not a calibration of a model"),
        ('"version": 1', '"version": 2', "version is 2.* upgrade"),
        ('"diag"', '"full"', "thresh_type must"),
        ('"layers"', '"blocks"', r"transformers\[0\] lacks the key 'layers'"),
        ('"tau"', '"taus": 1, "tau"', "has the unknown key 'taus'"),
        ("[0.5]", "[NaN]", r"in transformers\[0\].layers\[0\], tau\[0\] must"),
        ('"content"', '"morton"', r"order\[0\] must"),
        ('"weights": [[', '"weights": [[1, ', "weights must"),
        ('"error": ', '"error": -', "error must"),
    ],
    ids=lambda value: value[:12],
)
def test_a_damaged_file_is_named_with_its_fault(tmp_path, old, new, cause):
    (path := tmp_path / "wan.json").write_text(STORED.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"^calibration '.*wan.json' cannot be used: .*{cause}"):
        ModelCalibration.load(path)


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(path := tmp_path / "weights.safetensors", "wb") as stream:
        stream.truncate(2**36)
    start = time.process_time()
    with pytest.raises(ValueError, match="larger than 4 MiB"):
        ModelCalibration.load(path)
    assert time.process_time() - start < 1


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.data(), st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from([[], {}])
)
def test_any_value_in_any_place_is_refused_or_usable(data, value):
    whole = parent = json.loads(STORED.read_text())
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not isinstance(parent[key], (dict, list)) or not data.draw(st.integers(0, 4)):
            break
        parent = parent[key]
    parent[key] = value
    try:
        calibration = file_format._parse(json.dumps(whole).encode())
    except ValueError:
        return
    assert str(calibration) == str(file_format._parse(calibration._text().encode()))


def test_bad_input_is_named_and_leaves_the_model_as_it_was():
    run = small()
    processors = run.model.attn_processors
    for options, kind, message in (
        ({}, TypeError, "give either error or density"),
        ({"error": -1}, ValueError, "error must"),
        ({"density": 0.01}, ValueError, "density must be at least"),
        ({"error": 0.1, "dense_steps": 1}, ValueError, f"run must .* {LAYERS} for dense_steps"),
        ({"error": 0.1, "run": lambda: 1 / 0}, ZeroDivisionError, "division"),
    ):
        with pytest.raises(kind, match=f"^{message}"):
            calibrate_sol_attn(run.model, **{"run": run, **options})
    for options, kind in (
        ({"calibration": Calibration([1], ["raster"])}, TypeError),
        ({"tau": 1.0, "calibration": STORED}, ValueError),
        ({"thresh_type": "exact", "calibration": STORED}, ValueError),
        ({"keep_order": 0, "calibration": STORED}, ValueError),
        ({"keep_order": 2}, ValueError),
    ):
        with pytest.raises(kind, match=f"^{next(iter(options))} must"):
            enable_sol_attn(run.model, **options)
    assert run.model.attn_processors == processors
