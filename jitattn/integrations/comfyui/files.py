"""The calibrations in ComfyUI's `models/sol_attn`. A workflow can name no file outside it."""

from __future__ import annotations

import itertools
import os
import re
import sys
from pathlib import Path
from typing import Any

from jitattn.core.errors import brief

NONE = "none"


def _folder() -> Path:
    return Path(sys.modules["folder_paths"].models_dir, "sol_attn")


def choices() -> list[str]:
    paths = _folder().glob("*.json") if "folder_paths" in sys.modules else ()
    return [NONE, *sorted(path.name for path in paths if path.is_file())]


def path_of(choice: Any) -> Path | None:
    if choice not in choices():
        raise ValueError(f"calibration must be {NONE!r} or a file in models/sol_attn, got {brief(choice)}")
    return None if choice == NONE else _folder() / choice


def prepare(name: Any) -> None:
    """Before the run, whose work would be lost if its file could not be written."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w .-]{0,49}", name):
        raise ValueError(f"name must be 1 to 50 letters, digits, spaces, dots or dashes, got {brief(name)}")
    _folder().mkdir(parents=True, exist_ok=True)
    if not os.access(_folder(), os.W_OK):
        raise PermissionError(f"{_folder()} must be writable, to take the calibration")


def new_path(name: str) -> str:
    stem = name.removesuffix(".json")
    paths = (_folder() / f"{stem}{f'_{n}' if n > 1 else ''}.json" for n in itertools.count(1))
    return str(next(path for path in paths if not os.path.lexists(path)))
