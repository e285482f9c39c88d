import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import support

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def _zygote():
    environment = support.environment(CUTE_DSL_ARCH="sm_90a", CUDA_VISIBLE_DEVICES="", PYTHONSAFEPATH=None)
    environment = {name: value for name, value in environment.items() if not name.startswith("JITATTN_")}
    command = [sys.executable, str(HERE / "zygote.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        yield process


@pytest.fixture
def program(_zygote, write, tmp_path):
    """Run code in a new process, with the names of programs.py and this test's JITATTN_* variables."""

    def run(code, *, name="program.py", **variables):
        script = write(name, "from programs import *\n" + textwrap.dedent(code))
        ours = {name: value for name, value in os.environ.items() if name.startswith("JITATTN_")}
        variables = {name: str(value) for name, value in (ours | variables).items()}
        print(json.dumps([script, variables, str(tmp_path)]), file=_zygote.stdin, flush=True)
        code = int(_zygote.stdout.readline())
        return support.Result(code, (tmp_path / "out").read_text(), (tmp_path / "err").read_text())

    return run


@pytest.fixture
def shown(program):
    """As `program`, for one that must succeed: `(value, hits, compiles)` of its `show`."""

    def run(code, **options):
        result = program(code, **options)
        assert result.code == 0, result.err
        return result.json["value"], result.json["hits"], result.json["compiles"]

    return run
