"""Names for what kernels pass around, in annotations.

The DSL's numbers exist at run time. Python's are known while a kernel is traced, and become constants.
"""

from typing import TypeAlias, TypeVar

from cutlass import Boolean, Float32, Int32, Int64

# `cute.jit` converts an argument to its annotation, so these three must stay the DSL's own classes.
SharedAddress: TypeAlias = Int32
GlobalAddress: TypeAlias = Int64
Word: TypeAlias = Int32  # a register's bits, such as two 16-bit values

Address: TypeAlias = SharedAddress | GlobalAddress
Index: TypeAlias = Int32 | int
Condition: TypeAlias = Boolean | Int32 | bool  # holds where it is not zero
Register: TypeAlias = Float32 | Int32 | Int64
Operand: TypeAlias = Register | Boolean | int | float  # whatever `ptx.emit` can put in a register
RegisterT = TypeVar("RegisterT", bound=Register)
