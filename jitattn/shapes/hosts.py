"""Whether artifacts that are built on this host can serve the GPUs that were named.

An artifact holds host code too, for the CPU that built it. The pinned DSL cannot cross-compile that code:
it refuses `--host-target` together with `--enable-tvm-ffi`.
"""

import logging
import os
from collections.abc import Sequence

from jitattn.core import arch
from jitattn.core.errors import JitAttnError

log = logging.getLogger("jitattn")


def check_hosts(spellings: Sequence[str], *, must_serve: bool) -> None:
    """Warn of each GPU that comes only with an Arm host, unless this is one.

    With `must_serve`, raise for a card whose artifacts would serve nothing else that was named.
    """
    machine = os.uname().machine
    if machine == "aarch64":
        return
    others = {arch.parse(word) for word in spellings if not arch.is_arm_product(word)}
    for word in spellings:
        name = arch.parse(word)
        other_products = arch.ARCHITECTURES[name.rpartition("@")[2]].products
        if other_products and not arch.is_arm_product(word):
            continue
        message = (
            f"{word} comes only with Arm hosts, and artifacts built on {machine} do not load there: "
            "run this command on an aarch64 machine, which needs no GPU"
        )
        if must_serve and name not in others:
            advice = f", or name {name} for the other cards of that architecture" if other_products else ""
            raise JitAttnError(message + advice)
        log.warning("%s", message)
