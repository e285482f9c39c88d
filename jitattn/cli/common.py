"""What the commands share: their options, and the form of their results."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from jitattn.cli import FAILED
from jitattn.cli.modules import import_modules
from jitattn.cli.output import note as note
from jitattn.cli.output import say as say

_SHAPES = typer.Option("--shapes", metavar="FILE", help="A shapes file. Repeatable.")
Shapes = Annotated[list[str], _SHAPES]
MaybeShapes = Annotated[list[str] | None, _SHAPES]
OnlyShapes = Annotated[
    list[str] | None, typer.Option("--shapes", metavar="FILE", help="Only what this file needs. Repeatable.")
]
Arch = Annotated[
    list[str] | None,
    typer.Option("--arch", metavar="ARCH", help="In place of the file's `arch`. Repeatable."),
]
Shard = Annotated[
    list[str] | None, typer.Option(metavar="I/N", help="Only the I-th of N equal parts, from 1. Repeatable.")
]
CacheDir = Annotated[str | None, typer.Option(metavar="DIR", help="In place of JITATTN_CACHE_DIR.")]
Modules = Annotated[
    list[str] | None,
    typer.Option(
        "--module",
        metavar="NAME",
        callback=import_modules,
        help="A module or .py file that defines operators. Repeatable.",
    ),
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
