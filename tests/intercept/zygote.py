"""Runs each script in a fork of one process that has imported the DSL: new processes, in a tenth of the time.

It answers a JSON line `[script, variables, folder]` with the exit code, and leaves the output in the folder.
"""

import json
import os
import runpy
import sys
import traceback

sys.modules["torch"] = None  # tvm_ffi would import it
import tvm_ffi  # noqa: E402, F401

del sys.modules["torch"]
import cutlass.cutlass_dsl.tvm_ffi_provider  # noqa: E402, F401
import filelock  # noqa: E402, F401
import numpy  # noqa: E402, F401

import jitattn.intercept.api  # noqa: E402, F401


def run(script, variables, folder):
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    os.environ.update(variables)
    sys.path.insert(0, os.path.dirname(script))
    try:
        runpy.run_path(script, run_name="__main__")
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


for line in sys.stdin:
    if not (child := os.fork()):
        code = run(*json.loads(line))
        sys.stdout.flush()
        os._exit(code)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
