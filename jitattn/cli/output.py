"""Writing to the standard streams. Results go to standard output, and progress and errors to standard error.

A stream that is closed, or whose reader has gone, loses its text and changes no exit code.
"""

import io
import logging
import os
import re
import sys
from typing import TextIO


def prepare_streams() -> None:
    """Open closed streams on the null device, and let any text be written in any encoding."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            # It takes the lowest free descriptor, which a cache file would otherwise take.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that no file name can drive the terminal."""
    return re.sub(
        r"[^\n -~]", lambda match: match[0] if match[0].isprintable() else ascii(match[0])[1:-1], text
    )


def _write(text: str, stream: TextIO, harmless: type[OSError]) -> None:
    try:
        print(printable(text), file=stream, flush=True)
    except OSError as error:
        # What is still buffered would fail again when the interpreter exits.
        with open(os.devnull, "w") as null:
            os.dup2(null.fileno(), stream.fileno())
        if not isinstance(error, harmless):
            raise


def say(text: str) -> None:
    """Print a result. A full disk is an error, because the result was wanted there."""
    _write(text, sys.stdout, BrokenPipeError)


def note(text: str) -> None:
    _write(text, sys.stderr, OSError)


class NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.lower()}: {record.getMessage()}")
