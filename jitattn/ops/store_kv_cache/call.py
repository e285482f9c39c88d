"""The arguments of one call of `store_kv_cache`."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from jitattn.ops._shared.fields import Passed, Rows, WrittenRows


class Call(NamedTuple):
    k: Rows
    v: Rows
    k_cache: WrittenRows | None
    v_cache: WrittenRows | None
    slot_mapping: Tensor
    k_scale: Passed | None = None
    v_scale: Passed | None = None
    k_scales: Tensor | None = None  # a scale that is a tensor
    v_scales: Tensor | None = None
    spared: Rows | None = None  # a traced call writes one cache: the other is None, and is given here

    def caches(self) -> tuple[Tensor, Tensor]:
        """K's and V's, whether they are written or not."""
        k_cache, v_cache = (self.spared if x is None else x for x in (self.k_cache, self.v_cache))
        return k_cache, v_cache  # type: ignore[return-value]


def stand_in(spared: Tensor, written: Tensor) -> Tensor:
    """The kernels write two caches. The spared one's writes repeat the other's, or go to one scratch page."""
    if spared.dim() == written.dim():  # the unified layout
        return written
    return spared.new_empty(spared.shape[1:]).expand(spared.shape)
