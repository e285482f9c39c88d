"""Processes that race, die, freeze and fork while an entry is being built."""

import fcntl
import itertools
import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import pytest
import support
from support import FORK, Child, entry, fill_key, values, wait_until

from jitattn import CompileManager
from jitattn.cache_tools import gc, locks, soak
from jitattn.cache_tools.entry import digest_of
from jitattn.cache_tools.store import LOCKS, TEMPORARY, Store, list_folder
from jitattn.cache_tools.tiers import Cache

ENTRY = entry(1)


def obtain(store, build=lambda: None, **options):
    """The tier that served ENTRY, with `build` run in the middle of building it."""

    def build_entry(_notes):
        build()
        return ENTRY

    found = Cache(store, **options).obtain(ENTRY.name, build_entry)
    assert found.entry.payload == ENTRY.payload
    return found.tier


def holder(store, finish=None, **options):
    """A process that is in the middle of building ENTRY, and stays there until `finish` returns."""
    started = FORK.Event()
    child = Child(lambda: obtain(store, lambda: (started.set(), (finish or signal.pause)()), **options))
    assert started.wait(30)
    return child


def test_sixteen_ranks_compile_each_artifact_once(compiles):
    import tvm_ffi  # noqa: F401 - once, and not in every rank

    compiles.before = lambda _: time.sleep(0.3)
    start = FORK.Barrier(16)

    def rank(number):
        start.wait()
        manager = CompileManager()
        order = [1 + (number + step) % 3 for step in range(3)]
        return {value: values(manager.load(fill_key(value))) for value in order}

    ranks = [Child(rank, number) for number in range(16)]
    assert [rank.result() for rank in ranks] == [{1: [1], 2: [2], 3: [3]}] * 16
    assert compiles.done == ["sm_90a 1", "sm_90a 2", "sm_90a 3"]


def test_different_artifacts_build_side_by_side(store):
    both_building = FORK.Barrier(2)

    def build(number):
        return (
            Cache(store).obtain(entry(number).name, lambda _: (both_building.wait(20), entry(number))[1]).tier
        )

    assert [child.result() for child in [Child(build, 1), Child(build, 2)]] == ["built", "built"]


def test_a_builder_killed_at_any_step_leaves_all_or_nothing(tmp_path):
    def die_at(step, store):
        calls = itertools.count()

        def trace(frame, event, _):
            if event == "line" and next(calls) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace if frame.f_globals["__name__"].endswith(("tools.store", "tools.locks")) else None

        sys.settrace(trace)
        return obtain(store)

    outcomes = []
    for step in itertools.count():
        store = Store(tmp_path / str(step))
        try:
            Child(die_at, step, store).result()
            break
        except EOFError:
            stored = store.read(ENTRY.name)
            assert stored is None or stored.files == ENTRY.files
            outcomes.append(obtain(store, frozen_after=10_000))
    assert len(outcomes) > 30 and set(outcomes) == {"built", "cache"}


def test_a_waiter_takes_over_from_a_killed_holder(store):
    first = holder(store)
    waiter = Child(lambda: obtain(store, frozen_after=10_000))
    time.sleep(0.2)
    assert waiter.process.is_alive()
    first.kill()
    assert waiter.result() == "built"


def test_a_slow_holder_is_awaited_past_the_deadline(store):
    slow = holder(store, lambda: time.sleep(2.5), frozen_after=1)
    assert obtain(store, frozen_after=1) == "cache"
    assert slow.result() == "built"


def test_a_frozen_holder_is_named_passed_over_and_harmless_when_it_wakes(request, store, tmp_path, caplog):
    frozen = holder(store, lambda: wait_until((tmp_path / "go").exists))
    wait_until(lambda: any(path.stat().st_size for path in (tmp_path / "cache").rglob("*.holder")))
    request.addfinalizer(frozen.kill)  # left stopped, it would ignore SIGTERM and hang pytest's exit
    os.kill(frozen.process.pid, signal.SIGSTOP)

    def waiter():
        return obtain(store, lambda: time.sleep(0.3), frozen_after=1), support.warnings_in(caplog)

    results = sorted(child.result() for child in [Child(waiter) for _ in range(3)])
    assert [tier for tier, _ in results] == ["built", "cache", "cache"]
    assert f"pid {frozen.process.pid} on host {os.uname().nodename}" in results[0][1][0]
    assert "silent for 1 s" in results[0][1][0]

    (tmp_path / "go").touch()
    os.kill(frozen.process.pid, signal.SIGCONT)
    assert frozen.result() == "built"
    assert store.read(ENTRY.name).files == ENTRY.files
    assert list_folder(store.folder(TEMPORARY)) == []


def test_a_waiter_says_whom_it_awaits(store, caplog):
    caplog.set_level(logging.INFO, "jitattn")
    slow = holder(store, lambda: time.sleep(1))
    obtain(store)
    assert f"waiting for pid {slow.process.pid}" in caplog.text
    slow.result()


def test_a_child_forked_during_a_compile_does_not_hold_the_lock(store):
    orphan = FORK.Value("i", 0, lock=False)

    def fork_and_hang():
        if pid := os.fork():
            orphan.value = pid
        signal.pause()

    parent = holder(store, fork_and_hang)
    try:
        wait_until(lambda: orphan.value)
        parent.kill()
        assert Child(lambda: obtain(store, frozen_after=10_000)).result(20) == "built"
        assert support.is_running(orphan.value)
    finally:
        os.kill(orphan.value, signal.SIGKILL)


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_forked_child_can_use_its_parents_manager(compiles, when):
    manager, parent, release = CompileManager(), os.getpid(), threading.Event()
    manager.load(fill_key(1))
    compiles.before = lambda _: os.getpid() != parent or release.wait(30)
    compiling = threading.Thread(target=manager.load, args=[fill_key(2)])
    if when == "during":
        compiling.start()
        wait_until(lambda: "sm_90a 2" in compiles.done)
    with manager._mutex:  # as another thread might hold it at the moment of the fork
        started = Child(lambda: [values(manager.load(fill_key(value))) for value in (1, 3, 2)])
    wait_until(lambda: "sm_90a 3" in compiles.done)
    release.set()
    assert started.result() == [[1], [3], [2]]
    assert compiles.done == ["sm_90a 1", "sm_90a 2", "sm_90a 3"]


def test_gc_breaks_nothing_in_use_and_sweeps_only_abandoned_temporaries(store, compiles):
    (function,) = CompileManager().load(fill_key(5))
    abandoned, in_progress = store.scratch(), store.scratch()
    os.mkdir(abandoned)
    os.mkdir(in_progress)
    os.utime(abandoned, (0, 0))
    assert len(gc.collect(store, max_size=0).removed) == 1
    assert function() == 5
    assert (os.path.exists(abandoned), os.path.exists(in_progress)) == (False, True)


def test_a_short_soak_returns_nothing_wrong(cli, store):
    result = cli("cache", "soak", "--operations", 2000, "--json")
    assert result.code == 0, result.out
    assert result.json["operations"] >= 2000
    assert all(result.json[what] > 0 for what in ("hits", "misses", "publishes", "collections", "kills"))
    assert list_folder(store.folder(TEMPORARY)) == []


def test_the_soak_catches_a_store_that_publishes_in_place(store, monkeypatch):
    def publish_in_place(self, entry):
        folder = self.folder(entry.name)
        for file, data in entry.files.items():
            time.sleep(0.01)
            with open(os.path.join(folder, file), "wb") as stream:
                stream.write(data)

    monkeypatch.setattr(Store, "publish", publish_in_place)
    assert soak.run(store, processes=8, operations=500, seed=0)["wrong"] > 0


def test_releases_that_call_flock_themselves_take_turns_with_this_one(store):
    def is_free(path):
        with open(path, "r+") as stream, suppress(BlockingIOError):
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    path = os.path.join(store.folder(LOCKS), f"{digest_of(ENTRY.name)}.0.lock")
    with open(path, "w") as earlier:
        with locks.turn(store, ENTRY.name, lambda: False, 10_000):
            assert not is_free(path)
        assert is_free(path) and os.path.samestat(os.stat(path), os.fstat(earlier.fileno()))
        fcntl.flock(earlier, fcntl.LOCK_EX)
        looks = iter([False, False, True])
        with locks.turn(store, ENTRY.name, lambda: next(looks), 10_000):
            assert next(looks, "it waited") == "it waited"
