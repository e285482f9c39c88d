"""Paged attention's windows, sinks, soft caps, FP8 caches and head dimensions, against the oracle."""

import random

import features
import oracles
import pytest
import torch
from features import CAPPED, CODED, FP8, PAGED_KERNELS, PLAIN, SIZES, Kernel, check, on, paged
from features import only_listed_kernels as only_listed_kernels

import jitattn
from jitattn.ops.paged_attention import checks, plan, reference
from jitattn.ops.paged_attention.call import Call
from jitattn.ops.paged_attention.dispatcher import DISPATCHER

pytestmark = pytest.mark.operators("paged_attention")

each_size = pytest.mark.parametrize("size", SIZES)
FP8_KERNELS = [kernel for kernel in PAGED_KERNELS if kernel.fp8]


@pytest.fixture
def verify(device, poisoned):
    def run(case):
        result = poisoned(jitattn.paged_attention, **on(device, case), return_lse=True)
        check(result, oracles.paged_attention(**case), case)
        return result

    return run


@each_size
@pytest.mark.parametrize("kernel", PAGED_KERNELS, ids=str)
def test_each_kernel(verify, kernel, size):
    """Decode reads only the cache, in splits. Prefill has new keys."""
    options = {"new": False, "num_splits": 3} if size == "decode" else {"num_splits": 1}
    verify(paged(kernel, SIZES[size], causal=True, **options))


@pytest.mark.parametrize(("size", "page"), [("decode", 16), ("prefill", 256)])
@pytest.mark.parametrize(
    "kernel", [x for x in PAGED_KERNELS if x.head_dim % 64 or x.head_dim == 512], ids=str
)
def test_a_narrow_head_touches_only_its_own_columns(device, among_nans, kernel, size, page):
    """A kernel is wider than such a head, whose neighbours in memory are NaN here."""
    case = paged(kernel, SIZES[size], page=page, causal=True, num_splits=1, new=size == "prefill")
    moved = {
        name: among_nans(x) if torch.is_tensor(x) and x.dim() > 2 else x
        for name, x in on(device, case).items()
    }
    room = moved["q"].new_full((*case["q"].shape[:2], kernel.head_dim + 64), torch.nan)
    result = jitattn.paged_attention(**moved, out=room[..., 16 : 16 + kernel.head_dim], return_lse=True)
    check(result, oracles.paged_attention(**case), case)
    assert room.isfinite().sum() == case["q"].numel()


@each_size
@pytest.mark.parametrize(
    ("window", "options"),
    [
        ((0, -1), {"causal": True}),
        ((0, 0), {"new": False}),
        ((127, -1), {"causal": True, "new": False, "num_splits": 1}),
        ((128, 0), {"causal": True, "num_splits": 3}),
        ((37, 5), {"new": False}),
        ((200, -1), {"num_splits": 64}),
        ((-1, 2), {}),
        ((20, 3), {"causal": True, "causal_block_size": 8}),
        ((9, 1), {"cache": False}),
        ((2**40, 2**31), {}),
    ],
    ids=str,
)
def test_windows(verify, size, window, options):
    verify(paged(PLAIN, SIZES[size], window_size=window, **options))


@each_size
@pytest.mark.parametrize("page", [1, 256, None])
@pytest.mark.parametrize("kernel", [PLAIN, CODED, Kernel("bf16", 88, fp8=True)], ids=str)
def test_a_window_over_pages_of_any_size(verify, kernel, page, size):
    verify(paged(kernel, SIZES[size], page=page, window_size=(150, -1), causal=True, new=False))


# On Hopper, heads of 80 and 96 take steps that are no power of two. The rest take 64 or 128 keys.
UNEVEN = [Kernel("bf16", 80), Kernel("bf16", 96), Kernel("fp16", 192), features.MLA, Kernel("bf16", 256)]
UNEVEN += [Kernel("bf16", 256, fp8=True), PLAIN]
SEVERAL_STEPS = [(40, 700), (1, 481), (250, 337)]


@pytest.fixture
def as_short_prompts(monkeypatch):
    """Heads of 128 take the kernel that only a far larger batch would."""
    monkeypatch.setattr(plan, "_are_short_prompts", lambda call, group: True)


@pytest.mark.parametrize("page", [16, 48, 256, None])
@pytest.mark.parametrize("kernel", UNEVEN, ids=str)
def test_steps_of_any_length_over_pages_of_any_size(verify, as_short_prompts, kernel, page):
    options = {"page": page, "heads": (4, 1), "causal": True}
    verify(paged(kernel, SEVERAL_STEPS, num_splits=1, **options))
    verify(paged(kernel, SEVERAL_STEPS, window_size=(410, -1), new=False, num_splits=2, **options))


@pytest.mark.parametrize("kernel", UNEVEN, ids=str)
def test_steps_of_any_length_over_gaps(gpu, poisoned, as_short_prompts, kernel):
    case = paged(kernel, SEVERAL_STEPS, heads=(4, 1), causal=True)
    case["page_table"][:, [4, 13]] = -1
    holes = torch.tensor([[300, 0, 77], [519, 0, 83]], dtype=torch.int32)
    case |= {"hole_starts": holes[0], "hole_stops": holes[1], "masks_pages": True, "return_lse": True}
    check(poisoned(DISPATCHER.run, Call(**on(gpu, case))), DISPATCHER.run(Call(**case)), case, roundings=2)


def test_a_window_within_a_prefix_and_dead_rows(verify):
    options = {"prefix_lens": [0, 170, 9, 3, 64, 999, 515], "seqused_q": [0, 33, 0, 5, 1, 129, 2]}
    verify(paged(PLAIN, SIZES["prefill"], window_size=(30, 11), causal=True, spare_rows=9, **options))


@each_size
@pytest.mark.parametrize("num_splits", [1, 5])
@pytest.mark.parametrize(
    ("kernel", "dtype", "new"),
    [
        (Kernel("bf16", 64), torch.bfloat16, False),
        (Kernel("fp16", 64), torch.float16, True),
        (CODED, torch.float32, True),
    ],
    ids=str,
)
def test_a_sink_counts_once(verify, kernel, dtype, new, num_splits, size):
    verify(paged(kernel, SIZES[size], sinks=dtype, new=new, causal=True, num_splits=num_splits))


@pytest.mark.parametrize("num_splits", [1, 3])
def test_a_sink_alone_and_sinks_of_any_size(verify, num_splits):
    case = paged(PLAIN, [(3, 0), (4, 200)], new=False, seqused_q=[2, 4], spare_rows=1, num_splits=num_splits)
    sinks = torch.tensor([-torch.inf, -1e30, -200, 0, 7, 40, 300, 1e30])
    out, lse = verify(case | {"sinks": sinks})
    torch.testing.assert_close(lse[:, :2].cpu(), sinks[:, None].expand(-1, 2))
    assert (out[:3] == 0).all() and (lse[:, [2, 7]] == -torch.inf).all()


def test_sinks_may_be_a_parameter_under_no_grad(device):
    case = paged(PLAIN, SIZES["decode"], sinks=torch.float32)
    moved = on(device, case) | {"sinks": torch.nn.Parameter(case["sinks"].to(device))}
    with torch.no_grad():
        check(jitattn.paged_attention(**moved, return_lse=True), oracles.paged_attention(**case), case)
    with pytest.raises(RuntimeError, match=r"^sinks requires a gradient"):
        jitattn.paged_attention(**moved, return_lse=True)


@each_size
@pytest.mark.parametrize(
    ("softcap", "scale"), [(50.0, None), (0.5, None), (5.0, -0.1), (5.0, 0.0), (5.0, 3.0)]
)
def test_soft_caps_come_before_the_mask(verify, softcap, scale, size):
    verify(paged(CAPPED, SIZES[size], softcap=softcap, softmax_scale=scale, causal=True))


@each_size
@pytest.mark.parametrize(
    "cut",
    [lambda x: x[0, 0], lambda x: x[0], lambda x: x[:, :1], lambda x: x[:1], lambda x: x.T.contiguous().T],
    ids=["scalar", "by head", "by request", "one row", "transposed"],
)
def test_descales_broadcast(verify, cut, size):
    case = paged(CODED, SIZES[size], new=False, causal=True)
    verify(case | {name: cut(case[name]) for name in ("k_descale", "v_descale")})


@each_size
def test_descales_default_to_one(verify, size):
    case = paged(CODED, SIZES[size], new=False, causal=True, softmax_scale=0.002)
    verify(case | {"k_descale": None, "v_descale": None})


@each_size
@pytest.mark.parametrize("num_splits", [0, 4, 256])
def test_new_keys_stay_16_bit_beside_an_fp8_cache(verify, num_splits, size):
    used = [n - (r % 3 == 1) for r, (n, _) in enumerate(SIZES[size])]
    verify(paged(CODED, SIZES[size], causal=True, seqused_q=used, spare_rows=3, num_splits=num_splits))


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("kernel", [CODED, Kernel("fp16", 64, fp8=True)], ids=str)
def test_every_fp8_code_has_its_value(device, kernel, tokens):
    """With one key, the output is its value and the LSE its score. The first request's are subnormal."""
    codes = torch.arange(256, dtype=torch.uint8).view(2, 16, 8).transpose(0, 1).reshape(16, 16)
    codes = codes.masked_fill(codes & 127 == 127, 0).repeat(1, kernel.head_dim // 16)
    case = paged(kernel, [(tokens, 1)] * 16, heads=(4, 1), page=None, new=False, softmax_scale=0.05)
    for name in ("k_cache", "v_cache"):
        case[name].view(torch.uint8)[:16, 0, 0] = codes
    case |= {"k_descale": None, "v_descale": None}
    out, lse = jitattn.paged_attention(**on(device, case), return_lse=True)
    wanted, wanted_lse = oracles.paged_attention(**case)
    torch.testing.assert_close(out.cpu().float(), wanted, rtol=torch.finfo(out.dtype).eps, atol=0)
    sizes = wanted_lse.view(4, 16, tokens).abs().amax((0, 2)).repeat_interleave(tokens)
    assert ((lse.cpu() - wanted_lse).abs() <= 1e-3 * sizes).all()


@each_size
@pytest.mark.parametrize("power", [-90, -20, 20, 90])
@pytest.mark.parametrize(
    "kernel", [CODED, CODED._replace(capped=True), CODED._replace(head_dim=256)], ids=str
)
def test_bf16_queries_keep_their_range_over_an_fp8_cache(verify, kernel, power, size):
    """No fp16 holds these. The descale undoes the even heads' factor, and the odd ones' scores vanish."""
    case = paged(kernel, SIZES[size], new=False, causal=True)
    case["q"][:, ::2] *= 2.0**power
    case["q"][:, 1::2] *= 2.0 ** (power - 25)
    verify(case | {"k_descale": case["k_descale"] * 2.0**-power})


def random_case(seed):
    draw = random.Random(seed)
    kernel = draw.choice(draw.choice([PAGED_KERNELS, FP8_KERNELS, PAGED_KERNELS]))
    heads = draw.choice([(2, 2), (6, 2), (4, 1), (8, 1)])
    most = draw.choice([16 * heads[1] // heads[0], 200])
    lengths = [
        (draw.choice([0, 1, 1, most, draw.randint(1, most)]), draw.choice([0, 128, draw.randint(1, 900)]))
        for _ in range(draw.randint(2, 7))
    ]
    options = {
        "page": draw.choice([1, 4, 16, 16, 24, 256, None]),
        "new": draw.random() < 0.5,
        "num_splits": draw.choice([0, 0, 1, 3, 7]),
        "seqused_q": [draw.choice([n, n, draw.randint(0, n)]) for n, _ in lengths],
        "window_size": (draw.choice([-1, 0, 31, draw.randint(1, 400)]), draw.choice([-1, -1, 0, 6])),
        "sinks": draw.choice([None, torch.bfloat16, torch.float32]),
        "spare_rows": draw.choice([0, 5]),
    }
    if draw.random() < 0.8:
        prefixes = [draw.choice([0, draw.randint(0, n + c)]) for n, c in lengths]
        options.update(causal=True, causal_block_size=draw.choice([1, 1, 4, 32]), prefix_lens=prefixes)
    return paged(kernel, lengths, heads=heads, **options)


@pytest.mark.parametrize("seed", range(40))
def test_random_mixes(verify, seed):
    verify(random_case(seed))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(6))
def test_the_reference_takes_requests_together_as_it_does_on_a_gpu(monkeypatch, where, seed):
    """That is the path of the `fallback` policy."""
    case = random_case(seed)
    wanted = oracles.paged_attention(**case)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    result = reference.attend(Call(**{"k_new": None, "v_new": None, **on(where, case)}))
    torch.testing.assert_close(result, wanted, rtol=1e-4, atol=1e-4, check_device=False)


@each_size
@pytest.mark.parametrize(("kernel", "new"), [(PLAIN, True), (CODED, False), (CODED, True)], ids=str)
def test_graph_replays_follow_lengths_sinks_and_descales(gpu, captured, kernel, new, size):
    case = paged(kernel, SIZES[size], sinks=torch.float32, new=new, causal=True) | {"window_size": (400, -1)}
    moved = on(gpu, case)
    graph, result = captured(lambda: jitattn.paged_attention(**moved, return_lse=True))
    for _ in range(2):
        for tensor in result:
            tensor.fill_(torch.nan)
        graph.replay()
        check(result, oracles.paged_attention(**case), case)
        case["cache_seqlens"] = case["cache_seqlens"] * 2 // 3
        case |= {name: case[name].flip(0) for name in ("sinks", "k_descale", "v_descale") if name in case}
        for name in case.keys() & {"cache_seqlens", "sinks", "k_descale", "v_descale"}:
            moved[name].copy_(case[name])


PEER_SIZES = {"decode": [(1, 300), (2, 129), (3, 901)], "prefill": [(1, 300), (70, 129), (133, 640)]}


@pytest.mark.parametrize("size", PEER_SIZES)
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (PLAIN, {"window_size": (100, 0), "causal": True}),
        (PLAIN, {"window_size": (37, 5)}),
        (Kernel("bf16", 64), {"sinks": torch.bfloat16, "causal": True}),
        (Kernel("bf16", 64), {"sinks": torch.bfloat16, "window_size": (127, 0), "causal": True}),
        (CAPPED, {"causal": True}),
        (Kernel("bf16", 96), {"causal": True}),
        (Kernel("fp16", 192), {"causal": True}),
        (CODED, {"causal": True}),
    ],
    ids=str,
)
def test_against_flash_attention_3(gpu, kernel, options, size):
    case = on(gpu, paged(kernel, PEER_SIZES[size], new=False, num_splits=1, **options))
    # The peer reads whole pages and every table entry, and takes an FP8 cache only with an FP8 query.
    theirs = case | {
        name: case[name].float().nan_to_num().to(case[name].dtype) for name in ("k_cache", "v_cache")
    }
    theirs["page_table"] = case["page_table"].clamp(0, len(case["k_cache"]) - 1)
    if kernel.fp8:
        theirs |= {"q": case["q"].to(FP8), "q_descale": torch.ones_like(case["k_descale"])}
        case["q"] = theirs["q"].to(case["q"].dtype)
    out, lse = jitattn.paged_attention(**case, return_lse=True)
    wanted = features.from_flash_attention_3("flash_attn_with_kvcache", **theirs, return_softmax_lse=True)
    if kernel.fp8:  # the peer rounds its weights to FP8 as well, and sums its products in fewer bits
        assert (out.float() - wanted[0].float()).norm() < 0.05 * out.float().norm()
        torch.testing.assert_close(lse, wanted[1], rtol=0, atol=0.03)
    else:  # whether the peer's LSE includes a sink depends on its build
        check((out, lse), (wanted[0], lse if "sinks" in case else wanted[1]), case, roundings=2)


@pytest.mark.parametrize(
    ("name", "make", "kind"),
    [
        ("q", lambda x: x[..., :100], ValueError),
        ("q", lambda x: x[..., :0], ValueError),
        ("q", lambda x: x.repeat(1, 1, 3), ValueError),
        ("q", lambda x: x.to(FP8), TypeError),
        ("k_cache", lambda x: x.view(torch.uint8), TypeError),
        ("k_cache", lambda x: x.view(torch.float8_e5m2), TypeError),
        ("k_cache", lambda x: x.new_empty(*x.shape[:3], 136)[..., :128], ValueError),
        ("v_cache", lambda x: x.bfloat16(), TypeError),
        ("k_new", lambda x: x.to(FP8), TypeError),
        ("window_size", lambda x: 128, TypeError),
        ("window_size", lambda x: None, TypeError),
        ("window_size", lambda x: (1, 2, 3), TypeError),
        ("window_size", lambda x: (9.0, -1), TypeError),
        ("window_size", lambda x: (9, None), TypeError),
        ("window_size", lambda x: (-2, -1), ValueError),
        ("softcap", lambda x: -1.0, ValueError),
        ("softcap", lambda x: float("nan"), ValueError),
        ("softcap", lambda x: float("inf"), ValueError),
        ("softcap", lambda x: 1e-60, ValueError),
        ("softcap", lambda x: None, TypeError),
        ("sinks", lambda x: x[1:], ValueError),
        ("sinks", lambda x: x[None], ValueError),
        ("sinks", lambda x: x.double(), TypeError),
        ("sinks", lambda x: x.tolist(), TypeError),
        ("sinks", lambda x: x.to("meta"), ValueError),
        ("k_descale", lambda x: 0.5, TypeError),
        ("k_descale", lambda x: x.double(), TypeError),
        ("k_descale", lambda x: x[:, 0], ValueError),
        ("k_descale", lambda x: x.clone().requires_grad_(), RuntimeError),
        ("v_descale", lambda x: x[None], ValueError),
        ("v_descale", lambda x: x[1:], ValueError),
        ("v_descale", lambda x: x.to("meta"), ValueError),
    ],
)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bad_arguments_are_named_even_after_a_good_call(where, name, make, kind):
    case = on(where, paged(CODED, [(4, 20), (1, 3), (1, 9)], sinks=torch.float32, window_size=(9, -1)))
    jitattn.paged_attention(**case)
    with pytest.raises(kind, match=rf"^(each bound of )?{name}\b"):
        jitattn.paged_attention(**case | {name: make(case.get(name))})


@pytest.mark.parametrize("name", ["k_descale", "v_descale"])
@pytest.mark.parametrize("cache", [True, False])
def test_a_descale_with_no_fp8_cache_is_refused(name, cache):
    with pytest.raises(ValueError, match=rf"^{name} needs caches of dtype torch.float8_e4m3fn"):
        jitattn.paged_attention(**paged(PLAIN, [(4, 20)], cache=cache), **{name: torch.ones(1)})


def test_an_fp8_cache_with_new_keys_is_held_to_the_combines_limit(monkeypatch):
    case = paged(CODED, [(4, 20)])
    monkeypatch.setattr(checks, "MAX_ELEMENTS", case["q"].numel() - 1)
    jitattn.paged_attention(**case | {"k_new": None, "v_new": None})
    with pytest.raises(ValueError, match="FP8 cache and k_new, q must have at most"):
        jitattn.paged_attention(**case)
