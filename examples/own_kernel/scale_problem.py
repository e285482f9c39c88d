"""What `jitattn tune` checks and times. Nothing else imports this file."""

import torch
from scale_op import scale_


def make(key, device):
    x = torch.randn(
        key.tokens, device=device, dtype={"fp32": torch.float32, "bf16": torch.bfloat16}[key.dtype]
    )
    return (lambda: scale_(x.clone(), 3.0)), 3 * x
