"""The problems that take rare paths, and their part in admission. The reference stands for the kernels."""

import pytest
import torch

from jitattn import KernelKey
from jitattn.harness import timing
from jitattn.harness.problems import rare
from jitattn.harness.selftest.judge import judge
from jitattn.harness.tune import measure, stopwatch
from jitattn.runtime import registry

SMALL = [
    ("sol_attn", {"tokens": 320, "heads": 2, "splits": 2}),
    ("mla_decode", {"batch": 4, "tokens": 2, "heads": 3, "dtype": "fp8", "page_size": 16}),
    ("mla_sparse_decode", {"batch": 2, "tokens": 2, "heads": 4, "topk": 200, "head_dim": 512}),
    ("mla_sparse_prefill", {"tokens": 9, "heads": 4, "topk": 70, "head_dim": 576}),
    (
        "paged_attention",
        {"batch": 4, "tokens": 30, "heads": 2, "head_dim": 64, "page_size": 16, "kv_dtype": "fp8"},
    ),
    (
        "paged_attention",
        {"batch": 9, "tokens": 2, "heads": 1, "head_dim": 64, "page_size": 5, "batch_invariant": True},
    ),
    ("varlen_attention", {"batch": 3, "tokens": 90, "heads": 1, "head_dim": 64, "query_masks": True}),
    ("varlen_attention", {"batch": 1, "tokens": 20, "heads": 2, "head_dim": 192, "value_dim": 128}),
]


def complete(op, **fields):
    return registry.find(op).complete(KernelKey(op, "sm100", **fields))


def unproven(key):
    return {x.name: set(y) for x, y in registry.find(key.op).options(key).items() if not x.proven}


@pytest.mark.parametrize(("op", "fields"), SMALL)
def test_the_reference_passes(op, fields):
    rows = {name: judge(sizes, "cpu") for name, sizes in rare.cases(complete(op, **fields)).items()}
    assert len(rows) > 1 and {name: x for name, x in rows.items() if x["status"] != "ok"} == {}


@pytest.mark.parametrize("op", registry.built_in())
def test_every_unproven_binary_meets_rare_inputs(op):
    keys = {}
    for key in registry.find(op).every_key("sm100"):
        keys.setdefault(repr(sorted(map(repr, unproven(key).items()))), key)
    for key in filter(unproven, keys.values()):
        reached = [unproven(complete(**sizes.entry())) for sizes in rare.cases(key).values()]
        assert reached and all(each == unproven(key) for each in reached), key
    in_selftest = {name for x in rare.selftest(op).values() for name in unproven(complete(**x.entry()))}
    assert in_selftest == {name for key in keys.values() for name in unproven(key)}


@pytest.mark.parametrize("batch", [1, 2, 7])
def test_a_batch_of_any_size_meets_empty_partial_and_long_contexts(batch):
    cases = rare.cases(complete("mla_decode", batch=batch, heads=16, page_size=64)).values()
    assert {0, 17, 64, 6001} <= {length for sizes in cases for length in sizes.lengths}
    assert all(sizes.late and len(sizes.lengths) == batch for sizes in cases)


def test_a_config_that_is_wrong_only_on_rare_inputs_is_out(monkeypatch):
    key, events, out = complete("sol_attn", tokens=256, heads=1, splits=1), [], set()
    faulty, *sound = unproven(key)

    class Watch(stopwatch.Stopwatch):
        device = "cpu"

        def __init__(self):
            torch.manual_seed(0)

        def take(self, result):
            return [result * (1.1 if events[-1].get("at") == faulty else 1)]

    monkeypatch.setattr(timing, "flush_l2", lambda: None)
    monkeypatch.setattr(measure, "TRIAL_RUNS", 1)
    measure._try_rare_paths(key, out, Watch, lambda **event: events.append(event))
    assert out == {faulty} and [x["status"] for x in events if "status" in x] == ["wrong"]
    assert sound and set(sound) <= {x.get("at") for x in events}
