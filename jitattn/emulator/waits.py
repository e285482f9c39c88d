"""Names each wait of a kernel after the lines of Python that emitted it, so that one can be dropped."""

from __future__ import annotations

import re
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

_OPCODE = r"(?:mbarrier\.(?:try|test)_wait|tcgen05\.wait::)[\w.:]+"
_MARK = "// emitted at:"
_NUMBERS = 10**7


@contextmanager
def marking() -> Iterator[None]:
    """While a kernel is traced, put inline PTX that waits between comments that name its callers."""
    from cutlass._mlir.dialects import llvm

    def marked(res: Any, operands_: Any, asm_string: str, *more: Any, **options: Any) -> Any:
        """The DSL passes the first three by these names."""
        if re.search(_OPCODE, asm_string):
            stack = traceback.walk_stack(None)
            places = ((frame.f_code.co_filename.rpartition("/kernels/"), line) for frame, line in stack)
            callers = " ".join(f"{name}:{line}" for (_, is_kernel, name), line in places if is_kernel)
            asm_string = f"{_MARK}{callers}\n{asm_string}\n{_MARK}\n"
        return plain(res, operands_, asm_string, *more, **options)

    plain = llvm.inline_asm
    with mock.patch.object(llvm, "inline_asm", marked):
        yield


def number(ptx: str) -> tuple[str, dict[int, str]]:
    """The PTX with `.wNUMBER` after each wait's opcode, and the waits' names by number.

    Waits of one name have one number, in every kernel. One with no mark is named after its place in the PTX.
    """
    names: dict[int, str] = {}
    callers = ""

    def visit(match: re.Match[str]) -> str:
        nonlocal callers
        if match["callers"] is not None:
            callers = match["callers"]
            return ""
        name = callers or f"PTX+{match.start()}"
        names[found := zlib.crc32(name.encode()) % _NUMBERS + 1] = name
        return f"{match[0]}.w{found}"

    return re.sub(rf"{_MARK}(?P<callers>.*)|{_OPCODE}", visit, ptx), names
