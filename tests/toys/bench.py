"""In the place of the process that measures for `bench`. It imports neither torch nor matplotlib."""

import os
import signal


def measure(emit, names, kernels_of, quick, cases, seed):
    print('{"gpu": "a library prints this"}', flush=True)
    emit(gpu="Toy GPU", kernels="sm90", torch="2")
    emit(op="combine", case="a", microseconds=10, peers={"Peer": 20}, figures={})
    if "fail" in cases:
        emit(failure="combine b: out of luck")
        os.kill(os.getpid(), signal.SIGKILL)
