"""Every launch's positional arguments against its launcher's signature, with no GPU and no compile.

The real launch code runs on CPU tensors that claim to be on a GPU, and stand-ins record what it passes.
"""

import functools
import importlib
import inspect
import itertools

import calls
import pytest
import support
import torch

import jitattn
from jitattn.core import arch
from jitattn.ops.sol_attn import plan as sol_plan
from jitattn.runtime import manager, registry

pytestmark = pytest.mark.compiler

DEVICE = 99  # no real one, so that what the launch code remembers by device spoils no other test
DTYPES = {
    "BFloat16": torch.bfloat16,
    "Float16": torch.float16,
    "Float32": torch.float32,
    "Float8E4M3FN": torch.float8_e4m3fn,
    "Uint8": torch.uint8,
    "Int32": torch.int32,
    "Int64": torch.int64,
}


@pytest.fixture
def launches(monkeypatch):
    """The list of `(variant, arguments)` that calls add to."""
    seen = []

    def load_variants(self, key, variants):
        return tuple(lambda *values, variant=each: seen.append((variant, values)) for each in variants)

    monkeypatch.setattr(manager.Manager, "load_variants", load_variants)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda self: DEVICE, raising=False)
    monkeypatch.setattr(arch, "_card", lambda device: "sm90")
    monkeypatch.setattr(arch, "sm_count", lambda device: calls.SM_COUNT)
    yield seen
    manager.forget_calls()


@functools.cache
def signature(variant):
    """`{name: fake argument}` for what a call passes, which is all but the stream."""
    module, _, builder = variant.builder.partition(":")
    launcher, fakes = getattr(importlib.import_module(module), builder)(**variant.params)
    *named, _ = zip(inspect.signature(launcher).parameters, fakes, strict=True)
    return dict(named)


def check_tensor(name, fake, value, symbols):
    assert isinstance(value, torch.Tensor), f"{name} must be a tensor"
    assert value.dtype == DTYPES[fake.element_type.__name__], f"{name}'s dtype"
    assert value.dim() == len(fake.shape), f"{name}'s rank"
    for size, stride, n, step in zip(fake.shape, fake.stride, value.shape, value.stride(), strict=True):
        for wanted, given in ((size, n), (stride, step))[: 1 + (n > 1)]:
            if isinstance(wanted, int):
                assert given == wanted, f"{name}'s shape or strides"
            else:
                assert given % wanted.divisibility == 0, f"{name}'s alignment"
        if not isinstance(size, int):
            assert symbols.setdefault(id(size), n) == n, f"{name} disagrees with another tensor on a size"


def check_scalar(name, fake, value):
    kind = type(fake).__name__
    assert type(value) is {"Boolean": bool, "Float32": float}.get(kind, int), f"{name} must be an {kind}"
    assert kind != "Int32" or -(2**31) <= value < 2**31, f"{name} overflows"


def check(variant, values, expected, result, scratch):
    """A tensor that `expected` does not name is scratch: it must be none of those that it does."""
    fakes, symbols = signature(variant), {}
    assert len(values) == len(fakes), f"{variant} takes {list(fakes)}"
    expected = {name: x(result) if callable(x) else x for name, x in expected.items()}
    expected = {name: x.data_ptr() if torch.is_tensor(x) else x for name, x in expected.items()}
    if "q_copy" not in fakes:  # what Sol-Attn's router has copied takes the inputs' place
        expected |= {name: scratch[f"{name}_copy"] for name in "qkv" if scratch.get(f"{name}_copy")}
    for (name, fake), value in zip(fakes.items(), values, strict=True):
        if fake is None:
            assert value is None, f"{name} must be None"
        elif hasattr(fake, "element_type"):
            check_tensor(name, fake, value, symbols)
            if name in expected:
                assert value.data_ptr() == expected[name], f"{name} is another tensor"
            else:
                assert value.data_ptr() not in expected.values(), f"{name} must be scratch"
                if name not in ("out", "lse"):  # of Sol-Attn, whose combine has its own
                    assert scratch.setdefault(name, value) is value, f"{name} differs between launches"
        else:
            check_scalar(name, fake, value)
            assert name in expected, f"calls.py gives no value for {name} of {variant}"
            wanted = expected[name] if isinstance(expected[name], range) else [expected[name]]
            assert value in wanted, f"{name} is {value}, not {expected[name]}"
            if wanted is calls.SCRATCH:
                assert scratch.setdefault(name, value) == value, f"{name} is other scratch"


def recorded(op, launches):
    """The arguments of `check` for each launch of each of an operator's calls."""
    for call, expected in getattr(calls, op)("cpu"):
        launches.clear()
        result, scratch = call(), {}
        assert launches, "the reference served this call"
        yield from [(variant, values, expected, result, scratch) for variant, values in launches]


@pytest.mark.parametrize("kernels_of", arch.TARGETS)
@pytest.mark.parametrize("op", registry.built_in())
def test_every_launch_fits_its_launcher(op, kernels_of, launches):
    operator, reached = registry.find(op), set()
    with arch.use_kernels_of(kernels_of):
        for config in operator.config_names(kernels_of):
            with operator.force(config):
                for launch in recorded(op, launches):
                    check(*launch)
                    reached.add(launch[0].builder)
    needed = {x.builder for x in support.every_choice(op, kernels_of)[1]}
    assert reached == needed, "calls.py needs a call for each builder"


@pytest.mark.parametrize("op", registry.built_in())
def test_two_arguments_that_change_places_are_noticed(op, launches):
    differing, noticed = set(), set()
    # The two share a launcher, and neither uses all of its parameters.
    ops = ["paged_attention", "varlen_attention"] if op in ("paged_attention", "varlen_attention") else [op]
    for variant, values, *rest in [launch for each in ops for launch in recorded(each, launches)]:
        check(variant, values, *rest)
        names = list(signature(variant))
        for i, j in itertools.combinations(range(len(values)), 2):
            swapped = list(values)
            swapped[i], swapped[j] = values[j], values[i]
            if op != "sol_attn" or {names[i], names[j]} != {"counts", "count_step"}:  # both always 0
                differing.add((names[i], names[j]))
            try:
                check(variant, swapped, *rest)
            except AssertionError:
                noticed.add((names[i], names[j]))
    assert noticed == differing


def test_sol_attn_merges_in_pieces_past_the_combines_limit(launches, monkeypatch):
    monkeypatch.setattr(sol_plan, "MAX_ELEMENTS", 500 * 3 * 128)
    out = jitattn.sol_attn(*calls.randn("cpu", 3, 2, 700, 3, 128), kv_splits=3).flatten(0, 1)
    _, attention, *merges = (dict(zip(signature(variant), x, strict=True)) for variant, x in launches)
    partials, lses = attention["out"].flatten(1, 2), attention["lse"].flatten(2)
    assert len(partials) == 3
    for start, merge in zip((0, 500, 1000), merges, strict=True):
        rows = slice(start, start + 500)
        for name, view in (
            ("out_partial", partials[:, rows]),
            ("lse_partial", lses[..., rows]),
            ("out", out[rows]),
        ):
            assert merge[name].is_set_to(view), name
        assert merge["limit"] == 3
