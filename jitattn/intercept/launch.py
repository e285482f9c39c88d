"""Runs a program as if it had been started directly: with the same streams, signals and exit status."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from jitattn.intercept.boot import _jitattn_watch

CANNOT_RUN, NOT_FOUND = 126, 127  # as a shell exits
_PR_SET_PDEATHSIG = 1
# Job control must stop and continue the launcher too, or the shell would not see it.
_JOB_CONTROL = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}
_AWAITED = signal.valid_signals() - _JOB_CONTROL - {signal.SIGKILL, signal.SIGSTOP}

# A signal to the whole group, such as Ctrl-C, has reached the program already, and a second would make many
# programs skip their cleanup. Nothing in a signal says whom it was sent to, so a third process of the group
# is asked whether it has one too. It waits a little, for senders that go through the processes one by one.
_WITNESS = """
import os, signal
while asked := os.read(0, 1):
    os.write(1, b"y" if signal.sigtimedwait(list(asked), 0.05) else b"n")
"""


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
        os.execvpe(command[0], list(command), environment(variables))
    except (OSError, ValueError) as error:
        with suppress(OSError):
            os.write(2, f"error: cannot run {command[0]!r}: {getattr(error, 'strerror', error)}\n".encode())
        os._exit(NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN)


def _has_too(witness: subprocess.Popen[bytes], number: int) -> bool:
    assert witness.stdin and witness.stdout
    try:
        witness.stdin.write(bytes([number]))
        return witness.stdout.read(1) == b"y"
    except OSError:
        return False


def supervise(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Run the program to its end, and return its exit code, or its signal negated. Then call `end_as`."""
    launcher, libc = os.getpid(), ctypes.CDLL(None)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    witness = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _WITNESS],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
    )
    if not (program := os.fork()):
        try:
            libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # the one that cannot be passed on
            if os.getppid() == launcher:
                signal.signal(signal.SIGCHLD, on_child)
                if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
                    signal.signal(signal.SIGINT, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                become(command, variables)
        finally:
            os._exit(CANNOT_RUN)
    # So that the other end of a pipe sees the program close it.
    null = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1):
        os.dup2(null, stream)
    try:
        while True:
            info = signal.sigwaitinfo(_AWAITED)
            if info.si_signo == signal.SIGCHLD:
                # As a container's first process, the launcher also inherits the program's orphans.
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    if ended[0] == program:
                        return os.waitstatus_to_exitcode(ended[1])
            elif info.si_pid != launcher:
                to_group = _has_too(witness, info.si_signo)
                if not to_group or os.getpgid(program) != os.getpgrp():
                    os.kill(program, info.si_signo)
    finally:
        witness.kill()
        witness.wait()


def end_as(code: int) -> NoReturn:
    """End this process as the program ended."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the program's
        with suppress(OSError, ValueError):
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        os.kill(os.getpid(), -code)
    sys.exit(128 - code if code < 0 else code)  # a container's first process survives its own signals
