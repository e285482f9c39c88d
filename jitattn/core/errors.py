"""The exceptions that jitattn raises of its own."""

import sys


class JitAttnError(RuntimeError):
    """A kernel cannot be provided on this host. The message says what to change."""


class CacheMissError(JitAttnError):
    """A kernel is not cached, and the miss policy is `error`."""


class CompileError(JitAttnError):
    """The compiler rejected a kernel, or died on it."""


class ShapesError(ValueError):
    """A shapes file, a log of calls or a model's config is wrong. The message says where, and why."""


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise JitAttnError("jitattn runs only on Linux, as the CuTe DSL does: on Windows, use WSL 2")


def suggest(word: str, known: list[str]) -> str:
    """The end of an "unknown name" message: the likely intention, or else what there is."""
    import difflib

    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"expected one of: {', '.join(known)}"


def counted(count: int, noun: str) -> str:
    """`1 entry`, `2 entries`, `2 classes`."""
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count} {noun if count == 1 else plural}"


def brief(value: object) -> str:
    """A user's value, quoted and cut to fit in a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
