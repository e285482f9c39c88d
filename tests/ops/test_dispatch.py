"""What every operator gets from its declaration: the memo, binding by name, the op, and version counters."""

import ast
import importlib
import inspect
from functools import partial
from typing import NamedTuple

import calls
import pytest
import support
import torch
from features import CODED, PLAIN, SIZES, Kernel, packed, paged
from test_launches import launches as launches
from test_launches import signature

import jitattn
from jitattn import mla
from jitattn.core import arch
from jitattn.ops._shared import fields, torch_private
from jitattn.ops._shared.dispatch import Dispatcher
from jitattn.ops._shared.plans import Plan
from jitattn.ops.combine.call import Call as CombineCall
from jitattn.ops.combine.config import LAUNCHER
from jitattn.runtime import manager, registry

OPS = list(registry.built_in())
APIS = [importlib.import_module(f"{package}.api") for package in dict.fromkeys(registry.built_in().values())]


@pytest.fixture(params=["tested torch", "other torch"])
def any_torch(request, monkeypatch):
    if request.param == "other torch":
        monkeypatch.setattr(torch_private, "is_tested", False)


def shifted(x):
    """The same values, shape and strides, one element further on."""
    span = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return x.new_empty(span + 1).as_strided(x.shape, x.stride(), 1).copy_(x)


def spaced(x):
    return torch.stack([x, x], -1)[..., 0]


def padded(x):
    return torch.cat([x, x], -1)[..., : x.shape[-1]]


def longer(x):
    return torch.cat([x, x])


def with_gradient(x):
    return x.detach().requires_grad_(x.is_floating_point())


def variations(call):
    """The call with each of its arguments changed, one at a time."""
    for where, value in [*enumerate(call.args), *call.keywords.items()]:
        changes = [shifted, spaced, padded, longer, with_gradient, torch.Tensor.double, lambda x: None]
        if not torch.is_tensor(value):
            changes = [float, lambda x: x + 1, lambda x: not x] if type(value) in (int, bool) else []
        for change in changes:
            args, keywords = list(call.args), dict(call.keywords)
            (args if isinstance(where, int) else keywords)[where] = change(value)
            yield f"{change.__name__} of {where}", partial(call.func, *args, **keywords)


def outcome(call, launches):
    """The refusal, or what each launch gets. A tensor or an address that the call owns is told by name."""
    given = [*call.args, *call.keywords.values()]
    owners = {x.data_ptr(): f"argument {i}" for i, x in enumerate(given) if torch.is_tensor(x)}

    def describe(x):
        if torch.is_tensor(x):
            return owners.get(x.data_ptr()), x.shape, x.stride(), x.dtype, x.data_ptr() % 16
        return owners.get(x, "an address") if type(x) is int and x > 2**20 and x != 2**30 else x

    launches.clear()
    try:
        call()
    except (TypeError, ValueError, RuntimeError) as refusal:
        return repr(refusal)
    return [(variant, [*map(describe, values)]) for variant, values in launches]


@pytest.mark.parametrize("op", OPS)
def test_a_remembered_plan_changes_no_call(op, launches, any_torch):
    """After a call that differs in one thing, a call is served or refused as it is with no plans."""
    for call, _ in getattr(calls, op)("cpu"):
        for name, varied in variations(call):
            manager.forget_calls()
            alone = outcome(varied, launches)
            manager.forget_calls()
            call()
            assert outcome(varied, launches) == alone, name


@pytest.mark.parametrize("op", OPS)
def test_a_repeated_call_skips_its_checks(op, launches, any_torch, monkeypatch):
    for call, _ in getattr(calls, op)("cpu"):
        first = outcome(call, launches)
        with monkeypatch.context() as patch:
            patch.delattr(Dispatcher, "_serve_anew")
            assert outcome(call, launches) == first and isinstance(first, list)


@pytest.mark.compiler
def test_a_q_that_is_off_its_boundary_is_copied_after_one_that_is_not(launches):
    case = paged(PLAIN, SIZES["decode"])
    for q in (case["q"], shifted(case["q"]), case["q"]):
        jitattn.paged_attention(**case | {"q": q})
        variant, values = launches[-1]
        passed = dict(zip(signature(variant), values, strict=True))["q"]
        assert passed.data_ptr() % 16 == 0 and torch.equal(passed, q)
        assert (passed is q) == (q is case["q"])


def test_one_tensor_in_two_fields_is_not_taken_for_two(launches, any_torch):
    q, k, v = calls.randn("cpu", 3, 1, 70, 1, 128)
    for given in ((q, q, q), (q, k, v), (q, k, k), (q, q, q)):
        launches.clear()
        jitattn.sol_attn(*given)
        assert [id(x) for x in launches[0][1] if torch.is_tensor(x) and x.shape == q.shape] == [
            *map(id, given)
        ]


@pytest.mark.compiler
def test_one_plan_serves_every_scale_of_a_store(launches, monkeypatch):
    (k, v), caches = calls.randn("cpu", 2, 3, 2, 16), calls.randn("cpu", 2, 5, 4, 2, 16, dtype=calls.FP8)
    store = partial(jitattn.store_kv_cache, k, v, *caches, torch.arange(3))
    store(0.5, 2)
    monkeypatch.delattr(Dispatcher, "_serve_anew")
    store(0.25, 3)
    passed = dict(zip(signature(launches[-1][0]), launches[-1][1], strict=True))
    assert (passed["k_scale"], passed["v_scale"]) == (0.25, 3)
    with pytest.raises(ValueError, match="v_scale must be positive"):
        store(0.25, -3)


@pytest.mark.parametrize("kernels_of", ["sm89", "sm120"])
@pytest.mark.parametrize(
    ("function", "make"), [(jitattn.paged_attention, paged), (jitattn.varlen_attention, packed)]
)
def test_few_rows_take_the_decode_kernel_and_many_the_prefill_kernel(launches, kernels_of, function, make):
    """Only a decode's kernel folds its tile to 16 rows."""

    def folds(tokens):
        function(**make(PLAIN, [(tokens, 700), (1, 90)]))
        *_, params = [variant.params for variant, _ in launches if "warp_rows" in variant.params]
        launches.clear()
        return params.get("folds", False)

    with arch.use_kernels_of(kernels_of):
        assert [folds(tokens) for tokens in (1, 4, 300)] == [True, True, False]


@pytest.mark.parametrize(
    ("kernel", "decodes_on"),
    [(PLAIN, "sm80"), (CODED, "sm80"), (Kernel("bf16", 256), "sm90"), (CODED._replace(head_dim=256), "sm80")],
    ids=str,
)
def test_hopper_decodes_on_mma_sync_unless_heads_are_wide_and_of_16_bits(launches, kernel, decodes_on):
    """Four query heads share a KV head, so four tokens fill a decode's 16 rows."""
    with arch.use_kernels_of("sm90"):
        for tokens in (1, 4, 5):
            jitattn.paged_attention(**paged(kernel, [(tokens, 700), (1, 90)]))
    families = [variant.builder.removesuffix(":build").rpartition(".")[2] for variant, _ in launches]
    assert families == [decodes_on, decodes_on, "sm90"]


@pytest.mark.parametrize("window", [(-1, 0), (-1, 3), (3, -1), (0, 0), [2, 5]], ids=str)
@pytest.mark.parametrize(
    ("function", "make"), [(jitattn.paged_attention, paged), (jitattn.varlen_attention, packed)]
)
def test_a_traced_call_keeps_either_side_of_its_window(function, make, window):
    torch.compiler.reset()
    case = make(PLAIN, [(20, 30)])
    traced = torch.compile(lambda: function(**case, window_size=window), fullgraph=True, backend="aot_eager")
    assert torch.equal(traced(), function(**case, window_size=window))
    assert not torch.equal(traced(), function(**case))


def writers(device):
    """Each call that writes tensors of its caller, with those tensors."""
    new, ints = partial(calls.randn, device), partial(torch.tensor, dtype=torch.int32, device=device)
    q, starts, one = new(4, 2, 128), ints([0, 4]), ints([9])
    out, cache = new(4, 2, 128), new(1, 16, 2, 128)
    options = {"cu_seqlens_q": starts, "max_seqlen_q": 4, "cache_seqlens": one}
    yield partial(jitattn.paged_attention, q, cache, cache, out=out, **options), [out]
    yield partial(jitattn.varlen_attention, q, q, q, starts, starts, 4, 4, out=out), [out]

    lse, partials = new(2, 4, dtype=torch.float32), (new(3, 4, 2, 128), new(3, 2, 4, dtype=torch.float32))
    for given in ({"out": out}, {"lse": lse}, {"out": out, "lse": lse}):
        yield partial(jitattn.combine_splits, *partials, **given), list(given.values())

    for dtype in (torch.bfloat16, calls.FP8):
        caches = [new(1, 16, 2, 128, dtype=dtype) for _ in "kv"]
        yield partial(jitattn.store_kv_cache, q, q, *caches, ints([0, 1, 2, 3])), caches

    q, keys, indices = new(1, 1, 4, 576), new(1, 64, 1, 576), ints([[[0, 5]]])
    rest, sparse = (512, *mla.get_mla_metadata(one, 4, 1)), {"is_fp8_kvcache": True, "indices": indices}
    for out in (new(1, 1, 4, 512), new(1, 1, 4, 1024)[..., :512]):
        decode = partial(mla.flash_mla_with_kvcache, q, out=out)
        yield partial(decode, keys, ints([[0]]), one, *rest), [out]
        yield partial(decode, mla.quantize_k_cache(keys), None, None, *rest, **sparse), [out]
        yield partial(mla.flash_mla_sparse_fwd, q[0], keys[0], indices, 0.1, out=out[0]), [out]


def check_versions(device, wrap=lambda call: call):
    for call, written in writers(device):
        read = [x for x in call.args if torch.is_tensor(x) and all(x is not y for y in written)]
        run, unwritten = wrap(call), [x._version for x in read]
        for _ in range(2):  # the second takes the remembered plan
            before = [x._version for x in written]
            run()
            assert all(x._version > old for x, old in zip(written, before, strict=True)), call.func
        assert [x._version for x in read] == unwritten, call.func


def test_writes_bump_version_counters(device, any_torch):
    check_versions(device)


def test_a_plan_bumps_version_counters(launches, any_torch):
    check_versions("cpu")


def test_a_traced_call_bumps_version_counters():
    def compiled(call):
        torch.compiler.reset()
        return torch.compile(lambda: call(), fullgraph=True, backend="aot_eager")

    check_versions("cpu", compiled)


def test_tensors_of_inference_mode_can_be_written(device, any_torch):
    with torch.inference_mode():
        for call, written in writers(device):
            for x in written:
                x.view(torch.uint8).zero_()
            call()
            assert all(x.view(torch.uint8).any() for x in written), call.func


def test_backward_notices_that_a_saved_tensor_was_overwritten(device):
    call, (out,) = next(writers(device))
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    call()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"count_step": 0}, "gives no value for limit"),
        ({"count_step": 0, "limit": 1, "limits": 1}, "has no parameter limits"),
        ({"count_step": 0, "limit": 1, "out": torch.zeros(1)}, "keeps no tensor"),
    ],
)
def test_a_plan_that_does_not_fit_its_launcher_is_refused(launches, values, message):
    call = CombineCall(torch.zeros(1), *[None] * 6)
    with pytest.raises(TypeError, match=message):
        Plan(fields.fields_of(CombineCall), call, call, {}).launch(print, LAUNCHER, **values)


def test_a_field_of_another_type_is_refused():
    class Call(NamedTuple):
        q: torch.Tensor
        scale: torch.Tensor | float

    with pytest.raises(TypeError, match="field scale cannot be"):
        fields.fields_of(Call)


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.__name__)
def test_an_argument_that_is_passed_by_position_lands_in_its_field(api):
    """Public functions fill a call by position, which is quicker than by keyword."""
    made = 0
    for node in ast.walk(ast.parse(inspect.getsource(api))):
        kind = vars(api).get(ast.unparse(node.func)) if isinstance(node, ast.Call) else None
        for name, value in zip(kind._fields, node.args, strict=False) if hasattr(kind, "_fields") else ():
            if isinstance(value, ast.Name) and value.id in kind._fields:
                made += 1
                assert value.id == name
    assert made


def test_a_first_call_waits_for_no_import_once_torch_is_imported():
    code = """if True:
        import sys, torch
        from jitattn import sol_attn
        before = set(sys.modules)
        sol_attn(*torch.ones(3, 1, 64, 1, 128, dtype=torch.bfloat16))
        print([name for name in set(sys.modules) - before if name.startswith("jitattn")])"""
    assert support.python(code) == "[]"
