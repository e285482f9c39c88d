"""The fields of paged and varlen attention. Both take their configs and variants from candidates.py."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

from jitattn.core.errors import brief
from jitattn.core.fields import ALL, Choice, Scalar, Size, band
from jitattn.core.keys import KernelKey
from jitattn.ops._shared.arguments import HALVES
from jitattn.ops.combine.config import MAX_SPLITS
from jitattn.ops.paged_attention.candidates import Config, candidates, own_widths, variants, width_of
from jitattn.runtime.operator import Operator

HEAD_DIMS = (*range(8, 257, 8), 512)
HEAD_DIMS_IN_WORDS = "a multiple of 8 up to 256, or 512"
USUAL_HEAD_DIMS = (64, 128, 256)
MLA_DIMS = (192, 128)  # of keys and of values: the one pair that may differ
_BATCH_EDGES = (9,)
_TOKEN_EDGES = (257, 2049)


class _HeadDim(Choice):
    """A shapes file builds the unusual ones only if it names them."""

    def __init__(self) -> None:
        super().__init__(*HEAD_DIMS, default=ALL)

    def check(self, name: str, value: Any) -> Scalar:
        if value not in HEAD_DIMS:
            raise ValueError(f"{name} cannot be {brief(value)}; it must be {HEAD_DIMS_IN_WORDS}")
        return super().check(name, value)

    def omitted(self) -> list[Any]:
        return list(USUAL_HEAD_DIMS)


class _SoftCap(Choice):
    """Whether scores are capped. The cap itself, as in `softcap: 50.0`, says so too."""

    def __init__(self) -> None:
        super().__init__(False, True)

    def check(self, name: str, value: Any) -> Scalar:
        with suppress(TypeError, ValueError):
            if 0 <= float(value) < math.inf:
                return float(value) > 0
        raise ValueError(f"{name} cannot be {brief(value)}; it must be true, false or the cap itself")


def _has_narrow_values(key: KernelKey) -> bool:
    return key.fields.get("value_dim", "auto") not in ("auto", key["head_dim"])


def _candidates(key: KernelKey) -> list[Config]:
    if _has_narrow_values(key) and (key["head_dim"], key["value_dim"]) != MLA_DIMS:
        raise ValueError(f"value_dim {key['value_dim']} needs head_dim 192, got {key['head_dim']}")
    return candidates(key)


def shape_class(key: KernelKey) -> str:
    words = [key.dtype, f"head_dim={min(own_widths(key), default=width_of(key['head_dim']))}"]
    if _has_narrow_values(key):
        words.append(f"value_dim={key['value_dim']}")
    if key.fields.get("kv_dtype") == "fp8":
        words.append("kv_dtype=fp8")
    words += filter(key.fields.get, ("softcap", "batch_invariant", "query_masks"))
    return " ".join(
        [*words, band("batch", key.batch, _BATCH_EDGES), band("tokens", key.tokens, _TOKEN_EDGES)]
    )


_SIZES = {"batch": Size(edges=_BATCH_EDGES), "tokens": Size(edges=_TOKEN_EDGES), "heads": Size()}

PAGED_ATTENTION = Operator(
    "paged_attention",
    variants,
    {
        **_SIZES,
        "splits": Size(min=0, max=MAX_SPLITS, auto=True),
        "dtype": Choice(*HALVES),
        "head_dim": _HeadDim(),
        "value_dim": Choice("auto", MLA_DIMS[1]),
        "page_size": Size(),
        "kv_dtype": Choice("auto", "fp8"),
        "softcap": _SoftCap(),
        "batch_invariant": Choice(False, True),
        "query_masks": Choice(False, True),
    },
    configs=_candidates,
    shape_class=shape_class,
)

VARLEN_ATTENTION = Operator(
    "varlen_attention",
    variants,
    {
        **_SIZES,
        "dtype": Choice(*HALVES),
        "head_dim": _HeadDim(),
        "value_dim": Choice("auto", MLA_DIMS[1]),
        "softcap": _SoftCap(),
        "batch_invariant": Choice(False, True),
        "query_masks": Choice(False, True),
    },
    configs=_candidates,
    shape_class=shape_class,
)
