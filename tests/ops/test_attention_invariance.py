"""`batch_invariant=True`: a row's bits follow from its own query and keys, and from nothing else."""

import itertools

import oracles
import pytest
import torch
from features import CODED, FP8, MLA, PLAIN, SIZES, Kernel, check, on, packed, paged
from features import only_listed_kernels as only_listed_kernels

import jitattn

TOKENS, PAGE, HEADS = 1100, 16, (8, 2)
CPU_TOKENS = 40  # the reference takes a row at a time
CAPPED = Kernel("fp16", 64, capped=True)
CHUNKINGS = [(0, 512, 1024, TOKENS), (0, 1, 77, 130, 131, 700, 1097, 1098, 1099, TOKENS)]
MASKS = [{}, {"window_size": (300, 0)}, {"window_size": (17, 0)}]


def scaled(device, *positions):
    """The positions themselves, or on the CPU the same shares of a shorter prompt."""
    return positions if device == "cuda" else tuple(-(-x * CPU_TOKENS // TOKENS) for x in positions)


def spans_of(device, cuts):
    return itertools.pairwise(dict.fromkeys(scaled(device, *cuts)))


def prompt(device, kernel):
    """Queries of very different sizes, and keys that grow: rows raise their maxima late, and not together."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if kernel.dtype == "bf16" else torch.float16
    q = torch.randn(TOKENS, HEADS[0], kernel.head_dim) * 6 * torch.rand(TOKENS, HEADS[0], 1) ** 2
    k = torch.randn(TOKENS, HEADS[1], kernel.head_dim) * torch.linspace(0.1, 3, TOKENS)[:, None, None]
    v = torch.randn(TOKENS, HEADS[1], kernel.value_dim or kernel.head_dim)
    options = {"causal": True, "batch_invariant": True, "return_lse": True, "softcap": 30.0 * kernel.capped}
    return [x.to(device, dtype) for x in (q, k, v)], options | {"sinks": torch.randn(HEADS[0], device=device)}


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_same(result, whole, start, stop):
    (out, lse), rows = result, slice(-(stop - start), None)
    assert torch.equal(out[rows], whole[0][start:stop]) and torch.equal(lse[:, rows], whole[1][:, start:stop])


@pytest.mark.parametrize("mask", MASKS, ids=["causal", "window", "narrow window"])
@pytest.mark.parametrize(
    ("kernel", "new"), [(PLAIN, False), (PLAIN, True), (CAPPED, True), (CODED, False)], ids=str
)
def test_chunks_and_neighbours_change_no_bit(device, kernel, new, mask):
    (q, k, v), options = prompt(device, kernel)
    pages = -(-TOKENS // PAGE)
    caches = [torch.cat([x, x[: pages * PAGE - TOKENS]]).unflatten(0, (pages, PAGE)) for x in (k, v)]
    caches = [x.to(FP8) for x in caches] if kernel.fp8 else caches

    def attend(*spans):
        """Each span of the prompt is a request, and all share its pages."""
        rows = torch.cat([torch.arange(*span) for span in spans]).to(device)
        return jitattn.paged_attention(
            *(q[rows], *caches, *((k[rows], v[rows]) if new else ())),
            cu_seqlens_q=ints([0, *itertools.accumulate(stop - start for start, stop in spans)], device),
            max_seqlen_q=max(stop - start for start, stop in spans),
            cache_seqlens=ints([span[not new] for span in spans], device),
            page_table=ints([range(pages)] * len(spans), device),
            **options | mask,
        )

    whole = attend(scaled(device, 0, TOKENS))
    for cuts in CHUNKINGS:
        for span in spans_of(device, cuts):
            assert_same(attend(span), whole, *span)
            assert_same(attend((1000, 1001), scaled(device, 3, 200), (1050, 1051), span), whole, *span)


@pytest.mark.parametrize("mask", MASKS, ids=["causal", "window", "narrow window"])
@pytest.mark.parametrize("kernel", [PLAIN, MLA], ids=str)
def test_the_same_for_packed_sequences(device, kernel, mask):
    (q, k, v), options = prompt(device, kernel)

    def attend(*spans):
        queries, keys = [q[start:stop] for start, stop in spans], [stop for _, stop in spans]
        starts = [ints([0, *itertools.accumulate(x)], device) for x in (map(len, queries), keys)]
        packed_keys = (torch.cat([x[:stop] for stop in keys]) for x in (k, v))
        return jitattn.varlen_attention(
            torch.cat(queries), *packed_keys, *starts, max(map(len, queries)), max(keys), **options | mask
        )

    whole = attend(scaled(device, 0, TOKENS))
    for span in spans_of(device, CHUNKINGS[1]):
        assert_same(attend((30, 41), span), whole, *span)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("kernel", [PLAIN, CAPPED, CODED], ids=str)
def test_invariant_results_are_right(device, poisoned, kernel, sizes):
    options = {"causal": True, "window_size": (200, 0), "sinks": torch.float32, "new": not kernel.fp8}
    case = paged(kernel, SIZES[sizes], **options)
    result = poisoned(jitattn.paged_attention, **on(device, case), batch_invariant=True, return_lse=True)
    check(result, oracles.paged_attention(**case), case)


def test_invariant_packed_results_are_right(device, poisoned):
    case = packed(MLA, [(150, 777), (9, 4), (3, 0)], causal=True)
    result = poisoned(jitattn.varlen_attention, **on(device, case), batch_invariant=True, return_lse=True)
    check(result, oracles.varlen_attention(**case), case)


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [(PLAIN, {"num_splits": 2}, "num_splits"), (CODED, {}, "k_new with an FP8")],
)
def test_what_cannot_be_invariant_is_refused(kernel, options, message):
    with pytest.raises(ValueError, match=message):
        jitattn.paged_attention(**paged(kernel, SIZES["decode"], **options), batch_invariant=True)
