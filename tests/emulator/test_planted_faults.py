"""The emulator on a Hopper GPU. Each run has a process of its own, since a fault takes the CUDA context.

With no compiler there, build first:
jitattn warmup --module toys.products --module toys.paired --shapes tests/emulator/shapes.yaml
"""

import os
import sys

import pytest
import support
import torch
from toys import paired, products

from jitattn.core import arch
from jitattn.runtime import driver

CALLERS_SETTINGS = {name: value for name, value in os.environ.items() if name.startswith("JITATTN_")}
TOYS = {"products": products, "paired": paired}
pytestmark = pytest.mark.gpu


def is_right(toy, blocks, fault):
    torch.manual_seed(0)
    a, b = (torch.randint(-1, 2, (blocks, rows, 64)).float() for rows in (128, 64))
    out = torch.zeros(blocks, 128, 64, device="cuda")
    with arch.use_kernels_of("sm100"):
        (kernel,) = (paired.PAIRED if toy == "paired" else products.PRODUCTS).load(0)
    kernel(*(x.bfloat16().cuda().unsqueeze(2) for x in (a, b)), out, fault)
    return torch.equal(out.cpu(), a @ b.mT if toy == "paired" else a @ b.mT @ b)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    if driver.visible_archs() != ["sm90"]:
        pytest.skip("the emulator runs on Hopper")
    settings = {"JITATTN_CACHE_DIR": tmp_path_factory.mktemp("cache"), **CALLERS_SETTINGS}
    return lambda mode, *arguments: support.run(
        sys.executable, __file__, *arguments, **{**settings, "JITATTN_EMULATOR_MODE": mode}
    )


@pytest.mark.parametrize("mode", "012")
@pytest.mark.parametrize("toy", TOYS)
def test_a_sound_kernel_is_exact_on_more_blocks_than_are_resident(run, toy, mode):
    result = run(mode, toy, 1500, -1)
    assert result.out == "True\n", result.err


@pytest.mark.parametrize(("toy", "fault"), [(toy, fault) for toy in TOYS for fault in TOYS[toy].FAULTS])
def test_a_planted_fault_is_caught(run, toy, fault):
    mode, words = TOYS[toy].FAULTS[fault]
    result = run(mode, toy, 300 if fault == "no dealloc" else 8, list(TOYS[toy].FAULTS).index(fault))
    if words:
        assert result.code and words in result.out + result.err
    else:
        assert result.out == "False\n", result.err


if __name__ == "__main__":
    print(is_right(sys.argv[1], *map(int, sys.argv[2:])))
