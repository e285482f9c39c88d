"""What the commands share: options, output, and the meaning of exit codes.

Results go to standard output, and progress and errors to standard error.
"""

from __future__ import annotations

import importlib
import json
import logging
import os
import re
import sys
from collections.abc import Sequence
from typing import Annotated, Any, TextIO

import typer

FAILED, BAD_INPUT = 1, 2

Shapes = Annotated[str, typer.Option("--shapes", metavar="FILE", help="The shapes file.")]
OnlyShapes = Annotated[
    str | None, typer.Option("--shapes", metavar="FILE", help="Only what this file needs.")
]
Arch = Annotated[
    list[str] | None,
    typer.Option("--arch", metavar="ARCH", help="In place of the file's `arch`. Repeatable."),
]
Shard = Annotated[str | None, typer.Option(metavar="I/N", help="Only the I-th of N equal parts, from 1.")]
CacheDir = Annotated[str | None, typer.Option(metavar="DIR", help="In place of JITATTN_CACHE_DIR.")]
Modules = Annotated[
    list[str] | None,
    typer.Option("--module", metavar="NAME", help="A module or .py file that defines operators. Repeatable."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def new_app(help_text: str) -> typer.Typer:
    return typer.Typer(
        help=help_text,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that no file name can drive the terminal."""
    return re.sub(
        r"[^\n -~]", lambda match: match[0] if match[0].isprintable() else ascii(match[0])[1:-1], text
    )


def say(text: str, stream: TextIO | None = None) -> None:
    print(printable(text), file=stream or sys.stdout, flush=True)


def note(text: str) -> None:
    say(text, sys.stderr)


class NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.lower()}: {record.getMessage()}")


def finish(result: dict[str, Any], lines: Sequence[str], as_json: bool, *, failed: bool = False) -> None:
    """Print a command's result one way or the other, and exit 1 if it failed."""
    say(json.dumps(result) if as_json else "\n".join(lines))
    if failed:
        raise typer.Exit(FAILED)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def human_size(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"


def import_modules(modules: Sequence[str] | None) -> None:
    """Import users' operators: a file from its own folder, and a name from sys.path or the current one."""
    for given in modules or ():
        folder, name = os.getcwd(), given
        if given.endswith(".py"):
            if not os.path.isfile(given):
                raise ValueError(f"--module {given}: no such file")
            folder, name = os.path.split(os.path.abspath(given).removesuffix(".py"))
            sys.path.insert(0, folder)
        elif folder not in sys.path:
            sys.path.append(folder)
        try:
            importlib.import_module(name)
        except Exception as error:
            raise ValueError(f"--module {given}: {type(error).__name__}: {error}") from error
