"""A builder that misbehaves on request. Each run leaves its pid in the folder that TROUBLE_DIR names."""

import os
import resource
import signal
import time
from pathlib import Path


def build(how):
    folder = Path(os.environ["TROUBLE_DIR"])
    first = not any(folder.glob(f"{how}.*"))
    (folder / f"{how}.{os.getpid()}").touch()
    if how == "oom_once" and first:
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "abort":
        os.write(2, b"LLVM ERROR: out of registers\n")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    if how == "hang":
        time.sleep(60)

    from toys import fill

    return fill.build("seven" if how == "type_error" else 7)
