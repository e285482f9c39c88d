"""Trials of everything that serving and compiling need from a host, each with what to change."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jitattn.cache_tools.entry import DamagedError, Entry, is_evidence
from jitattn.cache_tools.store import Store
from jitattn.cache_tools.tiers import FORBIDS, Cache
from jitattn.cli import install_advice
from jitattn.cli.tuning_status import describe_card
from jitattn.compiler import link
from jitattn.core import arch, children, memfd, toolchain
from jitattn.core.errors import JitAttnError, counted
from jitattn.runtime import driver, loader, settings

LOW_SPACE = 64 << 20
_PROBE = {"builder": "jitattn.cli.doctor:probe"}
_TRY_LOCK = "import fcntl, sys; fcntl.flock(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"

Trial = Callable[[], str]


def _rename(store: Store) -> str:
    entry, scratch = Entry.seal(_PROBE, {}, b"probe"), None
    try:
        scratch = Store(store.scratch())
        if not scratch.publish(entry) or scratch.publish(entry) or not scratch.read(entry.name):
            raise OSError("renaming a folder is not atomic here")
    except OSError as error:
        advice = (
            "point JITATTN_CACHE_DIR at a writable folder, and list a read-only one in JITATTN_CACHE_LAYERS"
        )
        raise JitAttnError(f"cannot publish to {store.root} ({error}): {advice}") from None
    finally:
        if scratch:
            shutil.rmtree(scratch.root, ignore_errors=True)
    return f"{store.root} takes atomic writes"


def _lock(store: Store) -> str:
    from jitattn.cache_tools.locks import lock_on  # so that a missing filelock is a row like any other

    path = None
    try:
        with lock_on(path := store.scratch()):
            rival = subprocess.run([sys.executable, "-c", _TRY_LOCK, path], capture_output=True, timeout=30)
        if b"BlockingIOError" not in rival.stderr:
            raise OSError("a held lock did not keep a second process out")
    except (OSError, subprocess.TimeoutExpired) as error:
        advice = "ranks may each compile the same kernel; on NFS mount without nolock, on Lustre with flock"
        raise JitAttnError(f"no file locks ({error}): {advice}") from None
    finally:
        if path:
            store.discard(path)
    return "a held lock keeps a second process out"


def _space(store: Store) -> str:
    existing = next(path for path in (Path(store.root), *Path(store.root).parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if free < LOW_SPACE:
        raise JitAttnError(f"only {free >> 20} MiB are free: run `jitattn cache gc --max-size`, or make room")
    return f"{free / 2**30:.1f} GiB free; the cache is capped at {settings.max_size() / 2**30:.1f} GiB"


def _layer(cache: Cache, store: Store) -> str:
    """A layer must hold something that a call on this host could load."""
    advice = "check the mount and JITATTN_CACHE_LAYERS"
    if problem := store.problem():
        raise JitAttnError(f"{problem}; {advice}")
    names, notes = list(store.names(strict=True)), list[str]()
    alone = Cache(cache.store) if store is cache.store else Cache(None, [store], trusted=cache.trusted)
    kernels = [name for name in names if not is_evidence(name)]
    if not kernels and store is not cache.store and any(alone.find(name, notes) for name in names):
        return f"{store.root} has {counted(len(names), 'tuning record')}"
    for found in filter(None, (alone.find(name, notes) for name in kernels)):
        if (host := found.entry.manifest["inputs"].get("host")) == os.uname().machine:
            return f"{store.root} has {counted(len(names), 'entry')}"
        notes.append(f"it was built on {host}, and this host is {os.uname().machine}")
    raise JitAttnError(f"{store.root} has no entry that loads here: {notes[0] if notes else advice}")


def _only_tier(cache: Cache) -> str:
    if cache.store:
        with suppress(JitAttnError):
            return _layer(cache, cache.store)
    raise JitAttnError(
        "JITATTN_ON_MISS is `error` and the cache has nothing to load, so every call would raise: "
        "run `jitattn warmup`, or set JITATTN_CACHE_LAYERS or JITATTN_REMOTE"
    )


def _traffic_log(path: str) -> str:
    path = os.path.abspath(os.path.expanduser(path))
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else os.path.dirname(path), os.W_OK):
        raise JitAttnError(f"{path} cannot be written, so no call is recorded: change JITATTN_RECORD")
    return f"calls are recorded in {path}"


def _remote(cache: Cache) -> str:
    assert cache.remote
    try:
        cache.remote.read(Entry.seal(_PROBE, {}, b"").name)
        if cache.remote.is_absent():
            raise JitAttnError(
                f"{cache.remote} holds no cache: check JITATTN_REMOTE, or run `jitattn cache push`"
            )
    except (DamagedError, OSError) as error:
        raise JitAttnError(f"{cache.remote}: {error}; check JITATTN_REMOTE and its credentials") from None
    return f"{cache.remote} {FORBIDS if cache.remote.forbids else 'answers'}"


def _linker() -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text("int probe;\n")
        link.run_linker(["probe.c", "-o", "probe.so"], Path(folder))
    return f"{' '.join(link.find_linker())} links a shared library"


def _dsl() -> str:
    link.find_runtime()
    if problem := children.ask("jitattn.compiler.worker", "dsl_problem"):
        raise JitAttnError(problem)
    return f"CuTe DSL {toolchain.dsl_version()} for CUDA {toolchain.CUDA_MAJOR}"


def _installed(*modules: str) -> str:
    if absent := [module for module in modules if not importlib.util.find_spec(module)]:
        raise JitAttnError("; ".join(map(install_advice, absent)))
    return ", ".join(modules)


def _packages() -> str:
    _installed("torch", "tvm_ffi")
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "apache-tvm-ffi"))


def _driver(gpus: dict[str, Any]) -> str:
    version, capabilities = gpus["cuda"], gpus["capabilities"]
    if not version or not capabilities:
        raise JitAttnError("no GPU is visible: this host can build kernels (name an `arch`) but not run them")
    cuda = driver.cuda_text(version)
    if version // 1000 < toolchain.CUDA_MAJOR:
        raise JitAttnError(f"the driver supports only {cuda}: install driver 580 or later")
    return f"{cuda}; GPUs: {', '.join(arch.of_capability(*capability) for capability in capabilities)}"


def _memory_load() -> str:
    descriptor = memfd.create("jitattn-probe")
    try:
        os.stat(f"/proc/self/fd/{descriptor}")
    except OSError:
        raise JitAttnError("kernels are loaded through /proc/self/fd: mount /proc") from None
    finally:
        os.close(descriptor)
    return loader.open_cudart()


def _trials(cache: Cache) -> Iterator[tuple[str, Trial, bool]]:
    """Each trial's name, and whether this host, as it is set up, fails without it."""
    gpus = driver.probe()
    serves, compiles = bool(gpus["capabilities"]), settings.on_miss() != "error"
    yield "rename", lambda: _rename(settings.writable_store(cache)), compiles
    if store := cache.store:
        yield "lock", lambda: _lock(store), False
        yield "space", lambda: _space(store), False
    for layer in cache.stores[bool(store) :]:
        yield "layer", partial(_layer, cache, layer), True
    if cache.remote:
        yield "remote", lambda: _remote(cache), True
    elif not compiles and len(cache.stores) == bool(store):
        yield "entries", lambda: _only_tier(cache), True
    if path := settings.variable("JITATTN_RECORD"):
        yield "record", partial(_traffic_log, path), False
    yield "libraries", lambda: _installed("filelock", "platformdirs", "yaml"), True
    yield "linker", _linker, compiles
    yield "dsl", _dsl, compiles
    yield "packages", _packages, serves
    yield "driver", lambda: _driver(gpus), serves
    yield "libcudart", _memory_load, serves
    for card in dict.fromkeys(gpus.get("models", ())):
        yield "tuning", partial(describe_card, cache, card), False


def examine(cache: Cache) -> list[dict[str, str]]:
    """A row for each trial, with a `status` of ok, warning or failed."""
    rows = []
    for name, trial, required in _trials(cache):
        try:
            status, detail = "ok", trial()
        except (JitAttnError, OSError, ValueError, ImportError) as error:
            status, detail = "failed" if required else "warning", str(error)
        rows.append({"check": name, "status": status, "detail": detail})
    return rows
