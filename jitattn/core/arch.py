"""GPU architectures: their spellings, their compile targets, and which one a device has.

An architecture such as `sm120` chooses kernels and tiles. Its target, `sm_120a`, chooses the instruction
set. `sm120@sm90` pairs the first of one with the second of another, to test tiles on the card at hand.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import NamedTuple

from jitattn.core.errors import JitAttnError, brief, suggest

# The families of kernels, by their tensor-core instruction. Builders' files and tuning records spell each as
# the architecture that introduced it, so the values are fixed.
MMA_SYNC, WGMMA, TCGEN05 = "sm80", "sm90", "sm100"


class Architecture(NamedTuple):
    """The facts that choose kernels. No other code compares the names of architectures."""

    target: str
    shared_kib: int  # of one multiprocessor; each resident block takes 1 KiB of it for the driver
    families: tuple[str, ...]  # of kernels that run here, the preferred one first
    pdl: bool  # programmatic dependent launch: a kernel may start before the one ahead of it ends
    tma: bool
    fp8: bool  # it has instructions that convert e4m3
    products: str
    arm_products: str = ""  # those that come only with an Arm host
    slow_exp: bool = False  # exponentials take as long as attention's products


ARCHITECTURES = {
    "sm80": Architecture("sm_80", 164, (MMA_SYNC,), False, False, False, "a100 a800 a30"),
    "sm86": Architecture("sm_86", 100, (MMA_SYNC,), False, False, False, "a10 a10g a40 rtx3090"),
    "sm89": Architecture("sm_89", 100, (MMA_SYNC,), False, False, True, "l4 l40 l40s rtx4090 ada"),
    "sm90": Architecture(
        "sm_90a", 228, (WGMMA, MMA_SYNC), True, True, True, "h100 h200 h800 h20 hopper", "gh200"
    ),
    "sm100": Architecture(
        "sm_100a", 228, (MMA_SYNC, TCGEN05), True, True, True, "b100 b200", "gb200", slow_exp=True
    ),
    "sm103": Architecture("sm_103a", 228, (MMA_SYNC, TCGEN05), True, True, True, "b300", "gb300"),
    "sm120": Architecture("sm_120a", 100, (MMA_SYNC,), True, True, True, "rtx5090 rtx5080 rtxpro6000"),
    "sm121": Architecture("sm_121a", 100, (MMA_SYNC,), True, True, True, "", "gb10"),
}
TARGETS = {name: facts.target for name, facts in ARCHITECTURES.items()}
# They have never run on the cards that they are for, so only a tuning record lets them serve.
UNPROVEN_FAMILIES = frozenset({TCGEN05})
# For a family and a target that lacks its instructions: the target whose code jitattn.emulator rewrites.
EMULATIONS = {(TCGEN05, "sm_90a"): "sm_100a"}

_kernels_of: str | None = None
on_kernels_change: list[Callable[[], None]] = []


def _squeeze(text: str) -> str:
    return re.sub(r"[\s_-]", "", text.lower())


def _parse_one(text: str) -> str:
    if text in TARGETS:
        return text
    word = _squeeze(text)
    number = re.fullmatch(r"(?:sm|compute)?(\d+)\.?(\d)a?", word)
    for arch, facts in ARCHITECTURES.items():
        products = f"{facts.products} {facts.arm_products}".split()
        if word in products or (number and arch == f"sm{number[1]}{number[2]}"):
            return arch
    hint = f"expected one of: {', '.join(TARGETS)}" if number else suggest(word[:40], list(TARGETS))
    raise ValueError(f"unsupported architecture {brief(text)}; {hint}")


@lru_cache(maxsize=256)
def parse(text: str) -> str:
    """The canonical form, `sm90` or `sm120@sm90`, of any spelling: 90, 9.0, sm_90a, SM90, h100."""
    kernels, paired, card = text.partition("@")
    arch = _parse_one(kernels)
    return _pair(arch, _parse_one(card) if paired else arch)


def is_arm_product(text: str) -> bool:
    """Whether a spelling names a card that comes only with an Arm host: `gh200`, but not `sm90`."""
    card = text.rpartition("@")[2]
    return _squeeze(card) in ARCHITECTURES[_parse_one(card)].arm_products.split()


def _pair(arch: str, card: str) -> str:
    return arch if arch == card else f"{arch}@{card}"


@lru_cache(maxsize=256)
def split(text: str) -> tuple[str, str]:
    """The architecture that bucket rules see, and the compile target."""
    arch, _, card = parse(text).partition("@")
    return arch, TARGETS[card or arch]


def join(arch: str, target: str) -> str:
    """The inverse of `split`."""
    return parse(f"{arch}@{target}")


def is_native(family: str, target: str) -> bool:
    """Whether the cards of a target have a family's instructions."""
    return any(facts.target == target and family in facts.families for facts in ARCHITECTURES.values())


def of_capability(major: int, minor: int) -> str:
    """The architecture of a GPU with this compute capability."""
    arch = f"sm{major}{minor}"
    if arch not in TARGETS:
        raise JitAttnError(
            f"a GPU of compute capability {major}.{minor} is not supported; use one of {', '.join(TARGETS)} "
            "(CUDA_VISIBLE_DEVICES hides the others), or pass CPU tensors to get the PyTorch reference"
        )
    return arch


@cache
def _card(device_index: int) -> str:
    import torch

    return of_capability(*torch.cuda.get_device_capability(device_index))


def device_arch(device_index: int) -> str:
    """The architecture whose kernels serve this CUDA device."""
    return _kernels_of or _card(device_index)


def device_pairing(device_index: int) -> str:
    """What to build for this CUDA device, as `parse` spells it."""
    return _pair(device_arch(device_index), _card(device_index))


@cache
def card_model(device_index: int) -> str:
    """The driver's name for this CUDA device, such as `NVIDIA H100 80GB HBM3`."""
    import torch

    return torch.cuda.get_device_name(device_index)


@cache
def sm_count(device_index: int) -> int:
    """The number of streaming multiprocessors of this CUDA device."""
    import torch

    return torch.cuda.get_device_properties(device_index).multi_processor_count


@contextmanager
def use_kernels_of(arch: str | None) -> Iterator[None]:
    """Serve the whole process with `arch`'s kernels and tiles, if given, compiled for the real GPU."""
    previous = _kernels_of
    _set_kernels_of(previous if arch is None else _parse_one(arch))
    try:
        yield
    finally:
        _set_kernels_of(previous)


def _set_kernels_of(arch: str | None) -> None:
    global _kernels_of
    _kernels_of = arch
    for callback in on_kernels_change:
        callback()
