import json
import math

import pytest
import torch

import jitattn
from jitattn.ops.store_kv_cache import reference
from jitattn.shapes.from_logs import summarise
from jitattn.shapes.needs import needed_by_calls

pytestmark = pytest.mark.operators("store_kv_cache")

ARGUMENTS = ["k", "v", "k_cache", "v_cache", "slot_mapping"]
FP8 = torch.float8_e4m3fn
LAYOUTS = {"unified": None, "distinct": 8, "distinct x=4": 4, "distinct x=24": 24}


def tensors(device, layout, tokens=37, heads=3, head_dim=48, page=5, dtype=torch.bfloat16):
    """Any bit patterns, NaN included, with k and v as views of a packed QKV; and shuffled slots."""
    torch.manual_seed(0)
    pages, x = tokens // page + 2, LAYOUTS[layout]
    unified = [(pages, page, heads, head_dim)] * 2
    shapes = (
        unified if x is None else [(pages, heads, head_dim // x, page, x), (pages, heads, head_dim, page)]
    )
    packed, k_cache, v_cache = (
        torch.randint(-(2**15), 2**15, shape, dtype=torch.int16).to(device).view(dtype)
        for shape in [(tokens, 3, heads, head_dim), *shapes]
    )
    return packed[:, 1], packed[:, 2], k_cache, v_cache, torch.randperm(pages * page)[:tokens].to(device)


def bits(*values):
    return [x.view(torch.int16).to("cpu", copy=True) for x in values]


def by_definition(k, v, k_cache, v_cache, slots):
    k, v, k_cache, v_cache = bits(k, v, k_cache, v_cache)
    size = k_cache.shape[1] if k_cache.dim() == 4 else k_cache.shape[3]
    for i, slot in enumerate(slots.tolist()):
        page, offset = divmod(slot, size)
        if 0 <= page < len(k_cache) and k_cache.dim() == 4:
            k_cache[page, offset], v_cache[page, offset] = k[i], v[i]
        elif 0 <= page < len(k_cache):
            d, x = torch.arange(k.shape[2]), k_cache.shape[4]
            k_cache[page][:, d // x, offset, d % x], v_cache[page, :, :, offset] = k[i], v[i]
    return [k_cache, v_cache]


def verify(*case):
    wanted = by_definition(*case)
    assert jitattn.store_kv_cache(*case) is None
    torch.testing.assert_close(bits(*case[2:4]), wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 1, 24, 1), (37, 3, 48, 5), (130, 8, 192, 16)], ids=str)
def test_every_bit_arrives(device, layout, shape, dtype):
    verify(*tensors(device, layout, *shape, dtype))


@pytest.mark.parametrize("layout", ["unified", "distinct"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_slots_outside_the_cache_are_skipped(device, layout, dtype):
    k, v, k_cache, v_cache, _ = tensors(device, layout, tokens=12, page=4)
    # The pages on either side show a write past the ends, and a slot cut to 32 bits would land on 3.
    far = [2**32 + 3, 3 - 2**32] if dtype == torch.int64 else [-5, 14]
    slots = torch.tensor(
        [-1, 11, 12, -4, 2**31 - 1, 0, -(2**31), 15, *far, 6, -1], dtype=dtype, device=device
    )
    outside = bits(k_cache[::4], v_cache[::4])
    verify(k, v, k_cache[1:4], v_cache[1:4], slots.repeat_interleave(3)[::3])
    torch.testing.assert_close(bits(k_cache[::4], v_cache[::4]), outside)


@pytest.mark.parametrize("layout", ["unified", "distinct"])
def test_nothing_to_store(device, layout):
    k, v, k_cache, v_cache, slots = tensors(device, layout)
    verify(k, v, k_cache, v_cache, torch.full_like(slots, -1))
    verify(k[:0], v[:0], k_cache, v_cache, slots[:0])
    verify(k, v, k_cache[:0], v_cache[:0], slots)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_tensors(device, among_nans, layout):
    k, v, k_cache, v_cache, slots = tensors(device, layout)
    verify(
        k.mT.contiguous().mT,
        v,
        among_nans(k_cache),
        v_cache.transpose(1, 2).contiguous().transpose(1, 2),
        slots,
    )


def test_distinct_cache_with_no_contiguous_rows(device):
    k, v, k_cache, v_cache, slots = tensors(device, "distinct")
    verify(k, v, k_cache.mT.contiguous().mT, v_cache.mT.contiguous().mT, slots)


@pytest.mark.parametrize("layout", ["unified", "distinct"])
def test_reference_reads_no_value_off_the_cpu(layout):
    """Meta tensors have no values, so this fails wherever a GPU would be waited for."""
    assert reference.store_kv_cache(*tensors("meta", layout)) is None


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["unified", "distinct"])
def test_pages_past_two_to_the_32_elements(layout):
    k, v, k_cache, v_cache, slots = case = tensors("cuda", layout, head_dim=128, page=16)
    first = 2**32 // (2 * k_cache[0].numel())
    room = k.new_empty((first + len(k_cache), 2, k_cache[0].numel()))
    far_k, far_v = (room[:, i].unflatten(1, x.shape[1:]) for i, x in enumerate((k_cache, v_cache)))
    far_k[first:], far_v[first:] = k_cache, v_cache
    jitattn.store_kv_cache(k, v, far_k, far_v, (slots + 16 * first).int())
    torch.testing.assert_close(bits(far_k[first:], far_v[first:]), by_definition(*case))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["unified", "distinct"])
def test_graph_replays_follow_the_slots(captured, layout):
    case = tensors("cuda", layout)
    graph, _ = captured(lambda: jitattn.store_kv_cache(*case))
    case[4].sub_(3)
    wanted = by_definition(*case)
    graph.replay()
    torch.testing.assert_close(bits(*case[2:4]), wanted)


@pytest.mark.parametrize(
    ("layout", "name", "make", "kind"),
    [
        ("unified", "k", lambda x: x.flatten(1), ValueError),
        ("unified", "k", lambda x: x[..., :12], ValueError),
        ("unified", "k", lambda x: x.float(), TypeError),
        ("unified", "k", lambda x: x.clone().requires_grad_(), RuntimeError),
        ("unified", "v", lambda x: x[1:], ValueError),
        ("unified", "v", lambda x: x.half(), TypeError),
        ("unified", "k_cache", lambda x: x[0], ValueError),
        ("unified", "k_cache", lambda x: x[:, :, 1:], ValueError),
        ("unified", "k_cache", lambda x: x.mT.contiguous().mT, ValueError),
        ("unified", "k_cache", lambda x: x.to("meta"), ValueError),
        ("unified", "v_cache", lambda x: x[1:], ValueError),
        ("unified", "v_cache", lambda x: x.half(), TypeError),
        ("unified", "slot_mapping", lambda x: x[1:], ValueError),
        ("unified", "slot_mapping", lambda x: x.repeat(2), ValueError),
        ("unified", "slot_mapping", lambda x: x.float(), TypeError),
        ("unified", "slot_mapping", lambda x: x.tolist(), TypeError),
        ("distinct", "k_cache", lambda x: x[:, :, 1:], ValueError),
        ("distinct", "k_cache", lambda x: x[:, 1:], ValueError),
        ("distinct", "v_cache", lambda x: x.mT, ValueError),
    ],
)
def test_bad_arguments_are_named(device, layout, name, make, kind):
    good = dict(zip(ARGUMENTS, tensors(device, layout), strict=True))
    with pytest.raises(kind, match=rf"^{name}\b"):
        jitattn.store_kv_cache(**{**good, name: make(good[name])})


# Caches of e4m3.

# Ties at the powers of two, quotients near a tie at the next few, and then the ends of fp32.
SCALES = [1, 2**-7, 3, 0.3, 7 / 448, 1.7, 1e-3, 41, 1e-36, 1e-42, 1e36, 3e38, -0.7, 0, math.inf, math.nan]


def fp8_tensors(device, layout, *shape, **options):
    """As `tensors`, with values that e4m3 can tell apart, and any bytes in the caches."""
    k, v, *caches, slots = tensors(device, layout, *shape, **options)
    for new in (k, v):
        new.normal_()
    caches = [torch.randint(256, x.shape, dtype=torch.uint8).to(device).view(FP8) for x in caches]
    return k, v, *caches, slots


def nearest_code(x):
    """By a search among the midpoints of e4m3's values, with no conversion of torch's."""
    values = [(m + 8 * (e > 0)) * 2.0 ** (max(e, 1) - 10) for e in range(16) for m in range(8)][:127]
    values = torch.tensor(values)
    midpoints = (values[1:] + values[:-1]) / 2
    below, above = (torch.bucketize(x.abs().contiguous(), midpoints, right=side) for side in (False, True))
    code = torch.where(below % 2 == 0, below, above) + 128 * x.signbit()
    return torch.where(x.isnan(), 127, code).to(torch.int16)


def codes(x, scale):
    scale = torch.as_tensor(1 if scale is None else scale, dtype=torch.float32).cpu()
    return nearest_code(x.cpu().float() / scale.reshape(-1, 1))


def fp8_bits(*values):
    return [x.view(torch.uint8).cpu().to(torch.int16) for x in values]


def fp8_by_definition(k, v, k_cache, v_cache, slots, k_scale=None, v_scale=None):
    return by_definition(codes(k, k_scale), codes(v, v_scale), *fp8_bits(k_cache, v_cache), slots)


def verify_fp8(*case, store=jitattn.store_kv_cache):
    wanted = fp8_by_definition(*case)
    store(*case)
    torch.testing.assert_close(fp8_bits(*case[2:4]), wanted)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


@pytest.mark.parametrize("layout", ["unified", "distinct"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_value_rounds_to_the_nearest_code(device, layout, dtype):
    k, v, *rest = fp8_tensors(device, layout, 64, len(SCALES), 1024, dtype=dtype)
    k.copy_(every_value(dtype).view(64, 1, 1024))
    v.copy_(k.flip(0))
    scales = torch.tensor(SCALES, device=device)
    verify_fp8(k, v, *rest, scales, scales.flip(0))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 1, 24, 1), (37, 3, 72, 5), (130, 8, 192, 16)], ids=str)
def test_each_form_of_scale(device, layout, shape):
    case = fp8_tensors(device, layout, *shape)
    per_head = torch.rand(shape[1], 3, device=device)[:, 1] + 0.01
    one = torch.tensor(0.03, device=device)
    for scales in (
        (),
        (per_head.repeat_interleave(3)[::3], one),
        (one.view(1, 1), per_head),
        (0.3, 2),
        (None, one.expand(shape[1])),
    ):
        verify_fp8(*case, *scales)


@pytest.mark.parametrize("layout", ["unified", "distinct"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_fp8_writes_nothing_but_its_slots(device, poisoned, layout, dtype):
    """The caches lie inside larger ones, with rows that start 8 bytes off a 16-byte boundary."""
    k, v, *caches, _ = fp8_tensors(device, layout, tokens=10, head_dim=24, page=4)
    rooms = [x.new_full((*(n + 2 for n in x.shape[:-1]), 48), math.nan) for x in caches]

    def inner(room, like):
        return room[(*[slice(1, -1)] * (like.dim() - 1), slice(8, 8 + like.shape[-1]))]

    far = 2**32 + 3 if dtype == torch.int64 else -5
    slots = torch.tensor([-1, 15, 16, -4, 2**31 - 1, 0, -(2**31), 19, far, 6], dtype=dtype, device=device)
    case = (k.mT.contiguous().mT, v, *map(inner, rooms, caches), slots, 0.5, 0.1)
    wanted = fp8_bits(*rooms)
    for room, cache in zip(wanted, fp8_by_definition(*case), strict=True):
        inner(room, cache).copy_(cache)
    poisoned(jitattn.store_kv_cache, *case)
    torch.testing.assert_close(fp8_bits(*rooms), wanted)


def test_distinct_fp8_cache_with_no_contiguous_rows(device):
    k, v, k_cache, v_cache, slots = fp8_tensors(device, "distinct")
    verify_fp8(k, v, k_cache.mT.contiguous().mT, v_cache.mT.contiguous().mT, slots)


def test_fp8_reference_reads_no_value_off_the_cpu():
    case = fp8_tensors("meta", "unified")
    assert reference.store_kv_cache(*case, 0.3, torch.ones(3, device="meta")) is None


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["unified", "distinct"])
def test_graph_replays_follow_the_scales(captured, layout):
    case = (*fp8_tensors("cuda", layout), torch.ones(3, device="cuda"), 0.3)
    graph, _ = captured(lambda: jitattn.store_kv_cache(*case))
    case[4].sub_(3)
    case[5].uniform_(0.01, 1)
    wanted = fp8_by_definition(*case)
    graph.replay()
    torch.testing.assert_close(fp8_bits(*case[2:4]), wanted)


def test_one_graph_serves_every_length_and_scale():
    store = torch.compile(jitattn.store_kv_cache, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((37, "default"), (59, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            verify_fp8(*fp8_tensors("cpu", "unified", tokens), torch.rand(3), 7 / tokens, store=store)


@pytest.mark.compiler
def test_the_kernels_arithmetic_on_the_cpu():
    """The division of every card, and the rounding of those with no conversion, compiled for the host."""
    import cutlass
    from cutlass import cute

    from jitattn.kernels.store_kv_cache import fp8

    @cute.jit
    def convert(x: cute.Tensor, scale: cutlass.Float32, out: cute.Tensor):
        for i in range(x.shape[0]):
            out[i] = fp8.round_in_software(fp8.Scale(scale).divide(x[i]))

    x = torch.cat([every_value(dtype).float() for dtype in (torch.bfloat16, torch.float16)])
    out = torch.empty(len(x), dtype=torch.int32)
    x_fake, out_fake = (
        cute.runtime.make_fake_compact_tensor(kind, (len(x),), memspace=cutlass.AddressSpace.generic)
        for kind in (cutlass.Float32, cutlass.Int32)
    )
    compiled = cute.compile(convert, x_fake, cutlass.Float32(1), out_fake, options="--enable-tvm-ffi")
    for scale in SCALES:
        compiled(x, float(scale), out)
        torch.testing.assert_close(out.short(), codes(x, scale)[0])


@pytest.mark.parametrize(
    ("name", "make", "kind"),
    [
        ("k", lambda x: x.to(FP8), TypeError),
        ("k_cache", lambda x: x.view(torch.float8_e5m2), TypeError),
        ("k_cache", lambda x: x.mT.contiguous().mT, ValueError),
        ("v_cache", lambda x: x.new_empty(x.numel() + 4)[4:].view(x.shape), ValueError),
        ("v_cache", lambda x: x.bfloat16(), TypeError),
        ("k_scale", lambda x: x[1:], ValueError),
        ("k_scale", lambda x: x[None], ValueError),
        ("k_scale", lambda x: x.double(), TypeError),
        ("k_scale", lambda x: x.to("meta"), ValueError),
        ("k_scale", lambda x: x.clone().requires_grad_(), RuntimeError),
        ("v_scale", lambda x: x.tolist(), TypeError),
        ("v_scale", lambda x: "2", TypeError),
        *[("v_scale", lambda x, bad=bad: bad, ValueError) for bad in (0, -1.0, 1e39, math.nan)],
    ],
)
def test_bad_fp8_arguments_are_named(device, name, make, kind):
    values = (*fp8_tensors(device, "unified"), *torch.ones(2, 3, device=device))
    good = dict(zip([*ARGUMENTS, "k_scale", "v_scale"], values, strict=True))
    with pytest.raises(kind, match=rf"^{name}\b"):
        jitattn.store_kv_cache(**{**good, name: make(good[name])})


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
def test_a_16_bit_cache_takes_no_scale(device, name):
    with pytest.raises(ValueError, match=rf"^{name} is only for float8_e4m3fn caches"):
        jitattn.store_kv_cache(*tensors(device, "unified"), **{name: 1.0})


def test_a_shapes_file_builds_fp8_kernels_only_if_it_names_them():
    def builders(**fields):
        items = needed_by_calls({"arch": ["sm80", "sm89"], "kernels": [{"op": "store_kv_cache", **fields}]})
        return {
            (x.target, x.variant.builder.split(".")[-1], x.variant.params.get("native_fp8")) for x in items
        }

    assert builders(layout="unified") == {("sm_80", "unified:build", None), ("sm_89", "unified:build", None)}
    assert builders(layout="unified", kv_dtype="float8_e4m3fn") == {
        ("sm_80", "unified:build_fp8", False),
        ("sm_89", "unified:build_fp8", True),
    }


def test_a_log_with_no_kv_dtype_is_of_16_bit_caches(tmp_path):
    fields = {"tokens": 3, "heads": 2, "head_dim": 64, "dtype": "bf16", "layout": "unified"}
    log = tmp_path / "calls.jsonl"
    log.write_text(json.dumps({"version": 1, "op": "store_kv_cache", "arch": "sm90", "fields": fields}))
    assert summarise([str(log)])["kernels"] == [{"op": "store_kv_cache", **fields, "kv_dtype": "auto"}]
