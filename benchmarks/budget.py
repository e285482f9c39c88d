"""The budget of one main-loop step of a tcgen05 kernel, counted from its SASS. It needs no GPU.

    python benchmarks/budget.py KERNEL                          lists the loops
    python benchmarks/budget.py KERNEL 2:1 4:8 --copied 65536   a step: one warp runs loop 2, eight run loop 4

KERNEL is a cubin, or the `path` of an artifact in `jitattn warmup --json`.
docs/internals/budget.md has the method.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import math
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

# Of one SM, in a cycle.
TENSOR_FLOPS = 8192  # in 16 bits; 8-bit products take twice the depth in the same time
EXPONENTIALS = {"sm_100a": 16, "sm_103a": 32}
SHARED_BYTES = 128
SCHEDULERS = 4

# A scheduler's cycles for one instruction, in each of its two arithmetic pipes.
_FMA = {"FFMA": 1, "FMUL": 1, "FADD": 1, "FFMA2": 2, "FMUL2": 2, "FADD2": 2, "IMAD": 2}
_FMA |= dict.fromkeys(("HFMA2", "HMUL2", "HADD2"), 2)
_ALU = re.compile(r"FMNMX3?|F2FP|F?SEL|[FI]SETP|LOP3|SHF|PRMT|IADD3|VIADD|LEA|V?IMNMX3?|MOV|R2P")
_LOADS = ("UTMALDG", "UBLKCP", "LDGSTS")
_LINE = re.compile(r"(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+ )?\s*([\w.]+)([^;]*);")


class Instruction(NamedTuple):
    opcode: str
    operands: str
    guarded: bool

    @property
    def kind(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def is_mma(self) -> bool:
        return self.kind in ("UTCHMMA", "UTCQMMA")


def disassemble(path: Path) -> str:
    data, files = path.read_bytes(), importlib.metadata.files("nvidia-cuda-nvdisasm") or ()
    tool = next(file.locate() for file in files if file.name == "nvdisasm")
    if not (cubin := re.search(rb"(?s)\x7fELF.{14}\xbe\0", data)):
        raise ValueError(f"{path} holds no cubin")
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data[cubin.start() :])
        return subprocess.run([str(tool), "-c", file.name], capture_output=True, text=True, check=True).stdout


def parse(sass: str) -> tuple[list[Instruction], dict[int, int]]:
    """The instructions, and by the index of each branch, that of its target."""
    code, labels = [], {}
    for label, guard, opcode, operands in _LINE.findall(sass):
        if label:
            labels[label] = len(code)
        else:
            tested = opcode.startswith("BRA") and "," in operands  # as in BRA.U UP0, `(.L_x_1)
            code.append(Instruction(opcode, operands.strip(), bool(guard) or tested))
    names = {i: re.search(r"\.L\w+", x.operands) for i, x in enumerate(code) if x.kind == "BRA"}
    return code, {i: labels[name[0]] for i, name in names.items() if name}


def usual_path(code: list[Instruction], targets: dict[int, int], first: int, last: int) -> list[int]:
    """The way forward with the most MMAs and loads, and else the shortest unless it skips real work."""
    best: dict[int, tuple[int, int]] = {first: (0, -1)}
    for at in filter(best.__contains__, range(first, last)):
        x = code[at]
        cost = best[at][0] + 1 - 1000 * (x.is_mma or x.kind in _LOADS) - 12 * (x.kind in ("MUFU", "STS"))
        falls_through = x.guarded or x.kind not in ("BRA", "EXIT")
        for to in [at + 1] * falls_through + [targets.get(at, at)]:
            if to > at and cost < best.get(to, (math.inf,))[0]:
                best[to] = (cost, at)
    path = [last] if last in best else []
    while path and path[-1] != first:
        path.append(best[path[-1]][1])
    return path[::-1]


def loops(code: list[Instruction], targets: dict[int, int]) -> list[list[int]]:
    """The usual path around each loop, other than the polls of a barrier."""
    paths = (usual_path(code, targets, first, last) for last, first in targets.items() if first <= last)
    return [path for path in paths if len(path) > 8]


def _idesc(code: list[Instruction], at: int, register: str, depth: int = 6) -> int | None:
    """The instruction descriptor that a register holds, from the constants that lead to it."""
    for before in range(at - 1, -1, -1):
        written, _, sources = code[before].operands.partition(",")
        if written == register:
            for value in (int(text, 16) for text in re.findall(r"0x[0-9a-f]+", sources)):
                if value >> 24 in (4, 8, 16) and value >> 4 & 3 == 1:
                    return value
            names = re.findall(r"\bU?R\d+", sources) if depth else []
            return next(filter(None, (_idesc(code, before, name, depth - 1) for name in names)), None)
    return None


def count(code: list[Instruction], path: list[int]) -> Counter[str]:
    """What one warp asks of each unit on a path: bytes of `shared`, a count of `mufu`, and else cycles."""
    used = Counter({"issue": len(path)})
    for at in path:
        x = code[at]
        used["fma"] += _FMA.get(x.kind, 0)
        used["alu"] += 2 * bool(_ALU.fullmatch(x.kind))
        used["mufu"] += 32 * (x.kind == "MUFU")
        if x.is_mma:
            if not (idesc := _idesc(code, at, re.findall(r"idesc\[(\w+)", x.operands)[0])):
                raise ValueError(f"cannot find the shape of {x.opcode} {x.operands}")
            m, n = (idesc >> 24) * 16, (idesc >> 17 & 63) * 8
            # Each SM of a pair has half of the rows, and reads half of the right operand for both.
            blocks = 2 if ".2CTA" in x.opcode else 1
            m //= blocks
            operands = 32 * (n // blocks + m * x.operands.startswith("gdesc"))
            used["tensor"] += 2 * m * n * 16 // TENSOR_FLOPS
            # A lone SM takes as long over 64 rows as over 128, and an MMA cannot outrun its operands.
            used["mma"] += max(2 * max(m, 128 // blocks) * n * 16 // TENSOR_FLOPS, operands // SHARED_BYTES)
            used["shared"] += operands
        elif x.kind in ("LDS", "STS", "LDSM", "STSM") and not x.operands.startswith("RZ"):
            words = {"128": 4, "64": 2, "4": 4, "2": 2}.get(x.opcode.rpartition(".")[2], 1)
            used["shared"] += 128 * words
        elif x.kind == "SHFL":  # it crosses the same bus
            used["shared"] += 128
    return used


def budget(roles: list[tuple[Counter[str], int, float]], copied: int, target: str) -> dict[str, float]:
    """The cycles of a step by unit. A role is a loop's count, its warps, and its turns in a step."""

    def total(unit: str, spread: int = 1) -> float:
        return sum(used[unit] * math.ceil(warps / spread) * turns for used, warps, turns in roles)

    return {
        "tensor": total("tensor"),
        "MMA with its operands": total("mma"),
        "exponential": total("mufu") / EXPONENTIALS[target],
        "scalar": max(total(unit, SCHEDULERS) for unit in ("issue", "fma", "alu")),
        "shared memory": (total("shared") + copied) / SHARED_BYTES,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kernel", type=Path)
    parser.add_argument("roles", nargs="*", metavar="LOOP:WARPS[:TURNS]")
    parser.add_argument("--copied", type=int, default=0, help="bytes that TMA and cp.async bring in a step")
    options = parser.parse_args()
    try:
        sass = disassemble(options.kernel)
        if not (target := next((name for name in EXPONENTIALS if name in sass[:1000]), None)):
            raise ValueError(f"kernel must be built for {' or '.join(EXPONENTIALS)}")
        code, targets = parse(sass)
        paths = loops(code, targets)
        counts, roles = [count(code, path) for path in paths], []
        for role in options.roles:
            match = re.fullmatch(r"(\d+):([1-9]\d*)(?::(\d*\.?\d+))?", role)
            if not match or int(match[1]) >= len(paths):
                raise ValueError(f"a role is LOOP:WARPS[:TURNS] with LOOP below {len(paths)}, got {role!r}")
            roles.append((counts[int(match[1])], int(match[2]), float(match[3] or 1)))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not roles:
        for number, (path, used) in enumerate(zip(paths, counts, strict=True)):
            kinds = Counter(code[at].kind for at in path)
            marks = {
                x: n for x, n in kinds.items() if x in _LOADS or re.match("UTC.MMA|..TM$|MUFU|STS|STG", x)
            }
            print(f"{number}: instructions {path[0]} to {path[-1]}, {dict(+used)}, {marks}")
        return
    cycles = budget(roles, options.copied, target)
    print(", ".join(f"{unit} {value:.0f}" for unit, value in cycles.items()))
    print(f"the tensor cores are at most {cycles['tensor'] / max(cycles.values()):.0%} busy")


if __name__ == "__main__":
    main()
