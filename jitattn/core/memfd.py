"""Files that live in memory alone."""

import ctypes
import os

from jitattn.core.errors import JitAttnError

_CLOSE_ON_EXEC = 1


def create(name: str) -> int:
    """A new descriptor. It asks libc, because conda's builds of Python lack `os.memfd_create`."""
    function = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if function and (descriptor := function(name.encode(), _CLOSE_ON_EXEC)) >= 0:
        return descriptor
    cause = os.strerror(ctypes.get_errno()) if function else "the C library lacks it"
    raise JitAttnError(
        f"compiling and loading kernels need memfd_create ({cause}): "
        "use Linux with glibc 2.27 or later, in a sandbox that allows the call"
    )
