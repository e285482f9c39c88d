"""Turns at building an entry, across processes and hosts.

Locks only save work: publishing is atomic and reads are verified, so two builders at once harm nothing.
Hence a lock that cannot be made is done without, and a frozen holder is passed over.

The kernel frees a dead holder's lock. A live holder rewrites a heartbeat file, and waiters time its
silence on their own clocks, so that clock skew between hosts is of no account. Those who give up on a
holder move on to the next lock in a numbered series, where again only one of them builds.
"""

from __future__ import annotations

import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import filelock

from jitattn.cache_tools.entry import digest_of
from jitattn.cache_tools.store import LOCKS, Store

log = logging.getLogger("jitattn.cache")

POLL_SECONDS = 0.025  # far below a compile, and cheap for a file server with hundreds of waiters
BEATS_PER_DEADLINE = 20  # a busy holder may miss most of them


def lock_on(path: str) -> filelock.BaseFileLock:
    """An `flock` on a file that stays, as in every release, so that all of them take turns in one cache.

    Where a mount cannot lock it raises OSError. A marker file in its place would outlive a killed holder.
    """
    return filelock.FileLock(path, blocking=False, fallback_to_soft=False, preserve_lock_file=True)


@contextmanager
def turn(store: Store, name: str, ready: Callable[[], bool], frozen_after: float) -> Iterator[None]:
    """Enter when it is this thread's turn to build `name`, or as soon as `ready()` says there is no need."""
    with ExitStack() as stack:
        with suppress(OSError):  # read-only, full, or no flock on this mount
            stem = os.path.join(store.folder(LOCKS), digest_of(name))
            for attempt in itertools.count():
                lock, beat = lock_on(f"{stem}.{attempt}.lock"), f"{stem}.{attempt}.holder"
                settled = _wait(lock, beat, ready, frozen_after)
                if lock.is_locked:
                    stack.enter_context(_holding(lock, beat, frozen_after / BEATS_PER_DEADLINE))
                if settled:
                    break
        yield


def _wait(lock: filelock.BaseFileLock, beat: str, ready: Callable[[], bool], frozen_after: float) -> bool:
    """True with the lock held or the entry ready; False if the holder has gone silent."""
    heard, heard_at, announced = "", time.monotonic(), False
    while True:
        with suppress(filelock.Timeout):
            lock.acquire()
        if lock.is_locked or ready():
            return True
        with suppress(OSError), open(beat, errors="replace") as stream:
            text = stream.read(300)
            if text and text != heard:
                heard, heard_at = text, time.monotonic()
        holder = heard.partition("\n")[0] or "an unknown process"
        if heard and not announced:
            announced = True
            log.info("waiting for %s, which holds %s", holder, lock.lock_file)
        if time.monotonic() - heard_at > frozen_after:
            message = "%s holds %s but has been silent for %g s; going on without it"
            log.warning(message, holder, lock.lock_file, frozen_after)
            return False
        time.sleep(POLL_SECONDS)


@contextmanager
def _holding(lock: filelock.BaseFileLock, beat: str, interval: float) -> Iterator[None]:
    done = threading.Event()

    def keep_beating() -> None:
        for count in itertools.count():
            with suppress(OSError), open(beat, "w") as stream:
                stream.write(f"pid {os.getpid()} on host {os.uname().nodename}\n{count}\n")
            with suppress(OSError):
                os.utime(lock.lock_file)  # gc takes a lock file for abandoned by its age
            if done.wait(interval):
                return

    heart = threading.Thread(target=keep_beating, name="jitattn-heartbeat", daemon=True)
    try:
        heart.start()
        yield
    finally:
        done.set()
        with suppress(RuntimeError):  # it never started
            heart.join()
        with suppress(OSError):
            os.unlink(beat)
        with suppress(OSError):
            lock.release()
