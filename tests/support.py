"""Helpers that the tests share."""

import functools
import importlib.util
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import pytest
import toys

from jitattn import KernelKey
from jitattn.cache_tools.entry import Entry
from jitattn.runtime import registry

ROOT = Path(__file__).parent.parent
HAS_DSL = importlib.util.find_spec("nvidia_cutlass_dsl") is not None
FORK = multiprocessing.get_context("fork")


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def entry(number, size=1000):
    """An entry whose payload is no library."""
    inputs = {"builder": "tests:build", "params": {"number": number}}
    return Entry.seal(inputs, {"op": "test", "arch": "sm90"}, f"{number:8}".encode() * (size // 8))


def fill_key(value, arch="sm90"):
    return KernelKey(toys.FILL.name, arch, value=value)


@functools.cache
def every_choice(op, arch):
    """The distinct lists of candidates of an operator's keys, and all their variants. It takes seconds."""
    operator, lists, variants = registry.find(op), set(), set()
    for key in operator.every_key(arch):
        lists.add(configs := tuple(operator.candidates(key)))
        variants.update(x for config in configs for x in operator.variants(key, config))
    return lists, variants


def values(functions):
    """What stand-in kernels return."""
    return [function() for function in functions]


@functools.cache
def _template():
    source = """
    struct any { int type, padding; long value; };
    static volatile const long value = 0x1122334455667788;
    int __tvm_ffi_kernel(void *self, struct any *arguments, int count, struct any *result) {
        *result = (struct any){1, 0, value};
        return 0;
    }"""
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/library"]
        subprocess.run(command, input=source, text=True, check=True)
        return Path(folder, "library").read_bytes()


class StandIn:
    """A compiler of real TVM-FFI libraries, whose function returns the variant's `value`."""

    def __init__(self, log):
        self.log, self.before = log, lambda artifact: None
        log.touch()
        _template()

    def compile(self, artifact):
        with open(self.log, "a") as log:
            log.write(f"{artifact.target} {artifact.variant.params['value']}\n")
        self.before(artifact)
        return self.library(artifact.variant.params["value"]), 0.25

    @staticmethod
    def library(value):
        return _template().replace(*(n.to_bytes(8, "little") for n in (0x1122334455667788, value)))

    @property
    def done(self):
        return sorted(self.log.read_text().splitlines())


class Child:
    """A function running in a forked process."""

    def __init__(self, function, *arguments):
        self._results, sender = FORK.Pipe(duplex=False)

        def run():
            try:
                sender.send((function(*arguments), None))
            except BaseException:
                sender.send((None, traceback.format_exc()))

        self.process = FORK.Process(target=run, daemon=True)
        self.process.start()
        sender.close()

    def result(self, timeout=60):
        """What the function returned. Raises EOFError if the process was killed."""
        try:
            assert self._results.poll(timeout), "the child hangs"
            value, failure = self._results.recv()
        finally:
            self.kill()
        assert failure is None, failure
        return value

    def kill(self):
        self.process.kill()
        self.process.join()


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return value


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def environment(**variables):
    """This process's environment, with the toy operators importable. None unsets a variable."""
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    merged = {**os.environ, "PYTHONPATH": path, **variables}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(*command, cwd=None, **variables):
    arguments = [str(word) for word in command]
    done = subprocess.run(arguments, env=environment(**variables), cwd=cwd, capture_output=True, text=True)
    return Result(done.returncode, done.stdout, done.stderr)


def python(code, *, prefix=(), **variables):
    """The last line that a new interpreter prints."""
    result = run(*prefix, sys.executable, "-c", code, **variables)
    assert result.code == 0, result.err
    return result.out.strip().rpartition("\n")[2]


def namespace(*options):
    """A command prefix that runs in a private user namespace, where the host allows one."""
    prefix = ["unshare", *options]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this host does not allow user namespaces")
    return prefix


def tree(folder):
    """Every path under a folder, with its content and time of change."""
    paths = sorted(Path(folder).rglob("*"))
    return [(path, path.is_file() and path.read_bytes(), path.stat().st_mtime_ns) for path in paths]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def key_pair(folder, name):
    """Write a new private key and its public one, and return their paths."""
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key, private, public = Ed25519PrivateKey.generate(), folder / f"{name}.pem", folder / f"{name}.pub"
    private.write_bytes(
        key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())
    )
    public.write_bytes(
        key.public_key().public_bytes(forms.Encoding.PEM, forms.PublicFormat.SubjectPublicKeyInfo)
    )
    return private, public
