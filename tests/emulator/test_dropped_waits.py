"""The waits whose absence is the hardest to see. drop_waits.py tries all the others."""

import os
import re
import sys
from pathlib import Path

import pytest
import support

from jitattn.runtime import driver

CALLERS_SETTINGS = {name: value for name, value in os.environ.items() if name.startswith("JITATTN_")}
# A config, a pattern of its waits' lines, and how many match.
WAITS = {
    "a late rescale, and the issuer's messages": (
        "sol_attn:tcgen05-4blocks",
        r"^mb.*(rO\(|_receive.*issue\()",
        4,
    ),
    "the peer has read the count of blocks": ("mla_sparse_prefill:tcgen05-pair", r"relayed.*empties", 1),
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", WAITS)
def test_the_inputs_of_admission_catch_a_dropped_wait(case):
    if driver.visible_archs() != ["sm90"]:
        pytest.skip("the emulator runs on Hopper")
    target, pattern, count = WAITS[case]
    script = Path(__file__).with_name("drop_waits.py")
    result = support.run(sys.executable, script, "--only", pattern, target, **CALLERS_SETTINGS)
    assert re.findall("caught|NOT CAUGHT|NOT REACHED", result.out) == ["caught"] * count, (
        result.out + result.err
    )
