"""Where a token goes, by a slot mapping of int32 or int64 values with any stride."""

from cutlass import Boolean, Int32, Int64

from ..common import memory, ptx
from ..common.hardware import WORD_BYTES
from ..common.typing import GlobalAddress


def fetch(mapping: GlobalAddress, step: Int64, wide: Int32, token: Int32, inside: Boolean) -> list[Int32]:
    """The low and high words of the token's slot. A token that is not `inside` gets a negative one."""
    at = mapping + Int64(token) * step
    return memory.load(at, when=inside, otherwise=-1) + memory.load(
        at + WORD_BYTES, when=inside & (wide != 0)
    )


def locate(slot: list[Int32], pages: Int32, page_size: Int32) -> tuple[Int32, Int32, Boolean]:
    """The slot's page, its offset there, and whether a cache of at most 2**31 slots has it."""
    low, high = slot
    page, offset = ptx.divide(low, page_size)
    return page, offset, (high == 0) & (low >= 0) & (page < pages)
