"""Waits for the DSL to be imported.

Every Python process under `jitattn run` loads this file as it starts, whatever its version and packages.
So it imports nothing that the interpreter has not already loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "JITATTN_INTERCEPT"
DSL = "cutlass"


def _start() -> None:
    try:
        import importlib.util

        if "jitattn" not in sys.modules and not importlib.util.find_spec("jitattn"):
            _import_the_launchers_copy()
        from jitattn.intercept.api import intercept_all

        intercept_all()
    except Exception as error:
        print(f"jitattn does not cache cute.compile in {sys.executable}: {error!r}", file=sys.stderr)


def _import_the_launchers_copy() -> None:
    """For a program in another environment. The rest of the launcher's packages stay out of its sight."""
    import importlib.util

    package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    spec = importlib.util.spec_from_file_location("jitattn", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    module = sys.modules["jitattn"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


class _Loader:
    """Stands in for the DSL's loader until the module runs."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _start()


class _Finder:
    def __init__(self) -> None:
        self._asking = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        # Another import hook may ask all the finders in its turn, this one among them.
        if name != DSL or self._asking:
            return None
        import importlib.util

        self._asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._asking = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)
        return spec


def watch() -> None:
    """If the variable asks for it, cache every `cute.compile` from when the DSL is imported."""
    if os.environ.get(VARIABLE, "").strip().lower() in ("", "0", "false", "no", "off"):
        return
    if sys.modules.get(DSL):
        _start()
    elif not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
