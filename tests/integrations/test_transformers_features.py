"""Windows, soft caps, sinks, unusual heads and packed sequences, on the models that have them.

Each is checked twice against eager attention: exactly, in fp32 with the reference in the operators' place,
and in bf16 through the operators themselves. A warning of SDPA is an error throughout.
"""

import copy
import functools
import itertools

import pytest
import torch

import jitattn
from jitattn.core import arch
from jitattn.core.errors import CacheMissError, JitAttnError
from jitattn.ops.paged_attention import fallback
from jitattn.ops.paged_attention.dispatcher import DISPATCHER
from jitattn.runtime import manager

transformers = pytest.importorskip("transformers")

from sweep_transformers import kernels_in_fp32  # noqa: E402

from jitattn.integrations import transformers as integration  # noqa: E402
from jitattn.integrations.transformers import masks  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:jitattn has no kernel")

WINDOW = 8
SMALL = {
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 64,
    "vocab_size": 200,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = {
    **MIXED,
    "num_hidden_layers": 4,
    "layer_types": MIXED["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 200,
    "hidden_size_per_layer_input": 8,
    "head_dim": 64,
}
MLA = {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "first_k_dense_replace": 2}
# Every expert serves every token, so that rounding cannot choose another.
MODELS = {
    "gemma2": ("Gemma2", {**MIXED, "head_dim": 128, "attn_logit_softcapping": 1.0}),
    "gemma3": ("Gemma3Text", {**MIXED, "head_dim": 64, "query_pre_attn_scalar": 64}),
    "gemma4": ("Gemma4Text", {**GEMMA4, "global_head_dim": 128}),
    "gpt-oss": ("GptOss", {**MIXED, "head_dim": 64, "num_local_experts": 2, "num_experts_per_tok": 2}),
    "mistral": ("Mistral", {"sliding_window": WINDOW, "head_dim": 128}),
    "phi3": ("Phi3", {"sliding_window": WINDOW, "head_dim": 96}),
    "deepseek-v3": ("DeepseekV3", MLA),
}
ON_CPU = {"gemma4-512": ("Gemma4Text", {**GEMMA4, "global_head_dim": 512})}
# What some call of the operators must have had.
FEATURES = {
    "gemma2": lambda call: call.softcap == 1,
    "gemma4-512": lambda call: call.q.shape[2] == 512,
    "gpt-oss": lambda call: call.sinks is not None,
    "phi3": lambda call: call.q.shape[2] == 96,
    "deepseek-v3": lambda call: (call.k_new.shape[2], call.v_new.shape[2]) == (192, 128),
}
CHUNKS = [5, 12, 6, 1, 1]  # within the window, across its edge, beyond it, and two decoded tokens
# The padding of each of three sequences. The holes lie within the windows of later tokens.
PADDINGS = {
    "no mask": None,
    "none": [[], [], []],
    "left": [[], range(3), range(19)],
    "right": [[], range(20, 25), range(4, 25)],
    "holes": [range(21, 23), [0, 1, 9, 14, 15], range(3, 17)],
}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    integration.register()
    monkeypatch.setattr(fallback, "_warned", set())
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The calls that reach the operators."""
    seen, attend = [], DISPATCHER.serve
    monkeypatch.setattr(DISPATCHER, "serve", lambda call: seen.append(call) or attend(call))
    return seen


@functools.cache
def _seeded(name):
    torch.manual_seed(0)
    kind, fields = (MODELS | ON_CPU | {"llama": ("Llama", {"head_dim": 64})})[name]
    config = getattr(transformers, f"{kind}Config")(**{**SMALL, **fields})
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for label, weight in model.named_parameters():
        if label.endswith("sinks"):
            weight.normal_(1, 1)
        elif label.endswith("q_norm.weight") and "gemma4" in name:
            weight.fill_(0.1)  # its scores have no other scale, and would be too sharp for bf16
    return model.bfloat16().float()


def build(name, implementation, dtype=torch.float32, device="cpu"):
    model = copy.deepcopy(_seeded(name)).to(device, dtype)
    model.set_attn_implementation(implementation)
    return model


def inputs(padding, device):
    tokens = torch.randint(3, 200, (3, sum(CHUNKS)), generator=torch.Generator().manual_seed(0))
    if PADDINGS[padding] is None:
        return tokens.to(device), None
    mask = [[int(i not in hidden) for i in range(sum(CHUNKS))] for hidden in PADDINGS[padding]]
    return tokens.to(device), torch.tensor(mask, device=device)


def new_cache(model, kind):
    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=40)
    # Without a config, a dynamic cache keeps the keys that have left the window.
    return transformers.DynamicCache(config=model.config if kind == "sliding" else None)


def in_chunks(model, padding, cache):
    """The logits of the real tokens, one row each."""
    tokens, mask = inputs(padding, model.device)
    if cache == "no cache":
        logits = model(tokens, attention_mask=mask, use_cache=False).logits
    else:
        past, parts = new_cache(model, cache), []
        for chunk, end in zip(tokens.split(CHUNKS, 1), itertools.accumulate(CHUNKS), strict=True):
            # By position, since the cache's keyword differs between versions of transformers.
            parts.append(model(chunk, None if mask is None else mask[:, :end], None, past).logits)
        logits = torch.cat(parts, 1)
    return logits.flatten(0, 1) if mask is None else logits[mask.bool()]


def generated(model, padding, cache):
    """The logits of each step. The tokens are forced, so that rounding cannot part the ways."""
    tokens, mask = inputs(padding, model.device)
    output = model.generate(
        tokens,
        attention_mask=mask,
        max_new_tokens=3,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda row, past: [row + len(past)],
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits)


def error(logits, exact):
    """Of the worst token."""
    return ((logits.float().cpu() - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()


def check(name, device, calls, run, by_eager=None):
    by_eager = by_eager or run
    exact = by_eager(build(name, "eager"))
    if device == "cpu":
        with kernels_in_fp32() as served:
            assert error(run(build(name, "jitattn")), exact) < 1e-4
        assert served
    model, layers = build(name, "jitattn", torch.bfloat16, device), []
    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(lambda *_: layers.append(None))
    ours = error(run(model), exact)
    assert ours <= 2 * error(by_eager(build(name, "eager", torch.bfloat16, device)), exact) < 0.2
    assert len(calls) == len(layers) > 0
    assert any(map(FEATURES.get(name, lambda call: call.window_size == (WINDOW - 1, -1)), calls))


@pytest.mark.parametrize("cache", ["no cache", "dynamic", "sliding", "static"])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", MODELS)
def test_prefill_and_decode(device, calls, name, padding, cache):
    check(name, device, calls, lambda model: in_chunks(model, padding, cache))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["no mask", "left"])
@pytest.mark.parametrize("name", MODELS)
def test_generate(device, calls, name, padding, cache):
    check(name, device, calls, lambda model: generated(model, padding, cache))


def test_heads_of_512(calls):
    check("gemma4-512", "cpu", calls, lambda model: generated(model, "left", "dynamic"))


@pytest.mark.parametrize("padding", ["no mask", "left", "holes"])
def test_gemma4_keeps_a_few_rows_of_its_masks(device, calls, padding):
    def run(model):
        tokens, mask = inputs(padding, model.device)
        kept = []
        for end in range(tokens.shape[1], 10, -5):  # the worst of only five rows would be luck
            seen = None if mask is None else mask[:, :end]
            with torch.inference_mode():  # under which a view does not know its base
                logits = model(tokens[:, :end], seen, logits_to_keep=5).logits
            kept.append(logits.flatten(0, 1) if seen is None else logits[seen[:, -5:].bool()])
        return torch.cat(kept)

    check("gemma4", device, calls, run)


@pytest.mark.parametrize(("padding", "searches"), [("left", False), ("right", True), ("holes", True)])
def test_left_padding_needs_no_search_for_hidden_keys(calls, padding, searches):
    in_chunks(build("mistral", "jitattn", torch.bfloat16), padding, "no cache")
    assert {call.masks_pages for call in calls} == {searches}


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("padding", PADDINGS)
def test_a_window_serves_padding_queries_as_sdpa_does(device, calls, padding, causal):
    """A convolution or a recurrence may read their outputs."""

    def run(model):
        model.config.is_causal = causal
        return model(*inputs(padding, model.device)).logits

    exact = run(build("mistral", "sdpa"))
    ours = run(build("mistral", "jitattn", torch.bfloat16, device))
    assert [call.window_size for call in calls] == [(WINDOW - 1, -1) if causal else (WINDOW, WINDOW)] * 2
    assert error(ours, exact) <= 2 * error(run(build("mistral", "sdpa", torch.bfloat16)), exact) < 0.2


LENGTHS = [11, 1, 13, 25, 3, 22]  # three rows of 25


def packing(device):
    positions = torch.cat([torch.arange(n) for n in LENGTHS]).view(3, -1)
    bounds = torch.tensor([0, *itertools.accumulate(LENGTHS)], device=device)
    return positions.to(device), {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}


def one_by_one(model):
    sequences = inputs("no mask", model.device)[0].view(1, -1).split(LENGTHS, 1)
    return torch.cat([model(tokens).logits[0] for tokens in sequences])


@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens", "both"])
@pytest.mark.parametrize("name", MODELS)
def test_packed_sequences(device, calls, name, marks):
    if name == "gpt-oss" and marks == "position_ids":
        pytest.skip("gpt-oss does not give its position_ids to its masks, under any implementation")

    def run(model):
        positions, bounds = packing(model.device)
        # With a cache, as is the default, transformers does not look for sequences in the positions.
        options = {"use_cache": marks == "cu_seq_lens", **({} if marks == "position_ids" else bounds)}
        return model(inputs("no mask", model.device)[0], None, positions, **options).logits.flatten(0, 1)

    check(name, device, calls, run, by_eager=one_by_one)
    assert all(call.cu_seqlens_k.diff().tolist() == LENGTHS for call in calls)


def test_sequence_bounds_that_would_be_ignored_are_refused():
    with pytest.raises(NotImplementedError, match="cu_seq_lens_q"):
        build("mistral", "jitattn", torch.bfloat16)(*inputs("left", "cpu"), **packing("cpu")[1])


@pytest.mark.parametrize("name", ["gemma2", "gpt-oss"])
def test_soft_caps_and_sinks_are_kept_where_no_kernel_serves(name):
    for padding in ("no mask", "holes"):
        fallback._warned.clear()
        with pytest.warns(RuntimeWarning, match="dtype torch.float32: using plain PyTorch"):
            ours = in_chunks(build(name, "jitattn"), padding, "sliding")
        assert error(ours, in_chunks(build(name, "eager"), padding, "sliding")) < 1e-4


@pytest.mark.parametrize("padding", ["no mask", "holes"])
@pytest.mark.parametrize("name", ["gemma2", "deepseek-v3"])
def test_compiles_whole(calls, name, padding):
    torch.compiler.reset()
    model, (tokens, mask) = build(name, "jitattn", torch.bfloat16), inputs(padding, "cpu")
    compiled = torch.compile(model, backend="eager", fullgraph=True)(tokens, mask).logits
    assert len(calls) == 2
    real = slice(None) if mask is None else mask.bool()
    assert error(compiled[real], model(tokens, mask).logits[real].float()) < 0.01


@pytest.mark.parametrize("name", ["gemma2", "deepseek-v3"])
def test_a_graph_follows_the_padding(gpu, captured, name):
    model, (tokens, mask) = build(name, "jitattn", torch.bfloat16, gpu), inputs("left", gpu)
    graph, result = captured(lambda: model(tokens, mask, use_cache=False).logits)
    real = mask.copy_(inputs("holes", gpu)[1]).bool()
    graph.replay()
    assert error(result[real], model(tokens, mask, use_cache=False).logits[real].float().cpu()) < 0.02


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("causal", [False, True])
def test_a_mask_is_given_a_rule_only_if_it_follows_it_everywhere(causal, window, padded):
    distance = torch.arange(9)[:, None] - torch.arange(9)
    mask = distance >= 0 if causal else torch.ones(9, 9, dtype=torch.bool)
    if window:
        mask &= distance < window if causal else distance.abs() <= window
    mask = mask.repeat(2, 1, 1, 1)
    mask[1, ..., :2] &= not padded
    expected = (-1, -1) if not window else (2, -1) if causal else (3, 3)
    assert masks.read(mask, 0, padded, window).rule == (causal, expected)
    for row, column in itertools.product(range(4, 7), range(3, 8)):
        changed = mask.clone()
        changed[1, 0, row, column] ^= True
        assert masks.read(changed, 0, padded, window) is None


def test_gemma3_with_no_image_in_its_token_types(calls):
    """Its processor always gives them, and the model then adds an overlay to both of its masks."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config={**SMALL, **MODELS["gemma3"][1]}, vision_config=vision)
    torch.manual_seed(0)
    model, (tokens, mask) = transformers.Gemma3ForConditionalGeneration(config).eval(), inputs("left", "cpu")
    types = torch.zeros_like(tokens)

    def run(implementation):
        model.set_attn_implementation(implementation)
        return model(tokens, attention_mask=mask, token_type_ids=types).logits[mask.bool()]

    with kernels_in_fp32() as served:
        assert error(run("jitattn"), run("eager")) < 1e-4
        assert [call.window_size for call in served] == [(WINDOW - 1, -1), (-1, -1)]
        types[0, 5:9] = 1
        with pytest.warns(RuntimeWarning, match="custom mask"):
            assert error(run("jitattn"), run("eager")) < 1e-4


@pytest.fixture(params=[CacheMissError, JitAttnError], ids=["on_miss=error", "no compiler"])
def no_artifacts(request, monkeypatch):
    """CPU tensors claim to be on a GPU, for which no kernel can be had. The result lists the attempts."""
    attempts, can_load = [], fallback.can_load

    def load_variants(self, key, variants):
        attempts.append(variants)
        raise request.param("not cached")

    monkeypatch.setattr(manager.Manager, "load_variants", load_variants)
    monkeypatch.setattr(fallback, "can_load", lambda _, *rest: can_load(torch.device("cuda", 99), *rest))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda self: 99, raising=False)
    monkeypatch.setattr(arch, "_card", lambda device: "sm90")
    yield attempts
    manager.forget_calls()


@pytest.mark.parametrize("name", ["mistral", "phi3", "deepseek-v3"])
def test_sdpa_serves_where_the_kernels_cannot_be_had(no_artifacts, name):
    with pytest.warns(RuntimeWarning, match="that it can load or compile: using transformers' SDPA"):
        ours = in_chunks(build(name, "jitattn", torch.bfloat16), "left", "sliding")
    assert torch.equal(ours, in_chunks(build(name, "sdpa", torch.bfloat16), "left", "sliding"))
    assert len(no_artifacts) == 1


def test_a_miss_is_an_error_where_sdpa_cannot_serve(no_artifacts):
    with pytest.raises(JitAttnError, match="not cached"):
        in_chunks(build("gemma2", "jitattn", torch.bfloat16), "left", "sliding")


def test_packed_sequences_need_no_artifact_of_their_own():
    def digests(op):
        shapes = {"arch": ["sm90", "sm120"], "kernels": [{"op": op, "head_dim": [64, 96]}]}
        return {row["digest"] for row in jitattn.warmup(shapes, dry_run=True)["artifacts"]}

    assert digests("varlen_attention") == digests("paged_attention")


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt-oss"])
def test_gradients_are_those_of_eager_attention(name):
    tokens, mask = inputs("right", "cpu")

    def gradients(implementation):
        model = build(name, implementation)
        with torch.enable_grad():
            model(tokens, attention_mask=mask, labels=tokens.where(mask.bool(), -100)).loss.backward()
        return [weight.grad for weight in model.parameters()]

    with kernels_in_fp32() as served, pytest.warns(RuntimeWarning, match="for gradients"):
        torch.testing.assert_close(gradients("jitattn"), gradients("eager"), rtol=1e-3, atol=1e-5)
    assert not served


@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_dropout_drops_what_eager_attention_drops(name):
    def logits(implementation, rate):
        model = build(name, implementation).train()
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = rate
        torch.manual_seed(0)
        return model(inputs("no mask", "cpu")[0]).logits

    with kernels_in_fp32(), pytest.warns(RuntimeWarning, match="for dropout"):
        dropped = logits("jitattn", 0.5)
    torch.testing.assert_close(dropped, logits("eager", 0.5), rtol=1e-3, atol=1e-4)
    assert (dropped - logits("eager", 0.0)).abs().max() > 0.1


def test_sequences_that_only_keywords_separate_stay_apart_under_a_gradient():
    tokens, bounds = inputs("no mask", "cpu")[0][:1], torch.tensor([0, 5, 25], dtype=torch.int32)
    packing = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 20, "max_length_k": 20}
    positions = torch.cat([torch.arange(5), torch.arange(20)])[None]
    with torch.enable_grad(), pytest.warns(RuntimeWarning):
        packed = build("gemma3", "jitattn")(tokens, position_ids=positions, **packing).logits
    apart = [build("gemma3", "eager")(part).logits for part in tokens.split([5, 20], 1)]
    torch.testing.assert_close(packed, torch.cat(apart, 1), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("path", ["kernels", "sdpa"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_generate_batch_gives_what_eager_attention_generates(name, path, padded, monkeypatch):
    """Prompts cross pages and the window, and are cut into chunks. Padded steps are those of CUDA graphs."""
    if padded:
        runner = "transformers.generation.continuous_batching.model_runner.ModelRunner.pad_inputs"
        monkeypatch.setattr(runner, property(lambda _: True, lambda *_: None), raising=False)
    monkeypatch.setattr("jitattn.store_kv_cache", store_in_any_dtype)
    rows = inputs("no mask", "cpu")[0].tolist()
    prompts, eager, model = [rows[0], rows[1][:3], rows[2][:14]], build(name, "eager"), build(name, "jitattn")
    with kernels_in_fp32() if path == "kernels" else pytest.warns(RuntimeWarning, match="dtype") as served:
        results = generate_batch(model, prompts)
    for prompt, result in zip(prompts, results, strict=True):
        tokens = torch.tensor([prompt + result.generated_tokens])
        best = eager(tokens).logits[0, len(prompt) - 1 : -1].log_softmax(1).max(1)
        assert result.generated_tokens == best.indices.tolist() and len(best.indices) == 6
        torch.testing.assert_close(torch.tensor(result.logprobs), best.values, rtol=0, atol=1e-3)
    assert model.config._attn_implementation == "jitattn"
    if path == "kernels":
        assert any(call.page_table is not None for call in served) == (name == "llama")


def test_generate_batch_in_bf16_stores_and_attends_through_the_operators(calls, device):
    prompt = inputs("no mask", "cpu")[0][0].tolist()
    (result,) = generate_batch(build("llama", "jitattn", torch.bfloat16, device), [prompt])
    tokens = torch.tensor(prompt + result.generated_tokens)
    scores = build("llama", "eager")(tokens[None]).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    expected = scores.gather(1, tokens[len(prompt) :, None])[:, 0]
    torch.testing.assert_close(torch.tensor(result.logprobs), expected, rtol=0, atol=0.1)
    assert any(call.page_table is not None for call in calls)


def store_in_any_dtype(k, v, k_cache, v_cache, slots):
    for cache, new in ((k_cache, k), (v_cache, v)):
        cache.flatten(0, 1)[slots[slots >= 0]] = new[slots >= 0]


def generate_batch(model, prompts):
    generation = transformers.GenerationConfig(max_new_tokens=6, eos_token_id=-1, pad_token_id=0)
    sizes = {"num_blocks": 32, "max_batch_tokens": 16, "page_size": 8, "kv_padding_interval_size": 64}
    graphs = model.device.type == "cuda"  # transformers asks only whether the host has a GPU
    batching = transformers.ContinuousBatchingConfig(**sizes, use_cuda_graph=graphs, return_logprobs=True)
    results = model.generate_batch(
        prompts, generation, continuous_batching_config=batching, progress_bar=False
    )
    assert [result.error for result in results.values()] == [None] * len(prompts)
    return list(results.values())
