"""`jitattn shapes --model`, on the configs that transformers' and diffusers' own classes write."""

import inspect
import json
import sys

import pytest
import support
import yaml

from jitattn import KernelKey
from jitattn.runtime import registry
from jitattn.shapes import model_config
from jitattn.shapes.needs import needed_by_calls

LLAMA = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "torch_dtype": "bfloat16"}
WAN = {"_class_name": "WanTransformer3DModel", "num_attention_heads": 12, "attention_head_dim": 128}
HALVES = ["bf16", "fp16"]


def saved(model_type, **changes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(model_type, **{"dtype": "bfloat16", **changes})
    return json.loads(config.to_json_string())


@pytest.fixture
def run(cli, write):
    return lambda config, *options: cli(
        "shapes", "--model", write("config.json", json.dumps(config)), *options
    )


@pytest.fixture
def kernels(run):
    """The entries of the printed file, which must also be one that plans."""

    def entries(config, *options):
        result = run(config, *options)
        assert (result.code, result.err) == (0, "")
        shapes = yaml.safe_load(result.out)
        assert needed_by_calls(shapes, "sm90")
        return shapes["kernels"]

    return entries


def test_an_llm_with_every_option(kernels, run):
    options = ("--tp", 4, "--page-size", 16, "--kv-dtype", "fp8_e4m3", "--dtype", "float16")
    common = {"head_dim": 128, "dtype": "fp16"}
    expected = [
        {"op": "paged_attention", "heads": 8, **common, "page_size": 16, "kv_dtype": ["auto", "fp8"]},
        {"op": "store_kv_cache", **common, "layout": "unified", "kv_dtype": "fp8"},
    ]
    assert kernels(saved("llama"), *options) == expected
    assert run(LLAMA, *options, "--json").json == {"version": 1, "kernels": expected}


@pytest.mark.parametrize(
    ("model_type", "changes", "layers"),
    [
        ("qwen3", {"hidden_size": 1024}, [(32, 128, None)]),
        ("gpt2", {}, [(12, 64, None)]),
        ("phi3", {}, [(32, 96, None)]),
        ("gemma2", {}, [(8, 256, True)]),
        ("gemma3", {}, [(8, 256, None)]),
        ("gemma4", {}, [(8, 256, None), (8, 512, None)]),
        ("qwen2_5_omni", {}, [(28, 128, None)]),
        (
            "inkling_text",
            {"swa_head_dim": 64, "swa_num_attention_heads": 32},
            [(64, 128, None), (32, 64, None)],
        ),
    ],
)
def test_each_kind_of_layer_gets_an_entry(kernels, model_type, changes, layers):
    paged = [x for x in kernels(saved(model_type, **changes)) if x["op"] == "paged_attention"]
    assert [(x["heads"], x["head_dim"], x.get("softcap")) for x in paged] == layers


@pytest.mark.parametrize(
    ("model_type", "text", "masked"),
    [
        ("gemma3", {}, [True]),
        ("gemma3_text", None, [False]),
        ("gemma4", {"use_bidirectional_attention": "vision"}, [True, False]),
        ("gemma4", {}, [False, False]),
    ],
)
def test_layers_whose_image_tokens_see_each_other_get_both_kernels(kernels, model_type, text, masked):
    config = saved(model_type, **({"text_config": text} if text else {}))
    paged = [x.get("query_masks") for x in kernels(config) if x["op"] == "paged_attention"]
    assert paged == [[False, True] if x else None for x in masked]


def test_narrow_values(kernels):
    paged, store = kernels({**LLAMA, "head_dim": 192, "v_head_dim": 128})
    assert (paged["head_dim"], paged["value_dim"], store["head_dim"]) == (192, 128, 192)


def test_layers_that_differ_by_a_field_of_their_own(kernels):
    config = {**LLAMA, "head_dim": 256, "global_head_dim": 512, "num_attention_heads_per_layer": [32, 16, 32]}
    paged = [(x["heads"], x["head_dim"]) for x in kernels(config) if x["op"] == "paged_attention"]
    assert paged == [(32, 256), (32, 512), (16, 256)]


@pytest.mark.parametrize("model_type", model_config.NESTED_DEFAULTS)
def test_a_nested_config_may_leave_out_its_classs_defaults(kernels, model_type):
    terse = {"torch_dtype": "bfloat16", "text_config": {"model_type": model_type}}
    assert kernels(terse) == kernels(saved(model_type))


@pytest.mark.parametrize(
    ("stated", "options", "dtype"),
    [
        ("float16", (), "fp16"),
        ("float32", (), HALVES),
        (None, (), HALVES),
        (None, ("--kv-dtype", "bf16"), "bf16"),
    ],
)
def test_the_dtype(kernels, stated, options, dtype):
    assert kernels({**LLAMA, "torch_dtype": stated}, *options)[0]["dtype"] == dtype


PREFILL = [
    {"op": "varlen_attention", "heads": 16, "head_dim": 192, "value_dim": 128, "dtype": "bf16"},
    {"op": "combine", "dtype": "bf16", "out_dtype": "bf16"},
]


def test_latent_attention(kernels):
    dense, sparse = saved("deepseek_v3"), saved("deepseek_v32")
    decode = {"op": "mla_decode", "heads": 16, "dtype": "bf16"}
    store = {"op": "store_kv_cache", "layout": "unified", "dtype": "bf16"}
    assert kernels(dense, "--tp", 8) == [decode, store, *PREFILL]
    options = ("--tp", 8, "--kv-dtype", "fp8", "--page-size", 64)
    fp8 = [{**decode, "dtype": "fp8", "page_size": 64}, {**store, "kv_dtype": "fp8"}]
    assert kernels(dense, *options) == [*fp8, *PREFILL]
    both = [{"op": f"mla_sparse_{op}", "heads": [16, 64], "head_dim": 576} for op in ("prefill", "decode")]
    assert kernels(sparse, "--tp", 8) == [both[0], *PREFILL]
    assert kernels(sparse, *options) == [*both, *PREFILL]
    assert kernels(saved("deepseek_v4")) == [{**x, "heads": 64, "head_dim": 512} for x in both]


def test_decode_steps_of_any_batch_and_draft_length_are_covered(run):
    """On mma.sync, MLA's tile depends on the rows of a request."""
    built = {x.variant for x in needed_by_calls(run(saved("deepseek_v3"), "--tp", 8, "--json").json, "sm120")}
    operator = registry.find("mla_decode")
    keys = [KernelKey("mla_decode", "sm120", 50, n, 16, dtype="bf16", page_size=64) for n in range(1, 9)]
    needed = {variant for key in keys for variant in operator.rule(key)}
    assert len(needed) == 3 and needed <= built


@pytest.mark.parametrize(
    ("name", "heads"), [("WanTransformer3DModel", 20), ("HunyuanVideoTransformer3DModel", 12)]
)
def test_a_diffusers_pipeline(cli, write, tmp_path, name, heads):
    parameters = inspect.signature(getattr(pytest.importorskip("diffusers"), name).__init__).parameters
    config = {"_class_name": name, **{key: x.default for key, x in parameters.items() if key != "self"}}
    write("pipeline/transformer/config.json", json.dumps(config))
    result = cli("shapes", "--model", tmp_path / "pipeline", "--tp", 2, "--json")
    assert result.json["kernels"] == [{"op": "sol_attn", "heads": heads, "dtype": HALVES}]


def test_a_video_model_with_heads_of_64(cli, write, tmp_path):
    write("config.json", json.dumps({**WAN, "attention_head_dim": 64}))
    assert cli("shapes", "--model", tmp_path, "--json").json["kernels"][0]["head_dim"] == 64


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(cli, run, tmp_path, encoding):
    expected = run(LLAMA)
    (tmp_path / "config.json").write_bytes(
        json.dumps(LLAMA, indent="\t").replace("\n", "\r\n").encode(encoding)
    )
    assert cli("shapes", "--model", tmp_path) == expected and expected.code == 0


def test_it_needs_no_torch(write):
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None); from jitattn.cli import main; main()"
    )
    result = support.run(sys.executable, "-c", code, "shapes", "--model", write("c.json", json.dumps(LLAMA)))
    assert "head_dim: 128" in result.out, result.err


MLA = {**LLAMA, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({**LLAMA, "num_attention_heads": None}, (), "json: the field num_attention_heads is missing"),
        ({"text_config": {"n_head": 4}}, (), "json: text_config: the field head_dim is missing"),
        ({"text_config": "llama"}, (), "text_config must be a mapping"),
        ({**LLAMA, "hidden_size": 4100}, (), "32 heads do not divide hidden_size"),
        ({**LLAMA, "num_attention_heads": 0}, (), "num_attention_heads must be a whole number"),
        ({**LLAMA, "head_dim": [128]}, (), "head_dim must be a whole number"),
        ({**LLAMA, "head_dim": 100}, (), "head_dim cannot be 100"),
        ({**LLAMA, "v_head_dim": 64}, (), "v_head_dim to equal head_dim 128"),
        ({**LLAMA, "attn_logit_softcapping": "50"}, (), "attn_logit_softcapping must be"),
        ({**LLAMA, "per_layer_config": {"05": {"head_dim": 300}}}, (), "per_layer_config['05']: paged"),
        ({**LLAMA, "per_layer_config": [{}] * 4097}, (), "at most 4096 layers"),
        (
            {**LLAMA, "quantization_config": {"kv_cache_quant_algo": "NVFP4"}},
            (),
            "declares an NVFP4 KV cache",
        ),
        (LLAMA, ("--tp", 3), "--tp 3 does not divide its 32"),
        (LLAMA, ("--tp", 0), "--tp must be from 1"),
        (LLAMA, ("--kv-dtype", "fp8_e5m2"), "--kv-dtype must be one of"),
        (LLAMA, ("--kv-dtype", "fp16"), "--kv-dtype must be fp8 or the model's dtype, bf16"),
        (LLAMA, ("--dtype", "fp32"), "--dtype must be one of"),
        (LLAMA, ("calls.jsonl",), "either the logs"),
        ({**MLA, "v_head_dim": None}, (), "the field v_head_dim is missing"),
        ({**MLA, "v_head_dim": 64}, (), "keys of 192 with a v_head_dim of 64"),
        (MLA, ("--page-size", 1), "mla_decode cannot serve this model: page_size cannot be 1"),
        ({**MLA, "index_topk": 2048}, ("--dtype", "fp16"), "only in bf16"),
        (MLA, ("--kv-dtype", "nvfp4"), "nvfp4 needs the sparse MLA"),
        (MLA, ("--trees",), "--trees does not apply to MLA"),
        (LLAMA, ("--towers",), "--towers needs a vision_config"),
        (
            {**LLAMA, "quantization_config": {"kv_cache_quant_algo": "PF8"}},
            (),
            "kv_cache_quant_algo must be FP8",
        ),
        (
            {**LLAMA, "quantization_config": {"kv_cache_scheme": {"num_bits": 8, "type": "int"}}},
            (),
            "got 'int8'",
        ),
        ({**WAN, "attention_head_dim": 96}, (), "attention_head_dim of 128"),
        (WAN, ("--page-size", 16), "--page-size and --kv-dtype do not apply"),
        ([], (), "must be a JSON object"),
    ],
)
def test_what_cannot_be_read_or_served_is_named(run, config, options, message):
    result = run(config, *options)
    assert (result.code, result.out) == (2, "") and message in result.err


def test_a_wrong_path_or_file_is_named(cli, write, tmp_path):
    with open(weights := tmp_path / "model.safetensors", "wb") as stream:
        stream.truncate(1 << 36)
    for arguments, message in [
        (("--model", "models/config.json"), "No such file"),
        (("--model", tmp_path), "neither config.json nor transformer/config.json"),
        (("--model", weights), "over the limit of 8 MiB"),
        (("--model", write("many.json", "[" + "[]," * 200_000 + "0]")), "limit of 400000 values"),
        (("--model", write("comma.json", '{\n"a": 1,\n,}')), "comma.json:3: not valid JSON"),
        (("--model", write("deep.json", "[" * 100_000)), "nested too deeply"),
        (("calls.jsonl", "--page-size", 16), "--page-size needs --model"),
        ((), "either the logs"),
    ]:
        result = cli("shapes", *arguments)
        assert result.code == 2 and message in result.err


def test_a_name_is_looked_up_by_the_hubs_client(cli, run, write, tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path))
    write("models--some--llama/refs/main", commit := "a" * 40)
    write(f"models--some--llama/snapshots/{commit}/config.json", json.dumps(LLAMA))
    assert cli("shapes", "--model", "some/llama").out == run(LLAMA).out != ""
    absent = cli("shapes", "--model", "some/other")
    assert absent.code == 2 and "no such path, and the Hugging Face Hub gave" in absent.err
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install huggingface_hub" in cli("shapes", "--model", "some/llama").err


def test_batch_invariant_kernels_replace_the_usual_ones(kernels):
    assert kernels(LLAMA, "--batch-invariant")[0] == {**kernels(LLAMA)[0], "batch_invariant": True}
    decode, store = kernels(saved("deepseek_v3"), "--batch-invariant")
    assert (decode["op"], decode["batch_invariant"], store["op"]) == ("mla_decode", True, "store_kv_cache")


def test_sparse_layers_that_no_kernel_serves_are_named(run, caplog):
    assert run({**LLAMA, "sparse_attention_config": {}}).out == run(LLAMA).out
    assert caplog.text.count("only dense ones are covered") == 1


def test_a_model_that_stays_on_the_engines_backends_needs_nothing(run, cli, write, caplog):
    result = run({"model_type": "mistral3", "text_config": saved("mistral4")})
    assert (result.code, yaml.safe_load(result.out)) == (0, {"version": 1, "kernels": []})
    assert caplog.text.count("got 256 and 64, so engines give these layers to their own backends") == 1
    file = write("shapes.yaml", result.out)
    for command in ("warmup", "check"):
        assert cli(command, "--shapes", file, "--arch", "sm90").code == 0


FP8_SCHEME = {"kv_cache_scheme": {"num_bits": 8, "type": "float", "dynamic": False}}
MODELOPT = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}


@pytest.mark.parametrize("model", [LLAMA, MLA, {**MLA, "index_topk": 2048}], ids=["paged", "mla", "sparse"])
@pytest.mark.parametrize(
    ("field", "declaration"),
    [
        ("quantization_config", {"quant_method": "compressed-tensors", **FP8_SCHEME}),
        ("quantization_config", {"kv_cache_scheme": {"num_bits": 8.0, "type": "float"}}),
        ("quantization_config", {"quant_method": "modelopt", "kv_cache_scheme": "fp8"}),
        ("quantization_config", {"quant_method": "fp8", "kv_cache_quant_algo": "FP8"}),
        ("quantization_config", MODELOPT),
        ("compression_config", FP8_SCHEME),
        ("hf_quant_config.json", MODELOPT),
    ],
)
def test_a_declared_fp8_cache_is_covered_unless_another_is_chosen(run, write, model, field, declaration):
    def needs(config, *options):
        return {artifact.name for artifact in needed_by_calls(run(config, *options, "--json").json, "sm90")}

    plain, fp8 = needs(model), needs(model, "--kv-dtype", "fp8")
    if field.endswith(".json"):
        write(field, json.dumps(declaration))
    else:
        model = {**model, field: declaration}
    assert needs(model) == needs({"text_config": model}) == plain | fp8 != plain
    assert needs(model, "--kv-dtype", "bf16") == plain


def test_quantised_weights_alone_leave_the_cache_as_it_is(run):
    weights = {"quant_method": "compressed-tensors", "kv_cache_scheme": None}
    assert run({**LLAMA, "quantization_config": weights}) == run(LLAMA)


@pytest.mark.parametrize(
    ("changes", "cache", "formats"),
    [
        ({"qk_rope_head_dim": 0}, "fp8", "V32_NO_ROPE"),
        ({}, "nvfp4", "NVFP4"),
        (
            {"kv_lora_rank": None, "head_dim": 512, "compress_ratios": [0], "model_type": "deepseek_v41"},
            "auto",
            ["auto", "V41"],
        ),
        (
            {"kv_lora_rank": None, "head_dim": 512, "compress_ratios": [0], "model_type": "deepseek_v41"},
            "nvfp4",
            ["V41", "V41_FP4"],
        ),
    ],
)
def test_the_newer_sparse_caches(kernels, changes, cache, formats):
    entries = kernels(
        {**MLA, "index_topk": 2048, "v_head_dim": 128, "qk_nope_head_dim": 128, **changes},
        "--kv-dtype",
        cache,
    )
    assert [x["kv_format"] for x in entries if x["op"] == "mla_sparse_decode"] == [formats]


def test_trees_take_the_kernels_with_masks(kernels):
    assert kernels(LLAMA, "--trees")[0]["query_masks"] == [False, True]


@pytest.mark.parametrize(
    ("model_type", "head_dim"), [("qwen2_vl", 80), ("qwen3_vl", 72), ("gemma3", 64), ("whisper", 64)]
)
def test_towers(kernels, model_type, head_dim):
    tower = {"op": "varlen_attention", "head_dim": head_dim, "dtype": "bf16"}
    assert kernels(saved(model_type), "--towers") == [*kernels(saved(model_type)), tower]


def test_minicpm3_has_a_cache_of_expanded_keys(kernels):
    assert [(x["op"], x["head_dim"]) for x in kernels(saved("minicpm3"))] == [
        ("paged_attention", 96),
        ("store_kv_cache", 96),
    ]
