"""Content order in PyTorch."""

from itertools import product

import torch
from torch import Tensor

from jitattn.ops.sol_attn_order.call import Call
from jitattn.ops.sol_attn_order.config import BLOCK

_POWER_STEPS = 4


def serve(call: Call) -> tuple[Tensor]:
    batch, tokens, heads, _ = call.k.shape
    order = torch.arange(tokens, device=call.k.device).repeat(batch, heads, 1)
    with torch.autocast(call.k.device.type, enabled=False):
        for b, h, (start, stop) in product(range(batch), range(heads), call.spans()):
            keys = call.k[b, :, h].float().nan_to_num(0, 0, 0)
            _halve(keys, order[b, h], start, stop)
    if call.content is not None:
        order = order.where(call.content[:, None] != 0, torch.arange(tokens, device=order.device))
    return (order,)


def _halve(keys: Tensor, order: Tensor, start: int, stop: int) -> None:
    first, last = start // BLOCK, -(-stop // BLOCK)
    if last - first < 2:
        return
    x = keys[order[start:stop]]
    x = x - x.mean(0)
    axis = x[0]
    for _ in range(_POWER_STEPS):
        axis = torch.nn.functional.normalize(x @ axis @ x, dim=0)
    order[start:stop] = order[start:stop][(x @ axis).argsort(stable=True)]
    middle = (first + last) // 2 * BLOCK
    _halve(keys, order, start, middle)
    _halve(keys, order, middle, stop)
