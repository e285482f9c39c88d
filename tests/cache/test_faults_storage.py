"""File systems that are stale, damaged, full, read-only, noexec or someone else's."""

import errno
import fcntl
import io
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
import support
from hypothesis import given
from hypothesis import strategies as st
from support import entry, fill_key, values, warnings_in

from jitattn import CacheMissError, CompileManager
from jitattn.cache_tools import store as files
from jitattn.cache_tools.entry import MANIFEST, PAYLOAD, DamagedError, Entry
from jitattn.cache_tools.store import DAMAGED, TEMPORARY, list_folder
from jitattn.runtime import settings


def load(value, **options):
    """What the kernel returns, through a new manager."""
    return values(CompileManager(**options).load(fill_key(value)))[0]


def inject(monkeypatch, owner, name, code, when, times=10**6):
    """Make a call fail with an errno where `when` likes its arguments. Returns the list of failed calls."""
    real, failed = getattr(owner, name), []

    def failing(*arguments, **options):
        if len(failed) < times and when(*arguments):
            failed.append(arguments)
            raise OSError(code, os.strerror(code))
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)
    return failed


def under(folder):
    def is_under(file, *_):
        file = file.fileno() if isinstance(file, Stream) else file
        return (os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else str(file)).startswith(
            folder
        )

    return is_under


class Stream(io.FileIO):
    """A file whose methods can be replaced."""


@pytest.mark.parametrize(("owner", "call"), [(os, "lstat"), (os, "fstat"), (files, "open"), (Stream, "read")])
@pytest.mark.parametrize(("times", "rebuilds"), [(2, 0), (10**6, 1)])
def test_a_stale_handle_is_retried_or_built_around(
    store, compiles, monkeypatch, owner, call, times, rebuilds
):
    load(3)
    (name,) = store.names()
    before = store.read(name).files
    with monkeypatch.context() as patch:
        patch.setattr(files, "open", Stream, raising=False)
        failed = inject(patch, owner, call, errno.ESTALE, under(os.path.dirname(store.path(name))), times)
        assert load(3) == 3
    assert failed and len(compiles.done) == 1 + rebuilds
    assert store.read(name).files == before and not list_folder(os.path.join(store.base, DAMAGED))


def test_rename_says_exists_while_lookup_says_absent(store, compiles, monkeypatch, caplog):
    failed = inject(monkeypatch, os, "rename", errno.EEXIST, under(store.base))
    assert load(3) == 3
    assert failed and list(store.names()) == [] and list_folder(store.folder(TEMPORARY)) == []
    assert "cannot write" not in caplog.text


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_mount_without_flock_still_builds_and_stores(store, compiles, monkeypatch, code):
    failed = inject(monkeypatch, fcntl, "flock", code, lambda *_: True)
    assert (load(3), load(3)) == (3, 3)
    assert failed and len(compiles.done) == 1


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "emptied": lambda path, _: path.write_bytes(b""),
    "truncated": lambda path, _: path.write_bytes(path.read_bytes()[:100]),
    "flipped": lambda path, _: flip(path),
    "deleted": lambda path, _: path.unlink(),
    "swapped": lambda path, other: shutil.copy(other, path),
    "both swapped": lambda path, other: shutil.copytree(other.parent, path.parent, dirs_exist_ok=True),
}


@pytest.mark.parametrize("file", [PAYLOAD, MANIFEST])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_detected_set_aside_and_rebuilt_once(store, compiles, caplog, damage, file):
    load(3)
    (name,) = store.names()
    load(4)
    (other,) = set(store.names()) - {name}
    DAMAGE[damage](Path(store.path(name, file)), Path(store.path(other, file)))
    caplog.clear()
    assert (load(3), load(3)) == (3, 3)
    assert compiles.done == ["sm_90a 3", "sm_90a 3", "sm_90a 4"]
    assert len(list_folder(os.path.join(store.base, DAMAGED))) == 1
    assert "is damaged" in caplog.text


def test_damage_is_the_stated_reason_under_the_error_policy(store, compiles):
    load(3)
    flip(Path(store.path(next(store.names()))))
    with pytest.raises(CacheMissError, match=r"is damaged: kernel\.so does not match its checksum"):
        load(3, on_miss="error")


@given(file=st.sampled_from([PAYLOAD, MANIFEST]), data=st.data())
def test_any_flipped_bit_is_detected(file, data):
    whole = entry(1)
    content = bytearray(whole.files[file])
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(DamagedError):
        Entry(whole.name, {**whole.files, file: bytes(content)})


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EROFS])
def test_an_unwritable_cache_hits_and_serves_new_builds_from_memory(
    store, compiles, monkeypatch, caplog, code
):
    load(3)
    os.utime(store.path(next(store.names()), MANIFEST), (0, 0))  # so that the hit tries to mark its use
    for call in ("mkdir", "rename", "utime", "open"):
        inject(monkeypatch, os, call, code, under(store.root))
    manager = CompileManager()
    assert [values(manager.load(fill_key(value))) for value in (3, 4, 5, 4)] == [[3], [4], [5], [4]]
    assert len(compiles.done) == 3
    assert sum("cannot write to the cache" in warning for warning in warnings_in(caplog)) == 1


FILL_ON_HOST = """
import sys; sys.modules["torch"] = None  # only to save time
import numpy, jitattn, toys
manager, results = jitattn.CompileManager(), []
for value in {values}:
    x = numpy.zeros(3, "int32")
    manager.load(jitattn.KernelKey("on_host", "sm90", value=value))[0](x)
    results.append(int(x[2]))
print(results, manager.stats()["compiles"])
"""


@pytest.mark.compiler
def test_real_mounts_that_are_noexec_then_full_then_read_only(tmp_path):
    (mount := tmp_path / "mount").mkdir()
    script = """set -e
    mount -t tmpfs -o noexec,size=48m tmpfs "$TMPDIR"
    "$PYTHON" -c "$FIRST" 2>/dev/null
    cat /dev/zero > "$TMPDIR/ballast" 2>/dev/null || true
    "$PYTHON" -c "$BOTH"
    mount -o remount,ro,bind "$TMPDIR"
    "$PYTHON" -c "$FIRST"
    """
    result = support.run(
        *support.namespace("--map-root-user", "--mount"),
        *("sh", "-c", script),
        TMPDIR=mount,
        JITATTN_CACHE_DIR=mount / "cache",
        PYTHON=sys.executable,
        FIRST=FILL_ON_HOST.format(values=[3]),
        BOTH=FILL_ON_HOST.format(values=[3, 4]),
    )
    assert result.out.splitlines() == ["[3] 1", "[3, 4] 1", "[3] 0"], result.err
    assert result.err.count("cannot write to the cache") == 1


@pytest.mark.compiler
def test_an_unknown_uid_with_no_home_compiles_and_serves_from_memory(tmp_path):
    unset = dict.fromkeys(["HOME", "USER", "LOGNAME", "XDG_CACHE_HOME", "JITATTN_CACHE_DIR"])
    command = [*support.namespace("--map-user=54321"), sys.executable, "-c", FILL_ON_HOST.format(values=[3])]
    (empty := tmp_path / "empty").mkdir()
    result = support.run(*command, cwd=empty, TMPDIR=empty, **unset)
    assert result.out == "[3] 1\n", result.err
    assert "set JITATTN_CACHE_DIR" in result.err
    assert list(empty.rglob("kernel.so")) == [] and not (empty / "~").exists()
    assert not (empty / "jitattn").exists(), "it would shadow an editable install, for a script in TMPDIR"


@pytest.mark.parametrize("umask", [0o002, 0o027])
def test_modes_follow_the_umask(store, compiles, umask):
    previous = os.umask(umask)
    try:
        load(3)
    finally:
        os.umask(previous)
    paths = [Path(store.root), *Path(store.root).rglob("*")]
    assert any(path.suffix == ".lock" for path in paths)
    for path in paths:
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask, path


def test_the_default_cache_is_private_and_is_shunned_if_it_is_not(tmp_path, compiles, monkeypatch):
    monkeypatch.delenv("JITATTN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load(3)
    root = tmp_path / "jitattn"
    assert stat.S_IMODE(root.stat().st_mode) == 0o700
    assert settings.open_cache().store.root == str(root)
    root.chmod(0o777)
    assert settings.open_cache().store is None


def test_entries_that_came_with_an_image_are_repaired_and_collected(cli, store, compiles, monkeypatch):
    for value in (1, 2):
        CompileManager().load(fill_key(value))
    lower, rename = {os.path.dirname(store.path(name)) for name in store.names()}, os.rename

    def as_overlayfs(source, target):
        if source in lower:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        rename(source, target)

    monkeypatch.setattr(os, "rename", as_overlayfs)
    for name in store.names():
        Path(store.path(name)).write_bytes(b"torn")
    for _ in range(2):
        assert values(CompileManager().load(fill_key(1))) == [1]
    assert len(compiles.done) == 3
    assert [path.read_bytes() for path in Path(store.base, ".damaged").rglob("kernel.so")] == [b"torn"]
    assert cli("cache", "gc", "--max-size", 1).code == 0 and not list(store.names())
