"""`--module`: importing the files and modules in which users define operators."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from jitattn.core import sources


def import_modules(modules: Sequence[str] | None) -> None:
    """Import each `.py` file, and each name from sys.path or the current folder."""
    for given in modules or ():
        if given.endswith(".py") and not os.path.isfile(given):
            raise ValueError(f"--module {given}: no such file")
        _search_last(Path.cwd())
        try:
            if given.endswith(".py"):
                _import_file(Path(os.path.abspath(given)))
            else:
                importlib.import_module(given)
        except (Exception, SystemExit) as error:  # a script that exits 0 must not pass for the command
            raise ValueError(f"--module {given}: {type(error).__name__}: {error}") from error


def _search_last(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_root(path: Path, levels: int) -> Path:
    """The folder above the package that holds a file, which is at least `levels` packages deep."""
    root = path.parents[levels]
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


def _import_file(path: Path) -> None:
    """Import a file so that it, and its builders, find both its neighbours and its package."""
    origins = [origin for origin, _ in sources.imports_in(sources.read(str(path)))]
    levels = max((len(origin) - len(origin.lstrip(".")) for origin in origins), default=0)
    root = _import_root(path, levels)
    # Only a file that needs it is imported through its package, whose __init__.py may import a whole service.
    if levels or path.stem == "__init__":
        sys.path.insert(0, str(root))
        _search_last(path.parent)
        name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        if not path.samefile(importlib.import_module(name).__file__ or os.curdir):
            raise ImportError(f"another module named {name} is already imported")
        return
    sys.path.insert(0, str(path.parent))
    _search_last(root)
    name = path.stem
    while name in sys.modules:  # as when two folders each have an ops.py
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
