"""A paged cache with keys of 192 columns and values of 128, from the store to the attention."""

import oracles
import pytest
import torch
from features import FP8, MLA, SIZES, check, on, paged
from features import only_listed_kernels as only_listed_kernels

import jitattn

pytestmark = pytest.mark.operators("paged_attention")


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kernel", [MLA, MLA._replace(fp8=True)], ids=str)
def test_attention_over_one_buffer(device, poisoned, kernel, size):
    """As vLLM keeps it: [pages, Hkv, S, 320]."""
    case = paged(kernel, SIZES[size], new=False, causal=True, window_size=(127, 0), sinks=torch.float32)
    both = torch.cat([case[name].view(torch.uint8) for name in ("k_cache", "v_cache")], -1).to(device)
    both = both.transpose(1, 2).contiguous().transpose(1, 2).view(case["k_cache"].dtype)
    given = on(device, case) | {"k_cache": both[..., :192], "v_cache": both[..., 192:]}
    check(poisoned(jitattn.paged_attention, **given, return_lse=True), oracles.paged_attention(**case), case)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_the_store_writes_only_its_own_columns(device, dtype, traced):
    new = torch.randint(-8, 9, (37, 3, 320)).bfloat16()  # exact in FP8 too
    slots, wanted = torch.randperm(64)[:37], torch.full((64, 3, 384), 96.0)
    both = wanted.to(device, dtype).unflatten(0, (4, 16))
    wanted[slots, :, :320] = new.float()
    store = jitattn.store_kv_cache
    store = torch.compile(store, backend="aot_eager", fullgraph=True) if traced else store
    store(*new.to(device).split(192, -1), both[..., :192], both[..., 192:320], slots.to(device))
    assert torch.equal(both.float().flatten(0, 1).cpu(), wanted)


def test_an_empty_cache_keeps_the_width(device):
    case = on(device, paged(MLA, [(3, 0)], new=False))
    out = jitattn.paged_attention(**case | {name: case[name][:0] for name in ("k_cache", "v_cache")})
    assert out.shape == (3, 8, 128) and not out.any()


@pytest.mark.parametrize(("name", "width"), [("v_cache", 64), ("v_new", 64), ("v_new", 192)])
def test_other_widths_are_refused(name, width):
    case = paged(MLA, [(3, 20)])
    with pytest.raises(ValueError, match=name):
        jitattn.paged_attention(**case | {name: case[name].new_zeros((*case[name].shape[:-1], width))})
