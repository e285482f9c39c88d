"""All that touches the CuTe DSL's private names. tests/intercept/test_hooks.py fails when they move.

Only two native calls are ever answered from the cache: the run of the pass manager, and the export of the
host object. Each is keyed by all of its arguments. The Python around them runs on every call, so the DSL
builds its own result, and a patch of the DSL acts as it would with no cache.

| hook | use |
|---|---|
| `CompileCallable._compile` | the scope of one compile; libraries keep references to `cute.compile` itself |
| `Compiler.compile` | lends the compiler a pass manager that asks the cache first |
| `_aot_support.export_module_to_bytes` | the host object |
| `Compiler.jit` | spares DSL 4.8 an engine that it would compile and then throw away |
| `ast_preprocessor.ast` and `.inspect` | lends the preprocessor quicker ones |
"""

import ast
import copy
import functools
import inspect
import io
import os
import re
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from jitattn.core.toolchain import DSL_VERSIONS
from jitattn.intercept import syntax
from jitattn.intercept.identity import UncacheableError

F = TypeVar("F", bound=Callable[..., Any])
Module = Any  # an `ir.Module`, or its operation
Binaries = dict[str, tuple[Any, Any]]  # the type and the value of each global that holds GPU code

CUDA_MAJORS = (12, 13)
_EXPORT = {"format": "o", "opt_level": 3, "enable_pic": True}  # how the DSL asks for an object to run
_DIAGNOSTICS = ("collect_compiler_diagnostics", "remark_output", "warnings_as_errors")
# CPython keeps frames in chunks of 16 KiB, and maps and unmaps one whenever a call crosses a chunk's end, as
# a deep trace does thousands of times. A frame this large gets a chunk of 1 MiB, with room for all below it.
_FRAME_SLOTS = 2**16


class Listener(Protocol):
    """Answers the native calls of one `cute.compile`."""

    def lower(self, module: Module, pipeline: str, run_passes: Callable[[], None]) -> None: ...
    def host_object(self, module: Module, *, build: bool) -> bytes | None: ...
    def step_aside(self, reason: str) -> None: ...


_listener: ContextVar[Listener | None] = ContextVar("jitattn_listener", default=None)


def as_dsl_frame(function: F) -> F:
    """Have the DSL take a function for one of its own. It sees only the globals that are defined so far.

    Errors, warnings and line info name the nearest frame outside `cutlass`, which must stay the user's.
    """
    scope = {**function.__globals__, "__name__": "cutlass.jitattn"}
    twin = types.FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    return functools.update_wrapper(twin, function)  # type: ignore[return-value]


def cute_compile() -> Any:
    import cutlass.cute

    return cutlass.cute.compile


def versions() -> tuple[str, str]:
    """The DSL's, and that of the CUDA toolkit inside it, which it chooses to suit the driver."""
    import cutlass

    return cutlass.__version__, f"{cutlass.CUDA_VERSION.major}.{cutlass.CUDA_VERSION.minor}"


def _is_native(function: object) -> bool:
    return type(function).__module__ == "nanobind"


@functools.cache
def _unhooked_export() -> Any:
    from cutlass._mlir._mlir_libs._cutlass_ir import _aot_support

    return _aot_support.export_module_to_bytes


class _Passes:
    """The DSL's pass manager, with a `run` that goes through the listener."""

    def __init__(self, listener: Listener, native: Any, pipeline: str) -> None:
        self._listener, self._pipeline, self._passes = listener, pipeline, native.parse(pipeline)
        self.enable_verifier = self._passes.enable_verifier

    def run(self, module: Module) -> None:
        self._listener.lower(module, self._pipeline, lambda: self._passes.run(module))

    def __getattr__(self, name: str) -> Any:
        self._listener.step_aside(f"a patch of the DSL uses the pass manager's {name}")
        return getattr(self._passes, name)


class _NoEngine:
    """DSL 4.8 looks nothing up in an engine that is false, and replaces any that is not None."""

    def __bool__(self) -> bool:
        return False


def _objection(compiler: Any, options: dict[str, Any]) -> str | None:
    passes = compiler.passmanager.PassManager
    if not _is_native(passes.parse) or not _is_native(passes.run):
        return "the DSL's pass manager is patched"
    if any(options.get(name) for name in _DIAGNOSTICS):
        return "it asks for the compiler's warnings or remarks"
    return "it dumps files" if os.environ.get("CUTE_DSL_KEEP") else None


def install(scope: Callable[[object], AbstractContextManager[Listener | None]]) -> None:
    """Run each `cute.compile` within `scope(function)`. Raises UncacheableError for an untested DSL."""
    import cutlass

    version = getattr(cutlass, "__version__", "unknown")
    if version not in DSL_VERSIONS:
        raise UncacheableError(f"DSL {version} is untested; {', '.join(DSL_VERSIONS)} are supported")
    if cutlass.CUDA_VERSION.major not in CUDA_MAJORS:
        raise UncacheableError(f"the DSL's build for CUDA {cutlass.CUDA_VERSION.major} is untested")

    from cutlass._mlir._mlir_libs._cutlass_ir import _aot_support
    from cutlass.base_dsl import ast_preprocessor
    from cutlass.base_dsl.compiler import CompileCallable, Compiler

    compile_function, compile_module, make_engine = CompileCallable._compile, Compiler.compile, Compiler.jit
    export = _unhooked_export()

    @as_dsl_frame
    def _compile(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        with scope(args[0] if args else kwargs.get("func")) as listener:
            token = _listener.set(listener)
            try:
                return compile_function(self, *args, **kwargs)
            finally:
                _listener.reset(token)

    @as_dsl_frame
    def compile(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if listener := _listener.get():
            if reason := _objection(self, kwargs):
                listener.step_aside(reason)
            else:
                parse = functools.partial(_Passes, listener, self.passmanager.PassManager)
                self = copy.copy(self)  # other threads share the original
                self.passmanager = types.SimpleNamespace(PassManager=types.SimpleNamespace(parse=parse))
        return compile_module(self, *args, **kwargs)

    @as_dsl_frame
    def export_module_to_bytes(module: Module, *args: Any, **kwargs: Any) -> bytes:
        listener = _listener.get()
        if listener and not args and kwargs == _EXPORT and _is_native(export):
            return listener.host_object(module, build=True) or export(module, **kwargs)
        return export(module, *args, **kwargs)

    @as_dsl_frame
    def jit(self: Any, module: Module, *args: Any, **kwargs: Any) -> Any:
        # Only on a hit: the first engine is what reports a missing symbol.
        listener = _listener.get()
        if listener and self._post_compile_hook and listener.host_object(module, build=False):
            return _NoEngine()
        return make_engine(self, module, *args, **kwargs)

    _compile.__code__ = _compile.__code__.replace(co_stacksize=_FRAME_SLOTS)
    CompileCallable._compile = functools.update_wrapper(_compile, compile_function)
    Compiler.compile = functools.update_wrapper(compile, compile_module)
    _aot_support.export_module_to_bytes = functools.update_wrapper(export_module_to_bytes, export)
    if ast_preprocessor.ast is ast and ast_preprocessor.inspect is inspect:
        ast_preprocessor.ast, ast_preprocessor.inspect = syntax.quick_ast(), syntax.QuickInspect()
    if version == "4.8.0":
        Compiler.jit = functools.update_wrapper(jit, make_engine)


def canonical(module: Module, locations: bool) -> bytes:
    """The bytecode of a copy, which is the same however the module was made. Text is much slower."""
    twin = module.operation.clone(ip=False)
    try:
        return stripped_bytes(twin, locations)
    finally:
        twin.erase()


def canonical_trace(module: Module, locations: bool) -> bytes:
    result = canonical(module, locations)
    if re.search(rb"#nvvm\.target<[^\0]*\blink\b", result):  # bytecode holds this attribute as text
        raise UncacheableError("its target attribute links files")
    return result


def needs_own_cpu(module: Module) -> bool:
    """Whether the base CPU may lack an instruction. Its stand-ins for 16-bit floats would not link."""
    host_code = module.operation.get_asm(binary=True, print_generic_op_form=True, assume_verified=True)
    special = rb'\s*(?:%\w+ = )?"llvm\.(?!mlir\.global|getelementptr|alloca)[^\n]*[ (<]b?f16\b'
    return bool(
        b'"llvm.inline_asm"' in host_code
        or b'"llvm.call_intrinsic"' in host_code
        or any(re.match(special, line) for line in host_code.splitlines() if b"f16" in line)
    )


def bytecode(module: Module) -> bytes:
    module.operation.write_bytecode(stream := io.BytesIO())
    return stream.getvalue()


def parse(data: bytes, beside: Module | None = None) -> Module:
    """A module in the context of another, or in a new one. Raises ValueError."""
    from cutlass._mlir import ir

    if beside is None:
        context = ir.Context()
        context.enable_multithreading(False)
    else:
        context = beside.context
    try:
        return ir.Module.parse(data, context)
    except ir.MLIRError as error:
        raise ValueError(str(error)) from None


def run_passes(module: Module, pipeline: str) -> None:
    from cutlass._mlir.passmanager import PassManager

    passes = PassManager.parse(pipeline, module.context)
    passes.enable_verifier(False)
    passes.run(module.operation)


def stripped_bytes(module: Module, locations: bool) -> bytes:
    """Bytecode that holds paths only if the code does. The module loses the others."""
    if not locations:
        run_passes(module, "builtin.module(strip-debuginfo)")
    return bytecode(module)


def _body(module: Module) -> Any:
    return module.operation.regions[0].blocks[0]


def replace(module: Module, data: bytes) -> None:
    """Turn a module into a stored one in place, as the passes would. Raises ValueError, and then has not."""
    stored, body = parse(data, module), _body(module)
    for operation in list(body):
        operation.operation.erase()
    for operation in list(_body(stored)):
        body.append(operation)
    ours, theirs = module.operation.attributes, stored.operation.attributes
    for name in [ours[index].name for index in range(len(ours))]:
        del ours[name]
    for index in range(len(theirs)):
        ours[theirs[index].name] = theirs[index].attr


def _binary_globals(module: Module) -> Iterator[tuple[str, Any]]:
    for operation in _body(module):
        attributes = operation.operation.attributes
        if operation.operation.name == "llvm.mlir.global" and "value" in attributes:
            name = attributes["sym_name"].value
            if name.endswith("_binary"):
                yield name, attributes


def binaries(module: Module) -> Binaries:
    return {name: (each["global_type"], each["value"]) for name, each in _binary_globals(module)}


def _swap_binaries(module: Module, old: Binaries, new: Binaries) -> None:
    for name, attributes in _binary_globals(module):
        if (attributes["global_type"], attributes["value"]) == old.get(name):
            attributes["global_type"], attributes["value"] = new[name]


def _blanks(module: Module, known: Binaries) -> Binaries:
    from cutlass._mlir import ir

    with module.context:
        return dict.fromkeys(known, (ir.Attribute.parse("!llvm.array<0 x i8>"), ir.StringAttr.get("")))


@contextmanager
def without(module: Module, known: Binaries) -> Iterator[None]:
    """Take a lowering's binaries out of a module for a while. One that has since been changed stays."""
    blanks = _blanks(module, known)
    _swap_binaries(module, known, blanks)
    try:
        yield
    finally:
        _swap_binaries(module, blanks, known)


def put_back(module: Module, known: Binaries) -> None:
    """Complete a module that was saved `without` these binaries."""
    _swap_binaries(module, _blanks(module, known), known)


def portable_object(module: Module) -> bytes:
    """The host object, for the base CPU of this machine's kind: the DSL would use every instruction here."""
    from cutlass._mlir import ir

    twin = parse(bytecode(module), module)
    with twin.context:
        cpu = ir.StringAttr.get("x86-64" if os.uname().machine == "x86_64" else "generic")
        features = ir.Attribute.parse("#llvm.target_features<[]>")
        for operation in _body(twin):
            if operation.operation.name == "llvm.func":
                operation.attributes["target_cpu"], operation.attributes["target_features"] = cpu, features
        return _unhooked_export()(twin, **_EXPORT)
