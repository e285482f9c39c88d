"""What the link adds to the DSL's host code."""

import inspect

import pytest
import support

from jitattn.cache_tools.entry import sha256
from jitattn.compiler import link as linking
from jitattn.compiler import worker
from jitattn.core import toolchain

HOST_CODE = """
void cuda_dialect_assert_success(int);
int _cudaLaunchKernelEx(void *, void *, void *);
int launch(int status) {
    static long config[16];
    cuda_dialect_assert_success(status);
    return _cudaLaunchKernelEx(config, 0, 0);
}
"""


@pytest.mark.compiler
def test_an_error_before_a_launch_fails_that_launch_and_not_the_process(tmp_path, write):
    """The DSL asserts that a tensor map was encoded. The second launch fails too, but for its own reason."""
    assert support.run("cc", "-c", "-fPIC", write("host.c", HOST_CODE), "-o", tmp_path / "host.o").code == 0
    linking.link(tmp_path / "host.o")
    first, second = support.python(
        "import ctypes, os; from jitattn.runtime import loader; loader.open_cudart(); "
        f"launch = ctypes.PyDLL({str(tmp_path / 'kernel.so')!r}, os.RTLD_LAZY).launch; "
        "print(launch(201), launch(0))"
    ).split()
    assert first == "201" != second


def test_a_change_to_the_export_or_the_link_comes_with_a_new_recipe():
    """If this fails, raise RECIPE unless the older artifacts are as good as the new. Then copy the hash."""
    steps = map(inspect.getsource, (worker._export, linking.run_linker, linking.link))
    text = "".join([*linking._GUARDED, linking._GUARDS, linking._RAISE, *steps])
    assert (toolchain.RECIPE, sha256(text.encode())[:12]) == (2, "7698feee2b3a")
