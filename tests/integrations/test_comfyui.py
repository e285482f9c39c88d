"""The ComfyUI node. All but the first tests need COMFYUI to name a checkout of ComfyUI."""

import asyncio
import importlib
import json
import os
import runpy
import sys
from unittest.mock import Mock

import pytest
import support
import torch

from jitattn import sol_attn
from jitattn.cli import main
from jitattn.integrations import comfyui as integration

NODE, OVERRIDE = "JitattnSolAttn", "optimized_attention_override"
WORKFLOW = json.loads((support.ROOT / "examples/comfyui/wan-text-to-video.json").read_text())
LAYERS, VIDEO, TEXT, STEPS = 2, 5 * 10 * 11, 20, 5
ALL_EXACT = -10.0


def error(out, expected):
    return ((out - expected).float().norm() / expected.float().norm()).item()


def patched(model, **inputs):
    """As ComfyUI calls a node, with the widgets' defaults, but sparse from the start and at any length."""
    node = integration.NODE_CLASS_MAPPINGS[NODE]
    widgets = {name: spec[1]["default"] for name, spec in node.INPUT_TYPES()["required"].items() if spec[1:]}
    (result,) = getattr(node(), node.FUNCTION)(
        model=model, **widgets | {"start_percent": 0, "min_tokens": 0} | inputs
    )
    return result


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
    ],
)
def test_bad_input_is_named(inputs, kind):
    with pytest.raises(kind, match=f"^{next(iter(inputs))} must"):
        patched(None, **inputs)


@pytest.mark.parametrize("precision", ["16bit", "int8"])
def test_the_precision_reaches_the_call(precision):
    *_, wrapper = patched(Mock(), precision=precision, sink_tokens=5).add_wrapper_with_key.call_args.args
    q, k, v = torch.randn(3, 1, 300, 1, 128, dtype=torch.bfloat16)
    out = wrapper.__self__.attend(True, None, None, *(x.flatten(2) for x in (q, k, v)), 1)
    sink = {"sink_start": 0, "sink_tokens": 5, "dense_sink_queries": True}
    assert torch.equal(out, sol_attn(q, k, v, precision=precision, **sink).flatten(2))


@pytest.fixture(scope="module")
def comfy(tmp_path_factory):
    """ComfyUI on the CPU, with its models and custom nodes in a new folder, and the node installed there."""
    if not (checkout := os.environ.get("COMFYUI")):
        pytest.skip("COMFYUI names no checkout")
    base = tmp_path_factory.mktemp("comfyui")
    (base / "custom_nodes").mkdir()
    with pytest.raises(SystemExit, match="0"):
        main(["comfyui", str(base)])
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(checkout)
        patch.setattr(
            sys, "argv", ["main.py", "--cpu", "--use-pytorch-cross-attention", "--base-directory", str(base)]
        )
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

    monkeypatch.setattr(integration, "sol_attn", spy)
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
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def wan(comfy, **config):
    sizes = {"dim": 256, "num_heads": 2, "ffn_dim": 32, "text_dim": 16, "num_layers": LAYERS}
    return small(comfy, "WAN21_T2V", **{"image_model": "wan2.1", "model_type": "t2v"} | sizes | config)


def hunyuan(comfy):
    sizes = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 8, "context_in_dim": 16, "hidden_size": 128}
    sizes |= {"mlp_ratio": 0.25, "num_heads": 1, "depth": 1, "depth_single_blocks": LAYERS - 1}
    rest = {"axes_dim": [16, 56, 56], "theta": 256, "patch_size": [1, 2, 2], "qkv_bias": True}
    off = dict.fromkeys(("guidance_embed", "byt5", "meanflow"), False)
    return small(comfy, "HunyuanVideo", image_model="hunyuan_video", **sizes, **rest, **off)


def sample(comfy, model, steps=STEPS, **extra):
    generator = torch.Generator().manual_seed(1)
    text, pooled = (torch.randn(1, *shape, generator=generator) for shape in ((TEXT, 16), (8,)))
    prompt = [[text, {"pooled_output": pooled, **extra}]]
    latent = {"samples": torch.zeros(1, 16, 5, 20, 22)}
    with torch.inference_mode():
        (out,) = comfy.nodes["KSampler"]().sample(
            model, 0, steps, 1.0, "euler", "simple", prompt, prompt, latent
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


def test_joint_attention_takes_sinks_and_warns_without_them(comfy, seen, caplog):
    model = hunyuan(comfy)
    dense = sample(comfy, model, steps=1)
    exact = patched(model, tau=ALL_EXACT, sink_start=-TEXT, sink_tokens=TEXT, min_tokens=TEXT + 1)
    assert error(sample(comfy, exact, steps=1), dense) < 0.01
    assert seen == [(VIDEO + TEXT, VIDEO, TEXT)] * LAYERS
    assert not any("sink_tokens" in line for line in support.warnings_in(caplog))
    patched(model)
    assert any("sink_tokens" in line for line in support.warnings_in(caplog))


@pytest.mark.parametrize("cause", ["schedule", "min_tokens", "dtype", "head_dim", "mask"])
def test_a_run_that_stays_dense_is_unchanged_and_says_why(comfy, caplog, cause):
    config = {"dtype": {"dtype": torch.float32}, "head_dim": {"num_heads": 8}}.get(cause, {})
    inputs = {"schedule": {"start_percent": 0.2}, "min_tokens": {"min_tokens": VIDEO + 1}}.get(cause, {})
    model, extra = wan(comfy, **config), {}
    if cause == "mask":
        model, extra = hunyuan(comfy), {"attention_mask": (torch.arange(TEXT) < 7)[None].long()}
        inputs = {"min_tokens": TEXT + 1}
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
    q, k, v = torch.randn(3, 2, VIDEO, 3, 128, dtype=torch.bfloat16)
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

    model = patched(wan(comfy, num_layers=1), start_percent=0.3)
    expected = sample(comfy, model, steps=3)
    set_torch_compile_wrapper(model, backend="eager")
    torch.testing.assert_close(sample(comfy, model, steps=3), expected)
    assert len(seen) == 4
