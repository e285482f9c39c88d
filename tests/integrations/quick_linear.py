"""`nn.Linear.forward`, for CPUs with no bf16 instructions, where torch's product is ten times as slow."""

import torch
import torch.nn.functional as F


def forward(self, x):
    """Torch too sums in fp32, and rounds once."""
    if x.is_cpu and x.dtype == self.weight.dtype == torch.bfloat16:
        bias = None if self.bias is None else self.bias.float()
        return F.linear(x.float(), self.weight.float(), bias).bfloat16()
    return F.linear(x, self.weight, self.bias)
