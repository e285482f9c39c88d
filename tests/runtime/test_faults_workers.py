"""Real compile workers, and the ways in which they and their host fail."""

import os
import py_compile
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import support
import torch
from support import Child, fill_key, wait_until

from jitattn import CompileError, CompileManager, JitAttnError, KernelKey, Operator, Variant
from jitattn.compiler import pool
from jitattn.core import children, toolchain
from jitattn.core.artifact import Artifact

pytestmark = pytest.mark.compiler


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    """The pids of the workers that have run the troublesome builder in a given way."""
    (folder := tmp_path / "runs").mkdir()
    monkeypatch.setenv("TROUBLE_DIR", str(folder))
    return lambda how: [int(path.suffix[1:]) for path in folder.glob(f"{how}.*")]


def trouble(write, how):
    return write("trouble.yaml", f"arch: sm90\nkernels: [{{op: trouble, how: {how}}}]")


def run_on_host(functions):
    x = torch.zeros(5, dtype=torch.int32)
    functions[0](x)
    return x.tolist()


def test_a_lazy_compile_runs_and_the_next_process_compiles_nothing_and_imports_no_compiler():
    manager = CompileManager()
    assert run_on_host(manager.load(KernelKey("on_host", "sm90", value=6))) == [6] * 5
    assert manager.stats()["compiles"] == 1 and manager.stats()["compile_seconds"] > 0
    code = """if True:
        import sys; sys.modules["torch"] = None
        import jitattn, toys
        manager = jitattn.CompileManager()
        manager.load(jitattn.KernelKey("on_host", "sm90", value=6))
        heavy = {"cutlass", "jitattn.cache_tools.locks", "yaml", "typer", "rich", "fsspec"} & set(sys.modules)
        print(manager.stats()["hits"]["cache"], manager.stats()["compiles"], heavy)"""
    assert support.python(code) == "1 0 set()"


def test_each_target_gets_its_own_code_and_builds_repeat_exactly(cli, write, tmp_path):
    shapes = write("fill.yaml", "arch: [sm90, sm100, sm120]\nkernels: [{op: fill, value: 1}]")
    built = []
    for jobs in (1, 2):
        result = cli(
            "warmup", "--shapes", shapes, "--jobs", jobs, "--cache-dir", tmp_path / str(jobs), "--json"
        )
        built.append({row["arch"]: Path(row["path"]).read_bytes() for row in result.json["artifacts"]})
    assert built[0] == built[1] and len(built[0]) == 3
    for arch, library in built[0].items():
        assert f"-arch sm_{arch[2:]}a".encode() in library


def test_a_worker_killed_for_memory_fails_alone_and_a_rerun_builds_only_that(cli, write):
    shapes = trouble(write, "[none, oom_once]")
    first = cli("warmup", "--shapes", shapes, "--json")
    assert (first.code, first.json["built"], first.json["failed"]) == (1, 1, 1)
    assert "killed, perhaps for memory" in first.err
    second = cli("warmup", "--shapes", shapes, "--json")
    assert (second.code, second.json["built"], second.json["cached"]) == (0, 1, 1)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopping_warmup_stops_its_workers_and_keeps_what_is_built(cli, write, store, runs, stop):
    shapes = trouble(write, "[none, hang]")
    warmup = subprocess.Popen(
        [sys.executable, "-m", "jitattn", "warmup", "--module", "toys", "--shapes", shapes, "--jobs", "2"],
        env=support.environment(),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    try:
        wait_until(lambda: runs("hang") and list(store.names()))
        warmup.send_signal(stop)
        _, errors = warmup.communicate(timeout=20)
    finally:
        warmup.kill()
    assert warmup.returncode != 0 and "Traceback" not in errors
    wait_until(lambda: not support.is_running(runs("hang")[0]), 20)
    assert cli("warmup", "--shapes", shapes, "--dry-run").out.endswith("1 to build, 1 cached\n")


def test_a_kernel_that_cannot_compile_is_tried_once_for_all_ranks_and_can_be_reproduced(runs):
    def rank():
        with pytest.raises(CompileError) as failure:
            CompileManager().load(KernelKey("trouble", "sm90", how="type_error"))
        return str(failure.value)

    messages = [child.result() for child in [Child(rank) for _ in range(4)]]
    assert len(runs("type_error")) == 1
    for message in messages:
        assert "cannot compile trouble on sm90: toys.trouble:build(how='type_error')" in message
        assert "x[index] = value" in message
    command = messages[0].partition("to reproduce: ")[2].splitlines()[0]
    again = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert again.returncode == 1 and "x[index] = value" in again.stderr


def test_a_compiler_crash_spares_the_caller_and_warmup_tries_again(cli, write, runs):
    with pytest.raises(CompileError, match=r"(?s)LLVM ERROR: out of registers.*died with status -6"):
        CompileManager().load(KernelKey("trouble", "sm90", how="abort"))
    assert cli("warmup", "--shapes", trouble(write, "abort")).code == 1
    assert len(runs("abort")) == 2


def test_a_reused_worker_never_compiles_the_source_that_it_imported_earlier(package):
    builder = "from toys.fill import build_for_host\ndef build(): return build_for_host({})"
    Operator("edited", lambda _: [Variant("edited:build")], {})
    workers, libraries = pool.Pool(1), []
    for value in (3, 4):
        path = package("edited.py", builder.format(value))
        os.utime(path, (0, 0))  # the same size and time, as bytecode sees it
        if value == 3:
            py_compile.compile(path)
        libraries.append(workers.compile(Artifact(KernelKey("edited", "sm90"), Variant("edited:build")))[0])
    assert libraries[0] != libraries[1]

    stale = Artifact(KernelKey("edited", "sm90"), Variant("edited:build"))
    package("edited.py", builder.format(5))
    with pytest.raises(JitAttnError, match=r"edited\.py changed during the compile"):
        workers.compile(stale)
    workers.close()


def test_workers_are_reused_and_then_retire(runs, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 2)
    manager = CompileManager()
    for arch in ("sm90", "sm120"):
        manager.load(KernelKey("trouble", arch, how="none"))
    (worker,) = runs("none")
    wait_until(lambda: not support.is_running(worker))


@pytest.mark.parametrize(("variable", "cause"), [("PATH", "no cc, gcc or clang"), ("CC", "CC names")])
def test_a_missing_linker_is_named_with_the_remedy(monkeypatch, variable, cause):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, "/nowhere")
    with pytest.raises(JitAttnError, match=f"{cause}.*apt-get install gcc"):
        CompileManager().load(fill_key(1))


def test_what_python_prints_as_it_starts_is_no_answer(package, monkeypatch):
    greeter = package("sitecustomize.py", "print('agent ready', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(Path(greeter).parent), prepend=os.pathsep)
    package("asked.py", "def answer(): return [7]")
    assert children.ask("asked", "answer") == [7]
    assert run_on_host(CompileManager().load(KernelKey("on_host", "sm90", value=6))) == [6] * 5


def test_an_applications_modules_do_not_replace_pythons_own_in_a_worker(package):
    for name in ("types", "random", "base64"):
        package(f"{name}.py", "class Prompt: ...")
    assert run_on_host(CompileManager().load(KernelKey("on_host", "sm90", value=6))) == [6] * 5


@pytest.mark.parametrize("broken", ["jitattn", "tvm_ffi", "cutlass", "helper"])
def test_what_one_process_cannot_import_is_not_stored_as_the_kernels_failure(package, store, broken):
    import tvm_ffi  # noqa: F401 - this process has the real one

    Operator("needy", lambda _: [Variant("needy:build")], {})
    package("needy.py", "import cutlass; __import__('helper')")
    package(f"{broken}.py", "raise ImportError('not here')")
    with pytest.raises(JitAttnError, match="not here"):
        CompileManager().load(KernelKey("needy", "sm90"))
    assert not list(Path(store.root).rglob("*.failed"))


def test_a_host_without_memfd_create_is_told_so(cli, write, monkeypatch):
    monkeypatch.setattr("jitattn.core.memfd.ctypes.CDLL", lambda *_, **__: object())
    result = cli("warmup", "--shapes", trouble(write, "none"))
    assert result.code == 1 and "need memfd_create (the C library lacks it)" in result.err


@pytest.mark.parametrize("use", ["from jitattn.cli import main; main(['doctor'])", "jitattn.CompileManager"])
def test_windows_is_told_to_use_wsl(use):
    code = f"import os, sys, jitattn, logging; sys.platform = 'win32'; del os.uname, os.fork; {use}"
    result = support.run(sys.executable, "-c", code)
    assert result.code == 1 and result.err.endswith("on Windows, use WSL 2\n")
    assert "main" not in use or "Traceback" not in result.err


def test_another_dsl_version_is_refused(package, monkeypatch):
    monkeypatch.setattr(toolchain, "dsl_version", toolchain.dsl_version.__wrapped__)
    monkeypatch.delitem(sys.modules, "cutlass", raising=False)
    package("cutlass/cute.py")
    package("cutlass/__init__.py", "__version__ = '4.10.0'")
    with pytest.raises(JitAttnError, match=f"version 4.10.0: pip install .*=={toolchain.DSL_VERSIONS[0]}"):
        CompileManager().load(fill_key(1))


def test_calls_bind_to_cuda_13_in_a_process_that_loaded_cuda_12_first(tmp_path, write):
    CompileManager().load(fill_key(1))
    source = write(
        "old.c", "int cudaGetDeviceCount(int *n) { return 0; } int cudaSetDevice(int n) { return 0; }"
    )
    versions = write("old.map", "libcudart.so.12 { global: cuda*; };")
    old = tmp_path / "libcudart.so.12"
    subprocess.run(
        ["cc", "-shared", "-fPIC", source, f"-Wl,--version-script,{versions}", "-o", old], check=True
    )
    code = f"""if True:
        import ctypes, sys; sys.modules["torch"] = None
        ctypes.CDLL({str(old)!r}, ctypes.RTLD_GLOBAL)  # as a CUDA 12 torch does
        import jitattn, toys
        jitattn.CompileManager().load(jitattn.KernelKey("fill", "sm90", value=1))"""
    trace = support.run(sys.executable, "-c", code, LD_DEBUG="bindings", LD_BIND_NOW="1").err
    bound = [line for line in trace.splitlines() if "file /proc/self/fd/" in line and "`cuda" in line]
    assert any("`cudaSetDevice'" in line for line in bound)
    assert all("libcudart.so.13 [" in line for line in bound)
