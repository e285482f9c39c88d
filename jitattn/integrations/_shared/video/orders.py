"""Content orders that are kept from one denoising step for the next few."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from jitattn.ops.sol_attn.calibration import Calibration
from jitattn.ops.sol_attn_order.api import sol_attn_order

_PASSES = 4  # of a step that keep their orders, so that a loop at one timestep cannot fill the memory


class _Kept(NamedTuple):
    step: int
    fits: Hashable
    order: Tensor


class KeptOrders:
    """The passes of a step, such as guidance's two, attend to different keys. So each has its own orders."""

    def __init__(self, steps: int, lasting: Callable[[], AbstractContextManager[Any]] = nullcontext) -> None:
        """`lasting` is the context in which to allocate what outlives a pass."""
        self.steps, self.lasting = steps, lasting
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptOrders, (self.steps, self.lasting)

    def clear(self) -> None:
        """For a new video."""
        self.kept: dict[Hashable, _Kept] = {}
        self.noise: float | None = None
        self.step = self.turn = 0

    def begin_pass(self, noise: float, prompts: Hashable = None) -> PassOrders:
        if noise == self.noise:
            self.turn += 1
        else:
            self.noise, self.step, self.turn = noise, self.step + 1, 0
            self.kept = {key: x for key, x in self.kept.items() if self.step - x.step < self.steps}
        return PassOrders(self, prompts)


class PassOrders:
    def __init__(self, store: KeptOrders, prompts: Hashable) -> None:
        self.store, self.turn, self.prompts = store, store.turn, prompts
        self.calls: Counter[Hashable] = Counter()  # a layer may make one for each sample

    def of(
        self, layer: Hashable, calibration: Calibration, q: Tensor, k: Tensor, sink: dict[str, int]
    ) -> Tensor | None:
        """None leaves it to `sol_attn`, which orders afresh."""
        store = self.store
        if store.steps == 1 or self.turn >= _PASSES or "content" not in calibration.order:
            return None
        self.calls[layer] += 1
        key = (self.turn, layer, self.calls[layer])
        fits = (self.prompts, q.shape, k.shape, q.device, *sink.values())
        if (kept := store.kept.get(key)) is None or kept.fits != fits:
            with store.lasting():
                order = sol_attn_order(q, k, calibration=calibration, **sink)
            kept = store.kept[key] = _Kept(store.step, fits, order)
        return kept.order
