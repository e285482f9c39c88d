import pytest
import torch
from quick_linear import forward


@pytest.fixture(autouse=True)
def _quick_video_models(request, monkeypatch):
    if request.path.name.startswith("test_diffusers"):
        monkeypatch.setattr(torch.nn.Linear, "forward", forward)
