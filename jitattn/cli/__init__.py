"""The `jitattn` command. This module imports no dependency, so that it can report a missing one."""

import logging
import sys

from jitattn.cli.output import NoteHandler, note, prepare_streams
from jitattn.core.errors import JitAttnError, refuse_windows

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

_DISTRIBUTIONS = {"tvm_ffi": "apache-tvm-ffi", "yaml": "PyYAML"}


def install_advice(module: str) -> str:
    name = module.partition(".")[0]
    return f"{name} is not installed: pip install {_DISTRIBUTIONS.get(name, name)}"


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and exit 0 if it went well, 1 if it failed, and 2 for bad input."""
    prepare_streams()
    log, handler = logging.getLogger("jitattn"), NoteHandler()
    log.addHandler(handler)
    try:
        refuse_windows()
        from jitattn.cli.app import app

        app(arguments, prog_name="jitattn")
    except (ValueError, JitAttnError, OSError) as error:
        note(f"error: {error}")
        sys.exit(BAD_INPUT if isinstance(error, ValueError) else FAILED)
    except ModuleNotFoundError as error:
        if not error.name or error.name.startswith("jitattn"):
            raise
        note(f"error: {install_advice(error.name)}")
        sys.exit(FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        log.removeHandler(handler)
