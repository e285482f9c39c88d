"""The DSL's private hooks are where dsl.py expects them, and what comes back is the DSL's own result."""

import pytest

pytestmark = pytest.mark.compiler


def test_a_hit_runs_no_pass_and_compiles_no_host_code(shown):
    # If a hook moves, the DSL makes one of these native calls itself.
    code = """
        from cutlass._mlir import execution_engine
        from jitattn.intercept import dsl

        calls = []
        def spy(owner, name, label):
            original = getattr(owner, name)
            setattr(owner, name, lambda *a, **k: (calls.append(label), original(*a, **k))[1])
        spy(execution_engine, "ExecutionEngine", "engine")
        spy(dsl, "portable_object", "object")
        spy(jitattn.intercept.serve.Compile, "_report_miss", "lowering")
        spy(dsl, "replace", "stored lowering")
        engine = type(compile_kernel().engine).__name__
        show([[call for call in calls if call != "engine"], "engine" in calls, engine])"""
    (calls, _, engine), *counts = shown(code)
    assert (calls, engine, counts) == (["lowering", "object"], "BinaryExecutionEngine", [0, 1])
    assert shown(code) == ([["stored lowering"], False, "BinaryExecutionEngine"], 1, 0)


def test_the_preprocessor_makes_the_same_trees_with_the_stand_ins(shown):
    code = """
        import ast
        from cutlass.base_dsl import ast_preprocessor
        from jitattn.intercept import syntax

        used = set()
        def spy(name, original):
            def twin(*args):
                return used.add(name) or original(*args)
            twin.__name__ = name
            return twin
        for name in ("increment_lineno", "fix_missing_locations", "walk", "_by_indentation"):
            setattr(syntax, name, spy(name, getattr(syntax, name)))
        syntax.NodeVisitor.generic_visit = spy("visit", syntax.NodeVisitor.generic_visit)

        class Loops:
            @cute.jit
            def __call__(self, x: cute.Tensor):
                scale = lambda v: -v
                total, table = cutlass.Float32(0), {i: [i, *"ab"] for i in range(2) if i}
                for i in cutlass.range(3, unroll=1):
                    if 0 < i < 2 and not x[0] > 1:
                        total += scale(1.0) if i else 2.0
                    elif cutlass.const_expr(len(table)):
                        x[0] = max(total, 3.0)
                while total < 5:
                    total = total + 1
                assert table, f"{table!r}"
                x[0] = total

        trees, transform = [], ast_preprocessor.DSLPreprocessor.transform
        def keep(*args):
            trees.append(ast.dump(tree := transform(*args), include_attributes=True))
            return tree
        ast_preprocessor.DSLPreprocessor.transform = keep
        show([result_of(Loops()), trees, len(used) - len(syntax._parsed)])"""
    plain, cached = shown(code, PLAIN=1)[0], shown(code)[0]
    assert plain[0] == 5 and len(plain[1]) == 1
    assert (plain[2], cached) == (0, [*plain[:2], 5])


def test_the_garbage_collector_runs_seldom_in_a_trace_and_keeps_its_settings(shown):
    code = """
        import gc
        seen = []
        @cute.jit
        def store(x: cute.Tensor, change: cutlass.Constexpr):
            seen.append(gc.get_threshold()[0])
            change()
        for first, change in ((700, int), (0, int), (700, lambda: gc.set_threshold(5)), (700, lambda: 1 / 0)):
            gc.set_threshold(first, 7)
            try:
                result_of(store, change)
            except Exception:
                pass
            seen.append(gc.get_threshold()[:2])
        show(seen)"""
    assert shown(code)[0] == [100_000, [700, 7], 0, [0, 7], 100_000, [5, 7], 100_000, [700, 7]]


def test_calls_at_any_depth_of_a_trace_map_no_memory(shown):
    code = """
        import resource
        def descend(depth):
            for _ in range(1000):
                (lambda: None)()
            return depth and descend(depth - 1)
        faults = []
        @cute.jit
        def store(x: cute.Tensor):
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
            descend(500)
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        result_of(store)
        show(faults[1] - faults[0])"""
    assert shown(code)[0] < 500


def test_a_target_that_links_files_is_not_cached(shown):
    code = """
        from jitattn.intercept import dsl
        seen = []
        for link in ("", ', link = ["library.bc"]'):
            module = dsl.parse(f'gpu.module @link [#nvvm.target<chip = "sm_90a"{link}>] {{}}'.encode())
            try:
                seen.append(bool(dsl.canonical_trace(module, False)))
            except dsl.UncacheableError as error:
                seen.append(str(error))
        show(seen)"""
    assert shown(code)[0] == [True, "its target attribute links files"]


def test_the_wrapper_holds_no_gpu_code(shown):
    code = """
        from jitattn.intercept import dsl
        module = compile_kernel().ir_module
        whole, binaries = str(module), dsl.binaries(module)
        with dsl.without(module, binaries):
            bare = str(module)
        show(["ELF" in whole, "ELF" in bare, str(module) == whole])"""
    assert shown(code)[0] == [True, False, True]


def test_the_result_behaves_as_the_dsl_s_own(shown):
    code = """
        @cute.jit
        def add(x: cute.Tensor, a: cutlass.Float32, *, b: cutlass.Float32 = 10.0):
            x[0] = a + b

        array, seen = numpy.zeros(1, "float32"), []
        x, one = tensor(array), cutlass.Float32(1)
        ffi, classic = compile[cute.EnableTVMFFI](add, x, one), compile(add, x, one, b=one)
        for call in (lambda: ffi(array, 1), lambda: ffi(a=2, x=array, b=3), lambda: classic(x, one, b=one)):
            call()
            seen.append(float(array[0]))
        for wrong in (lambda: ffi(array), lambda: ffi(numpy.zeros(2, "float32"), 1)):
            try:
                wrong()
            except Exception as error:
                seen.append(repr(error))
        path = os.path.dirname(__file__) + "/exported.o"
        kernel = compile_kernel()
        kernel.export_to_c(path, function_name="exported")
        seen += [type(each).__name__ for each in (ffi, classic)] + [list(kernel.kernel_info)]
        show([*seen, hashlib.sha256(open(path, "rb").read()).hexdigest()])"""
    plain = shown(code, PLAIN=1)[0]
    assert plain[:3] == [11, 5, 2] and len(plain) == 9
    assert [shown(code)[0], shown(code)] == [plain, (plain, 3, 0)]


def test_errors_are_the_dsl_s_own_and_are_not_stored(shown, store):
    code = """
        from cutlass._mlir.dialects import llvm

        @cute.kernel
        def bad(x: cute.Tensor):
            llvm.inline_asm(None, [], "no.such.instruction;", "", has_side_effects=True)
        @cute.jit
        def assembles_badly(x: cute.Tensor, n: cutlass.Int32, stream):
            bad(x).launch(grid=[1, 1, 1], block=[1, 1, 1], stream=stream)
        @cute.jit
        def traces_badly(x: cute.Tensor):
            x[0] = nothing

        seen = []
        for attempt in (
            lambda: compile_kernel("", assembles_badly),
            lambda: result_of(traces_badly),
            lambda: compile(seven),
            lambda: compile(len),
            lambda: compile(None),
        ):
            try:
                attempt()
            except Exception as error:
                seen.append([type(error).__name__, str(error)])
        show(seen)"""
    plain = shown(code, PLAIN=1)[0]
    assert len(plain) == 5 and "program.py" in plain[2][1]
    assert shown(code) == (plain, 0, 0)
    assert not list(store.names())


def test_host_code_with_16_bit_floats_is_compiled_for_this_cpu(shown, store):
    code = """
        @cute.jit
        def halve(x: cute.Tensor):
            x[0] = cutlass.Float32(cutlass.Float16(x[0] + 1.0) * cutlass.Float16(0.5))
        show(result_of(halve))"""
    assert [shown(code), shown(code)] == [(0.5, 0, 1), (0.5, 1, 0)]
    assert [store.manifest(name)["inputs"]["stage"] for name in store.names()] == ["lowering"]


def test_jitattn_compile_leaves_other_compiles_alone(shown):
    code = """
        x = tensor(numpy.zeros(1, "float32"))
        compile(seven, x)
        cute.compile(seven, x)
        show("compile" in jitattn.__all__)"""
    assert shown(code) == (False, 0, 1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--keep-ptx --dump-dir {folder}", "it dumps files"),
        ("--ptxas-options '--warn-on-spills'", "the ptxas option '--warn-on-spills' is untested"),
        ("warnings{{nvvm}}", "it asks for the compiler's warnings or remarks"),
    ],
)
def test_an_untested_option_is_left_to_the_dsl(options, reason, program, store, tmp_path):
    call = f"compile_kernel({options.format(folder=tmp_path)!r})"
    result = program(f"show([bool({call}.ir_module) for _ in range(2)])", JITATTN_ON_MISS="error")
    assert result.json["value"] == [True, True], result.err
    lines = [line for line in result.err.splitlines() if "jitattn" in line]
    assert lines == [f"jitattn does not cache programs.launch: {reason}"]
    assert not list(store.names())
    assert bool(list(tmp_path.glob("*.ptx"))) == ("--keep-ptx" in options)


def test_an_untested_dsl_is_left_alone(program, store):
    result = program("cutlass.__version__ = '5.0.0'\nshow([result_of(seven), result_of(seven)])")
    assert result.json["value"] == [7, 7]
    assert result.err.startswith("jitattn does not cache cute.compile: DSL 5.0.0 is untested;")
    assert len(result.err.splitlines()) == 1 and not list(store.names())
