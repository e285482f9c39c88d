"""What the host gives paged attention's scheduler, with stand-ins for the kernels."""

import calls
import pytest
import torch
from features import CODED, MLA, PLAIN, packed, paged
from test_attention_plans import decode, last
from test_attention_plans import new_process as new_process
from test_launches import launches as launches
from test_launches import signature

import jitattn
from jitattn.core import arch
from jitattn.ops.paged_attention.config import PAGED_ATTENTION
from jitattn.runtime import manager

pytestmark = pytest.mark.compiler


def wide(kernel, lengths, keys=2**17, **options):
    case = paged(kernel, lengths, **{"new": False, **options})
    return case | {"page_table": case["page_table"][:, :1].repeat(1, keys // 16)}


@pytest.mark.parametrize(
    ("kernel", "new", "num_splits", "parts"),
    [
        (PLAIN, True, 1, 0),
        (PLAIN, True, 3, 3),
        (CODED, False, 1, 0),
        (CODED, True, 1, 2),
        (CODED, True, 256, 257),
    ],
)
def test_the_workspace_holds_the_partials_the_schedule_and_an_unwanted_lse(
    launches, kernel, new, num_splits, parts
):
    from jitattn.kernels.common.parking import size_of
    from jitattn.kernels.paged_attention import schedule

    out = jitattn.paged_attention(**decode(kernel, new=new, num_splits=num_splits))
    passed, rows = last(launches), out.shape[0] * out.shape[1]
    entry_bytes = size_of(schedule.Entry) + 4 * (len(schedule.Count) + 1)
    words = parts * rows * (128 + 1) + (schedule._HEADER_BYTES + 64 * entry_bytes) // 4
    assert (passed["splits"], passed["partial_rows"]) == (num_splits, parts * rows)
    assert (passed["lse"], len(passed["workspace"])) == (passed["workspace"][words:].data_ptr(), words + rows)


@pytest.mark.parametrize("lengths", [[(1, 16)] * 64, [(1, 16)] * 63 + [(1000, 16)]], ids=["decode", "mixed"])
def test_the_workspace_does_not_grow_with_the_table(launches, lengths):
    sizes = set()
    for keys in (2**17, 2**20):
        jitattn.paged_attention(**wide(PLAIN, lengths, keys))
        sizes.add(last(launches)["workspace"].nbytes)
    assert len(sizes) == 1 and sizes.pop() < calls.SM_COUNT * 2**19


def test_a_call_whose_rows_see_few_keys_is_not_cut(launches):
    def splits(function, case):
        function(**case)
        return last(launches)["splits"], last(launches)["partial_rows"] > 0

    long = wide(PLAIN, [(1, 16)])
    assert splits(jitattn.paged_attention, long) == (0, True)
    assert splits(jitattn.paged_attention, long | {"window_size": (127, 0)}) == (1, False)
    assert splits(jitattn.paged_attention, long | {"batch_invariant": True}) == (1, False)
    assert splits(jitattn.varlen_attention, packed(MLA, [(1, 9000)], heads=(2, 1))) == (0, True)
    assert splits(jitattn.varlen_attention, packed(MLA, [(1, 90)]) | {"max_seqlen_k": 10**6}) == (1, False)


@pytest.mark.parametrize(
    ("change", "shares"),
    [
        ({}, True),
        ({"k_descale": torch.ones(2).expand(4, 2)}, True),
        ({"k_descale": torch.ones(4, 2)}, False),
        ({"window_size": (50_000, 0)}, False),
        ({"num_splits": 4}, False),
        ({"batch_invariant": True}, False),
    ],
)
def test_prefixes_are_shared_only_where_every_request_sees_them_alike(launches, change, shares):
    case = wide(CODED, [(1, 16)] * 4) | {"k_descale": None, "v_descale": None}
    jitattn.paged_attention(**case | change)
    assert (last(launches)["least_shared"] > 0) == shares


@pytest.mark.parametrize(
    ("kernel", "tokens", "expected"),
    [
        (PLAIN, [1, 4], [(64, 0, 2**30)]),
        (PLAIN, [1, 16], [(64, 0, 2**30)]),
        (PLAIN, [40, 40], [(128, 0, 2**30)]),
        (PLAIN, [40, 1], [(64, 0, 16), (128, 17, 2**30)]),
        (CODED, [1, 8], [(32, 0, 2**30)]),
        (CODED, [1, 9], [(64, 0, 2**30)]),
    ],
)
def test_on_mma_sync_decodes_beside_a_prefill_take_their_own_kernel(launches, kernel, tokens, expected):
    with arch.use_kernels_of("sm120"):
        jitattn.paged_attention(**paged(kernel, [(n, 20) for n in tokens]))
    taken = []
    for variant, values in launches:
        passed, params = dict(zip(signature(variant), values, strict=True)), variant.params
        taken.append(
            (params["warp_rows"] * params["row_warps"], passed["fewest_tokens"], passed["most_tokens"])
        )
    assert taken == expected


def test_kernels_built_for_heads_of_96_can_stand_in_for_heads_of_72():
    narrow, wide = (
        PAGED_ATTENTION.complete(jitattn.KernelKey("paged_attention", "sm90", head_dim=x)) for x in (72, 96)
    )
    default, *others = (PAGED_ATTENTION.variants(narrow, x) for x in PAGED_ATTENTION.candidates(narrow))
    assert [(x.params["width"], x.params.get("value_width")) for x in default] == [(96, None), (80, 72)]
    assert PAGED_ATTENTION.variants(wide, PAGED_ATTENTION.candidates(wide)[0]) in others


def test_an_invariant_call_waits_for_its_kernel_under_the_fallback_policy(new_process, monkeypatch):
    new_process(ON_MISS="fallback")
    waits = []
    monkeypatch.setattr(manager.Manager, "provide", lambda self, wanted, wait: waits.append(wait))
    for invariant in (False, True):
        jitattn.paged_attention(**decode(), batch_invariant=invariant)
    assert waits == [False, True]


@pytest.mark.parametrize(
    ("sequences", "tokens", "kv_heads", "causal", "warpgroups"),
    [
        (8, 2048, 2, True, 3),
        (8, 2048, 8, True, 3),
        (4, 2048, 2, True, 3),
        (4, 2048, 8, True, 2),
        (8, 2048, 2, False, 2),
        (2, 8192, 2, True, 2),
        (1, 2048, 2, True, 2),
        (128, 128, 2, True, 2),
    ],
)
def test_only_many_short_causal_prompts_take_three_warpgroups(
    launches, sequences, tokens, kv_heads, causal, warpgroups
):
    q, k = (torch.empty(sequences * tokens, heads, 128, dtype=torch.bfloat16) for heads in (8, kv_heads))
    starts = torch.arange(sequences + 1, dtype=torch.int32) * tokens
    jitattn.varlen_attention(q, k, k, starts, starts, tokens, tokens, causal=causal)
    assert [variant.params["warpgroups"] for variant, _ in launches] == [warpgroups]
