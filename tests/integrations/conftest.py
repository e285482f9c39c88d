import os

import pytest
import torch
from quick_linear import forward

# The engines' Triton kernels need this before Triton's first import, which transformers may bring about.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def _quick_video_models(request, monkeypatch):
    if request.path.name.startswith("test_diffusers"):
        monkeypatch.setattr(torch.nn.Linear, "forward", forward)
