"""Keys, fields, and the way of one call through `Operator.load`."""

import gc
import random
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import values
from toys import FILL, TOY

import jitattn
from jitattn import Choice, CompileManager, Config, JitAttnError, KernelKey, Operator, Size, Variant
from jitattn.core import arch
from jitattn.core.errors import counted
from jitattn.runtime import manager, registry
from jitattn.shapes.needs import needed_by_calls

pytestmark = pytest.mark.usefixtures("gpus", "compiles")


@given(st.integers(1, 2**31 - 1))
def test_numpy_integers_and_tensors_give_the_same_key(length):
    spellings = [length, np.int32(length), np.int64(length), np.array(length), torch.tensor(length)]
    keys = {KernelKey("toy", "sm90", tokens=spelling, head_dim=spelling) for spelling in spellings}
    assert len(keys) == 1 and type(keys.pop().tokens) is int


@pytest.mark.parametrize("length", [5.5, "5", True, None, torch.tensor(5.0), torch.tensor([5, 6])])
def test_other_lengths_are_a_type_error_that_names_the_field(length):
    with pytest.raises(TypeError, match="tokens must be an integer"):
        TOY.load(0, 1, length, "bf16", False)


def test_a_call_keeps_no_tensor_alive():
    length = torch.tensor(500)
    assert TOY.load(0, 1, length, "bf16", False) == TOY.load(0, 1, np.int64(500), torch.bfloat16, 0)
    reference = weakref.ref(length)
    del length
    assert reference() is None


def test_a_key_normalises_and_prints_as_code():
    key = KernelKey("toy", "H100", 2, 300, dtype=torch.float16, causal=True)
    assert (key.arch, key.target, key.batch, key.heads, key.dtype, key["causal"]) == (
        ("sm90", "sm_90a", 2, 1, "fp16", True)
    )
    assert eval(repr(key)) == key
    assert values(CompileManager().load(key)) == [1, 41]
    assert values(CompileManager().load(KernelKey("toy", "sm90"))) == [1, 10]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: TOY.load(0, 1, 5), TypeError, r"takes \(device_index, batch, tokens, dtype, causal\)"),
        (lambda: TOY.load(0, 0, 5, "bf16", False), ValueError, "batch must be from 1"),
        (lambda: TOY.load(0, 1, 5, "fp32", False), ValueError, "dtype cannot be 'fp32'"),
        (lambda: TOY.load(None, 1, 5, "bf16", False), TypeError, "device_index, .* CPU tensor"),
        (lambda: CompileManager().load(KernelKey("tooy", "90")), ValueError, "did you mean 'toy'"),
        (
            lambda: CompileManager().load(KernelKey("toy", "90", casual=1)),
            ValueError,
            "did you mean 'causal'",
        ),
        (lambda: CompileManager().load(KernelKey("fill", "90")), ValueError, "needs value"),
        (lambda: CompileManager().load(KernelKey("paged_attention", "90")), ValueError, "needs head_dim$"),
        (lambda: CompileManager(on_miss="eror"), ValueError, "did you mean 'error'"),
        (lambda: KernelKey("toy", "sm75"), ValueError, "unsupported architecture 'sm75'"),
        (lambda: Variant("m:f", tile=(64, 64)), TypeError, "tile must be a str"),
        (lambda: Operator("toy", lambda _: [], {}), ValueError, "already defined"),
        (lambda: Operator("Bad", lambda _: [], {}), ValueError, "lower-case"),
        (lambda: Operator("bad", lambda _: [], {"tokens": Choice(1)}), TypeError, "must be a Size"),
        (lambda: Operator("bad", lambda _: [], {}, problem="make"), ValueError, "problem is named"),
        (lambda: Config("tall", tile=(64, 64)), TypeError, "tile must be a str"),
        (lambda: Config(64), TypeError, "name must be a string"),
        (lambda: Config("tall", rows=1)["row"], KeyError, "row"),
        (lambda: Operator("odd", max, {}, configs=[64]).load(0), TypeError, "must be a jitattn.Config"),
        (lambda: Operator("odd", max, {}, configs=[]).load(0), ValueError, "has no config"),
        (lambda: Operator("odd", max, {}, configs=[Config("a")] * 2).load(0), ValueError, "the same name"),
        (lambda: Size(min=9, max=15, multiple_of=8), ValueError, "no size"),
        (lambda: Choice(1, 2, default=3), ValueError, "default cannot be 3"),
        (lambda: arch.of_capability(7, 5), JitAttnError, "7.5 is not supported; use one of sm80"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_count_agrees_with_its_noun():
    texts = [counted(n, noun) for n in (0, 1) for noun in ("entry", "class", "case")]
    assert texts == ["0 entries", "0 classes", "0 cases", "1 entry", "1 class", "1 case"]


def test_a_thousand_lengths_keep_artifacts_and_memory_flat(store, monkeypatch):
    monkeypatch.setattr(manager, "MEMO_SIZE", 100)

    def memory_after(lengths):
        for length in lengths:
            assert TOY.load(0, 1, length, "bf16", False)[1]() == 10 + (length >= 100) + (length >= 1000)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    memory_after(range(1, 1001))
    tracemalloc.start()
    try:
        growth = -memory_after(range(2000, 3000)) + memory_after(range(3000, 9000))
    finally:
        tracemalloc.stop()
    assert growth < 20_000
    assert len(list(store.names())) == jitattn.stats()["loaded"] == 4


def test_twenty_variants_each_run_their_own_code():
    order = random.Random(0).sample(range(41, 61), 20)
    for value in order:
        assert values(FILL.load(0, value)) == [value]
        gc.collect(0)
    again = CompileManager(on_miss="error")
    for value in sorted(order):
        assert (
            values(again.load(KernelKey("fill", "sm90", value=value)))
            == values(FILL.load(0, value))
            == [value]
        )


def test_a_users_configs_are_planned_and_classed_by_the_fields():
    configs = [Config("small", rows=16), Config("large", rows=32)]
    fields = {"tokens": Size(edges=(100,)), "dtype": Choice("bf16", "fp16")}
    rows = Operator(
        "rows", lambda _, config: [Variant("toys.fill:build", value=config["rows"])], fields, configs=configs
    )
    config, functions = rows.select(0, 5, torch.float16)
    assert (config, values(functions)) == (configs[0], [16])
    assert sorted(rows.tunable_classes(rows.every_key("sm90"))) == [
        f"tokens={band} dtype={dtype}" for band in ("1..99", "100..") for dtype in ("bf16", "fp16")
    ]
    assert jitattn.warmup({"arch": "sm90", "kernels": [{"op": "rows"}]}, candidates=True)["built"] == 1
    assert (
        repr(configs[0]) == "Config(name='small', family='', settings=(('rows', 16),))"
    )  # records hold this


def test_an_undeclared_edge_still_gives_the_rules_kernels():
    loose = Operator("loose", lambda key: [Variant("toys.fill:build", value=key.tokens)], {"tokens": Size()})
    assert [values(loose.load(0, tokens)) for tokens in (1, 2, 1)] == [[1], [2], [1]]


def test_the_target_follows_the_device(compiles):
    FILL.load(1, 7)
    assert compiles.done == ["sm_120a 7"]
    FILL.load(0, 7)
    assert compiles.done == ["sm_120a 7", "sm_90a 7"]


def test_emulation_changes_the_rules_arch_but_not_the_target(compiles):
    by_arch = Operator("by_arch", lambda key: [Variant("toys.fill:build", value=int(key.arch[2:]))], {})
    assert values(by_arch.load(0)) == [90]
    with arch.use_kernels_of("sm120"):
        assert (arch.device_arch(0), values(by_arch.load(0))) == ("sm120", [120])
    assert (arch.device_arch(0), values(by_arch.load(0))) == ("sm90", [90])
    assert compiles.done == ["sm_90a 120", "sm_90a 90"]


@given(
    edges=st.lists(st.integers(1, 80), max_size=5).map(tuple),
    step=st.integers(1, 9),
    ends=st.tuples(st.integers(1, 80), st.integers(1, 80)).map(sorted),
)
def test_a_cover_has_one_allowed_size_of_every_bucket_in_the_range(edges, step, ends):
    def bucket(size):
        return sum(size >= edge for edge in edges)

    allowed = [size for size in range(ends[0], ends[1] + 1) if size % step == 0]
    cover = Size(multiple_of=step, edges=edges).cover(*ends)
    assert set(cover) <= set(allowed)
    assert [bucket(size) for size in cover] == sorted({bucket(size) for size in allowed})


@pytest.mark.parametrize(("op", "sizes"), [("sol_attn", {"splits": 1}), ("mla_decode", {})])
def test_a_key_may_omit_fields_that_do_not_change_its_kernels(op, sizes):
    built_in = registry.find(op)
    key = KernelKey(op, "sm90", batch=2, tokens=4096, heads=12, dtype="bf16", **sizes)
    needed = {item.variant for item in needed_by_calls({"arch": "sm90", "kernels": [{"op": op, **sizes}]})}
    assert set(built_in.rule(built_in.complete(key))) == needed


def test_omitted_fields_that_matter_only_together_are_asked_for():
    flag = Choice(0, 1, default=jitattn.ALL)
    both = Operator(
        "both", lambda key: [Variant("m:f", on=key["a"] & key["b"])], {"a": flag, "idle": flag, "b": flag}
    )
    with pytest.raises(ValueError, match=r"needs a and b$"):
        both.complete(KernelKey("both", "sm90"))


def test_a_repeated_call_with_a_torch_dtype_does_not_ask_the_rule_again(monkeypatch):
    first = TOY.load(0, 1, 5, torch.float16, False)
    monkeypatch.setattr(TOY, "variants", None)
    assert TOY.load(0, 1, 5, torch.float16, False) is first


def test_a_key_takes_a_torch_dtype_in_any_dtype_field():
    import torch

    key = KernelKey("combine", "sm90", dtype=torch.float32, out_dtype=torch.bfloat16)
    assert key == KernelKey("combine", "sm90", dtype="fp32", out_dtype="bf16")
