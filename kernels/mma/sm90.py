"""Warpgroup products on SM90: 64 rows, with operands in registers or in swizzled panels."""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Int32

from ..common.hardware import PANEL_COLUMNS
from ..common.ptx import TYPE_NAMES, emit, operand_list, read, write
from ..common.typing import Word
from .panels import DESCRIPTOR_HIGH, Shared
from .sm80 import CODES


def in_registers(fragments: cute.Tensor | list[Word]) -> list[list[Word]]:
    words = read(fragments)
    return [list(words[i : i + 4]) for i in range(0, len(words), 4)]


def start(
    acc: cute.Tensor,
    a: Sequence[Shared | list[Word]],
    b: list[Shared],
    dtype: str,
    *,
    fresh: bool = False,
    follows: bool = False,
    parts: int = 1,
) -> None:
    """Start acc += a b, or acc = a b if `fresh`, as one group.

    A product `follows` the previous one if its registers have not been touched since that started. It
    then needs no fence. A transposed b may be taken in `parts` of whole panels, since one instruction's
    accumulator must fit the registers that the block was launched with.
    """
    count, integers = cute.size(acc), dtype == CODES
    total, name = ("s32", dtype) if integers else ("f32", TYPE_NAMES[dtype])
    terms = 32 if integers or dtype == "fp8" else 16
    instruction = f"wgmma.mma_async.sync.aligned.m64n{2 * count // parts}k{terms}.{total}.{name}.{name}"
    inputs: list[Int32] = []
    lines = [] if follows else ["wgmma.fence.sync.aligned;"]

    def operand(step: Shared | list[Word], register: str, panels: int = 0) -> str:
        first = count + len(inputs)
        if not isinstance(step, Shared):
            inputs.extend(step)
            return operand_list(first, 4)
        inputs.append(step.base)
        low = step.after(panels).low
        lines.append(f"add.s32 low, ${first}, {low}; mov.b64 {register}, {{low, {DESCRIPTOR_HIGH}}};")
        return register

    for i, (left, right) in enumerate(zip(a, b, strict=True)):
        flags = [i > 0 or not fresh, *(() if integers else (1, 1))]
        if terms == 16:
            flags += [step.transposed for step in (left, right) if isinstance(step, Shared)]
        factor = operand(left, "a")
        for first in range(0, count, count // parts):
            operands = [
                operand_list(first, count // parts),
                factor,
                operand(right, "b", 2 * first // PANEL_COLUMNS),
            ]
            lines.append(f"{instruction} {', '.join([*operands, *(f'{flag:d}' for flag in flags)])};")
    text = "\n".join(["{ .reg .b32 low; .reg .b64 a, b;", *lines, "wgmma.commit_group.sync.aligned; }"])
    write(
        acc,
        emit(text, *inputs, returns=[acc.element_type] * count)
        if fresh
        else emit(text, *inputs, updates=read(acc)),
    )


def finish(acc: cute.Tensor, pending: int = 0) -> None:
    """Wait for the product that writes `acc`, leaving `pending` later ones in flight."""
    # Naming the accumulator keeps the compiler from moving its readers above the wait.
    write(acc, emit(f"wgmma.wait_group.sync.aligned {pending};", updates=read(acc)))
