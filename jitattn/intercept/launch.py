"""Becomes a program, whose process id, streams, signals and exit status are thus its own.

A parent that stayed to pass signals on could not be exact. It cannot tell a signal to the whole group, which
the program has had, from one to itself alone, and two that come while it waits for a core merge into one.
"""

from __future__ import annotations

import errno
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from jitattn.intercept import report
from jitattn.intercept.boot import _jitattn_watch

CANNOT_RUN, NOT_FOUND = 126, 127  # as a shell exits
_POLL_SECONDS = 0.02  # older kernels, gVisor and some builds of Python have no pidfd to wait on


def environment(variables: Mapping[str, str]) -> dict[str, str]:
    """This process's environment, with `variables` and what makes each Python process cache its compiles."""
    boot = os.path.dirname(os.path.abspath(_jitattn_watch.__file__))
    path = os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))
    return {**os.environ, **variables, "PYTHONPATH": path, _jitattn_watch.VARIABLE: "1"}


def become(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Replace this process with the program."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
        signal.signal(number, signal.SIG_DFL)
    try:
        _execute(command, environment(variables))
    except (OSError, ValueError) as error:
        with suppress(OSError):
            os.write(2, f"error: cannot run {command[0]!r}: {getattr(error, 'strerror', error)}\n".encode())
        os._exit(NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN)


def _execute(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """As C's execvp, which unlike Python's takes a file with no `#!` for a shell script."""
    try:
        os.execvpe(command[0], list(command), variables)
    except OSError as error:
        if error.errno != errno.ENOEXEC or not (script := shutil.which(command[0])):
            raise
        os.execve("/bin/sh", ["sh", "--", script, *command[1:]], variables)


def report_at_the_end() -> dict[str, str]:
    """Have a report printed when this process ends, and return the variables for it. Raises OSError.

    A Python program prints it as it exits. For any other, or one that is killed, a detached process does.
    """
    descriptor, path = tempfile.mkstemp(prefix="jitattn-")
    os.close(descriptor)
    if os.getpid() != 1:  # a container ends with its first process, which would also adopt the other
        _detach_reporter(path)
    return {report.VARIABLE: path, _jitattn_watch.REPORTER: f"{os.getpid()}:{path}"}


def _detach_reporter(path: str) -> None:
    """It is no child of the program and in none of its groups, and of its descriptors has only stderr."""
    with open("/proc/self/stat", "rb") as status:
        if child := os.fork():
            with suppress(ChildProcessError):  # where SIGCHLD is ignored
                os.waitpid(child, 0)
            return
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            os.setsid()
            os.dup2(status.fileno(), 0)
            for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 2}:
                with suppress(OSError):
                    os.close(descriptor)
            if not os.fork():
                with suppress(OSError):  # once the program is reaped
                    while not os.pread(0, 4096, 0).rpartition(b") ")[2].startswith(b"Z"):
                        time.sleep(_POLL_SECONDS)
                report.show(path)
        finally:
            os._exit(0)
