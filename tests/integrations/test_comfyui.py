"""The ComfyUI node. All but the first tests need COMFYUI to name a checkout of ComfyUI."""

import asyncio
import importlib
import json
import os
import runpy
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import support
import torch
import torch._dynamo.testing
import torch.nn.functional as F

from jitattn import sol_attn
from jitattn.cli import main
from jitattn.integrations import comfyui as integration
from jitattn.integrations._shared.video import orders, pieces
from jitattn.integrations._shared.video.calibration import ModelCalibration

NODE, CALIBRATE, OVERRIDE = "JitattnSolAttn", "JitattnCalibrateSolAttn", "optimized_attention_override"
WORKFLOW = json.loads((support.ROOT / "examples/comfyui/wan-text-to-video.json").read_text())
LAYERS, VIDEO, TEXT, STEPS = 2, 5 * 10 * 11, 20, 5
ALL_EXACT = -10.0


def error(out, expected):
    return ((out - expected).float().norm() / expected.float().norm()).item()


def patched(model, node=NODE, **inputs):
    """As ComfyUI calls a node, with the widgets' defaults, but sparse from the start and at any length."""
    node = integration.NODE_CLASS_MAPPINGS[node]
    widgets = {name: spec[1]["default"] for name, spec in node.INPUT_TYPES()["required"].items() if spec[1:]}
    (result,) = getattr(node(), node.FUNCTION)(
        model=model, **widgets | {"start_percent": 0, "min_tokens": 0} | inputs
    )
    return result


def mock_model(name="Network"):
    """Enough of a model for the node, with three blocks."""
    network = type(name, (torch.nn.Module,), {})()
    network.blocks = torch.nn.ModuleList(torch.nn.Identity() for _ in range(3))
    model = Mock(get_model_object=lambda _: network)
    model.clone.return_value = model
    return model


def begin_pass(model):
    """The node's attention over [B, T, H, D]. It gives None for a dense call."""
    *_, wrapper = model.add_wrapper_with_key.call_args.args
    executor = Mock(side_effect=lambda *args: args[-1][OVERRIDE])
    executor.class_obj.model_sampling.percent_to_sigma = lambda share: 1 - share
    executor.class_obj.diffusion_model = model.get_model_object("")
    override = wrapper(executor, torch.zeros(1), torch.tensor([0.5]), None, None, None, {})

    def attend(q, k, v, **options):
        out = override(lambda *x, **y: None, *(x.flatten(2) for x in (q, k, v)), q.shape[2], **options)
        return None if out is None else out.view(q.shape)

    return attend


def test_the_command_writes_a_file_that_offers_the_workflows_node(tmp_path, cli):
    for folder in (tmp_path, "", "~no-such-user/ComfyUI"):
        refused = cli("comfyui", folder)
        assert refused.code == 2 and "FOLDER must" in refused.err
    (tmp_path / "custom_nodes").mkdir()
    assert [cli("comfyui", tmp_path / part).code for part in ("", "custom_nodes")] == [0, 0]
    (path,) = (tmp_path / "custom_nodes").iterdir()
    node = runpy.run_path(str(path))["NODE_CLASS_MAPPINGS"][WORKFLOW["3"]["class_type"]]
    assert list(node.INPUT_TYPES()["required"]) == list(WORKFLOW["3"]["inputs"])


@pytest.mark.parametrize("kind", ["file", "link", "dangling link"])
def test_the_command_overwrites_nothing_that_it_did_not_write(tmp_path, cli, write, kind):
    (tmp_path / "custom_nodes").mkdir()
    path = tmp_path / "custom_nodes" / "jitattn_sol_attn.py"
    if kind != "file":
        path.symlink_to(tmp_path / "mine.py")
    if kind != "dangling link":
        path.write_text("mine")
    refused = cli("comfyui", tmp_path)
    assert refused.code == 2 and "move it away" in refused.err
    assert not path.exists() if kind == "dangling link" else path.read_text() == "mine"


@pytest.mark.parametrize(
    ("inputs", "kind"),
    [
        ({"tau": float("nan")}, ValueError),
        ({"end_percent": 80}, ValueError),
        ({"start_percent": 0.6, "end_percent": 0.5}, ValueError),
        ({"min_tokens": 0.5}, TypeError),
        ({"sink_tokens": -1}, ValueError),
        ({"precision": "fp8"}, ValueError),
        ({"dense_layers": 1}, TypeError),
        *(({"dense_layers": x}, ValueError) for x in ("first", "3", "-4", "2-1", "0-3", "0 1", "9" * 5000)),
        ({"calibration": "../secret.json"}, ValueError),
        ({"keep_order": 2}, ValueError),
        *(({"name": x, "node": CALIBRATE}, ValueError) for x in ("", "../up", "a/b", ".hidden", "a\n")),
        ({"budget": "time", "node": CALIBRATE}, ValueError),
        ({"value": -1, "node": CALIBRATE}, ValueError),
    ],
)
def test_bad_input_is_named(inputs, kind):
    with pytest.raises(kind, match=f"^{next(iter(inputs))} must"):
        patched(mock_model(), **inputs)


@pytest.mark.parametrize("precision", ["16bit", "int8"])
def test_the_precision_reaches_the_call(precision):
    q, k, v = torch.randn(3, 1, 300, 1, 128, dtype=torch.bfloat16)
    attend = begin_pass(patched(mock_model(), precision=precision, sink_tokens=5))
    sink = {"sink_start": 0, "sink_tokens": 5, "dense_sink_queries": True}
    assert torch.equal(attend(q, k, v), sol_attn(q, k, v, precision=precision, **sink))


def test_minimaxs_sinks_are_all_before_its_video_and_its_refiner_is_no_layer(seen):
    segments = [(0, 70, "text"), (70, 100, "cond"), (100, 130, "audio"), (130, 400, "video")]
    options = {"minimax_h3_layout": SimpleNamespace(seq_len=400, segments=segments)}
    attend = begin_pass(patched(mock_model("MiniMaxH3Model"), dense_layers="0, -1"))
    q, k, v = torch.randn(3, 1, 400, 1, 128, dtype=torch.bfloat16)
    assert attend(q[:, :70], k[:, :70], v[:, :70], transformer_options=options) is None
    outputs = [attend(q, k, v, transformer_options=options | {"block_index": i}) for i in range(3)]
    assert [out is not None for out in outputs] == [False, True, False] and seen == [(400, 0, 130)]


@pytest.mark.parametrize("kind", ["bool", "bias", "full", "by query", "by sample", "all hidden"])
def test_a_mask_is_served_if_it_only_hides_padding(kind, seen):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 300, 2, 128, dtype=torch.bfloat16)
    real = ((torch.arange(300) < 30) | (torch.arange(300) >= 100))[None, None, None]
    mask = {
        "bool": real,
        "bias": torch.zeros(2, 1, 1, 300).masked_fill(~real, -torch.inf),
        "full": real | True,
        "by query": real.expand(1, 1, 300, 300).tril(),
        "by sample": torch.cat([real, real | True]),
        "all hidden": real & False,
    }[kind]
    k, v = (
        x.masked_fill(~real[0, 0, 0, :, None, None], 50) if kind in ("bool", "bias") else x for x in (k, v)
    )
    out = begin_pass(patched(mock_model(), tau=ALL_EXACT, sink_start=10, sink_tokens=100))(q, k, v, mask=mask)
    assert seen == {"bool": [(230, 10, 30)], "bias": [(230, 10, 30)], "full": [(300, 10, 100)]}.get(kind, [])
    if seen:
        dense = F.scaled_dot_product_attention(*(x.transpose(1, 2).float() for x in (q, k, v)), mask)
        assert error(out, dense.transpose(1, 2)) < 0.005


@pytest.fixture(scope="module")
def comfy(tmp_path_factory):
    """ComfyUI, on the GPU if there is one, with its models and custom nodes in a new folder."""
    if not (checkout := os.environ.get("COMFYUI")):
        pytest.skip("COMFYUI names no checkout")
    base = tmp_path_factory.mktemp("comfyui")
    (base / "custom_nodes").mkdir()
    with pytest.raises(SystemExit, match="0"):
        main(["comfyui", str(base)])
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(checkout)
        options = ["--use-pytorch-cross-attention", "--base-directory", str(base)]
        patch.setattr(sys, "argv", ["main.py", *options] + ["--cpu"] * (not torch.cuda.is_available()))
        import comfy.options

        comfy.options.enable_args_parsing()
        importlib.import_module("utils")  # as main.py does, before `nodes` puts comfy/utils.py on the path
        import nodes

        asyncio.run(nodes.init_external_custom_nodes())
        for extra in ("model_advanced", "hunyuan", "images"):
            assert asyncio.run(nodes.load_custom_node(f"{checkout}/comfy_extras/nodes_{extra}.py"))
        comfy.base, comfy.nodes = base, nodes.NODE_CLASS_MAPPINGS
        yield comfy


@pytest.fixture
def seen(monkeypatch):
    """The tokens, and the sink's start and length, of each call of Sol-Attn."""
    calls = []

    def spy(q, k, v, **options):
        calls.append((q.shape[1], options["sink_start"], options["sink_tokens"]))
        return sol_attn(q, k, v, **options)

    monkeypatch.setattr(pieces, "sol_attn", spy)
    return calls


def small(comfy, name, dtype=torch.bfloat16, **config):
    """One of ComfyUI's models, as its loader would give it, with seeded weights and sharp attention."""
    model_config = getattr(comfy.supported_models, name)(config)
    model_config.set_inference_dtype(dtype, None)
    model = model_config.get_model({})
    torch.manual_seed(0)
    for key, weight in model.diffusion_model.named_parameters():
        if weight.dim() == 1:
            weight.data.fill_(0 if key.endswith("bias") else 1.5)
        else:
            weight.data.normal_(std=weight[0].numel() ** -0.5)
    return comfy.model_patcher.ModelPatcher(
        model, comfy.model_management.get_torch_device(), torch.device("cpu")
    )


def wan(comfy, **config):
    sizes = {"dim": 256, "num_heads": 2, "ffn_dim": 32, "text_dim": 16, "num_layers": LAYERS}
    return small(comfy, "WAN21_T2V", **{"image_model": "wan2.1", "model_type": "t2v"} | sizes | config)


def hunyuan(comfy):
    sizes = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 8, "context_in_dim": 16, "hidden_size": 128}
    sizes |= {"mlp_ratio": 0.25, "num_heads": 1, "depth": 1, "depth_single_blocks": LAYERS - 1}
    rest = {"axes_dim": [16, 56, 56], "theta": 256, "patch_size": [1, 2, 2], "qkv_bias": True}
    off = dict.fromkeys(("guidance_embed", "meanflow", "meanflow_sum", "use_cond_type_embedding"), False)
    rest |= {"image_model": "hunyuan_video", "vision_in_dim": None, "byt5": False}
    return small(comfy, "HunyuanVideo", **sizes, **rest, **off)


def mochi(comfy):
    sizes = {"in_channels": 12, "hidden_size_x": 128, "hidden_size_y": 32, "num_heads": 1, "depth": LAYERS}
    rest = {"t5_feat_dim": 16, "qk_norm": True, "learn_sigma": False, "use_t5": True, "timestep_scale": 1000}
    return small(comfy, "GenmoMochi", image_model="mochi_preview", mlp_ratio_x=96, **sizes, **rest)


def sample(comfy, model, steps=STEPS, cfg=1.0, **extra):
    generator = torch.Generator().manual_seed(1)
    text, pooled = (torch.randn(1, *shape, generator=generator) for shape in ((TEXT, 16), (8,)))
    prompt = [[extra.pop("text", text), {"pooled_output": pooled, **extra}]]
    negative = [[-text[:, :7], {"pooled_output": pooled}]]  # of another length, so it takes its own pass
    latent = {"samples": torch.zeros(1, 16, 5, 20, 22)}
    with torch.inference_mode():
        (out,) = comfy.nodes["KSampler"]().sample(
            model, 0, steps, cfg, "euler", "simple", prompt, negative, latent
        )
    return out["samples"]


def test_comfyui_loads_the_node_and_accepts_the_example_workflow(comfy):
    import execution

    assert comfy.nodes[NODE] is integration.NODE_CLASS_MAPPINGS[NODE]
    for node, key, folder in (
        ("1", "unet_name", "diffusion_models"),
        ("4", "clip_name", "text_encoders"),
        ("9", "vae_name", "vae"),
    ):
        (comfy.base / "models" / folder).mkdir(parents=True)
        (comfy.base / "models" / folder / WORKFLOW[node]["inputs"][key]).touch()
    valid, problem, _, details = asyncio.run(execution.validate_prompt("example", WORKFLOW, None))
    assert valid, (problem, details)


def test_a_sampler_runs_self_attention_on_sol_attn_and_the_original_model_stays_dense(comfy, seen, caplog):
    model = wan(comfy)
    dense = sample(comfy, model)
    rounding = error(sample(comfy, patched(model, tau=ALL_EXACT)), dense)
    assert seen == [(VIDEO, 0, 0)] * STEPS * LAYERS
    assert rounding < 0.01 and 3 * rounding < error(sample(comfy, patched(model)), dense) < 1
    assert torch.equal(sample(comfy, model), dense)
    assert not [record for record in caplog.records if record.name == "jitattn"]


@pytest.mark.parametrize(("start", "end", "sparse"), [(0.2, 1, 4), (0.21, 1, 3), (0.4, 0.8, 2), (0, 0.01, 1)])
def test_the_window_is_a_share_of_the_schedule_even_if_a_later_node_shifts_it(
    comfy, seen, start, end, sparse
):
    model = patched(wan(comfy, num_layers=1), start_percent=start, end_percent=end)
    sample(comfy, comfy.nodes["ModelSamplingSD3"]().patch(model, 2.0)[0])
    assert len(seen) == sparse


@pytest.mark.parametrize("other_first", [True, False])
def test_another_override_serves_the_dense_calls_in_either_order(comfy, seen, other_first):
    keys = []

    def other(backend, q, k, *args, **kwargs):
        keys.append(k.shape[1])
        return backend(q, k, *args, **kwargs)

    def with_other(model):
        model = model.clone()
        model.model_options["transformer_options"][OVERRIDE] = other
        return model

    model = wan(comfy, num_layers=1)
    model = (
        patched(with_other(model), start_percent=0.5)
        if other_first
        else with_other(patched(model, start_percent=0.5))
    )
    sample(comfy, model, steps=2)
    assert (keys, len(seen)) == ([VIDEO, TEXT, TEXT], 1)


def test_a_second_node_replaces_the_first(comfy, seen):
    sample(comfy, patched(patched(wan(comfy)), start_percent=0.5), steps=2)
    assert len(seen) == LAYERS


@pytest.mark.parametrize(
    ("build", "extra", "expected"),
    [
        (hunyuan, {}, (TEXT + VIDEO, 0, TEXT)),
        (hunyuan, {"attention_mask": (torch.arange(TEXT) < 7)[None].long()}, (7 + VIDEO, 0, 7)),
        (hunyuan, {"ref_latent": torch.ones(1, 16, 1, 20, 22)}, (TEXT + 110 + VIDEO, 0, TEXT + 110)),
        (mochi, {"attention_mask": (torch.arange(TEXT) < 7)[None].long()}, (VIDEO + 7, VIDEO, 7)),
    ],
)
def test_the_node_finds_the_text_of_a_known_model_and_drops_its_padding(
    comfy, seen, caplog, build, extra, expected
):
    model = build(comfy)
    dense = sample(comfy, model, steps=1, **extra)
    assert error(sample(comfy, patched(model, tau=ALL_EXACT), steps=1, **extra), dense) < 0.01
    assert seen == [expected] * LAYERS and not [x for x in caplog.records if x.name == "jitattn"]
    sample(comfy, patched(model, sink_start=-256, sink_tokens=256), steps=1, **extra)
    assert seen == [expected] * 2 * LAYERS and any("ignores sink_" in x for x in support.warnings_in(caplog))


def test_hunyuans_sink_is_where_its_text_is(comfy, monkeypatch):
    """In the first layer, only the text's keys depend on the prompt."""
    calls = []
    monkeypatch.setattr(pieces, "sol_attn", lambda q, k, v, **options: calls.append((k, options)) or q)
    model = patched(hunyuan(comfy), dense_layers="1")
    for text in (0, 1):
        sample(comfy, model, steps=1, text=torch.full((1, TEXT, 16), float(text)))
    (before, options), (after, _) = calls
    start, count = options["sink_start"], options["sink_tokens"]
    assert (before != after).any(3)[0, :, 0].nonzero()[:, 0].tolist() == list(range(start, start + count))


def test_an_unknown_joint_model_warns_without_sinks(caplog):
    for inputs, warnings in (({"sink_tokens": 5}, 0), ({}, 1)):
        patched(mock_model(), **inputs)
        assert sum("sink_tokens" in line for line in support.warnings_in(caplog)) == warnings


def vace(comfy):
    sizes = {"dim": 128, "num_heads": 1, "ffn_dim": 32, "text_dim": 16, "num_layers": 2}
    return small(
        comfy, "WAN21_Vace", image_model="wan2.1", model_type="vace", vace_layers=2, vace_in_dim=96, **sizes
    )


@pytest.mark.parametrize(
    ("build", "layers", "sparse"),
    [
        (hunyuan, "0", [False, True]),
        (hunyuan, "-1", [True, False]),
        (wan, "0-1", [False, False]),
        (vace, "0, 3", [False, True, True, False]),  # each block is followed by its control block
        (mochi, "1", [True, False]),
    ],
)
def test_listed_layers_stay_dense(comfy, seen, build, layers, sparse):
    calls = []

    def other(backend, q, k, *args, **kwargs):
        if max(k.shape) >= VIDEO:
            calls.append(len(seen) + len(calls))
        return backend(q, k, *args, **kwargs)

    model = patched(build(comfy), dense_layers=layers)
    model.model_options["transformer_options"][OVERRIDE] = other
    sample(comfy, model, steps=1, attention_mask=torch.ones(1, TEXT).long())
    assert [turn not in calls for turn in range(len(seen) + len(calls))] == sparse


def test_a_dense_run_writes_a_calibration_that_the_node_takes(comfy, monkeypatch):
    model, folder = wan(comfy), comfy.base / "models" / "sol_attn"
    dense, errors = sample(comfy, model, steps=2), []
    for value, file in ((0.02, "wan.json"), (0.3, "wan_2.json")):
        calibrating = patched(model, CALIBRATE, name="wan", value=value)
        for _ in range(2):
            assert torch.equal(sample(comfy, calibrating, steps=2), dense)
        layers = ModelCalibration.load(folder / file).transformers[0].layers
        assert len(layers) == LAYERS and all(layer.error <= value for layer in layers)
        errors.append(error(sample(comfy, patched(model, calibration=file), steps=2), dense))
    assert 3 * errors[0] < errors[1]
    assert comfy.nodes[NODE].INPUT_TYPES()["optional"]["calibration"][0] == ["none", "wan.json", "wan_2.json"]

    with pytest.raises(ValueError, match=r"another model: .* 2 layers, .* with 1"):
        patched(wan(comfy, num_layers=1), calibration="wan.json")
    with pytest.raises(ValueError, match=r"another model: .*WanModel.*HunyuanVideo"):
        patched(hunyuan(comfy), calibration="wan.json")
    with pytest.raises(ValueError, match="another model: its layer 0 has 2 heads"):
        sample(comfy, patched(wan(comfy, num_heads=4), calibration="wan.json", start_percent=0.9), steps=1)
    with pytest.raises(ValueError, match=r"no call of this run could be calibrated.* for min_tokens"):
        sample(comfy, patched(model, CALIBRATE, min_tokens=4096), steps=1)

    made, order = [], orders.sol_attn_order
    monkeypatch.setattr(orders, "sol_attn_order", lambda *x, **y: made.append(1) or order(*x, **y))
    (folder / "wan.json").write_text((folder / "wan_2.json").read_text().replace("raster", "content"))
    kept = patched(model, calibration="wan.json", keep_order=2, dense_layers="0")
    for videos in (1, 2):
        sample(comfy, kept, steps=3, cfg=2.0)
        assert len(made) == videos * 2 * 2  # at the first and the third step, for each pass


@pytest.mark.parametrize("cause", ["schedule", "min_tokens", "dtype", "head_dim", "mask"])
def test_a_run_that_stays_dense_is_unchanged_and_says_why(comfy, caplog, cause):
    config = {"dtype": {"dtype": torch.float32}, "head_dim": {"num_heads": 8}}.get(cause, {})
    inputs = {"schedule": {"start_percent": 0.2}, "min_tokens": {"min_tokens": VIDEO + 1}}.get(cause, {})
    model, extra = wan(comfy, **config), {}
    if cause == "mask":  # which weighs the text's tokens
        model, extra = hunyuan(comfy), {"attention_mask": torch.linspace(-1, 0, TEXT)[None]}
    assert torch.equal(sample(comfy, patched(model, **inputs), 1, **extra), sample(comfy, model, 1, **extra))
    (warning,) = (line for line in support.warnings_in(caplog) if "no call of Sol-Attn" in line)
    assert f"{LAYERS} for {cause}" in warning


@pytest.mark.parametrize(("heads", "rounds"), [(2, True), (4, False)])
def test_int8_changes_a_sample_a_little_unless_heads_are_of_64(comfy, seen, heads, rounds):
    model = wan(comfy, num_heads=heads)
    wide, narrow = (sample(comfy, patched(model, precision=x), steps=2) for x in ("16bit", "int8"))
    assert len(seen) == 4 * LAYERS and error(narrow, wide) < 0.025 and torch.equal(narrow, wide) != rounds


@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("skip_reshape", [False, True])
def test_each_layout_of_comfyuis_attention(comfy, skip_reshape, skip_output_reshape):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, VIDEO, 3, 128).to(comfy.model_management.get_torch_device(), torch.bfloat16)
    model = patched(wan(comfy, num_layers=1), sink_start=64, sink_tokens=70)
    attention, results = comfy.ldm.modules.attention.optimized_attention, []

    def attend(executor, *args, **kwargs):
        inputs = [x.transpose(1, 2) if skip_reshape else x.flatten(2) for x in (q, k, v)]
        for options in ({}, args[-1]):
            results.append(
                attention(
                    *inputs, 3, None, None, skip_reshape, skip_output_reshape, transformer_options=options
                )
            )
        return executor(*args, **kwargs)

    model.add_wrapper("apply_model", attend)
    sample(comfy, model, steps=1)
    dense, sparse = results
    assert dense.shape == sparse.shape
    expected = sol_attn(q, k, v, sink_start=64, sink_tokens=70, dense_sink_queries=True)
    assert torch.equal(sparse.transpose(1, 2) if skip_output_reshape else sparse.view(q.shape), expected)


def test_the_node_works_beside_torch_compile(comfy, seen):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    model, counter = wan(comfy, num_layers=1), torch._dynamo.testing.CompileCounter()
    expected = sample(comfy, patched(model, start_percent=0.3), steps=3)
    set_torch_compile_wrapper(model, backend=counter)
    sample(comfy, patched(model, start_percent=1, tau=2), steps=3)
    graphs = counter.frame_count
    torch.testing.assert_close(sample(comfy, patched(model, start_percent=0.3), steps=3), expected)
    assert len(seen) == 4 and counter.frame_count == graphs > 0
