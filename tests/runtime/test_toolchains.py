"""The supported DSLs: each one's artifacts serve the other's hosts, and need nothing of the build machine.

The tests that compile use the DSL that is installed. CI runs this file under each.
"""

import os
import re
import sys
from pathlib import Path

import pytest
import support
from support import fill_key, values

import jitattn
from jitattn import CompileManager, KernelKey
from jitattn.cache_tools.store import Store
from jitattn.compiler.link import link
from jitattn.core import toolchain


@pytest.fixture(params=[("4.9.1", "4.8.0"), ("4.8.0", "4.9.0")], ids="-to-".join)
def switch(request, monkeypatch):
    """The host has one DSL, until this is called."""
    first, second = request.param
    monkeypatch.setattr(toolchain, "dsl_version", lambda: first)
    return lambda: monkeypatch.setattr(toolchain, "dsl_version", lambda: second)


@pytest.mark.parametrize(
    ("source", "version"),
    [('__version__ = "4.8.0"', "4.8.0"), ('__version__ = "4.7.1"', "4.9.1"), ("", "4.9.1")],
)
def test_the_installed_version_is_read_without_importing_it(package, monkeypatch, source, version):
    monkeypatch.delitem(sys.modules, "cutlass", raising=False)
    package("cutlass/__init__.py", f"raise SystemError\n{source}\n")
    assert toolchain.dsl_version.__wrapped__() == version


def test_a_cache_serves_every_command_on_a_host_with_the_other_dsl(
    switch, compiles, cli, shapes, store, tmp_path
):
    built = cli("warmup", "--shapes", shapes, "--json").json["artifacts"]
    switch()
    for command in ("warmup", "check"):
        rows = cli(command, "--shapes", shapes, "--json").json["artifacts"]
        assert [(x["status"], x["digest"], x["path"]) for x in rows] == [
            ("cached", x["digest"], x["path"]) for x in built
        ]
    assert jitattn.preload(shapes) == len(compiles.done) == 6
    assert {row["state"] for row in cli("cache", "ls", "--json").json["entries"]} == {"current"}
    assert cli("cache", "gc", "--max-size", "1", "--keep", shapes, "--json").json["removed"] == 0
    assert cli("cache", "export", tmp_path / "all.tar", "--shapes", shapes, "--json").json["exported"] == 6


def test_a_remote_serves_a_host_with_the_other_dsl(switch, compiles, cli, shapes, tmp_path):
    remote = str(tmp_path / "remote")
    cli("warmup", "--shapes", shapes, "--cache-dir", remote)
    switch()
    for policy in ("compile", "error"):
        manager = CompileManager(tmp_path / policy, remote=remote, on_miss=policy)
        assert values(manager.load(KernelKey("toy", "sm90", dtype="bf16", causal=False))) == [1, 10]
    for pulled in (6, 0):
        assert cli("cache", "pull", "--remote", remote, "--shapes", shapes, "--json").json["pulled"] == pulled
    assert len(compiles.done) == 6


def test_a_hit_keeps_the_other_dsls_entry_from_eviction(switch, compiles, cli, store):
    CompileManager().load(fill_key(1))
    for path in Path(store.root).rglob("manifest.json"):
        os.utime(path, (0, 0))
    switch()
    CompileManager(on_miss="error").load(fill_key(1))
    assert cli("cache", "gc", "--max-age", "1d", "--json").json["kept"] == 1


def test_a_build_is_named_for_its_own_dsl_which_a_host_prefers(switch, compiles, store, tmp_path):
    CompileManager().load(fill_key(1))
    switch()
    layer = Store(tmp_path / "layer")
    CompileManager(layer.root).load(fill_key(1))
    assert [layer.manifest(name)["inputs"]["dsl"] for name in layer.names()] == [toolchain.dsl_version()]
    manager = CompileManager(layers=[layer.root])
    manager.load(fill_key(1))
    assert manager.stats()["hits"]["layer"] == 1


@pytest.mark.compiler
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it knows only x86-64's instructions")
def test_host_code_loads_and_has_no_instruction_past_plain_x86_64(store):
    """Left alone, the DSL uses AVX wherever the build machine has it."""
    CompileManager().load(fill_key(1))
    (name,) = store.names()
    code = support.run("objdump", "--disassemble", "--no-show-raw-insn", store.path(name)).out
    assert "<__tvm_ffi_kernel>:" in code
    assert re.findall(r":\t(v\w+) ", code) == []


FAILING_HOST_CODE = """
#include <stdio.h>
void CuteDSLRT_TVMFFISetRaisedCudaError(void (*)(const char *, const char **, int), int);
static void show(const char *kind, const char **parts, int count) {
    for (int i = 0; i < count; i++) fputs(parts[i], stdout);
}
void fail(int error) { CuteDSLRT_TVMFFISetRaisedCudaError(show, error); }
"""


@pytest.mark.compiler
def test_a_cuda_error_is_reported_without_the_dsls_shared_runtime(tmp_path, write):
    source = write("host.c", FAILING_HOST_CODE)
    assert support.run("cc", "-c", "-fPIC", source, "-o", tmp_path / "host.o").code == 0
    link(tmp_path / "host.o")
    message = support.python(
        "import ctypes; from jitattn.runtime import loader; loader.open_cudart(); "
        f"ctypes.PyDLL({str(tmp_path / 'kernel.so')!r}).fail(209)"
    )
    assert re.search(r"\b209\b|cudaErrorNoKernelImageForDevice", message)
