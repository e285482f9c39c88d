"""Whether an installed engine has the hooks that a backend is written for, asked before any weights load."""

import inspect
import pkgutil
from collections.abc import Mapping
from importlib.metadata import version

from jitattn.core.errors import JitAttnError


def require(engine: str, release: str, hooks: Mapping[str, str]) -> None:
    """`hooks` gives the parameters of each `module:name`. After a last `...`, it may have others too."""
    for path, parameters in hooks.items():
        if not _takes(path, parameters.split()):
            raise JitAttnError(
                f"jitattn is written for {engine} {release}, and {path.partition(':')[2]} differs in "
                f"{engine} {version(engine)}: install {engine}=={release}, or choose another backend"
            )


def _takes(path: str, expected: list[str]) -> bool:
    try:
        found = [name for name in inspect.signature(pkgutil.resolve_name(path)).parameters if name != "self"]
    except (ImportError, AttributeError):
        return False
    return set(expected[:-1]) <= set(found) if "..." in expected else expected == found
