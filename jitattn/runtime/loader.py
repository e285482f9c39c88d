"""From verified bytes to a callable, by way of no file system: noexec mounts, NFS and gc cannot interfere."""

import ctypes
import os
import sys
from functools import cache
from typing import Any

from jitattn.cache_tools.entry import Entry
from jitattn.core import memfd, toolchain
from jitattn.core.errors import JitAttnError

# By payload hash, for the life of the process. dlopen remembers paths: were a descriptor closed and its
# number reused, /proc/self/fd/N would give the earlier library.
_loaded: dict[str, tuple[Any, Any]] = {}
built_by: set[str] = set()  # the DSL versions of what has been loaded


@cache
def open_cudart() -> str:
    """Load the CUDA runtime that artifacts name as a dependency, and say where it came from."""
    soname, major = toolchain.cudart_soname(), toolchain.CUDA_MAJOR
    wheels = [os.path.join(folder, "nvidia", f"cu{major}", "lib", soname) for folder in sys.path]
    # The copy that torch has loaded, else the one that it will load, else the system's.
    for path, mode in [(soname, os.RTLD_NOLOAD), *((path, 0) for path in wheels), (soname, 0)]:
        try:
            ctypes.CDLL(path, mode)
        except OSError:
            continue
        return path
    theirs = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None)
    cause = f" (this torch is built for CUDA {theirs})" if theirs else ""
    raise JitAttnError(
        f"kernels need {soname}, which is not installed{cause}: "
        f"pip install 'nvidia-cuda-runtime=={major}.*'. It works beside a CUDA 12 torch, "
        "and needs driver 580 or later"
    )


def prepare() -> Any:
    """Import what loading needs, and return the function that opens a library."""
    import tvm_ffi

    open_cudart()
    return tvm_ffi.get_global_func("ffi.Module.load_from_file.so")


def load(entry: Entry) -> Any:
    """The TVM-FFI function in an entry."""
    content = entry.manifest["sha256"]
    if content not in _loaded:
        open_library = prepare()
        descriptor = memfd.create(f"jitattn-{content[:12]}")
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(entry.payload)
        try:
            module = open_library(f"/proc/self/fd/{descriptor}", "so")
        except RuntimeError as error:
            os.close(descriptor)
            raise JitAttnError(f"cannot load {entry.name}: {error}; run `jitattn doctor`") from error
        built_by.add(entry.manifest["inputs"].get("dsl", "?"))
        # setdefault, and a second key for the loser: a racing thread's library must stay alive too.
        mine = (module, module[toolchain.FUNCTION_NAME])
        if _loaded.setdefault(content, mine) is not mine:
            _loaded[f"{content}-{descriptor}"] = mine
    return _loaded[content][1]
