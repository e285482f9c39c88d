"""The source files that a builder depends on, found without running any of them.

They are its module and, transitively, the modules of its own top-level package that import statements
name. The scan is textual, because parsing a kernel takes longer than all the rest of a cache hit. It may
take a line of a docstring for an import, which at worst adds a file to the identity.
"""

import importlib.util
import os
import re
from collections.abc import Iterator
from functools import cache, partial

from jitattn.cache_tools.entry import sha256

# The leading literal lets the engine skip through a file. The rest only looks ahead, so that the word in
# a comment cannot swallow a real statement after it.
_IMPORTED = re.compile(rb"import\b(?=[ \t]*(\((?:#[^\n]*\n|[^)#])*\)|[^\n;#]*))")
_FROM = re.compile(rb"\bfrom[ \t]*([.\w\x80-\xff \t]+)$")

_scanned: dict[str, tuple[tuple[int, ...], str, list[tuple[str, list[str]]]]] = {}


def imports_in(source: bytes) -> Iterator[tuple[str, list[str]]]:
    """`(module, names)` for each `from module import names`, and `(module, [])` for each `import module`."""
    for match in _IMPORTED.finditer(source := source.replace(b"\\\n", b" ")):
        origin = _FROM.search(source, source.rfind(b"\n", 0, match.start()) + 1, match.start())
        lines = match[1].decode(errors="replace").strip("()").split("\n")
        items = [item.split() for item in " ".join(line.partition("#")[0] for line in lines).split(",")]
        if origin:
            yield "".join(origin[1].decode(errors="replace").split()), [item[0] for item in items if item]
            continue
        for item in filter(None, items):
            parts = item[0].split(".")
            # `import a.b` binds `a` as well; `import a.b as c` does not.
            for count in range(len(parts) if len(item) > 1 else 1, len(parts) + 1):
                yield ".".join(parts[:count]), []


def read(path: str) -> bytes:
    """A source file with the line ends that Python sees, whatever git made of them."""
    with open(path, "rb") as stream:
        return stream.read().replace(b"\r\n", b"\n")


def _scan(path: str) -> tuple[str, list[tuple[str, list[str]]]]:
    status = os.stat(path)
    stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    known = _scanned.get(path)
    if known is None or known[0] != stamp:
        source = read(path)
        known = _scanned[path] = (stamp, sha256(source), list(imports_in(source)))
    return known[1], known[2]


def _locator(top: str) -> tuple[list[str], str | None]:
    """The folders in which dotted names resolve, and the package to stay within (None for a lone file)."""
    spec = importlib.util.find_spec(top)
    if spec and spec.submodule_search_locations:
        return list(spec.submodule_search_locations), top
    if spec and spec.origin and spec.origin.endswith(".py"):
        return [os.path.dirname(spec.origin)], None
    return [], top


def _locate(module: str, folders: list[str], package: str | None) -> str | None:
    top, *rest = module.split(".")
    if not all(part.isidentifier() for part in (top, *rest)):
        return None
    if package is None:  # a script depends on the scripts beside it
        candidates = [] if rest else [os.path.join(folders[0], f"{module}.py")]
    else:
        endings = ("/__init__.py", ".py") if rest else ("/__init__.py",)
        candidates = ["/".join([folder, *rest]) + ending for folder in folders for ending in endings]
    return next(filter(os.path.isfile, candidates), None)


def path_of(module: str) -> str:
    """A module's source file."""
    if path := _locate(module, *_locator(module.partition(".")[0])):
        return path
    raise ValueError(f"cannot find the source of the builder module {module!r} on sys.path")


def closure(module: str) -> dict[str, tuple[str, str]]:
    """`{module: (path, sha256)}` for a module and all that it depends on."""
    folders, package = _locator(module.partition(".")[0])
    locate = cache(partial(_locate, folders=folders, package=package))
    found: dict[str, tuple[str, str]] = {}
    pending = {module: path_of(module)}
    while pending:
        name, path = pending.popitem()
        digest, imports = _scan(path)
        found[name] = (path, digest)
        parents = name.split(".")[: None if path.endswith("__init__.py") else -1]
        for origin, members in imports:
            rest = origin.lstrip(".")
            if dots := len(origin) - len(rest):
                origin = ".".join(filter(None, [*parents[: max(len(parents) - dots + 1, 0)], rest]))
            if package is None or origin.partition(".")[0] == package:
                is_package = (locate(origin) or "__init__.py").endswith("__init__.py")  # which may lack one
                for other in (origin, *(f"{origin}.{member}" for member in members if is_package)):
                    if other not in found and (source := locate(other)):
                        pending[other] = source
    return found
