"""The formats of sparse decode's caches, under FlashMLA's names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str
    head_dim: int
    token_bytes: int
    alignment: int = 16  # of a page


FORMATS = {
    each.name: each
    for each in (
        Format("V32", 576, 656),
        Format("V4", 512, 584, alignment=8),
        Format("V41", 512, 528),
        Format("V41_FP4", 512, 288),  # only as the extra cache beside V41
        Format("V32_NO_ROPE", 512, 528),
        Format("NVFP4", 576, 352),
    )
}
DEFAULTS = {576: "V32", 512: "V4"}  # by head dimension


def of_size(token_bytes: int) -> str | None:
    """The format that FlashMLA takes a cache for, unless it is told."""
    return next((name for name, each in FORMATS.items() if each.token_bytes == token_bytes), None)
