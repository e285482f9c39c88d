"""Tracing. The custom ops call the eager functions, so a compiled result must equal the eager one exactly."""

import ast
import math
import re
from functools import partial
from types import SimpleNamespace

import pytest
import support
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import jitattn
from jitattn import mla
from jitattn.ops.paged_attention import engine

OPS = ["combine_splits", "paged_attention", "sol_attn", "store_kv_cache"]
OPS += ["mla_decode", "mla_metadata", "mla_sparse_decode", "mla_sparse_prefill"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request):
    return request.param


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    # Otherwise torch takes two sizes that happen to be equal for one, and recompiles when they part.
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        yield


def randn(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def below(device, limit, *shape):
    return torch.randint(-1, limit, shape, dtype=torch.int32, device=device)


# Each model comes with a function that makes its inputs, whose lengths grow with n.


def sol(qkv, text):
    q, k, v = qkv.unbind(2)
    options = {"tau": 0.5, "kv_splits": "auto", "sink_tokens": text.shape[0], "return_density": True}
    out, density = jitattn.sol_attn(q, k, v, **options)
    options = {"thresh_type": "exact", "sink_start": 1, "sink_tokens": 3, "precision": "int8"}
    return out, density, jitattn.sol_attn(q, k, v, **options)


def sol_inputs(device, n):
    return randn(device, 1, 101 * n, 3, 2, 128), randn(device, 7 * n)


def combine(partials, lses, counts, out):
    jitattn.combine_splits(partials, lses, counts, out=out)
    return jitattn.combine_splits(partials, lses, partials.shape[0] - 1, out_dtype=torch.float32)


def combine_inputs(device, n):
    partials, lses = randn(device, n, 11 * n, 2, 16), randn(device, n, 2, 11 * n).float()
    return partials, lses, below(device, n, 11 * n), randn(device, 11 * n, 2, 16)


def dense_mla(q, cache, table, lengths):
    """Both forms of metadata, and two layers that share the object."""
    tensors = mla.get_mla_metadata(lengths, q.shape[1] * q.shape[2], 1)
    call = partial(mla.flash_mla_with_kvcache, q, cache, table, lengths, 512)
    meta, _ = mla.get_mla_metadata()
    results = call(*tensors, causal=True), call(meta), call(meta, softmax_scale=0.1)
    return results, tensors[1], meta.num_splits, tensors[0].shape, meta.tile_scheduler_metadata.shape


def dense_mla_inputs(device, n):
    table = below(device, 5 * n, n, n + 20).abs()
    return (
        randn(device, n, n + 9, 8, 576),
        randn(device, 5 * n, 64, 1, 576),
        table,
        below(device, 200, n).abs(),
    )


def fp8_mla(q, cache, table, lengths, descale):
    return mla.flash_mla_with_kvcache(
        q, cache, table, lengths, 512, *mla.get_mla_metadata(), descale_q=descale, descale_k=descale
    )


def fp8_mla_inputs(device, n):
    q, cache, *rest = dense_mla_inputs(device, n)
    return q.to(torch.float8_e4m3fn), cache.to(torch.float8_e4m3fn), *rest, torch.rand(1, device=device)


def sparse_mla(q, cache, indices, sink, lengths):
    call = partial(
        mla.flash_mla_with_kvcache, q, cache, None, None, 512, is_fp8_kvcache=True, indices=indices
    )
    extras = {
        "extra_k_cache": cache,
        "extra_indices_in_kvcache": indices[..., 1:],
        "extra_topk_length": lengths,
    }
    return call(*mla.get_mla_metadata()), call(*mla.get_mla_metadata(), attn_sink=sink, **extras)


def sparse_mla_inputs(device, n):
    cache = mla.quantize_k_cache(randn(device, 7 * n, 16, 1, 576)).view(torch.uint8)
    indices = below(device, 100, n, 2, 11 * n)
    return (
        randn(device, n, 2, 8, 576),
        cache,
        indices,
        randn(device, 8).float(),
        below(device, 11 * n, n).abs(),
    )


def prefill_mla(q, kv, indices):
    return mla.flash_mla_sparse_fwd(q, kv, indices, 0.1)


def prefill_mla_inputs(device, n):
    return randn(device, n, 8, 576), randn(device, 31 * n, 1, 576), below(device, 31 * n, n, 1, 11 * n)


def paged(q, kv, k_cache, v_cache, slots, starts, lengths, out):
    """Attention must see what the store has just written."""
    jitattn.store_kv_cache(kv[0], kv[1], k_cache, v_cache, slots)
    options = {"cu_seqlens_q": starts, "max_seqlen_q": q.shape[0], "cache_seqlens": lengths, "causal": True}
    jitattn.paged_attention(q, k_cache, v_cache, out=out, **options)
    return jitattn.paged_attention(q, k_cache, v_cache, kv[0], kv[1], return_lse=True, **options)


def paged_inputs(device, n):
    tokens = 5 * n
    q, out = (randn(device, tokens, 4, 128) for _ in range(2))
    caches = [randn(device, n, 64, 2, 128) for _ in range(2)]
    slots, starts = ints(device, range(0, 3 * tokens, 3)), ints(device, range(0, tokens + 1, 5))
    return q, randn(device, 2, tokens, 2, 128), *caches, slots, starts, ints(device, [50] * n), out


def featured(q, k, v, k_codes, v_codes, starts, key_starts, lengths, sinks, descale):
    """opcheck takes an op's first call, and cannot compare FP8."""
    shared = {"causal": True, "window_size": (9, -1), "softcap": 20.0, "sinks": sinks, "return_lse": True}
    options = {"cu_seqlens_q": starts, "max_seqlen_q": q.shape[0], "cache_seqlens": lengths, **shared}
    return (
        jitattn.varlen_attention(q, k, v, starts, key_starts, q.shape[0], k.shape[0], **shared),
        jitattn.paged_attention(q, k_codes, v_codes, k_descale=descale, v_descale=descale[0], **options),
    )


def featured_inputs(device, n):
    q, _, *caches, _, starts, lengths, _ = paged_inputs(device, n)
    k, v, sinks = randn(device, 7 * n, 2, 128), randn(device, 7 * n, 2, 128), randn(device, 4)
    codes, key_starts = (x.to(torch.float8_e4m3fn) for x in caches), ints(device, range(0, 7 * n + 1, 7))
    return q, k, v, *codes, starts, key_starts, lengths, sinks, torch.rand(n, 2, device=device)


def mla_prefill(q, k, v, starts):
    return jitattn.varlen_attention(q, k, v, starts, starts, 5, 5, causal=True)


def mla_prefill_inputs(device, n):
    return *(randn(device, 5 * n, 2, x) for x in (192, 192, 128)), ints(device, range(0, 5 * n + 1, 5))


MODELS = {
    sol: sol_inputs,
    combine: combine_inputs,
    dense_mla: dense_mla_inputs,
    fp8_mla: fp8_mla_inputs,
    sparse_mla: sparse_mla_inputs,
    prefill_mla: prefill_mla_inputs,
    paged: paged_inputs,
    featured: featured_inputs,
    mla_prefill: mla_prefill_inputs,
}


def copies(tensors):
    return tree_map_only(torch.Tensor, torch.clone, tensors)


def check_against_eager(compiled, model, inputs):
    """The results, and what each writes into its inputs."""
    theirs = copies(inputs)
    torch.testing.assert_close((compiled(*inputs), inputs), (model(*theirs), theirs), rtol=0, atol=0)


@pytest.mark.parametrize("model", MODELS)
def test_one_graph_serves_every_length(model):
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    check_against_eager(compiled, model, MODELS[model]("cpu", 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        for n in (3, 13):
            check_against_eager(compiled, model, MODELS[model]("cpu", n))


def test_the_front_ends_trace_through(card, monkeypatch):
    if card == "cpu":  # take the way that CUDA tensors take
        monkeypatch.setattr("jitattn.ops.paged_attention.fallback.missing_kernel", lambda *_: ())
    layer = jitattn.nn.Attention(4, 128, 0.1, 2)
    layer.k_cache, layer.v_cache = (randn(card, 9, 16, 2, 128) for _ in range(2))

    def model(q, k, v):
        return layer(q, k, v), jitattn.attention(q[None], k, v)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((11, "default"), (14, "fail_on_recompile")):
        step = SimpleNamespace(
            cu_seqlens_q=ints(card, [0, 1, tokens]),
            valid_slices=ints(card, [1, tokens]),
            context_lens=ints(card, [20, 4]),
            page_tables=ints(card, [[1, 2], [3, -1]]),
            slot_mapping=ints(card, range(64, 64 + tokens)),
            max_seqlen_q=tokens - 1,
            block_size=4,
            is_block_causal=True,
            is_prefix_full=False,
            need_kv_cache_store=True,
        )
        q, k, v = (randn(card, tokens, heads, 128) for heads in (4, 2, 2))
        with jitattn.nn.use_metadata(step), torch.compiler.set_stance(stance):
            result = compiled(q, k, v)
            assert torch.equal(layer.k_cache[4, :tokens], k)
            torch.testing.assert_close(result, model(q, k, v), rtol=0, atol=0)


def test_a_compiled_layer_tells_decodes_from_prompts_by_their_sizes():
    def most_rows(q, step):
        return q.sum() + engine.attention_options(step, q, False, 0)["max_seqlen_q"]

    compiled = torch.compile(most_rows, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, (rows, requests, expected) in enumerate([(40, 4, 37), (64, 64, 1), (70, 64, 7), (9, 64, 9)]):
        starts = torch.arange(requests + 1, dtype=torch.int32)
        step = SimpleNamespace(cu_seqlens_q=starts, valid_slices=starts[1:].clone(), is_block_causal=False)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert compiled(torch.zeros(rows), step) == expected


def everything(inputs):
    return [model(*arguments) for model, arguments in zip(MODELS, inputs, strict=True)]


def test_inductor_compiles_every_operator_and_writes_in_place():
    inputs = [make("cpu", 3) for make in MODELS.values()]
    compiled = torch.compile(everything, fullgraph=True, options={"cpp.vec_isa_ok": False})
    _, code = run_and_get_code(check_against_eager, compiled, everything, [inputs])
    assert "jitattn.store_kv_cache" in code[0]
    assert "cpp_fused" not in code[0], "Inductor copies a cache or an out="


def allocations(function, *inputs):
    """The shapes that Inductor's code for a function allocates. It runs once."""
    compiled = torch.compile(function, fullgraph=True, options={"cpp.vec_isa_ok": False})
    _, (code,) = run_and_get_code(compiled, *inputs)
    return [ast.literal_eval(shape) for shape in re.findall(r"= empty_strided_\w+\((\(.*?\))", code)]


@pytest.mark.parametrize(
    "shapes", [[(9, 4, 2, 16)] * 2, [(9, 2, 2, 4, 8), (9, 2, 16, 4)]], ids=["unified", "distinct"]
)
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_a_store_into_views_of_one_pool_copies_nothing(card, shapes, fp8):
    scales = [torch.rand(size, device=card) for size in (2, 1) if fp8]

    def layers(k, v, slots, *caches):
        jitattn.store_kv_cache(k, v, *caches[:2], slots, *scales)
        jitattn.store_kv_cache(v, k, *caches[2:], slots, *scales[::-1])

    def views(pool):
        return [part.view(shape) for part, shape in zip(pool, shapes * 2, strict=True)]

    pool, new = randn(card, 4, math.prod(shapes[0])), (*randn(card, 2, 4, 2, 16), ints(card, [7, -1, 35, 3]))
    pool = pool.to(torch.float8_e4m3fn) if fp8 else pool
    expected = pool.clone()
    layers(*new, *views(expected))
    assert not torch.equal(pool.float(), expected.float())
    assert allocations(layers, *new, *views(pool)) == []
    assert torch.equal(pool.float(), expected.float())


def test_results_that_go_into_one_buffer_do_not_copy_it(card):
    def merge(partials, lses, out, lse):
        jitattn.combine_splits(partials, lses, out=out, lse=lse)

    buffer, inputs = (
        torch.zeros(9999, device=card),
        (randn(card, 3, 5, 2, 16).float(), randn(card, 3, 2, 5).float()),
    )
    out, lse = buffer[:160].view(5, 2, 16), buffer[-10:].view(2, 5)
    assert allocations(merge, *inputs, out, lse) in ([], [lse.shape])
    torch.testing.assert_close((out, lse), jitattn.combine_splits(*inputs), rtol=0, atol=0)


def test_a_compiled_store_writes_nothing_if_one_cache_is_wrong():
    _, kv, k_cache, v_cache, slots, *_ = paged_inputs("cpu", 3)
    before = k_cache.clone()
    with pytest.raises(ValueError, match=r"^v_cache must have shape"):
        torch.compile(jitattn.store_kv_cache, fullgraph=True, backend="eager")(
            *kv, k_cache, v_cache[1:], slots
        )
    assert torch.equal(k_cache, before)


@pytest.mark.gpu
def test_cuda_graphs_replay_every_operator():
    compiled = torch.compile(everything, fullgraph=True, mode="reduce-overhead")
    counters = torch._dynamo.utils.counters
    counters.clear()
    inputs = [make("cuda", 3) for make in MODELS.values()]
    tree_map_only(torch.Tensor, torch._dynamo.mark_static_address, inputs)
    for step in range(4):  # a warm-up, the capture, and two replays
        for tensors, make in zip(inputs, MODELS.values(), strict=True):
            for tensor, new in zip(tensors, make("cuda", 3), strict=True):
                tensor.copy_(new)
        theirs = copies(inputs)
        expected, hits = everything(theirs), jitattn.stats()["hits"]
        torch.testing.assert_close((compiled(inputs), inputs), (expected, theirs), rtol=0, atol=0)
        assert (jitattn.stats()["hits"] == hits) == (step >= 2), "only a replay runs no Python"
    assert not counters["inductor"]["cudagraph_skips"]


class Calls(TorchDispatchMode):
    """The first call of each of our ops."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "jitattn":
            self.seen.setdefault(op, copies(args))
        return op(*args, **kwargs or {})


def test_every_op_passes_opcheck(card, monkeypatch):
    with monkeypatch.context() as patch, Calls() as calls:
        for module in ("torch.compiler", "jitattn.ops._shared.dispatch"):
            patch.setattr(f"{module}.is_compiling", lambda: True)
        everything([make(card, 3) for make in MODELS.values()])
    assert {op.name() for op in calls.seen} == {f"jitattn::{name}" for name in OPS}
    # Tracing is the same on every device; the schema and the fake tensors' strides need not be.
    only = {"test_utils": ("test_schema", "test_faketensor")} if card == "cuda" else {}
    for op, args in calls.seen.items():
        assert set(torch.library.opcheck(op, args, **only).values()) == {"SUCCESS"}


def test_one_import_registers_every_op():
    """An exported program needs them before it can be loaded."""
    code = f"import torch, jitattn.torch_ops; print(all(hasattr(torch.ops.jitattn, x) for x in {OPS}))"
    assert support.python(code) == "True"


def test_the_first_use_in_a_process_may_be_traced():
    code = """if True:
        import torch, jitattn
        torch._dynamo.config.error_on_recompile = True
        @torch.compile(fullgraph=True, dynamic=True, backend="eager")
        def model(x):
            return jitattn.sol_attn(x, x, x)
        for tokens in (100, 333):
            x = torch.randn(1, tokens, 2, 128, dtype=torch.bfloat16)
            assert torch.equal(model(x), jitattn.sol_attn(x, x, x))
        print("equal")"""
    assert support.python(code) == "equal"


def test_metadata_from_outside_is_filled_in_and_held_to():
    def layer(meta, *inputs):
        return mla.flash_mla_with_kvcache(*inputs, 512, meta)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for n, stance in ((5, "default"), (6, "fail_on_recompile")):
        inputs, (meta, _) = dense_mla_inputs("cpu", n), mla.get_mla_metadata()
        with torch.compiler.set_stance(stance):
            results = [compiled(meta, *inputs) for _ in range(2)]
        assert (meta.config.b, meta.config.s_q, len(meta.num_splits)) == (n, n + 9, n + 1)
        torch.testing.assert_close(results, [layer(meta, *inputs)] * 2, rtol=0, atol=0)
    with pytest.raises(Exception, match="was first used with b="):
        torch.compile(layer, backend="eager")(meta, *dense_mla_inputs("cpu", 7))


def test_export_keeps_the_op_whole():
    class Model(torch.nn.Module):
        def forward(self, x):
            return jitattn.sol_attn(x, x, x)

    tokens = torch.export.Dim("tokens", min=2)
    program = torch.export.export(Model(), (randn("cpu", 1, 100, 2, 128),), dynamic_shapes=({1: tokens},))
    assert torch.ops.jitattn.sol_attn.default in [node.target for node in program.graph.nodes]
    check_against_eager(program.module(), Model(), [randn("cpu", 1, 333, 2, 128)])


@pytest.mark.parametrize("model", [model for model in MODELS if model is not fp8_mla])
def test_gradients_are_refused(model):
    first, *rest = MODELS[model]("cpu", 3)
    with pytest.raises(RuntimeError, match="requires a gradient"):
        torch.compile(model, fullgraph=True, backend="eager")(first.requires_grad_(), *rest)


def test_a_compiled_call_reports_bad_input_as_an_eager_one_does():
    x = randn("cpu", 1, 100, 2, 128)
    compiled = torch.compile(jitattn.sol_attn, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="sink_tokens must be from 0 to T = 100"):
        compiled(x, x, x, sink_tokens=101)


def test_the_manuals_example_runs():
    example, scope = (support.ROOT / "docs/integrations.md").read_text().split("```python")[1], {}
    with torch.compiler.set_stance(force_backend="aot_eager"):
        exec(example.partition("```")[0], scope)
    assert scope["out"].shape == (1, 777, 2, 128)
