"""The traffic log, JITATTN_RECORD: the keys of calls, as JSON lines in a file that many processes share.

Each line is one append, so writers do not mix. Each writer first reads what the others added, so ranks and
restarts repeat little. Once the file is DETAIL_BYTES long, only keys that need other variants are added:
the log stays small and still covers all the traffic.
"""

import json
import logging
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress

from jitattn.core.keys import KernelKey, Variant

log = logging.getLogger("jitattn")

VERSION = 1
DETAIL_BYTES = 1 << 20
MAX_BYTES = 4 << 20


class TrafficLog:
    """Never raises, and takes no lock: a race at worst writes a line twice, or a blank one."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))
        self._lines: set[bytes] = set()
        self._buckets: set[int] = set()
        self._offset = 0
        self._stopped = False

    def add(self, key: KernelKey, variants: Sequence[Variant]) -> None:
        bucket = zlib.crc32(repr((key.op, key.arch, key.target, [v.token for v in variants])).encode())
        if self._stopped or (self._offset >= DETAIL_BYTES and bucket in self._buckets):
            return
        call = {"version": VERSION, "op": key.op, "arch": key.pairing, "fields": key.fields, "bucket": bucket}
        line = json.dumps(call).encode() + b"\n"
        if line in self._lines:
            return
        try:
            self._append(line, bucket)
        except OSError as error:
            self._stopped = True
            log.warning("no longer logging calls to %s: %s", self._path, error)

    def _append(self, line: bytes, bucket: int) -> None:
        with open(self._path, "a+b", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if size >= MAX_BYTES:
                raise OSError(f"it has reached its limit of {MAX_BYTES >> 20} MiB")
            offset = self._offset
            if size < offset:  # rotated
                offset, self._lines, self._buckets = 0, set(), set()
            added = os.pread(file.fileno(), size - offset, offset)
            self._offset = offset + added.rfind(b"\n") + 1
            for known in added.splitlines(keepends=True):
                self._lines.add(known)
                with suppress(ValueError):
                    self._buckets.add(int(known.rpartition(b'"bucket": ')[2].removesuffix(b"}\n")))
            if line not in self._lines and (size < DETAIL_BYTES or bucket not in self._buckets):
                # By a writer that ran out of disk, or one whose append is only half visible yet.
                torn = added and not added.endswith(b"\n")
                file.write(b"\n" + line if torn else line)
                self._lines.add(line)
