"""From sm_100a PTX to sm_90a PTX, a statement at a time.

A rule takes the match of an opcode and the statement's operands. It gives the statements to put in their
place, or None to leave it. They may use the scratch registers %e0 to %e5, %ew (64 bits) and %ep (predicate).
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from jitattn.emulator import waits

_LANE_BYTES = 512 * 4  # of tcgen05.cu's tensor memory
_SCRATCH = ".reg .b32 %e<6>; .reg .b64 %ew; .reg .pred %ep;"
_STATEMENT = re.compile(r"(?:(?<=[\s{;:])@(!?)(%?\w+)\s+)?(?<![\w.$%])([a-z]\w*\.[\w.:]+)\s*([^;]*);")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+")
_ENTRY = re.compile(r"\.entry\s[^{]*\{")
# A block starts by filling its shared memory, past the system's kilobyte, or it would find an earlier
# launch's values there. The word is NaN in each type of float, and a large integer.
_POISON = """
mov.u32 %e0, %tid.z; mov.u32 %e1, %ntid.z;
mov.u32 %e2, %tid.y; mov.u32 %e3, %ntid.y; mad.lo.u32 %e0, %e0, %e3, %e2; mul.lo.u32 %e1, %e1, %e3;
mov.u32 %e2, %tid.x; mov.u32 %e3, %ntid.x; mad.lo.u32 %e0, %e0, %e3, %e2; mul.lo.u32 %e1, %e1, %e3;
mov.u32 %e2, %cluster_ctarank; mad.lo.u32 %e2, %e2, 0x1000000, 1024;
mov.u32 %e3, %dynamic_smem_size; shr.u32 %e3, %e3, 2;
emu_fill: setp.lt.u32 %ep, %e0, %e3; mad.lo.u32 %e4, %e0, 4, %e2; add.u32 %e0, %e0, %e1;
@%ep st.shared.b32 [%e4], 0x7fff7fff; @%ep bra emu_fill;
fence.proxy.async; barrier.sync 0;
"""

Match = re.Match[str]


class _Shape(NamedTuple):
    """Of tcgen05.ld and st."""

    columns_per_register: int
    origin: str  # PTX that turns a thread's lane in %e0 into its first row in %e1 and column in %e2
    cell: Callable[[int], tuple[int, int]]  # a register's row and column from there


_SHAPES = {
    "32x32b": _Shape(1, "mov.b32 %e1, %e0; mov.b32 %e2, 0;", lambda i: (0, i)),
    "16x128b": _Shape(2, "shr.u32 %e1, %e0, 2; and.b32 %e2, %e0, 3;", lambda i: (i % 2 * 8, i // 2 * 4)),
    "16x256b": _Shape(
        2,
        "shr.u32 %e1, %e0, 2; and.b32 %e2, %e0, 3; shl.b32 %e2, %e2, 1;",
        lambda i: (i // 2 % 2 * 8, i // 4 * 8 + i % 2),
    ),
}


def _call(name: str, *arguments: object, wide: tuple[int, ...] = (), to: str = "") -> str:
    """The arguments at the positions in `wide` have 64 bits, as has a result that goes `to` a register."""
    sized = [(i, 64 if i in wide else 32, each) for i, each in enumerate(arguments)]
    text = "".join(f".param .b{n} emu{i}; st.param.b{n} [emu{i}], {each}; " for i, n, each in sized)
    names = ", ".join(f"emu{i}" for i, _, _ in sized)
    if to:
        return f"{{ {text}.param .b64 emu; call (emu), emu_{name}, ({names}); ld.param.b64 {to}, [emu]; }}"
    return f"{{ {text}call emu_{name}, ({names}); }}"


def _address(register: str, operand: str) -> str:
    base, _, offset = "".join(operand.strip("[]").split()).partition("+")
    move = "cvt.u32.u64" if base.startswith("%rd") else "mov.b32"
    return f"{move} {register}, {base}; add.s32 {register}, {register}, {offset or 0};"


def _vector(operand: str) -> list[str]:
    return [name.strip() for name in operand.strip("{}").split(",")]


def _mma(opcode: Match, d: str, a: str, b: str, idesc: str, *rest: str) -> str | None:
    disabled = [register for each in rest if each.startswith("{") for register in _vector(each)]
    accumulate, *scale = (each for each in rest if not each.startswith("{"))
    if scale and not (opcode["ws"] and scale == ["0"]):  # for .ws, a mask that zeroes no column
        return None
    in_tmem = a.startswith("[")
    text = _address("%e0", d)
    text += _address("%e1", a) + "cvt.u64.u32 %ew, %e1;" if in_tmem else f"mov.b64 %ew, {a};"
    text += "mov.b32 %e2, 0;" + "".join(f"or.b32 %e2, %e2, {register};" for register in disabled)
    text += f"mov.pred %ep, {accumulate}; selp.b32 %e3, 1, 0, %ep;"
    form = int(opcode["kind"] != "f16"), int(bool(opcode["ws"]))
    return text + _call("mma", *form, "%e0", int(in_tmem), "%ew", b, idesc, "%e2", "%e3", wide=(4, 5))


def _copy(_: Match, to: str, descriptor: str) -> str:
    return _address("%e0", to) + _call("copy", "%e0", descriptor, wide=(1,))


def _commit(_: Match, barrier: str, blocks: str = "0") -> str:
    text = f"{{ .reg .b16 %eh; mov.b16 %eh, {blocks}; cvt.u32.u16 %e1, %eh; }}"
    return text + _address("%e0", barrier) + _call("commit", "%e0", "%e1")


def _access(opcode: Match, *operands: str) -> str:
    stores, shape = opcode[1] == "st", _SHAPES[opcode[2]]
    vector, where = operands[::-1] if stores else operands
    registers = _vector(vector)
    columns = len(registers) * shape.columns_per_register
    lanes, bits = re.findall(r"\d+", opcode[2])
    text = _address("%e0", where) + _call("access", int(stores), "%e0", lanes, bits, columns, to="%ew")
    text += f"mov.u32 %e0, %laneid; {shape.origin}"
    text += f"mad.wide.u32 %ew, %e1, {_LANE_BYTES}, %ew; mad.wide.u32 %ew, %e2, 4, %ew;"
    for i, register in enumerate(registers):
        row, column = shape.cell(i)
        at = f"[%ew+{row * _LANE_BYTES + column * 4}]"
        text += f"\nst.b32 {at}, {register};" if stores else f"\nld.b32 {register}, {at};"
    return text + "bar.warp.sync -1;"


def _packed(opcode: Match, result: str, *sources: str) -> str:
    text = "".join(f"mov.b64 %ew, {x}; mov.b64 {{%e{i}, %e{i + 3}}}, %ew;" for i, x in enumerate(sources))
    for half in (0, 3):
        text += f"{opcode[1]}.f32 %e{half}, {', '.join(f'%e{half + i}' for i in range(len(sources)))};"
    return text + f"mov.b64 {result}, {{%e0, %e3}};"


def _mixed(opcode: Match, result: str, *sources: str) -> str:
    """Every source but the last is a 16-bit value, which the instruction widens."""
    *narrow, last = sources
    text = "".join(f"cvt.f32.{opcode[2]} %e{i}, {x};" for i, x in enumerate(narrow))
    return f"{text} {opcode[1]} {result}, {''.join(f'%e{i}, ' for i in range(len(narrow)))}{last};"


def _three_inputs(opcode: Match, result: str, a: str, b: str, c: str = "") -> str | None:
    return f"{opcode[0]} %e0, {a}, {b}; {opcode[0]} {result}, %e0, {c};" if c else None


def _wide_store(opcode: Match, to: str, values: str) -> str:
    (base, _, offset), words = to.strip("[]").partition("+"), _vector(values)
    halves = (f"st.global.v2.b64 [%ew+{8 * i}], {{{words[i]}, {words[i + 1]}}};" for i in (0, 2))
    return f"add.s64 %ew, {base}, {offset or 0};{''.join(halves)}"


def _poll(opcode: Match, done: str, barrier: str, phase: str, suspend_time: str = "") -> str:
    text = f"{opcode[1]} {done}, {barrier}, {phase};" + _address("%e0", barrier)
    text += f"selp.b32 %e1, 1, 0, {done};" + _call("poll", opcode[2], "%e0", "%e1", to="%ew")
    return text + f"setp.ne.b64 {done}, %ew, 0;"


def _tma_load(opcode: Match, to: str, source: str, *rest: str) -> str | None:
    """With cta_group::2 it may need a relay."""
    barrier = rest[0 if ".tensor." in opcode[0] else 1]  # a plain copy has its size first
    plain, text = (
        re.sub(r"\.cta_group::\d", "", opcode[0]),
        _address("%e0", barrier) + _call("loading", "%e0"),
    )
    if "cta_group::2" not in opcode[0]:
        return f"{text} {plain} {', '.join((to, source, *rest))};"
    if re.search("multicast|im2col|gather", plain):
        return None
    relay = "%e1", "%e0", source.strip("[").partition(",")[0]
    text += _address("%e1", to) + _call("begin_relay", *relay, wide=(2,), to="%ew") + "cvt.u32.u64 %e2, %ew;"
    text += f"{plain} {', '.join((to, source, '[%e2]', *rest[1:]))};"
    return text + _call("end_relay", *relay, wide=(2,))


def _try_cancel(opcode: Match, response: str, barrier: str) -> str:
    return _address("%e0", barrier) + _call("try_cancel", "%e0", int("multicast" in opcode[0]))


def _query_cancel(opcode: Match, results: str, response: str) -> str:
    kind = "pred" if "is_canceled" in opcode[0] else "b32"
    return "".join(f"mov.{kind} {result}, 0;" for result in _vector(results) if result != "_")


_RULES: dict[str, Callable[..., str | None]] = {
    r"tcgen05\.mma(?P<ws>\.ws)?\.cta_group::\d\.kind::(?P<kind>f16|f8f6f4)(\.collector::a::discard)?": _mma,
    r"tcgen05\.cp\.cta_group::\d\.128x256b": _copy,
    r"tcgen05\.commit\..*": _commit,
    rf"tcgen05\.(ld|st)\.sync\.aligned\.({'|'.join(_SHAPES)})\.x\d+\.b32": _access,
    r"tcgen05\.wait::(ld|st)\..*\.w(\d+)": lambda opcode: _call("wait", opcode[2], int(opcode[1] == "st")),
    r"tcgen05\.alloc\..*": lambda _, to, n: _address("%e0", to) + _call("alloc", "%e0", n),
    r"tcgen05\.dealloc\..*": lambda _, at, n: _call("dealloc", at, n),
    r"tcgen05\.relinquish_alloc_permit\..*": lambda _: "bar.warp.sync -1;",
    r"clusterlaunchcontrol\.try_cancel\..*": _try_cancel,
    r"clusterlaunchcontrol\.query_cancel\..*": _query_cancel,
    r"tcgen05\.fence::.*": lambda _: "fence.acq_rel.cta;",
    r"((?:add|sub|mul|fma)[.\w]*)\.f32x2": _packed,
    r"((?:add|sub|fma)[.\w]*\.f32)\.(b?f16)": _mixed,
    r"(?:max|min)(?:\.ftz)?(?:\.NaN)?\.f32": _three_inputs,
    r"st\.global\.v4\.b64": _wide_store,
    r"(mbarrier\.(?:try|test)_wait\..*)\.w(\d+)": _poll,
    r"cp\.async\.bulk\..*complete_tx.*": _tma_load,
    r"setmaxnreg\..*": lambda _, count: "",  # with it, ptxas cannot allocate registers around the calls
    # An early block of the next grid could take a slot, and then wait for this grid, which needs it.
    r"griddepcontrol\.launch_dependents": lambda _: "",
}


def _replace(statement: Match) -> str:
    negated, guard, opcode, operands = statement.groups()
    for pattern, rule in _RULES.items():
        if (match := re.fullmatch(pattern, opcode)) and (
            text := rule(match, *_OPERAND.findall(operands))
        ) is not None:
            if guard:
                text = f"@{'' if negated else '!'}{guard} bra emu_skip; {text} emu_skip:"
            return f"{{ {_SCRATCH} {text} }}"
    if opcode.startswith("tcgen05") or "cta_group::2" in opcode:
        raise NotImplementedError(f"the emulator lacks this form of an instruction: {statement[0]}")
    return statement[0]


def cta_group(ptx: str) -> int:
    """How many blocks share each MMA."""
    groups = set(re.findall(r"tcgen05\.[\w.]+\.cta_group::(\d)", ptx))
    if len(groups) > 1:
        raise NotImplementedError("the emulator lacks modules that mix cta_group::1 and cta_group::2")
    return int(max(groups, default=1))


def rewrite(ptx: str, runtime: str) -> str:
    """One module of a kernel's PTX and of tcgen05.cu's, whose header gives the version and the target."""
    _, header_end, body = re.sub(r"//.*", "", waits.number(ptx.rstrip("\0"))[0]).partition(".address_size 64")
    if not header_end:
        raise ValueError("ptx is not a module with 64-bit addresses")
    body = _STATEMENT.sub(_replace, body)
    return runtime + _ENTRY.sub(lambda entry: f"{entry[0]} {{ {_SCRATCH} {_POISON} }}", body)
