"""The fields of paged and varlen attention, in shapes files, keys and logs."""

import json

import pytest

from jitattn import KernelKey, ShapesError
from jitattn.core import arch
from jitattn.runtime import registry
from jitattn.shapes.from_logs import summarise
from jitattn.shapes.needs import needed_by_calls


def variants(*entries, card="sm90"):
    return {artifact.variant for artifact in needed_by_calls({"arch": card, "kernels": list(entries)})}


def paged(**fields):
    return variants({"op": "paged_attention", **fields})


@pytest.mark.parametrize("op", ["paged_attention", "varlen_attention"])
def test_omitted_fields_build_no_feature(op):
    assert variants({"op": op}) == paged(head_dim=[64, 128, 256], kv_dtype="auto", softcap=False)
    assert len(variants({"op": op})) == 6  # heads of 64 have two kernels, and those of 128 three


@pytest.mark.parametrize("card", arch.TARGETS)
@pytest.mark.parametrize(
    "model",
    [
        [{"op": "paged_attention", "head_dim": 64, "kv_dtype": ["auto", "fp8"]}],
        [{"op": op, "head_dim": 256, "softcap": 50.0} for op in ("paged_attention", "varlen_attention")],
        [{"op": "paged_attention", "head_dim": [256, 512]}],
    ],
    ids=["gpt-oss", "Gemma 2", "Gemma 4"],
)
def test_a_model_needs_few_artifacts(model, card):
    assert len(variants(*model, {"op": "store_kv_cache", "layout": "unified"}, card=card)) <= 8


def test_head_dimensions_share_the_kernels_of_their_width():
    assert paged(head_dim=[88, 96]) == paged(head_dim=96) != paged(head_dim=104)
    assert len({frozenset(paged(head_dim=x)) for x in (72, 80, 96)}) == 3


@pytest.mark.parametrize(
    ("spelled", "meant"), [(50.0, True), (30, True), ("yes", True), (0.5, True), (0.0, False)]
)
def test_a_soft_cap_may_be_given_as_the_cap(spelled, meant):
    assert paged(softcap=spelled) == paged(softcap=meant) != paged(softcap=not meant)


def test_values_of_128_are_the_usual_ones_for_keys_of_128():
    assert variants({"op": "varlen_attention", "head_dim": 128, "value_dim": 128}) == paged(head_dim=128)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"head_dim": 100}, "head_dim cannot be '100'; it must be a multiple of 8 up to 256, or 512"),
        ({"head_dim": 384}, "head_dim cannot be"),
        ({"softcap": -1}, "softcap cannot be '-1'; it must be true, false or the cap"),
        ({"softcap": "high"}, "softcap cannot be"),
        ({"kv_dtype": "int8"}, "kv_dtype cannot be"),
        ({"op": "varlen_attention", "head_dim": 256, "value_dim": 128}, "value_dim 128 needs head_dim 192"),
        ({"op": "varlen_attention", "kv_dtype": "fp8"}, "unknown key 'kv_dtype'"),
    ],
)
def test_wrong_values_are_named(entry, message):
    with pytest.raises(ShapesError, match=message):
        paged(**entry)


def test_keys_and_logs_without_the_features_fields_are_plain_calls(write):
    fields = {
        "batch": 4,
        "tokens": 4,
        "heads": 32,
        "splits": 0,
        "dtype": "bf16",
        "head_dim": 128,
        "page_size": 16,
    }
    operator = registry.find("paged_attention")
    key = operator.complete(KernelKey("paged_attention", "sm90", **fields))
    assert operator.shape_class(key) == "bf16 head_dim=128 batch=1..8 tokens=1..256"
    line = json.dumps({"version": 1, "op": "paged_attention", "arch": "sm90", "fields": fields, "bucket": 1})
    logged = {
        artifact.variant for artifact in needed_by_calls(summarise([write("calls.jsonl", line + "\n")]))
    }
    assert logged == set(operator.rule(key)) == paged(head_dim=128)


def test_each_feature_is_tuned_apart():
    operator = registry.find("paged_attention")
    changes = [{}, {"head_dim": 120}, {"head_dim": 96}, {"kv_dtype": "fp8"}, {"softcap": True}]
    keys = (KernelKey(operator.name, "sm90", **{"head_dim": 128, **each}) for each in changes)
    plain, narrower, *others = (operator.shape_class(operator.complete(key)) for key in keys)
    assert narrower == plain and len({plain, *others}) == 4
