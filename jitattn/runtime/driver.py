"""What the NVIDIA driver reports. A child process asks, so the caller needs no torch and may still fork."""

import ctypes
import subprocess
from typing import Any

from jitattn.core import arch, children
from jitattn.core.errors import JitAttnError

_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_TIMEOUT = 60


def _ask() -> dict[str, Any]:
    cuda = ctypes.CDLL("libcuda.so.1")

    def number(function: Any, *arguments: int) -> int:
        result = ctypes.c_int()
        return 0 if function(ctypes.byref(result), *arguments) else result.value

    def model(device: int) -> str:
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        return name.value.decode(errors="replace")

    count = 0 if cuda.cuInit(0) else number(cuda.cuDeviceGetCount)
    devices = [number(cuda.cuDeviceGet, index) for index in range(count)]
    return {
        "cuda": number(cuda.cuDriverGetVersion) or None,
        "capabilities": [
            [number(cuda.cuDeviceGetAttribute, attribute, device) for attribute in _CAPABILITY_ATTRIBUTES]
            for device in devices
        ],
        "models": list(map(model, devices)),
    }


def probe() -> dict[str, Any]:
    """`cuda`, the driver's version as in 13000, or None; the visible GPUs' `capabilities` and `models`."""
    try:
        return children.ask(__name__, "_ask", _TIMEOUT)
    except (subprocess.SubprocessError, JitAttnError):  # as where there is no driver
        return {"cuda": None, "capabilities": []}


def cuda_text(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def visible_archs() -> list[str]:
    return sorted({arch.of_capability(*capability) for capability in probe()["capabilities"]})
