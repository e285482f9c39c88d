"""Runs FlashAttention-4's sm100 kernels, which are right on Blackwell, through the emulator against float64.

    python tests/emulator/prove.py FOLDER [CASE]...

FOLDER keeps what is built. With no GPU this only builds, so that a Hopper host need not.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

os.environ.update(CUTE_DSL_ARCH="sm_100a", FLASH_ATTENTION_ARCH="sm_100", FLASH_ATTENTION_NUM_SMS="4")
os.environ.setdefault("JITATTN_EMULATOR_LOG", "1")

import torch
import tvm_ffi
from cutlass import cute, utils
from torch._subclasses import FakeTensorMode

from jitattn.compiler.link import link
from jitattn.core import toolchain
from jitattn.emulator.image import link_arguments
from jitattn.runtime.loader import open_cudart

HAS_GPU = torch.cuda.is_available()
_compile = cute.compile


def emulated(library, *arguments, options="--enable-tvm-ffi", **keywords):
    """`cute.compile` for the emulator. It builds only what is missing beside `library`."""
    exported, ptx = library.with_suffix(".o"), library.with_suffix(".ptx")
    with tempfile.TemporaryDirectory() as scratch:
        if not library.exists() and not ptx.exists():
            compiled = _compile(*arguments, **keywords, options=f"{options} --keep-ptx --dump-dir {scratch}")
            compiled.export_to_c(
                str(exported), function_name="kernel", export_only_tvm_ffi_symbols=True, host_cpu="x86-64"
            )
            ptx.write_text(next(Path(scratch).glob("*.ptx")).read_text())
        if not library.exists():
            copy = Path(scratch, "kernel.o")
            copy.write_bytes(exported.read_bytes())
            library.write_bytes(link(copy, link_arguments(ptx.read_text(), "sm_90a", copy.parent)))
    if not HAS_GPU:
        return lambda *_: None
    open_cudart()
    return tvm_ffi.load_module(str(library)).kernel


def on_gpu(x):
    return x.cuda() if HAS_GPU else torch.empty_like(x, device="cuda")


def attention(queries, keys, heads, width, dtype=torch.bfloat16, causal=False, mla=None, top=0):
    """The result, and what gives the truth. Late keys are larger, so that maxima rise."""
    from flash_attn.cute.interface import _flash_attn_fwd

    os.environ["FLASH_ATTENTION_MLA_1CTA"] = str(int(mla == "one block"))
    growth = torch.linspace(0.5, 1.5 if dtype.itemsize == 1 else 4, keys)[:, None, None]
    shapes = [(queries, heads, width), (keys, 1, width), (keys, 1, 512 if mla else width)]
    q, k, v, qv = (torch.randn(2, *shape) for shape in (*shapes, (queries, heads, 512)))
    q, k, v, qv = (x.to(dtype) for x in (q, k * growth, v * growth if mla else v, qv))
    chosen = torch.rand(2, queries, keys).argsort()[..., :top].int() if top else None
    scale = (width + 512 * bool(mla)) ** -0.5

    def truth():
        scores = torch.einsum("bqhd,bkgd->bqhk", q.double(), k.double())
        if mla:
            scores += torch.einsum("bqhd,bkgd->bqhk", qv.double(), v.double())
        seen = torch.ones(queries, keys).tril(keys - queries if causal else keys).expand(2, -1, -1)
        if top:
            seen = torch.zeros_like(seen).scatter(2, chosen.long(), 1)
        weights = (scale * scores + seen.log()[:, :, None]).softmax(-1)
        return torch.einsum("bqhk,bkgd->bqhd", weights, v.double())

    q_, k_, v_, qv_, chosen_ = (x if x is None else on_gpu(x) for x in (q, k, v, qv if mla else None, chosen))
    options = {"softmax_scale": scale, "causal": causal, "gather_kv_indices": chosen_}
    return _flash_attn_fwd(q_, k_, v_, qv_, **options)[0], truth


# What gives a result and its truth, and the error that a row may have, as a part of its norm.
CASES = {
    "forward": (functools.partial(attention, 300, 700, 1, 128, causal=True), 0.01),
    "forward-64": (functools.partial(attention, 300, 500, 1, 64, torch.float16), 0.002),
    "forward-fp8": (functools.partial(attention, 300, 500, 1, 128, torch.float8_e4m3fn, causal=True), 0.08),
    "forward-pair": (functools.partial(attention, 1100, 700, 1, 128), 0.01),
    "mla-pair": (functools.partial(attention, 2, 600, 128, 64, mla="pair"), 0.01),
    "mla-pair-sparse": (functools.partial(attention, 2, 900, 128, 64, mla="pair", top=512), 0.01),
    "mla-64": (functools.partial(attention, 1, 600, 64, 64, mla="one block"), 0.01),
}


def prove(library, case, allowed):
    """Whether the case is right in both modes."""
    cute.compile = functools.partial(emulated, library)
    # A few SMs, so that a persistent block takes several tiles.
    utils.HardwareInfo = mock.Mock(**{"return_value.get_device_multiprocessor_count.return_value": 4})
    errors = []
    for mode in toolchain.TESTED_MODES:
        os.environ[toolchain.EMULATOR_MODE] = mode
        torch.manual_seed(0)
        with contextlib.nullcontext() if HAS_GPU else FakeTensorMode():
            result, truth = case()
        if not HAS_GPU:
            return True
        expected = truth()
        errors.append(((result.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item())
        print(f"{library.stem}, mode {mode}: the worst row is off by {errors[-1]:.2g}", flush=True)
    return all(error <= allowed for error in errors)


def main(cases, folder, *names):
    """Each case has a process of its own, since a fault takes the CUDA context."""
    Path(folder).mkdir(exist_ok=True)
    if len(names) == 1:
        return not prove(Path(folder, f"{names[0]}.so").absolute(), *cases[names[0]])
    command = [sys.executable, sys.argv[0], folder]
    failed = [name for name in names or cases if subprocess.run([*command, name]).returncode]
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(CASES, *sys.argv[1:]))
