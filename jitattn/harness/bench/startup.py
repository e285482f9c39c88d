"""How long a new process waits for Sol-Attn: for its first result, and at each new length after it.

A cold cache is an empty folder; the warm one is what that process left. Beside them, the same launchers go
through `cute.compile` for each exact shape. With no DSL, only the configured cache is timed, as the warm one.
"""

import importlib.util
import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from jitattn.core import arch
from jitattn.core.errors import JitAttnError
from jitattn.harness import child
from jitattn.harness.bench.reports import Result

LENGTHS = [4096, 5000, 6500]  # short, so that the wait is not the kernels' own time
PEER = "cute.compile for each shape"
_TIMEOUT = 900


def _process(lengths: list[int], per_shape: bool, **variables: str) -> dict[str, Any]:
    """What `startup_child` reports, and the seconds from the start to the `first` result."""
    job = {"kernels_of": arch.device_arch(0), "lengths": lengths, "compiles_each": per_shape}
    variables = {"JITATTN_ON_MISS": "compile", **variables}
    started = time.monotonic()  # one clock for all processes
    *records, last = child.events(f"{__name__}_child:main", job, variables=variables, timeout=_TIMEOUT)
    if last["ending"] != "returned":
        raise JitAttnError(
            f"a timed process {last['ending']}: {last['detail']}\n{last['log'].strip()[-2000:]}"
        )
    (record,) = records
    return {**record, "first": record["ends"][0] - started}


def _waits(record: dict[str, Any]) -> dict[str, float]:
    return {
        "process start to first result": 1e6 * record["first"],
        "first call, after imports": 1e6 * record["calls"][0],
        "each new length": 1e6 * statistics.mean(record["calls"][1:]),
    }


def run(quick: bool) -> Iterator[Result]:
    lengths, records, peer = LENGTHS[:2] if quick else LENGTHS, {}, None
    if importlib.util.find_spec("nvidia_cutlass_dsl"):
        with tempfile.TemporaryDirectory(prefix="jitattn-") as cache:
            alone = {"JITATTN_CACHE_DIR": cache, "JITATTN_CACHE_LAYERS": "", "JITATTN_REMOTE": ""}
            records["cold"] = _process(lengths, False, **alone)
            records["warm"] = _process(lengths, False, **{**alone, "JITATTN_ON_MISS": "error"})
        peer = _process(lengths, True)
        for ours, theirs in zip(records["warm"]["norms"], peer["norms"], strict=True):
            if not math.isclose(ours, theirs, rel_tol=1e-3):
                raise JitAttnError(f"{PEER} gives a result of norm {theirs}, where jitattn's has {ours}")
    else:
        records["warm"] = _process(lengths, False, JITATTN_ON_MISS="error")

    for wait in _waits(records["warm"]):
        for state, record in records.items():
            peers = {PEER: _waits(peer)[wait]} if peer else {}
            first, *_, last = record["compiles"]
            figures = {"compiles": last - first if "new" in wait else first}
            yield Result("startup", f"{wait}, {state} cache", _waits(record)[wait], peers, figures)
