"""A recording: a folder with one zip file for each `cute.compile`, which is enough to build its entries.

    compile.json     the version, the fields of `Trace`, and the hashes `lowered` and `wrapped`
    traced.mlirbc    the traced module
    wrapper.mlirbc   under TVM-FFI, the host's code with its wrapper; the GPU's code is left out
    library0.bc ...  what the pipeline links

A file is named after its entry and appears by a rename, so any number of processes share a folder, and
recordings merge by copying.
"""

import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from jitattn.cache_tools.entry import Inputs, digest_of, is_name, name_of
from jitattn.core.errors import brief
from jitattn.intercept.identity import Pipeline, Trace, UncacheableError

VARIABLE = "JITATTN_RECORD_COMPILES"
VERSION = 1
HEADER, TRACED, WRAPPER = "compile.json", "traced.mlirbc", "wrapper.mlirbc"
MAX_HEADER_BYTES = 64 << 10
MAX_BYTES = 256 << 20  # of one compile, unpacked; FlashAttention-4's take about 1 MiB


class Compile(NamedTuple):
    trace: Trace
    lowered: str  # the hash of the lowering's host code, which the wrapper was added to
    traced: bytes
    libraries: list[bytes]
    wrapped: str | None = None  # the hash of the host code with its wrapper
    wrapper: bytes = b""

    def entries(self) -> list[Inputs]:
        return [self.trace.lowering(), *([self.trace.host_object(self.wrapped)] if self.wrapped else [])]


def write(folder: str, compile_: Compile) -> None:
    """Add a compile, unless the folder has it whole. Raises OSError."""
    folder = os.path.expanduser(folder)
    path = os.path.join(folder, digest_of(name_of(compile_.entries()[-1])) + ".zip")
    with suppress(ValueError):
        read(path)
        return
    hashes = {"lowered": compile_.lowered, "wrapped": compile_.wrapped}
    header = json.dumps({"version": VERSION, **compile_.trace._asdict(), **hashes}, indent=1)
    members = {HEADER: header.encode(), TRACED: compile_.traced}
    members |= {WRAPPER: compile_.wrapper} if compile_.wrapped else {}
    members |= zip(Pipeline.parse(compile_.trace.pipeline).library_names(), compile_.libraries, strict=True)
    os.makedirs(folder, exist_ok=True)
    staging = f"{path}.{os.urandom(4).hex()}.part"
    try:
        with zipfile.ZipFile(staging, "x") as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)  # with no time
        os.replace(staging, path)
    finally:
        with suppress(OSError):
            os.unlink(staging)


@contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror or error}") from None
    except KeyError as error:
        raise ValueError(f"{path} is not a recorded compile: it lacks {error}") from None
    except (ValueError, UncacheableError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"{path} is not a recorded compile: {error}") from None


def _parse_header(data: bytes) -> Compile:
    header = json.loads(data)
    if not isinstance(header, dict):
        raise ValueError(f"{HEADER} is not an object")
    if header["version"] != VERSION:
        raise ValueError(f"its version is {brief(header['version'])}, and this jitattn reads {VERSION}")
    trace = Trace(*(header[field] for field in Trace._fields))
    words = [*trace[:-1], header["lowered"], header["wrapped"] or ""]
    if not isinstance(trace.libraries, list) or not all(isinstance(x, str) for x in words + trace.libraries):
        raise ValueError(f"a field of {HEADER} has the wrong type")
    compile_ = Compile(trace, header["lowered"], b"", [], header["wrapped"])
    if not all(is_name(name_of(inputs)) for inputs in compile_.entries()):
        raise ValueError(f"{brief(trace.function)} is no function's name")
    return compile_


def read(path: str, *, header_only: bool = False) -> Compile:
    """One file of a recording. Raises ValueError."""
    with _blaming(path), zipfile.ZipFile(path) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist()}
        if sizes[HEADER] > MAX_HEADER_BYTES or sum(sizes.values()) > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB, or its header of 64 KiB")

        def member(name: str) -> bytes:
            size = sizes[name]
            with archive.open(name) as stream:
                return stream.read(size + 1)

        compile_ = _parse_header(member(HEADER))
        if header_only:
            return compile_
        libraries = list(map(member, Pipeline.parse(compile_.trace.pipeline).library_names()))
        wrapper = member(WRAPPER) if compile_.wrapped else b""
        return compile_._replace(traced=member(TRACED), libraries=libraries, wrapper=wrapper)


def files(recordings: Sequence[str]) -> list[str]:
    """The files of these folders. One that has none is an error, since it would prove nothing."""
    paths = []
    for folder in recordings:
        try:
            names = sorted(name for name in os.listdir(folder) if name.endswith(".zip"))
        except OSError as error:
            raise ValueError(f"the recording {folder} cannot be read: {error.strerror}") from None
        if not names:
            raise ValueError(f"the recording {folder} is empty: make one with `jitattn run --record`")
        paths += [os.path.abspath(os.path.join(folder, name)) for name in names]
    return paths
