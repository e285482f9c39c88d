"""The report of `jitattn run`. Each process appends a line for each compile to the launcher's file."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

VARIABLE = "JITATTN_RUN_LOG"
VERSION = 1
OUTCOMES = ("hits", "misses", "uncached")


def add(library: str, outcome: str, seconds: float) -> None:
    """Never fails. A process that outlives the launcher finds no file, and makes none."""
    if path := os.environ.get(VARIABLE):
        with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "ab", buffering=0) as file:
            file.write(json.dumps([library, outcome, seconds]).encode() + b"\n")


def summarise(lines: Iterable[bytes]) -> dict[str, Any]:
    """The counts, and the seconds within `cute.compile`, in all and by library."""

    def zeros() -> dict[str, float]:
        return dict.fromkeys((*OUTCOMES, "seconds"), 0)

    total, libraries = zeros(), defaultdict[str, dict[str, float]](zeros)
    for line in lines:
        with suppress(ValueError):  # torn by a full disk
            library, outcome, seconds = json.loads(line)
            for counts in (total, libraries[library]):
                counts[outcome] += 1
                counts["seconds"] = round(counts["seconds"] + seconds, 3)
    return {"version": VERSION, **total, "libraries": dict(sorted(libraries.items()))}
