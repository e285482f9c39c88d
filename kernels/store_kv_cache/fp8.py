"""What an e4m3 cache gets: x / scale in fp32, rounded to nearest even, saturating at ±448. NaN is 0x7F."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from ..common import ptx, signature
from ..common.memory import Vector
from ..common.typing import Register, Word

# As the bits of fp32 values.
_SMALLEST_NORMAL = 0x3C800000  # 2^-6
_LARGEST = 0x43E00000  # 448
_INFINITY = 0x7F800000


class Scale:
    """A divisor for many values. `div.rn` branches on each, and a bare reciprocal moves some across a tie."""

    def __init__(self, value: Float32) -> None:
        # A power of two on both sides keeps the reciprocal and the remainders within fp32's range.
        size = cute.math.abs(value)
        self.boost = ptx.select(size < 2.0**-40, 2.0**64, ptx.select(size > 2.0**40, 2.0**-64, 1.0))
        self.value = value * self.boost
        self.reciprocal = 1.0 / self.value

    def divide(self, x: Float32) -> Float32:
        """The correctly rounded quotient, wherever e4m3 can tell it from zero and from saturation."""
        x = x * self.boost
        guess = x * self.reciprocal
        remainder = cute.math.fma(-guess, self.value, x)
        # The correction would turn an infinity into NaN, and lose the sign of a zero.
        matters = (cute.math.abs(guess) > 2.0**-11) & (cute.math.abs(guess) < 512.0)
        return ptx.select(matters, cute.math.fma(remainder, self.reciprocal, guess), guess)


def round_in_software(value: Float32) -> Int32:
    """The byte that `cvt.rn.satfinite` gives, for the cards before SM89.

    An fp32 addition does the rounding: the last place of 2^20 times the value's binade is the last place
    of e4m3 there. The subnormals count as part of the lowest binade, whose spacing they have.
    """
    bits = value.bitcast(Int32)
    magnitude = bits & 0x7FFFFFFF
    clamped = cutlass.min(magnitude, _LARGEST)
    binade = cutlass.max(clamped & _INFINITY, _SMALLEST_NORMAL)
    offset = binade + (20 << 23)
    steps = (clamped.bitcast(Float32) + offset.bitcast(Float32)).bitcast(Int32) - offset
    code = ((binade - _SMALLEST_NORMAL) >> 20) + steps
    return ptx.select(magnitude > _INFINITY, 0x7F, code | (bits >> 24) & 0x80)


def _pack(values: list[Float32], native: bool) -> Int32:
    """Four values as one word, the first in its lowest byte."""
    if native:
        convert = "cvt.rn.satfinite.e4m3x2.f32"
        text = f"{{ .reg .b16 a, b; {convert} a, $2, $1; {convert} b, $4, $3; mov.b32 $0, {{a, b}}; }}"
        return ptx.pure(text, Int32, *values)
    a, b, c, d = map(round_in_software, values)
    return a | b << 8 | c << 16 | d << 24


@dataclass(frozen=True)
class Quantizer:
    """A head's scale is its element of a vector, or `number` where there is no vector."""

    scales: Vector
    number: Float32
    dtype: cutlass.Constexpr
    native: cutlass.Constexpr  # whether the card has the conversion

    def fetch_scale(self, head: Int32) -> Float32:
        return self.scales.get(head, self.number)

    def quantize(self, words: list[Word], scale: Float32) -> list[Word]:
        """Four words of 16-bit values as two of e4m3."""
        values = list(map(Scale(scale).divide, ptx.unpack(words, self.dtype)))
        return [_pack(values[:4], self.native), _pack(values[4:], self.native)]


def fake_rows(*shape: signature.Size) -> cute.Tensor:
    """A row of e4m3 need only start on an 8-byte boundary."""
    return signature.rows("fp8", *shape, alignment=8)


def fake_scales() -> list[Register]:
    """For K and then V: the vector's address or 0, the bytes between its elements, and the number."""
    return [kind(0) for _ in "kv" for kind in (Int64, Int64, Float32)]
