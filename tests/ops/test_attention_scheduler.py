"""The device scheduler's own arithmetic, run on the CPU: every key of every row is attended to once.

NumPy's scalars stand in for the DSL's. The running sums, which need a warp, are taken here.
"""

import importlib
import itertools
import math
from collections import defaultdict
from dataclasses import replace
from functools import reduce
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.compiler

I32, F32 = np.int32, np.float32
_PURE = {"cvt.rpi": np.ceil, "bfind": lambda x: I32(int(x).bit_length() - 1)}
STAND_INS = {
    "Int32": I32,
    "Float32": F32,
    "cutlass": SimpleNamespace(min=np.minimum, max=np.maximum),
    "cute": SimpleNamespace(ceil_div=lambda a, b: -(-a // b), arch=SimpleNamespace(rcp_approx=np.reciprocal)),
    "ptx": SimpleNamespace(
        select=lambda condition, yes, no: np.where(condition, yes, no)[()],
        fmax=lambda *values: reduce(np.maximum, values),
        sqrt=np.sqrt,
        divide=divmod,
        floor_divide=np.floor_divide,
        pure=lambda text, kind, x: next(f for name, f in _PURE.items() if text.startswith(name))(x),
    ),
}


@pytest.fixture(scope="module")
def kernels():
    names = [f"paged_attention.{x}" for x in ("cutting", "work", "requests", "rules", "heads")] + [
        "attention.mask"
    ]
    modules = {name.split(".")[1]: importlib.import_module(f"jitattn.kernels.{name}") for name in names}
    with pytest.MonkeyPatch.context() as patch, np.errstate(divide="ignore", invalid="ignore"):
        for module, (name, value) in itertools.product(modules.values(), STAND_INS.items()):
            patch.setattr(module, name, value, raising=False)
        patch.setattr(modules["work"].Batch, "_order", modules["work"].Batch._order.__wrapped__)
        yield SimpleNamespace(**modules)


def vector(values=None):
    def get(index, default, when=True):
        return I32(values[index]) if values is not None and when else default

    return SimpleNamespace(at=int(values is not None), get=get)


def divisor(value):
    return SimpleNamespace(value=I32(value), divide=lambda x: divmod(x, I32(value)))


def schedule(kernels, lengths, *, blocks, group=4, kv_heads=2, tile=(128, 128), left=2**30, coarseness=1):
    """Each entry's splits, and its items' work. Requests are causal, with new keys after the cached ones."""
    starts, absent = [0, *itertools.accumulate(n for n, _ in lengths)], vector()
    tokens, cached = I32(starts[-1]), vector([keys for _, keys in lengths])
    requests = kernels.requests.Requests(
        len(lengths), tokens, vector(starts), absent, cached, absent, I32(2**30), tokens, 0, 2**30
    )
    rules = kernels.rules.Rules(
        True, divisor(1), absent, absent, absent, I32(left), 2**30, False, absent, absent, None, None
    )
    q = SimpleNamespace(shape=(tokens, group * kv_heads, 128))
    batch = kernels.work.Batch(
        kernels.heads.Heads("bf16", 128), *tile, False, q, None, divisor(kv_heads), divisor(group), rules
    )
    cutter = kernels.cutting.Cutter(
        *tile, 128, group, kv_heads, -(-tile[0] // group), True, left, F32(blocks), 512, False
    )

    entries = [requests.entry(I32(r)) for r in range(len(lengths))]
    loads = [cutter.load(entry) for entry in entries]
    terms = [cutter.terms(load) for load in loads]
    totals = kernels.cutting.Totals(*map(F32, reduce(kernels.cutting.add_terms, terms)))
    (is_even, spare), remaining, cut = cutter.waves(totals), totals.work, []
    for entry, load, (work, *_) in zip(entries, loads, terms, strict=True):
        if is_even and coarseness == 1:
            splits = cutter.even_splits(load, spare)
        else:
            splits = cutter.guided_splits(load, max(remaining, F32(work)), totals.work, F32(coarseness))
        remaining -= F32(work)
        placed = replace(entry, splits=I32(splits), partial_row=I32(0))
        placed = replace(placed, evicts_first=I32(cutter.evicts_first(load, totals)))
        aligns = lambda rows: rows > 64  # noqa: E731
        cut.append((int(splits), [batch.work_of(placed, I32(n), aligns) for n in range(load.items * splits)]))
    return cut


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [([(1, 4000)] * 64, [1] * 64), ([(1, 8000)] * 64, [0] * 64), ([(1, 4000), (33, 4000)], [1, 0])],
    ids=["262 MB", "524 MB", "two tiles of rows"],
)
def test_only_keys_that_a_short_call_reads_once_are_evicted_first(kernels, lengths, expected):
    assert [items[0].evicts_first for _, items in schedule(kernels, lengths, blocks=132)] == expected


def test_the_pass_over_new_keys_differs_only_in_their_format(kernels):
    features = {"value_width": 128, "softcap": True, "query_masks": True}
    coded = kernels.heads.Heads("bf16", 192, fp8_alignment=16, **features)
    assert vars(coded.of_new_keys()) == vars(kernels.heads.Heads("bf16", 192, **features))


CONTEXTS = st.one_of(st.integers(0, 600), st.integers(0, 2**17))
REQUESTS = st.lists(
    st.tuples(st.sampled_from([0, 1, 1, 1, 3, 8, 70, 300]), CONTEXTS), min_size=1, max_size=12
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    REQUESTS,
    st.integers(1, 300),
    st.sampled_from([(1, 1), (4, 2), (7, 3)]),
    st.sampled_from([(16, 64), (128, 128), (192, 64), (128, 80)]),
    st.sampled_from([2**30, 2**30, 0, 1000]),
    st.sampled_from([1, 1, 4]),
)
def test_every_row_meets_each_of_its_keys_once(kernels, lengths, blocks, heads, tile, left, coarseness):
    (group, kv_heads), options = (
        heads,
        {"blocks": blocks, "tile": tile, "left": left, "coarseness": coarseness},
    )
    cut = schedule(kernels, lengths, group=group, kv_heads=kv_heads, **options)
    for (tokens, cached), (splits, items) in zip(lengths, cut, strict=True):
        assert 1 <= splits <= 256
        pieces = defaultdict(list)
        for work in items:
            pieces[work.stream, work.first_row].append(work)
        assert set(pieces) == set(itertools.product(range(kv_heads), range(0, tokens * group, tile[0])))
        for (_, first_row), works in pieces.items():
            works.sort(key=lambda work: work.partial_row)
            assert [x.partial_row for x in works] == [s * tokens * group * kv_heads for s in range(splits)]
            assert [x.sink for x in works] == [1] + [0] * (splits - 1)
            # The pieces adjoin, and span from the first row's first key to the last row's last.
            assert [x.first for x in works] == [0] + [x.stop for x in works[:-1]]
            low = max(cached + first_row // group - left, 0)
            high = cached + min((first_row + tile[0] - 1) // group + 1, tokens)
            assert all(low - tile[1] < x.origin == works[0].origin <= low for x in works)
            assert high <= works[-1].end <= cached + tokens and works[-1].end < high + tile[1]


def makespan(cut, blocks):
    ends = [0] * blocks
    for work in (work for _, items in cut for work in items):
        ends[ends.index(min(ends))] += work.stop - work.first
    return max(ends), sum(ends) / blocks


@pytest.mark.parametrize("blocks", [24, 108, 132, 170])
@pytest.mark.parametrize("seed", range(6))
def test_ragged_decodes_end_together(kernels, blocks, seed):
    draw = np.random.default_rng(seed)
    contexts = np.minimum(draw.lognormal(math.log(2000), 1.2, draw.integers(2, 60)), 2**17).astype(int)
    contexts[draw.integers(len(contexts))] = 2**17
    longest, mean = makespan(schedule(kernels, [(1, keys) for keys in contexts], blocks=blocks), blocks)
    assert longest <= 1.4 * mean + 4


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([(1, 32767)], [16]),
        ([(1, 100)], [1]),
        ([(1, 4095)] * 64, [1] * 64),
        ([(1, 499)] * 3 + [(1, 65535)], [1, 1, 1, 13]),
        ([(2048, 6144)] * 2, [1, 1]),
        ([(400, 15984)], [1]),
    ],
)
def test_only_what_leaves_blocks_idle_is_cut(kernels, lengths, expected):
    assert [splits for splits, _ in schedule(kernels, lengths, blocks=132, kv_heads=8)] == expected
