"""SGLang's diffusion runtime: its plugins, its choice of a backend and its layer, over our Sol-Attn."""

import importlib.util
import sys
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import pytest
import support
import torch

if not all(map(importlib.util.find_spec, ("sglang", "addict"))):
    pytest.skip("no sglang[diffusion]", allow_module_level=True)

import tomllib
from sglang.multimodal_gen.runtime import platforms, server_args
from sglang.multimodal_gen.runtime.layers.attention import layer, selector
from sglang.multimodal_gen.runtime.layers.attention.backends import sol_attn as theirs
from sglang.multimodal_gen.runtime.managers.forward_context import set_forward_context
from sglang.multimodal_gen.runtime.platforms import cuda, plugins

from jitattn import sol_attn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONFIG = {"tau": 0.5, "dense_steps": 2, "dense_layers": "0", "sink_tokens": 70}
SAME = {"tau": 0.5, "sink_start": 0, "sink_tokens": 70, "scale": 0.1, "kv_splits": "auto"}


@pytest.fixture
def start(monkeypatch):
    """Start the runtime's plugins as its workers do, on the CUDA platform. It gives a maker of layers."""
    points = tomllib.loads((support.ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    monkeypatch.setattr(
        plugins,
        "entry_points",
        lambda group: [EntryPoint(*each, group) for each in points.get(group, {}).items()],
    )
    choice = "get_attn_backend_cls_str"
    monkeypatch.setattr(cuda.CudaPlatformBase, choice, vars(cuda.CudaPlatformBase)[choice])  # to restore it
    monkeypatch.setattr(platforms, "current_platform", cuda.NonNvmlCudaPlatform(), raising=False)

    def begin(variable="1", **config):
        monkeypatch.setenv("JITATTN_SGLANG_SOL_ATTN", variable)
        plugins._reset_lifecycle_for_tests()
        plugins.HookRegistry.reset()
        selector._cached_get_attn_backend.cache_clear()
        plugins.apply_plugin_hooks()
        arguments = {"attention_backend": "sol_attn", "attention_backend_config": CONFIG | config}
        server_args.set_global_server_args(SimpleNamespace(**arguments, kv_gather_degree=1))

        def attention(index=1, **options):
            prefix = f"blocks.{index}.attn1"
            return layer.LocalAttention(
                2, 128, softmax_scale=0.1, prefix=prefix, compute_dtype=torch.bfloat16, **options
            )

        return attention

    yield begin
    server_args.set_global_server_args(None)


def inputs(*shape):
    torch.manual_seed(0)
    return torch.randn(3, *shape, 2, 128, dtype=torch.bfloat16, device=DEVICE)


@pytest.mark.parametrize(("variable", "ours"), [("", False), ("0", False), ("1", True)])
def test_nvidias_package_is_never_hidden_and_serves_those_who_do_not_ask(start, monkeypatch, variable, ours):
    nvidias = SimpleNamespace(sol_attn=None)
    monkeypatch.setitem(sys.modules, "sol_attn", nvidias)
    backend = start(variable)().attn_impl
    assert isinstance(backend, theirs.SolAttnImpl) and (type(backend) is not theirs.SolAttnImpl) == ours
    assert sys.modules["sol_attn"] is nvidias


@pytest.mark.parametrize("precision", ["16bit", "int8"])
def test_a_layer_runs_each_sample_on_our_kernels_with_sglangs_settings(start, precision):
    q, k, v = inputs(2, 600)
    with set_forward_context(2, None):
        out = start(precision=precision)()(q, k, v)
    assert torch.equal(out, sol_attn(q, k, v, precision=precision, **SAME))


def test_each_sequence_of_a_pack_attends_only_to_itself(start):
    q, k, v = inputs(640)
    bounds = torch.tensor([0, 600, 600, 630], dtype=torch.int32, device=DEVICE)
    with set_forward_context(2, None):
        out = start()().attn_impl.forward_varlen(q, k, v, cu_seqlens=bounds, max_seqlen=600)
    assert torch.equal(out[:600], sol_attn(*(x[None, :600] for x in (q, k, v)), **SAME)[0])
    short = sol_attn(*(x[None, 600:630] for x in (q, k, v)), **SAME | {"sink_tokens": 30})
    assert torch.equal(out[600:630], short[0]) and out.shape == q.shape and not out[630:].any()


@pytest.mark.parametrize(("step", "index", "causal"), [(1, 1, False), (2, 0, False), (2, 1, True)])
def test_dense_steps_dense_layers_and_causal_layers_stay_sglangs(start, monkeypatch, step, index, causal):
    monkeypatch.setattr(theirs, "flash_attn_varlen_func", lambda q, k, v, **options: v)
    q, k, v = inputs(1, 200)
    with set_forward_context(step, None):
        assert torch.equal(start()(index, causal=causal)(q, k, v), v)


def test_other_backends_are_left_alone_and_a_bad_precision_is_named(start):
    with pytest.raises(ValueError, match=r"^precision must"):
        start(precision="fp8")()
    sdpa = platforms.AttentionBackendEnum.TORCH_SDPA
    assert selector.get_attn_backend(128, torch.bfloat16, selected_attention_backend=sdpa).get_enum() == sdpa
