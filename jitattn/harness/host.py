"""The card that a command runs on, and the versions that a bug report needs."""

import os
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from typing import Any

import jitattn
from jitattn.core import arch
from jitattn.core.errors import JitAttnError, brief
from jitattn.runtime import driver


def check_kernels_of(kernels_of: str | None) -> None:
    if kernels_of is not None and "@" in arch.parse(kernels_of):
        raise ValueError(f"kernels_of must be one architecture, such as sm120, got {brief(kernels_of)}")


def first_card(command: str, kernels_of: str | None, advice: str = "") -> tuple[dict[str, Any], str]:
    """What `driver.probe` reports, and what to build for the first GPU."""
    check_kernels_of(kernels_of)
    if not (gpus := driver.probe())["capabilities"]:
        cause = f"{command} needs a CUDA GPU, and the driver shows none"
        raise JitAttnError(f"{cause}; see `jitattn doctor`{advice}")
    own = arch.of_capability(*gpus["capabilities"][0])
    return gpus, arch.parse(f"{kernels_of or own}@{own}")


def package_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def versions(cuda: int, more: dict[str, str]) -> dict[str, str]:
    """`cuda` is as `driver.probe` gives it."""
    text, query = (
        driver.cuda_text(cuda),
        ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"],
    )
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
        text = f"{answer.stdout.split()[0]} ({text})"
    python = f"{sys.version.split()[0]} on {os.uname().machine}"
    return {"driver": text, "jitattn": jitattn.__version__, **more, "python": python}
