import copy
from collections import Counter
from functools import partial

import pytest
import support
import torch
import torch._dynamo.testing
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

diffusers = pytest.importorskip("diffusers")

from video_models import LAYERS, TEXT, VIDEO, Hunyuan, Wan, error  # noqa: E402

from jitattn.integrations._shared.video import pieces  # noqa: E402
from jitattn.integrations.diffusers import disable_sol_attn, enable_sol_attn  # noqa: E402
from jitattn.integrations.diffusers import layers as integration  # noqa: E402

ALL_EXACT = -1e9  # a threshold that every block passes, which makes Sol-Attn dense attention
ROUNDING = 0.01  # relative L2, through three bf16 layers


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request):
    return request.param


@pytest.mark.parametrize("kind", [Wan, Hunyuan])
def test_the_switch_changes_only_the_routing_and_can_be_undone(kind, card):
    run = kind(card)
    dense = run()
    calls = enable_sol_attn(run.model, dense_steps=0, dense_layers=0, tau=ALL_EXACT)
    assert error(run(), dense) < ROUNDING
    assert calls == {"sparse": LAYERS}

    calls = enable_sol_attn(run.model, dense_steps=0)
    assert 3 * ROUNDING < error(run(), dense) < 1
    assert calls == {"dense_layers": 1, "sparse": LAYERS - 1}

    disable_sol_attn(run.model)
    assert torch.equal(run(), dense)
    assert calls.total() == LAYERS


def test_int8_only_rounds_and_heads_of_64_are_served(card):
    run, narrow, outputs = Wan(card), Wan(card, head_dim=64), []
    for precision in ("16bit", "int8"):
        enable_sol_attn(run.model, dense_steps=0, dense_layers=0, tau=ALL_EXACT, precision=precision)
        outputs.append(run())
    assert 0 < error(*outputs) < 0.025
    dense = narrow()
    calls = enable_sol_attn(narrow.model, dense_steps=0, dense_layers=0, tau=ALL_EXACT)
    assert error(narrow(), dense) < ROUNDING and calls == {"sparse": LAYERS}


@pytest.mark.parametrize("lengths", [(7, 70), (30, 30), (TEXT, 1)])
def test_text_is_a_sink_and_its_padding_is_not_attended(lengths, monkeypatch):
    seen, sol_attn = Counter(), pieces.sol_attn

    def spy(q, k, v, **options):
        out = sol_attn(q, k, v, **options)
        text = options["sink_tokens"]
        seen[q.shape[1] - VIDEO, text] += len(q)
        dense = F.scaled_dot_product_attention(*(x.transpose(1, 2).float() for x in (q[:, -text:], k, v)))
        assert error(out[:, -text:].float(), dense.transpose(1, 2)) < 0.004
        return out

    monkeypatch.setattr(pieces, "sol_attn", spy)
    run = Hunyuan(lengths=lengths)
    enable_sol_attn(run.model, dense_steps=0, dense_layers=0)
    before = run()
    assert seen == Counter((length, length) for length in lengths * LAYERS)
    run.inputs["encoder_hidden_states"][run.inputs["encoder_attention_mask"] == 0] = 50
    assert torch.equal(run(), before)


def test_each_video_starts_with_dense_steps():
    run = Wan()
    run.inputs["hidden_states"] = run.inputs["hidden_states"][:, :, :1]
    calls = enable_sol_attn(run.model, dense_steps=2, dense_layers=0)

    def dense_at(*timesteps):
        outcomes = []
        for timestep in timesteps:
            calls.clear()
            run(timestep)
            outcomes.append(calls == {"dense_steps": LAYERS})
        return outcomes

    assert dense_at(900, 900, 800, 800, 700, 700) == [True] * 4 + [False] * 2
    assert dense_at(900, 800, 700) == [True, True, False]


def test_the_manuals_example_runs_and_a_finished_pipeline_starts_the_count_again():
    run = Wan()
    pipeline = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=None,
        transformer=run.model,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    text, negative = run.inputs["encoder_hidden_states"].chunk(2)
    request = {"prompt_embeds": text, "negative_prompt_embeds": negative, "output_type": "latent"}
    request.update(height=64, width=64, num_frames=5, num_inference_steps=3)
    example = (support.ROOT / "docs/diffusers.md").read_text().split("```python")[1]
    scope = {"pipeline": pipeline, "request": request}
    exec(example.partition("```")[0], scope)
    assert scope["calls"] == {"dense_steps": 2 * LAYERS, "dense_layers": 4, "sparse": 4 * (LAYERS - 1)}

    calls = enable_sol_attn(pipeline.transformer, dense_steps=2)
    pipeline(**request)
    run(0)  # lower than the pipeline's last timestep
    assert calls["dense_steps"] == 5 * LAYERS


def _masked(run):
    def add_mask(module, args):
        return args[0], args[1], torch.ones(VIDEO, VIDEO, dtype=torch.bool).tril(), args[3]

    for block in run.model.blocks:
        block.attn1.register_forward_pre_hook(add_mask)
    return run


def _with_processor(run, parallel_config):
    class Identity:
        _parallel_config = parallel_config

        def __call__(self, attn, hidden_states, *rest):
            return hidden_states

    run.model.set_attn_processor(Identity())
    return run


OBSTACLES = {
    "dtype": lambda: Wan(dtype=torch.float32),
    "head_dim": lambda: Wan(head_dim=32),
    "gradient": Wan,
    "mask": lambda: _masked(Wan()),
    "context_parallel": lambda: _with_processor(
        Wan(), diffusers.ParallelConfig(diffusers.ContextParallelConfig(ring_degree=2))
    ),
    "processor": lambda: _with_processor(Wan(), None),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_call_that_stays_dense_is_unchanged_and_says_why_once(reason, caplog):
    run, grad = OBSTACLES[reason](), reason == "gradient"
    dense = run(grad=grad)
    calls = enable_sol_attn(run.model, dense_steps=0, dense_layers=0)
    assert torch.equal(run(grad=grad), dense)
    assert calls == {reason: LAYERS}
    assert sum(f"stays dense ({reason})" in line for line in support.warnings_in(caplog)) == 1


def test_autocast_fused_projections_and_a_chosen_backend_all_work():
    run = Wan(dtype=torch.float32)
    calls = enable_sol_attn(run.model, dense_steps=0, dense_layers=0, tau=ALL_EXACT)
    dense = run()
    run.model.fuse_qkv_projections()
    layer = run.model.blocks[0].attn1
    layer.processor._attention_backend = "flash"  # which would fail on the CPU
    with torch.autocast("cpu", torch.bfloat16):
        assert error(run(), dense) < 2 * ROUNDING
    assert calls == {"dtype": LAYERS, "sparse": LAYERS}
    disable_sol_attn(run.model)
    assert layer.processor._attention_backend == "flash"


def compile_blocks(model):
    torch.compiler.reset()
    backend = torch._dynamo.testing.CompileCounter()
    for name, block in model.named_modules():
        if name.rpartition(".")[0] in ("blocks", "transformer_blocks", "single_transformer_blocks"):
            block.compile(fullgraph=True, backend=backend)
    return backend


def test_blocks_compile_whole_and_share_their_graphs():
    run = Wan()
    calls = enable_sol_attn(run.model, dense_steps=1)
    expected, counted = [run(timestep) for timestep in (900, 800, 700)], calls.copy()
    backend = compile_blocks(run.model)
    torch.testing.assert_close([run(timestep) for timestep in (900, 800, 700)], expected)
    assert calls == counted + counted
    for tau in (0.5, 2.0):
        enable_sol_attn(run.model, dense_steps=0, dense_layers=[2], tau=tau, min_tokens=int(100 * tau))
        with torch.compiler.set_stance("force_eager"):
            expected = run()
        torch.testing.assert_close(run(), expected)
    assert backend.frame_count == 1


@pytest.mark.gpu
def test_cuda_graphs_replay_neither_a_dense_step_nor_a_setting():
    run = Wan("cuda")
    torch.compiler.reset()
    run.model.compile_repeated_blocks(fullgraph=True, mode="reduce-overhead")
    for tau in (None, 0.5, 2.0, None):
        if tau is None:
            disable_sol_attn(run.model)
        else:
            enable_sol_attn(run.model, dense_steps=2, tau=tau)
        steps = (900, 800, 700, 600, 500)  # enough to warm up, record and replay
        with torch.compiler.set_stance("force_eager"):
            expected = [run(timestep) for timestep in steps]
        for timestep, each in zip(steps, expected, strict=True):
            torch.compiler.cudagraph_mark_step_begin()
            assert error(run(timestep), each) < 3 * ROUNDING


def test_compiled_dense_steps_run_on_the_chosen_backend(monkeypatch):
    run, chosen, dispatch = Wan(), [], integration.dispatch_attention_fn
    monkeypatch.setattr(
        integration, "dispatch_attention_fn", lambda *x, **y: chosen.append(y["backend"]) or dispatch(*x, **y)
    )
    run.model.blocks[0].attn1.set_attention_backend("_native_math")
    enable_sol_attn(run.model, dense_steps=1, dense_layers=0)
    torch.compiler.reset()
    run.model.blocks[0].compile(fullgraph=True, backend="aot_eager")
    run(900), run(800)
    assert chosen == ["_native_math"]


@pytest.mark.parametrize("around", ["blocks", "frozen blocks", "model"])
def test_reentrant_checkpointing_gives_the_dense_models_gradients(around):
    def gradient(switched):
        run = Wan()
        latents = run.inputs["hidden_states"][:1, :, :3].requires_grad_(around != "blocks")
        call = (latents, torch.tensor([500]), run.inputs["encoder_hidden_states"][:1])
        run.model.requires_grad_(around != "frozen blocks")
        calls = enable_sol_attn(run.model, dense_steps=0) if switched else {}
        if around == "model":
            out = checkpoint(lambda *x: run.model(*x)[0], *call, use_reentrant=True)
        else:
            run.model.enable_gradient_checkpointing(lambda *x: checkpoint(*x, use_reentrant=True))
            out = run.model(*call)[0]
        out.float().square().sum().backward()
        assert "sparse" not in calls
        return run.model.blocks[1].attn1.to_q.weight.grad if around == "blocks" else latents.grad

    assert torch.equal(gradient(True), gradient(False))


def _around_a_function(run, switch, checkpointed):
    """No input of the model shows that a gradient will be asked for."""
    latents, text = run.inputs.values()
    weight = torch.ones((), requires_grad=True)
    return weight, checkpointed(lambda x: run.model(latents, torch.tensor([500]), text * x)[0], weight)


def _around_forward(run, switch, checkpointed):
    latents, text = run.inputs.values()
    text.requires_grad_()
    return text, checkpointed(lambda x: run.model.forward(latents, torch.tensor([500]), x)[0], text)


def _around_a_teacher(run, switch, checkpointed):
    """The model itself needs no gradient, in either run."""
    weight = torch.ones((), requires_grad=True)
    return weight, checkpointed(lambda x: run()[:1].abs() * x, weight)


def _around_blocks_with_an_adapter(run, switch, checkpointed):
    """The only weight to train is in a hook."""
    weight = torch.ones((), requires_grad=True)
    run.model.patch_embedding.register_forward_hook(lambda module, args, out: out * weight)
    run.model.enable_gradient_checkpointing(checkpointed)
    if switch == "compiled":
        compile_blocks(run.model)
    return weight, run(grad=True)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(
    ("build", "switch"),
    [
        *((x, "eager") for x in (_around_a_function, _around_forward, _around_a_teacher)),
        *((_around_blocks_with_an_adapter, x) for x in ("eager", "compiled")),
    ],
)
def test_both_runs_of_any_checkpoint_are_dense(build, switch, reentrant):
    def results(switched):
        run = Wan(heads=1)
        run.model.requires_grad_(False)
        run.inputs["hidden_states"] = run.inputs["hidden_states"][:1, :, :3]
        run.inputs["encoder_hidden_states"] = run.inputs["encoder_hidden_states"][:1]
        run.timesteps = lambda timestep: torch.tensor([timestep])
        if switched:
            enable_sol_attn(run.model, dense_steps=0)
        leaf, out = build(run, switched and switch, partial(checkpoint, use_reentrant=reentrant))
        out.float().square().sum().backward()
        return out, leaf.grad

    torch.testing.assert_close(results(True), results(False), rtol=0, atol=0)


def test_a_saved_or_copied_model_is_switched_on_its_own(tmp_path):
    run = Wan()
    dense = run()
    pipeline = diffusers.WanPipeline(None, None, None, diffusers.FlowMatchEulerDiscreteScheduler(), run.model)
    calls = enable_sol_attn(pipeline, dense_share=0)
    sparse, counted = run(), calls.copy()
    torch.save(run.model, tmp_path / "model.pt")
    for model in (copy.deepcopy(run.model), torch.load(tmp_path / "model.pt", weights_only=False)):
        run.model = model
        assert torch.equal(run(), sparse) and calls == counted
        disable_sol_attn(run.model)
        assert torch.equal(run(), dense)


def test_compiled_blocks_serve_prompts_of_any_length():
    run = Hunyuan()
    enable_sol_attn(run.model, dense_steps=0)
    compile_blocks(run.model)
    for length, stance in ((7, "default"), (33, "fail_on_recompile")):
        run.inputs["encoder_attention_mask"][:] = torch.arange(TEXT) < length
        with torch.compiler.set_stance("force_eager"):
            expected = run()
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(run(), expected)


def test_a_model_that_is_already_compiled_can_be_switched_both_ways():
    torch.compiler.reset()
    run = Wan()
    run.model = torch.compile(run.model, backend="eager")
    dense = run()
    calls = enable_sol_attn(run.model, dense_steps=0)
    assert error(run(), dense) > 3 * ROUNDING
    assert calls == {"dense_layers": 1, "sparse": LAYERS - 1}
    disable_sol_attn(run.model)
    assert torch.equal(run(), dense)


def test_processors_that_are_replaced_later_are_reported_and_kept():
    run = Wan()
    calls = enable_sol_attn(run.model, dense_steps=0)
    processors = _with_processor(run, None).model.attn_processors
    run()
    disable_sol_attn(run.model)
    assert calls == {"processor": LAYERS}
    assert run.model.attn_processors == processors


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"transformer": torch.nn.Linear(1, 1)}, TypeError),
        ({"dense_steps": -1}, ValueError),
        ({"dense_layers": 0.5}, TypeError),
        ({"tau": "high"}, TypeError),
        ({"thresh_type": "full"}, ValueError),
    ],
)
def test_bad_input_is_named(options, kind):
    with pytest.raises(kind, match=f"^{next(iter(options))} must"):
        enable_sol_attn(**{"transformer": Wan().model, **options})
