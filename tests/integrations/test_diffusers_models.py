"""The switch on each family of video models, on whole pipelines, and the profile that chooses tau."""

import re

import pytest
import support
import torch
import torch.nn.functional as F

diffusers = pytest.importorskip("diffusers")

import video_models as models  # noqa: E402
from video_models import LAYERS, TEXT, VIDEO, error  # noqa: E402

from jitattn.integrations._shared.video import pieces  # noqa: E402
from jitattn.integrations.diffusers import disable_sol_attn, enable_sol_attn, profile_sol_attn  # noqa: E402

ALL_EXACT, ROUNDING = -1e9, 0.01
PACKED = TEXT + models.MiniMax.FRAME + models.MiniMax.AUDIO
# For each model, what must be said of it, and one layer's calls of Sol-Attn: tokens, sink's start and length.
CASES = {
    models.Vace: (None, [(VIDEO, 0, 0)]),
    models.Animate: (None, [(VIDEO, 0, 0)]),
    models.Ltx2: (None, [(VIDEO, 0, 0)]),
    models.Cosmos: (None, [(VIDEO, 0, 0)]),
    models.Hunyuan15: (None, [(VIDEO + 15, VIDEO, 15), (VIDEO + 75, VIDEO, 75)]),
    models.MiniMax: (None, [(TEXT + models.MiniMax.AUDIO + VIDEO, 0, PACKED)]),
    models.Cosmos3: (None, [(TEXT + VIDEO, 0, TEXT)]),
    models.Cosmos3Sound: (None, [(TEXT + VIDEO + 30, 0, TEXT + 30)]),
    models.CogVideo: (slice(TEXT), [(TEXT + VIDEO, 0, TEXT)]),
    models.Mochi: (slice(VIDEO, None), [(VIDEO + 7, VIDEO, 7), (VIDEO + 70, VIDEO, 70)]),
}


@pytest.fixture
def seen(monkeypatch):
    """The arguments of each call of Sol-Attn."""
    calls, sol_attn = [], pieces.sol_attn

    def spy(q, k, v, **options):
        calls.append((q, k, v, options))
        return sol_attn(q, k, v, **options)

    monkeypatch.setattr(pieces, "sol_attn", spy)
    return calls


def sinks_in(seen):
    return [(k.shape[1], options["sink_start"], options["sink_tokens"]) for _, k, _, options in seen]


def no_sparse_call(caplog):
    return [line for line in support.warnings_in(caplog) if "no call of Sol-Attn" in line]


def small_wan():
    run = models.Wan(heads=1)
    run.inputs["hidden_states"] = run.inputs["hidden_states"][..., :1, :8, :8]
    return run


@pytest.mark.parametrize("card", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", CASES)
def test_only_the_videos_self_attention_is_switched_with_its_sinks(kind, card, seen):
    run, (sinks, expected) = kind(card, heads=1), CASES[kind]
    dense = run()
    calls = enable_sol_attn(run.model, dense_steps=0, dense_layers=0, sinks=sinks, tau=ALL_EXACT)
    rounding = error(run(), dense)
    assert rounding < ROUNDING
    assert sinks_in(seen) == expected * LAYERS
    assert calls == {"sparse": LAYERS}

    calls = enable_sol_attn(run.model, dense_steps=1, sinks=sinks)
    assert torch.equal(run(500), dense)
    calls.clear()
    sparse = run(498)
    assert calls == {"dense_layers": 1, "sparse": LAYERS - 1}
    disable_sol_attn(run.model)
    assert 2 * rounding < error(sparse, run(498)) < 1


def test_hunyuan15_without_an_image_has_only_its_texts_as_sinks(seen):
    run = models.Hunyuan15(heads=1)
    run.inputs["image_embeds"].zero_()
    dense = run()
    enable_sol_attn(run.model, dense_steps=0, dense_layers=LAYERS - 1, tau=ALL_EXACT)
    assert error(run(), dense) < ROUNDING
    assert sinks_in(seen) == [(VIDEO + 10, VIDEO, 10), (VIDEO + 70, VIDEO, 70)]


def test_cosmos3s_sound_is_moved_beside_its_text_and_its_blocks_compile_whole(seen):
    run = models.Cosmos3Sound(heads=1)
    enable_sol_attn(run.model, dense_steps=1, dense_layers=LAYERS - 1, tau=9)
    expected = [run(900), run(800)]
    ((q, k, _, _),) = seen
    assert (q.shape[1:3], k.shape[1:3]) == ((VIDEO + 30, 2), (TEXT + VIDEO + 30, 1))
    torch.compiler.reset()
    run.model.compile_repeated_blocks(fullgraph=True, backend="eager")
    torch.testing.assert_close([run(900), run(800)], expected)

    sound = run.sound
    disable_sol_attn(run.model)
    with torch.compiler.set_stance("force_eager"):
        assert error(expected[1], run(800)) > 5 * error(sound, run.sound)


def test_a_cache_of_earlier_keys_is_attended(seen):
    class Streaming:
        def __call__(self, attn, hidden_states, *rest):
            q, k, v = (x(hidden_states)[:, None] for x in (attn.to_q, attn.to_k, attn.to_v))
            k, v = (torch.cat([x[:, :, :100].flip(3), x], 2) for x in (k, v))
            return F.scaled_dot_product_attention(q, k, v)[:, 0]

    run = models.Wan(heads=1)
    run.model.blocks[-1].attn1.set_processor(Streaming())
    dense = run()
    enable_sol_attn(run.model, dense_steps=0, dense_layers=LAYERS - 1, sinks=slice(64), tau=ALL_EXACT)
    assert error(run(), dense) < ROUNDING and sinks_in(seen) == [(100 + VIDEO, 0, 64)]


def test_an_unknown_layout_stays_dense_and_says_how_to_describe_it(caplog, seen):
    run = models.CogVideo(heads=1)
    dense = run()
    calls = enable_sol_attn(run.model, dense_steps=0, dense_layers=0)
    assert torch.equal(run(), dense)
    assert calls == {"layout": LAYERS}
    assert sum("sinks=slice(" in line for line in support.warnings_in(caplog)) == 1
    for sinks in (slice(-100, None), slice(0, 0), slice(600, 9000), slice(-9000, -600)):
        enable_sol_attn(run.model, dense_steps=0, dense_layers=LAYERS - 1, sinks=sinks)
        run()
    assert [call[1:] for call in sinks_in(seen)] == [(530, 100), (0, 0), (600, 30), (0, 30)]


def test_compiled_blocks_serve_packed_prompts_of_any_length():
    torch.compiler.reset()
    run = models.MiniMax(heads=1)
    enable_sol_attn(run.model, dense_steps=0, dense_layers=LAYERS - 1)
    run.model.transformer_blocks[-1].compile(fullgraph=True, dynamic=True, backend="eager")
    for text, stance in ((7, "default"), (133, "fail_on_recompile")):
        run.inputs = {name: x.bfloat16() if x.dim() == 3 else x for name, x in run.more_inputs(text).items()}
        with torch.compiler.set_stance("force_eager"):
            expected = run()
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(run(), expected)


def test_listed_layers_and_short_sequences_stay_dense():
    run = small_wan()
    enable_sol_attn(run.model, dense_steps=0, dense_layers=[-1, 0], min_tokens=16)
    run()
    outcomes = [block.attn1.processor.outcome for block in run.model.blocks]
    assert outcomes == ["dense_layers", "sparse", "dense_layers"]
    calls = enable_sol_attn(run.model, dense_steps=0, dense_layers=[], min_tokens=17)
    run()
    assert calls == {"min_tokens": LAYERS}


def test_a_direct_call_of_forward_is_a_step_too():
    run = small_wan()
    calls = enable_sol_attn(run.model, dense_steps=1, dense_layers=0)
    run(900)
    with torch.no_grad():
        run.model.forward(timestep=torch.tensor([800, 800]), **run.inputs)
    assert calls == {"dense_steps": LAYERS, "sparse": LAYERS}


def wan_pipeline(steps, two=False):
    """With `two`, Wan 2.2's, whose second transformer takes over below timestep 700."""
    run = models.Wan(heads=1)
    parts = {"transformer_2": models.Wan(heads=1).model, "boundary_ratio": 0.7} if two else {}
    parts |= dict.fromkeys(("tokenizer", "text_encoder", "vae"))
    pipeline = diffusers.WanPipeline(
        transformer=run.model, scheduler=diffusers.FlowMatchEulerDiscreteScheduler(), **parts
    )
    pipeline.set_progress_bar_config(disable=True)
    request = {"prompt_embeds": run.inputs["encoder_hidden_states"][:1], "guidance_scale": 1.0}
    request.update(height=32, width=32, num_frames=1, num_inference_steps=steps, output_type="latent")
    return pipeline, request


def test_a_pipelines_transformers_count_their_steps_together(caplog):
    pipeline, request = wan_pipeline(5, two=True)  # the first takes two steps
    calls = enable_sol_attn(pipeline, dense_steps=3, dense_layers=0)
    for videos in (1, 2):
        pipeline(**request)
        assert calls == {"dense_steps": videos * 3 * LAYERS, "sparse": videos * 2 * LAYERS}
    assert not no_sparse_call(caplog)
    disable_sol_attn(pipeline)
    pipeline(**request)
    assert calls.total() == 10 * LAYERS


@pytest.mark.parametrize(("share", "dense"), [(0.28, {25: 7, 4: 2}), (0, {2: 0}), (1, {2: 2})])
def test_a_share_follows_each_runs_schedule(share, dense):
    pipeline, request = wan_pipeline(0, two=True)
    calls = enable_sol_attn(pipeline, dense_share=share, dense_layers=0)
    for steps, expected in dense.items():
        calls.clear()
        pipeline(**request | {"num_inference_steps": steps})
        assert (calls["dense_steps"], calls["sparse"]) == (expected * LAYERS, (steps - expected) * LAYERS)


def test_each_run_with_no_sparse_call_warns_as_it_ends(caplog):
    pipeline, request = wan_pipeline(4, two=True)
    enable_sol_attn(pipeline)
    for runs in (1, 2):
        pipeline(**request)
        assert len(no_sparse_call(caplog)) == runs
    assert f"{4 * LAYERS} for dense_steps" in no_sparse_call(caplog)[0]


def test_a_loop_of_ones_own_warns_when_the_next_video_starts_or_the_switch_goes(caplog):
    run = small_wan()
    enable_sol_attn(run.model)
    counts = []
    for timestep in (900, 800, 900):
        run(timestep)
        counts.append(len(no_sparse_call(caplog)))
    disable_sol_attn(run.model)
    assert [*counts, len(no_sparse_call(caplog))] == [0, 0, 1, 2]


def test_a_pipeline_ends_the_run_of_a_model_that_takes_no_feature_caches(caplog):
    run, (pipeline, _) = models.Cosmos(heads=1), wan_pipeline(1)
    pipeline.transformer = run.model
    before = set(vars(run.model))
    enable_sol_attn(pipeline)
    run()
    pipeline.maybe_free_model_hooks()  # the last thing that each pipeline does
    assert len(no_sparse_call(caplog)) == 1
    disable_sol_attn(pipeline)
    assert set(vars(run.model)) == before


def test_the_profile_equals_a_measurement_by_hand_and_leaves_the_model_dense(seen):
    run, outputs = models.Hunyuan(heads=1), []
    dense, processors = run(), run.model.attn_processors
    profile = profile_sol_attn(
        run.model,
        lambda: outputs.extend(map(run, (900, 500, 100))),
        taus=[1],
        errors=[],
        precisions=["int8"],
        dense_steps=1,
    )
    assert torch.equal(outputs[1], dense)
    assert run.model.attn_processors == processors
    assert [(row.index, row.layer) for row in profile.rows] == [
        (0, "transformer_blocks.0.attn"),
        (1, "single_transformer_blocks.0.attn"),
        (2, "single_transformer_blocks.1.attn"),
    ]

    last_layer = [seen[10:12], seen[16:18]]  # in two steps, with a call for each sample, after a first try
    sparse, exact, densities = [[], []], [[], []], []
    for step, calls in enumerate(last_layer):
        for q, k, v, options in calls:
            out, density = pieces.sol_attn(q, k, v, **options)
            attended = F.scaled_dot_product_attention(*(x.transpose(1, 2).float() for x in (q, k, v)))
            sparse[step] += [out.flatten().float()]
            exact[step] += [attended.transpose(1, 2).flatten()]
            densities.append(density.item())
    sparse, exact = ([torch.cat(step) for step in x] for x in (sparse, exact))
    row = profile.rows[2]
    assert row.precision == options["precision"] == "int8"
    assert row.density == pytest.approx(sum(densities) / 4)
    assert row.error == pytest.approx(error(torch.cat(sparse), torch.cat(exact)), rel=0.003)
    assert row.worst_error == pytest.approx(max(map(error, sparse, exact)), rel=0.003)
    assert row.worst_error > row.error


def test_the_manuals_profile_gives_a_table_and_a_plot(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    pipeline, request = wan_pipeline(2, two=True)
    scope = {"pipeline": pipeline, "request": request | {"height": 320, "width": 352}}
    blocks = re.findall(r"```python\n(.*?)```", (support.ROOT / "docs/diffusers.md").read_text(), re.S)
    exec(next(block for block in blocks if "profile_sol_attn" in block), scope)

    rows, lines = scope["profile"].rows, capsys.readouterr().out.splitlines()
    assert len(lines) == 2 * (2 + 2 * LAYERS + 3) + 1
    assert lines[1 + 2 * LAYERS].split() == [
        str(LAYERS - 1),
        f"transformer_2.blocks.{LAYERS - 1}.attn1",
        *(
            x
            for a, b in zip(rows[-6::2], rows[-5::2], strict=True)
            for x in (f"{a.density:.3f}", f"{a.error:.4f}", f"{b.error:.4f}")
        ),
    ]
    assert lines[1].split()[2:] == ["density", "16bit", "int8"] * 3
    low, rounded, _, _, high, _ = rows[:6]
    assert low.density == rounded.density and 0 < abs(low.error - rounded.error) < 0.025
    assert low.tau < high.tau and low.density > high.density and low.error < high.error
    strict, _, loose, _ = (row for row in scope["profile"].calibrated[:6] if row.budget != 0.1)
    assert strict.density > loose.density and strict.error < min(loose.error, 1.5 * strict.budget)
    assert all(row.milliseconds > 0 < row.dense_milliseconds for row in (low, strict))
    assert (tmp_path / "tau.png").read_bytes().startswith(b"\x89PNG")


def test_a_profile_that_cannot_be_made_says_why_and_leaves_the_model_as_it_was():
    run = small_wan()
    processors = run.model.attn_processors
    with pytest.raises(ZeroDivisionError):
        profile_sol_attn(run.model, lambda: 1 / 0)
    with pytest.raises(ValueError, match=f"^run must .* {LAYERS} for dense_steps"):
        profile_sol_attn(run.model, run, dense_steps=1)
    for options, kind in (
        ({"run": 3}, TypeError),
        ({"taus": []}, ValueError),
        ({"errors": [-1]}, ValueError),
        ({"taus": 1.0}, TypeError),
        ({"precisions": "int8"}, TypeError),
        ({"precisions": ["fp8"]}, ValueError),
        ({"precisions": []}, ValueError),
    ):
        with pytest.raises(kind, match=f"^{next(iter(options))} must"):
            profile_sol_attn(run.model, **{"run": run, **options})
    assert run.model.attn_processors == processors
    enable_sol_attn(run.model)
    with pytest.raises(ValueError, match="call disable_sol_attn"):
        profile_sol_attn(run.model, run)


def test_bad_input_is_named_and_leaves_the_earlier_settings():
    pipeline, request = wan_pipeline(1)
    calls = enable_sol_attn(pipeline, dense_steps=0, dense_layers=0)
    timeless = torch.nn.ModuleDict({"attn1": diffusers.models.attention_processor.Attention(8)})
    for options, kind in (
        ({"dense_share": 1.5}, ValueError),
        ({"dense_share": "half"}, TypeError),
        ({"dense_share": 0.2, "dense_steps": 2}, ValueError),
        ({"dense_share": 0.2, "transformer": pipeline.transformer}, ValueError),
        ({"dense_steps": 0.2}, TypeError),
        ({"dense_steps": 1, "transformer": timeless}, ValueError),
        ({"dense_layers": [LAYERS]}, ValueError),
        ({"dense_layers": "0,1"}, TypeError),
        ({"min_tokens": -1}, ValueError),
        ({"precision": "fp8"}, ValueError),
        ({"sinks": 226}, TypeError),
        ({"sinks": slice(0, 9, 2)}, ValueError),
        ({"sinks": slice(9, 2)}, ValueError),
        ({"sinks": slice(0.5)}, TypeError),
        ({"sinks": slice(9), "transformer": models.MiniMax(heads=1).model}, ValueError),
    ):
        with pytest.raises(kind, match=f"^{next(iter(options))} must"):
            enable_sol_attn(**{"transformer": pipeline, **options})
    pipeline(**request)
    assert calls == {"sparse": LAYERS}
