"""The Hopper image of an sm_100a kernel. NVRTC and nvJitLink make it, with no GPU and no CUDA toolkit."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from cuda.bindings import nvjitlink, nvrtc

from jitattn.core.errors import JitAttnError
from jitattn.emulator import waits
from jitattn.emulator.rewrite import cta_group, rewrite

_HERE = Path(__file__).parent


@cache
def runtime(target: str, group: int) -> str:
    """The PTX of tcgen05.cu."""
    _, program = nvrtc.nvrtcCreateProgram((_HERE / "tcgen05.cu").read_bytes(), b"tcgen05.cu", 0, [], [])
    options = [f"-arch={target.replace('sm', 'compute')}".encode(), b"-rdc=true", b"-DGROUP=%d" % group]
    (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    size, read = (
        (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        if failed
        else (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    )
    read(program, output := bytearray(size(program)[1]))
    nvrtc.nvrtcDestroyProgram(program)
    text = output.rstrip(b"\0").decode()
    if failed:
        raise JitAttnError(f"NVRTC cannot compile the emulator:\n{text}")
    # With no caller outside the module, the functions keep to each kernel's limit on registers.
    return text.replace(".visible .func", ".func")


def assemble(ptx: str, target: str) -> bytes:
    """The cubin of a kernel's rewritten PTX."""
    source = rewrite(ptx, runtime(target, cta_group(ptx))).encode()
    linker = nvjitlink.create(2, [f"-arch={target}", "-no-cache"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "emulated.ptx")
        nvjitlink.complete(linker)
        nvjitlink.get_linked_cubin(linker, cubin := bytearray(nvjitlink.get_linked_cubin_size(linker)))
    except nvjitlink.nvJitLinkError:
        nvjitlink.get_error_log(linker, log := bytearray(nvjitlink.get_error_log_size(linker)))
        raise NotImplementedError(f"the rewritten kernel does not assemble:\n{log.decode()[:2000]}") from None
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)


def link_arguments(ptx: str, target: str, folder: Path) -> list[str]:
    """For a link in `folder`, whose library is then to load the emulated image in place of its own."""
    (folder / "image.cubin").write_bytes(assemble(ptx, target))
    (folder / "waits.txt").write_text("".join(f"wait {n}: {x}\n" for n, x in waits.number(ptx)[1].items()))
    wraps = (f"-Wl,--wrap={name}" for name in ("_cudaLibraryLoadData", "cudaLaunchKernelExC"))
    return [str(_HERE / "shim.c"), *wraps]
