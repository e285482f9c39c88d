"""What the tests of vLLM and SGLang share: traffic with its right answers, and tiny models with theirs.

An engine fixes its platform on import, so a run uses the GPU if there is one, and otherwise the CPU.
"""

import importlib.util
import json
import os
import subprocess
import sys
from functools import cache

import engine_models
import pytest
import torch
from ops.oracles import _heads_attention
from servers import LOOPBACK
from stand_ins import StandIn

import jitattn
from jitattn.integrations._shared import preload as engine_preload
from jitattn.shapes import from_model, model_config, needs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEADS, LONGEST, TOPK, SCALE = 4, 512, 256, 0.1
# New tokens by request: prefill, decode, a mixed batch, drafts to verify, and chunks after cached prefixes.
STEPS = [{0: 170, 1: 135}, {1: 1, 0: 1}, {0: 1, 1: 1, 2: 150}, {2: 3, 0: 3}, {1: 1, 0: 2, 3: 7, 2: 101}]
STEPS += [{3: 1, 0: 200, 2: 130, 1: 129}, {0: 1, 3: 1, 2: 1}]
REPLAYED = ((0, 1, 2, 3), (3, 1), (2, 0, 1))  # the requests of a graph's replays
PROMPTS = engine_models.prompts(300)


def require(engine, *compiled, **environment):
    if not importlib.util.find_spec(engine):
        pytest.skip(f"no {engine}", allow_module_level=True)
    sys.meta_path[:0] = map(StandIn, compiled)
    os.environ.update(environment, TORCHDYNAMO_DISABLE="1", HF_HUB_OFFLINE="1", **LOOPBACK)
    if DEVICE == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def loads():
    return [jitattn.stats()[name] for name in ("loaded", "misses", "fallbacks")]


@pytest.fixture
def started(device, monkeypatch):
    """Call it once a backend is made: its preload must be `jitattn shapes --model`'s, and its last load."""
    if device != DEVICE:
        pytest.skip("the engine has chosen the GPU")
    asked, load, before = [], engine_preload._load, []
    monkeypatch.setattr(engine_preload, "_load", lambda *call: asked.append(call[0]) or load(*call))

    def check(model, **options):
        files = asked, [from_model.shapes_of(model_config.read(model), **options)]
        ours, theirs = ({x.digest for x in needs.needed_by(each, ["sm90", "sm120"])} for each in files)
        assert ours == theirs
        before.extend(loads())

    torch.manual_seed(0)
    with torch.inference_mode():
        yield check
    assert not before or loads() == before


class Traffic:
    """Four requests' inputs for every position, and scattered pages for them. Page 0 is the engine's."""

    def __init__(self, page_size, *shapes, dtype=torch.bfloat16):
        self.inputs = [torch.randn(4, LONGEST, *shape).to(dtype) for shape in shapes]
        self.table = (torch.randperm(4 * LONGEST // page_size) + 1).view(4, -1).int()
        self.slots = (self.table[..., None] * page_size + torch.arange(page_size)).flatten(1)
        self.lengths, self.chosen, self.buffers = [0] * 4, None, {}

    def advance(self, step, tokens):
        """Returns the step's inputs."""
        self.spans = [(r, self.lengths[r], self.lengths[r] + n) for r, n in step.items()]
        for r, _, stop in self.spans:
            self.lengths[r] = stop
        return [self.hold(i, self.packed(x), tokens) for i, x in enumerate(self.inputs)]

    def packed(self, x):
        return torch.cat([x[r, start:stop] for r, start, stop in self.spans])

    def hold(self, name, x, size, fill=0):
        """`x`, padded, in a buffer that stays in place as a graph needs."""
        held = self.buffers.setdefault((name, size), x.new_empty(size, *x.shape[1:], device=DEVICE))
        held.fill_(fill)[: len(x)] = x
        return held

    def sparse_rows(self, kv_format):
        """Choose each query's positions, as an indexer would. Returns the cache's rows, in `slots`' order."""
        future = torch.arange(LONGEST) > torch.arange(LONGEST)[:, None]
        scores, chosen = torch.rand(4, LONGEST, LONGEST).masked_fill(future, -1).topk(TOPK)
        self.chosen, rows = chosen.masked_fill(scores < 0, -1).int(), self.inputs[1].view(-1, 1, 1, 576)
        if kv_format:
            codes = jitattn.mla.quantize_k_cache(rows, kv_format)
            rows.copy_(jitattn.mla.dequantize_k_cache(codes))
        return (codes.view(torch.uint8) if kv_format else rows).flatten(1).to(DEVICE)

    def chosen_now(self):
        """The step's rows of `chosen`, each in a new order, as from an indexer. The -1s stay last."""
        rows = self.packed(self.chosen)
        return rows.gather(1, (torch.rand(rows.shape, dtype=torch.float32) + (rows < 0)).argsort(stable=True))

    def check(self, out, oracle, tolerance=0.02, seen=None):
        """Every token's row must be near the oracle's. `seen` counts an encoder's keys by request."""
        (q, *keys), answers = self.inputs, []
        for r, start, stop in self.spans:
            n = seen[r] if seen else stop
            distance = torch.arange(start, stop)[:, None] - torch.arange(n)
            if self.chosen is not None:
                distance[(self.chosen[r, start:stop, :, None] != torch.arange(stop)).all(1)] = -1
            answers.append(oracle(distance, q[r, start:stop], *(x[r, :n] for x in keys)).flatten(1))
        expected = torch.cat(answers)
        error = (out[: len(expected)].flatten(1).cpu() - expected).norm(dim=1) / expected.norm(dim=1)
        assert error.max() < tolerance, self.spans


def check_invariance(traffic, run):
    """Request 0's rows have the same bits in one prompt as in chunks and decodes beside other requests."""
    traffic.lengths = [0] * 4
    whole = run({0: 200}).clone()
    traffic.lengths = [0] * 4
    steps = [{0: 135, 1: 3}, {0: 1, 1: 150}, {0: 63, 2: 63}, {0: 1, 1: 1, 2: 1}]
    assert torch.equal(torch.cat([run(step)[: step[0]].clone() for step in steps]), whole)


def heads_oracle(distance, q, k, v, window=None, softcap=0, sinks=None, scales=None, causal=True, chunk=0):
    if scales is not None:
        k, v = rounded(k, scales[0]), rounded(v, scales[1])
    visible = ((distance >= 0) | (not causal)) & (distance.abs() < (window or LONGEST))
    if chunk:  # a query's position is its distance from the first key
        visible &= distance <= distance[:, :1] % chunk
    return _heads_attention(q, k, v, visible, SCALE, softcap, sinks)[0]


def latent_oracle(distance, q, latents, weight=None):
    """Over the latents themselves, or over the keys and values that `weight` expands them to."""
    k, v = latents.double()[:, None], latents.double()[:, None, :512]
    if weight is not None:
        k_nope, v = (v[:, 0] @ weight.cpu().double().T).unflatten(1, (HEADS, -1)).chunk(2, dim=2)
        k = torch.cat((k_nope, k[..., 512:].expand(-1, HEADS, -1)), dim=2)
    return heads_oracle(distance, q, k, v)


def rounded(x, scale):
    return (x.float() / scale).to(torch.float8_e4m3fn).float() * scale


def replayable(function):
    """A CUDA graph's replay. The CPU calls the function again, which shows what it wrongly kept."""
    if DEVICE == "cpu":
        return function
    function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = function()
    return lambda: graph.replay() or out


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Gives the folder of a seeded model of a kind."""
    return cache(lambda kind, **sizes: engine_models.save(kind, tmp_path_factory.mktemp(kind), **sizes))


def python(*arguments):
    """What a child process prints after RESULT."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, *arguments], env=environment, text=True)
    return json.loads(output.partition("RESULT ")[2].splitlines()[0])


def check_generation(host, model, least_accepted, **options):
    """The engine's greedy tokens must have the log-probabilities that transformers gives them in fp32."""
    results, accepted = python("-m", host, model, json.dumps(options))
    answers = [(prompt, *x[:2]) for prompt, x in zip(PROMPTS[0] + PROMPTS[1], results, strict=True)]
    print("error", worst := engine_models.logprob_error(model, answers), "accepted", accepted)
    assert worst < 0.1 and accepted >= least_accepted
    assert results[3][2] >= 192  # tokens from the prefix cache
