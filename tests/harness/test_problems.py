"""The generators of problems and the lists of sizes over them, with the reference in the kernels' place."""

import dataclasses
import itertools
import math
import random
from functools import partial
from types import SimpleNamespace

import pytest
import support
import torch

from jitattn import Choice, KernelKey
from jitattn.core import arch
from jitattn.harness import measures, problems, timing
from jitattn.harness.measures import Limits
from jitattn.harness.problem import MAX_TUNED_BYTES
from jitattn.harness.problems import mla_decode, mla_sparse, traffic
from jitattn.harness.problems.paged_attention import Step
from jitattn.harness.selftest.judge import judge
from jitattn.harness.tune import measure, samples
from jitattn.harness.tune import stopwatch as real
from jitattn.runtime import registry
from jitattn.shapes import needs

SMALL = [
    (
        "sol_attn",
        {"batch": 2, "tokens": 700, "heads": 5, "splits": 2, "dtype": "fp16", "thresh_type": "exact"},
    ),
    ("sol_attn", {"batch": 1, "tokens": 37, "heads": 1, "splits": 1, "thresh_type": "diag"}),
    ("sol_attn", {"tokens": 300, "splits": 1, "thresh_type": "diag", "precision": "int8"}),
    ("sol_attn", {"tokens": 300, "splits": 1, "thresh_type": "diag", "head_dim": 64}),
    ("mla_decode", {"batch": 9, "tokens": 2, "heads": 3, "dtype": "fp8", "page_size": 16}),
    ("mla_decode", {"batch": 1, "tokens": 1, "heads": 16, "dtype": "fp16", "page_size": 128}),
    ("mla_sparse_decode", {"batch": 5, "tokens": 2, "heads": 4, "topk": 70, "head_dim": 512}),
    ("mla_sparse_decode", {"batch": 1, "tokens": 1, "heads": 4, "topk": 300, "head_dim": 576}),
    ("mla_sparse_decode", {"batch": 2, "heads": 4, "topk": 70, "head_dim": 512, "kv_format": "V41_FP4"}),
    ("mla_sparse_prefill", {"tokens": 9, "heads": 4, "topk": 70, "head_dim": 576}),
    (
        "paged_attention",
        {"batch": 3, "tokens": 200, "heads": 6, "splits": 0, "head_dim": 64, "page_size": 16},
    ),
    ("paged_attention", {"batch": 9, "tokens": 2, "heads": 7, "splits": 3, "head_dim": 128, "page_size": 5}),
    (
        "paged_attention",
        {"batch": 2, "tokens": 70, "heads": 4, "splits": 0, "head_dim": 72, "page_size": 16}
        | {"kv_dtype": "fp8", "softcap": True},
    ),
    ("varlen_attention", {"batch": 3, "tokens": 200, "heads": 2, "head_dim": 192, "value_dim": 128}),
    ("varlen_attention", {"batch": 9, "tokens": 5, "heads": 8, "head_dim": 64, "softcap": True}),
]
OPS = sorted({op for op, _ in SMALL})
SMALL_KEYS = [registry.find(op).complete(KernelKey(op, "sm90", **fields)) for op, fields in SMALL]


def cases_of(key, ranged=()):
    return problems.module_of(key.op).TUNE[key.op].cases(key, ranged)


def selftest_of(op):
    return problems.module_of(op).selftest()[op]


def key_of(sizes, family="sm90"):
    return KernelKey(arch=family, **sizes.entry())


@pytest.fixture
def short_contexts(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(mla_decode, "CONTEXTS", (40, 100))
    monkeypatch.setattr(mla_sparse, "CONTEXT", 128)
    monkeypatch.setattr(traffic, "MAX_CONTEXT", 300)


@pytest.fixture
def selected(monkeypatch):
    """The fields of each call, which the reference then serves."""
    calls = []

    def select(operator, device, *values):
        calls.append({"op": operator.name, **dict(zip(operator.fields, values, strict=True))})
        return None, None

    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(arch, "sm_count", lambda device: 132)
    monkeypatch.setattr(type(registry.find("combine")), "select", select)
    return calls


def test_every_built_in_operator_has_problems():
    assert list(problems.OPERATORS) == list(registry.built_in())


@pytest.mark.parametrize("op", problems.OPERATORS)
def test_selftests_cases_pass_on_the_reference_and_reach_their_variants(op, selected):
    """Those are all of an operator's, except where features multiply them: there a shapes file lists some."""
    operator, cases = registry.find(op), selftest_of(op)
    for name, sizes in cases.items():
        assert (row := judge(sizes, "cpu"))["status"] == "ok", (name, row)
        assert operator.complete(KernelKey(arch="sm90", **selected[-1])) == operator.complete(key_of(sizes))

    choices = {name: list(x.values) for name, x in operator.fields.items() if isinstance(x, Choice)}
    splits = {"splits": [1, 2, 4]} if "splits" in operator.fields else {}
    for family in ("sm80", "sm90", "sm100", "sm120"):
        reached = {x.token for sizes in cases.values() for x in operator.rule(key_of(sizes, family))}
        if op in ("paged_attention", "varlen_attention"):
            listed = needs.needed_by_calls(support.ROOT / "tests/ops/feature_kernels.yaml", family)
            assert {x.variant.token for x in listed if x.op == op} <= reached
            assert reached <= {x.variant.token for x in listed}
        else:
            needed = needs.needed_by_calls({"arch": family, "kernels": [{"op": op, **choices, **splits}]})
            assert reached == {x.variant.token for x in needed}


def skewed(result, factor):
    first = measures.tensors(result)[0]
    first.copy_(first * factor)
    return result


@pytest.mark.parametrize("op", problems.OPERATORS)
def test_each_operators_first_case_notices_an_error_of_three_percent(op):
    made = next(iter(selftest_of(op).values())).make("cpu")
    wrong = made._replace(call=partial(lambda: skewed(made.call(), 1.03)))
    assert judge(SimpleNamespace(make=lambda device: wrong), "cpu")["status"] == "wrong"


def test_an_error_in_one_long_request_is_not_hidden_by_the_short_ones():
    sizes = selftest_of("paged_attention")["bf16 D=128 one long decode"]
    made = sizes.make("cpu")
    out, lse = made.call()
    out[sizes.lengths.index(max(sizes.lengths))] *= 1.03
    assert made.worst((out, lse)).share > 1


def test_late_keys_raise_every_rows_maximum_by_more_than_a_kernel_may_leave_unscaled():
    torch.manual_seed(0)
    q, k = selftest_of("varlen_attention")["bf16 D=128/128 late"].make("cpu").call.args[:2]
    scores = q[:150, 0].float() @ k[:777, 0].float().T / math.sqrt(128)
    assert (scores.amax(1) - scores[:, :256].amax(1)).median() > 8 * math.log(2)


@pytest.mark.parametrize("limits", [Limits(l2=0.1), Limits(cosine=0.1), Limits(0.1, 0.1)])
def test_infinities_must_coincide_and_nan_never_passes(limits):
    def share(*values):
        (found,) = limits.measure("x", torch.tensor(values), torch.tensor([1, math.inf]))
        return found.share

    assert share(1, math.inf) == 0 < share(1.01, math.inf) < 1
    for wrong in ([1, -math.inf], [1, 0.0], [math.inf, math.inf], [math.nan, math.inf], [2, math.inf]):
        assert share(*wrong) > 1


@pytest.mark.parametrize("name", problems.BENCHMARKS)
def test_a_benchmarks_kernels_can_be_built_beforehand(name):
    cases = problems.module_of(name).bench(0)[name].cases
    assert needs.needed_by_calls({"arch": "sm90", "kernels": [sizes.entry() for sizes in cases.values()]})


def test_a_seed_decides_the_drawn_steps():
    first, again, other = (
        problems.module_of("drawn_steps").bench(seed)["drawn_steps"].cases for seed in (0, 0, 1)
    )
    assert len(first) == 60 and first == again and not set(first.values()) & set(other.values())


def test_drawn_steps_keep_to_their_bounds_and_span_them():
    draw = random.Random(0)
    kinds, steps = zip(
        *((kind, Step(**x)) for kind, x in (traffic.step(draw) for _ in range(1000))), strict=True
    )
    assert len(set(kinds)) == 9
    for step in steps:
        assert all(1 <= n <= min(2048, length) for n, length in zip(step.queries, step.lengths, strict=True))
        assert step.heads % step.kv_heads == 0 and step.cache_bytes() <= traffic.MAX_STEP_BYTES
    requests = [len(step.queries) for step in steps]
    assert (min(requests), max(max(step.lengths) for step in steps)) == (1, 131072)
    assert 240 < max(requests) <= 256
    assert {(x.head_dim, x.fp8) for x in steps} == set(itertools.product((64, 128, 256), (False, True)))


@pytest.mark.parametrize(
    ("step", "pairs", "keys"),
    [
        (Step((1, 3), (10, 5)), 10 + 3 + 4 + 5, 15),
        (Step((1, 3), (10, 5), window=(3, -1)), 4 + 3 + 4 + 4, 4 + 5),
        (Step((1, 1), (40, 33), shared=32), 73, 41),
    ],
)
def test_a_steps_work_counts_what_its_queries_see(step, pairs, keys):
    made = step.make("cpu")
    assert made.flops == 4 * pairs * 32 * 128
    assert made.bytes == 4 * 128 * (8 * keys + 32 * sum(step.queries))


@pytest.mark.parametrize("key", SMALL_KEYS, ids=lambda key: key.op)
def test_what_tune_times_calls_with_its_key_and_notices_an_error(key, short_contexts, selected):
    for sizes in cases_of(key).values():
        made = sizes.make("cpu")
        assert made.worst(made.call()).share <= 1
        assert made.worst(skewed(made.call(), 1.1 if key.dtype == "fp8" else 1.03)).share > 1
        assert registry.find(key.op).complete(KernelKey(arch="sm90", **selected[-1])) == key


@pytest.fixture
def tasks_of(monkeypatch):
    """The tasks of a shapes file for an operator, which is given one more candidate."""

    def tasks(op, shapes):
        operator = registry.find(op)
        own = operator.candidates

        def candidates(key):
            return [*own(key), dataclasses.replace(own(key)[0], name="another")]

        monkeypatch.setattr(operator, "candidates", candidates)
        requests = [request for request, _ in needs.entries([shapes], "sm90") if request.operator is operator]
        keys = [key for request in requests for key, _ in needs.served_keys(request, "sm90")]
        return samples.tasks(operator, requests, "sm90"), operator.tunable_classes(keys)

    return tasks


@pytest.mark.parametrize("op", OPS)
def test_open_ranges_get_a_few_workloads_in_every_class_that_reach_every_kernel(op, tasks_of):
    tasks, classes = tasks_of(op, support.ROOT / "examples/every-kernel.yaml")
    operator = registry.find(op)

    def kernels(keys):
        return {(x.name, *operator.variants(key, x)) for key in keys for x in operator.candidates(key)}

    assert [task.shape_class for task in tasks] == sorted(classes)
    for task in tasks:
        assert kernels(sample.key for sample in task.samples) == kernels(classes[task.shape_class])
        assert 1 <= sum(len(cases_of(key, ranged)) for key, ranged, timed in task.samples if timed) <= 24


@pytest.mark.parametrize("op", ["paged_attention", "varlen_attention"])
def test_every_class_times_its_prefill_kernel_since_that_is_what_a_record_admits(op, tasks_of):
    for task in tasks_of(op, {"kernels": [{"op": op, "head_dim": 128}]})[0]:
        assert any(key.tokens > 8 * key.batch for key, _, timed in task.samples if timed), task.shape_class


def test_a_users_exact_sizes_are_timed_and_an_open_one_follows_them(tasks_of):
    entry = {"op": "paged_attention", "batch": 24, "heads": 28, "head_dim": 128, "page_size": 256}
    tasks, _ = tasks_of("paged_attention", {"kernels": [entry]})
    keys = [sample.key for task in tasks for sample in task.samples]
    assert {(key.batch, key.heads, key["page_size"]) for key in keys} == {(24, 28, 256)}
    assert 24 in {key.tokens for key in keys}


@pytest.mark.parametrize("op", ["paged_attention", "varlen_attention"])
@pytest.mark.parametrize("feature", ["softcap", "batch_invariant", "query_masks"])
def test_tune_times_the_kernels_of_the_feature_that_it_records(op, feature):
    sizes = {"splits": 0, "page_size": 16} if op == "paged_attention" else {}
    key = KernelKey(op, "sm90", batch=2, tokens=600, heads=8, head_dim=128, **sizes, **{feature: True})
    cases = cases_of(registry.find(op).complete(key)).values()
    assert {bool(case.entry()[feature]) for case in cases} == {True}


def test_tune_times_ragged_steps_whose_caches_are_within_bounds():
    key = KernelKey(
        "paged_attention", "sm90", batch=256, tokens=4000, heads=128, splits=0, head_dim=256, page_size=1
    )
    normal, equal, one_long = cases_of(registry.find(key.op).complete(key)).values()
    assert all(x.cache_bytes() <= MAX_TUNED_BYTES + 4000 * 32 * 256 * 4 for x in (normal, equal, one_long))
    assert len(set(normal.lengths)) > 50 and sorted(one_long.queries)[-3:] == [1, 1873, 1873]


@pytest.mark.parametrize("op", sorted(registry.built_in().keys() - OPS))
def test_an_operator_without_workloads_has_no_choice(op):
    operator = registry.find(op)
    assert not any(operator.tunable_classes(operator.every_key(name)) for name in arch.TARGETS)


@pytest.mark.parametrize("key", SMALL_KEYS, ids=lambda key: key.op)
def test_a_trial_notices_one_wrong_row_and_one_value_that_changes_late(key, short_contexts, monkeypatch):
    monkeypatch.setattr(measure, "TRIAL_SECONDS", 0)
    monkeypatch.setattr(timing, "flush_l2", lambda: None)
    stopwatch = object.__new__(real.Stopwatch)
    stopwatch.device, calls = "cpu", itertools.count()
    sound = stopwatch.take(next(iter(cases_of(key).values())).make("cpu").call())
    holed = [x.clone() for x in sound]
    holed[0][(0,) * (holed[0].dim() - 1)] = 0

    def flaky():
        result = [x.clone() for x in sound]
        result[-1][(0,) * result[-1].dim()] *= 1.01 if next(calls) == 50 else 1
        return result

    def trial(call, first):
        return measure.trial(call, first, sound, stopwatch, lambda: None)

    assert trial(lambda: [x.clone() for x in sound], sound) is None
    assert trial(None, holed).startswith("a row differs")
    assert trial(flaky, sound).startswith("1 of ")
