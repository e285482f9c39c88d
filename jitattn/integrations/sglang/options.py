"""Steps in the resolution of SGLang's server arguments. They do nothing unless jitattn is chosen."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolved_view

NAME = "jitattn"
_TARGET_FLAGS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
# Each option with the values that are served.
_SERVED: dict[str, tuple[object, ...]] = {
    "kv_cache_dtype": ("auto", "bf16", "bfloat16", "fp8_e4m3"),
    "speculative_algorithm": (None, "EAGLE", "EAGLE3", "STANDALONE"),
    "speculative_eagle_topk": (None, 1),  # a tree of drafts needs a mask of its own
    "speculative_draft_window_size": (None,),
    "dllm_algorithm": (None,),
    "dcp_size": (1,),
    "attn_cp_size": (1,),
    "enable_deterministic_inference": (False,),
    "enable_hisparse": (False,),
    "enable_kv_cache_sharding": (False,),
    "enable_mis": (False,),
    "enable_multi_layer_eagle": (False,),
    "enable_page_major_kv_layout": (False,),
    "enable_prefill_cp": (False,),
    "enable_unified_memory": (False,),
}


def _require(field: str, value: object, served: tuple[object, ...]) -> None:
    if value not in served:
        flag = f"--{field.replace('_', '-')}" + ("" if value is True else f" {value}")
        hint = f"; use {', '.join(others)}" if (others := [str(x) for x in served if x]) else ""
        raise ValueError(f"the {NAME} attention backend does not support {flag}{hint}")


def adjust(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Around SGLang's adjustments for the model."""
    given = resolved_view(server_args)
    if not (ours := [flag for flag in _TARGET_FLAGS if getattr(given, flag) == NAME]):
        return previous(server_args)
    from sglang.srt.configs.model_config import is_deepseek_dsa

    config, declare = model_config_of(server_args).hf_config, partial(declare_resolution, server_args, NAME)
    if given.page_size is None:  # every step makes a table of each request's pages, so SGLang's 1 is slow
        declare(page_size=64)
    # For gpt-oss, SGLang accepts only a fixed list of its own backends: those with sinks and windows.
    if listed := config.architectures[0] == "GptOssForCausalLM":
        declare(**dict.fromkeys(ours, "triton"))
    previous(server_args)
    if listed:
        declare(**dict.fromkeys(ours, NAME))
    if is_deepseek_dsa(config):  # these choose the cache's format, and methods that SparseBackend overrides
        fp8 = resolved_view(server_args).kv_cache_dtype == "fp8_e4m3"
        kernel = "flashmla_kv" if fp8 else "flashmla_sparse"
        for flag in ("dsa_prefill_backend", "dsa_decode_backend"):
            _require(flag, getattr(given, flag), (None, kernel))
            declare(**{flag: kernel})


def validate(server_args: Any, previous: Callable[[Any], None]) -> None:
    """After SGLang has resolved the options, and before it loads any weights."""
    previous(server_args)
    options = resolved_view(server_args)
    if NAME in [getattr(options, flag) for flag in (*_TARGET_FLAGS, "speculative_draft_attention_backend")]:
        for field, served in _SERVED.items():
            _require(field, getattr(options, field), served)
        graphs = options.cuda_graph_config.prefill.backend
        _require("cuda_graph_backend_prefill", graphs, ("breakable", "disabled"))
