import copy
import inspect

import pytest
import support
import torch

from jitattn.ops.paged_attention import fallback

transformers = pytest.importorskip("transformers")

from jitattn.integrations import transformers as integration  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:jitattn has no kernel")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# SmolLM2's attention, with weights large enough that a wrong key changes the logits.
SMALL = {
    "hidden_size": 576,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "num_hidden_layers": 2,
    "intermediate_size": 128,
    "vocab_size": 200,
    "initializer_range": 0.05,
}
PADDINGS = {
    "no mask": None,
    "none": [(0, 0)] * 3,
    "left": [(0, 0), (5, 0), (21, 0)],
    "right": [(0, 0), (0, 5), (0, 21)],
}
CHUNKS = [17, 7, 1, 1]  # a prompt in two chunks, and two decoded tokens


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    integration.register()
    monkeypatch.setattr(fallback, "_warned", set())
    # cuDNN plans each new shape for a noticeable time.
    backends = torch.nn.attention.SDPBackend
    with torch.no_grad(), torch.nn.attention.sdpa_kernel([backends.MATH]):
        yield


def random_model(kind="Llama", dtype=torch.bfloat16, **config):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**{**SMALL, **config})
    return (
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="jitattn").to(dtype).eval()
    )


@pytest.fixture(scope="module")
def llama():
    integration.register()
    return random_model()


@pytest.fixture(scope="module")
def smollm():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float16)
    except OSError as error:
        pytest.skip(f"cannot load {SMOLLM}: {error}")
    return tokenizer, model


def inputs(padding, device="cpu"):
    """Token ids and their mask. Decoded tokens follow right padding, which leaves a hole in the keys."""
    tokens = torch.randint(3, 200, (3, sum(CHUNKS)), generator=torch.Generator().manual_seed(0))
    if PADDINGS[padding] is None:
        return tokens.to(device), None
    mask = [
        [0] * left + [1] * (24 - left - right) + [0] * right + [1, 1] for left, right in PADDINGS[padding]
    ]
    return tokens.to(device), torch.tensor(mask, device=device)


def logits(model, implementation, tokens, mask, chunks=CHUNKS, static=False):
    """Of the real tokens, one row each."""
    model.set_attn_implementation(implementation)
    options = {"use_cache": len(chunks) > 1}
    if len(chunks) > 1 or static:
        kind = transformers.StaticCache if static else transformers.DynamicCache
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        options[name] = kind(config=model.config, **({"max_cache_len": 40} if static else {}))
    parts, end = [], 0
    for chunk in tokens.split(chunks, 1):
        end += chunk.shape[1]
        seen = None if mask is None else mask[:, :end]
        parts.append(model(chunk, attention_mask=seen, **options).logits.float())
    return torch.cat(parts, 1).flatten(0, 1) if mask is None else torch.cat(parts, 1)[mask.bool()]


def check(model, *args, **options):
    """No further from the model in fp32 than twice what SDPA is in the same precision, at any token."""
    exact = logits(copy.deepcopy(model).float(), "sdpa", *args, **options)
    ours, sdpa = (
        ((logits(model, name, *args, **options) - exact).norm(dim=1) / exact.norm(dim=1)).max()
        for name in ("jitattn", "sdpa")
    )
    assert ours <= 2 * sdpa < 0.1


@pytest.mark.parametrize("padding", PADDINGS)
def test_prefill_and_decode(device, llama, padding):
    check(llama.to(device), *inputs(padding, device))


@pytest.mark.parametrize("padding", ["no mask", "right"])
def test_static_cache(device, llama, padding):
    check(llama.to(device), *inputs(padding, device), static=True)


@pytest.mark.parametrize("padding", ["no mask", "left"])
def test_no_cache(device, llama, padding):
    check(llama.to(device), *inputs(padding, device), chunks=[26])


@pytest.mark.parametrize("padding", ["no mask", "right"])
def test_bidirectional(padding):
    check(random_model(is_causal=False), *inputs(padding), chunks=[26])


def test_compiles_whole(llama):
    model, (tokens, mask) = llama.cpu(), inputs("left")
    model.set_attn_implementation("jitattn")
    embeddings = model.get_input_embeddings()(tokens)
    # `generate` prepares the mask outside the compiled step.
    prepared = transformers.masking_utils.create_causal_mask(model.config, embeddings, mask, None)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    wanted = model(tokens, attention_mask=mask, use_cache=False).logits
    for given in (mask, prepared):
        assert torch.equal(compiled(tokens, attention_mask=given, use_cache=False).logits, wanted)


def test_padded_forward_in_a_graph(gpu, captured, llama):
    model, (tokens, mask) = llama.to(gpu), inputs("left", gpu)
    model.set_attn_implementation("jitattn")
    graph, result = captured(lambda: model(tokens, attention_mask=mask, use_cache=False).logits)
    mask.copy_(inputs("right", gpu)[1])
    graph.replay()
    torch.testing.assert_close(result, model(tokens, attention_mask=mask, use_cache=False).logits)


@pytest.mark.parametrize("side", ["left", "right"])
def test_smollm_logits(smollm, side):
    tokenizer, model = smollm
    texts = ["The capital of France is Paris, and the capital of Italy is", "Water boils at"]
    batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    tokens = torch.cat([batch.input_ids, tokenizer([" the usual"] * 2, return_tensors="pt").input_ids], 1)
    mask = torch.nn.functional.pad(batch.attention_mask, (0, 2), value=1)
    check(model, tokens, mask, chunks=[tokens.shape[1] - 6, 4, 1, 1])


def test_the_manuals_example(smollm):
    example, scope = (support.ROOT / "docs/integrations.md").read_text().split("```python")[2], {}
    exec(example.partition("```")[0], scope)
    assert scope["text"].endswith("Paris")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_smollm_generates(smollm, cache):
    tokenizer, model = smollm
    texts = ["Monday, Tuesday, Wednesday, Thursday,", "The capital of France is"]
    batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    model.set_attn_implementation("jitattn")
    tokens = model.generate(**batch, max_new_tokens=3, do_sample=False, cache_implementation=cache)
    days, city = tokenizer.batch_decode(tokens[:, -3:])
    assert days == " Friday, Saturday" and city.startswith(" Paris")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"head_dim": 36}, "head dimension 36"),
        ({"dtype": torch.float32}, "dtype torch.float32"),
    ],
)
def test_fallbacks_warn_once_and_equal_sdpa(options, cause):
    model = random_model(**options)
    with pytest.warns(RuntimeWarning, match=f"{cause}.*SDPA") as caught:
        ours = logits(model, "jitattn", *inputs("left"))
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1
    assert torch.equal(ours, logits(model, "sdpa", *inputs("left")))


def test_custom_masks_equal_sdpa(llama):
    model, (tokens, _) = llama.cpu(), inputs("no mask")
    positions = torch.arange(26)[None] % 10
    mask = {"attention_mask": (positions == positions.T)[None, None]}
    model.set_attn_implementation("jitattn")
    with pytest.warns(RuntimeWarning, match="custom mask"):
        ours = model(tokens, use_cache=False, **mask).logits
    model.set_attn_implementation("sdpa")
    assert torch.equal(ours, model(tokens, use_cache=False, **mask).logits)


@pytest.mark.parametrize("name", ["sinks", "s_aux", "softcap", "indices", "block_indices"])
def test_a_keyword_that_changes_attention_is_refused(llama, name):
    llama.cpu().set_attn_implementation("jitattn")
    with pytest.raises(NotImplementedError, match=rf"\b{name}\b"):
        llama(inputs("no mask")[0], **{name: torch.ones(9)})


def attend(*args, **kwargs):
    return transformers.AttentionInterface()["jitattn"](*args, None, **kwargs)


def eager_with_decay(module, query, key, value, mask, decay=None, **kwargs):
    return torch.softmax(query @ key.mT * decay, -1) @ value, None


class SetsKeyword(torch.nn.Module):
    def forward(self, x, **kwargs):
        return attend(self, x, x, x, decay=kwargs.pop("rate"), **kwargs)


class ReadsKeywordWhenEager(torch.nn.Module):
    def forward(self, x, eager=False, rate=None, **kwargs):
        return eager_with_decay(self, x, x, x, None, **kwargs) if eager else attend(self, x, x, x, **kwargs)


def test_an_unknown_keyword_is_refused_unless_eager_attention_ignores_it_too(llama):
    x = torch.ones(1, 2, 3, 64, dtype=torch.bfloat16)
    for call in (
        lambda: SetsKeyword()(x, rate=0.5),
        lambda: ReadsKeywordWhenEager()(x, decay=0.5),
        lambda: attend(torch.nn.Module(), x, x, x, decay=0.5),
    ):
        with pytest.raises(NotImplementedError, match="keyword decay"):
            call()
    assert torch.equal(SetsKeyword()(x, rate=None)[0], x.transpose(1, 2))

    model, (tokens, _) = llama.cpu(), inputs("no mask")
    model.set_attn_implementation("jitattn")
    assert torch.equal(model(tokens, token_type_ids=tokens * 0, task=3).logits, model(tokens).logits)


@pytest.mark.parametrize("late", [False, True])
def test_a_model_with_its_own_attention_keeps_it(late):
    def bloom(implementation):
        torch.manual_seed(0)
        config = transformers.BloomConfig(vocab_size=200, n_layer=2, n_head=2, initializer_range=0.2)
        return transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation
        ).eval()

    if late:  # transformers does not vet what is written to the config
        model = bloom("eager")
        model.config._attn_implementation = "jitattn"
    else:
        with pytest.warns(RuntimeWarning, match="attention layers of BloomForCausalLM"):
            model = bloom("jitattn")
    for tokens, mask in map(inputs, ("no mask", "left")):
        expected = bloom("eager")(tokens, attention_mask=mask).logits
        assert torch.equal(model(tokens, attention_mask=mask).logits, expected)


def test_queries_that_a_model_keeps_are_the_last(device):
    """Gemma 4 drops the other queries before the layers that share keys, if it has no mask to slice."""
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    sizes = {"vocab_size_per_layer_input": 200, "hidden_size_per_layer_input": 8, "global_head_dim": 64}
    model = random_model("Gemma4Text", torch.float16, num_kv_shared_layers=2, **layers, **sizes).to(device)
    tokens, _ = inputs("no mask", device)
    kept, expected = model(tokens, logits_to_keep=3).logits.float(), model(tokens).logits[:, -3:].float()
    assert (kept - expected).norm() < 0.02 * expected.norm()
