"""What each head's error and density would be at each threshold, in either order, and the choice of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from jitattn.ops._shared import arguments
from jitattn.ops.sol_attn.calibration import MARGIN, ORDERS, Calibration

_ENDLESS = 1e4  # no score is this many deviations from its mean
TRIED_TAUS = (-_ENDLESS, -8, -4, -3, -2, -1.5, -1, -0.5, *(x / 4 for x in range(13)))
TRIED_TAUS += (3.5, 4, 4.5, 5, 5.5, 6, 7, 8, 10, 12, 16)


def refined(tried: Tensor) -> Tensor:
    """Values at `TRIED_TAUS`, as values at `TAUS`, which divide each step but the first in four."""
    steps = len(TRIED_TAUS) - 2
    finer = torch.nn.functional.interpolate(tried[..., 1:], 4 * steps + 1, mode="linear", align_corners=True)
    return torch.cat([tried[..., :1], finer], 2)


TAUS = tuple(refined(torch.tensor([[TRIED_TAUS]], dtype=torch.float64, device="cpu")).flatten().tolist())
_CONTENT_HANDICAP = 1.02  # on its squared error: content order takes time, so raster order wins a tie
_BISECTIONS = 16
_LAST_MOVES = 32


@dataclass(frozen=True, eq=False)
class Curves:
    """Of one layer. The tensors are on the CPU, with axes for the query heads, `ORDERS` and `TAUS`."""

    squared_error: Tensor
    density: Tensor
    kv_heads: int

    @staticmethod
    def mean(calls: Sequence[Curves]) -> Curves:
        """Of several calls of one layer, such as its steps."""
        if len({(len(x.density), x.kv_heads) for x in calls}) != 1:
            raise ValueError("calls must hold one or more curves, all with the same heads")
        errors, densities = torch.stack([torch.stack([x.squared_error, x.density]) for x in calls]).mean(0)
        return Curves(errors, densities, calls[0].kv_heads)

    @staticmethod
    def join(shares: Sequence[Curves]) -> Curves:
        """Of a layer whose heads were measured in shares, as under Ulysses."""
        errors, densities = torch.cat([torch.stack([x.squared_error, x.density]) for x in shares], 1)
        return Curves(errors, densities, sum(x.kv_heads for x in shares))

    def predict(self, choice: Calibration | float) -> tuple[float, float]:
        """The error and the density under a calibration, or under one threshold in raster order."""
        heads = len(self.density)
        if not isinstance(choice, Calibration):
            choice = Calibration([choice] * heads, ["raster"] * self.kv_heads)
        choice.check_heads(heads, self.kv_heads)
        orders = _integers([ORDERS.index(x) for x in choice.order]).repeat_interleave(heads // self.kv_heads)
        grid, tau = self.density.new_tensor(TAUS), self.density.new_tensor(choice.tau)
        below = (torch.bucketize(tau, grid, right=True) - 1).clamp(0, len(TAUS) - 2)
        weight = ((tau - grid[below]) / grid.diff()[below]).clamp(0, 1)
        each = _integers(range(heads))
        squared, density = (
            x[each, orders, below].lerp(x[each, orders, below + 1], weight).mean().item()
            for x in (self.squared_error, self.density)
        )
        return squared**0.5, density


def _integers(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, device="cpu")


def check_budget(error: float | None, density: float | None, *, margin: float = MARGIN) -> float:
    """The one of the two that is given."""
    if not 0 <= (margin := arguments.real("margin", margin)) < 1:
        raise ValueError(f"margin must be at least 0 and below 1, got {margin}")
    if (error is None) == (density is None):
        raise TypeError("give either error or density")
    if error is not None:
        if not 0 <= (error := arguments.real("error", error)) < torch.inf:
            raise ValueError(f"error must be finite, and 0 or more, got {error}")
        return error
    if not 0 < (density := arguments.real("density", density)) <= 1:
        raise ValueError(f"density must be above 0 and at most 1, got {density}")
    return density


def choose(
    layers: Sequence[Curves],
    *,
    error: float | None = None,
    density: float | None = None,
    margin: float = MARGIN,
) -> list[Calibration]:
    """A calibration for each layer: the least density within `error`, or the least error within `density`.

    The budget is for all their heads together, as a root mean square of errors or a mean of densities.
    `margin` is the share of `error` that is kept back for other inputs.
    """
    budget = check_budget(error, density, margin=margin)
    if not layers:
        raise ValueError("layers must hold the curves of at least one layer")
    whole = Curves.join(layers)
    sizes = _integers([len(x.density) // x.kv_heads for x in layers for _ in range(x.kv_heads)])
    group = torch.repeat_interleave(sizes)
    errors, densities = whole.squared_error.double(), whole.density.double()
    errors = errors * errors.new_tensor([[1], [_CONTENT_HANDICAP]])
    if error is not None:
        orders, taus = _cheapest(densities, errors, (budget * (1 - float(margin))) ** 2, group)
    elif budget >= (least := densities[..., -1].amax(1).mean().item()):
        orders, taus = _cheapest(errors, densities, budget, group)
    else:
        raise ValueError(
            f"density must be at least {least + 5e-5:.4f} at this length, since a block's neighbours and "
            f"the sinks are always exact; got {budget}"
        )
    tau_of, order_of = (
        taus.split([len(x.density) for x in layers]),
        orders.split([x.kv_heads for x in layers]),
    )
    return [
        Calibration([TAUS[i] for i in tau.tolist()], [ORDERS[i] for i in order.tolist()])
        for tau, order in zip(tau_of, order_of, strict=True)
    ]


def _cheapest(cost: Tensor, spent: Tensor, budget: float, group: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's order and each head's threshold, by index, where the mean of `spent` is within budget."""
    each, groups = _integers(range(len(group))), int(group[-1]) + 1
    total = budget * len(group)

    def at_price(exponent: float) -> tuple[Tensor, Tensor]:
        priced = cost + 2**exponent * spent
        sums, taus = priced.amin(2), priced.argmin(2)  # `min` would wake every thread for these few numbers
        orders = sums.new_zeros(groups, len(ORDERS)).index_add_(0, group, sums).argmin(1)
        return orders, taus[each, orders[group]]

    low, high = -30.0, 100.0
    for _ in range(_BISECTIONS):
        orders, taus = at_price(middle := (low + high) / 2)
        low, high = (low, middle) if spent[each, orders[group], taus].sum() <= total else (middle, high)
    orders, taus = at_price(high)

    # One price for all leaves some of the budget over, which matters where heads are few.
    cost, spent = cost[each, orders[group]], spent[each, orders[group]]
    for _ in range(_LAST_MOVES):
        extra = spent - spent[each, taus, None]
        gain = (cost[each, taus, None] - cost).where(extra <= total - spent[each, taus].sum(), 0)
        if gain.max() <= 0:
            break
        head, tau = divmod(int(gain.argmax()), len(TAUS))
        taus[head] = tau
    return orders, taus
