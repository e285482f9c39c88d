import os
import sys
import textwrap
from pathlib import Path

import pytest
import support
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from jitattn.cache_tools.store import Store
from jitattn.core import arch
from jitattn.runtime import manager

pytest_plugins = ["device_fixtures"]

OPERATOR_TESTS = {Path(__file__).parent / name for name in ("ops", "integrations")}

hypothesis_settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--every-kernel", action="store_true", help="have test_build.py compile every variant")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    config.addinivalue_line("markers", "compiler: needs the CuTe DSL")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no GPU")
    if item.get_closest_marker("compiler") and not support.HAS_DSL:
        pytest.skip("no CuTe DSL")


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    """Keep every test out of the user's own cache, unless JITATTN_CACHE_DIR names one."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share it, so that a kernel is compiled once
        folder = folder.parent
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("JITATTN_CACHE_DIR"):
            patch.setenv("JITATTN_CACHE_DIR", str(folder / "session-cache"))
        yield


@pytest.fixture(autouse=True)
def _isolated(request, tmp_path):
    """Operator tests share the caller's settings and one manager. Any other test starts from nothing."""
    if request.path.parent in OPERATOR_TESTS:
        manager.default().stand_ins = False  # or the order of the tests would decide which kernels they run
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("JITATTN_")]:
            patch.delenv(name)
        patch.setenv("JITATTN_CACHE_DIR", str(tmp_path / "cache"))
        manager.reset()
        yield
    manager.reset()


@pytest.fixture
def store(tmp_path):
    """The cache that JITATTN_CACHE_DIR names."""
    return Store(tmp_path / "cache")


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Replace the compiler with a quick stand-in. The result lists the compiles of all forks so far."""
    stand_in = support.StandIn(tmp_path / "compiles.log")
    monkeypatch.setattr("jitattn.compiler.pool.Pool.compile", lambda _, artifact: stand_in.compile(artifact))
    return stand_in


@pytest.fixture
def gpus(monkeypatch):
    """Pretend that device 0 is an sm90 and device 1 an sm120."""
    monkeypatch.setattr(arch, "_card", {0: "sm90", 1: "sm120"}.__getitem__)
    monkeypatch.setattr(arch, "card_model", {0: "Toy H100", 1: "Toy 5090"}.__getitem__)


@pytest.fixture
def write(tmp_path):
    """Write a text file under tmp_path, and return its path."""

    def write_file(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return str(path)

    return write_file


@pytest.fixture
def shapes(write):
    """A shapes file that needs six toy artifacts."""
    return write(
        "shapes.yaml", "arch: [sm90, sm120]\nkernels:\n  - op: toy\n    tokens: {min: 1, max: 500}\n"
    )


@pytest.fixture
def package(tmp_path, write, monkeypatch):
    """Write a module under a folder on sys.path, so that a test can edit a kernel's sources."""
    (tmp_path / "site").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *sys.path])

    def write_module(name, text=""):
        sys.path_importer_cache.pop(sys.path[0], None)
        return write(f"site/{name}", text)

    return write_module


@pytest.fixture
def cli(capsys):
    """Run a command in this process."""
    from jitattn.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return support.Result(stop.value.code, *capsys.readouterr())

    return run
