"""Builds the entries of a recording, in a compile worker, which has no GPU and none of the program's code."""

import os
import tempfile
from pathlib import Path

from jitattn.cache_tools.entry import sha256
from jitattn.core.errors import JitAttnError
from jitattn.intercept import dsl, identity, recording
from jitattn.intercept.identity import Pipeline, Trace


def _require_toolchain(trace: Trace) -> None:
    extra = "[cu13]" if trace.cuda.startswith("13.") else ""
    advice = f"pip install 'nvidia-cutlass-dsl{extra}=={trace.dsl}'"
    try:
        version, cuda = dsl.versions()
    except Exception as error:
        raise JitAttnError(f"the CuTe DSL cannot be imported ({error}): {advice}") from None
    if (version, cuda) != (trace.dsl, trace.cuda):
        raise JitAttnError(
            f"the recording is of DSL {trace.dsl} for CUDA {trace.cuda}, and this is DSL {version} for "
            f"CUDA {cuda}: {advice} in a new environment"
        )
    if trace.host != os.uname().machine:
        raise JitAttnError(f"the recording is of a host with an {trace.host} CPU: build it on one")


def _lower(compile_: recording.Compile) -> bytes:
    trace, pipeline = compile_.trace, Pipeline.parse(compile_.trace.pipeline)
    module = dsl.parse(compile_.traced)
    traced = sha256(dsl.canonical_trace(module, pipeline.has_locations))
    if (traced, list(map(sha256, compile_.libraries))) != (trace.ir, trace.libraries):
        raise ValueError("its contents do not match their hashes")
    with tempfile.TemporaryDirectory(prefix="jitattn-") as folder:
        paths = [os.path.join(folder, name) for name in pipeline.library_names()]
        for path, library in zip(paths, compile_.libraries, strict=True):
            Path(path).write_bytes(library)
        dsl.run_passes(module, identity.relink(trace.pipeline, paths))
    return dsl.stripped_bytes(module, pipeline.has_locations)


def _wrap(compile_: recording.Compile, lowering: bytes) -> bytes:
    locations = Pipeline.parse(compile_.trace.pipeline).has_locations
    lowered = dsl.parse(lowering)
    binaries, module = dsl.binaries(lowered), dsl.parse(compile_.wrapper, lowered)
    if sha256(dsl.canonical(module, locations)) != compile_.wrapped:
        raise ValueError("its contents do not match their hashes")
    with dsl.without(lowered, binaries):
        # The program would wrap other code than was recorded, and so ask for another object.
        if sha256(dsl.canonical(lowered, locations)) != compile_.lowered:
            raise ValueError("the cached lowering has other host code than the recorded one")
    dsl.put_back(module, binaries)
    return dsl.portable_object(module)


def build(path: str, stage: str, lowering: bytes | None = None) -> bytes:
    """The payload of one of a recorded compile's entries."""
    if stage != identity.LOWERING and lowering is None:
        raise JitAttnError("a host object cannot be built without its lowering")
    try:
        compile_ = recording.read(path)
        _require_toolchain(compile_.trace)
        return _lower(compile_) if lowering is None else _wrap(compile_, lowering)
    except JitAttnError:
        raise
    except Exception as error:
        raise JitAttnError(f"cannot build {path}: {str(error)[:4000]}") from None
