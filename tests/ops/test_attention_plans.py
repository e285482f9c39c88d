"""What the host decides and remembers for paged and varlen attention, with stand-ins for the kernels."""

import weakref

import pytest
import torch
from features import CODED, FP8, MLA, PLAIN, SIZES, Kernel, packed, paged
from test_attention_layers import sequence_attention, sequences
from test_launches import DEVICE, signature
from test_launches import launches as launches
from test_paged_attention import check_rows

import jitattn
from jitattn.core import arch
from jitattn.ops._shared import dispatch, torch_private
from jitattn.ops.paged_attention import fallback
from jitattn.ops.paged_attention.dispatcher import DISPATCHER
from jitattn.runtime import manager
from jitattn.shapes.needs import needed_by_calls


def last(launches):
    variant, values = launches[-1]
    return dict(zip(signature(variant), values, strict=True))


def decode(kernel=PLAIN, **options):
    return paged(kernel, SIZES["decode"], **{"new": False, "causal": True, **options})


@pytest.fixture
def full_checks(monkeypatch):
    """A list that grows with each call that is not served from a remembered plan."""
    seen, checked = [], DISPATCHER.check
    monkeypatch.setattr(DISPATCHER, "check", lambda call: (seen.append(None), checked(call))[1])
    return seen


@pytest.mark.compiler
def test_a_plan_serves_other_tensors_of_the_same_layout_and_keeps_none(launches, full_checks):
    first, second = (decode(CODED, sinks=torch.float32) for _ in range(2))
    results = [jitattn.paged_attention(**case) for case in (first, second)]
    passed = last(launches)
    assert len(full_checks) == 1 and results[0].data_ptr() != results[1].data_ptr()
    for name, given in {
        "table": "page_table",
        "cached": "cache_seqlens",
        "sinks": "sinks",
        "k_descale": "k_descale",
    }.items():
        assert passed[name] == second[given].data_ptr()
    alive = [weakref.ref(x) for x in first.values() if torch.is_tensor(x)]
    del first, launches[:]
    assert not any(ref() is not None for ref in alive)
    manager.forget_calls()
    jitattn.paged_attention(**second)
    assert len(full_checks) == 2


def shifted(x):
    """The same shape and strides, one element further on."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape)


@pytest.mark.parametrize(
    ("name", "make", "kind"),
    [
        ("q", lambda x: x.clone().requires_grad_(), RuntimeError),
        ("k_cache", shifted, ValueError),
        ("k_cache", lambda x: x.mT.contiguous().mT, ValueError),
        ("v_cache", lambda x: x.half(), TypeError),
        ("v_cache", lambda x: x.to("meta"), ValueError),
        ("out", shifted, ValueError),
        ("cache_seqlens", lambda x: x.float(), TypeError),
        ("cache_seqlens", lambda x: x[1:], ValueError),
        ("page_table", lambda x: x.numpy(), TypeError),
        ("max_seqlen_q", float, TypeError),
        ("num_splits", lambda x: 0.0, TypeError),
        ("causal_block_size", float, TypeError),
        ("window_size", lambda x: (-1.0, -1), TypeError),
        ("causal", lambda x: False, ValueError),
    ],
)
@pytest.mark.parametrize("is_tested", [True, False])
def test_a_plan_skips_no_check_that_another_call_fails(launches, monkeypatch, is_tested, name, make, kind):
    monkeypatch.setattr(torch_private, "is_tested", is_tested and torch_private.is_tested)
    case = decode(causal_block_size=2)
    case["out"] = torch.empty_like(case["q"])
    jitattn.paged_attention(**case)
    with pytest.raises(kind, match=rf"\b{name}\b"):
        jitattn.paged_attention(**case | {name: make(case.get(name))})
    assert len(launches) == 1


@pytest.mark.compiler
@pytest.mark.parametrize("twice", [False, True])
def test_calls_that_differ_only_in_a_layout_each_keep_their_plan(launches, full_checks, twice):
    case = decode()
    if twice:
        case["v_cache"] = case["k_cache"]
    for step in [1, 2, 3] * 2:
        lengths = case["cache_seqlens"].repeat_interleave(step)[::step]
        jitattn.paged_attention(**case | {"cache_seqlens": lengths})
        assert last(launches)["cached_step"] == 4 * step
    assert len(full_checks) == 3


def test_the_plans_are_bounded(launches, monkeypatch):
    monkeypatch.setattr(dispatch, "MEMO_SIZE", 24)
    case = decode()
    for longest in range(4, 9):
        for pages in range(1, 12):
            jitattn.paged_attention(
                **case | {"max_seqlen_q": longest, "page_table": case["page_table"][:, :pages]}
            )
            assert 0 < sum(map(len, DISPATCHER.memo.values())) <= 24


def test_a_plan_made_with_gradients_off_does_not_serve_with_them_on(launches):
    case = decode() | {"sinks": torch.nn.Parameter(torch.zeros(8))}
    with torch.no_grad():
        jitattn.paged_attention(**case)
    with pytest.raises(RuntimeError, match="sinks requires a gradient"):
        jitattn.paged_attention(**case)


@pytest.mark.compiler
def test_a_number_in_a_tensor_is_read_at_each_call(launches):
    scale, case = torch.tensor(0.5), decode()
    for value in (0.5, 0.25):
        jitattn.paged_attention(**case, softmax_scale=scale.fill_(value))
        assert last(launches)["scale"] == value


@pytest.mark.compiler
def test_a_remembered_call_still_negates_and_copies(launches):
    case = paged(PLAIN, SIZES["decode"], softmax_scale=-0.5)
    case["k_new"] = shifted(case["k_new"]).copy_(case["k_new"])
    for _ in range(2):
        jitattn.paged_attention(**case)
        passed = last(launches)
        assert torch.equal(passed["q"], -case["q"]) and passed["scale"] == 0.5
        assert torch.equal(passed["k_new"], case["k_new"]) and passed["k_new"].data_ptr() % 16 == 0


@pytest.mark.compiler
def test_sources_of_keys_that_are_empty_are_left_out(launches):
    case = decode(CODED, new=True)
    empty = torch.empty(0, 16, 2, 128, dtype=FP8)
    for _ in range(2):
        jitattn.paged_attention(**case | {"k_cache": empty, "v_cache": empty})
        passed = last(launches)
        assert (passed["k_cache"].dtype, passed["capacity"], passed["k_descale"]) == (torch.bfloat16, 0, 0)
        jitattn.varlen_attention(**packed(MLA, [(3, 0)]))
        passed = last(launches)
        assert (passed["has_new"], passed["key_starts"], passed["v_new"].shape) == (False, 0, (3, 8, 128))


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """CPU tensors pass for a GPU's. The function starts a manager with an empty cache and some variables."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda self: DEVICE, raising=False)
    monkeypatch.setattr(arch, "_card", lambda device: "sm90")
    monkeypatch.setattr(arch, "sm_count", lambda device: 132)
    monkeypatch.setattr(fallback, "_warned", set())

    def start(**variables):
        for name, value in {"CACHE_DIR": tmp_path / "cache", "CACHE_LAYERS": "", **variables}.items():
            monkeypatch.setenv(f"JITATTN_{name}", str(value))
        manager.reset()

    yield start
    manager.reset()


def preload(*entries):
    """As if their kernels had been loaded."""
    for artifact in needed_by_calls({"arch": "sm90", "kernels": list(entries)}):
        manager.default()._functions[artifact.variant.token, artifact.target] = lambda *values: None


def test_remembered_calls_count_as_hits_and_their_log_covers_them(new_process, tmp_path, cli):
    new_process(RECORD=tmp_path / "calls.jsonl", ON_MISS="error")
    entries = [
        {"op": "paged_attention", "head_dim": 72, "kv_dtype": "fp8", "softcap": True},
        {"op": "varlen_attention", "head_dim": 192, "value_dim": 128},
    ]
    preload(*entries)
    needed = needed_by_calls({"arch": "sm90", "kernels": entries})
    for count in (1, 2, 3):
        jitattn.paged_attention(**decode(Kernel("bf16", 72, fp8=True, capped=True)))
        jitattn.varlen_attention(**packed(MLA, [(3, 9)]))
        assert jitattn.stats()["hits"]["memory"] == count * len(needed)
    assert len(DISPATCHER.memo) == 2
    logged = cli("shapes", tmp_path / "calls.jsonl", "--json").json
    assert [x.variant for x in needed_by_calls(logged)] == [x.variant for x in needed]


@pytest.mark.parametrize("policy", ["error", "compile"])
def test_attention_needs_no_kernel_for_an_unusual_head_dimension(new_process, monkeypatch, policy):
    """A program whose shapes file has only the usual ones runs where it must not, or cannot, compile."""

    def no_compiler(self, artifact):
        raise jitattn.JitAttnError("the CuTe DSL is not installed")

    monkeypatch.setattr("jitattn.compiler.pool.Pool.compile", no_compiler)
    real = fallback.missing_kernel
    monkeypatch.setattr(
        fallback, "missing_kernel", lambda _, *rest: real(torch.device("cuda", DEVICE), *rest)
    )
    new_process(ON_MISS=policy)
    q, k, v = sequences("cpu", 5, 9, head_dim=96)
    with pytest.warns(RuntimeWarning, match="no kernel for head dimension 96") as caught:
        for _ in range(4):
            check_rows(jitattn.attention(q, k, v).view(q.shape), sequence_attention(q, k, v))
    assert len(caught) == 1
    assert jitattn.stats()["misses"] in (1, 2)  # one trial of two kernels, which ends when either fails
    with pytest.raises(jitattn.JitAttnError):
        jitattn.attention(*sequences("cpu", 5, 9, head_dim=128))

    new_process(ON_MISS=policy)
    preload({"op": "paged_attention", "head_dim": 96})
    jitattn.attention(q, k, v)
    assert len(DISPATCHER.memo) == 1
