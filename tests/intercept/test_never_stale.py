"""Whatever decides the code is in the key. Each route gives 1, then 2, then 1 again from the cache."""

import pytest
import support

pytestmark = pytest.mark.compiler

STORE = "@cute.jit\ndef store(x: cute.Tensor):\n    x[0] = {}\n"
# The program's text is the same each time: only the variable VALUE and the files beside it change.
ROUTES = {
    "a global": "K = float(os.environ['VALUE'])\n" + STORE.format("K"),
    "a variable": STORE.format("float(os.environ['VALUE'])"),
    "a file": STORE.format("float(open(os.path.dirname(__file__) + '/value').read())"),
    "a module": "import helper\n" + STORE.format("helper.value()"),
    "a memoised function": (
        "import functools\nvalue = functools.cache(lambda: float(os.environ['VALUE']))\n"
        + STORE.format("value()")
    ),
    "a closure": """
        def make(k):
            @cute.jit
            def store(x: cute.Tensor):
                x[0] = k
            return store
        store = make(float(os.environ["VALUE"]))
    """,
    "an attribute": """
        class Store:
            @cute.jit
            def __call__(self, x: cute.Tensor):
                x[0] = self.k
        store = Store()
        store.k = float(os.environ["VALUE"])
    """,
    "a default": """
        @cute.jit
        def store(x: cute.Tensor, k: cutlass.Constexpr = float(os.environ["VALUE"])):
            x[0] = k
    """,
    "a patch of the DSL's library": (
        "cute.size = lambda _: float(os.environ['VALUE'])\n" + STORE.format("cute.size(x)")
    ),
}
_REWRITE = """
from cutlass._mlir import ir, passmanager
from cutlass.base_dsl.compiler import Compiler

def rewrite(module):
    def visit(op):
        if "value" in op.attributes and str(op.attributes["value"]).startswith("7.0"):
            op.attributes["value"] = ir.FloatAttr.get_f32(float(os.environ["VALUE"]))
        return ir.WalkResult.ADVANCE
    module.operation.walk(visit)

store = seven
"""
_PATCH_COMPILER = """
original = Compiler.compile
def patched(self, module, *args, **kwargs):
    {}
Compiler.compile = patched
"""
_BEFORE = _PATCH_COMPILER.format("rewrite(module); return original(self, module, *args, **kwargs)")
_AFTER = _PATCH_COMPILER.format("original(self, module, *args, **kwargs); rewrite(module); return module")
_HOOKS_FIRST = "jitattn.intercept.api.intercept_all()"
ROUTES |= {
    "a patch under the hooks, before the passes": _REWRITE + _BEFORE,
    "a patch under the hooks, after the passes": _REWRITE + _AFTER,
    "a patch over the hooks, before the passes": _REWRITE + _HOOKS_FIRST + _BEFORE,
    "a patch over the hooks, after the passes": _REWRITE + _HOOKS_FIRST + _AFTER,
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_changed_constant_is_compiled(route, shown, write):
    def run(value):
        write("value", str(value))
        write("helper.py", f"def value():\n    return {value}.0\n" + "#" * value)
        indent = " " * 8 * ROUTES[route].startswith("\n ")
        return shown(f"{ROUTES[route]}\n{indent}show(result_of(store))", VALUE=value)

    assert [run(1), run(2), run(1)] == [(1, 0, 1), (2, 0, 1), (1, 1, 0)]


def test_a_patch_of_a_native_call_is_not_cached(program, shown):
    code = f"""{_REWRITE}
original = passmanager.PassManager.run
passmanager.PassManager.run = lambda self, module: (rewrite(module), original(self, module))
show(result_of(store))"""
    first = program(code, VALUE=1)
    assert first.json["value"] == 1 and "the DSL's pass manager is patched" in first.err
    assert shown(code, VALUE=2) == (2, 0, 0)


def test_each_option_gives_the_code_of_the_dsl_alone(shown):
    options = ["", "--gpu-arch sm_80", "--ptxas-options -O0", "--generate-line-info"]
    code = f"show([code_of(compile_kernel(each)) for each in {options}])"
    plain = shown(code, PLAIN=1)[0]
    assert len(set(plain)) == len(options)
    assert [shown(code), shown(code)] == [(plain, 0, len(options)), (plain, len(options), 0)]


def test_a_moved_program_hits_unless_its_lines_are_in_the_code(shown, store):
    def code(options):
        return f"""
            @cute.kernel
            def mine(x: cute.Tensor):
                x[0] = 1.0
            @cute.jit
            def start(x: cute.Tensor, n: cutlass.Int32, stream):
                mine(x).launch(grid=[n, 1, 1], block=[1, 1, 1], stream=stream)
            show(code_of(compile_kernel("{options}", start)))"""

    assert shown(code(""), name="first_place.py")[1:] == (0, 1)
    assert shown("\n\n" + code(""), name="second_place.py")[1:] == (1, 0)
    assert not any(b"first_place" in content for _, content, _ in support.tree(store.root) if content)
    for option in ("--generate-line-info", "--enable-assertions"):
        assert shown(code(option), name="first_place.py")[1:] == (0, 1)
        assert shown(code(option), name="second_place.py")[1:] == (0, 1)


def test_two_signatures_of_one_trace_have_their_own_wrappers(program, shown, store):
    code = """
        @cute.jit
        def store(NAME: cute.Tensor):
            NAME[0] = 1.0
        compiled = compile(store, tensor(numpy.zeros(1, "float32")), options=FFI)
        try:
            compiled(numpy.zeros(1, "int32"))
        except Exception as error:
            show(str(error))"""
    for name in ("apple", "pear", "apple"):
        assert name in shown(code.replace("NAME", name))[0]
    stages = sorted(store.manifest(name)["inputs"]["stage"] for name in store.names())
    assert stages == ["host object", "host object", "lowering"]


def test_a_linked_library_counts_by_its_contents(shown, cli, tmp_path):
    code = """
        from cutlass._mlir._mlir_libs._cutlass_ir._aot_support import export_module_to_bytes
        from jitattn.intercept import dsl

        path = os.path.join(os.path.dirname(__file__), "library.bc")
        body = f"%0 = llvm.mlir.constant({os.environ['VALUE']} : i32) : i32 llvm.return %0 : i32"
        with open(path, "wb") as file:
            library = dsl.parse(f"llvm.func @value() -> i32 {{ {body} }}".encode())
            file.write(export_module_to_bytes(library, format="bc"))

        value = cute.ffi(name="value", params_types=[], return_type=cutlass.Int32, source=cute.BitCode(path))
        @cute.kernel
        def mine(x: cute.Tensor):
            x[0] = cutlass.Float32(cutlass.Int32(value()))
        @cute.jit
        def start(x: cute.Tensor, n: cutlass.Int32, stream):
            mine(x).launch(grid=[n, 1, 1], block=[1, 1, 1], stream=stream)
        show(code_of(compile_kernel("", start)))"""
    one, two = (shown(code, VALUE=value, PLAIN=1)[0] for value in (1, 2))
    assert one != two
    assert [shown(code, VALUE=1), shown(code, VALUE=2)] == [(one, 0, 1), (two, 0, 1)]
    assert shown(code, VALUE=1, JITATTN_RECORD_COMPILES=tmp_path / "recording") == (one, 1, 0)
    (tmp_path / "library.bc").unlink()
    built = cli("warmup", "--recording", tmp_path / "recording", "--cache-dir", tmp_path / "ci", "--jobs", 1)
    assert built.code == 0, built.err
    assert shown(code, VALUE=1, JITATTN_CACHE_DIR=tmp_path / "ci") == (one, 1, 0)
