"""One pass of a transformer of Wan 2.1 1.3B's size, with random weights, over 81 frames of 832 x 480.

The weights decide the routes, so a trained model has its own density. Nothing here measures quality.
"""

import copy
import importlib.util
import statistics
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from jitattn.core.errors import JitAttnError
from jitattn.harness import timing
from jitattn.harness.bench.reports import Result

LAYERS = 30
LATENT = (1, 16, 21, 60, 104)  # 32,760 tokens
TEXT = (1, 512, 4096)


def run(quick: bool) -> Iterator[Result]:
    if not importlib.util.find_spec("diffusers"):
        raise JitAttnError("the benchmark wan needs diffusers: pip install 'jitattn[diffusers]'")
    import diffusers

    from jitattn.integrations.diffusers import enable_sol_attn

    torch.manual_seed(0)
    layers = 3 if quick else LAYERS
    with torch.device("cuda"):
        model = diffusers.WanTransformer3DModel(
            num_attention_heads=12, ffn_dim=8960, num_layers=layers
        ).eval()
        latent, text = (torch.randn(shape, dtype=torch.bfloat16) for shape in (LATENT, TEXT))
        timestep = torch.tensor([500.0])
    for name, parameter in model.named_parameters():  # the dtypes that `from_pretrained` gives
        if set(name.split(".")).isdisjoint(model._keep_in_fp32_modules):
            parameter.data = parameter.data.bfloat16()
    switched = copy.deepcopy(model)
    calls = enable_sol_attn(switched, dense_steps=0)

    after, before = (partial(each, latent, timestep, text) for each in (switched, model))
    with torch.no_grad(), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):  # for all that is dense in either
        rounds = timing.take_turns({"switched": after, "dense": before}, 4)
    ours, dense = map(statistics.median, rounds.values())
    figures = {"sparse layers": layers * calls["sparse"] / calls.total()}
    yield Result("wan", f"1.3B step, {layers} layers, T=32760", ours, {"cuDNN dense": dense}, figures)
