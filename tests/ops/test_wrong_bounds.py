"""Lengths that break a bound: a hint may be wrong at no cost, and a table that is too short gives NaN."""

import oracles
import pytest
import torch
from features import PLAIN, check, on, packed, paged
from test_layer_masks import PAGE, Engine, Request

import jitattn
from jitattn import mla

LENGTHS = [(40, 70), (3, 9), (0, 5), (21, 33)]


@pytest.fixture(params=["as it is", "as on a GPU"])
def either_way(request, monkeypatch):
    """The reference reads lengths on the CPU, and works from bounds anywhere else."""
    if request.param == "as on a GPU":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)


@pytest.mark.operators("varlen_attention")
@pytest.mark.parametrize("hints", [(8, 70), (40, 8), (1, 1), (0, 0)], ids=str)
def test_varlen_attention_needs_no_true_maximum(device, either_way, hints):
    case = packed(PLAIN, LENGTHS, causal=True)
    wrong = on(device, case) | dict(zip(("max_seqlen_q", "max_seqlen_k"), hints, strict=True))
    check(jitattn.varlen_attention(**wrong, return_lse=True), oracles.varlen_attention(**case), case)


@pytest.mark.operators("paged_attention")
@pytest.mark.parametrize("new", [False, True])
@pytest.mark.parametrize("hint", [0, 1, 7])
def test_paged_attention_needs_no_true_maximum(device, either_way, hint, new):
    case = paged(PLAIN, LENGTHS, causal=True, new=new, seqused_q=[38, 3, 0, 21])
    result = jitattn.paged_attention(**on(device, case) | {"max_seqlen_q": hint}, return_lse=True)
    check(result, oracles.paged_attention(**case), case)


@pytest.mark.operators("paged_attention")
@pytest.mark.parametrize("excess", [1, 2**30])
@pytest.mark.parametrize("page", [16, None])
@pytest.mark.parametrize("lengths", [[(2, 30), (3, 64), (1, 64)], [(2, 30), (90, 64), (1, 64)]], ids=str)
def test_a_paged_request_past_its_row_is_nan_alone(device, either_way, lengths, page, excess):
    case = paged(PLAIN, lengths, causal=True, page=page)
    wanted, wrong = oracles.paged_attention(**case), on(device, case)
    if page:
        wrong["page_table"] = wrong["page_table"][:, :4]  # a narrow view, which the last request just fills
    wrong["cache_seqlens"] = wrong["cache_seqlens"].clone()
    wrong["cache_seqlens"][1] = (64 if page else case["k_cache"].shape[1]) + excess
    out, lse = jitattn.paged_attention(**wrong, return_lse=True)
    rows = slice(2, 2 + lengths[1][0])
    assert out[rows].isnan().all() and lse[:, rows].isnan().all()
    out[rows], lse[:, rows] = wanted[0][rows], wanted[1][:, rows]
    check((out, lse), wanted, case)


@pytest.mark.operators("paged_attention")
@pytest.mark.parametrize("flags", [{}, {"fdv2_cache_only": True, "window": 60}], ids=["usual", "cache only"])
def test_the_layer_follows_both_rules(device, flags):
    engine = Engine(device, [Request(40, 40, 4 * PAGE, 1, 0, 0), Request(8, 8, 20, 1, 0, 0)], **flags)
    engine.metadata.max_seqlen_q = 1
    engine.check(wanted := engine.run())
    engine.metadata.context_lens[1] = 4 * PAGE + 1
    out = engine.run()
    assert out[40:].isnan().all()
    torch.testing.assert_close(out[:40], wanted[:40])


@pytest.mark.operators("mla_decode")
@pytest.mark.parametrize(
    ("view", "first", "entries"),
    [
        (lambda x: x, 0, 4),
        (lambda x: x[:, :1], 0, 4),
        (lambda x: x[:, 1:2], 1, 3),
        (lambda x: x.repeat(2, 1)[:3, 1:2], 1, 3),
        (lambda x: x.repeat_interleave(2, 0).clone()[::2], 0, 4),
        (lambda x: x.repeat_interleave(3, 0).clone()[1::3, 1:3], 1, 3),
        (lambda x: x.T.contiguous().T, 0, 4),
        (lambda x: x.repeat_interleave(2, 1)[:, :4:2], 0, 4),
        (lambda x: torch.cat([x[0, :3], x.flatten()])[3:].view(3, 4)[:, :2], 0, 4),
        (lambda x: torch.cat([x[0, :3], x.flatten(), x[0, :1]])[3:15].view(3, 4)[:, :2], 0, 4),
    ],
    ids=[
        "whole",
        "narrow",
        "later columns",
        "spare rows",
        "every other row",
        "narrow, of every third row",
        "column-major",
        "spaced",
        "part of a pool",
        "of one of whole rows",
    ],
)
@pytest.mark.parametrize(("wrong", "excess"), [(0, 1), (2, 1), (1, 2**30)])
def test_an_mla_request_past_its_row_is_nan_alone(device, view, first, entries, wrong, excess):
    torch.manual_seed(0)
    q, cache = (torch.randn(*x, 576, device=device).bfloat16() for x in ((3, 2, 4), (12, 16, 1)))
    table = torch.arange(12, dtype=torch.int32, device=device).view(3, 4)
    lengths = torch.full_like(table[:, 0], 16 * entries)

    def decode(table):
        return mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *mla.get_mla_metadata())

    wanted = decode(table[:, first:].contiguous())
    assert all(x.isfinite().all() for x in wanted)
    lengths[wrong] += excess
    for x in wanted:
        x[wrong] = torch.nan
    torch.testing.assert_close(decode(view(table)), wanted, rtol=2e-2, atol=2e-2, equal_nan=True)
