"""The few artifacts that CI builds, which between them take each builder down each of its ways.

The sample follows from the operators' configs, so a new builder or parameter joins it by itself.
"""

import functools
import math

import support
import yaml

from jitattn.core.arch import TARGETS
from jitattn.shapes.needs import needed_by

SHAPES = yaml.safe_load((support.ROOT / "examples/every-kernel.yaml").read_text())

_ROWS = {"warp_rows", "row_warps", "row_tiles", "warpgroups"}
_TILE = _ROWS | {"warp_keys", "key_warps", "column_warps", "tile_keys", "stages", "blocks_per_sm"}
_TILE |= {"shared_q_panels", "shared_q_words", "registers", "consumer_registers", "producer_registers"}
_OF_OPERATOR = {"kv_format", "width", "out_dtype"}  # whose code its builders share
_OF_COMMONEST_CALL = _TILE | {"dtype", "width", "pdl", "folds", "polynomial", "consumers", "tma"}


@functools.cache
def every(arch):
    return needed_by([SHAPES], arch, candidates=True)


def _traits(item):
    builder, params = item.variant.builder, item.variant.params
    traits = {(item.target, builder), (builder, "dtype", params.get("dtype") == "fp8")}
    for name, value in params.items():
        if name in _OF_OPERATOR or name == "dtype":
            traits.add((builder.split(".")[2], name, value))
        elif name not in _TILE:
            traits.add((builder, name, value))
    if params.get("width", 128) == 128 and set(filter(params.get, params)) <= _OF_COMMONEST_CALL:
        traits.add((item.target, builder, "the commonest call"))
    return traits


def _likelihood_of_spills(item):
    return math.prod(item.variant.params.get(name, 1) for name in _ROWS)


def cover(artifacts, traits=_traits):
    """Some of these that have all their traits. Of equals, it takes the one with the tallest tile."""
    lacking = [(item, traits(item)) for item in sorted(artifacts, key=_likelihood_of_spills, reverse=True)]
    chosen = []
    while lacking:
        item, covered = max(lacking, key=lambda pair: len(pair[1]))
        chosen.append(item)
        lacking = [(other, rest) for other, own in lacking if (rest := own - covered)]
    return chosen


def of_each_builder(artifacts):
    return cover(artifacts, lambda item: {item.variant.builder})


@functools.cache
def _of_all():
    return cover([item for arch in SHAPES["arch"] for item in every(arch)])


def sample(arch):
    return [item for item in _of_all() if item.target == TARGETS[arch]]
