"""The plugin entry point of SGLang's diffusion runtime. It hooks nothing unless a variable asks for it."""

from __future__ import annotations

import os
from typing import Any

VARIABLE = "JITATTN_SGLANG_SOL_ATTN"
_CHOICE = "sglang.multimodal_gen.runtime.platforms.cuda.CudaPlatformBase.get_attn_backend_cls_str"


def register() -> None:
    """SGLang calls this in each of its processes."""
    if os.environ.get(VARIABLE, "").strip().lower() in ("", "0", "false", "no", "off"):
        return
    from sglang.multimodal_gen.runtime.platforms.plugins import HookRegistry, HookType

    HookRegistry.register(_CHOICE, _backend_path, HookType.AROUND)


def _backend_path(original: Any, platform: Any, selected_backend: Any, *args: Any, **kwargs: Any) -> str:
    if selected_backend is not None and selected_backend.name == "SOL_ATTN":
        return f"{__name__}.backend.JitattnSolAttnBackend"
    return str(original(platform, selected_backend, *args, **kwargs))
