"""vLLM's own selector, layers, metadata builders and engine, over jitattn."""

# ruff: noqa: F401, F811
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import engine_support as engines
import image_models
import pytest
import torch
import vllm_host
from engine_models import KINDS
from engine_support import DEVICE, HEADS, LONGEST, SCALE, Traffic, models, started
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import (
    Attention,
    ChunkedLocalAttention,
    CrossAttention,
    EncoderOnlyAttention,
    MLAAttention,
    MMEncoderAttention,
)
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.models.mimo_v2 import MiMoV2Attention
from vllm.platforms import cuda
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionCGSupport, AttentionImpl, CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import get_attn_backend
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import WorkerBase

import jitattn
from jitattn.core.errors import JitAttnError
from jitattn.integrations.vllm import choice, common, release

NAME = "model.layers.0.attn"


@contextmanager
def configured(model, folder, rank, **changes):
    """Resolve vLLM's arguments, and make layers under them as its model runner does."""
    changes = {"attention_backend": "JITATTN", "block_size": 64} | changes
    config = EngineArgs(model, **vllm_host.OPTIONS | changes).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        WorkerBase(config, rank, rank, "")
        gpu_worker.init_worker_distributed_environment(config, rank, f"file://{folder}/s", rank, "gloo")
        yield config


@pytest.fixture
def configure(models, tmp_path):
    def enter(kind, **changes):
        return stack.enter_context(
            configured(models(kind) if kind in KINDS else kind, tmp_path, 0, **changes)
        )

    with ExitStack() as stack:
        yield enter
    destroy_model_parallel()
    destroy_distributed_environment()


class Runner:
    """One layer with its cache, its builder and its traffic."""

    def __init__(self, config, kind=Attention, **options):
        self.config, self.tolerance, dtype = config, 0.02, config.model_config.dtype
        self.ranks = config.parallel_config.decode_context_parallel_size
        options |= {"cache_config": config.cache_config, "prefix": NAME}
        if config.model_config.use_mla:
            expand = ColumnParallelLinear(512, self.ranks * HEADS * 256, bias=False).to(DEVICE)
            self.oracle = partial(engines.latent_oracle, weight=expand.weight.data.normal_(std=512**-0.5))
            layer = MLAAttention(HEADS, SCALE, 128, 64, 128, None, 512, expand, **options)
            layer.process_weights_after_loading()
            assert not layer.prefill_backend or layer.prefill_backend.get_name() == "JITATTN"
            shapes = (HEADS, 192), (576,)
        elif kind is MiMoV2Attention:
            layer = kind(128, HEADS, 2, 192, 128, **options | {"prefix": NAME.removesuffix(".attn")}).attn
            layer.impl.sinks = layer.impl.sinks.to(DEVICE)
            layer.impl.scale, shapes = SCALE, ((HEADS, 192), (2, 192), (2, 128))
        else:
            layer, shapes = kind(HEADS, 64, SCALE, num_kv_heads=2, **options), ((HEADS, 64), (2, 64), (2, 64))
        self.layer, cached = layer.to(DEVICE), layer.get_kv_cache_config(config)
        spec = (
            cached.spec if cached else AttentionSpec(block_size=64, num_kv_heads=2, head_size=64, dtype=dtype)
        )
        # Two layers' pages alternate, and all that was never written is NaN.
        size = (4 * LONGEST // spec.block_size + 1, 2, spec.block_size, spec.num_kv_heads)
        cache = torch.full((*size, spec.state_content_size_bytes), 255, dtype=torch.uint8, device=DEVICE)
        if cached:
            layer.bind_kv_cache(cache.view(spec.dtype)[:, 1].transpose(1, 2))
        self.builder = layer.get_attn_backend().get_builder_cls()(spec, [NAME], config, torch.device(DEVICE))
        self.traffic = Traffic(spec.block_size * self.ranks, *shapes, dtype=dtype)

    def load(self, step, padded=None):
        """The step's metadata, padded to `(requests, tokens, longest query)` as for a graph."""
        requests, tokens, longest = padded or (len(step), sum(step.values()), max(step.values()))
        traffic, hold = self.traffic, self.traffic.hold
        self.inputs = traffic.advance(step, tokens)
        starts = torch.tensor([0, *step.values(), *[0] * (requests - len(step))]).cumsum(0).int()
        lengths = hold("lengths", torch.tensor(traffic.lengths).int()[list(step)], requests)
        self.slots = {NAME: (slots := hold("slots", traffic.packed(traffic.slots), tokens, -1))}
        if traffic.chosen is not None:
            self.layer.impl.topk_indices_buffer.fill_(-1)[: starts[-1]] = traffic.chosen_now()
            self.slots = {}
        fields = (hold("starts", starts, requests + 1), starts, lengths, requests, tokens, longest, LONGEST)
        table = hold("table", traffic.table[list(step)], requests)
        return CommonAttentionMetadata(*fields, table, slots, seq_lens_cpu_upper_bound=lengths.cpu())

    def forward(self, metadata):
        with set_forward_context({NAME: metadata}, self.config, slot_mapping=self.slots):
            if isinstance(self.layer, Attention):
                return self.layer(*(x if x is None else x.flatten(1) for x in self.inputs))
            q, latents = self.inputs
            return self.layer(q, latents[:, :512], latents[:, None, 512:], (len(q), HEADS * 128))

    def serve(self):
        for step in engines.STEPS:
            self.traffic.check(
                self.forward(self.builder.build(0, self.load(step))), self.oracle, self.tolerance
            )
        for n in (1, 3):
            self.replay((4, 4 * n, n), [dict.fromkeys(requests, n) for requests in engines.REPLAYED])

    def replay(self, padded, steps):
        """Capture with the first step. The others' own metadata is built and dropped."""
        for step in steps:
            metadata = self.builder.build_for_cudagraph_capture(self.load(step, padded))
            if step is steps[0]:
                graph = engines.replayable(partial(self.forward, metadata))
            self.traffic.check(graph(), self.oracle, self.tolerance)


@pytest.mark.parametrize(
    ("kind", "dtype", "cache", "block_size", "window"),
    [("llama", "float16", "auto", 1, None), ("gemma2", "bfloat16", "fp8", 32, 100)],
)
def test_paged(started, configure, models, kind, dtype, cache, block_size, window):
    config = configure(kind, dtype=dtype, kv_cache_dtype=cache, block_size=block_size)
    cap, sinks, scales = 2.0 * (kind == "gemma2"), 2 + torch.randn(HEADS), None
    runner = Runner(config, logits_soft_cap=cap, per_layer_sliding_window=window, sinks=sinks.to(DEVICE))
    started(models(kind), dtype=dtype, kv_dtype=cache)
    if cache == "fp8":
        scales = torch.tensor([[[0.02], [0.05]], [[0.5], [0.01]]], dtype=torch.float32)
        runner.layer._k_scale, runner.layer._v_scale = scales[..., 0].to(DEVICE)
    runner.oracle = partial(engines.heads_oracle, window=window, softcap=cap, sinks=sinks, scales=scales)
    runner.serve()
    runner.replay((4, 48, 48), [dict.fromkeys(range(4), 12), {1: 1, 3: 45}, {2: 2}])
    out = runner.forward(runner.builder.build(0, runner.load({3: 130, 2: 4}).replace(causal=False)))
    runner.traffic.check(out, partial(runner.oracle, causal=False))


IMAGES = {0: [(3, 22), (23, 40), (160, 172)], 1: [], 2: [(0, 23), (140, 149)], 3: [(9, 20)]}


@pytest.mark.parametrize(
    ("cache", "window", "clamp", "masked"),
    [
        ("auto", None, False, True),
        ("fp8", 24, False, True),
        ("auto", 8, False, True),
        ("auto", 8, True, True),
        ("auto", None, False, False),
    ],
)
def test_image_tokens(started, configure, models, monkeypatch, cache, window, clamp, masked):
    config = configure("gemma3", kv_cache_dtype=cache, skip_tokenizer_init=False)
    config.cache_config.sliding_window = None
    options = {"mm_prefix_clamp_sliding_window": clamp, "use_mm_prefix": masked}
    runner = Runner(config, per_layer_sliding_window=window, **options)
    started(models("gemma3" if masked else "llama"), kv_dtype=cache)
    attend, given = jitattn.paged_attention, []
    monkeypatch.setattr(
        jitattn, "paged_attention", lambda *x, **y: given.append("spans" in y) or attend(*x, **y)
    )

    def oracle(distance, q, k, v):
        keys, queries = torch.arange(len(k)), distance[:, :1]
        visible = (distance >= 0) & (distance < (window or LONGEST))
        for first, last in next(images) if masked else ():
            inside = (first <= queries) & (queries <= last) & (first <= keys) & (keys <= last)
            visible |= inside & (distance < window) if clamp else inside
        k, v = (engines.rounded(x, 1) if cache == "fp8" else x for x in (k, v))
        return engines.heads_oracle(visible.long() - 1, q, k, v)

    # Prompts, the rest of an image after a cached start, a mixed batch, and then text, decodes and drafts.
    steps = [{1: 9, 0: 165}, {0: 20, 2: 150}, {2: 1, 3: 30, 0: 1}, {3: 50, 1: 7}, {0: 1, 2: 1}, {3: 3, 0: 3}]
    for step in steps:
        ranges = dict(enumerate(IMAGES[r] for r in step))
        common = runner.load(step, (4, sum(step.values()) + 5, 165)).replace(mm_req_doc_ranges=ranges)
        images = iter(ranges.values())
        runner.traffic.check(runner.forward(runner.builder.build(0, common)), oracle)
    assert given == [masked] * 3 + [False] * 3
    # The model's window, 24, bounds an image. A narrower one would hide keys from a replayed query.
    support = runner.builder.get_cudagraph_support(config, runner.builder.kv_cache_spec)
    assert support == AttentionCGSupport["NEVER" if window == 8 and not clamp else "UNIFORM_BATCH"]


@pytest.mark.parametrize(("cache", "window"), [("auto", 100), ("fp8", -1)])
def test_narrow_values(started, configure, models, cache, window):
    config = configure("llama", kv_cache_dtype=cache)
    runner = Runner(config, MiMoV2Attention, sliding_window_size=window, add_swa_attention_sink_bias=True)
    assert runner.layer.get_attn_backend().get_name() == "JITATTN"
    started(models("mimo_v2_flash"), kv_dtype=cache)
    sinks, scales = runner.layer.impl.sinks.normal_(2).cpu(), (1, 1) if cache == "fp8" else None
    runner.oracle = partial(engines.heads_oracle, window=max(window, 0), sinks=sinks, scales=scales)
    runner.serve()


def test_narrow_values_that_we_do_not_serve_are_declined(configure):
    config = configure("llama")
    assert choice.Choice.supports_head_size_v(192, 128) and not choice.Choice.supports_head_size_v(128, 64)
    config.cache_config.cache_dtype = "fp8_e5m2"
    assert not choice.Choice.supports_head_size_v(192, 128)


@pytest.mark.parametrize(("dtype", "cache", "block_size"), [("float16", "auto", 16), ("bfloat16", "fp8", 64)])
def test_dense_mla(started, configure, models, dtype, cache, block_size):
    runner = Runner(configure("deepseek_v3", dtype=dtype, kv_cache_dtype=cache, block_size=block_size))
    started(models("deepseek_v3"), dtype=dtype, kv_dtype=cache)
    runner.builder.chunked_prefill_workspace_size = 128  # so that a context takes several chunks
    if cache == "fp8":
        runner.layer._k_scale.fill_(0.25), runner.layer._q_scale.fill_(0.0625)
        runner.traffic.inputs[1].copy_(engines.rounded(runner.traffic.inputs[1], 0.25))
        runner.tolerance = 0.1  # the layer rounds the queries
    runner.serve()


def sparse_runner(config, kv_format=None):
    """The indexer and the cache's writer are compiled parts of vLLM, so their results are inputs here."""
    chosen = torch.zeros(LONGEST, engines.TOPK, dtype=torch.int32, device=DEVICE)
    runner = Runner(config, use_sparse=True, topk_indices_buffer=chosen)
    runner.layer.impl.index_group.side_stream = torch.cuda.Stream()  # vLLM's CPU worker has replaced these
    torch.manual_seed(0)  # as on every other rank
    runner.traffic = traffic = Traffic(64 * runner.ranks, (HEADS, 192), (576,))
    own = traffic.sparse_rows(kv_format)[config.parallel_config.rank :: runner.ranks]
    runner.layer.kv_cache[traffic.table.flatten()] = own.unflatten(0, (-1, 64))
    return runner


@pytest.mark.parametrize(
    ("cache", "kv_format", "kv_dtype"),
    [
        ("auto", None, "auto"),
        ("fp8_ds_mla", "V32", "fp8"),
        ("fp8_e4m3", "V32", "fp8"),
        ("nvfp4_ds_mla", "NVFP4", "nvfp4"),
    ],
)
def test_sparse_mla(started, configure, models, monkeypatch, cache, kv_format, kv_dtype):
    monkeypatch.setattr(choice, "_NVFP4_CARDS", range(8, 13))
    runner = sparse_runner(configure("deepseek_v32", kv_cache_dtype=cache), kv_format)
    started(models("deepseek_v32"), kv_dtype=kv_dtype)
    runner.serve()


def serve_a_sparse_share(model, folder, rank):
    sizes = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    with torch.inference_mode(), configured(model, folder, rank, **sizes) as config:
        runner = sparse_runner(config)
        runner.traffic.inputs[0] *= (-1) ** rank  # its own heads' queries
        runner.traffic.check(runner.forward(runner.builder.build(0, runner.load({3: 1}))), runner.oracle)
        runner.serve()
    print("RESULT", f'"{runner.layer.get_attn_backend().get_name()}"')


@pytest.mark.skipif(DEVICE != "cpu", reason="it would need two GPUs")
def test_sparse_mla_with_decode_context_parallelism(models, tmp_path):
    """Two processes talk over gloo. In the first step, one of them has no key."""
    model = models("deepseek_v32", num_attention_heads=2 * HEADS)
    code = f"import test_vllm; test_vllm.serve_a_sparse_share({model!r}, {str(tmp_path)!r}, %d)"
    with ThreadPoolExecutor() as pool:
        assert (
            list(pool.map(lambda rank: engines.python("-c", code % rank), (0, 1)))
            == ["JITATTN_MLA_SPARSE"] * 2
        )


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3", "deepseek_v32"])
def test_batch_invariance(started, configure, models, monkeypatch, kind):
    config = configure(kind)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    runner = sparse_runner(config) if kind == "deepseek_v32" else Runner(config)
    started(models(kind), batch_invariant=True)
    runner.oracle = getattr(runner, "oracle", engines.heads_oracle)
    runner.serve()
    engines.check_invariance(
        runner.traffic, lambda step: runner.forward(runner.builder.build(0, runner.load(step)))
    )


def test_towers(started, configure, models, monkeypatch):
    """Images of one size, a pooling head, and packed images with padding after them."""
    config = configure("gemma3", mm_encoder_attn_backend="JITATTN", skip_tokenizer_init=False)
    config.cache_config.sliding_window = None
    layer, _ = MMEncoderAttention(HEADS, 72, SCALE), Runner(config)
    started(models("gemma3"), towers=True)
    q, k, v = torch.randn(3, 2, 150, HEADS, 72, dtype=torch.bfloat16, device=DEVICE)

    def check(out, *qkv):
        expected = engines.heads_oracle(torch.zeros(len(out), len(qkv[1])), *(x.cpu() for x in qkv))
        assert (out.cpu().view_as(expected) - expected).norm() < 0.01 * expected.norm()

    for n in (150, 1):
        check(layer(q[:, :n].flatten(2), k.flatten(2), v.flatten(2))[1], q[1, :n], k[1], v[1])
    starts = torch.tensor([0, 9, 140], dtype=torch.int32, device=DEVICE)
    longest = torch.tensor(layer.compute_max_seqlen(layer.attn_backend, starts.cpu().numpy()))
    out = layer(q[:1], k[:1], v[:1], starts, longest)
    for rows in (slice(9), slice(9, 140)):
        check(*(x[0, rows] for x in (out, q, k, v)))
    assert not out[0, 140:].any()
    monkeypatch.setattr(common.LOG, "warning_once", lambda *line: lines.append(line))
    lines = []
    assert not isinstance(MMEncoderAttention(HEADS, 20)._forward_method, partial) and len(lines) == 1


def deepseek_v41(v4, folder):
    """Its config, which transformers lacks."""
    text = json.loads(Path(v4, "config.json").read_text()) | {"model_type": "deepseek_v41_text"}
    text |= {
        "compress_ratios": [0] * 3,
        "layer_types": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    }
    fields = {"model_type": "deepseek_v41", "architectures": ["DeepseekV41ForCausalLM"], "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(fields | {"text_config": text}))
    return str(folder)


@pytest.mark.parametrize(("kind", "kv_format"), [("deepseek_v4", "V4"), ("deepseek_v41", "V41")])
def test_deepseek_v4(started, configure, models, tmp_path, kind, kv_format):
    """Its layers need vLLM's compiled kernels, so this gives one the metadata of a decode step."""
    folder = models("deepseek_v4") if kind == "deepseek_v4" else deepseek_v41(models("deepseek_v4"), tmp_path)
    config = configure(folder, block_size=256)
    config.kernel_config.enable_jit_warmup = False
    model = import_module(f"vllm.models.{kind}.nvidia.model")
    layer = model._select_dsv4_attn_cls(config)(config, NAME).to(DEVICE)
    started(folder)
    codes = jitattn.mla.quantize_k_cache(torch.randn(3, 64, 1, 512), kv_format, use_legacy=False)
    keys, sinks = (
        jitattn.mla.dequantize_k_cache(codes, kv_format, use_legacy=False).flatten(0, 1),
        layer.attn_sink.normal_(2).cpu(),
    )
    layer.swa_cache_layer.kv_cache = codes.view(torch.uint8)[:, :, 0].to(DEVICE)
    q = torch.randn(1, layer.padded_heads, 512, device=DEVICE)
    window = {"decode_swa_indices": torch.arange(40, 168)[None, None], "decode_swa_lens": torch.tensor([100])}
    window = {name: x.int().to(DEVICE) for name, x in window.items()}
    counts = {"num_decodes": 1, "num_decode_tokens": 1, "num_prefills": 0, "num_prefill_tokens": 0}
    step = SimpleNamespace(**counts, **window, **{f"tile_sched_{x}": 0 for x in ("swaonly", "c1a", "c2a")})
    layer.scale, out = SCALE, torch.full_like(q, torch.nan)
    with set_forward_context({layer.swa_cache_layer.prefix: step}, config):
        layer.forward_mqa(q, None, None, out)
    expected = engines.heads_oracle(torch.zeros(1, 100), q.cpu(), keys[40:140], keys[40:140], sinks=sinks)
    assert (out.cpu() - expected).norm() < 0.02 * expected.norm()


def test_encoder(started, configure, models):
    runner = Runner(configure("llama"), EncoderOnlyAttention, per_layer_sliding_window=40)
    started(models("llama"))
    out = runner.forward(runner.builder.build(0, runner.load({0: 170, 2: 1, 1: 35})))
    runner.traffic.check(out, partial(engines.heads_oracle, window=40, causal=False))


def test_cross_attention(started, configure, models):
    """The first step stores an encoder's keys, and the second only reads them."""
    runner, encoded = Runner(configure("llama"), CrossAttention), {0: 170, 1: 35}
    started(models("llama"))
    traffic, lengths = runner.traffic, torch.tensor(list(encoded.values()), dtype=torch.int32)
    keys = [torch.cat([x[r, :n] for r, n in encoded.items()]).to(DEVICE) for x in traffic.inputs[1:]]
    for step, new in (({0: 4, 1: 3}, keys), ({0: 1, 1: 1}, [None, None])):
        common = runner.load(step).replace(
            encoder_seq_lens=lengths.to(DEVICE), encoder_seq_lens_cpu=lengths.numpy()
        )
        runner.inputs[1:] = new
        out = runner.forward(runner.builder.build(0, common))
        traffic.check(out, partial(engines.heads_oracle, causal=False), seen=encoded)


def test_chunked_local_attention(started, configure, models):
    runner = Runner(configure("llama"), ChunkedLocalAttention, attention_chunk_size=128)
    started(models("llama"))
    for step in engines.STEPS:
        out = runner.forward(runner.builder.build(0, runner.load(step)))
        runner.traffic.check(out, partial(engines.heads_oracle, chunk=128))


@pytest.mark.parametrize(
    ("asked", "expected", "reason"),
    [
        ({}, "JITATTN", None),
        ({"head_size": 576, "use_mla": True}, "JITATTN_MLA", None),
        ({"use_mm_prefix": True}, "JITATTN", None),
        ({"kv_cache_dtype": "fp8_e5m2"}, "TRITON_ATTN", "kv_cache_dtype not supported"),
        ({"head_size": 320, "use_mla": True}, "TRITON_MLA", "head_size not supported"),
    ],
)
def test_a_layer_gets_our_backend_for_its_kind_or_the_default(
    configure, monkeypatch, asked, expected, reason
):
    configure("llama")
    theirs, lines = [AttentionBackendEnum.TRITON_ATTN, AttentionBackendEnum.TRITON_MLA], []
    monkeypatch.setattr(cuda, "_get_backend_priorities", lambda **_: theirs)  # the rest are compiled
    monkeypatch.setattr(common.LOG, "warning_once", lambda text, *values: lines.append(text % values))
    layer = {"head_size": 64, "dtype": torch.bfloat16, "kv_cache_dtype": "auto"} | asked
    assert get_attn_backend(**layer).get_name() == expected
    assert [reason in line for line in lines] == [True] * bool(reason)


@pytest.mark.parametrize("mode", ["use_dcp", "use_batch_invariant", "use_adaptive_verification"])
def test_modes_that_leave_images_to_the_default(configure, mode):
    configure("llama")
    layer = choice.AttentionSelectorConfig(64, torch.bfloat16, "auto", None, **{mode: True})
    obstacles = partial(
        choice._obstacles, choice.PagedBackend, choice.current_platform.get_device_capability()
    )
    assert not obstacles(layer) and obstacles(layer._replace(use_mm_prefix=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alibi_slopes": [1.0] * HEADS}, "alibi_slopes"),
        ({"head_size_v": 32}, "v_head_dim to equal head_dim"),
    ],
)
def test_what_the_selector_does_not_ask_about_is_refused(configure, options, message):
    with pytest.raises(ValueError, match=message):
        Runner(configure("llama"), **options)


def test_the_flag(models):
    """It reaches a spawned process that imports no backend."""
    flags = ["--model", models("deepseek_v3"), "--attention-backend", "jitattn_mla"]
    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    chosen = EngineArgs.from_cli_args(parsed).create_engine_config().attention_config.backend
    code = f"import json, pickle, sys; x = pickle.loads({pickle.dumps(chosen)!r})\n"
    code += "print('RESULT', json.dumps([x.name, *(m for m in sys.modules if 'integrations.vllm.' in m)]))"
    assert engines.python("-c", code) == ["JITATTN_MLA"]


def test_other_hooks_stop_the_first_layer(configure, monkeypatch):
    monkeypatch.setattr(AttentionImpl, "forward", lambda self, layer, query: None)
    release.check.cache_clear()
    with pytest.raises(JitAttnError, match=r"AttentionImpl\.forward differs in vllm"):
        Runner(configure("llama", block_size=48))


@pytest.mark.skipif(DEVICE != "cpu", reason="serve_vllm.py runs the engine on a GPU")
@pytest.mark.parametrize(
    ("kind", "drafts"), [("gemma2", 0), ("deepseek_v3", 0), ("mimo_v2_flash", 0), ("llama", 3)]
)
def test_generate(models, kind, drafts):
    options = {"attention_backend": "JITATTN"}
    if kind == "mimo_v2_flash":  # in config.json, it would widen transformers' window by one
        options["hf_overrides"] = {"sliding_window_size": 24}
    if drafts:
        drafter = {"method": "draft_model", "model": models(kind), "num_speculative_tokens": drafts}
        options["speculative_config"] = drafter | options
    engines.check_generation("vllm_host", models(kind), drafts and 0.8, **options)


@pytest.mark.skipif(DEVICE != "cpu", reason="serve_vllm.py runs the engine on a GPU")
def test_generate_from_images(models):
    answers = engines.python("-m", "vllm_images", models("gemma3"))
    print("error", worst := image_models.logprob_error(models("gemma3"), answers))
    assert worst < 0.04  # it is about 0.02, and 0.1 with no spans


@pytest.mark.skipif(DEVICE != "cpu", reason="it would need two GPUs")
@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_decode_context_parallelism(models, kind):
    """Two worker processes, each with every other token's keys, talk over gloo."""
    options = {"attention_backend": "JITATTN", "tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    engines.check_generation("vllm_host", models(kind, num_key_value_heads=1), 0, **options)
