"""A calibration under Ulysses, where each rank attends with a run of the heads. The last may be shorter."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch.distributed as dist

from jitattn.ops.sol_attn.calibration import Calibration
from jitattn.ops.sol_attn.curves import Curves


def _mesh(parallel_config: Any) -> Any:
    return getattr(getattr(parallel_config, "context_parallel_config", None), "_ulysses_mesh", None)


def own_heads(calibration: Calibration, parallel_config: Any) -> Calibration:
    mesh = _mesh(parallel_config)
    return calibration if mesh is None else _share(calibration, mesh.get_local_rank(), mesh.size())


@lru_cache(maxsize=1024)
def _share(calibration: Calibration, rank: int, ranks: int) -> Calibration:
    def run_of(values: tuple[Any, ...]) -> tuple[Any, ...]:
        length = -(-len(values) // ranks)
        return values[rank * length :][:length]

    return Calibration(run_of(calibration.tau), run_of(calibration.order))


def all_heads(curves: Curves | None, parallel_config: Any) -> Curves | None:
    """Every rank must call this for each layer, and gets the same answer."""
    if (mesh := _mesh(parallel_config)) is None:
        return curves
    shares: list[Any] = [None] * mesh.size()
    dist.all_gather_object(shares, curves, mesh.get_group())
    return None if None in shares else Curves.join(shares)
