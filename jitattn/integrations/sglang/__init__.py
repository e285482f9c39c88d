"""SGLang's plugin entry point. It registers the name `jitattn`: a backend is imported once it is chosen."""

from __future__ import annotations

from typing import Any

from jitattn.intercept.boot._jitattn_watch import watch


def register() -> None:
    """SGLang calls this in each of its processes. A release without these hooks is left as it is."""
    watch()
    try:
        from sglang.srt.arg_groups import choices
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
        from sglang.srt.layers.attention.attention_registry import register_attention_backend

        from jitattn.integrations.sglang.options import NAME, adjust, allow_trees, validate
    except ImportError:
        return
    if NAME in choices.ATTENTION_BACKEND_CHOICES:
        return
    register_resolution_hook("handle_model_specific_adjustments")(adjust)
    register_resolution_hook("handle_speculative_decoding")(allow_trees)
    register_resolution_hook("handle_model_capability_adjustments")(validate)
    register_attention_backend(NAME)(_create)
    choices.add_attention_backend_choices([NAME])
    choices.add_draft_attention_backend_choices([NAME])
    choices.add_deterministic_attention_backend_choices([NAME])
    choices.add_radix_supported_deterministic_attention_backend_choices([NAME])
    choices.add_chunked_prefix_cache_attention_backend(NAME)


def _create(runner: Any) -> Any:
    from jitattn.integrations.sglang.factory import create

    return create(runner)
