"""The report of `jitattn run`: a JSON file, to which each process adds its compiles as they end."""

import fcntl
import json
import os
from contextlib import suppress
from typing import Any

VARIABLE = "JITATTN_RUN_REPORT"
VERSION = 1
OUTCOMES = ("hits", "misses", "uncached")
_ZEROS = dict.fromkeys((*OUTCOMES, "seconds"), 0)
EMPTY: dict[str, Any] = {"version": VERSION, **_ZEROS, "libraries": {}}


def add(library: str, outcome: str, seconds: float) -> None:
    """Never fails. A process that outlives a printed report finds no file, and makes none."""
    if not (path := os.environ.get(VARIABLE)):
        return
    with suppress(OSError, ValueError), open(path, "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            report = json.loads(file.read() or json.dumps(EMPTY))
            for counts in (report, report["libraries"].setdefault(library, dict(_ZEROS))):
                counts[outcome] += 1
                counts["seconds"] = round(counts["seconds"] + seconds, 3)
            file.truncate(os.pwrite(file.fileno(), json.dumps(report).encode() + b"\n", 0))
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, if another thread has forked


def show(path: str) -> None:
    """Print a temporary report, if it has a compile, and remove it. A second call prints nothing."""
    with suppress(OSError, ValueError):
        with open(path, "rb") as file:
            os.unlink(path)
            libraries = json.load(file)["libraries"]
        rows: list[tuple[str, ...]] = [("jitattn: cute.compile in", *OUTCOMES, "seconds")]
        for library, counts in sorted(libraries.items()):
            rows.append((f"  {library}", *(str(counts[x]) for x in OUTCOMES), f"{counts['seconds']:.1f}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        os.write(2, "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows).encode())
