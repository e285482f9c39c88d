"""SGLang's own arguments, layers, pools, batches and engine, over jitattn."""

# ruff: noqa: F401, F811
from functools import partial
from types import SimpleNamespace

import engine_support as engines
import pytest
import sglang_host
import torch
from engine_models import KINDS
from engine_support import DEVICE, HEADS, LONGEST, SCALE, Traffic, models, started
from sglang.srt import runtime_context, utils
from sglang.srt.arg_groups import resolution_hooks
from sglang.srt.arg_groups.cuda_graph_hook import with_phase
from sglang.srt.arg_groups.overrides import declare_resolution, resolved_view
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalInputs
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache.kv.alloc.runner_ids import RunnerIds
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args
from sglang.srt.speculative.draft_utils import DraftBackendFactory
from sglang.srt.speculative.eagle_utils import build_tree_kernel_efficient, per_step_draft_out_cache_loc
from sglang.srt.speculative.eagle_worker_common import prepare_for_draft
from transformers import AutoConfig

import jitattn
from jitattn.core.errors import JitAttnError
from jitattn.integrations.sglang import options

SLOTS, FP8 = 4 * LONGEST, torch.float8_e4m3fn
CHAIN = {"speculative_algorithm": "STANDALONE", "speculative_eagle_topk": 1, "speculative_num_steps": 3}
CHAIN |= {"speculative_num_draft_tokens": 4}
DCP = {"tp_size": 2, "dcp_size": 2}
TREE = CHAIN | {"speculative_eagle_topk": 3, "speculative_num_draft_tokens": 8}


@pytest.fixture
def resolve(models, monkeypatch):
    """Parse, resolve and publish a command line. Where the engine asks about the card, it is an H100."""
    load_plugins()
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *device: (9, 0))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(utils, "get_device_sm", lambda: 90)

    def publish(kind, **changes):
        paths = dict.fromkeys(
            ("model_path", "speculative_draft_model_path"), models(kind) if kind in KINDS else kind
        )
        given = [x for x in (sglang_host.OPTIONS | CHAIN | paths | changes).items() if x[1] is not None]
        runtime_context.reset_context()
        arguments = prepare_server_args(
            [f"--{k.replace('_', '-')}" + f"={v}" * (v is not True) for k, v in given]
        )
        runtime_context.publish(arguments, role="test")
        return arguments

    yield publish
    runtime_context.reset_context()


class Runner:
    """What a backend reads of a ModelRunner, around the engine's pools. It drafts for itself."""

    draft_attention_backend = hisparse_coordinator = None

    def __init__(self, arguments, pool, layer, drafts=True):
        self.is_draft_worker = drafts
        self.server_args, self.model_config = arguments, ModelConfig.from_server_args(arguments)
        self.device, self.model, self.token_to_kv_pool = DEVICE, layer, pool
        self.page_size, self.kv_cache_dtype = pool.page_size, pool.dtype
        self.use_mla_backend = isinstance(pool, pools.MLATokenToKVPool)
        self.req_to_token_pool = pools.ReqToTokenPool(4, LONGEST, DEVICE, False)
        table = self.req_to_token_pool.req_to_token
        where = {"page_size": pool.page_size, "device": DEVICE, "token_to_kv_pool_allocator": None}
        self.runner_ids = RunnerIds(req_to_token=table, token_to_kv_pool=pool, **where)
        self.backend = ATTENTION_BACKENDS["jitattn"](self)

    def start(self, attend, oracle, *shapes):
        self.attend, self.traffic = attend, Traffic(self.page_size, *shapes, dtype=self.model_config.dtype)
        self.check = partial(self.traffic.check, oracle=oracle)
        self.req_to_token_pool.req_to_token[1:] = self.traffic.slots
        return self.traffic

    def load(self, step, mode, requests=0):
        """A ForwardBatch, padded to `requests` as for a graph. A verify step's lengths lack its drafts."""
        tokens, requests = requests * max(step.values()) or sum(step.values()), requests or len(step)
        traffic, hold = self.traffic, self.traffic.hold
        self.inputs, (rows, starts, stops) = traffic.advance(step, tokens), torch.tensor(traffic.spans).T
        if traffic.chosen is not None:
            chosen = traffic.chosen_now()
            if self.backend.use_fused_topk:  # the indexer then gives slots
                owners = rows.repeat_interleave(stops - starts)[:, None]
                chosen = traffic.slots[owners, chosen].where(chosen >= 0, -1).int()
            self.inputs.append(hold("topk", chosen, tokens))
        lengths = hold("lengths", starts if mode.is_target_verify() else stops, requests, 1)
        slots, rows = hold("slots", traffic.packed(traffic.slots), tokens), hold("rows", rows + 1, requests)
        batch = ForwardBatch(mode, requests, slots, rows, lengths, slots, int(lengths.sum()), positions=slots)
        batch.seq_lens_cpu, batch.extend_seq_lens = lengths.cpu(), (stops - starts).int().to(DEVICE)
        batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu = list(step.values()), starts.tolist()
        return batch

    def run(self, batch, backend, prepare=lambda batch: None):
        prepare(batch)
        with forward_context(ForwardContext(attn_backend=backend)):
            return self.attend(batch, *(x.clone() for x in self.inputs))

    def eager(self, step, mode=ForwardMode.MIXED):
        return self.run(self.load(step, mode), self.backend, self.backend.init_forward_metadata)

    def serve(self, verify=True):
        """Eager steps, and then decode and verify with the calls of the engine's graph runner."""
        for step in engines.STEPS:
            self.check(self.eager(step, ForwardMode.DECODE if max(step.values()) == 1 else ForwardMode.MIXED))
        for mode, n in ((ForwardMode.DECODE, 1), (ForwardMode.TARGET_VERIFY, 4))[: 1 + verify]:
            self.backend.init_cuda_graph_state(4, 4 * n)
            graph, record = None, self.backend.init_forward_metadata_in_graph
            for requests in engines.REPLAYED:
                batch = self.load(dict.fromkeys(requests, n), mode, 4)
                if not graph:
                    self.backend.init_forward_metadata_out_graph(batch, in_capture=True)
                    graph = engines.replayable(partial(self.run, batch, self.backend, record))
                self.backend.init_forward_metadata_out_graph(batch)
                self.check(graph())

    def draft(self):
        """A draft's metadata for all its steps is made before the first, from lengths that lack them."""
        steps, lengths = DraftBackendFactory(self, 1, 3).create_decode_backend(), self.traffic.lengths
        slots = torch.cat([self.traffic.slots[r, lengths[r] :][:3] for r in (2, 0)]).to(DEVICE)
        for i in range(2):
            batch = self.load({2: 1, 0: 1}, ForwardMode.DECODE)
            if i == 0:
                batch.seq_lens -= 1
                own, batch.out_cache_loc = batch.out_cache_loc, slots
                steps.init_forward_metadata(batch)
                batch.out_cache_loc = own
            self.check(self.run(batch, steps.attn_backends[i]))


@pytest.mark.parametrize(
    ("kind", "dtype", "cache", "page_size"),
    [("llama", "float16", "auto", 1), ("gemma2", "bfloat16", "fp8", 16), ("gpt_oss", "bfloat16", "auto", 64)],
)
def test_paged(started, resolve, models, kind, dtype, cache, page_size):
    arguments, cap, sinks = resolve(kind, dtype=dtype), 2.0 * (kind == "gemma2"), 2 + torch.randn(HEADS)
    window, scales = 24 * (kind != "llama"), (0.25, 0.0625) if cache == "fp8" else None
    layer = RadixAttention(HEADS, 64, SCALE, 2, 0, cap, sliding_window_size=window - 1)
    layer.k_scale, layer.v_scale = torch.tensor(scales or (2.0, 2.0), device=DEVICE)
    # Layer 0 has a pool of its own if it has a window, with other pages than the table's.
    sizes = (SLOTS, SLOTS, page_size, FP8 if scales else getattr(torch, dtype), 2, 64)
    pool = SWAKVPool(*sizes, *([[0], [1]] if window else [[], [0]]), DEVICE, enable_alt_stream=False)
    pages = torch.tensor([0, *torch.randperm(SLOTS // page_size) + 1])
    pool.register_mapping((pages[:, None] * page_size + torch.arange(page_size)).flatten().to(DEVICE))
    runner, on_device = Runner(arguments, pool, layer), sinks.to(DEVICE)
    started(models(kind), dtype=dtype, kv_dtype=cache)
    oracle = partial(engines.heads_oracle, window=window, softcap=cap, sinks=sinks, scales=scales)
    runner.start(
        lambda batch, *qkv: layer(*qkv, batch, sinks=on_device), oracle, (HEADS, 64), (2, 64), (2, 64)
    )
    runner.serve()
    runner.draft()
    layer.attn_type = AttentionType.ENCODER_ONLY
    runner.check(runner.eager({0: 30, 2: 4}), oracle=partial(oracle, causal=False))


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_narrow_values(started, resolve, models, cache):
    """MiMo-V2's layers: keys of 192, values of 128, a window and sinks."""
    model, sinks = models("llama", head_dim=192, v_head_dim=128), 2 + torch.randn(HEADS)
    arguments, scales = resolve(model), (0.25, 0.0625) if cache == "fp8" else None
    assert resolved_view(arguments).attention_backend == "jitattn"
    layer = RadixAttention(HEADS, 192, SCALE, 2, 0, v_head_dim=128, sliding_window_size=23)
    layer.k_scale, layer.v_scale = torch.tensor(scales or (2.0, 2.0), device=DEVICE)
    sizes = (SLOTS, 16, FP8 if scales else torch.bfloat16, 2, 192, 1, DEVICE, False)
    pool = pools.MHATokenToKVPool(*sizes, v_head_dim=128, enable_alt_stream=False)
    runner, on_device = Runner(arguments, pool, layer), sinks.to(DEVICE)
    started(model, kv_dtype=cache)
    oracle = partial(engines.heads_oracle, window=24, sinks=sinks, scales=scales)
    shapes = (HEADS, 192), (2, 192), (2, 128)
    runner.start(lambda batch, *qkv: layer(*qkv, batch, sinks=on_device), oracle, *shapes)
    runner.serve()


@pytest.mark.parametrize("cache", ["bfloat16", "fp8_e4m3"])
@pytest.mark.parametrize(
    ("kind", "invariant"), [("deepseek_v3", False), ("deepseek_v32", False), ("deepseek_v32", True)]
)
def test_mla(started, resolve, models, monkeypatch, kind, invariant, cache):
    """A sparse model's indexer and cache writer are compiled parts of SGLang, so their results are inputs."""
    monkeypatch.setattr(dsa_backend, "_supports_dsa_mha_one_shot", lambda sm: True)
    monkeypatch.setattr(dsa_backend, "resolve_num_sms", lambda: 1)  # these plan the indexer, in DeepGEMM
    monkeypatch.setattr(dsa_backend, "resolve_paged_mqa_logits_metadata_fn", lambda: lambda *_: torch.ones(1))
    mode = {"enable_deterministic_inference": True, **dict.fromkeys(CHAIN)} if invariant else {}
    arguments, fp8, sparse = (
        resolve(kind, kv_cache_dtype=cache, **mode),
        cache != "bfloat16",
        kind == "deepseek_v32",
    )
    dtype, layer = FP8 if fp8 else torch.bfloat16, RadixAttention(HEADS, 576, SCALE, 1, 0, v_head_dim=512)
    pool = pools.MLATokenToKVPool(SLOTS, 16, dtype, 512, 64, 1, DEVICE, False)
    if sparse:
        pool = pools.DSATokenToKVPool(SLOTS, 64, 512, dtype, 64, 1, DEVICE, 128, False, 656 if fp8 else 576)
    runner = Runner(arguments, pool, layer)
    started(models(kind), kv_dtype="fp8" if fp8 else "auto", batch_invariant=invariant)
    assert resolved_view(arguments).attention_backend == "jitattn"

    def expanded(batch, q, *new):
        k, v = (
            torch.cat([x[r, :stop] for r, _, stop in traffic.spans]).to(DEVICE) for x in traffic.inputs[1:]
        )
        batch.mha_one_shot = True
        return RadixAttention(HEADS, 192, SCALE, HEADS, 0, v_head_dim=128)(q, k, v, batch, False)

    def latent(batch, q, k, chosen=None):
        if not sparse:
            return layer(q, k, k[:, :512], batch)
        rest = {"q_rope": q[..., 512:], "k_rope": k[:, 512:], "topk_indices": chosen}
        return layer(q[..., :512], k[:, :512], k[:, :512], batch, False, **rest)

    traffic = runner.start(expanded, engines.heads_oracle, (HEADS, 192), (HEADS, 192), (HEADS, 128))
    for step in engines.STEPS[:3:2] * (not invariant):
        runner.check(runner.eager(step))
    traffic = runner.start(latent, engines.latent_oracle, (HEADS, 576), (576,))
    for x in traffic.inputs:
        x.copy_(engines.rounded(x, 1))
    if sparse:
        pool.kv_buffer[0][traffic.slots.flatten(), 0] = traffic.sparse_rows("V32" if fp8 else None)
        if invariant:
            runner.serve(verify=False)
            return engines.check_invariance(traffic, runner.eager)
        runner.backend.supports_mha_one_shot = False
    runner.serve(verify=not sparse or DEVICE == "cuda")  # the engine's sparse verify insists on CUDA
    runner.draft()


def plain_runner(arguments, page_size, layer, oracle, **role):
    pool = pools.MHATokenToKVPool(
        SLOTS,
        page_size,
        torch.bfloat16,
        2,
        64,
        1,
        DEVICE,
        False,
        enable_alt_stream=False,
        enable_kv_cache_copy=True,
    )
    runner = Runner(arguments, pool, layer, **role)
    runner.start(lambda batch, *qkv: layer(*qkv, batch), oracle, (HEADS, 64), (2, 64), (2, 64))
    return runner


def test_chunked_local_attention(started, resolve, models):
    layer = RadixAttention(HEADS, 64, SCALE, 2, 0, use_irope=True)
    runner = plain_runner(resolve("llama4_text"), 16, layer, partial(engines.heads_oracle, chunk=128))
    started(models("llama4_text"))
    runner.serve()
    runner.draft()


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_deterministic_inference(started, resolve, models, kind):
    arguments = resolve(kind, enable_deterministic_inference=True, **dict.fromkeys(CHAIN))
    assert not resolved_view(arguments).disable_radix_cache
    if kind == "llama":
        runner = plain_runner(arguments, 16, RadixAttention(HEADS, 64, SCALE, 2, 0), engines.heads_oracle)
    else:
        layer = RadixAttention(HEADS, 576, SCALE, 1, 0, v_head_dim=512)
        runner = Runner(
            arguments, pools.MLATokenToKVPool(SLOTS, 16, torch.bfloat16, 512, 64, 1, DEVICE, False), layer
        )
        runner.start(
            lambda batch, q, k: layer(q, k, k[:, :512], batch), engines.latent_oracle, (HEADS, 576), (576,)
        )
    started(models(kind), batch_invariant=True)
    runner.serve(verify=False)
    engines.check_invariance(runner.traffic, runner.eager)


def test_cross_attention(started, resolve, models):
    """A request's row starts with its encoder's slots. Only the first step brings the encoder's keys."""
    runner = plain_runner(resolve("llama"), 1, RadixAttention(HEADS, 64, SCALE, 2, 0), engines.heads_oracle)
    started(models("llama"))
    traffic, encoded, attend_text = runner.traffic, {0: 170, 1: 35}, runner.attend
    cross = RadixAttention(HEADS, 64, SCALE, 2, 0, is_cross_attention=True)
    slots = [traffic.slots[r + 2, :n] for r, n in encoded.items()]
    for r, own in enumerate(slots):
        runner.req_to_token_pool.req_to_token[r + 1] = torch.cat([own, traffic.slots[r]])[:LONGEST]
    keys = [torch.cat([x[r, :n] for r, n in encoded.items()]).to(DEVICE) for x in traffic.inputs[1:]]
    for step, new in (({0: 4, 1: 3}, keys), ({0: 1, 1: 1}, [None, None])):
        batch = runner.load(step, ForwardMode.EXTEND if new is keys else ForwardMode.DECODE)
        batch.encoder_lens = torch.tensor(list(encoded.values()), device=DEVICE)
        batch.encoder_out_cache_loc = torch.cat(slots).to(DEVICE)
        runner.attend = lambda batch, q, *_, new=new: cross(q, *new, batch)
        out = runner.run(batch, runner.backend, runner.backend.init_forward_metadata)
        traffic.check(out, partial(engines.heads_oracle, causal=False), seen=encoded)
        runner.attend = attend_text
        runner.check(runner.run(batch, runner.backend))


def gemma(folder, version, **text):
    """The config of a Gemma that takes images."""
    text |= {"num_attention_heads": HEADS, "num_key_value_heads": 2, "head_dim": 64}
    fields = {"architectures": [f"Gemma{version}ForConditionalGeneration"], "dtype": "bfloat16"}
    AutoConfig.for_model(f"gemma{version}", text_config=text, vision_config={}, **fields).save_pretrained(
        folder
    )
    return str(folder)


@pytest.fixture
def gemma3(tmp_path):
    return gemma(tmp_path, 3)


def masked_oracle(visible, *qkv):
    return engines.heads_oracle(visible.long() - 1, *qkv)


@pytest.mark.parametrize("window", [0, 24])
@pytest.mark.parametrize(("version", "setting"), [(3, None), (4, "vision"), (4, None)])
def test_images(started, resolve, tmp_path, monkeypatch, version, setting, window):
    """The masks are transformers'. Images are longer than the window, adjacent, cut and cached."""
    model = gemma(tmp_path, version, **{"use_bidirectional_attention": setting} if setting else {})
    arguments = resolve(model, enable_multimodal=True, **dict.fromkeys(CHAIN))
    assert resolved_view(arguments).attention_backend == "jitattn"
    layer = RadixAttention(HEADS, 64, SCALE, 2, 0, sliding_window_size=window - 1)
    runner = plain_runner(arguments, 16, layer, None)
    if version == 3:
        started(model)
    images = {0: [(3, 40), (41, 50), (175, 180)], 2: [(140, 160)], 3: [(0, 5)]}
    image_of, inputs = torch.full((4, LONGEST), -1), {}
    for r, offsets in images.items():
        items = {Modality.IMAGE: offsets, Modality.AUDIO: [(60, 70)]}
        inputs[r] = MultimodalInputs([MultimodalDataItem(modality=k, offsets=x) for k, x in items.items()])
        for first, last in offsets:
            image_of[r, first : last + 1] = first
    applies, attend = version == 3 or bool(setting and window), jitattn.paged_attention
    monkeypatch.setattr(jitattn, "paged_attention", lambda *x, **y: calls.append(y) or attend(*x, **y))

    def oracle(distance, *qkv):
        ids = image_of[next(requests), : distance.shape[1]]
        own = ids[-len(distance) :, None]
        together = (own == ids) & (own >= 0) & applies
        return masked_oracle(((distance >= 0) | together) & (distance < (window or LONGEST)), *qkv)

    for step, has_image in zip(engines.STEPS, (True, False, True, True, True, True, False), strict=True):
        batch = runner.load(step, ForwardMode.DECODE if max(step.values()) == 1 else ForwardMode.MIXED)
        batch.mm_inputs, requests, calls = [inputs.get(r) for r in step], iter(step), []
        runner.check(runner.run(batch, runner.backend, runner.backend.init_forward_metadata), oracle=oracle)
        assert (calls[0]["spans"] is not None) == (applies and has_image)


def random_tree(drafts):
    """Each draft's parent, and the same as SGLang has it: a candidate's index over top-k is its parent's."""
    parents = [0] + [int(torch.randint(i, ())) for i in range(1, drafts)]
    return parents, [parent * drafts + i for i, parent in enumerate(parents)]


@pytest.mark.parametrize("drafts", [8, 13])
def test_verifying_trees(started, resolve, models, drafts):
    """Every replay has new trees, which SGLang's kernel writes to the backend's buffer."""
    arguments = resolve("llama", **TREE | {"speculative_num_draft_tokens": drafts})
    runner = plain_runner(arguments, 16, RadixAttention(HEADS, 64, SCALE, 2, 0), None, drafts=False)
    started(models("llama", is_mm_prefix_lm=True))  # trees take the kernels of images
    runner.eager({0: 170, 1: 135, 2: 1, 3: 16})
    backend, graph = runner.backend, None

    def oracle(distance, *qkv):
        parents, visible = next(remaining)[0], torch.ones_like(distance, dtype=torch.bool)
        seen = visible[:, -drafts:].copy_(torch.eye(drafts))
        for i, parent in enumerate(parents):
            seen[i] |= seen[parent].clone()
        return masked_oracle(visible, *qkv)

    for requests in engines.REPLAYED:
        trees = [random_tree(drafts) for _ in requests]
        batch = runner.load(dict.fromkeys(requests, drafts), ForwardMode.TARGET_VERIFY, 4)
        index, mask = torch.tensor([x for _, x in trees], device=DEVICE), backend.verify_mask
        chosen, lengths = index[:, 1:].contiguous(), batch.seq_lens[: len(trees)]
        sizes = (0, drafts, drafts - 1, drafts, mask.mode, mask.buffer)
        build_tree_kernel_efficient(lengths, index, chosen, index * 0, lengths, *sizes)
        record = backend.init_forward_metadata_in_graph
        graph, remaining = (
            graph or engines.replayable(partial(runner.run, batch, backend, record)),
            iter(trees),
        )
        runner.check(graph(), oracle=oracle)
    runner.check(runner.eager({0: 5, 1: 9}), oracle=engines.heads_oracle)


@pytest.mark.parametrize("page_size", [1, 16])
def test_drafting_trees(started, resolve, monkeypatch, page_size):
    """SGLang places three branches after prefixes that end at, inside and just before a page's end."""
    runner = plain_runner(resolve("llama", **TREE), page_size, RadixAttention(HEADS, 64, SCALE, 2, 0), None)
    prefixes, layer, pool = {0: 32, 1: 37, 2: 47}, runner.model, runner.token_to_kv_pool
    runner.eager(prefixes)
    batch = runner.load(dict.fromkeys(prefixes, 1), ForwardMode.DECODE)
    batch.seq_lens -= 1
    runner.spec_algorithm = SimpleNamespace(is_standalone=lambda: True)
    batch.token_to_kv_pool_allocator, batch.device = pool, DEVICE
    monkeypatch.setattr(ForwardBatch, "init_new", lambda batch, *_, **__: batch)
    prepare_for_draft(SimpleNamespace(), runner.req_to_token_pool, batch, None, runner, 3, 3)
    steps = DraftBackendFactory(runner, 3, 3).create_decode_backend()
    steps.init_forward_metadata(batch)
    slots = per_step_draft_out_cache_loc(batch.out_cache_loc, 3, 3, 3)
    q, *new = (torch.randn(2, 9, heads, 64).bfloat16() for heads in (HEADS, 2, 2))
    for i, backend in enumerate(steps.attn_backends):
        batch.out_cache_loc = slots[i]
        with forward_context(ForwardContext(attn_backend=backend)):
            out = layer(*(x[i].to(DEVICE) for x in (q, *new)), batch).cpu()
        for row in range(9):
            cached = (x[row // 3, : prefixes[row // 3]] for x in runner.traffic.inputs[1:])
            k, v = (torch.cat([x, y[: i + 1, row]]) for x, y in zip(cached, new, strict=True))
            expected = masked_oracle(torch.ones(1, len(k)), q[i, row, None], k, v).flatten()
            assert (out[row] - expected).norm() < 0.02 * expected.norm()


def test_what_is_not_served_goes_to_sglang_with_one_line(resolve, models, gemma3, monkeypatch):
    monkeypatch.setattr(options._LOG, "warning", lambda text, *values: lines.append(text % values))
    for kind, changes, reason in [
        ("llama", {"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype fp8_e5m2"),
        ("gemma2", TREE | {"page_size": 1}, "--speculative-eagle-topk 3 with a window"),
        ("deepseek_v3", TREE | {"page_size": 1}, "--speculative-eagle-topk 3 with MLA"),
        ("llama", TREE | {"speculative_num_draft_tokens": 65, "speculative_eagle_topk": 8}, "tokens 65"),
        (models("llama", head_dim=20), {}, "head_dim"),
        (models("deepseek_v3", kv_lora_rank=256), {}, "MLA needs kv_lora_rank 512"),
        ("gemma2", DCP, "--dcp-size 2 with a window"),
        (gemma3, {"enable_multimodal": True} | TREE, "triton backend: it lacks --speculative-eagle-topk"),
    ]:
        lines = []
        chosen = resolved_view(resolve(kind, **changes)).attention_backend
        assert chosen == "triton" if kind is gemma3 else chosen not in ("jitattn", None)
        assert [reason in line for line in lines] == [True]


def test_sglang_keeps_gated_delta_nets_on_blackwell(resolve, tmp_path, monkeypatch):
    AutoConfig.for_model("qwen3_next", architectures=["Qwen3NextForCausalLM"]).save_pretrained(tmp_path)
    for blackwell in (False, True):
        monkeypatch.setattr(utils, "is_blackwell", lambda answer=blackwell: answer)
        arguments = resolve(str(tmp_path), disable_radix_cache=True, **dict.fromkeys(CHAIN))
        assert (resolved_view(arguments).attention_backend == "jitattn") != blackwell


def test_options(resolve, models, gemma3):
    with pytest.raises(ValueError, match="--dsa-decode-backend trtllm"):
        resolve("deepseek_v32", dsa_decode_backend="trtllm")
    assert resolved_view(resolve("llama", attention_backend="triton")).page_size == 1
    for kind in ("gpt_oss", gemma3):
        ours = resolved_view(resolve(kind))
        assert (ours.attention_backend, ours.page_size) == ("jitattn", 64)
    for kind, topk in (("llama", 4), (models("llama", sliding_window=24), 1)):
        eagle = resolved_view(resolve(kind, **dict.fromkeys(CHAIN) | {"speculative_algorithm": "EAGLE"}))
        assert (eagle.attention_backend, eagle.page_size, eagle.speculative_eagle_topk) == (
            "jitattn",
            64,
            topk,
        )


@pytest.mark.parametrize("name", ["BertModel", "XLMRobertaForSequenceClassification", "LlamaForCausalLM"])
def test_an_encoder_gets_its_prompts_whole(resolve, tmp_path, name):
    kind = "llama" if "Llama" in name else "bert"
    AutoConfig.for_model(kind, architectures=[name]).save_pretrained(tmp_path)
    ours = resolved_view(resolve(str(tmp_path), is_embedding=True, **dict.fromkeys(CHAIN)))
    assert ours.attention_backend == "jitattn"
    assert ours.disable_radix_cache == (ours.chunked_prefill_size == -1) == (kind == "bert")


def test_an_encoder_of_an_unknown_name_must_get_its_prompts_whole(resolve):
    layer = RadixAttention(HEADS, 64, SCALE, 2, 0, attn_type=AttentionType.ENCODER_ONLY)
    whole = {"disable_radix_cache": True, "chunked_prefill_size": -1}
    plain_runner(resolve("llama", **dict.fromkeys(CHAIN), **whole), 16, layer, None)
    for flag, value in whole.items():
        with pytest.raises(ValueError, match="an encoder without --disable-radix-cache"):
            plain_runner(resolve("llama", **dict.fromkeys(CHAIN), **{flag: value}), 16, layer, None)


@pytest.mark.parametrize(("kind", "graphs"), [("deepseek_v3", "disabled"), ("llama", "breakable")])
def test_prefill_graphs_are_off_for_dense_mla(resolve, kind, graphs):
    """SGLang's CPU engine has none, so the default of a GPU is declared just before our step."""

    def as_on_a_gpu(arguments, previous):
        config = with_phase(resolved_view(arguments).cuda_graph_config, "prefill", backend="breakable")
        declare_resolution(arguments, "test", cuda_graph_config=config)
        previous(arguments)
        found.append(resolved_view(arguments).cuda_graph_config.prefill.backend)

    found, hooks = [], resolution_hooks._HOOKS["handle_model_specific_adjustments"]
    hooks.append(as_on_a_gpu)
    try:
        resolve(kind)
    finally:
        hooks.pop()
    assert found == [graphs]


def test_other_hooks_stop_the_resolution(resolve, monkeypatch):
    monkeypatch.delattr(AttentionBackend, "init_forward_metadata_in_graph")
    with pytest.raises(JitAttnError, match="init_forward_metadata_in_graph differs in sglang"):
        resolve("llama")


@pytest.mark.skipif(DEVICE != "cpu", reason="serve_sglang.py runs the CUDA engine")
@pytest.mark.parametrize(
    ("kind", "drafts"),
    [("gemma2", {}), ("gpt_oss", {}), ("deepseek_v3", {}), ("llama", CHAIN), ("llama", TREE)],
)
def test_generate(models, monkeypatch, kind, drafts):
    """DeepSeek expands its prefixes: whole up to 256 keys, and else in chunks. Llama drafts for itself."""
    monkeypatch.setenv("SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD", "1")
    monkeypatch.setenv("SGLANG_MAX_KV_CHUNK_CAPACITY", "256")
    drafts = drafts and drafts | {"speculative_draft_model_path": models(kind)}
    # SGLang's draft model never sees a prompt's first token. Drafting so in transformers has 0.28 accepted.
    # That is 0.84 of a chain's 3 drafts. A tree, of 7, must yield more.
    least = {1: 0.2, 3: 1 / 7}[drafts["speculative_eagle_topk"]] if drafts else 0
    engines.check_generation("sglang_host", models(kind), least, **drafts)


@pytest.mark.skipif(DEVICE != "cpu", reason="it would need two GPUs")
@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_decode_context_parallelism(models, monkeypatch, kind):
    """Two scheduler processes, each with every other token's keys, talk over gloo."""
    monkeypatch.setenv("SGLANG_MAX_KV_CHUNK_CAPACITY", "256")
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0|1")
    monkeypatch.setenv("SGLANG_NCCL_SO_PATH", "absent")  # SGLang takes torch's NCCL for a sign of GPUs
    engines.check_generation("sglang_host", models(kind, num_key_value_heads=1), 0, page_size=16, **DCP)
