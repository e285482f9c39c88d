"""Scalar and warp operations, and inline PTX for the instructions that the DSL has no call for.

Kernels here keep registers as flat lists and shared memory as 32-bit addresses. Sixteen-bit values
travel in pairs, as the Int32 words that the tensor cores read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

# The project's one use of the DSL's private modules. Its public `inline_ptx` cannot clobber memory.
from cutlass._mlir.dialects import llvm

from .hardware import WARP_THREADS
from .typing import Condition, Index, Operand, Register, RegisterT, Word

LOG2_E = 1.4426950408889634
LN_2 = 0.6931471805599453
INF = float("inf")
TYPE_NAMES = {"bf16": "bf16", "fp16": "f16", "fp8": "e4m3"}
_LARGEST_FP16_PAIR, _INFINITE_FP16_PAIR = 0x7BFF7BFF, 0x7C007C00
_NEAR_FP16_LIMIT = 65504 * (1 + 2**-9)
_CONSTRAINTS = {Float32: "f", Int32: "r", Int64: "l"}

exp2 = partial(cute.math.exp2, approx=True, ftz=True)
log2 = partial(cute.math.log2, approx=True, ftz=True)
tanh = partial(cute.math.tanh, approx=True)
sqrt = partial(cute.math.sqrt, approx=True, ftz=True)


def _operand(value: Operand) -> Register:
    if isinstance(value, int | Boolean):
        return Int32(value)
    return Float32(value) if isinstance(value, float) else value


def emit(
    text: str,
    *inputs: Operand,
    returns: Sequence[type[Register]] = (),
    updates: Sequence[Register] = (),
    volatile: bool = True,
) -> list[Register]:
    """Emit `text`, whose operands $0, $1, ... are the results, then `updates`, then `inputs`.

    `returns` gives the types of fresh results; `updates` are values read and written in place.
    Instructions that are `volatile` keep their order among themselves.
    """
    types = [*returns, *(type(value) for value in updates)]
    operands = [_operand(value) for value in inputs]
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in types]
    constraints += [_CONSTRAINTS[type(value)] for value in operands]
    constraints += [str(len(returns) + i) for i in range(len(updates))]
    if volatile:
        constraints.append("~{memory}")
    fields = [kind.mlir_type for kind in types]
    result_type = llvm.StructType.get_literal(fields) if len(fields) > 1 else next(iter(fields), None)
    values = [value.ir_value() for value in (*operands, *updates)]
    result = llvm.inline_asm(result_type, values, text, ",".join(constraints), has_side_effects=volatile)
    if len(types) == 1:
        return [types[0](result)]
    return [kind(llvm.extractvalue(kind.mlir_type, result, [i])) for i, kind in enumerate(types)]


def operand_list(first: int, count: int) -> str:
    """The vector operand `{$first, ...}` of `count` registers."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def guarded(predicate: int, text: str) -> str:
    """`text`, run only where operand number `predicate` is not zero."""
    return f"{{ .reg .pred p; setp.ne.b32 p, ${predicate}, 0; @p {text} }}"


def keep_branch() -> None:
    """A loop that never repeats. It keeps the assembler from predicating a rare branch."""
    emit("{ .reg .pred p; .reg .u32 t; again: mov.u32 t, %smid; setp.eq.u32 p, t, -1; @p bra again; }")


def registers(count: int, kind: type[Register], value: Operand | None = None) -> cute.Tensor:
    """Registers that keep their updates across run-time branches and loops."""
    tensor = cute.make_rmem_tensor(count, kind)
    if value is not None:
        tensor.fill(value)
    return tensor


def read(tensor: cute.Tensor | list[Register]) -> list[Register]:
    return tensor if isinstance(tensor, list) else [tensor[i] for i in range(cute.size(tensor))]


def write(tensor: cute.Tensor, values: Sequence[Operand], first: int = 0) -> None:
    for i, value in enumerate(values):
        tensor[first + i] = value


def select(condition: Condition, yes: Operand, no: Operand) -> Register:
    yes, no = _operand(yes), _operand(no)
    return type(yes)(cutlass.select_(Boolean(condition).ir_value(), yes, no))


def pure(text: str, kind: type[RegisterT], *inputs: Operand) -> RegisterT:
    """One result of an instruction that has no side effect."""
    return emit(text, *inputs, returns=[kind], volatile=False)[0]


def fmax(*values: Float32) -> Float32:
    """The maximum, as a tree so that the comparisons do not wait for each other."""
    half = len(values) // 2
    return cute.arch.fmax(fmax(*values[:half]), fmax(*values[half:])) if half else values[0]


def magnitude(*values: Float32) -> Float32:
    """The largest absolute value."""
    return fmax(*map(cute.math.abs, values))


def fsum(*values: Float32) -> Float32:
    half = len(values) // 2
    return fsum(*values[:half]) + fsum(*values[half:]) if half else values[0]


def pack(values: Sequence[Float32], dtype: str) -> list[Word]:
    """Round `values` to `dtype` and return the words that hold them."""
    if dtype == "fp32":
        return [value.bitcast(Int32) for value in values]
    text = f"cvt.rn.{TYPE_NAMES[dtype]}x2.f32 $0, $2, $1;"
    return [pure(text, Int32, low, high) for low, high in zip(values[::2], values[1::2], strict=True)]


def pack_results(values: Sequence[Float32], dtype: str) -> list[Word]:
    """`pack` for weighted means, which rounded weights can take just past fp16's limit. They stay finite."""
    words = pack(values, dtype)
    if dtype != "fp16":
        return words
    limit = select(magnitude(*values) < _NEAR_FP16_LIMIT, _LARGEST_FP16_PAIR, _INFINITE_FP16_PAIR)
    text = "{ .reg .b32 t; neg.f16x2 t, $2; max.NaN.f16x2 t, $1, t; min.NaN.f16x2 $0, t, $2; }"
    return [pure(text, Int32, word, limit) for word in words]


def unpack(words: Sequence[Word], dtype: str) -> list[Float32]:
    """The values of `dtype` that `words` hold."""
    if dtype == "fp32":
        return [word.bitcast(Float32) for word in words]
    if dtype == "bf16":
        return [half.bitcast(Float32) for word in words for half in (word << 16, word & -65536)]
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    return [value for word in words for value in emit(text, word, returns=[Float32] * 2, volatile=False)]


def divide(a: Int32, b: Index) -> tuple[Int32, Int32]:
    """Quotient and remainder of values that are not negative, without the sign fix-ups of // and %."""
    quotient = pure("div.u32 $0, $1, $2;", Int32, a, b)
    return quotient, a - quotient * b


def floor_divide(a: Int32, b: int) -> Int32:
    """By a constant. That is one shift, if it is a power of two."""
    return a // b if b & b - 1 else a >> b.bit_length() - 1


@dataclass(frozen=True)
class Divisor:
    """A positive divisor that the launcher prepares, so that a division takes three instructions, not 20."""

    value: Int32
    multiplier: Int32  # 2^(32 + shift) / value, rounded up, less 2^32
    shift: Int32

    @staticmethod
    def of(value: Index) -> "Divisor":
        value = Int32(value)
        shift = sum((Int32(value > 1 << bit) for bit in range(31)), Int32(0))
        excess = (Int64(1) << Int64(shift)) - Int64(value)
        return Divisor(value, Int32((excess << 32) // Int64(value) + 1), shift)

    def divide(self, a: Int32) -> tuple[Int32, Int32]:
        """As the function `divide`."""
        text = "{ .reg .b32 t; mad.hi.u32 t, $1, $2, $1; shr.u32 $0, t, $3; }"
        quotient = pure(text, Int32, a, self.multiplier, self.shift)
        return quotient, a - quotient * self.value


def lowest_bit(word: Int32) -> Int32:
    """The position of the lowest set bit; 32 if there is none."""
    return pure("{ .reg .b32 t; brev.b32 t, $1; clz.b32 $0, t; }", Int32, word)


def bits_below(count: Int32) -> Int32:
    """A word whose lowest `count` bits are set; `count` is clamped to [0, 32]."""
    return pure("{ .reg .b32 t; max.s32 t, $1, 0; shl.b32 t, -1, t; not.b32 $0, t; }", Int32, count)


def bits_between(start: Int32, stop: Int32) -> Int32:
    return bits_below(stop) & ~bits_below(start)


def shuffle(value: RegisterT, lane: Index, width: int = WARP_THREADS) -> RegisterT:
    """`value` of `lane`, counted within this lane's run of `width`."""
    return type(value)(
        cute.arch.shuffle_sync(value, lane, mask_and_clamp=WARP_THREADS - width << 8 | WARP_THREADS - 1)
    )


def uniform(value: Int32) -> Int32:
    """`value`, which all lanes hold, in a form that the assembler keeps in a uniform register."""
    return shuffle(value, 0)


def ballot(condition: Boolean) -> Int32:
    return Int32(cute.arch.vote_ballot_sync(condition))


def permute(low: Word, high: Word | int, selector: Index) -> Word:
    """Nibble i of `selector` picks byte i of the result from the eight; 8 more gives that byte's sign."""
    # `cute.arch.prmt` is volatile, which would pin it between the loads and stores around it.
    return pure("prmt.b32 $0, $1, $2, $3;", Int32, low, high, selector)
