"""What the emulator makes of a kernel, with no GPU."""

import ctypes
import re
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest
import support
import toys.paired
import toys.products  # noqa: F401 - these register their operators

import jitattn
from jitattn.core.artifact import identify
from jitattn.core.keys import Variant
from jitattn.emulator import waits
from jitattn.emulator.rewrite import cta_group, rewrite

SHAPES = str(support.ROOT / "tests/emulator/shapes.yaml")
KERNEL = """.version 9.4
.target sm_100a
.address_size 64
.visible .entry k(.param .u64 to) {{
  .reg .b16 %h; .reg .b32 %r<5>; .reg .b64 %rd<3>; .reg .pred %p;
  {}
}}"""


def statements(text):
    """Those that stand for `text`, apart from declarations."""
    body = rewrite(f".address_size 64 {text}", "")
    return [x for each in body.split(";") if (x := each.strip("{} \n")) and not x.startswith(".")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("max.f32 %r0, %r1, %r2;", ["max.f32 %r0, %r1, %r2"]),
        ("max.ftz.f32 %r0, %r1, %r2, %r0;", ["max.ftz.f32 %e0, %r1, %r2", "max.ftz.f32 %r0, %e0, %r0"]),
        ("sub.rn.f32.bf16 %r0, %h, %r1;", ["cvt.f32.bf16 %e0, %h", "sub.rn.f32 %r0, %e0, %r1"]),
        ("@!p tcgen05.fence::after_thread_sync;", ["@p bra emu_skip", "fence.acq_rel.cta", "emu_skip:"]),
        ("setmaxnreg.inc.sync.aligned.u32 192; // tcgen05.cp x;", []),
    ],
)
def test_a_statement_is_replaced_by_its_equal(text, expected):
    assert statements(text) == expected


@pytest.mark.parametrize(
    ("shape", "cells"),
    [
        ("16x128b.x4", [(0, 0), (8, 0), (0, 4), (8, 4), (0, 8), (8, 8), (0, 12), (8, 12)]),
        ("16x256b.x2", [(0, 0), (0, 1), (8, 0), (8, 1), (0, 8), (0, 9), (8, 8), (8, 9)]),
    ],
)
def test_each_register_of_a_load_comes_from_its_cell(shape, cells):
    loads = statements(f"tcgen05.ld.sync.aligned.{shape}.b32 {{a, b, c, d, e, f, g, h}}, [t + 8];")
    offsets = [int(match[1]) for x in loads if (match := re.fullmatch(r"ld.b32 ., \[%ew\+(\d+)\]", x))]
    assert [divmod(offset // 4, 512) for offset in offsets] == cells and "add.s32 %e0, %e0, 8" in loads


@pytest.mark.parametrize(
    "text",
    [
        "tcgen05.cp.cta_group::1.4x256b [%r0], %rd0;",
        "tcgen05.mma.cta_group::2.kind::tf32 [%r0], %rd0, %rd1, %r1, %p;",
        "cp.async.bulk.tensor.1d.complete_tx::bytes.multicast::cluster.cta_group::2 [a], [m, {x}], [b], %h;",
        "tcgen05.mma.cta_group::1.kind::f16 [%r0], %rd0, %rd1, %r1, %p, 3;",
        "tcgen05.ld.sync.aligned.16x64b.x1.b32 {%r0}, [%r1];",
    ],
)
def test_an_instruction_that_is_not_emulated_is_refused_by_name(text):
    with pytest.raises(NotImplementedError, match=re.escape(text)):
        statements(text)


def test_a_load_for_a_pair_takes_the_barrier_that_its_relay_gives():
    opcode = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    found = statements(f"{opcode}.cta_group::2 [to], [map, {{x, y}}], [bar], policy;")
    steps = re.findall(r"emu_\w+_relay|cp\.async[^;]*", ";".join(found))
    assert steps == ["emu_begin_relay", f"{opcode} [to], [map, {{x, y}}], [%e2], policy", "emu_end_relay"]


def test_a_module_has_one_cta_group():
    one, two = (f"tcgen05.alloc.cta_group::{n}.sync.aligned.b32 [a], 32;" for n in (1, 2))
    assert [cta_group(text) for text in ("", one, two)] == [1, 1, 2]
    with pytest.raises(NotImplementedError, match="mix"):
        cta_group(one + two)


def test_the_copies_of_a_wait_share_its_number():
    wait = "tcgen05.wait::st.sync.aligned;"
    first, second = (f"// emitted at:a.py:{line}\n{wait}\n// emitted at:\n" for line in (1, 2))
    text, names = waits.number(first + second + first + wait)
    named = [names[int(number)].partition("+")[0] for number in re.findall(r"\.w(\d+);", text)]
    assert named == ["a.py:1", "a.py:2", "a.py:1", "PTX"]


def test_what_blackwell_adds_beside_tcgen05_assembles_or_says_why():
    from jitattn.emulator.image import assemble

    known = "fma.rn.ftz.f32x2 %rd0, %rd0, %rd1, %rd2; fma.rn.f32.f16 %r0, %h, %h, %r1;"
    assert assemble(KERNEL.format(known), "sm_90a").startswith(b"\x7fELF")
    with pytest.raises(NotImplementedError, match="redux"):
        assemble(KERNEL.format("redux.sync.max.f32 %r0, %r1, -1;"), "sm_90a")


def test_each_kernel_starts_by_poisoning_shared_memory():
    text = rewrite(
        ".address_size 64 .func f() { ret; } .entry a() .maxntid 32 { ret; } .entry b() { ret; }", ""
    )
    bodies = [body for body, _ in re.findall(r"\(\)(.*?)(ret;)", text, re.DOTALL)]
    assert [bool(re.search(r"st\.shared.*barrier\.sync", x, re.DOTALL)) for x in bodies] == [
        False,
        True,
        True,
    ]


def test_no_parameter_of_a_call_is_named_like_a_global_which_the_assembler_would_read_instead():
    from jitattn.emulator.image import runtime

    call = rewrite(".address_size 64 mbarrier.try_wait.parity.shared.b64 p, [at], 0;", "")
    parameters = set(re.findall(r"\.param \.b\d+ (\w+)", call))
    known = set(re.findall(r"\.global .* (\w+)\[", runtime("sm_90a", 2)))
    assert parameters and "emu_state" in known and not parameters & known


def test_only_an_emulated_artifact_has_the_emulator_in_its_identity():
    kernel, plain = Variant("toys.products.sm100:build"), Variant("toys.fill:build", value=1)
    emulated = identify(kernel, "sm_90a")[0]
    assert emulated["emulates"] == "sm_100a" and {"rewrite.py", "tcgen05.cu"} <= emulated["emulator"].keys()
    assert not any("emulates" in identify(*pair)[0] for pair in ((kernel, "sm_100a"), (plain, "sm_90a")))


def images(library):
    """The architecture of each cubin in a library, from its ELF flags."""
    starts = [match.start() for match in re.finditer(rb"(?s)\x7fELF.{14}\xbe\0", library)]
    return sorted(struct.unpack_from("I", library, start + 48)[0] >> 8 & 0xFF for start in starts)


@pytest.mark.compiler
def test_an_emulated_artifact_builds_here_and_loads_with_no_emulator(cli, monkeypatch):
    for row in jitattn.warmup(SHAPES)["artifacts"]:
        library = Path(row["path"]).read_bytes()
        assert images(library) == [90, 100] and re.search(
            rb"wait \d+: common/ptx.py:\d+ common/barriers", library
        )
    assert [entry["state"] for entry in cli("cache", "ls", "--json").json["entries"]] == ["current"] * 2
    assert cli("check", "--shapes", SHAPES, "--arch", "sm100").code == 1
    code = "import sys, jitattn, toys.products, toys.paired"
    code += f"; jitattn.preload({SHAPES!r}); print(sorted(sys.modules))"
    assert "emulator" not in support.python(code, JITATTN_ON_MISS="error")


@pytest.mark.compiler
def test_a_host_without_the_extra_is_told_to_install_it(monkeypatch):
    monkeypatch.setattr("jitattn.compiler.link.sys", SimpleNamespace(path=[]))
    with pytest.raises(jitattn.JitAttnError, match=r"pip install 'jitattn\[emulator\]'"):
        jitattn.CompileManager().load(jitattn.KernelKey("products", "sm100@sm90"))


RUNTIME = """
#include <string.h>
unsigned on_device[3], copies;
int cudaLibraryLoadData(void **library, const char *image) { return *library = (void *)image, 0; }
int cudaLibraryGetGlobal(void **at, void *size, char *library, char *name) {
    return *at = on_device, memcmp(library, "emulated", 8) || strncmp(name, "emu", 3);
}
int cudaMemcpy(unsigned *to, unsigned *from) { return memcpy(to, from, sizeof on_device), copies++, 0; }
int cudaMemset(void) { return 0; }
int cudaDeviceSynchronize(void) { return 0; }
int cudaGetDevice(int *device) { return *device = 0; }
int __real_cudaLaunchKernelExC(void) {
    return 1000 * copies + 100 * on_device[0] + 10 * on_device[1] + on_device[2];
}
"""


def test_a_launch_takes_the_settings_of_the_moment(write, tmp_path, monkeypatch):
    write("image.cubin", "emulated")
    write("waits.txt", "")
    sources = [support.ROOT / "jitattn/emulator/shim.c", write("runtime.c", RUNTIME)]
    assert support.run("cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", *sources, cwd=tmp_path).code == 0
    shim = ctypes.CDLL(str(tmp_path / "a.out"))
    assert shim["__wrap__cudaLibraryLoadData"](ctypes.byref(ctypes.c_void_p())) == 0
    results = []
    for setting in ("MODE=", "MODE=2", "MODE=3", "MODE=20", "MODE=0", "LOG=1", "DROP=7", "DROP=x"):
        monkeypatch.setenv(*f"JITATTN_EMULATOR_{setting}".split("="))
        results.append(shim["__wrap_cudaLaunchKernelExC"]())
    assert results == [1200, 1200, 1, 1, 2000, 3010, 4017, 1]
