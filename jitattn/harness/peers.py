"""The other libraries that benchmarks run beside ours, where they are installed."""

import importlib
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from jitattn.core import arch
from jitattn.harness.child import describe
from jitattn.harness.problem import Call

_MODULES = {
    "FlashAttention-3": "flash_attn_interface",
    "FlashAttention-3 varlen": "flash_attn_interface",
    "FlashAttention-4": "flash_attn.cute",
    "FlashMLA": "sgl_kernel.flash_mla",
    "vLLM's FlashAttention-3": "vllm.vllm_flash_attn",
}
_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


def peer(name: str, bind: Callable[[Any], Call]) -> dict[str, Call]:
    """The call that `bind` makes of a peer's module, under the peer's name.

    Nothing if the peer is not installed; nor, with a warning, if it refuses the call, as builds differ.
    """
    module = _MODULES.get(name, "torch")
    try:
        call = bind(importlib.import_module(module))
        call()
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")):
            cause = describe(error).partition("\n")[0]
            logging.getLogger("jitattn").warning("%s is left out: %s", name, cause)
        return {}
    return {name: call}


def sdpa(name: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> dict[str, Call]:
    """One of torch's attention kernels as a peer, on tensors [batch, token, head, column]."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    attend = partial(F.scaled_dot_product_attention, q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1])

    def call() -> Tensor:
        with sdpa_kernel(_BACKENDS[name.removesuffix(" dense")]):
            return attend()

    return peer(name, lambda _: call)


def served_by_mma_sync() -> bool:
    """Whether our kernels here use the same instruction as FlashAttention-2, which is then their peer."""
    return arch.ARCHITECTURES[arch.device_arch(torch.cuda.current_device())].families[0] == arch.MMA_SYNC
