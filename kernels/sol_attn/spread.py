"""Standard deviations that never form a variance: bf16 holds values whose squares fp32 does not."""

from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from ..common import ptx
from ..common.hardware import WARP_THREADS

_EXPONENT, _ONE_STEP = 0x7F800000, 1 << 23
_RECIPROCALS = 254 * _ONE_STEP  # the sum of the bits of a power of two and of its reciprocal


def length(values: Sequence[Float32], lanes: int = 1) -> Float32:
    """The root of the sum of the squares of the values of this many adjacent lanes."""
    unit = ptx.magnitude(*values).bitcast(Int32) & _EXPONENT
    if lanes == WARP_THREADS:
        unit = cute.arch.warp_redux_sync(unit, "max")
    else:
        unit = cute.arch.warp_reduction(unit, cutlass.max, threads_in_group=lanes)
    unit = cutlass.max(cutlass.min(unit, _RECIPROCALS - _ONE_STEP), _ONE_STEP)
    scaled = [x * (_RECIPROCALS - unit).bitcast(Float32) for x in values]
    total = cute.arch.warp_reduction_sum(ptx.fsum(*(x * x for x in scaled)), threads_in_group=lanes)
    return ptx.sqrt(total) * unit.bitcast(Float32)


def deviation(root_mean_square: Float32, mean: Float32) -> Float32:
    """Both should be taken about one of the values, or a large common offset cancels the result away."""
    size = cute.math.abs(mean)
    return ptx.sqrt(ptx.fmax(root_mean_square - size, Float32(0))) * ptx.sqrt(root_mean_square + size)


def weights(count: Int32) -> tuple[Float32, Float32]:
    """Of one value in the mean of so many, and in their root mean square."""
    share = cute.arch.rcp_approx(Float32(count))
    return share, ptx.sqrt(share)
