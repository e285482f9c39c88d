"""Starting a Python process that imports what this one would, and telling how it ended.

A child answers on a pipe of its own, because `sitecustomize` or any library may print.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

from jitattn.core.errors import JitAttnError

_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def command(module: str, function: str, *arguments: str) -> list[str]:
    """A command that calls `module.function(*arguments)` in a new interpreter, with this one's sys.path.

    The standard library comes first there. An application that has imported `types` may well have a
    `types.py` of its own on the path, which a fresh interpreter would import instead.
    """
    standard = (_STANDARD_LIBRARY, os.path.join(_STANDARD_LIBRARY, "lib-dynload"))
    path = sorted(map(str, sys.path), key=lambda folder: folder not in standard)
    rest = len(arguments) + 1
    call = f"import {module} as m; m.{function}(*sys.argv[1:{rest}])"
    code = f"import sys; sys.path[:] = sys.argv[{rest}:]; {call}"
    return [sys.executable, "-c", code, *arguments, *path]


def ask(module: str, function: str, timeout: float | None = None) -> Any:
    """What `module.function()` returns in a new interpreter. Its JSON must fit in a pipe's buffer."""
    reading, writing = os.pipe()
    with open(reading, "rb", 0) as pipe, open(writing, "wb"):
        arguments = command(__name__, "_answer", module, function, str(writing))
        done = subprocess.run(arguments, pass_fds=[writing], capture_output=True, timeout=timeout)
        os.set_blocking(reading, False)
        if answer := pipe.read():
            return json.loads(answer)
    cause = ending(done.returncode, done.stderr.decode(errors="replace"))
    raise JitAttnError(f"a new Python process cannot run {module} ({cause})")


def _answer(module: str, function: str, descriptor: str) -> None:
    os.write(int(descriptor), json.dumps(getattr(importlib.import_module(module), function)()).encode())


def ending(code: int, log: str) -> str:
    """The signal or the exit code, and the last line that the process printed."""
    cause = f"exit code {code}"
    with suppress(ValueError):
        cause = signal.Signals(-code).name
    last_line = log.strip().rpartition("\n")[2]
    return f"{cause}: {last_line}" if last_line else cause
