"""`Calibration`: a threshold and an order of the tokens for each head. Importing it does not import torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from jitattn.core.errors import brief
from jitattn.ops._shared import lazy

if TYPE_CHECKING:
    import torch
    from torch import Tensor

ORDERS = ("raster", "content")
MARGIN = 0.2
MAX_TAU = 1e30  # which fp32 holds


class Tables(NamedTuple):
    """A calibration as the kernels read it."""

    tau: Tensor  # fp32 [H]
    content: Tensor  # int32 [KV heads], 1 for content order


@dataclass(frozen=True, init=False)
class Calibration:
    """What `calibrate_sol_attn` chooses. It holds no permutation, so it serves any inputs with its heads.

    tau: a threshold for each query head.
    order: "raster" or "content" for each KV head. Raster order leaves the tokens as they come.
    """

    tau: tuple[float, ...]
    order: tuple[str, ...]

    def __init__(self, tau: Sequence[float], order: Sequence[str]) -> None:
        for name, values in (("tau", tau), ("order", order)):
            if not isinstance(values, (list, tuple)):
                raise TypeError(f"{name} must be a list with an item for each head, got {brief(values)}")
        for head, value in enumerate(tau):
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"tau[{head}] must be a number, got {brief(value)}")
            if not -MAX_TAU <= value <= MAX_TAU:
                raise ValueError(f"tau[{head}] must be from {-MAX_TAU} to {MAX_TAU}, got {brief(value)}")
        for head, name in enumerate(order):
            if not isinstance(name, str) or name not in ORDERS:
                raise ValueError(f'order[{head}] must be "raster" or "content", got {brief(name)}')
        if not tau or not order or len(tau) % len(order):
            raise ValueError(
                "tau must have an item for each query head, and order for each KV head, whose number "
                f"divides theirs; got {len(tau)} and {len(order)}"
            )
        object.__setattr__(self, "tau", tuple(map(float, tau)))
        object.__setattr__(self, "order", tuple(order))
        object.__setattr__(self, "_tables", {})

    def __reduce__(self) -> tuple[Any, ...]:
        return Calibration, (self.tau, self.order)

    @property
    def heads(self) -> int:
        return len(self.tau)

    @property
    def kv_heads(self) -> int:
        return len(self.order)

    def to_dict(self) -> dict[str, list[Any]]:
        """Plain data, for JSON."""
        return {"tau": list(self.tau), "order": list(self.order)}

    @classmethod
    def from_dict(cls, data: Any) -> Calibration:
        """From what `to_dict` gives. Anything else raises a ValueError that names the fault."""
        if not isinstance(data, dict) or data.keys() != {"tau", "order"}:
            found = list(data) if isinstance(data, dict) else data
            raise ValueError(f'a calibration must have the keys "tau" and "order", got {brief(found)}')
        try:
            return cls(**data)
        except TypeError as error:
            raise ValueError(str(error)) from None

    def share(self, rank: int, ranks: int) -> Calibration:
        """Of the heads that one rank holds, where each holds an equal run of them, as under Ulysses."""
        if not 0 <= rank < ranks or self.kv_heads % ranks:
            raise ValueError(f"{self.kv_heads} KV heads have no equal share for rank {rank} of {ranks}")
        heads, kv_heads = self.heads // ranks, self.kv_heads // ranks
        return Calibration(self.tau[rank * heads :][:heads], self.order[rank * kv_heads :][:kv_heads])

    def check_heads(self, heads: int, kv_heads: int) -> None:
        if (heads, kv_heads) != (self.heads, self.kv_heads):
            raise ValueError(
                f"calibration is for {self.heads} query heads and {self.kv_heads} KV heads, "
                f"but q has {heads} and k has {kv_heads}"
            )

    def on(self, device: torch.device | str) -> Tables:
        """Its tensors, which the first use on a device copies there.

        Call this ahead of `torch.compile`, and one graph serves every calibration with as many heads.
        Otherwise the values are constants of the graph.
        """
        known: dict[torch.device, Tables] = self._tables  # type: ignore[attr-defined]
        torch = lazy.torch
        if (tables := known.get(device := torch.device(device))) is not None:
            return tables
        if torch.compiler.is_compiling():
            return _tables(self.tau, self.order, device)
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # A copy from the host cannot be captured, and these hold nothing until the graph runs.
            tau, content = _tables(self.tau, self.order, torch.device("cpu"))
            filled = ([x.new_full((), y, device=device) for y in x.tolist()] for x in (tau, content))
            return Tables(*map(torch.stack, filled))
        device = torch.empty(0, device=device).device  # with its index, as a tensor's has
        with torch.inference_mode(False):
            return known.setdefault(device, _kept_tables(self.tau, self.order, device))


def _tables(tau: tuple[float, ...], order: tuple[str, ...], device: torch.device) -> Tables:
    torch = lazy.torch
    return Tables(
        torch.tensor(tau, dtype=torch.float32, device=device),
        torch.tensor([int(x == "content") for x in order], dtype=torch.int32, device=device),
    )


_kept_tables = cache(_tables)  # for good, since a CUDA graph that reads them may outlive its calibration
