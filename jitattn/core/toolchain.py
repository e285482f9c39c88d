"""The toolchain that artifacts are built with.

The supported versions of the DSL are listed here, so that a host with any of them, or none, can name the
artifacts of all. The worker refuses to compile with any other.
"""

from __future__ import annotations

import importlib.util
import os
import re
from contextlib import suppress
from functools import cache
from typing import Any

DSL_VERSIONS = ("4.9.1", "4.9.0", "4.8.0")  # the preferred one first; vLLM and SGLang pin the last
CUDA_MAJOR = 13
COMPILE_OPTIONS = "--enable-tvm-ffi"
RECIPE = 2  # raise it when the export or the link changes so that older artifacts must not be served
FUNCTION_NAME = "kernel"
EMULATOR_MODE = "JITATTN_EMULATOR_MODE"  # an emulated artifact reads it at each launch
TESTED_MODES = ("0", "2")  # each catches missing waits that the other does not

# The variables that change the code of these DSL versions. The rest log, dump or name paths.
CODE_VARIABLES = tuple(
    f"CUTE_DSL_{name}"
    for name in (
        "AUTO_M2S",
        "COMPILER_BACKEND",
        "COMPILER_OPT",
        "DEBUG",
        "DRYRUN",
        "ENABLE_ASSERTIONS",
        "ENABLE_PYIR",
        "LINEINFO",
        "LOC_TRACEBACKS",
        "MANGLE_SCALAR_BY_TYPE",
        "PIPELINE",
        "TOLERATE_M2M",
        "USE_EXTENSION_COMPILER",
        "WARNINGS_AS_ERRORS",
    )
)
# These would change the code too, but every compile sets what they set. A worker does not inherit them.
OVERRIDDEN_VARIABLES = ("CUTE_DSL_ARCH", "CUTE_DSL_ENABLE_TVM_FFI", "CUTE_DSL_LIBS")


@cache
def dsl_version() -> str:
    """The installed DSL's version if it is supported, or else the preferred one. Imports nothing."""
    with suppress(OSError, ValueError):
        if (spec := importlib.util.find_spec("cutlass")) and spec.origin:
            with open(spec.origin, "rb") as stream:
                match = re.search(rb"""^__version__ = ["']([\d.]+)["']""", stream.read(), re.MULTILINE)
            if match and match[1].decode() in DSL_VERSIONS:
                return match[1].decode()
    return DSL_VERSIONS[0]


def describe() -> dict[str, Any]:
    """The toolchain's part of an identity."""
    return {
        "dsl": dsl_version(),
        "cuda": CUDA_MAJOR,
        "options": COMPILE_OPTIONS,
        "recipe": RECIPE,
        "env": {name: os.environ[name] for name in CODE_VARIABLES if os.environ.get(name)},
        "host": os.uname().machine,
    }


def cudart_soname() -> str:
    return f"libcudart.so.{CUDA_MAJOR}"


def install_dsl_advice() -> str:
    return f"pip install 'nvidia-cutlass-dsl[cu{CUDA_MAJOR}]=={dsl_version()}'"
