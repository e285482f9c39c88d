"""SGLang's `sol_attn` backend, with our kernels in its sparse calls. Its settings and dense calls remain."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from sglang.multimodal_gen.runtime.layers.attention.backends import sol_attn as theirs
from sglang.multimodal_gen.runtime.server_args import get_global_server_args
from torch import Tensor

from jitattn.integrations._shared import hooks
from jitattn.ops.sol_attn.api import sol_attn
from jitattn.ops.sol_attn.checks import check_precision

hooks.require(
    "sglang",
    "1.0.1",
    {
        f"{theirs.__name__}:_get_sol_attn_runtime_config": "",
        f"{theirs.__name__}:SolAttnImpl._should_use_dense": "",
        f"{theirs.__name__}:SolAttnImpl.forward": "query key value attn_metadata",
    },
)


class JitattnSolAttnImpl(theirs.SolAttnImpl):
    """Each sample of a batch, and each sequence of a pack, attends only to itself, as in a dense call."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.precision = (get_global_server_args().attention_backend_config or {}).get("precision", "16bit")
        check_precision(self.precision)

    def _should_use_dense(self) -> bool:
        return bool(self.causal or super()._should_use_dense())

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any) -> Any:
        if self._should_use_dense():
            return super().forward(query, key, value, attn_metadata)
        return self._sparse(query, key, value)

    def forward_varlen(self, query: Tensor, key: Tensor, value: Tensor, **pack: Any) -> Any:
        if self._should_use_dense():
            return super().forward_varlen(query, key, value, **pack)
        bounds = pack.get("cu_seqlens_host") or pack["cu_seqlens"].tolist()
        parts = [
            self._sparse(*(x[None, start:stop] for x in (query, key, value)))[0]
            for start, stop in pairwise(bounds)
            if start < stop
        ]
        if bounds[-1] < len(query):
            parts.append(torch.zeros_like(query[bounds[-1] :]))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _sparse(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        config, keys = theirs._get_sol_attn_runtime_config(), k.shape[1]
        start, count = config["sink_start"], min(config["sink_tokens"], keys)  # a pack's padding is short
        if start is not None:
            start = min(start, keys)
            count = min(count, keys - start)
        splits = config["kv_splits"]
        return sol_attn(
            q,
            k,
            v,
            scale=self.softmax_scale,
            tau=config["tau"],
            thresh_type=config["thresh_type"],
            kv_splits="auto" if splits in (None, "auto") else int(splits),
            sink_start=start,
            sink_tokens=count,
            precision=self.precision,
        )


class JitattnSolAttnBackend(theirs.SolAttnBackend):
    @staticmethod
    def get_impl_cls() -> type[JitattnSolAttnImpl]:
        return JitattnSolAttnImpl
