"""Seeded models of two layers for the engines to serve, and their right answers from transformers in fp32."""

import audio_models
import image_models
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, BertTokenizer

_SMALL = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
_SMALL |= {"num_attention_heads": 4, "max_position_embeddings": 512, "initializer_range": 0.08}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 64}
_YARN = {"rope_type": "yarn", "factor": 2.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_LATENT = {"first_k_dense_replace": 2, "moe_layer_freq": 1}
_GEMMA = {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16, "hidden_act": "gelu_pytorch_tanh"}
_LOCAL = {"attention_chunk_size": 128, "no_rope_layers": [1, 0], "interleave_moe_layer_step": 3}
# transformers and vLLM read MiMo's layers from different fields, and count its window differently.
_MIMO = {"num_key_value_heads": 2, "mlp_layer_types": ["dense"] * 2, "sliding_window": 24}
_MIMO_VLLM = {"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 0], "layernorm_epsilon": 1e-5}
_MIMO_VLLM |= {"swa_num_key_value_heads": 4, "swa_head_dim": 192}
_MIMO_VLLM |= {"swa_v_head_dim": 128, "add_swa_attention_sink_bias": True, "partial_rotary_factor": 0.334}
_MIMO_VLLM |= {"rope_theta": 5e6, "swa_rope_theta": 1e4}
_V4 = {"layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]}
_V4 |= {"num_hidden_layers": 3, "n_routed_experts": 8, "moe_intermediate_size": 128, "o_groups": 2}
_V4_NAMES = {"model.": "", "embed_tokens": "embed", "hc_head.hc": "hc_head", "attn.norm": "attn.kv_norm"}
_TWO = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = {"global_head_dim": 512, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 512}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_experts": 2, "num_experts_per_tok": 2}
KINDS = {
    "gemma3": _GROUPED | _TWO,
    "gemma4_text": _GROUPED | _TWO | _GEMMA4,
    "qwen3_next": _GROUPED | _DELTA,
    "mimo_v2_flash": _MIMO | _MIMO_VLLM,
    "llama": _GROUPED,
    "gemma2": _GROUPED | _GEMMA | {"sliding_window": 24},
    "gpt_oss": _GROUPED | {"sliding_window": 24, "num_local_experts": 4, "swiglu_limit": 7.0},
    "llama4_text": _GROUPED | _LOCAL | {"intermediate_size_mlp": 128},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | {"index_topk": 256},
    "deepseek_v4": _V4,
    "bert": {"position_embedding_type": "absolute"},
    "whisper": {},
}


def save(kind, folder, **changes):
    fields = _SMALL | KINDS[kind] | changes
    if kind == "gemma3":
        return image_models.save(fields, folder)
    if kind == "whisper":
        return audio_models.save(folder)
    if kind == "mimo_v2_flash":
        fields["swa_num_attention_heads"] = fields["num_attention_heads"]
    if kind.startswith("deepseek_v3"):
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    if kind == "deepseek_v3":
        half = fields["max_position_embeddings"] // 2
        fields["rope_parameters"] = _YARN | {"original_max_position_embeddings": half}
    if kind == "bert":  # vLLM embeds only with a tokenizer
        BertTokenizer().save_pretrained(folder)
    torch.manual_seed(0)
    maker = AutoModel if kind == "bert" else AutoModelForCausalLM
    model = maker.from_config(AutoConfig.for_model(kind, **fields)).bfloat16()
    for name, experts in model.state_dict().items():
        if name.endswith("tid2eid"):  # DeepSeek V4's experts for each token, which start as all the first
            experts.copy_(torch.rand(len(experts), 8).topk(experts.shape[1]).indices)
    model.save_pretrained(folder)
    if kind == "deepseek_v4":  # vLLM reads only the names that DeepSeek's checkpoints have
        weights = load_file(file := folder / "model.safetensors")
        for theirs, original in _V4_NAMES.items():
            weights = {name.replace(theirs, original): x for name, x in weights.items()}
        save_file(weights, file, {"format": "pt"})
    return str(folder)


def save_eagle(target, folder, **fields):
    """An untrained head for a Llama. Its drafts are mostly refused, and the answers must stay right."""
    config, weights = AutoConfig.from_pretrained(target, **fields), load_file(f"{target}/model.safetensors")
    config.num_hidden_layers, width = 1, config.hidden_size
    config.save_pretrained(folder)
    kept = ("model.embed", "model.layers.0.self_attn", "model.layers.0.mlp", "model.layers.0.post")
    head = {name.removeprefix("model."): x for name, x in weights.items() if name.startswith(kept)}
    save_file(head | {"fc.weight": torch.eye(width, 2 * width).bfloat16()}, folder / "model.safetensors")
    return str(folder)


def save_in_halves(llama4, folder):
    """A copy whose RoPE pairs are half a head apart, as SGLang's Llama 4 without a tower takes them."""
    config, weights = AutoConfig.from_pretrained(llama4), load_file(f"{llama4}/model.safetensors")
    config.save_pretrained(folder)
    for name, x in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weights[name] = x.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def prompts(long):
    """Two rounds. The second continues a prompt of the first, and repeats the start of it."""
    tokens = torch.randint(3, 500, (long + 140,), generator=torch.Generator().manual_seed(0)).tolist()
    return [[tokens[-5:], tokens[:long], tokens[-29:-5]], [tokens, tokens[:70]]]


@torch.no_grad()
def logprob_error(folder, answers):
    """Each answer is a prompt, greedy tokens and their log-probabilities, which must be the largest."""
    judge = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    errors = []
    for prompt, tokens, told in answers:
        truth = judge(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :].log_softmax(1)
        chosen = truth[range(len(tokens)), tokens]
        errors += [chosen - torch.tensor(told), chosen - truth.amax(1)]
    return float(torch.cat(errors).abs().max())


@torch.no_grad()
def embedding_error(folder, answers):
    """Each answer is a prompt and its first token's last state, as a unit vector."""
    judge = AutoModel.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    states = torch.stack([judge(torch.tensor([x])).last_hidden_state[0, 0] for x, _ in answers])
    told = torch.tensor([vector for _, vector in answers])
    return float((torch.nn.functional.normalize(states) - told).norm(dim=1).max())
