"""The masks of a step's queries, for images and for trees of drafts."""

from __future__ import annotations

import logging
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def image_spans(batch: Any) -> Tensor | None:
    """`spans` of a prefill, or None if it has no image token. A window holds inside an image too."""
    spans, row = None, 0
    requests = zip(
        batch.mm_inputs or (), batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=False
    )
    for inputs, cached, new in requests:
        images = [x for item in (inputs.mm_items if inputs else ()) if item.is_image() for x in item.offsets]
        for first, last in images:
            start, stop = max(first, cached), min(last + 1, cached + new)
            if start < stop:
                if spans is None:
                    spans = torch.full((sum(batch.extend_seq_lens_cpu), 2), -1, dtype=torch.int32)
                spans[row + start - cached : row + stop - cached, 1] = stop - 1
                if stop <= last:
                    _warn_of_a_cut()
        row += new
    return None if spans is None else spans.to(batch.seq_lens.device, non_blocking=True)


@cache
def _warn_of_a_cut() -> None:
    logging.getLogger("jitattn").warning(
        "SGLang ended a chunk inside an image, whose first part cannot see the rest. "
        "--chunked-prefill-size -1 keeps images whole"
    )


def tree_bits(visible: Tensor, requests: int, drafts: int) -> Tensor:
    """`tree_mask`, from SGLang's flat [requests, drafts, drafts] of the drafts that each one sees."""
    rows = visible[: requests * drafts**2].view(-1, drafts)
    return (rows.long() << torch.arange(drafts, device=rows.device)).sum(1)


def for_rows(mask: Tensor | None, rows: int) -> Tensor | None:
    """SGLang may pad the queries after it has planned a step. A padding row's mask changes nothing."""
    if mask is None or len(mask) == rows:
        return mask
    return F.pad(mask, (0, 0) * (mask.dim() - 1) + (0, rows - len(mask)), value=-1)
