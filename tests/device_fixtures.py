"""Fixtures for the tests of operators and integrations.

A test that takes `gpu` or `device` runs on the GPU once for each architecture of `--kernels-of`, with the
default configs. If it is marked `operators(NAME, ...)`, it runs again under each of their other candidates.
On Hopper, sm100's own candidates run through the emulator, as `NAME/MODE`, unless it is marked `large`.
"""

import functools
import os
from contextlib import ExitStack, contextmanager

import pytest
import torch

from jitattn.core import arch, toolchain
from jitattn.runtime import driver, registry


def pytest_addoption(parser):
    parser.addoption(
        "--kernels-of",
        default="native,sm120,sm100,sm89,sm86,sm80",
        help="the architectures whose kernels the GPU tests run (default: %(default)s)",
    )
    parser.addoption(
        "--configs",
        default="all",
        help="the configs that they run under: all, or a list of names, where 'unforced' is the defaults",
    )


def pytest_configure(config):
    if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // workers))
    config.addinivalue_line("markers", "operators(*names): on a GPU, run under each of their configs")
    config.addinivalue_line("markers", "large: too much work for the emulator")
    if named := set(config.getoption("configs").split(",")) - {"all", "unforced"}:
        operators = map(registry.find, registry.built_in())
        known = {name for op in operators for each in arch.TARGETS for name in op.config_names(each)}
        if unknown := sorted(named - known):
            raise pytest.UsageError(f"--configs: no operator has {unknown}; there are {sorted(known)}")


@functools.cache
def _card():
    """Asked of a child process, since some tests fork. With no GPU these tests are skipped."""
    capabilities = driver.probe()["capabilities"]
    return arch.of_capability(*capabilities[0]) if capabilities else None


def _pairing(kernels_of):
    kernels = (_card() or "sm90") if kernels_of == "native" else kernels_of
    return arch.parse(f"{kernels}@{_card() or kernels}")


@functools.cache
def _names(op, kernels_of):
    """An operator's configs, and those of them that differ from the default for some key."""
    operator = registry.find(op)
    others = {x.name for key in operator.every_key(kernels_of) for x in operator.candidates(key)[1:]}
    return operator.config_names(kernels_of), others


def servings(config, ops, large=False):
    """`(architecture, forced config or None)` for each run that the options ask for, as pytest parameters."""
    wanted, result = config.getoption("configs").split(","), []
    if wanted == ["unforced"]:  # listing the configs takes seconds
        ops = ()
    for kernels_of in config.getoption("kernels_of").split(","):
        names = [_names(op, _pairing(kernels_of)) for op in ops]
        emulated = {name for op in ops for name in registry.find(op).emulated_names(_pairing(kernels_of))}
        if wanted == ["all"]:
            forced = [None, *sorted({name for _, others in names for name in others})]
        else:
            known = {name for every, _ in names for name in every}
            forced = [None] * ("unforced" in wanted) + [name for name in wanted if name in known]
        modes = () if large else toolchain.TESTED_MODES
        for name in [y for x in forced for y in ([f"{x}/{m}" for m in modes] if x in emulated else [x])]:
            label = f"{kernels_of}-{name}" if name else kernels_of
            result.append(pytest.param((kernels_of, name), id=label, marks=pytest.mark.gpu))
    return result


def _operators(node):
    marker = node.get_closest_marker("operators")
    return marker.args if marker else ()


def pytest_generate_tests(metafunc):
    own = {
        mark.args[0]
        for mark in metafunc.definition.iter_markers("parametrize")
        if isinstance(mark.args[0], str)
    }
    for fixture, on_cpu in (("gpu", []), ("device", [pytest.param(None, id="cpu")])):
        if fixture in metafunc.fixturenames and fixture not in own:
            large = metafunc.definition.get_closest_marker("large")
            on_gpu = servings(metafunc.config, _operators(metafunc.definition), large)
            metafunc.parametrize(fixture, on_cpu + on_gpu, indirect=True)


@contextmanager
def serving(kernels_of, config, ops):
    """Serve the process with an architecture's kernels, and with a config where an operator has it."""
    config, _, mode = (config or "").partition("/")
    with ExitStack() as stack:
        if mode:
            stack.enter_context(pytest.MonkeyPatch.context()).setenv(toolchain.EMULATOR_MODE, mode)
        if kernels_of != "native":
            stack.enter_context(arch.use_kernels_of(kernels_of))
        for op in ops if config else ():
            if config in _names(op, arch.device_arch(0))[0]:
                stack.enter_context(registry.find(op).force(config))
        yield


@pytest.fixture
def gpu(request):
    """The CUDA device, under each architecture's kernels and each config."""
    with serving(*request.param, _operators(request.node)):
        yield "cuda"


@pytest.fixture
def device(request):
    """As `gpu`, and also the CPU, which the PyTorch reference serves."""
    if request.param is None:
        yield "cpu"
    else:
        with serving(*request.param, _operators(request.node)):
            yield "cuda"


@pytest.fixture
def poisoned():
    """Call a function with every new tensor filled with NaN, or the largest integer."""

    def call(function, *args, **kwargs):
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            return function(*args, **kwargs)
        finally:
            torch.use_deterministic_algorithms(False)

    return call


@pytest.fixture
def among_nans():
    """Copy a tensor into the middle of a larger one of NaN, leaving every dimension but the last strided."""

    def place(x):
        margins = [1] * (x.dim() - 1) + [16]
        room = x.new_full([n + 2 * margin for n, margin in zip(x.shape, margins, strict=True)], torch.nan)
        inner = room[tuple(slice(margin, -margin) for margin in margins)]
        return inner.copy_(x)

    return place


@pytest.fixture
def captured():
    """Capture a call in a CUDA graph, which fails if it synchronises or leaves the current stream."""

    def capture(function):
        function()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = function()
        return graph, result

    return capture
