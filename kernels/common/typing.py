"""Names for what kernels pass around, in annotations.

The DSL's numbers exist at run time. Python's are known while a kernel is traced, and become constants.
"""

from cutlass import Boolean, Float32, Int32, Int64

# `cute.jit` converts an argument to its annotation, so these three must stay the DSL's own classes.
SharedAddress = Int32
GlobalAddress = Int64
Word = Int32  # a register's bits, such as two 16-bit values

Address = SharedAddress | GlobalAddress
Index = Int32 | int
Condition = Boolean | Int32 | bool  # holds where it is not zero
Register = Float32 | Int32 | Int64
