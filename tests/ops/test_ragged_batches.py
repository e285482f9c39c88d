"""Batches that the device divides unevenly: a long request among short, mixed steps and shared prefixes."""

import random

import oracles
import pytest
import torch
from features import CODED, MLA, PLAIN, Kernel, check, on, packed, paged
from features import only_listed_kernels as only_listed_kernels

import jitattn
from jitattn.ops.paged_attention import reference, room
from jitattn.ops.paged_attention.call import Call
from jitattn.runtime import manager

pytestmark = pytest.mark.operators("paged_attention", "varlen_attention")

STEPS = {
    "long first": [(1, 5000)] + [(1, 90), (0, 0), (1, 300), (1, 0)] * 9,
    "long last": [(2, 130), (0, 700), (1, 1)] * 12 + [(2, 5000)],
    "drafts": [(5, 3000), (7, 40), (8, 1111), (6, 2049)],
    "beside a chunk": [(1, 4000), (1, 77), (0, 9), (70, 2500), (1, 1300), (140, 0)],
}
OPTIONS = {
    "causal": {"causal": True},
    "sinks": {"causal": True, "sinks": torch.float32, "new": False, "spare_rows": 3},
    "window": {"causal": True, "window_size": (1500, 0), "sinks": torch.bfloat16, "page": 5},
}


def attend(poisoned, gpu, case):
    return poisoned(jitattn.paged_attention, **on(gpu, case), return_lse=True)


@pytest.fixture
def changed(monkeypatch):
    """Set a constant of `room`, for the plans that are made from now on."""

    def change(name, value):
        monkeypatch.setattr(room, name, value)
        manager.forget_calls()

    yield change
    manager.forget_calls()


@pytest.mark.parametrize("kernel", [PLAIN, CODED], ids=str)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("step", STEPS)
def test_uneven_steps(gpu, poisoned, step, options, kernel):
    case = paged(kernel, STEPS[step], **OPTIONS[options])
    check(attend(poisoned, gpu, case), oracles.paged_attention(**case), case)


@pytest.mark.large
@pytest.mark.parametrize("requests", [31, 32, 127, 128, 511, 512, 1500])
def test_any_number_of_requests(gpu, poisoned, requests):
    """The scheduler takes 32 entries a warp and 128 to 512 a round, and a search takes 128 a round."""
    draw = random.Random(requests)
    lengths = [(draw.choice([0, 1, 1, 1, 2]), draw.randrange(40)) for _ in range(requests)]
    lengths[0], lengths[requests // 2], lengths[-1] = (1, 3000), (40, 2000), (1, 4000)
    case = paged(Kernel("bf16", 64), lengths, causal=True, heads=(4, 1))
    check(attend(poisoned, gpu, case), oracles.paged_attention(**case), case)


def test_packed_sequences_are_cut_too(gpu, poisoned):
    case = packed(MLA, [(3, 50), (1, 6000), (0, 10), (130, 2000), (9, 0)], causal=True, heads=(2, 2))
    result = poisoned(jitattn.varlen_attention, **on(gpu, case), return_lse=True)
    check(result, oracles.varlen_attention(**case), case)


@pytest.mark.large
@pytest.mark.parametrize("head_dim", [64, 80, 96, 128])
def test_a_block_goes_from_tiles_of_any_height_to_any_other(gpu, poisoned, head_dim):
    """A warpgroup that has no rows in one item runs ahead into the next."""
    lengths = [(n, n) for n in (1100, 1216, 1280, 1400)]
    case = on(gpu, packed(Kernel("bf16", head_dim), lengths, causal=True, heads=(32, 32)))
    result = poisoned(jitattn.varlen_attention, **case, return_lse=True)
    call = Call(case["q"], None, None, case["k"], case["v"], case["cu_seqlens_q"], 1400, causal=True)
    check(result, reference.attend(call), case)


def test_only_the_long_request_is_cut(gpu):
    """Splits change the rounding, so the bits tell whether the kernels took them."""
    case = on(gpu, paged(PLAIN, [(1, 100)] * 20 + [(1, 9000)], new=False))
    chosen, whole = (jitattn.paged_attention(**case, num_splits=splits) for splits in (0, 1))
    assert torch.equal(chosen[:20], whole[:20]) and not torch.equal(chosen[20], whole[20])


def test_a_given_count_of_splits_ignores_the_other_lengths(gpu):
    case = on(gpu, paged(PLAIN, [(1, 1000), (1, 9000), (1, 3000)], new=False, num_splits=4))
    first = jitattn.paged_attention(**case)
    case["cache_seqlens"][1:] = 7
    assert torch.equal(jitattn.paged_attention(**case)[0], first[0])


@pytest.mark.parametrize("kernel", [PLAIN, CODED], ids=str)
def test_pieces_that_would_overflow_the_workspace_are_made_longer(gpu, poisoned, changed, kernel):
    case = paged(kernel, STEPS["beside a chunk"], causal=True)
    wanted = oracles.paged_attention(**case)
    for pieces in (0, 1):
        changed("_PIECES_PER_BLOCK", pieces)
        check(attend(poisoned, gpu, case), wanted, case)


@pytest.mark.parametrize("kernel", [PLAIN, CODED], ids=str)
def test_a_graph_divides_each_replay_anew(gpu, captured, kernel):
    case = paged(kernel, [(1, 4000)] * 3 + [(40, 4000)], causal=True, new=False, sinks=torch.float32)
    given = on(gpu, case)
    graph, result = captured(lambda: jitattn.paged_attention(**given, return_lse=True))
    for starts, lengths in [
        ([0, 1, 2, 3, 43], [4000, 9, 0, 40]),
        ([0, 40, 41, 41, 42], [4000, 130, 4000, 3999]),
        ([0, 0, 0, 0, 0], [0, 0, 0, 0]),
        ([0, 1, 2, 3, 4], [5, 6, 7, 4000]),
    ]:
        for name, values in (("cu_seqlens_q", starts), ("cache_seqlens", lengths)):
            given[name].copy_(case[name].copy_(torch.tensor(values)))
        for tensor in result:
            tensor.fill_(torch.nan)
        graph.replay()
        check(result, oracles.paged_attention(**case), case)


@pytest.mark.parametrize("num_splits", [0, 1])
def test_kernels_that_start_early_see_what_those_before_them_wrote(gpu, captured, num_splits):
    """Each layer stores the last one's output, and attends with it, with no other kernel between."""
    torch.manual_seed(0)
    first = torch.randn(3, 2, 128, dtype=torch.bfloat16, device=gpu)
    caches = torch.randn(2, 3, 4096, 2, 128, dtype=torch.bfloat16, device=gpu)
    lengths = torch.tensor([4096, 1, 2], dtype=torch.int32, device=gpu)
    starts = torch.arange(4, dtype=torch.int32, device=gpu)
    slots = 4096 * starts[:3] + lengths - 1
    given = {"cu_seqlens_q": starts, "max_seqlen_q": 1, "cache_seqlens": lengths, "num_splits": num_splits}

    def layers(between):
        outs = [first]
        for _ in range(20):
            jitattn.store_kv_cache(outs[-1], outs[-1], *caches, slots)
            between()
            outs.append(jitattn.paged_attention(outs[-1], *caches, page_table=starts[:3, None], **given))
            between()
        return outs

    wanted = layers(torch.cuda.synchronize)
    graph, result = captured(lambda: layers(lambda: None))
    for _ in range(5):
        for out in result[1:]:
            out.fill_(torch.nan)
        graph.replay()
        assert all(map(torch.equal, result, wanted))


def sharing(kernel, lengths, runs, **options):
    """`runs` maps a range of requests to the leading pages that they take from the first of them."""
    case = paged(kernel, lengths, causal=True, **options)
    for requests, pages in runs.items():
        case["page_table"][requests, :pages] = case["page_table"][requests[0], :pages].clone()
    for name in ("k_descale", "v_descale") if kernel.fp8 else ():
        case[name] = case[name][0]
    return case


@pytest.mark.parametrize("kernel", [PLAIN, CODED], ids=str)
@pytest.mark.parametrize("options", [{}, {"new": False, "sinks": torch.float32}], ids=["new", "sinks"])
@pytest.mark.parametrize("page", [16, 3])
def test_shared_prefixes(gpu, poisoned, changed, kernel, options, page):
    """Runs that nest, cross a warp, end at a request's last key, and meet an idle request or a prefill."""
    changed("_SHARED_KEYS", 0)
    lengths = [(1 + r % 2, 960 + 7 * r) for r in range(40)]
    lengths[3], lengths[9], lengths[14], lengths[21] = (1, 960), (0, 1000), (70, 1000), (2, 961)
    runs = {range(1, 18): 480 // page, range(2, 6): 960 // page, range(20, 38): 960 // page}
    case = sharing(kernel, lengths, runs, page=page, **options)
    check(attend(poisoned, gpu, case), oracles.paged_attention(**case), case)


def test_a_prefix_is_shared_only_while_the_tables_agree(gpu, captured, changed):
    changed("_SHARED_KEYS", 0)
    apart = paged(PLAIN, [(1, 300)] * 6, causal=True, new=False)
    case = sharing(PLAIN, [(1, 300)] * 6, {range(6): 17}, new=False)
    given = on(gpu, case)
    graph, result = captured(lambda: jitattn.paged_attention(**given, return_lse=True))
    graph.replay()
    check(result, oracles.paged_attention(**case), case)
    assert not torch.equal(result[0], jitattn.paged_attention(**given, num_splits=1))
    case["page_table"][2, 5] = apart["page_table"][2, 5]  # the page that is probed still agrees
    given["page_table"].copy_(case["page_table"])
    graph.replay()
    check(result, oracles.paged_attention(**case), case)


@pytest.mark.parametrize("hides", ["window", "descales", "dead rows"])
def test_requests_that_see_the_same_pages_differently_do_not_share(gpu, poisoned, changed, hides):
    changed("_SHARED_KEYS", 0)
    options = {"seqused_q": [2, 1, 0, 2]} if hides == "dead rows" else {}
    case = sharing(CODED, [(2, 600)] * 4, {range(4): 32}, new=False, **options)
    if hides == "window":
        case["window_size"] = (400, 0)
    if hides == "descales":
        case["k_descale"] = case["k_descale"] * torch.arange(1.0, 5)[:, None]
    check(attend(poisoned, gpu, case), oracles.paged_attention(**case), case)
