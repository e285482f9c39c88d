"""Making SGLang's backend for a model, with its checks and its preload, and a draft model's backends."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import attention_backends, get_exec, get_memory, get_schedule

from jitattn.integrations._shared.preload import preload_kinds
from jitattn.integrations.sglang import dcp
from jitattn.integrations.sglang.backends import DenseBackend, PagedBackend, verifies_trees
from jitattn.integrations.sglang.kinds import image_layers, kinds_of
from jitattn.integrations.sglang.options import NAME
from jitattn.ops.mla.config import PAGE_SIZES


def create(runner: Any) -> Any:
    config, cache = runner.model_config, runner.kv_cache_dtype
    layers = [module for module in runner.model.modules() if isinstance(module, RadixAttention)]
    _check(runner, layers)
    if runner.use_mla_backend:
        _join_deepseek(apart=_is_sparse(runner) or dcp.ranks() > 1)
    device = runner.req_to_token_pool.req_to_token.device
    invariant = get_exec().deterministic.enable_deterministic_inference
    kinds = kinds_of(config, layers, verifies_trees(runner))
    if not runner.use_mla_backend:  # a rank attends for its whole DCP group, for which MLA has a layer
        kinds += [x._replace(num_attention_heads=x.num_attention_heads * dcp.ranks()) for x in kinds]
    preload_kinds(kinds, config.dtype, cache, device, invariant)
    if image_layers(config) and attention_backends()[0] == NAME:
        # The model makes masks for SGLang's backends alone, and Gemma 4 would warn that images are causal.
        runner.model.prepare_attn_masks = lambda *args, **kwargs: None
    if runner.is_draft_worker:
        _join_drafting()
    return _backend(runner)


def _is_sparse(runner: Any) -> bool:
    return runner.use_mla_backend and is_deepseek_dsa(runner.model_config.hf_config)


def _backend(runner: Any, **drafting: Any) -> Any:
    if _is_sparse(runner):
        from jitattn.integrations.sglang.sparse import SparseBackend

        return SparseBackend(runner, **drafting)
    return (DenseBackend if runner.use_mla_backend else PagedBackend)(runner, **drafting)


def _check(runner: Any, layers: list[Any]) -> None:
    config, cache = runner.model_config, runner.kv_cache_dtype
    latent, pages = layers * runner.use_mla_backend, (64,) if _is_sparse(runner) else PAGE_SIZES
    in_parts = not get_memory().disable_radix_cache or (get_schedule().chunked_prefill_size or 0) > 0
    encoder = not config.is_encoder_decoder and any(x.attn_type != AttentionType.DECODER for x in layers)
    unserved = {
        f"a KV cache of {cache} for {config.dtype}": cache not in (config.dtype, torch.float8_e4m3fn),
        f"this MLA with a --page-size outside {sorted(pages)}": latent and runner.page_size not in pages,
        "cross attention with a --page-size above 1": config.is_encoder_decoder and runner.page_size > 1,
        "a --page-size that does not divide the local chunks": any(x.use_irope for x in layers)
        and (config.attention_chunk_size or 0) % runner.page_size,
        "an encoder without --disable-radix-cache and --chunked-prefill-size -1": encoder and in_parts,
        "a window from the prompt's start": any(x.window_anchor_at_start for x in layers),
        "a window that spares the prompt": getattr(runner, "prefill_aware_swa", False),
        "a temperature that depends on the position": any(x.xai_temperature_len > 0 for x in layers),
        "a cap other than tanh": any(x.logit_cap and x.logit_capping_method != "tanh" for x in layers),
        "a tree of drafts with a window or local chunks": verifies_trees(runner)
        and any(x.sliding_window_size >= 0 or x.use_irope for x in layers),
        "a --dcp-size whose ranks have different KV heads": dcp.splits_heads(config, layers),
        "MLA with a window or a cap": any(x.logit_cap or x.sliding_window_size >= 0 for x in latent),
    }
    for feature, present in unserved.items():
        if present:
            raise ValueError(f"the {NAME} attention backend does not support {feature}")


@cache
def _join_deepseek(apart: bool) -> None:
    """DeepSeek's layers choose between latent and expanded keys by the backend's name."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers
    from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS

    def choose(attention: Any, forward_batch: Any) -> Any:
        if (
            dcp.ranks() > 1 and forward_batch.forward_mode.is_extend()
        ):  # no rank has all of a prefix's latents
            whole = handlers._support_mha_one_shot(forward_batch, "fa3")
            return handlers.AttnForwardMethod["MHA_ONE_SHOT" if whole else "MHA_CHUNKED_KV"]
        like = "dsa" if getattr(attention, "use_dsa", False) else "fa3"
        return handlers.AttentionBackendRegistry.get_handler(like)(attention, forward_batch)

    handlers.AttentionBackendRegistry.register(NAME, choose)
    if apart:  # the writers of sparse FP8 caches and of DCP's shares take a latent's RoPE part apart
        FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append(NAME)


@cache
def _join_drafting() -> None:
    """The table of draft backends has no way to register, so a plugin hook adds to it."""
    target = "sglang.srt.speculative.draft_utils.DraftBackendFactory._create_backend"
    HookRegistry.register(target, _with_ours, HookType.AROUND)
    HookRegistry.apply_hooks()


def _with_ours(original: Any, factory: Any, flag: str, makers: Any, error: str, **options: Any) -> Any:
    runner, steps = factory.draft_model_runner, factory.speculative_num_steps
    drafting = {"seed_dsa_topk_from_draft_extend": factory.seed_dsa_topk_from_draft_extend}

    def make() -> tuple[str, Any]:
        if not options.get("stamps_children"):  # the one that extends the draft's cache
            return NAME, _backend(runner, **drafting)
        drafting.update(topk=factory.topk, speculative_num_steps=steps)
        backends = [_backend(runner, speculative_step_id=step, **drafting) for step in range(steps - 1)]
        return NAME, backends[0].in_steps(runner, backends, **drafting)

    return original(factory, flag, {**makers, NAME: make}, error, **options)
