"""What the tests' programs share. Host functions run on any CPU; the kernel is only compiled."""

import hashlib
import json
import os

import cutlass
import cutlass.cute as cute
import numpy

import jitattn

FFI = "--enable-tvm-ffi"
# With PLAIN set, a program runs on the DSL alone.
compile = cute.compile if os.environ.get("PLAIN") else jitattn.compile


def tensor(array):
    return cute.runtime.from_dlpack(array, enable_tvm_ffi=True)


def result_of(function, *arguments, options=FFI):
    """What a host function leaves in its first argument."""
    array = numpy.zeros(1, "float32")
    compile(function, tensor(array), *arguments, options=options)(array)
    return float(array[0])


@cute.jit
def seven(x: cute.Tensor):
    x[0] = 7.0


@cute.kernel
def kernel(x: cute.Tensor, divisor: cutlass.Int32):
    index = cute.arch.thread_idx()[0]
    x[index] = cute.math.sin(x[index]) + cutlass.Float32((index - 5) // divisor)


@cute.jit
def launch(x: cute.Tensor, divisor: cutlass.Int32, stream):
    kernel(x, divisor).launch(grid=[1, 1, 1], block=[32, 1, 1], stream=stream)


def compile_kernel(options="", function=launch):
    x = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (32,))
    stream = cute.runtime.make_fake_stream()
    return compile(function, x, cutlass.Int32(1), stream, options=f"{FFI} {options}")


def code_of(compiled):
    """A hash of the host's code and the GPU's."""
    return hashlib.sha256(str(compiled.ir_module).encode()).hexdigest()


def show(value):
    """Print the program's result, with its counts."""
    stats = jitattn.stats()
    counts = {"hits": sum(stats["hits"].values()), "compiles": stats["compiles"]}
    print(json.dumps({"value": value, **counts, "stats": stats}))
