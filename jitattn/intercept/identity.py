"""The inputs that name the two entries of a `cute.compile`, and the options that may be cached.

The *lowering* is what the passes make of the traced IR: the GPU's code, and the host's as LLVM IR. Under
TVM-FFI the DSL then adds a wrapper, which the trace does not decide, and compiles the *host object*.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from jitattn.cache_tools.entry import FORMAT, Inputs, digest_of, name_of
from jitattn.core.errors import brief

OP = "cute.compile"
RECIPE = 1  # raise it when a payload changes so that older ones must not be served
LOWERING, HOST_OBJECT = "lowering", "host object"
NAME_LENGTH = 100  # with OP, it fits the name of a group

_PIPELINE = re.compile(
    r"builtin\.module\((?P<passes>(?:lir-to-cute-dsl(?:\{enable-pyir=true\})?, )?cute-to-nvvm)"
    r"\{(?P<options>[^{}\\]*)\}\)"
)
# Each is known to read nothing that the key lacks, and to leave nothing behind but the module.
_OPTIONS = frozenset(
    {
        "check-inline-asm",
        "cubin-chip",
        "cubin-format",
        "cuda-dialect-external-module",
        "enable-assertions",
        "enable-cuda-dialect",
        "enable-pyir",
        "link-libraries",
        "opt-level",
        "preserve-line-info",
        "ptx-options",
        "rdc",
        "use-auto-fdd-pass",
        "use-grid-invariant-code-motion-pass",
    }
)
# The same of the assembler's. Others read files, or are wanted for what they print.
_PTXAS_OPTION = re.compile(
    r"\s*(?:-O\d|--?(?:opt-level|O|maxrregcount|register-usage-level|regUsageLevel|fmad|def-load-cache|dlcm"
    r"|def-store-cache|dscm|allow-expensive-optimizations)[= ]\w+)(?!\S)"
)


class UncacheableError(Exception):
    """The DSL is left to do this compile alone. The message says why."""


class Pipeline(NamedTuple):
    passes: str
    target: str
    options: dict[str, str]
    libraries: list[str]  # the paths of the bitcode that is linked in

    @classmethod
    def parse(cls, text: str) -> Pipeline:
        """Raises UncacheableError for a pass or an option that has not been tested."""
        match = _PIPELINE.fullmatch(text)
        try:
            words = shlex.split(match["options"]) if match else []
        except ValueError:
            words = []
        if not match or not words:
            raise UncacheableError(f"the pipeline {brief(text)} is untested")
        options: dict[str, str] = {}
        for word in words:
            name, equals, value = word.partition("=")
            value = value if equals else "true"
            if name.startswith("dump-"):
                raise UncacheableError("it dumps files")
            if name not in _OPTIONS:
                raise UncacheableError(f"the option {brief(name)} is untested")
            if options.setdefault(name, value) != value:
                raise UncacheableError(f"the option {name} is given twice")
        if rest := _PTXAS_OPTION.sub("", options.get("ptx-options", "")).strip():
            raise UncacheableError(f"the ptxas option {brief(rest)} is untested")
        target, libraries = options.pop("cubin-chip", ""), options.pop("link-libraries", "")
        return cls(match["passes"], target, options, libraries.split(",") if libraries else [])

    @property
    def has_locations(self) -> bool:
        """Whether source paths and lines end up in the code."""
        return any(
            self.options.get(name, "false") != "false" for name in ("preserve-line-info", "enable-assertions")
        )

    def library_names(self) -> list[str]:
        """Names for the libraries that say nothing of where they lie."""
        suffixes = (re.sub(r"[^.\w]", "", os.path.splitext(path)[1])[:8] for path in self.libraries)
        return [f"library{index}{suffix}" for index, suffix in enumerate(suffixes)]


def relink(pipeline: str, libraries: Sequence[str]) -> str:
    """The text of a pipeline, with its libraries at other paths."""
    option = f"link-libraries='{','.join(libraries)}'"
    return re.sub(r"""link-libraries=(?:'[^']*'|"[^"]*"|[^\s}]*)""", lambda _: option, pipeline)


class Trace(NamedTuple):
    """All that decides a lowering."""

    function: str  # no part of the code: it files the entry beside the function's others
    dsl: str
    cuda: str
    host: str
    pipeline: str
    ir: str  # the hash of the traced module
    libraries: list[str]  # the hash of each

    def lowering(self) -> Inputs:
        pipeline = Pipeline.parse(self.pipeline)
        linked = dict(zip(pipeline.library_names(), self.libraries, strict=True))
        return {
            **self._common(LOWERING, pipeline),
            "passes": pipeline.passes,
            "params": pipeline.options,
            "sources": {"the traced IR": self.ir, **linked},
        }

    def host_object(self, wrapped: str) -> Inputs:
        """`wrapped` is the hash of the final module, less the lowering's binaries."""
        return {
            **self._common(HOST_OBJECT, Pipeline.parse(self.pipeline)),
            "params": {"lowering": digest_of(name_of(self.lowering()))},
            "sources": {"the TVM-FFI wrapper": wrapped},
        }

    def _common(self, stage: str, pipeline: Pipeline) -> Inputs:
        # Each stage has a folder, so that a miss is compared with entries of its own kind.
        kind = OP if stage == LOWERING else f"{OP}_host"
        return {
            "format": FORMAT,
            "builder": f"{kind}:{self.function}",
            "stage": stage,
            "target": pipeline.target,
            "dsl": self.dsl,
            "cuda": self.cuda,
            "host": self.host,
            "recipe": RECIPE,
        }


def function_name(function: object) -> str:
    """The module and name of a jit function, a method, or the class of a callable."""
    named = function if hasattr(function, "__qualname__") else type(function)
    module = str(getattr(named, "__module__", None)).replace("__mp_main__", "__main__")  # a spawned child's
    name = f"{module}.{getattr(named, '__qualname__', '')}".replace(".<locals>", "")
    return re.sub(r"[^\w.]", "_", name, flags=re.ASCII)[:NAME_LENGTH]


def is_intercepted(inputs: Inputs) -> bool:
    return inputs.get("stage") in (LOWERING, HOST_OBJECT)


def labels(inputs: Inputs) -> dict[str, str]:
    return {"op": OP, "arch": re.sub(r"sm_(\d+)[af]?", r"sm\1", str(inputs.get("target")))}


def describe(inputs: Inputs) -> str:
    """Which function an entry belongs to, and which of its two it is."""
    return f"{inputs['builder'].partition(':')[2]} ({inputs['stage']})"
