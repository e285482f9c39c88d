"""Waits for the DSL to be imported.

Every Python process under `jitattn run` loads this file as it starts, whatever its version and packages.
So it imports nothing that is not part of the interpreter.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "JITATTN_INTERCEPT"
REPORTER = "JITATTN_RUN_REPORTER"  # the id of the process that prints the report, a colon, and its file
DSL = "cutlass"


def _start() -> None:
    try:
        _find_jitattn()
        from jitattn.intercept.api import intercept_all

        intercept_all()
    except Exception as error:
        print(f"jitattn does not cache cute.compile in {sys.executable}: {error!r}", file=sys.stderr)


def _report(process: str, path: str) -> None:
    """If this fails, the launcher's detached process prints it."""
    try:
        if process == str(os.getpid()) and os.path.getsize(path):  # a fork inherits this call
            _find_jitattn()
            from jitattn.intercept.report import show

            show(path)
    except Exception:
        return


def _find_jitattn() -> None:
    """An environment with none gets the launcher's, whose other packages stay out of its sight."""
    import importlib.util

    if "jitattn" in sys.modules or importlib.util.find_spec("jitattn"):
        return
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
    process, _, path = os.environ.get(REPORTER, "").partition(":")
    if process == str(os.getpid()):
        import atexit

        atexit.register(_report, process, path)
    if sys.modules.get(DSL):
        _start()
    elif not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
