"""The process in which kernels run, since a faulty one can hang or take the CUDA context along.

It answers with JSON lines on a pipe of its own, because any library may print. Linux kills it when the
thread that started it ends, however that comes about.
"""

import ctypes
import json
import math
import os
import pkgutil
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Generator, Mapping
from typing import Any

from jitattn.core import children
from jitattn.runtime import manager, settings

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.05
_PIPE_BYTES = 1 << 16
_STDERR = 2

Event = dict[str, Any]
Emit = Callable[..., None]


def events(
    function: str,
    job: Mapping[str, Any],
    *,
    variables: Mapping[str, str] = {},
    timeout: float = math.inf,
    stop: Callable[[], bool] = lambda: False,
    echo: bool = False,
) -> Generator[Event, None, None]:
    """Call `function(emit, **job)`, given as `module:name`, in a child, and yield what it passes to `emit`.

    The last event tells the `ending`, which is `returned`, `crashed` or `timed out`, with a `detail` and the
    `log` of what the child printed. With `echo` that goes to standard error instead. An event that has a
    `timeout` restarts the clock with that limit. Closing the generator, or `stop`, kills the child.
    """
    environment = {**os.environ, "JITATTN_RECORD": ""}  # made-up calls are not the user's traffic
    if settings.on_miss() == "fallback":  # which would check and time the reference
        environment["JITATTN_ON_MISS"] = "compile"
    reading, writing = os.pipe()
    with open(reading, "rb", 0) as pipe, tempfile.TemporaryFile() as task, tempfile.TemporaryFile() as log:
        with open(writing, "wb"):
            task.write(json.dumps(job).encode())
            task.seek(0)
            process = subprocess.Popen(
                children.command(__name__, "main", function, str(writing), str(os.getpid())),
                stdin=task,
                stdout=_STDERR if echo else log,
                stderr=subprocess.STDOUT,
                pass_fds=[writing],
                env={**environment, **variables},
                start_new_session=True,  # so that Ctrl-C is not taken for a kernel's crash
            )
        try:
            unfinished, deadline, returned = b"", time.monotonic() + timeout, False
            while True:
                code = process.poll()  # first, so that all that it wrote before its end is read
                ready = select.select([pipe], [], [], _POLL_SECONDS)[0]
                if ready and (data := pipe.read(_PIPE_BYTES)):
                    *lines, unfinished = (unfinished + data).split(b"\n")
                    for event in map(json.loads, lines):
                        if returned := event is None:
                            continue
                        limit = event.pop("timeout", None)
                        yield event
                        if limit is not None:
                            timeout, deadline = limit, time.monotonic() + limit
                elif code is not None or time.monotonic() > deadline:
                    break
                elif ready:  # it has closed the pipe, and is about to end
                    time.sleep(_POLL_SECONDS / 10)
                if stop():
                    return
        finally:
            process.kill()
            process.wait()
        log.seek(0)
        printed = log.read().decode(errors="replace")
    if code is None:
        yield {"ending": "timed out", "detail": f"stopped after {timeout:g} s", "log": printed}
    else:
        ending = "returned" if returned and code == 0 else "crashed"
        yield {"ending": ending, "detail": children.ending(code, printed), "log": printed}


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip()


def main(function: str, descriptor: str, parent: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != int(parent):  # it ended before that call
        return
    manager.Manager.stand_ins = False  # what is checked or timed must be the call's own config
    os.set_inheritable(int(descriptor), False)
    with open(int(descriptor), "w", buffering=1) as pipe, open(0, "rb", closefd=False) as task:
        pkgutil.resolve_name(function)(lambda **event: print(json.dumps(event), file=pipe), **json.load(task))
        print("null", file=pipe)
