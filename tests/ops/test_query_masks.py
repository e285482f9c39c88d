"""Spans of image tokens and trees of drafts, against the oracle."""

import itertools
import random

import oracles
import pytest
import torch
from features import CODED, PLAIN, SIZES, check, on, packed, paged
from features import only_listed_kernels as only_listed_kernels
from test_ragged_batches import changed as changed

import jitattn

pytestmark = pytest.mark.operators("paged_attention", "varlen_attention")

IMAGES = [(3, 20), (21, 21), (60, 135), (136, 400), (500, 514), (700, 2000)]  # first and last positions
# With 4 heads a group, these take the decode kernel, that for drafts, and that for prefill.
DRAFTS = {
    "few": [(4, 300), (1, 129), (0, 40), (3, 0), (4, 126), (2, 901)],
    "eight": [(8, 300), (8, 124), (0, 40), (8, 3), (7, 2050)],
    "many": [(64, 100), (8, 125), (33, 0), (150, 220), (1, 77)],
}


def positions(case):
    """Of each request's rows."""
    counts = case["cu_seqlens_q"].diff()
    if "cu_seqlens_k" in case:
        firsts = case["cu_seqlens_k"].diff() - counts
    else:
        firsts = case["cache_seqlens"] - (0 if "k_new" in case else case.get("seqused_q", counts))
    return [range(first, first + n) for first, n in zip(firsts.tolist(), counts.tolist(), strict=True)]


def with_images(case, images=IMAGES):
    spans = [
        next((x for x in images if x[0] <= p <= x[1]), (-1, -1)) for p in itertools.chain(*positions(case))
    ]
    return case | {"causal": True, "spans": torch.tensor(spans, dtype=torch.int32)}


def with_trees(case, seed=0):
    """Each draft has a random parent. Those after the 64th see all before them."""
    draw, words = random.Random(seed), []
    for rows in positions(case):
        tree = []
        for node in range(len(rows)):
            tree.append(draw.choice(tree or [0]) | 1 << node if node < 64 else 2**64 - 1)
        words += [bits - (bits >> 63 << 64) for bits in tree]
    return case | {"causal": True, "tree_mask": torch.tensor(words)}


def without_unseen_keys(case):
    """The cached keys before both a request's window and its first image are NaN, and have no page."""
    size, left = case["k_cache"].shape[1], case["window_size"][0]
    for r, rows in enumerate(positions(case)):
        first = int(case["spans"][case["cu_seqlens_q"][r], 0]) if rows else -1
        old = torch.arange(max(0, min(rows.start - left, first if first >= 0 else rows.start)))
        for name in ("k_cache", "v_cache"):
            case[name].view(torch.uint8)[case["page_table"][r, old // size].long(), old % size] = 255
        case["page_table"][r, : len(old) // size] = 10**7
    return case


@pytest.fixture
def verify(device, poisoned):
    def run(case, **more):
        name = "varlen_attention" if "k" in case else "paged_attention"
        result = poisoned(getattr(jitattn, name), **on(device, case), **more, return_lse=True)
        check(result, getattr(oracles, name)(**case), case)
        return result

    return run


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("options", [{"new": False}, {"num_splits": 3, "page": 256}], ids=["cached", "new"])
@pytest.mark.parametrize("window", [None, "gemma3", "gemma4"])
@pytest.mark.parametrize("kernel", [PLAIN, CODED], ids=str)
def test_spans(verify, kernel, window, options, size):
    """Images start before a chunk and its window, end after it, and touch each other."""
    case = with_images(paged(kernel, SIZES[size], **options))
    if window == "gemma4":
        case["spans"][:, 0] = -1
    verify(without_unseen_keys(case | {"window_size": (30, 0)}) if window else case)


@pytest.mark.parametrize("size", DRAFTS)
@pytest.mark.parametrize("options", [{"new": False}, {"num_splits": 3}], ids=["cached", "new"])
@pytest.mark.parametrize("kernel", [PLAIN, CODED], ids=str)
def test_trees(verify, kernel, options, size):
    verify(with_trees(paged(kernel, DRAFTS[size], **options)))


def test_any_bits_with_no_causal_mask(verify):
    case = paged(PLAIN, DRAFTS["many"], new=False)
    verify(case | {"tree_mask": torch.randint(-(2**63), 2**63 - 1, (len(case["q"]),))})


@pytest.mark.parametrize("masked", [with_images, with_trees])
def test_dead_rows_sinks_and_strides(verify, device, masked):
    case = masked(paged(PLAIN, SIZES["prefill"], seqused_q=[0, 33, 0, 5, 1, 129, 2], sinks=torch.float32))
    for name in case.keys() & {"spans", "tree_mask"}:
        case[name] = torch.stack([case[name].to(device)] * 3, -1)[..., 1]
    verify(case)


@pytest.mark.parametrize(("masked", "window"), [(with_images, 30), (with_trees, -1)])
def test_packed_sequences(verify, masked, window):
    verify(masked(packed(PLAIN, [(530, 530), (70, 300), (9, 4), (3, 0)])) | {"window_size": (window, -1)})


@pytest.mark.parametrize("masked", [with_images, with_trees])
def test_after_a_shared_prefix(verify, changed, masked):
    changed("_SHARED_KEYS", 0)
    case = paged(PLAIN, [(2, 386 + 3 * r) for r in range(5)] + [(8, 392)] * 2, new=False)
    case["page_table"][:, :24] = case["page_table"][0, :24].clone()
    verify(masked(case))


@pytest.mark.parametrize("masked", [with_images, with_trees])
def test_invariant_rows_ignore_their_neighbours(verify, masked):
    case = masked(paged(PLAIN, [(8, 130), (40, 70)]))
    alone = {name: case[name][:8] for name in case.keys() & {"q", "k_new", "v_new", "spans", "tree_mask"}}
    alone |= {name: case[name][:1] for name in ("cache_seqlens", "page_table")}
    alone |= {"cu_seqlens_q": case["cu_seqlens_q"][:2], "max_seqlen_q": 8}
    results = [verify(x, batch_invariant=True)[0][:8] for x in (case, case | alone)]
    assert torch.equal(*results)


def test_a_graph_follows_new_spans_and_trees(gpu, captured):
    case = with_trees(with_images(paged(PLAIN, DRAFTS["many"]), []))
    given = on(gpu, case)
    graph, result = captured(lambda: jitattn.paged_attention(**given, return_lse=True))
    case = with_trees(with_images(case), seed=1)
    for name in ("spans", "tree_mask"):
        given[name].copy_(case[name])
    graph.replay()
    check(result, oracles.paged_attention(**case), case)


def test_both_masks_in_a_traced_call(device):
    case = with_trees(with_images(paged(PLAIN, DRAFTS["eight"])))
    traced = torch.compile(jitattn.paged_attention, backend="aot_eager", fullgraph=True)
    check(traced(**on(device, case), return_lse=True), oracles.paged_attention(**case), case)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spans": torch.zeros(3, 2, dtype=torch.int64)}, "spans"),
        ({"spans": torch.zeros(3, dtype=torch.int32)}, "spans"),
        ({"spans": [(0, 1)]}, "spans"),
        ({"tree_mask": torch.zeros(3, dtype=torch.int32)}, "tree_mask"),
        ({"tree_mask": torch.zeros(4, dtype=torch.int64)}, "tree_mask"),
        ({"tree_mask": torch.zeros(3, dtype=torch.int64), "window_size": (9, -1)}, "window_size"),
    ],
)
def test_wrong_masks_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jitattn.paged_attention(**paged(PLAIN, [(3, 20)]) | options)
