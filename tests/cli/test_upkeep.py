"""`cache ls`, `verify`, `gc` and `doctor`."""

import errno
import fcntl
import os
import time
from pathlib import Path

import pytest
import support
from support import entry, fill_key

from jitattn import CompileManager
from jitattn.cache_tools import gc
from jitattn.cache_tools.entry import MANIFEST
from jitattn.cache_tools.store import DAMAGED, LOCKS
from jitattn.runtime import driver, settings

DAY = 86400


def age(store, name, days):
    os.utime(store.path(name, MANIFEST), (time.time() - days * DAY,) * 2)


@pytest.fixture
def aged(store):
    """Names of entries of about 100 KB, last used 1, 2, 3 and 4 days ago."""
    for days in (1, 2, 3, 4):
        store.publish(entry(days, 100_000))
        age(store, entry(days).name, days)
    return [entry(days).name for days in (1, 2, 3, 4)]


def test_ls_shows_each_entry_and_its_state(cli, store, compiles):
    CompileManager().load(fill_key(3))
    (name,) = store.names()
    os.utime(store.path(name, MANIFEST), (DAY, DAY))
    for number in (1, 2):
        store.publish(entry(number))
    Path(store.path(entry(2).name, MANIFEST)).write_text("{")
    _, damaged, current, stale, hint, total = cli("cache", "ls").out.splitlines()
    assert current.split()[:3] == ["fill", "sm90", name[-64:-52]]
    assert current.split()[4:] == ["KiB", "1970-01-02", "00:00", "current", "toys.fill:build(value=3)"]
    assert "damaged" in damaged and "stale" in stale and total.startswith("3 entries")
    assert hint == "1 stale for lack of an installed builder: pass --module for your own"


def test_verify_names_damage_and_changes_nothing(cli, store, aged):
    assert cli("cache", "verify") == (0, "4 ok, 0 failed\n", "")
    Path(store.path(aged[0])).write_bytes(b"")
    before = support.tree(store.root)
    result = cli("cache", "verify", "--json")
    assert (result.code, result.json["ok"]) == (1, 3) and aged[0] in result.json["problems"][0]
    assert support.tree(store.root) == before


@pytest.mark.parametrize(
    ("options", "kept"),
    [([], 4), (["--max-size", "250KB"], 2), (["--max-age", "36h"], 1), (["--max-size", "0"], 0)],
)
def test_gc_removes_the_least_recently_used(cli, store, aged, options, kept):
    before = support.tree(store.root)
    dry = cli("cache", "gc", *options, "--dry-run", "--json")
    assert support.tree(store.root) == before
    assert cli("cache", "gc", *options, "--json").json == dry.json
    assert set(store.names()) == set(aged[:kept])


def test_gc_spares_what_a_shapes_file_needs(cli, store, aged, compiles, shapes):
    cli("warmup", "--shapes", shapes)
    assert cli("cache", "gc", "--max-size", "0", "--keep", shapes, "--json").json["removed"] == 4
    assert cli("check", "--shapes", shapes).code == 0


def test_a_hit_counts_as_a_use(store, compiles):
    for value in (1, 2):
        CompileManager().load(fill_key(value))
    for name in store.names():
        age(store, name, 10)
    CompileManager().load(fill_key(1))
    (kept,) = gc.collect(store, max_age=DAY).kept
    assert store.manifest(kept.name)["inputs"]["params"] == {"value": 1}


def test_leftovers_go_when_their_time_comes(store, aged):
    os.utime(os.path.dirname(store.path(aged[0])), (0, 0))
    store.set_aside(aged[0])
    Path(store.folder(LOCKS), "old.0.lock").touch()
    Path(store.folder("tests.build"), ".gone-1").mkdir()
    swept = [gc.collect(store, now=time.time() + days * DAY).leftovers for days in (0, 1, 8, 9)]
    assert swept == [1, 1, 1, 0] and os.listdir(store.folder(DAMAGED)) == []


@pytest.mark.parametrize("by", ["a lazy compile", "warmup"])
def test_the_size_cap_holds_by_itself_and_spares_what_was_just_built(
    cli, store, aged, compiles, shapes, monkeypatch, by
):
    monkeypatch.setenv("JITATTN_CACHE_MAX_SIZE", "1KB")
    if by == "warmup":
        cli("warmup", "--shapes", shapes)
    else:
        CompileManager().load(fill_key(1))
    assert set(store.names()).isdisjoint(aged)
    assert len(list(store.names())) == len(compiles.done)


@pytest.mark.parametrize(
    "options", [["--max-age", "30"], ["--max-size", "-1"], ["--max-size", "1,5GB"], ["--keep", "absent.yaml"]]
)
def test_a_bad_gc_option_removes_nothing(cli, store, aged, options):
    result = cli("cache", "gc", "--max-size", "0", *options)
    assert result.code == 2 and options[1] in result.err and len(list(store.names())) == 4


def test_a_mistyped_folder_is_not_an_empty_cache(cli, tmp_path):
    assert cli("cache", "verify", "--cache-dir", tmp_path / "typo").code == 2


def test_sizes_and_ages_take_their_usual_units():
    assert [settings.parse_size("", text) for text in ("7", "1.5 kB", "2MiB", "1g")] == [
        7,
        1500,
        2 << 20,
        1 << 30,
    ]
    assert [settings.parse_age("", text) for text in ("90m", "2D", "1w")] == [5400, 2 * DAY, 7 * DAY]


def doctor(cli, *options):
    result = cli("doctor", "--json", *options)
    return result.code, {row["check"]: f"{row['status']}: {row['detail']}" for row in result.json["checks"]}


@pytest.mark.compiler
def test_doctor_passes_a_sound_host_and_leaves_no_file(cli, store):
    code, checks = doctor(cli)
    assert code == 0
    assert all(
        checks[name].startswith("ok") for name in ("rename", "lock", "space", "linker", "dsl", "libcudart")
    )
    assert not [path for path in Path(store.root).rglob("*") if path.is_file()]


def test_doctor_says_what_to_change(cli, shapes, tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(driver, "probe", lambda: {"cuda": 12080, "capabilities": [[9, 0]]})
    monkeypatch.setattr("jitattn.core.toolchain.CUDA_MAJOR", 99)
    monkeypatch.setattr("jitattn.cli.doctor.LOW_SPACE", 2**62)
    monkeypatch.setenv("CC", "false")
    monkeypatch.setenv("JITATTN_CACHE_LAYERS", str(tmp_path / "unmounted"))
    code, checks = doctor(cli)
    assert code == 1
    assert checks["lock"].startswith("warning") and "mount without nolock" in checks["lock"]
    assert "jitattn cache gc" in checks["space"] and "check the mount" in checks["layer"]
    assert checks["linker"].startswith("failed") and "pip install 'nvidia-cutlass-dsl" in checks["dsl"]
    assert checks["driver"] == "failed: the driver supports only CUDA 12.8: install driver 580 or later"
    assert doctor(cli, "--cache-dir", f"{shapes}/cache")[1]["rename"].startswith("failed: cannot publish")
