"""An artifact's identity: everything that decides its machine code, and nothing else.

No path, Python version, device index or operator name is part of it. So a cache moves between hosts, and
operators that name the same variant share one artifact.
"""

import os
from typing import Any

from jitattn.cache_tools.entry import FORMAT, Inputs, digest_of, name_of, sha256
from jitattn.core import arch, sources, toolchain
from jitattn.core.keys import KernelKey, Variant


def _emulation(module: str, target: str) -> Inputs:
    """What sets an emulated artifact apart. A builder's file is named after its family, as in `sm100.py`."""
    original = arch.EMULATIONS.get((module.rpartition(".")[2].partition("_")[0], target))
    if original is None:
        return {}
    folder = os.path.join(os.path.dirname(os.path.dirname(__file__)), "emulator")
    names = sorted(name for name in os.listdir(folder) if name.endswith((".py", ".cu", ".c")))
    digests = {name: sha256(sources.read(os.path.join(folder, name))) for name in names}
    return {"emulates": original, "emulator": digests}


def identify(variant: Variant, target: str) -> tuple[Inputs, dict[str, str]]:
    """The inputs of a variant's build for a target, and the path of each module among them."""
    module, _, function = variant.builder.partition(":")
    if not all(word.isidentifier() for word in (*module.split("."), function)) or module == "__main__":
        raise ValueError(f"a builder is named 'importable.module:function', got {variant.builder!r}")
    files = sources.closure(module)
    inputs = {
        "format": FORMAT,
        "builder": variant.builder,
        "params": variant.params,
        "target": target,
        "sources": {name: digest for name, (_, digest) in files.items()},
        **toolchain.describe(),
        **_emulation(module, target),
    }
    return inputs, {name: path for name, (path, _) in files.items()}


class Artifact:
    """A variant for a target, with the operator and architecture that first asked for it."""

    follows: str | None = None  # the name of an entry that its build starts from

    def __init__(self, key: KernelKey, variant: Variant) -> None:
        self.op, self.arch = key.op, key.pairing
        self.key, self.variant, self.target = key, variant, key.target
        self.inputs, self.paths = identify(variant, key.target)
        self.name = name_of(self.inputs)
        self.digest = digest_of(self.name)

    @property
    def names(self) -> list[str]:
        """The entries that serve it: the one that this host would build, then those of the other DSLs."""
        others = (version for version in toolchain.DSL_VERSIONS if version != self.inputs["dsl"])
        return [self.name, *(name_of({**self.inputs, "dsl": version}) for version in others)]

    @property
    def job(self) -> tuple[Any, ...]:
        """The function that builds it in a worker, and its arguments. What it `follows` is one more."""
        return "jitattn.compiler.worker:compile_artifact", self.inputs, self.paths

    def __str__(self) -> str:
        return f"{self.op} on {self.arch}: {self.variant}"
