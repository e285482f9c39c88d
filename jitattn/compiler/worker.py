"""The compile worker: it reads each artifact's `job` as a pickle, and answers with one.

`python -m jitattn.compiler.worker BUILDER TARGET PARAMS_JSON` runs one compile in the foreground.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import inspect
import itertools
import json
import os
import pickle
import pkgutil
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import CodeType
from typing import Any, ClassVar

from jitattn.cache_tools.entry import Inputs, sha256
from jitattn.compiler.link import link
from jitattn.core import sources, toolchain
from jitattn.core.artifact import identify
from jitattn.core.errors import JitAttnError
from jitattn.core.keys import Variant

SCRATCH_BYTES = 32 << 20


class _FreshLoader(importlib.machinery.SourceFileLoader):
    """Imports a kernel's modules from source. Bytecode can miss an edit that the identity has seen."""

    paths: ClassVar[dict[str, str]] = {}

    @classmethod
    def find_spec(cls, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        path = cls.paths.get(name)
        return importlib.util.spec_from_file_location(name, path, loader=cls(name, path)) if path else None

    def get_code(self, fullname: str) -> CodeType:
        return compile(sources.read(self.path), self.path, "exec", dont_inherit=True)


def _load_dsl() -> Any:
    """The `cutlass` module, if it is one that identities name."""
    try:
        import cutlass
        import cutlass.cute
    except Exception as error:
        advice = toolchain.install_dsl_advice()
        raise JitAttnError(f"the CuTe DSL cannot be imported ({error}): {advice}") from error
    if cutlass.__version__ != toolchain.dsl_version():
        raise JitAttnError(
            f"the CuTe DSL is version {cutlass.__version__}: {toolchain.install_dsl_advice()} "
            f"(the supported versions are {', '.join(toolchain.DSL_VERSIONS)})"
        )
    if cutlass.CUDA_VERSION.major != toolchain.CUDA_MAJOR:
        raise JitAttnError(
            f"the CuTe DSL chose CUDA {cutlass.CUDA_VERSION.major} to suit this host's driver, and kernels "
            f"need CUDA {toolchain.CUDA_MAJOR}: install driver 580 or later, or build on a host with none"
        )
    return cutlass


def dsl_problem() -> str | None:
    """Why a worker cannot compile on this host, if it cannot."""
    try:
        _import_tvm_ffi()
        _load_dsl()
    except JitAttnError as error:
        return " ".join(str(error).split())
    return None


def _import_tvm_ffi() -> None:
    """tvm_ffi imports torch if it can, which would add seconds and hundreds of megabytes to each worker."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import tvm_ffi  # noqa: F401
        except Exception as error:
            raise JitAttnError(f"a compile worker cannot import apache-tvm-ffi: {error!r}") from error
        finally:
            del sys.modules["torch"]


def _scratch_root() -> str | None:
    """The usual temporary folder, or memory where that is full or read-only."""
    for folder in (os.environ.get("TMPDIR", "/tmp"), "/dev/shm"):
        with suppress(OSError):
            if os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > SCRATCH_BYTES:
                return folder
    return None


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JitAttnError(
            f"cannot write temporary files ({error}): set TMPDIR to a writable folder"
        ) from error


def _check_sources(inputs: Inputs, paths: dict[str, str]) -> None:
    for name, path in paths.items():
        if sha256(sources.read(path)) != inputs["sources"][name]:
            raise JitAttnError(f"{path} changed during the compile; try again")


def _export(compiled: Any, path: Path, cpu: str) -> None:
    """Write the object file. Unless told a `cpu`, the DSL uses every instruction of the build machine's."""
    options: dict[str, Any] = {"function_name": toolchain.FUNCTION_NAME, "export_only_tvm_ffi_symbols": True}
    if "host_cpu" in inspect.signature(compiled.export_to_c).parameters:
        options["host_cpu"] = cpu
    else:  # DSL 4.8. LLVM lets a function's own attributes override those of the machine.
        from cutlass._mlir import ir

        with compiled.ir_module.context:
            chosen = {"target_cpu": f'"{cpu}"', "target_features": "#llvm.target_features<[]>"}
            functions = [each for each in compiled.ir_module.body if each.operation.name == "llvm.func"]
            for function, (name, text) in itertools.product(functions, chosen.items()):
                function.attributes[name] = ir.Attribute.parse(text)
    compiled.export_to_c(str(path), **options)


def compile_artifact(inputs: Inputs, paths: dict[str, str]) -> bytes:
    """The shared library that `inputs` describe. JitAttnError blames the host; anything else, the kernel."""
    _FreshLoader.paths.update(paths)
    if _FreshLoader not in sys.meta_path:
        sys.meta_path.insert(0, _FreshLoader)
    _import_tvm_ffi()
    if (inputs["dsl"], inputs["recipe"]) != (toolchain.dsl_version(), toolchain.RECIPE):
        import cutlass  # noqa: F401 - one that cannot be imported has no version either, and says why

        raise JitAttnError("the CuTe DSL or jitattn was upgraded under this process: restart it")
    _check_sources(inputs, paths)
    with ExitStack() as stack:
        with _writing():
            scratch = tempfile.TemporaryDirectory(prefix="jitattn-", dir=_scratch_root())
            folder = Path(stack.enter_context(scratch))
        options = f"{inputs['options']} --gpu-arch {inputs.get('emulates', inputs['target'])}"
        if "emulates" in inputs:
            from jitattn.emulator.waits import marking

            options += f" --keep-ptx --dump-dir {folder}"
            stack.enter_context(marking())
        try:
            module, _, function = inputs["builder"].partition(":")
            entry_point, arguments = getattr(importlib.import_module(module), function)(**inputs["params"])
            compiled = _load_dsl().cute.compile(entry_point, *arguments, options=options)
        except Exception:
            _load_dsl()  # the likelier culprit
            raise
        finally:
            _check_sources(inputs, paths)
        with _writing():
            exported, more = folder / "kernel.o", []
            _export(compiled, exported, "x86-64" if inputs["host"] == "x86_64" else "generic")
            if "emulates" in inputs:
                from jitattn.emulator.image import link_arguments

                (ptx,) = folder.glob("*.ptx")
                more = link_arguments(ptx.read_text(), inputs["target"], folder)
            return link(exported, more)


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def serve(parent: str, descriptor: str) -> None:
    """Answer requests until the caller closes the pipe or dies."""
    threading.Thread(target=_die_with, args=(int(parent),), daemon=True).start()
    os.set_inheritable(int(descriptor), False)
    replies = os.fdopen(int(descriptor), "wb")
    reply: object = True  # it has started: a death before this is no kernel's fault
    while True:
        sys.stdout.flush()
        pickle.dump(reply, replies)
        replies.flush()
        try:
            function, *arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = pkgutil.resolve_name(function)(*arguments)
        except JitAttnError as error:
            reply = "host", str(error)
        except Exception as error:  # another process has another sys.path
            reply = "import" if isinstance(error, ImportError) else "kernel", traceback.format_exc()


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    variant = Variant(sys.argv[1], **json.loads(sys.argv[3]))
    print(f"{variant}: {len(compile_artifact(*identify(variant, sys.argv[2])))} bytes")
