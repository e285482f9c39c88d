import itertools
import random

import oracles
import pytest
import torch

import jitattn
from jitattn.ops.paged_attention import reference
from jitattn.ops.paged_attention.call import Call

pytestmark = pytest.mark.operators("paged_attention")

# Query tokens and cached tokens of each request: decode, chunked prefill, a first chunk and an idle request.
MIXED = [(1, 300), (70, 129), (0, 40), (5, 0), (1, 64), (133, 7), (3, 513)]
MASKS = {
    "full": {},
    "causal": {"causal": True},
    "block": {"causal": True, "causal_block_size": 32},
    "odd block": {"causal": True, "causal_block_size": 5},
    "prefix": {"causal": True, "prefix_lens": [0, 170, 9, 3, 64, 999, 515]},
    "block and prefix": {"causal": True, "causal_block_size": 8, "prefix_lens": [0, 150, 0, 5, 0, 75, 1]},
}
GARBAGE = [-1, 2**31 - 1, -(2**31), 10**7]


def batch(device, lengths=MIXED, *, heads=(4, 2), head_dim=64, dtype=torch.bfloat16, page=16, **options):
    """Arguments in which all that must not be read is NaN, and every unused table entry is out of range.

    `page=None` gives each request a page of its own; `cache` and `new` choose the sources of keys.
    """
    torch.manual_seed(0)
    cache, new, spare_rows = (
        options.pop("cache", True),
        options.pop("new", True),
        options.pop("spare_rows", 0),
    )
    counts, contexts = [n for n, _ in lengths], [c for _, c in lengths]
    starts = [0, *itertools.accumulate(counts)]
    live = torch.zeros(starts[-1] + spare_rows, dtype=torch.bool)
    for start, n in zip(starts, options.get("seqused_q", counts), strict=False):
        live[start : start + n] = True

    def draw(real, count):
        values = torch.randn(*real.shape, count, head_dim, device=device, dtype=dtype)
        return values.masked_fill(~real.to(device)[..., None, None], torch.nan)

    case = {"q": 2 * draw(live, heads[0]), "k_cache": None, "v_cache": None}
    case.update(cu_seqlens_q=starts, max_seqlen_q=max(counts, default=0), **options)
    if new:
        case.update(k_new=draw(live, heads[1]), v_new=draw(live, heads[1]))
    if cache:
        size = page or max(contexts) + 3
        needed = [-(-c // size) if page else 1 for c in contexts]
        order = torch.randperm(sum(needed) + 1) + 1 if page else torch.arange(len(lengths))
        table = torch.tensor(GARBAGE)[torch.randint(4, (len(lengths), max(needed, default=0) + 2))]
        filled = torch.zeros(len(order) + 1, size, dtype=torch.bool)
        for r, pages in enumerate(order[: sum(needed)].split(needed)):
            table[r, : len(pages)] = pages
            filled[pages] = torch.arange(len(pages) * size).view(-1, size) < contexts[r]
        case.update(k_cache=draw(filled, heads[1]), v_cache=draw(filled, heads[1]), cache_seqlens=contexts)
        case["page_table"] = table.int().to(device) if page else None
    return {
        name: torch.tensor(value, dtype=torch.int32, device=device) if isinstance(value, list) else value
        for name, value in case.items()
    }


def expected(case):
    """The oracle judges the reference, on the CPU. The reference judges the kernels, and is quicker there."""
    return oracles.paged_attention(**case) if case["q"].is_cpu else by_reference(case)


def by_reference(case):
    return reference.attend(Call(**{"k_new": None, "v_new": None, **case}))


def check_rows(out, wanted, roundings=1):
    """Each row to one unit in the last place, in relative L2; so a row that should be 0 is exactly 0."""
    assert out.shape == wanted.shape
    error = (out.float() - wanted.float()).norm(dim=-1)
    wrong = ~(error <= roundings * torch.finfo(out.dtype).eps * wanted.float().norm(dim=-1))
    assert not wrong.any(), f"{wrong.sum()} rows, first {wrong.nonzero()[:4].tolist()}: {error[wrong][:4]}"


def check(result, case):
    (out, lse), (wanted, wanted_lse) = result, expected(case)
    assert out.dtype == case["q"].dtype
    check_rows(out, wanted)
    torch.testing.assert_close(lse, wanted_lse, rtol=1e-5, atol=5e-4)


@pytest.fixture
def verify(poisoned):
    return lambda case: check(poisoned(jitattn.paged_attention, **case, return_lse=True), case)


@pytest.mark.parametrize("sources", [{}, {"new": False}, {"cache": False}, {"page": None}], ids=str)
@pytest.mark.parametrize(
    "mask",
    [{}, {"causal": True}, {"causal": True, "causal_block_size": 4, "prefix_lens": [13, 2, 0, 0, 99]}],
    ids=["full", "causal", "block and prefix"],
)
@pytest.mark.parametrize("where", ["cpu", "cpu in pieces", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_reference_against_the_definition(monkeypatch, where, mask, sources):
    if where == "cpu in pieces":
        monkeypatch.setattr(reference, "_BUDGET", 100)
    lengths, options = [(9, 10), (6, 2), (0, 5), (2, 0), (3, 4)], {"page": 3, **sources, **mask}
    case = batch(
        "cpu", lengths, head_dim=8, dtype=torch.float32, seqused_q=[7, 6, 0, 2, 3], spare_rows=2, **options
    )
    moved = {name: x.to(where.split()[0]) if torch.is_tensor(x) else x for name, x in case.items()}
    torch.testing.assert_close(by_reference(moved), oracles.paged_attention(**case), check_device=False)


def test_reference_reads_no_value_off_the_cpu():
    """Meta tensors have no values, so this fails wherever a GPU would be waited for."""
    out, lse = by_reference(batch("meta", **MASKS["block and prefix"]))
    assert (out.shape, lse.shape) == ((213, 4, 64), (4, 213))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("page", [16, 256])
def test_head_dims_and_dtypes(device, verify, page, head_dim, dtype):
    verify(batch(device, head_dim=head_dim, dtype=dtype, page=page, causal=True))


@pytest.mark.parametrize("heads", [(2, 2), (9, 3), (8, 2), (8, 1), (130, 1)], ids=str)
def test_group_sizes(device, verify, heads):
    verify(batch(device, [(1, 200), (37, 70), (4, 0)], heads=heads, head_dim=128, causal=True))


@pytest.mark.parametrize("page", [1, 4, 16, 24, 64, 256, None])
@pytest.mark.parametrize("head_major", [False, True])
def test_page_sizes(device, verify, page, head_major):
    case = batch(device, page=page, head_dim=128, new=not head_major, causal=True)
    for name in ("k_cache", "v_cache") if head_major else ():
        case[name] = case[name].transpose(1, 2).contiguous().transpose(1, 2)
    verify(case)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("sources", [{}, {"new": False}, {"cache": False}], ids=str)
def test_masks(device, verify, mask, sources):
    """Without new keys, some requests have more queries than keys, and one has no keys."""
    verify(batch(device, **sources, **MASKS[mask]))


@pytest.mark.parametrize("num_splits", [0, 1, 3, 64])
@pytest.mark.parametrize("new", [False, True])
def test_dead_rows_under_splits(device, verify, new, num_splits):
    options = {"seqused_q": [0, 33, 0, 5, 1, 129, 2], "spare_rows": 70, **MASKS["block and prefix"]}
    verify(batch(device, new=new, num_splits=num_splits, **options))


@pytest.mark.parametrize("seed", range(12))
def test_random_batches(device, verify, seed):
    draw = random.Random(seed)
    lengths = [
        (draw.choice([0, 1, 1, 1, 4, 32, draw.randint(2, 200)]), draw.choice([0, 128, draw.randint(1, 700)]))
        for _ in range(draw.randint(2, 9))
    ]
    options = {
        "heads": draw.choice([(2, 2), (6, 2), (4, 1), (8, 1)]),
        "head_dim": draw.choice([64, 128, 256]),
        "dtype": draw.choice([torch.bfloat16, torch.float16]),
        "page": draw.choice([1, 4, 16, 24, 64, 256, None]),
        "new": draw.random() < 0.6,
        "num_splits": draw.choice([0, 0, 1, 3]),
        "seqused_q": [draw.choice([n, n, draw.randint(0, n)]) for n, _ in lengths],
    }
    if draw.random() < 0.8:
        prefixes = [draw.choice([0, draw.randint(0, n + c)]) for n, c in lengths]
        options.update(causal=True, causal_block_size=draw.choice([1, 1, 4, 32]), prefix_lens=prefixes)
    verify(batch(device, lengths, **options))


def test_more_requests_than_a_gpu_has_blocks(device, verify):
    draw = random.Random(0)
    verify(batch(device, [(draw.choice([0, 1, 1, 3]), draw.randint(0, 40)) for _ in range(600)], causal=True))


@pytest.mark.parametrize(
    ("tokens", "page", "num_splits"), [(1, 16, 0), (1, 256, 1), (40, None, 0), (3, 64, 256)]
)
def test_one_long_request(device, verify, tokens, page, num_splits):
    verify(
        batch(
            device,
            [(tokens, 33001)],
            heads=(4, 1),
            head_dim=128,
            page=page,
            causal=True,
            num_splits=num_splits,
        )
    )


@pytest.mark.parametrize("scale", [0.0, -0.2, 3.0])
def test_softmax_scale(device, verify, scale):
    verify(batch(device, causal=True, softmax_scale=scale))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_scores_that_outgrow_all_earlier_ones(gpu, verify, head_dim, dtype):
    """Some rows of a tile meet, late, keys whose weights overflow on the maximum so far."""
    case = batch(gpu, [(900, 0)], head_dim=head_dim, dtype=dtype, cache=False, causal=True, num_splits=1)
    for key, query, size in [(200, 805, 0.25), (300, 700, 1), (520, 805, 2), (770, 790, 4)]:
        case["k_new"][key] = size * case["q"][query, ::2]
    verify(case)


@pytest.mark.parametrize("lengths", [[], [(0, 5), (0, 0)], [(3, 0), (1, 0)]], ids=str)
@pytest.mark.parametrize("spare_rows", [0, 2])
def test_nothing_to_attend(device, poisoned, lengths, spare_rows):
    case = batch(device, lengths, new=False, spare_rows=spare_rows)
    out, lse = poisoned(jitattn.paged_attention, **case, return_lse=True)
    assert (out.shape, lse.shape) == (case["q"].shape, (4, len(out)))
    assert (out == 0).all() and (lse == -torch.inf).all()


@pytest.mark.parametrize("page", [16, 256])
def test_strided_arguments(device, verify, among_nans, page):
    case = batch(device, page=page, seqused_q=[1, 70, 0, 4, 1, 100, 3], **MASKS["prefix"])
    for name, x in case.items():
        if torch.is_tensor(x):
            case[name] = among_nans(x) if x.is_floating_point() else torch.stack([x, x * 0 - 9], -1)[..., 0]
    verify({**case, "max_seqlen_q": 10**6})


@pytest.mark.parametrize("num_splits", [1, 3])
def test_writes_only_out(device, num_splits):
    case = batch(device, causal=True, num_splits=num_splits)
    before = {name: x.clone() for name, x in case.items() if torch.is_tensor(x)}
    room = torch.full((215, 6, 96), torch.nan, dtype=torch.bfloat16, device=device)
    out = room[1:-1, 1:-1, 16:-16]
    assert jitattn.paged_attention(**case, out=out) is out
    check_rows(out, expected(case)[0])
    assert room.isfinite().sum() == out.numel()
    torch.testing.assert_close({name: case[name] for name in before}, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("page", [16, 256])
def test_pages_past_two_to_the_32_elements(gpu, page):
    case = batch(gpu, head_dim=128, page=page, causal=True)
    used = len(case["k_cache"])
    first = 2**32 // (2 * page * 2 * 128)
    k_cache, v_cache = case["q"].new_empty((first + used, 2, page, 2, 128)).unbind(1)
    k_cache[first:], v_cache[first:] = case["k_cache"], case["v_cache"]
    far = {"k_cache": k_cache, "v_cache": v_cache, "page_table": case["page_table"] + first}
    check(jitattn.paged_attention(**{**case, **far}, return_lse=True), case)


@pytest.mark.parametrize("num_splits", [1, 3])
def test_graph_replays_follow_the_lengths(gpu, captured, num_splits):
    case = batch(gpu, num_splits=num_splits, seqused_q=[n for n, _ in MIXED], **MASKS["prefix"])
    graph, result = captured(lambda: jitattn.paged_attention(**case, return_lse=True))
    graph.replay()
    check(result, case)
    case["cu_seqlens_q"].copy_(torch.tensor([0, 100, 101, 110, 110, 150, 151, 200]))
    case["seqused_q"].copy_(torch.tensor([100, 1, 4, 0, 40, 0, 49]))
    case["page_table"].copy_(case["page_table"].flip(0))
    case["cache_seqlens"].copy_(case["cache_seqlens"].flip(0) * 2 // 3)
    graph.replay()
    check(result, case)


@pytest.mark.parametrize(
    ("head_dim", "dtype", "page", "causal"),
    [(64, torch.float16, 16, False), (128, torch.bfloat16, 16, True), (128, torch.bfloat16, 256, True)],
)
def test_against_flash_attention_3(gpu, head_dim, dtype, page, causal):
    peer = pytest.importorskip("flash_attn_interface")
    lengths = [(1, 300), (70, 129), (1, 64), (133, 140), (3, 513)]
    case = batch(
        gpu, lengths, heads=(8, 2), head_dim=head_dim, dtype=dtype, page=page, new=False, causal=causal
    )
    out, lse = jitattn.paged_attention(**case, return_lse=True)
    # The peer reads whole pages, and table entries that it does not need.
    case.update(k_cache=case["k_cache"].nan_to_num(), v_cache=case["v_cache"].nan_to_num())
    case["page_table"] = case["page_table"].clamp(0, len(case["k_cache"]) - 1)
    theirs, their_lse, *_ = peer.flash_attn_with_kvcache(**case, return_softmax_lse=True)
    check_rows(out, theirs, roundings=2)
    torch.testing.assert_close(lse, their_lse, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "make", "kind"),
    [
        ("q", lambda x: x[0], ValueError),
        ("q", lambda x: x[..., :36], ValueError),
        ("q", lambda x: x[:, :3], ValueError),
        ("q", lambda x: x.float(), TypeError),
        ("q", lambda x: x.requires_grad_(), RuntimeError),
        ("k_cache", lambda x: x[0], ValueError),
        ("k_cache", lambda x: x.half(), TypeError),
        ("k_cache", lambda x: x.mT.contiguous().mT, ValueError),
        ("v_cache", lambda x: None, TypeError),
        ("v_cache", lambda x: x[1:], ValueError),
        ("v_cache", lambda x: x.requires_grad_(), RuntimeError),
        ("k_new", lambda x: x[1:], ValueError),
        ("k_new", lambda x: x[:, :1], ValueError),
        ("v_new", lambda x: None, TypeError),
        ("v_new", lambda x: x.to("meta"), ValueError),
        ("cu_seqlens_q", lambda x: x.long(), TypeError),
        ("cu_seqlens_q", lambda x: x[None], ValueError),
        ("cu_seqlens_q", lambda x: x.tolist(), TypeError),
        ("max_seqlen_q", lambda x: 4.0, TypeError),
        ("max_seqlen_q", lambda x: -1, ValueError),
        ("cache_seqlens", lambda x: None, ValueError),
        ("cache_seqlens", lambda x: x[1:], ValueError),
        ("cache_seqlens", lambda x: x.to("meta"), ValueError),
        ("page_table", lambda x: x.long(), TypeError),
        ("page_table", lambda x: x[1:], ValueError),
        ("page_table", lambda x: x[:, 0], ValueError),
        ("seqused_q", lambda x: x.float(), TypeError),
        ("seqused_q", lambda x: x[:1], ValueError),
        ("prefix_lens", lambda x: x[None], ValueError),
        ("softmax_scale", lambda x: "large", TypeError),
        ("causal_block_size", lambda x: 0, ValueError),
        ("num_splits", lambda x: -1, ValueError),
        ("num_splits", lambda x: 257, ValueError),
        ("out", lambda x: x[1:], ValueError),
        ("out", lambda x: x.float(), TypeError),
        ("out", lambda x: x.mT.contiguous().mT, ValueError),
    ],
)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bad_arguments_are_named(where, name, make, kind):
    case = batch(where, [(4, 20), (1, 3)], causal=True, seqused_q=[4, 1], prefix_lens=[0, 0])
    case["out"] = torch.empty_like(case["q"])
    with pytest.raises(kind, match=rf"\b{name}\b"):
        jitattn.paged_attention(**{**case, name: make(case.get(name))})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal_block_size": 4}, "causal_block_size needs causal"),
        ({"prefix_lens": [2]}, "prefix_lens needs causal"),
        ({"cache": False, "new": False}, "k_cache.*k_new"),
    ],
)
def test_bad_combinations(options, message):
    with pytest.raises(ValueError, match=message):
        jitattn.paged_attention(**batch("cpu", [(4, 20)], **options))
