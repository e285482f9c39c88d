"""Steps in the resolution of SGLang's server arguments. They do nothing unless jitattn is chosen.

SGLang has one backend for all of a model's layers, so what jitattn cannot serve goes to SGLang's own whole.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolved_view

NAME = "jitattn"
_LOG = logging.getLogger("jitattn")
_TARGET_FLAGS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
_FLAGS = (*_TARGET_FLAGS, "speculative_draft_attention_backend")
# Each option with the values that are served.
_SERVED: dict[str, tuple[object, ...]] = {
    "kv_cache_dtype": ("auto", "bf16", "bfloat16", "fp8_e4m3"),
    "speculative_algorithm": (None, "EAGLE", "EAGLE3", "NEXTN", "STANDALONE"),
    "speculative_draft_window_size": (None,),
    "dllm_algorithm": (None,),
    "attn_cp_size": (1,),
    "enable_hisparse": (False,),
    "enable_kv_cache_sharding": (False,),
    "enable_mis": (False,),
    "enable_multi_layer_eagle": (False,),
    "enable_page_major_kv_layout": (False,),
    "enable_prefill_cp": (False,),
    "enable_unified_memory": (False,),
}
# SGLang accepts only a fixed list of its own backends for these: those with sinks, windows or local chunks.
_LISTED: tuple[str, ...] = ("GptOssForCausalLM", "Llama4ForCausalLM", "Llama4ForConditionalGeneration")
_LISTED += ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
# Under these, a backend that verifies need not be the one that SGLang writes the tree to.
_SERVED_WITH_TREES: dict[str, tuple[object, ...]] = {
    "enable_two_batch_overlap": (False,),
    "pp_size": (1,),
    "speculative_adaptive": (False,),
}
_SERVED_WITH_DCP: dict[str, tuple[object, ...]] = {
    "speculative_algorithm": (None,),
    "enable_deterministic_inference": (False,),
}
_MOST_DRAFTS = 64  # the bits of a `tree_mask`


def _chosen(options: Any, flags: tuple[str, ...] = _FLAGS) -> list[str]:
    return [flag for flag in flags if getattr(options, flag) == NAME]


def _flag(field: str, value: object) -> str:
    return f"--{field.replace('_', '-')}" + ("" if value is True else f" {value}")


def _unserved_flags(options: Any, served: dict[str, tuple[object, ...]] = _SERVED) -> list[str]:
    values = {field: getattr(options, field) for field in served}
    return [_flag(field, value) for field, value in values.items() if value not in served[field]]


def _against_trees(options: Any, config: Any) -> list[str]:
    drafts = options.speculative_num_draft_tokens or 0
    obstacles = {
        "MLA": config.attention_arch.name == "MLA",
        "a window": config.sliding_window_size or config.attention_chunk_size or config.is_hybrid_swa,
        "cross attention": config.is_encoder_decoder,
        _flag("speculative_num_draft_tokens", drafts): drafts > _MOST_DRAFTS,
    }
    return [x for x, present in obstacles.items() if present] + _unserved_flags(options, _SERVED_WITH_TREES)


def _against_dcp(options: Any, config: Any) -> list[str]:
    from jitattn.integrations.sglang.kinds import image_layers, kinds_of

    obstacles = {
        "sparse MLA": kinds_of(config)[0].index_topk,
        "a window": config.sliding_window_size or config.attention_chunk_size or config.is_hybrid_swa,
        "an encoder": config.is_encoder_decoder or not config.is_generation,
        "llama_4_scaling": getattr(
            config.hf_text_config, "llama_4_scaling", None
        ),  # which MLA would then drop
        "images": image_layers(config),
    }
    return [x for x, present in obstacles.items() if present] + _unserved_flags(options, _SERVED_WITH_DCP)


def _unserved_model(options: Any, config: Any) -> Iterator[str]:
    from sglang.srt import utils
    from sglang.srt.configs.hybrid_arch import hybrid_gdn_config

    from jitattn.integrations._shared.preload import shapes_of_kind
    from jitattn.integrations.sglang.kinds import kinds_of

    name, text = config.hf_config.architectures[0], config.hf_text_config
    unknown = name.startswith(("Gemma4", "DiffusionGemma", "MossVL")) and name not in _LISTED
    if unknown or hasattr(text, "compress_ratios"):
        yield name
    elif name.startswith(("Gemma4", "MiMoV2")) and options.speculative_algorithm:
        yield f"the drafts of {name}"  # for which SGLang later chooses algorithms of their own
    if (
        hybrid_gdn_config(config) is not None and utils.is_blackwell()
    ):  # SGLang would stop after the weights load
        yield f"a place on SGLang's list of backends for {name} on Blackwell"
    if config.is_encoder_decoder and options.page_size not in (None, 1):
        yield f"cross attention with {_flag('page_size', options.page_size)}"
    try:
        for kind in kinds_of(config):
            shapes_of_kind(kind, config.dtype, options.kv_cache_dtype)
    except ValueError as error:
        yield f"a kernel for these layers ({error})"


def adjust(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Around SGLang's adjustments for the model."""
    given = resolved_view(server_args)
    if not _chosen(given):
        return previous(server_args)
    from sglang.srt.configs.model_config import is_deepseek_dsa

    from jitattn.integrations.sglang.kinds import image_layers
    from jitattn.integrations.sglang.release import check

    config, declare = model_config_of(server_args), partial(declare_resolution, server_args, NAME)
    check(sparse := is_deepseek_dsa(config.hf_config))
    ours = _chosen(given, _TARGET_FLAGS)
    reasons = _unserved_flags(given) + (list(_unserved_model(given, config)) if ours else [])
    obstacles = _against_trees(given, config)
    if (topk := given.speculative_eagle_topk or 1) > 1:
        reasons += [f"{_flag('speculative_eagle_topk', topk)} with {x}" for x in obstacles]
    if given.dcp_size > 1:
        reasons += [f"{_flag('dcp_size', given.dcp_size)} with {x}" for x in _against_dcp(given, config)]
    if reasons:
        # Under its other backends, an image's tokens are causal.
        theirs = "triton" if ours and image_layers(config) else None
        declare(**dict.fromkeys(_chosen(given), theirs))
        _LOG.warning(
            "jitattn leaves attention to SGLang's %s backend: it lacks %s",
            theirs or "default",
            "; ".join(reasons),
        )
        return previous(server_args)
    if obstacles:
        _choose_chain(server_args, config.hf_config.architectures[0])
    if ours and given.page_size is None:
        # Each step makes a table of all pages, so 1 is slow. But text starts right after an encoder's tokens.
        declare(page_size=1 if config.is_encoder_decoder else 64)
    listed = ours * (config.hf_config.architectures[0] in _LISTED)
    declare(**dict.fromkeys(listed, "triton"))
    previous(server_args)
    declare(**dict.fromkeys(listed, NAME))
    if ours and not _chosen(now := resolved_view(server_args), _TARGET_FLAGS):
        return _LOG.warning("jitattn leaves attention to %s: SGLang demands it here", now.attention_backend)
    if ours and sparse:  # these choose the cache's format, and methods that SparseBackend overrides
        fp8 = resolved_view(server_args).kv_cache_dtype == "fp8_e4m3"
        kernel = "flashmla_kv" if fp8 else "flashmla_sparse"
        for flag in ("dsa_prefill_backend", "dsa_decode_backend"):
            if (value := getattr(given, flag)) not in (None, kernel):
                raise ValueError(f"the {NAME} attention backend does not support {_flag(flag, value)}")
            declare(**{flag: kernel})
    elif ours and config.attention_arch.name == "MLA":
        _expand_prompts(server_args)


def allow_trees(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Around SGLang's speculative options. It knows by name which backends read a branch's own pages."""
    ours = _chosen(resolved_view(server_args), ("attention_backend",))
    if not ours or not resolved_view(server_args).speculative_algorithm:
        return previous(server_args)
    declare_resolution(server_args, NAME, attention_backend="triton")
    previous(server_args)
    declare_resolution(server_args, NAME, attention_backend=NAME)


def _choose_chain(server_args: Any, architecture: str) -> None:
    from sglang.srt.arg_groups.speculative_hook import _auto_choose_speculative_params

    given = resolved_view(server_args)
    unset = (
        given.speculative_algorithm and given.speculative_num_steps is None and not given.speculative_adaptive
    )
    if unset and _auto_choose_speculative_params(server_args, architecture)[1] > 1:
        chain = {"speculative_num_steps": 3, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 4}
        declare_resolution(server_args, NAME, **chain)
        _LOG.warning("jitattn verifies a chain of 3 drafts, where SGLang's default for this model is a tree")


def _expand_prompts(server_args: Any) -> None:
    """Under a prefill graph, MLA sends whole prompts through the decode kernel, at 7 times the cost."""
    from sglang.srt.arg_groups.cuda_graph_hook import Backend, Phase, with_phase

    given = resolved_view(server_args)
    graphs, asked = (
        given.cuda_graph_config,
        (Phase.PREFILL, "backend") in server_args._cuda_graph_config_locked,
    )
    ours = (given.prefill_attention_backend or given.attention_backend) == NAME
    expands = ours and not given.enable_deterministic_inference
    if expands and not asked and graphs.prefill.backend != Backend.DISABLED:
        graphs = with_phase(graphs, Phase.PREFILL, backend=Backend.DISABLED)
        declare_resolution(server_args, NAME, cuda_graph_config=graphs)
        _LOG.warning("jitattn turns prefill graphs off, because they keep MLA's prompts from being expanded")


def _keep_prompts_whole(server_args: Any) -> None:
    """An encoder's tokens see those after them, so a cached prefix or a chunk would give wrong states."""
    given, config = resolved_view(server_args), model_config_of(server_args)
    encoder = config.embedding_model_spec.bidirectional_attention or any(
        family in config.hf_config.architectures[0] for family in ("Bert", "Roberta", "Bidirectional")
    )
    if encoder and not (given.disable_radix_cache and given.chunked_prefill_size == -1):
        declare_resolution(server_args, NAME, disable_radix_cache=True, chunked_prefill_size=-1)
        _LOG.warning("jitattn turns the radix cache and chunked prefill off, because this is an encoder")


def validate(server_args: Any, previous: Callable[[Any], None]) -> None:
    """After SGLang has resolved the options, and before it loads any weights."""
    previous(server_args)
    options = resolved_view(server_args)
    if _chosen(options):
        _keep_prompts_whole(server_args)
        unserved = _unserved_flags(options)
        if (graphs := options.cuda_graph_config.prefill.backend) not in (
            ("disabled",) if options.dcp_size > 1 else ("breakable", "disabled")
        ):
            unserved.append(_flag("cuda_graph_backend_prefill", graphs))
        if unserved:
            raise ValueError(f"the {NAME} attention backend does not support {', '.join(unserved)}")
