"""Image tokens that see each other: vLLM's ranges as `spans`, and the CUDA graphs that need none."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges

CLAMP = "mm_prefix_clamp_sliding_window"  # of a layer or a config: the window holds inside an image too


def spans_of(step: Any) -> Tensor | None:
    """[2, T, 2]: for layers without `CLAMP`, and with it. None if no query is in an image."""
    if not step.mm_req_doc_ranges:
        return None
    spans = np.empty((2, step.num_actual_tokens, 2), dtype=np.int32)
    filled = fill_mm_prefix_query_ranges(
        spans[0], step.mm_req_doc_ranges, step.query_start_loc_cpu, step.seq_lens_cpu_upper_bound
    )
    if not filled:
        return None
    spans[0, filled:] = spans[1, :, 0] = -1
    spans[1, :, 1] = spans[0, :, 1]
    return async_tensor_h2d(spans, step.seq_lens.device)


def graph_support(config: Any) -> AttentionCGSupport:
    """A graph has no spans, so it may replay only the steps that they would not change.

    A decode step has at most one token of each prompt, which no key of its image follows. That leaves keys
    before the window, and vLLM drops images longer than the model's window unless the model clamps them.
    """
    model, layers = config.model_config, config.compilation_config.static_forward_context.values()
    clamps = any(getattr(x, CLAMP, False) for x in (model.hf_text_config, *layers))
    longest = (not clamps and model.get_sliding_window()) or model.max_model_len
    for x in layers:
        widens = getattr(x, "use_mm_prefix", False) and not getattr(x, CLAMP, False)
        if widens and (getattr(x, "sliding_window", None) or longest) < longest:
            return AttentionCGSupport.NEVER
    return AttentionCGSupport.UNIFORM_BATCH
