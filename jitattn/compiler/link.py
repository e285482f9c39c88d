"""Linking an exported object into a shared library that needs no part of the DSL at run time."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from jitattn.core import toolchain
from jitattn.core.errors import JitAttnError

# The DSL's host code aborts the process if it cannot encode a tensor map, as on a thread that has not used
# CUDA yet. The linker routes three of its calls through these, which cost a call that succeeds nothing.
_GUARDED = ("_cuTensorMapEncodeTiled", "cuda_dialect_assert_success", "_cudaLaunchKernelEx")
_GUARDS = """
#define MAP(t) t map, t type, t rank, t at, t sizes, t steps, t box, t skips, t weave, t swizzle, t l2, t fill
typedef unsigned long word;
int __real__cuTensorMapEncodeTiled(MAP(word)), __real__cudaLaunchKernelEx(void *, void *, void *);
int _cudaGetDevice(int *), _cudaSetDevice(int);
static __thread int failure;

/* Only the runtime's calls give a thread its context. This is the driver's, so bind one and try again. */
int __wrap__cuTensorMapEncodeTiled(MAP(word)) {
    int device, error = __real__cuTensorMapEncodeTiled(MAP());
    if (error && !_cudaGetDevice(&device) && !_cudaSetDevice(device))
        error = __real__cuTensorMapEncodeTiled(MAP());
    return error;
}

/* An error that would abort is kept for the next launch, which fails with it, and so raises. */
void __wrap_cuda_dialect_assert_success(int error) {
    if (error) failure = error;
}

int __wrap__cudaLaunchKernelEx(void *config, void *kernel, void *arguments) {
    int error = failure;
    failure = 0;
    return error ? error : __real__cudaLaunchKernelEx(config, kernel, arguments);
}
"""

# DSL 4.8 has this function only in its shared runtime, which a serving host may lack.
_RAISE_NAME = b"CuteDSLRT_TVMFFISetRaisedCudaError"
_RAISE = """
const char *cudaGetErrorName(int), *cudaGetErrorString(int);

void CuteDSLRT_TVMFFISetRaisedCudaError(void (*set_raised)(const char *, const char **, int), int error) {
    const char *parts[] = {"CUDA error ", cudaGetErrorName(error), ": ", cudaGetErrorString(error)};
    set_raised("RuntimeError", parts, 4);
}
"""


def find_linker() -> list[str]:
    """The command of the C compiler that drives the link."""
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise JitAttnError(f"CC is not a shell command: {error}") from None
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    cause = (
        f"CC names {chosen[0]!r}, which is not on PATH" if chosen else "there is no cc, gcc or clang on PATH"
    )
    raise JitAttnError(
        f"compiling a kernel needs a linker, and {cause}. Install one (apt-get install gcc), point CC at "
        "one, or serve from a cache that `jitattn warmup` built elsewhere"
    )


def find_runtime() -> Path:
    """The DSL's static runtime library. Looking for it does not import the DSL."""
    spec = importlib.util.find_spec("nvidia_cutlass_dsl")
    for folder in (spec and spec.submodule_search_locations) or ():
        archive = Path(folder, f"cu{toolchain.CUDA_MAJOR}", "lib", "libcuda_dialect_runtime_static.a")
        if archive.is_file():
            return archive
    raise JitAttnError(
        f"compiling a kernel needs the CuTe DSL, which is not installed: {toolchain.install_dsl_advice()}, "
        "or serve from a cache that `jitattn warmup` built elsewhere"
    )


def require_emulator() -> None:
    """Raise unless the emulator's wheels are installed. Looking for them loads nothing."""
    major = toolchain.CUDA_MAJOR
    for name in ("nvrtc", "nvJitLink"):
        if not any(
            Path(folder, f"nvidia/cu{major}/lib/lib{name}.so.{major}").is_file() for folder in sys.path
        ):
            raise JitAttnError(
                "emulating a kernel needs NVRTC and nvJitLink: pip install 'jitattn[emulator]', or serve "
                "from a cache that `jitattn warmup --candidates` built elsewhere"
            )


def run_linker(arguments: list[str], folder: Path) -> None:
    command = [*find_linker(), "-shared", "-fPIC", *arguments]
    environment = {**os.environ, "TMPDIR": str(folder)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, errors="replace")
    if done.returncode:
        raise JitAttnError(f"{shlex.join(command)} failed; run `jitattn doctor`:\n{done.stderr[-2000:]}")


def link(exported: Path, more: Sequence[str] = ()) -> bytes:
    """The shared library for an object file, made in that file's folder with `more` arguments."""
    folder, runtime, soname = exported.parent, find_runtime(), toolchain.cudart_soname()
    archive = runtime.read_bytes()
    # Unversioned calls would bind to whichever CUDA runtime came first, which under a CUDA 12 torch is the
    # wrong one. Linking against a stub with the real library's name and symbol version settles it, and
    # needs no CUDA toolkit.
    names = re.findall(rb"(?<=\0)cuda[A-Z]\w+(?=\0)|(?<=\0_)cuda[A-Z]\w+", archive)
    (folder / "stub.c").write_bytes(b"".join(b"void %s(void) {}\n" % name for name in sorted(set(names))))
    (folder / "stub.map").write_text(f"{soname} {{ global: cuda*; }};\n")
    run_linker(["stub.c", f"-Wl,-soname,{soname}", "-Wl,--version-script,stub.map", "-o", "stub.so"], folder)
    (folder / "guards.c").write_text(_GUARDS if _RAISE_NAME in archive else _GUARDS + _RAISE)
    guards = ["guards.c", "-O2", "-fvisibility=hidden", *(f"-Wl,--wrap={name}" for name in _GUARDED)]
    libraries = [str(runtime), "stub.so", "-Wl,--exclude-libs,ALL"]
    run_linker([exported.name, *guards, *more, *libraries, "-o", "kernel.so"], folder)
    return (folder / "kernel.so").read_bytes()
